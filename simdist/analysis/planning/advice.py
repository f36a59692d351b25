"""A plan's summary, as sentences for the person who signs the order."""

from collections.abc import Iterator, Sequence

from simdist.analysis.planning.options import Option, Rejected
from simdist.analysis.planning.owning import basis_of_cost, rent_or_buy
from simdist.analysis.planning.phrases import described, figures, money, more, slow_outlay, up_front
from simdist.analysis.planning.shortfall import why_no_options, why_none_qualifies
from simdist.analysis.planning.shortlist import Shortlist, cheapest_of, fastest_of
from simdist.analysis.search.doubts import CONTEXT_DOUBT
from simdist.scenario.words import format_days, format_size

MOST_RIVALS_NAMED = 4


def advice(shortlist: Shortlist, rejected: Sequence[Rejected]) -> list[str]:
    """The first sentence is the answer. All that is said of it comes before another option is named."""
    if not shortlist.options:
        return [why_no_options(rejected)]
    if not (best := shortlist.recommended):
        return list(why_none_qualifies(shortlist, rejected))
    parts = (
        _answer,
        basis_of_cost,
        _slow_end,
        _memory,
        _context,
        _safer,
        _bargain,
        _rivals,
        _other_end,
        rent_or_buy,
    )
    return [sentence for part in parts for sentence in part(shortlist, best)]


def _answer(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if shortlist.deadline_days:
        within = f" within a budget of {money(shortlist.budget, best)}" if shortlist.budget else ""
        deadline = format_days(shortlist.deadline_days)
        yield f"The cheapest that finishes in {deadline}{within} is {described(best)}."
    elif shortlist.budget:
        yield f"The fastest within a budget of {money(shortlist.budget, best)} is {described(best)}."
    else:
        yield f"The cheapest is {described(best)}."


def _slow_end(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if shortlist.deadline_days:
        verb = "meets" if shortlist.in_time(best.days.high) else "misses"
        yield f"It {verb} the deadline at the slow end of its 80% interval, {format_days(best.days.high)}."
    if shortlist.budget:
        verb = "stays within" if shortlist.affordable(best.outlay.high) else "breaks"
        yield f"It {verb} the budget at the slow end, {slow_outlay(best)}."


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
    broken += ["is over the budget"] * (not shortlist.affordable(option.outlay.expected))
    return f", which {' and '.join(broken)}" if broken else ""


def _safer(shortlist: Shortlist, best: Option) -> Iterator[str]:
    """For each limit that a slow run would break, in the layout itself or in the one to fall back on."""
    if not any(option.with_room for option in shortlist.options):
        return
    roomy = best.with_room
    late = not (roomy and shortlist.in_time(max(best.days.high, roomy.days.high)))
    dear = not (roomy and shortlist.affordable(max(best.outlay.high, roomy.outlay.high)))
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
        return
    dearer = more(other.cost.expected, best.cost.expected)
    if other.purchase:
        price = f"{money(other.purchase, other)} up front and {dearer} more a run"
        yield f"For {price}, see {described(other, with_purchase=False)}."
    else:
        yield f"For {dearer} more money, see {described(other)}."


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
        return f"{more(cost, best.cost.expected)} dearer in {format_days(days)}"

    nearest = {_kind(best): best}
    for other in shortlist.too_close:
        nearest.setdefault(_kind(other), other)
    others = [other for other in nearest.values() if other is not best]
    if rivals := [f"{other.label}, {gap(other)}{up_front(other)}" for other in others]:
        named, rest = rivals[:MOST_RIVALS_NAMED], rivals[MOST_RIVALS_NAMED:]
        named += [f"and {len(rest)} more"] if len(rest) > 1 else rest
        yield f"Too close to call: {'; '.join(named)}."


def _kind(option: Option) -> tuple[str, str]:
    return option.hardware, option.tenure


def _other_end(shortlist: Shortlist, best: Option) -> Iterator[str]:
    fastest = shortlist.fastest
    if fastest and fastest not in (best, _better_size(shortlist, best)):
        risk = "" if shortlist.affordable(fastest.outlay.high) else ", over the budget at the slow end"
        yield f"The fastest{' within the budget' * bool(shortlist.budget)} is {described(fastest)}{risk}."
