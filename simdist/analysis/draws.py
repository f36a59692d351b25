"""Simulates a job under each draw of its conditions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simdist.engine.simulation import simulate
from simdist.engine.timeline import ActorLog, Timeline
from simdist.job.job import Job
from simdist.scenario.errors import LayoutError, Problem, ScenarioError
from simdist.schedules.alignment import aligned
from simdist.schedules.build import Built, build, check_workers
from simdist.schedules.conditions import Conditions, draw_conditions, like_the_worst, ops_per_replica

MOST_OPS = 3_000_000  # of one replica in one step; each takes about a kilobyte
MOST_EXACT_LAYER_PASSES = 20_000_000


@dataclass(frozen=True)
class Draw:
    given: Job
    job: Job  # as simulated, which may have more replicas
    conditions: Conditions
    built: Built
    timeline: Timeline
    warnings: list[str]

    @cached_property
    def is_unbounded(self) -> bool:
        """Whether no worker ever waits for another."""
        return self.job.gradients.is_asynchronous and not self.job.gradients.is_bounded

    def given_rank(self, log: ActorLog) -> int:
        """The rank of the given job that a simulated one stands for."""
        size, padded = self.given.layout.stage_gpus, self.job.layout.stage_gpus
        return log.actor // padded * size + min(log.actor % padded, size - 1)

    def measured_steps(self, log: ActorLog) -> range:
        return range(
            self.conditions.warm_up, len(log.step_ends) if self.is_unbounded else self.conditions.steps
        )

    def own_step_s(self, log: ActorLog) -> float:
        steps = self.measured_steps(log)
        return (log.step_ends[steps[-1]] - [0.0, *log.step_ends][steps.start]) / len(steps)

    @cached_property
    def step_s(self) -> float:
        logs, conditions = self.timeline.actors, self.conditions
        if self.is_unbounded:  # every worker adds its own rate
            rates = [1 / self.own_step_s(log) for log in logs]
            return 1 / float(np.average(rates, weights=[log.count for log in logs]))
        # The job goes at the pace of whoever is last.
        ends = [0.0, *(max(log.step_ends[step] for log in logs) for step in range(conditions.steps))]
        return (ends[-1] - ends[conditions.warm_up]) / (conditions.steps - conditions.warm_up)


def simulate_draws(given: Job, *, exact: bool = False) -> Iterator[Draw]:
    check_workers(given)
    _check_size(given)
    if exact:
        _check_size_for_exact_mode(given)
    job, moved = (given, []) if exact else aligned(given)
    draws, merged = draw_conditions(job, exact=exact)
    for conditions in draws:
        built = build(job, conditions)
        timeline = simulate(built.workload, exact=exact)
        yield Draw(given, job, conditions, built, timeline, moved + merged + built.warnings)


def rough_step_s(given: Job) -> float:
    """Of a synchronous job, from one draw in which every replica runs like the worst."""
    job, _ = aligned(given)
    draws, _ = draw_conditions(job, exact=False)
    conditions = like_the_worst(job, draws[len(draws) // 2])
    built = build(job, conditions)
    return Draw(given, job, conditions, built, simulate(built.workload), []).step_s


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
