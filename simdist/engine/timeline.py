"""What a simulation leaves behind."""

from dataclasses import dataclass, field

from simdist.engine.ops import Op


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


@dataclass
class ActorLog:
    """What one actor did, and with it the `count` actors of its class."""

    actor: int
    count: int
    program: int
    streams: dict[str, list[Span]] = field(default_factory=dict)
    step_ends: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Timeline:
    actors: list[ActorLog]
    end: float
    link_busy_s: dict[int, float]  # by the first link of each class: one step's bytes, over its capacity
