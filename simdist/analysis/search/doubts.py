"""What is doubtful about a winner, and the best layout that is free of each doubt."""

from collections.abc import Iterator
from typing import NamedTuple

from simdist.analysis.search.found import Found
from simdist.analysis.search.ranking import Ranking, timed_frameworks
from simdist.analysis.search.space import Space
from simdist.models.convnet import ConvNet
from simdist.scenario.errors import ScenarioError
from simdist.scenario.loading import override

CONTEXT_DOUBT = "simdist may be optimistic about context parallelism, which few published runs check"


class Alternatives(NamedTuple):
    """Each is None if the winner does not raise that doubt, or if no layout is free of it."""

    roomy: Found | None = None  # with memory to spare
    without_context: Found | None = None  # parallelism
    unported: Found | None = None  # in the framework that the baselines were timed in


def alternatives(ranking: Ranking, winner: Found) -> Alternatives:
    has_context = winner.layout()["context"] > 1
    return Alternatives(
        roomy=ranking.pick(roomy=True) if winner.has_little_spare else None,
        without_context=ranking.pick(lambda choice: choice.context == 1) if has_context else None,
        unported=_unported(ranking) if _ported_from(ranking, winner) else None,
    )


def search_warnings(ranking: Ranking, winner: Found) -> Iterator[str]:
    """They hold no figure of one size, so that a plan says each once."""
    space, layout = ranking.space, winner.layout()
    if ranking.counts.untried and ranking.is_spent:
        yield "The layout is not proved best: with so many micro-batches, few layouts were simulated."
    elif ranking.counts.untried:
        yield (
            f"The layout is not proved best: the search stopped after {ranking.simulations:,} simulations "
            "for one result. `simdist search --simulations N` goes further."
        )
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


def _ported_from(ranking: Ranking, winner: Found) -> str | None:
    timed = timed_frameworks(ranking.jobs.fit)
    return timed[0] if timed and winner.layout()["framework"] not in timed else None


def _unported(ranking: Ranking) -> Found | None:
    """A search of its own, since a framework is offered more layouts when it is named."""
    space, fit = ranking.space, ranking.jobs.fit
    if space.scenario.software.framework:  # whoever names another framework means to move
        return None
    try:
        named = override(space.scenario, {"software.framework": timed_frameworks(fit)[0]})
        return Ranking(Space(named, space.kept), fit, ranking.simulations).pick()
    except ScenarioError:
        return None
