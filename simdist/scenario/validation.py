"""Dotted values into a `Scenario`, or into every reason why not, in plain words."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from simdist.errors import Problem, ScenarioError
from simdist.formatting import shown
from simdist.scenario.keys import KEYS, parent
from simdist.scenario.schema import Scenario, Section
from simdist.scenario.settings import CANDIDATE_KEYS, changed, nested

Checks = Mapping[str, Callable[[str], object]]
S = TypeVar("S", bound=Section)

_CAUSES = {
    "greater_than": "must be more than {gt:,.12g}, not {given}",
    "greater_than_equal": "must be at least {ge:,.12g}, not {given}",
    "less_than": "must be less than {lt:,.12g}, not {given}",
    "less_than_equal": "must be at most {le:,.12g}, not {given}",
    "too_short": "needs at least {min_length} entries",
    "too_long": "takes at most {max_length} entries",
    "float_type": "expected a plain number, such as 0.5, not {given}",
    "finite_number": "expected a finite number, not {given}",
    "value_error": "{error}",
}
_MISSING = {
    "model": "missing; name one, as in `model: vgg16`",
    "cluster": "missing; name a GPU, as in `cluster: {gpu: h100-sxm}`",
    "cluster.gpu": "missing; a datasheet takes no figure from a built-in GPU",
}


def validate(schema: type[S], values: Mapping[str, Any], checks: Checks, prefix: str = "") -> S:
    """Builds `schema`, which is the scenario or its section `prefix`. Raises ScenarioError."""
    problems = [*_name_problems(values, checks), *_datasheet_problems(values)]
    blocks = nested(values)
    try:
        section = schema.model_validate(blocks.get(prefix, {}) if prefix else blocks)
    except ValidationError as error:
        raise ScenarioError(*problems, *_translate(error, prefix)) from None
    if problems:
        raise ScenarioError(*problems)
    return section


def comparison_problems(values: Mapping[str, Any], checks: Checks) -> Iterator[Problem]:
    """Faults in the keys that the answers of a `compare` block set, or the candidates of a plan."""
    questions = {f"compare.{question}": answers for question, answers in values.get("compare", {}).items()}
    for question, answers in (questions | {key: values.get(key, {}) for key in CANDIDATE_KEYS}).items():
        for answer, changes in answers.items():
            try:
                validate(Scenario, changed(values, changes), checks)
            except ScenarioError as error:
                own = [problem for problem in error.problems if problem.key in changes]
                yield from (Problem(f"{question}.{answer}.{p.key}", p.cause) for p in own)


def _name_problems(values: Mapping[str, Any], checks: Checks) -> Iterator[Problem]:
    for key, check in checks.items():
        if isinstance(values.get(key), str):
            try:
                check(values[key])
            except ScenarioError as error:
                yield from error.problems


def _datasheet_problems(values: Mapping[str, Any]) -> Iterator[Problem]:
    if "cluster.gpu" in values:
        cause = "cluster.gpu is either a name or a datasheet, not both"
        yield from (Problem(key, cause) for key in values if parent(key) == "cluster.gpu")


def _translate(error: ValidationError, prefix: str) -> Iterator[Problem]:
    for detail in error.errors():
        # A faulty datasheet also fails as a GPU's name, which says nothing.
        if detail["type"] != "string_type":
            key = _dotted_key(detail, prefix)
            yield Problem(key, _cause(key, detail))


def _dotted_key(detail: ErrorDetails, prefix: str) -> str:
    """The error's location, less list positions and pydantic's names for the branches of a union."""
    key = prefix
    for part in detail["loc"]:
        if (longer := f"{key}.{part}".lstrip(".")) in KEYS:
            key = longer
    return key


def _cause(key: str, detail: ErrorDetails) -> str:
    if detail["type"] == "missing":
        return _MISSING.get(key) or _MISSING.get(parent(key), "missing")
    if template := _CAUSES.get(detail["type"]):
        return template.format(given=shown(detail["input"]), **detail.get("ctx", {}))
    return f"{shown(detail['input'])} is not valid here"
