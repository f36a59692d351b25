"""How long a kernel occupies a GPU."""

from dataclasses import dataclass

from simdist.cost.constants import constants
from simdist.hardware.gpus import Gpu
from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Measured, Pointwise
from simdist.scenario.schema import AttentionKernel, Precision


@dataclass(frozen=True)
class KernelTimer:
    """Times kernels on one GPU, in one precision."""

    gpu: Gpu
    precision: Precision
    attention: AttentionKernel
    fitted: dict[str, float]

    @classmethod
    def of(cls, gpu: Gpu, precision: Precision, attention: AttentionKernel = "flash2") -> "KernelTimer":
        return cls(gpu, precision, attention, constants("kernels", gpu.generation))

    def seconds(self, kernel: Kernel) -> float:
        """Time on the device in a short burst, without the host's cost of launching."""
        fitted = self.fitted
        wide: Precision = "bf16" if self.precision == "fp8" else self.precision
        match kernel:
            case Measured():
                return kernel.seconds
            case Pointwise():
                rate = self.gpu.memory_bytes_per_s * fitted["memory_efficiency"]
                return kernel.launches * fitted["floor_s"] + kernel.size_bytes / rate
            case Matmul():
                peak = self.gpu.peak_flops(self.precision if kernel.quantized else wide)
                rate = peak * fitted["matmul_efficiency"]
            case Conv():
                rate = self.gpu.peak_flops(wide) * fitted["conv_efficiency"]
            case Attention():
                rate = self.gpu.peak_flops(wide) * fitted["attention_efficiency"]
        return fitted["floor_s"] + kernel.flops / rate
