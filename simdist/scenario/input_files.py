"""The files that a scenario was read from, which no output may replace."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path


class InputFiles:
    """Absolute paths, which follow a scenario through copies and pickles but are no part of what it says."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        # As bytes, since a remote worker must have every file that its work names, and needs none of these.
        self._paths = frozenset(map(os.fsencode, paths))

    def __iter__(self) -> Iterator[Path]:
        return (Path(os.fsdecode(path)) for path in self._paths)

    def __eq__(self, other: object) -> bool:
        """Scenarios that say the same are equal, wherever they were read."""
        return isinstance(other, InputFiles)

    def __hash__(self) -> int:
        return 0
