"""The few ranks that stand for a whole cluster, so that its size costs nothing."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simdist.engine.ops import Ints


@dataclass(frozen=True)
class Tiling:
    """Ranks lie in `rows` of `tiles` tiles each, `size` to a tile. A row is a pipeline's stage.

    A column of tiles shares no link with another, and a group lies inside one tile or takes in a whole row.
    So all columns do the same, but for the `odd` ones. Those are kept, with one that stands for the rest.
    Kept ranks are the engine's actors, in order.
    """

    rows: int
    tiles: int
    size: int
    odd: frozenset[int] = frozenset()

    @classmethod
    def whole(cls, gpus: int) -> "Tiling":
        """Keeps every rank."""
        return cls(1, 1, gpus)

    @cached_property
    def ranks(self) -> Ints:
        """By actor."""
        firsts = np.add.outer(np.arange(self.rows) * self.tiles, sorted(self._columns)) * self.size
        return np.asarray(np.add.outer(firsts, np.arange(self.size)).ravel())

    @cached_property
    def counts(self) -> Ints:
        """By actor: the ranks that it stands for, itself included."""
        counts = [count for _, count in sorted(self._columns.items())]
        return np.tile(np.repeat(counts, self.size), self.rows)

    def actors_like(self, targets: Ints) -> Ints:
        """For a rank that each actor sends to, the actor in that rank's place in the sender's own column."""
        row, kept = targets // (self.tiles * self.size), len(self._columns)
        column = np.arange(len(targets)) // self.size % kept
        return np.asarray((row * kept + column) * self.size + targets % self.size)

    @cached_property
    def _columns(self) -> dict[int, int]:
        """Those kept, each with the number that it stands for."""
        columns = dict.fromkeys(self.odd, 1)
        if ordinary := self.tiles - len(self.odd):
            columns[next(one for one in range(self.tiles) if one not in self.odd)] = ordinary
        return columns
