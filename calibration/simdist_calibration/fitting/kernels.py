"""Fits `simdist/cost/data/kernels.toml` to single kernels' timings, and checks it on whole steps."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple, cast

import numpy as np
import pandas as pd

from simdist.cost.constants import constants
from simdist.cost.device import round_up
from simdist.cost.kernels import KernelTimer
from simdist.hardware.gpus import find_gpu
from simdist.models.cnns import CNNS
from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Pointwise
from simdist.models.layer import Exchange, LayerConfig
from simdist.scenario.schema import AttentionKernel, Precision
from simdist_calibration.fitting.solver import Vector, fit, listed_keys, save

Record = dict[str, str]

DIRECTIONS: dict[str, Literal["forward", "input", "weights"]] = {
    "fwd": "forward",
    "bwd_data": "input",
    "bwd_filter": "weights",
}
MOMENTUM_BYTES = 32  # read and written for each parameter by three unfused kernels

LARGE_FLOPS = 1e9  # smaller products are not scored, and count for less in the fit
SMALL_WEIGHT = 0.25
MOST_PER_GROUP = 200  # the fit thins out a source's rows for one GPU; the scores use them all

# NeuSight times from the host, so its rows include a launch, which is not the device's time.
# These are about what its smallest kernels take.
HOST_LAUNCH_S = {"neusight-linear": 30e-6, "neusight-bmm": 30e-6, "neusight-conv": 150e-6}


class TimerArguments(NamedTuple):
    """The arguments of a `KernelTimer`."""

    gpu: str
    precision: Precision
    attention: AttentionKernel = "flash2"
    channels_last: bool = False


class KernelTiming(NamedTuple):
    table: str
    source: str
    setup: TimerArguments
    kernels: tuple[Kernel, ...]
    seconds: float
    label: str = ""


def read_timings(folder: Path) -> list[KernelTiming]:
    """Every row of gemm.csv, conv.csv, attention.csv and steps.csv that the kernel model describes."""
    readers: dict[str, Callable[[Record], Iterator[KernelTiming]]] = {
        "gemm": _gemm,
        "conv": _conv,
        "attention": _attention,
        "steps": _step,
    }
    return [
        timing
        for table, reader in readers.items()
        for record in csv.DictReader((folder / f"{table}.csv").read_text(encoding="utf-8").splitlines())
        for timing in reader(record)
    ]


def _whole(record: Record, *columns: str) -> list[int]:
    return [int(record[column]) for column in columns]


def _timing(table: str, record: Record, *kernels: Kernel) -> KernelTiming:
    # DeepBench's 16-bit convolutions leave no time for transposes, so they were channels-last.
    attention = cast(AttentionKernel, record.get("kernel", "flash2"))
    setup = TimerArguments(record["gpu"], cast(Precision, record["precision"]), attention, channels_last=True)
    return KernelTiming(
        table, record["source"].removesuffix("-abovepeak"), setup, kernels, float(record["seconds"])
    )


def _gemm(record: Record) -> Iterator[KernelTiming]:
    m, n, k, batch = _whole(record, "m", "n", "k", "batch")
    if record["source"] == "deepbench" and record["precision"] == "fp16":
        # Its odd sizes run as fast as even ones, which on these GPUs means that they were padded.
        m, n, k = (round_up(size, 8) for size in (m, n, k))
    yield _timing("gemm", record, Matmul(m, n, k, batch, quantized=True))


def _conv(record: Record) -> Iterator[KernelTiming]:
    n, c, k, h, w, r, s, stride, pad = _whole(record, "n", "c", "k", "h", "w", "r", "s", "stride", "pad")
    yield _timing(
        "conv", record, Conv(n, c, k, (h, w), (r, s), stride, (pad, pad), DIRECTIONS[record["pass"]])
    )


def _attention(record: Record) -> Iterator[KernelTiming]:
    if record["kernel"] == "standard":  # not one kernel: a model spells it out as products and sweeps
        return
    batch, heads, kv_heads, seq, head_dim = _whole(record, "batch", "heads", "kv_heads", "seq", "head_dim")
    passes = (
        Attention(batch, heads, kv_heads, seq, seq, head_dim, record["causal"] == "1", backward=name == "bwd")
        for name in record["pass"].split("+")
    )
    yield _timing("attention", record, *passes)


def _step(record: Record) -> Iterator[KernelTiming]:
    if (model := CNNS.get(record["model"])) is None:
        return
    batch, image_size = (
        int(record["batch"]),
        int(record["image_size"] or model.training_defaults.image_size or 0),
    )
    precision = cast(Precision, record["precision"].replace("amp", "fp16"))
    setting = LayerConfig(batch, value_bytes=2 if precision == "fp16" else 4, image_size=image_size)
    steps = (step for layer in model.layers(setting) for step in layer.forward + layer.backward)
    kernels = [step for step in steps if not isinstance(step, Exchange)]
    if not record["framework"].startswith("torch7"):  # those sets were timed without the optimizer
        kernels.append(Pointwise(MOMENTUM_BYTES * model.parameters(setting), launches=3))
    setup = TimerArguments(record["gpu"], precision, channels_last=record["framework"].endswith("nhwc"))
    seconds = batch / float(record["samples_per_s"])
    label = f"{record['framework']} {record['model']} {batch}"
    yield KernelTiming("steps", record["source"], setup, tuple(kernels), seconds, label)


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


def errors(timings: Sequence[KernelTiming]) -> pd.DataFrame:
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

    def __init__(self, timings: Sequence[KernelTiming]) -> None:
        self._timings = timings
        self._rows: dict[TimerArguments, list[int]] = defaultdict(list)
        for index, timing in enumerate(timings):
            self._rows[timing.setup].append(index)
        self._remembered = lru_cache(maxsize=4 * len(self._rows))(self._setup_seconds)

    def seconds(self) -> Vector:
        seconds = np.empty(len(self._timings))
        for setup, rows in self._rows.items():
            fitted = constants("kernels", find_gpu(setup.gpu).generation)
            seconds[rows] = self._remembered(setup, tuple(fitted.values()))
        return seconds

    def _setup_seconds(self, setup: TimerArguments, _constants: tuple[float, ...]) -> list[float]:
        timer = KernelTimer.of(find_gpu(setup.gpu), setup.precision, setup.attention, setup.channels_last)
        return [sum(map(timer.seconds, self._timings[index].kernels)) for index in self._rows[setup]]


def _launch_s(timings: Sequence[KernelTiming]) -> Vector:
    return np.array([HOST_LAUNCH_S.get(timing.source, 0.0) for timing in timings])


def _is_small(timing: KernelTiming) -> bool:
    return timing.table == "gemm" and timing.kernels[0].flops < LARGE_FLOPS


def _is_evidence(timing: KernelTiming) -> bool:
    """Whole steps are kept as a check, except on Kepler, where nothing finer was published."""
    return timing.table != "steps" or find_gpu(timing.setup.gpu).generation == "kepler"


def _thinned(timings: Sequence[KernelTiming]) -> list[KernelTiming]:
    groups: dict[tuple[str, str, TimerArguments], list[KernelTiming]] = defaultdict(list)
    for timing in timings:
        groups[timing.table, timing.source, timing.setup].append(timing)
    random = np.random.default_rng(0)
    return [group[i] for group in groups.values() for i in random.permutation(len(group))[:MOST_PER_GROUP]]


def _weights(timings: Sequence[KernelTiming]) -> Vector:
    """Each source of each table counts the same, however many rows it has."""
    frame = _described(timings).assign(weight=[SMALL_WEIGHT if _is_small(t) else 1.0 for t in timings])
    totals = frame.groupby(["table", "source"])["weight"].transform("sum")
    return (frame["weight"] / totals).to_numpy(dtype=np.float64)


def _described(timings: Sequence[KernelTiming]) -> pd.DataFrame:
    return pd.DataFrame(
        [(t.table, t.source, t.setup.gpu, t.setup.precision, t.label) for t in timings],
        columns=["table", "source", "gpu", "precision", "label"],
    )
