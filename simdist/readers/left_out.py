"""Warns of the settings in a file that matter and that a scenario cannot say. `left_out.toml` lists them."""

import tomllib
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

_OFF = ("", "none", "false", "0", "0.0", "[]", "{}", "auto")


def is_on(value: object) -> bool:
    return str(value).lower() not in _OFF


def left_out(tool: str, value_of: Callable[[str], object]) -> list[str]:
    """A warning, or none. `value_of` gives a setting as the file has it, or None."""
    found = []
    for name, row in _table()[tool].items():
        what, usual = (row, ()) if isinstance(row, str) else (row["what"], row["usual"])
        if is_on(value := value_of(name)) and str(value).lower() not in usual:
            found.append(f"{what} ({name})")
    return [f"These change speed or memory, and are not carried over: {'; '.join(found)}."] if found else []


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads((files("simdist.readers") / "left_out.toml").read_text(encoding="utf-8"))
