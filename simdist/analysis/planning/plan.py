"""Which cluster is the cheapest that meets a deadline, and which the fastest within a budget?"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from simdist.analysis.baselines import fit_baselines
from simdist.analysis.given import Budget, Deadline, limits, opened
from simdist.analysis.planning import small_print
from simdist.analysis.planning.advice import advice
from simdist.analysis.planning.candidates import candidates
from simdist.analysis.planning.machines import blaming
from simdist.analysis.planning.options import Option, Rejected
from simdist.analysis.planning.shortlist import Shortlist
from simdist.analysis.planning.trying import options_of
from simdist.analysis.pooling.workers import Progress, Scheduler, pool
from simdist.analysis.shown import Shown
from simdist.job.notes import Notes
from simdist.job.resolve import resolve
from simdist.scenario.errors import LayoutError
from simdist.scenario.loading import Source
from simdist.scenario.schema import Scenario
from simdist.scenario.units import DAY_S

if TYPE_CHECKING:
    import pandas as pd

_PICKS = ("recommended", "cheapest", "fastest", "cheapest_safe", "fastest_safe")


@dataclass(frozen=True, repr=False)
class Plan(Shown, Shortlist):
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
            "options": [row | option.found.to_dict() for row, option in rows],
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
        trying = partial(options_of, loaded.plan, fit_baselines(loaded))
        with pool(workers, scheduler) as running:
            outcomes = [outcome for own in running.map(trying, tried, progress) for outcome in own]
    return _judged(loaded, outcomes, notes)


def _judged(scenario: Scenario, outcomes: list[Option | Rejected], notes: Notes) -> Plan:
    options = tuple(outcome for outcome in outcomes if isinstance(outcome, Option))
    rejected = tuple(outcome for outcome in outcomes if isinstance(outcome, Rejected))
    deadline_s, budget = scenario.plan.deadline, scenario.plan.budget
    shortlist = Shortlist(options, deadline_s and deadline_s / DAY_S, budget)
    return Plan(
        options=options,
        deadline_days=shortlist.deadline_days,
        budget=budget,
        name=scenario.name,
        rejected=rejected,
        summary=tuple(advice(shortlist, rejected)),
        findings=tuple(small_print.findings(options)),
        assumed=notes.assumed | small_print.assumptions(options),
        warnings=(*dict.fromkeys(notes.warnings), *small_print.warnings(options)),
    )
