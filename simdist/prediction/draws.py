"""Simulates a job under each draw of its conditions, by a shortcut wherever one can be shown to be right."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean

from simdist.engine.folding import OP_S, Folded, effort, fold, least_s
from simdist.engine.simulation import simulate
from simdist.errors import TooIrregularError
from simdist.formatting import Aside, counted
from simdist.hardware.tiling import Tiling
from simdist.job.job import Job
from simdist.job.layout import many_passes
from simdist.prediction.draw import Draw
from simdist.prediction.periods import Shortener
from simdist.scenario import limits
from simdist.schedules.build import Built, build, check_workers
from simdist.schedules.replica_bounds import Bounds
from simdist.schedules.tiles import tiling_of
from simdist.schedules.variation import Conditions, draw_conditions, ops_per_replica

QUICK_S = 1.0  # of simulating, over all draws; a job that needs no more takes no shortcut
FEW_REPLICAS = 3  # so many unlike ones cost hardly more than the two bounds
AGREEMENT = 0.02  # of the bounds. Crowding can change the order of ops, so they are not quite strict
WAVES_GROWTH = 3
WHOLE_OP_S = 2 * OP_S  # to write an op, simulate it and account for it


def simulate_draws(job: Job, *, exact: bool = False, every_span: bool = False) -> Iterator[Draw]:
    """Each within 3% of exact mode's. Raises `ScenarioError` if that would be too much work.

    Periods that recur are counted and not simulated, unless the timelines are to have `every_span`.
    """
    draws = _simulated(job, exact, every_span)
    if not job.unevenness.jitter or job.gradients.is_asynchronous:
        return draws
    # Jitter can put replicas that share a link out of step, which spares them. No step may count on that.
    steady = _simulated(replace(job, unevenness=replace(job.unevenness, jitter=0.0)), exact, every_span)
    return iter(max(list(draws), list(steady), key=lambda own: fmean(draw.step_s for draw in own)))


def _simulated(job: Job, exact: bool, every_span: bool) -> Iterator[Draw]:
    draws = _checked_draws(job)
    simulator = _Simulator(job, draws, every_span)
    shortcut = simulator.in_fewer_waves if job.gradients.is_asynchronous else simulator.like_the_worst
    ways: list[Callable[[Conditions], Draw | None]]
    ways = [simulator.by_periods, simulator.quickly, shortcut, simulator.in_full]
    ways = [simulator.exactly] if exact else ways
    for conditions in draws:
        while (draw := ways[0](conditions)) is None:
            del ways[0]  # the other draws would fare no better
        yield draw


def check_repeats(job: Job, times: int) -> None:
    """Refuses a job that is too dear for an answer that takes so many predictions of its like."""
    ops = times * _surely_simulated_ops(job, _checked_draws(job))
    key, hint = _passes_to_blame(job)
    limits.REPEATED_SECONDS.check(ops * WHOLE_OP_S, key, f"{hint}, in each of {times:,} predictions")


def rough_step_s(job: Job) -> float:
    """Of a synchronous job, from one draw in which every replica runs like the worst."""
    draws = _checked_draws(job)
    conditions = draws[len(draws) // 2]
    simulator = _Simulator(job, [conditions])
    if conditions.late_pace is not None:
        return simulator.in_full(conditions).step_s
    return simulator.bound(conditions, Bounds(job, conditions).upper).step_s


def _checked_draws(job: Job) -> list[Conditions]:
    """Refuses a job that no shortcut could make affordable."""
    check_workers(job)
    limits.REPLICA_OPS.check(ops_per_replica(job), *_passes_to_blame(job))
    draws = draw_conditions(job)
    limits.OPS.check(_surely_simulated_ops(job, draws), *_passes_to_blame(job))
    return draws


def _surely_simulated_ops(job: Job, draws: list[Conditions]) -> int:
    replicas = job.layout.data if job.gradients.is_asynchronous else 1
    return replicas * ops_per_replica(job) * draws[0].steps * len(draws)


class _Simulator:
    """The ways to simulate one of a job's draws. Those that may not be good enough then give None."""

    def __init__(self, job: Job, draws: list[Conditions], every_span: bool = False) -> None:
        self.job, self.draws = job, len(draws)
        self._unlike_replicas, self._like_replicas = (Shortener(job, every_span=every_span) for _ in range(2))
        # Without jitter, only folding tells how many replicas differ.
        self._unlike = job.layout.data if job.unevenness.jitter else 1

    def by_periods(self, conditions: Conditions) -> Draw | None:
        """Folded, and with fewer micro-batches, which changes nothing."""
        if conditions.late_pace is not None:  # late workers are in another step than the rest
            return None
        return self._unlike_replicas.draw(partial(self.quickly, conditions))

    def quickly(self, conditions: Conditions, micro_batches: int | None = None) -> Draw | None:
        """Folded only, which changes nothing."""
        job, budget_s = (
            self.job.in_passes(micro_batches or self.job.layout.micro_batches),
            QUICK_S / self.draws,
        )
        if self._unlike > FEW_REPLICAS and self._unlike_ops(job, conditions) * OP_S > budget_s:
            return None
        built = build(job, conditions, tiling_of(job))
        workload = built.workload
        with suppress(TooIrregularError):
            folded = fold(workload, within_s=max(budget_s, (FEW_REPLICAS + 1) * least_s(workload)))
            if len(folded.actors) <= FEW_REPLICAS * len(workload.programs):
                return self.run(conditions, built, folded)
            if effort(workload, folded).seconds <= budget_s:
                return Draw(self.job, conditions, built, simulate(workload, folded=folded))
        return None

    def like_the_worst(self, conditions: Conditions) -> Draw | None:
        if conditions.late_pace is not None:  # the bounds keep all in step
            return None
        bounds = Bounds(self.job, conditions)
        upper = self.bound(conditions, bounds.upper)
        if (worst := bounds.worse_unit(upper.built.workload, upper.timeline)) is not None:
            bounds = Bounds(self.job, conditions, worst)
            upper = self.bound(conditions, bounds.upper)
        if not _agrees(upper, self.bound(conditions, bounds.lower).step_s):
            return None
        warning = (
            "The replicas differ, and all are taken to run like the worst; "
            f"a lower bound on the step agrees within {AGREEMENT:.0%}."
        )
        layout = self.job.layout
        by_stage = upper.built.workload.pace.reshape(layout.pipeline, -1)[:, :1]
        simulated = replace(conditions, pace=by_stage.repeat(layout.stage_gpus, axis=0))
        return replace(upper, conditions=simulated, warnings=[Aside(warning)])

    def in_fewer_waves(self, conditions: Conditions) -> Draw | None:
        alone = self.bound(conditions, Bounds(self.job, conditions).lower)
        waves = 1
        while 2 * waves <= alone.built.waves:
            upper = self.run(conditions, build(self.job, conditions, tiling_of(self.job), waves))
            if _agrees(upper, alone.step_s):
                warning = (
                    f"Each worker's gradients are taken to leave in {counted(waves, 'wave')} instead of "
                    f"{alone.built.waves}; a lower bound on the step agrees within {AGREEMENT:.0%}."
                )
                return replace(upper, warnings=[Aside(warning)])
            waves *= WAVES_GROWTH
        return None

    def in_full(self, conditions: Conditions) -> Draw:
        limits.OPS.check(self._unlike_ops(self.job, conditions) * self.draws, *_unevenness_to_blame(self.job))
        return self.run(conditions, build(self.job, conditions, tiling_of(self.job)))

    def exactly(self, conditions: Conditions) -> Draw:
        job, layout = self.job, self.job.layout
        copies = self.draws * layout.stage_gpus
        limits.EXACT_LAYER_PASSES.check(copies * layout.micro_batches * len(job.layers), "")
        built = build(job, conditions, Tiling.whole(layout.gpus))
        limits.OPS.check(copies * least_s(built.workload) / OP_S, "", "leave out exact mode")
        self._affordable(built)  # exact mode can only take longer
        return Draw(job, conditions, built, simulate(built.workload, exact=True))

    def bound(self, conditions: Conditions, built_with: Callable[[int], Built]) -> Draw:
        """A bound that can be built with any number of micro-batches."""
        shortened = self._like_replicas.draw(lambda count: self.run(conditions, built_with(count)))
        return shortened or self.run(conditions, built_with(self.job.layout.micro_batches))

    def run(self, conditions: Conditions, built: Built, folded: Folded | None = None) -> Draw:
        """Raises `LayoutError` if as much for every draw would be too much work."""
        timeline = simulate(built.workload, folded=self._affordable(built, folded))
        return Draw(self.job, conditions, built, timeline)

    def _unlike_ops(self, job: Job, conditions: Conditions) -> int:
        return self._unlike * ops_per_replica(job) * conditions.steps

    def _affordable(self, built: Built, folded: Folded | None = None) -> Folded:
        blame = _unevenness_to_blame(self.job)
        try:
            folded = folded or fold(built.workload, within_s=limits.OPS.most * OP_S / self.draws)
        except TooIrregularError:
            raise limits.OPS.refusal(math.inf, *blame) from None
        needed = effort(built.workload, folded)
        limits.OPS.check(needed.ops * self.draws, *blame)
        limits.SECONDS.check(needed.seconds * self.draws, *blame)
        return folded


def _agrees(upper: Draw, lower_s: float) -> bool:
    gradients = upper.job.gradients
    # The lower bound of synchronous servers keeps most workers in step, and so can itself be a little slow.
    above = AGREEMENT / 2 if gradients.servers and not gradients.is_asynchronous else AGREEMENT
    return -AGREEMENT <= upper.step_s / max(lower_s, upper.link_s) - 1 <= above


def _passes_to_blame(job: Job) -> tuple[str, str]:
    """The key to change, and a hint."""
    return "training.accumulation", many_passes(job.layout)


def _unevenness_to_blame(job: Job) -> tuple[str, str]:
    """The key that keeps replicas from being folded, and a hint."""
    uneven, layout = job.unevenness, job.layout
    noisy = "it makes the replicas differ, and no shortcut is within 3% here"
    causes = (
        (job.gradients.is_asynchronous, "sync.mode", "try fewer workers or servers, or a larger sync.bucket"),
        (uneven.jitter, "cluster.jitter", noisy),
        (uneven.network_variation, "cluster.network.variation", noisy),
        (uneven.speeds, "cluster.slow_gpus", noisy),
        (
            layout.pipeline > 1 and layout.stage_gpus % job.cluster.sharing_gpus,
            "parallel.pipeline",
            f"stages of a multiple of {job.cluster.sharing_gpus:,} GPUs would line up with the network",
        ),
    )
    return next(((key, hint) for applies, key, hint in causes if applies), _passes_to_blame(job))
