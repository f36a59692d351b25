"""How a command ends when it cannot answer: a line for each fault, and no traceback."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import typer

from simdist.engine.errors import SimulationError
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.words import printable

BAD_INPUT = 2
FAILED_SIMULATION = 1

_OPTIONS = {
    "model.name": "--model",
    "cluster.gpu": "--gpu",
    "cluster.preset": "--preset",
    "plan.deadline": "--deadline",
    "plan.budget": "--budget",
    "op": "--op",
    "transport": "--transport",
}


@contextmanager
def reporting_failure(named: Mapping[str, str | None] | None = None) -> Iterator[None]:
    """`named` holds the keys that have options of their own, so that a fault names the right option."""
    try:
        yield
    except ScenarioError as error:
        for problem in error.problems:
            remark(str(_as_typed(problem, named or {})))
        raise typer.Exit(BAD_INPUT) from None
    except SimulationError as error:
        remark(f"the simulation failed: {error}")
        raise typer.Exit(FAILED_SIMULATION) from None


def remark(line: str) -> None:
    """Says something beside the result, where it cannot spoil JSON or CSV."""
    print(printable(line), file=sys.stderr)


def _as_typed(problem: Problem, named: Mapping[str, str | None]) -> Problem:
    return problem if named.get(problem.key) is None else Problem("", problem.cause, _OPTIONS[problem.key])
