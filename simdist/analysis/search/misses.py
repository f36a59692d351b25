"""Why a ranking found no layout."""

import math

from simdist.analysis.search.choice import Choice, sketched
from simdist.analysis.search.found import layout_in_words
from simdist.analysis.search.jobs import least_needed_bytes
from simdist.analysis.search.ranking import Ranking
from simdist.job.resolve import resolve
from simdist.scenario.errors import LayoutError, Problem, ScenarioError
from simdist.scenario.words import format_size

MEMORY = "cluster.gpu"  # the key of the problem, when nothing fits


def why_nothing(ranking: Ranking) -> ScenarioError:
    """It names no size, so that a plan can group the sizes that fail alike."""
    space, refusals = ranking.space, list(ranking.jobs.refused.values())
    kept = ", ".join(f"{key}: {value}" for key, value in space.kept.items() if value is not None)
    keeping = f", keeping {kept}" if kept else ""
    if endless := [refusal for refusal in refusals if refusal.problems[0].key == "run"]:
        return endless[0]
    if ranking.counts.too_big and not ranking.counts.untried:
        return LayoutError(Problem(MEMORY, f"no layout fits in memory{keeping}"))
    if refusal := next(iter(refusals), space.refusal):
        return refusal
    framework = space.scenario.software.framework
    cause = (
        f"no layout{f' that {framework} can run' if framework else ''} divides this model and "
        f"a global batch of {space.global_batch:,} among so many GPUs{keeping}"
    )
    return LayoutError(Problem("training.global_batch", cause))


def why_nothing_in_full(ranking: Ranking) -> str:
    """With the nearest miss, which takes a while to find."""
    error = why_nothing(ranking)
    problem = error.problems[0]
    if problem.key == MEMORY and (nearest := _nearest_miss(ranking)):
        sizes = nearest[0], ranking.space.gpu.memory_bytes
        needed, capacity = (format_size(size, binary=True) for size in sizes)
        layout = layout_in_words(resolve(sketched(nearest[1], ranking.space.scenario)).scenario)
        return f"{problem.cause}. The nearest ({layout}) needs {needed} of a GPU's {capacity}"
    return problem.cause if problem.cause.startswith("no layout") else f"no layout works. {problem}"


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
