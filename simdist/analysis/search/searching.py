"""A search from start to end: the ranking, and what to compare it with."""

from collections.abc import Collection

from simdist.analysis.baselines import BaselineFit, fit_baselines
from simdist.analysis.given import at_size, checked_count, opened
from simdist.analysis.pooling.workers import Progress, Scheduler, pool
from simdist.analysis.search.doubts import Alternatives, alternatives, search_warnings
from simdist.analysis.search.found import Found
from simdist.analysis.search.misses import why_nothing_in_full
from simdist.analysis.search.ranking import MOST_SIMULATIONS, Ranking
from simdist.analysis.search.results import Search
from simdist.analysis.search.space import Space
from simdist.scenario.errors import ScenarioError
from simdist.scenario.loading import Source
from simdist.scenario.schema import Scenario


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

    The best is the simplest of those within 2% of the fastest. The layout that the scenario has makes no
    difference, except in the dotted keys to `keep`. Each result takes at most so many `simulations`.
    """
    top, simulations = checked_count(top, "top"), checked_count(simulations, "simulations")
    with opened(scenario) as written, pool(workers, scheduler) as running:
        loaded = at_size(written, gpus)
        space, fit = Space(loaded, keep), fit_baselines(loaded)
        ranking = Ranking(space, fit, simulations, running, progress)
        layouts = ranking.best(top)
        kinds = {one.layout()["sync"] for one in layouts}
        rival = ranking.pick(lambda choice: choice.kind not in kinds) if layouts else None
        instead = alternatives(ranking, layouts[0]) if layouts else Alternatives()
        return Search(
            layouts=tuple(layouts),
            rival=rival,
            alternatives=instead,
            written=_written(loaded, fit),
            global_batch=space.global_batch,
            global_batch_given=loaded.training.global_batch is not None,
            kept=space.reasons,
            counts=ranking.counts,
            warnings=tuple(search_warnings(ranking, layouts[0])) if layouts else (),
            reason=None if layouts else why_nothing_in_full(ranking),
        )


def _written(scenario: Scenario, fit: BaselineFit) -> Found | None:
    try:
        return Found.of(scenario, fit)
    except ScenarioError:  # its layout is what the search replaces
        return None
