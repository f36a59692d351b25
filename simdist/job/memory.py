"""A GPU's allocated memory through one step: the footprints of its work, summed in program order."""

from collections import Counter
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import starmap, zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simdist.cost.memory import needed_bytes
from simdist.cost.optimizers import OPTIMIZERS
from simdist.job.job import Job, TimedLayer
from simdist.job.pass_memory import PassMemory
from simdist.job.pipeline_schedules import Kind, PipelineSchedule, StagePosition
from simdist.job.resident import Held, host_bytes, resident, total_of
from simdist.models.footprint import NOTHING, PARTS, Footprint

Layers = tuple[TimedLayer, ...]


@dataclass(frozen=True)
class MemoryUse:
    """Of the fullest GPU at its peak, and of the fullest host, in whole bytes."""

    by_part: dict[str, int]
    when: str
    stage: int
    needed_bytes: int  # with the allocator's and the runtime's share
    capacity_bytes: int
    host_bytes: int
    host_capacity_bytes: int | None

    @classmethod
    def of(cls, job: Job, stages: Iterable[int] | None = None) -> "MemoryUse":
        """On the fullest of these stages, or of all."""
        timeline, host = MemoryTimeline(job), job.cluster.node.host_memory_bytes
        needed = {stage: timeline.needed_bytes(stage) for stage in stages or range(job.layout.pipeline)}
        stage = max(needed, key=timeline.peak_bytes)
        step = timeline.step(stage)
        return cls(
            by_part={part: round(step.peak.get(part, 0.0)) for part in PARTS},
            when=step.when,
            stage=stage,
            needed_bytes=round(max(needed.values())),
            capacity_bytes=round(job.gpu.memory_bytes),
            host_bytes=round(host_bytes(job)),
            host_capacity_bytes=round(host) if host else None,
        )

    @property
    def overfills_gpu(self) -> bool:
        return self.needed_bytes > self.capacity_bytes

    @property
    def overfills_host(self) -> bool:
        return self.host_capacity_bytes is not None and self.host_bytes > self.host_capacity_bytes

    @property
    def is_too_large(self) -> bool:
        return self.overfills_gpu or self.overfills_host


class Stretch(NamedTuple):
    """One layer's pass, or what happens between passes."""

    footprint: Footprint
    seconds: float = 0.0


class _Pass(NamedTuple):
    """What a pass's footprint depends on, besides its chunk's layers."""

    kind: Kind
    first: bool = False  # it is of the step's first micro-batch
    last: bool = False


class _Order(NamedTuple):
    """A stage's passes. The few unlike ones are listed once, each with its chunk."""

    unlike: tuple[tuple[_Pass, int], ...]
    indices: NDArray[np.int32]


class MemoryTimeline:
    """Of one job. Nothing is simulated: a stage's order of passes says what is allocated when."""

    def __init__(self, job: Job) -> None:
        self.job, self._layers = job, PassMemory(job)
        # These go by layers, and not by stage, so that they hold for any cut.
        self._pass = cache(lambda one, layers: Footprint.chain(self._footprints(one, layers)))
        self._sizes = cache(lambda one, layers: _sizes(self._pass(one, layers)))
        self._ends = cache(lambda layers: (self._resident(layers), self._update(layers)))
        self._peaks: dict[tuple[int, tuple[Layers, ...]], tuple[float, float]] = {}

    def recut(self, job: Job) -> "MemoryTimeline":
        """That of the same job with its pipeline cut elsewhere. What both have is summed once."""
        other = copy(self)
        other.job = job
        return other

    def step(self, stage: int) -> Footprint:
        """A whole step on one of a stage's GPUs, from an empty card."""
        order, (held, update) = self._order(stage), self._ends(tuple(self.job.stage_layers(stage)))
        unlike = [self._pass(one, self.job.chunks[chunk]) for one, chunk in order.unlike]
        return Footprint.chain([held, *map(unlike.__getitem__, order.indices.tolist()), update])

    def peak_bytes(self, stage: int) -> float:
        """That of `step`, without its parts."""
        return self._peaks_of(stage)[0]

    def needed_bytes(self, stage: int) -> float:
        """What a stage's GPUs must have: the step's peak, with the allocator's and the runtime's share."""
        job = self.job
        if job.replay:  # its allocations were replayed by the allocator's own rules
            return needed_bytes(job.replay.least_reserved_bytes, job.gpu, job.layout.gpus)
        peak_bytes, working_bytes = self._peaks_of(stage)
        return needed_bytes(peak_bytes, job.gpu, job.layout.gpus, working_bytes, job.recomputed_share)

    def position(self, stage: int) -> StagePosition:
        """The stage with the fewest micro-batches that reach the same peak. Its order is the timeline's."""
        job, whole = self.job, self.job.layout.position(stage)
        if job.layout.pipeline == 1 and job.gradients.zero_stage > 1 and not job.syncs_every_pass:
            return whole._replace(micro_batches=min(whole.micro_batches, 3))  # the first and last are special
        return job.layout.schedule.shortened(whole)

    def stretches(self, stage: int) -> list[Stretch]:
        """The step layer by layer, from what is resident to the update."""
        job, order, layers = self.job, self._order(stage), tuple(self.job.stage_layers(stage))
        held, update = self._ends(layers)
        stretches = [Stretch(held)]
        for one, chunk in map(order.unlike.__getitem__, order.indices):
            footprints = self._footprints(one, job.chunks[chunk])
            seconds = [getattr(layer, one.kind).seconds for layer in job.chunks[chunk]]
            if one.kind != "forward":
                seconds = seconds[::-1] if len(footprints) == len(seconds) else [sum(seconds)]
            stretches += starmap(Stretch, zip_longest(footprints, seconds, fillvalue=0.0))
        return [*stretches, Stretch(update, job.update_s(job.updated_parameters(layers)))]

    def _order(self, stage: int) -> _Order:
        return _order_of(self.job.layout.schedule, self.position(stage))

    def _peaks_of(self, stage: int) -> tuple[float, float]:
        """The most bytes that are ever live: of all parts, and of activations and logits."""
        chunks = self.job.chunks
        key = stage, tuple(chunks[chunk] for chunk in self.job.layout.chunks_of(stage))
        if key not in self._peaks:
            order, (held, update) = self._order(stage), self._ends(sum(key[1], ()))
            sizes = np.array([self._sizes(one, chunks[chunk]) for one, chunk in order.unlike]).T
            in_order = sizes.take(order.indices, axis=1)
            after = in_order[:2].cumsum(axis=1)
            passing_bytes, working_bytes = (after + in_order[2:]).max(axis=1).tolist()
            updating_bytes = float(after[0, -1]) + update.peak_bytes
            self._peaks[key] = held.net_bytes + max(passing_bytes, updating_bytes), working_bytes
        return self._peaks[key]

    def _footprints(self, one: _Pass, layers: Layers) -> list[Footprint]:
        if one.kind == "forward":
            return self._layers.forward(layers)
        footprints = self._layers.backward(layers, first=one.first, last=one.last)
        if not self.job.layout.schedule.splits_backward:
            return footprints
        # What the layers saved is freed only by the later pass that makes the weights' gradients.
        whole = Footprint.chain(footprints)
        return [Footprint(whole.net, {}) if one.kind == "weights" else Footprint({}, whole.peak, whole.when)]

    def _held(self, layers: Layers) -> Counter[Held]:
        return Counter(map(self._layers.held, layers))

    def _resident(self, layers: Layers) -> Footprint:
        buffer_bytes = max(layer.layer.memory.buffer_bytes for layer in set(layers))
        return Footprint.of([*resident(self.job, self._held(layers)).items(), ("activations", buffer_bytes)])

    def _update(self, layers: Layers) -> Footprint:
        """The optimizer's temporaries."""
        job, numerics, update, held = self.job, self.job.numerics, self.job.update, self._held(layers)
        if update.host_bytes_per_s or job.gradients.servers:
            return NOTHING
        total, largest, kind = (
            total_of(held),
            max(one.largest for one in held),
            OPTIMIZERS[numerics.optimizer],
        )
        copy_bytes, freed_bytes = 0 if numerics.is_fused else kind.unfused_copies * numerics.update_bytes, 0.0
        if update.widens_gradients:  # DeepSpeed flattens them first, and frees that copy before it updates
            copy_bytes = numerics.update_bytes + max(
                copy_bytes, numerics.gradient_bytes * job.gradients.by_tensor
            )
            if job.gradients.sums == "first":  # only this GPU's shard of them is kept
                freed_bytes = total.arriving_bytes - total.updated * numerics.gradient_bytes
        at_once = largest if update.in_backward else min(total.updated, update.most_at_once)
        temporary_bytes = copy_bytes * at_once + 4 * kind.loop_copies * largest
        return Footprint.of(
            [("gradients", -freed_bytes), ("optimizer", temporary_bytes)], "the optimizer step"
        )


@lru_cache(maxsize=2**12)  # a search meets a few thousand positions
def _order_of(schedule: PipelineSchedule, at: StagePosition) -> _Order:
    numbers: dict[tuple[Kind, int, bool, bool], int] = {}
    last = at.micro_batches - 1
    keys = (
        (kind, chunk, False, False) if kind == "forward" else (kind, chunk, batch == 0, batch == last)
        for kind, chunk, batch in schedule.order(at)
    )
    indices = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)
    return _Order(tuple((_Pass(kind, *ends), chunk) for kind, chunk, *ends in numbers), indices)


def _sizes(footprint: Footprint) -> tuple[float, ...]:
    """Its net change, and its peak above that: each of all parts, and of activations and logits."""
    net, peak = (
        one.get("activations", 0.0) + one.get("logits", 0.0) for one in (footprint.net, footprint.peak)
    )
    return footprint.net_bytes, net, footprint.peak_bytes - footprint.net_bytes, peak - net
