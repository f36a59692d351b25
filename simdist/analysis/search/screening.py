"""The first sieve: floors on each layout's memory and step, in microseconds of arithmetic.

Layouts that differ only in how their stages and replicas are arranged have the same timed layers, so one of
them is resolved for all.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from simdist.analysis.memory import model_memory
from simdist.analysis.search.choice import Choice
from simdist.analysis.search.jobs import Jobs
from simdist.cost.memory import needed_bytes
from simdist.job.job import Job
from simdist.job.stages import like_blocks
from simdist.scenario.schema import Schedule
from simdist.schedules.conditions import draw_conditions, steps_overlap
from simdist.schedules.orders import ORDERS, Position

_JITTER_SPREADS = 6  # a pace this far below the mean is drawn once in a billion


class Screened(NamedTuple):
    choice: Choice
    needed_bytes: float  # at least
    step_s: float  # at least; infinite if it cannot fit


def screen(choices: Iterable[Choice], jobs: Jobs) -> Iterator[Screened]:
    """Leaves out layouts that the resolver refuses, whose faults `jobs` keeps."""
    alike: dict[Hashable, list[Choice]] = defaultdict(list)
    for choice in sorted(choices, key=lambda choice: choice.micro_batch):
        alike[_what_layers_depend_on(choice)].append(choice)
    too_big: dict[Hashable, float] = {}  # a larger micro-batch never needs less memory
    held: dict[Hashable, tuple[float, float, float]] = {}
    for members in alike.values():
        layers = None
        for choice in members:
            rest = choice[:4] + choice[5:-2]
            if rest in too_big:
                yield Screened(choice, too_big[rest], math.inf)
            elif layers := layers or _Layers.of(choice, jobs, held):
                needed = needed_bytes(layers.least_bytes(choice), layers.job.layout.gpus)
                if needed > layers.job.gpu.memory_bytes:
                    too_big[rest] = needed
                yield Screened(choice, needed, math.inf if rest in too_big else layers.least_s(choice))


def _what_layers_depend_on(choice: Choice) -> Hashable:
    stage_gpus = choice.tensor * choice.context * choice.data
    return (
        (choice.tensor, choice.context, choice.expert, stage_gpus % (choice.expert * choice.tensor) == 0),
        (choice.micro_batch, choice.sequence, choice.recompute, choice.framework, choice.kind),
        choice.sharding in ("zero2", "zero3") and (choice.sharding, choice.pipeline > 1),
        choice.pipeline > 1 and choice.schedule.startswith("zero") and choice.schedule,
        choice.micro_batches > 1 or choice.framework == "megatron",
    )


class _Layers:
    """Sums over the model's layers, taken from one job."""

    def __init__(self, job: Job, jobs: Jobs, held: dict[Hashable, tuple[float, float, float]]) -> None:
        self.job, self._held = job, held
        self.layers = layers = [layer for chunk in job.chunks for layer in chunk]
        self.blocks, self.counts = like_blocks(layers), Counter(layers)
        wires, pace = jobs.wires.of(job.cluster, job.model_transport), _least_pace(job)
        self.each_s = {
            layer: [wires.pass_s(job, one, pace) for one in (layer.forward, layer.backward, layer.weights)]
            for layer in self.counts
        }
        self.whole_s = sum(count * sum(self.each_s[layer]) for layer, count in self.counts.items())
        self.saved_bytes = sum(count * layer.layer.saved_bytes for layer, count in self.counts.items())
        self.overlapping = steps_overlap(job)

    @classmethod
    def of(
        cls, choice: Choice, jobs: Jobs, held: dict[Hashable, tuple[float, float, float]]
    ) -> "_Layers | None":
        job = jobs.job(choice)
        return job and cls(job, jobs, held)

    def least_s(self, choice: Choice) -> float:
        stages, passes, chunks = (
            choice.pipeline,
            choice.micro_batches,
            choice.pipeline * choice.virtual_stages,
        )
        if self.overlapping:  # see `Bounds._overlapping_s`
            return passes * self.whole_s if stages == 1 else 0.0
        defers = self.job.layout.defers_weight_gradients
        if stages > 1 and self.blocks and self.blocks % chunks == 0:
            # The last stage starts once a micro-batch has come through the others, and runs all its passes.
            # Unless it ends with weight gradients, its last backward pass then goes back through them.
            forward_s, backward_s, _ = block = self.each_s[self.layers[1]]
            busy_s = self.blocks // stages * sum(block) + sum(self.each_s[self.layers[-1]])
            return passes * busy_s + (stages - 1) * (self.blocks // chunks) * (
                forward_s + backward_s * (not defers)
            )
        # However it is cut, some stage has its share of the work, and of the blocks.
        most_blocks_s = -(-self.blocks // stages) * sum(self.each_s[self.layers[1]]) if self.blocks else 0.0
        least_s = passes * max(self.whole_s / stages, most_blocks_s)
        if defers or choice.virtual_stages > 1:
            return least_s
        # As above, step ≥ (the work before a stage) + passes × (its own). So each stage adds at most
        # 1 / passes of what is left of the step to the work before it, and the last reaches the whole.
        return max(least_s, self.whole_s / (1 - (1 - 1 / passes) ** stages))

    def least_bytes(self, choice: Choice) -> float:
        stages, chunks = choice.pipeline, choice.pipeline * choice.virtual_stages
        first, block, whole = self._model_bytes(choice)
        if stages > 1 and self.blocks and self.blocks % chunks == 0:  # the first stage
            held = _most_in_flight(choice.schedule, stages, choice.virtual_stages, choice.micro_batches)
            saved_bytes = self.layers[1].layer.saved_bytes * (self.blocks // chunks)
            return first + block * (self.blocks // stages) + held * saved_bytes
        # The mean stage, which holds at least one micro-batch.
        return (
            whole + self.saved_bytes * (choice.micro_batches if choice.schedule == "gpipe" else 1)
        ) / stages

    def _model_bytes(self, choice: Choice) -> tuple[float, float, float]:
        """Weights, gradients and optimizer state: of the first layer, of a block, and of all but a head."""
        key = choice[:4], choice[9:12], choice.framework
        if key not in self._held:
            shard_group, stage = choice.shard_group or choice.data, choice.sharding.removeprefix("zero")
            job = replace(
                self.job,
                layout=replace(
                    self.job.layout, pipeline=choice.pipeline, data=choice.data, shard_group=shard_group
                ),
                gradients=replace(self.job.gradients, zero_stage=0 if stage == "none" else int(stage)),
            )
            # The last layer is left out, since what it holds depends on whether there is a pipeline.
            parts = Counter(self.layers[:1]), Counter(self.layers[1:2]), Counter(self.layers[:-1])
            first, block, whole = (sum(model_memory(job, part).values()) for part in parts)
            self._held[key] = first, block, whole
        return self._held[key]


@cache
def _most_in_flight(schedule: Schedule, stages: int, virtual_stages: int, micro_batches: int) -> int:
    """At least this many of the first stage's forward passes await their backward pass at once."""
    if schedule == "gpipe":
        return micro_batches
    order = ORDERS[schedule](Position(0, stages, virtual_stages, min(micro_batches, 2 * stages)))
    return max(accumulate({"forward": 1, "backward": -1}.get(action.kind, 0) for action in order))


def _least_pace(job: Job) -> float:
    """In any layout. The hosts' usual delays are left out, as their share depends on the step."""
    uneven = job.unevenness
    if uneven.jitter:
        return math.exp(-_JITTER_SPREADS * uneven.jitter - uneven.jitter**2)
    steady = replace(uneven, usual_delay_s=0.0, speeds={}, network_variation=0.0)
    return float(draw_conditions(replace(job, unevenness=steady), exact=True)[0][0].pace.min())
