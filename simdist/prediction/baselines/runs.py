"""A run that the user has timed: how it differs from other jobs, and its step under any factors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from simdist.errors import Problem, ScenarioError
from simdist.garbage import collector_paused
from simdist.job.factors import Factors, adjusted
from simdist.job.job import Job
from simdist.job.memory import MemoryUse
from simdist.job.resolve import Resolved, resolve
from simdist.prediction.baselines.factors import (
    LOADERS,
    Slot,
    Speeds,
    chip_of,
    factors_among,
    family_of,
    slots_of,
)
from simdist.prediction.bisection import crossing
from simdist.prediction.draws import check_repeats, rough_step_s, simulate_draws
from simdist.scenario.keys import any_within, is_named
from simdist.scenario.loading import baseline_run
from simdist.scenario.schema import LONGEST_STEP_S, SHORTEST_STEP_S, Scenario, Section
from simdist.schedules.variation import has_chance_conditions

RUN_TO_RUN = 1.03  # two timings of one job that differ by less are the same
NOTABLE_SHORTFALL = 1.1  # a run that takes this many times as long as it should is looked into
MOST_SLOWNESS = 8000.0
FAR_TOO_LARGE = 1.25  # times a GPU's memory, which is more than the estimate's error

_NEAR_IN_SIZE = 1.5
_SIMULATIONS_TO_FIT = 30  # of each run, about
_OF_A_STEP = ("model", "cluster", "software", "training", "parallel", "sync", "input")
# They make one run slower than another whatever the links and the host do.
_CONFOUNDING = ("model", "cluster.gpu", "cluster.slow_gpus", "cluster.shared_gpus", "input")

Setup = Mapping[str, Any]


def setup_of(resolved: Resolved) -> Setup:
    """The dotted keys that a job's step depends on, with their values. Links that it lacks are left out."""
    scenario = resolved.scenario
    idle = ("training.global_batch", *["cluster.network"] * (not resolved.job.cluster.has_network))

    def flat(key: str, value: object) -> Iterator[tuple[str, object]]:
        if key in idle:
            return
        if isinstance(value, Section) and key not in ("model", "cluster.gpu"):
            for name, inner in value:
                yield from flat(f"{key}.{name}", inner)
        else:
            yield key, value

    return dict(pair for block in _OF_A_STEP for pair in flat(block, getattr(scenario, block)))


def _work_of(resolved: Resolved) -> float:
    """What each GPU does in a step: FLOPs, or where they are not known, samples."""
    layout = resolved.job.layout
    return layout.global_batch * (resolved.flops_per_sample or 1.0) / layout.gpus


@collector_paused()
def _mean_step_s(job: Job) -> float:
    """That of `steady_state`, without the breakdown."""
    return fmean(draw.step_s for draw in simulate_draws(job))


@dataclass(frozen=True, eq=False)
class TimedRun:
    """A job and its measured step. It remembers each simulation of itself."""

    resolved: Resolved
    step_s: float
    _steps_s: dict[tuple[Factors, bool], float] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, resolved: Resolved, step_s: float | None, samples_per_s: float | None) -> "TimedRun":
        """From whichever of the two was measured. Raises `ScenarioError` if no step is that long."""
        step_s = step_s or resolved.samples_per_step / (samples_per_s or math.nan)
        if not SHORTEST_STEP_S <= step_s <= LONGEST_STEP_S:
            raise ScenarioError(Problem("", f"a step of {step_s:.3g} s cannot be right"))
        return cls(resolved, step_s)

    @property
    def gpus(self) -> int:
        return self.resolved.job.layout.gpus

    @cached_property
    def slots(self) -> list[Slot]:
        return slots_of(self.resolved)

    @cached_property
    def setup(self) -> Setup:
        return setup_of(self.resolved)

    @cached_property
    def cannot_have_fitted(self) -> bool:
        """It ran, so if it is far too large as described, the description lacks something."""
        memory = MemoryUse.of(self.resolved.job)
        return memory.needed_bytes > FAR_TOO_LARGE * memory.capacity_bytes

    def differences(self, other: Setup) -> list[str]:
        """The keys that both jobs have, with other values."""
        return [key for key, value in self.setup.items() if other.get(key, value) != value]

    def is_of(self, job: Resolved) -> bool:
        """Whether it is a timing of that very job."""
        return not self.differences(setup_of(job))

    def does_the_work_of(self, other: Resolved) -> bool:
        """Whether that job trains a model of this family and about this size, on this kind of GPU."""
        own = self.resolved
        is_near = 1 / _NEAR_IN_SIZE < own.parameters / other.parameters < _NEAR_IN_SIZE
        return is_near and family_of(own) == family_of(other) and chip_of(own) == chip_of(other)

    def scaled_to(self, other: Resolved, seconds: float) -> float:
        """Seconds of its step, as they grow with the work that each GPU of a job of its model does."""
        return seconds * _work_of(other) / _work_of(self.resolved)

    def simulated_s(self, speeds: Speeds) -> float:
        """Its step on a machine with these speeds."""
        return self._step_s(factors_among(speeds, self.slots), rough=False)

    def estimated_s(self, speeds: Speeds, near: Speeds) -> float:
        """The same, but from one draw where a simulation takes many. It is exact at `near`."""
        if not has_chance_conditions(self.resolved.job):
            return self.simulated_s(speeds)
        here, there = (self._step_s(factors_among(one, self.slots), rough=True) for one in (speeds, near))
        return self.simulated_s(near) * here / there

    def speed_to_take(self, step_s: float, slot: Slot, speeds: Speeds) -> float | None:
        """The speed of one factor, if there is one, at which it takes `step_s` beside the other `speeds`."""
        # A loader's speed is a rate, so its range lies around the run's own.
        enough = self.resolved.samples_per_step / step_s if slot.name in LOADERS else None
        fastest = 100 * enough if enough else speeds.get(slot, 1.0)
        slowest = enough / self.resolved.job.cluster.nodes / 2 if enough else 1 / MOST_SLOWNESS
        slowness = crossing(
            lambda tried: self.estimated_s({**speeds, slot: 1 / tried}, {}), step_s, 1 / fastest, 1 / slowest
        )
        return slowness and 1 / slowness

    def _step_s(self, factors: Factors, *, rough: bool) -> float:
        if (factors, rough) not in self._steps_s:
            job = adjusted(self.resolved.job, factors)
            self._steps_s[factors, rough] = rough_step_s(job) if rough else _mean_step_s(job)
        return self._steps_s[factors, rough]


def timed_run(scenario: Scenario, index: int) -> TimedRun:
    """One of a scenario's baselines. Raises `ScenarioError`, at that baseline, if it cannot have run."""
    baseline = scenario.baselines[index]
    try:
        resolved = resolve(baseline_run(scenario, index))
        check_repeats(resolved.job, _SIMULATIONS_TO_FIT)
        return TimedRun.of(resolved, baseline.step_s, baseline.samples_per_s)
    except ScenarioError as error:  # never a LayoutError: no other size would mend it
        causes = (f"in the run that this baseline describes, {replace(p, where='')}" for p in error.problems)
        raise ScenarioError(*(Problem(f"baselines.{index + 1}", cause) for cause in causes)) from None


def repeats_among(runs: Sequence[TimedRun]) -> list[list[TimedRun]]:
    """The runs of each distinct job."""
    groups: list[list[TimedRun]] = []
    for run in runs:
        if same := next((group for group in groups if run.is_of(group[0].resolved)), None):
            same.append(run)
        else:
            groups.append([run])
    return groups


def is_shown(slot: Slot, runs: Sequence[TimedRun]) -> bool:
    """Whether two of the runs differ in a setting that this factor governs, and in nothing that hides it."""

    def isolates(keys: list[str]) -> bool:
        others = [key for key in keys if not is_named(key, slot.factor.shown_by)]
        return len(others) < len(keys) and not any_within(others, *_CONFOUNDING)

    return any(isolates(run.differences(other.setup)) for run in runs if slot in run.slots for other in runs)
