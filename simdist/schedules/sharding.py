"""ZeRO and FSDP: replicas that divide the optimizer's state, the gradients, and at last the weights."""

from collections.abc import Iterable, Sequence

from simdist.engine.ops import Earlier, Message, Signal
from simdist.job.job import Job
from simdist.models.layer import Parameter
from simdist.scenario.schema import Collective
from simdist.schedules.buckets import Bucket, bucket_limit, fill_buckets, when_ready
from simdist.schedules.optimizer import UPDATED, add_optimizer
from simdist.schedules.program_builder import BuildContext, Pass, ProgramBuilder, wait

STREAM = "shards"  # gathers and scatters share one communicator, so they take turns
COPIES_STREAM = "shard copies"


def gathers_every_pass(job: Job) -> bool:
    """Under a pipeline, FSDP keeps a stage's weights gathered for the whole step."""
    return job.gradients.zero_stage == 3 and job.layout.pipeline == 1


class Sharding:
    def __init__(self, context: BuildContext) -> None:
        self.context, self.job = context, context.job
        self.drag = self.job.gradients.drag

    def add_to(self, builder: ProgramBuilder) -> None:
        if gathers_every_pass(self.job):
            self._layer_by_layer(builder)
        else:
            self._step_by_step(builder)

    def _step_by_step(self, builder: ProgramBuilder) -> None:
        """Weights are gathered once a step: behind the next forward pass, or else after the optimizer."""
        gradients, every_pass = self.job.gradients, self.job.syncs_every_pass
        final = list(fill_buckets(builder.gradient_passes(last_only=True), bucket_limit(builder)))
        if gradients.overlap_gather:
            forwards = builder.first_forwards()
            for bucket in sorted(final, key=lambda bucket: bucket.first_layer):
                if gathered := self._gather(builder, bucket.tensors, [Earlier(UPDATED)]):
                    chunk, layer = bucket.first_layer
                    forwards[chunk].wait_at(layer, gathered)
        for bucket in fill_buckets(builder.gradient_passes(last_only=not every_pass), bucket_limit(builder)):
            source = bucket.source
            scattered = self._scatter(
                builder, bucket, when_ready(builder, bucket, last=source if every_pass else None)
            )
            if scattered and every_pass and not gradients.overlap:  # or the next pass would hide it
                source.insert(len(source.layers), wait("wait for gradients", "gradient_sync", scattered))
        self._update(builder)
        if not gradients.overlap_gather:
            for bucket in final:
                self._gather(builder, bucket.tensors, [UPDATED])
            self._wait_for_streams(builder, "wait for weights")

    def _layer_by_layer(self, builder: ProgramBuilder) -> None:
        """Each layer is gathered just before it runs, `prefetch` layers ahead, and let go after."""
        ahead = self.job.gradients.prefetch
        slots = [(one, index) for one in builder.passes for index in range(len(one.layers))]

        def gather_for(slot: int, after: Signal) -> None:
            one, index = slots[slot]
            still_held = one.action.kind == "backward" and index == 0
            if not still_held and (gathered := self._gather(builder, one.layers[index].tensors, [after])):
                one.wait_at(index, gathered)

        for slot in range(min(ahead + 1, len(slots))):
            gather_for(slot, Earlier(UPDATED))
        for slot, (one, index) in enumerate(slots):
            if one.action.kind == "backward":
                for bucket in layer_buckets(one, index):
                    self._scatter(builder, bucket, one.reached(index + 1))
            if slot + ahead + 1 < len(slots):
                gather_for(slot + ahead + 1, one.reached(index + 1))
        self._update(builder)

    def _update(self, builder: ProgramBuilder) -> None:
        self._wait_for_streams(builder, "wait for gradients")
        add_optimizer(builder)

    def _gather(
        self, builder: ProgramBuilder, tensors: Sequence[Parameter], after: Iterable[Signal]
    ) -> Signal:
        messages: list[Message] = []
        for expert in (False, True):
            if size := sum(tensor.size for tensor in tensors if tensor.expert == expert):
                messages += self._among_shards("all_gather", expert, size * self.job.numerics.value_bytes)
        return builder.send(STREAM, "all-gather", messages, after, self.drag)

    def _scatter(self, builder: ProgramBuilder, bucket: Bucket, ready: Signal) -> Signal:
        """Sums the bucket within its shard group, and after the last micro-batch across the groups."""
        layout = self.job.layout
        size_bytes = self.job.gradients.codec.payload(bucket.tensors).summable
        messages = self._among_shards("reduce_scatter", bucket.expert, size_bytes)
        scattered = builder.send(STREAM, "reduce-scatter", messages, [ready], self.drag)
        if bucket.source.action.micro_batch == layout.micro_batches - 1:
            shard_bytes = size_bytes / layout.shards(bucket.expert).size
            across = self.context.gradient_collectives.lower(
                "all_reduce", layout.shard_copies(bucket.expert), shard_bytes
            )
            stream = COPIES_STREAM if self.job.gradients.overlap else STREAM
            builder.send(stream, "all-reduce", across.messages, [scattered or ready], self.drag)
        return scattered

    def _among_shards(self, op: Collective, expert: bool, size_bytes: float) -> tuple[Message, ...]:
        return self.context.gradient_collectives.lower(
            op, self.job.layout.shards(expert), size_bytes
        ).messages

    @staticmethod
    def _wait_for_streams(builder: ProgramBuilder, name: str) -> None:
        last = [ops[-1].signal for stream in (STREAM, COPIES_STREAM) if (ops := builder.streams[stream])]
        builder.tail.append(wait(name, "gradient_sync", *last))


def layer_buckets(one: Pass, index: int) -> Iterable[Bucket]:
    trained = [tensor for tensor in one.layers[index].tensors if tensor.trained]
    for expert in (False, True):
        if tensors := tuple(tensor for tensor in trained if tensor.expert == expert):
            yield Bucket(tensors, one, index + 1)
