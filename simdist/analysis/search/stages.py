"""The least that each part of a stage's step can take: its passes, its sends, and what closes the step."""

from functools import cache
from itertools import accumulate

import numpy as np

from simdist.analysis.search.gradients import ChunkSync, chunk_sync
from simdist.analysis.search.wires import Wires
from simdist.job.job import Job, TimedLayer
from simdist.schedules.conditions import draw_conditions, steps_overlap
from simdist.schedules.orders import Kind
from simdist.schedules.sharding import gathers_every_pass

KINDS: tuple[Kind, ...] = ("forward", "backward", "weights")


class StageTimes:
    """`pass_s` and `send_s` go by the kind of pass and then by chunk, and `syncs` by chunk."""

    def __init__(self, wires: Wires) -> None:
        self.job, self.layout, self._wires = wires.job, wires.job.layout, wires
        self.paces = _paces(self.job)
        self._layer_s, self._owned = cache(wires.pass_s), cache(self._owned_parameters)
        chunks = range(self.layout.chunks)
        alike = [(self.job.chunks[chunk], self.paces[chunk % self.layout.pipeline]) for chunk in chunks]
        examples = dict(zip(alike, chunks, strict=True))
        costs = {key: self._chunk_costs(chunk, key[1]) for key, chunk in examples.items()}
        self.pass_s = {kind: [costs[key][0][kind] for key in alike] for kind in KINDS}
        self.syncs = [costs[key][1] for key in alike]
        self.send_s = {
            kind: [wires.onward_s(chunk, direction) for chunk in chunks]
            for kind, direction in (("forward", 1), ("backward", -1))
        }

    def chunks_of(self, stage: int) -> range:
        return range(stage, self.layout.chunks, self.layout.pipeline)

    def busy_s(self, stage: int) -> float:
        """All its passes, and its sends if they hold it up."""
        parts = [*self.pass_s.values(), *(() if self.job.overlap_sends else self.send_s.values())]
        return self.layout.micro_batches * sum(
            part[chunk] for part in parts for chunk in self.chunks_of(stage)
        )

    def gathered_s(self, chunk: int) -> float:
        """The earliest end of its first forward pass. Its weights queue behind those of earlier chunks."""
        if not self.job.gradients.overlap_gather or gathers_every_pass(self.job):
            return 0.0
        earlier = self.syncs[chunk % self.layout.pipeline : chunk : self.layout.pipeline]
        return sum(sync.gather_s for sync in earlier) + self.syncs[chunk].gathered_pass_s

    def summing_s(self, stage: int) -> float:
        """From the end of its passes until its gradients are summed. A last send may hide some of that."""
        syncs = [self.syncs[chunk] for chunk in self.chunks_of(stage)]
        whole_s = sum(sync.reduce_s + sync.across_s for sync in syncs)
        hidden_s = 0.0 if self.job.overlap_sends else self.send_s["backward"][stage]
        return max((syncs[0].reduced_after_s if self.job.gradients.overlap else whole_s) - hidden_s, 0.0)

    def summed_s(self, stage: int, complete_s: list[float]) -> float:
        """When its gradients are summed, given when each chunk's are complete. Earlier chunks go last."""
        syncs = {chunk: self.syncs[chunk] for chunk in self.chunks_of(stage)}
        behind_s = accumulate((sync.reduce_s for sync in syncs.values()), initial=0.0)
        return max(
            complete_s[chunk] + (sync.reduced_after_s + queue_s if sync.reduced_after_s else 0.0)
            for (chunk, sync), queue_s in zip(syncs.items(), behind_s, strict=False)
        )

    def update_s(self, stage: int) -> float:
        """The optimizer, a gather that nothing hides, and the pause between steps."""
        job, seconds = self.job, self.job.step_overhead_s
        if not (job.gradients.overlap_gather or gathers_every_pass(job)):
            seconds += sum(self.syncs[chunk].gather_s for chunk in self.chunks_of(stage))
        if job.gradients.servers:
            return seconds
        owned = self._owned_by(stage)
        if job.update.host_bytes_per_s:
            return seconds + self._wires.offload_s(stage, owned)
        return seconds + owned * job.update.bytes_per_parameter / job.stream_bytes_per_s * self.paces[stage]

    def hosts_s(self) -> float:
        """The mean host's time in an offloaded optimizer. The stages of one node share their host."""
        update = self.job.update
        if not update.host_bytes_per_s:
            return 0.0
        parameters = self.layout.stage_gpus * sum(map(self._owned_by, range(self.layout.pipeline)))
        return (
            parameters / self.job.cluster.nodes * update.fused_bytes_per_parameter / update.host_bytes_per_s
        )

    def _owned_by(self, stage: int) -> float:
        return sum(map(self._owned, self.job.stage_layers(stage)))

    def _owned_parameters(self, layer: TimedLayer) -> float:
        return sum(one.size / self.job.optimizer_shards(one.expert) for one in layer.tensors if one.trained)

    def _chunk_costs(self, chunk: int, pace: float) -> tuple[dict[Kind, float], ChunkSync]:
        layers = self.job.chunks[chunk]
        done_s = {kind: self._done_s(layers, kind, pace) for kind in KINDS}
        forward_s = [self._layer_s(layer.forward, pace) for layer in layers]
        completed_s = done_s["weights" if self.layout.defers_weight_gradients else "backward"]
        pass_s = {kind: seconds[-1] for kind, seconds in done_s.items()}
        return pass_s, chunk_sync(self._wires, chunk, forward_s, completed_s)

    def _done_s(self, layers: tuple[TimedLayer, ...], kind: Kind, pace: float) -> list[float]:
        """From the start of a pass to each boundary between its layers."""
        timed = [getattr(layer, kind) for layer in layers[:: 1 if kind == "forward" else -1]]
        worked_s = accumulate((self._layer_s(one, pace) for one in timed), initial=0.0)
        if self.layout.pipeline == 1 or kind == "weights":
            return list(worked_s)
        # The host starts launching a stage's pass only when its input has come.
        return list(map(max, worked_s, accumulate((one.launch_s for one in timed), initial=0.0)))


def _paces(job: Job) -> list[float]:
    """By stage: the slowest replica's, averaged over the draws.

    A longest chain is convex in the paces, so at their mean it is no longer than its own mean.
    """
    layout, draws = job.layout, draw_conditions(job)
    if steps_overlap(job):
        return [min(float(draw.pace.min()) for draw in draws)] * layout.pipeline
    replicas = (draw.pace[:: layout.lockstep, 0].reshape(layout.pipeline, -1) for draw in draws)
    return [float(pace) for pace in np.mean([one[:, one.sum(axis=0).argmax()] for one in replicas], axis=0)]
