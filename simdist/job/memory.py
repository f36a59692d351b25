"""A GPU's allocated memory through one step: the footprints of its work, summed in program order."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import starmap, zip_longest
from typing import NamedTuple

from simdist.cost.memory import needed_bytes
from simdist.cost.optimizers import OPTIMIZERS
from simdist.job.job import Job, TimedLayer
from simdist.job.pass_memory import PassMemory
from simdist.job.pipeline_schedules import Kind, StagePosition
from simdist.job.resident import Held, host_bytes, resident, total_of
from simdist.models.footprint import NOTHING, PARTS, Footprint, Parts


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
        stage = max(needed, key=lambda stage: timeline.step(stage).peak_bytes)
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


class _PassKey(NamedTuple):
    """What a pass's footprint depends on."""

    kind: Kind
    layers: tuple[TimedLayer, ...]
    first: bool = False  # it is of the step's first micro-batch
    last: bool = False


class MemoryTimeline:
    """Of one job. Nothing is simulated: a stage's order of passes says what is allocated when."""

    def __init__(self, job: Job) -> None:
        self.job, self._layers = job, PassMemory(job)
        self._pass = cache(lambda key: Footprint.chain(self._footprints(key)))
        self._passes = cache(lambda stage: [*map(self._pass, self._order(stage))])
        self._steps: dict[int, Footprint] = {}

    def step(self, stage: int) -> Footprint:
        """A whole step on one of a stage's GPUs, from an empty card."""
        if stage not in self._steps:
            self._steps[stage] = Footprint.chain(
                [self._resident(stage), *self._passes(stage), self._update(stage)]
            )
        return self._steps[stage]

    def needed_bytes(self, stage: int) -> float:
        """What a stage's GPUs must have: the step's peak, with the allocator's and the runtime's share."""
        job, live, most = self.job, 0.0, 0.0
        if job.replay:  # its allocations were replayed by the allocator's own rules
            return needed_bytes(job.replay.least_reserved_bytes, job.gpu, job.layout.gpus)
        for one in self._passes(stage):
            most, live = max(most, live + _working_bytes(one.peak)), live + _working_bytes(one.net)
        return needed_bytes(self.step(stage).peak_bytes, job.gpu, job.layout.gpus, most, job.recomputed_share)

    def position(self, stage: int) -> StagePosition:
        """The stage with the fewest micro-batches that reach the same peak. Its order is the timeline's."""
        job, whole = self.job, self.job.layout.position(stage)
        if job.layout.pipeline == 1 and job.gradients.zero_stage > 1 and not job.syncs_every_pass:
            return whole._replace(micro_batches=min(whole.micro_batches, 3))  # the first and last are special
        return job.layout.schedule.shortened(whole)

    def stretches(self, stage: int) -> list[Stretch]:
        """The step layer by layer, from what is resident to the update."""
        job, stretches = self.job, [Stretch(self._resident(stage))]
        for key in self._order(stage):
            footprints = self._footprints(key)
            seconds = [getattr(layer, key.kind).seconds for layer in key.layers]
            if key.kind != "forward":
                seconds = seconds[::-1] if len(footprints) == len(seconds) else [sum(seconds)]
            stretches += starmap(Stretch, zip_longest(footprints, seconds, fillvalue=0.0))
        update_s = job.update_s(job.updated_parameters(job.stage_layers(stage)))
        return [*stretches, Stretch(self._update(stage), update_s)]

    def _order(self, stage: int) -> Iterator[_PassKey]:
        position, chunks = self.position(stage), self.job.chunks
        for kind, chunk, batch in self.job.layout.schedule.order(position):
            ends = () if kind == "forward" else (batch == 0, batch == position.micro_batches - 1)
            yield _PassKey(kind, chunks[chunk], *ends)

    def _footprints(self, key: _PassKey) -> list[Footprint]:
        if key.kind == "forward":
            return self._layers.forward(key.layers)
        footprints = self._layers.backward(key.layers, first=key.first, last=key.last)
        if not self.job.layout.schedule.splits_backward:
            return footprints
        # What the layers saved is freed only by the later pass that makes the weights' gradients.
        whole = Footprint.chain(footprints)
        return [Footprint(whole.net, {}) if key.kind == "weights" else Footprint({}, whole.peak, whole.when)]

    def _held(self, stage: int) -> Counter[Held]:
        return Counter(map(self._layers.held, self.job.stage_layers(stage)))

    def _resident(self, stage: int) -> Footprint:
        buffer_bytes = max(layer.layer.memory.buffer_bytes for layer in self.job.stage_layers(stage))
        return Footprint.of([*resident(self.job, self._held(stage)).items(), ("activations", buffer_bytes)])

    def _update(self, stage: int) -> Footprint:
        """The optimizer's temporaries."""
        job, numerics, update, held = self.job, self.job.numerics, self.job.update, self._held(stage)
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


def _working_bytes(parts: Parts) -> float:
    return parts.get("activations", 0.0) + parts.get("logits", 0.0)
