"""Paths as a saved scenario names them."""

import os
from pathlib import Path
from typing import Any

from simdist.scenario.settings import PATH_KEYS

MOST_LEVELS_UP = 2  # a file that is further off is no part of the same project


def portable(key: str, value: Any, folder: Path) -> Any:
    """Paths in or near the folder become relative, so that they survive a move together."""
    if value and key == "cluster.calibration":
        return [_relative(path, folder) for path in value]
    return _relative(value, folder) if value and key in PATH_KEYS else value


def _relative(path: str, folder: Path) -> str:
    whole, folder = Path(path).resolve(), folder.resolve()
    near = [folder, *folder.parents[:-1][:MOST_LEVELS_UP]]
    if not any(map(whole.is_relative_to, near)):
        return whole.as_posix()
    relative = Path(os.path.relpath(whole, folder)).as_posix()
    return f"./{relative}" if relative.startswith("~") else relative
