"""Robust least squares over named constants, inside their plausible ranges."""

from collections.abc import Callable, Sequence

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
