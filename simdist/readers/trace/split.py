"""Where a step's time goes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from simdist.readers.trace.events import Span
from simdist.readers.trace.steps import Step, Window, past_warm_up

# Where two overlap, the time goes to the earlier.
PHASES = ("forward", "backward", "optimizer", "communication", "input")
STALL_SHARE = 0.1  # of a step

_COMMUNICATION = re.compile(r"(void )?(nccl|rccl|msccl)|gloo:", re.IGNORECASE)


@dataclass(frozen=True)
class Pace:
    step_s: float
    typical: Step
    steady: Sequence[Step]
    split_s: dict[str, float]  # by phase, and `idle`; it sums to `step_s`


def find_pace(steps: Sequence[Step]) -> Pace:
    """The median step. Loader workers deliver in bursts, so waits that recur count with their mean."""
    steady = past_warm_up(steps)
    splits = [split(step) for step in steady]
    waits_s = [parts["input"] for parts in splits]
    rests_s = [step.seconds - wait_s for step, wait_s in zip(steady, waits_s, strict=True)]
    stalls = sum(wait_s > STALL_SHARE * step.seconds for step, wait_s in zip(steady, waits_s, strict=True))
    wait_s = fmean(waits_s) if stalls > 1 else median(waits_s)
    # While the GPU works off a backlog, its steps are shorter than the host can keep up.
    step_s = max(median(rests_s) + wait_s, median(step.host_s for step in steady))
    index = rests_s.index(sorted(rests_s)[(len(steady) - 1) // 2])
    parts = splits[index] | {"input": wait_s}
    return Pace(step_s, steady[index], steady, parts | {"idle": max(step_s - sum(parts.values()), 0.0)})


def split(step: Step) -> dict[str, float]:
    """Only exposed time counts: a wait for the loader is one only while the GPU has nothing to do."""
    by_phase = work_by_phase(step)
    by_phase["input"] += filter(is_loading, step.host)
    parts: dict[str, float] = {}
    spans: list[Span] = []
    for phase in PHASES:
        spans += by_phase[phase]
        parts[phase] = max(covered_s(spans, step.extent) - sum(parts.values()), 0.0)
    return parts


def work_by_phase(step: Step) -> dict[str, list[Span]]:
    """The GPU's kernels and copies; on a CPU, the outermost operators."""
    work = step.device or [
        span for span in step.host if is_communication(span) or outer_operator(span) is span
    ]
    passes = [(nodes[0].start_s, max(node.end_s for node in nodes)) for nodes in step.passes]
    by_phase = defaultdict(list)
    for span in work:
        by_phase[_phase(span, passes)].append(span)
    return by_phase


def covered_s(spans: Iterable[Span], window: Window) -> float:
    """The time in `window` during which any of the spans runs."""
    total_s, reached_s = 0.0, window[0]
    for start_s, end_s in sorted((span.start_s, min(span.end_s, window[1])) for span in spans):
        total_s += max(end_s - max(start_s, reached_s), 0.0)
        reached_s = max(reached_s, end_s)
    return total_s


def outer_operator(span: Span) -> Span | None:
    operators = [one for one in span.lineage() if one.role == "operator" and _is_computation(one)]
    return operators[-1] if operators else None


def is_loading(span: Span) -> bool:
    return span.name.startswith("enumerate(DataLoader)")


def is_communication(span: Span) -> bool:
    return bool(_COMMUNICATION.match(span.name))


def launch_of(work: Span) -> Span:
    """The host's part in it."""
    return work.parent if work.parent and work.role in ("kernel", "copy") else work


def _is_computation(operator: Span) -> bool:
    """Older traces file a user's own labels among the operators."""
    return "::" in operator.name or "Sequence number" in operator.args


def _phase(work: Span, passes: Sequence[Window]) -> str:
    if is_communication(work):
        return "communication"
    lineage, launched_s = list(work.lineage()), launch_of(work).start_s
    if any(span.name.startswith("Optimizer.") for span in lineage):
        return "optimizer"
    if any(map(is_loading, lineage)):
        return "input"
    if any(start_s <= launched_s <= end_s for start_s, end_s in passes):
        return "backward"
    if work.role == "copy" and "HtoD" in work.name:
        return "input"
    # After the last pass come the unpacking, unscaling and clipping of gradients.
    return "optimizer" if passes and launched_s > passes[-1][1] else "forward"
