"""Stands in for the calls of transformers that fused kernels answer: attention, experts and scans.

Each becomes one operator with its sizes. The functions' names and layouts are those of transformers 5.27.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface
from transformers.modeling_utils import AttentionInterface

from simdist.models.kernels import Attention
from simdist.models.model_trace import TracedAttention, TracedExperts, TracedScan, TracedWork
from simdist.models.scans import Scan
from simdist_calibration.families.graphs import GraphRecorder
from simdist_calibration.nets.net import storage_of, tensors_in


@contextmanager
def fused_calls(model: nn.Module, recorder: GraphRecorder) -> Iterator[None]:
    """Within it, the model's code calls the stand-ins."""
    with ExitStack() as patches:
        for interface, stand_in in ((AttentionInterface, _attention), (ExpertsInterface, _experts)):
            patches.enter_context(
                patch.object(interface, "get_interface", return_value=partial(stand_in, recorder))
            )
        for code in {sys.modules[type(module).__module__] for module in model.modules()}:
            for name in _SCANS.keys() & vars(code).keys():
                patches.enter_context(patch.object(code, name, partial(_SCANS[name], recorder)))
        yield


class _Opaque(torch.autograd.Function):
    """Passes gradients on without running an operator."""

    @staticmethod
    def forward(context: Any, shape: Sequence[int], *operands: Tensor) -> Tensor:
        context.operands = operands
        return operands[0].new_empty(shape)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(one.new_empty(one.shape) for one in context.operands)


def _fused(recorder: GraphRecorder, work: TracedWork, shape: Sequence[int], *operands: object) -> Tensor:
    tensors = [*tensors_in(operands)]
    output: Tensor = _Opaque.apply(shape, *tensors)  # type: ignore[no-untyped-call]
    recorder.add(work, tensors, [output])
    return output


def _attention(
    recorder: GraphRecorder,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_unused: object,
    **options: Any,
) -> tuple[Tensor, None]:
    (batch, heads, queries, head_dim), (_, kv_heads, keys, value_dim) = query.shape, value.shape
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    window = options.get("sliding_window", getattr(module, "sliding_window", None)) or 0
    if options.get("indices") is not None:
        recorder.warnings.add("Sparse attention is timed under a mask, which skips nothing.")
        is_causal, window = False, 0
    operands: list[Tensor] = []
    for one in (query, key, value):  # each has to be a tensor of its own
        is_whole = one.untyped_storage().nbytes() == one.nbytes and storage_of(one) not in map(
            storage_of, operands
        )
        operands.append(one if is_whole else one.clone())
    kernel = Attention(batch, heads, kv_heads, queries, keys, head_dim, bool(is_causal))
    work = TracedAttention(kernel, value_dim, int(window))
    return _fused(recorder, work, (batch, queries, heads, value_dim), operands), None


def _experts(recorder: GraphRecorder, module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    (tokens, width), count = hidden.shape, len(module.down_proj)
    ffn = module.down_proj[0].numel() // width
    is_gated, has_bias = hasattr(module, "gate_up_proj"), getattr(module, "has_bias", False)
    is_borrowed = storage_of(module.down_proj) in recorder.used
    recorder.used.update(map(storage_of, module.parameters()))
    work = TracedExperts(count, chosen.shape[-1], tokens, width, ffn, is_gated, has_bias, is_borrowed)
    return _fused(recorder, work, hidden.shape, hidden, weights)


def _convolution(
    recorder: GraphRecorder,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *_: object,
    **__: object,
) -> Tensor:
    batch, channels, tokens = inputs.shape
    work = TracedScan(Scan("convolution", channels, weight.shape[-1], 1), batch, tokens)
    return _fused(recorder, work, (batch, tokens, channels), inputs, weight, bias).transpose(1, 2)


def _delta_rule(
    recorder: GraphRecorder, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: object
) -> tuple[Tensor, None]:
    batch, tokens, heads, value_dim = value.shape
    sizes = Scan("channel-delta" if g.ndim == value.ndim else "delta", heads, key.shape[-1], value_dim)
    return _fused(recorder, TracedScan(sizes, batch, tokens), value.shape, value, query, key, g, beta), None


def _mamba(
    recorder: GraphRecorder, inputs: Tensor, steps: Tensor, decay: Tensor, *others: Tensor, **options: Any
) -> Tensor:
    batch, channels, tokens = inputs.shape
    work = TracedScan(Scan("mamba", channels, decay.shape[-1], 1), batch, tokens)
    return _fused(recorder, work, inputs.shape, inputs, steps, decay, others, options)


def _mamba2(
    recorder: GraphRecorder, inputs: Tensor, *others: Tensor, chunk_size: int, **options: Any
) -> Tensor:
    (batch, tokens, heads, value_dim), (*_, groups, state) = inputs.shape, others[-1].shape
    work = TracedScan(Scan("mamba2", heads, state, value_dim, groups, chunk_size), batch, tokens)
    return _fused(recorder, work, inputs.shape, inputs, others, options)


_SCANS: dict[str, Callable[..., object]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba_selective_scan": _mamba,
    "mamba2_chunk_scan": _mamba2,
    # Told that these are missing, the code calls their parts.
    "mamba_inner_fn": lambda *_, **__: None,
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,
}
