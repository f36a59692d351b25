"""Choosing among options: by a deadline, by a budget, and which of them cannot be told apart."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from simdist.analysis.planning.options import Option
from simdist.analysis.whole_run import Figure

Outlook = Literal["safe", "likely", "unlikely", "no"]

# On one GPU, the error of the kernels' times is common to two options, and cancels. A judgement.
SHARED_ERROR_MARGIN = 0.05


def _outlook(figure: Figure, with_room: Figure | None, limit: float | None) -> Outlook | None:
    """Only a layout with memory to spare can be safe."""
    if limit is None:
        return None
    if figure.expected <= limit:
        return "safe" if with_room and with_room.high <= limit else "likely"
    return "unlikely" if figure.low <= limit else "no"


@dataclass(frozen=True)
class Shortlist:
    """Options are compared by cost, and the budget limits their outlay. A limit of None always holds."""

    options: tuple[Option, ...]
    deadline_days: float | None
    budget: float | None

    def in_time(self, days: float) -> bool:
        return self.deadline_days is None or days <= self.deadline_days

    def affordable(self, outlay: float) -> bool:
        return self.budget is None or outlay <= self.budget

    def qualifies(self, option: Option) -> bool:
        return self.in_time(option.days.expected) and self.affordable(option.outlay.expected)

    def deadline_outlook(self, option: Option) -> Outlook | None:
        roomy = option.with_room
        return _outlook(option.days, roomy.days if roomy else None, self.deadline_days)

    def budget_outlook(self, option: Option) -> Outlook | None:
        roomy = option.with_room
        return _outlook(option.outlay, roomy.outlay if roomy else None, self.budget)

    @cached_property
    def front(self) -> list[Option]:
        """Those that no other beats on both time and cost, from the cheapest to the fastest."""
        return _front_of(self.options)

    @cached_property
    def notable(self) -> set[Option]:
        """Those worth a row. An option that cannot be paid for hides none that can."""
        payable = (option for option in self.options if self.affordable(option.outlay.expected))
        picks = self.cheapest, self.cheapest_safe, self.fastest_safe, self.cheapest_rental
        return {*self.front, *_front_of(payable), *self.too_close, *filter(None, picks)}

    @property
    def cheapest(self) -> Option | None:
        """That meets the deadline: within the budget, or else over it by the least."""
        in_time = (option for option in self.options if self.in_time(option.days.expected))
        return min(in_time, key=self._by_budget_then_cost, default=None)

    @property
    def cheapest_rental(self) -> Option | None:
        """That qualifies."""
        return cheapest_of(one for one in self.options if one.tenure == "rented" and self.qualifies(one))

    @property
    def fastest(self) -> Option | None:
        """Within the budget."""
        return fastest_of(option for option in self.options if self.affordable(option.outlay.expected))

    @property
    def cheapest_safe(self) -> Option | None:
        """That meets the deadline at the slow end of its interval, in a layout with memory to spare."""
        safe = (one for one in self.options if self.deadline_outlook(one) in ("safe", None))
        return min(safe, key=lambda one: self._by_budget_then_cost(one.with_room or one), default=None)

    @property
    def fastest_safe(self) -> Option | None:
        """That qualifies, and stays within the budget in the same way."""
        safe = (o for o in self.options if self.qualifies(o) and self.budget_outlook(o) in ("safe", None))
        return min(safe, key=lambda one: _by_cost(one.with_room or one)[::-1], default=None)

    @property
    def goes_by_time(self) -> bool:
        """With only a budget, the aim is speed; otherwise it is cost."""
        return self.deadline_days is None and self.budget is not None

    @property
    def recommended(self) -> Option | None:
        best = self.fastest if self.goes_by_time else self.cheapest
        return best if best and self.qualifies(best) else None

    @property
    def too_close(self) -> list[Option]:
        """Others that qualify, and lose to the recommended one by less than the error. The nearest first."""
        if not (best := self.recommended):
            return []
        figure: Callable[[Option], Figure] = (lambda o: o.days) if self.goes_by_time else (lambda o: o.cost)
        close = [
            option
            for option in self.options
            if option is not best
            and self.qualifies(option)
            and math.log(figure(option).expected / figure(best).expected) <= _margin(best, option)
        ]
        return sorted(close, key=lambda option: figure(option).expected)

    def _by_budget_then_cost(self, option: Option) -> tuple[float, ...]:
        excess = max(option.outlay.expected - (self.budget or math.inf), 0.0)
        return excess, *_by_cost(option)


def _front_of(options: Iterable[Option]) -> list[Option]:
    front: list[Option] = []
    for option in sorted(options, key=_by_cost):
        if not front or option.days.expected < front[-1].days.expected:
            front.append(option)
    return front


def cheapest_of(options: Iterable[Option]) -> Option | None:
    return min(options, key=_by_cost, default=None)


def fastest_of(options: Iterable[Option]) -> Option | None:
    return min(options, key=lambda option: _by_cost(option)[::-1], default=None)


def _by_cost(option: Option) -> tuple[float, float]:
    return option.cost.expected, option.days.expected


def _margin(winner: Option, other: Option) -> float:
    """The gap, in logarithms, that a slow winner and a fast rival close in one run of ten."""
    if winner.days == other.days:  # the same cluster at two prices
        return 0.0
    slow, fast = (
        math.log(winner.days.high / winner.days.expected),
        math.log(other.days.expected / other.days.low),
    )
    if winner.prediction.scenario.cluster.gpu != other.prediction.scenario.cluster.gpu:
        return math.hypot(slow, fast)
    # What widens only the winner's interval, such as traffic on a doubtful link, is not shared.
    shared = min(slow, math.log(other.days.high / other.days.expected))
    return math.hypot(SHARED_ERROR_MARGIN, math.sqrt(slow**2 - shared**2))
