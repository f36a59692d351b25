"""A language model of a family that simdist has no table for, from a trace of transformers' own code."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

from simdist.errors import Problem, ScenarioError
from simdist.formatting import format_count
from simdist.models.catalog import language_defaults
from simdist.models.layer import Feature, Layer, LayerConfig, Parameter, usual_seq_len
from simdist.models.model_trace import (
    Graph,
    ModelTrace,
    TracedAttention,
    TracedExperts,
    TracedLinear,
    TracedScan,
)
from simdist.models.scans import scan_caveat
from simdist.models.trace_cache import UntraceableError, trace_of
from simdist.models.trace_replay import Replay
from simdist.models.transformer import Transformer
from simdist.models.transformer_blocks import whole_block
from simdist.models.transformer_ends import first_layer, looked_up, scored
from simdist.models.transformer_operators import Shard
from simdist.models.transformer_shape import Shape, Style

Work = TypeVar("Work")


@dataclass(frozen=True, kw_only=True)
class TracedModel(Transformer):
    """Its `shape` only sums it up. It is traced again for each length, and scaled to each batch."""

    configuration: str  # as JSON

    @property
    def features(self) -> frozenset[Feature]:
        """Nothing tells how its blocks would be split among tensor or context ranks."""
        return super().features - {"tensor", "context", "sequence"}

    @property
    def fixed_keys(self) -> tuple[str, ...]:
        return tuple(Shape.__dataclass_fields__)

    @property
    def linear_names(self) -> frozenset[str]:
        names = {one.target for one in _works(self._short_trace, TracedLinear)}
        return frozenset({"head", *names, *["gate", "up", "down"] * (self.shape.experts > 1)})

    @property
    def _short_trace(self) -> ModelTrace:
        return trace_of(self.configuration, None)

    def parameters(self, config: LayerConfig) -> int:
        """As transformers counts them."""
        return self._short_trace.parameters

    def _whole_tensors(self, config: LayerConfig) -> list[tuple[Parameter, int]]:
        layers = Counter(self._replayed(self._short_trace, LayerConfig(1, seq_len=1), self.shape.vocab))
        return [(one, count) for layer, count in layers.items() for one in layer.tensors if not one.tied]

    @lru_cache(maxsize=1024)  # noqa: B019 (a search's layouts share a few hundred configs)
    def _layers(self, config: LayerConfig, words: int) -> tuple[Layer, ...]:
        try:
            return self._replayed(trace_of(self.configuration, config.seq_len), config, words)
        except UntraceableError as error:
            raise ScenarioError(
                Problem("training.seq_len", f"with {config.seq_len:,} tokens, {error}")
            ) from None

    def _replayed(self, trace: ModelTrace, config: LayerConfig, words: int) -> tuple[Layer, ...]:
        first, last = (
            Shard(replace(self.shape, hidden=width), config) for _, width in (trace.embedding, trace.head)
        )
        rows = looked_up(first, trace.embedding[0] + words - self.shape.vocab)
        embedding = self._with_idle(first_layer(first, Replay(first, trace.before, rows).run()))
        kinds = [_block(Shard(self.shape, config), graph) for graph in trace.kinds]
        ending = Replay(last, trace.after)
        hidden = ending.run()
        return embedding, *(kinds[kind] for kind in trace.blocks), scored(last, words, ending.given, hidden)


def traced_model(root: dict[str, Any]) -> TracedModel:
    """The model that a parsed `config.json` describes. Raises `UntraceableError`."""
    configuration = json.dumps(root, sort_keys=True)
    trace = trace_of(configuration, None)
    caveats = [
        f"This family is not built in, so its blocks are traced from {trace.class_name} in {trace.library}. "
        "Their norms and activations stay unfused, whatever the software keys say, and no real run has "
        "checked their time or memory.",
        *dict.fromkeys(
            scan_caveat(one.sizes.kind)
            for one in _works(trace, TracedScan)
            if one.sizes.kind != "convolution"
        ),
        *trace.doubts,
    ]
    if trace.idle_parameters > trace.parameters / 1000:
        caveats.append(
            f"Text alone does not use {format_count(trace.idle_parameters)} parameters, such as those of "
            "a vision tower. They are held as frozen weights, and take no time."
        )
    usual = replace(language_defaults(usual_seq_len(trace.context)), is_saved_narrow=trace.is_saved_narrow)
    return TracedModel(
        _summary(trace), usual, trace.idle_parameters, tuple(caveats), configuration=configuration
    )


def _block(shard: Shard, graph: Graph) -> Layer:
    replay = Replay(shard, graph)
    with whole_block(shard):
        output = replay.run()
    return shard.tape.layer("block", replay.given, output, output.values * shard.config.value_bytes)


def _works(trace: ModelTrace, kind: type[Work]) -> list[Work]:
    return [one.work for graph in trace.kinds for one in graph.operators if isinstance(one.work, kind)]


def _summary(trace: ModelTrace) -> Shape:
    """The sizes of its first attention and its experts, or else of its widest linear layer."""
    vocab, hidden = trace.head
    widths = [one.inputs for one in _works(trace, TracedLinear)]
    style = Style("rms", "none", has_sdpa=trace.has_sdpa)
    shape = Shape(
        len(trace.blocks),
        hidden,
        1,
        1,
        hidden,
        max(widths, default=hidden),
        vocab,
        gated=True,
        tied=trace.tied,
        own_style=style,
        head_bias=trace.head_bias,
        capped_logits=trace.capped_logits,
    )
    for kernel in (one.kernel for one in _works(trace, TracedAttention)[:1]):
        shape = replace(shape, heads=kernel.heads, kv_heads=kernel.kv_heads, head_dim=kernel.head_dim)
    for mixture in _works(trace, TracedExperts)[:1]:
        shape = replace(shape, experts=mixture.experts, top_k=mixture.top_k, ffn=mixture.ffn)
    return shape
