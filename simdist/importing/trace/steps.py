"""Cuts a trace into training steps, and finds their pace and where their time goes."""

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, median, median_high

from simdist.importing.trace.events import Trace, TraceSpan

Window = tuple[float, float]

# Where two overlap, the time goes to the earlier.
PHASES = ("forward", "backward", "optimizer", "communication", "input")
STALL_SHARE = 0.1  # of a step

_NODE = re.compile(r"autograd::engine::evaluate_function|torch::autograd::|\w+Backward\d*$")
_LEAST_SHARE_OF_WORK = 0.5  # below it, a step is a stub that the end of the recording left
_ALIKE = 1.1
_COMMUNICATION = re.compile(r"(void )?(nccl|rccl|msccl)|gloo:", re.IGNORECASE)


@dataclass(frozen=True)
class Step:
    """What the host did in one window of time, and the GPU's work that it launched then."""

    window: Window
    host: Sequence[TraceSpan]
    device: Sequence[TraceSpan]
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
    def passes(self) -> list[list[TraceSpan]]:
        """Autograd's nodes in each backward pass. A pass runs from the newest node to the oldest."""
        passes: list[list[TraceSpan]] = []
        newest = -1
        for node in filter(_is_outer_node, self.host):
            number = node.number("Sequence number") or 0
            if number > newest:
                passes.append([])
                newest = number
            passes[-1].append(node)
        return passes

    @cached_property
    def work(self) -> Mapping[str, Sequence[TraceSpan]]:
        """Its kernels and copies, or on a CPU its outermost operators, under each name in `PHASES`."""
        work = self.device or [
            span for span in self.host if is_communication(span) or outer_operator(span) is span
        ]
        starts_s = [nodes[0].start_s for nodes in self.passes]
        ends_s = list(itertools.accumulate((max(node.end_s for node in nodes) for nodes in self.passes), max))
        by_phase: dict[str, list[TraceSpan]] = {phase: [] for phase in PHASES}
        for span in work:
            by_phase[_phase(span, starts_s, ends_s)].append(span)
        return by_phase


@dataclass(frozen=True)
class Pace:
    step_s: float
    typical: Step
    steady: Sequence[Step]
    split_s: dict[str, float]  # by phase, and `idle`; it sums to `step_s`


def find_steps(trace: Trace) -> list[Step]:
    """The whole steps, by the profiler's markers unless the optimizer's steps contradict them."""
    marked = _steps(trace, _marked_windows(trace.host))
    update_ends = list(_update_ends(trace.host))
    updated = _steps(trace, itertools.pairwise(update_ends))
    counts = [len(step.host) for step in updated]
    accumulates = len(update_ends) < 0.75 * len(marked)
    # Updates that differ from each other, as a GAN's do, belong to one step.
    are_alike = max(counts, default=0) <= _ALIKE * min(counts, default=0)
    repeats = len(update_ends) >= 2 * len(marked) and are_alike
    return updated if updated and (accumulates or repeats or not marked) else marked


def find_pace(steps: Sequence[Step]) -> Pace:
    """The median step. Loader workers deliver in bursts, so waits that recur count with their mean."""
    # The first step pays for starting the profiler, and finds the GPU's queue in an unknown state.
    steady = [step for step in steps if step.previous_finish_s is not None] or steps
    splits = [_split(step) for step in steady]
    waits_s = [parts["input"] for parts in splits]
    rests_s = [step.seconds - wait_s for step, wait_s in zip(steady, waits_s, strict=True)]
    stalls = sum(wait_s > STALL_SHARE * step.seconds for step, wait_s in zip(steady, waits_s, strict=True))
    wait_s = fmean(waits_s) if stalls > 1 else median(waits_s)
    # While the GPU works off a backlog, its steps are shorter than the host can keep up.
    step_s = max(median(rests_s) + wait_s, median(step.host_s for step in steady))
    index = rests_s.index(sorted(rests_s)[(len(steady) - 1) // 2])
    parts = splits[index] | {"input": wait_s}
    return Pace(step_s, steady[index], steady, parts | {"idle": max(step_s - sum(parts.values()), 0.0)})


def covered_s(spans: Iterable[TraceSpan], window: Window) -> float:
    """The time in `window` during which any of the spans runs."""
    total_s, reached_s = 0.0, window[0]
    for start_s, end_s in sorted((span.start_s, min(span.end_s, window[1])) for span in spans):
        total_s += max(end_s - max(start_s, reached_s), 0.0)
        reached_s = max(reached_s, end_s)
    return total_s


def launch_of(work: TraceSpan) -> TraceSpan:
    """The host's span that started this work; for work on the host, itself."""
    return work.parent if work.parent and work.role in ("kernel", "copy") else work


def outer_operator(span: TraceSpan) -> TraceSpan | None:
    """The outermost of PyTorch's operators that is, or holds, this span."""
    operators = [one for one in span.lineage() if one.role == "operator" and _is_computation(one)]
    return operators[-1] if operators else None


def is_node(span: TraceSpan) -> bool:
    """Whether it is one of autograd's nodes, in a backward pass."""
    return span.role == "operator" and bool(_NODE.match(span.name))


def is_update(span: TraceSpan) -> bool:
    """Whether it is an optimizer's step."""
    return span.name.startswith("Optimizer.step")


def is_loading(span: TraceSpan) -> bool:
    """Whether it is a wait for a `DataLoader`."""
    return span.name.startswith("enumerate(DataLoader)")


def is_communication(span: TraceSpan) -> bool:
    """Whether it is a collective's kernel, or one of Gloo's calls."""
    return bool(_COMMUNICATION.match(span.name))


def _is_outer_node(span: TraceSpan) -> bool:
    return is_node(span) and not (span.parent and any(map(is_node, span.parent.lineage())))


def _marked_windows(host: Sequence[TraceSpan]) -> list[Window]:
    longest_last = sorted((s for s in host if s.name.startswith("ProfilerStep#")), key=lambda s: s.seconds)
    return sorted({span.name: (span.start_s, span.end_s) for span in longest_last}.values())


def _update_ends(host: Sequence[TraceSpan]) -> Iterator[float]:
    """Optimizers that run with no backward pass between them make one update."""
    for updates, spans in itertools.groupby((s for s in host if is_update(s) or is_node(s)), is_update):
        if updates:
            yield max(span.end_s for span in spans)


def _steps(trace: Trace, windows: Iterable[Window]) -> list[Step]:
    launched = [work for work in trace.device if work.parent]
    launched.sort(key=lambda work: launch_of(work).start_s)
    host_starts = [span.start_s for span in trace.host]
    launch_starts = [launch_of(work).start_s for work in launched]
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


def _within(window: Window, spans: Sequence[TraceSpan], starts_s: Sequence[float]) -> Sequence[TraceSpan]:
    return spans[bisect_left(starts_s, window[0]) : bisect_left(starts_s, window[1])]


def _split(step: Step) -> dict[str, float]:
    """Only exposed time counts: a wait for the loader is one only while the GPU has nothing to do."""
    by_phase = {**step.work, "input": [*step.work["input"], *filter(is_loading, step.host)]}
    parts: dict[str, float] = {}
    spans: list[TraceSpan] = []
    for phase in PHASES:
        spans += by_phase[phase]
        parts[phase] = max(covered_s(spans, step.extent) - sum(parts.values()), 0.0)
    return parts


def _is_computation(operator: TraceSpan) -> bool:
    """Older traces file a user's own labels among the operators."""
    return "::" in operator.name or "Sequence number" in operator.args


def _phase(work: TraceSpan, starts_s: Sequence[float], ends_s: Sequence[float]) -> str:
    """Given when each backward pass starts, and when it and all before it have ended."""
    if is_communication(work):
        return "communication"
    lineage, launched_s = list(work.lineage()), launch_of(work).start_s
    if any(span.name.startswith("Optimizer.") for span in lineage):
        return "optimizer"
    if any(map(is_loading, lineage)):
        return "input"
    if (begun := bisect_right(starts_s, launched_s)) and launched_s <= ends_s[begun - 1]:
        return "backward"
    if work.role == "copy" and "HtoD" in work.name:
        return "input"
    # After the last pass come the unpacking, unscaling and clipping of gradients.
    return "optimizer" if ends_s and launched_s > ends_s[-1] else "forward"
