"""The interval that holds 80% of real runs, and the range in which that has been checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from simdist.hardware.node import WIRE
from simdist.job.calibration import KernelFit, measurements_of
from simdist.job.job import Job
from simdist.job.replay import MOSTLY_TIMED
from simdist.job.resolve import Resolved
from simdist.prediction.baselines.factors import is_measured
from simdist.prediction.baselines.fit import BaselineFit, Estimate
from simdist.prediction.baselines.unexplained import Carried
from simdist.prediction.steady_state import LOADER, SteadyState
from simdist.scenario.schema import Scenario

EIGHTY_PERCENT = 1.2816  # standard deviations on each side
UNVALIDATED_WIDENING = 1.5  # a judgement, since there is nothing to fit it to
CALIBRATED_SHARE = 0.6  # of the way from a baseline's spread of compute to a blind one; a judgement too
# How much of the unexplained time may come or go: in the timed job, and more with each step away from it.
UNEXPLAINED_DOUBT, UNEXPLAINED_DOUBT_PER_STEP = 0.25, 0.25  # judgements

# What the shipped tables of runs cover.
VALIDATED_GPUS = 16384
VALIDATED_GENERATIONS = (
    "kepler",
    "pascal",
    "volta",
    "turing",
    "ampere",
    "ada",
    "hopper",
    "blackwell",
    "rtx-blackwell",
    "cdna",
)


@dataclass(frozen=True)
class LinkExposure:
    """How a step hangs on one kind of link, in shares of the step."""

    exposed: float
    busy: float
    doubt: float  # 1 if nothing is known of its rate, 0 if it was measured

    def stretch(self, slowdown: float) -> float:
        """The step's growth if the link is slower: traffic that is hidden now may no longer be."""
        return max(1 + self.exposed * (slowdown - 1), self.busy * slowdown)


@dataclass(frozen=True)
class Exposure:
    """What a prediction's error depends on."""

    links: Mapping[str, LinkExposure]
    host: float
    anchored: bool  # compute time comes from a measurement of this model on this GPU
    doublings: float  # of the GPUs, from the nearest measurement
    calibrated: bool = False  # the kernel model was fitted on this GPU, in this precision
    unsettled: float = 0.0  # a spread that the baselines leave
    floor: float = 0.0  # the share of the step that the loader, or a NIC at its rating, needs in any case
    kernel_spread: float = 0.0  # the least that a poor or noisy calibration leaves of compute time
    unexplained_less: float = 0.0  # shares of the step by which unexplained time may fall or rise
    unexplained_more: float = 0.0
    fine_tunes: bool = False  # with a stack to which no step time was fitted


def exposure(
    resolved: Resolved, job: Job, state: SteadyState, fit: BaselineFit, inherited: Carried
) -> Exposure:
    """`job` is the resolved one with the factors applied, and `state` includes what it `inherited`."""
    shares = {cause: seconds / state.step_s for cause, seconds in state.breakdown_s.items()}
    traffic = shares["gradient_sync"] + shares["model_traffic"]
    busy = {name: state.busiest(name) for name in ("interconnect", "network")}
    estimates, all_busy = fit.estimates_for(resolved), sum(busy.values()) or 1.0
    links = {
        name: LinkExposure(traffic * own / all_busy, own, _doubt(name, resolved, estimates))
        for name, own in busy.items()
    }
    if inherited.distance == 0 and not inherited.unexplained_s:
        links = {}  # this very job was timed on them
    sizes = [run.gpus for run in fit.runs if _computes_alike(run.resolved, resolved)]
    if resolved.measured_here:
        sizes.append(1)
    doublings = min((abs(math.log2(resolved.job.layout.gpus / size)) for size in sizes), default=0.0)
    # What the baselines leave open: their disagreement, and compute that only ever ran beside traffic.
    unsettled = math.hypot(inherited.scatter, inherited.misfit * min(inherited.distance, 1.0))
    if (compute := estimates.get("compute")) and sizes and min(sizes) > resolved.job.layout.gpus:
        unsettled = math.hypot(unsettled, compute.doubt * compute.prior)
    guessed = math.log1p(resolved.estimated_share) / EIGHTY_PERCENT  # those operators may take twice as long
    unsettled = math.hypot(unsettled, guessed)
    at_rating = job.cluster.node.nic_bytes_per_s / job.rated_nic_bytes_per_s
    floor = max(state.utilisation.get(LOADER, 0.0), state.utilisation.get(("network", WIRE), 0.0) * at_rating)
    calibrated = _is_calibrated(resolved)
    kernel_spread = _kernel_fit(resolved).least_spread if calibrated else 0.0
    less, more = _unexplained_range(inherited, state.step_s)
    return Exposure(
        links=links,
        host=shares["host"],
        anchored=bool(sizes),
        doublings=doublings,
        calibrated=calibrated,
        unsettled=unsettled,
        floor=floor,
        kernel_spread=kernel_spread,
        unexplained_less=less,
        unexplained_more=more,
        fine_tunes=_fine_tunes(resolved.scenario),
    )


def _fine_tunes(scenario: Scenario) -> bool:
    """Whether the job has anything that only the fine-tuning runs have."""
    training = scenario.training
    return (
        scenario.software.model_code == "transformers"
        or scenario.model.capture is not None
        or training.lora_rank is not None
        or training.master_weights == "none"
        or any((training.offload, training.offload_weights, training.offload_activations))
    )


def _unexplained_range(inherited: Carried, step_s: float) -> tuple[float, float]:
    """What was left behind, as another size's or another model's, may be there after all."""
    doubt = min(UNEXPLAINED_DOUBT + UNEXPLAINED_DOUBT_PER_STEP * inherited.distance, 1.0)
    own_s, by_work_s = inherited.unexplained_s, inherited.unexplained_s - inherited.per_step_s
    less_s = max(doubt * own_s, by_work_s)
    more_s = max(doubt * own_s, -by_work_s, inherited.left_behind * (step_s - own_s))
    return less_s / step_s, more_s / step_s


def _kernel_fit(resolved: Resolved) -> KernelFit:
    scenario = resolved.scenario
    return KernelFit.of(measurements_of(scenario.cluster).compute, scenario.training.precision)


def _doubt(name: str, resolved: Resolved, estimates: Mapping[str, Estimate]) -> float:
    return 0.0 if is_measured(name, resolved) else estimates.get(name, Estimate()).doubt


def bounds(exposed: Exposure, fitted: Mapping[str, float], widening: float = 1.0) -> tuple[float, float]:
    """The interval, as multiples of the predicted step time. Independent causes add in squares."""
    blind = fitted["finetuning_spread" if exposed.fine_tunes else "blind_spread"]
    if exposed.anchored:
        carried = math.hypot(fitted["anchored_spread"], fitted["doubling_spread"] * exposed.doublings)
        common = [min(carried, blind)]  # a distant baseline is no worse than none
    else:
        compute = blind
        if exposed.calibrated:
            compute = CALIBRATED_SHARE * compute + (1 - CALIBRATED_SHARE) * fitted["anchored_spread"]
        common = [max(compute, exposed.kernel_spread), fitted["host_spread"] * exposed.host]

    def side(sign: int) -> float:
        terms = [EIGHTY_PERCENT * spread for spread in (*common, exposed.unsettled)]
        terms.append(math.log1p(exposed.unexplained_more if sign > 0 else -exposed.unexplained_less))
        for name, link in exposed.links.items():
            known = fitted["measured_link_share"]
            spread = fitted[f"{name}_spread"] * (known + (1 - known) * link.doubt)
            terms.append(math.log(link.stretch(math.exp(sign * EIGHTY_PERCENT * spread))))
        return math.exp(sign * widening * math.hypot(*terms))

    return max(side(-1), exposed.floor), side(1)


def unvalidated(resolved: Resolved) -> list[str]:
    """What this job has that no measured run in the shipped tables has."""
    scenario, job = resolved.scenario, resolved.job
    sync, training = scenario.sync, scenario.training
    replicated = job.layout.data > 1
    features = {
        f"more than {VALIDATED_GPUS:,} GPUs": job.layout.gpus > VALIDATED_GPUS,
        job.gpu.name: job.gpu.generation not in VALIDATED_GENERATIONS,
        "asynchronous training": sync.mode != "sync",
        "local SGD": sync.kind == "local-sgd" and replicated,
        f"{sync.compression.kind} compression": sync.compression.kind in ("int8", "topk", "powersgd")
        and replicated,
        "sparse gradients": sync.sparse and replicated,
        "8-bit frozen weights": training.base_weights == "int8",
        f"the optimizer {training.optimizer}": training.optimizer in ("adafactor", "muon"),
    }
    return [feature for feature, present in features.items() if present]


def _is_calibrated(resolved: Resolved) -> bool:
    """A profile's times do not come from the kernel model, and it then has no FLOPs."""
    tuning = resolved.job.gpu.tuning(resolved.scenario.training.precision or "fp32")
    return (tuning is not None and resolved.flops_per_sample > 0) or resolved.timed_share >= MOSTLY_TIMED


def _computes_alike(run: Resolved, other: Resolved) -> bool:
    def facts(resolved: Resolved) -> object:
        scenario, layout = resolved.scenario, resolved.job.layout
        training = scenario.training.model_dump(exclude={"global_batch", "accumulation"})
        software = scenario.software.model_dump(exclude={"launcher"})
        return scenario.model, resolved.job.gpu, software, training, layout.lockstep, layout.expert

    return facts(run) == facts(other)
