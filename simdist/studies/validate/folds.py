"""For each published source, the constants of a fit that has not seen it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from simdist.cost.constants import Key

FOLDS_FILE = Path(__file__).parent / "data" / "folds.json"


class Fold(NamedTuple):
    """Some sources, and the constants that were fitted to all the others."""

    sources: tuple[str, ...]
    constants: dict[Key, float]


def shipped_folds() -> list[Fold]:
    """As the last fit wrote them."""

    def key(name: str) -> Key:
        table, row, constant = name.split(".")
        return table, row, constant

    return [
        Fold(tuple(fold["sources"]), {key(name): value for name, value in fold["constants"].items()})
        for fold in json.loads(FOLDS_FILE.read_text(encoding="utf-8"))
    ]


def folds_json(folds: Iterable[Fold]) -> str:
    """The text that `shipped_folds` reads, with as many digits as the tables of constants have."""
    rows = [
        {"sources": sources, "constants": {".".join(key): float(f"{one:.3g}") for key, one in values.items()}}
        for sources, values in folds
    ]
    return json.dumps(rows, indent=1) + "\n"
