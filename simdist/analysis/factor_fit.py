"""Finds the factors that best explain some timed runs, given that each is probably near 1."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from simdist.engine.ops import Floats
from simdist.job.factors import Factors

MOST_LOG_FACTOR = 9.0

_DIFFERENCE = -0.05
_WORTH_A_SLOW_LINK = 0.1  # a smaller shortfall is more likely the other factors' doing
_SLOWEST_START, _BISECTIONS = -5.0, 5
_MOST_ROUNDS = 8
_LINKS = ("interconnect", "network")


class Timing(NamedTuple):
    """A timed run, as the fit sees it."""

    gpus: int
    columns: list[int]  # the factors that can matter to it: compute or the model first, then links outwards
    log_error: Callable[[Factors], float]  # of its predicted step time
    rough_error: Callable[[Factors], float] | None = None  # a cheap stand-in, where that is dear


class Fitted(NamedTuple):
    speeds: list[float]  # by factor
    doubts: list[float]  # by factor: the share of its prior spread that is left
    misfits: list[float]  # by run: predicted over measured, less 1


class FactorFitter:
    """Gauss-Newton on the logarithms of the factors."""

    def __init__(self, names: list[str], priors: list[float], runs: Sequence[Timing], noise: float) -> None:
        """`priors` and `noise` are spreads of logarithms: each factor's, and that of a run's time."""
        self.names, self.prior, self.runs, self.noise = names, np.array(priors), runs, noise
        self._error = cache(self._log_error)
        self._offsets = [0.0] * len(runs)  # what each stand-in misses

    def fit(self) -> Fitted:
        self._correct_stand_ins(np.zeros(len(self.names)))
        position, curvature = min(map(self._descend, self._starts()), key=lambda found: self._cost(found[0]))
        if any(run.rough_error for run in self.runs):
            self._correct_stand_ins(position)
            position, curvature = self._descend(position)
            self._correct_stand_ins(position)
        doubts = np.sqrt(np.diag(np.linalg.inv(curvature))) / self.prior
        return Fitted(np.exp(position).tolist(), doubts.tolist(), np.expm1(self._errors(position)).tolist())

    def _correct_stand_ins(self, position: Floats) -> None:
        """Makes them exact here."""
        for index, run in enumerate(self.runs):
            if run.rough_error:
                logs = position[run.columns].tolist()
                self._offsets[index] = run.log_error(self._factors(run, logs)) - self._error(index, *logs)

    def _starts(self) -> list[Floats]:
        starts = [self._start(smallest_is_sound=False)]
        if starts[0].any() and all(run.gpus > 1 for run in self.runs):  # it may be compute that is slow
            starts.append(np.zeros(len(self.names)))
        blamed = {self._outermost(run, smallest_is_sound=False) for run in self.runs}
        if len({run.gpus for run in self.runs}) > len(blamed):  # a link may only fill up as the job grows
            starts.append(self._start(smallest_is_sound=True))
        return starts

    def _descend(self, position: Floats) -> tuple[Floats, Floats]:
        """The nearest minimum of the cost, and the curvature there."""
        for _ in range(_MOST_ROUNDS):
            slopes = self._slopes(position) / self.noise
            curvature = slopes.T @ slopes + np.diag(self.prior**-2)
            gradient = slopes.T @ self._errors(position) / self.noise + position / self.prior**2
            step, cost = np.linalg.solve(curvature, -gradient), self._cost(position)
            tries = (
                np.clip(position + step / 2**halving, -MOST_LOG_FACTOR, MOST_LOG_FACTOR)
                for halving in range(5)
            )
            position = next((tried for tried in tries if self._cost(tried) < cost), position)
            if cost - self._cost(position) < 0.05:
                break
        return position, curvature

    def _start(self, smallest_is_sound: bool) -> Floats:
        """From the inside out: compute from one GPU, the interconnect from one node, then the network."""
        position = np.zeros(len(self.names))
        blamed = [self._outermost(run, smallest_is_sound) for run in self.runs]
        for name in ("compute", "model", *_LINKS):
            for column in sorted({column for column in blamed if self.names[column] == name}):
                runs = [index for index, its in enumerate(blamed) if its == column]
                if name in _LINKS:
                    position[column] = self._slow_enough(position, column, runs)
                else:
                    position[column] = self._errors(position, runs).mean()
        return position.clip(-MOST_LOG_FACTOR, MOST_LOG_FACTOR)

    def _outermost(self, run: Timing, smallest_is_sound: bool) -> int:
        """The factor to blame first for a run."""
        work, links = run.columns[0], [column for column in run.columns if self.names[column] in _LINKS]
        smallest = run.gpus == min(other.gpus for other in self.runs)
        links_are_sound = smallest and (smallest_is_sound or self.names[work] == "model")
        return links[-1] if links and not links_are_sound else work

    def _slow_enough(self, position: Floats, column: int, runs: list[int]) -> float:
        """Bisects, since traffic that overlap hides has no slope to follow."""
        if self._errors(position, runs).mean() > -_WORTH_A_SLOW_LINK:
            return 0.0
        slow, fast = _SLOWEST_START, 0.0
        for _ in range(_BISECTIONS):
            middle = (slow + fast) / 2
            too_slow = self._errors(self._moved(position, column, middle), runs).mean() > 0
            slow, fast = (middle, fast) if too_slow else (slow, middle)
        return (slow + fast) / 2

    def _cost(self, position: Floats) -> float:
        return float(
            np.sum((self._errors(position) / self.noise) ** 2) + np.sum((position / self.prior) ** 2)
        )

    def _errors(self, position: Floats, runs: Sequence[int] = ()) -> Floats:
        """Of these runs, or of all."""
        indices = runs or range(len(self.runs))
        return np.array(
            [self._error(i, *position[self.runs[i].columns].tolist()) + self._offsets[i] for i in indices]
        )

    def _slopes(self, position: Floats) -> Floats:
        moved = [self._errors(self._moved(position, column, _DIFFERENCE)) for column in range(len(position))]
        return np.transpose(np.array(moved) - self._errors(position)) / _DIFFERENCE

    def _log_error(self, index: int, *logs: float) -> float:
        run = self.runs[index]
        return (run.rough_error or run.log_error)(self._factors(run, logs))

    def _factors(self, run: Timing, logs: Sequence[float]) -> Factors:
        return Factors(
            **{self.names[column]: math.exp(log) for column, log in zip(run.columns, logs, strict=True)}
        )

    @staticmethod
    def _moved(position: Floats, column: int, by: float) -> Floats:
        moved = position.copy()
        moved[column] += by
        return moved
