"""Where a step goes, on the average GPU. Only time that nothing hides is counted."""

from simdist.engine.ops import MAIN, Compute
from simdist.engine.timeline import ActorLog, Span, Timeline

CAUSES = ("compute", "optimizer", "host", "input", "gradient_sync", "model_traffic", "bubble", "straggler")


def seconds_by_cause(timeline: Timeline, log: ActorLog, first_step: int, last_step: int) -> dict[str, float]:
    """Accounts for all of one actor's time from the start of `first_step` to the end of `last_step`."""
    parts = dict.fromkeys(CAUSES, 0.0)
    idle_since = log.step_ends[first_step - 1] if first_step else 0.0
    for span in log.streams[MAIN]:
        if first_step <= span.step <= last_step:
            if span.start > idle_since:
                _blame_wait(parts, timeline, log, span, idle_since)
            _add_own_time(parts, span)
            idle_since = span.end
    return parts


def _add_own_time(parts: dict[str, float], span: Span) -> None:
    op, seconds = span.op, span.end - span.start
    if not isinstance(op, Compute):
        parts[op.cause] += seconds
        return
    parts[op.cause] += span.work_s
    parts["straggler"] += span.slow_s
    parts["gradient_sync"] += span.dragged_s
    parts["host"] += span.stalled_s
    if len(op.block.pieces) > 1:
        parts["model_traffic"] += seconds - span.work_s - span.slow_s - span.dragged_s - span.stalled_s


def _blame_wait(
    parts: dict[str, float], timeline: Timeline, log: ActorLog, waiter: Span, since: float
) -> None:
    """Follows the chain of ops that ended the wait, so that a late rank is blamed and not its collective."""
    until, span = waiter.start, waiter.trigger
    while span and until > since:
        start = max(span.start, since)
        if start < until:
            cause = span.op.cause
            if isinstance(span.op, Compute) and cause != "gradient_sync":
                cause = "straggler" if timeline.actors[span.actor].program == log.program else "bubble"
            parts[cause] += until - start
            until = start
        span = span.trigger
    parts["straggler"] += until - since  # someone had not started yet
