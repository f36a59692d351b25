"""How long a kernel occupies a GPU or a CPU: products, convolutions, attention and memory-bound work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from simdist.cost.device import Device, round_up
from simdist.hardware.gpus import Gpu
from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Measured, Pointwise, Typed
from simdist.scenario.schema import AttentionKernel, Precision

_LOAD_BYTES = 16  # tensor cores are fed in aligned loads of this size

_BLOCK = 128  # queries, and keys, taken at a time
_WIDEST_HEAD = {"flash1": 64, "flash2": 128, "flash3": 256}  # beyond it, a kernel has to shrink its blocks

_WINOGRAD_PATCHES = {(3, 3): 4, (5, 5): 9}  # by window: the side of the output that one transform yields

_CPU_VALUE_BYTES = 4  # a CPU trains in fp32
_CPU_KEY_BLOCK = 512  # PyTorch's fused kernel skips masked keys only in blocks of this many


@dataclass(frozen=True, slots=True)
class KernelTimer:
    """Times kernels on one GPU, in one precision."""

    gpu: Gpu
    attention: AttentionKernel
    channels_last: bool  # images are stored as tensor cores want them, which saves transposing them
    device: Device

    @classmethod
    def of(
        cls,
        gpu: Gpu,
        precision: Precision,
        attention: AttentionKernel = "flash2",
        channels_last: bool = False,
    ) -> "KernelTimer":
        """A timer with the constants now in force; make another to see them change."""
        return cls(gpu, attention, channels_last, Device.of(gpu, precision))

    def seconds(self, kernel: Kernel) -> float:
        """Time on the device in a short burst, without the host's cost of launching."""
        if isinstance(kernel, Typed):
            return self.of(self.gpu, kernel.precision, self.attention, kernel.channels_last).seconds(
                kernel.kernel
            )
        if self.gpu.is_calibrated_cpu:
            return _Cpu(self.device.fitted, self.gpu.fp32_flops, self.gpu.memory_bytes_per_s).seconds(kernel)
        match kernel:
            case Pointwise():
                return self.device.stream_s(kernel.size_bytes, kernel.launches)
            case Matmul():
                return _matmul_s(self.device, kernel)
            case Conv():
                return _convolution_s(self.device, kernel, channels_last=self.channels_last)
            case Attention():
                return _attention_s(self.device, kernel, self.attention)
            case Measured():
                return kernel.seconds


def _matmul_s(device: Device, product: Matmul) -> float:
    m, n, k, batch = product.m, product.n, product.k, product.batch
    if product.quantized and device.narrow_cores:
        size_bytes = batch * ((m * k + k * n) * (device.block_scaled_bytes or 1) + 2 * m * n)
        product_s = device.roofline_s(device.narrow_cores.product_s(m, n, k, batch), size_bytes)
        if device.block_scaled_bytes:
            return product_s
        return device.roofline_s(0.0, batch * m * k * device.fitted["quantize_bytes"]) + product_s
    if not device.cores.tensor or _is_aligned(product, device.value_bytes):
        arithmetic_s = device.cores.product_s(m, n, k, batch)
    elif batch == 1:
        arithmetic_s = device.cores.product_s(m, n, k, speed=device.fitted["misaligned_speed"])
    else:  # the batched routines give up on tensor cores
        arithmetic_s = device.vector_cores.product_s(m, n, k, batch, device.fitted["misaligned_batch_speed"])
    return device.roofline_s(arithmetic_s, batch * (m * k + k * n + m * n) * device.value_bytes)


def _is_aligned(product: Matmul, value_bytes: int) -> bool:
    """Whether every row starts on a whole load. In a layer with weights, tokens only count rows."""
    m, n, k = product.m, product.n, product.k
    lengths: tuple[int, ...] = (m, n, k)  # attention's products transpose each operand in turn
    if product.weight_gradient:
        lengths = m, n
    elif product.batch == 1 or product.quantized:
        lengths = n, k
    return math.gcd(*lengths) * value_bytes % _LOAD_BYTES == 0


def _attention_s(device: Device, call: Attention, kernel: AttentionKernel) -> float:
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
    keys = round_up(call.keys, _BLOCK)
    longest_walk = keys + fitted["attention_ramp_keys"]
    mean_walk = longest_walk - ((keys - _BLOCK) / 2 if call.causal else 0)
    waves = call.batch * call.heads * -(-call.queries // _BLOCK) / sms + fitted["attention_tail_waves"]
    return max(longest_walk, mean_walk * waves) * _BLOCK * sms


def _score_s(device: Device, call: Attention, kernel: AttentionKernel) -> float:
    """The time for one query and one key: the products, and the softmax on the vector units."""
    cores, fitted = device.cores, device.fitted
    kernel = "flash2" if kernel == "standard" else kernel
    head_dim = round_up(call.head_dim, 32)
    crowding = math.pow(max(1.0, head_dim / _WIDEST_HEAD[kernel]), fitted["wide_head_exponent"])
    rate = cores.flops * fitted[f"{kernel}_efficiency"] / crowding
    if call.backward:
        rate *= fitted["attention_backward_speed"]
    products_s = (10 if call.backward else 4) * head_dim / min(rate, cores.ceiling_flops)
    return products_s + fitted["softmax_flops"] / device.vector_cores.flops


def _convolution_s(device: Device, conv: Conv, *, channels_last: bool) -> float:
    output, taps = conv.output, conv.window[0] * conv.window[1]
    positions = conv.batch * output[0] * output[1]
    pixels = conv.batch * conv.image[0] * conv.image[1]
    if conv.direction != "input":
        pixels = min(pixels, positions * taps)  # a stride wider than the window skips pixels
    values = (pixels + conv.filters * taps) * conv.channels + positions * conv.filters
    size_bytes = values * device.value_bytes
    seconds = device.roofline_s(_direct_s(device, conv, positions, taps), size_bytes)
    if device.cores.tensor:
        if not channels_last:
            seconds += device.stream_s(device.fitted["transpose_sweeps"] * size_bytes, launches=3)
    elif conv.stride == 1 and conv.window in _WINOGRAD_PATCHES:
        seconds = min(seconds, _winograd_s(device, conv, output, size_bytes))
    return device.fitted["conv_setup_s"] + seconds


def _direct_s(device: Device, conv: Conv, positions: int, taps: int) -> float:
    """The arithmetic of one matrix product over patches that are gathered on the fly."""
    cores, fitted = device.cores, device.fitted
    step = 8 if cores.tensor else 1  # so a first layer's three colours cost as much as eight
    patch, filters = round_up(conv.channels, step) * taps, round_up(conv.filters, step)
    speed = fitted["tensor_conv_speed" if cores.tensor else "vector_conv_speed"]
    match conv.direction:
        case "forward":
            return cores.product_s(positions, filters, patch, speed=speed)
        case "weights":
            return cores.product_s(filters, patch, positions, speed=speed * fitted["weight_gradient_speed"])
        case "input":
            speed *= fitted["strided_gradient_speed"] if conv.stride > 1 else 1.0
            return cores.product_s(positions, patch, filters, speed=speed)


def _winograd_s(device: Device, conv: Conv, output: tuple[int, int], size_bytes: float) -> float:
    """Fewer products (36 for a 3 × 3 window's 144), between transforms that pass through memory."""
    side, fitted = _WINOGRAD_PATCHES[conv.window], device.fitted
    products = (side + conv.window[0] - 1) ** 2
    patches = conv.batch * -(-output[0] // side) * -(-output[1] // side)
    m, n, k = {
        "forward": (patches, conv.filters, conv.channels),
        "input": (patches, conv.channels, conv.filters),
        "weights": (conv.channels, conv.filters, patches),
    }[conv.direction]
    spilled_bytes = products * (m * k + k * n + m * n) * device.value_bytes * fitted["winograd_spill"]
    transforms_s = 2 * fitted["floor_s"] + device.roofline_s(0.0, size_bytes + spilled_bytes)
    speed = fitted["winograd_speed" if conv.window == (3, 3) else "wide_winograd_speed"]
    return transforms_s + device.cores.product_s(m, n, k, products, speed)


@dataclass(frozen=True, slots=True)
class _Cpu:
    """A calibrated CPU. It has no waves of tiles and no queue of launches, and the cores that compute also
    move the data. So the call, the arithmetic and the memory traffic add up.
    """

    fitted: Mapping[str, float]
    flops: float
    memory_bytes_per_s: float

    def seconds(self, kernel: Matmul | Conv | Attention | Pointwise | Measured) -> float:
        match kernel:
            case Pointwise():
                return self._pointwise_s(kernel)
            case Matmul():
                return self._matmul_s(kernel)
            case Conv():
                return self._convolution_s(kernel)
            case Attention():
                return self._attention_s(kernel)
            case Measured():
                return kernel.seconds

    def _pointwise_s(self, sweep: Pointwise) -> float:
        fitted = self.fitted
        cached = 1 / (1 + sweep.size_bytes / max(sweep.launches, 1) / fitted["cache_bytes"])
        slowdown = cached / fitted["cached_efficiency"] + (1 - cached) / fitted["memory_efficiency"]
        return sweep.launches * fitted["call_s"] + slowdown * sweep.size_bytes / self.memory_bytes_per_s

    def _matmul_s(self, product: Matmul) -> float:
        fitted, m, n, k = self.fitted, product.m, product.n, product.k
        moved = (m + n) * k * fitted["packing_sweeps"] + m * n * fitted["output_sweeps"]
        arithmetic_s = product.flops / (self.flops * fitted["product_efficiency"])
        each_s = fitted["matrix_s"] + self._moving_s(moved)
        return fitted["product_call_s"] + arithmetic_s + product.batch * each_s

    def _convolution_s(self, conv: Conv) -> float:
        fitted, (height, width) = self.fitted, conv.output
        rate = self.flops * fitted[f"{conv.direction}_efficiency"] * width / (width + fitted["edge_pixels"])
        if conv.stride > 1 and conv.direction != "forward":
            rate *= fitted["strided_gradient_speed"]
        images = conv.batch * (conv.channels * conv.image[0] * conv.image[1] + conv.filters * height * width)
        filters = conv.channels * conv.filters * conv.window[0] * conv.window[1]
        moved = images * fitted["image_sweeps"] + filters * fitted["filter_sweeps"]
        return fitted["conv_call_s"] + conv.flops / rate + self._moving_s(moved)

    def _attention_s(self, call: Attention) -> float:
        fitted = self.fitted
        keys = (call.keys + min(call.keys, _CPU_KEY_BLOCK)) / 2 if call.causal else call.keys
        products = (10 if call.backward else 4) * call.head_dim / fitted["attention_efficiency"]
        scores = call.batch * call.heads * call.queries * keys
        return fitted["call_s"] + scores * (products + fitted["softmax_flops"]) / self.flops

    def _moving_s(self, values: float) -> float:
        return values * _CPU_VALUE_BYTES / self.memory_bytes_per_s
