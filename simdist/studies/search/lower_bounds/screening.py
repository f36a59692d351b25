"""The first sieve: lower bounds on each layout's memory and step, in microseconds of arithmetic.

Layouts that differ only in how their stages and replicas are arranged have the same timed layers, so one of
them is resolved for all.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from simdist.cost.memory import needed_bytes
from simdist.errors import ScenarioError
from simdist.hardware.fabric import ClusterSpec
from simdist.job.job import Job
from simdist.job.pipeline_schedules import SCHEDULES, StagePosition, most_in_flight
from simdist.job.resident import held_by, resident
from simdist.job.stages import like_blocks
from simdist.prediction.baselines.fit import BaselineFit
from simdist.prediction.baselines.unexplained import Carried, least_carried
from simdist.prediction.predict import FittedScenario
from simdist.scenario.schema import Scenario
from simdist.schedules.variation import steps_overlap, usual_pace
from simdist.studies.search.choice import Choice, sketched
from simdist.studies.search.lower_bounds.traffic import Channels, Wires

_JITTER_SPREADS = 6  # a pace this far below the mean is drawn once in a billion


@dataclass
class LayoutJobs:
    """A scenario's layouts as jobs, with what its baselines showed."""

    scenario: Scenario
    fit: BaselineFit
    networks: Callable[[ClusterSpec], Channels] = field(default_factory=lambda: cache(Channels))
    refused: dict[Choice, ScenarioError] = field(default_factory=dict)
    _inherited: Carried | None = None  # known once any layout has resolved

    def job(self, choice: Choice) -> Job | None:
        """None if the layout is refused, which `refused` then records."""
        laid_out = FittedScenario(sketched(choice, self.scenario), self.fit)
        try:
            resolved = laid_out.resolved
        except ScenarioError as error:
            self.refused[choice] = error
            return None
        self._inherited = self._inherited or least_carried(self.fit.remainders, resolved)
        return laid_out.job

    def least_step_s(self, simulated_s: float) -> float:
        """A lower bound on a layout's predicted step, given one on its simulated step."""
        assert self._inherited
        return self._inherited.scale * simulated_s + self._inherited.unexplained_s


class Screened(NamedTuple):
    choice: Choice
    needed_bytes: float  # at least
    step_s: float  # at least; infinite if it cannot fit


class _Held(NamedTuple):
    """Bytes of weights, gradients and optimizer state."""

    first: float
    block: float
    whole: float  # but for the last layer, whose share depends on whether there is a pipeline


def screen(choices: Iterable[Choice], jobs: LayoutJobs) -> Iterator[Screened]:
    """Leaves out layouts that the resolver refuses, whose faults `jobs` keeps."""
    alike: dict[Hashable, list[Choice]] = defaultdict(list)
    for choice in sorted(choices, key=lambda choice: choice.micro_batch):
        alike[_what_layers_depend_on(choice, jobs.scenario)].append(choice)
    too_big: dict[Hashable, float] = {}  # a larger micro-batch never needs less memory
    held: dict[Hashable, _Held] = {}
    paces: dict[str, float] = {}
    for members in alike.values():
        layers = None
        for choice in members:
            if needed := too_big.get(choice.without_batch):
                yield Screened(choice, needed, math.inf)
                continue
            if layers is None:
                if (job := jobs.job(choice)) is None:
                    continue
                pace = paces[choice.framework] = paces.get(choice.framework) or _least_pace(job)
                layers = _Layers(Wires(job, jobs.networks(job.cluster)), pace)
            key = (
                choice[:4],
                choice.sharding,
                choice.shard_group,
                choice.kind,
                choice.framework,
                choice.variant,
            )
            held[key] = held.get(key) or layers.held(choice)
            needed = needed_bytes(
                layers.least_bytes(choice, held[key]), layers.job.gpu, layers.job.layout.gpus
            )
            fits = needed <= layers.job.gpu.memory_bytes
            if not fits:
                too_big[choice.without_batch] = needed
            yield Screened(choice, needed, layers.least_s(choice) if fits else math.inf)


def _what_layers_depend_on(choice: Choice, scenario: Scenario) -> Hashable:
    stage_gpus, schedule = choice.tensor * choice.context * choice.data, SCHEDULES[choice.schedule]
    return (
        (choice.tensor, choice.context, choice.expert, stage_gpus % (choice.expert * choice.tensor) == 0),
        (
            choice.micro_batch,
            choice.sequence,
            choice.recompute,
            choice.framework,
            choice.kind,
            choice.variant,
        ),
        (choice.sharding, choice.pipeline > 1, choice.data > 1),
        scenario.training.recompute_layers and (choice.pipeline, choice.virtual_stages, choice.schedule),
        scenario.parallel.expert_overlap and choice.expert > 1 and (choice.pipeline, choice.micro_batches),
        (schedule.splits_backward, schedule.overlaps_steps),
        schedule.joins_ends(choice.pipeline, choice.virtual_stages),
        choice.micro_batches > 1,
    )


class _Layers:
    """Sums over the model's layers, taken from one job."""

    def __init__(self, wires: Wires, pace: float) -> None:
        self.job = wires.job
        self.layers = layers = self.job.layers
        self.blocks, counts = like_blocks(layers), Counter(layers)
        each_s = {
            layer: [wires.pass_s(one, pace) for one in (layer.forward, layer.backward, layer.weights)]
            for layer in counts
        }
        self.block_s, self.last_s = each_s[layers[1]] if self.blocks else [0.0], sum(each_s[layers[-1]])
        self.whole_s = sum(count * sum(each_s[layer]) for layer, count in counts.items())
        self.saved_bytes = sum(count * layer.layer.saved_bytes for layer, count in counts.items())
        self.saved_bytes *= not self.job.offload.activations
        self.overlapping, self.defers = steps_overlap(self.job), self.job.layout.schedule.splits_backward

    def least_s(self, choice: Choice) -> float:
        stages, passes = choice.pipeline, choice.micro_batches
        if stages == 1 or self.overlapping:  # see `quick_lower_bound_s`
            return passes * self.whole_s if stages == 1 else 0.0
        if dealt := self._dealt(choice):
            # A stage starts once a micro-batch has come through those before it, and runs all its passes.
            # Unless it ends with weight gradients, its last backward pass then goes back through them.
            head_stage = SCHEDULES[choice.schedule].stage_of(stages * choice.virtual_stages - 1, stages)
            away_s = dealt * sum(self.block_s[: 1 if self.defers else 2])
            beyond_blocks_s = max((stages - 1) * away_s, head_stage * away_s + passes * self.last_s)
            return passes * (self.blocks // stages) * sum(self.block_s) + beyond_blocks_s
        # However it is cut, some stage has its share of the work, and of the blocks.
        least_s = passes * max(self.whole_s / stages, math.ceil(self.blocks / stages) * sum(self.block_s))
        if self.defers or choice.virtual_stages > 1:
            return least_s
        # As above, step ≥ (the work before a stage) + passes × (its own). So each stage adds at most
        # 1 / passes of what is left of the step to the work before it, and the last reaches the whole.
        return max(least_s, self.whole_s / (1 - (1 - 1 / passes) ** stages))

    def least_bytes(self, choice: Choice, held: _Held) -> float:
        stages = choice.pipeline
        if dealt := self._dealt(choice):  # the first stage
            saved_bytes = _in_flight(choice, 0) * dealt * self.layers[1].layer.saved_bytes
            return held.first + held.block * (self.blocks // stages) + saved_bytes
        # The mean stage. The stages at the ends hold the most micro-batches and the fewest.
        waiting = (
            min(_in_flight(choice, 0), _in_flight(choice, stages - 1)) if choice.virtual_stages == 1 else 1
        )
        return (held.whole + self.saved_bytes * waiting) / stages

    def held(self, choice: Choice) -> _Held:
        shard_group = (
            (choice.shard_group or choice.data)
            if self.job.gradients.zero_stage
            else self.job.layout.shard_group
        )
        layout = replace(self.job.layout, pipeline=choice.pipeline, data=choice.data, shard_group=shard_group)
        job = replace(self.job, layout=layout)
        parts = self.layers[:1], self.layers[1:2], self.layers[:-1]
        return _Held(
            *(sum(resident(job, Counter(held_by(job, one) for one in part)).values()) for part in parts)
        )

    def _dealt(self, choice: Choice) -> int:
        """The blocks in each chunk of a pipeline, if they are dealt evenly; otherwise 0."""
        dealt, spare = divmod(self.blocks, choice.pipeline * choice.virtual_stages)
        return dealt if choice.pipeline > 1 and not spare else 0


def _in_flight(choice: Choice, stage: int) -> int:
    schedule = SCHEDULES[choice.schedule]
    at = StagePosition(stage, choice.pipeline, choice.virtual_stages, choice.micro_batches)
    return most_in_flight(schedule, schedule.shortened(at))


def _least_pace(job: Job) -> float:
    """In any layout. The hosts' usual delays are left out, as their share depends on the step."""
    uneven = job.unevenness
    steady = usual_pace(replace(job, unevenness=replace(uneven, usual_delay_s=0.0)))
    return steady * math.exp(-_JITTER_SPREADS * uneven.jitter - uneven.jitter**2)
