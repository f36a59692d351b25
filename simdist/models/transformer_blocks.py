"""A transformer's blocks as one GPU runs them: attention or another mixer, and an MLP or its experts."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from simdist.models.experts import routed_experts
from simdist.models.kernels import Attention, Matmul, Pointwise
from simdist.models.layer import Exchange, Layer, LayerConfig, Step, kernels_of
from simdist.models.mixers import mixed
from simdist.models.tape import Operator, Tensor
from simdist.models.transformer_operators import UNNAMED, Shard, Sweeps
from simdist.models.transformer_shape import Indexer, Latent, Shape


def stack(shape: Shape, config: LayerConfig, source: tuple[Shape, LayerConfig] | None = None) -> list[Layer]:
    """All the blocks. Those of a decoder also attend to the output of `source`, its encoder."""
    shapes = shape.blocks()
    kinds = {id(one): one for one in shapes}
    layers = {kind: _block(Shard(one, config), source) for kind, one in kinds.items()}
    return [layers[id(one)] for one in shapes]


def mtp_blocks(shape: Shape, config: LayerConfig) -> list[Layer]:
    """Each joins the last block's result to the next token's embedding, and ends in a norm for the head.

    As in Megatron-Core 0.21, transformer/multi_token_prediction.py.
    """
    if not shape.mtp_layers:
        return []
    shard, hidden = Shard(shape.mtp_block(), config), shape.hidden
    given = shard.stream()
    embedded = shard.sweep([given], Sweeps(2, 2), Sweeps(3, 2))
    pair = [shard.norm(one, hidden) for one in (given, embedded)]
    (joined,) = _rearranged(shard, pair, [2 * given.values])
    width = math.ceil(hidden / config.tensor)
    (narrowed,) = shard.projections(joined, 2 * hidden, {UNNAMED: width}, bias=False, split="columns")
    gather = [Exchange("tensor", "all_gather", shard.full_bytes)] * (config.tensor > 1)
    stream = shard.tape.record(Operator([narrowed], [shard.stream()], gather))
    output = shard.norm(_through_branches(shard, stream, None), hidden)
    sent_bytes = (1 + shape.mtp_layers) * shard.full_bytes / config.tensor
    return [shard.tape.layer("block", [given], output, sent_bytes)] * shape.mtp_layers


def whole_block(shard: Shard) -> AbstractContextManager[None]:
    """Around a block's operators: the checkpoint that recomputation puts there, if any."""
    return _checkpoint(shard, shard.config.recompute == "full" or _recomputes_by_operator(shard))


def _block(shard: Shard, encoder: tuple[Shape, LayerConfig] | None) -> Layer:
    source, given = Shard(*encoder, shard.tape) if encoder else None, shard.stream()
    output = _through_branches(shard, given, source)
    passed_on_bytes = shard.full_bytes + (source.full_bytes if source else 0)
    return shard.tape.layer("block", [given], output, passed_on_bytes / shard.config.tensor)  # a part each


def _through_branches(shard: Shard, stream: Tensor, source: Shard | None) -> Tensor:
    shape, norms, hidden = shard.shape, shard.style.norms, shard.shape.hidden
    branches: list[Callable[[Shard, Tensor], Tensor]] = []
    if shape.has("attention") or shape.has("mixer"):
        branches.append(_mixers)
    if source:
        branches.append(lambda shard, normed: _cross_attention(shard, normed, source))
    if shape.has("mlp"):
        branches.append(_feed_forward)
    normed = None
    with whole_block(shard):
        for branch in branches:
            # Any other norm is fused with the product that follows it.
            stands_alone = shape.experts > 1 if branch is _feed_forward else bool(shape.latent)
            with shard.tape.remaking(shard.config.remakes_outputs and stands_alone):
                normed = shard.norm(stream, hidden) if norms > 1 or not normed else normed
            result = branch(shard, normed)
            stream = shard.add(
                stream, shard.dropout(shard.norm(result, hidden) if norms == 4 else result, before_sum=True)
            )
    return stream


def _checkpoint(shard: Shard, is_wanted: bool) -> AbstractContextManager[None]:
    return shard.tape.checkpoint(stops_early=shard.code.stops_early) if is_wanted else nullcontext()


def _recomputes_by_operator(shard: Shard) -> bool:
    config = shard.config
    return config.recompute == "selective" and shard.code.recomputes_by_operator and config.fused_attention


def _mixers(shard: Shard, normed: Tensor) -> Tensor:
    """Attention, the other mixer, or the two side by side."""
    if not shard.shape.has("attention"):
        return mixed(shard, normed)
    attended = _self_attention(shard, normed)
    return shard.add(attended, mixed(shard, normed)) if shard.shape.has("mixer") else attended


def _self_attention(shard: Shard, normed: Tensor) -> Tensor:
    shape, latent = shard.shape, shard.shape.latent
    causal, window = not shape.encoder, shape.windows[0]
    operands = _latent_projections(shard, normed, latent) if latent else _projections(shard, normed)
    if shape.indexer and latent:
        if shape.has("indexer"):
            _choose_keys(shard, normed, shape.indexer, latent.query_rank)
        # Transformers turns the choice into a mask, under which no score is skipped.
        causal, window = (False, 0) if shard.code.follows_family else (causal, shape.indexer.top_k)
    attended = attention(shard, shard, operands, causal=causal, window=window)
    if shard.style.gates_attention:
        (gate,) = shard.projections(normed, shape.hidden, {"q": _widths(shard)[0]}, shard.style.qkv_bias)
        attended = shard.activation(attended, gate)
    return _output(shard, attended)


def _choose_keys(shard: Shard, normed: Tensor, indexer: Indexer, query_rank: int) -> None:
    """Every tensor rank scores every key, in 32 bits. No gradient passes through the choice."""
    config, hidden = shard.config, shard.shape.hidden
    matrices = (indexer.heads * indexer.head_dim, query_rank), (indexer.head_dim + indexer.heads, hidden)
    weights = [shard.weight(*one) for one in (*matrices, (2 * indexer.head_dim,))]
    rows = shard.queries * indexer.heads
    scoring = Matmul(
        rows, config.seq_len, indexer.head_dim, config.micro_batch, wide=shard.code.follows_family
    )
    scores_bytes = 4.0 * scoring.batch * scoring.m * scoring.n
    forward: list[Step] = [
        *(Matmul(shard.tokens, *one) for one in matrices),
        scoring,
        Pointwise(3 * scores_bytes, launches=12),
    ]
    chosen = Tensor(shard.tokens * min(indexer.top_k, config.seq_len), 4, needs_gradient=False)
    working_bytes = scores_bytes * (2 if shard.code.follows_family else 1 / indexer.heads)
    shard.tape.record(Operator([normed, *weights], [chosen], forward, scratch_bytes=(working_bytes, 0.0)))


def _cross_attention(shard: Shard, normed: Tensor, source: Shard) -> Tensor:
    """A decoder's queries, with keys and values from the encoder's output, which every block shares."""
    (width, kv_width), hidden, bias = _widths(shard), shard.shape.hidden, shard.style.qkv_bias
    queries = shard.projections(normed, hidden, {"q": width}, bias, "columns")
    pair = source.projections(source.stream(), hidden, {"k": kv_width, "v": kv_width}, bias, "columns")
    return _output(shard, attention(shard, source, [*queries, *pair], causal=False, window=0))


def _output(shard: Shard, attended: Tensor) -> Tensor:
    inputs = shard.heads * _value_dim(shard)
    return shard.projections(attended, inputs, {"o": shard.shape.hidden}, shard.style.out_bias, "rows")[0]


def _widths(shard: Shard) -> tuple[int, int]:
    return shard.heads * shard.shape.head_dim, shard.kv_heads * shard.shape.head_dim


def _value_dim(shard: Shard) -> int:
    return shard.shape.latent.value_dim if shard.shape.latent else shard.shape.head_dim


def _projections(shard: Shard, normed: Tensor) -> list[Tensor]:
    style, (width, kv_width) = shard.style, _widths(shard)
    widths = {"q": width, "k": kv_width, "v": kv_width}
    *scoring, values = shard.projections(normed, shard.shape.hidden, widths, style.qkv_bias, "columns")
    if style.qk_norm != "none":
        sizes = [shard.shape.head_dim] * 2 if style.qk_norm == "head" else [width, kv_width]
        scoring = [shard.norm(tensor, size) for tensor, size in zip(scoring, sizes, strict=True)]
    if style.positioning == "rotary":
        return [*map(shard.rotate, scoring), values]
    if shard.code.joins_projections or style.joins_projections:
        return _rearranged(shard, [*scoring, values], [one.values for one in (*scoring, values)])
    return [*scoring, values]


def _latent_projections(shard: Shard, normed: Tensor, latent: Latent) -> list[Tensor]:
    """The tensor ranks share the compression and gather its result; each then expands its own heads."""
    shape, tensor, width = shard.shape, shard.config.tensor, _widths(shard)[0]
    compressed = {"q": latent.query_rank, "k": latent.kv_rank + latent.rotary_dim}
    widths = {name: math.ceil(size / tensor) or width for name, size in compressed.items()}
    queries, pair = shard.projections(normed, shape.hidden, widths, shard.style.qkv_bias, "columns")
    if tensor > 1:
        size_bytes = shard.tokens * sum(compressed.values()) * shard.config.value_bytes
        gather = Exchange("tensor", "all_gather", size_bytes)
        whole = Tensor(shard.tokens * compressed["k"], pair.value_bytes)
        pair = shard.tape.record(Operator([pair], [whole], [gather], [replace(gather, op="reduce_scatter")]))
    if rank := latent.query_rank:
        (queries,) = shard.projections(shard.norm(queries, rank), rank, {"q": width}, bias=False)
    kv_width = shard.heads * (shape.head_dim - latent.rotary_dim + latent.value_dim)
    (pair,) = shard.projections(shard.norm(pair, latent.kv_rank), latent.kv_rank, {"v": kv_width}, bias=False)
    turned = shard.rotate(Tensor(shard.tokens * (shard.heads + 1) * latent.rotary_dim, queries.value_bytes))
    sizes = queries.values, queries.values, shard.tokens * shard.heads * latent.value_dim
    return _rearranged(shard, [queries, pair, turned], sizes)


def _rearranged(shard: Shard, tensors: list[Tensor], sizes: Sequence[float]) -> list[Tensor]:
    """Splits and joins."""
    outputs = [Tensor(size, tensors[0].value_bytes) for size in sizes]
    whole = Tensor(sum(sizes), tensors[0].value_bytes)
    shard.tape.record(Operator(tensors, outputs, Sweeps(1).kernels(whole), Sweeps(2).kernels(whole)))
    return outputs


def attention(shard: Shard, source: Shard, operands: list[Tensor], *, causal: bool, window: int) -> Tensor:
    """From the queries of `shard`, and the keys and values of `source`, to what each query finds."""
    config, keys = shard.config, source.config.seq_len
    operands = [shard.narrowed(one) for one in operands]
    # PyTorch has no fused kernel for grouped queries in 32 bits.
    lacks_kernel = operands[0].value_bytes > config.value_bytes and shard.kv_heads < shard.heads
    recomputes_elsewhere = config.remakes_outputs or _recomputes_by_operator(shard)
    with _checkpoint(shard, config.recompute == "selective" and not recomputes_elsewhere):
        if not config.fused_attention or lacks_kernel:  # a window only masks scores, which are all computed
            return _standard(shard, source, operands)
        keys = min(keys, config.packed_len or keys)
        if 0 < window < keys:
            early_shortfall = window**2 // (2 * keys) if causal else 0
            return _fused(shard, source, operands, window - early_shortfall, causal=False)
        return _fused(shard, source, operands, keys, causal=causal)


def _fused(shard: Shard, source: Shard, operands: list[Tensor], keys: int, *, causal: bool) -> Tensor:
    mean_dim = (shard.shape.head_dim + _value_dim(shard)) // 2
    parts = shard.config.context  # of the keys, each of which has a kernel of its own
    sizes = shard.config.micro_batch, shard.heads, shard.kv_heads, shard.queries, -(-keys // parts), mean_dim
    kernel, rows = Attention(*sizes, causal=causal), shard.tokens * shard.heads
    outputs = [
        Tensor(rows * _value_dim(shard), operands[0].value_bytes),
        Tensor(rows, 4, needs_gradient=False),
    ]
    # The parts' results are summed in 32 bits, as in torch 2.13, _context_parallel/_attention.py.
    summing = Sweeps(5, 2) if shard.code.fuses_all else Sweeps(15, 9)
    merged = summing.kernels(outputs[0])
    added = [step for one in operands for step in Sweeps(5).kernels(one)]
    forward: list[Step] = [kernel, *[kernel, *merged] * (parts - 1)]
    returning = replace(kernel, backward=True)
    steps = _round_the_ring(shard, source, forward, [returning, *[returning, *added] * (parts - 1)])
    is_kept = _recomputes_by_operator(shard)
    return shard.tape.record(Operator(operands, outputs, *steps, [*operands, *outputs], is_kept=is_kept))


def _standard(shard: Shard, source: Shard, operands: list[Tensor]) -> Tensor:
    queries, keys, values = operands
    config, batch, length = shard.config, shard.config.micro_batch * shard.heads, source.config.seq_len
    if shard.kv_heads < shard.heads:
        keys, values = _rearranged(
            shard, [keys, values], [one.values * shard.heads / shard.kv_heads for one in (keys, values)]
        )
    wide = queries.value_bytes > config.value_bytes
    scoring = Matmul(shard.queries, length, shard.shape.head_dim, batch, wide=wide)
    scores = _between(shard, queries, keys, scoring, source)
    if shard.code.fuses_all:
        shard.tape.buffer_bytes = scores.size_bytes  # Megatron's, for the product's first operand
        weights = shard.sweep([scores], Sweeps(2), Sweeps(3), "output")
    else:
        masked = shard.sweep([scores], Sweeps(4, 2), Sweeps(2))
        upcasts = shard.code.follows_family and shard.style.softmax_in_32_bits
        masked = shard.cast(masked, 4) if upcasts else shard.widened(masked)
        weights = shard.sweep([masked], Sweeps(2), Sweeps(3), "output")
    weights = shard.dropout(shard.cast(weights, queries.value_bytes))
    attended = _between(shard, weights, values, replace(scoring, n=_value_dim(shard), k=length))
    return shard.sweep([attended], Sweeps(2), Sweeps(2))  # the heads are merged


def _between(
    shard: Shard, left: Tensor, right: Tensor, product: Matmul, source: Shard | None = None
) -> Tensor:
    """A product of two activations. With a `source`, that one's keys pass round the ring meanwhile."""
    forward: list[Step] = [product]
    backward: list[Step] = [product.input_gradient(), product.operand_gradient(weights=False)]
    steps = _round_the_ring(shard, source, forward, backward) if source else (forward, backward)
    output = Tensor(product.batch * product.m * product.n, left.value_bytes)
    return shard.tape.record(Operator([left, right], [output], *steps, [left, right]))


def _round_the_ring(
    shard: Shard, source: Shard, forward: list[Step], backward: list[Step]
) -> tuple[list[Step], list[Step]]:
    """Ring attention: keys and values circle the context group, and later their gradients too."""
    config = shard.config
    if config.context == 1:
        return forward, backward
    width = shard.kv_heads * (shard.shape.head_dim + _value_dim(shard))
    size_bytes = source.tokens * width * config.value_bytes * (config.context - 1)
    return (
        [Exchange("context", "send_recv", size_bytes, kernels_of(forward))],
        [Exchange("context", "send_recv", 2 * size_bytes, kernels_of(backward))],
    )


def _feed_forward(shard: Shard, normed: Tensor) -> Tensor:
    shape = shard.shape
    if shape.experts == 1:
        return _mlp(shard, normed, shape.ffn)
    if width := shape.expert_hidden:
        narrow = Shard(replace(shape, hidden=width), shard.config, shard.tape)
        routed = routed_experts(narrow, shard.on_stream(normed, shape.hidden, width))
        routed = shard.on_stream(routed, width, shape.hidden)
    elif shard.style.runs_all_experts and shard.code.follows_family and shard.config.expert == 1:
        routed = routed_experts(Shard(replace(shape, top_k=shape.experts), shard.config, shard.tape), normed)
    else:
        routed = routed_experts(shard, normed)
    return shard.add(routed, _mlp(shard, normed, shape.shared_ffn)) if shape.shared_ffn else routed


def _mlp(shard: Shard, normed: Tensor, ffn: int) -> Tensor:
    shape, bias = shard.shape, shard.style.mlp_bias
    width = math.ceil(ffn / shard.config.tensor)
    widths = dict.fromkeys(shape.widening_targets, width)
    hidden = shard.activation(*shard.projections(normed, shape.hidden, widths, bias, "columns")[::-1])
    return shard.projections(hidden, width, {"down": shape.hidden}, bias, "rows")[0]
