"""Time that the factors leave of a measured step: its suspects, and how much of it another job inherits."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

from simdist.job.factors import adjusted
from simdist.job.resolve import Resolved
from simdist.prediction.baselines.factors import (
    LOADERS,
    SIZE_KEYS,
    Slot,
    Speeds,
    factors_among,
    slots_of,
    spread_of,
)
from simdist.prediction.baselines.least_squares import heavy_tailed
from simdist.prediction.baselines.runs import NOTABLE_SHORTFALL, RUN_TO_RUN, TimedRun, setup_of
from simdist.prediction.steady_state import steady_state

_LOADER_COST = 8.0  # in squared deviations, whatever its rate: like GPUs at half their speed. A judgement

SCALE_KEPT_PER_DOUBLING = 0.5  # beyond the timed sizes: a misfit of the factors is mostly one run's own


def _is_kept(slot: Slot, slots: list[Slot]) -> bool:
    """A link that is only rated lower is no cure."""
    near = slot.nearest_among(slots)
    return near is not None and (near.rating or 0) <= (slot.rating or 0)


class Suspect(NamedTuple):
    """One factor, made just slow enough to account for a whole shortfall."""

    slot: Slot
    speed: float | None  # None if no speed is slow enough
    against: TimedRun | None = None  # another run, which this fault would have timed otherwise


@dataclass(frozen=True, eq=False)
class Shortfall:
    """`run` would have taken `expected_s` on a machine with the `sound` speeds."""

    run: TimedRun
    expected_s: float
    sound: Speeds
    others: tuple[TimedRun, ...] = ()  # of other jobs
    charged: Slot | None = None  # the factor that the runs show it to be in, if they do

    @property
    def seconds(self) -> float:
        return self.run.step_s - self.expected_s

    @cached_property
    def suspects(self) -> list[Suspect]:
        """The one that is charged comes first."""
        slots = sorted(filter(self._is_suspect, self.run.slots), key=lambda slot: slot != self.charged)
        return list(map(self._suspect, slots))

    @property
    def standing(self) -> list[Suspect]:
        """Those that account for it, less any that another run belies, unless that leaves none."""
        able = [one for one in self.suspects if one.speed]
        return [one for one in able if not one.against] or able

    def step_s(self, job: Resolved, suspect: Suspect | None) -> float:
        """What another job of this model would take if this suspect, or none, were at fault."""
        factors = factors_among(self._speeds_with(suspect), slots_of(job))
        return steady_state(adjusted(job.job, factors)).step_s + self._unsimulated_s(job)

    def share_in(self, other: Resolved) -> float:
        """The chance that another job has this fault too: none if it lacks that link, or that GPU."""
        slots, is_smaller = slots_of(other), other.job.layout.gpus < self.run.gpus
        lacking = {
            slot
            for slot in self.run.slots
            if not _is_kept(slot, slots) and (slot.factor.is_link or is_smaller)
        }
        if not lacking:
            return 1.0
        weights = {one.slot: math.exp(-self._cost(one) / 2) for one in self.standing}
        return 1 - sum(weights.get(slot, 0.0) for slot in lacking) / (sum(weights.values()) or 1.0)

    def _speeds_with(self, suspect: Suspect | None) -> Speeds:
        return {**self.sound, suspect.slot: suspect.speed} if suspect and suspect.speed else self.sound

    def _unsimulated_s(self, job: Resolved) -> float:
        return self.run.scaled_to(job, self.expected_s - self.run.simulated_s(self.sound))

    def _is_suspect(self, slot: Slot) -> bool:
        is_redundant = slot.name == "transport" or (
            slot.name == "shared_loader" and self.run.resolved.job.cluster.nodes == 1
        )
        return slot == self.charged or (bool(slot.factor.check) and not is_redundant)

    def _suspect(self, slot: Slot) -> Suspect:
        target_s = self.run.simulated_s(self.sound) + self.seconds
        suspect = Suspect(slot, self.run.speed_to_take(target_s, slot, self.sound))
        if not suspect.speed or slot == self.charged:
            return suspect
        alike = (other for other in self.others if other.does_the_work_of(self.run.resolved))
        return suspect._replace(against=next((run for run in alike if self._belies(run, suspect)), None))

    def _belies(self, other: TimedRun, suspect: Suspect) -> bool:
        """Whether the fault would have slowed a run that was sound, or spared one that was slow too."""
        faulty_s, sound_s = (
            other.simulated_s(self._speeds_with(one)) + self._unsimulated_s(other.resolved)
            for one in (suspect, None)
        )
        is_as_slow = NOTABLE_SHORTFALL * other.step_s > sound_s + self.run.scaled_to(
            other.resolved, self.seconds
        )
        is_spared = faulty_s < RUN_TO_RUN * sound_s and other.step_s > NOTABLE_SHORTFALL * sound_s
        return faulty_s > NOTABLE_SHORTFALL * other.step_s or (is_as_slow and is_spared)

    def _cost(self, suspect: Suspect) -> float:
        name = suspect.slot.name
        if name in LOADERS:
            return _LOADER_COST
        return heavy_tailed(math.log(suspect.speed or 1.0) / spread_of(name, self.run.resolved))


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
