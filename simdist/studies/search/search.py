"""A search from start to end, and what it found."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from simdist.errors import LayoutError, Problem, ScenarioError
from simdist.prediction.arguments import at_size, checked_count, opened
from simdist.prediction.baselines.fit import BaselineFit, fit_baselines
from simdist.prediction.display import Displayed
from simdist.scenario.loading import Source
from simdist.scenario.schema import Scenario
from simdist.studies.search.branch_and_bound import MOST_SIMULATIONS, Counts
from simdist.studies.search.ranked_layout import RankedLayout
from simdist.studies.search.ranking import Searcher
from simdist.studies.search.warnings import Alternatives, alternatives, search_warnings, why_nothing_in_full
from simdist.workers import Progress, Scheduler, pool

if TYPE_CHECKING:
    import pandas as pd


# Of the published layouts that are predicted to lie closer than this, fewer than four pairs in five really
# come in the predicted order. See `Validation.orderings`.
TOO_CLOSE = 0.10


@dataclass(frozen=True, repr=False)
class Search(Displayed):
    """`layouts` is empty if nothing fits, and `reason` then says why."""

    layouts: tuple[RankedLayout, ...]  # the best first; each is the best of its family
    rival: RankedLayout | None  # the best by servers or by all-reduce, whichever `layouts` has none of
    alternatives: Alternatives  # to what is doubtful about the winner
    other_mathematics: RankedLayout | None  # much faster, but another training
    other_stack: RankedLayout | None  # much faster, but it means porting the job
    written: RankedLayout | None  # the scenario's own layout, if it works at this size
    global_batch: int
    global_batch_given: bool
    kept: dict[str, str]  # the keys that were not varied, and why
    counts: Counts
    warnings: tuple[str, ...]  # about the search; the winner's prediction has its own
    reason: str | None

    @property
    def winner(self) -> RankedLayout:
        """Raises `ScenarioError` if nothing fits."""
        if self.reason:
            raise LayoutError(Problem("", self.reason))
        return self.layouts[0]

    def behind(self, other: RankedLayout) -> float:
        """How much longer its step is than the winner's, as a share of that. Negative if it lost a tie."""
        return other.step_s / self.winner.step_s - 1

    def is_too_close(self, other: RankedLayout) -> bool:
        """Whether it may well be faster than the winner in a real run."""
        return (
            not self.is_winner(other) and not other.prediction.is_too_large and self.behind(other) < TOO_CLOSE
        )

    def is_winner(self, other: RankedLayout) -> bool:
        """Or the same layout in other words."""
        return other.layout() == self.winner.layout() or (
            other is self.written and abs(self.behind(other)) < 1e-9
        )

    def rows(self) -> dict[str, RankedLayout]:
        """Everything to compare, by its place or role. Empty if nothing fits."""
        rows = {str(place): one for place, one in enumerate(self.layouts, 1)}
        for role, one in self._others().items():
            if one and rows and (one is self.written or one not in rows.values()):
                rows[role] = one
        return rows

    def to_rows(self) -> list[dict[str, Any]]:
        """A flat row for each layout that is shown."""
        names = "step_s", "step_s_low", "step_s_high", "samples_per_s", "mfu", "memory_needed_bytes", "fits"
        return [
            {"place": place, **one.layout()}
            | {name: getattr(one.prediction, name) for name in names}
            | self._standing(one)
            for place, one in self.rows().items()
        ]

    def to_frame(self) -> "pd.DataFrame":
        """Those rows, indexed by their place."""
        import pandas as pd  # slow to load

        rows = self.to_rows()
        return pd.DataFrame(rows, columns=list(rows[0]) if rows else ["place"]).set_index("place")

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
        return {
            "layouts": list(map(self._as_dict, self.layouts)),
            **{role: one and self._as_dict(one) for role, one in self._others().items()},
            "other_mathematics": self.other_mathematics and self._as_dict(self.other_mathematics),
            "other_stack": self.other_stack and self._as_dict(self.other_stack),
            "global_batch": self.global_batch,
            "global_batch_given": self.global_batch_given,
            "kept": self.kept,
            "counts": asdict(self.counts),
            "warnings": list(self.warnings),
            "reason": self.reason,
        }

    def _others(self) -> dict[str, RankedLayout | None]:
        return {"rival": self.rival, **self.alternatives._asdict(), "written": self.written}

    def _as_dict(self, one: RankedLayout) -> dict[str, Any]:
        return one.to_dict() | (self._standing(one) if self.layouts else {})

    def _standing(self, one: RankedLayout) -> dict[str, Any]:
        return {
            "behind": self.behind(one),
            "too_close": self.is_too_close(one),
            "little_spare_memory": one.has_little_spare,
        }


def search(
    scenario: Source,
    *,
    gpus: int | None = None,
    top: int = 5,
    keep: Collection[str] = (),
    simulations: int = MOST_SIMULATIONS,
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
) -> Search:
    """The `top` best layouts that fit, for the scenario's model, cluster and global batch.

    They stay inside its stack. The best is the simplest of those within 2% of the fastest.
    The layout that the scenario has makes no
    difference, except in the dotted keys to `keep`. Each result takes at most so many `simulations`.
    """
    top, simulations = checked_count(top, "top"), checked_count(simulations, "simulations")
    with opened(scenario) as written, pool(workers, scheduler) as running:
        loaded = at_size(written, gpus)
        fit = fit_baselines(loaded)
        searcher = Searcher(loaded, fit, keep, simulations, running, progress)
        ranking = searcher.ranking()
        if not (layouts := ranking.best(top)):
            ranking = searcher.with_other_mathematics(ranking) or ranking
            layouts = ranking.best(top)
        space = ranking.space
        kinds = {one.layout()["sync"] for one in layouts}
        rival = ranking.pick(lambda choice: choice.kind not in kinds) if layouts else None
        instead = alternatives(ranking, layouts[0]) if layouts else Alternatives()
        return Search(
            layouts=tuple(layouts),
            rival=rival,
            alternatives=instead,
            other_mathematics=searcher.faster_by_mathematics(ranking, layouts[0]) if layouts else None,
            other_stack=searcher.faster_elsewhere(layouts[0]) if layouts else None,
            written=_written(loaded, fit),
            global_batch=space.global_batch,
            global_batch_given=loaded.training.global_batch is not None,
            kept=space.reasons,
            counts=ranking.counts,
            warnings=tuple(search_warnings(ranking, layouts[0])) if layouts else (),
            reason=None if layouts else why_nothing_in_full(ranking),
        )


def _written(scenario: Scenario, fit: BaselineFit) -> RankedLayout | None:
    try:
        return RankedLayout.of(scenario, fit)
    except ScenarioError:  # its layout is what the search replaces
        return None
