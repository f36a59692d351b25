"""A mixture of experts as its busiest GPU runs it, for which the others wait. No token is dropped."""

import math
from typing import Literal

from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Exchange, NodeDispatch, Step
from simdist.models.tape import Operator, Tensor
from simdist.models.transformer_operators import Shard, Sweeps


def routed_experts(shard: Shard, normed: Tensor) -> Tensor:
    """The weighted sum of what each token's experts make of it."""
    shape, config, looped = shard.shape, shard.config, shard.code.experts == "loop"
    own_tokens = math.ceil(shard.tokens / config.tensor)
    count = shape.experts // config.expert
    visits = own_tokens * shape.top_k * config.expert_imbalance
    rows = math.ceil(visits * config.expert_tensor / count)
    routed_bytes = visits * shape.hidden * config.value_bytes
    outward, homeward = (
        _moves(shard, routed_bytes, "all_gather"),
        _moves(shard, routed_bytes, "reduce_scatter")[::-1],
    )
    # Without sequence parallelism, a tensor rank routes its share of the tokens but needs them all back.
    if config.tensor > 1 and not config.sequence:
        homeward.append(Exchange("tensor", "all_gather", shard.full_bytes))

    choices = _router(shard, normed, own_tokens)
    routed = Tensor(count * rows * shape.hidden, normed.value_bytes, pieces=count if looped else 1)
    shard.tape.record(Operator([normed], [routed], outward, homeward))
    results = _mlps(shard, routed, Matmul(rows, 0, shape.hidden, count, quantized=True))
    weighing, saves = [], []
    if shard.code.follows_family:  # the results are put back in order and weighed, and each step saves them
        placed = shard.sweep([results], Sweeps(2), Sweeps(2), "inputs")
        results, weighing, saves = placed, Sweeps(5, 2).kernels(placed), [placed]
    summed = normed.like()
    return shard.tape.record(
        Operator([results, choices], [summed], weighing + homeward, outward + weighing, saves)
    )


def _router(shard: Shard, normed: Tensor, tokens: int) -> Tensor:
    shape = shard.shape
    scoring = Matmul(tokens, shape.experts, shape.hidden)
    (scores,) = shard.product(normed, [shard.weight(shape.experts, shape.hidden)], scoring)
    return shard.sweep([scores], Sweeps(8, 12), Sweeps(8, 12), "output")


def _mlps(shard: Shard, routed: Tensor, rows: Matmul) -> Tensor:
    """Every expert's, in one product or in a loop."""
    shape, bias = shard.shape, shard.style.mlp_bias
    width = math.ceil(shape.ffn / shard.config.expert_tensor)
    widths = dict.fromkeys(shape.widening_targets, width)
    matrices = [{name: width} for name in widths] if shard.code.experts == "loop" else [widths]
    widened = [one for each in matrices for one in shard.linear(routed, rows, each, bias, expert=True)]
    narrowing = Matmul(rows.m, 0, width, rows.batch, quantized=True)
    with shard.tape.remaking(shard.config.remakes_outputs):
        activated = shard.activation(*widened[::-1])
    return shard.linear(activated, narrowing, {"down": shape.hidden}, bias, expert=True)[0]


def _moves(
    shard: Shard, routed_bytes: float, among_tensor: Literal["all_gather", "reduce_scatter"]
) -> list[Step]:
    """Tokens on their way to their experts: sorted, exchanged, and sorted by expert again."""
    config = shard.config
    visits = shard.shape.experts // config.expert if shard.code.experts == "loop" else 1
    sort = Pointwise(2 * routed_bytes, launches=3 * visits)
    steps: list[Step] = [sort]
    if config.expert > 1:
        share = _dispatched_share(shard, config.dispatch) if config.dispatch else 1.0
        steps += [Exchange("expert", "all_to_all", routed_bytes * share), sort]
    if config.expert_tensor > 1:
        steps.append(Exchange("tensor", among_tensor, routed_bytes * config.expert_tensor))
    return steps


def _dispatched_share(shard: Shard, dispatch: NodeDispatch) -> float:
    """Of a plain all-to-all's time. A token goes once to each node that it needs, and on over NVLink."""
    top_k, remote = shard.shape.top_k, 1 - 1 / dispatch.nodes
    copies = dispatch.nodes * (1 - remote**top_k)
    padding = max(dispatch.least_token_bytes / (shard.shape.hidden * shard.config.value_bytes), 1.0)
    return dispatch.time_share * max(
        padding * copies / top_k, min(dispatch.network_over_nvlink / remote, 1.0)
    )
