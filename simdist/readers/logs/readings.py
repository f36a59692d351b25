"""The figures that a log prints as training goes on, and what they come to once it has settled."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile
from statistics import median
from typing import Any, NamedTuple

NUMBER = r"\d{1,15}(?:,\d{3}){0,4}(?:\.\d{1,20})?(?:[eE][-+]?\d{1,3})?"
WHOLE = r"\d{1,3}(?:,\d{3}){1,2}\b|\d{1,9}\b"
WARM_UP_SLOWDOWN = 1.1
UNSTEADY_SHARE = 0.2  # of the readings; fewer are checkpoints and hiccups
MOST_LAG = 2  # readings by which one rank's output may trail another's


class Reading(NamedTuple):
    step: int
    value: float


def number(text: str | None) -> float | None:
    """None unless it could be a time, a rate or a count."""
    try:
        value = float((text or "").replace(",", ""))
    except ValueError:
        return None
    return value if 1e-9 < value < 1e15 else None


def whole(text: str | None) -> int | None:
    value = number(text)
    return int(value) if value and value.is_integer() else None


def last(pattern: str, text: str) -> str | None:
    """What the pattern's one group matched last."""
    found: list[str] = re.findall(pattern, text, re.MULTILINE)
    return found[-1] if found else None


def readings_of(pattern: re.Pattern[str], text: str) -> list[Reading]:
    """The pattern has the groups `step` and `value`."""
    matches = pattern.finditer(text)
    return [Reading(int(match["step"]), value) for match in matches if (value := number(match["value"]))]


def by_step(readings: Iterable[Reading]) -> list[Reading]:
    """One for each step, however many ranks printed it."""
    values = defaultdict(list)
    for step, value in readings:
        values[step].append(value)
    return [Reading(step, median(values[step])) for step in sorted(values)]


def steady_time(seconds: Sequence[float]) -> float:
    return median(_past_warm_up(seconds))


def steady_rate(readings: Iterable[Reading]) -> float:
    return 1 / steady_time(paces(readings))


def paces(rates: Iterable[Reading]) -> list[float]:
    return [1 / reading.value for reading in by_step(rates)]


def unsteadiness(seconds: Sequence[float]) -> list[str]:
    """A warning, if no one figure can stand for these readings."""
    if not seconds:
        return []
    usual = steady_time(seconds)
    ratios = [reading / usual for reading in _past_warm_up(seconds)]
    strays = sum(max(ratio, 1 / ratio) > WARM_UP_SLOWDOWN for ratio in ratios)
    if strays < max(2, UNSTEADY_SHARE * len(ratios)):
        return []
    return [
        f"Its speed was unsteady: {strays} of {len(ratios)} readings past warm-up are over 10% off, and "
        f"steps took {min(ratios):.2f} to {max(ratios):.2f} times the median. "
        "Cut the log to the part that you mean."
    ]


def _past_warm_up(seconds: Sequence[float]) -> list[float]:
    """Warm-up is the leading readings that are slower than the later half."""
    settled = WARM_UP_SLOWDOWN * median(seconds[len(seconds) // 2 :])
    return list(dropwhile(lambda reading: reading > settled, seconds))


def described(values: Sequence[float], unit: str) -> dict[str, Any] | None:
    """The figures as printed, so that the user can tell that the right ones were read."""
    if not values:
        return None
    return {"unit": unit, "count": len(values), "first": values[0], "median": median(values)}


def sections(text: str, header: re.Pattern[str], reading: re.Pattern[str]) -> Iterator[str]:
    """The text of each run. A header begins another only after readings, since every rank may print it."""
    start = 0
    while (seen := reading.search(text, start)) and (next_run := header.search(text, seen.end())):
        yield from _split_at_restarts(text[start : next_run.start()], reading)
        start = next_run.start()
    if seen:
        yield from _split_at_restarts(text[start:], reading)


def _split_at_restarts(text: str, reading: re.Pattern[str]) -> Iterator[str]:
    """Where the count in the groups `epoch` and `step` begins again, and not because one rank lags."""
    start = 0
    steps: dict[tuple[int, ...], bool] = {}
    for match in reading.finditer(text):
        if groups := [int(count) for name in ("epoch", "step") if (count := match.groupdict().get(name))]:
            if len(steps) > MOST_LAG and tuple(groups) == next(iter(steps)):
                cut = text.rfind("\n", start, match.start()) + 1 or match.start()
                yield text[start:cut]
                start, steps = cut, {}
            steps[tuple(groups)] = True
    yield text[start:]
