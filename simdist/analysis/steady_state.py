"""Simulates a job under each draw of its conditions, and measures its steady state."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from simdist.analysis.breakdown import CAUSES, seconds_by_cause
from simdist.engine.simulation import simulate
from simdist.engine.timeline import Timeline
from simdist.job.job import Job
from simdist.job.workers import worker_of
from simdist.scenario.errors import LayoutError, Problem, ScenarioError
from simdist.schedules.alignment import aligned
from simdist.schedules.build import build, check_workers
from simdist.schedules.conditions import Conditions, draw_conditions, is_asynchronous, ops_per_replica
from simdist.schedules.feed import LOADER_LINK

MOST_OPS = 3_000_000  # of one replica in one step; each takes about a kilobyte
LOADER = "host", LOADER_LINK
_SATURATED = 0.98
MOST_EXACT_LAYER_PASSES = 20_000_000


@dataclass(frozen=True)
class SteadyState:
    step_s: float
    breakdown_s: dict[str, float]
    utilisation: dict[tuple[str, str], float]  # of the busiest link of each part and name
    staleness: tuple[float, float] | None  # in updates: the mean, and the worst worker's mean
    server_bytes: tuple[float, ...]
    warnings: list[str]

    def busiest(self, part: str) -> float:
        return max((share for (own, _), share in self.utilisation.items() if own == part), default=0.0)


def steady_state(job: Job, *, exact: bool = False) -> SteadyState:
    check_workers(job)
    _check_size(job)
    if exact:
        _check_size_for_exact_mode(job)
    job, moved = (job, []) if exact else aligned(job)
    draws, merged = draw_conditions(job, exact=exact)
    runs = [_run(job, conditions, exact) for conditions in draws]
    return SteadyState(
        step_s=fmean(run.step_s for run in runs),
        breakdown_s={cause: fmean(run.breakdown_s[cause] for run in runs) for cause in CAUSES},
        utilisation={
            name: fmean(run.utilisation.get(name, 0.0) for run in runs) for name in runs[0].utilisation
        },
        staleness=runs[0].staleness,
        server_bytes=runs[0].server_bytes,
        warnings=list(dict.fromkeys(moved + merged + [warning for run in runs for warning in run.warnings])),
    )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A run keeps nearly all that it makes, so searching it for garbage only wastes a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def _run(job: Job, conditions: Conditions, exact: bool) -> SteadyState:
    built = build(job, conditions)
    timeline = simulate(built.workload, exact=exact)
    first, servers = conditions.warm_up, job.gradients.servers
    unbounded = is_asynchronous(job) and servers is not None and servers.staleness is None
    parts, rates = dict.fromkeys(CAUSES, 0.0), []
    for log in timeline.actors:
        last = (len(log.step_ends) if unbounded else conditions.steps) - 1
        own = seconds_by_cause(timeline, log, first, last)
        window_s = sum(own.values())
        rates.append((last + 1 - first) / window_s)
        for cause, seconds in own.items():
            parts[cause] += log.count * seconds / window_s
    if unbounded:  # every worker adds its own rate
        step_s = 1 / float(np.average(rates, weights=[log.count for log in timeline.actors]))
    else:  # the job goes at the pace of whoever is last
        ends = [
            0.0,
            *(max(log.step_ends[step] for log in timeline.actors) for step in range(conditions.steps)),
        ]
        step_s = (ends[-1] - ends[first]) / (conditions.steps - first)
    utilisation: dict[tuple[str, str], float] = defaultdict(float)
    for number, busy_s in timeline.link_busy_s.items():
        link = built.fabric.link(number)
        name = link.part, link.name
        utilisation[name] = max(utilisation[name], min(busy_s / step_s, 1.0))
    if utilisation.get(LOADER, 0.0) > _SATURATED:  # the step would be no shorter without its gradient traffic
        parts |= {"input": parts["input"] + parts["gradient_sync"], "gradient_sync": 0.0}
    staleness = _staleness(job, timeline, first) if is_asynchronous(job) else None
    return SteadyState(
        step_s, _scaled(parts, step_s), utilisation, staleness, built.server_bytes, built.warnings
    )


def _scaled(parts: dict[str, float], step_s: float) -> dict[str, float]:
    """Rounding leaves crumbs, and a GPU that happened to be fast leaves less than nothing."""
    whole = sum(parts.values())
    kept = {cause: part if part > 1e-9 * whole else 0.0 for cause, part in parts.items()}
    return {cause: step_s * part / sum(kept.values()) for cause, part in kept.items()}


def _staleness(job: Job, timeline: Timeline, first: int) -> tuple[float, float]:
    """How many of the others' updates land between a worker's pull and its next push."""
    worker = worker_of(job)
    ranks_in_worker = np.bincount(worker)[worker]
    logs = [log for log in timeline.actors if log.program == 0]
    workers = np.array([log.count / ranks_in_worker[log.actor] for log in logs])
    rates = np.array(
        [(len(log.step_ends) - first) / (log.step_ends[-1] - log.step_ends[first - 1]) for log in logs]
    )
    if job.gradients.servers and job.gradients.servers.staleness is not None:
        rates[:] = 1.0  # once the fast have used up their lead, all go at one rate
    missed = workers @ rates / rates - 1
    return float(np.average(missed, weights=workers * rates)), float(missed.max())


def _check_size(job: Job) -> None:
    if (ops := ops_per_replica(job)) > MOST_OPS:
        passes = f"{job.layout.micro_batches:,} micro-batches"
        cause = f"{passes} make a step of about {ops:,} ops; at most {MOST_OPS:,} can be simulated"
        raise LayoutError(Problem("training.accumulation", cause))


def _check_size_for_exact_mode(job: Job) -> None:
    layout = job.layout
    passes = layout.stage_gpus * layout.micro_batches * sum(map(len, job.chunks))
    if passes > MOST_EXACT_LAYER_PASSES:
        cause = f"exact mode would run {passes:,} layer passes; it stops at {MOST_EXACT_LAYER_PASSES:,}"
        raise ScenarioError(Problem("", cause))
