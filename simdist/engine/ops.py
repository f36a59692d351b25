"""What the engine runs: actors, each with a program of ops on streams, joined by channels."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

NO_GROUP = -1
MAIN = "compute"  # the stream that owns the device; an actor's step ends when this stream's does

Signal = Hashable  # raised by one op and awaited by others, within one actor and one step


@dataclass(frozen=True, slots=True)
class Earlier:
    """A signal of `steps` steps ago. It counts as raised if there was no such step."""

    signal: Signal
    steps: int = 1


class Loads(NamedTuple):
    """For each byte that `group[i]` sends, `weight[i]` bytes cross `link[i]`."""

    group: Ints
    link: Ints
    weight: Floats


@dataclass(frozen=True, eq=False)
class Channel:
    """Disjoint groups of actors, each with the links that its messages cross.

    A group's message starts when all its members have reached it, and moves as one flow. Listeners take
    no part, but get its signal.
    """

    name: str
    member_of: Ints  # by actor: its group, or NO_GROUP
    delay_s: Floats  # by group: the time on the wire of one trip
    loads: Loads
    listener_of: Ints | None = None


class Message(NamedTuple):
    """It takes `latency_s`, then `trips` times its group's delay, and then its bytes flow."""

    channel: Channel
    size_bytes: float = 0.0
    latency_s: float = 0.0
    trips: float = 0.0


class Piece(NamedTuple):
    """Work on the device, and then perhaps a message, during which `beside_s` more work gets done."""

    work_s: float
    message: Message | None = None
    beside_s: float = 0.0


@dataclass(frozen=True, eq=False)
class Block:
    """Pieces that run back to back. The block cannot end before the host has spent `launch_s` on it."""

    pieces: tuple[Piece, ...]
    launch_s: float = 0.0


@dataclass(slots=True)
class Compute:
    """A block on the main stream. Unless the op `drains` the device first, the host may be ahead."""

    name: str
    cause: str
    block: Block
    after: Sequence[Signal] = ()
    signal: Signal = None
    drains: bool = False
    turn: int | None = None  # which time round, where a program does the same again and again


@dataclass(slots=True)
class Transfer:
    """A message on any stream. While it is under way, its members' work takes `1 + drag` times as long."""

    name: str
    cause: str
    message: Message
    after: Sequence[Signal] = ()
    signal: Signal = None
    drag: float = 0.0
    turn: ClassVar[None] = None


Op = Compute | Transfer
Program = Mapping[str, Sequence[Op]]  # one step's ops, in order, by stream


@dataclass(frozen=True)
class Workload:
    """Everything that a simulation needs."""

    programs: Sequence[Program]
    program_of: Ints  # by actor
    pace: Floats  # by actor and step (repeating): what its work's duration is multiplied by
    channels: Sequence[Channel]
    capacity: Floats  # by link, in bytes per second
    start_s: Floats  # by actor
    steps: int = 1  # the run ends when every actor has done this many
    max_steps: int = 1  # the most that a fast actor does meanwhile
    counts: Ints | None = None  # by actor: how many like it, on links of their own, it stands for
    stand_ins: Mapping[Channel, Channel] = field(default_factory=dict)  # for channels that the ops name
