"""Replicas that each hold all their weights: all-reduce, and local SGD."""

import itertools
import math

from simdist.engine.ops import Message
from simdist.schedules.buckets import by_priority, hold_next_forward, when_ready
from simdist.schedules.lowering import Bucket, fill_buckets
from simdist.schedules.optimizer import add_optimizer
from simdist.schedules.program_builder import BuildContext, ProgramBuilder, wait

STREAM = "gradients"
BLOCK_MOMENTUM_BYTES = 28  # per weight: the average, the last global weights and their momentum, in and out


class AllReduce:
    """Buckets of gradients are summed across the replicas, behind the backward pass if they may be."""

    def __init__(self, context: BuildContext) -> None:
        self.context, self.job = context, context.job

    def add_to(self, builder: ProgramBuilder) -> None:
        """Adds a stage's sums, and then its optimizer."""
        if self.job.layout.stage_gpus > 1:  # even in one replica, tensor ranks may hold the same experts
            self._synchronise(builder)
        add_optimizer(builder)

    def _synchronise(self, builder: ProgramBuilder) -> None:
        gradients = self.job.gradients
        passes = builder.gradient_passes(last_only=not gradients.every_pass)
        for _, same_batch in itertools.groupby(passes, key=lambda one: one.action.micro_batch):
            sources = list(same_batch)
            buckets = [b for b in self.context.buckets(sources) if self._replicas(b) > 1]
            if gradients.priority:
                buckets = by_priority(buckets, self._seconds)
            arrivals = []
            for bucket in buckets:
                ready = when_ready(builder, bucket, last=sources[-1])
                summed = builder.send(
                    STREAM, "all-reduce", self.context.reduction(bucket), [ready], gradients.drag
                )
                arrivals.append((bucket, summed))
            if gradients.priority:
                hold_next_forward(builder, arrivals)
            elif arrivals:
                last = sources[-1]
                last.insert(len(last.layers), wait("wait for gradients", "gradient_sync", arrivals[-1][1]))

    def _replicas(self, bucket: Bucket) -> int:
        return self.job.layout.replicas(bucket.expert).size

    def _seconds(self, bucket: Bucket) -> float:
        groups, lower = self.job.layout.replicas(bucket.expert), self.context.gradient_collectives.lower
        return sum(
            lower(op, groups, size_bytes).seconds for op, size_bytes in self.context.reduction_steps(bucket)
        )


class LocalSgd(AllReduce):
    """Replicas step alone, and stop to average their weights once a period.

    Nothing overlaps the averaging, so each step is charged an equal part of it.
    """

    def add_to(self, builder: ProgramBuilder) -> None:
        """Adds a stage's optimizer, and then its part of an averaging."""
        add_optimizer(builder)
        gradients, context = self.job.gradients, self.context
        assert gradients.period
        part, name = 1 / gradients.period, f"1/{gradients.period} of an averaging"
        buckets = [
            b
            for b in fill_buckets(builder.gradient_passes(last_only=True), math.inf)
            if self._replicas(b) > 1
        ]
        if not buckets:
            return
        traffic = sum(gradients.codec.coding_bytes(bucket.tensors) for bucket in buckets)
        traffic += sum(bucket.size for bucket in buckets) * BLOCK_MOMENTUM_BYTES * gradients.block_momentum
        builder.tail.append(context.streaming(name, "gradient_sync", traffic * part, signal=name))
        messages = [
            Message(channel, size_bytes * part, latency_s * part, trips * part)
            for bucket in buckets
            for channel, size_bytes, latency_s, trips in self.context.reduction(bucket)
        ]
        builder.tail.append(wait(name, "gradient_sync", builder.send(STREAM, name, messages, [name])))
