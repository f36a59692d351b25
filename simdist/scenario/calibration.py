"""What a calibration file holds. Every part is optional, so that any one measurement can be a file."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, model_validator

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

Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Seconds = Annotated[Number, Field(ge=1e-15, le=1e5)]
Rate = Annotated[Number, Field(ge=1, le=1e15)]
Spread = Annotated[Number, Field(ge=0)]  # an interquartile range, over the median


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class MeasuredDevice(Record):
    name: str  # as its driver gives it
    listed_as: str | None = None  # simdist's name for it, which is `cpu` for any CPU
    threads: Count | None = None  # that each process used, on a CPU
    versions: dict[str, str] = Field(default_factory=dict)


class KernelTiming(Record):
    kernel: str
    precision: Precision
    shape: str
    seconds: Seconds
    spread: Spread
    error: Number | None = None  # of the fitted kernel model: predicted over measured, less 1


class Compute(Record):
    """Single kernels' timings, and the kernel model's constants as fitted to them."""

    sustained: StrictBool  # timed at the clocks of a long run, and not in short bursts
    generation: str
    datasheet: Datasheet | None = None  # the best rates that were seen, for a device that is not listed
    constants: dict[Precision, dict[str, Number]] = Field(default_factory=dict)
    launch_s: Seconds | None = None
    optimizer_s_per_parameter: dict[Optimizer, Seconds] = Field(default_factory=dict)
    timings: tuple[KernelTiming, ...] = ()


class Copy(Record):
    """A large copy in one direction. GPUs are named by their numbers."""

    source: Annotated[int, Field(strict=True, ge=0)] | Literal["pinned", "pageable"]
    target: Annotated[int, Field(strict=True, ge=0)] | Literal["pinned", "pageable"]
    bytes_per_s: Rate
    spread: Spread = 0.0
    p2p: StrictBool | None = None  # between GPUs: whether one can reach the other's memory


class Point(Record):
    size_bytes: Annotated[Number, Field(gt=0, le=1e15)]  # as nccl-tests counts it
    seconds: Seconds
    spread: Spread = 0.0
    cores: Annotated[Number, Field(ge=0)] | None = None  # that it kept busy, where the workers are CPUs


class Curve(Record):
    """One collective over all of these ranks, at one size or more."""

    transport: TransportName
    op: Collective
    nodes: Annotated[Count, Field(le=MOST_NODES)]
    ranks_per_node: Annotated[Count, Field(le=MOST_IN_A_NODE)]
    points: Annotated[tuple[Point, ...], Field(min_length=1)]

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @model_validator(mode="after")
    def _has_peers(self) -> "Curve":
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
    compute: Compute | None = None
    copies: tuple[Copy, ...] = ()
    curves: tuple[Curve, ...] = ()
    fan_in: FanIn | None = None

    @model_validator(mode="after")
    def _names_its_device(self) -> "Calibration":
        if self.compute and not self.device:
            raise ValueError("kernel timings need the device that they were taken on")
        if self.compute and self.device and (self.compute.generation == "cpu") != self.is_of_cpu:
            raise ValueError("device.listed_as and compute.generation disagree on whether it is a CPU")
        return self

    @property
    def is_of_cpu(self) -> bool:
        return self.device is not None and self.device.listed_as == "cpu"
