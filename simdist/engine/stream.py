"""The live simulation: one SimPy process for each stream, with an event only where something waits."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import simpy

from simdist.engine.network import Holder, LiveLink, Route, are_free
from simdist.engine.ops import Block, Channel, Compute, Earlier, Message, Op, Signal, Transfer
from simdist.engine.timeline import ActorLog, Span
from simdist.errors import SimulationError

T = TypeVar("T")
Process = Generator[simpy.Event, Any, T]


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
    raised: dict[int, dict[Signal, Span]] = field(default_factory=lambda: defaultdict(dict))  # by step
    awaited: dict[int, dict[Signal, simpy.Event]] = field(default_factory=lambda: defaultdict(dict))
    plans: dict[tuple[Block, float], "BlockCourse"] = field(default_factory=dict)
    drags: list[float] = field(default_factory=list)
    working: Holder | None = None  # the main stream, while it counts on the present drag

    def raise_signal(self, signal: Signal, span: Span) -> None:
        """Records that `span` raised a signal in its step, and wakes the streams that wait for it."""
        self.raised[span.step][signal] = span
        if event := self.awaited[span.step].pop(signal, None):
            event.succeed(span)


class BlockCourse:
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
        self.links: list[LiveLink] = [link for group in self.sent_bytes for link in group.route.shares]
        self.needs_nobody = all(len(group.members) == 1 for group in self.sent_bytes)

    def locate(self, elapsed_s: float, stretch: float, among: range) -> tuple[int, float, float]:
        """Where a block stands after `elapsed_s`: its piece, all work done, and the time into the message."""
        after = among.start + bisect.bisect(among, elapsed_s, 1, key=lambda i: self.start_s(i, stretch))
        piece = after - 1
        into_message_s = elapsed_s - self.work_s[after] * stretch - self.message_s[piece]
        return piece, self.work_s[after] + min(into_message_s, 0.0) / stretch, max(into_message_s, 0.0)

    def start_s(self, piece: int, stretch: float) -> float:
        """When a piece begins, from the block's start, if work takes `stretch` times as long."""
        return self.work_s[piece] * stretch + self.message_s[piece]


def _check_costs(op: Op, *costs: float) -> None:
    for cost in costs:
        if not 0 <= cost < math.inf:
            raise SimulationError(f"{op.name!r} has a cost that is negative or not finite")


# A stream *coasts* when it can: it takes hold of the free links that it needs, and sleeps through a whole
# block or message on one timer. Whoever then needs one of those links, or changes the device's speed,
# disturbs it, and it carries on from the point that it had reached. Coasting therefore changes no result.


class Stream:
    """Runs one actor's ops for one stream, in order."""

    def __init__(self, env: simpy.Environment, actor: Actor, name: str, *, coast: bool) -> None:
        self.env, self.actor, self.name = env, actor, name
        self.spans: list[Span] = actor.log.streams.setdefault(name, [])
        self.op: Op | None = None  # the one in hand
        self._may_coast = coast
        self._held: Collection[LiveLink] = ()
        self._alarm: simpy.Event | None = None  # ends the sleep that it is in
        self._asleep_since = 0.0
        self._messages: Counter[Channel] = Counter()
        self._launched_until = 0.0
        self._last: Span | None = None

    def run_step(self, ops: Sequence[Op], step: int) -> Process[None]:
        """The SimPy process that runs one step's ops in order, and logs a span for each."""
        env, actor, raised = self.env, self.actor, self.actor.raised[step]
        self._launched_until = now = env.now
        pace = actor.paces[step % len(actor.paces)]
        for op in ops:
            self.op, trigger = op, self._last
            for signal in op.after:
                if signal not in raised and (event := self._unless_raised(signal, step)):
                    trigger = yield event
                    now = env.now
            span = Span(op, actor.index, step, now, 0.0, trigger)
            if isinstance(op, Compute):
                yield from self._compute(op, span, pace)
            else:
                yield from self._transfer(op, span)
            span.end = now = env.now
            self.spans.append(span)
            self._last = span
            if op.signal is not None:
                actor.raise_signal(op.signal, span)
        self.op = None

    def close(self) -> None:
        """Lets go of its actor and its spans. Nothing may run it after this."""
        del self.actor, self.spans, self._last

    def disturb(self) -> None:
        """Wakes the stream now, in place of its alarm."""
        if alarm := self._alarm:
            self._let_go(alarm)
            early = self.env.event()
            early.callbacks, alarm.callbacks = alarm.callbacks[1:], []
            early.succeed(self.env.now - self._asleep_since)

    def _unless_raised(self, signal: Signal, step: int) -> simpy.Event | None:
        if isinstance(signal, Earlier):
            step, signal = step - signal.steps, signal.signal
            if step < 0 or signal in self.actor.raised[step]:
                return None
        awaited = self.actor.awaited[step]
        if (event := awaited.get(signal)) is None:
            event = awaited[signal] = simpy.Event(self.env)
        return event

    def _compute(self, op: Compute, span: Span, pace: float) -> Process[None]:
        env, actor, block = self.env, self.actor, op.block
        plan = actor.plans.get((block, pace))
        if plan is None:
            plan = actor.plans[block, pace] = BlockCourse(block, actor, pace, op)
        plan.runs += span.step == 0
        span.work_s = plan.work_s[-1] + plan.beside_s
        span.slow_s = span.work_s * (pace - 1)
        piece, pieces, done_s = 0, len(block.pieces), 0.0
        while piece < pieces:
            stretch = pace * (1 + max(actor.drags)) if actor.drags else pace
            before_s, into_message_s = done_s, 0.0
            coasts = self._may_coast and plan.needs_nobody and are_free(plan.links)
            offset_s = done_s * stretch + plan.message_s[piece]
            if coasts:
                left_s = plan.start_s(pieces, stretch) - offset_s
            else:
                left_s = (plan.work_s[piece + 1] - done_s) * stretch
            actor.working = self
            cut_after_s = (yield self._sleep(left_s, plan.links if coasts else ())) if left_s > 0 else None
            actor.working = None
            if cut_after_s is None:
                piece, done_s = (pieces, plan.work_s[-1]) if coasts else (piece, plan.work_s[piece + 1])
            else:
                slept_through = range(piece, pieces if coasts else piece + 1)
                piece, done_s, into_message_s = plan.locate(offset_s + cut_after_s, stretch, slept_through)
            span.dragged_s += (done_s - before_s) * (stretch - pace)
            if piece < pieces and done_s >= plan.work_s[piece + 1]:
                _, message, beside_s = block.pieces[piece]
                if message:
                    yield from self._inner_message(op, span, message, beside_s * pace, into_message_s)
                piece += 1
        self._launched_until = (span.start if op.drains else self._launched_until) + block.launch_s
        if self._launched_until > env.now:
            span.stalled_s = self._launched_until - env.now
            yield env.timeout(span.stalled_s)

    def _inner_message(
        self, op: Op, span: Span, message: Message, beside_s: float, elapsed_s: float
    ) -> Process[None]:
        env, group = self.env, self.actor.groups[message.channel]
        came_at = start = env.now
        meeting = self._join(group, message.channel) if len(group.members) > 1 else None
        if meeting and meeting.present < len(group.members):
            start, _ = yield meeting.done
        else:
            yield from self._carry(group, message, op, elapsed_s)
            if meeting:
                meeting.done.succeed((start, None))
        span.slow_s += start - came_at
        if (left_s := start - elapsed_s + beside_s - env.now) > 0:
            yield env.timeout(left_s)

    def _transfer(self, op: Transfer, span: Span) -> Process[None]:
        group = self.actor.groups[op.message.channel]
        meeting = self._join(group, op.message.channel) if len(group.members) > 1 else None
        if meeting and meeting.present < len(group.members):
            span.start, span.trigger = yield meeting.done
            return
        if op.drag:
            _check_costs(op, op.drag)
            for drags in _changing_speed(group):
                drags.append(op.drag)
        yield from self._carry(group, op.message, op, 0.0)
        if op.drag:
            for drags in _changing_speed(group):
                drags.remove(op.drag)
        if span.step == 0:
            group.sent_bytes += op.message.size_bytes
        for listener in group.listeners:
            listener.raise_signal(op.signal, span)
        if meeting:
            meeting.done.succeed((span.start, span.trigger))

    def _join(self, group: Group, channel: Channel) -> Meeting:
        """Members meet for the n-th message of like-named streams."""
        self._messages[channel] += 1
        key = self.name, self._messages[channel]
        meeting = group.meetings.get(key)
        if meeting is None:
            meeting = group.meetings[key] = Meeting(self.env.event())
        meeting.present += 1
        if meeting.present == len(group.members):
            del group.meetings[key]
        return meeting

    def _carry(self, group: Group, message: Message, op: Op, elapsed_s: float) -> Process[None]:
        """Moves a message that has had free links for `elapsed_s` already."""
        route = group.route
        latency_s, total_s = group.times(message, op)
        if total_s > latency_s and total_s > elapsed_s and are_free(route.shares):
            cut_after_s = yield self._sleep(total_s - elapsed_s, route.shares)
            if cut_after_s is None:
                return
            elapsed_s += cut_after_s
        if elapsed_s < latency_s:
            yield simpy.Timeout(self.env, latency_s - elapsed_s)
            elapsed_s = latency_s
        if route.pool and total_s > elapsed_s:
            yield route.pool.carry(route, (total_s - elapsed_s) / route.seconds_per_byte)

    def _sleep(self, seconds: float, links: Collection[LiveLink]) -> simpy.Event:
        """Holds `links` for a while. Yielding it gives how long that lasted if it was disturbed."""
        for link in links:
            link.holder = self
        self._held, self._asleep_since = links, self.env.now
        self._alarm = simpy.Timeout(self.env, seconds)
        self._alarm.callbacks.append(self._let_go)
        return self._alarm

    def _let_go(self, _: simpy.Event) -> None:
        for link in self._held:
            link.holder = None
        self._alarm = None


def _changing_speed(group: Group) -> Iterator[list[float]]:
    for member in group.members:
        if member.working:
            member.working.disturb()
        yield member.drags
