"""The recommendation, as sentences for the person who signs the order."""

import math
from collections.abc import Iterator, Sequence

from simdist.analysis.money import describe_break_even
from simdist.analysis.planning.options import Option, Rejected
from simdist.analysis.planning.phrases import described, figures, money, more, span
from simdist.analysis.planning.shortfall import why_no_options, why_none_qualifies
from simdist.analysis.planning.shortlist import Shortlist, cheapest_of, fastest_of
from simdist.analysis.search.doubts import CONTEXT_DOUBT
from simdist.scenario.units import format_number, format_size

MOST_RIVALS_NAMED = 4


def advice(shortlist: Shortlist, rejected: Sequence[Rejected]) -> list[str]:
    """The first sentence is the answer. All that is said of it comes before another option is named."""
    if not shortlist.options:
        return [why_no_options(rejected)]
    if not (best := shortlist.recommended):
        return list(why_none_qualifies(shortlist, rejected))
    parts = (
        _answer,
        _purchase,
        _slow_end,
        _memory,
        _context,
        _safer,
        _bargain,
        _rivals,
        _other_end,
        _break_even,
    )
    return [sentence for part in parts for sentence in part(shortlist, best)]


def _answer(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if shortlist.deadline_days:
        yield f"The cheapest that finishes in {span(shortlist.deadline_days)} is {described(best)}."
    elif shortlist.budget:
        yield f"The fastest within a budget of {money(shortlist.budget, best)} is {described(best)}."
    else:
        yield f"The cheapest is {described(best)}."


def _purchase(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if not (best.purchase and best.run.ownership):
        return
    owned = best.run.ownership
    over = "" if shortlist.affordable(best.purchase) else " The purchase itself is over the budget."
    yield (
        "That cost is this run's part of owning it, if the GPUs have work for "
        f"{format_number(100 * owned.utilisation)}% of {span(owned.lifetime_hours / 24)}.{over}"
    )


def _slow_end(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if shortlist.deadline_days:
        verb = "meets" if shortlist.in_time(best.days.high) else "misses"
        yield f"It {verb} the deadline at the slow end of its 80% interval, {span(best.days.high)}."
    if shortlist.budget:
        verb = "stays within" if shortlist.affordable(best.cost.high) else "breaks"
        yield f"It {verb} the budget at the slow end, {money(best.cost.high, best)}."


def _memory(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if not best.found.has_little_spare:
        return
    spare = format_size(best.found.spare_bytes, binary=True)
    yield f"Its layout has only {spare} of a GPU's memory to spare, and may run out."
    if roomy := best.with_room:
        yield f"In a layout with room, it takes {figures(roomy)}{_broken_limits(shortlist, roomy)}."
    elif best.searched:
        yield "No layout has much more room there."
    else:
        yield "With plan.layout: best, the plan looks for a layout with room."


def _context(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if best.prediction.scenario.parallel.context > 1:
        yield f"Its layout may be slower than predicted: {CONTEXT_DOUBT}."
    if plain := best.laid_out(best.alternatives.without_context):
        tight = ", with little memory to spare" * plain.found.has_little_spare
        yield f"Without that, it takes {figures(plain)}{tight}{_broken_limits(shortlist, plain)}."


def _broken_limits(shortlist: Shortlist, option: Option) -> str:
    broken = ["misses the deadline"] * (not shortlist.in_time(option.days.expected))
    broken += ["is over the budget"] * (not shortlist.affordable(option.cost.expected))
    return f", which {' and '.join(broken)}" if broken else ""


def _safer(shortlist: Shortlist, best: Option) -> Iterator[str]:
    """For each limit that a slow run would break, in the layout itself or in the one to fall back on."""
    if not any(option.with_room for option in shortlist.options):
        return
    roomy = best.with_room
    late = not (roomy and shortlist.in_time(max(best.days.high, roomy.days.high)))
    dear = not (roomy and shortlist.affordable(max(best.cost.high, roomy.cost.high)))
    limits = (
        (shortlist.deadline_days and late, shortlist.cheapest_safe, "cheapest", "meets the deadline"),
        (shortlist.budget and dear, shortlist.fastest_safe, "fastest", "stays within the budget"),
    )
    for is_at_risk, safe, aim, holds in limits:
        if not is_at_risk:
            continue
        if roomy := safe and safe.with_room:
            which = f"{described(roomy)}{_broken_limits(shortlist, roomy)}"
            yield f"The {aim} that {holds} at the slow end, with memory to spare, is {which}."
        else:
            yield f"Nothing that qualifies both {holds} at the slow end and has memory to spare."


def _bargain(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if not (other := _better_size(shortlist, best)):
        return
    if shortlist.goes_by_time:
        yield f"For {more(other.days.expected, best.days.expected)} more time, see {described(other)}."
    else:
        yield f"For {more(other.cost.expected, best.cost.expected)} more money, see {described(other)}."


def _better_size(shortlist: Shortlist, best: Option) -> Option | None:
    """Another size of the same cluster is no rival, but may be much better on the other count."""
    sizes = [best, *(other for other in shortlist.too_close if _kind(other) == _kind(best))]
    other = (cheapest_of if shortlist.goes_by_time else fastest_of)(sizes)
    return None if other is best else other


def _rivals(shortlist: Shortlist, best: Option) -> Iterator[str]:
    """The nearest of each other kind, so that one machine's sizes do not crowd out another machine."""

    def gap(other: Option) -> str:
        days, cost = other.days.expected, other.cost.expected
        if shortlist.goes_by_time:
            return f"{more(days, best.days.expected)} slower at a cost of {money(cost, other)}"
        return f"{more(cost, best.cost.expected)} dearer in {span(days)}"

    nearest = {_kind(best): best}
    for other in shortlist.too_close:
        nearest.setdefault(_kind(other), other)
    if rivals := [f"{other.label}, {gap(other)}" for other in nearest.values() if other is not best]:
        named, rest = rivals[:MOST_RIVALS_NAMED], rivals[MOST_RIVALS_NAMED:]
        named += [f"and {len(rest)} more"] if len(rest) > 1 else rest
        yield f"Too close to call: {'; '.join(named)}."


def _kind(option: Option) -> tuple[str, str]:
    return option.hardware, option.tenure


def _other_end(shortlist: Shortlist, best: Option) -> Iterator[str]:
    fastest = shortlist.fastest
    if fastest and fastest not in (best, _better_size(shortlist, best)):
        risk = "" if shortlist.affordable(fastest.cost.high) else ", over the budget at the slow end"
        yield f"The fastest{' within the budget' * bool(shortlist.budget)} is {described(fastest)}{risk}."


def _break_even(shortlist: Shortlist, best: Option) -> Iterator[str]:
    """Against the cheapest rental that qualifies, since a dearer one would flatter buying."""
    qualified = list(filter(shortlist.qualifies, shortlist.options))
    owned, rented = (
        cheapest_of(one for one in qualified if one.tenure == way) for way in ("owned", "rented")
    )
    owned = best if best.tenure == "owned" else owned
    if not (owned and rented and owned.run.ownership):
        return
    hours = owned.run.hours.expected
    point = owned.run.ownership.break_even(rented.cost.expected / hours)
    runs = f", or {math.ceil(point.hours / hours):,} such runs" if point and point.is_reached else ""
    yield (
        f"Against the cheapest rental, {rented.label} at {money(rented.cost.expected, rented)} a run, "
        f"{owned.label} {describe_break_even(point)}{runs}."
    )
