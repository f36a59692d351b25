"""Reads a training's pace and staleness off a server's updates, since no barrier may hold its workers."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, harmonic_mean
from typing import NamedTuple

from simdist_calibration.timing import Timing


class Update(NamedTuple):
    """One step of a server's optimizer."""

    at_s: float
    worker: int | None  # None for the sum of a synchronous round
    staleness: int  # the updates that came between the worker's pull and this one


class Observed(NamedTuple):
    """What a training did. Staleness is as in a prediction, and so None if the training is synchronous."""

    step_s: float
    spread: float
    staleness: float | None = None
    staleness_worst: float | None = None


def settled(updates: Sequence[Update], workers: Sequence[int | None], warm_up: int) -> list[list[Update]]:
    """Each worker's updates, from when all of them have made `warm_up`. Until then, none."""
    by_worker = [[one for one in updates if one.worker == worker] for worker in workers]
    if min(map(len, by_worker)) < warm_up:
        return [[] for _ in workers]
    start_s = max(own[warm_up - 1].at_s for own in by_worker)
    return [[one for one in own if one.at_s >= start_s] for own in by_worker]


def observed_in(by_worker: Sequence[Sequence[Update]]) -> Observed:
    """A step is the mean time for as many updates as there are workers. Each needs three updates or more."""
    steps_s = [[later.at_s - one.at_s for one, later in pairwise(own)] for own in by_worker]
    step_s = harmonic_mean(list(map(fmean, steps_s)))
    spread = fmean(Timing.of(own).spread for own in steps_s)
    if by_worker[0][0].worker is None:
        return Observed(step_s, spread)
    staleness = [[one.staleness for one in own[1:]] for own in by_worker]
    return Observed(
        step_s, spread, fmean(one for own in staleness for one in own), max(map(fmean, staleness))
    )
