"""Which cluster is the cheapest that meets a deadline, and which the fastest within a budget?"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from simdist.errors import LayoutError, Problem
from simdist.job.notes import Notes
from simdist.job.resolve import resolve
from simdist.prediction.arguments import Budget, Deadline, limits, opened
from simdist.prediction.baselines.fit import BaselineFit, fit_baselines
from simdist.prediction.display import Displayed
from simdist.scenario.loading import Source
from simdist.scenario.schema import Planning, Scenario
from simdist.studies.memory_needs import shortfall_in_words
from simdist.studies.plan import summary
from simdist.studies.plan.candidates import Candidate, blaming, candidates
from simdist.studies.plan.options import Option, Rejected, Shortlist, Tenure
from simdist.studies.search.choice import KEYS
from simdist.studies.search.ranked_layout import RankedLayout
from simdist.studies.search.ranking import Searcher
from simdist.studies.search.stack import MATHEMATICS_KEYS, STACK_KEYS
from simdist.studies.search.warnings import (
    MEMORY,
    Alternatives,
    alternatives,
    other_stack_in_words,
    search_warnings,
    why_nothing,
)
from simdist.units import DAY_S
from simdist.workers import Progress, Scheduler, pool

if TYPE_CHECKING:
    import pandas as pd


_PICKS = ("recommended", "cheapest", "fastest", "cheapest_safe", "fastest_safe")


@dataclass(frozen=True, repr=False)
class Plan(Displayed, Shortlist):
    """What `plan` found. Every option fits in memory, and keeps its `Prediction`."""

    name: str | None
    rejected: tuple[Rejected, ...]
    summary: tuple[str, ...]  # sentences; the first is the answer
    findings: tuple[str, ...]  # what the baselines showed
    assumed: dict[str, str]
    warnings: tuple[str, ...]

    @property
    def currency(self) -> str | None:
        return self.options[0].run.currency if self.options else None

    def to_rows(self) -> list[dict[str, Any]]:
        """Every option, then every rejected candidate. All rows have the same columns."""
        rows = [*self._option_rows(), *(rejected.to_row() for rejected in self.rejected)]
        blank = dict.fromkeys([*rows[0], "skipped"])
        return [blank | row for row in rows]

    def to_frame(self) -> "pd.DataFrame":
        """`to_rows` as a DataFrame."""
        import pandas as pd

        return pd.DataFrame(self.to_rows())

    def to_dict(self) -> dict[str, Any]:
        """As JSON values. The picks, the front and the close calls are indices into `options`."""
        index = {option: number for number, option in enumerate(self.options)}
        rows = zip(self._option_rows(), self.options, strict=True)
        return {
            "name": self.name,
            "deadline_days": self.deadline_days,
            "budget": self.budget,
            "currency": self.currency,
            "summary": list(self.summary),
            **{pick: index.get(getattr(self, pick)) for pick in _PICKS},
            "front": [index[option] for option in self.front],
            "too_close": [index[option] for option in self.too_close],
            "options": [row | option.ranked.to_dict() for row, option in rows],
            "skipped": [rejected.to_row() for rejected in self.rejected],
            "findings": list(self.findings),
            "assumed": self.assumed,
            "warnings": list(self.warnings),
        }

    def _option_rows(self) -> list[dict[str, Any]]:
        recommended, too_close = self.recommended, self.too_close
        return [
            option.to_row()
            | {
                "deadline_outlook": self.deadline_outlook(option),
                "budget_outlook": self.budget_outlook(option),
                "on_front": option in self.front,
                "recommended": option is recommended,
                "too_close": option in too_close,
            }
            for option in self.options
        ]


def plan(
    scenario: Source,
    *,
    deadline: Deadline = None,
    budget: Budget = None,
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
) -> Plan:
    """Plans a scenario that has a `run` and prices. `deadline` (`"30 days"`) and `budget` replace its own.

    The result is the same on any number of `workers`, and on a Dask `scheduler`.
    """
    with opened(scenario, limits(deadline, budget)) as loaded:
        notes = Notes()
        tried = candidates(loaded, notes)
        for candidate in tried:  # a fault is worth knowing before the long wait
            with suppress(LayoutError), blaming(loaded.plan, candidate.machine, candidate.network):
                resolve(candidate.scenario)
        fit = fit_baselines(loaded)
        with pool(workers, scheduler) as running:
            for retrains in (False, True):  # the mathematics changes only if nothing else fits anywhere
                trying = partial(_options_of, loaded.plan, fit, retrains)
                outcomes = list(chain.from_iterable(running.map(trying, tried, progress)))
                if not all(isinstance(one, Rejected) for one in outcomes):
                    break
        return _judged(loaded, outcomes, notes, fit)


def _judged(scenario: Scenario, outcomes: list[Option | Rejected], notes: Notes, fit: BaselineFit) -> Plan:
    options = tuple(outcome for outcome in outcomes if isinstance(outcome, Option))
    rejected = tuple(outcome for outcome in outcomes if isinstance(outcome, Rejected))
    deadline_s, budget = scenario.plan.deadline, scenario.plan.budget
    shortlist = Shortlist(options, deadline_s and deadline_s / DAY_S, budget)
    best = shortlist.recommended
    if (
        best
        and best.searched
        and (other := Searcher(best.ranked.scenario, fit).faster_elsewhere(best.ranked))
    ):
        notes.warn(f"{other_stack_in_words(best.ranked, other)}.")
    return Plan(
        options=options,
        deadline_days=shortlist.deadline_days,
        budget=budget,
        name=scenario.name,
        rejected=rejected,
        summary=tuple(summary.advice(shortlist, rejected)),
        findings=tuple(summary.findings(options)),
        assumed=notes.assumed | summary.assumptions(options),
        warnings=(*dict.fromkeys(notes.warnings), *summary.warnings(options)),
    )


class _LaidOut(NamedTuple):
    ranked: RankedLayout
    searched: frozenset[str] = frozenset()
    alternatives: Alternatives = Alternatives()
    warnings: tuple[str, ...] = ()


def _options_of(
    plan: Planning, fit: BaselineFit, retrains: bool, candidate: Candidate
) -> list[Option | Rejected]:
    try:
        with blaming(plan, candidate.machine, candidate.network):
            scenario = candidate.scenario
            kept = {*plan.keep, *(plan.machines.get(candidate.machine, {}).keys() & {*KEYS, *STACK_KEYS})}
            tried = (
                _best(scenario, fit, kept, retrains)
                if scenario.plan.layout == "best"
                else _written(scenario, fit)
            )
    except LayoutError as error:
        reason = "; ".join(problem.cause for problem in error.problems)
        return [Rejected(candidate.machine, candidate.network, candidate.gpus, reason, error.problems[0].key)]
    paid: dict[Tenure, bool] = {"rented": scenario.price.is_rented, "owned": scenario.price.is_owned}
    return [Option(candidate.machine, candidate.network, tenure, *tried) for tenure in paid if paid[tenure]]


def _written(scenario: Scenario, fit: BaselineFit) -> _LaidOut:
    ranked = RankedLayout.of(scenario, fit)
    if ranked.prediction.is_too_large:
        cause = f"out of memory: {shortfall_in_words(ranked.prediction)}"
        raise LayoutError(Problem(MEMORY, cause))
    return _LaidOut(ranked)


def _best(scenario: Scenario, fit: BaselineFit, kept: set[str], retrains: bool) -> _LaidOut:
    ranking = (searcher := Searcher(scenario, fit, kept)).ranking()
    if retrains:
        ranking = searcher.with_other_mathematics(ranking) or ranking
    if (ranked := ranking.pick()) is None:
        raise why_nothing(ranking)
    searched, instead = (
        frozenset(
            {*KEYS, *ranked.changes.keys() & {*STACK_KEYS, *MATHEMATICS_KEYS}} - ranking.space.kept.keys()
        ),
        alternatives(ranking, ranked),
    )
    return _LaidOut(ranked, searched, instead, tuple(search_warnings(ranking, ranked)))
