"""What the GPU is asked to do, in the order of asking: operators, allocations, transfers, and who waits."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from simdist.models.capture_file import CapturedOperator, CapturedTransfer, Event, Phase
from simdist.models.footprint import Part

MAIN_STREAM = 0
_OPERATORS = -1  # stands in a clock, beside the transfers' queues, for the GPU's operators
_BLOCK_BYTES = 512  # the allocator hands out multiples of this

# What is known to have ended: how many operators, and each queue's latest transfer, counted from 1.
Clock = dict[int, int]


@dataclass(eq=False, slots=True)
class Storage:
    """Its part may become known long after it was allocated, as a gradient's does."""

    part: Part
    stream: int
    size_bytes: int = 0
    is_labelled: bool = False  # its part is known, and not only likely


class Resize(NamedTuple):
    """A storage is allocated, or freed if the size is 0."""

    storage: Storage
    size_bytes: int
    change_bytes: int


@dataclass
class RecordedStep:
    """Operators and transfers are numbered from the step's start."""

    live: dict[Storage, int]  # as it began
    log: list[Event | Resize] = field(default_factory=list)
    transfers: list[CapturedTransfer] = field(default_factory=list)
    operators: list[int] = field(default_factory=list)
    peak_bytes: int = 0
    resizes_so_far: int = 0  # at its end, since the process began

    def events(self) -> list[Event]:
        """With what was live at the start as its first allocations."""
        held: dict[Part, int] = defaultdict(int)
        for storage, size_bytes in self.live.items():
            held[storage.part] += size_bytes
        rest = ((one.storage.part, one.change_bytes) if isinstance(one, Resize) else one for one in self.log)
        return [*held.items(), *rest]


class Recorder:
    """Every stream's operators are put on the one that owns the GPU, since they all take its time.

    Only that stream's waits hold the GPU up. A transfer waits for whatever its own stream has waited for.
    """

    def __init__(self) -> None:
        self.operators: list[CapturedOperator] = []
        self.queues: dict[Hashable, int] = {}  # by a process group's name and ranks, or a copy's direction
        self.resizes: list[Resize] = []
        self.warnings: dict[str, None] = {}
        self.has_flash: bool | None = None  # see `CaptureFile`
        self.live: dict[Storage, int] = {}
        self.live_bytes, self.stream = 0, MAIN_STREAM
        self.phase: Phase = "forward"
        self.step = RecordedStep({})
        self._clocks: dict[int, Clock] = defaultdict(dict)
        self._operators_before = self._transfers_before = 0  # this step

    def warn(self, text: str) -> None:
        """Adds a sentence to the capture's warnings, once."""
        self.warnings[text] = None

    def number(self, operator: CapturedOperator) -> int:
        """Of an operator that is new."""
        self.operators.append(operator)
        return len(self.operators) - 1

    def enter(self, phase: Phase) -> None:
        """What follows belongs to this phase."""
        if phase != self.phase:
            self.phase = phase
            self.step.log.append((phase, 0))

    def run(self, operator: int, *, computes: bool) -> None:
        """A stream that `computes`, and not only copies, is as good as the main one."""
        if computes and self.stream != MAIN_STREAM:
            self.wait(MAIN_STREAM, self.clock(self.stream))
        self.step.log.append(("run", operator))
        self.step.operators.append(operator)
        for stream in {MAIN_STREAM, self.stream if computes else MAIN_STREAM}:
            self._clocks[stream][_OPERATORS] = self._operators_before + len(self.step.operators)

    def resize(self, storage: Storage, size_bytes: int) -> None:
        """Allocates, frees, or both."""
        size_bytes += -size_bytes % _BLOCK_BYTES
        if change_bytes := size_bytes - storage.size_bytes:
            storage.size_bytes, self.live_bytes = size_bytes, self.live_bytes + change_bytes
            self.resizes.append(resize := Resize(storage, size_bytes, change_bytes))
            self.step.log.append(resize)
            self.step.peak_bytes = max(self.step.peak_bytes, self.live_bytes)
            self.live[storage] = size_bytes
            if not size_bytes:
                del self.live[storage]

    def transfer(self, queue: Hashable, **facts: object) -> Clock:
        """Starts one after all that the current stream has done. Returns the clock of its end."""
        clock, number = self.clock(self.stream), self.queues.setdefault(queue, len(self.queues))
        after_operators = max(clock.get(_OPERATORS, 0) - self._operators_before, 0)
        after = tuple(self._of_this_step({key: count for key, count in clock.items() if key != number}))
        facts |= {"queue": number, "after_operators": after_operators, "after": after}
        self.step.transfers.append(CapturedTransfer.model_validate(facts))
        return clock | {number: self._transfers_before + len(self.step.transfers)}

    def clock(self, stream: int) -> Clock:
        """What the stream's next work comes after."""
        return dict(self._clocks[stream])

    def wait(self, stream: int, until: Clock) -> None:
        """Holds a stream's later work back."""
        clock = self._clocks[stream]
        news = {key: count for key, count in until.items() if count > clock.get(key, 0)}
        clock |= news
        if stream == MAIN_STREAM:
            self.step.log += [("wait", number) for number in self._of_this_step(news)]

    def synchronize(self, *until: Clock) -> None:
        """The host waits for these, or for everything."""
        for clock in until or list(self._clocks.values()):
            self.wait(MAIN_STREAM, clock)
        self.step.log.append(("sync", 0))

    def next_step(self) -> RecordedStep:
        """Returns the step that this ends."""
        ended, self.step = (
            self.step,
            RecordedStep(dict(self.live), [(self.phase, 0)], peak_bytes=self.live_bytes),
        )
        ended.resizes_so_far = len(self.resizes)
        self._operators_before += len(ended.operators)
        self._transfers_before += len(ended.transfers)
        return ended

    def _of_this_step(self, clock: Clock) -> list[int]:
        before = self._transfers_before
        return [count - before - 1 for key, count in clock.items() if key != _OPERATORS and count > before]
