"""Why no option qualifies, and what would."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from simdist.analysis.planning.options import Option, Rejected
from simdist.analysis.planning.phrases import (
    ample_money,
    ample_span,
    described,
    money,
    slow_outlay,
    up_front,
)
from simdist.analysis.planning.shortlist import Shortlist
from simdist.scenario.words import count_gpus, format_days

_REMEDIES = {
    "training.global_batch": "A larger training.global_batch, or plan.batch: growing, may let them in.",
    "plan.max_gpus": "Raise it to try them.",
}


def why_no_options(rejected: Sequence[Rejected]) -> str:
    largest = max(rejected, key=lambda one: (one.key != "plan.max_gpus", one.gpus))
    where = f"{largest.hardware} ({count_gpus(largest.gpus)})"
    return f"No candidate can run this job. On the largest, {where}, {largest.reason}."


def why_none_qualifies(shortlist: Shortlist, rejected: Sequence[Rejected]) -> Iterator[str]:
    cheapest, fastest = min(shortlist.options, key=lambda one: one.outlay.expected), shortlist.front[-1]
    deadline_days, budget = shortlist.deadline_days, shortlist.budget
    in_time, affordable = shortlist.cheapest, shortlist.fastest
    if deadline_days and budget and in_time and affordable:
        limits = f"{format_days(deadline_days)} within a budget of {money(budget, cheapest)}"
        yield f"Nothing finishes in {limits}, though each limit can be met alone."
    if deadline_days and not in_time:
        skipped = list(_larger_sizes_skipped(shortlist, rejected))
        but = ", but larger sizes were skipped" * bool(skipped)
        yield f"Nothing finishes in {format_days(deadline_days)}{but}."
        yield from skipped
        yield f"The fastest{' that was tried' * bool(skipped)} is {described(fastest)}."
        yield _what_would_be_in_time(shortlist, fastest, fastest.days.expected / deadline_days)
    if budget and not affordable:
        yield f"Nothing can be paid for with {money(budget, cheapest)}. The nearest is {described(cheapest)}."
    if budget and in_time:
        lead = "It would take" if in_time is cheapest else "The deadline needs"
        yield f"{lead} a budget of {ample_money(in_time.outlay.expected, in_time)}, for {_briefly(in_time)}."
    if deadline_days and affordable:
        lead = (
            "The soonest deadline that holds is"
            if affordable is fastest
            else "The budget needs a deadline of"
        )
        yield f"{lead} {ample_span(affordable.days.expected)}, for {_briefly(affordable)}."


def _larger_sizes_skipped(shortlist: Shortlist, rejected: Sequence[Rejected]) -> Iterator[str]:
    """Larger than any of that machine's that runs. Those that fail alike come together."""
    largest = {one.machine: one.gpus for one in sorted(shortlist.options, key=lambda one: one.gpus)}
    sizes: dict[tuple[str, str], list[Rejected]] = defaultdict(list)
    for one in rejected:
        if one.gpus > largest.get(one.machine, math.inf):
            sizes[one.machine, one.key].append(one)
    for (machine, key), alike in sizes.items():
        listed = ", ".join(f"{gpus:,}" for gpus in sorted({one.gpus for one in alike}))
        yield f"{machine} on {listed} GPUs: {alike[0].reason}. {_REMEDIES.get(key, '')}".strip()


def _what_would_be_in_time(shortlist: Shortlist, fastest: Option, shortfall: float) -> str:
    if any(other.hardware == fastest.hardware and other.gpus > fastest.gpus for other in shortlist.options):
        return "More GPUs of that kind are no faster. It would take faster GPUs or links, or a larger batch."
    node = fastest.prediction.scenario.cluster.gpus_per_node or 1
    needed = count_gpus(node * math.ceil(fastest.gpus * shortfall / node))
    return (
        f"At that option's efficiency, the deadline would take about {needed}. "
        "Efficiency changes with the size and the layout, so try sizes around that in plan.gpus."
    )


def _briefly(option: Option) -> str:
    slow_end = f"{format_days(option.days.high)} and costs {slow_outlay(option)}"
    tight = ", and its layout may run out of memory" * option.found.has_little_spare
    return f"{option.label}{up_front(option)}. At the slow end, that takes {slow_end}{tight}"
