"""The time of a step, from the states of a tqdm bar."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from simdist.readers.logs.readings import NUMBER, Reading, by_step, number

BAR = re.compile(
    r"%\|[^|\n]{0,300}\| *(\d{1,9})/(\d{1,9}) \[((?:\d{1,5}:)?\d\d:\d\d)<[^,\]\n]{1,20}, *"
    rf"({NUMBER})(s/it|it/s)"
)
SHORTEST_SPAN_S = 20  # a bar counts whole seconds
PAUSE = 1.25  # a span that is this much slower than usual held an evaluation, a checkpoint or warm-up
MOST_OPEN_BARS = 32  # of ranks and evaluations, printing in turn

_LABELLED = re.compile(
    r"[A-Za-z]{3}[\w ()=-]{0,40}: +\d{1,3}$"
)  # `Map: 100`, `Loading checkpoint shards:  50`


class Bar(NamedTuple):
    total: int
    step_s: float
    paces: list[float]  # of its spans


class _State(NamedTuple):
    total: int
    done: int
    clock_s: int
    pace_s: float


def training_bar(text: str, steps: int | None) -> Bar | None:
    """The longest-running bar that counts to `steps`, or else that has no label."""
    bars = _bars(_states(text, steps))
    if not bars:
        return None
    bar = max(bars, key=lambda bar: bar[-1].clock_s)
    spans = _spans(by_step(Reading(state.done, state.clock_s) for state in bar))
    if spans:
        return Bar(bar[-1].total, _steady(spans), [seconds / steps for steps, seconds in spans])
    return Bar(bar[-1].total, bar[-1].pace_s, []) if bar[-1].done > 1 else None


def _states(text: str, steps: int | None) -> Iterator[_State]:
    for bar in BAR.finditer(text):
        done, total, clock, rate, unit = bar.groups()
        unlabelled = not _LABELLED.search(text, max(bar.start() - 50, 0), bar.start())
        if (pace := number(rate)) and (int(total) == steps if steps else unlabelled):
            yield _State(int(total), int(done), _seconds(clock), pace if unit == "s/it" else 1 / pace)


def _bars(states: Iterable[_State]) -> list[list[_State]]:
    """Neither the count nor the clock of a bar goes back, which tells apart two that have one total."""
    bars: list[list[_State]] = []  # the one that printed last comes last
    for state in states:
        recent = range(len(bars))[: -MOST_OPEN_BARS - 1 : -1]
        index = next((index for index in recent if _continues(bars[index][-1], state)), None)
        bars.append([] if index is None else bars.pop(index))
        bars[-1].append(state)
    return bars


def _continues(before: _State, state: _State) -> bool:
    return before.total == state.total and before.done <= state.done and before.clock_s <= state.clock_s


def _seconds(clock: str) -> int:
    return int(sum(int(part) * 60**place for place, part in enumerate(reversed(clock.split(":")))))


def _spans(states: list[Reading]) -> list[tuple[int, float]]:
    """The steps and the seconds of each."""
    marks = states[:1]  # what came before the first is warm-up
    for state in states:
        if state.value >= marks[-1].value + SHORTEST_SPAN_S:
            marks.append(state)
    return [(end.step - start.step, end.value - start.value) for start, end in pairwise(marks)]


def _steady(spans: list[tuple[int, float]]) -> float:
    usual = median(seconds / steps for steps, seconds in spans)
    kept = [(steps, seconds) for steps, seconds in spans if usual / PAUSE <= seconds / steps <= usual * PAUSE]
    kept = kept or spans[-1:]
    return sum(seconds for _, seconds in kept) / sum(steps for steps, _ in kept)
