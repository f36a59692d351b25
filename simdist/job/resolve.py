"""From a scenario to a job. Nothing below the job sees a framework's name, a year or a preset."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from simdist.cost.kernels import KernelTimer
from simdist.cost.memory import OPTIMIZER_STATES, Numerics
from simdist.cost.transports import Medium, make_transport
from simdist.hardware.fabric import ClusterSpec
from simdist.hardware.gpus import find_gpu
from simdist.hardware.presets import find_preset
from simdist.job import stages
from simdist.job.cluster import USUAL_GPUS_PER_NODE, cluster_spec, fill_cluster, medium_of
from simdist.job.costs import fused_update_bytes, software_costs
from simdist.job.defaults import Filled, fill
from simdist.job.idle import warn_of_idle_keys
from simdist.job.job import Feed, Job, Unevenness, Update
from simdist.job.layout import Layout
from simdist.job.model import profile_scale
from simdist.job.notes import Notes
from simdist.job.software import NEWEST_YEAR
from simdist.job.sync import make_gradients, server_nodes
from simdist.job.timing import LayerTimer, model_flops
from simdist.job.workers import workers_per_stage
from simdist.models.catalog import model_name
from simdist.models.layer import Layer, Setting
from simdist.models.profile import Profile
from simdist.scenario.errors import LayoutError, Problem, ScenarioError
from simdist.scenario.loading import keeping_baselines
from simdist.scenario.schema import Cluster, Input, Scenario

NAME_CHECKS: dict[str, Callable[[str], object]] = {
    "model.name": model_name,
    "cluster.gpu": find_gpu,
    "cluster.preset": find_preset,
}


@dataclass(frozen=True)
class Resolved:
    job: Job
    scenario: Scenario  # with its defaults filled in
    parameters: int
    flops_per_sample: float  # without recomputation; 0 where they are not known
    counts_tokens: bool
    measured_here: bool  # a profile gives the compute time, for this GPU, precision and batch
    notes: Notes

    @property
    def samples_per_step(self) -> float:
        """Those whose gradients are used."""
        servers = self.job.gradients.servers
        dropped = servers.backup_workers / workers_per_stage(self.job) if servers else 0.0
        return self.job.layout.global_batch * (1 - dropped)


def resolve(given: Scenario) -> Resolved:
    notes = Notes()
    filled = fill(given, notes)
    scenario, gpu, layout = filled.scenario, filled.gpu, filled.layout
    setting, numerics = _setting(filled), _numerics(filled)
    layers = filled.architecture.layers(setting)
    fitted = software_costs(scenario, gpu, notes)
    timer = _layer_timer(filled, setting, numerics, fitted, notes)
    cluster = cluster_spec(scenario.cluster, gpu, server_nodes(scenario))
    medium = medium_of(scenario.cluster, gpu)
    job = Job(
        cluster=cluster,
        gpu=gpu,
        stream_bytes_per_s=gpu.memory_bytes_per_s * timer.timer.fitted["memory_efficiency"],
        layout=layout,
        chunks=stages.cut(timer.time(layers), layout.chunks, _seconds_per_sent_byte(cluster, layout)),
        numerics=numerics,
        model_transport=make_transport("gloo" if gpu.is_cpu else "nccl", medium),
        overlap_sends=filled.traits.overlap_sends or layout.schedule.startswith("zero-bubble"),
        send_overhead_s=fitted["send_overhead_s"],
        gradients=make_gradients(scenario, layout, medium, filled.traits, numerics.gradient_bytes, fitted),
        update=_update(filled, timer, fitted),
        feed=_feed(filled, setting, medium),
        step_overhead_s=fitted["step_overhead_s"],
        unevenness=_unevenness(scenario, layout, fitted, notes),
        rated_nic_bytes_per_s=scenario.cluster.network.bandwidth or 0.0,
    )
    warn_of_idle_keys(scenario, job, notes)
    parameters, counts_tokens = (
        filled.architecture.parameters(setting),
        bool(filled.architecture.habits.seq_len),
    )
    architecture = filled.architecture
    profile = architecture if isinstance(architecture, Profile) and not architecture.captured else None
    measured_here = profile is not None and timer.measured_scale == 1 and not profile.warnings(setting)
    # A comparison's answers would mean something else on top of the defaults that are filled in now.
    scenario = keeping_baselines(given, scenario).model_copy(update={"compare": {}})
    return Resolved(
        job, scenario, parameters, _flops(filled, setting, layers), counts_tokens, measured_here, notes
    )


def with_gpus(scenario: Scenario, gpus: int) -> Scenario:
    """The scenario on `gpus` workers. A given global batch stays fixed; otherwise the accumulation does."""
    training = scenario.training
    if training.global_batch and training.accumulation:
        _check_batches_agree(scenario)
        if training.micro_batch:
            training = training.model_copy(update={"accumulation": None})
    update = {"cluster": resized(scenario.cluster, gpus), "training": training}
    return keeping_baselines(scenario, scenario.model_copy(update=update))


def resized(cluster: Cluster, gpus: int) -> Cluster:
    """Whole nodes, or a part of one."""
    whole, _ = fill_cluster(cluster, Notes())
    size = whole.gpus_per_node or 1
    if gpus < 1 or (gpus > size and gpus % size):
        raise LayoutError(Problem("cluster.gpus_per_node", f"{gpus} GPUs do not fill nodes of {size}"))
    if gpus >= size:
        return cluster.model_copy(update={"nodes": gpus // size})
    tree = {key: getattr(whole.interconnect, key) for key in ("gpus_per_switch", "gpus_per_socket")}
    if size > USUAL_GPUS_PER_NODE:  # a smaller node would be assumed to be wired otherwise
        tree["kind"] = whole.interconnect.kind
    interconnect = cluster.interconnect.model_copy(update=tree)
    return cluster.model_copy(update={"nodes": 1, "gpus_per_node": gpus, "interconnect": interconnect})


def _check_batches_agree(scenario: Scenario) -> None:
    try:
        fill(scenario, Notes())
    except LayoutError as error:
        if error.problems[0].key == "training.accumulation":
            raise ScenarioError(*error.problems) from None


def _setting(filled: Filled) -> Setting:
    training, software, parallel = (
        filled.scenario.training,
        filled.scenario.software,
        filled.scenario.parallel,
    )
    layout, traits = filled.layout, filled.traits
    return Setting(
        micro_batch=layout.micro_batch,
        value_bytes=4 if training.precision in ("fp32", "tf32") else 2,
        image_size=training.image_size or 0,
        seq_len=training.seq_len or 0,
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


def _numerics(filled: Filled) -> Numerics:
    training, traits = filled.scenario.training, filled.traits
    assert training.optimizer
    states = 4 * OPTIMIZER_STATES[training.optimizer]
    if training.precision in ("fp32", "tf32"):
        return Numerics(4, 4, 4, states)
    if traits.master_weights or training.offload:
        gradient_bytes = traits.fp16_gradient_bytes if training.precision == "fp16" else 4
        if gradient_bytes == 2:
            return Numerics(2, 2, 2, 4 + states + 4 * traits.widens_gradients)
        return Numerics(2, 2, 4, 4 + states, 2 * traits.keeps_narrow_gradients)
    # FSDP keeps only 32-bit shards, and casts what it gathers. Autocast keeps a cast beside the weights.
    sharding = filled.scenario.sync.sharding
    if sharding == "zero3" and filled.layout.pipeline > 1:  # the casts stay gathered for the whole step
        sharding = "zero2"
    weight_bytes, master_bytes = {"zero3": (4, 0), "zero2": (2, 4)}.get(sharding, (6, 0))
    return Numerics(2, weight_bytes, 4, master_bytes + states)


def _layer_timer(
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
            forward_bytes = backward_bytes = 0
        notes.warnings += architecture.warnings(setting)
    driven = {"per-node": scenario.cluster.gpus_per_node, "per-job": layout.gpus}.get(str(software.launcher))
    channels_last = software.compiled or filled.traits.channels_last
    speed = fitted["kernel_speed"] * fitted["sustained_speed"]
    age = max(NEWEST_YEAR - (software.year or NEWEST_YEAR), 0)
    traffic = fitted["pointwise_traffic"] * (1 + fitted["yearly_pointwise_growth"] * age)
    return LayerTimer(
        timer=KernelTimer.of(filled.gpu, precision, software.attention or "standard", channels_last),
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


def _parameter_traffic(filled: Filled, numerics: Numerics) -> tuple[int, int]:
    """Bytes moved for each parameter in a forward and a backward pass, outside the layers' own kernels."""
    value, gradient, traits = numerics.value_bytes, numerics.gradient_bytes, filled.traits
    if filled.scenario.sync.sharding == "zero3" and filled.layout.pipeline == 1:
        return 2 * value, 3 * value + gradient  # copies out of the gather, and into the reduce-scatter
    if traits.fused_accumulation:
        return 0, 2 * gradient - value
    cast = 0 if traits.master_weights or value == gradient else 4 + value
    return cast, cast + (value + 2 * gradient if filled.layout.micro_batches > 1 else 0)


def _update(filled: Filled, timer: LayerTimer, fitted: dict[str, float]) -> Update:
    training = filled.scenario.training
    assert training.optimizer
    fused = fused_update_bytes(training.optimizer)
    host_rate = fitted["host_optimizer_bytes_per_s"] if training.offload else None
    return Update(fused * fitted["optimizer_traffic"], fused, timer.launch_s * timer.launches_for, host_rate)


def _feed(filled: Filled, setting: Setting, medium: Medium) -> Feed | None:
    """Without an `input` block, the data is synthetic: already on the GPUs."""
    given = filled.scenario.input
    if given == Input():
        return None
    size = filled.architecture.sample_bytes(setting) if given.sample_size is None else given.sample_size
    if given.feed == "rpc" and not size:
        raise ScenarioError(
            Problem("input.sample_size", "missing; feeding by RPC needs the size of a sample")
        )
    rpc = make_transport("grpc", medium) if given.feed == "rpc" else None
    return Feed(given.samples_per_s, size, given.prefetch, given.shared, rpc)


def _unevenness(scenario: Scenario, layout: Layout, fitted: dict[str, float], notes: Notes) -> Unevenness:
    cluster = scenario.cluster
    speeds = dict(cluster.slow_gpus)
    for rank in set(cluster.shared_gpus):
        speeds[rank] = speeds.get(rank, 1.0) / 2  # the driver gives the two jobs equal slices of time
    if absent := sorted(rank for rank in speeds if rank >= layout.gpus):
        notes.warn(f"The job has no rank {absent[0]}, so slow or shared GPUs from there on are left out.")
    speeds = {rank: speed for rank, speed in speeds.items() if rank < layout.gpus and speed != 1}
    usual = (fitted["gpu_spread"], fitted["host_noise_s"]) if cluster.jitter is None else (0.0, 0.0)
    return Unevenness(speeds, cluster.jitter or 0.0, *usual, cluster.network.variation, scenario.seed)


def _seconds_per_sent_byte(cluster: ClusterSpec, layout: Layout) -> float:
    """Roughly, on the slowest link between stages; only for choosing where to cut."""
    node = cluster.node
    if cluster.nodes > 1:
        return min(layout.stage_gpus, node.gpus) / (node.nics * node.nic_bytes_per_s)
    return 1 / (node.pcie_bytes_per_s if node.wiring in ("none", "bridge") else node.nvlink_bytes_per_s)


def _flops(filled: Filled, setting: Setting, layers: tuple[Layer, ...]) -> float:
    if filled.scenario.model.parameters:
        return 0.0
    if setting.recompute != "none":
        layers = filled.architecture.layers(replace(setting, recompute="none"))
    return model_flops(layers) * filled.layout.lockstep / setting.micro_batch
