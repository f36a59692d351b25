"""How the terminal, the figures and the report write a predicted quantity, its interval and its unit."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from simdist.formatting import format_count, format_duration, format_number
from simdist.prediction.predict import Prediction
from simdist.prediction.whole_run import Figure, format_money


def ranged(figure: Figure, spell: Callable[[float], str], to: str = "–") -> str:
    """`28.4 (25.1–33)`."""
    return f"{spell(figure.expected)} ({spell(figure.low)}{to}{spell(figure.high)})"


def between(figure: Figure, spell: Callable[[float], str]) -> str:
    """`7 to 9 h`, or where the units differ, `50 min to 2 h`."""
    low, high = spell(figure.low), spell(figure.high)
    number, _, unit = low.partition(" ")
    return f"{number if unit == high.partition(' ')[2] else low} to {high}"


def with_range(figure: Figure | None, spell: Callable[[float], str]) -> str:
    """`8 h (7 to 9 h)`, or nothing for None."""
    return f"{spell(figure.expected)} ({between(figure, spell)})" if figure else ""


def rough(value: float) -> str:
    """A quantity other than a time, to three digits: a prediction has no more."""
    return format_count(value) if value >= 1e5 else format_number(float(f"{value:.3g}"))


def rough_money(value: float, currency: str | None) -> str:
    """An amount to three digits, with its currency."""
    return format_money(float(f"{value:.3g}"), currency)


def priced(header: str, currency: str | None) -> str:
    """A column's or an axis's title, with the currency if there is one."""
    return f"{header}, {currency}" if currency else header


def step_with_interval(prediction: Prediction) -> str:
    """`1.2 s (80% of real runs: 1 s to 1.5 s)`."""
    step, low, high = map(format_duration, (prediction.step_s, prediction.step_s_low, prediction.step_s_high))
    return f"{step} (80% of real runs: {low} to {high})"


def rate(prediction: Prediction) -> Figure:
    """Samples a second, with their interval."""
    return Figure(prediction.samples_per_s, *prediction.samples_per_s_interval)


def row_rate(row: Mapping[str, Any]) -> Figure:
    """The same of a row of a curve or a sweep."""
    samples = row["samples_per_s"] * row["step_s"]
    return Figure(row["samples_per_s"], samples / row["step_s_high"], samples / row["step_s_low"])


def time_unit(days: Iterable[float]) -> tuple[str, int]:
    """The unit for a column or an axis of these lengths: its name, and how many make a day."""
    return ("hours", 24) if min(days, default=1) < 1 else ("days", 1)
