"""What mixes tokens in place of attention, as one GPU runs it: linear attention, Mamba, a short convolution.

The layers are those of transformers 5.27 (models/{qwen3_next,kimi_linear,mamba,mamba2,lfm2}). As in
Megatron-Core 0.21 (ssm/), tensor ranks share the heads, and context ranks trade their tokens for heads.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Exchange
from simdist.models.scans import Scan, scan
from simdist.models.tape import Operator, Tensor
from simdist.models.transformer_operators import UNNAMED, Shard, Split, Sweeps
from simdist.models.transformer_shape import Mixer


def mixed(shard: Shard, normed: Tensor) -> Tensor:
    """What the shape's mixer makes of a block's normed input."""
    mixer, tensor = shard.shape.mixer, shard.config.tensor
    assert mixer
    own = replace(mixer, heads=mixer.heads // tensor, key_heads=math.ceil(mixer.key_heads / tensor))
    return _MIXERS[mixer.kind](shard, normed, own)


def _delta_net(shard: Shard, normed: Tensor, mixer: Mixer) -> Tensor:
    """Kimi's has a decay for each channel, and makes that and its gate through a narrow layer."""
    hidden, width, key_width = shard.shape.hidden, mixer.width, mixer.key_heads * mixer.key_dim
    joined = _linear(shard, normed, hidden, 2 * key_width + width, split="columns")
    if mixer.kind == "channel-delta":
        gate, decay = (
            _linear(shard, _linear(shard, normed, hidden, mixer.key_dim), mixer.key_dim, width)
            for _ in range(2)
        )
    else:
        gate, decay = (_linear(shard, normed, hidden, one) for one in (width, mixer.heads))
    strength = shard.sweep([_linear(shard, normed, hidden, mixer.heads)], Sweeps(2), Sweeps(3), "output")
    rates = [shard.weight(mixer.heads), shard.weight(round(decay.values / shard.tokens))]
    decay = shard.sweep([shard.cast(decay, 4), *rates], Sweeps(6, 5), Sweeps(10, 7), "inputs")
    convolved = _convolved(shard, _traded(shard, joined), mixer)
    # Each head is given its own copy of the queries and keys that it shares.
    operands = Tensor(shard.tokens * (2 * mixer.heads * mixer.key_dim + width), convolved.value_bytes)
    copy = [Pointwise(convolved.size_bytes + operands.size_bytes, launches=3)]
    shard.tape.record(Operator([convolved], [operands], copy, copy))
    scanned = _traded(shard, scan(shard, _sizes(mixer), [operands, decay, strength]))
    if shard.code.fused_kernels:
        gated = _gated_norm(shard, scanned, gate, mixer.value_dim)
    else:
        gated = shard.activation(shard.norm(scanned, mixer.value_dim), shard.cast(gate, 4))
    return _output(shard, shard.cast(gated, scanned.value_bytes), mixer)


def _mamba(shard: Shard, normed: Tensor, mixer: Mixer) -> Tensor:
    """Its kernel makes the convolution and the time steps again, unless norms come between them."""
    width, hidden = mixer.width, shard.shape.hidden
    inner = _traded(shard, _linear(shard, normed, hidden, width, bias=mixer.bias, split="columns"))
    gate = _linear(shard, normed, hidden, width, bias=mixer.bias)
    with nullcontext() if mixer.has_norm else _redone(shard):
        convolved = _convolved(shard, inner, mixer)
        selection = _linear(shard, convolved, width, mixer.step_rank + 2 * mixer.key_dim)
        if shard.config.tensor > 1:
            summing = [Exchange("tensor", "all_reduce", selection.size_bytes)]
            selection = shard.tape.record(Operator([selection], [selection.like()], summing, summing))
        if mixer.has_norm:
            selection = shard.norm(selection, mixer.step_rank + 2 * mixer.key_dim)
        steps = _linear(shard, selection, mixer.step_rank, width, bias=True)
        weights = [shard.weight(width, mixer.key_dim), shard.weight(width)]
        scanned = scan(shard, _sizes(mixer), [convolved, steps, selection, gate, *weights])
    return _output(shard, _traded(shard, scanned), mixer)


def _mamba2(shard: Shard, normed: Tensor, mixer: Mixer) -> Tensor:
    """Its kernel keeps only the first product's result and the scan's."""
    hidden, channels = shard.shape.hidden, mixer.width + 2 * mixer.key_heads * mixer.key_dim
    joined = _linear(
        shard, normed, hidden, channels + mixer.width + mixer.heads, bias=mixer.bias, split="columns"
    )
    widths = channels, mixer.width, mixer.heads
    inner, gate, steps = parts = [Tensor(shard.tokens * one, joined.value_bytes) for one in widths]
    shard.tape.record(Operator([_traded(shard, joined)], parts))
    with _redone(shard):
        weights = [shard.weight(mixer.heads) for _ in range(3)]
        scanned = scan(shard, _sizes(mixer), [_convolved(shard, inner, mixer), steps, *weights])
    scanned = _traded(shard, scanned)
    with _redone(shard):
        return _output(shard, _gated_norm(shard, scanned, gate, mixer.width * mixer.has_norm), mixer)


def _short_convolution(shard: Shard, normed: Tensor, mixer: Mixer) -> Tensor:
    """LFM2's, between two gates."""
    joined = _linear(shard, normed, shard.shape.hidden, 3 * mixer.width, bias=mixer.bias, split="columns")
    before, after, inner = parts = [Tensor(joined.values / 3, joined.value_bytes) for _ in range(3)]
    shard.tape.record(Operator([joined], parts, backward=Sweeps(2).kernels(joined)))
    gated = shard.sweep([before, inner], Sweeps(3), Sweeps(6, 2), "inputs")
    convolved = _traded(shard, _convolved(shard, _traded(shard, gated), mixer))
    return _output(shard, shard.sweep([after, convolved], Sweeps(3), Sweeps(6, 2), "inputs"), mixer)


def _sizes(mixer: Mixer) -> Scan:
    return Scan(mixer.kind, mixer.heads, mixer.key_dim, mixer.value_dim, mixer.key_heads, mixer.chunk)


def _linear(
    shard: Shard, tensor: Tensor, inputs: int, outputs: int, *, bias: bool = False, split: Split = "none"
) -> Tensor:
    rows = Matmul(shard.tokens, 0, inputs, quantized=True)
    return shard.linear(tensor, rows, {UNNAMED: outputs}, bias, split)[0]


def _output(shard: Shard, tensor: Tensor, mixer: Mixer) -> Tensor:
    return _linear(shard, tensor, mixer.width, shard.shape.hidden, bias=mixer.bias, split="rows")


def _convolved(shard: Shard, tensor: Tensor, mixer: Mixer) -> Tensor:
    channels = round(tensor.values / shard.tokens)
    weights = [shard.weight(channels, mixer.taps), *[shard.weight(channels) for _ in range(mixer.taps_bias)]]
    return scan(shard, Scan("convolution", channels, mixer.taps, 1), [tensor, *weights])


def _gated_norm(shard: Shard, tensor: Tensor, gate: Tensor, width: int) -> Tensor:
    """One kernel. Without a `width` it only gates."""
    weights = [shard.weight(width)] if width else []
    output = tensor.like()
    steps = Sweeps(3).kernels(output), Sweeps(5).kernels(output)
    return shard.tape.record(Operator([tensor, gate, *weights], [output], *steps, [tensor, gate]))


def _redone(shard: Shard) -> AbstractContextManager[None]:
    """All but the last operator inside run again in the backward pass. Adapters break such a kernel up."""
    return shard.tape.checkpoint(stops_early=True) if shard.trained else nullcontext()


def _traded(shard: Shard, tensor: Tensor) -> Tensor:
    """Between some tokens of every head and every token of some heads."""
    if shard.config.context == 1:
        return tensor
    trade = [Exchange("context", "all_to_all", tensor.size_bytes)]
    return shard.tape.record(Operator([tensor], [tensor.like()], trade, trade))


_MIXERS = {
    "delta": _delta_net,
    "channel-delta": _delta_net,
    "mamba": _mamba,
    "mamba2": _mamba2,
    "convolution": _short_convolution,
}
