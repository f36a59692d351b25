"""One pass's footprints: each layer's own, with what the job's strategies allocate around it."""

from collections.abc import Sequence
from functools import cache

from simdist.job.job import Job, TimedLayer
from simdist.job.resident import Held, held_by
from simdist.models.footprint import Change, Footprint


class _Pass:
    """Its layers are in model order. Strategies list their allocations before and after each one."""

    def __init__(self, layers: Sequence[TimedLayer], held: list[Held], work: list[Footprint]) -> None:
        self.layers, self.held, self.work = layers, held, work
        self.before: list[list[Change]] = [[] for _ in layers]
        self.after: list[list[Change]] = [[] for _ in layers]


class PassMemory:
    """Of one job."""

    def __init__(self, job: Job) -> None:
        self.job, self._gradients = job, job.gradients
        self.held = cache(lambda layer: held_by(job, layer))
        self._around = cache(_around)
        # The head's gradient for the embedding's table, where one GPU holds both.
        head = job.chunks[-1][-1]
        shared = (one for one in head.layer.tensors if one.trained and one not in head.tensors)
        self._tied_bytes = sum(one.size for one in shared) * job.numerics.layer_bytes
        # Of a gradient until it is scattered. Sending it in 16 bits is FSDP's `reduce_dtype`.
        is_narrowed = job.gradients.codec.kind == "fp16"
        self._reduced_bytes = job.numerics.layer_bytes if is_narrowed else job.numerics.gradient_bytes

    def forward(self, layers: Sequence[TimedLayer]) -> list[Footprint]:
        """One for each layer, and a last for what is freed as the pass ends."""
        one = _Pass(layers, [*map(self.held, layers)], [layer.layer.memory.forward for layer in layers])
        if self.job.has_root_unit:
            self._gather_units(one)
        elif self.job.gathers_every_pass:
            self._gather_layers(one, range(len(layers)), buffers=0)
        if self.job.offload.activations:  # they leave while the next layer runs
            for layer, after in zip(layers[:-1], one.after[1:], strict=True):
                after.append(("activations", -layer.offloaded_bytes))
        ended = Footprint.chain([layer.layer.memory.after_forward for layer in layers])
        return [*self._footprints(one, "the forward pass"), ended]

    def backward(self, layers: Sequence[TimedLayer], *, first: bool, last: bool) -> list[Footprint]:
        """One for each layer, in running order. The micro-batch may be the step's `first`, or its `last`."""
        stay = self.job.has_root_unit or (first and self._gradients.sums == "first")
        memories = [layer.layer.memory for layer in layers]
        one = _Pass(
            layers, [*map(self.held, layers)], [m.backward if stay else m.accumulating for m in memories]
        )
        one.before[-1].append(("gradients", self._gradients.passing_bytes))
        if self.job.offload.activations:
            for layer, before in zip(layers[:-1], one.before[1:], strict=True):
                before.append(("activations", layer.offloaded_bytes))
        if self._tied_bytes and self.job.layout.chunks == 1:
            self._join_tied_gradients(one, stay)
        elif self._tied_bytes and stay and layers[0] is self.job.chunks[0][0]:
            one.after[0].append(("gradients", -self._tied_bytes))  # it is added to the head's, from its pass
        if self.job.has_root_unit:
            self._scatter_units(one, first, last)
        else:
            self._sum_by_layer(one, first, last)
        one.after[0].append(("gradients", -self._gradients.passing_bytes))
        return self._footprints(one, "the backward pass")[::-1]

    def _footprints(self, one: _Pass, when: str) -> list[Footprint]:
        return [
            self._around(tuple(before), work, tuple(after), when) if before or after else work
            for before, work, after in zip(one.before, one.work, one.after, strict=True)
        ]

    def _gather_layers(self, one: _Pass, indices: range, buffers: int) -> None:
        """Each is gathered for its forward pass, through so many buffers, and let go unless it is kept."""
        for index in indices:
            size_bytes = one.held[index].gathered_bytes
            one.before[index] += [
                ("gathered", size_bytes * (1 + buffers)),
                ("gathered", -size_bytes * buffers),
            ]
            if not self.job.stays_gathered(index):
                one.after[index].append(("gathered", -size_bytes))

    def _gather_units(self, one: _Pass) -> None:
        """FSDP gathers into a buffer, and copies the weights out of it."""
        buffers, root_bytes = int(self.job.layout.shards(expert=False).size > 1), _root(one).gathered_bytes
        one.before[0].append(("gathered", root_bytes * (1 + buffers)))
        one.after[0].append(("gathered", self._prefetched_bytes(one) - root_bytes * buffers))
        self._gather_layers(one, range(1, len(one.layers) - 1), buffers)

    def _scatter_units(self, one: _Pass, first: bool, last: bool) -> None:
        """A unit's gradients are copied into one buffer, which is freed when the next unit's is made."""
        scatters, buffer_bytes = self.job.syncs_every_pass or last, 0.0
        one.before[0].append(("gathered", -self._prefetched_bytes(one)))
        for index in reversed(range(len(one.layers) - 1)):
            unit = one.held[index] if index else _root(one)
            if index and not self.job.stays_gathered(index):
                one.before[index].append(("gathered", unit.gathered_bytes))
            one.after[index].append(("gathered", -unit.gathered_bytes - buffer_bytes))
            buffer_bytes = unit.trained * self._reduced_bytes * scatters
            summed_bytes = self._summed_bytes(unit, first, last)
            one.after[index] += [
                ("gathered", buffer_bytes),
                ("gradients", summed_bytes - unit.arriving_bytes),
            ]
        one.after[0].append(("gathered", -buffer_bytes))

    def _sum_by_layer(self, one: _Pass, first: bool, last: bool) -> None:
        job, gradients = self.job, self._gradients
        # DeepSpeed's ZeRO 2 fills a second shard in each later micro-batch, and adds it to the first.
        has_second = gradients.by_tensor and job.syncs_every_pass and not first
        summed = [self._summed_bytes(held, first or has_second, last) for held in one.held]
        for index, held in enumerate(one.held):
            if job.gathers_every_pass:
                one.before[index].append(
                    ("gathered", held.gathered_bytes * (not self.job.stays_gathered(index)))
                )
                one.after[index].append(("gathered", -held.gathered_bytes))
            if summed[index]:
                one.after[index].append(("gradients", summed[index]))
        one.after[0].append(("gradients", -sum(summed) * has_second))

    def _join_tied_gradients(self, one: _Pass, stay: bool) -> None:
        """The head's gradient of a tied table waits for the embedding's, and their sum is a third."""
        tied_bytes = self._tied_bytes
        if not stay:
            one.work[-1] = one.layers[-1].layer.memory.backward
            one.after[-1].append(("gradients", -one.held[-1].arriving_bytes))
        coming_bytes = tied_bytes * (1 if stay else 2)  # the sum; and the embedding's, unless that stays
        one.after[0] += [("gradients", coming_bytes), ("gradients", -coming_bytes - tied_bytes)]

    def _summed_bytes(self, held: Held, first: bool, last: bool) -> float:
        """What these gradients add to the sums that last until the update, beside any that simply stay."""
        job = self.job
        if job.gradients.sums != "shards":
            return 0.0
        shard_bytes = 0.0 if job.offloads_gradients else held.updated * job.numerics.gradient_bytes
        if job.syncs_every_pass:
            return shard_bytes * first
        whole_bytes = held.trained * self._reduced_bytes
        return whole_bytes * first + (shard_bytes - whole_bytes) * last

    def _prefetched_bytes(self, one: _Pass) -> float:
        is_fetched = self.job.layout.shards(expert=False).size > 1 or self.job.offload.weights
        largest_bytes = max((held.gathered_bytes for held in one.held[1:-1]), default=0.0)
        return largest_bytes * self._gradients.prefetch * is_fetched


def _root(one: _Pass) -> Held:
    return Held(*map(sum, zip(one.held[0], one.held[-1], strict=True)))


def _around(before: tuple[Change, ...], work: Footprint, after: tuple[Change, ...], when: str) -> Footprint:
    return Footprint.chain([Footprint.of(before, when), work, Footprint.of(after, when)])
