"""Sets each timed run against what its hardware should give, and words the suspects for any shortfall."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from simdist.analysis.baselines import BaselineFit, TimedRun
from simdist.analysis.baselines.factors import Slot, factors_among, subject_of
from simdist.analysis.baselines.shortfalls import Shortfall, Suspect
from simdist.analysis.explaining.case import Case
from simdist.analysis.explaining.experiments import Experiment, telling_experiments
from simdist.job.factors import adjusted

Likelihood = Literal["likely", "possible", "unlikely", "ruled out"]


@dataclass(frozen=True)
class Candidate:
    """One fault that would account for the whole shortfall. Only one that the runs point to is `likely`."""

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
    anchored_on: tuple[int, ...]  # the other baselines that the expectation rests on
    candidates: tuple[Candidate, ...] = ()
    experiments: tuple[Experiment, ...] = ()

    @property
    def culprit(self) -> Candidate | None:
        """The candidate that the runs point to, if they point to one."""
        return next((one for one in self.candidates if one.likelihood == "likely"), None)


def diagnose(fit: BaselineFit, shortfalls: Collection[Shortfall]) -> Iterator[Diagnosis]:
    """Smallest run first. One that cannot have fitted in memory as described is not judged."""
    short = {one.run: one for one in shortfalls}
    for run in sorted(fit.runs, key=lambda one: one.gpus):
        smaller = [other for other in fit.runs if other.gpus < run.gpus]
        known = {slot for other in smaller for slot in other.slots}
        if run in short:
            yield _investigated(short[run], fit, [other for other in fit.runs if other not in short])
        elif not run.cannot_have_fitted and all(slot in known for slot in run.slots if slot.name == "model"):
            left = tuple(one for one in fit.remainders if one.run.gpus < run.gpus)
            anchored = replace(_restricted(fit, known, smaller), remainders=left)
            yield _described(run, fit, Case(run.resolved.scenario, anchored))


def _restricted(fit: BaselineFit, slots: Collection[Slot], runs: list[TimedRun]) -> BaselineFit:
    return BaselineFit(tuple(runs), {slot: one for slot, one in fit.estimates.items() if slot in slots})


def _described(run: TimedRun, fit: BaselineFit, sound: Case, expected_s: float | None = None) -> Diagnosis:
    expected = sound.prediction
    rate = run.resolved.samples_per_step / (expected_s or expected.step_s)
    low, high = (bound * rate / expected.samples_per_s for bound in expected.samples_per_s_interval)
    return Diagnosis(
        baseline=fit.runs.index(run) + 1,
        gpus=run.gpus,
        measured_samples_per_s=run.resolved.samples_per_step / run.step_s,
        expected_samples_per_s=rate,
        expected_samples_per_s_low=low,
        expected_samples_per_s_high=high,
        anchored_on=tuple(fit.runs.index(other) + 1 for other in sound.fit.runs),
    )


def _investigated(shortfall: Shortfall, fit: BaselineFit, sound_runs: list[TimedRun]) -> Diagnosis:
    run = shortfall.run
    sound = Case(run.resolved.scenario, _restricted(fit, shortfall.sound, sound_runs))
    candidates = [_candidate(suspect, shortfall, fit) for suspect in shortfall.suspects]
    return replace(
        _described(run, fit, sound, shortfall.expected_s),
        candidates=tuple(sorted(candidates, key=lambda one: get_args(Likelihood).index(one.likelihood))),
        experiments=telling_experiments(sound, shortfall),
    )


def _candidate(suspect: Suspect, shortfall: Shortfall, fit: BaselineFit) -> Candidate:
    (slot, speed, against), run = suspect, shortfall.run
    name, factor = subject_of(slot.name, run.resolved), slot.factor
    if speed is None:
        return Candidate(name, "ruled out", "however slow, it would not cost this much", factor.check)
    job = adjusted(run.resolved.job, factors_among({**shortfall.sound, slot: speed}, run.slots))
    claim = factor.claim(speed, job)
    likelihood: Likelihood = "likely" if slot == shortfall.charged else "possible"
    if against:
        number = next(n for n, other in enumerate(fit.runs, 1) if other.is_of(against.resolved))
        claim, likelihood = f"{claim}, which baseline {number} does not bear out", "unlikely"
    return Candidate(name, likelihood, claim, factor.check, factor.as_keys(speed, job))
