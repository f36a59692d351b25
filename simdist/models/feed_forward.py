"""A block's MLP, or its experts."""

import math
from dataclasses import replace
from typing import Literal

from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Exchange, Step, Tensor
from simdist.models.shard import Part, Shard


def feed_forward(shard: Shard) -> list[Part]:
    shape = shard.shape
    shared = _mlp(shard, shape.shared_ffn) if shape.shared_ffn else []
    return (_experts(shard) if shape.experts > 1 else _mlp(shard, shape.ffn)) + shared


def _mlp(shard: Shard, ffn: int) -> list[Part]:
    width, bias = math.ceil(ffn / shard.setting.tensor), shard.style.mlp_bias
    widen = shard.column_linear(width * (2 if shard.shape.gated else 1), bias)
    return [widen, _activation(shard, shard.bytes(width)), shard.row_linear(width, bias)]


def _activation(shard: Shard, size_bytes: float) -> Part:
    if not shard.shape.gated:
        return replace(shard.pointwise(size_bytes, (2, 3), (2, 3)), saved_bytes=size_bytes)
    part = shard.pointwise(size_bytes, (3, 5), (5, 9))
    return replace(part, saved_bytes=size_bytes * (2 if shard.setting.compiled else 3))


def _experts(shard: Shard) -> list[Part]:
    """Routing is taken to be balanced, and no token is dropped."""
    shape, setting = shard.shape, shard.setting
    own_tokens = math.ceil(shard.tokens / setting.tensor)
    routed_bytes = own_tokens * shape.top_k * shape.hidden * setting.value_bytes
    outward = _moves(shard, routed_bytes, "all_gather")
    homeward = _moves(shard, routed_bytes, "reduce_scatter")[::-1]
    # Without sequence parallelism, a tensor rank routes its share of the tokens but needs them all back.
    if setting.tensor > 1 and not setting.sequence:
        homeward.append(Exchange("tensor", "all_gather", shard.full_bytes))

    count, width = shape.experts // setting.expert, math.ceil(shape.ffn / setting.expert_tensor)
    rows = math.ceil(own_tokens * shape.top_k * setting.expert_tensor / count)
    widen = Matmul(rows, width * (2 if shape.gated else 1), shape.hidden, count, quantized=True)
    narrow = Matmul(rows, shape.hidden, width, count, quantized=True)
    return [
        _router(shard, own_tokens),
        Part(outward, homeward, kind="product"),
        _expert_linear(shard, widen),
        _activation(shard, count * rows * width * setting.value_bytes),
        _expert_linear(shard, narrow),
        Part(homeward, outward, kind="product"),
    ]


def _router(shard: Shard, tokens: int) -> Part:
    shape = shard.shape
    scoring = Matmul(tokens, shape.experts, shape.hidden)
    choosing = Pointwise(16.0 * tokens * shape.experts, launches=12)
    return Part(
        [scoring, choosing],
        [choosing, scoring.input_gradient(), *[scoring.operand_gradient()] * shard.trained],
        shard.stream_bytes,
        [Tensor((shape.experts, shape.hidden), shard.trained)],
    )


def _moves(
    shard: Shard, routed_bytes: float, among_tensor: Literal["all_gather", "reduce_scatter"]
) -> list[Step]:
    """Tokens on their way to their experts: sorted, exchanged, and sorted by expert again."""
    setting, sort = shard.setting, Pointwise(2 * routed_bytes, launches=3)
    steps: list[Step] = [sort]
    if setting.expert > 1:
        share = _distinct_share(setting.dispatch_nodes, shard.shape.top_k)
        steps += [Exchange("expert", "all_to_all", routed_bytes * share), sort]
    if setting.expert_tensor > 1:
        steps.append(Exchange("tensor", among_tensor, routed_bytes * setting.expert_tensor))
    return steps


def _distinct_share(nodes: int, top_k: int) -> float:
    """The nodes that a token's experts are likely to be on, for each of those experts."""
    return nodes * (1 - (1 - 1 / nodes) ** top_k) / top_k if nodes > 1 else 1.0


def _expert_linear(shard: Shard, product: Matmul) -> Part:
    outputs = product.batch * product.n
    shapes = [(outputs, product.k), *[(outputs,)] * shard.style.mlp_bias]
    return Part(
        [product],
        [product.input_gradient(), *[product.operand_gradient()] * shard.trained],
        product.batch * product.m * product.k * shard.setting.value_bytes,
        [Tensor(shape, shard.trained, expert=True) for shape in shapes],
        kind="product",
    )
