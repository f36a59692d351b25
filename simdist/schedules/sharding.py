"""ZeRO and FSDP: replicas that divide the optimizer's state, the gradients, and at last the weights."""

from collections.abc import Iterable, Sequence

from simdist.engine.ops import Earlier, Signal
from simdist.models.layer import Parameter
from simdist.schedules.buckets import when_ready
from simdist.schedules.lowering import Bucket, layer_buckets
from simdist.schedules.optimizer import UPDATED, add_optimizer
from simdist.schedules.program_builder import BuildContext, ProgramBuilder, wait

STREAM = "shards"  # gathers and scatters share one communicator, so they take turns
COPIES_STREAM = "shard copies"


class Sharding:
    """Gradients are reduce-scattered, each GPU updates its shard, and weights are gathered again."""

    def __init__(self, context: BuildContext) -> None:
        self.context, self.job = context, context.job
        self.drag = self.job.gradients.drag

    def add_to(self, builder: ProgramBuilder) -> None:
        """Adds a stage's gathers, scatters and optimizer."""
        if self.job.gathers_every_pass:
            self._layer_by_layer(builder)
        else:
            self._step_by_step(builder)

    def _step_by_step(self, builder: ProgramBuilder) -> None:
        """Weights are gathered once a step: behind the next forward pass, or else after the optimizer."""
        gradients, every_pass = self.job.gradients, self.job.syncs_every_pass
        final = list(self.context.buckets(builder.gradient_passes(last_only=True)))
        if gradients.overlap_gather:
            forwards = builder.first_forwards()
            for bucket in sorted(final, key=lambda bucket: bucket.first_layer):
                if gathered := self._gather(builder, bucket.tensors, [Earlier(UPDATED)]):
                    chunk, layer = bucket.first_layer
                    forwards[chunk].wait_at(layer, gathered)
        for bucket in self.context.buckets(builder.gradient_passes(last_only=not every_pass)):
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
        reducing = set(builder.gradient_passes(last_only=not self.job.syncs_every_pass))
        slots = [(one, index) for one in builder.passes for index in range(len(one.layers))]

        def gather_for(slot: int, after: Signal) -> None:
            one, index = slots[slot]
            still_held = one.action.kind == "backward" and self.job.stays_gathered(
                len(one.layers) - 1 - index
            )
            if not still_held and (gathered := self._gather(builder, one.layers[index].tensors, [after])):
                one.wait_at(index, gathered)

        for slot in range(min(ahead + 1, len(slots))):
            gather_for(slot, Earlier(UPDATED))
        for slot, (one, index) in enumerate(slots):
            if one in reducing:
                for bucket in layer_buckets(one, index):
                    scattered = self._scatter(builder, bucket, one.reached(index + 1))
                    if scattered and not self.job.gradients.overlap:
                        one.insert(index + 1, wait("wait for gradients", "gradient_sync", scattered))
            if slot + ahead + 1 < len(slots):
                gather_for(slot + ahead + 1, one.reached(index + 1))
        self._update(builder)

    def _update(self, builder: ProgramBuilder) -> None:
        self._wait_for_streams(builder, "wait for gradients")
        add_optimizer(builder)

    def _gather(
        self, builder: ProgramBuilder, tensors: Sequence[Parameter], after: Iterable[Signal]
    ) -> Signal:
        return builder.send(STREAM, "all-gather", self.context.all_gather(tensors), after, self.drag)

    def _scatter(self, builder: ProgramBuilder, bucket: Bucket, ready: Signal) -> Signal:
        """Sums the bucket within its shard group, and then across the groups if this pass does that."""
        name = "all-reduce" if self.job.gradients.all_reduces_shards else "reduce-scatter"
        scattered = builder.send(STREAM, name, self.context.reduction(bucket), [ready], self.drag)
        if (
            self.job.gradients.every_pass
            or bucket.source.action.micro_batch == self.job.layout.micro_batches - 1
        ):
            stream = COPIES_STREAM if self.job.gradients.overlap else STREAM
            summed = builder.send(
                stream,
                "all-reduce",
                self.context.across_shard_groups(bucket),
                [scattered or ready],
                self.drag,
            )
            return scattered if self.job.gradients.overlap else summed or scattered
        return scattered

    @staticmethod
    def _wait_for_streams(builder: ProgramBuilder, name: str) -> None:
        last = [ops[-1].signal for stream in (STREAM, COPIES_STREAM) if (ops := builder.streams[stream])]
        builder.tail.append(wait(name, "gradient_sync", *last))
