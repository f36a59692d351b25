"""Each timed run against what its hardware should give: the suspects, and the runs that tell them apart."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from simdist.errors import ScenarioError
from simdist.formatting import count_gpus
from simdist.job.factors import adjusted
from simdist.prediction.baselines.factors import Slot, factors_among, shared_ranks, subject_of
from simdist.prediction.baselines.fit import BaselineFit
from simdist.prediction.baselines.runs import TimedRun
from simdist.prediction.baselines.unexplained import Shortfall, Suspect
from simdist.studies.explain.case import Case, batches

TOLD_APART = 1.15  # by a measurement whose two outcomes differ this much
MOST_EXPERIMENTS = 3
_CULPRIT_WEIGHT = 10

Likelihood = Literal["likely", "possible", "unlikely", "ruled out"]


@dataclass(frozen=True)
class Experiment:
    action: str
    samples_per_s: dict[str, float]  # if each candidate were the fault


def telling_experiments(case: Case, shortfall: Shortfall) -> tuple[Experiment, ...]:
    """The most telling first. `case` is the run that fell short."""
    return tuple(_most_telling(list(_experiments(case, shortfall)), shortfall.charged is not None))


def _experiments(case: Case, shortfall: Shortfall) -> Iterator[Experiment]:
    """The cheapest first. None repeats a run that was timed already."""
    suspects = shortfall.standing
    if len(suspects) < 2:
        return
    for action, variant, cured in (*_cures(case, suspects), *_variants(case)):
        try:
            if (
                not variant
                or variant.is_too_large
                or (not cured and any(run.is_of(variant.resolved) for run in shortfall.others))
            ):
                continue
            rates = {
                subject_of(one.slot.name, case.resolved): variant.resolved.samples_per_step
                / shortfall.step_s(variant.resolved, None if one in cured else one)
                for one in suspects
            }
        except ScenarioError:  # the layout does not work like that
            continue
        yield Experiment(action, rates)


def _cures(case: Case, suspects: Sequence[Suspect]) -> Iterator[tuple[str, Case | None, list[Suspect]]]:
    for action, changes in dict(filter(None, (one.slot.factor.cure for one in suspects))).items():
        cured = [one for one in suspects if one.slot.factor.cure == (action, changes)]
        yield action, case.if_possible(changes), cured


def _variants(case: Case) -> Iterator[tuple[str, Case | None, list[Suspect]]]:
    layout, node = case.job.layout, case.job.cluster.node.gpus
    beside = ", beside the other job" * bool(shared_ranks(case.resolved))
    for gpus in dict.fromkeys((layout.gpus // layout.data, node, node // 2)):
        if 0 < gpus < layout.gpus:
            yield f"Run on {count_gpus(gpus)}{beside}", case.on_gpus(gpus), []
    for size in filter(None, (2 * layout.micro_batch, layout.micro_batch // 2)):
        yield f"Run with micro-batches of {size}", case.if_possible(batches(size, layout.micro_batches)), []
    if layout.micro_batch == 1 and (tokens := (case.filled.training.seq_len or 0) // 2):
        yield f"Run with sequences of {tokens:,} tokens", case.if_possible({"training.seq_len": tokens}), []
    passes = 2 * layout.micro_batches
    yield f"Run with {passes} micro-batches a step", case.if_possible(batches(layout.micro_batch, passes)), []


def _most_telling(experiments: list[Experiment], has_culprit: bool) -> Iterator[Experiment]:
    """Each best separates the candidates that those before it leave together. A culprit is the first."""
    apart: set[tuple[int, int]] = set()

    def separated(experiment: Experiment) -> set[tuple[int, int]]:
        pairs = itertools.combinations(enumerate(experiment.samples_per_s.values(), 1), 2)
        return {
            (i, j) for (i, one), (j, other) in pairs if max(one, other) > TOLD_APART * min(one, other)
        } - apart

    for _ in range(MOST_EXPERIMENTS):
        best = max(
            experiments,
            key=lambda one: sum(_CULPRIT_WEIGHT if has_culprit and i == 1 else 1 for i, _ in separated(one)),
            default=None,
        )
        if best is None or not separated(best):
            return
        apart |= separated(best)
        yield best


@dataclass(frozen=True)
class CandidateFault:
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
    candidates: tuple[CandidateFault, ...] = ()
    experiments: tuple[Experiment, ...] = ()

    @property
    def culprit(self) -> CandidateFault | None:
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


def _candidate(suspect: Suspect, shortfall: Shortfall, fit: BaselineFit) -> CandidateFault:
    (slot, speed, against), run = suspect, shortfall.run
    name, factor = subject_of(slot.name, run.resolved), slot.factor
    if speed is None:
        return CandidateFault(name, "ruled out", "however slow, it would not cost this much", factor.check)
    job = adjusted(run.resolved.job, factors_among({**shortfall.sound, slot: speed}, run.slots))
    claim = factor.claim(speed, job)
    likelihood: Likelihood = "likely" if slot == shortfall.charged else "possible"
    if against:
        number = next(n for n, other in enumerate(fit.runs, 1) if other.is_of(against.resolved))
        claim, likelihood = f"{claim}, which baseline {number} does not bear out", "unlikely"
    return CandidateFault(name, likelihood, claim, factor.check, factor.as_keys(speed, job))
