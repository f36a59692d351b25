"""Floors on the time that a stage spends keeping its replicas alike.

What is not priced here (local SGD, sums on the host, most of what servers do) counts as free.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from simdist.analysis.search.wires import Wires
from simdist.engine.ops import Message
from simdist.job.job import Job
from simdist.schedules.buckets import Bucket, fill_buckets
from simdist.schedules.draft import Pass
from simdist.schedules.orders import Action
from simdist.schedules.sharding import gathers_every_pass, layer_buckets


class ChunkSync(NamedTuple):
    """One chunk's traffic. Sums and gathers take turns on one stream."""

    reduce_s: float  # for the gradients of one backward pass
    across_s: float  # then between shard groups, once a step, on another stream
    gather_s: float  # for its weights
    stream_s: float  # all its sums and gathers in one step
    reduced_after_s: float  # with overlap, the sums last this long after the backward pass has ended
    gathered_pass_s: float  # a forward pass that waits for the gathers ends this long after they began


def chunk_sync(wires: Wires, chunk: int, forward_s: list[float], done_s: list[float]) -> ChunkSync:
    """Takes each layer's forward time, and when the pass that makes the gradients reaches each boundary."""
    job, buckets = wires.job, _buckets(wires.job, chunk)
    reduce_s = [wires.seconds(_reduce(wires, bucket)) for bucket in buckets]
    gather_s = [wires.seconds(_gather(wires, bucket)) for bucket in buckets]
    # A bucket leaves when its layer is done, and all later ones queue behind it.
    queue_s = list(accumulate(reduce_s[::-1]))[::-1]
    sent_s = (done_s[bucket.boundary] + left_s for bucket, left_s in zip(buckets, queue_s, strict=True))
    # A layer runs when its bucket has come, behind all those of earlier layers.
    rest_s = [0.0, *accumulate(forward_s[::-1])]
    in_order = sorted(zip(buckets, gather_s, strict=True), key=lambda pair: pair[0].first_layer)
    came_s = accumulate(seconds for _, seconds in in_order)
    ran_s = (at_s + rest_s[bucket.boundary] for (bucket, _), at_s in zip(in_order, came_s, strict=True))
    return ChunkSync(
        reduce_s=sum(reduce_s),
        across_s=sum(wires.seconds(_across(wires, bucket)) for bucket in buckets),
        gather_s=sum(gather_s),
        stream_s=_reductions(job) * sum(reduce_s)
        + sum(_gathers(job, one) * seconds for one, seconds in in_order),
        reduced_after_s=max(max(sent_s, default=0.0) - done_s[-1], 0.0),
        gathered_pass_s=max(ran_s, default=0.0),
    )


def step_messages(wires: Wires, chunk: int) -> Iterator[tuple[Message, int]]:
    """Each with the number of times that it is sent in a step."""
    for bucket in _buckets(wires.job, chunk):
        yield from ((message, _reductions(wires.job)) for message in _reduce(wires, bucket))
        yield from ((message, _gathers(wires.job, bucket)) for message in _gather(wires, bucket))
        yield from ((message, 1) for message in _across(wires, bucket))


def serving_s(job: Job) -> float:
    """Some node with servers takes in at least an even share of every other node's gradients."""
    servers, nodes = job.gradients.servers, job.cluster.nodes
    if not servers or servers.replicas > 1 or job.layout.pipeline > 1:
        return 0.0
    trained = (tensor for layer in job.chunks[0] for tensor in layer.tensors if tensor.trained)
    pushed_bytes = (nodes - 1) * sum(map(job.gradients.codec.pushed_bytes, trained))
    return pushed_bytes / (servers.count or nodes) / job.node_bytes_per_s


def _buckets(job: Job, chunk: int) -> list[Bucket]:
    gradients, one = job.gradients, Pass(Action("backward", chunk, 0), job.chunks[chunk][::-1])
    if gradients.servers or gradients.period or gradients.through_host:
        return []
    if gathers_every_pass(job):
        return [bucket for index in range(len(one.layers)) for bucket in layer_buckets(one, index)]
    return list(fill_buckets([one], gradients.bucket_bytes / job.numerics.gradient_bytes))


def _reductions(job: Job) -> int:
    every_pass = job.syncs_every_pass
    return job.layout.micro_batches if every_pass else 1


def _gathers(job: Job, bucket: Bucket) -> int:
    """FSDP gathers in both passes, but the last layer is still there for the second."""
    return job.layout.micro_batches * min(bucket.boundary, 2) if gathers_every_pass(job) else 1


def _reduce(wires: Wires, bucket: Bucket) -> Sequence[Message]:
    gradients, layout, lower = wires.job.gradients, wires.job.layout, wires.gradients.lower
    if gradients.zero_stage:
        size_bytes = gradients.codec.payload(bucket.tensors).summable
        return lower("reduce_scatter", layout.shards(bucket.expert), size_bytes).messages
    groups = layout.replicas(bucket.expert)
    steps = gradients.codec.collectives(bucket.tensors, groups.size)
    return [
        one for op, size_bytes in steps for one in lower(op, groups, size_bytes, gradients.algorithm).messages
    ]


def _across(wires: Wires, bucket: Bucket) -> Sequence[Message]:
    layout, codec = wires.job.layout, wires.job.gradients.codec
    if layout.shard_group == layout.data:
        return ()
    size_bytes = codec.payload(bucket.tensors).summable / layout.shards(bucket.expert).size
    return wires.gradients.lower("all_reduce", layout.shard_copies(bucket.expert), size_bytes).messages


def _gather(wires: Wires, bucket: Bucket) -> Sequence[Message]:
    job = wires.job
    if not job.gradients.zero_stage:
        return ()
    size_bytes = bucket.size * job.numerics.value_bytes
    return wires.gradients.lower("all_gather", job.layout.shards(bucket.expert), size_bytes).messages
