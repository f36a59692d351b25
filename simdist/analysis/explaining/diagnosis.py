"""How far the timed runs are from what their hardware should give, and which part is at fault."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from simdist.analysis.baselines import BaselineFit, TimedRun, fit_runs
from simdist.analysis.explaining.case import Case
from simdist.analysis.explaining.remedy import batches
from simdist.analysis.explaining.solving import crossing
from simdist.analysis.explaining.suspects import Suspect, suspects_in
from simdist.analysis.steady_state import steady_state
from simdist.analysis.verdict import count_gpus
from simdist.job.job import Job
from simdist.scenario.errors import ScenarioError

NOTABLE_SHORTFALL = 1.1  # a run that takes this many times as long as it should is looked into
TOLD_APART = 1.15  # by a measurement whose two outcomes differ this much
MOST_SLOWNESS = 300.0
MOST_EXPERIMENTS = 3
_FEWEST_STANDING = 3
_LIKELY_SPREADS, _CAME_AND_WENT_SPREADS, _POSSIBLE_SPREADS = 2.0, 2.5, 4.0

Weight = Literal["likely", "possible", "unlikely", "ruled out"]


@dataclass(frozen=True)
class Candidate:
    """One fault that would account for the whole shortfall."""

    name: str
    weight: Weight
    claim: str
    check: str


@dataclass(frozen=True)
class Experiment:
    action: str
    samples_per_s: dict[str, float]  # if each candidate were the fault


@dataclass(frozen=True)
class Diagnosis:
    """Of one baseline. It has candidates only if it falls short."""

    baseline: int  # counted from 1
    gpus: int
    measured_samples_per_s: float
    expected_samples_per_s: float
    expected_interval: tuple[float, float]
    anchored_on: tuple[int, ...]  # the smaller baselines that the expectation was fitted to
    candidates: tuple[Candidate, ...] = ()  # the likeliest first
    experiments: tuple[Experiment, ...] = ()


class _Fault(NamedTuple):
    suspect: Suspect
    slowness: float

    def afflict(self, job: Job) -> Job:
        return self.suspect.afflict(job, self.slowness)

    def step_s(self, case: Case) -> float:
        return steady_state(self.afflict(case.job)).step_s


class Reading(NamedTuple):
    """The likeliest account of a shortfall: the fit to the smaller runs, and one fault."""

    name: str
    factor: str | None  # that a fit to all the runs could have blamed instead
    fit: BaselineFit
    fault: Callable[[Job], Job]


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

    return Diagnosis(
        baseline=number(run),
        gpus=run.gpus,
        measured_samples_per_s=run.resolved.samples_per_step / run.step_s,
        expected_samples_per_s=case.prediction.samples_per_s,
        expected_interval=case.prediction.samples_per_s_interval,
        anchored_on=tuple(sorted(map(number, case.fit.runs))),
    )


def _investigated(
    diagnosis: Diagnosis, run: TimedRun, case: Case, runs: Sequence[TimedRun]
) -> tuple[Diagnosis, Reading | None]:
    others, weighed = [(number, other) for number, other in enumerate(runs, 1) if other is not run], []
    for suspect in suspects_in(case):
        fault = _fault(suspect, case, run.step_s)
        weighed.append((*_weigh(suspect, fault, case.fit, others), fault))
    weighed.sort(key=lambda entry: entry[0])
    plausible = sum(spreads <= _POSSIBLE_SPREADS for spreads, _, _ in weighed)
    standing = [fault for _, _, fault in weighed if fault][: max(plausible, _FEWEST_STANDING)]
    diagnosis = replace(
        diagnosis,
        candidates=tuple(candidate for _, candidate, _ in weighed),
        experiments=tuple(_most_telling(list(_experiments(case, standing)))),
    )
    if not plausible:
        return diagnosis, None
    return diagnosis, Reading(
        standing[0].suspect.name, standing[0].suspect.factor, case.fit, standing[0].afflict
    )


def _fault(suspect: Suspect, case: Case, step_s: float) -> _Fault | None:
    slowness = crossing(lambda tried: _Fault(suspect, tried).step_s(case), step_s, 1.0, MOST_SLOWNESS)
    return None if slowness is None else _Fault(suspect, slowness)


def _weigh(
    suspect: Suspect, fault: _Fault | None, fit: BaselineFit, others: Sequence[tuple[int, TimedRun]]
) -> tuple[float, Candidate]:
    """Also gives how surprising it would be, in spreads."""
    if fault is None:
        claim = f"not enough even at {MOST_SLOWNESS:.0f} times as slow"
        return math.inf, Candidate(suspect.name, "ruled out", claim, suspect.check)
    claim, spreads = suspect.claim(fault.slowness), math.log(fault.slowness) / suspect.spread
    for number, other in others:
        if fault.step_s(Case(other.resolved.scenario, fit)) > NOTABLE_SHORTFALL * other.step_s:
            claim += f", though not when baseline {number} ran"
            spreads += _CAME_AND_WENT_SPREADS if suspect.passes else _POSSIBLE_SPREADS
            break
    weight: Weight = (
        "likely" if spreads <= _LIKELY_SPREADS else "possible" if spreads <= _POSSIBLE_SPREADS else "unlikely"
    )
    return spreads, Candidate(suspect.name, weight, claim, suspect.check)


def _experiments(case: Case, faults: Sequence[_Fault]) -> Iterator[Experiment]:
    """The cheapest first."""
    if len(faults) < 2:
        return
    for action, variant, cured in (*_cures(case, faults), *_variants(case)):
        try:
            if variant and variant.fits:
                rates = {
                    one.suspect.name: variant.prediction.samples_per_s
                    if one is cured
                    else _samples_per_s(one, variant)
                    for one in faults
                }
                yield Experiment(action, rates)
        except ScenarioError:  # the layout does not work like that
            continue


def _cures(case: Case, faults: Sequence[_Fault]) -> Iterator[tuple[str, Case | None, _Fault]]:
    for fault in faults:
        if fault.suspect.cure:
            action, changes = fault.suspect.cure
            yield action, case.if_possible(changes), fault


def _variants(case: Case) -> Iterator[tuple[str, Case | None, None]]:
    layout, node = case.job.layout, case.job.cluster.node.gpus
    beside = ", beside the other job" * bool(case.shared_ranks)
    for gpus in dict.fromkeys((layout.gpus // layout.data, node, node // 2)):
        if 0 < gpus < layout.gpus:
            yield f"Run on {count_gpus(gpus)}{beside}", case.on_gpus(gpus), None
    for size in filter(None, (2 * layout.micro_batch, layout.micro_batch // 2)):
        yield f"Run with micro-batches of {size}", case.if_possible(batches(size, layout.micro_batches)), None


def _samples_per_s(fault: _Fault, case: Case) -> float:
    return case.resolved.samples_per_step / fault.step_s(case)


def _most_telling(experiments: list[Experiment]) -> Iterator[Experiment]:
    """Each in turn best separates the candidates that those before it leave together, the likeliest first."""
    apart: set[tuple[int, int]] = set()

    def separated(experiment: Experiment) -> set[tuple[int, int]]:
        pairs = itertools.combinations(enumerate(experiment.samples_per_s.values(), 1), 2)
        return {
            (i, j) for (i, one), (j, other) in pairs if max(one, other) > TOLD_APART * min(one, other)
        } - apart

    for _ in range(MOST_EXPERIMENTS):
        best = max(
            experiments, key=lambda one: math.fsum((i * j) ** -2 for i, j in separated(one)), default=None
        )
        if best is None or not separated(best):
            return
        apart |= separated(best)
        yield best
