"""One simulation of a job, and the step that it measured."""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import harmonic_mean

from simdist.engine.ops import MAIN
from simdist.engine.timeline import ActorLog, Timeline
from simdist.job.job import Job
from simdist.schedules.build import Built
from simdist.schedules.variation import Conditions


@dataclass(frozen=True)
class Draw:
    job: Job
    conditions: Conditions
    built: Built
    timeline: Timeline
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def is_unbounded(self) -> bool:
        """Whether no worker ever waits for another."""
        return self.job.gradients.is_asynchronous and not self.job.gradients.is_bounded

    @property
    def skips_periods(self) -> bool:
        """Whether some of its spans stand for several, and the later ones' times are therefore too early."""
        return any(span.runs > 1 for span in self.timeline.actors[0].streams[MAIN])

    @cached_property
    def counted(self) -> list[ActorLog]:
        """The actors whose steps are the job's: all but those that miss every round."""
        is_late = self.conditions.is_late
        return [log for log in self.timeline.actors if not is_late[self.rank_of(log)]]

    def rank_of(self, log: ActorLog) -> int:
        """The first of the ranks that an actor stands for."""
        return int(self.built.fabric.tiling.ranks[log.actor])

    def measured_steps(self, log: ActorLog) -> range:
        """An actor's steps past the warm-up."""
        return range(
            self.conditions.warm_up, len(log.step_ends) if self.is_unbounded else self.conditions.steps
        )

    def own_step_s(self, log: ActorLog) -> float:
        """The mean of an actor's measured steps."""
        steps = self.measured_steps(log)
        return (log.step_ends[steps[-1]] - [0.0, *log.step_ends][steps.start]) / len(steps)

    @cached_property
    def link_s(self) -> float:
        """What the busiest link needs for one step's bytes, and so a lower bound on the step."""
        logs, busy_s = self.timeline.actors, self.timeline.link_busy_s
        if not self.is_unbounded:
            return max(busy_s.values(), default=0.0)
        # Each worker is held back only by the links that it uses.
        own_s = [
            max((busy_s[link] for way in log.ways.values() for link in way.shares), default=0.0)
            for log in logs
        ]
        return harmonic_mean(own_s, [log.count for log in logs])

    @cached_property
    def step_s(self) -> float:
        logs, conditions = self.counted, self.conditions
        if self.is_unbounded:  # every worker adds its own rate
            own_s = harmonic_mean([self.own_step_s(log) for log in logs], [log.count for log in logs])
            return max(own_s, self.link_s)  # a few steps can pass faster, on bytes that were sent before them
        # The job goes at the pace of whoever is last.
        ends = [0.0, *(max(log.step_ends[step] for log in logs) for step in range(conditions.steps))]
        return (ends[-1] - ends[conditions.warm_up]) / (conditions.steps - conditions.warm_up)
