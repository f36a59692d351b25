"""Robust least squares over named constants inside their plausible ranges, and writing them back."""

import re
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from simdist.cost.constants import Key, constants, read_table, trying

Vector = NDArray[np.float64]

OUTLIER_SCALE = 0.1  # a log error beyond this counts in proportion, not by its square
PRIOR_WEIGHT = 2e-4  # enough to settle a constant that the measurements barely constrain
STEP = 0.01  # finite differences are wide, to see past the steps that tiles and waves make


def listed_keys(table: str) -> list[Key]:
    """Every default of a table, and every value that its rows spell out."""
    content = read_table(table)
    rows = {"default": content["constants"]} | content["values"]
    return [(table, row, name) for row, names in rows.items() for name in names if name != "like"]


def fit(keys: Sequence[Key], log_errors: Callable[[], Vector], weights: Vector) -> dict[Key, float]:
    """The values that minimise the weighted `log_errors()`, starting from the present ones.

    A constant that no error depends on is left out. The rest are drawn weakly to the middle of their ranges.
    """
    keys = _influential(keys, log_errors)
    low, high = np.log([read_table(table)["constants"][name]["range"] for table, _, name in keys]).T
    scale = np.sqrt(weights / weights.sum())

    def values(position: Vector) -> dict[Key, float]:
        """Positions run from 1 to 2 across each range, so that relative steps are alike everywhere."""
        return dict(zip(keys, np.exp(low + (position - 1) * (high - low)).tolist(), strict=True))

    def residuals(position: Vector) -> Vector:
        with trying(values(position)):
            return np.concatenate([scale * softened(log_errors()), np.sqrt(PRIOR_WEIGHT) * (position - 1.5)])

    start = 1 + np.clip((np.log([_present(key) for key in keys]) - low) / (high - low), STEP, 1 - STEP)
    steps = [STEP] * len(keys)
    return values(least_squares(residuals, start, bounds=(1, 2), diff_step=steps, ftol=1e-3, max_nfev=25).x)


def _present(key: Key) -> float:
    table, row, name = key
    return constants(table, row)[name]


def _influential(keys: Sequence[Key], log_errors: Callable[[], Vector]) -> list[Key]:
    def matters(key: Key) -> bool:
        with trying({key: _present(key) * (1 + STEP)}):
            return not np.array_equal(log_errors(), before)

    before = log_errors()
    return [key for key in keys if matters(key)]


def softened(errors: Vector, scale: float = OUTLIER_SCALE) -> Vector:
    """Residuals whose squares are the soft L1 loss. SciPy's own would soften the weights too."""
    shrinkage: Vector = np.sqrt(2 / (1 + np.hypot(1, errors / scale)))
    return errors * shrinkage


def save(values: Mapping[Key, float]) -> None:
    """Rewrite the tables that `values` name. The row `default` stands for the defaults."""
    for table in dict.fromkeys(table for table, _, _ in values):
        path = Path(str(files("simdist.cost") / "data" / f"{table}.toml"))
        text = path.read_text(encoding="utf-8")
        for (owner, row, name), value in values.items():
            if owner == table:
                text = with_value(text, row, name, value)
        path.write_text(text, encoding="utf-8")
    read_table.cache_clear()


def with_value(text: str, row: str, name: str, value: float) -> str:
    """A table's text with one value set, to three digits. A missing row or entry is added."""
    parent, section, key = ("constants", name, "default") if row == "default" else ("values", row, name)
    entry = f"{key} = {_literal(value)}"
    text = text.rstrip("\n") + "\n"
    found = re.search(rf'^\[{parent}\."?{re.escape(section)}"?\].*\n(?:[^\[\n].*\n)*', text, re.MULTILINE)
    if not found:
        return f"{text}\n[{parent}.{section}]\n{entry}\n"
    body, replaced = re.subn(rf"^{key} *= *[^\s#]+", entry, found[0], flags=re.MULTILINE)
    return text[: found.start()] + (body if replaced else f"{body}{entry}\n") + text[found.end() :]


def _literal(value: float) -> str:
    text = f"{value:.3g}" if value >= 1e6 else repr(float(f"{value:.3g}"))
    return re.sub(r"e\+?(-?)0?", r"e\1", text)
