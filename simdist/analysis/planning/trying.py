"""Tries one candidate: its best layout or the written one, and what a whole run on it costs."""

from typing import NamedTuple

from simdist.analysis.baselines import BaselineFit
from simdist.analysis.planning.candidates import Candidate
from simdist.analysis.planning.machines import blaming
from simdist.analysis.planning.options import Option, Rejected, Tenure
from simdist.analysis.search.choice import KEYS
from simdist.analysis.search.doubts import Alternatives, alternatives, search_warnings
from simdist.analysis.search.found import Found
from simdist.analysis.search.misses import MEMORY, why_nothing
from simdist.analysis.search.ranking import Ranking
from simdist.analysis.search.space import Space
from simdist.scenario.errors import LayoutError, Problem
from simdist.scenario.schema import Planning, Scenario
from simdist.scenario.words import format_size


class _LaidOut(NamedTuple):
    found: Found
    searched: frozenset[str] = frozenset()
    alternatives: Alternatives = Alternatives()
    warnings: tuple[str, ...] = ()


def options_of(plan: Planning, fit: BaselineFit, candidate: Candidate) -> list[Option | Rejected]:
    try:
        with blaming(plan, candidate.machine, candidate.network):
            scenario = candidate.scenario
            kept = {*plan.keep, *(plan.machines.get(candidate.machine, {}).keys() & KEYS)}
            tried = _best(scenario, fit, kept) if scenario.plan.layout == "best" else _written(scenario, fit)
    except LayoutError as error:
        reason = "; ".join(problem.cause for problem in error.problems)
        return [Rejected(candidate.machine, candidate.network, candidate.gpus, reason, error.problems[0].key)]
    paid: dict[Tenure, bool] = {"rented": scenario.price.is_rented, "owned": scenario.price.is_owned}
    return [Option(candidate.machine, candidate.network, tenure, *tried) for tenure in paid if paid[tenure]]


def _written(scenario: Scenario, fit: BaselineFit) -> _LaidOut:
    found = Found.of(scenario, fit)
    if found.prediction.is_too_large:
        sizes = found.prediction.memory_needed_bytes, found.prediction.memory_capacity_bytes
        needed, capacity = (format_size(size, binary=True) for size in sizes)
        raise LayoutError(Problem(MEMORY, f"it does not fit in memory: a GPU needs {needed} of {capacity}"))
    return _LaidOut(found)


def _best(scenario: Scenario, fit: BaselineFit, kept: set[str]) -> _LaidOut:
    ranking = Ranking(Space(scenario, kept), fit)
    if (found := ranking.pick()) is None:
        raise why_nothing(ranking)
    searched, instead = frozenset(KEYS.keys() - ranking.space.kept), alternatives(ranking, found)
    return _LaidOut(found, searched, instead, tuple(search_warnings(ranking, found)))
