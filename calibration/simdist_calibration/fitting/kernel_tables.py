"""The published kernel timings, each turned into the kernels that its benchmark really ran."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple, cast

from simdist.cost.device import round_up
from simdist.models.cnns import CNNS
from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Pointwise
from simdist.models.layer import Exchange, Setting
from simdist.scenario.schema import AttentionKernel, Precision

Record = dict[str, str]

DIRECTIONS: dict[str, Literal["forward", "input", "weights"]] = {
    "fwd": "forward",
    "bwd_data": "input",
    "bwd_filter": "weights",
}
MOMENTUM_BYTES = 32  # read and written for each parameter by three unfused kernels


class Setup(NamedTuple):
    """The arguments of a `KernelTimer`."""

    gpu: str
    precision: Precision
    attention: AttentionKernel = "flash2"
    channels_last: bool = False


class Timing(NamedTuple):
    table: str
    source: str
    setup: Setup
    kernels: tuple[Kernel, ...]
    seconds: float
    label: str = ""


def read_timings(folder: Path) -> list[Timing]:
    """Every row of gemm.csv, conv.csv, attention.csv and steps.csv that the kernel model describes."""
    readers: dict[str, Callable[[Record], Iterator[Timing]]] = {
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


def _timing(table: str, record: Record, *kernels: Kernel) -> Timing:
    # DeepBench's 16-bit convolutions leave no time for transposes, so they were channels-last.
    attention = cast(AttentionKernel, record.get("kernel", "flash2"))
    setup = Setup(record["gpu"], cast(Precision, record["precision"]), attention, channels_last=True)
    return Timing(
        table, record["source"].removesuffix("-abovepeak"), setup, kernels, float(record["seconds"])
    )


def _gemm(record: Record) -> Iterator[Timing]:
    m, n, k, batch = _whole(record, "m", "n", "k", "batch")
    if record["source"] == "deepbench" and record["precision"] == "fp16":
        # Its odd sizes run as fast as even ones, which on these GPUs means that they were padded.
        m, n, k = (round_up(size, 8) for size in (m, n, k))
    yield _timing("gemm", record, Matmul(m, n, k, batch, quantized=True))


def _conv(record: Record) -> Iterator[Timing]:
    n, c, k, h, w, r, s, stride, pad = _whole(record, "n", "c", "k", "h", "w", "r", "s", "stride", "pad")
    yield _timing(
        "conv", record, Conv(n, c, k, (h, w), (r, s), stride, (pad, pad), DIRECTIONS[record["pass"]])
    )


def _attention(record: Record) -> Iterator[Timing]:
    if record["kernel"] == "standard":  # not one kernel: a model spells it out as products and sweeps
        return
    batch, heads, kv_heads, seq, head_dim = _whole(record, "batch", "heads", "kv_heads", "seq", "head_dim")
    passes = (
        Attention(batch, heads, kv_heads, seq, seq, head_dim, record["causal"] == "1", backward=name == "bwd")
        for name in record["pass"].split("+")
    )
    yield _timing("attention", record, *passes)


def _step(record: Record) -> Iterator[Timing]:
    if (model := CNNS.get(record["model"])) is None:
        return
    batch, image_size = int(record["batch"]), int(record["image_size"] or model.habits.image_size or 0)
    precision = cast(Precision, record["precision"].replace("amp", "fp16"))
    setting = Setting(batch, value_bytes=2 if precision == "fp16" else 4, image_size=image_size)
    steps = (step for layer in model.layers(setting) for step in layer.forward + layer.backward)
    kernels = [step for step in steps if not isinstance(step, Exchange)]
    if not record["framework"].startswith("torch7"):  # those sets were timed without the optimizer
        kernels.append(Pointwise(MOMENTUM_BYTES * model.parameters(setting), launches=3))
    setup = Setup(record["gpu"], precision, channels_last=record["framework"].endswith("nhwc"))
    seconds = batch / float(record["samples_per_s"])
    label = f"{record['framework']} {record['model']} {batch}"
    yield Timing("steps", record["source"], setup, tuple(kernels), seconds, label)
