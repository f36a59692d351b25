"""Puts times on a model's layers and its optimizer, in the number types that one GPU runs them in."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from simdist.cost.kernels import KernelTimer
from simdist.cost.memory import OPTIMIZER_STATES, Numerics, fused_update_bytes
from simdist.hardware.gpus import Gpu, find_gpu, gpus_called
from simdist.job.defaults import CompletedScenario
from simdist.job.frameworks import NEWEST_YEAR, timed_attention
from simdist.job.job import TimedLayer, TimedPass, Update, Work
from simdist.job.layout import Layout
from simdist.job.notes import Notes
from simdist.job.sync import shards_by_layer
from simdist.models.catalog import MODELS
from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Measured, Pointwise
from simdist.models.layer import Exchange, Layer, LayerConfig, Step, kernels_of
from simdist.models.profile import Profile
from simdist.scenario.schema import Precision, bytes_per_value, is_32_bit, zero_stage_of


@dataclass(frozen=True)
class LayerTimer:
    """Times layers on one GPU under one framework. Speeds are relative to the kernel model's."""

    kernel_timer: KernelTimer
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
        """The layers with their passes' times, in order. Those that are one object stay one."""
        timed = {layer: self._time_layer(layer) for layer in dict.fromkeys(layers)}
        return [timed[layer] for layer in layers]

    def _time_layer(self, layer: Layer) -> TimedLayer:
        tensors = tuple(tensor for tensor in layer.tensors if self.layout.pipeline > 1 or not tensor.tied)
        trained = [tensor.size for tensor in layer.tensors if tensor.trained]
        forward = [*_traffic(self.forward_bytes_per_parameter, trained), *layer.forward]
        backward, weights = list(layer.backward), _traffic(self.backward_bytes_per_parameter, trained)
        if self.layout.schedule.splits_backward:
            weights[:0] = [kernel for kernel in kernels_of(backward) if kernel.weight_gradient]
            backward = list(_without_weight_gradients(backward))
        else:
            backward, weights = backward + weights, []
        return TimedLayer(layer, tensors, self._time(forward), self._time(backward), self._time(weights))

    def _time(self, steps: Sequence[Step]) -> TimedPass:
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
        return TimedPass(
            (*work, Work(seconds + launch_s * self.launch_exposure)), launch_s * self.launches_for
        )

    def _kernel_s(self, kernel: Kernel) -> float:
        seconds = self._seconds.get(kernel)
        if seconds is None:
            if isinstance(kernel, Measured):
                seconds = kernel.seconds * self.measured_scale
            elif isinstance(kernel, Pointwise):
                seconds = self.kernel_timer.seconds(kernel) * self.pointwise_traffic
            elif isinstance(kernel, Conv):  # their constants were checked on whole training steps already
                seconds = self.kernel_timer.seconds(kernel)
            elif isinstance(kernel, Attention):
                seconds = self.kernel_timer.seconds(kernel) / self.attention_speed
            elif isinstance(kernel, Matmul) and kernel.quantized:
                seconds = self.kernel_timer.seconds(kernel) / self.quantized_speed
            else:
                seconds = self.kernel_timer.seconds(kernel) / self.kernel_speed
            self._seconds[kernel] = seconds
        return seconds

    def _launch_s(self, kernel: Kernel) -> float:
        if isinstance(kernel, Measured):  # its time includes any wait for the host
            return min(self.launch_s, self._kernel_s(kernel))
        return self.launch_s * (kernel.launches if isinstance(kernel, Pointwise) else 1)


def make_layer_config(completed: CompletedScenario) -> LayerConfig:
    """How the scenario runs its model: the sizes, degrees and kernels that its layers depend on."""
    scenario, layout, traits = completed.scenario, completed.layout, completed.traits
    training, software, parallel = scenario.training, scenario.software, scenario.parallel
    has_fused_kernels = traits.fused_kernels and "attention" in completed.architecture.features
    return LayerConfig(
        micro_batch=layout.micro_batch,
        value_bytes=bytes_per_value(training.precision),
        image_size=training.image_size or 0,
        seq_len=training.seq_len or 0,
        target_len=training.target_len or 0,
        recompute=training.recompute,
        fused_attention=software.attention != "standard",
        compiled=software.compiled or has_fused_kernels,
        lora_rank=training.lora_rank,
        tensor=layout.tensor,
        context=layout.context,
        expert=layout.expert,
        expert_tensor=layout.expert_tensor,
        sequence=bool(parallel.sequence),
        tensor_overlap=parallel.tensor_overlap,
        gradient_overlap=traits.gradient_overlap,
        recompute_by_op=traits.recompute_by_op,
        dispatch_nodes=_dispatch_nodes(completed),
    )


def make_numerics(completed: CompletedScenario) -> Numerics:
    """The bytes held for each parameter, under the scenario's precision, optimizer and framework."""
    scenario, traits = completed.scenario, completed.traits
    training, sharding = scenario.training, scenario.sync.sharding
    assert training.optimizer
    states = 4 * OPTIMIZER_STATES[training.optimizer]
    if is_32_bit(training.precision):
        return Numerics(4, 4, 4, states)
    if traits.master_weights or training.offload:
        is_sharded = traits.shards_narrow_gradients and zero_stage_of(sharding) >= 2
        gradient_bytes = traits.fp16_gradient_bytes if training.precision == "fp16" or is_sharded else 4
        if gradient_bytes == 2:
            return Numerics(2, 2, 2, 4 + states + 4 * traits.widens_gradients)
        return Numerics(2, 2, 4, 4 + states, 2 * traits.keeps_narrow_gradients)
    # FSDP keeps only 32-bit shards, and casts what it gathers. Autocast keeps a cast beside the weights.
    if sharding == "zero3" and completed.layout.pipeline > 1:  # the casts stay gathered for the whole step
        sharding = "zero2"
    weight_bytes, master_bytes = {"zero3": (4, 0), "zero2": (2, 4)}.get(sharding, (6, 0))
    return Numerics(2, weight_bytes, 4, master_bytes + states)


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
        if not shards_by_layer(scenario):  # a profile has its own casts, but not FSDP's copies
            forward_bytes = backward_bytes = 0
    if isinstance(architecture, Profile):
        notes.warnings += architecture.warnings(config)
    elif traits.brings_no_model and has_attention and layout.data == layout.gpus:
        notes.warn(
            f"{software.framework} is timed with Megatron's fused kernels, as in the published runs. Hugging "
            "Face's model code is slower and needs more memory; for that, set software: pytorch."
        )
    driven = {"per-node": scenario.cluster.gpus_per_node, "per-job": layout.gpus}.get(str(software.launcher))
    channels_last = software.compiled or traits.channels_last
    speed = fitted["kernel_speed"] * fitted["sustained_speed"]
    age = max(NEWEST_YEAR - (software.year or NEWEST_YEAR), 0)
    traffic = fitted["pointwise_traffic"] * (1 + fitted["yearly_pointwise_growth"] * age)
    return LayerTimer(
        kernel_timer=KernelTimer.of(gpu, precision, timed_attention(software.attention, gpu), channels_last),
        layout=layout,
        kernel_speed=speed,
        quantized_speed=speed * (fitted["fp8_speed"] if precision == "fp8" and gpu.fp8_flops else 1),
        attention_speed=speed * (fitted["flash1_speed"] if software.attention == "flash1" else 1),
        pointwise_traffic=traffic if has_attention else 1.0,
        measured_scale=scale,
        overlap_slowdown=fitted["overlap_slowdown"],
        launch_s=fitted["launch_s"] * (fitted["compiled_launch_share"] if software.compiled else 1),
        launch_exposure=0.0 if profile else fitted["launch_exposure"],
        launches_for=driven or 1,
        forward_bytes_per_parameter=forward_bytes,
        backward_bytes_per_parameter=backward_bytes,
    )


def make_update(completed: CompletedScenario, timer: LayerTimer, fitted: dict[str, float]) -> Update:
    """The optimizer step's memory traffic and launch time, on the GPU or offloaded to the host."""
    training = completed.scenario.training
    assert training.optimizer
    fused = fused_update_bytes(training.optimizer)
    host_rate = fitted["host_optimizer_bytes_per_s"] if training.offload else None
    return Update(fused * fitted["optimizer_traffic"], fused, timer.launch_s * timer.launches_for, host_rate)


def model_flops(layers: Iterable[Layer]) -> float:
    """One micro-batch's products and convolutions, counting attention in full, as papers on MFU do."""

    def flops(kernel: Kernel) -> float:
        if isinstance(kernel, Attention):
            return kernel.unmasked_flops * (2 if kernel.backward else 1)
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


def _dispatch_nodes(completed: CompletedScenario) -> int:
    layout, node_gpus = completed.layout, completed.scenario.cluster.gpus_per_node or 1
    nodes = min(-(-layout.groups("expert").span // node_gpus), layout.expert)
    return nodes if completed.traits.dispatch_once_per_node else 1


def _parameter_traffic(completed: CompletedScenario, numerics: Numerics) -> tuple[int, int]:
    """Bytes moved for each parameter in a forward and a backward pass, outside the layers' own kernels."""
    value, gradient, traits = numerics.value_bytes, numerics.gradient_bytes, completed.traits
    if shards_by_layer(completed.scenario):
        return 2 * value, 3 * value + gradient  # copies out of the gather, and into the reduce-scatter
    if traits.fused_accumulation:
        return 0, 2 * gradient - value
    cast = 0 if traits.master_weights or value == gradient else 4 + value
    return cast, cast + (value + 2 * gradient if completed.layout.micro_batches > 1 else 0)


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
