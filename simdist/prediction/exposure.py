"""What a prediction's error hangs on: its kernels, its host, its links, and what was measured of each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from simdist.hardware.node import WIRE
from simdist.job.calibration import KernelFit, measurements_of
from simdist.job.frameworks import calibration_times_the_host, traits_of
from simdist.job.job import Job
from simdist.job.replay import MOSTLY_TIMED
from simdist.job.resolve import Resolved
from simdist.prediction.baselines.factors import is_measured
from simdist.prediction.baselines.fit import BaselineFit, Estimate
from simdist.prediction.baselines.unexplained import Carried
from simdist.prediction.steady_state import LOADER, SteadyState
from simdist.scenario.schema import Scenario

EIGHTY_PERCENT = 1.2816  # standard deviations on each side

# These are judgements, since no published run comes with a capture or a calibration.
CAPTURED_CODE_DOUBT = 0.5  # a capture shows which kernels run, but not how long they take
CALIBRATED_HOST_DOUBT = 0.5
# How much of the unexplained time may come or go: in the timed job, and more with each step away from it.
UNEXPLAINED_DOUBT, UNEXPLAINED_DOUBT_PER_STEP = 0.25, 0.25

# The generations whose 16-bit products and attention were timed on few cards, or on none.
NEW_GENERATIONS = ("blackwell", "rtx-blackwell", "cdna")


@dataclass(frozen=True)
class Wait:
    """How a step hangs on the host, or on one kind of link, in shares of the step."""

    exposed: float
    busy: float
    doubt: float  # 1 if nothing is known of its speed, 0 if it was measured
    faster: float = 0.0  # logarithms of how far its speed may be off, if a baseline was odd or if it was not
    slower: float = 0.0

    def stretch(self, slowdown: float) -> float:
        """The step's growth if it is slower: work that is hidden now may no longer be."""
        return max(1 + self.exposed * (slowdown - 1), self.busy * slowdown)


@dataclass(frozen=True)
class Exposure:
    """The keys of `waits` and `novelties` name spreads of `cost/data/uncertainty.toml`."""

    waits: Mapping[str, Wait]
    novelties: Mapping[str, float]  # what makes its kernels' time less sure than a tuned run's, and how far
    anchored: bool = False  # compute time comes from a measurement of this model on this GPU
    doublings: float = 0.0  # of the GPUs, from the nearest measurement
    calibrated: bool = False  # the kernel model was fitted on this GPU, in this precision
    unsettled: float = 0.0  # a spread that the baselines leave
    floor: float = 0.0  # the share of the step that the loader, or a NIC at its rating, needs in any case
    kernel_spread: float = 0.0  # the least that a poor or noisy calibration leaves of compute time
    unexplained_less: float = 0.0  # shares of the step by which unexplained time may fall or rise
    unexplained_more: float = 0.0


def exposure(
    resolved: Resolved, job: Job, state: SteadyState, fit: BaselineFit, inherited: Carried
) -> Exposure:
    """`job` is the resolved one with the factors applied, and `state` includes what it `inherited`."""
    estimates, calibrated = fit.estimates_for(resolved), _is_calibrated(resolved)
    sizes = [run.gpus for run in fit.runs if _computes_alike(run.resolved, resolved)]
    if resolved.measured_here:
        sizes.append(1)
    doublings = min((abs(math.log2(resolved.job.layout.gpus / size)) for size in sizes), default=0.0)
    is_timed = inherited.distance == 0  # this very job, on these links
    waits = {} if is_timed else _link_waits(resolved, state, estimates)
    if not sizes:
        is_known = calibrated and host_can_be_calibrated(resolved)
        waits["host"] = _host_wait(job, state, CALIBRATED_HOST_DOUBT if is_known else 1.0)
    # What the baselines leave open: their disagreement, and compute that only ever ran beside traffic.
    unsettled = math.hypot(inherited.scatter, inherited.misfit * min(inherited.distance, 1.0))
    if (compute := estimates.get("compute")) and sizes and min(sizes) > resolved.job.layout.gpus:
        unsettled = math.hypot(unsettled, compute.doubt * compute.prior)
    guessed = math.log1p(resolved.estimated_share) / EIGHTY_PERCENT  # those operators may take twice as long
    at_rating = job.cluster.node.nic_bytes_per_s / job.rated_nic_bytes_per_s
    floor = max(state.utilisation.get(LOADER, 0.0), state.utilisation.get(("network", WIRE), 0.0) * at_rating)
    less, more = _unexplained_range(inherited, state.step_s)
    return Exposure(
        waits=waits,
        novelties=_novelties(resolved),
        anchored=bool(sizes),
        doublings=doublings,
        calibrated=calibrated,
        unsettled=math.hypot(unsettled, guessed),
        floor=floor,
        kernel_spread=_kernel_fit(resolved).least_spread if calibrated else 0.0,
        unexplained_less=less,
        unexplained_more=more,
    )


def host_can_be_calibrated(resolved: Resolved) -> bool:
    """Whether a calibration narrows the doubt about this job's host."""
    software = resolved.scenario.software
    return calibration_times_the_host(software, traits_of(str(software.framework)))


def _link_waits(resolved: Resolved, state: SteadyState, estimates: Mapping[str, Estimate]) -> dict[str, Wait]:
    traffic = (state.breakdown_s["gradient_sync"] + state.breakdown_s["model_traffic"]) / state.step_s
    busy = {name: state.busiest(name) for name in ("interconnect", "network")}
    node, access = resolved.job.cluster.node, resolved.job.gradients.transport.access
    has_nvlink = node.wiring in ("mesh", "switch") and access.peer_copies
    if has_nvlink or node.gpus == 1:  # its PCIe links carry only what the network does
        busy["interconnect"] = state.utilisation.get(("interconnect", node.nvlink_name), 0.0)
    kinds = {
        "interconnect": "nvlink" if has_nvlink else "pcie",
        "network": "tcp" if access.node_bytes_per_s < math.inf else "rdma",
    }
    return {
        kinds[name]: Wait(
            traffic * own / sum(busy.values()),
            own,
            _doubt(name, resolved, estimates),
            *_if_odd_or_not(estimates.get(name, Estimate())),
        )
        for name, own in busy.items()
        if own
    }


def _if_odd_or_not(estimate: Estimate) -> tuple[float, float]:
    slowest, fastest = sorted(map(math.log, (estimate.if_odd, estimate.if_real)))
    return fastest, -slowest


def _host_wait(job: Job, state: SteadyState, doubt: float) -> Wait:
    launch_s = sum(layer.launch_s for layer in job.layers) * job.layout.micro_batches / job.layout.pipeline
    stalled = state.breakdown_s["host"] / state.step_s
    busy = min(max(launch_s / state.step_s, stalled), 1.0)
    return Wait(stalled, busy, doubt)


def _novelties(resolved: Resolved) -> dict[str, float]:
    scenario, job = resolved.scenario, resolved.job
    return {
        "finetuning": CAPTURED_CODE_DOUBT if job.replay else float(_fine_tunes(scenario)),
        "experts": float(job.reads_routing),
        "new_gpu": float(job.gpu.generation in NEW_GENERATIONS),
    }


def _fine_tunes(scenario: Scenario) -> bool:
    """Whether the job has anything that only the fine-tuning runs have."""
    training = scenario.training
    return (
        scenario.software.model_code == "transformers"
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
    job = resolved.job
    # A fast wire says nothing of what the job's own sockets reach.
    is_guessed = name == "network" and job.gradients.transport.guessed_bytes_per_s < job.node_bytes_per_s
    return 0.0 if is_measured(name, resolved) and not is_guessed else estimates.get(name, Estimate()).doubt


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
