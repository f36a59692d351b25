"""How far the timed runs are from what their hardware should give, and which part is at fault."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from simdist.analysis.baselines import BaselineFit, TimedRun, fit_runs
from simdist.analysis.explaining.case import Case
from simdist.analysis.explaining.experiments import Experiment, telling_experiments
from simdist.analysis.explaining.solving import crossing
from simdist.analysis.explaining.suspects import Fault, Suspect, suspects_in
from simdist.job.job import Job

NOTABLE_SHORTFALL = 1.1  # a run that takes this many times as long as it should is looked into
MOST_SLOWNESS = 300.0
_FEWEST_STANDING = 3
_LIKELY_SPREADS, _CAME_AND_WENT_SPREADS, _POSSIBLE_SPREADS = 2.0, 2.5, 4.0

Likelihood = Literal["likely", "possible", "unlikely", "ruled out"]


@dataclass(frozen=True)
class Candidate:
    """One fault that would account for the whole shortfall."""

    name: str
    likelihood: Likelihood
    claim: str
    check: str
    changes: dict[str, Any] = field(default_factory=dict)  # that say it in a scenario, where any can


@dataclass(frozen=True)
class Diagnosis:
    """Of one baseline. It has candidates only if it falls short."""

    baseline: int  # counted from 1
    gpus: int
    measured_samples_per_s: float
    expected_samples_per_s: float
    expected_samples_per_s_low: float
    expected_samples_per_s_high: float
    anchored_on: tuple[int, ...]  # the smaller baselines that the expectation was fitted to
    candidates: tuple[Candidate, ...] = ()  # the likeliest first
    experiments: tuple[Experiment, ...] = ()


class Reading(NamedTuple):
    """The likeliest account of a shortfall: the fit to the smaller runs, and one fault."""

    name: str
    factor: str | None  # that a fit to all the runs could have blamed instead
    fit: BaselineFit
    fault: Callable[[Job], Job]


class _Weighed(NamedTuple):
    spreads: float  # how surprising the fault would be
    candidate: Candidate
    fault: Fault | None  # None if it is ruled out


def diagnose(runs: Sequence[TimedRun]) -> tuple[tuple[Diagnosis, ...], Reading | None]:
    """Goes from the smallest run up, expecting of each what the smaller ones promise.

    The reading is of the largest that falls short.
    """
    smaller, diagnoses, reading = list[TimedRun](), [], None
    for _, same_size in itertools.groupby(sorted(runs, key=lambda run: run.gpus), key=lambda run: run.gpus):
        fit, judged = fit_runs(smaller), list(same_size)
        for run in judged:
            if run.resolved.scenario.model.parameters and not smaller:  # nothing is known of its speed
                continue
            if run.cannot_have_fitted:  # any fault found would be an artefact of the missing setting
                continue
            case = Case(run.resolved.scenario, fit)
            diagnosis, expected = _described(run, case, runs), case.prediction
            if run.step_s > max(NOTABLE_SHORTFALL * expected.step_s, expected.step_s_high * (not smaller)):
                diagnosis, reading = _investigated(diagnosis, run, case, runs)
            diagnoses.append(diagnosis)
        smaller += judged
    return tuple(diagnoses), reading


def _described(run: TimedRun, case: Case, runs: Sequence[TimedRun]) -> Diagnosis:
    def number(one: TimedRun) -> int:
        return next(index for index, other in enumerate(runs, 1) if other is one)

    low, high = case.prediction.samples_per_s_interval
    return Diagnosis(
        baseline=number(run),
        gpus=run.gpus,
        measured_samples_per_s=run.resolved.samples_per_step / run.step_s,
        expected_samples_per_s=case.prediction.samples_per_s,
        expected_samples_per_s_low=low,
        expected_samples_per_s_high=high,
        anchored_on=tuple(sorted(map(number, case.fit.runs))),
    )


def _investigated(
    diagnosis: Diagnosis, run: TimedRun, case: Case, runs: Sequence[TimedRun]
) -> tuple[Diagnosis, Reading | None]:
    others = [(number, other) for number, other in enumerate(runs, 1) if other is not run]
    weighed = sorted(
        (
            _weigh(suspect, _fault(suspect, case, run.step_s), case.fit, others)
            for suspect in suspects_in(case)
        ),
        key=lambda one: one.spreads,
    )
    plausible = sum(one.spreads <= _POSSIBLE_SPREADS for one in weighed)
    standing = [one.fault for one in weighed if one.fault][: max(plausible, _FEWEST_STANDING)]
    diagnosis = replace(
        diagnosis,
        candidates=tuple(one.candidate for one in weighed),
        experiments=telling_experiments(case, standing),
    )
    if not plausible:
        return diagnosis, None
    likeliest = standing[0]
    suspect = likeliest.suspect
    return diagnosis, Reading(suspect.name, suspect.factor, case.fit, likeliest.afflict)


def _fault(suspect: Suspect, case: Case, step_s: float) -> Fault | None:
    slowness = crossing(lambda tried: Fault(suspect, tried).step_s(case), step_s, 1.0, MOST_SLOWNESS)
    return None if slowness is None else Fault(suspect, slowness)


def _weigh(
    suspect: Suspect, fault: Fault | None, fit: BaselineFit, others: Sequence[tuple[int, TimedRun]]
) -> _Weighed:
    if fault is None:
        claim = f"not enough even at {MOST_SLOWNESS:.0f} times as slow"
        return _Weighed(math.inf, Candidate(suspect.name, "ruled out", claim, suspect.check), None)
    claim = suspect.claim(fault.slowness)
    spreads = math.log(fault.slowness) / suspect.spread + suspect.rarity
    for number, other in others:
        if fault.step_s(Case(other.resolved.scenario, fit)) > NOTABLE_SHORTFALL * other.step_s:
            claim += f", though not when baseline {number} ran"
            spreads += _CAME_AND_WENT_SPREADS if suspect.passes else _POSSIBLE_SPREADS
            break
    likelihood: Likelihood = (
        "likely" if spreads <= _LIKELY_SPREADS else "possible" if spreads <= _POSSIBLE_SPREADS else "unlikely"
    )
    return _Weighed(spreads, Candidate(suspect.name, likelihood, claim, suspect.check, fault.changes), fault)
