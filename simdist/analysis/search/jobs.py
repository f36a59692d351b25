"""A scenario's layouts as jobs, with what its baselines showed."""

from dataclasses import dataclass, field
from functools import cache

from simdist.analysis.baselines import BaselineFit
from simdist.analysis.search.bounds import Networks
from simdist.analysis.search.choice import Choice, sketched
from simdist.analysis.search.wires import Network
from simdist.job.factors import adjusted
from simdist.job.job import Job
from simdist.job.resolve import resolve
from simdist.scenario.errors import ScenarioError
from simdist.scenario.schema import Scenario


@dataclass
class Jobs:
    scenario: Scenario
    fit: BaselineFit
    networks: Networks = field(default_factory=lambda: cache(Network))
    refused: dict[Choice, ScenarioError] = field(default_factory=dict)

    def job(self, choice: Choice) -> Job | None:
        """None if it is refused."""
        try:
            resolved = resolve(sketched(choice, self.scenario))
        except ScenarioError as error:
            self.refused[choice] = error
            return None
        return adjusted(resolved.job, self.fit.factors_for(resolved))
