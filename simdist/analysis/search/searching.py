"""A search from start to end: the ranking, what to compare it with, and why if nothing fits."""

import math
from collections.abc import Collection

from simdist.analysis.baselines import BaselineFit, fit_baselines
from simdist.analysis.predict import predict_resolved
from simdist.analysis.search.choice import Choice
from simdist.analysis.search.jobs import least_needed_bytes
from simdist.analysis.search.ranking import Ranking
from simdist.analysis.search.results import LITTLE_SPARE, Found, Search
from simdist.analysis.search.space import Space
from simdist.analysis.workers import Progress, Scheduler, pool
from simdist.job.resolve import NAME_CHECKS, resolve
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.loading import Source, load, located
from simdist.scenario.schema import Scenario
from simdist.scenario.units import format_size


def search(
    scenario: Source,
    *,
    top: int = 5,
    keep: Collection[str] = (),
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
) -> Search:
    """The `top` fastest layouts that fit, for the scenario's model, cluster and global batch.

    The layout that it has makes no difference, except in the dotted keys to `keep`.
    """
    if isinstance(top, bool) or not isinstance(top, int) or top < 1:
        raise ScenarioError(Problem("", f"expected a whole number from 1 up, not {top!r}", "top"))
    with located(scenario), pool(workers, scheduler) as running:
        loaded = load(scenario, checks={} if isinstance(scenario, Scenario) else NAME_CHECKS)
        space, fit = Space(loaded, keep), fit_baselines(loaded)
        ranking = Ranking(space, fit, running, progress)
        layouts = ranking.best(top)
        kinds = {one.prediction.scenario.sync.kind for one in layouts}
        rivals = ranking.best(among=lambda choice: choice.kind not in kinds)
        is_tight = bool(layouts) and all(one.has_little_spare for one in layouts)
        roomy = ranking.best(most_bytes=(1 - LITTLE_SPARE) * space.gpu.memory_bytes) if is_tight else []
        return Search(
            layouts=tuple(layouts),
            rival=rivals[0] if rivals else None,
            roomy=roomy[0] if roomy else None,
            written=_written(loaded, fit),
            global_batch=space.global_batch,
            global_batch_given=loaded.training.global_batch is not None,
            kept=space.reasons,
            counts=ranking.counts,
            reason=None if layouts else why_nothing(ranking),
        )


def why_nothing(ranking: Ranking) -> str:
    """For a ranking that found no layout."""
    space, counts = ranking.space, ranking.counts
    kept = ", ".join(f"{key}: {value}" for key, value in space.kept.items() if value is not None)
    keeping = f", keeping {kept}" if kept else ""
    if nearest := _nearest_miss(ranking):
        needed, capacity = (format_size(size, binary=True) for size in (nearest[0], space.gpu.memory_bytes))
        return (
            f"none of {counts.considered:,} layouts fits in memory{keeping}. "
            f"The nearest ({nearest[1].in_words()}) needs {needed} of a GPU's {capacity}"
        )
    if refusal := next(iter(ranking.jobs.refused.values()), space.refusal):
        problem = refusal.problems[0]
        return f"no layout works{keeping}. {problem.key}: {problem.cause}"
    framework = space.scenario.software.framework
    return (
        f"no layout{f' that {framework} can run' if framework else ''} divides this model and "
        f"a global batch of {space.global_batch:,} among {space.gpus:,} GPUs{keeping}"
    )


def _written(scenario: Scenario, fit: BaselineFit) -> Found | None:
    try:
        return Found({}, scenario, predict_resolved(resolve(scenario), fit)[0])
    except ScenarioError:  # its layout is what the search replaces
        return None


def _nearest_miss(ranking: Ranking) -> tuple[float, Choice] | None:
    """The layout that needs least memory, and how much."""
    by_batch = sorted(ranking.screened, key=lambda one: -one.choice.micro_batch)
    smallest = {one.choice.without_batch: one for one in by_batch}
    least, nearest = math.inf, None
    for choice, floor, _ in sorted(smallest.values(), key=lambda one: one.needed_bytes):
        if floor >= least:
            break
        job = None if choice in ranking.jobs.refused else ranking.jobs.job(choice)
        if job and least_needed_bytes(job, [0]) < least:
            needed = least_needed_bytes(job, range(choice.pipeline))
            least, nearest = (needed, choice) if needed < least else (least, nearest)
    return (least, nearest) if nearest else None
