"""Where a GPU's step goes. Its idle time is blamed on what the critical path was doing meanwhile."""

import bisect
from collections.abc import Iterator
from itertools import takewhile
from typing import Literal

from simdist.engine.ops import MAIN, Compute
from simdist.engine.timeline import ActorLog, Span, Timeline
from simdist.prediction.bottleneck import CAUSE_NAMES

# In its own ops: working, slow, dragged by traffic, waiting for launches, or in a layer's messages.
Manner = Literal["work", "slow", "drag", "launch", "messages", "idle"]
Charge = tuple[str, float, Manner, Span | None]  # a cause, its seconds, and the span that is to blame


class CriticalPath:
    """The spans that lead up to `last`, each of which let the next one start."""

    def __init__(self, last: Span, since: float) -> None:
        causes = takewhile(lambda span: span.end > since, last.causes())
        self.spans = [span for span in causes if span.end > span.start][::-1]
        self._ends = [span.end for span in self.spans]

    def during(self, start: float, end: float) -> Iterator[tuple[Span | None, float]]:
        """What held the step up meanwhile, and for how long. None stands for a rank that had not started."""
        for index in range(bisect.bisect(self._ends, start), len(self.spans)):
            span = self.spans[index]
            if span.start >= end:
                break
            if span.start > start:
                yield None, span.start - start
            yield span, min(span.end, end) - max(span.start, start)
            start = span.end
        if start < end:
            yield None, end - start


class Ledger:
    """Accounts for all of an actor's time in one timeline."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._paths: dict[tuple[Span, float], CriticalPath] = {}

    def seconds_by_cause(self, log: ActorLog, steps: range) -> dict[str, float]:
        """An actor's time in these steps, summed for each cause."""
        parts = dict.fromkeys(CAUSE_NAMES, 0.0)
        for cause, seconds, _, _ in self.charges(log, steps):
            parts[cause] += seconds
        return parts

    def charges(self, log: ActorLog, steps: range) -> Iterator[Charge]:
        """Every stretch of an actor's time in these steps, once, with what is to blame for it."""
        since = log.step_ends[steps.start - 1] if steps.start else 0.0
        spans = [span for span in log.streams[MAIN] if span.step in steps]
        path, for_stages = self._path(spans[-1], since), list[tuple[Span, float]]()
        for start, end, runs in _idle(spans, since):
            for span, once_s in path.during(start, end):
                seconds = once_s * runs
                if span is None:
                    yield "straggler", seconds, "idle", None
                elif not isinstance(span.op, Compute) or span.op.cause == "gradient_sync":
                    yield span.op.cause, seconds, "idle", span
                elif self.timeline.actors[span.actor].program == log.program:
                    yield "straggler", seconds, "idle", span
                else:
                    for_stages.append((span, seconds))
        yield from _own(spans)
        if for_stages:
            yield from _bubble_or_straggler(for_stages, spans, path)

    def _path(self, last: Span, since: float) -> CriticalPath:
        """All who end at one barrier share a path."""
        while last.end == last.start and last.trigger:
            last = last.trigger
        if (last, since) not in self._paths:
            self._paths[last, since] = CriticalPath(last, since)
        return self._paths[last, since]


def _idle(spans: list[Span], since: float) -> Iterator[tuple[float, float, int]]:
    for span in spans:
        if isinstance(span.op, Compute):
            if span.start > since:
                yield since, span.start, span.runs
            since = span.end
    if spans[-1].end > since:
        yield since, spans[-1].end, 1


def _own(spans: list[Span]) -> Iterator[Charge]:
    for span in spans:
        op, runs = span.op, span.runs
        if not isinstance(op, Compute):
            continue
        if span.work_s:
            yield op.cause, span.work_s * runs, "work", span
        if span.slow_s:
            yield "straggler", span.slow_s * runs, "slow", span
        if span.dragged_s:
            yield "gradient_sync", span.dragged_s * runs, "drag", span
        if span.stalled_s:
            yield "host", span.stalled_s * runs, "launch", span
        if len(op.block.pieces) > 1:
            yield "model_traffic", span.messages_s * runs, "messages", span


def _bubble_or_straggler(
    waits: list[tuple[Span, float]], own: list[Span], path: CriticalPath
) -> Iterator[Charge]:
    """Waiting for other stages is a bubble, but for what they add by being slower than this GPU."""
    own_work_s, waited_s = sum(span.work_s * span.runs for span in own), sum(seconds for _, seconds in waits)
    slowness = sum(span.slow_s * span.runs for span in own) / own_work_s if own_work_s else 0.0
    excess_s = [(span.slow_s - slowness * span.work_s) * span.runs for span in path.spans]
    late_s = min(max(sum(excess_s), 0.0), waited_s)
    if late_s:
        yield "straggler", late_s, "idle", path.spans[excess_s.index(max(excess_s))]
    for span, seconds in waits:
        yield "bubble", seconds * (1 - late_s / waited_s), "idle", span
