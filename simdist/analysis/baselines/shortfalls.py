"""A run that took longer than it should, and each fault that could account for that."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from simdist.analysis.baselines.factors import LOADERS, Slot, Speeds, factors_among, slots_of, spread_of
from simdist.analysis.baselines.least_squares import heavy_tailed
from simdist.analysis.baselines.runs import NOTABLE_SHORTFALL, RUN_TO_RUN, TimedRun
from simdist.analysis.steady_state import steady_state
from simdist.job.factors import adjusted
from simdist.job.resolve import Resolved

_LOADER_COST = 8.0  # in squared deviations, whatever its rate: like GPUs at half their speed. A judgement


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
        fault = {suspect.slot: suspect.speed} if suspect and suspect.speed else {}
        factors = factors_among({**self.sound, **fault}, slots_of(job))
        unsimulated_s = self.expected_s - self.run.simulated_s(self.sound)
        return steady_state(adjusted(job.job, factors)).step_s + self.run.scaled_to(job, unsimulated_s)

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
        faulty_s, sound_s = (self.step_s(other.resolved, one) for one in (suspect, None))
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
