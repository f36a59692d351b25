"""The fused kernels that carry a state along a sequence: their work, and what they save.

Read from flash-linear-attention 0.6.2 (ops/gated_delta_rule/chunk.py, ops/kda/chunk.py, ops/common/) and
mamba-ssm 2.3.2 (ops/triton/ssd_combined.py, ops/selective_scan_interface.py). A kernel's products are
timed as batched products, and its backward pass as two for each of them, after those that it redoes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Step
from simdist.models.tape import Operator, Tensor
from simdist.models.transformer_operators import Shard
from simdist.models.transformer_shape import MixerKind

_SELECTIVE_FLOPS = 9  # assumed for each token and value of the state: decay, input, scan and output

_LIBRARIES: dict[MixerKind, str] = {
    "delta": "flash-linear-attention",
    "channel-delta": "flash-linear-attention",
    "mamba": "mamba-ssm",
    "mamba2": "mamba-ssm",
    "convolution": "causal-conv1d",
}


@dataclass(frozen=True, slots=True)
class Scan:
    """Each of `heads` keeps a state of `key_dim` × `value_dim`. A convolution's state is its last inputs."""

    kind: MixerKind
    heads: int
    key_dim: int
    value_dim: int
    key_heads: int = 1  # or groups, whose heads share their keys
    chunk: int = 64  # tokens that are taken together


def scan_caveat(kind: MixerKind) -> str:
    """What a user should know of how this kind is timed."""
    return (
        f"Mixers that replace attention are timed from the shapes of {_LIBRARIES[kind]}'s fused kernels, "
        "which no real run has checked. Without that package they are slower and need more memory."
    )


def scan(shard: Shard, sizes: Scan, operands: Sequence[Tensor]) -> Tensor:
    """Records the kernel, over all of the shard's tokens. It saves its operands."""
    value_bytes = shard.config.value_bytes
    output = Tensor(shard.tokens * sizes.heads * sizes.value_dim, value_bytes)
    if sizes.kind in ("convolution", "mamba"):
        return _streamed(shard, sizes, operands, output)
    chunks = math.ceil(
        shard.config.micro_batch * math.ceil(shard.config.seq_len / sizes.chunk) / shard.config.context
    )
    chunked = _state_space_dual if sizes.kind == "mamba2" else _delta_rule
    return shard.tape.record(chunked(sizes, chunks, operands, output))


def _streamed(shard: Shard, sizes: Scan, operands: Sequence[Tensor], output: Tensor) -> Tensor:
    """One kernel each way, whose state never leaves the chip. Mamba's is bound by its 32-bit arithmetic."""
    read_bytes = sum(one.size_bytes for one in operands)
    forward: list[Step] = [Pointwise(read_bytes + output.size_bytes)]
    backward: list[Step] = [Pointwise(2 * read_bytes + output.size_bytes)]
    if sizes.kind == "mamba":
        depth = math.ceil(_SELECTIVE_FLOPS * sizes.key_dim / 2)
        arithmetic = Matmul(shard.tokens, sizes.heads * sizes.value_dim, depth, wide=True)
        forward, backward = [*forward, arithmetic], [*backward, *[arithmetic] * 3]
    return shard.tape.record(Operator(operands, [output], forward, backward, operands))


def _delta_rule(sizes: Scan, chunks: int, operands: Sequence[Tensor], output: Tensor) -> Operator:
    chunk, keys, values, batch = sizes.chunk, sizes.key_dim, sizes.value_dim, chunks * sizes.heads
    scores = Matmul(chunk, chunk, keys, batch)  # of keys with keys, and of queries with keys
    redone = [
        Matmul(chunk, keys + values, chunk, batch),  # the chunk's keys and values, corrected for one another
        Matmul(chunk, values, keys, batch),  # what the state already holds of them
        Matmul(keys, values, chunk, batch),  # the next state
    ]
    products = [scores, *redone, scores, Matmul(chunk, values, keys + chunk, batch)]
    triangles = Tensor(
        batch * chunk**2 * (2 if sizes.kind == "channel-delta" else 1), output.value_bytes, False
    )
    normed_bytes = 2 * batch * chunk * keys * output.value_bytes  # queries and keys
    around = Pointwise(2 * normed_bytes + 3 * triangles.size_bytes, launches=4)
    working_bytes = batch * (keys * values + chunk * (keys + 2 * values)) * output.value_bytes
    return Operator(
        operands,
        [output, triangles],
        [around, *products],
        [*redone, *_gradients(products), around],
        [*operands, triangles],
        (working_bytes, 2 * working_bytes),
    )


def _state_space_dual(sizes: Scan, chunks: int, operands: Sequence[Tensor], output: Tensor) -> Operator:
    chunk, state, values, batch = sizes.chunk, sizes.key_dim, sizes.value_dim, chunks * sizes.heads
    scores = Matmul(chunk, chunk, state, chunks * sizes.key_heads)
    states = Matmul(values, state, chunk, batch)
    products = [scores, states, Matmul(chunk, values, state + chunk, batch)]
    states_bytes = 4.0 * batch * values * state
    passing = Pointwise(2 * states_bytes, launches=2)  # from chunk to chunk, after the decays are summed
    working_bytes = 2 * states_bytes + 4.0 * scores.batch * chunk**2
    return Operator(
        operands,
        [output],
        [*products, passing],
        [scores, states, passing, *_gradients(products), passing],
        operands,
        (working_bytes, 2 * working_bytes),
    )


def _gradients(products: Sequence[Matmul]) -> list[Step]:
    return [one for each in products for one in (each.input_gradient(), each.operand_gradient(weights=False))]
