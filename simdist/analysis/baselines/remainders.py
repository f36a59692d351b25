"""What the factors leave of each measured step, and how much of that another job inherits."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from simdist.analysis.baselines.factors import SIZE_KEYS
from simdist.analysis.baselines.runs import RUN_TO_RUN, TimedRun, setup_of
from simdist.analysis.baselines.shortfalls import Shortfall
from simdist.job.resolve import Resolved

SCALE_KEPT_PER_DOUBLING = 0.5  # beyond the timed sizes: a misfit of the factors is mostly one run's own


class Remainder(NamedTuple):
    """One timed job's measured step, against its simulation with the fitted factors."""

    shortfall: Shortfall  # of the mean of its runs; it may be negative
    repeats: tuple[TimedRun, ...]

    @property
    def run(self) -> TimedRun:
        return self.shortfall.run

    @property
    def scatter(self) -> float:
        """The spread of the logarithms of its runs' steps, about their mean."""
        return math.sqrt(fmean(math.log(run.step_s / self.run.step_s) ** 2 for run in self.repeats))

    @property
    def scale(self) -> float:
        """Noise, or a run that was faster than any factor allows, scales the whole step."""
        ratio = self.run.step_s / self.shortfall.expected_s
        return ratio if ratio <= RUN_TO_RUN else 1.0

    @property
    def unexplained_s(self) -> float:
        return self.shortfall.seconds if self.scale == 1 else 0.0

    @property
    def excess(self) -> float:
        """The unexplained time, as a share of the simulated step."""
        return self.unexplained_s / self.shortfall.expected_s


class Carried(NamedTuple):
    """A job's step is its simulated one times `scale`, plus `unexplained_s`."""

    scale: float = 1.0
    unexplained_s: float = 0.0
    per_step_s: float = 0.0  # what that would be if it came once a step, whatever the work
    left_behind: float = 0.0  # what the runs have but this job may lack, as a share of their simulated steps
    distance: float = math.inf  # from the nearest timed job: settings that differ, and doublings of GPUs
    scatter: float = 0.0  # spreads of logarithms: among those runs' repeats,
    misfit: float = 0.0  # and of the scales of all the runs


def carried(remainders: Sequence[Remainder], resolved: Resolved) -> Carried:
    """Gives a timed job its own remainder, and any other those of the likest runs at the nearest sizes.

    Unexplained time goes with the work that a GPU does, so that no setting is credited with removing it.
    Runs of another model, or on another kind of GPU, leave nothing but doubt.
    """
    alike = [one for one in remainders if one.run.does_the_work_of(resolved)]
    if not alike:
        return Carried(left_behind=max((one.excess for one in remainders), default=0.0))
    nearest = _nearest(alike, resolved)
    slow = [
        (one, weight, one.shortfall.share_in(resolved)) for one, weight, _ in nearest if one.unexplained_s
    ]
    sizes = [math.log2(one.run.gpus / resolved.job.layout.gpus) for one in alike]
    kept = SCALE_KEPT_PER_DOUBLING ** max(min(sizes), -max(sizes), 0.0)
    return Carried(
        scale=math.prod(one.scale ** (weight * kept) for one, weight, _ in nearest),
        unexplained_s=sum(
            weight * share * one.run.scaled_to(resolved, one.unexplained_s) for one, weight, share in slow
        ),
        per_step_s=sum(weight * share * one.unexplained_s for one, weight, share in slow),
        left_behind=sum(weight * (1 - share) * one.excess for one, weight, share in slow),
        distance=min(distance for *_, distance in nearest),
        scatter=max(one.scatter for one, *_ in nearest),
        misfit=math.sqrt(fmean(math.log(one.scale) ** 2 for one in alike)),
    )


def least_carried(remainders: Sequence[Remainder], resolved: Resolved) -> Carried:
    """No layout of this job inherits less time, whichever run it is most like."""
    alike = [one for one in remainders if one.run.does_the_work_of(resolved)]
    alike.sort(key=lambda one: one.run.scaled_to(resolved, one.unexplained_s), reverse=True)
    least = carried(list({one.run.gpus: one for one in alike}.values()), resolved)
    return Carried(min([1.0, *(one.scale for one in alike)]), least.unexplained_s)


def _nearest(remainders: Sequence[Remainder], resolved: Resolved) -> list[tuple[Remainder, float, float]]:
    """Each with its weight and its distance: the likest at each size, interpolated between sizes."""
    setup, by_doublings = setup_of(resolved), defaultdict(list)
    for one in remainders:
        differences = [key for key in one.run.differences(setup) if key not in SIZE_KEYS]
        is_packed_otherwise = one.run.resolved.job.cluster.nodes != resolved.job.cluster.nodes
        doublings = math.log2(one.run.gpus / resolved.job.layout.gpus)
        by_doublings[doublings].append((len(differences) + (is_packed_otherwise and not doublings), one))
    sizes, nearest = sorted(by_doublings), []
    for doublings, marks in zip(sizes, np.eye(len(sizes)), strict=True):
        fewest = min(count for count, _ in by_doublings[doublings])
        likest = [one for count, one in by_doublings[doublings] if count == fewest]
        if weight := float(np.interp(0.0, sizes, marks)):
            nearest += [(one, weight / len(likest), fewest + abs(doublings)) for one in likest]
    return nearest
