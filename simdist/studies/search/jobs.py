"""A scenario's layouts as jobs, with what its baselines showed."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache

from simdist.cost.memory import needed_bytes
from simdist.errors import ScenarioError
from simdist.job.factors import adjusted
from simdist.job.job import Job
from simdist.job.resolve import resolve
from simdist.prediction.baselines.fit import BaselineFit
from simdist.prediction.baselines.unexplained import Carried, least_carried
from simdist.prediction.memory import stage_memory
from simdist.scenario.schema import Scenario
from simdist.studies.search.choice import Choice, sketched
from simdist.studies.search.lower_bounds.step import Networks
from simdist.studies.search.lower_bounds.traffic import Channels


@dataclass
class Jobs:
    scenario: Scenario
    fit: BaselineFit
    networks: Networks = field(default_factory=lambda: cache(Channels))
    refused: dict[Choice, ScenarioError] = field(default_factory=dict)
    _inherited: Carried | None = None  # known once any layout has resolved

    def job(self, choice: Choice) -> Job | None:
        """None if it is refused."""
        try:
            resolved = resolve(sketched(choice, self.scenario))
        except ScenarioError as error:
            self.refused[choice] = error
            return None
        self._inherited = self._inherited or least_carried(self.fit.remainders, resolved)
        return adjusted(resolved.job, self.fit.factors_for(resolved))

    def least_step_s(self, simulated_s: float) -> float:
        """A floor on a layout's predicted step, given one on its simulated step."""
        assert self._inherited
        return self._inherited.scale * simulated_s + self._inherited.unexplained_s


def least_needed_bytes(job: Job, stages: Iterable[int]) -> float:
    """On the fullest of these stages. Except in GPipe, two rounds of micro-batches reach the peak."""
    layout = job.layout
    if layout.schedule != "gpipe":
        job = replace(
            job, layout=replace(layout, micro_batches=min(layout.micro_batches, 2 * layout.pipeline))
        )
    allocated = max((sum(stage_memory(job, stage).values()) for stage in stages), default=0.0)
    return needed_bytes(allocated, job.gpu, layout.gpus)
