"""ZeRO and FSDP: replicas that divide the optimizer's state, the gradients, and at last the weights."""

from collections.abc import Iterable, Sequence

from simdist.engine.ops import Earlier, Message, Signal
from simdist.job.job import Job
from simdist.models.layer import Tensor
from simdist.scenario.schema import Collective
from simdist.schedules.buckets import Bucket, bucket_limit, fill_buckets, when_ready
from simdist.schedules.draft import Draft, Pass
from simdist.schedules.optimizer import UPDATED, add_optimizer
from simdist.schedules.site import Site, wait

STREAM = "shards"  # gathers and scatters share one communicator, so they take turns
COPIES_STREAM = "shard copies"


def gathers_every_pass(job: Job) -> bool:
    """Under a pipeline, FSDP keeps a stage's weights gathered for the whole step."""
    return job.gradients.zero_stage == 3 and job.layout.pipeline == 1


class Sharding:
    def __init__(self, site: Site) -> None:
        self.site, self.job = site, site.job
        self.drag = self.job.gradients.drag

    def add_to(self, draft: Draft) -> None:
        if gathers_every_pass(self.job):
            self._layer_by_layer(draft)
        else:
            self._step_by_step(draft)

    def _step_by_step(self, draft: Draft) -> None:
        """Weights are gathered once a step: behind the next forward pass, or else after the optimizer."""
        gradients, every_pass = self.job.gradients, self.job.syncs_every_pass
        final = list(fill_buckets(draft.gradient_passes(last_only=True), bucket_limit(draft)))
        if gradients.overlap_gather:
            forwards = draft.first_forwards()
            for bucket in sorted(final, key=lambda bucket: bucket.first_layer):
                if gathered := self._gather(draft, bucket.tensors, [Earlier(UPDATED)]):
                    chunk, layer = bucket.first_layer
                    forwards[chunk].wait_at(layer, gathered)
        for bucket in fill_buckets(draft.gradient_passes(last_only=not every_pass), bucket_limit(draft)):
            source = bucket.source
            scattered = self._scatter(
                draft, bucket, when_ready(draft, bucket, last=source if every_pass else None)
            )
            if scattered and every_pass and not gradients.overlap:  # or the next pass would hide it
                source.insert(len(source.layers), wait("wait for gradients", "gradient_sync", scattered))
        self._update(draft)
        if not gradients.overlap_gather:
            for bucket in final:
                self._gather(draft, bucket.tensors, [UPDATED])
            self._wait_for_streams(draft, "wait for weights")

    def _layer_by_layer(self, draft: Draft) -> None:
        """Each layer is gathered just before it runs, `prefetch` layers ahead, and let go after."""
        ahead = self.job.gradients.prefetch
        slots = [(one, index) for one in draft.passes for index in range(len(one.layers))]

        def gather_for(slot: int, after: Signal) -> None:
            one, index = slots[slot]
            still_held = one.action.kind == "backward" and index == 0
            if not still_held and (gathered := self._gather(draft, one.layers[index].tensors, [after])):
                one.wait_at(index, gathered)

        for slot in range(min(ahead + 1, len(slots))):
            gather_for(slot, Earlier(UPDATED))
        for slot, (one, index) in enumerate(slots):
            if one.action.kind == "backward":
                for bucket in layer_buckets(one, index):
                    self._scatter(draft, bucket, one.reached(index + 1))
            if slot + ahead + 1 < len(slots):
                gather_for(slot + ahead + 1, one.reached(index + 1))
        self._update(draft)

    def _update(self, draft: Draft) -> None:
        self._wait_for_streams(draft, "wait for gradients")
        add_optimizer(draft)

    def _gather(self, draft: Draft, tensors: Sequence[Tensor], after: Iterable[Signal]) -> Signal:
        messages: list[Message] = []
        for expert in (False, True):
            if size := sum(tensor.size for tensor in tensors if tensor.expert == expert):
                messages += self._among_shards("all_gather", expert, size * self.job.numerics.value_bytes)
        return draft.send(STREAM, "all-gather", messages, after, self.drag)

    def _scatter(self, draft: Draft, bucket: Bucket, ready: Signal) -> Signal:
        """Sums the bucket within its shard group, and after the last micro-batch across the groups."""
        layout = self.job.layout
        size_bytes = self.job.gradients.codec.payload(bucket.tensors).summable
        messages = self._among_shards("reduce_scatter", bucket.expert, size_bytes)
        scattered = draft.send(STREAM, "reduce-scatter", messages, [ready], self.drag)
        if bucket.source.action.micro_batch == layout.micro_batches - 1:
            shard_bytes = size_bytes / layout.shards(bucket.expert).size
            across = self.site.gradient_collectives.lower(
                "all_reduce", layout.shard_copies(bucket.expert), shard_bytes
            )
            stream = COPIES_STREAM if self.job.gradients.overlap else STREAM
            draft.send(stream, "all-reduce", across.messages, [scattered or ready], self.drag)
        return scattered

    def _among_shards(self, op: Collective, expert: bool, size_bytes: float) -> tuple[Message, ...]:
        return self.site.gradient_collectives.lower(op, self.job.layout.shards(expert), size_bytes).messages

    @staticmethod
    def _wait_for_streams(draft: Draft, name: str) -> None:
        last = [ops[-1].signal for stream in (STREAM, COPIES_STREAM) if (ops := draft.streams[stream])]
        draft.tail.append(wait(name, "gradient_sync", *last))


def layer_buckets(one: Pass, index: int) -> Iterable[Bucket]:
    trained = [tensor for tensor in one.layers[index].tensors if tensor.trained]
    for expert in (False, True):
        if tensors := tuple(tensor for tensor in trained if tensor.expert == expert):
            yield Bucket(tensors, one, index + 1)
