"""Gradients gathered into buckets, and the order in which buckets leave."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from simdist.engine.ops import Earlier, Signal
from simdist.models.layer import Parameter
from simdist.schedules.program_builder import Pass, ProgramBuilder

PRIORITY_SLICES = 64  # of a stage's gradients: an urgent bucket waits for one slice at most


@dataclass(frozen=True, eq=False)
class Bucket:
    """Complete when `source` reaches `boundary`. It stands for `share` of each of its tensors."""

    tensors: tuple[Parameter, ...]
    source: Pass
    boundary: int
    share: float = 1.0

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def expert(self) -> bool:
        return self.tensors[0].expert

    @property
    def first_layer(self) -> tuple[int, int]:
        """The chunk and layer where a forward pass first needs its weights."""
        return self.source.action.chunk, len(self.source.layers) - self.boundary


def fill_buckets(passes: Iterable[Pass], limit: float) -> Iterator[Bucket]:
    """In the order in which gradients appear. A bucket closes at `limit` values, or when its pass ends."""
    for one in passes:
        held: dict[bool, list[Parameter]] = {False: [], True: []}  # experts have other replicas than the rest
        sizes, boundaries = dict.fromkeys(held, 0), dict.fromkeys(held, 0)
        for boundary, layer in enumerate(one.layers, 1):
            for tensor in reversed(layer.tensors):
                if tensor.trained:
                    kind = tensor.expert
                    held[kind].append(tensor)
                    sizes[kind], boundaries[kind] = sizes[kind] + tensor.size, boundary
                    if sizes[kind] >= limit:
                        yield Bucket(tuple(held[kind]), one, boundary)
                        held[kind], sizes[kind] = [], 0
        yield from (Bucket(tuple(held[kind]), one, boundaries[kind]) for kind in held if held[kind])


def bucket_limit(builder: ProgramBuilder) -> float:
    return builder.job.gradients.bucket_bytes / builder.job.numerics.gradient_bytes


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
