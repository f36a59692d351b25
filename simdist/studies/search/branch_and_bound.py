"""Branch and bound: the layout with the lowest bound gets a closer one, and at last the engine."""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from simdist.errors import ScenarioError
from simdist.job.memory import MemoryUse
from simdist.prediction.baselines.fit import BaselineFit
from simdist.scenario import limits
from simdist.scenario.schema import Scenario
from simdist.studies.search.choice import Choice, Ladder, keys_of
from simdist.studies.search.lower_bounds.screening import LayoutJobs, Screen, Screened
from simdist.studies.search.lower_bounds.step import close_lower_bound_s, quick_lower_bound_s
from simdist.studies.search.ranked_layout import RankedLayout, leaves_little
from simdist.studies.search.space import Space
from simdist.workers import Pool, Progress

# Published layouts that are predicted to lie closer than this come in either order, nearly by chance.
TIE = 0.02

MOST_SIMULATIONS = 40  # for one result, by default

_ROUNDED = 1 - 1e-8  # a lower bound that is exact may add up to a little more than the engine's figure
_WALKED_SHARE = 0.1  # what a close lower bound costs, of a simulation
_KEPT_JOBS = 256  # from their quick lower bound until their close one
_OF_LADDER, _ROUGH, _SCREENED, _QUICK, _CLOSE = range(5)  # which lower bound a layout has

Among = Callable[[Choice], bool]


class _Standing(NamedTuple):
    """In a tie, the lowest leads."""

    has_little_spare: bool
    complexity: tuple[int, ...]
    step_s: float


@dataclass(frozen=True)
class Lead:
    """Among the layouts simulated so far."""

    capacity_bytes: float
    roomy: bool  # only layouts with memory to spare count
    choice: Choice | None = None
    standing: _Standing | None = None
    reach_s: float = math.inf  # the slowest step that ties with the fastest

    def may_yield_to(self, choice: Choice, least_s: float, least_bytes: float) -> bool:
        """Whether a layout with these lower bounds could push the leader out of the tie, or beat it there."""
        is_tight = leaves_little(least_bytes, self.capacity_bytes)
        if least_s > self.reach_s or (self.roomy and is_tight):
            return False
        if not self.standing or least_s * (1 + TIE) < self.standing.step_s:
            return True
        return _Standing(is_tight, choice.complexity, least_s) <= self.standing


def lead_among(layouts: Mapping[Choice, RankedLayout], capacity_bytes: float, *, roomy: bool = False) -> Lead:
    """The simplest layout of those that tie with the fastest; if `roomy`, of those with memory to spare."""

    def standing(choice: Choice) -> _Standing:
        one = layouts[choice]
        return _Standing(one.has_little_spare, choice.complexity, float(f"{one.step_s:.8e}"))

    steps_s = {choice: one.step_s for choice, one in layouts.items() if not (roomy and one.has_little_spare)}
    if not steps_s:
        return Lead(capacity_bytes, roomy)
    reach_s = min(steps_s.values()) * (1 + TIE)
    tied = (choice for choice, step_s in steps_s.items() if step_s <= reach_s)
    leader = min(tied, key=lambda choice: (standing(choice), -layouts[choice].spare_bytes, str(choice)))
    return Lead(capacity_bytes, roomy, leader, standing(leader), reach_s)


@dataclass(frozen=True)
class Counts:
    """The others add up to the first."""

    considered: int
    too_big: int
    outdone: int  # their lower bounds show that they cannot displace a result
    untried: int  # they might have, but the simulations ran out
    refused: int
    simulated: int


class _BoundedLayout(NamedTuple):
    least_s: float
    number: int
    level: int
    choice: Choice
    least_bytes: float = 0.0
    larger: tuple[int, ...] = ()  # while its bounds are a whole ladder's, the other micro-batches of that


class Ranking:
    """Making one bounds every ladder. It can then be asked again and again, and repeats no work."""

    def __init__(
        self,
        space: Space,
        fit: BaselineFit,
        simulations: int = MOST_SIMULATIONS,
        pool: Pool | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.space, self.jobs, self.simulations = space, LayoutJobs(space.scenario, fit), simulations
        self._pool, self._progress = pool or Pool(1, None), progress
        self.screen, self.ladders = Screen(self.jobs, space.usable_bytes), list(space.ladders())
        self._considered = sum(1 + len(ladder.larger) for ladder in self.ladders)
        self._job = lru_cache(_KEPT_JOBS)(self.jobs.job)
        self._numbers = itertools.count()  # of equal bounds, the first made goes first
        self._waiting = sorted(map(self._bounded, self.ladders))  # and so a heap
        self._simulated: dict[Choice, RankedLayout] = {}
        self._ahead: dict[Choice, RankedLayout | ScenarioError] = {}  # simulated beside another, in case
        self._left_open: set[Choice] = set()
        self._passes_left = float(limits.SEARCHED_PASSES.most)

    @property
    def counts(self) -> Counts:
        untried = _layouts_in(entry for entry in self._waiting if entry.choice in self._left_open)
        rest = _layouts_in(self._waiting) - untried, untried, len(self.jobs.refused), len(self._simulated)
        return Counts(self._considered, self._considered - sum(rest), *rest)

    @property
    def is_spent(self) -> bool:
        """Whether it has simulated as many passes as a search may. It then stops at the first that fits."""
        return self._passes_left <= 0

    def best(self, top: int) -> list[RankedLayout]:
        """The best layout, then the best of the other families, and so on."""
        taken: dict[Hashable, RankedLayout] = {}
        while len(taken) < top and (choice := self._settle(lambda one: one.family not in taken, False)):
            taken[choice.family] = self._simulated[choice]
        return list(taken.values())

    def pick(self, among: Among = lambda choice: True, *, roomy: bool = False) -> RankedLayout | None:
        """The best of some layouts, or of those with memory to spare."""
        choice = self._settle(among, roomy)
        return self._simulated[choice] if choice else None

    def _settle(self, among: Among, roomy: bool) -> Choice | None:
        """Ends when no layout left could change the lead, or when the simulations are used up."""

        def is_open(entry: _BoundedLayout) -> bool:
            return lead.may_yield_to(entry.choice, entry.least_s, entry.least_bytes) and among(entry.choice)

        for done in range(self.simulations + 1):
            layouts = {choice: one for choice, one in self._simulated.items() if among(choice)}
            lead = lead_among(layouts, self.space.gpu.memory_bytes, roomy=roomy)
            if (entry := self._next(lead, is_open)) is None:
                break
            if done < self.simulations and not (self.is_spent and lead.choice):
                self._simulate(entry.choice, is_open)
                self._report_progress(lead)
            else:
                heapq.heappush(self._waiting, entry)
                self._left_open.update(one.choice for one in filter(is_open, self._waiting))
                break
        return lead.choice

    def _next(self, lead: Lead, is_open: Callable[[_BoundedLayout], bool]) -> _BoundedLayout | None:
        """Takes out the open layout whose closest lower bound is the lowest."""
        passed, ready = [], None
        while not ready and self._waiting and self._waiting[0].least_s <= lead.reach_s:
            entry = heapq.heappop(self._waiting)
            if not is_open(entry):
                passed.append(entry)  # another lead may reopen it
            elif entry.level < (_QUICK if self.is_spent else _CLOSE):
                self._refine(entry)
            else:
                ready = entry
        for entry in passed:
            heapq.heappush(self._waiting, entry)
        return ready

    def _bounded(self, ladder: Ladder, least_bytes: float = 0.0) -> _BoundedLayout:
        least_s = self._least_s(self.screen.least_s(ladder.first))
        return _BoundedLayout(
            least_s, next(self._numbers), _OF_LADDER, ladder.first, least_bytes, ladder.larger
        )

    def _refine(self, entry: _BoundedLayout) -> None:
        """Puts it back with closer bounds, unless it is refused or too big. A ladder is taken apart."""
        choice, level = entry.choice, entry.level + 1
        if level <= _SCREENED:
            bounds = (self.screen.roughly if level == _ROUGH else self.screen.closely)(choice)
        else:
            bounds = self._of_whole_job(choice, level)
        least_bytes = max(entry.least_bytes, bounds.needed_bytes * _ROUNDED if bounds else 0.0)
        rest_bytes = least_bytes if entry.larger and self.screen.bounds_larger(choice) else 0.0
        if entry.larger and rest_bytes <= self.space.usable_bytes:
            heapq.heappush(self._waiting, self._bounded(Ladder(choice, entry.larger).rest(), rest_bytes))
        if bounds and bounds.step_s < math.inf and least_bytes <= self.space.usable_bytes:
            least_s = max(entry.least_s, self._least_s(bounds.step_s))
            heapq.heappush(self._waiting, _BoundedLayout(least_s, entry.number, level, choice, least_bytes))

    def _of_whole_job(self, choice: Choice, level: int) -> Screened | None:
        if (job := self._job(choice)) is None:
            return None
        memory = MemoryUse.of(job, [0] if level == _QUICK else None)  # the first stage is usually the fullest
        if memory.needed_bytes * _ROUNDED > self.space.usable_bytes or memory.overfills_host:
            return Screened(memory.needed_bytes, math.inf)
        self._passes_left -= 0 if level == _QUICK else _WALKED_SHARE * _passes(choice)
        lower_bound_s = quick_lower_bound_s if level == _QUICK else close_lower_bound_s
        try:
            return Screened(memory.needed_bytes, lower_bound_s(job, self.jobs.networks))
        except ScenarioError as error:
            self.jobs.refused[choice] = error
            return None

    def _least_s(self, lower_bound_s: float) -> float:
        return self.jobs.least_step_s(lower_bound_s) * _ROUNDED

    def _simulate(self, choice: Choice, is_open: Callable[[_BoundedLayout], bool]) -> None:
        """Idle workers take the next in line. Those count only in their turn, so workers change nothing."""
        if choice not in self._ahead:
            ready = (one for one in self._waiting if one.level == _CLOSE and one.choice not in self._ahead)
            beside = heapq.nsmallest(self._pool.width - 1, filter(is_open, ready))
            batch = [choice, *(one.choice for one in beside)]
            task = partial(simulated, self.space.scenario, self.jobs.fit)
            self._ahead |= zip(batch, self._pool.map(task, batch), strict=True)
        result = self._ahead.pop(choice)
        self._passes_left -= _passes(choice)
        if isinstance(result, ScenarioError):
            self.jobs.refused[choice] = result
        elif (
            not result.prediction.is_too_large
            and result.prediction.memory_needed_bytes <= self.space.usable_bytes
        ):
            self._simulated[choice] = result

    def _report_progress(self, lead: Lead) -> None:
        if self._progress:
            left = _layouts_in(entry for entry in self._waiting if entry.least_s <= lead.reach_s)
            self._progress(self._considered - left, self._considered)


def _layouts_in(entries: Iterable[_BoundedLayout]) -> int:
    return sum(1 + len(entry.larger) for entry in entries)


def _passes(choice: Choice) -> int:
    return choice.pipeline * choice.virtual_stages * choice.micro_batches


def simulated(scenario: Scenario, fit: BaselineFit, choice: Choice) -> RankedLayout | ScenarioError:
    """The layout with its prediction, or its refusal, which is returned so that a worker can send it."""
    try:
        return RankedLayout.of(scenario, fit, keys_of(choice, scenario))
    except ScenarioError as error:
        return error


def timed_frameworks(fit: BaselineFit) -> list[str | None]:
    """The framework of each baseline."""
    return [run.resolved.scenario.software.framework for run in fit.runs]
