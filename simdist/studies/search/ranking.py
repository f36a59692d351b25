"""Searches that go only as far as they must to make a job fit, and what would be faster beyond that."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from simdist.errors import ScenarioError
from simdist.prediction.baselines.fit import BaselineFit
from simdist.scenario.loading import override
from simdist.scenario.schema import Scenario
from simdist.studies.search.branch_and_bound import MOST_SIMULATIONS, Ranking
from simdist.studies.search.ranked_layout import RankedLayout
from simdist.studies.search.space import Space
from simdist.studies.search.stack import Reach, Variant, other_mathematics, ported
from simdist.workers import Pool, Progress

MUCH_FASTER = 1.25  # worth a port, or a change to the mathematics
_FEW_SIMULATIONS = 4  # for a mere remark


@dataclass(frozen=True)
class Searcher:
    """Of one scenario at one size."""

    scenario: Scenario
    fit: BaselineFit
    keep: Collection[str] = ()
    simulations: int = MOST_SIMULATIONS
    pool: Pool | None = None
    progress: Progress | None = None

    def ranking(self, mathematics: Variant = ()) -> Ranking:
        """A fine-tune offloads only if nothing else fits, since that is far slower."""
        ranking = self._ranking(Reach(False, mathematics))
        if ranking.space.is_fine_tune and not ranking.pick():
            return self._ranking(Reach(True, mathematics))
        return ranking

    def with_other_mathematics(self, failed: Ranking) -> Ranking | None:
        """With the mildest change to the training under which something fits."""
        return next((one for one in self._retrained(failed) if one.pick()), None)

    def faster_by_mathematics(self, ranking: Ranking, winner: RankedLayout) -> RankedLayout | None:
        """The best under the mildest such change, if the winner pays for memory with that much time."""
        scenario = winner.prediction.scenario
        training = scenario.training
        saves = training.recompute != "none" or training.offload or scenario.sync.sharding != "none"
        changed = (
            next(self._retrained(ranking), None) if saves and not ranking.space.reach.mathematics else None
        )
        return _if_much_faster(changed.pick(), winner) if changed else None

    def faster_elsewhere(self, winner: RankedLayout) -> RankedLayout | None:
        """The best in Megatron-LM's own code, which is the one stack that may be much faster."""
        own = winner.prediction.scenario
        if own.software.framework == "megatron" or not own.software.model_code or winner.prediction.gpus == 1:
            return None
        try:
            scenario = override(winner.scenario, ported(winner.scenario))
            return _if_much_faster(Ranking(Space(scenario), self.fit, _FEW_SIMULATIONS).pick(), winner)
        except ScenarioError:
            return None

    def _retrained(self, ranking: Ranking) -> Iterator[Ranking]:
        return map(self.ranking, other_mathematics(ranking.space.plain))

    def _ranking(self, reach: Reach) -> Ranking:
        space = Space(self.scenario, self.keep, reach)
        return Ranking(space, self.fit, self.simulations, self.pool, self.progress)


def _if_much_faster(other: RankedLayout | None, winner: RankedLayout) -> RankedLayout | None:
    return other if other and other.step_s * MUCH_FASTER <= winner.step_s else None
