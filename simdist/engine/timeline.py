"""What a simulation leaves behind, and how long it would have taken at other paces."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from simdist.engine.ops import (
    MAIN,
    NO_GROUP,
    Channel,
    Earlier,
    Floats,
    Message,
    Op,
    Signal,
    Transfer,
    Workload,
)


@dataclass(slots=True, eq=False)
class Span:
    """One run of an op. `trigger` is the span whose end let it start, so triggers chain into critical paths.

    Of a compute op's time, whatever the fields below do not account for went on its block's messages.
    """

    op: Op
    actor: int  # its index in `Timeline.actors`
    step: int
    start: float
    end: float
    trigger: "Span | None"
    work_s: float = 0.0  # at a pace of 1
    slow_s: float = 0.0  # more, from its own pace and from waiting for late members
    dragged_s: float = 0.0  # more, from transfers that ran beside it
    stalled_s: float = 0.0  # waiting for the host
    runs: int = 1  # that it stands for, where a period was counted and not run again

    def causes(self) -> Iterator["Span"]:
        """Itself, its trigger, that one's trigger, and so on."""
        span: Span | None = self
        while span:
            yield span
            span = span.trigger

    @property
    def messages_s(self) -> float:
        return self.end - self.start - self.work_s - self.slow_s - self.dragged_s - self.stalled_s


class Way(NamedTuple):
    """Where an actor's messages on one channel go."""

    delay_s: float  # of one trip
    shares: dict[int, float]  # by link: the share of its time that a byte per second takes, with all like it
    members: int  # the timeline's actors that each log every message

    def latency_s(self, message: Message) -> float:
        """What the message takes here before its first byte moves."""
        return message.latency_s + message.trips * self.delay_s

    def free_s(self, message: Message) -> float:
        """Its whole time, if no other message is in its way."""
        return self.latency_s(message) + message.size_bytes * max(self.shares.values(), default=0.0)


@dataclass
class ActorLog:
    """What one actor did, and with it the `count` actors of its class."""

    actor: int
    count: int
    program: int
    streams: dict[str, list[Span]] = field(default_factory=dict)
    step_ends: list[float] = field(default_factory=list)
    ways: dict[Channel, Way] = field(default_factory=dict)
    raised: dict[Signal, Span] = field(default_factory=dict)  # by whom, in the first step


@dataclass(frozen=True)
class Timeline:
    actors: list[ActorLog]
    end: float
    link_busy_s: dict[int, float]  # by the first link of each class: one step's bytes, over its capacity


def replayed_s(workload: Workload, timeline: Timeline, paces: Floats) -> Floats:
    """The step's length for each column of `paces`, whose rows are the timeline's actors.

    Every message takes as long as it did. The timeline has one step, and its actors meet only at the end.
    Periods that were counted and not run go at the pace of the busiest actor.
    """
    logs = timeline.actors
    streams = {
        (actor, name): deque(spans) for actor, log in enumerate(logs) for name, spans in log.streams.items()
    }
    change = paces - workload.pace[[log.actor for log in logs]]
    hearers = _hearers(workload, [log.actor for log in logs])
    free_s = dict.fromkeys(streams, np.zeros(paces.shape[1]))
    raised_s: dict[tuple[int, Signal], Floats] = {}
    waiting: dict[tuple[int, Signal], list[tuple[int, str]]] = defaultdict(list)
    ready = list(streams)
    while ready:
        actor, _ = stream = ready.pop()
        spans = streams[stream]
        while spans:
            op = spans[0].op
            awaited = [(actor, signal) for signal in op.after if not isinstance(signal, Earlier)]
            if missing := [signal for signal in awaited if signal not in raised_s]:
                waiting[missing[0]].append(stream)
                break
            start_s = reduce(np.maximum, map(raised_s.__getitem__, awaited), free_s[stream])
            free_s[stream] = start_s + _seconds(spans.popleft(), change[actor])
            heard_by = hearers.get((op.message.channel, actor), []) if isinstance(op, Transfer) else []
            for hearer in (actor, *heard_by) if op.signal is not None else ():
                raised_s[hearer, op.signal] = free_s[stream]
                ready += waiting.pop((hearer, op.signal), ())
    repeats_s = np.zeros(paces.shape)
    for actor, log in enumerate(logs):
        for span in (span for span in log.streams[MAIN] if span.runs > 1):
            repeats_s[actor] += (span.runs - 1) * _seconds(span, change[actor])
    return np.asarray(np.max(list(free_s.values()), axis=0) + repeats_s.max(axis=0))


def _seconds(span: Span, pace_change: Floats) -> Floats | float:
    """Work that the host held up gains nothing from a faster device, and has time to spare for a slower."""
    seconds = span.end - span.start
    if not span.work_s:
        return seconds
    return np.maximum(
        seconds - span.stalled_s + span.work_s * pace_change, seconds if span.stalled_s else 0.0
    )


def _hearers(workload: Workload, actors: list[int]) -> dict[tuple[Channel, int], list[int]]:
    """By channel and sender, who else gets its signals. Both are numbered as in `actors`."""
    hearers: dict[tuple[Channel, int], list[int]] = defaultdict(list)
    for named in workload.channels:
        channel = workload.stand_ins.get(named, named)
        if channel.listener_of is not None:
            sender_of = {group: sender for sender, group in enumerate(channel.member_of[actors].tolist())}
            for hearer, group in enumerate(channel.listener_of[actors].tolist()):
                if group != NO_GROUP:
                    hearers[named, sender_of[group]].append(hearer)
    return hearers
