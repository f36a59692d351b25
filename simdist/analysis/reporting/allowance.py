"""Which remedies a report tries. Asynchronous workers cannot be folded, so each trial takes seconds."""

from typing import NamedTuple, get_args

from simdist.analysis.explaining.case import Case
from simdist.analysis.explaining.memory_remedies import memory_remedies_for
from simdist.analysis.explaining.remedies import remedies_for
from simdist.analysis.explaining.remedy import Kind, Remedy
from simdist.job.workers import workers_per_stage

FEW_WORKERS = 16  # up to here, everything is tried
MOST_WORKERS_IN_ALL = 192  # past it, over all the trials


class Allowance(NamedTuple):
    remedies: list[Remedy] | None = None  # None for all, and for their combinations too
    left_out: tuple[str, ...] = ()


def allowance_for(case: Case) -> Allowance:
    """Settings come first, since they are free to take."""
    if _asynchronous_workers(case) <= FEW_WORKERS:
        return Allowance()
    remedies = memory_remedies_for(case) if case.is_too_large else remedies_for(case)
    tried, left_out, spare = [], [], MOST_WORKERS_IN_ALL
    for remedy in sorted(remedies, key=lambda one: get_args(Kind).index(one.kind)):
        variant = case.if_possible(remedy.changes)
        if variant is None or variant.is_too_large:
            continue
        if (workers := _asynchronous_workers(variant)) <= spare:
            tried.append(remedy)
            spare -= workers
        else:
            left_out.append(remedy.action)
    return Allowance(tried, tuple(left_out))


def _asynchronous_workers(case: Case) -> int:
    return workers_per_stage(case.job) if case.job.gradients.is_asynchronous else 0
