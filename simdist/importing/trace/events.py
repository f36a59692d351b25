"""A trace's events as spans of time, each tied to the span that caused it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import multimode
from typing import Any, Literal, NamedTuple

Role = Literal["operator", "label", "module", "launch", "kernel", "copy"]

MODULE_PREFIX = "nn.Module: "

# By category, whose names changed in 2022. ROCm uses CUDA's.
_ROLES: dict[str, Role] = {
    "cpu_op": "operator",
    "operator": "operator",
    "user_annotation": "label",
    "python_function": "module",
    "cuda_runtime": "launch",
    "cuda_driver": "launch",
    "runtime": "launch",
    "kernel": "kernel",
    "gpu_memcpy": "copy",
    "gpu_memset": "copy",
    "memcpy": "copy",
    "memset": "copy",
}
# Older traces file these among the operators.
_LABEL = re.compile(r"ProfilerStep#|Optimizer\.|enumerate\(DataLoader\)|DistributedDataParallel|nccl:|gloo:")
_ROUNDING_S = 2e-6
_LONGEST_US = 1e19
_VALUE_BYTES = {"double": 8, "long": 8, "float8": 1, "float": 4, "int": 4, "half": 2, "bfloat16": 2}


class TracedTensor(NamedTuple):
    shape: tuple[int, ...]
    type: str  # `float`, `half`, `bfloat16`, ...

    @classmethod
    def of(cls, shape: object, type_name: object) -> "TracedTensor | None":
        """The tensor of this shape and type, or None unless they describe one tensor of numbers."""
        name = str(type_name).lower().removeprefix("c10::")
        known = next((one for one in _VALUE_BYTES if name.startswith(one)), None)
        if not (known and isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape)):
            return None
        return cls(tuple(shape), known) if math.prod(shape) < 2**53 else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * _VALUE_BYTES[self.type]


@dataclass(eq=False, slots=True)
class TraceSpan:
    name: str
    role: Role
    process: str  # for the GPU's work, the device
    thread: str
    start_s: float
    end_s: float
    args: dict[str, Any]
    parent: "TraceSpan | None" = None  # the span around it; for the GPU's work, its launch

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s

    def lineage(self) -> Iterator["TraceSpan"]:
        """Itself, then each span around it."""
        span: TraceSpan | None = self
        while span:
            yield span
            span = span.parent

    def number(self, name: str) -> int | None:
        """The argument of this name, if it is a whole number from 0 up."""
        value = self.args.get(name)
        return value if type(value) is int and value >= 0 else None

    def input(self, index: int) -> TracedTensor | None:
        """The operator's input at `index`, or None unless shapes were recorded and it is a tensor."""
        shapes, types = self.args.get("Input Dims", self.args.get("Input dims")), self.args.get("Input type")
        if isinstance(shapes, list) and isinstance(types, list) and index < min(len(shapes), len(types)):
            return TracedTensor.of(shapes[index], types[index])
        return None


@dataclass(frozen=True)
class Trace:
    """One process. Both lists are in order of their start."""

    host: list[TraceSpan]
    device: list[TraceSpan]  # kernels and copies, on the busiest GPU
    devices_used: int
    header: dict[str, Any]  # what the file holds beside its events


def read_trace(events: Sequence[Any], header: dict[str, Any]) -> Trace:
    """The spans of the busiest process and GPU, nested and tied to launches. Bad events are skipped."""
    spans = sorted(_spans(events), key=lambda span: (span.start_s, -span.end_s))
    device = [span for span in spans if span.role in ("kernel", "copy")]
    host = [span for span in spans if span.role not in ("kernel", "copy")]
    process = multimode(span.process for span in host if span.role == "operator")[:1]
    host = [span for span in host if span.process in process]
    _nest(host)
    _tie_to_launches(device, host)
    used = [span.process for span in device if span.role == "kernel" and span.parent]
    busiest = multimode(used)[:1]
    return Trace(host, [span for span in device if span.process in busiest], len(set(used)), header)


def _spans(events: Sequence[Any]) -> Iterator[TraceSpan]:
    origin_us = None  # times since 1970 would leave too few digits for the sums
    for event in events:
        if not isinstance(event, dict) or event.get("ph") != "X":
            continue
        name, start_us, length_us = str(event.get("name")), event.get("ts"), event.get("dur")
        role = _ROLES.get(str(event.get("cat")).lower())
        if role is None or (role == "module" and not name.startswith(MODULE_PREFIX)):
            continue
        if not (isinstance(start_us, int | float) and isinstance(length_us, int | float)):
            continue
        if not (abs(start_us) < _LONGEST_US and 0 <= length_us < _LONGEST_US):
            continue
        origin_us = start_us if origin_us is None else origin_us
        start_s, args = (start_us - origin_us) / 1e6, event.get("args")
        yield TraceSpan(
            name=name,
            role="label" if role == "operator" and _LABEL.match(name) else role,
            process=str(event.get("pid")),
            thread=str(event.get("tid")),
            start_s=start_s,
            end_s=start_s + length_us / 1e6,
            args=args if isinstance(args, dict) else {},
        )


def _nest(host: Sequence[TraceSpan]) -> None:
    stacks: dict[str, list[TraceSpan]] = defaultdict(list)
    for span in host:
        stack = stacks[span.thread]
        # What outlasts the span around it runs in the background, or only seems to start inside it.
        while stack and stack[-1].end_s <= span.start_s + min(span.seconds / 2, _ROUNDING_S):
            stack.pop()
        span.parent = stack[-1] if stack else None
        if span.role != "launch" and (not stack or span.end_s <= stack[-1].end_s + _ROUNDING_S):
            stack.append(span)


def _tie_to_launches(device: Sequence[TraceSpan], host: Sequence[TraceSpan]) -> None:
    """Work that was launched before the recording began keeps no parent."""
    launches = {span.number("correlation"): span for span in host if span.role == "launch"}
    operators = {span.number("External id"): span for span in host if span.role == "operator"}
    threads = {span.thread for span in operators.values()}
    launches.pop(None, None)
    operators.pop(None, None)
    for work in device:
        launch = work.parent = launches.get(work.number("correlation"))
        # Some versions number the runtime's threads in their own way.
        if launch and launch.thread not in threads:
            launch.parent = operators.get(launch.number("External id") or launch.number("external id"))
