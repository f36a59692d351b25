"""Fits `simdist/cost/data/kernels.toml` to single kernels' timings, and checks it on whole steps."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from simdist.cost.constants import constants
from simdist.cost.kernels import KernelTimer
from simdist.hardware.gpus import find_gpu
from simdist_calibration.fitting.kernel_tables import Setup, Timing, read_timings
from simdist_calibration.fitting.solver import Vector, fit, listed_keys
from simdist_calibration.fitting.store import save

LARGE_FLOPS = 1e9  # smaller products are not scored, and count for less in the fit
SMALL_WEIGHT = 0.25
MOST_PER_GROUP = 200  # the fit thins out a source's rows for one GPU; the scores use them all

# NeuSight times from the host, so its rows include a launch, which is not the device's time.
# These are about what its smallest kernels take.
HOST_LAUNCH_S = {"neusight-linear": 30e-6, "neusight-bmm": 30e-6, "neusight-conv": 150e-6}


def refit(folder: Path) -> None:
    timings = read_timings(folder)
    chosen = _thinned([timing for timing in timings if _is_evidence(timing)])
    predictor = Predictor(chosen)
    launch_s, measured_s = _launch_s(chosen), np.array([timing.seconds for timing in chosen])

    def log_errors() -> Vector:
        ratios: Vector = (predictor.seconds() + launch_s) / measured_s
        return np.log(ratios)

    save(fit(listed_keys("kernels"), log_errors, _weights(chosen)))
    scored = errors(timings)
    for levels in (["table", "source", "gpu", "precision"], ["table", "source"], ["table"]):
        print(summary(scored, levels).to_string(float_format="{:.1%}".format), end="\n\n")


def errors(timings: Sequence[Timing]) -> pd.DataFrame:
    """predicted / measured - 1 for every scored row: as it is, and with the launch that its source timed."""
    scored = [timing for timing in timings if not _is_small(timing)]
    predicted_s, measured_s = Predictor(scored).seconds(), [timing.seconds for timing in scored]
    return _described(scored).assign(
        error=predicted_s / measured_s - 1, with_launch=(predicted_s + _launch_s(scored)) / measured_s - 1
    )


def summary(scored: pd.DataFrame, levels: list[str]) -> pd.DataFrame:
    """The median error and the median signed error of each group."""
    sizes = scored.assign(absolute=scored["error"].abs(), with_launch=scored["with_launch"].abs())
    return sizes.groupby(levels, sort=False).agg(
        rows=("error", "size"),
        error=("absolute", "median"),
        bias=("error", "median"),
        with_launch=("with_launch", "median"),
    )


class Predictor:
    """Times a fixed list of rows again and again, redoing only the generations whose constants changed."""

    def __init__(self, timings: Sequence[Timing]) -> None:
        self._timings = timings
        self._rows: dict[Setup, list[int]] = defaultdict(list)
        for index, timing in enumerate(timings):
            self._rows[timing.setup].append(index)
        self._remembered = lru_cache(maxsize=4 * len(self._rows))(self._setup_seconds)

    def seconds(self) -> Vector:
        seconds = np.empty(len(self._timings))
        for setup, rows in self._rows.items():
            fitted = constants("kernels", find_gpu(setup.gpu).generation)
            seconds[rows] = self._remembered(setup, tuple(fitted.values()))
        return seconds

    def _setup_seconds(self, setup: Setup, _constants: tuple[float, ...]) -> list[float]:
        timer = KernelTimer.of(find_gpu(setup.gpu), setup.precision, setup.attention, setup.channels_last)
        return [sum(map(timer.seconds, self._timings[index].kernels)) for index in self._rows[setup]]


def _launch_s(timings: Sequence[Timing]) -> Vector:
    return np.array([HOST_LAUNCH_S.get(timing.source, 0.0) for timing in timings])


def _is_small(timing: Timing) -> bool:
    return timing.table == "gemm" and timing.kernels[0].flops < LARGE_FLOPS


def _is_evidence(timing: Timing) -> bool:
    """Whole steps are kept as a check, except on Kepler, where nothing finer was published."""
    return timing.table != "steps" or find_gpu(timing.setup.gpu).generation == "kepler"


def _thinned(timings: Sequence[Timing]) -> list[Timing]:
    groups: dict[tuple[str, str, Setup], list[Timing]] = defaultdict(list)
    for timing in timings:
        groups[timing.table, timing.source, timing.setup].append(timing)
    random = np.random.default_rng(0)
    return [group[i] for group in groups.values() for i in random.permutation(len(group))[:MOST_PER_GROUP]]


def _weights(timings: Sequence[Timing]) -> Vector:
    """Each source of each table counts the same, however many rows it has."""
    frame = _described(timings).assign(weight=[SMALL_WEIGHT if _is_small(t) else 1.0 for t in timings])
    totals = frame.groupby(["table", "source"])["weight"].transform("sum")
    return (frame["weight"] / totals).to_numpy(dtype=np.float64)


def _described(timings: Sequence[Timing]) -> pd.DataFrame:
    return pd.DataFrame(
        [(t.table, t.source, t.setup.gpu, t.setup.precision, t.label) for t in timings],
        columns=["table", "source", "gpu", "precision", "label"],
    )
