"""Branch and bound: the layout with the lowest floor gets a closer floor, and at last a simulation."""

import heapq
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from simdist.analysis.baselines import BaselineFit
from simdist.analysis.predict import predict_resolved
from simdist.analysis.search.bounds import close_floor_s, quick_floor_s
from simdist.analysis.search.choice import Choice, keys_of
from simdist.analysis.search.jobs import Jobs, least_needed_bytes
from simdist.analysis.search.results import Counts, Found
from simdist.analysis.search.screening import screen
from simdist.analysis.search.space import Space
from simdist.analysis.workers import Pool, Progress
from simdist.job.resolve import resolve
from simdist.scenario.errors import ScenarioError
from simdist.scenario.loading import override
from simdist.scenario.schema import Scenario

_ROUNDING = 1e-9  # a floor that is exact may add up to a little more than the engine's figure
_SCREENED, _QUICK, _CLOSE = range(3)  # which floor a layout has


class _Entry(NamedTuple):
    least_s: float
    number: int
    level: int
    choice: Choice
    least_bytes: float


@dataclass(frozen=True)
class _Bar:
    """What a layout has to beat to be among the results."""

    among: Callable[[Choice], bool]
    most_bytes: float
    step_s: float
    by_family_s: dict[Hashable, float]

    def admits(self, entry: _Entry) -> bool:
        own_s = self.by_family_s.get(entry.choice.family, math.inf)
        in_reach = entry.least_s <= min(self.step_s, own_s) and entry.least_bytes <= self.most_bytes
        return in_reach and self.among(entry.choice)


class Ranking:
    """Making one screens every layout. It can then be asked again and again, and repeats no work."""

    def __init__(
        self, space: Space, fit: BaselineFit, pool: Pool | None = None, progress: Progress | None = None
    ) -> None:
        self.space, self.jobs = space, Jobs(space.scenario, fit)
        self._pool, self._progress = pool or Pool(1, None), progress
        self.screened = list(screen(space.choices(), self.jobs))
        self._considered = len(self.screened) + len(self.jobs.refused)
        self._waiting = sorted(  # and so a heap
            _Entry(one.step_s * (1 - _ROUNDING), number, _SCREENED, one.choice, one.needed_bytes)
            for number, one in enumerate(self.screened)
            if one.step_s < math.inf
        )
        self._found: dict[Choice, Found] = {}
        self._ahead: dict[Choice, Found | ScenarioError] = {}  # simulated beside another, in case

    @property
    def least_s(self) -> float:
        """No layout that fits has a shorter step. Infinite if none can fit."""
        floors = [entry.least_s for entry in self._waiting[:1]]
        return min([*floors, *(one.prediction.step_s for one in self._found.values())], default=math.inf)

    @property
    def counts(self) -> Counts:
        rest = len(self._waiting), len(self.jobs.refused), len(self._found)
        return Counts(self._considered, self._considered - sum(rest), *rest)

    def best(
        self,
        top: int = 1,
        *,
        beat_s: float = math.inf,
        slack: float = 0.0,
        most_bytes: float = math.inf,
        among: Callable[[Choice], bool] = lambda choice: True,
    ) -> list[Found]:
        """The `top` fastest that fit, within `beat_s` and `most_bytes`, each the best of its family.

        With `slack`, layouts that could gain no more than that share on the results are passed over.
        """

        def qualifies(choice: Choice) -> bool:
            one = self._found[choice].prediction
            return among(choice) and one.step_s <= beat_s and one.memory_needed_bytes <= most_bytes

        def standings() -> tuple[list[Found], _Bar]:
            fastest = leaders({choice: self._found[choice] for choice in filter(qualifies, self._found)})
            times_s = {family: one.prediction.step_s / (1 + slack) for family, one in fastest.items()}
            last_s = list(times_s.values())[top - 1] if len(times_s) >= top else beat_s
            return list(fastest.values())[:top], _Bar(among, most_bytes, last_s, times_s)

        (results, bar), passed = standings(), []
        while self._waiting and self._waiting[0].least_s <= bar.step_s:
            entry = heapq.heappop(self._waiting)
            if not bar.admits(entry):
                passed.append(entry)
            elif entry.level < _CLOSE:
                self._refine(entry)
            else:
                self._simulate(entry.choice, bar)
                results, bar = standings()
        self._waiting = sorted(self._waiting + passed)
        return results

    def _refine(self, entry: _Entry) -> None:
        if (job := self.jobs.job(entry.choice)) is None:
            return
        first = entry.level == _SCREENED
        stages = [0] if first else range(1, job.layout.pipeline)  # the first is usually the fullest
        least_bytes = max(entry.least_bytes, least_needed_bytes(job, stages)) * (1 - _ROUNDING)
        if least_bytes > job.gpu.memory_bytes:
            return
        try:
            floor_s = (quick_floor_s if first else close_floor_s)(job, self.jobs.networks) * (1 - _ROUNDING)
        except ScenarioError as error:
            self.jobs.refused[entry.choice] = error
            return
        closer = _Entry(max(entry.least_s, floor_s), entry.number, entry.level + 1, entry.choice, least_bytes)
        heapq.heappush(self._waiting, closer)

    def _simulate(self, choice: Choice, bar: _Bar) -> None:
        """Idle workers take the next in line. Those count only in their turn, so workers change nothing."""
        if choice not in self._ahead:
            ready = (one for one in self._waiting if one.level == _CLOSE and one.choice not in self._ahead)
            beside = heapq.nsmallest(self._pool.width - 1, filter(bar.admits, ready))
            batch, task = (
                [choice, *(one.choice for one in beside)],
                partial(simulated, self.space.scenario, self.jobs.fit),
            )
            self._ahead |= zip(batch, self._pool.map(task, batch), strict=True)
        result = self._ahead.pop(choice)
        if isinstance(result, ScenarioError):
            self.jobs.refused[choice] = result
        elif result.prediction.fits:
            self._found[choice] = result
        if self._progress:
            self._progress(self._considered - sum(map(bar.admits, self._waiting)), self._considered)


def leaders(found: dict[Choice, Found]) -> dict[Hashable, Found]:
    """The fastest of each family, fastest first. Of equals, the one that needs least memory leads."""

    def order(choice: Choice) -> tuple[float, int, str]:
        prediction = found[choice].prediction
        return float(f"{prediction.step_s:.8e}"), prediction.memory_bytes, str(choice)

    fastest: dict[Hashable, Found] = {}
    for choice in sorted(found, key=order):
        fastest.setdefault(choice.family, found[choice])
    return fastest


def simulated(scenario: Scenario, fit: BaselineFit, choice: Choice) -> Found | ScenarioError:
    keys = keys_of(choice, scenario)
    try:
        laid_out = override(scenario, keys)
        return Found(keys, laid_out, predict_resolved(resolve(laid_out), fit)[0])
    except ScenarioError as error:
        return error
