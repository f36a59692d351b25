"""The recommendation, as sentences for the person who signs the order."""

import math
from collections.abc import Iterator, Sequence

from simdist.analysis.money import describe_break_even, format_money
from simdist.analysis.planning.options import Option, Rejected
from simdist.analysis.planning.shortlist import Shortlist, cheapest_of, fastest_of
from simdist.analysis.verdict import count_gpus
from simdist.scenario.units import DAY_S, format_number, format_span

MOST_RIVALS_NAMED = 3


def advice(shortlist: Shortlist, rejected: Sequence[Rejected]) -> list[str]:
    """The first sentence is the answer."""
    if not shortlist.options:
        largest = max(rejected, key=lambda one: one.gpus)
        where = f"{largest.hardware} ({count_gpus(largest.gpus)})"
        return [f"No candidate can run this job. On the largest, {where}, {largest.reason}."]
    if not (best := shortlist.recommended):
        return list(_why_none(shortlist))
    sentences = [f"{_aim(shortlist, best)} is {_described(best)}.", *_purchase(shortlist, best)]
    sentences += [*_deadline_risk(shortlist, best), *_budget_risk(shortlist, best), *_rivals(shortlist, best)]
    return [*sentences, *_other_end(shortlist, best), *_break_even(shortlist)]


def _aim(shortlist: Shortlist, best: Option) -> str:
    if shortlist.goes_by_time:
        return f"The fastest within {_money(shortlist.budget, best)}"
    deadline_days = shortlist.deadline_days
    return f"The cheapest that finishes in {_span(deadline_days)}" if deadline_days else "The cheapest"


def _deadline_risk(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if shortlist.deadline_days is None:
        return
    slow_end = f"at the slow end of its 80% interval, {_span(best.days.high)}"
    if shortlist.in_time(best.days.high):
        yield f"It meets the deadline {slow_end}, too."
    elif safe := shortlist.cheapest_safe:
        over = "" if shortlist.affordable(safe.cost.expected) else ", which is over the budget"
        yield f"It misses the deadline {slow_end}."
        yield f"The cheapest that holds there too is {_described(safe)}{over}."
    else:
        surest = min(shortlist.options, key=lambda option: option.days.high)
        nearest = "" if surest is best else f": {surest.label} may take {_span(surest.days.high)}"
        yield f"It misses the deadline {slow_end}, and so does every other option{nearest}."


def _budget_risk(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if shortlist.budget is None:
        return
    slow_end = f"at the slow end, {_money(best.cost.high, best)}"
    if shortlist.affordable(best.cost.high):
        yield f"It stays within the budget {slow_end}."
    elif safe := shortlist.fastest_safe:
        yield f"It breaks the budget {slow_end}. The fastest that holds there too is {_described(safe)}."
    else:
        yield f"It breaks the budget {slow_end}, and so does every other option that qualifies."


def _rivals(shortlist: Shortlist, best: Option) -> Iterator[str]:
    """The nearest of each kind, so that one machine's sizes do not crowd out another machine."""

    def gap(other: Option) -> str:
        days, cost = other.days.expected, other.cost.expected
        if shortlist.goes_by_time:
            return f"{_more(days, best.days.expected)} slower for {_money(cost, other)}"
        return f"{_more(cost, best.cost.expected)} dearer in {_span(days)}"

    close, nearest = shortlist.too_close, dict[tuple[str, str], Option]()
    for other in close:
        nearest.setdefault((other.hardware, other.tenure), other)
    if named := [f"{other.label}, {gap(other)}" for other in nearest.values()][:MOST_RIVALS_NAMED]:
        more = f"; and {len(close) - len(named)} more" if len(close) > len(named) else ""
        yield f"Too close to call: {'; '.join(named)}{more}."


def _other_end(shortlist: Shortlist, best: Option) -> Iterator[str]:
    fastest = shortlist.fastest
    if fastest and fastest is not best:
        within = f" within {_money(shortlist.budget, best)}" if shortlist.budget else ""
        risk = "" if shortlist.affordable(fastest.cost.high) else ", over the budget at the slow end"
        yield f"The fastest{within} is {_described(fastest)}{risk}."


def _purchase(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if not (best.purchase and best.run.ownership):
        return
    owned = best.run.ownership
    over = "" if shortlist.affordable(best.purchase) else " The purchase itself is over the budget."
    yield (
        "That cost is this run's part of owning it, if the GPUs have work for "
        f"{format_number(100 * owned.utilisation)}% of {_span(owned.lifetime_hours / 24)}.{over}"
    )


def _break_even(shortlist: Shortlist) -> Iterator[str]:
    """Between the best of each kind that qualifies."""
    pick = fastest_of if shortlist.goes_by_time else cheapest_of
    owned, rented = (
        pick(
            option for option in shortlist.options if option.tenure == tenure and shortlist.qualifies(option)
        )
        for tenure in ("owned", "rented")
    )
    if not (owned and rented and owned.run.ownership):
        return
    hours = owned.run.hours.expected
    point = owned.run.ownership.break_even(rented.cost.expected / hours)
    pays = point and point.share_of_lifetime <= 1
    runs = f", or {math.ceil(point.hours / hours):,} such runs" if point and pays else ""
    yield (
        f"Against {rented.label} at {_money(rented.cost.expected, rented)} a run, "
        f"{owned.label} {describe_break_even(point)}{runs}."
    )


def _why_none(shortlist: Shortlist) -> Iterator[str]:
    cheapest, fastest, deadline_days = shortlist.front[0], shortlist.front[-1], shortlist.deadline_days
    in_time, affordable = shortlist.cheapest, shortlist.fastest
    budget = _money(shortlist.budget, cheapest)
    if in_time and affordable and deadline_days:
        yield f"Nothing finishes in {_span(deadline_days)} for {budget}, though each limit can be met alone."
    if deadline_days and not in_time:
        yield f"Nothing finishes in {_span(deadline_days)}. The fastest is {_described(fastest)}."
        yield _what_would_be_in_time(shortlist, fastest, fastest.days.expected / deadline_days)
    if not affordable:
        yield f"Nothing costs {budget} or less. The cheapest is {_described(cheapest)}."
    if in_time and deadline_days:
        needed = _money(in_time.cost.expected, in_time)
        yield f"The deadline needs a budget of {needed}, for {_briefly(in_time)}."
    if affordable and shortlist.budget:
        yield f"The budget needs a deadline of {_span(affordable.days.expected)}, for {_briefly(affordable)}."


def _what_would_be_in_time(shortlist: Shortlist, fastest: Option, shortfall: float) -> str:
    if any(other.hardware == fastest.hardware and other.gpus > fastest.gpus for other in shortlist.options):
        return "More GPUs of that kind are no faster. It would take faster GPUs or links, or a larger batch."
    needed = count_gpus(math.ceil(fastest.gpus * shortfall))
    return f"Even with ideal scaling, the deadline would take {needed} of that kind."


def _described(option: Option) -> str:
    days, cost = option.days, option.cost
    return (
        f"{option.label}: {_span(days.expected)} ({_span(days.low)} to {_span(days.high)}) "
        f"for {_money(cost.expected, option)} ({format_money(cost.low)} to {format_money(cost.high)})"
        + _up_front(option)
    )


def _briefly(option: Option) -> str:
    slow_end = f"{_span(option.days.high)} and {_money(option.cost.high, option)}"
    return f"{option.label}{_up_front(option)}; at the slow end, {slow_end}"


def _up_front(option: Option) -> str:
    return f", with {_money(option.purchase, option)} up front" if option.purchase else ""


def _span(days: float) -> str:
    return format_span(days * DAY_S)


def _money(amount: float | None, like: Option) -> str:
    return format_money(amount or 0.0, like.run.currency)


def _more(larger: float, smaller: float) -> str:
    return f"{format_number(round(100 * (larger / smaller - 1), 1))}%"
