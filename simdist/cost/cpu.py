"""How long a kernel takes on a calibrated CPU.

It has no waves of tiles and no queue of launches, and the cores that compute also move the data.
So the call, the arithmetic and the memory traffic add up.
"""

from dataclasses import dataclass

from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Measured, Pointwise

VALUE_BYTES = 4
KEY_BLOCK = 512  # PyTorch's fused kernel skips masked keys only in blocks of this many


@dataclass(frozen=True, slots=True)
class Cpu:
    fitted: dict[str, float]
    flops: float
    memory_bytes_per_s: float

    def seconds(self, kernel: Kernel) -> float:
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
        keys = (call.keys + min(call.keys, KEY_BLOCK)) / 2 if call.causal else call.keys
        products = (10 if call.backward else 4) * call.head_dim / fitted["attention_efficiency"]
        scores = call.batch * call.heads * call.queries * keys
        return fitted["call_s"] + scores * (products + fitted["softmax_flops"]) / self.flops

    def _moving_s(self, values: float) -> float:
        return values * VALUE_BYTES / self.memory_bytes_per_s
