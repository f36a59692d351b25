"""A block's attention, with its projections."""

import math
from dataclasses import replace

from simdist.models.kernels import Attention, Matmul, Pointwise
from simdist.models.layer import Exchange, kernels_of
from simdist.models.shape import Latent
from simdist.models.shard import Part, Shard


def self_attention(shard: Shard) -> list[Part]:
    shape, latent = shard.shape, shard.shape.latent
    inward = _latent_projections(shard, latent) if latent else _projections(shard)
    core = _core(shard, shard, causal=not shape.encoder, window=shape.windows[0])
    return [*inward, core, shard.row_linear(shard.heads * _value_dim(shard), shard.style.out_bias)]


def cross_attention(shard: Shard, source: Shard) -> list[Part]:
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


def _projections(shard: Shard) -> list[Part]:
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


def _latent_projections(shard: Shard, latent: Latent) -> list[Part]:
    """The tensor ranks share the compression and gather its result; each then expands its own heads."""
    width, tensor = _widths(shard)[0], shard.setting.tensor
    compressed = latent.query_rank + latent.kv_rank + latent.rotary_dim
    own_queries = 0 if latent.query_rank else width
    parts = [shard.column_linear(math.ceil(compressed / tensor) + own_queries, shard.style.qkv_bias)]
    if tensor > 1:
        gather = Exchange("tensor", "all_gather", shard.bytes(compressed))
        parts.append(Part([gather], [replace(gather, op="reduce_scatter")], kind="product"))
    kv_width = shard.heads * (shard.shape.head_dim - latent.rotary_dim + latent.value_dim)
    for rank, outputs in (latent.query_rank, width), (latent.kv_rank, kv_width):
        if rank:
            parts += [shard.norm(shard.bytes(rank), rank), shard.local_linear(rank, outputs, bias=False)]
    parts[-1].saved_bytes += shard.bytes(2 * width + shard.heads * latent.value_dim)
    return [*parts, _rotation(shard, (shard.heads + 1) * latent.rotary_dim), _rearranging(shard, 2 * width)]


def _rotation(shard: Shard, width: int) -> Part:
    return shard.pointwise(shard.bytes(width), (2, 2), (14, 14))


def _rearranging(shard: Shard, width: int) -> Part:
    """Splits and joins."""
    return shard.pointwise(shard.bytes(width), (1, 2), (1, 2))


def _core(shard: Shard, source: Shard, *, causal: bool, window: int) -> Part:
    keys, context = source.setting.seq_len, shard.setting.context
    if not shard.setting.fused_attention:  # a window only masks scores that were computed all the same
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


def _fused(shard: Shard, keys: int, *, causal: bool) -> Part:
    mean_dim = (shard.shape.head_dim + _value_dim(shard)) // 2
    sizes = shard.setting.micro_batch, shard.heads, shard.kv_heads, shard.queries, keys, mean_dim
    kernel = Attention(*sizes, causal=causal)
    return Part(
        [kernel], [replace(kernel, backward=True)], 4.0 * shard.tokens * shard.heads, kind="attention"
    )


def _standard(shard: Shard, keys: int) -> Part:
    batch, dropout = shard.setting.micro_batch * shard.heads, shard.dropout
    scores = Matmul(shard.queries, keys, shard.shape.head_dim, batch)
    values = Matmul(shard.queries, _value_dim(shard), keys, batch)
    cells = batch * shard.queries * keys
    score_bytes = cells * shard.setting.value_bytes
    # Scaling, masking and softmax, then dropout.
    softmax = shard.pointwise(score_bytes, (2, 3), (6, 5))
    drop = [Pointwise(2 * score_bytes + cells)] * dropout
    merge = Pointwise(2 * shard.bytes(shard.heads * _value_dim(shard)))
    gradients = [(one.input_gradient(), one.operand_gradient(weights=False)) for one in (values, scores)]
    return Part(
        [scores, *softmax.forward, *drop, values, merge],
        [merge, *gradients[0], *drop, *softmax.backward, *gradients[1]],
        score_bytes + (score_bytes + cells) * dropout,
        kind="attention",
    )


def _pass_keys_round(core: Part, size_bytes: float) -> None:
    """Ring attention: keys and values circle the context group, and later their gradients too."""
    core.forward = [Exchange("context", "send_recv", size_bytes, kernels_of(core.forward))]
    core.backward = [Exchange("context", "send_recv", 2 * size_bytes, kernels_of(core.backward))]
