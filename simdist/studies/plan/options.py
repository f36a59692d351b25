"""A plan's options, each rented or owned, and choosing among them by a deadline and a budget."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from simdist.formatting import count_gpus
from simdist.prediction.predict import Prediction
from simdist.prediction.whole_run import Figure, WholeRun, columns, format_money
from simdist.scenario.schema import Scenario
from simdist.studies.search.launch.record import Launch
from simdist.studies.search.ranked_layout import RankedLayout, layout_in_words
from simdist.studies.search.warnings import Alternatives

Tenure = Literal["rented", "owned"]

Outlook = Literal["safe", "likely", "unlikely", "no"]

# On one GPU, the error of the kernels' times is common to two options, and cancels. A judgement.
_SHARED_ERROR_MARGIN = 0.05


@dataclass(frozen=True, eq=False)
class _Tried:
    machine: str
    network: str | None

    @property
    def hardware(self) -> str:
        return f"{self.machine} with {self.network}" if self.network else self.machine


@dataclass(frozen=True, eq=False)
class Option(_Tried):
    """One machine, network and size, in a layout that fits in memory, rented or owned."""

    tenure: Tenure
    ranked: RankedLayout
    searched: frozenset[str]  # the keys that the search chose
    alternatives: Alternatives  # layouts to fall back on
    warnings: tuple[str, ...]  # of the search

    @property
    def offer(self) -> tuple[str, str]:
        """What its other sizes share: the hardware, and whether that is rented or owned."""
        return self.hardware, self.tenure

    @property
    def prediction(self) -> Prediction:
        return self.ranked.prediction

    @property
    def scenario(self) -> Scenario:
        """As it was tried, without its defaults filled in."""
        return self.ranked.scenario

    @property
    def layout(self) -> str:
        return layout_in_words(self.prediction.scenario)

    @property
    def run(self) -> WholeRun:
        assert self.prediction.run
        return self.prediction.run

    @property
    def cost(self) -> Figure:
        cost = self.run.rented if self.tenure == "rented" else self.run.owned
        assert cost
        return cost

    @property
    def outlay(self) -> Figure:
        """The money that is spent by the run's end: the rent, or the whole purchase and the electricity."""
        if self.tenure == "rented":
            return self.cost
        owned = self.run.ownership
        assert owned
        return Figure(*(owned.purchase + hours * owned.electricity_per_hour for hours in self.run.hours))

    @property
    def with_room(self) -> "Option | None":
        """Itself if it has memory to spare, or else the same cluster in a layout that has."""
        return self.laid_out(self.alternatives.roomy) if self.ranked.has_little_spare else self

    def laid_out(self, ranked: RankedLayout | None) -> "Option | None":
        """The same cluster in another layout, or None without one."""
        return replace(self, ranked=ranked, alternatives=Alternatives()) if ranked else None

    @property
    def gpus(self) -> int:
        return self.prediction.gpus

    @property
    def days(self) -> Figure:
        return self.run.days

    @property
    def purchase(self) -> float | None:
        """What is paid up front. `cost` holds only this run's part of it."""
        return self.run.ownership.purchase if self.tenure == "owned" and self.run.ownership else None

    @property
    def label(self) -> str:
        """`H100 with RoCE (512 GPUs, rented)`."""
        return f"{self.hardware} ({count_gpus(self.gpus)}, {self.tenure})"

    @property
    def launch(self) -> Launch:
        return self.ranked.launch

    def money(self, amount: float) -> str:
        """An amount in its currency."""
        return format_money(amount, self.run.currency)

    def to_yaml(self) -> str:
        """Its scenario as YAML, with absolute paths."""
        return self.ranked.to_yaml()

    def save(self, out: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Writes its scenario, and returns the path. Only `force` replaces a file."""
        return self.ranked.save(out, force=force)

    def to_row(self) -> dict[str, Any]:
        """Its columns of `plan --csv`, less those that compare it with other options."""
        roomy = self.laid_out(self.alternatives.roomy)
        return {
            "machine": self.machine,
            "network": self.network,
            "gpus": self.gpus,
            "tenure": self.tenure,
            **columns("days", self.days),
            **columns("cost", self.cost),
            "currency": self.run.currency,
            "purchase": self.purchase,
            **columns("outlay", self.outlay),
            "gpu_hours": self.run.gpu_hours.expected,
            "goodput": self.run.goodput,
            "global_batch": self.run.global_batch,
            "step_s": self.prediction.step_s,
            "mfu": self.prediction.mfu,
            "layout_summary": self.layout,
            "spare_memory_bytes": self.ranked.spare_bytes,
            "little_spare_memory": self.ranked.has_little_spare,
            "roomy_days": roomy and roomy.days.expected,
            "roomy_cost": roomy and roomy.cost.expected,
        }


@dataclass(frozen=True)
class Rejected(_Tried):
    gpus: int
    reason: str
    key: str  # of the scenario, which stood in the way

    def to_row(self) -> dict[str, Any]:
        """What it was, and under `skipped`, why it cannot run."""
        return {"machine": self.machine, "network": self.network, "gpus": self.gpus, "skipped": self.reason}


@dataclass(frozen=True)
class Shortlist:
    """Options are compared by cost, and the budget limits their outlay. A limit of None always holds."""

    options: tuple[Option, ...]
    deadline_days: float | None
    budget: float | None

    def in_time(self, days: float) -> bool:
        """Whether a run of so many days meets the deadline."""
        return self.deadline_days is None or days <= self.deadline_days

    def affordable(self, outlay: float) -> bool:
        """Whether the budget covers so much money."""
        return self.budget is None or outlay <= self.budget

    def qualifies(self, option: Option) -> bool:
        """Whether its predicted run meets both limits."""
        return self.in_time(option.days.expected) and self.affordable(option.outlay.expected)

    def deadline_outlook(self, option: Option) -> Outlook | None:
        """How sure it is to meet the deadline; None without one."""
        roomy = option.with_room
        return _outlook(option.days, roomy.days if roomy else None, self.deadline_days)

    def budget_outlook(self, option: Option) -> Outlook | None:
        """How sure it is to stay within the budget; None without one."""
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
        """Of those that meet the deadline: within the budget, or else over it by the least."""
        in_time = (option for option in self.options if self.in_time(option.days.expected))
        return min(in_time, key=self._by_budget_then_cost, default=None)

    @property
    def cheapest_rental(self) -> Option | None:
        """Of those that meet both limits."""
        return cheapest_of(one for one in self.options if one.tenure == "rented" and self.qualifies(one))

    @property
    def fastest(self) -> Option | None:
        """Of those within the budget."""
        return fastest_of(option for option in self.options if self.affordable(option.outlay.expected))

    @property
    def cheapest_safe(self) -> Option | None:
        """Of those that meet the deadline at the slow end of their interval, with memory to spare."""
        safe = (one for one in self.options if self.deadline_outlook(one) in ("safe", None))
        return min(safe, key=lambda one: self._by_budget_then_cost(one.with_room or one), default=None)

    @property
    def fastest_safe(self) -> Option | None:
        """Of those that qualify, and stay within the budget at the slow end, with memory to spare."""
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


def cheapest_of(options: Iterable[Option]) -> Option | None:
    """The one whose run costs least; of equals, the faster. None if there are none."""
    return min(options, key=_by_cost, default=None)


def fastest_of(options: Iterable[Option]) -> Option | None:
    """The one whose run ends first; of equals, the cheaper. None if there are none."""
    return min(options, key=lambda option: _by_cost(option)[::-1], default=None)


def _outlook(figure: Figure, with_room: Figure | None, limit: float | None) -> Outlook | None:
    """Only a layout with memory to spare can be safe."""
    if limit is None:
        return None
    if figure.expected <= limit:
        return "safe" if with_room and with_room.high <= limit else "likely"
    return "unlikely" if figure.low <= limit else "no"


def _front_of(options: Iterable[Option]) -> list[Option]:
    front: list[Option] = []
    for option in sorted(options, key=_by_cost):
        if not front or option.days.expected < front[-1].days.expected:
            front.append(option)
    return front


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
    return math.hypot(_SHARED_ERROR_MARGIN, math.sqrt(slow**2 - shared**2))
