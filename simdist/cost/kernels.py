"""How long a kernel occupies a GPU."""

import math
from dataclasses import dataclass

from simdist.cost.attention import attention_s
from simdist.cost.convolution import convolution_s
from simdist.cost.cpu import Cpu
from simdist.cost.device import Device
from simdist.hardware.gpus import Gpu
from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Measured, Pointwise
from simdist.scenario.schema import AttentionKernel, Precision

LOAD_BYTES = 16  # tensor cores are fed in aligned loads of this size


@dataclass(frozen=True, slots=True)
class KernelTimer:
    """Times kernels on one GPU, in one precision."""

    gpu: Gpu
    precision: Precision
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
        return cls(gpu, precision, attention, channels_last, Device.of(gpu, precision))

    @property
    def fitted(self) -> dict[str, float]:
        return self.device.fitted

    def seconds(self, kernel: Kernel) -> float:
        """Time on the device in a short burst, without the host's cost of launching."""
        if self.gpu.is_calibrated_cpu:
            return Cpu(self.fitted, self.gpu.fp32_flops, self.gpu.memory_bytes_per_s).seconds(kernel)
        match kernel:
            case Pointwise():
                return self.device.stream_s(kernel.size_bytes, kernel.launches)
            case Matmul():
                return _matmul_s(self.device, kernel)
            case Conv():
                return convolution_s(self.device, kernel, channels_last=self.channels_last)
            case Attention():
                return attention_s(self.device, kernel, self.attention)
            case Measured():
                return kernel.seconds


def _matmul_s(device: Device, product: Matmul) -> float:
    m, n, k, batch = product.m, product.n, product.k, product.batch
    if product.quantized and device.fp8_cores:
        quantizing_s = device.roofline_s(0.0, batch * m * k * device.fitted["quantize_bytes"])
        size_bytes = batch * (m * k + k * n + 2 * m * n)
        return quantizing_s + device.roofline_s(device.fp8_cores.product_s(m, n, k, batch), size_bytes)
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
    return math.gcd(*lengths) * value_bytes % LOAD_BYTES == 0
