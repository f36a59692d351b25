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
    """A limit of None holds for every option."""

    options: tuple[Option, ...]
    deadline_days: float | None
    budget: float | None

    def in_time(self, days: float) -> bool:
        return self.deadline_days is None or days <= self.deadline_days

    def affordable(self, cost: float) -> bool:
        return self.budget is None or cost <= self.budget

    def qualifies(self, option: Option) -> bool:
        return self.in_time(option.days.expected) and self.affordable(option.cost.expected)

    def meets_deadline(self, option: Option) -> Outlook | None:
        roomy = option.with_room
        return _outlook(option.days, roomy.days if roomy else None, self.deadline_days)

    def meets_budget(self, option: Option) -> Outlook | None:
        roomy = option.with_room
        return _outlook(option.cost, roomy.cost if roomy else None, self.budget)

    @cached_property
    def front(self) -> list[Option]:
        """Those that no other beats on both time and cost, from the cheapest to the fastest."""
        front: list[Option] = []
        for option in sorted(self.options, key=_by_cost):
            if not front or option.days.expected < front[-1].days.expected:
                front.append(option)
        return front

    @property
    def cheapest(self) -> Option | None:
        """That meets the deadline."""
        return cheapest_of(option for option in self.options if self.in_time(option.days.expected))

    @property
    def fastest(self) -> Option | None:
        """Within the budget."""
        return fastest_of(option for option in self.options if self.affordable(option.cost.expected))

    @property
    def cheapest_safe(self) -> Option | None:
        """That meets the deadline at the slow end of its interval, in a layout with memory to spare."""
        safe = (one for one in self.options if self.meets_deadline(one) in ("safe", None))
        return min(safe, key=lambda one: _by_cost(one.with_room or one), default=None)

    @property
    def fastest_safe(self) -> Option | None:
        """That qualifies, and stays within the budget in the same way."""
        safe = (o for o in self.options if self.qualifies(o) and self.meets_budget(o) in ("safe", None))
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
