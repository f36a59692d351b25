"""What a simulation leaves behind."""

from dataclasses import dataclass, field
from typing import NamedTuple

from simdist.engine.ops import Channel, Message, Op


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

    @property
    def messages_s(self) -> float:
        return self.end - self.start - self.work_s - self.slow_s - self.dragged_s - self.stalled_s


class Way(NamedTuple):
    """Where an actor's messages on one channel go."""

    delay_s: float  # of one trip
    shares: dict[int, float]  # by link: the share of its time that a byte per second takes, with all like it

    def latency_s(self, message: Message) -> float:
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


@dataclass(frozen=True)
class Timeline:
    actors: list[ActorLog]
    end: float
    link_busy_s: dict[int, float]  # by the first link of each class: one step's bytes, over its capacity
