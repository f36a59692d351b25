"""Simulates a step with fewer micro-batches. Once its state is seen to recur, the rest are repeats."""

import math
from collections.abc import Callable
from dataclasses import replace

from simdist.engine.recurrence import find_period, repeated
from simdist.job.job import Job
from simdist.job.pipeline_schedules import most_in_flight
from simdist.prediction.draw import Draw
from simdist.schedules.variation import steps_overlap

SPARE_ROUNDS = 4  # beyond those in flight: one to settle, two to compare, and the last
MOST_SPENT = 0.5  # of the whole step's micro-batches, on shorter steps that may not recur


class Shortener:
    """For the draws of one job. What one draw shows about the length needed serves the next."""

    def __init__(self, job: Job, *, every_span: bool = False) -> None:
        self.job, layout = job, job.layout
        self._round = layout.pipeline if layout.schedule.wants_whole_rounds else 1
        # A loader's and a capture's ops do not go micro-batch by micro-batch.
        is_regular = not (job.feed or job.replay or steps_overlap(job) or layout.micro_batches % self._round)
        self._count = self._fewest() if is_regular and not every_span else layout.micro_batches

    def draw(self, simulate: Callable[[int], Draw | None]) -> Draw | None:
        """What `simulate` would make of all the micro-batches, or None if no short step shows that."""
        layout = self.job.layout
        whole, spent = layout.micro_batches, 0
        while True:
            count = self._count + (whole - self._count) % self._round
            if (spent := spent + count) > MOST_SPENT * whole:
                break
            if (short := simulate(count)) is None:
                break
            if period := find_period(short.timeline, count):
                times, spare = divmod(whole - count, period.turns)
                if not spare:
                    return replace(short, timeline=repeated(short.timeline, period, times))
                self._round = math.lcm(self._round, period.turns)
            elif len(short.timeline.actors) > layout.pipeline:  # unlike replicas drift apart for good
                break
            else:
                self._count = 2 * count
        self._count = whole
        return None

    def _fewest(self) -> int:
        layout, schedule = self.job.layout, self.job.layout.schedule
        in_flight = most_in_flight(schedule, schedule.shortened(layout.position(0))) // layout.virtual_stages
        return max(in_flight, schedule.regular_rounds * layout.pipeline) + SPARE_ROUNDS * self._round
