"""Puts times on a model's layers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from simdist.cost.kernels import KernelTimer
from simdist.job.job import Timed, TimedLayer, Work
from simdist.job.layout import Layout
from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Measured, Pointwise
from simdist.models.layer import Exchange, Layer, Step, kernels_of


@dataclass(frozen=True)
class LayerTimer:
    timer: KernelTimer
    layout: Layout
    kernel_speed: float
    quantized_speed: float
    attention_speed: float
    pointwise_traffic: float
    measured_scale: float  # for a profile that was taken on another GPU
    overlap_slowdown: float
    launch_s: float
    launch_exposure: float
    launches_for: int  # the GPUs that one process drives
    forward_bytes_per_parameter: float  # casts and copies of the weights, in every pass
    backward_bytes_per_parameter: float  # the same for the gradients, and adding them up
    _seconds: dict[Kernel, float] = field(default_factory=dict)

    def time(self, layers: Sequence[Layer]) -> list[TimedLayer]:
        timed = {layer: self._time_layer(layer) for layer in dict.fromkeys(layers)}
        return [timed[layer] for layer in layers]

    def _time_layer(self, layer: Layer) -> TimedLayer:
        tensors = tuple(tensor for tensor in layer.tensors if self.layout.pipeline > 1 or not tensor.tied)
        trained = [tensor.size for tensor in layer.tensors if tensor.trained]
        forward = [*_traffic(self.forward_bytes_per_parameter, trained), *layer.forward]
        backward, weights = list(layer.backward), _traffic(self.backward_bytes_per_parameter, trained)
        if self.layout.defers_weight_gradients:
            weights[:0] = [kernel for kernel in kernels_of(backward) if kernel.weight_gradient]
            backward = list(_without_weight_gradients(backward))
        else:
            backward, weights = backward + weights, []
        return TimedLayer(layer, tensors, self._time(forward), self._time(backward), self._time(weights))

    def _time(self, steps: Sequence[Step]) -> Timed:
        work, seconds, launch_s = [], 0.0, 0.0
        for step in steps:
            if not isinstance(step, Exchange):
                seconds += self._kernel_s(step)
                launch_s += self._launch_s(step)
                continue
            beside_s = sum(map(self._kernel_s, step.beside)) * (1 + self.overlap_slowdown)
            launch_s += self.launch_s + sum(map(self._launch_s, step.beside))
            # The work is cut into a part per rank, and one part has no transfer to hide.
            alone_s = beside_s / self.layout.groups(step.axis).size
            work.append(Work(seconds + alone_s, step, beside_s - alone_s))
            seconds = 0.0
        return Timed((*work, Work(seconds + launch_s * self.launch_exposure)), launch_s * self.launches_for)

    def _kernel_s(self, kernel: Kernel) -> float:
        seconds = self._seconds.get(kernel)
        if seconds is None:
            if isinstance(kernel, Measured):
                seconds = kernel.seconds * self.measured_scale
            elif isinstance(kernel, Pointwise):
                seconds = self.timer.seconds(kernel) * self.pointwise_traffic
            elif isinstance(kernel, Conv):  # their constants were checked on whole training steps already
                seconds = self.timer.seconds(kernel)
            elif isinstance(kernel, Attention):
                seconds = self.timer.seconds(kernel) / self.attention_speed
            elif isinstance(kernel, Matmul) and kernel.quantized:
                seconds = self.timer.seconds(kernel) / self.quantized_speed
            else:
                seconds = self.timer.seconds(kernel) / self.kernel_speed
            self._seconds[kernel] = seconds
        return seconds

    def _launch_s(self, kernel: Kernel) -> float:
        if isinstance(kernel, Measured):  # its time includes any wait for the host
            return min(self.launch_s, self._kernel_s(kernel))
        return self.launch_s * (kernel.launches if isinstance(kernel, Pointwise) else 1)


def model_flops(layers: Iterable[Layer]) -> float:
    """One micro-batch's products and convolutions, counting attention in full, as papers on MFU do."""

    def flops(kernel: Kernel) -> float:
        if isinstance(kernel, Attention):
            sizes = kernel.batch * kernel.heads * kernel.queries * kernel.keys * kernel.head_dim
            return (8.0 if kernel.backward else 4.0) * sizes
        return kernel.flops

    layers = list(layers)
    each = {one: sum(map(flops, kernels_of(one.forward + one.backward))) for one in dict.fromkeys(layers)}
    return sum(each[layer] for layer in layers)


def _traffic(bytes_per_parameter: float, sizes: list[int]) -> list[Step]:
    return [Pointwise(bytes_per_parameter * sum(sizes), len(sizes))] if bytes_per_parameter and sizes else []


def _without_weight_gradients(steps: Iterable[Step]) -> Iterable[Step]:
    for step in steps:
        if isinstance(step, Exchange):
            beside = tuple(kernel for kernel in step.beside if not kernel.weight_gradient)
            yield Exchange(step.axis, step.op, step.size_bytes, beside)
        elif not step.weight_gradient:
            yield step
