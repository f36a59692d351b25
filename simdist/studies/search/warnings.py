"""What is doubtful about a winner and which layouts are free of it, or why there is no winner."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from simdist.errors import LayoutError, Problem, ScenarioError
from simdist.formatting import format_number, format_size
from simdist.job.memory import MemoryUse
from simdist.models.convnet import ConvNet
from simdist.prediction.baselines.fit import BaselineFit
from simdist.scenario.loading import override
from simdist.studies.explain.case import Case, Remedy
from simdist.studies.explain.memory_remedies import memory_remedies_for
from simdist.studies.search.branch_and_bound import Ranking, timed_frameworks
from simdist.studies.search.choice import Choice, sketched
from simdist.studies.search.ranked_layout import LEAST_SPARE, RankedLayout, layout_in_words
from simdist.studies.search.space import Space
from simdist.studies.search.stack import ported

CONTEXT_DOUBT = "simdist may be optimistic about context parallelism, which few published runs check"

MEMORY = "cluster.gpu"  # the key of the problem, when nothing fits


class Alternatives(NamedTuple):
    """Each is None if the winner does not raise that doubt, or if no layout is free of it."""

    roomy: RankedLayout | None = None  # with memory to spare
    without_context: RankedLayout | None = None  # parallelism
    unported: RankedLayout | None = None  # in the framework that the baselines were timed in


def alternatives(ranking: Ranking, winner: RankedLayout) -> Alternatives:
    """The best layouts that are free of each doubt about the winner. It may simulate more."""
    has_context = winner.layout()["context"] > 1
    return Alternatives(
        roomy=ranking.pick(roomy=True) if winner.has_little_spare else None,
        without_context=ranking.pick(lambda choice: choice.context == 1) if has_context else None,
        unported=_unported(ranking) if _ported_from(ranking, winner) else None,
    )


def search_warnings(ranking: Ranking, winner: RankedLayout) -> Iterator[str]:
    """They hold no figure of one size, so that a plan says each once."""
    space, layout = ranking.space, winner.layout()
    if ranking.counts.untried and ranking.is_spent:
        yield "The layout is not proved best: with so many micro-batches, few layouts were simulated."
    elif ranking.counts.untried:
        yield (
            f"The layout is not proved best: the search stopped after {ranking.simulations:,} simulations "
            "for one result. A search that is allowed more `simulations` goes further."
        )
    if changed := {key: value for key, value in space.reach.mathematics if value is not None}:
        yield f"Nothing fits as the job is trained now. This may affect convergence: {in_keys(changed)}."
    if timed := _ported_from(ranking, winner):
        yield (
            f"The baselines were timed in {timed}, and this layout is for {layout['framework']}. It means "
            "porting the job, and what the baselines showed may not hold there."
        )
    if isinstance(space.model, ConvNet) and "training.micro_batch" not in space.kept:
        yield (
            "The search chose the micro-batch, and any batch norm depends on it. "
            "Give training.micro_batch to keep yours."
        )


def _ported_from(ranking: Ranking, winner: RankedLayout) -> str | None:
    timed = timed_frameworks(ranking.jobs.fit)
    has_moved = winner.layout()["framework"] not in timed and not ranking.space.is_fine_tune
    return timed[0] if timed and has_moved else None


def _unported(ranking: Ranking) -> RankedLayout | None:
    """A search of its own, in the framework that was timed."""
    space, fit = ranking.space, ranking.jobs.fit
    try:
        named = override(space.scenario, {"software.framework": timed_frameworks(fit)[0]})
        return Ranking(Space(named, space.kept), fit, ranking.simulations).pick()
    except ScenarioError:
        return None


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
        return f"{problem.cause}. {_how_near(Case(sketched(nearest, ranking.space.scenario), BaselineFit()))}"
    return problem.cause if problem.cause.startswith("no layout") else f"no layout works. {problem}"


def _how_near(case: Case) -> str:
    """By how much the layout misses, and which settings beyond the search's reach would make it fit."""
    memory = MemoryUse.of(case.job)
    sizes, what = (memory.needed_bytes, memory.capacity_bytes), "GPU"
    if memory.overfills_host and not memory.overfills_gpu:
        sizes, what = (memory.host_bytes, memory.host_capacity_bytes or 0), "host"
    needed, capacity = (format_size(size, binary=True) for size in sizes)
    miss = f"The nearest ({layout_in_words(case.filled)}) needs {needed} of a {what}'s {capacity}"
    if not memory.is_too_large:
        return f"{miss}, and a run that leaves less than {LEAST_SPARE:.0%} slows down or fails"
    ways = sorted(memory_remedies_for(case, keep_layout=True), key=lambda one: one.kind != "setting")
    return (
        f"{miss}. It would fit with {'; or with '.join(_in_keys(case, one) for one in ways)}"
        if ways
        else miss
    )


def other_stack_in_words(winner: RankedLayout, other: RankedLayout) -> str:
    """How much a port to Megatron-LM would gain, and how to search there."""
    return (
        f"Ported to Megatron-LM, the job would be {format_number(winner.step_s / other.step_s)}× as fast; "
        f"to search there, set {in_keys(ported(winner.scenario))}"
    )


def in_keys(changes: Mapping[str, Any]) -> str:
    """As they would follow `--set`."""
    return " and ".join(
        f"{key}={'null' if value is None else str(value).lower()}" for key, value in changes.items()
    )


def _in_keys(case: Case, remedy: Remedy) -> str:
    return in_keys(case.needed(remedy.changes)) + ", which may affect convergence" * (
        remedy.kind == "mathematics"
    )


def _nearest_miss(ranking: Ranking) -> Choice | None:
    """The layout that needs least memory on a GPU."""
    screened = ((ranking.screen.roughly(first), first) for first, _ in ranking.ladders)
    bounds = {choice: one.needed_bytes for one, choice in screened if one}
    least, nearest = math.inf, None
    for choice, lower_bound in sorted(bounds.items(), key=lambda pair: pair[1]):
        if lower_bound >= least:
            break
        job = None if choice in ranking.jobs.refused else ranking.jobs.job(choice)
        if job and MemoryUse.of(job, [0]).needed_bytes < least:
            needed = MemoryUse.of(job).needed_bytes
            least, nearest = (needed, choice) if needed < least else (least, nearest)
    return nearest
