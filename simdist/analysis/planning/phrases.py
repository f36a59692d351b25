"""Options, times and sums of money, in words."""

import math

from simdist.analysis.money import format_money
from simdist.analysis.planning.options import Option
from simdist.scenario.units import DAY_S, parse_span
from simdist.scenario.words import format_days, format_number, format_span


def described(option: Option, *, with_purchase: bool = True) -> str:
    mark = " in a layout with little memory to spare" * option.found.has_little_spare
    return f"{option.label}{mark}: {figures(option)}{up_front(option) * with_purchase}"


def figures(option: Option) -> str:
    """`3 days (2.7 days to 3.4 days) at a cost of 900 EUR (810 to 1,020)`."""
    days, cost = option.days, option.cost
    return (
        f"{format_days(days.expected)} ({format_days(days.low)} to {format_days(days.high)}) "
        f"at a cost of {money(cost.expected, option)} ({format_money(cost.low)} to {format_money(cost.high)})"
    )


def up_front(option: Option) -> str:
    return f", with {money(option.purchase, option)} up front" if option.purchase else ""


def slow_outlay(option: Option) -> str:
    return money(option.outlay.high, option) + " with the purchase" * bool(option.purchase)


def money(amount: float, like: Option) -> str:
    return format_money(amount, like.run.currency)


def more(larger: float, smaller: float) -> str:
    return f"{format_number(round(100 * (larger / smaller - 1), 1))}%"


def ample_span(days: float) -> str:
    """Rounded up, so that it holds when it is given as a deadline."""
    unit_s = parse_span(f"1 {format_days(days).split()[-1]}")
    return format_span(_rounded_up(days * DAY_S / unit_s) * unit_s)


def ample_money(amount: float, like: Option) -> str:
    """Rounded up, so that it holds when it is given as a budget."""
    unit = 1000 ** int(math.log10(amount) // 3) if amount >= 1e6 else 1
    return money(_rounded_up(amount / unit) * unit, like)


def _rounded_up(value: float) -> float:
    """To the digits that `format_number` shows."""
    last_digit = min(10.0 ** (math.floor(math.log10(value)) - 2), 1.0)
    return math.ceil(value / last_digit) * last_digit
