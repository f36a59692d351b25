"""What a summary says of owning: what its cost means, and how it compares with renting."""

import math
from collections.abc import Iterator

from simdist.analysis.money import describe_break_even
from simdist.analysis.planning.options import Option
from simdist.analysis.planning.phrases import described, money
from simdist.analysis.planning.shortlist import Shortlist, cheapest_of
from simdist.scenario.words import format_days, format_number


def basis_of_cost(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if best.purchase == 0:
        yield "That cost is its electricity, since there is nothing to buy."
    elif best.purchase and (owned := best.run.ownership):
        yield (
            "That cost is this run's part of owning it, if the GPUs have work for "
            f"{format_number(100 * owned.utilisation)}% of {format_days(owned.lifetime_hours / 24)}."
        )


def rent_or_buy(shortlist: Shortlist, best: Option) -> Iterator[str]:
    """Against the cheapest rental that qualifies, since a dearer one would flatter buying."""
    if not (rented := shortlist.cheapest_rental):
        if any(option.tenure == "rented" for option in shortlist.options):
            yield "No rental qualifies."
        return
    if best.tenure == "owned":
        yield f"The cheapest rental that qualifies is {described(rented)}."
        if best.purchase:
            yield f"Against that, buying {_break_even(best, rented)}."
        return
    to_buy = [one for one in shortlist.options if one.purchase and shortlist.in_time(one.days.expected)]
    if owned := cheapest_of(filter(shortlist.qualifies, to_buy)):
        yield (
            f"Against the cheapest rental, {rented.label} at {money(rented.cost.expected, rented)} a run, "
            f"{owned.label}, bought for {money(owned.purchase or 0, owned)}, {_break_even(owned, rented)}."
        )
    elif owned := min(to_buy, key=lambda one: one.outlay.expected, default=None):
        yield (
            f"Buying is over the budget: it would take {money(owned.outlay.expected, owned)} "
            f"for {owned.label} and this run."
        )


def _break_even(owned: Option, rented: Option) -> str:
    assert owned.run.ownership
    hours = owned.run.hours.expected
    point = owned.run.ownership.break_even(rented.cost.expected / hours)
    runs = f", or {math.ceil(point.hours / hours):,} such runs" if point and point.is_reached else ""
    return describe_break_even(point) + runs
