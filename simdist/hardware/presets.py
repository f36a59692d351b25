"""Well-known machines, as fragments of a scenario."""

import tomllib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from simdist.errors import Problem, ScenarioError, suggest
from simdist.formatting import letters


@dataclass(frozen=True)
class Preset:
    description: str
    source: str
    cluster: dict[str, Any]


_TEXT = (files("simdist.hardware") / "data" / "presets.toml").read_text(encoding="utf-8")
PRESETS = {name: Preset(**entry) for name, entry in tomllib.loads(_TEXT).items()}


def find_preset(name: str) -> Preset:
    """The preset of this name, in any case and punctuation (`DGX H100`). Raises `ScenarioError`."""
    for known, preset in PRESETS.items():
        if letters(known) == letters(name):
            return preset
    raise ScenarioError(Problem("cluster.preset", f"unknown preset {name!r}; {suggest(name, PRESETS)}"))
