"""Named changes to a scenario: the answers of a `compare` block, and a plan's machines and networks."""

import math
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

from simdist.job.what_if import what_if
from simdist.scenario import limits
from simdist.scenario.errors import LayoutError, Problem, ScenarioError
from simdist.scenario.schema import Scenario


def questions_of(scenario: Scenario) -> Mapping[str, Collection[str]]:
    """Each with its answers."""
    if not scenario.compare:
        cause = "missing; add a block such as `compare: {strategy: {ring: {}, servers: {sync.kind: ps}}}`"
        raise ScenarioError(Problem("compare", cause))
    return scenario.compare


def combinations(
    scenario: Scenario, times: int = 1, limit: limits.Limit = limits.PREDICTIONS
) -> list[dict[str, str]]:
    """Every way to answer all the questions. Refuses more than `limit`, where each counts so many `times`."""
    questions = questions_of(scenario)
    limit.check(times * math.prod(map(len, questions.values())), "compare", "every combination is predicted")
    return [dict(zip(questions, picked, strict=True)) for picked in product(*questions.values())]


def answered(scenario: Scenario, choices: Mapping[str, str]) -> Scenario:
    """The scenario under these answers. A later question has the last word on a key."""
    for question, answer in choices.items():
        scenario = what_if(scenario, scenario.compare[question][answer])
    return scenario


def answer_columns(choices: Mapping[str, str]) -> dict[str, str]:
    return {f"compare.{question}": answer for question, answer in choices.items()}


@contextmanager
def blaming(variants: Mapping[str, Container[str]], otherwise: str) -> Iterator[None]:
    """Points each problem at the last variant that set its key, or else adds the words `otherwise` to it.

    `variants` maps each one's own dotted key to the keys that it sets.
    """

    def blame(problem: Problem) -> Problem:
        for variant, keys in reversed(list(variants.items())):
            if problem.key in keys:
                return Problem(f"{variant}.{problem.key}", problem.cause)
        return replace(problem, cause=f"{problem.cause} ({otherwise})") if otherwise else problem

    try:
        yield
    except LayoutError:  # no fault of the variant, which may work at another size
        raise
    except ScenarioError as error:
        raise ScenarioError(*map(blame, error.problems)) from None
