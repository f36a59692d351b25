"""Finds where a step that grows with some slowness reaches a given length."""

from collections.abc import Callable
from functools import cache

TOLERANCE = 0.01


def crossing(step_s: Callable[[float], float], target_s: float, least: float, most: float) -> float | None:
    """The slowness between `least` and `most` at which `step_s` is `target_s`. None if there is none.

    A step is nearly straight in the time that any one resource takes, so few simulations are needed.
    """
    from scipy.optimize import brentq  # slow to load

    excess = cache(lambda slowness: step_s(slowness) / target_s - 1)
    if excess(least) > 0 or excess(most) < 0:
        return None
    return float(brentq(excess, least, most, xtol=least * TOLERANCE, rtol=TOLERANCE))


def least_whole(suffices: Callable[[int], bool], lacking: int, enough: int) -> int:
    """The least number above `lacking` that suffices, if all larger ones do; of large numbers, nearly."""
    while enough - lacking > max(1, enough * TOLERANCE):
        middle = (lacking + enough) // 2
        lacking, enough = (lacking, middle) if suffices(middle) else (middle, enough)
    return enough
