"""The live state of a simulation: actors, their groups, and each actor's plans for its blocks."""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import simpy

from simdist.engine.errors import SimulationError
from simdist.engine.network import Holder, Link, Route
from simdist.engine.ops import Block, Channel, Message, Op, Signal
from simdist.engine.timeline import ActorLog, Span


@dataclass(slots=True, eq=False)
class Meeting:
    """Members gathering for one message. The last to come carries it, and then tells the others."""

    done: simpy.Event
    present: int = 0


@dataclass(slots=True, eq=False)
class Group:
    route: Route
    delay_s: float
    members: list["Actor"] = field(default_factory=list)
    listeners: list["Actor"] = field(default_factory=list)
    meetings: dict[Hashable, Meeting] = field(default_factory=dict)
    sent_bytes: float = 0.0  # by transfers, in the first step

    def times(self, message: Message, op: Op) -> tuple[float, float]:
        """The message's latency, and its whole duration on free links."""
        latency_s = message.latency_s + message.trips * self.delay_s
        total_s = latency_s + message.size_bytes * self.route.seconds_per_byte
        if not 0 <= latency_s <= total_s < math.inf:
            raise SimulationError(f"{op.name!r} has a message that takes {total_s} s")
        return latency_s, total_s


@dataclass(slots=True, eq=False)
class Actor:
    index: int
    log: ActorLog
    paces: list[float]
    groups: dict[Channel, Group] = field(default_factory=dict)
    # By step: the span that raised each signal, or the event on which streams wait for it.
    signals: dict[int, dict[Signal, Span | simpy.Event]] = field(default_factory=lambda: defaultdict(dict))
    plans: dict[tuple[Block, float], "Plan"] = field(default_factory=dict)
    drags: list[float] = field(default_factory=list)
    working: Holder | None = None  # the main stream, while it counts on the present drag

    def raise_signal(self, signal: Signal, span: Span) -> None:
        signals = self.signals[span.step]
        awaited, signals[signal] = signals.get(signal), span
        if isinstance(awaited, simpy.Event):
            awaited.succeed(span)


class Plan:
    """A block's course on one actor if nothing gets in its way. Lists hold totals before each piece."""

    def __init__(self, block: Block, actor: Actor, pace: float, op: Op) -> None:
        _check_costs(op, pace, block.launch_s)
        self.work_s = [0.0]
        self.message_s = [0.0]
        self.sent_bytes: dict[Group, float] = {}
        self.beside_s = 0.0
        self.runs = 0  # in the first step
        for work_s, message, beside_s in block.pieces:
            _check_costs(op, work_s, beside_s)
            message_s = 0.0
            if message:
                group = actor.groups[message.channel]
                message_s = max(group.times(message, op)[1], beside_s * pace)
                self.sent_bytes[group] = self.sent_bytes.get(group, 0.0) + message.size_bytes
                self.beside_s += beside_s
            self.work_s.append(self.work_s[-1] + work_s)
            self.message_s.append(self.message_s[-1] + message_s)
        self.links: list[Link] = [link for group in self.sent_bytes for link in group.route.shares]
        self.needs_nobody = all(len(group.members) == 1 for group in self.sent_bytes)

    def locate(self, elapsed_s: float, stretch: float, among: range) -> tuple[int, float, float]:
        """Where a block stands after `elapsed_s`: its piece, all work done, and the time into the message."""
        after = among.start + bisect.bisect(among, elapsed_s, 1, key=lambda i: self.start_s(i, stretch))
        piece = after - 1
        into_message_s = elapsed_s - self.work_s[after] * stretch - self.message_s[piece]
        return piece, self.work_s[after] + min(into_message_s, 0.0) / stretch, max(into_message_s, 0.0)

    def start_s(self, piece: int, stretch: float) -> float:
        return self.work_s[piece] * stretch + self.message_s[piece]


def _check_costs(op: Op, *costs: float) -> None:
    for cost in costs:
        if not 0 <= cost < math.inf:
            raise SimulationError(f"{op.name!r} has a cost that is negative or not finite")
