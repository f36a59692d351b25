"""A GPU's allocated memory through one step: the footprints of its work, summed in program order."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from simdist.cost.memory import needed_bytes
from simdist.cost.optimizers import OPTIMIZERS
from simdist.job.job import Job, TimedLayer
from simdist.job.pipeline_schedules import Action
from simdist.job.resident import Held, held_by, host_bytes, resident
from simdist.models.footprint import NOTHING, PARTS, Change, Footprint, Parts

_FORWARD, _BACKWARD, _UPDATE = "the forward pass", "the backward pass", "the optimizer step"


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


class _Place(NamedTuple):
    """What a layer's footprint depends on, besides the layer."""

    is_first: bool
    is_last: bool
    stays_gathered: bool  # from its forward pass to its backward pass
    scattered_bytes: float  # FSDP's buffer for the layer that went backward just before it


class MemoryTimeline:
    """Of one job. Nothing is simulated: a stage's order of passes says what is allocated when."""

    def __init__(self, job: Job) -> None:
        self.job, self._gradients = job, job.gradients
        self._held = cache(lambda layer: held_by(job, layer))
        self._layer_forward, self._layer_backward = cache(self._make_forward), cache(self._make_backward)
        self.step = cache(self._make_step)  # a whole step on one of a stage's GPUs, from an empty card
        self._passes_of = cache(lambda stage: [self._pass(*key) for key in self._passes(stage)])
        self._pass = cache(lambda *key: Footprint.chain([one.footprint for one in self._stretches(*key)]))

    def needed_bytes(self, stage: int) -> float:
        """What a stage's GPUs must have: the step's peak, with the allocator's and the runtime's share."""
        live = most = 0.0
        for one in self._passes_of(stage):
            most, live = max(most, live + _working_bytes(one.peak)), live + _working_bytes(one.net)
        job = self.job
        return needed_bytes(self.step(stage).peak_bytes, job.gpu, job.layout.gpus, most, job.recomputes)

    def _make_step(self, stage: int) -> Footprint:
        return Footprint.chain([self._resident(stage), *self._passes_of(stage), self._update(stage)])

    def stretches(self, stage: int) -> list[Stretch]:
        """The same step layer by layer. Of many like micro-batches, only the first few and the last appear."""
        layers = self.job.stage_layers(stage)
        update = Stretch(self._update(stage), self.job.update_s(self.job.updated_parameters(layers)))
        passes = (one for key in self._passes(stage) for one in self._stretches(*key))
        return [Stretch(self._resident(stage)), *passes, update]

    def _passes(self, stage: int) -> Iterator[tuple[str, tuple[TimedLayer, ...], bool, bool]]:
        """Each pass's kind and layers, and whether its micro-batch is the step's first, or its last."""
        layout, chunks = self.job.layout, self.job.chunks
        position = layout.schedule.shortened(layout.position(stage))
        order: Iterable[Action] = layout.schedule.order(position)
        for kind, chunk, batch in order:
            is_forward = kind == "forward"
            yield (
                kind,
                chunks[chunk],
                is_forward or batch == 0,
                is_forward or batch == position.micro_batches - 1,
            )

    def _resident(self, stage: int) -> Footprint:
        buffer_bytes = max(layer.layer.memory.buffer_bytes for layer in set(self.job.stage_layers(stage)))
        return Footprint.of(
            [*resident(self.job, self._counted(stage)).items(), ("activations", buffer_bytes)], _FORWARD
        )

    def _counted(self, stage: int) -> Mapping[Held, int]:
        counts: Counter[Held] = Counter()
        for layer, count in Counter(self.job.stage_layers(stage)).items():
            counts[self._held(layer)] += count
        return counts

    def _stretches(self, kind: str, layers: tuple[TimedLayer, ...], first: bool, last: bool) -> list[Stretch]:
        placed = list(zip(layers, self._places(layers), strict=True))
        if kind == "forward":
            ended = Footprint.chain([layer.layer.memory.after_forward for layer in layers])
            return [
                *(Stretch(self._layer_forward(*one), one[0].forward.seconds) for one in placed),
                Stretch(ended),
            ]
        back = [
            Stretch(self._layer_backward(*one, first, last), one[0].backward.seconds) for one in placed[::-1]
        ]
        if not self.job.layout.schedule.splits_backward:
            return [Stretch(self._buckets(1)), *back, Stretch(self._closing(layers, first))]
        # What the layers saved is freed only by the later pass that makes the weights' gradients.
        whole = Footprint.chain([one.footprint for one in back])
        seconds = sum(getattr(layer, kind).seconds for layer in layers)
        return [
            Stretch(
                Footprint(whole.net, {}) if kind == "weights" else Footprint({}, whole.peak, whole.when),
                seconds,
            )
        ]

    def _places(self, layers: tuple[TimedLayer, ...]) -> Iterator[_Place]:
        last = len(layers) - 1
        if not (self.job.gathers_every_pass or self._tied_bytes or self.job.offload.activations):
            return iter([_Place(False, False, False, 0.0)] * len(layers))
        first_kept = len(layers) - self.job.layers_kept_gathered
        scattered = [self._scatter_bytes(layer) * self._has_root for layer in layers[1:last]] + [0.0, 0.0]
        return (_Place(at == 0, at == last, at >= first_kept, scattered[at]) for at in range(len(layers)))

    def _make_forward(self, layer: TimedLayer, place: _Place) -> Footprint:
        work, size_bytes = layer.layer.memory.forward, self._held(layer).gathered_bytes
        before: list[Change] = []
        after: list[Change] = []
        if self._has_root and place.is_first:
            before = [("gathered", self._root_bytes * (1 + self._is_buffered))]
            after = [("gathered", self._ahead_bytes - self._root_bytes * self._is_buffered)]
        elif self.job.gathers_every_pass and not (self._has_root and place.is_last):
            buffer_bytes = size_bytes * self._is_buffered
            before = [("gathered", size_bytes + buffer_bytes), ("gathered", -buffer_bytes)]
            after = [("gathered", -size_bytes * (not place.stays_gathered))]
        if self.job.offload.activations and not place.is_last:
            after.append(("activations", -layer.offloaded_bytes))
        if self.job.offload.activations and place.is_first:
            after.append(("activations", self._in_transit_bytes))
        return _between(before, work, after, _FORWARD)

    def _make_backward(self, layer: TimedLayer, place: _Place, first: bool, last: bool) -> Footprint:
        job, held, memory = self.job, self._held(layer), layer.layer.memory
        before: list[Change] = []
        if job.offload.activations and not place.is_last:
            before.append(("activations", layer.offloaded_bytes - self._in_transit_bytes * place.is_first))
        if self._has_root:
            return self._under_fsdp(layer, place, before, first, last)
        after: list[Change] = []
        if job.gathers_every_pass:
            before.append(("gathered", held.gathered_bytes * (not place.stays_gathered)))
            after.append(("gathered", -held.gathered_bytes))
        # The head's gradient of a tied table waits for the embedding's, and their sum is a third.
        tied = self._tied_bytes * place.is_last
        stays = first and self._gradients.stay_as_they_come
        if stays or tied:
            after.append(("gradients", -held.arriving_bytes * (not stays)))
        if self._tied_bytes and place.is_first:
            waiting = self._tied_bytes * (2 - stays)
            after += [("gradients", waiting), ("gradients", -waiting - self._tied_bytes)]
        after += self._summed(held, first, last)
        return _between(before, memory.backward if stays or tied else memory.accumulating, after, _BACKWARD)

    def _under_fsdp(
        self, layer: TimedLayer, place: _Place, before: list[Change], first: bool, last: bool
    ) -> Footprint:
        """A unit's gradients stay until it ends, and are then copied into one buffer to be scattered."""
        held, work = self._held(layer), layer.layer.memory.backward
        summed, scatters = self._summed(held, first, last), self.job.syncs_every_pass or last
        if place.is_last:  # its unit is the root, which ends with the first layer
            return _between(before, work, summed, _BACKWARD)
        units = [layer, self.job.chunks[0][-1]] if place.is_first else [layer]
        gathered = self._root_bytes if place.is_first else held.gathered_bytes
        arrived = sum(self._held(one).arriving_bytes for one in units)
        scatter, tied = sum(map(self._scatter_bytes, units)) * scatters, self._tied_bytes * place.is_first
        before.append(
            ("gathered", -self._ahead_bytes if place.is_first else gathered * (not place.stays_gathered))
        )
        after: list[Change] = [
            ("gradients", tied),
            ("gradients", -2 * tied),
            ("gathered", -gathered - place.scattered_bytes * scatters),
            ("gathered", scatter),
            ("gradients", -arrived),
            *summed,
            ("gathered", -scatter * place.is_first),
        ]
        return _between(before, work, after, _BACKWARD)

    def _summed(self, held: Held, first: bool, last: bool) -> list[Change]:
        """What a layer's gradients add to the sums that last until the update, beside any that just stay."""
        job, gradients = self.job, self._gradients
        if gradients.stay_as_they_come or gradients.has_sums_ready or job.update.in_backward:
            return []
        whole = held.trained * self._reduced_bytes
        shard = held.updated * job.numerics.gradient_bytes * (not job.offloads_gradients)
        if job.syncs_every_pass:  # a later pass fills a second shard, unless FSDP adds as it goes
            return [("gradients", shard * (first or not self._has_root))]
        return [("gradients", whole * (first - last) + shard * last)]

    def _buckets(self, sign: int) -> Footprint:
        return Footprint.of([("gradients", sign * self._gradients.passing_bytes)], _BACKWARD)

    def _closing(self, layers: tuple[TimedLayer, ...], first: bool) -> Footprint:
        """The buckets are freed, and any second shard is added to the first."""
        has_second = self.job.syncs_every_pass and not (first or self._has_root)
        second = [
            one for layer in layers for one in self._summed(self._held(layer), first, False)
        ] * has_second
        return Footprint.chain([self._buckets(-1), Footprint.of((part, -size) for part, size in second)])

    def _update(self, stage: int) -> Footprint:
        job, numerics, counts = self.job, self.job.numerics, self._counted(stage)
        if job.update.host_bytes_per_s or self._gradients.servers:
            return NOTHING
        updated = sum(held.updated * count for held, count in counts.items())
        largest, kind = max(held.largest for held in counts), OPTIMIZERS[numerics.optimizer]
        at_once = largest if job.update.in_backward else min(updated, job.update.most_at_once)
        copy_bytes = kind.unfused_copies * numerics.update_bytes * (not numerics.is_fused)
        changes: list[Change] = []
        if job.update.widens_gradients and not self._gradients.by_tensor:
            copy_bytes += numerics.update_bytes
        elif (
            job.update.widens_gradients
        ):  # a flat copy of the gradients is widened, and freed before the update
            copy_bytes = numerics.update_bytes + max(numerics.gradient_bytes, copy_bytes)
        if job.update.widens_gradients and self._gradients.stay_as_they_come:  # only this GPU's shard is kept
            arrived = sum(held.arriving_bytes * count for held, count in counts.items())
            changes = [("gradients", updated * numerics.gradient_bytes - arrived)]
        changes.append(("optimizer", copy_bytes * at_once + 4 * kind.loop_copies * largest))
        return Footprint.of(changes, _UPDATE)

    def _scatter_bytes(self, layer: TimedLayer) -> float:
        return self._held(layer).trained * self._reduced_bytes

    @cached_property
    def _reduced_bytes(self) -> int:
        """Of a gradient until it is scattered. Sending it in 16 bits is FSDP's `reduce_dtype`."""
        numerics = self.job.numerics
        return numerics.layer_bytes if self._gradients.codec.kind == "fp16" else numerics.gradient_bytes

    @cached_property
    def _has_root(self) -> bool:
        """FSDP gathers the first and the last layer as one unit, which it keeps for a whole micro-batch."""
        return self.job.gathers_every_pass and not self._gradients.by_tensor and len(self.job.chunks[0]) > 1

    @cached_property
    def _is_buffered(self) -> bool:
        """FSDP gathers into a buffer, and copies the weights out of it."""
        return self._has_root and self.job.layout.shards(expert=False).size > 1

    @cached_property
    def _root_bytes(self) -> float:
        return sum(self._held(self.job.chunks[0][end]).gathered_bytes for end in (0, -1))

    @cached_property
    def _ahead_bytes(self) -> float:
        sizes = (self._held(layer).gathered_bytes for layer in set(self.job.chunks[0][1:-1]))
        return (
            max(sizes, default=0.0)
            * self._gradients.prefetch
            * (self._is_buffered or self.job.offload.weights)
        )

    @cached_property
    def _in_transit_bytes(self) -> float:
        """One layer's activations are on their way while the next one runs."""
        return max((layer.offloaded_bytes for layer in self.job.chunks[0][:-1]), default=0.0)

    @cached_property
    def _tied_bytes(self) -> float:
        """Of the head's gradient for the embedding's table, where one GPU holds both."""
        last = self.job.chunks[-1][-1]
        shared = (one for one in last.layer.tensors if one.trained and one not in last.tensors)
        return sum(one.size for one in shared) * self.job.numerics.layer_bytes


def _working_bytes(parts: Parts) -> float:
    return parts.get("activations", 0.0) + parts.get("logits", 0.0)


def _between(before: list[Change], work: Footprint, after: list[Change], when: str) -> Footprint:
    if not any(size_bytes for _, size_bytes in before + after):
        return work
    return Footprint.chain([Footprint.of(before, when), work, Footprint.of(after, when)])
