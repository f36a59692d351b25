"""The chain of ops that a step's end waited for."""

import bisect
from collections.abc import Iterator

from simdist.engine.timeline import Span


class CriticalPath:
    """The spans that lead up to `last`, each of which let the next one start."""

    def __init__(self, last: Span, since: float) -> None:
        self.spans: list[Span] = []
        span: Span | None = last
        while span and span.end > since:
            if span.end > span.start:
                self.spans.append(span)
            span = span.trigger
        self.spans.reverse()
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
