"""How a scenario's model is run on one GPU: its number types, and the costs of its layers and optimizer."""

from simdist.cost.kernels import KernelTimer
from simdist.cost.memory import OPTIMIZER_STATES, Numerics
from simdist.job.costs import fused_update_bytes
from simdist.job.defaults import Filled
from simdist.job.job import Update
from simdist.job.notes import Notes
from simdist.job.profile_scale import profile_scale
from simdist.job.software import NEWEST_YEAR, timed_attention
from simdist.job.timing import LayerTimer
from simdist.models.layer import Setting
from simdist.models.profile import Profile
from simdist.scenario.schema import bytes_per_value, is_32_bit, zero_stage_of


def make_setting(filled: Filled) -> Setting:
    scenario, layout, traits = filled.scenario, filled.layout, filled.traits
    training, software, parallel = scenario.training, scenario.software, scenario.parallel
    return Setting(
        micro_batch=layout.micro_batch,
        value_bytes=bytes_per_value(training.precision),
        image_size=training.image_size or 0,
        seq_len=training.seq_len or 0,
        target_len=training.target_len or 0,
        recompute=training.recompute,
        fused_attention=software.attention != "standard",
        compiled=software.compiled or (traits.fused_kernels and "attention" in filled.architecture.features),
        lora_rank=training.lora_rank,
        tensor=layout.tensor,
        context=layout.context,
        expert=layout.expert,
        expert_tensor=layout.expert_tensor,
        sequence=bool(parallel.sequence),
        tensor_overlap=parallel.tensor_overlap,
        gradient_overlap=traits.gradient_overlap,
        recompute_by_op=traits.recompute_by_op,
        dispatch_nodes=_dispatch_nodes(filled),
    )


def _dispatch_nodes(filled: Filled) -> int:
    span, node_gpus = filled.layout.groups("expert").span, filled.scenario.cluster.gpus_per_node or 1
    return min(-(-span // node_gpus), filled.layout.expert) if filled.traits.dispatch_once_per_node else 1


def make_numerics(filled: Filled) -> Numerics:
    training, traits = filled.scenario.training, filled.traits
    assert training.optimizer
    states = 4 * OPTIMIZER_STATES[training.optimizer]
    if is_32_bit(training.precision):
        return Numerics(4, 4, 4, states)
    if traits.master_weights or training.offload:
        is_sharded = traits.shards_narrow_gradients and zero_stage_of(filled.scenario.sync.sharding) >= 2
        gradient_bytes = traits.fp16_gradient_bytes if training.precision == "fp16" or is_sharded else 4
        if gradient_bytes == 2:
            return Numerics(2, 2, 2, 4 + states + 4 * traits.widens_gradients)
        return Numerics(2, 2, 4, 4 + states, 2 * traits.keeps_narrow_gradients)
    # FSDP keeps only 32-bit shards, and casts what it gathers. Autocast keeps a cast beside the weights.
    sharding = filled.scenario.sync.sharding
    if sharding == "zero3" and filled.layout.pipeline > 1:  # the casts stay gathered for the whole step
        sharding = "zero2"
    weight_bytes, master_bytes = {"zero3": (4, 0), "zero2": (2, 4)}.get(sharding, (6, 0))
    return Numerics(2, weight_bytes, 4, master_bytes + states)


def make_layer_timer(
    filled: Filled, setting: Setting, numerics: Numerics, fitted: dict[str, float], notes: Notes
) -> LayerTimer:
    scenario, layout, architecture = filled.scenario, filled.layout, filled.architecture
    precision, software = scenario.training.precision, scenario.software
    assert precision
    scale, (forward_bytes, backward_bytes) = 1.0, _parameter_traffic(filled, numerics)
    is_measured = isinstance(architecture, Profile) and not architecture.captured
    if isinstance(architecture, Profile):
        if is_measured:
            scale = profile_scale(architecture, filled.gpu, precision, notes)
            if not _shards_by_layer(filled):  # a profile has its own casts, but not FSDP's copies
                forward_bytes = backward_bytes = 0
        notes.warnings += architecture.warnings(setting)
    elif (
        filled.traits.brings_no_model and "attention" in architecture.features and layout.data == layout.gpus
    ):
        notes.warn(
            f"{software.framework} is timed with Megatron's fused kernels, as in the published runs. Hugging "
            "Face's model code is slower and needs more memory; for that, set software: pytorch."
        )
    driven = {"per-node": scenario.cluster.gpus_per_node, "per-job": layout.gpus}.get(str(software.launcher))
    channels_last = software.compiled or filled.traits.channels_last
    speed = fitted["kernel_speed"] * fitted["sustained_speed"]
    age = max(NEWEST_YEAR - (software.year or NEWEST_YEAR), 0)
    traffic = fitted["pointwise_traffic"] * (1 + fitted["yearly_pointwise_growth"] * age)
    return LayerTimer(
        timer=KernelTimer.of(
            filled.gpu, precision, timed_attention(software.attention, filled.gpu), channels_last
        ),
        layout=layout,
        kernel_speed=speed,
        quantized_speed=speed * (fitted["fp8_speed"] if precision == "fp8" and filled.gpu.fp8_flops else 1),
        attention_speed=speed * (fitted["flash1_speed"] if software.attention == "flash1" else 1),
        pointwise_traffic=traffic if "attention" in architecture.features else 1.0,
        measured_scale=scale,
        overlap_slowdown=fitted["overlap_slowdown"],
        launch_s=fitted["launch_s"] * (fitted["compiled_launch_share"] if software.compiled else 1),
        launch_exposure=0.0 if is_measured else fitted["launch_exposure"],
        launches_for=driven or 1,
        forward_bytes_per_parameter=forward_bytes,
        backward_bytes_per_parameter=backward_bytes,
    )


def _shards_by_layer(filled: Filled) -> bool:
    return filled.scenario.sync.sharding == "zero3" and filled.layout.pipeline == 1


def _parameter_traffic(filled: Filled, numerics: Numerics) -> tuple[int, int]:
    """Bytes moved for each parameter in a forward and a backward pass, outside the layers' own kernels."""
    value, gradient, traits = numerics.value_bytes, numerics.gradient_bytes, filled.traits
    if _shards_by_layer(filled):
        return 2 * value, 3 * value + gradient  # copies out of the gather, and into the reduce-scatter
    if traits.fused_accumulation:
        return 0, 2 * gradient - value
    cast = 0 if traits.master_weights or value == gradient else 4 + value
    return cast, cast + (value + 2 * gradient if filled.layout.micro_batches > 1 else 0)


def make_update(filled: Filled, timer: LayerTimer, fitted: dict[str, float]) -> Update:
    training = filled.scenario.training
    assert training.optimizer
    fused = fused_update_bytes(training.optimizer)
    host_rate = fitted["host_optimizer_bytes_per_s"] if training.offload else None
    return Update(fused * fitted["optimizer_traffic"], fused, timer.launch_s * timer.launches_for, host_rate)
