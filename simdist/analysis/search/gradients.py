"""Floors on the time that a stage spends keeping its replicas alike."""

from itertools import accumulate
from typing import NamedTuple

from simdist.analysis.search.wires import Wires
from simdist.job.job import Job
from simdist.models.layer import Tensor
from simdist.schedules.buckets import Bucket, fill_buckets
from simdist.schedules.draft import Pass
from simdist.schedules.orders import Action
from simdist.schedules.sharding import gathers_every_pass


class ChunkSync(NamedTuple):
    """One chunk's traffic on the stream that carries it in turn."""

    reduce_s: float = 0.0  # for the gradients of one backward pass
    across_s: float = 0.0  # then between shard groups, once a step
    gather_s: float = 0.0  # for its weights
    last_gather_s: float = 0.0  # the last layer's part of that
    reduced_after_s: float = 0.0  # with overlap, the first lasts this long after the pass has ended
    gathered_pass_s: float = 0.0  # a forward pass that waits for the gather ends this long after that began


def chunk_sync(
    job: Job, chunk: int, wires: Wires, forward_s: list[float], backward_s: list[float]
) -> ChunkSync:
    """Takes each layer's time, in forward order, in the forward pass and the one that makes its gradients.

    Ways of synchronising that are not priced here count as free, which keeps this a floor.
    """
    gradients = job.gradients
    if gradients.servers or gradients.period or gradients.through_host:
        return ChunkSync()
    buckets = _buckets(job, chunk)
    reduce_s = [_reduce_s(job, wires, bucket) for bucket in buckets]
    gather_s = [_gather_s(job, wires, bucket.tensors) for bucket in buckets]
    # A bucket leaves when its layer is done, and all later ones queue behind it.
    done_s, queue_s = [0.0, *accumulate(backward_s[::-1])], list(accumulate(reduce_s[::-1]))[::-1]
    sent_s = (done_s[bucket.boundary] + left_s for bucket, left_s in zip(buckets, queue_s, strict=True))
    # A layer runs when its bucket has come, behind all those of earlier layers.
    rest_s = [0.0, *accumulate(forward_s[::-1])]
    in_order = sorted(zip(buckets, gather_s, strict=True), key=lambda pair: pair[0].first_layer)
    came_s = accumulate(seconds for _, seconds in in_order)
    ran_s = (at_s + rest_s[bucket.boundary] for (bucket, _), at_s in zip(in_order, came_s, strict=True))
    return ChunkSync(
        reduce_s=sum(reduce_s),
        across_s=sum(_across_s(job, wires, bucket) for bucket in buckets),
        gather_s=sum(gather_s),
        last_gather_s=sum(s for bucket, s in zip(buckets, gather_s, strict=True) if bucket.boundary == 1),
        reduced_after_s=max(sent_s, default=0.0) - done_s[-1],
        gathered_pass_s=max(ran_s, default=0.0),
    )


def _buckets(job: Job, chunk: int) -> list[Bucket]:
    one = Pass(Action("backward", chunk, 0), job.chunks[chunk][::-1])
    if not gathers_every_pass(job):
        return list(fill_buckets([one], job.gradients.bucket_bytes / job.numerics.gradient_bytes))
    return [
        Bucket(tensors, one, boundary)
        for boundary, layer in enumerate(one.layers, 1)
        for expert in (False, True)
        if (tensors := tuple(t for t in layer.tensors if t.trained and t.expert == expert))
    ]


def _reduce_s(job: Job, wires: Wires, bucket: Bucket) -> float:
    gradients, layout = job.gradients, job.layout
    if gradients.zero_stage:
        size_bytes = gradients.codec.payload(bucket.tensors).summable
        return wires.collective_s("reduce_scatter", layout.shards(bucket.expert), size_bytes)
    groups = layout.replicas(bucket.expert)
    steps = gradients.codec.collectives(bucket.tensors, groups.size)
    return sum(wires.collective_s(op, groups, size_bytes, gradients.algorithm) for op, size_bytes in steps)


def _across_s(job: Job, wires: Wires, bucket: Bucket) -> float:
    layout = job.layout
    if layout.shard_group == layout.data:
        return 0.0
    size_bytes = job.gradients.codec.payload(bucket.tensors).summable / layout.shards(bucket.expert).size
    return wires.collective_s("all_reduce", layout.shard_copies(bucket.expert), size_bytes)


def _gather_s(job: Job, wires: Wires, tensors: tuple[Tensor, ...]) -> float:
    if not job.gradients.zero_stage:
        return 0.0
    size_bytes = sum(tensor.size for tensor in tensors) * job.numerics.value_bytes
    return wires.collective_s("all_gather", job.layout.shards(tensors[0].expert), size_bytes)
