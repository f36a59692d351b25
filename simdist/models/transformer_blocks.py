"""A transformer's blocks as one GPU runs them: attention, and an MLP or its experts.

The sharding is Megatron's (Shoeybi et al., 2019), and what is saved for the backward pass follows
Korthikanti et al. (2022).
"""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from simdist.models.kernels import Attention, Kernel, Matmul, Pointwise
from simdist.models.layer import Exchange, Layer, LayerConfig, Parameter, Step, kernels_of
from simdist.models.transformer_shape import Latent, Shape

_NORM_TENSORS = {"layer": 2, "unbiased": 1, "bare": 0, "rms": 1}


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
        """The parts one after another, and so backward in reverse."""
        return cls(
            [step for part in parts for step in part.forward],
            [step for part in reversed(parts) for step in part.backward],
            sum(part.saved_bytes for part in parts),
            [tensor for part in parts for tensor in part.tensors],
        )


class Shard:
    """One GPU's share of a shape, for one micro-batch."""

    def __init__(self, shape: Shape, config: LayerConfig) -> None:
        self.shape, self.style, self.config = shape, shape.style, config
        self.trained = config.lora_rank is None
        self.dropout = self.style.dropout and (shape.encoder or not config.fused_attention)
        self.queries = config.seq_len // config.context
        self.tokens = config.micro_batch * self.queries
        self.full_bytes = self.bytes(shape.hidden)
        # The residual stream, which only sequence parallelism splits.
        self.stream_bytes = self.full_bytes / (config.tensor if config.sequence else 1)
        self.heads = shape.heads // config.tensor
        self.kv_heads = max(shape.kv_heads // config.tensor, 1)

    def bytes(self, width: float) -> float:
        """The size of an activation with `width` values for each of this GPU's tokens."""
        return self.tokens * width * self.config.value_bytes

    def gradients(self, product: Matmul) -> list[Step]:
        """The backward pass of a product with weights: its input's gradient, and theirs unless frozen."""
        return [product.input_gradient(), *[product.operand_gradient()] * self.trained]

    def gather(self, *beside: Kernel) -> list[Step]:
        """What gives every tensor rank the whole sequence, with kernels that may run meanwhile."""
        if self.config.tensor == 1 or not self.config.sequence:
            return list(beside)
        return [Exchange("tensor", "all_gather", self.full_bytes, beside)]

    def combine(self, *beside: Kernel) -> list[Step]:
        """What sums the tensor ranks' partial results."""
        if self.config.tensor == 1:
            return list(beside)
        return [
            Exchange(
                "tensor", "reduce_scatter" if self.config.sequence else "all_reduce", self.full_bytes, beside
            )
        ]

    def pointwise(self, size_bytes: float, fused: tuple[float, float], eager: tuple[float, float]) -> Stretch:
        """Memory-bound work, as passes over `size_bytes` forward and backward. Eager ones launch more."""
        passes = fused if self.config.compiled else eager
        forward, backward = (
            Pointwise(count * size_bytes, launches=1 if self.config.compiled else math.ceil(count / 3))
            for count in passes
        )
        return Stretch([forward], [backward])

    def norm(self, size_bytes: float, width: int) -> Stretch:
        """A norm in the shape's style, over `size_bytes` of activations that are `width` wide."""
        # An eager RMS norm is a chain of 32-bit ops; a layer norm is one kernel either way.
        rms = self.style.norm == "rms"
        part = self.pointwise(size_bytes, (2, 5), (16, 36) if rms else (2, 5))
        part.saved_bytes = size_bytes * (3 if rms and not self.config.compiled else 1)
        part.tensors = [Parameter((width,), self.trained)] * _NORM_TENSORS[self.style.norm]
        return part

    def stream_norm(self) -> Stretch:
        """A norm of the residual stream."""
        return self.norm(self.stream_bytes, self.shape.hidden)

    def residual(self) -> Stretch:
        """Adding a branch to the residual stream, after any dropout."""
        if not self.dropout:
            return self.pointwise(self.stream_bytes, (3, 3), (3, 3))
        part = self.pointwise(self.stream_bytes, (3.5, 5.5), (5.5, 5.5))
        part.saved_bytes = self.stream_bytes / self.config.value_bytes  # the dropout mask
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
        config, input_gradient = self.config, product.input_gradient()
        part.forward[:0] = self.gather(product) if config.tensor_overlap else [*self.gather(), product]
        regather = self.gather if self.trained else lambda *kernels: list(kernels)
        if config.tensor_overlap or config.gradient_overlap:
            part.backward += [*regather(input_gradient), *self.combine(*weight_gradient)]
        else:
            part.backward += [*regather(), input_gradient, *self.combine(), *weight_gradient]
        part.saved_bytes = self.stream_bytes
        return part

    def row_linear(self, inputs: int, bias: bool) -> Stretch:
        """Each tensor rank computes a partial sum from some inputs."""
        product, weight_gradient, part = self._linear(inputs, self.shape.hidden, bias)
        if self.config.tensor_overlap:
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
        if rank := self.config.lora_rank:
            adapters = Matmul(self.tokens, rank, inputs), Matmul(self.tokens, outputs, rank)
            rest.tensors += [Parameter((rank, inputs)), Parameter((outputs, rank))]
            rest.forward += [*adapters, Pointwise(3 * self.bytes(outputs))]
            rest.backward += [
                step for one in adapters for step in (one.input_gradient(), one.operand_gradient())
            ]
            rest.backward.append(Pointwise(3 * self.bytes(inputs)))
        return product, [product.operand_gradient()] * self.trained, rest


def stack(shape: Shape, config: LayerConfig, source: Shard | None = None) -> list[Layer]:
    """All the blocks. Those of a decoder also attend to the output of `source`, its encoder."""
    shapes = shape.blocks()
    kinds = {id(one): one for one in shapes}
    layers = {kind: _block(Shard(one, config), source) for kind, one in kinds.items()}
    return [layers[id(one)] for one in shapes]


def _block(shard: Shard, source: Shard | None) -> Layer:
    config, parts = shard.config, _parts(shard, source)
    redone = _selected(parts, config) if config.recompute == "selective" else []
    whole, again = Stretch.chain(parts), Stretch.chain(redone)
    passed_on_bytes = shard.full_bytes + (source.full_bytes if source else 0)
    layer = Layer(
        name="block",
        forward=tuple(whole.forward),
        backward=(*again.forward, *whole.backward),
        tensors=tuple(whole.tensors),
        output_bytes=passed_on_bytes / config.tensor,  # tensor ranks each send a part
        saved_bytes=whole.saved_bytes - again.saved_bytes,
        working_bytes=again.saved_bytes + max(part.saved_bytes for part in parts),
    )
    return layer.with_recompute(config, shard.stream_bytes)


def _parts(shard: Shard, source: Shard | None) -> list[Stretch]:
    branches = [_self_attention(shard), _feed_forward(shard)]
    if source:
        branches.insert(1, _cross_attention(shard, source))
    norms, parts = shard.style.norms, list[Stretch]()
    for branch in branches:
        before = [shard.stream_norm()] if norms > 1 or not parts else []
        after = [shard.stream_norm()] if norms == 4 else []
        parts += [*before, *branch, *after, shard.residual()]
    return parts


def _selected(parts: list[Stretch], config: LayerConfig) -> list[Stretch]:
    """The parts that selective recomputation redoes."""
    if not (config.recompute_by_op and config.fused_attention):
        return [part for part in parts if part.kind == "attention"]
    # PyTorch keeps the block's input, attention, and every other product: about a third of them.
    thirds = [
        Stretch([replace(one, m=math.ceil(one.m / 3)) for one in matmuls], saved_bytes=part.saved_bytes / 2)
        for part in parts
        if part.kind == "product"
        for matmuls in [[step for step in kernels_of(part.forward) if isinstance(step, Matmul)]]
    ]
    return [part for part in parts[1:] if part.kind == "pointwise"] + thirds


def _self_attention(shard: Shard) -> list[Stretch]:
    shape, latent = shard.shape, shard.shape.latent
    inward = _latent_projections(shard, latent) if latent else _projections(shard)
    core = _core(shard, shard, causal=not shape.encoder, window=shape.windows[0])
    return [*inward, core, shard.row_linear(shard.heads * _value_dim(shard), shard.style.out_bias)]


def _cross_attention(shard: Shard, source: Shard) -> list[Stretch]:
    """A decoder's queries, with keys and values from the encoder's output."""
    width, kv_width = _widths(shard)
    queries = shard.column_linear(width, shard.style.qkv_bias)
    queries.saved_bytes += shard.bytes(width)
    keys = source.column_linear(2 * kv_width, shard.style.qkv_bias)
    keys.saved_bytes = source.bytes(2 * kv_width)  # the input is the same for every block
    core = _core(shard, source, causal=False, window=0)
    return [queries, keys, core, shard.row_linear(width, shard.style.out_bias)]


def _widths(shard: Shard) -> tuple[int, int]:
    return shard.heads * shard.shape.head_dim, shard.kv_heads * shard.shape.head_dim


def _value_dim(shard: Shard) -> int:
    return shard.shape.latent.value_dim if shard.shape.latent else shard.shape.head_dim


def _projections(shard: Shard) -> list[Stretch]:
    style, (width, kv_width) = shard.style, _widths(shard)
    projection = shard.column_linear(width + 2 * kv_width, style.qkv_bias)
    projection.saved_bytes += shard.bytes(width + 2 * kv_width)
    norms = [
        shard.norm(shard.bytes(one), shard.shape.head_dim if style.qk_norm == "head" else one)
        for one in (width, kv_width)
        if style.qk_norm != "none"
    ]
    if style.positioning == "rotary":
        return [projection, *norms, _rotation(shard, width + kv_width)]
    return [projection, *norms, _rearranging(shard, width + 2 * kv_width)]


def _latent_projections(shard: Shard, latent: Latent) -> list[Stretch]:
    """The tensor ranks share the compression and gather its result; each then expands its own heads."""
    width, tensor = _widths(shard)[0], shard.config.tensor
    compressed = latent.query_rank + latent.kv_rank + latent.rotary_dim
    own_queries = 0 if latent.query_rank else width
    parts = [shard.column_linear(math.ceil(compressed / tensor) + own_queries, shard.style.qkv_bias)]
    if tensor > 1:
        gather = Exchange("tensor", "all_gather", shard.bytes(compressed))
        parts.append(Stretch([gather], [replace(gather, op="reduce_scatter")], kind="product"))
    kv_width = shard.heads * (shard.shape.head_dim - latent.rotary_dim + latent.value_dim)
    for rank, outputs in (latent.query_rank, width), (latent.kv_rank, kv_width):
        if rank:
            parts += [shard.norm(shard.bytes(rank), rank), shard.local_linear(rank, outputs, bias=False)]
    parts[-1].saved_bytes += shard.bytes(2 * width + shard.heads * latent.value_dim)
    return [*parts, _rotation(shard, (shard.heads + 1) * latent.rotary_dim), _rearranging(shard, 2 * width)]


def _rotation(shard: Shard, width: int) -> Stretch:
    return shard.pointwise(shard.bytes(width), (2, 2), (14, 14))


def _rearranging(shard: Shard, width: int) -> Stretch:
    """Splits and joins."""
    return shard.pointwise(shard.bytes(width), (1, 2), (1, 2))


def _core(shard: Shard, source: Shard, *, causal: bool, window: int) -> Stretch:
    keys, context = source.config.seq_len, shard.config.context
    if not shard.config.fused_attention:  # a window only masks scores that were computed all the same
        core = _standard(shard, keys)
    elif 0 < window < keys:
        early_shortfall = window**2 // (2 * keys) if causal else 0
        core = _fused(shard, window - early_shortfall, causal=False)
    else:
        core = _fused(shard, keys, causal=causal)
    if context > 1:
        kv_bytes = source.bytes(shard.kv_heads * (shard.shape.head_dim + _value_dim(shard)))
        _pass_keys_round(core, kv_bytes * (context - 1))
    return core


def _fused(shard: Shard, keys: int, *, causal: bool) -> Stretch:
    mean_dim = (shard.shape.head_dim + _value_dim(shard)) // 2
    sizes = shard.config.micro_batch, shard.heads, shard.kv_heads, shard.queries, keys, mean_dim
    kernel = Attention(*sizes, causal=causal)
    return Stretch(
        [kernel], [replace(kernel, backward=True)], 4.0 * shard.tokens * shard.heads, kind="attention"
    )


def _standard(shard: Shard, keys: int) -> Stretch:
    batch, dropout = shard.config.micro_batch * shard.heads, shard.dropout
    scores = Matmul(shard.queries, keys, shard.shape.head_dim, batch)
    values = Matmul(shard.queries, _value_dim(shard), keys, batch)
    cells = batch * shard.queries * keys
    score_bytes = cells * shard.config.value_bytes
    # Scaling, masking and softmax, then dropout.
    softmax = shard.pointwise(score_bytes, (2, 3), (6, 5))
    drop = [Pointwise(2 * score_bytes + cells)] * dropout
    merge = Pointwise(2 * shard.bytes(shard.heads * _value_dim(shard)))
    gradients = [(one.input_gradient(), one.operand_gradient(weights=False)) for one in (values, scores)]
    return Stretch(
        [scores, *softmax.forward, *drop, values, merge],
        [merge, *gradients[0], *drop, *softmax.backward, *gradients[1]],
        score_bytes + (score_bytes + cells) * dropout,
        kind="attention",
    )


def _pass_keys_round(core: Stretch, size_bytes: float) -> None:
    """Ring attention: keys and values circle the context group, and later their gradients too."""
    core.forward = [Exchange("context", "send_recv", size_bytes, kernels_of(core.forward))]
    core.backward = [Exchange("context", "send_recv", 2 * size_bytes, kernels_of(core.backward))]


def _feed_forward(shard: Shard) -> list[Stretch]:
    shape = shard.shape
    shared = _mlp(shard, shape.shared_ffn) if shape.shared_ffn else []
    return (_experts(shard) if shape.experts > 1 else _mlp(shard, shape.ffn)) + shared


def _mlp(shard: Shard, ffn: int) -> list[Stretch]:
    width, bias = math.ceil(ffn / shard.config.tensor), shard.style.mlp_bias
    widen = shard.column_linear(width * (2 if shard.shape.gated else 1), bias)
    return [widen, _activation(shard, shard.bytes(width)), shard.row_linear(width, bias)]


def _activation(shard: Shard, size_bytes: float) -> Stretch:
    if not shard.shape.gated:
        return replace(shard.pointwise(size_bytes, (2, 3), (2, 3)), saved_bytes=size_bytes)
    part = shard.pointwise(size_bytes, (3, 5), (5, 9))
    return replace(part, saved_bytes=size_bytes * (2 if shard.config.compiled else 3))


def _experts(shard: Shard) -> list[Stretch]:
    """Routing is taken to be balanced, and no token is dropped."""
    shape, config = shard.shape, shard.config
    own_tokens = math.ceil(shard.tokens / config.tensor)
    routed_bytes = own_tokens * shape.top_k * shape.hidden * config.value_bytes
    outward = _moves(shard, routed_bytes, "all_gather")
    homeward = _moves(shard, routed_bytes, "reduce_scatter")[::-1]
    # Without sequence parallelism, a tensor rank routes its share of the tokens but needs them all back.
    if config.tensor > 1 and not config.sequence:
        homeward.append(Exchange("tensor", "all_gather", shard.full_bytes))

    count, width = shape.experts // config.expert, math.ceil(shape.ffn / config.expert_tensor)
    rows = math.ceil(own_tokens * shape.top_k * config.expert_tensor / count)
    widen = Matmul(rows, width * (2 if shape.gated else 1), shape.hidden, count, quantized=True)
    narrow = Matmul(rows, shape.hidden, width, count, quantized=True)
    return [
        _router(shard, own_tokens),
        Stretch(outward, homeward, kind="product"),
        _expert_linear(shard, widen),
        _activation(shard, count * rows * width * config.value_bytes),
        _expert_linear(shard, narrow),
        Stretch(homeward, outward, kind="product"),
    ]


def _router(shard: Shard, tokens: int) -> Stretch:
    shape = shard.shape
    scoring = Matmul(tokens, shape.experts, shape.hidden)
    choosing = Pointwise(16.0 * tokens * shape.experts, launches=12)
    return Stretch(
        [scoring, choosing],
        [choosing, *shard.gradients(scoring)],
        shard.stream_bytes,
        [Parameter((shape.experts, shape.hidden), shard.trained)],
    )


def _moves(
    shard: Shard, routed_bytes: float, among_tensor: Literal["all_gather", "reduce_scatter"]
) -> list[Step]:
    """Tokens on their way to their experts: sorted, exchanged, and sorted by expert again."""
    config, sort = shard.config, Pointwise(2 * routed_bytes, launches=3)
    steps: list[Step] = [sort]
    if config.expert > 1:
        share = _distinct_share(config.dispatch_nodes, shard.shape.top_k)
        steps += [Exchange("expert", "all_to_all", routed_bytes * share), sort]
    if config.expert_tensor > 1:
        steps.append(Exchange("tensor", among_tensor, routed_bytes * config.expert_tensor))
    return steps


def _distinct_share(nodes: int, top_k: int) -> float:
    """The nodes that a token's experts are likely to be on, for each of those experts."""
    return nodes * (1 - (1 - 1 / nodes) ** top_k) / top_k if nodes > 1 else 1.0


def _expert_linear(shard: Shard, product: Matmul) -> Stretch:
    outputs = product.batch * product.n
    shapes = [(outputs, product.k), *[(outputs,)] * shard.style.mlp_bias]
    return Stretch(
        [product],
        shard.gradients(product),
        product.batch * product.m * product.k * shard.config.value_bytes,
        [Parameter(shape, shard.trained, expert=True) for shape in shapes],
        kind="product",
    )
