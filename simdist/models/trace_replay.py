"""Records a traced graph on a tape, for any batch, number format, adapters and attention kernel."""

import math
from dataclasses import replace
from typing import Any

from simdist.models.experts import routed_experts
from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Step
from simdist.models.model_trace import (
    TRACED_BATCH,
    Graph,
    PlainKernel,
    TracedAttention,
    TracedExperts,
    TracedKernels,
    TracedLinear,
    TracedOperator,
    TracedScan,
)
from simdist.models.scans import scan
from simdist.models.tape import Operator, Tensor
from simdist.models.transformer_blocks import attention
from simdist.models.transformer_operators import Shard
from simdist.models.transformer_shape import Latent, Shape

_TRACED_BYTES = 2


class _BorrowingShard(Shard):
    """Its weights are another layer's, to whose gradients it only adds."""

    def weight(self, *shape: int, **traits: Any) -> Tensor:
        """As `Shard.weight`, but the layer does not come to own it."""
        return Shard(self.shape, self.config).weight(*shape, **traits)


class Replay:
    """Linear layers, attention, experts and scans become simdist's own. Other operators stay as traced.

    `given` lists the activations that the graph took from earlier layers, of which `stream` is the first.
    """

    def __init__(self, shard: Shard, graph: Graph, stream: Tensor | None = None) -> None:
        self.given: list[Tensor] = []
        self._shard, self._graph, self._stream = shard, graph, stream
        self._scale = shard.config.micro_batch / TRACED_BATCH
        self._tensors: dict[int, Tensor] = {}
        # The type that a tensor returns to after a spell in 32 bits. Under autocast, not all have the same.
        self._own_bytes: dict[Tensor, float] = {}

    def run(self) -> Tensor:
        """Records every operator, and returns the graph's output."""
        graph = self._graph
        for operator in graph.operators:
            self._tensors |= zip(operator.outputs, self._record(operator), strict=True)
        output = self._tensor(graph.output)
        read = {graph.output, *(index for operator in graph.operators for index in operator.inputs)}
        # What only later layers read gets its gradient from them.
        others = [one for index, one in self._tensors.items() if index not in read and one.needs_gradient]
        if not others:
            return output
        return self._shard.tape.record(Operator([output, *others], [output.like()], hands_on_gradient=True))

    def _record(self, operator: TracedOperator) -> list[Tensor]:
        shard, work, inputs = self._shard, operator.work, [*map(self._tensor, operator.inputs)]
        match work:
            case TracedKernels():
                return self._as_traced(operator, work, inputs)
            case TracedLinear():
                rows = Matmul(self._times(work.rows, operator), 0, work.inputs, quantized=True)
                return shard.linear(inputs[0], rows, {work.target: work.outputs}, work.bias)
            case TracedAttention(kernel):
                sizes = replace(
                    shard.shape,
                    heads=kernel.heads,
                    kv_heads=kernel.kv_heads,
                    head_dim=kernel.head_dim,
                    latent=Latent(0, 0, 0, work.value_dim),
                )
                batch = self._times(kernel.batch, operator)
                asking, source = (self._part(sizes, batch, one) for one in (kernel.queries, kernel.keys))
                return [attention(asking, source, inputs, causal=kernel.causal, window=work.window)]
            case TracedExperts():
                sizes = replace(
                    shard.shape,
                    hidden=work.hidden,
                    ffn=work.ffn,
                    gated=work.gated,
                    experts=work.experts,
                    top_k=work.top_k,
                    own_style=replace(shard.style, mlp_bias=work.bias),
                )
                part = self._part(sizes, 1, self._times(work.tokens, operator))
                if work.is_borrowed:
                    part = _BorrowingShard(sizes, part.config, part.tape)
                return [routed_experts(part, inputs[0])]
            case TracedScan():
                part = self._part(shard.shape, self._times(work.batch, operator), work.tokens)
                return [scan(part, work.sizes, inputs)]

    def _part(self, shape: Shape, batch: int, tokens: int) -> Shard:
        return Shard(shape, replace(self._shard.config, micro_batch=batch, seq_len=tokens), self._shard.tape)

    def _times(self, size: int, operator: TracedOperator) -> int:
        """A size that grows with the batch, if the operator's result does."""
        return (
            math.ceil(size * self._scale) if self._graph.tensors[operator.outputs[0]].follows_batch else size
        )

    def _as_traced(self, operator: TracedOperator, work: TracedKernels, inputs: list[Tensor]) -> list[Tensor]:
        config, traced = self._shard.config, self._graph.tensors
        own_bytes = max((self._own_bytes.get(one, one.value_bytes) for one in inputs), default=0)
        if not own_bytes or any(kernel.flops for kernel in work.forward):
            own_bytes = config.value_bytes
        asks = any(one.needs_gradient for one in inputs)
        outputs = [self._new(index, own_bytes, asks) for index in operator.outputs]
        if work.name == "_to_copy" and inputs and outputs[0].value_bytes == inputs[0].value_bytes:
            return inputs[:1]
        self._tensors |= zip(operator.outputs, outputs, strict=True)
        first = traced[operator.outputs[0]]
        growth = outputs[0].size_bytes / (first.values * (first.value_bytes or _TRACED_BYTES) or 1)
        is_weighted = any(one.part == "weights" for one in inputs)

        def scaled(kernel: PlainKernel) -> Step:
            if isinstance(kernel, Pointwise):
                return replace(kernel, size_bytes=kernel.size_bytes * growth)
            if not isinstance(kernel, Matmul) or (kernel.batch > 1 and not is_weighted):
                return replace(kernel, batch=self._times(kernel.batch, operator))
            if kernel.weight_gradient:
                return replace(kernel, k=self._times(kernel.k, operator))
            return replace(kernel, m=self._times(kernel.m, operator))

        backward = [scaled(one) for one in work.backward if self._shard.trained or not one.weight_gradient]
        saves = [*map(self._tensor, work.saves)] * asks
        if work.name in ("mul", "mm", "bmm") and len(set(inputs)) == 2:  # each serves the other's gradient
            saves = [one for one, other in zip(inputs, inputs[::-1], strict=True) if other.needs_gradient]
        self._shard.tape.record(
            Operator(
                inputs,
                outputs,
                [*map(scaled, work.forward)],
                backward,
                saves,
                hands_on_gradient=work.name == "add",
            )
        )
        return outputs

    def _tensor(self, index: int) -> Tensor:
        if index not in self._tensors:
            self._tensors[index] = self._from_outside(index)
        return self._tensors[index]

    def _from_outside(self, index: int) -> Tensor:
        shard, traced = self._shard, self._graph.tensors[index]
        if traced.weight_shape is not None:
            return shard.weight(*traced.weight_shape or (1,))
        usual = shard.stream()
        tensor = self._new(index, usual.value_bytes, usual.needs_gradient)
        if traced.needs_gradient and traced.follows_batch:
            tensor = self._stream if self._stream and not self.given else tensor
            self.given.append(tensor)
        return tensor

    def _new(self, index: int, own_bytes: float, asks: bool) -> Tensor:
        traced = self._graph.tensors[index]
        values = traced.values * (self._scale if traced.follows_batch else 1)
        tensor = Tensor(values, traced.value_bytes or own_bytes, traced.needs_gradient and asks)
        self._own_bytes[tensor] = own_bytes if traced.needs_gradient or not traced.value_bytes else 0
        return tensor
