"""Finds the factors that best explain some timed runs, given that each is probably near its usual speed."""

import math
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from simdist.cost.constants import constants
from simdist.engine.ops import Floats
from simdist.prediction.baselines.factors import ENDLESS_SAMPLES_PER_S, LOADERS, Slot, Speeds, spread_of
from simdist.prediction.baselines.runs import MOST_SLOWNESS, NOTABLE_SHORTFALL, RUN_TO_RUN, TimedRun, is_shown
from simdist.schedules.variation import has_chance_conditions

# Costs are squared standard deviations. These are judgements.
TAIL_FREEDOM = 3.0  # of the Student's t that lets a part be broken
_COST_OF_A_KNOWN_LOADER = 2.0  # whose rate the scenario gives, or a pair of runs isolates
_COST_OF_A_HIDDEN_LOADER = 20.0  # more than any one broken link
_GIVEN_LOADER_SPREAD = 0.3
_COST_OF_A_SLOW_HOST = 4.0  # a milder one lies within reach of any descent

_LINKS, _OF_THE_HOST = ("interconnect", "network"), ("launch", "overhead")
_DIFFERENCE = -0.05
_MOST_TRIES = 16


class Solution(NamedTuple):
    speeds: dict[Slot, float]
    spread_left: dict[Slot, float]  # the share of each factor's spread that the runs leave
    cost: float


def heavy_tailed(deviations: float) -> float:
    """The cost of being this far from usual: its square at first, and then ever less."""
    return TAIL_FREEDOM * math.log1p(deviations**2 / TAIL_FREEDOM)


def best_fit(runs: Sequence[TimedRun]) -> Solution:
    """The likeliest speeds, given runs of distinct jobs. A rare factor is in only if it pays its way."""
    fitter = _Fitter(runs)
    best = min(map(fitter.descend, fitter.starts()), key=lambda solution: solution.cost)
    for slot in dict.fromkeys(slot for run in runs for slot in run.slots):
        if 2 * fitter.price_of(slot) < best.cost:  # or its own misfit would leave little to gain
            tried = filter(fitter.is_borne_out, map(fitter.descend, fitter.starts_with(slot)))
            best = min([best, *tried], key=lambda solution: solution.cost)
    if any(has_chance_conditions(run.resolved.job) for run in runs):
        best = _Fitter(runs, near=best.speeds).descend(best.speeds)
    return fitter.without_idle_loaders(best)


class _Fitter:
    def __init__(self, runs: Sequence[TimedRun], near: Speeds | None = None) -> None:
        self.runs, self.near = runs, near or {}
        self.noise = constants("uncertainty", "default")["run_noise"]
        self.spreads = {slot: spread_of(slot.name, run.resolved) for run in runs for slot in run.slots}
        self.usual = {slot: 1.0 for slot in self.spreads if not slot.factor.is_rare}
        self.given_rates = {
            slot: rate
            for run in runs
            for slot in run.slots
            if slot.name == "loader"
            and (rate := run.resolved.scenario.input.samples_per_s)
            and not is_shown(slot, runs)
        }

    def price_of(self, slot: Slot) -> float:
        """The least that it costs to blame this factor, where the usual starts do not try it."""
        if slot.name in _OF_THE_HOST:
            return _COST_OF_A_SLOW_HOST if is_shown(slot, self.runs) else math.inf
        if slot.name == "transport":
            return 0.0 if is_shown(slot, self.runs) else math.inf
        if slot.name not in LOADERS:
            return math.inf
        if slot in self.given_rates or is_shown(slot, self.runs):
            return _COST_OF_A_KNOWN_LOADER
        return _COST_OF_A_HIDDEN_LOADER if len(self.runs) > 1 else math.inf

    def is_borne_out(self, solution: Solution) -> bool:
        """Whether no run is notably off, and any loader that nothing points to holds several runs back."""
        hidden = (slot for slot in solution.speeds if self.price_of(slot) == _COST_OF_A_HIDDEN_LOADER)
        return all(self._held_back(solution.speeds, slot) > 1 for slot in hidden) and all(
            abs(self._error(run, solution.speeds)) < math.log(NOTABLE_SHORTFALL) for run in self.runs
        )

    def without_idle_loaders(self, solution: Solution) -> Solution:
        """A loader that held no run back is only known to be faster than they were, so it is no limit."""
        idle = [
            slot
            for slot in solution.speeds
            if slot.name in LOADERS and not self._held_back(solution.speeds, slot)
        ]
        return solution._replace(speeds=solution.speeds | dict.fromkeys(idle, ENDLESS_SAMPLES_PER_S))

    def _held_back(self, speeds: Speeds, loader: Slot) -> int:
        endless = {**speeds, loader: ENDLESS_SAMPLES_PER_S}
        return sum(
            self._error(run, speeds) - self._error(run, endless) > math.log(RUN_TO_RUN) for run in self.runs
        )

    def starts(self) -> list[Speeds]:
        """Traffic that overlap hides has no slope to follow, so a descent has to start where it shows."""
        starts = [self._inside_out(sound) for sound in (0, min(run.gpus for run in self.runs), math.inf)]
        by_slow_links = {
            tuple(start[slot] < 1 for slot in start if slot.name in _LINKS): start for start in starts
        }
        return list(by_slow_links.values())

    def starts_with(self, suspect: Slot) -> Iterator[Speeds]:
        """It accounts for the slowest run, with the GPUs as usual, or as fast as the best run shows."""
        for sound in (self.usual, self._with_work_from(self.usual, [max(self.runs, key=self._blind_error)])):
            own = [run for run in self.runs if suspect in run.slots]
            worst = min(own, key=lambda run: self._error(run, sound))
            own_rate = worst.resolved.samples_per_step / worst.step_s if suspect in self.given_rates else None
            if speed := worst.speed_to_take(worst.step_s, suspect, sound) or own_rate:
                yield {**sound, suspect: speed}

    def descend(self, start: Speeds) -> Solution:
        """The nearest minimum of the cost, moving the factors that `start` has."""
        from scipy.optimize import least_squares  # slow to load

        slots, origin = list(start), np.log(list(start.values()))
        scales = np.array([min(self.spreads[slot], 1.0) for slot in slots])

        def speeds(moves: Floats) -> dict[Slot, float]:
            bounded = moves.clip(-math.log(MOST_SLOWNESS), math.log(MOST_SLOWNESS))
            return {slot: start[slot] * math.exp(move) for slot, move in zip(slots, bounded, strict=True)}

        def misfits(moves: Floats) -> Floats:
            return np.array([self._error(run, speeds(moves)) / self.noise for run in self.runs])

        def surprises(moves: Floats) -> Floats:
            return np.array(list(map(self._surprise, slots, origin + moves)))

        def slopes(moves: Floats) -> Floats:
            steps, here = np.eye(len(slots)) * _DIFFERENCE, misfits(moves)
            of_misfits = np.transpose([misfits(moves + step) - here for step in steps]) / _DIFFERENCE
            return np.vstack([of_misfits, np.diag(surprises(moves + 1e-6) - surprises(moves)) / 1e-6])

        def residuals(moves: Floats) -> Floats:
            return np.concatenate([misfits(moves), surprises(moves)])

        solution = least_squares(
            residuals,
            np.zeros(len(slots)),
            slopes,
            x_scale=scales,
            ftol=0.02,
            xtol=0.01,
            gtol=0.3,
            max_nfev=_MOST_TRIES,
        )
        known = np.asarray(solution.jac)[: len(self.runs)] * scales
        spread_left = np.sqrt(np.diag(np.linalg.inv(known.T @ known + np.eye(len(slots))))).tolist()
        price = sum(self.price_of(slot) for slot in slots if slot.factor.is_rare)
        return Solution(
            speeds(solution.x), dict(zip(slots, spread_left, strict=True)), 2 * solution.cost + price
        )

    def _surprise(self, slot: Slot, log_speed: float) -> float:
        if slot in self.given_rates:
            return (log_speed - math.log(self.given_rates[slot])) / _GIVEN_LOADER_SPREAD
        deviations = log_speed / self.spreads[slot]
        return (
            -math.sqrt(heavy_tailed(deviations)) if slot.factor.can_break and deviations < 0 else deviations
        )

    def _inside_out(self, sound_gpus: float) -> Speeds:
        """Compute from the runs of up to `sound_gpus`, then a node's links, and then the network."""
        blamed = {run: self._outermost_link(run) if run.gpus > sound_gpus else None for run in self.runs}
        speeds = self._with_work_from(self.usual, [run for run, link in blamed.items() if link is None])
        links = dict.fromkeys(filter(None, blamed.values()))
        for link in sorted(links, key=lambda slot: _LINKS.index(slot.name)):
            worst = min(
                (run for run in self.runs if blamed[run] == link), key=lambda run: self._error(run, speeds)
            )
            if -self._error(worst, speeds) > math.log(NOTABLE_SHORTFALL):
                speeds[link] = worst.speed_to_take(worst.step_s, link, speeds) or 1.0
        return speeds

    def _outermost_link(self, run: TimedRun) -> Slot | None:
        """A model of unknown speed has to take it from its smallest run."""
        if run.resolved.scenario.model.parameters and run is min(self.runs, key=lambda one: one.gpus):
            return None
        return next((slot for slot in run.slots if slot.name in _LINKS), None)

    def _with_work_from(self, speeds: Speeds, runs: Sequence[TimedRun]) -> dict[Slot, float]:
        """With each model's kernels about as fast as those runs of it show."""
        moved = dict(speeds)
        for slot in (slot for slot in speeds if slot.name in ("compute", "model")):
            if ratios := [math.exp(self._blind_error(run)) for run in runs if slot in run.slots]:
                moved[slot] = geometric_mean(ratios)
        return moved

    def _blind_error(self, run: TimedRun) -> float:
        return self._error(run, self.usual)

    def _error(self, run: TimedRun, speeds: Speeds) -> float:
        return math.log(run.estimated_s(speeds, self.near) / run.step_s)
