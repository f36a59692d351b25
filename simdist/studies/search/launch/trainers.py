"""Trainers."""

from simdist.scenario.schema import Scenario


def as_the_trainer_runs(scenario: Scenario) -> Scenario | None:
    """Placeholder."""
    return scenario
