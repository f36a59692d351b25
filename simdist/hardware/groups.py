"""Which ranks talk together, and how those sets fall on nodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simdist.engine.ops import NO_GROUP, Ints


@dataclass(frozen=True)
class Groups:
    """Rings of `size` ranks, `stride` apart.

    The `stride` interleaved rings of one run of consecutive ranks move in step, as one group: what
    follows a collective needs all of them anyway.
    """

    size: int
    stride: int = 1

    @property
    def span(self) -> int:
        return self.size * self.stride

    def member_of(self, ranks: Ints) -> Ints:
        """The group of each of these ascending ranks, numbered without gaps."""
        return np.cumsum(np.diff(ranks // self.span, prepend=0) > 0)

    def after(self, ranks: Ints, distance: int) -> Ints:
        """The ranks so much further on in their groups, wrapping round."""
        return ranks - ranks % self.span + (ranks + distance) % self.span

    def rings_among(self, local: range) -> list[range]:
        """The parts of a group's rings that lie on these GPUs of one node."""
        return [local[first :: self.stride] for first in range(min(self.stride, len(local)))]


class NodeShare(NamedTuple):
    """`group[i]` has the GPUs `local` on `node[i]`."""

    local: range
    group: Ints
    node: Ints


def node_shares(group_of: Ints, gpus_per_node: int) -> Iterator[NodeShare]:
    """Runs of one group's ranks on one node, gathered by their place in the node. There are few places."""
    starts_run = np.diff(group_of, prepend=NO_GROUP - 1) != 0
    starts_run[::gpus_per_node] = True
    first = np.flatnonzero(starts_run)
    count = np.diff(first, append=len(group_of))
    grouped = group_of[first] != NO_GROUP
    first, count = first[grouped], count[grouped]
    place = first % gpus_per_node * (gpus_per_node + 1) + count
    for one in np.flatnonzero(np.bincount(place)).tolist():
        start, length = divmod(one, gpus_per_node + 1)
        ranks = first[place == one]
        yield NodeShare(range(start, start + length), group_of[ranks], ranks // gpus_per_node)
