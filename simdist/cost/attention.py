"""A fused attention kernel's time. Each SM takes a block of queries and walks along the keys it may see."""

import math

from simdist.cost.device import Device, round_up
from simdist.models.kernels import Attention
from simdist.scenario.schema import AttentionKernel

BLOCK = 128  # queries, and keys, taken at a time
WIDEST_HEAD = {"flash1": 64, "flash2": 128, "flash3": 256}  # beyond it, a kernel has to shrink its blocks


def attention_s(device: Device, call: Attention, kernel: AttentionKernel) -> float:
    arithmetic_s = _score_slots(device, call) * _score_s(device, call, kernel)
    rows = 2 * call.batch * (call.heads * call.queries + call.kv_heads * call.keys)
    size_bytes = rows * call.head_dim * device.value_bytes
    setup_s = device.fitted["attention_setup_s"]
    if not call.backward:
        return setup_s + device.roofline_s(arithmetic_s, size_bytes)
    # Two more kernels clear, and then convert, a 32-bit gradient of the queries.
    return setup_s + device.roofline_s(arithmetic_s, 2 * size_bytes) + device.roofline_s(0.0, 2 * size_bytes)


def _score_slots(device: Device, call: Attention) -> float:
    """The scores that the GPU could have computed meanwhile: the real ones, padding and idle SMs."""
    fitted, sms = device.fitted, device.cores.sms
    keys = round_up(call.keys, BLOCK)
    longest_walk = keys + fitted["attention_ramp_keys"]
    mean_walk = longest_walk - ((keys - BLOCK) / 2 if call.causal else 0)
    waves = call.batch * call.heads * -(-call.queries // BLOCK) / sms + fitted["attention_tail_waves"]
    return max(longest_walk, mean_walk * waves) * BLOCK * sms


def _score_s(device: Device, call: Attention, kernel: AttentionKernel) -> float:
    """The time for one query and one key: the products, and the softmax on the vector units."""
    cores, fitted = device.cores, device.fitted
    kernel = "flash2" if kernel == "standard" else kernel
    head_dim = round_up(call.head_dim, 32)
    crowding = math.pow(max(1.0, head_dim / WIDEST_HEAD[kernel]), fitted["wide_head_exponent"])
    rate = cores.flops * fitted[f"{kernel}_efficiency"] / crowding
    if call.backward:
        rate *= fitted["attention_backward_speed"]
    products_s = (10 if call.backward else 4) * head_dim / min(rate, cores.ceiling_flops)
    return products_s + fitted["softmax_flops"] / device.vector_cores.flops
