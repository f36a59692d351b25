"""Floors on one job's step, for pruning. No figure that is reported comes from here.

Each is the length of a chain of ops of which every one has to wait for the one before it, timed as if it had
its links and its GPU to itself. Sharing only ever slows an op, so the engine's step is no shorter.
"""

from collections import deque
from functools import cache
from itertools import accumulate

import numpy as np

from simdist.analysis.search.gradients import ChunkSync, chunk_sync
from simdist.analysis.search.wires import WireCache
from simdist.job.job import Job, TimedLayer
from simdist.schedules.alignment import aligned
from simdist.schedules.conditions import draw_conditions, steps_overlap
from simdist.schedules.draft import stage_order
from simdist.schedules.orders import Kind
from simdist.schedules.sharding import gathers_every_pass

KINDS: tuple[Kind, ...] = ("forward", "backward", "weights")


class Bounds:
    def __init__(self, job: Job, wires: WireCache) -> None:
        self.job = job = aligned(job)[0]  # what the engine is given
        self.layout, self.paces = job.layout, _paces(job)
        self._wires, self._gradient_wires = (
            wires.of(job.cluster, transport) for transport in (job.model_transport, job.gradients.transport)
        )
        self._layer_s = cache(lambda timed, pace: self._wires.pass_s(job, timed, pace))
        self._owned = cache(self._owned_parameters)
        costs: dict[object, tuple[dict[Kind, float], ChunkSync]] = {}
        keys = [(layers, self.paces[chunk % len(self.paces)]) for chunk, layers in enumerate(job.chunks)]
        for chunk, key in enumerate(keys):
            costs[key] = costs.get(key) or self._chunk_costs(chunk, key[1])
        self.pass_s, self.syncs = ([costs[key][part] for key in keys] for part in (0, 1))
        self.send_s = {"forward": self._sends_s(1), "backward": self._sends_s(-1)}

    def quick_s(self) -> float:
        """Each stage waits for its first input, runs all its passes, and sends its last gradient back."""
        if steps_overlap(self.job):
            return self._overlapping_s()
        stages, least_s = self.layout.pipeline, 0.0
        if stages == 1:
            return self._unpiped_s()
        arrives_s = [0.0, *accumulate(self._hop_s("forward", chunk) for chunk in range(stages))]
        returns_s = 0.0
        for stage in range(stages):
            end_s = arrives_s[stage] + self._busy_s(stage)
            least_s = max(least_s, end_s + self._closing_s(stage))
            if not self.layout.defers_weight_gradients:
                least_s = max(least_s, end_s + returns_s + self._closing_s(0))
            sent_s = (
                self.send_s["backward"][stage + 1] if stage + 1 < stages and self.job.overlap_sends else 0.0
            )
            returns_s += self.pass_s[stage]["backward"] + sent_s
        return least_s

    def close_s(self) -> float:
        """The longest chain through every pass of every stage. It takes time in proportion to them."""
        if steps_overlap(self.job) or self.layout.pipeline == 1:
            return self.quick_s()
        ends_s, summed_s = self._walk()
        return max(self._closing_s(stage, summed_s, end_s) + end_s for stage, end_s in enumerate(ends_s))

    def _overlapping_s(self) -> float:
        """Whichever GPU ends the warm-up last still has all its work to do in each measured step."""
        return min(map(self._busy_s, range(self.layout.pipeline)))

    def _unpiped_s(self) -> float:
        job, passes, sync = self.job, self.layout.micro_batches, self.syncs[0]
        gradients, busy_s = job.gradients, self._busy_s(0)
        launch_s = passes * sum(getattr(layer, kind).launch_s for layer in job.chunks[0] for kind in KINDS)
        gathers = gradients.overlap_gather * sync.gather_s
        if gathers_every_pass(job):  # in both passes, but for the last layer, which is still there
            gathers = passes * (2 * sync.gather_s - sync.last_gather_s)
        stream_s = gathers + sync.reduce_s * (
            passes if gradients.zero_stage > 1 or gradients.every_pass else 1
        )
        # While that stream is busy, the GPU is in a collective of its own, or idle, or works more slowly.
        work_s = sum(
            work.seconds for layer in job.chunks[0] for kind in KINDS for work in getattr(layer, kind).work
        )
        drag = gradients.transport.drag * gradients.overlap
        dragged_s = (
            (max(stream_s, sync.across_s) - (busy_s - passes * work_s * self.paces[0])) * drag / (1 + drag)
        )
        late_s = max(self._gathered_s(0) - self.pass_s[0]["forward"], 0.0)
        chains_s = busy_s + late_s + self._summing_s(0), busy_s + dragged_s, stream_s, sync.across_s, launch_s
        return max(chains_s) + self._update_s(0)

    def _walk(self) -> tuple[list[float], list[float]]:
        """When each stage's last pass ends, and when each chunk's gradients are complete."""
        layout, blocking = self.layout, not self.job.overlap_sends
        orders = [deque(stage_order(layout, stage)) for stage in range(layout.pipeline)]
        clocks, summed_s = [0.0] * len(orders), [0.0] * layout.chunks
        arrived = {("forward", 0, batch): 0.0 for batch in range(layout.micro_batches)}
        gathered_s = list(map(self._gathered_s, range(layout.chunks)))
        ready = [0]
        while ready:
            stage = ready.pop()
            order, clock = orders[stage], clocks[stage]
            while order:
                kind, chunk, batch = order[0]
                if kind == "forward" or (kind == "backward" and chunk < layout.chunks - 1):
                    if order[0] not in arrived:
                        break
                    clock = max(clock, arrived.pop(order[0]))
                order.popleft()
                clock = summed_s[chunk] = max(clock + self.pass_s[chunk][kind], gathered_s[chunk])
                if kind != "weights" and (send_s := self.send_s[kind][chunk]):
                    target = chunk + (1 if kind == "forward" else -1)
                    arrived[kind, target, batch] = clock + send_s
                    clock += send_s * blocking
                    ready.append(target % len(orders))
            clocks[stage] = clock
        return clocks, summed_s

    def _busy_s(self, stage: int) -> float:
        chunks = range(stage, self.layout.chunks, self.layout.pipeline)
        busy_s = sum(sum(self.pass_s[chunk].values()) for chunk in chunks)
        if not self.job.overlap_sends:
            busy_s += sum(sends_s[chunk] for sends_s in self.send_s.values() for chunk in chunks)
        return busy_s * self.layout.micro_batches

    def _hop_s(self, kind: Kind, chunk: int) -> float:
        return self.pass_s[chunk][kind] + self.send_s[kind][chunk]

    def _gathered_s(self, chunk: int) -> float:
        """The earliest end of a chunk's first forward pass, whose weights come behind its stage's earlier ones."""
        if not self.job.gradients.overlap_gather or gathers_every_pass(self.job):
            return 0.0
        earlier = self.syncs[chunk % self.layout.pipeline : chunk : self.layout.pipeline]
        return sum(sync.gather_s for sync in earlier) + self.syncs[chunk].gathered_pass_s

    def _closing_s(self, stage: int, summed_s: list[float] | None = None, end_s: float = 0.0) -> float:
        """From the end of a stage's passes to the end of the step."""
        summing_s = self._summing_s(stage)
        if (
            summed_s and self.job.gradients.overlap
        ):  # later chunks' gradients come first, and earlier ones queue
            chunks = range(stage, self.layout.chunks, self.layout.pipeline)
            queued_s = accumulate((self.syncs[chunk].reduce_s for chunk in chunks), initial=0.0)
            for chunk, behind_s in zip(chunks, queued_s, strict=False):
                if self.syncs[chunk].reduce_s:
                    summing_s = max(
                        summing_s, summed_s[chunk] + self.syncs[chunk].reduced_after_s + behind_s - end_s
                    )
        return summing_s + self._update_s(stage)

    def _summing_s(self, stage: int) -> float:
        """A send that ends a stage's last pass may hide some of its gradients' traffic."""
        gradients, syncs = self.job.gradients, self.syncs[stage :: self.layout.pipeline]
        summing_s = (
            syncs[0].reduced_after_s if gradients.overlap else sum(s.reduce_s + s.across_s for s in syncs)
        )
        return max(summing_s - self.send_s["backward"][stage] * (not self.job.overlap_sends), 0.0)

    def _update_s(self, stage: int) -> float:
        """The optimizer, a gather that nothing hides, and the pause between steps."""
        job, layout, seconds = self.job, self.layout, self.job.step_overhead_s
        if not (job.gradients.overlap_gather or gathers_every_pass(job)):
            seconds += sum(sync.gather_s for sync in self.syncs[stage :: layout.pipeline])
        if job.gradients.servers or job.update.host_bytes_per_s:
            return seconds
        owned = sum(map(self._owned, job.stage_layers(stage)))
        return seconds + owned * job.update.bytes_per_parameter / job.stream_bytes_per_s * self.paces[stage]

    def _owned_parameters(self, layer: TimedLayer) -> float:
        sharded = self.job.gradients.zero_stage
        trained = (tensor for tensor in layer.tensors if tensor.trained)
        return sum(one.size / (self.layout.shards(one.expert).size if sharded else 1) for one in trained)

    def _chunk_costs(self, chunk: int, pace: float) -> tuple[dict[Kind, float], ChunkSync]:
        layers, layout = self.job.chunks[chunk], self.layout
        each_s = {kind: [self._layer_s(getattr(layer, kind), pace) for layer in layers] for kind in KINDS}
        pass_s = {kind: sum(seconds) for kind, seconds in each_s.items()}
        if layout.pipeline > 1:  # the host starts launching a pass only when its input has come
            for kind in KINDS[:2]:
                pass_s[kind] = max(pass_s[kind], sum(getattr(layer, kind).launch_s for layer in layers))
        completing_s = each_s["weights" if layout.defers_weight_gradients else "backward"]
        return pass_s, chunk_sync(self.job, chunk, self._gradient_wires, each_s["forward"], completing_s)

    def _sends_s(self, direction: int) -> list[float]:
        """By the chunk that sends; 0 at the end of the line."""
        job, layout, sends_s = self.job, self.layout, [0.0] * self.layout.chunks
        for before in range(layout.chunks - 1):
            chunk, size_bytes = before + (direction < 0), job.chunks[before][-1].layer.output_bytes
            by_stage = self._wires.send_s(layout.lockstep, layout.pipeline, direction, size_bytes)
            sends_s[chunk] = by_stage[chunk % layout.pipeline] + job.send_overhead_s
        return sends_s


def _paces(job: Job) -> list[float]:
    """By stage: the slowest replica's, averaged over the draws.

    A longest chain is convex in the paces, so at their mean it is no longer than its own mean.
    """
    layout, draws = job.layout, draw_conditions(job, exact=False)[0]
    if steps_overlap(job):
        return [min(float(draw.pace.min()) for draw in draws)] * layout.pipeline
    replicas = (draw.pace[:: layout.lockstep, 0].reshape(layout.pipeline, -1) for draw in draws)
    return [float(pace) for pace in np.mean([one[:, one.sum(axis=0).argmax()] for one in replicas], axis=0)]
