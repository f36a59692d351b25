"""The file that `simdist capture` writes: one steady step of rank 0, as facts. It is gzipped JSON."""

import gzip
import hashlib
from collections import Counter
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)

from simdist.errors import refusal
from simdist.files.text import open_source
from simdist.files.versions import CAPTURE
from simdist.models.footprint import PARTS, Part
from simdist.models.kernels import Kernel, kernels_from, kernels_to_json
from simdist.scenario.schema import Collective, Count, Optimizer, Precision

KEY = "model.capture"

Phase = Literal["forward", "recompute", "backward", "update"]
PHASES: tuple[Phase, ...] = get_args(Phase)
Bytes = Annotated[int, Field(ge=0, le=10**18)]
Index = Annotated[int, Field(ge=0)]

# In program order: a phase begins; the GPU runs an operator, or waits for a transfer; the host waits for the
# GPU; or so many bytes of a part are allocated, or freed if negative.
Event = tuple[Literal["run", "wait", "sync"] | Phase | Part, Annotated[int, Field(ge=-(10**18), le=10**18)]]


class _Facts(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class CapturedOperator(_Facts):
    """One of PyTorch's operators, with these operands."""

    name: str
    operands: tuple[tuple[str, tuple[int, ...]], ...]  # each one's type and shape
    precision: Precision
    channels_last: bool = False
    kernels: tuple[Kernel, ...]
    doubt: str = ""  # what it is, if its kernels are only an estimate
    call: str = ""  # its overload and arguments as JSON, from which it can be run again; without any data

    @property
    def digest(self) -> str:
        """Names the call in a calibration file."""
        return hashlib.sha256(f"{self.name} {self.precision} {self.call}".encode()).hexdigest()[:16]

    @field_validator("kernels", mode="plain")
    @classmethod
    def _read_kernels(cls, value: object) -> tuple[Kernel, ...]:
        return value if isinstance(value, tuple) else kernels_from(value)

    @field_serializer("kernels")
    def _write_kernels(self, kernels: tuple[Kernel, ...]) -> object:
        return kernels_to_json(kernels)

    @model_serializer(mode="wrap")
    def _without_empty_call(self, write: SerializerFunctionWrapHandler) -> object:
        return {key: value for key, value in write(self).items() if key != "call" or value}


class CapturedTransfer(_Facts):
    """A collective, sized as nccl-tests sizes it, or a copy. Those of one `queue` take turns."""

    op: Collective | Literal["to_host", "from_host"]
    size_bytes: Bytes
    queue: Index  # for a collective, its group
    cause: Literal["gradient_sync", "model_traffic", "input"]
    after_operators: Index  # it starts once the GPU has run so many of the step's
    after: tuple[Index, ...] = ()  # and these earlier transfers have ended

    @property
    def is_copy(self) -> bool:
        return self.op in ("to_host", "from_host")


class CaptureFile(_Facts):
    """`groups` lists the ranks of each process group that rank 0 used."""

    capture_version: int = CAPTURE.version
    command: tuple[str, ...]
    torch_version: str
    gpus: Count
    gpus_per_node: Count
    lockstep: Count  # ranks that work on the same samples
    resizable_from: Count | None = None  # the fewest GPUs, if captures with other numbers of replicas agreed
    has_flash: bool | None = (
        None  # whether its card had flash attention, if that changed what attention holds
    )
    parameters: Bytes
    trained_parameters: Bytes
    optimizer: Optimizer
    micro_batch: Count
    accumulation: Count
    seq_len: Count | None
    reserved_bytes: Bytes  # by the caching allocator, on a card without limit
    least_reserved_bytes: Bytes  # on the smallest card that it gets by with
    warnings: tuple[str, ...] = ()
    groups: tuple[tuple[Index, ...], ...]
    operators: tuple[CapturedOperator, ...]
    transfers: tuple[CapturedTransfer, ...]
    events: tuple[Event, ...]

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        limits = {"run": len(self.operators), "wait": len(self.transfers)}
        runs = sum(kind == "run" for kind, _ in self.events)
        faults = {
            "an event names no operator or transfer": any(
                kind in limits and not 0 <= number < limits[kind] for kind, number in self.events
            ),
            "it runs no operator": not runs,
            "a transfer follows one that comes later": any(
                one.after_operators > runs or any(other >= index for other in one.after)
                for index, one in enumerate(self.transfers)
            ),
            "a collective has no group": any(
                one.queue >= len(self.groups) for one in self.transfers if not one.is_copy
            ),
            "a group's ranks do not tile the job": not all(tiles(one, self.gpus) for one in self.groups),
            "its replicas do not divide its GPUs": self.gpus % self.lockstep,
        }
        if (
            fault := next((fault for fault, applies in faults.items() if applies), None)
            or self._order_fault()
        ):
            raise ValueError(fault)
        return self

    def _order_fault(self) -> str | None:
        runs = 0
        for kind, number in self.events:
            runs += kind == "run"
            if kind == "wait" and self.transfers[number].after_operators > runs:
                return "the GPU waits for a transfer that has not begun"
        if not any(one.kernels for one in self.operators):
            return "no operator has a kernel"
        return None if 0 < self.peak_bytes <= self.least_reserved_bytes else "its memory does not add up"

    def runs(self) -> list[tuple[CapturedOperator, int]]:
        """Each operator, with how often the step runs it."""
        counts = Counter(number for kind, number in self.events if kind == "run")
        return [(self.operators[number], count) for number, count in counts.items()]

    @property
    def peak_bytes(self) -> int:
        return max(accumulate((size for kind, size in self.events if kind in PARTS), initial=0))

    def is_among_replicas(self, transfer: CapturedTransfer) -> bool:
        """Whether it is a collective whose group would grow with the number of replicas."""
        return not transfer.is_copy and self.spans_job(transfer.queue)

    @property
    def replica_gpus(self) -> int:
        """Those of one replica: the widest spacing of a group that spans the job."""
        spacings = (ranks[1] for queue, ranks in enumerate(self.groups) if self.spans_job(queue))
        return max(spacings, default=self.gpus)

    def spans_job(self, queue: int) -> bool:
        """Whether this group would grow with the number of replicas."""
        return len(self.groups[queue]) * self.groups[queue][1] == self.gpus

    def to_bytes(self) -> bytes:
        """The file's content, which is the same for the same facts."""
        return gzip.compress(self.model_dump_json().encode(), mtime=0)


def tiles(ranks: tuple[int, ...], gpus: int) -> bool:
    """Whether a group starts at rank 0 and is evenly spaced, so that like groups cover the job."""
    if len(ranks) < 2 or not ranks[1]:
        return False
    span = len(ranks) * ranks[1]
    return ranks == tuple(range(0, span, ranks[1])) and gpus % span == 0


def read_capture_file(path: Path) -> CaptureFile:
    """Raises `ScenarioError` for a file that is no capture, is damaged, or is of a later version."""
    file = open_source(path)
    if not isinstance(file.json, dict) or CAPTURE.key not in file.json:
        raise file.refusal("not a file that `simdist capture` wrote")
    try:
        CAPTURE.check(file.json[CAPTURE.key])
        return CaptureFile.model_validate(file.json)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][:3]))
        raise refusal(path, f"it is damaged: {where}{': ' * bool(where)}{first['msg']}") from None
    except ValueError as error:
        raise refusal(path, str(error)) from None
