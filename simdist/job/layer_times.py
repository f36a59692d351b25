"""Puts times on a model's layers and its optimizer, in the number types that one GPU runs them in."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import starmap
from typing import get_args

from simdist.cost.kernels import KernelTimer
from simdist.cost.optimizers import OPTIMIZERS, update_products
from simdist.hardware.gpus import Gpu, find_gpu, gpus_called
from simdist.job.defaults import CompletedScenario
from simdist.job.frameworks import NEWEST_YEAR, timed_attention
from simdist.job.job import Numerics, TimedLayer, TimedPass, Update, Work
from simdist.job.notes import Notes
from simdist.job.sync import shards_by_layer
from simdist.models.catalog import MODELS
from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Measured, Pointwise, Typed
from simdist.models.layer import Axis, Exchange, Layer, LayerConfig, Parameter, Step, kernels_of
from simdist.models.profile import Profile
from simdist.models.transformer import Transformer
from simdist.scenario.schema import Precision, bytes_per_value

_DEEPEP_SHARE = 20 / 132  # of a GPU's multiprocessors, in DeepSeek-V3's training (arXiv 2505.09343)
_HOOKS_FORWARD = 0.3  # of ZeRO-3's host time, as timed on a CPU; the rest is in the backward pass


@dataclass(frozen=True)
class LayerTimer:
    """Times layers on one GPU under one framework. Speeds are relative to the kernel model's."""

    kernel_timer: KernelTimer
    wide_timer: KernelTimer  # for products that stay in 32 bits
    group_sizes: tuple[tuple[Axis, int], ...]
    joins_ends: bool  # so a tied head needs no copy of the embedding
    splits_backward: bool
    kernel_speed: float
    quantized_speed: float
    attention_speed: float
    pointwise_traffic: float
    measured_scale: float  # for a profile that was taken on another GPU
    overlap_slowdown: float
    expert_overlap: float  # the share of the experts' all-to-alls that have another micro-batch beside them
    dispatch_slowdown: float  # of the kernels that run then
    launch_s: float
    launch_exposure: float
    hook_s: float  # for each tensor, in both passes together
    layer_hook_s: float  # the same for each layer that has any
    is_own_host: bool  # a CPU, whose kernels stop while it runs hooks
    launches_for: int  # the GPUs that one process drives
    forward_bytes_per_parameter: float  # casts and copies of the weights, in every pass
    backward_bytes_per_parameter: float  # the same for the gradients, and adding them up
    _seconds: dict[Kernel, float] = field(default_factory=dict, compare=False)

    def time(self, layers: Sequence[Layer]) -> list[TimedLayer]:
        """The layers with their passes' times, in order. Those that are one object stay one."""
        timed = {layer: self._time_layer(layer) for layer in dict.fromkeys(layers)}
        return [timed[layer] for layer in layers]

    @lru_cache(maxsize=4096)  # noqa: B019 (a timer is a value, and a search's layouts share many layers)
    def _time_layer(self, layer: Layer) -> TimedLayer:
        tensors = tuple(tensor for tensor in layer.tensors if not (tensor.tied and self.joins_ends))
        trained = [tensor for tensor in layer.tensors if tensor.trained]
        forward = [*_traffic(self.forward_bytes_per_parameter, trained), *layer.forward]
        backward, weights = list(layer.backward), _traffic(self.backward_bytes_per_parameter, trained)
        if self.splits_backward:
            weights[:0] = [kernel for kernel in kernels_of(backward) if kernel.weight_gradient]
            backward = list(_without_weight_gradients(backward))
        else:
            backward, weights = backward + weights, []
        hooks_s = self.hook_s * sum(tensor.pieces for tensor in layer.tensors)
        hooks_s += self.layer_hook_s * bool(layer.tensors)
        passes = (
            (forward, hooks_s * _HOOKS_FORWARD),
            (backward, hooks_s * (1 - _HOOKS_FORWARD)),
            (weights, 0.0),
        )
        return TimedLayer(layer, tensors, *starmap(self._time, passes))

    def _time(self, steps: Sequence[Step], hooks_s: float) -> TimedPass:
        work, seconds, launch_s = [], 0.0, 0.0
        for step in steps:
            if not isinstance(step, Exchange):
                seconds += self._kernel_s(step)
                launch_s += self._launch_s(step)
                continue
            beside_s = sum(map(self._kernel_s, step.beside)) * (1 + self.overlap_slowdown)
            launch_s += self.launch_s + sum(map(self._launch_s, step.beside))
            # The work is cut into a part per rank, and one part has no transfer to hide.
            alone_s = beside_s / dict(self.group_sizes)[step.axis]
            work.append(Work(seconds + alone_s, step, beside_s - alone_s))
            seconds = 0.0
        work.append(Work(seconds + launch_s * self.launch_exposure + hooks_s * self.is_own_host))
        return TimedPass(tuple(self._overlapped(work)), launch_s * self.launches_for + hooks_s)

    def _overlapped(self, work: list[Work]) -> Iterator[Work]:
        """Another micro-batch's kernels are like this one's, so its own stand in beside its all-to-alls."""
        dispatches = sum(bool(one.exchange and one.exchange.axis == "expert") for one in work)
        share = self.expert_overlap * bool(dispatches)
        beside_s = share * sum(one.seconds for one in work) * self.dispatch_slowdown / (dispatches or 1)
        for seconds, exchange, own_beside_s in work:
            if share and exchange and exchange.axis == "expert":
                yield Work(0.0, replace(exchange, size_bytes=exchange.size_bytes * share), beside_s)
                exchange = replace(exchange, size_bytes=exchange.size_bytes * (1 - share))
            yield Work(seconds * (1 - share), exchange, own_beside_s)

    def _kernel_s(self, kernel: Kernel) -> float:
        seconds = self._seconds.get(kernel)
        if seconds is None:
            seconds = self._seconds[kernel] = self._own_timer(kernel).seconds(kernel) * self._slowdown(kernel)
        return seconds

    def _own_timer(self, kernel: Kernel) -> KernelTimer:
        return self.wide_timer if isinstance(kernel, Matmul) and kernel.wide else self.kernel_timer

    def _slowdown(self, kernel: Kernel) -> float:
        """Of a kernel in training, against the kernel model's short bursts."""
        match kernel:
            case Typed():
                return self._slowdown(kernel.kernel)
            case Measured():
                return self.measured_scale
            case Pointwise():
                return self.pointwise_traffic
            case Conv():  # their constants were checked on whole training steps already
                return 1.0
            case Attention():
                return 1 / self.attention_speed
            case Matmul():
                return 1 / (
                    self.quantized_speed if kernel.quantized and not kernel.wide else self.kernel_speed
                )

    def shares_by_doubt(self, layers: Iterable[Layer]) -> dict[str, float]:
        """Of the layers' time on the GPU, the parts in captured operators that are only estimated."""
        seconds: dict[str, float] = defaultdict(float)
        for kernel, count in Counter(kernel for layer in layers for kernel in layer.forward).items():
            if isinstance(kernel, Typed):
                seconds[kernel.doubt] += count * self._kernel_s(kernel)
        return {doubt: own / sum(seconds.values()) for doubt, own in seconds.items() if doubt and own}

    def _launch_s(self, kernel: Kernel) -> float:
        kernel = kernel.kernel if isinstance(kernel, Typed) else kernel
        if isinstance(kernel, Measured):  # its time includes any wait for the host
            return min(self.launch_s, self._kernel_s(kernel))
        return self.launch_s * (kernel.launches if isinstance(kernel, Pointwise) else 1)


def make_layer_timer(
    completed: CompletedScenario,
    config: LayerConfig,
    numerics: Numerics,
    fitted: dict[str, float],
    notes: Notes,
) -> LayerTimer:
    """The scenario's timer. `fitted` is from `software_costs`; what is approximated goes to `notes`."""
    scenario, layout, architecture = completed.scenario, completed.layout, completed.architecture
    precision, software = scenario.training.precision, scenario.software
    gpu, traits, has_attention = completed.gpu, completed.traits, "attention" in architecture.features
    assert precision
    scale, (forward_bytes, backward_bytes) = 1.0, _parameter_traffic(completed, numerics)
    if profile := completed.timed_profile:
        scale = _profile_scale(profile, gpu, precision, notes)
        if not shards_by_layer(scenario, traits):  # a profile has its own casts, but not FSDP's copies
            forward_bytes = backward_bytes = 0
    if isinstance(architecture, Profile):
        notes.warnings += architecture.warnings(config)
    driven = {"per-node": scenario.cluster.gpus_per_node, "per-job": layout.gpus}.get(str(software.launcher))
    attention = "flash2" if scenario.model.capture else software.attention
    channels_last = software.compiled or traits.channels_last
    speed = fitted["kernel_speed"] * fitted["sustained_speed"]
    age = max(NEWEST_YEAR - (software.year or NEWEST_YEAR), 0)
    traffic = fitted["pointwise_traffic"] * (1 + fitted["yearly_pointwise_growth"] * age)
    has_zero3_hooks = traits.shards_by_tensor and scenario.sync.sharding == "zero3"
    has_fsdp_hooks = traits.has_fsdp and shards_by_layer(scenario, traits)
    return LayerTimer(
        kernel_timer=KernelTimer.of(gpu, precision, timed_attention(attention, gpu), channels_last),
        wide_timer=KernelTimer.of(gpu, "fp32"),
        group_sizes=tuple((axis, layout.groups(axis).size) for axis in get_args(Axis)),
        joins_ends=layout.joins_ends,
        splits_backward=layout.schedule.splits_backward,
        kernel_speed=speed,
        quantized_speed=speed * (fitted["fp8_speed"] if precision == "fp8" and gpu.fp8_flops else 1),
        attention_speed=speed * (fitted["flash1_speed"] if software.attention == "flash1" else 1),
        pointwise_traffic=traffic if has_attention else 1.0,
        measured_scale=scale,
        overlap_slowdown=fitted["overlap_slowdown"],
        expert_overlap=layout.paired_share * scenario.parallel.expert_overlap,
        dispatch_slowdown=1 / (1 - _DEEPEP_SHARE)
        if software.expert_dispatch == "deepep"
        else 1 + fitted["overlap_slowdown"],
        launch_s=fitted["launch_s"] * (fitted["compiled_launch_share"] if software.compiled else 1),
        launch_exposure=0.0 if profile else fitted["launch_exposure"],
        hook_s=fitted["hook_s"] * has_zero3_hooks + fitted["fsdp_tensor_s"] * has_fsdp_hooks,
        layer_hook_s=fitted["fsdp_layer_s"] * has_fsdp_hooks,
        is_own_host=gpu.is_cpu,
        launches_for=driven or 1,
        forward_bytes_per_parameter=forward_bytes,
        backward_bytes_per_parameter=backward_bytes,
    )


def make_update(
    completed: CompletedScenario,
    layers: Sequence[Layer],
    numerics: Numerics,
    timer: LayerTimer,
    fitted: dict[str, float],
) -> Update:
    """The optimizer step's work, launches and copies, on the GPU or offloaded to the host."""
    training, traits, kind = completed.scenario.training, completed.traits, OPTIMIZERS[numerics.optimizer]
    trained = [
        (one, count) for layer, count in Counter(layers).items() for one in layer.tensors if one.trained
    ]
    products_s = sum(
        count * timer.kernel_timer.seconds(product)
        for tensor, count in trained
        for product in update_products(numerics.optimizer, tensor)
    )
    is_narrow = numerics.gradient_bytes < numerics.update_bytes
    return Update(
        bytes_per_parameter=kind.passes(fused=numerics.is_fused)
        * numerics.update_bytes
        * fitted["optimizer_traffic"]
        + _recast_bytes(completed, trained),
        fused_bytes_per_parameter=kind.fused_passes * numerics.update_bytes,
        products_s_per_parameter=products_s and products_s / sum(one.size * count for one, count in trained),
        launch_s=timer.launch_s * timer.launches_for,
        launches_per_tensor=max(kind.launches_per_tensor, training.optimizer_in_backward),
        host_bytes_per_s=fitted["host_optimizer_bytes_per_s"] if training.offload else None,
        in_backward=training.optimizer_in_backward,
        widens_gradients=is_narrow and traits.widens_gradients == "in the step",
        keeps_wide_gradients=is_narrow and traits.widens_gradients == "for good",
        most_at_once=traits.most_updated_at_once if completed.scenario.sync.sharding == "zero3" else math.inf,
    )


def model_flops(layers: Iterable[Layer]) -> float:
    """One micro-batch's products and convolutions, counting attention in full, as papers on MFU do."""
    return sum(map(_flops_of, layers))


@lru_cache(maxsize=4096)
def _flops_of(layer: Layer) -> float:
    def flops(kernel: Kernel) -> float:
        kernel = kernel.kernel if isinstance(kernel, Typed) else kernel
        if isinstance(kernel, Attention):
            return kernel.unmasked_flops * (2 if kernel.backward else 1)
        return kernel.flops

    return sum(map(flops, kernels_of(layer.forward + layer.backward)))


def _recast_bytes(completed: CompletedScenario, trained: list[tuple[Parameter, int]]) -> float:
    """The traffic of renewing the weights' block-scaled copies, for each parameter that a GPU updates.

    Every GPU casts all of its weights, however small a share of them it updates.
    """
    cast_bytes = sum(
        count * one.scaling.cast(one.size, copies=2).size_bytes
        for one, count in trained
        if one.scaling and one.scaling.weights != "each pass"
    )
    if not cast_bytes:
        return 0.0
    is_sharded = completed.scenario.sync.sharding != "none"
    shards = {expert: completed.layout.shards(expert).size if is_sharded else 1 for expert in (False, True)}
    return cast_bytes / sum(count * one.size / shards[one.expert] for one, count in trained)


def _traffic(bytes_per_parameter: float, tensors: list[Parameter]) -> list[Step]:
    size_bytes = bytes_per_parameter * sum(tensor.size for tensor in tensors)
    return [Pointwise(size_bytes, sum(tensor.pieces for tensor in tensors))] if size_bytes else []


def _without_weight_gradients(steps: Iterable[Step]) -> Iterable[Step]:
    for step in steps:
        if isinstance(step, Exchange):
            beside = tuple(kernel for kernel in step.beside if not kernel.weight_gradient)
            yield Exchange(step.axis, step.op, step.size_bytes, beside)
        elif not step.weight_gradient:
            yield step


def _parameter_traffic(completed: CompletedScenario, numerics: Numerics) -> tuple[int, int]:
    """Bytes moved for each parameter in a forward and a backward pass, outside the layers' own kernels."""
    value, gradient, traits = numerics.value_bytes, numerics.gradient_bytes, completed.traits
    if shards_by_layer(completed.scenario, traits):
        return 2 * value, 3 * value + gradient  # copies out of the gather, and into the reduce-scatter
    if traits.fused_accumulation:
        return 0, 2 * gradient - value
    # A transformer's layers list their own casts.
    is_cast = numerics.layer_bytes > value and not isinstance(completed.architecture, Transformer)
    cast, adding = (4 + value) * is_cast, numerics.layer_bytes + 2 * gradient
    return cast, cast + adding * (completed.layout.micro_batches > 1)


def _profile_scale(profile: Profile, gpu: Gpu, precision: Precision, notes: Notes) -> float:
    """What a profile's times are multiplied by on another GPU or in another precision."""
    source, source_precision = _profiled_gpu(profile.gpu, gpu, notes), profile.precision or precision
    if (source, source_precision) == (gpu, precision):
        return 1.0

    def typical_s(device: Gpu, numbers: Precision) -> float:
        timer = KernelTimer.of(device, numbers)
        layers = MODELS["resnet50"].layers(LayerConfig(64, bytes_per_value(numbers), image_size=224))
        return sum(
            timer.seconds(kernel) for one in layers for kernel in kernels_of(one.forward + one.backward)
        )

    scale = typical_s(gpu, precision) / typical_s(source, source_precision)
    notes.warn(
        f"The profile was measured on {source.name} in {source_precision}. Its times are multiplied by "
        f"{scale:.3g} for {gpu.name} in {precision}, as ResNet-50's would be; measure there to be sure."
    )
    return scale


def _profiled_gpu(name: str | None, gpu: Gpu, notes: Notes) -> Gpu:
    known = gpus_called(name or "")
    if name is None or gpu.name.lower() == name.lower() or gpu.name in known:
        return gpu
    if not known:
        notes.warn(f"The profile's GPU, {name!r}, is not a built-in name, so its times are used as measured.")
    return find_gpu(known[0]) if known else gpu
