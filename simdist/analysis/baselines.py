"""Fits a few physical factors to the runs that the user has timed."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from simdist.analysis.steady_state import steady_state
from simdist.cost.constants import constants
from simdist.engine.ops import Floats
from simdist.job.factors import Factors, adjusted
from simdist.job.resolve import Resolved, resolve
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.loading import baseline_run
from simdist.scenario.schema import Scenario
from simdist.schedules.build import check_workers

UNKNOWN_MODEL_PRIOR = 4.0  # a parameter count says next to nothing about compute time
MEASURED_LINK_PRIOR_SHARE = 0.5
MOST_LOG_FACTOR = 9.0
SHORTEST_STEP_S, LONGEST_STEP_S = 1e-6, 1e7

_DIFFERENCE = -0.05
_WORTH_A_SLOW_LINK = 0.1  # a smaller shortfall is more likely the other factors' doing
_SLOWEST_START, _BISECTIONS = -5.0, 5
_MOST_ROUNDS = 8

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
    if job.cluster.nodes + job.cluster.server_nodes > 1:
        slots.append(("network", (network.kind, network.bandwidth, network.achieved)))
    return slots


def fit_baselines(scenario: Scenario) -> BaselineFit:
    return fit_runs([_timed_run(scenario, index) for index in range(len(scenario.baselines))])


def fit_runs(runs: Sequence[TimedRun]) -> BaselineFit:
    """The likeliest factors, given the runs and that each factor is probably near 1."""
    return _Fitter(runs).fit() if runs else BaselineFit()


def _timed_run(scenario: Scenario, index: int) -> TimedRun:
    baseline = scenario.baselines[index]
    try:
        resolved = resolve(baseline_run(scenario, index))
        check_workers(resolved.job)
        return TimedRun.of(resolved, baseline.step_s, baseline.samples_per_s)
    except ScenarioError as error:  # never a LayoutError: no other size would mend it
        causes = (f"in the run that this baseline describes, {replace(p, where='')}" for p in error.problems)
        raise ScenarioError(*(Problem(f"baselines.{index + 1}", cause) for cause in causes)) from None


class _Fitter:
    """Gauss-Newton on the logarithms of the factors."""

    def __init__(self, runs: Sequence[TimedRun]) -> None:
        self.runs = runs
        fitted = constants("uncertainty", "default")
        priors = {
            slot: _prior(slot[0], run.resolved, fitted) for run in runs for slot in slots_of(run.resolved)
        }
        self.slots, self.prior = list(priors), np.array(list(priors.values()))
        self.noise = fitted["run_noise"]
        self.columns = [[self.slots.index(slot) for slot in slots_of(run.resolved)] for run in runs]
        self._error = cache(self._log_error)

    def fit(self) -> BaselineFit:
        starts = [self._start()]
        if starts[0].any() and all(run.gpus > 1 for run in self.runs):  # it may be compute that is slow
            starts.append(np.zeros(len(self.slots)))
        if len({run.gpus for run in self.runs}) > len(
            {self._outermost(i, False) for i in range(len(self.runs))}
        ):
            starts.append(self._start(smallest_is_sound=True))  # a link may only fill up as the job grows
        position, curvature = min(map(self._descend, starts), key=lambda found: self._cost(found[0]))
        doubts = np.sqrt(np.diag(np.linalg.inv(curvature))) / self.prior
        estimates = map(Estimate, np.exp(position).tolist(), self.prior.tolist(), doubts.tolist())
        misfits = tuple(np.expm1(self._errors(position)).tolist())
        return BaselineFit(tuple(self.runs), misfits, dict(zip(self.slots, estimates, strict=True)))

    def _descend(self, position: Floats) -> tuple[Floats, Floats]:
        """The nearest minimum of the cost, and the curvature there."""
        for _ in range(_MOST_ROUNDS):
            slopes = self._slopes(position) / self.noise
            curvature = slopes.T @ slopes + np.diag(self.prior**-2)
            gradient = slopes.T @ self._errors(position) / self.noise + position / self.prior**2
            step, cost = np.linalg.solve(curvature, -gradient), self._cost(position)
            tries = (
                np.clip(position + step / 2**halving, -MOST_LOG_FACTOR, MOST_LOG_FACTOR)
                for halving in range(5)
            )
            position = next((tried for tried in tries if self._cost(tried) < cost), position)
            if cost - self._cost(position) < 0.05:
                break
        return position, curvature

    def _start(self, smallest_is_sound: bool = False) -> Floats:
        """From the inside out: compute from one GPU, the interconnect from one node, then the network."""
        position = np.zeros(len(self.slots))
        for name in ("compute", "model", "interconnect", "network"):
            for column in (column for column, slot in enumerate(self.slots) if slot[0] == name):
                runs = [
                    index
                    for index in range(len(self.runs))
                    if self._outermost(index, smallest_is_sound) == column
                ]
                if runs and name in ("compute", "model"):
                    position[column] = self._errors(position, runs).mean()
                elif runs:
                    position[column] = self._slow_enough(position, column, runs)
        return position.clip(-MOST_LOG_FACTOR, MOST_LOG_FACTOR)

    def _outermost(self, index: int, smallest_is_sound: bool) -> int:
        """The factor to blame first for a run."""
        columns = self.columns[index]
        smallest = self.runs[index].gpus == min(run.gpus for run in self.runs)
        links = [column for column in columns if self.slots[column][0] in ("interconnect", "network")]
        unknown_model = self.slots[columns[0]][0] == "model"
        return links[-1] if links and not (smallest and (unknown_model or smallest_is_sound)) else columns[0]

    def _slow_enough(self, position: Floats, column: int, runs: list[int]) -> float:
        """Bisects, since traffic that overlap hides has no slope to follow."""
        if self._errors(position, runs).mean() > -_WORTH_A_SLOW_LINK:
            return 0.0
        slow, fast = _SLOWEST_START, 0.0
        for _ in range(_BISECTIONS):
            middle = (slow + fast) / 2
            too_slow = self._errors(self._moved(position, column, middle), runs).mean() > 0
            slow, fast = (middle, fast) if too_slow else (slow, middle)
        return (slow + fast) / 2

    def _cost(self, position: Floats) -> float:
        return float(
            np.sum((self._errors(position) / self.noise) ** 2) + np.sum((position / self.prior) ** 2)
        )

    def _errors(self, position: Floats, runs: Sequence[int] = ()) -> Floats:
        """Of these runs, or of all."""
        indices = runs or range(len(self.runs))
        return np.array([self._error(index, *position[self.columns[index]].tolist()) for index in indices])

    def _slopes(self, position: Floats) -> Floats:
        moved = [self._errors(self._moved(position, column, _DIFFERENCE)) for column in range(len(position))]
        return np.transpose(np.array(moved) - self._errors(position)) / _DIFFERENCE

    def _log_error(self, index: int, *logs: float) -> float:
        speeds = {
            self.slots[column][0]: math.exp(log)
            for column, log in zip(self.columns[index], logs, strict=True)
        }
        run = self.runs[index]
        return math.log(steady_state(adjusted(run.resolved.job, Factors(**speeds))).step_s / run.step_s)

    @staticmethod
    def _moved(position: Floats, column: int, by: float) -> Floats:
        moved = position.copy()
        moved[column] += by
        return moved


def is_measured(name: str, scenario: Scenario) -> bool:
    """Whether the scenario gives a measured rate for the link that this factor describes."""
    cluster = scenario.cluster
    return bool(
        {"network": cluster.network.achieved, "interconnect": cluster.interconnect.bandwidth}.get(name)
    )


def _prior(name: str, resolved: Resolved, fitted: dict[str, float]) -> float:
    if name == "model":
        return UNKNOWN_MODEL_PRIOR
    return fitted[f"{name}_prior"] * (
        MEASURED_LINK_PRIOR_SHARE if is_measured(name, resolved.scenario) else 1
    )
