"""The pieces of a transformer as one GPU runs them: kernels at their sharded shapes, and collectives.

The sharding is Megatron's (Shoeybi et al., 2019), and what is saved for the backward pass follows
Korthikanti et al. (2022).
"""

import math
from dataclasses import dataclass, field
from typing import Literal

from simdist.models.kernels import Kernel, Matmul, Pointwise
from simdist.models.layer import Exchange, Setting, Step, Tensor
from simdist.models.shape import Shape

_NORM_TENSORS = {"layer": 2, "unbiased": 1, "bare": 0, "rms": 1}


@dataclass
class Part:
    """A stretch of a layer. `backward` is in the order in which it runs."""

    forward: list[Step] = field(default_factory=list)
    backward: list[Step] = field(default_factory=list)
    saved_bytes: float = 0.0
    tensors: list[Tensor] = field(default_factory=list)
    kind: Literal["pointwise", "product", "attention"] = "pointwise"

    @classmethod
    def chain(cls, parts: "list[Part]") -> "Part":
        return cls(
            [step for part in parts for step in part.forward],
            [step for part in reversed(parts) for step in part.backward],
            sum(part.saved_bytes for part in parts),
            [tensor for part in parts for tensor in part.tensors],
        )


class Shard:
    """One GPU's share of a shape, for one micro-batch."""

    def __init__(self, shape: Shape, setting: Setting) -> None:
        self.shape, self.style, self.setting = shape, shape.style, setting
        self.trained = setting.lora_rank is None
        self.dropout = self.style.dropout and (shape.encoder or not setting.fused_attention)
        self.queries = setting.seq_len // setting.context
        self.tokens = setting.micro_batch * self.queries
        self.full_bytes = self.bytes(shape.hidden)
        # The residual stream, which only sequence parallelism splits.
        self.stream_bytes = self.full_bytes / (setting.tensor if setting.sequence else 1)
        self.heads = shape.heads // setting.tensor
        self.kv_heads = max(shape.kv_heads // setting.tensor, 1)

    def bytes(self, width: float) -> float:
        return self.tokens * width * self.setting.value_bytes

    def gather(self, *beside: Kernel) -> list[Step]:
        """What gives every tensor rank the whole sequence, with kernels that may run meanwhile."""
        if self.setting.tensor == 1 or not self.setting.sequence:
            return list(beside)
        return [Exchange("tensor", "all_gather", self.full_bytes, beside)]

    def combine(self, *beside: Kernel) -> list[Step]:
        """What sums the tensor ranks' partial results."""
        if self.setting.tensor == 1:
            return list(beside)
        op: Literal["reduce_scatter", "all_reduce"] = (
            "reduce_scatter" if self.setting.sequence else "all_reduce"
        )
        return [Exchange("tensor", op, self.full_bytes, beside)]

    def pointwise(self, size_bytes: float, fused: tuple[float, float], eager: tuple[float, float]) -> Part:
        """Memory-bound work, as passes over `size_bytes` forward and backward. Eager ones launch more."""
        passes = fused if self.setting.compiled else eager
        forward, backward = (
            Pointwise(count * size_bytes, launches=1 if self.setting.compiled else math.ceil(count / 3))
            for count in passes
        )
        return Part([forward], [backward])

    def norm(self, size_bytes: float, width: int) -> Part:
        # An eager RMS norm is a chain of 32-bit ops; a layer norm is one kernel either way.
        rms = self.style.norm == "rms"
        part = self.pointwise(size_bytes, (2, 5), (16, 36) if rms else (2, 5))
        part.saved_bytes = size_bytes * (3 if rms and not self.setting.compiled else 1)
        part.tensors = [Tensor((width,), self.trained)] * _NORM_TENSORS[self.style.norm]
        return part

    def stream_norm(self) -> Part:
        return self.norm(self.stream_bytes, self.shape.hidden)

    def residual(self) -> Part:
        if not self.dropout:
            return self.pointwise(self.stream_bytes, (3, 3), (3, 3))
        part = self.pointwise(self.stream_bytes, (3.5, 5.5), (5.5, 5.5))
        part.saved_bytes = self.stream_bytes / self.setting.value_bytes  # the dropout mask
        return part

    def local_linear(self, inputs: int, outputs: int, bias: bool) -> Part:
        """A layer whose input and output both stay on this GPU."""
        product, weight_gradient, part = self._linear(inputs, outputs, bias)
        part.forward.insert(0, product)
        part.backward += [product.input_gradient(), *weight_gradient]
        part.saved_bytes = self.bytes(inputs)
        return part

    def column_linear(self, outputs: int, bias: bool) -> Part:
        """Each tensor rank computes some outputs from the whole input."""
        product, weight_gradient, part = self._linear(self.shape.hidden, outputs, bias)
        setting, input_gradient = self.setting, product.input_gradient()
        part.forward[:0] = self.gather(product) if setting.tensor_overlap else [*self.gather(), product]
        regather = self.gather if self.trained else lambda *kernels: list(kernels)
        if setting.tensor_overlap or setting.gradient_overlap:
            part.backward += [*regather(input_gradient), *self.combine(*weight_gradient)]
        else:
            part.backward += [*regather(), input_gradient, *self.combine(), *weight_gradient]
        part.saved_bytes = self.stream_bytes
        return part

    def row_linear(self, inputs: int, bias: bool) -> Part:
        """Each tensor rank computes a partial sum from some inputs."""
        product, weight_gradient, part = self._linear(inputs, self.shape.hidden, bias)
        if self.setting.tensor_overlap:
            part.forward += self.combine(product)
            part.backward[:0] = [*self.gather(product.input_gradient()), *weight_gradient]
        else:
            part.forward += [product, *self.combine()]
            part.backward[:0] = [*self.gather(), product.input_gradient(), *weight_gradient]
        part.saved_bytes = self.bytes(inputs)
        return part

    def _linear(self, inputs: int, outputs: int, bias: bool) -> tuple[Matmul, list[Kernel], Part]:
        """The product, its weight gradient, and the rest: a bias, or adapters."""
        product = Matmul(self.tokens, outputs, inputs, quantized=True)
        rest = Part(tensors=[Tensor((outputs, inputs), self.trained)], kind="product")
        if bias:
            rest.tensors.append(Tensor((outputs,), self.trained))
            rest.backward += [Pointwise(self.bytes(outputs))] * self.trained
        if rank := self.setting.lora_rank:
            adapters = Matmul(self.tokens, rank, inputs), Matmul(self.tokens, outputs, rank)
            rest.tensors += [Tensor((rank, inputs)), Tensor((outputs, rank))]
            rest.forward += [*adapters, Pointwise(3 * self.bytes(outputs))]
            rest.backward += [
                step for one in adapters for step in (one.input_gradient(), one.operand_gradient())
            ]
            rest.backward.append(Pointwise(3 * self.bytes(inputs)))
        return product, [product.operand_gradient()] * self.trained, rest
