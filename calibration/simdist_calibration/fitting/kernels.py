"""Fits `simdist/cost/data/kernels.toml` to single kernels' timings, and checks it on whole steps."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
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
from simdist.models.layer import LayerConfig, kernels_of
from simdist.scenario.schema import AttentionKernel, Precision
from simdist_calibration.fitting.solver import (
    Vector,
    balanced,
    fit,
    keys_fitted_to,
    read_records,
    save,
    thinned,
)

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


class PublishedKernels(NamedTuple):
    """One row of a table of timings: kernels that ran one after another, and their total time."""

    table: str
    source: str
    setup: TimerArguments
    kernels: tuple[Kernel, ...]
    seconds: float
    label: str = ""


def refit(folder: Path) -> None:
    """Fits the constants to the timings in `folder`, rewrites their table, and prints the errors left."""
    timings = read_timings(folder)
    chosen = thinned(filter(_is_evidence, timings), attrgetter("table", "source", "setup"), MOST_PER_GROUP)
    predictor = _Predictor(chosen)
    launch_s, measured_s = _launch_s(chosen), np.array([timing.seconds for timing in chosen])

    def log_errors() -> Vector:
        ratios: Vector = (predictor.seconds() + launch_s) / measured_s
        return np.log(ratios)

    weights = [SMALL_WEIGHT if _is_small(timing) else 1.0 for timing in chosen]
    sources = [(timing.table, timing.source) for timing in chosen]
    save(fit(keys_fitted_to("kernels", "kernels"), log_errors, balanced(weights, sources), afresh=True))
    scored = errors(timings)
    for levels in (["table", "source", "gpu", "precision"], ["table", "source"], ["table"]):
        print(summary(scored, levels).to_string(float_format="{:.1%}".format), end="\n\n")


def read_timings(folder: Path) -> list[PublishedKernels]:
    """Every row of gemm.csv, conv.csv, attention.csv and steps.csv that the kernel model describes."""
    readers: dict[str, Callable[[Record], Iterator[PublishedKernels]]] = {
        "gemm": _gemm,
        "conv": _conv,
        "attention": _attention,
        "steps": _step,
    }
    return [
        timing
        for table, reader in readers.items()
        for record in read_records(folder / f"{table}.csv")
        for timing in reader(record)
    ]


def errors(timings: Sequence[PublishedKernels]) -> pd.DataFrame:
    """predicted / measured - 1 for every scored row: as it is, and with the launch that its source timed."""
    scored = [timing for timing in timings if not _is_small(timing)]
    predicted_s, measured_s = _Predictor(scored).seconds(), [timing.seconds for timing in scored]
    rows = [(one.table, one.source, one.setup.gpu, one.setup.precision, one.label) for one in scored]
    return pd.DataFrame(rows, columns=["table", "source", "gpu", "precision", "label"]).assign(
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


class _Predictor:
    """Times a fixed list of rows again and again, redoing only the generations whose constants changed."""

    def __init__(self, timings: Sequence[PublishedKernels]) -> None:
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


def _whole(record: Record, *columns: str) -> list[int]:
    return [int(record[column]) for column in columns]


def _timing(table: str, record: Record, *kernels: Kernel) -> PublishedKernels:
    # DeepBench's 16-bit convolutions leave no time for transposes, so they were channels-last.
    attention = cast(AttentionKernel, record.get("kernel", "flash2"))
    setup = TimerArguments(record["gpu"], cast(Precision, record["precision"]), attention, channels_last=True)
    return PublishedKernels(
        table, record["source"].removesuffix("-abovepeak"), setup, kernels, float(record["seconds"])
    )


def _gemm(record: Record) -> Iterator[PublishedKernels]:
    m, n, k, batch = _whole(record, "m", "n", "k", "batch")
    if record["source"] == "deepbench" and record["precision"] == "fp16":
        # Its odd sizes run as fast as even ones, which on these GPUs means that they were padded.
        m, n, k = (round_up(size, 8) for size in (m, n, k))
    yield _timing("gemm", record, Matmul(m, n, k, batch, quantized=True))


def _conv(record: Record) -> Iterator[PublishedKernels]:
    n, c, k, h, w, r, s, stride, pad = _whole(record, "n", "c", "k", "h", "w", "r", "s", "stride", "pad")
    yield _timing(
        "conv", record, Conv(n, c, k, (h, w), (r, s), stride, (pad, pad), DIRECTIONS[record["pass"]])
    )


def _attention(record: Record) -> Iterator[PublishedKernels]:
    if record["kernel"] == "standard":  # not one kernel: a model spells it out as products and sweeps
        return
    batch, heads, kv_heads, seq, head_dim = _whole(record, "batch", "heads", "kv_heads", "seq", "head_dim")
    passes = (
        Attention(batch, heads, kv_heads, seq, seq, head_dim, record["causal"] == "1", backward=name == "bwd")
        for name in record["pass"].split("+")
    )
    yield _timing("attention", record, *passes)


def _step(record: Record) -> Iterator[PublishedKernels]:
    if (model := CNNS.get(record["model"])) is None:
        return
    batch = int(record["batch"])
    image_size = int(record["image_size"] or model.training_defaults.image_size or 0)
    precision = cast(Precision, record["precision"].replace("amp", "fp16"))
    config = LayerConfig(batch, value_bytes=2 if precision == "fp16" else 4, image_size=image_size)
    kernels = [one for layer in model.layers(config) for one in kernels_of(layer.forward + layer.backward)]
    if not record["framework"].startswith("torch7"):  # those sets were timed without the optimizer
        kernels.append(Pointwise(MOMENTUM_BYTES * model.parameters(config), launches=3))
    setup = TimerArguments(record["gpu"], precision, channels_last=record["framework"].endswith("nhwc"))
    seconds = batch / float(record["samples_per_s"])
    label = f"{record['framework']} {record['model']} {batch}"
    yield PublishedKernels("steps", record["source"], setup, tuple(kernels), seconds, label)


def _launch_s(timings: Sequence[PublishedKernels]) -> Vector:
    return np.array([HOST_LAUNCH_S.get(timing.source, 0.0) for timing in timings])


def _is_small(timing: PublishedKernels) -> bool:
    return timing.table == "gemm" and timing.kernels[0].flops < LARGE_FLOPS


def _is_evidence(timing: PublishedKernels) -> bool:
    """Whole steps are kept as a check, except on Kepler, where nothing finer was published.

    The 8-bit products were timed in an inference engine's kernels, which training does not use.
    """
    if timing.table == "steps":
        return find_gpu(timing.setup.gpu).generation == "kepler"
    return timing.setup.precision != "fp8"
