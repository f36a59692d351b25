"""The runs that would tell apart the faults that could each account for a shortfall."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from simdist.analysis.explaining.case import Case, batches
from simdist.analysis.explaining.suspects import Fault
from simdist.scenario.errors import ScenarioError
from simdist.scenario.words import count_gpus

TOLD_APART = 1.15  # by a measurement whose two outcomes differ this much
MOST_EXPERIMENTS = 3


@dataclass(frozen=True)
class Experiment:
    action: str
    samples_per_s: dict[str, float]  # if each candidate were the fault


def telling_experiments(case: Case, faults: Sequence[Fault]) -> tuple[Experiment, ...]:
    """`faults` come with the likeliest first."""
    return tuple(_most_telling(list(_experiments(case, faults))))


def _experiments(case: Case, faults: Sequence[Fault]) -> Iterator[Experiment]:
    """The cheapest first."""
    if len(faults) < 2:
        return
    for action, variant, cured in (*_cures(case, faults), *_variants(case)):
        try:
            if variant and variant.fits:
                rates = {
                    one.suspect.name: variant.prediction.samples_per_s
                    if one in cured
                    else _samples_per_s(one, variant)
                    for one in faults
                }
                yield Experiment(action, rates)
        except ScenarioError:  # the layout does not work like that
            continue


def _cures(case: Case, faults: Sequence[Fault]) -> Iterator[tuple[str, Case | None, list[Fault]]]:
    for action, changes in dict(fault.suspect.cure for fault in faults if fault.suspect.cure).items():
        yield (
            action,
            case.if_possible(changes),
            [one for one in faults if one.suspect.cure == (action, changes)],
        )


def _variants(case: Case) -> Iterator[tuple[str, Case | None, list[Fault]]]:
    layout, node = case.job.layout, case.job.cluster.node.gpus
    beside = ", beside the other job" * bool(case.shared_ranks)
    for gpus in dict.fromkeys((layout.gpus // layout.data, node, node // 2)):
        if 0 < gpus < layout.gpus:
            yield f"Run on {count_gpus(gpus)}{beside}", case.on_gpus(gpus), []
    for size in filter(None, (2 * layout.micro_batch, layout.micro_batch // 2)):
        yield f"Run with micro-batches of {size}", case.if_possible(batches(size, layout.micro_batches)), []


def _samples_per_s(fault: Fault, case: Case) -> float:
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
