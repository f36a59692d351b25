"""One pass through a language model of transformers, cut into its blocks. Like blocks are traced once."""

import logging
import re
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from simdist.models.model_trace import TRACED_BATCH, Graph, ModelTrace
from simdist.models.trace_cache import UntraceableError
from simdist_calibration.families.building import LIBRARY, built
from simdist_calibration.families.fused_calls import fused_calls
from simdist_calibration.families.graphs import GraphRecorder, OpenGraph
from simdist_calibration.nets.net import storage_of, tensors_in

_SHORT_SAMPLE = 128  # tokens
_POSITION = re.compile(r"(layer|block)_?(idx|id|index|num|number)$")


def trace(root: dict[str, Any], seq_len: int | None) -> ModelTrace:
    """Fills `TracerHook`. Raises `UntraceableError` for whatever the library's code raises."""
    try:
        with _quietly(), torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(0)  # some models drop layers at random
            model, caveats = built(root)
            traced = _Pass(model, seq_len).run()
    except UntraceableError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise UntraceableError(f"{LIBRARY} could not run it ({type(error).__name__}: {cause})") from error
    is_narrow = root.get("dtype", root.get("torch_dtype")) in ("bfloat16", "float16")
    return replace(traced, doubts=(*caveats, *traced.doubts), is_saved_narrow=is_narrow)


class _HeadReachedError(Exception):
    """Ends the forward pass: the head and the loss are simdist's own."""


class _Kind(NamedTuple):
    number: int
    result: Any
    owned: list[bool]  # which of the block's parameters it used


class _Pass:
    def __init__(self, model: Any, seq_len: int | None) -> None:
        self.model, self.text = model, model.config.get_text_config(decoder=True)
        self.context = max(getattr(self.text, "max_position_embeddings", 0) or 0, 0)
        self.shape = TRACED_BATCH, seq_len or min(_SHORT_SAMPLE, self.context or _SHORT_SAMPLE)
        self.tokens = torch.empty(self.shape, dtype=torch.long, device="meta")
        self.recorder = GraphRecorder(model, self.tokens)
        self.before, self.after = self.recorder.graph, OpenGraph()
        self.graphs: list[OpenGraph] = []
        self.kinds: dict[Hashable, _Kind] = {}
        self.blocks: list[int] = []
        self.ends: list[Tensor] = []  # from which the backward pass starts

    def run(self) -> ModelTrace:
        model, recorder = self.model, self.recorder
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        if not all(getattr(getattr(one, "weight", None), "ndim", 0) == 2 for one in (table, head)):
            raise UntraceableError("it does not begin with one table of tokens and end with one head")
        recorder.used.update(map(storage_of, [table.weight, *head.parameters()]))
        with ExitStack() as stack:
            stack.enter_context(table.register_forward_hook(self._looked_up))
            stack.enter_context(head.register_forward_pre_hook(self._reach_head))
            for block in _blocks(model):
                stack.enter_context(
                    patch.object(block, "forward", partial(self._block, block, block.forward))
                )
            stack.enter_context(fused_calls(model, recorder))
            stack.enter_context(recorder)
            with (
                suppress(_HeadReachedError),
                torch.autograd.graph.saved_tensors_hooks(recorder.save, lambda one: one),
            ):
                self.tokens.fill_(1)
                model(input_ids=self.tokens, use_cache=False)
                raise UntraceableError("its head is never called")
            if not self.blocks:
                raise UntraceableError("it has no blocks")
            torch.autograd.backward(self.ends, [torch.empty_like(one) for one in self.ends])
        return ModelTrace(
            class_name=type(model).__name__,
            library=LIBRARY,
            parameters=sum(one.numel() for one in model.parameters()),
            idle_parameters=sum(
                one.numel() for one in model.parameters() if storage_of(one) not in recorder.used
            ),
            context=self.context,
            embedding=tuple(table.weight.shape),
            head=tuple(head.weight.shape),
            tied=head.weight is table.weight,
            head_bias=getattr(head, "bias", None) is not None,
            capped_logits=bool(getattr(self.text, "final_logit_softcapping", None)),
            has_sdpa=bool(model._supports_sdpa),
            is_saved_narrow=False,
            before=_trained_part(recorder.closed(self.before)),
            kinds=tuple(map(recorder.closed, self.graphs)),
            blocks=tuple(self.blocks),
            after=recorder.closed(self.after),
            doubts=tuple(sorted(recorder.warnings)),
        )

    def _looked_up(self, _table: nn.Module, _inputs: object, rows: Tensor) -> None:
        if not self.blocks and not self.ends:
            self.recorder.take(rows)
            self.before.output = self.recorder.index(rows)
            self.ends.append(rows)

    def _reach_head(self, _head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.after.output = self.recorder.index(inputs[0])
        self.ends.append(inputs[0])
        raise _HeadReachedError

    def _block(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recorder, operands = self.recorder, [*tensors_in([args, kwargs])]
        hidden = next((one for one in operands if one.is_floating_point()), None)
        if recorder.is_in_block or hidden is None:
            return forward(*args, **kwargs)
        if not self.blocks:
            self.before.output = recorder.index(hidden)
        weights = [storage_of(one) for one in block.parameters()]
        signature = (
            *self._traits(block),
            torch.is_grad_enabled(),
            *(one in recorder.used for one in weights),
            *(one.shape for one in operands),
        )
        if kind := self.kinds.get(signature):
            recorder.used.update(one for one, is_used in zip(weights, kind.owned, strict=True) if is_used)
            self.blocks.append(kind.number)
            return kind.result
        recorder.graph, recorder.is_in_block = OpenGraph(), True
        result = forward(*args, **kwargs)
        output = next(tensors_in(result))
        recorder.graph.output = recorder.index(output)
        self.kinds[signature] = _Kind(len(self.graphs), result, [one in recorder.used for one in weights])
        self.blocks.append(len(self.graphs))
        self.graphs.append(recorder.graph)
        self.ends += [output] * output.requires_grad
        recorder.graph, recorder.is_in_block = self.after, False
        return result

    def _traits(self, block: nn.Module) -> Iterator[Hashable]:
        """All that could make one block's work differ from another's, but for its place."""
        yield from (one.shape for one in block.parameters())
        for module in block.modules():
            yield type(module).__name__
            yield from (
                pair
                for pair in vars(module).items()
                if isinstance(pair[1], int | str | None) and not _POSITION.search(pair[0])
            )
        position = len(self.blocks)
        for value in vars(self.text).values():
            if isinstance(value, list) and position < len(value) == getattr(
                self.text, "num_hidden_layers", 0
            ):
                yield repr(value[position])


def _blocks(model: Any) -> list[nn.Module]:
    """Those that transformers would recompute, or else the members of its outermost lists."""

    def outermost(module: nn.Module, kind: type) -> list[nn.Module]:
        if isinstance(module, kind):
            return [module]
        return [one for child in module.children() for one in outermost(child, kind)]

    listed = [one for each in outermost(model, nn.ModuleList) for one in each.children()]
    return list(dict.fromkeys(outermost(model, GradientCheckpointingLayer) or listed))


def _trained_part(graph: Graph) -> Graph:
    """Without the masks that only unfused attention needs."""
    wanted = {index for index, one in enumerate(graph.tensors) if one.needs_gradient or one.weight_shape}
    kept = (one for one in graph.operators if wanted & {*one.inputs, *one.outputs})
    return replace(graph, operators=tuple(kept))


@contextmanager
def _quietly() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
