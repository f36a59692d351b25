"""Finds a stretch of a step after which all is as it was before, so that more of the same need not be run.

A main stream's ops are numbered by *turn*. More turns are taken only to lengthen the middle of each stream.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from simdist.engine.ops import MAIN, Compute, Message, Op, Transfer
from simdist.engine.timeline import ActorLog, Span, Timeline

ROUNDING = 1e-11  # of the step: times this close are the same


class Period(NamedTuple):
    """What starts in these `seconds` repeats what started in those before, so many `turns` on."""

    start_s: float
    seconds: float
    turns: int

    def among(self, spans: list[Span]) -> range:
        """The places of those of a stream's spans that start in it."""
        first = bisect_left(spans, self.start_s, key=attrgetter("start"))
        return range(first, bisect_left(spans, self.start_s + self.seconds, first, key=attrgetter("start")))


def find_period(timeline: Timeline, turns: int) -> Period | None:
    """A period of a lone step of so many turns. A critical path repeats too, and so does its blame."""
    slack_s = ROUNDING * timeline.end
    for period in _candidates(timeline, turns, slack_s):
        if all(_repeats(log, period, slack_s) for log in timeline.actors):
            return period
    return None


def repeated(timeline: Timeline, period: Period, times: int) -> Timeline:
    """As if the period ran so many more times. Its spans then count for that many, and are not copied."""
    more_s, busy_s = times * period.seconds, dict(timeline.link_busy_s)
    for log in timeline.actors:
        log.step_ends[0] += more_s
        runs = Counter[Message]()
        for spans in log.streams.values():
            for place in period.among(spans):
                spans[place].runs += times
                runs.update(_messages(spans[place].op))
        for message, count in runs.items():
            way = log.ways[message.channel]
            for link, share in way.shares.items():
                busy_s[link] += times * count * message.size_bytes * share / way.members
    return replace(timeline, end=timeline.end + more_s, link_busy_s=busy_s)


def _candidates(timeline: Timeline, turns: int, slack_s: float) -> Iterator[Period]:
    """From one run of a block on the critical path to another, before the last turn. The latest first."""
    first = timeline.actors[0].streams[MAIN]
    closing_s = next(span.start for span in first if span.op.turn == turns - 1)
    path = {
        (span.actor, span.op.block, span.op.turn): span
        for span in first[-1].causes()
        if isinstance(span.op, Compute) and span.op.turn is not None and span.start <= closing_s
    }
    marks = list(path)
    for back in range(len(marks).bit_length()):
        actor, block, turn = mark = marks[2**back - 1]
        for earlier in reversed(range((turn + 1) // 2, turn)):
            if span := path.get((actor, block, earlier)):
                yield Period(span.start - slack_s, path[mark].start - span.start, turn - earlier)


def _repeats(log: ActorLog, period: Period, slack_s: float) -> bool:
    """Whether each of an actor's streams did in the period just what it did in the one before."""

    def is_later(before_s: float, time_s: float) -> bool:
        return abs(time_s - before_s - period.seconds) <= slack_s

    def follows(before: Span, span: Span) -> bool:
        # Were its inputs not as far apart as its runs, a queue would be growing or shrinking.
        inputs = [[log.raised.get(signal) for signal in one.op.after] for one in (before, span)]
        return (
            is_later(before.start, span.start)
            and is_later(before.end, span.end)
            and _is_same_op(before.op, span.op, period.turns)
            and all(
                one and other and is_later(one.end, other.end) for one, other in zip(*inputs, strict=True)
            )
        )

    for spans in log.streams.values():
        places = period.among(spans)
        if count := len(places):
            compared = range(places.start - 1, places.stop)  # with the op that was under way as it began
            if places.start <= count or not all(follows(spans[at - count], spans[at]) for at in compared):
                return False
        elif places.start and spans[places.start - 1].end > period.start_s - period.seconds:
            return False
    main = log.streams[MAIN]
    places = period.among(main)
    in_turn = sum(span.op.turn == 1 for span in main)
    is_whole = sum(main[place].op.turn is not None for place in places) == period.turns * in_turn
    return is_whole and _host_is_steady(main, places, period.seconds)


def _is_same_op(before: Op, op: Op, turns: int) -> bool:
    is_its_turn = op.turn == (None if before.turn is None else before.turn + turns)
    return is_its_turn and len(before.after) == len(op.after) and _cost(before) == _cost(op)


def _host_is_steady(main: list[Span], places: range, seconds: float) -> bool:
    """A host that never waits for its device, or holds it up, gains on it. No later op may profit by that."""
    ops = [(span.op, span.stalled_s) for span in main[places.start :] if isinstance(span.op, Compute)]
    within = sum(isinstance(main[place].op, Compute) for place in places)
    if any(op.drains or stalled_s for op, stalled_s in ops[:within]):
        return True
    later = takewhile(lambda pair: not pair[0].drains, ops[within:])
    launch_s = sum(op.block.launch_s for op, _ in ops[:within])
    return launch_s <= seconds and not any(stalled_s for _, stalled_s in later)


def _cost(op: Op) -> object:
    return op.message if isinstance(op, Transfer) else (op.block.pieces, op.block.launch_s)


def _messages(op: Op) -> Iterator[Message]:
    return (
        iter([op.message]) if isinstance(op, Transfer) else filter(None, (p.message for p in op.block.pieces))
    )
