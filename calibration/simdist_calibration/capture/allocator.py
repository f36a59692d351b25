"""Replays allocations by the default rules of torch 2.13's c10/cuda/CUDACachingAllocator.cpp."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from simdist_calibration.capture.recorder import Resize, Storage

_MIB = 2**20
_SMALL_BYTES, _SMALL_SEGMENT, _MEDIUM_BYTES, _MEDIUM_SEGMENT = _MIB, 2 * _MIB, 10 * _MIB, 20 * _MIB
_LEAST_REST = {True: 512, False: _MIB + 1}  # that a block is split for, in the small pool and the large
_STEPS = 100  # of the search for the smallest card, between the allocated peak and the unhindered reserve


class _Pool:
    """The free blocks of one stream and one class of size."""

    def __init__(self) -> None:
        self.by_size: list[tuple[int, int]] = []  # size and address
        self._ends: dict[int, int] = {}  # by start
        self._starts: dict[int, int] = {}  # by end

    def add(self, start: int, end: int) -> None:
        if start in self._starts:
            start = self.remove(self._starts[start])[0]
        if end in self._ends:
            end = self.remove(end)[1]
        self._ends[start], self._starts[end] = end, start
        insort(self.by_size, (end - start, start))

    def remove(self, start: int) -> tuple[int, int]:
        end = self._ends.pop(start)
        del self._starts[end], self.by_size[bisect_left(self.by_size, (end - start, start))]
        return start, end

    def take(self, size_bytes: int) -> tuple[int, int] | None:
        """The smallest block that is large enough."""
        at = bisect_left(self.by_size, (size_bytes, 0))
        return self.remove(self.by_size[at][1]) if at < len(self.by_size) else None


def reserved_bytes(resizes: Sequence[Resize], capacity_bytes: float = math.inf) -> int | None:
    """The most that the allocator takes of a card; None if it runs out of even what it gives back."""
    pools: dict[tuple[int, bool], _Pool] = defaultdict(_Pool)
    held: dict[Storage, tuple[_Pool, int, int]] = {}
    segments: dict[int, int] = {}  # sizes, by address
    reserved = most = address = 0
    for storage, size_bytes, _ in resizes:
        if storage in held:
            pool, start, end = held.pop(storage)
            pool.add(start, end)
        if not size_bytes:
            continue
        is_small = size_bytes <= _SMALL_BYTES
        pool = pools[storage.stream, is_small]
        if not (block := pool.take(size_bytes)):
            segment_bytes = _segment_bytes(size_bytes)
            if reserved + segment_bytes > capacity_bytes:
                reserved -= sum(_release_unused(one, segments) for one in pools.values())
            if reserved + segment_bytes > capacity_bytes:
                return None
            block, segments[address] = (address, address + segment_bytes), segment_bytes
            address += segment_bytes + 1  # so that two segments never join
            reserved += segment_bytes
            most = max(most, reserved)
        start, end = block
        if end - start - size_bytes >= _LEAST_REST[is_small]:
            pool.add(start + size_bytes, end)
            end = start + size_bytes
        held[storage] = pool, start, end
    return most


def peak_bytes(resizes: Sequence[Resize]) -> int:
    """The most that is allocated at once."""
    return max(accumulate((one.change_bytes for one in resizes), initial=0))


def least_reserved_bytes(resizes: Sequence[Resize], unhindered_bytes: int) -> int:
    """The smallest card on which the allocator gets through, to a hundredth of what is at stake."""
    least = peak_bytes(resizes)
    sizes = [least + (unhindered_bytes - least) * step // _STEPS for step in range(_STEPS + 1)]
    return sizes[
        bisect_left(sizes, True, hi=_STEPS, key=lambda size: reserved_bytes(resizes, size) is not None)
    ]


def _segment_bytes(size_bytes: int) -> int:
    if size_bytes < _MEDIUM_BYTES:
        return _SMALL_SEGMENT if size_bytes <= _SMALL_BYTES else _MEDIUM_SEGMENT
    return size_bytes + -size_bytes % _SMALL_SEGMENT


def _release_unused(pool: _Pool, segments: dict[int, int]) -> int:
    unused = [start for size_bytes, start in pool.by_size if segments.get(start) == size_bytes]
    for start in unused:
        pool.remove(start)
    return sum(map(segments.pop, unused))
