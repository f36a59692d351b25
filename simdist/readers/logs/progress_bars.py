"""The time of a step, from the states of a tqdm bar."""

import re
from collections import defaultdict
from itertools import pairwise
from statistics import median

from simdist.readers.logs.readings import NUMBER, Reading, by_step, number

BAR = re.compile(
    r"%\|[^|\n]{0,300}\| *(\d{1,9})/(\d{1,9}) \[((?:\d{1,5}:)?\d\d:\d\d)<[^,\]\n]{1,20}, *"
    rf"({NUMBER})(s/it|it/s)"
)
SHORTEST_SPAN_S = 20  # a bar counts whole seconds
PAUSE = 1.25  # a span that is this much slower than usual held an evaluation, a checkpoint or warm-up

_LABELLED = re.compile(
    r"[A-Za-z]{3}[\w ()=-]{0,40}: +\d{1,3}$"
)  # `Map: 100`, `Loading checkpoint shards:  50`


def bar_step_s(text: str, steps: int | None) -> float | None:
    """Of the bar that counts to `steps`, or else of the longest-running one without a label."""
    bars, paces = defaultdict(list), {}
    for bar in BAR.finditer(text):
        done, total, clock, rate, unit = bar.groups()
        unlabelled = not _LABELLED.search(text, max(bar.start() - 50, 0), bar.start())
        if (pace := number(rate)) and (int(total) == steps if steps else unlabelled):
            bars[total].append(Reading(int(done), _seconds(clock)))
            paces[total] = pace if unit == "s/it" else 1 / pace
    if not bars:
        return None
    total = max(bars, key=lambda total: max(state.value for state in bars[total]))
    states = by_step(bars[total])
    return _steady(states) or (paces[total] if states[-1].step > 1 else None)


def _seconds(clock: str) -> int:
    return int(sum(int(part) * 60**place for place, part in enumerate(reversed(clock.split(":")))))


def _steady(states: list[Reading]) -> float | None:
    marks = states[:1]  # what came before the first is warm-up
    for state in states:
        if state.value >= marks[-1].value + SHORTEST_SPAN_S:
            marks.append(state)
    spans = [(end.step - start.step, end.value - start.value) for start, end in pairwise(marks)]
    if not spans:
        return None
    usual = median(seconds / steps for steps, seconds in spans)
    kept = [(steps, seconds) for steps, seconds in spans if usual / PAUSE <= seconds / steps <= usual * PAUSE]
    kept = kept or spans[-1:]
    return sum(seconds for _, seconds in kept) / sum(steps for steps, _ in kept)
