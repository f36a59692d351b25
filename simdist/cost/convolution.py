"""A convolution's time: that of the fastest algorithm that cuDNN could choose for it."""

from simdist.cost.device import Device, round_up
from simdist.models.kernels import Conv

WINOGRAD_PATCHES = {(3, 3): 4, (5, 5): 9}  # by window: the side of the output that one transform yields


def convolution_s(device: Device, conv: Conv, *, channels_last: bool) -> float:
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
    elif conv.stride == 1 and conv.window in WINOGRAD_PATCHES:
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
    side, fitted = WINOGRAD_PATCHES[conv.window], device.fitted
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
