"""Fits the timed runs: what they show goes to physical factors, and the rest stays unexplained."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from simdist.cost.constants import constants
from simdist.errors import Problem, ScenarioError
from simdist.job.factors import Factors
from simdist.job.resolve import Resolved
from simdist.prediction.baselines.factors import Slot, Speeds, slots_of, spread_of
from simdist.prediction.baselines.least_squares import best_fit, heavy_tailed
from simdist.prediction.baselines.runs import (
    NOTABLE_SHORTFALL,
    RUN_TO_RUN,
    TimedRun,
    is_shown,
    repeats_among,
    timed_run,
)
from simdist.prediction.baselines.unexplained import Carried, Remainder, Shortfall, carried
from simdist.scenario.schema import Scenario

MOST_FITTED_JOBS = 8  # more would add little but time, since each keeps its own remainder
AILING = 0.8  # of the usual speed
_NEGLIGIBLE = 0.1  # a reading that is less likely lies outside the interval
_VERY_ODD = 1.5  # times the usual noise of a run
_CONTRADICTION = 1.2  # between two runs' misfits


class LoneRun(NamedTuple):
    """The only run that shows a link."""

    gpus: int
    credence: float  # the share of what it shows that a larger job is given
    reach: float  # the share of it that such a job's interval may do without


@dataclass(frozen=True)
class Estimate:
    speed: float = 1.0
    prior: float = 1.0  # the spread of its logarithm before the baselines
    doubt: float = 1.0  # the share of that spread that they leave
    is_shown: bool = False  # runs that differ measured it; any other is only a correction of simdist's error
    lone: LoneRun | None = None
    if_real: float = 1.0  # on more GPUs than that run had: what the speed would be multiplied by
    if_odd: float = 1.0

    def on(self, gpus: int) -> "Estimate":
        """A timed job keeps what it measured. One twice as large gets only as much as is credible."""
        if not self.lone:
            return self
        beyond = math.log2(min(max(gpus / self.lone.gpus, 1.0), 2.0))
        doubted = self.speed ** ((1 - self.lone.credence) * beyond)
        speed = self.speed / doubted
        return replace(self, speed=speed, if_real=doubted, if_odd=speed ** -(self.lone.reach * beyond))

    @property
    def is_ailing(self) -> bool:
        """Whether it was measured to be well below its usual speed."""
        return self.is_shown and self.speed < AILING


@dataclass(frozen=True)
class BaselineFit:
    """With its factors and its remainders, each timed job takes the time that was measured."""

    runs: tuple[TimedRun, ...] = ()  # in the order of the baselines
    estimates: Mapping[Slot, Estimate] = field(default_factory=dict)
    remainders: tuple[Remainder, ...] = ()  # one for each distinct job

    @property
    def speeds(self) -> dict[Slot, float]:
        return {slot: estimate.speed for slot, estimate in self.estimates.items()}

    def estimates_for(self, resolved: Resolved) -> dict[str, Estimate]:
        """By factor, those that describe this job's hardware and model."""
        speeds, own = self.speeds, {}
        for slot in slots_of(resolved) if speeds else ():
            if (speed := slot.speed_in(speeds)) and (near := slot.nearest_among(speeds)):
                own[slot.name] = replace(self.estimates[near], speed=speed).on(resolved.job.layout.gpus)
        return own

    def factors_for(self, resolved: Resolved) -> Factors:
        """Raises `ScenarioError` if the model is only a count, and no run gives its speed."""
        estimates = self.estimates_for(resolved)
        if resolved.scenario.model.parameters and "model" not in estimates:
            cause = "a count says nothing of speed; add a timed run of it: `baselines: [{step_s: 0.4}]`"
            raise ScenarioError(Problem("model.parameters", cause))
        return Factors(**{name: one.speed for name, one in estimates.items()})

    def carried_to(self, resolved: Resolved) -> Carried:
        """What this job inherits of the time that the factors do not account for."""
        return carried(self.remainders, resolved)

    def without(self, *slots: Slot) -> "BaselineFit":
        """The same machine, once these factors are back to usual."""
        return replace(
            self, estimates={slot: one for slot, one in self.estimates.items() if slot not in slots}
        )

    def shortfall_of(self, run: TimedRun) -> Shortfall | None:
        """The largest way in which one of its runs was slower than it should be, if there is one.

        Nothing is found in a run that cannot have fitted in memory: it would be the missing setting's doing.
        """
        if run.cannot_have_fitted:
            return None
        remainder = next(one for one in self.remainders if run in one.repeats)
        unexplained = replace(remainder.shortfall, run=run)
        fastest_s = min(other.step_s for other in remainder.repeats)
        if run.step_s > RUN_TO_RUN * fastest_s:  # it got slower, and only the difference needs a cause
            return replace(unexplained, expected_s=fastest_s)
        shortfalls = [unexplained]
        for slot in (slot for slot in run.slots if self.estimates.get(slot, Estimate()).is_shown):
            sound = self.without(slot).speeds
            expected_s = run.step_s - unexplained.expected_s + run.simulated_s(sound)
            shortfalls.append(replace(unexplained, expected_s=expected_s, sound=sound, charged=slot))
        largest = max(shortfalls, key=lambda one: one.seconds)
        return largest if run.step_s > NOTABLE_SHORTFALL * largest.expected_s else None


def fit_baselines(scenario: Scenario) -> BaselineFit:
    """The fit of a scenario's baselines, as it is written."""
    return fit_runs([timed_run(scenario, index) for index in range(len(scenario.baselines))])


def fit_runs(runs: Sequence[TimedRun]) -> BaselineFit:
    """The likeliest factors, less any large slowness that the runs do not pin on one of them."""
    groups = repeats_among(runs)
    jobs = [replace(repeats[0], step_s=_sound_step_s(repeats)) for repeats in groups]
    fit = BaselineFit(tuple(runs), _estimates(jobs))
    means = [
        replace(job, step_s=fmean(run.step_s for run in own)) for job, own in zip(jobs, groups, strict=True)
    ]
    remainders = (
        Remainder(_shortfall(mean, fit.speeds, means), tuple(repeats))
        for mean, repeats in zip(means, groups, strict=True)
    )
    weighed = {slot: _weighed(slot, fit) for slot in fit.estimates}
    return BaselineFit(fit.runs, weighed, tuple(remainders))


def _weighed(slot: Slot, fit: BaselineFit) -> Estimate:
    """Where one run alone shows a link, either that is so far from usual, or the run was odd."""
    estimate, noise = fit.estimates[slot], constants("uncertainty", "default")["odd_run_noise"]
    run, *others = (run for run in fit.runs if slot in run.slots)
    if others or not (slot.factor.is_link and estimate.is_shown):
        return estimate
    misfit, oddness = (
        math.log(run.step_s / run.simulated_s(one.speeds)) / noise for one in (fit, fit.without(slot))
    )
    if_real = misfit**2 + heavy_tailed(math.log(estimate.speed) / estimate.prior)
    # To overlook a broken link is the dearer mistake, so only the interval allows for a very odd run.
    real, real_at_least = (
        1 / (1 + math.exp((if_real - cost) / 2)) for cost in (oddness**2, (oddness / _VERY_ODD) ** 2)
    )
    credence = min(max((real - _NEGLIGIBLE) / (1 - 2 * _NEGLIGIBLE), 0.0), 1.0)
    reach = min((1 - real_at_least) / _NEGLIGIBLE, 1.0) ** 2
    return replace(estimate, lone=LoneRun(run.gpus, credence, reach))


def _sound_step_s(repeats: Sequence[TimedRun]) -> float:
    """Where runs of one job disagree, the fastest shows what the hardware can do."""
    steps_s = [run.step_s for run in repeats]
    return fmean(steps_s) if max(steps_s) <= RUN_TO_RUN * min(steps_s) else min(steps_s)


def _ordinary_slowness() -> float:
    """Up to this, a slow run is put down to simdist's own error: one standard deviation of kernels' speed."""
    return math.exp(constants("uncertainty", "default")["compute_prior"])


def _are_slow_alike(jobs: Sequence[TimedRun]) -> bool:
    """Runs that all lose the same time for the same work say no more about its cause than one would."""

    def loses_as_the_first(job: TimedRun) -> bool:
        first = jobs[0]
        lost_s = first.scaled_to(job.resolved, first.step_s - first.simulated_s({}))
        ratio = (job.simulated_s({}) + lost_s) / job.step_s
        return job.does_the_work_of(first.resolved) and 1 / RUN_TO_RUN < ratio < RUN_TO_RUN

    return all(
        not job.resolved.scenario.model.parameters
        and job.step_s > _ordinary_slowness() * job.simulated_s({})
        and loses_as_the_first(job)
        for job in jobs
    )


def _estimates(jobs: Sequence[TimedRun]) -> dict[Slot, Estimate]:
    """The best fit, less any guess that would blame one factor for a large loss."""
    if _are_slow_alike(jobs):
        return {}
    solution = best_fit(_spread_out(jobs))
    slowness = {job: job.step_s / job.simulated_s(solution.speeds) for job in jobs}
    if (most := max(slowness.values())) > RUN_TO_RUN and most > _CONTRADICTION * min(slowness.values()):
        # No machine gives all these times. A compromise would spread one run's loss over the others.
        return _estimates([job for job in jobs if slowness[job] < math.sqrt(most)])
    spreads = {slot: spread_of(slot.name, job.resolved) for job in jobs for slot in job.slots}
    estimates = {
        slot: Estimate(
            speed, spreads[slot], solution.spread_left[slot], slot.factor.is_rare or is_shown(slot, jobs)
        )
        for slot, speed in solution.speeds.items()
    }
    kept = {slot: one.speed for slot, one in estimates.items() if not _is_a_guess(slot, one)}
    guessed = {job: job.simulated_s(solution.speeds) / job.simulated_s(kept) for job in jobs}
    if (worst := max(guessed.values())) <= _ordinary_slowness():
        return estimates
    unshown = {slot: speed for slot, speed in kept.items() if not estimates[slot].is_shown}
    shows_a_fault = any(job.simulated_s(kept) > NOTABLE_SHORTFALL * job.simulated_s(unshown) for job in jobs)
    others = [job for job in jobs if NOTABLE_SHORTFALL * guessed[job] < worst]
    if shows_a_fault or min(jobs, key=lambda job: job.gpus) not in others:
        return {slot: estimates[slot] for slot in kept}
    return _estimates(others)  # the slow runs showed nothing, and would only bend what the smallest did


def _spread_out(jobs: Sequence[TimedRun]) -> list[TimedRun]:
    """A few from the smallest to the largest, and any other that is the first with some factor."""
    ordered = sorted(jobs, key=lambda job: job.gpus)
    taken = {round(turn * (len(jobs) - 1) / (MOST_FITTED_JOBS - 1)) for turn in range(MOST_FITTED_JOBS)}
    first_with = {slot: index for index, job in reversed(list(enumerate(ordered))) for slot in job.slots}
    taken.update(index for slot, index in first_with.items() if not slot.factor.is_rare)
    return [job for job in jobs if ordered.index(job) in taken]


def _is_a_guess(slot: Slot, estimate: Estimate) -> bool:
    return estimate.speed < 1 and not estimate.is_shown and slot.name != "model"


def _shortfall(job: TimedRun, speeds: Speeds, jobs: Sequence[TimedRun]) -> Shortfall:
    return Shortfall(job, job.simulated_s(speeds), speeds, tuple(other for other in jobs if other is not job))
