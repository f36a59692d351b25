"""When a bucket of gradients may leave, in which order, and who waits for its return."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from simdist.engine.ops import Earlier, Signal
from simdist.schedules.lowering import Bucket, Pass
from simdist.schedules.program_builder import ProgramBuilder

PRIORITY_SLICES = 64  # of a stage's gradients: an urgent bucket waits for one slice at most


def when_ready(builder: ProgramBuilder, bucket: Bucket, *, last: Pass | None = None) -> Signal:
    """When the bucket may leave, encoded: at once with overlap, and otherwise when pass `last` ends."""
    gradients, last = builder.job.gradients, last or builder.passes[-1]
    one, boundary = (bucket.source, bucket.boundary) if gradients.overlap else (last, len(last.layers))
    coding_bytes = gradients.codec.coding_bytes(bucket.tensors) * bucket.share
    if not coding_bytes:
        return one.reached(boundary)
    one.insert(
        boundary, builder.context.streaming("encode gradients", "gradient_sync", coding_bytes, signal=bucket)
    )
    return bucket


def when_all_ready(builder: ProgramBuilder, buckets: Sequence[Bucket]) -> list[Signal]:
    """When these buckets may leave together. It stops their pass as seldom as it can."""
    gradients, source = builder.job.gradients, buckets[-1].source
    is_coded = any(gradients.codec.coding_bytes(bucket.tensors) for bucket in buckets)
    if len(buckets) > 2 and not is_coded and all(bucket.source is source for bucket in buckets):
        # The host can hold a pass up only at its stops, so the one where it is furthest behind stays.
        passes = (getattr(layer, source.action.kind) for layer in source.layers)
        behind_s = [0.0, *itertools.accumulate(one.launch_s - one.seconds for one in passes)]
        buckets = [
            max(buckets, key=lambda bucket: behind_s[bucket.boundary]),
            max(buckets, key=lambda bucket: bucket.boundary),
        ]
    return [when_ready(builder, bucket) for bucket in buckets]


def hold_next_forward(builder: ProgramBuilder, arrivals: Iterable[tuple[Bucket, Signal]]) -> None:
    """Lets the next step begin, and holds each layer until its weights have arrived."""
    forwards = builder.first_forwards()
    for bucket, signal in arrivals:
        chunk, layer = bucket.first_layer
        forwards[chunk].wait_at(layer, Earlier(signal))


def by_priority(buckets: list[Bucket], seconds: Callable[[Bucket], float]) -> list[Bucket]:
    """Slices of the buckets, ordered so that a free link takes the ready one that is needed first."""
    largest = sum(bucket.size for bucket in buckets) / PRIORITY_SLICES
    slices = [
        replace(bucket, share=1 / count)
        for bucket in buckets
        for count in [math.ceil(bucket.size / largest)]
        for _ in range(count)
    ]
    elapsed, reached_s = 0.0, {}
    for one in dict.fromkeys(bucket.source for bucket in buckets):
        each = (getattr(layer, one.action.kind).seconds for layer in one.layers)
        reached_s[one] = list(itertools.accumulate(each, initial=elapsed))
        elapsed = reached_s[one][-1]
    ordered: list[Bucket] = []
    ready: list[tuple[tuple[int, int], int]] = []
    free_at = 0.0
    for index, bucket in enumerate(slices):
        ready_at = reached_s[bucket.source][bucket.boundary]
        while ready and free_at < ready_at:
            ordered.append(slices[heapq.heappop(ready)[1]])
            free_at += seconds(ordered[-1])
        free_at = max(free_at, ready_at)
        heapq.heappush(ready, (bucket.first_layer, index))
    return ordered + [slices[index] for _, index in sorted(ready)]
