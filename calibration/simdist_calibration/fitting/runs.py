"""Fits to whole runs the constants that no single kernel or collective shows, and again without each fold."""

import pickle
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from simdist.cost.constants import Key, constants, trying
from simdist.job.factors import Factors, adjusted
from simdist.job.resolve import resolve
from simdist.prediction.baselines.runs import TimedRun
from simdist.prediction.steady_state import steady_state
from simdist.scenario.loading import load
from simdist.schedules.variation import ops_per_replica
from simdist.studies.validate.folds import Fold
from simdist.studies.validate.runs import MeasuredRun
from simdist.studies.validate.validation import TIMED_TABLES, scaling_trials, shipped_runs
from simdist.workers import Pool, pool
from simdist_calibration.fitting.solver import (
    Ranges,
    Vector,
    balanced,
    folds_of,
    keys_fitted_to,
    save,
    save_folds,
    softened,
    thinned,
)

# A round's slopes cost a simulation for each constant, so its steps share them.
ROUNDS, STEPS_PER_ROUND = 2, 2
DIFFERENCE = 0.04  # of a constant's range, for its slope
LONGEST_STEP = 0.2  # likewise, beyond which slopes are not trusted
PRIOR_SPREAD = 0.25  # likewise

# Each source counts as one observation of its level, and one of how its runs differ. These are their errors.
LEVEL_ERROR, CONTRAST_ERROR = 0.08, 0.04
OUTLIER_SCALE = 0.02  # small, since the scores are medians and a few runs are slow for unknown reasons

MOST_RUNS, MOST_SERIES = 16, 6  # of a source: the fit thins them out, and the scores use them all
MOST_OPS = 40_000


@dataclass(frozen=True)
class FittedRuns:
    """One run predicted blind, or a series predicted from its first run."""

    runs: tuple[MeasuredRun, ...]

    @property
    def source(self) -> str:
        return self.runs[0].source

    def timed(self) -> list[TimedRun]:
        """The runs, resolved under the constants now in force."""
        return [TimedRun.of(resolve(load(run.values)), run.step_s, run.samples_per_s) for run in self.runs]


class Linearised(NamedTuple):
    """The runs' log errors at a position, and their slopes by run and constant."""

    position: Vector
    errors: Vector
    slopes: Vector


def refit() -> None:
    """Fits the constants to the shipped runs from their priors, and rewrites their tables and the folds."""
    with pool() as running:
        fit = RunFit(run_keys(), fitted_cases(), running)
        best = fit.solve()
        print(fit.report(best).to_string(float_format="{:.3g}".format))
        sources = (run.source for name in TIMED_TABLES for run in shipped_runs(name))
        folds = [Fold(tuple(fold), fit.without(fold, best)) for fold in folds_of(sources)]
    save(fit.ranges.values(best.position))
    save_folds(folds)


def run_keys() -> list[Key]:
    """The constants that are fitted to whole runs."""
    return keys_fitted_to("runs", "clocks", "kernels", "frameworks", "links", "transports")


class RunFit:
    """Fits `keys` to the step times of `cases`, simulating them in `running`."""

    def __init__(self, keys: list[Key], cases: list[FittedRuns], running: Pool) -> None:
        self.ranges, self.cases, self.running = Ranges(keys), cases, running
        self.sources = np.array([run.source for case in cases for run in case.runs])
        # A series' later runs are predicted from its first, and so are contrasts already.
        is_level = np.array([not index for case in cases for index in range(len(case.runs))])
        is_blind = np.array([len(case.runs) == 1 for case in cases for _ in case.runs])
        alike = (self.sources[:, None] == self.sources) & is_blind
        self.contrast = np.eye(len(alike)) - alike / alike.sum(axis=1, keepdims=True).clip(1)
        levels, contrasts = (balanced(counted, self.sources) for counted in (is_level, is_blind | ~is_level))
        self.scales = np.sqrt([levels / LEVEL_ERROR, contrasts / CONTRAST_ERROR]) / np.sqrt(OUTLIER_SCALE)

    def solve(self) -> Linearised:
        """The likeliest constants, by descent from their priors."""
        position = self.ranges.prior
        for _ in range(ROUNDS):
            best = self.descend(self.linearised(position), STEPS_PER_ROUND)
            position = best.position
        return best

    def without(self, sources: Collection[str], near: Linearised) -> dict[Key, float]:
        """The constants that the other sources give. Of `near`, only where the slopes were taken remains."""
        position = self._minimum(near, sources, longest=1.0)
        moved = near._replace(position=position, errors=self._errors(position))
        return self.ranges.values(self._minimum(moved, sources, LONGEST_STEP))

    def linearised(self, position: Vector) -> Linearised:
        """Each slope is taken towards the middle of its constant's range."""
        steps = np.where(position < 0.5, DIFFERENCE, -DIFFERENCE)
        task = partial(_changes, self.ranges.values(position), self.ranges.values(position + steps))
        columns = np.concatenate(self.running.map(task, self.cases, slow=True))
        return Linearised(position, columns[:, 0], columns[:, 1:] / steps)

    def descend(self, here: Linearised, steps: int) -> Linearised:
        """A step that the simulations do not bear out is tried again at half the length."""
        longest = LONGEST_STEP
        for _ in range(steps):
            position = self._minimum(here, (), longest)
            there = here._replace(position=position, errors=self._errors(position))
            print(f"cost {self._cost(here):.1f} to {self._cost(there):.1f}", flush=True)
            if self._cost(there) < self._cost(here):
                here = there
            else:
                longest = float(np.abs(position - here.position).max()) / 2 or longest
        return here

    def report(self, at: Linearised) -> pd.DataFrame:
        """Each constant, with the share of its prior's spread that the runs leave: 1 if they say nothing."""
        slopes = np.transpose(
            [
                (self._residuals(at, at.position + step) - self._residuals(at, at.position - step)) / 2e-2
                for step in np.eye(len(at.position)) * 1e-2
            ]
        )
        left = np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes))) / PRIOR_SPREAD
        prior, value = (self.ranges.values(one).values() for one in (self.ranges.prior, at.position))
        columns = {"prior": prior, "value": value, "place in range": at.position, "doubt left": left}
        return pd.DataFrame(columns, index=[".".join(key) for key in self.ranges.keys])

    def _minimum(self, near: Linearised, unseen: Collection[str], longest: float) -> Vector:
        bounds = (near.position - longest).clip(0), (near.position + longest).clip(max=1)
        position: Vector = least_squares(
            partial(self._residuals, near, unseen=unseen), near.position, bounds=bounds, ftol=1e-5
        ).x
        return position

    def _cost(self, at: Linearised) -> float:
        return float(np.square(self._residuals(at, at.position)).sum() / 2)

    def _residuals(self, near: Linearised, position: Vector, unseen: Collection[str] = ()) -> Vector:
        """Half their squares add up to minus the log of the posterior. Errors have Laplace's tails."""
        errors = near.errors + near.slopes @ (position - near.position)
        misfits = self.scales * softened(np.array([errors, self.contrast @ errors]), OUTLIER_SCALE)
        seen = misfits[:, ~np.isin(self.sources, list(unseen))]
        return np.append(seen, (position - self.ranges.prior) / PRIOR_SPREAD)

    def _errors(self, position: Vector) -> Vector:
        task = partial(_changes, self.ranges.values(position), {})
        return np.concatenate(self.running.map(task, self.cases, slow=True))[:, 0]


def fitted_cases() -> list[FittedRuns]:
    """A few runs, or series, of every source."""
    series, *blind = ([run for run in shipped_runs(name) if run.is_timed] for name in TIMED_TABLES)
    affordable = (
        FittedRuns((run,))
        for table in blind
        for run in table
        if ops_per_replica(resolve(load(run.values)).job) <= MOST_OPS
    )
    anchored = (
        FittedRuns(one.given + one.scored) for one in scaling_trials(series) if one.mode == "anchored"
    )
    source = attrgetter("source")
    return thinned(affordable, source, MOST_RUNS) + thinned(anchored, source, MOST_SERIES)


def _log_errors(runs: Sequence[TimedRun]) -> Vector:
    """The first run's own error stands in for the fit of a baseline, which would cost many simulations."""
    first, *others = runs
    speed = first.simulated_s({}) / first.step_s
    factors = Factors(compute=speed, launch=speed)
    return np.log(
        [speed, *(steady_state(adjusted(run.resolved.job, factors)).step_s / run.step_s for run in others)]
    )


def _changes(values: dict[Key, float], nudged: dict[Key, float], case: FittedRuns) -> Vector:
    """By run: its log error, and then what each nudge adds. One that leaves the jobs as they were is free."""

    def fingerprint(runs: Sequence[TimedRun]) -> bytes:
        return pickle.dumps([run.resolved.job for run in runs])

    with trying(values):
        runs = case.timed()
        before, rows = fingerprint(runs), _rows_read(runs)
        errors, read = _log_errors(runs), [constants(*row) for row in rows]
        columns = np.column_stack([errors, np.zeros((len(runs), len(nudged)))])
        for column, (key, value) in enumerate(nudged.items(), 1):
            with trying({key: value}):
                moved = runs if read == [constants(*row) for row in rows] else case.timed()
                if moved is not runs and fingerprint(moved) != before:
                    columns[:, column] = _log_errors(moved) - errors
    return columns


def _rows_read(runs: Sequence[TimedRun]) -> list[tuple[str, str]]:
    scenario, generation = runs[-1].resolved.scenario, runs[-1].resolved.job.gpu.generation
    transports = {"nccl", *(str(run.resolved.scenario.sync.transport) for run in runs)}
    transports |= {"copy" for run in runs if run.resolved.scenario.sync.kind == "ps"}
    rows = [("frameworks", str(scenario.software.framework)), ("clocks", generation), ("kernels", generation)]
    rows += [("links", str(scenario.cluster.network.kind))] * (scenario.software.expert_dispatch == "deepep")
    return rows + [("transports", name) for name in sorted(transports)]
