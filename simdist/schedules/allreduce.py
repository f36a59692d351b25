"""Replicas that each hold all their weights: all-reduce, and local SGD."""

import itertools
from functools import cache

import numpy as np

from simdist.cost.collectives import bus_factor
from simdist.engine.ops import Channel, Message
from simdist.hardware.groups import Groups
from simdist.hardware.traffic import host_ring, hosts_of
from simdist.scenario.schema import Collective
from simdist.schedules.buckets import (
    Bucket,
    bucket_limit,
    by_priority,
    fill_buckets,
    hold_next_forward,
    when_ready,
)
from simdist.schedules.host_copies import gathering
from simdist.schedules.optimizer import add_optimizer
from simdist.schedules.program_builder import BuildContext, ProgramBuilder, wait

STREAM = "gradients"
BLOCK_MOMENTUM_BYTES = 28  # per weight: the average, the last global weights and their momentum, in and out


class AllReduce:
    """Buckets of gradients are summed across the replicas, behind the backward pass if they may be."""

    def __init__(self, context: BuildContext) -> None:
        self.context, self.job = context, context.job
        self._host_channels = cache(self._make_host_channels)

    def add_to(self, builder: ProgramBuilder) -> None:
        if self.job.layout.stage_gpus > 1:  # even in one replica, tensor ranks may hold the same experts
            self._synchronise(builder)
        add_optimizer(builder)

    def _synchronise(self, builder: ProgramBuilder) -> None:
        gradients = self.job.gradients
        passes = builder.gradient_passes(last_only=not gradients.every_pass)
        for _, same_batch in itertools.groupby(passes, key=lambda one: one.action.micro_batch):
            sources = list(same_batch)
            buckets = [b for b in fill_buckets(sources, bucket_limit(builder)) if self._replicas(b) > 1]
            if gradients.priority:
                buckets = by_priority(buckets, self._seconds)
            arrivals = []
            for bucket in buckets:
                ready = when_ready(builder, bucket, last=sources[-1])
                summed = builder.send(STREAM, "all-reduce", self._messages(bucket), [ready], gradients.drag)
                arrivals.append((bucket, summed))
            if gradients.priority:
                hold_next_forward(builder, arrivals)
            elif arrivals:
                last = sources[-1]
                last.insert(len(last.layers), wait("wait for gradients", "gradient_sync", arrivals[-1][1]))

    def _replicas(self, bucket: Bucket) -> int:
        return self.job.layout.replicas(bucket.expert).size

    def _collectives(self, bucket: Bucket) -> list[tuple[Collective, float]]:
        steps = self.job.gradients.codec.collectives(bucket.tensors, self._replicas(bucket))
        return [(op, size_bytes * bucket.share) for op, size_bytes in steps]

    def _seconds(self, bucket: Bucket) -> float:
        groups, lower = self.job.layout.replicas(bucket.expert), self.context.gradient_collectives.lower
        return sum(lower(op, groups, size_bytes).seconds for op, size_bytes in self._collectives(bucket))

    def _messages(self, bucket: Bucket) -> list[Message]:
        gradients, groups = self.job.gradients, self.job.layout.replicas(bucket.expert)
        messages: list[Message] = []
        for op, size_bytes in self._collectives(bucket):
            if gradients.through_host:
                messages += self._through_hosts(op, size_bytes, groups)
            else:
                lowered = self.context.gradient_collectives.lower(op, groups, size_bytes, gradients.algorithm)
                messages += lowered.messages
        return messages

    def _through_hosts(self, op: Collective, size_bytes: float, groups: Groups) -> list[Message]:
        """Each node's CPUs sum its GPUs' gradients, and a ring of hosts does the rest."""
        inward, across, outward = self._host_channels(groups.stride)
        nodes = -(-self.job.layout.stage_gpus // self.job.cluster.node.gpus)
        hops, message_s = bus_factor(op, nodes) * nodes, self.job.gradients.transport.message_s
        ring = Message(across, size_bytes * bus_factor(op, nodes), hops * message_s, hops)
        # A GPU brings only its own part to a gather, and takes only its own part from an all-to-all.
        brought, taken = (
            size_bytes / groups.size if op == one else size_bytes for one in ("all_gather", "all_to_all")
        )
        return [Message(inward, brought, message_s), ring, Message(outward, taken, message_s)]

    def _make_host_channels(self, shards: int) -> tuple[Channel, Channel, Channel]:
        fabric, stage_of = self.context.fabric, self.context.stage_of
        hosts = hosts_of(fabric, stage_of, lambda gpus: min(len(gpus), shards))
        placed = host_ring(fabric, hosts, self.job.gradients.transport.access)
        across = fabric.channel("ring of hosts", stage_of, placed, remote=np.unique(stage_of))
        inward, outward = (gathering(self.context, stage_of, "cpu", outward=way) for way in (True, False))
        return inward, across, outward


class LocalSgd(AllReduce):
    """Replicas step alone, and stop to average their weights once a period.

    Nothing overlaps the averaging, so each step is charged an equal part of it.
    """

    def add_to(self, builder: ProgramBuilder) -> None:
        add_optimizer(builder)
        gradients, context = self.job.gradients, self.context
        assert gradients.period
        part, name = 1 / gradients.period, f"1/{gradients.period} of an averaging"
        buckets = [
            b for b in fill_buckets(builder.gradient_passes(last_only=True), np.inf) if self._replicas(b) > 1
        ]
        if not buckets:
            return
        traffic = sum(gradients.codec.coding_bytes(bucket.tensors) for bucket in buckets)
        traffic += sum(bucket.size for bucket in buckets) * BLOCK_MOMENTUM_BYTES * gradients.block_momentum
        builder.tail.append(context.streaming(name, "gradient_sync", traffic * part, signal=name))
        messages = [
            Message(channel, size_bytes * part, latency_s * part, trips * part)
            for bucket in buckets
            for channel, size_bytes, latency_s, trips in self._messages(bucket)
        ]
        builder.tail.append(wait(name, "gradient_sync", builder.send(STREAM, name, messages, [name])))
