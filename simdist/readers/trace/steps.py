"""Cuts a trace into training steps, and finds their pace."""

import itertools
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_high

from simdist.readers.trace.events import Span, Trace

Window = tuple[float, float]

_NODE = re.compile(r"autograd::engine::evaluate_function|torch::autograd::|\w+Backward\d*$")
_LEAST_SHARE_OF_WORK = 0.5  # below it, a step is a stub that the end of the recording left
_ALIKE = 1.1


@dataclass(frozen=True)
class Step:
    """What the host did in one window of time, and the GPU's work that it launched then."""

    window: Window
    host: Sequence[Span]
    device: Sequence[Span]
    previous_finish_s: float | None = None  # None where the step before it was not recorded

    @cached_property
    def finish_s(self) -> float:
        return max((work.end_s for work in self.device), default=self.window[1])

    @property
    def host_s(self) -> float:
        return self.window[1] - self.window[0]

    @cached_property
    def extent(self) -> Window:
        """By the GPU's clock, since the host may be steps ahead of it."""
        if self.previous_finish_s is not None:
            return min(self.previous_finish_s, self.finish_s), self.finish_s
        began_s = min((work.start_s for work in self.device), default=self.window[0])
        return min(began_s, self.finish_s - self.host_s), self.finish_s

    @property
    def seconds(self) -> float:
        return self.extent[1] - self.extent[0]

    @cached_property
    def passes(self) -> list[list[Span]]:
        """Autograd's nodes in each backward pass. A pass runs from the newest node to the oldest."""
        passes: list[list[Span]] = []
        newest = -1
        for node in filter(_is_outer_node, self.host):
            number = node.number("Sequence number") or 0
            if number > newest:
                passes.append([])
                newest = number
            passes[-1].append(node)
        return passes


def is_node(span: Span) -> bool:
    return span.role == "operator" and bool(_NODE.match(span.name))


def is_update(span: Span) -> bool:
    return span.name.startswith("Optimizer.step")


def find_steps(trace: Trace) -> list[Step]:
    """By the profiler's markers, unless the optimizer shows that they are not one to a step."""
    marked = _steps(trace, _marked_windows(trace.host))
    update_ends = list(_update_ends(trace.host))
    updated = _steps(trace, itertools.pairwise(update_ends))
    counts = [len(step.host) for step in updated]
    accumulates = len(update_ends) < 0.75 * len(marked)
    # Updates that differ from each other, as a GAN's do, belong to one step.
    repeats = len(update_ends) >= 2 * len(marked) and max(counts, default=0) <= _ALIKE * min(
        counts, default=0
    )
    return updated if updated and (accumulates or repeats or not marked) else marked


def past_warm_up(steps: Sequence[Step]) -> Sequence[Step]:
    """The first step pays for starting the profiler, and finds the GPU's queue in an unknown state."""
    return [step for step in steps if step.previous_finish_s is not None] or steps


def _is_outer_node(span: Span) -> bool:
    return is_node(span) and not (span.parent and any(map(is_node, span.parent.lineage())))


def _marked_windows(host: Sequence[Span]) -> list[Window]:
    longest_last = sorted((s for s in host if s.name.startswith("ProfilerStep#")), key=lambda s: s.seconds)
    return sorted({span.name: (span.start_s, span.end_s) for span in longest_last}.values())


def _update_ends(host: Sequence[Span]) -> Iterator[float]:
    """Optimizers that run with no backward pass between them make one update."""
    for updates, spans in itertools.groupby((s for s in host if is_update(s) or is_node(s)), is_update):
        if updates:
            yield max(span.end_s for span in spans)


def _steps(trace: Trace, windows: Iterable[Window]) -> list[Step]:
    launched = sorted((work for work in trace.device if work.parent), key=_launch_s)
    host_starts, launch_starts = [span.start_s for span in trace.host], list(map(_launch_s, launched))
    steps = [
        Step(window, _within(window, trace.host, host_starts), _within(window, launched, launch_starts))
        for window in windows
    ]
    sizes = [len(step.device if launched else step.host) for step in steps]
    least = max(_LEAST_SHARE_OF_WORK * median_high(sizes or [0]), 1)
    steps = [step for step, size in zip(steps, sizes, strict=True) if size >= least and step.host_s > 0]
    return steps[:1] + [
        replace(step, previous_finish_s=before.finish_s) if _follows(step, before) else step
        for before, step in itertools.pairwise(steps)
    ]


def _follows(step: Step, before: Step) -> bool:
    return step.window[0] - before.window[1] < step.host_s / 2


def _within(window: Window, spans: Sequence[Span], starts_s: Sequence[float]) -> Sequence[Span]:
    return spans[bisect_left(starts_s, window[0]) : bisect_left(starts_s, window[1])]


def _launch_s(work: Span) -> float:
    return (work.parent or work).start_s
