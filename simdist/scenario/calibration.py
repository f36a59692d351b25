"""Calibration files: what they hold, every part optional, and how they are read and written."""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError, model_validator
from pydantic_core import ErrorDetails

from simdist.errors import Problem, ScenarioError
from simdist.files.text import read_text
from simdist.files.versions import CALIBRATION
from simdist.files.writing import write_whole
from simdist.formatting import shown
from simdist.scenario.schema import (
    MOST_IN_A_NODE,
    Collective,
    Count,
    Datasheet,
    Optimizer,
    Precision,
    TransportName,
)

KIND = "simdist-calibration"
MOST_NODES = 2**14
KEY = "cluster.calibration"
_MAX_BYTES = 4 * 2**20
_MOST_FAULTS_SHOWN = 5

Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Seconds = Annotated[Number, Field(ge=1e-15, le=1e5)]
Rate = Annotated[Number, Field(ge=1, le=1e15)]
Size = Annotated[Number, Field(ge=1, le=1e15)]
Spread = Annotated[Number, Field(ge=0)]  # an interquartile range, over the median


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class MeasuredDevice(Record):
    name: str  # as its driver gives it
    listed_as: str | None = None  # simdist's name for it, which is `cpu` for any CPU
    threads: Count | None = None  # that each process used, on a CPU
    memory_bytes: Size | None = None  # that a process can see
    context_bytes: Size | None = None  # of that, what the driver's context and the libraries take
    versions: dict[str, str] = Field(default_factory=dict)


class KernelTiming(Record):
    kernel: str
    precision: Precision
    shape: str
    seconds: Seconds
    spread: Spread
    error: Number | None = None  # of the fitted kernel model: predicted over measured, less 1


class MeasuredCompute(Record):
    """Single kernels' timings, and the kernel model's constants as fitted to them."""

    sustained: StrictBool  # timed at the clocks of a long run, and not in short bursts
    generation: str
    datasheet: Datasheet | None = None  # the best rates that were seen, for a device that is not listed
    constants: dict[Precision, dict[str, Number]] = Field(default_factory=dict)
    # Of the largest product in a long run, over its speed in the timings here.
    sustained_speed: dict[Precision, Annotated[Number, Field(ge=0.01, le=100)]] = Field(default_factory=dict)
    launch_s: Seconds | None = None  # the host's, for a kernel of a plain net
    operator_s: Seconds | None = None  # and of an eager transformer
    optimizer_s_per_parameter: dict[Optimizer, Seconds] = Field(default_factory=dict)
    fused_optimizer_s_per_parameter: dict[Optimizer, Seconds] = Field(default_factory=dict)
    timings: tuple[KernelTiming, ...] = ()


class Copy(Record):
    """A large copy in one direction. GPUs are named by their numbers."""

    source: Annotated[int, Field(strict=True, ge=0)] | Literal["pinned", "pageable"]
    target: Annotated[int, Field(strict=True, ge=0)] | Literal["pinned", "pageable"]
    bytes_per_s: Rate
    spread: Spread = 0.0
    p2p: StrictBool | None = None  # between GPUs: whether one can reach the other's memory

    @property
    def gpus(self) -> tuple[int, int] | None:
        """Its ends, if both are GPUs."""
        source, target = self.source, self.target
        return (source, target) if isinstance(source, int) and isinstance(target, int) else None


class OperatorTiming(Record):
    """One of a capture's operators, run alone."""

    name: str
    call: str  # the digest of its arguments, by which a capture finds it
    seconds: Seconds
    spread: Spread = 0.0


class MeasuredPoint(Record):
    size_bytes: Annotated[Number, Field(gt=0, le=1e15)]  # as nccl-tests counts it
    seconds: Seconds
    spread: Spread = 0.0
    cores: Annotated[Number, Field(ge=0)] | None = None  # that it kept busy, where the workers are CPUs


class MeasuredCurve(Record):
    """One collective over all of these ranks, at one size or more."""

    transport: TransportName
    op: Collective
    nodes: Annotated[Count, Field(le=MOST_NODES)]
    ranks_per_node: Annotated[Count, Field(le=MOST_IN_A_NODE)]
    points: Annotated[tuple[MeasuredPoint, ...], Field(min_length=1)]

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @model_validator(mode="after")
    def _has_peers(self) -> "MeasuredCurve":
        if self.ranks == 1:
            raise ValueError("a collective needs two ranks or more")
        return self


class FanIn(Record):
    """A process on each other node sending to one on the first, and then getting as much back."""

    transport: TransportName
    senders: Count
    bytes_per_s: Rate  # through the first node


class Calibration(Record):
    kind: Literal["simdist-calibration"] = "simdist-calibration"
    version: Literal[1] = 1
    source: str = ""  # the command or the log that it came from
    created: str = ""
    complete: StrictBool = True  # false if the measuring was interrupted
    device: MeasuredDevice | None = None
    skipped: tuple[str, ...] = ()  # what could not be measured, and why
    compute: MeasuredCompute | None = None
    copies: tuple[Copy, ...] = ()
    curves: tuple[MeasuredCurve, ...] = ()
    fan_in: FanIn | None = None
    operators: tuple[OperatorTiming, ...] = ()

    @model_validator(mode="after")
    def _names_its_device(self) -> "Calibration":
        if (self.compute or self.operators) and not self.device:
            raise ValueError("kernel timings need the device that they were taken on")
        if self.compute and self.device and (self.compute.generation == "cpu") != self.is_of_cpu:
            raise ValueError("device.listed_as and compute.generation disagree on whether it is a CPU")
        return self

    @property
    def is_of_cpu(self) -> bool:
        return self.device is not None and self.device.listed_as == "cpu"


def read_calibration(path: str | os.PathLike[str]) -> Calibration:
    """What the file holds. Raises `ScenarioError`, naming the file and the cause."""
    try:
        return _parse(read_text(Path(path), _MAX_BYTES))
    except ValidationError as error:
        raise faulty(path, *map(_cause, error.errors()[:_MOST_FAULTS_SHOWN])) from None
    except ValueError as error:
        raise faulty(path, str(error)) from None


def write_calibration(calibration: Calibration, path: Path) -> None:
    """Writes the file whole, as JSON with a line for each measurement."""
    write_whole(_formatted(calibration.model_dump(mode="json", exclude_none=True)) + "\n", path)


def faulty(path: str | os.PathLike[str], *causes: str) -> ScenarioError:
    """The error to raise for these faults in a calibration file."""
    return ScenarioError(*(Problem(KEY, f"{path}: {cause}") for cause in causes))


@lru_cache(maxsize=16)  # a sweep reads the same files for every prediction
def _parse(text: str) -> Calibration:
    document = _json(text)
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise ValueError(
            f'not a calibration file, which has "kind": "{KIND}"; `simdist calibrate` writes one'
        )
    CALIBRATION.refuse_newer(version := document.get("version"))
    if type(version) is not int or version < 1:
        raise ValueError(f"version: expected {CALIBRATION.version}, not {shown(version)}")
    return Calibration.model_validate(document)


def _json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        if KIND not in error.doc:
            return None
        raise ValueError(f"damaged or cut short: not valid JSON at line {error.lineno}") from None
    except RecursionError:
        return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    block: dict[str, Any] = {}
    for key, value in pairs:
        if key in block:
            raise ValueError(f"{shown(key)} is given twice")
        block[key] = value
    return block


def _cause(detail: ErrorDetails) -> str:
    where = ".".join(str(part + 1) if isinstance(part, int) else part for part in detail["loc"])
    plain = {"missing": "missing", "extra_forbidden": "unknown key"}.get(detail["type"])
    cause = detail["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("Tuple ")
    if detail["type"] not in ("value_error", "too_short"):
        cause = plain or f"{cause}, not {shown(detail['input'])}"
    return f"{where}: {cause}" if where else cause


def _formatted(value: Any, indent: str = "", *, in_list: bool = False) -> str:
    inner = indent + "  "
    if isinstance(value, list) and value:
        lines = (inner + _formatted(item, inner, in_list=True) for item in value)
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    if isinstance(value, dict) and value and (not in_list or list in map(type, value.values())):
        lines = (f"{inner}{json.dumps(key)}: {_formatted(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    return json.dumps(value)
