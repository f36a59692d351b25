"""From a scenario to a job. Nothing below the job sees a framework's name, a year or a preset."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from simdist.cost.protocols import Medium
from simdist.cost.transports import make_transport
from simdist.errors import Problem, ScenarioError
from simdist.hardware.gpus import find_gpu, typical_gpu
from simdist.hardware.presets import find_preset
from simdist.job.defaults import ASYNCHRONOUS_JITTER, CompletedScenario, fill
from simdist.job.frameworks import software_costs
from simdist.job.job import Feed, Job, Offload, TimedLayer, Unevenness, workers_per_stage
from simdist.job.layer_config import make_layer_config
from simdist.job.layer_times import make_layer_timer, make_update, model_flops
from simdist.job.layout import Layout
from simdist.job.lengths import Lengths, cut_lengths
from simdist.job.notes import Notes
from simdist.job.padding import Padded
from simdist.job.replay import replaying, warn_of_estimates
from simdist.job.run import fill_run_and_price
from simdist.job.stack import has_fine_tuning_code, make_numerics
from simdist.job.stages import staged
from simdist.job.sync import make_gradients, server_nodes, usual_transport
from simdist.job.unused_keys import warn_of_unused_keys
from simdist.job.what_if import note_side_effects
from simdist.job.wiring import cluster_spec, medium_of
from simdist.models.capture import Capture
from simdist.models.layer import Layer, LayerConfig
from simdist.models.names import named_model
from simdist.models.transformer import Transformer
from simdist.scenario.loading import keeping_baselines
from simdist.scenario.schema import Datasheet, Input, Planning, Scenario

NAME_CHECKS: dict[str, Callable[[str], object]] = {
    "model.name": named_model,
    "cluster.gpu": find_gpu,
    "cluster.preset": find_preset,
}


@dataclass(frozen=True)
class Resolved:
    """A job, with what a prediction reports beside its times."""

    job: Job
    scenario: Scenario  # with its defaults filled in
    parameters: int
    flops_per_sample: float  # without recomputation; 0 where they are not known
    tokens_per_sample: float | None  # without padding; None where samples are not made of tokens
    measured_here: bool  # a profile gives the compute time, for this GPU, precision and batch
    notes: Notes
    model_title: str | None = None
    estimated_share: float = 0.0  # of a capture's time on the GPU, in operators that are only estimated
    lengths: Lengths | None = None  # of the user's samples, as they are cut

    @property
    def trained_parameters(self) -> float:
        """Of the whole model."""
        if self.job.replay:
            return self.job.replay.trained_parameters
        tensors = [tensor for layer in self.job.layers for tensor in layer.tensors]
        share = sum(one.size for one in tensors if one.trained) / (sum(one.size for one in tensors) or 1)
        return self.parameters * share

    @property
    def samples_per_step(self) -> float:
        """Those whose gradients are used."""
        servers = self.job.gradients.servers
        dropped = servers.backup_workers / workers_per_stage(self.job) if servers else 0.0
        return self.job.layout.global_batch * (1 - dropped)


def resolve(given: Scenario, *, cut: bool = True) -> Resolved:
    """The job that a scenario describes. Raises `ScenarioError`; `LayoutError` if another size may work.

    Unless it is `cut` into stages, its layers stay one chunk. It then has their costs, but cannot be run.
    """
    notes = Notes()
    completed = fill(given, notes)
    scenario, gpu, layout, traits = completed.scenario, completed.gpu, completed.layout, completed.traits
    training, architecture = scenario.training, completed.architecture
    config, numerics = make_layer_config(completed), make_numerics(scenario, traits)
    lengths = cut_lengths(training, architecture, notes)
    if lengths and training.packing and has_fine_tuning_code(scenario.software):
        config = replace(config, packed_len=lengths.around_a_token)
    layers = architecture.layers(config)
    fitted = software_costs(scenario, gpu, traits, notes)
    timer = make_layer_timer(completed, config, numerics, fitted, notes)
    cluster = cluster_spec(scenario.cluster, gpu, server_nodes(scenario), layout.together)
    medium = medium_of(scenario.cluster, gpu)
    model_transport = make_transport(usual_transport(gpu), medium)
    padded = None
    if lengths and not (training.packing or training.pad_to_seq_len):
        padded = Padded(architecture, config, timer, lengths, layout.micro_batch)
    timing = padded.layers if padded else lambda setting: timer.time(architecture.layers(setting))
    timed = timing(config)
    job = Job(
        cluster=cluster,
        gpu=gpu,
        stream_bytes_per_s=timer.kernel_timer.device.stream_bytes_per_s,
        layout=layout,
        chunks=(tuple(timed),),
        numerics=numerics,
        model_transport=model_transport,
        overlap_sends=_overlaps_sends(completed),
        send_overhead_s=fitted["send_overhead_s"],
        gradients=make_gradients(scenario, gpu, layout, medium, traits, numerics, fitted),
        update=make_update(completed, layers, numerics, timer, fitted),
        offload=Offload(training.offload_weights, training.offload_activations),
        recomputed_share=float(training.recompute == "full"),
        feed=_feed(completed, config, medium),
        step_overhead_s=fitted["step_overhead_s"],
        gpus_per_process=timer.launches_for,
        unevenness=_unevenness(scenario, layout, fitted, notes),
        rated_nic_bytes_per_s=scenario.cluster.network.bandwidth or 0.0,
    )
    if cut:
        recomputed = _recomputed(config, timing, timed) if training.recompute_layers else {}
        job = staged(job, _weighed(completed, timed, fitted), recomputed, training.recompute_layers, notes)
    if padded:
        job = replace(job, unevenness=replace(job.unevenness, padded_pace=padded.slowest_pace(job)))
    shares: dict[str, float] = {}
    if isinstance(capture := completed.architecture, Capture):
        job, shares = replaying(job, capture), timer.shares_by_doubt(layers)
        warn_of_estimates(shares, notes)
    warn_of_unused_keys(scenario, job, traits, notes)
    note_side_effects(scenario, notes)
    profile, parameters = completed.timed_profile, architecture.parameters(config)
    tokens = _tokens_per_sample(completed, lengths)
    measured_here = profile is not None and timer.measured_scale == 1 and not profile.warnings(config)
    scenario = fill_run_and_price(scenario, gpu, bool(tokens), lengths, notes)
    # A comparison's answers, or a plan's, would mean something else on top of the defaults filled in now.
    scenario = keeping_baselines(given, scenario).model_copy(update={"compare": {}, "plan": Planning()})
    title = architecture.title if isinstance(architecture, Transformer) else None
    flops = _flops(completed, config, layers, padded)
    return Resolved(
        job,
        scenario,
        parameters,
        flops,
        tokens,
        measured_here,
        notes,
        title,
        sum(shares.values(), 0.0),
        lengths,
    )


def _overlaps_sends(completed: CompletedScenario) -> bool:
    layout, when = completed.layout, completed.traits.overlap_sends
    is_interleaved = when == "if interleaved" and layout.virtual_stages > 1
    return when == "always" or is_interleaved or layout.schedule.splits_backward


def _weighed(
    completed: CompletedScenario, layers: list[TimedLayer], fitted: dict[str, float]
) -> list[TimedLayer]:
    """A datasheet's pipeline is balanced as on a typical GPU, so that changing a speed moves no layer."""
    if completed.layout.chunks == 1 or not isinstance(completed.scenario.cluster.gpu, Datasheet):
        return layers
    typical = replace(completed, gpu=typical_gpu(completed.gpu.generation))
    numerics = make_numerics(completed.scenario, completed.traits)
    timer = make_layer_timer(typical, make_layer_config(completed), numerics, fitted, Notes())
    return timer.time([one.layer for one in layers])


def _recomputed(
    config: LayerConfig, timing: Callable[[LayerConfig], list[TimedLayer]], layers: list[TimedLayer]
) -> dict[TimedLayer, TimedLayer]:
    """Each layer that `training.recompute_layers` could recompute, with what it would then be."""
    pairs = zip(layers, timing(replace(config, recompute="full")), strict=True)
    return {one: again for one, again in pairs if again.layer.backward != one.layer.backward}


def _feed(completed: CompletedScenario, config: LayerConfig, medium: Medium) -> Feed | None:
    """Without an `input` block, the data is synthetic: already on the GPUs."""
    given = completed.scenario.input
    if given == Input():
        return None
    size = completed.architecture.sample_bytes(config) if given.sample_size is None else given.sample_size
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
    jitter, usual = cluster.jitter or 0.0, (fitted["gpu_spread"], fitted["host_noise_s"])
    if cluster.jitter == 0:  # asks for perfectly even GPUs
        usual = 0.0, 0.0
    elif scenario.sync.mode != "sync":  # no step waits for the slowest GPU: their unevenness is all jitter
        if jitter < ASYNCHRONOUS_JITTER:
            notes.warn(f"Asynchronous workers vary by {ASYNCHRONOUS_JITTER:.0%} or more, unless jitter is 0.")
        jitter, usual = max(jitter, ASYNCHRONOUS_JITTER), (0.0, 0.0)
    return Unevenness(speeds, jitter, *usual, cluster.network.variation, scenario.seed)


def _tokens_per_sample(completed: CompletedScenario, lengths: Lengths | None) -> float | None:
    training = completed.scenario.training
    if not (completed.architecture.training_defaults.seq_len and training.seq_len):
        return None
    return training.sequences * (lengths.mean if lengths and not training.packing else training.seq_len)


def _flops(
    completed: CompletedScenario, config: LayerConfig, layers: tuple[Layer, ...], padded: Padded | None
) -> float:
    model, layout, once = (
        completed.scenario.model,
        completed.layout,
        replace(config, recompute="none", expert_imbalance=1.0),
    )
    if model.parameters:
        return 0.0
    if model.capture:
        flops = model_flops(layer for layer in layers if layer.name != "recompute") / layout.micro_batches
    elif padded:
        flops = padded.flops(once)
    else:
        flops = model_flops(layers if once == config else completed.architecture.layers(once))
    return flops * layout.lockstep / layout.micro_batch
