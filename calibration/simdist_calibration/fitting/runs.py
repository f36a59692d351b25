"""Fits the constants of frameworks, clocks and server transports, and then the interval, to whole runs."""

import math
import pickle
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress, count
from operator import attrgetter
from typing import Any

import numpy as np
from scipy.optimize import approx_fprime, least_squares, minimize

from simdist.cost.constants import Key, constants, read_table, trying
from simdist.job.factors import Factors, adjusted
from simdist.job.resolve import resolve
from simdist.prediction.baselines.runs import TimedRun
from simdist.prediction.interval import bounds
from simdist.prediction.steady_state import steady_state
from simdist.scenario.loading import load
from simdist.schedules.variation import ops_per_replica
from simdist.studies.validate.runs import MeasuredRun
from simdist.studies.validate.validation import (
    FITTED_SOURCES,
    blind_trials,
    run_trials,
    scaling_trials,
    shipped_runs,
)
from simdist.workers import Pool, pool
from simdist_calibration.fitting.solver import Ranges, Vector, balanced, listed_keys, save, softened, thinned

MOST_TRIES = 10
STEPS_PER_SLOPES = 5  # slopes cost a simulation for each constant, so several steps share them
DIFFERENCE = 0.04  # of a constant's range, for its slope
PRIOR_WEIGHT = 6e-4
OUTLIER_SCALE = 0.02  # small, since the scores are medians and a few runs are slow for unknown reasons
ANCHOR_WEIGHT = 0.25  # of a series' smallest run, predicted blind; the others are scored from it
MOST_RUNS, MOST_SERIES = 28, 12  # of a source: the fit thins them out, and the scores use them all
MOST_OPS = 25_000

# These launch from C++, and none of their runs is bound by it: a fit would only pull them towards Python's.
ASSUMED = {("frameworks", row, "launch_s") for row in ("tensorflow1", "mxnet")}
# These have their own evidence, and would trade against the constants that multiply them.
ASSUMED |= {
    ("frameworks", "default", name) for name in ("operator_s", "hook_s", "fsdp_layer_s", "fsdp_tensor_s")
}

_SERVER_CONSTANTS = ("message_s", "tcp_node_bytes_per_s", "tcp_connection_bytes_per_s", "fan_in_efficiency")
OTHER_KEYS: list[Key] = [
    ("kernels", "default", "misaligned_batch_speed"),
    ("transports", "default", "server_bytes_per_s"),
    ("transports", "nccl", "drag"),
    ("transports", "copy", "drag"),
    ("transports", "copy", "efficiency"),
    ("transports", "rdma", "fan_in_efficiency"),
    *(("transports", row, name) for row in ("grpc", "zmq") for name in _SERVER_CONSTANTS),
]

TAIL = 0.1  # the share of runs that may lie beyond each end of the interval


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


def refit() -> None:
    """Fits the constants to the shipped runs, and rewrites their tables."""
    keys = [*listed_keys("frameworks"), *listed_keys("clocks"), *OTHER_KEYS]
    keys = [key for key in keys if key not in ASSUMED]
    with pool() as running:
        save(RunFit(keys, _cases(), running).solve())


def refit_interval() -> None:
    """Fits the interval's spreads to the shipped runs, and rewrites their table.

    It minimises the interval score (Gneiting and Raftery, 2007): the width, plus a fine for each miss.
    The fine-tuning runs count here, though no step time is fitted to them.
    """
    layouts, series = fitted_runs()
    fine_tunes = [run for run in shipped_runs("finetuning") if run.is_timed]
    outcomes = run_trials([*scaling_trials(series), *blind_trials(layouts + fine_tunes)])
    scored = [(outcome, outcome.exposure) for outcome in outcomes if outcome.exposure]
    truth = np.array([math.log(outcome.measured_s / outcome.predicted_s) for outcome, _ in scored])
    rows = Counter((outcome.mode, outcome.run.source) for outcome, _ in scored)
    weights = np.array([rows[outcome.mode, outcome.run.source] ** -0.5 for outcome, _ in scored])
    specs = read_table("uncertainty")["constants"]
    names = [name for name in specs if name.endswith(("_spread", "_share"))]

    def edges(logs: Vector) -> Vector:
        fitted = dict(zip(names, map(math.exp, logs), strict=True))
        return np.log([bounds(exposure, fitted) for _, exposure in scored]).T

    def score(logs: Vector) -> float:
        low, high = edges(logs)
        misses = np.maximum(low - truth, 0) + np.maximum(truth - high, 0)
        return float(np.average(high - low + misses / TAIL, weights=weights))

    start = np.log([constants("uncertainty", "default")[name] for name in names])
    ranges = [(math.log(low), math.log(high)) for low, high in (specs[name]["range"] for name in names)]
    best = minimize(score, start, method="Powell", bounds=ranges, options={"xtol": 0.02, "ftol": 1e-3}).x
    low, high = edges(best)
    print(f"{np.mean((low <= truth) & (truth <= high)):.0%} of {len(truth)} runs lie inside their intervals")
    save({("uncertainty", "default", name): math.exp(log) for name, log in zip(names, best, strict=True)})


def fitted_runs() -> tuple[list[MeasuredRun], list[MeasuredRun]]:
    """The timed runs of both tables, less the sources that are held out."""
    layouts, series = (
        [run for run in shipped_runs(name) if run.is_timed and run.source in FITTED_SOURCES]
        for name in ("transformers", "scaling")
    )
    return layouts, series


class RunFit:
    """Fits `keys` to the step times of `cases`, simulating them in `running`."""

    def __init__(self, keys: list[Key], cases: list[FittedRuns], running: Pool) -> None:
        self.ranges, self.cases, self.running = Ranges(keys), cases, running
        self.sources = np.array([run.source for case in cases for run in case.runs])
        self.blind = np.array([len(case.runs) == 1 for case in cases for _ in case.runs])
        anchors = [len(case.runs) > 1 and not index for case in cases for index in range(len(case.runs))]
        weights = balanced([1.0] * len(anchors), list(zip(self.sources, anchors, strict=True)))
        weights[anchors] *= ANCHOR_WEIGHT
        self.scale = np.sqrt(weights / weights.sum())
        # A row's value is drawn towards the default, and a default towards the middle of its range.
        defaults = [(table, "default", name) for table, _, name in keys]
        self.parent = np.array(
            [keys.index(d) if d in keys and d != key else -1 for key, d in zip(keys, defaults, strict=True)]
        )

    def solve(self) -> dict[Key, float]:
        """The best values, of only those constants that some run depends on. It prints its progress."""
        errors_at, steps, slopes = cache(self._errors), count(), np.empty((0, 0))

        def residuals(position: Vector) -> Vector:
            return self._residuals(position, errors_at(tuple(position)))

        def jacobian(position: Vector) -> Any:
            nonlocal slopes
            if next(steps) % STEPS_PER_SLOPES == 0:
                slopes = self._slopes(position)
            errors = errors_at(tuple(position))

            def linearised(moved: Vector) -> Any:
                return self._residuals(moved, errors + slopes @ (moved - position))

            return approx_fprime(position, linearised)

        start = self.ranges.present()
        best = least_squares(residuals, start, jacobian, bounds=(0, 1), max_nfev=MOST_TRIES, verbose=2).x
        informed = np.abs(slopes).max(axis=0) > 0
        informed[self.parent[informed & (self.parent >= 0)]] = True
        return dict(compress(self.ranges.values(best).items(), informed))

    def _errors(self, position: tuple[float, ...]) -> Vector:
        values = self.ranges.values(np.array(position))
        return np.concatenate(self.running.map(partial(_errors, values), self.cases, slow=True))

    def _slopes(self, position: Vector) -> Vector:
        values, nudged = self.ranges.values(position), self.ranges.values(position + DIFFERENCE)
        return np.concatenate(self.running.map(partial(_slopes, values, nudged), self.cases, slow=True))

    def _residuals(self, position: Vector, errors: Vector) -> Vector:
        """Layouts also count by how they differ within a source, since that is what picks the best one."""
        contrasts = np.zeros(len(errors))
        for source in set(self.sources[self.blind]):
            own = self.sources == source
            contrasts[own] = errors[own] - errors[own].mean()
        drawn_to = np.where(self.parent >= 0, position[self.parent], 0.5)
        prior = math.sqrt(PRIOR_WEIGHT) * (position - drawn_to) * np.where(self.parent >= 0, 0.7, 0.5)
        misses, unevenness = (self.scale * softened(part, OUTLIER_SCALE) for part in (errors, contrasts))
        return np.concatenate([misses, unevenness / 2, prior])


def _cases() -> list[FittedRuns]:
    layouts, series = fitted_runs()
    affordable = [run for run in layouts if ops_per_replica(resolve(load(run.values)).job) <= MOST_OPS]
    anchored = [trial.given + trial.scored for trial in scaling_trials(series) if trial.mode == "anchored"]
    source = attrgetter("source")
    blind = thinned([FittedRuns((run,)) for run in affordable], source, MOST_RUNS)
    return blind + thinned(map(FittedRuns, anchored), source, MOST_SERIES)


def _log_errors(runs: Sequence[TimedRun]) -> Vector:
    """The first run's own error stands in for the fit of a baseline, which would cost many simulations."""
    first, *others = runs
    speed = steady_state(first.resolved.job).step_s / first.step_s
    factors = Factors(compute=speed, launch=speed)
    return np.log(
        [speed, *(steady_state(adjusted(run.resolved.job, factors)).step_s / run.step_s for run in others)]
    )


def _errors(values: dict[Key, float], case: FittedRuns) -> Vector:
    with trying(values):
        return _log_errors(case.timed())


def _slopes(values: dict[Key, float], nudged: dict[Key, float], case: FittedRuns) -> Vector:
    """By run and constant. A constant that leaves the case's jobs as they were costs no simulation."""

    def fingerprint(runs: Sequence[TimedRun]) -> bytes:
        return pickle.dumps([run.resolved.job for run in runs])

    slopes = np.zeros((len(case.runs), len(nudged)))
    with trying(values):
        runs = case.timed()
        errors, rows, before = _log_errors(runs), _rows_read(runs), fingerprint(runs)
        read = [constants(*row) for row in rows]
        for column, (key, value) in enumerate(nudged.items()):
            with trying({key: value}):
                moved = runs if read == [constants(*row) for row in rows] else case.timed()
                if moved is not runs and fingerprint(moved) != before:
                    slopes[:, column] = (_log_errors(moved) - errors) / DIFFERENCE
    return slopes


def _rows_read(runs: Sequence[TimedRun]) -> list[tuple[str, str]]:
    scenario, generation = runs[-1].resolved.scenario, runs[-1].resolved.job.gpu.generation
    transports = {"nccl", "copy", *(str(run.resolved.scenario.sync.transport) for run in runs)}
    frameworks = [str(scenario.software.framework), "pytorch"]  # it runs Hugging Face's code under any
    rows = [*(("frameworks", name) for name in frameworks), ("clocks", generation), ("kernels", generation)]
    return rows + [("transports", name) for name in sorted(transports)]
