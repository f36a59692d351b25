"""The runs that would tell apart the faults that could each account for a shortfall."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from simdist.analysis.baselines.factors import shared_ranks, subject_of
from simdist.analysis.baselines.shortfalls import Shortfall, Suspect
from simdist.analysis.explaining.case import Case, batches
from simdist.scenario.errors import ScenarioError
from simdist.scenario.words import count_gpus

TOLD_APART = 1.15  # by a measurement whose two outcomes differ this much
MOST_EXPERIMENTS = 3
_CULPRIT_WEIGHT = 10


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
