"""Branch and bound: the layout with the lowest floor gets a closer floor, and at last a simulation."""

import heapq
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from simdist.analysis.baselines import BaselineFit
from simdist.analysis.memory import stage_memory
from simdist.analysis.predict import Prediction, predict_resolved
from simdist.analysis.search.bounds import close_floor_s, quick_floor_s
from simdist.analysis.search.choice import Choice, keys_of
from simdist.analysis.search.jobs import Jobs
from simdist.analysis.search.screening import screen
from simdist.analysis.search.space import Space
from simdist.analysis.workers import Pool
from simdist.cost.memory import needed_bytes
from simdist.job.job import Job
from simdist.job.resolve import resolve
from simdist.scenario.errors import ScenarioError
from simdist.scenario.loading import override
from simdist.scenario.schema import Scenario

_ROUNDING = 1e-9  # a floor that is exact may add up to a little more than the engine's step
_SCREENED, _RESOLVED, _WALKED = range(3)


@dataclass(frozen=True)
class Ranked:
    choice: Choice
    keys: dict[str, Any]  # dotted; laid over the scenario, they make this layout. None unsets a key
    prediction: Prediction


@dataclass(frozen=True)
class Counts:
    """The last four add up to the first."""

    considered: int
    too_big: int
    too_slow: int  # their floors lie above what was found
    refused: int
    simulated: int


class _Entry(NamedTuple):
    least_s: float
    number: int
    level: int
    choice: Choice


def rank_layouts(
    scenario: Scenario,
    fit: BaselineFit,
    top: int = 1,
    *,
    beat_s: float = math.inf,
    slack: float = 0.0,
    keep: Collection[str] = (),
    pool: Pool | None = None,
) -> list[Ranked]:
    """The `top` fastest layouts that fit, each the best of its family, whose steps are at most `beat_s`."""
    return Ranking(Space(scenario, keep), fit, pool).best(top, beat_s=beat_s, slack=slack)


class Ranking:
    """Making one screens every layout. It can then be asked again and again, and repeats no work."""

    def __init__(self, space: Space, fit: BaselineFit, pool: Pool | None = None) -> None:
        self.space, self.jobs, self._pool = space, Jobs(space.scenario, fit), pool
        self.screened = list(screen(space.choices(), self.jobs))
        self._considered = len(self.screened) + len(self.jobs.refused)
        self._waiting = [
            _Entry(one.step_s, number, _SCREENED, one.choice)
            for number, one in enumerate(self.screened)
            if one.step_s < math.inf
        ]
        heapq.heapify(self._waiting)
        self._found: list[Ranked] = []
        self._ahead: dict[Choice, Ranked | ScenarioError] = {}  # simulated beside another, in case
        self._simulated = 0

    @property
    def least_s(self) -> float:
        """No layout that fits has a shorter step. Infinite if none can fit."""
        floors = [entry.least_s for entry in self._waiting[:1]]
        return min([*floors, *(one.prediction.step_s for one in self._found)], default=math.inf)

    @property
    def counts(self) -> Counts:
        rest = len(self._waiting), len(self.jobs.refused), self._simulated
        return Counts(self._considered, self._considered - sum(rest), *rest)

    def best(
        self,
        top: int = 1,
        *,
        beat_s: float = math.inf,
        slack: float = 0.0,
        among: Callable[[Choice], bool] = lambda choice: True,
    ) -> list[Ranked]:
        """With `slack`, layouts that could gain no more than that share on the results are passed over."""
        leaders, passed = self._leaders(among, beat_s), []
        while self._waiting:
            times_s = {family: one.prediction.step_s / (1 + slack) for family, one in leaders.items()}
            limit_s = sorted(times_s.values())[top - 1] if len(times_s) >= top else beat_s

            def may_place(entry: _Entry, times_s: Any = times_s, limit_s: float = limit_s) -> bool:
                to_beat_s = min(limit_s, times_s.get(entry.choice.family, limit_s))
                return entry.least_s * (1 - _ROUNDING) <= to_beat_s and among(entry.choice)

            if self._waiting[0].least_s * (1 - _ROUNDING) > limit_s:
                break
            entry = heapq.heappop(self._waiting)
            if not may_place(entry):
                passed.append(entry)
            elif entry.level < _WALKED:
                self._refine(entry)
            else:
                self._simulate(entry.choice, may_place)
                leaders = self._leaders(among, beat_s)
        for entry in passed:
            heapq.heappush(self._waiting, entry)
        return list(leaders.values())[:top]

    def _leaders(self, among: Callable[[Choice], bool], beat_s: float) -> dict[object, Ranked]:
        """The fastest of each family so far, fastest first."""
        leaders: dict[object, Ranked] = {}
        for one in sorted(self._found, key=order):
            if among(one.choice) and one.prediction.step_s <= beat_s:
                leaders.setdefault(one.choice.family, one)
        return leaders

    def _refine(self, entry: _Entry) -> None:
        job = self.jobs.job(entry.choice)
        if job is None:
            return
        stages = range(1, job.layout.pipeline) if entry.level else [0]
        if least_needed_bytes(job, stages) > job.gpu.memory_bytes:
            return
        try:
            least_s = (close_floor_s if entry.level else quick_floor_s)(job, self.jobs.networks)
        except ScenarioError as error:
            self.jobs.refused[entry.choice] = error
            return
        heapq.heappush(
            self._waiting, entry._replace(least_s=max(entry.least_s, least_s), level=entry.level + 1)
        )

    def _simulate(self, choice: Choice, may_place: Callable[[_Entry], bool]) -> None:
        """Idle workers take the next in line. Those count only when their turn comes, so workers change nothing."""
        if choice not in self._ahead:
            task, batch = partial(simulated, self.space.scenario, self.jobs.fit), [choice]
            if self._pool:
                ready = (
                    one for one in self._waiting if one.level == _WALKED and one.choice not in self._ahead
                )
                batch += [
                    one.choice for one in heapq.nsmallest(self._pool.width - 1, filter(may_place, ready))
                ]
            self._ahead |= zip(
                batch, self._pool.map(task, batch) if self._pool else [task(choice)], strict=True
            )
        result = self._ahead.pop(choice)
        if isinstance(result, ScenarioError):
            self.jobs.refused[choice] = result
            return
        self._simulated += 1
        if result.prediction.fits:
            self._found.append(result)


def order(one: Ranked) -> tuple[Any, ...]:
    """Fastest first; of equals, the one that needs least memory."""
    return float(f"{one.prediction.step_s:.9e}"), one.prediction.memory_bytes, str(one.choice)


def simulated(scenario: Scenario, fit: BaselineFit, choice: Choice) -> Ranked | ScenarioError:
    keys = keys_of(choice, scenario)
    try:
        return Ranked(choice, keys, predict_resolved(resolve(override(scenario, keys)), fit)[0])
    except ScenarioError as error:
        return error


def least_needed_bytes(job: Job, stages: Iterable[int]) -> float:
    """On the fullest of these stages. Except in GPipe, two rounds of micro-batches reach the peak."""
    layout = job.layout
    if layout.schedule != "gpipe":
        job = replace(
            job, layout=replace(layout, micro_batches=min(layout.micro_batches, 2 * layout.pipeline))
        )
    allocated = max((sum(stage_memory(job, stage).values()) for stage in stages), default=0.0)
    return needed_bytes(allocated, layout.gpus) * (1 - _ROUNDING)
