"""The first sieves: lower bounds on a layout's memory and step, in microseconds of arithmetic on its layers.

Layouts that differ only in how their stages and replicas are arranged have the same timed layers, so one of
them is resolved for all. Before that, one resolved with an endless micro-batch bounds those of every size: a
sample is never cheaper than where no tile is part empty, and where launches, delays and whatever a pass does
to the weights are spread over all the others.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from simdist.cost.memory import needed_bytes
from simdist.engine.ops import Floats
from simdist.errors import ScenarioError
from simdist.job.factors import adjusted
from simdist.job.job import Job, TimedLayer, TimedPass
from simdist.job.pipeline_schedules import (
    SCHEDULES,
    PipelineSchedule,
    StagePosition,
    chunks_by_stage,
    in_flight_by_chunk,
    most_in_flight,
)
from simdist.job.resident import Held, held_by, resident
from simdist.job.resolve import Resolved, resolve
from simdist.job.stages import like_blocks
from simdist.prediction.baselines.fit import BaselineFit
from simdist.prediction.baselines.unexplained import Carried, least_carried
from simdist.scenario.keys import with_values
from simdist.scenario.schema import Scenario
from simdist.schedules.variation import steps_overlap, usual_pace
from simdist.studies.search.choice import Choice, sketched
from simdist.studies.search.lower_bounds.traffic import Channels, Networks, Wires

_JITTER_SPREADS = 6  # a pace this far below the mean is drawn once in a billion
_ENDLESS = 2**30  # samples


@dataclass
class LayoutJobs:
    """A scenario's layouts as jobs, with what its baselines showed."""

    scenario: Scenario
    fit: BaselineFit
    networks: Networks = field(default_factory=lambda: cache(Channels))
    refused: dict[Choice, ScenarioError] = field(default_factory=dict)
    _inherited: Carried | None = None  # known once any layout has resolved

    def job(self, choice: Choice, *, cut: bool = True) -> Job | None:
        """None if the layout is refused, which `refused` then records. `cut` is as for `resolve`."""
        try:
            resolved = resolve(sketched(choice, self.scenario), cut=cut)
        except ScenarioError as error:
            self.refused[choice] = error
            return None
        if self._inherited is None and self.fit.remainders:
            self._inherited = least_carried(self.fit.remainders, self._unpadded(choice, resolved))
        return adjusted(resolved.job, self.fit.factors_for(resolved))

    def endless_job(self, choice: Choice) -> Job | None:
        """Uncut, with an endless micro-batch, and with no all-to-all overlapped. None if it is refused."""
        endless = sketched(choice._replace(micro_batch=_ENDLESS), self.scenario)
        keys = {"training.accumulation": choice.micro_batches, "parallel.expert_overlap": False}
        try:
            resolved = resolve(with_values(endless, keys), cut=False)
        except ScenarioError:
            return None
        return adjusted(resolved.job, self.fit.factors_for(resolved))

    def _unpadded(self, choice: Choice, resolved: Resolved) -> Resolved:
        """With the least work, which unexplained time goes with. Batches and tensor ranks add padding."""
        plain = choice.with_micro_batch(1)._replace(
            tensor=1, sequence=False, data=choice.data * choice.tensor
        )
        batch = {"training.global_batch": None, "training.accumulation": plain.micro_batches}
        try:
            least = resolve(with_values(sketched(plain, self.scenario), batch), cut=False)
        except ScenarioError:
            return resolved
        return replace(resolved, flops_per_sample=least.flops_per_sample)

    def least_step_s(self, simulated_s: float) -> float:
        """A lower bound on a layout's predicted step, given one on its simulated step."""
        if not self.fit.remainders:
            return simulated_s
        return self._inherited.scale * simulated_s + self._inherited.unexplained_s if self._inherited else 0.0


class Screened(NamedTuple):
    """Lower bounds."""

    needed_bytes: float
    step_s: float  # if it needs no more than the screen's room; infinite if it must


class _Held(NamedTuple):
    """Bytes of weights, gradients and optimizer state."""

    first: float
    block: float
    whole: float  # but for the last layer, whose share depends on whether there is a pipeline


class Screen:
    """Of one scenario's layouts, which may need `room_bytes` of a GPU. It resolves only what it is asked."""

    def __init__(self, jobs: LayoutJobs, room_bytes: float) -> None:
        self._jobs, self._room_bytes, self._scenario = jobs, room_bytes, jobs.scenario
        self._own: dict[Hashable, _Layers] = {}
        self._endless: dict[Hashable, _Layers | None] = {}
        self._held: dict[Hashable, _Held] = {}

    def least_s(self, choice: Choice) -> float:
        """The cheapest bound on its step. It also holds for the same layout with any larger micro-batch."""
        layers = self._endless_layers(choice)
        return layers.least_s(choice) if layers else 0.0

    def roughly(self, choice: Choice) -> Screened | None:
        """By the layers of an endless micro-batch, where they bound its own. None if it is refused."""
        return self._screened(choice, self._endless_layers(choice) or self._own_layers(choice))

    def bounds_larger(self, choice: Choice) -> bool:
        """Whether the memory that `roughly` gives it also bounds that of its larger micro-batches.

        Its own layers do not: each pass saves its casts of the weights, and larger passes are fewer.
        """
        return self._endless_layers(choice) is not None

    def closely(self, choice: Choice) -> Screened | None:
        """By its own layers. None if it is refused."""
        return self._screened(choice, self._own_layers(choice))

    def _screened(self, choice: Choice, layers: "_Layers | None") -> Screened | None:
        key = choice[:4], choice.sharding, choice.shard_group, choice.kind, choice.framework, choice.variant
        if layers and key not in self._held and (own := self._own_layers(choice)):
            self._held[key] = own.held(choice)
        if not layers or key not in self._held:
            return None
        return layers.screened(choice, self._held[key], self._room_bytes)

    def _own_layers(self, choice: Choice) -> "_Layers | None":
        training, schedule = self._scenario.training, SCHEDULES[choice.schedule]
        overlaps_experts = self._scenario.parallel.expert_overlap and choice.expert > 1
        key = (
            _what_a_sample_depends_on(choice),
            (choice.micro_batch, choice.micro_batches > 1),
            (choice.sharding, choice.pipeline > 1, choice.data > 1),
            schedule.joins_ends(choice.pipeline, choice.virtual_stages),
            training.recompute_layers and (choice.pipeline, choice.virtual_stages, choice.schedule),
            overlaps_experts and (choice.pipeline, choice.micro_batches),
        )
        if key not in self._own and (job := self._jobs.job(choice, cut=bool(training.recompute_layers))):
            self._own[key] = self._layers(job, Wires.pass_s)
        return self._own.get(key)

    def _endless_layers(self, choice: Choice) -> "_Layers | None":
        key = _what_a_sample_depends_on(choice)
        if key not in self._endless:
            job = self._jobs.endless_job(choice) if self._endless_bounds_all else None
            hides_traffic = self._scenario.parallel.expert_overlap and choice.expert > 1
            # A measured curve may peak at any size, and a CPU is faster in its caches.
            is_free = job and (hides_traffic or job.model_transport.corrections)
            pass_s = _work_s if is_free else Wires.best_pass_s
            self._endless[key] = self._layers(job, pass_s) if job and not job.gpu.is_cpu else None
        return self._endless[key]

    @property
    def _endless_bounds_all(self) -> bool:
        """Larger batches are padded more, and measured times follow no law."""
        model, training = self._scenario.model, self._scenario.training
        return not (training.lengths or training.recompute_layers or model.profile or model.parameters)

    def _layers(self, job: Job, pass_s: Callable[[Wires, TimedPass, float], float]) -> "_Layers":
        wires, pace = Wires.of(job, self._jobs.networks), _least_pace(job)
        return _Layers(job, lambda timed: pass_s(wires, timed, pace))


def _what_a_sample_depends_on(choice: Choice) -> Hashable:
    """In its time and its activations. Sharding past the optimizer may change the number formats."""
    tensor, expert, schedule = choice.tensor, choice.expert, SCHEDULES[choice.schedule]
    return (
        (tensor, choice.context, expert, choice.context * choice.data % expert == 0),
        (choice.sequence, choice.recompute, choice.framework, choice.kind, choice.variant),
        choice.sharding in ("none", "zero1") or choice.sharding,
        (schedule.splits_backward, schedule.overlaps_steps),
    )


def _work_s(_: Wires, timed: TimedPass, pace: float) -> float:
    return timed.seconds * pace


class _Layers:
    """Sums over one job's layers, for each sample of its micro-batch. Blocks are its commonest layer."""

    def __init__(self, job: Job, pass_s: Callable[[TimedPass], float]) -> None:
        self.job, self.layers, samples = job, job.layers, job.layout.micro_batch
        layers, counts, middle = self.layers, Counter(self.layers), Counter(self.layers[1:-1])
        self.block, self.blocks = middle.most_common(1)[0] if middle else (layers[0], 0)
        self.overlapping, self.defers = steps_overlap(job), job.layout.schedule.splits_backward
        self.are_alike = bool(like_blocks(layers))
        each_s = {
            layer: [pass_s(one) / samples for one in (layer.forward, layer.backward, layer.weights)]
            for layer in counts
        }
        self.block_s, self.last_s = sum(each_s[self.block]), sum(each_s[layers[-1]])
        self.whole_s = sum(count * sum(each_s[layer]) for layer, count in counts.items())
        # A stage starts once a micro-batch has come through those before it, and runs all its passes.
        # Unless it ends with weight gradients, its last backward pass then goes back through them.
        self.away_s = min((sum(each_s[one][: 1 if self.defers else 2]) for one in middle), default=0.0)
        saved = {layer: layer.layer.saved_bytes / samples * (not job.offload.activations) for layer in counts}
        self.saved_bytes = sum(count * saved[layer] for layer, count in counts.items())
        self.block_bytes, self.least_bytes = saved[self.block], min(map(saved.__getitem__, middle), default=0)

    def least_s(self, choice: Choice) -> float:
        stages, passes, size = choice.pipeline, choice.micro_batches, choice.micro_batch
        if stages == 1 or self.overlapping:  # see `quick_lower_bound_s`
            return passes * size * self.whole_s if stages == 1 else 0.0
        if dealt := self._dealt(choice):
            away_s = dealt * self.away_s
            beyond_blocks_s = max((stages - 1) * away_s, _head_stage(choice) * away_s + passes * self.last_s)
            return size * (passes * (self.blocks // stages) * self.block_s + beyond_blocks_s)
        # However it is cut, some stage has its share of the work, and of the blocks.
        least_s = passes * max(self.whole_s / stages, math.ceil(self.blocks / stages) * self.block_s)
        if self.defers or choice.virtual_stages > 1:
            return size * least_s
        # As above, step ≥ (the work before a stage) + passes × (its own). So each stage adds at most
        # 1 / passes of what is left of the step to the work before it, and the last reaches the whole.
        return size * max(least_s, self.whole_s / (1 - (1 - 1 / passes) ** stages))

    def screened(self, choice: Choice, held: _Held, room_bytes: float) -> Screened:
        stages, size, schedule = choice.pipeline, choice.micro_batch, SCHEDULES[choice.schedule]
        first = schedule.shortened(StagePosition(0, stages, choice.virtual_stages, choice.micro_batches))
        runtime_bytes, step_s = needed_bytes(0.0, self.job.gpu, self.job.layout.gpus), self.least_s(choice)
        if dealt := self._dealt(choice):  # the first stage
            saved_bytes = most_in_flight(schedule, first) * dealt * size * self.block_bytes
            least_bytes = held.first + held.block * (self.blocks // stages) + saved_bytes
        else:  # the mean stage. Those at the ends hold the most micro-batches and the fewest
            ends = (first, first._replace(stage=stages - 1)) if choice.virtual_stages == 1 else ()
            waiting = min((most_in_flight(schedule, at) for at in ends), default=1)
            least_bytes = (held.whole + waiting * size * self.saved_bytes) / stages
            if stages > 1 and self.blocks and least_bytes + runtime_bytes <= room_bytes:
                dealt_bytes, dealt_s = self._best_deal(choice, first, held, room_bytes - runtime_bytes)
                least_bytes, step_s = max(least_bytes, dealt_bytes), max(step_s, dealt_s)
        least_bytes += runtime_bytes
        return Screened(least_bytes, step_s if least_bytes <= room_bytes else math.inf)

    def held(self, choice: Choice) -> _Held:
        shard_group = (
            (choice.shard_group or choice.data)
            if self.job.gradients.zero_stage
            else self.job.layout.shard_group
        )
        layout = replace(self.job.layout, pipeline=choice.pipeline, data=choice.data, shard_group=shard_group)
        job = replace(self.job, layout=layout)
        each: Callable[[TimedLayer], Held] = cache(lambda layer: held_by(job, layer))
        parts = self.layers[:1], [self.block], self.layers[:-1]
        first, block, whole = (sum(resident(job, Counter(map(each, part))).values()) for part in parts)
        return _Held(first, block, whole)

    def _best_deal(self, choice: Choice, first: StagePosition, held: _Held, room_bytes: float) -> Screened:
        """Each stage has a place for a first block, a second and so on, and any cut fills one for each block.

        A chunk between the ends has some layer, and a stage's others may all be where the fewest passes wait.
        """
        size, passes = choice.micro_batch, choice.micro_batches
        fewest, others = _waiting(SCHEDULES[choice.schedule], first)
        places, stage = np.arange(1, self.blocks + 1), np.arange(choice.pipeline)[:, None]
        held_bytes = places * (held.block + fewest * (size * self.block_bytes))
        held_bytes += others * (size * self.least_bytes)
        beside_s = (stage - 1).clip(0) * self.away_s + (stage == _head_stage(choice)) * (passes * self.last_s)
        ends_s = np.where(held_bytes <= room_bytes, places * (passes * self.block_s) + beside_s, np.inf)
        fullest_bytes, last_s = (
            float(np.partition(one, self.blocks - 1, None)[self.blocks - 1]) for one in (held_bytes, ends_s)
        )
        return Screened(fullest_bytes, 0.0 if self.overlapping else size * last_s)

    def _dealt(self, choice: Choice) -> int:
        """The blocks in each chunk of a pipeline, if they are dealt evenly; otherwise 0."""
        dealt, spare = divmod(self.blocks, choice.pipeline * choice.virtual_stages)
        return dealt if self.are_alike and choice.pipeline > 1 and not spare else 0


def _head_stage(choice: Choice) -> int:
    return SCHEDULES[choice.schedule].stage_of(choice.pipeline * choice.virtual_stages - 1, choice.pipeline)


@lru_cache(maxsize=1024)
def _waiting(schedule: PipelineSchedule, first: StagePosition) -> tuple[Floats, Floats]:
    """Columns by stage, at its peak: the fewest passes that wait in a chunk, and inner chunks' others."""
    rows, ends = [], (0, first.stages * first.virtual_stages - 1)
    for stage, chunks in enumerate(chunks_by_stage(schedule, first.stages, first.virtual_stages)):
        waiting = in_flight_by_chunk(schedule, first._replace(stage=stage))
        fewest = min(waiting[chunk] for chunk in chunks)
        rows.append((fewest, sum(waiting[chunk] - fewest for chunk in chunks if chunk not in ends)))
    table = np.array(rows, float)
    return table[:, :1], table[:, 1:]


def _least_pace(job: Job) -> float:
    """In any layout. The hosts' usual delays are left out, as their share depends on the step."""
    uneven = job.unevenness
    steady = usual_pace(replace(job, unevenness=replace(uneven, usual_delay_s=0.0)))
    return steady * math.exp(-_JITTER_SPREADS * uneven.jitter - uneven.jitter**2)
