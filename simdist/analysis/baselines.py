"""Fits a few physical factors to the runs that the user has timed."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from simdist.analysis.draws import rough_step_s
from simdist.analysis.factor_fit import FactorFitter, Timing
from simdist.analysis.memory import MemoryUse
from simdist.analysis.steady_state import steady_state
from simdist.cost.constants import constants
from simdist.job.calibration import measurements_of
from simdist.job.factors import Factors, adjusted
from simdist.job.measured_links import scaled_up_curve
from simdist.job.resolve import Resolved, resolve
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.loading import baseline_run
from simdist.scenario.schema import LONGEST_STEP_S, SHORTEST_STEP_S, Scenario
from simdist.schedules.build import check_workers
from simdist.schedules.conditions import has_chance_conditions

UNKNOWN_MODEL_PRIOR = 4.0  # a parameter count says next to nothing about compute time
MEASURED_LINK_PRIOR_SHARE = 0.5
FAR_TOO_LARGE = 1.25  # times a GPU's memory, which is more than the estimate's error


Slot = tuple[str, Hashable]  # a factor, and the hardware that it describes


@dataclass(frozen=True)
class TimedRun:
    resolved: Resolved
    step_s: float

    @classmethod
    def of(cls, resolved: Resolved, step_s: float | None, samples_per_s: float | None) -> "TimedRun":
        """From whichever of the two was measured."""
        step_s = step_s or resolved.samples_per_step / (samples_per_s or math.nan)
        if not SHORTEST_STEP_S <= step_s <= LONGEST_STEP_S:
            raise ScenarioError(Problem("", f"a step of {step_s:.3g} s cannot be right"))
        return cls(resolved, step_s)

    @property
    def gpus(self) -> int:
        return self.resolved.job.layout.gpus

    @property
    def rough_error(self) -> Callable[[Factors], float] | None:
        """From one simulation, for a run whose prediction takes many."""
        job = self.resolved.job
        if not has_chance_conditions(job):
            return None
        return lambda factors: math.log(rough_step_s(adjusted(job, factors)) / self.step_s)

    @property
    def cannot_have_fitted(self) -> bool:
        """It ran, so if it is far too large as described, the description lacks something."""
        memory = MemoryUse.of(self.resolved.job)
        return memory.needed_bytes > FAR_TOO_LARGE * memory.capacity_bytes

    def log_error(self, factors: Factors) -> float:
        return math.log(steady_state(adjusted(self.resolved.job, factors)).step_s / self.step_s)


@dataclass(frozen=True)
class Estimate:
    speed: float = 1.0
    prior: float = 1.0  # the spread of its logarithm before the baselines
    doubt: float = 1.0  # the share of that spread that they leave


@dataclass(frozen=True)
class BaselineFit:
    runs: tuple[TimedRun, ...] = ()
    misfits: tuple[float, ...] = ()  # by run: predicted over measured, less 1
    estimates: Mapping[Slot, Estimate] = field(default_factory=dict)

    def estimates_for(self, resolved: Resolved) -> dict[str, Estimate]:
        """By factor, those that describe this job's hardware."""
        return {slot[0]: self.estimates[slot] for slot in slots_of(resolved) if slot in self.estimates}

    def factors_for(self, resolved: Resolved) -> Factors:
        speeds = {name: estimate.speed for name, estimate in self.estimates_for(resolved).items()}
        if resolved.scenario.model.parameters and "model" not in speeds:
            cause = "a count says nothing of speed; add a timed run of it: `baselines: [{step_s: 0.4}]`"
            raise ScenarioError(Problem("model.parameters", cause))
        return Factors(**speeds)


def slots_of(resolved: Resolved) -> list[Slot]:
    """The factors that can matter to a job."""
    cluster, job = resolved.scenario.cluster, resolved.job
    inside, network = cluster.interconnect, cluster.network
    slots: list[Slot] = [("model", None) if resolved.scenario.model.parameters else ("compute", job.gpu)]
    slots += [("launch", job.gpu), ("overhead", job.gpu)]
    if job.layout.gpus > 1 and job.unevenness.usual_spread:
        slots.append(("evenness", job.gpu))
    if job.cluster.node.gpus > 1:
        links = inside.kind, inside.topology, inside.bandwidth, inside.p2p, inside.lanes
        slots.append(("interconnect", (job.gpu, *links)))
    if job.cluster.has_network:
        # Where a rate was measured, another rating alone changes nothing.
        slots.append(
            ("network", (network.kind, network.achieved or network.bandwidth, bool(network.achieved)))
        )
    return slots


def fit_baselines(scenario: Scenario) -> BaselineFit:
    return fit_runs([_timed_run(scenario, index) for index in range(len(scenario.baselines))])


def fit_runs(runs: Sequence[TimedRun]) -> BaselineFit:
    """The likeliest factors, given the runs and that each factor is probably near 1."""
    if not runs:
        return BaselineFit()
    fitted = constants("uncertainty", "default")
    priors = {slot: _prior(slot[0], run.resolved, fitted) for run in runs for slot in slots_of(run.resolved)}
    slots = list(priors)
    timings = [
        Timing(
            run.gpus, [slots.index(slot) for slot in slots_of(run.resolved)], run.log_error, run.rough_error
        )
        for run in runs
    ]
    found = FactorFitter(
        [name for name, _ in slots], list(priors.values()), timings, fitted["run_noise"]
    ).fit()
    estimates = map(Estimate, found.speeds, priors.values(), found.doubts)
    return BaselineFit(tuple(runs), tuple(found.misfits), dict(zip(slots, estimates, strict=True)))


def _timed_run(scenario: Scenario, index: int) -> TimedRun:
    baseline = scenario.baselines[index]
    try:
        resolved = resolve(baseline_run(scenario, index))
        check_workers(resolved.job)
        return TimedRun.of(resolved, baseline.step_s, baseline.samples_per_s)
    except ScenarioError as error:  # never a LayoutError: no other size would mend it
        causes = (f"in the run that this baseline describes, {replace(p, where='')}" for p in error.problems)
        raise ScenarioError(*(Problem(f"baselines.{index + 1}", cause) for cause in causes)) from None


def is_measured(name: str, resolved: Resolved) -> bool:
    """Whether the link that this factor describes has a measured rate. One that was scaled up is a guess."""
    cluster = resolved.scenario.cluster
    if name == "network" and cluster.network.achieved:
        return scaled_up_curve(cluster, measurements_of(cluster), resolved.job.gpu) is None
    return name == "interconnect" and bool(cluster.interconnect.bandwidth)


def _prior(name: str, resolved: Resolved, fitted: dict[str, float]) -> float:
    if name == "model":
        return UNKNOWN_MODEL_PRIOR
    return fitted[f"{name}_prior"] * (MEASURED_LINK_PRIOR_SHARE if is_measured(name, resolved) else 1)
