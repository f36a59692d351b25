"""What a transformer is made of, and its kernels at the shapes in which one GPU runs them."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

from simdist.models.kernels import Kernel, Matmul, Pointwise
from simdist.models.layer import Exchange, LayerConfig, Parameter, Step
from simdist.scenario import limits

Norm = Literal["layer", "unbiased", "bare", "rms"]  # the first three are layer norms, with ever fewer weights
Positioning = Literal["learned", "rotary", "bias"]  # a bias on the scores is ALiBi's or T5's
QkNorm = Literal["none", "head", "all"]  # queries and keys are normed with one head's weights, or with all


_NORM_TENSORS = {"layer": 2, "unbiased": 1, "bare": 0, "rms": 1}


@dataclass(frozen=True)
class Style:
    """How a block is built, whatever its size."""

    norm: Norm
    positioning: Positioning
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    dropout: bool = False  # until fused attention came, and the pretraining of decoders gave it up
    norms: int = 2  # 1 feeds attention and the MLP alike; 4 also norm what each of them gives
    qk_norm: QkNorm = "none"


GPT2_STYLE = Style("layer", "learned", qkv_bias=True, out_bias=True, mlp_bias=True, dropout=True)
LLAMA_STYLE = Style("rms", "rotary")


@dataclass(frozen=True)
class Latent:
    """Attention whose inputs are first compressed, as in DeepSeek-V2."""

    query_rank: int  # 0 where queries are not compressed
    kv_rank: int
    rotary_dim: int  # the part of each key that all heads share, and that bypasses the compression
    value_dim: int


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    gated: bool = False
    tied: bool = True
    lm_head: bool = True
    experts: int = 1
    top_k: int = 1
    positions: int = 0
    encoder: bool = False
    own_style: Style | None = None

    windows: tuple[int, ...] = (0,)  # the keys that a query sees in each block, repeated; 0 for all
    latent: Latent | None = None
    shared_ffn: int = 0  # the experts that every token visits, side by side
    dense_ffn: int = 0  # of the blocks without experts
    dense_blocks: frozenset[int] = frozenset()
    experts_every: int = 1

    embedding_dim: int = 0  # where the embedding is narrower than the blocks
    extra_positions: int = 0  # rows beside the learned positions, such as BERT's two segments
    outer_norms: int = 1
    pooler: bool = False
    classes: int = 0
    head_transform: bool = False  # a layer and a norm before the vocabulary's scores
    head_bias: bool = False
    scored_share: float = 1.0  # of the tokens go through the head

    @property
    def style(self) -> Style:
        return self.own_style or (LLAMA_STYLE if self.gated else GPT2_STYLE)

    @lru_cache(maxsize=16)  # noqa: B019 (a search asks thousands of times, and shapes are small)
    def blocks(self) -> tuple["Shape", ...]:
        """Each block as a shape of its own, with one window and one kind of MLP."""
        limits.BLOCKS.check(self.layers, "model.layers")
        kinds = [(self.windows[i % len(self.windows)], self._is_dense(i)) for i in range(self.layers)]
        shapes = {kind: self._block(*kind) for kind in set(kinds)}
        return tuple(shapes[kind] for kind in kinds)

    def _is_dense(self, index: int) -> bool:
        return index in self.dense_blocks or (index + 1) % self.experts_every != 0

    def _block(self, window: int, dense: bool) -> "Shape":
        block = replace(self, layers=1, windows=(window,))
        return replace(block, experts=1, top_k=1, shared_ffn=0, ffn=self.dense_ffn) if dense else block


# The sharding is Megatron's (Shoeybi et al., 2019), and what is saved for the backward pass follows
# Korthikanti et al. (2022).


@dataclass
class Stretch:
    """A stretch of a layer. `backward` is in the order in which it runs."""

    forward: list[Step] = field(default_factory=list)
    backward: list[Step] = field(default_factory=list)
    saved_bytes: float = 0.0
    tensors: list[Parameter] = field(default_factory=list)
    kind: Literal["pointwise", "product", "attention"] = "pointwise"

    @classmethod
    def chain(cls, parts: "list[Stretch]") -> "Stretch":
        return cls(
            [step for part in parts for step in part.forward],
            [step for part in reversed(parts) for step in part.backward],
            sum(part.saved_bytes for part in parts),
            [tensor for part in parts for tensor in part.tensors],
        )


class Shard:
    """One GPU's share of a shape, for one micro-batch."""

    def __init__(self, shape: Shape, setting: LayerConfig) -> None:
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

    def pointwise(self, size_bytes: float, fused: tuple[float, float], eager: tuple[float, float]) -> Stretch:
        """Memory-bound work, as passes over `size_bytes` forward and backward. Eager ones launch more."""
        passes = fused if self.setting.compiled else eager
        forward, backward = (
            Pointwise(count * size_bytes, launches=1 if self.setting.compiled else math.ceil(count / 3))
            for count in passes
        )
        return Stretch([forward], [backward])

    def norm(self, size_bytes: float, width: int) -> Stretch:
        # An eager RMS norm is a chain of 32-bit ops; a layer norm is one kernel either way.
        rms = self.style.norm == "rms"
        part = self.pointwise(size_bytes, (2, 5), (16, 36) if rms else (2, 5))
        part.saved_bytes = size_bytes * (3 if rms and not self.setting.compiled else 1)
        part.tensors = [Parameter((width,), self.trained)] * _NORM_TENSORS[self.style.norm]
        return part

    def stream_norm(self) -> Stretch:
        return self.norm(self.stream_bytes, self.shape.hidden)

    def residual(self) -> Stretch:
        if not self.dropout:
            return self.pointwise(self.stream_bytes, (3, 3), (3, 3))
        part = self.pointwise(self.stream_bytes, (3.5, 5.5), (5.5, 5.5))
        part.saved_bytes = self.stream_bytes / self.setting.value_bytes  # the dropout mask
        return part

    def local_linear(self, inputs: int, outputs: int, bias: bool) -> Stretch:
        """A layer whose input and output both stay on this GPU."""
        product, weight_gradient, part = self._linear(inputs, outputs, bias)
        part.forward.insert(0, product)
        part.backward += [product.input_gradient(), *weight_gradient]
        part.saved_bytes = self.bytes(inputs)
        return part

    def column_linear(self, outputs: int, bias: bool) -> Stretch:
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

    def row_linear(self, inputs: int, bias: bool) -> Stretch:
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

    def _linear(self, inputs: int, outputs: int, bias: bool) -> tuple[Matmul, list[Kernel], Stretch]:
        """The product, its weight gradient, and the rest: a bias, or adapters."""
        product = Matmul(self.tokens, outputs, inputs, quantized=True)
        rest = Stretch(tensors=[Parameter((outputs, inputs), self.trained)], kind="product")
        if bias:
            rest.tensors.append(Parameter((outputs,), self.trained))
            rest.backward += [Pointwise(self.bytes(outputs))] * self.trained
        if rank := self.setting.lora_rank:
            adapters = Matmul(self.tokens, rank, inputs), Matmul(self.tokens, outputs, rank)
            rest.tensors += [Parameter((rank, inputs)), Parameter((outputs, rank))]
            rest.forward += [*adapters, Pointwise(3 * self.bytes(outputs))]
            rest.backward += [
                step for one in adapters for step in (one.input_gradient(), one.operand_gradient())
            ]
            rest.backward.append(Pointwise(3 * self.bytes(inputs)))
        return product, [product.operand_gradient()] * self.trained, rest
