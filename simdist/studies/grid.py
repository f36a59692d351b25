"""A grid of scenarios: every combination of sizes, of keys' values, and of named changes."""

import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations, islice, product
from typing import Any

from simdist.errors import LayoutError, Problem, ScenarioError, refusal
from simdist.formatting import shown, tidy_key
from simdist.job.resolve import NAME_CHECKS, resolve
from simdist.job.what_if import what_if
from simdist.prediction.arguments import at_size, checked_sizes
from simdist.scenario import limits
from simdist.scenario.keys import is_within
from simdist.scenario.loading import OVERRIDES
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import INCLUDE, Settings

GPUS = "gpus"
_FIXED = ("baselines", "compare", INCLUDE)


@dataclass(frozen=True)
class GridPoint:
    """One point of a grid."""

    answers: Mapping[str, str]  # to the questions of the `compare` block
    values: Mapping[str, Any]  # by varied key, as given
    changes: Mapping[str, Any]  # the dotted keys that those values set
    gpus: int | None

    def scenario(self, base: Scenario) -> Scenario:
        """The values are set together, since one may be valid only beside another."""
        chosen = answered(base, self.answers).model_copy(update={"compare": {}})
        changed = what_if(chosen, self.changes, NAME_CHECKS, OVERRIDES)
        return at_size(changed, self.gpus)


@dataclass(frozen=True)
class Grid:
    """The last key changes fastest, and the number of GPUs faster still."""

    base: Scenario
    spots: Sequence[GridPoint]
    curve_length: int | None  # how many numbers of GPUs, if they vary


def make_grid(base: Scenario, vary: Mapping[str, Iterable[Any]], compare: bool, where: str) -> Grid:
    """Refuses a key or a value that no point could use. Faults in `vary` are said to be at `where`."""
    if not isinstance(vary, Mapping) or not (vary or compare):
        raise refusal(where, "expected keys, each with the values to try")
    given = {tidy_key(key): _listed(key, values, where) for key, values in vary.items()}
    if len(given) < len(vary):
        raise refusal(where, "one key is given twice")
    sizes = checked_sizes(given.pop(GPUS)) if GPUS in given else None
    points = math.prod(map(len, given.values())) * len(sizes or [0])
    limits.SWEEP_POINTS.check(points, "", where=where)
    axes = _read_axes(given, where)
    answers = answer_combinations(base, points, limits.SWEEP_POINTS) if compare else [{}]
    _refuse_clashes(base if compare else None, axes, sizes is not None, where)
    spots = list(_spots(answers, axes, sizes or (None,)))
    _refuse_useless_values(base, spots, where)
    return Grid(base, spots, len(sizes) if sizes else None)


def label(value: object) -> object:
    """A varied value as a table shows it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_word(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_word, value))}]"
    return value if isinstance(value, int | float) else "null" if value is None else str(value)


def _word(value: object) -> str:
    return shown(value) if isinstance(value, bool) else str(label(value))


_Axes = dict[str, list[tuple[Any, dict[str, Any]]]]  # by key: each value, and the dotted keys that it sets


def _spots(
    answers: Sequence[Mapping[str, str]], axes: _Axes, sizes: Sequence[int | None]
) -> Iterator[GridPoint]:
    for answered, picked in product(answers, product(*axes.values())):
        values = {key: value for key, (value, _) in zip(axes, picked, strict=True)}
        changes = {key: value for _, own in picked for key, value in own.items()}
        yield from (GridPoint(answered, values, changes, gpus) for gpus in sizes)


def _listed(key: str, values: object, where: str) -> list[Any]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    listed = list(islice(values, limits.SWEEP_POINTS.most + 1)) if is_list else []  # type: ignore[call-overload]
    if len(listed) > limits.SWEEP_POINTS.most:
        raise limits.SWEEP_POINTS.refusal(math.inf, str(key), where=where)
    if not listed:
        given = "none" if is_list else shown(values)
        raise ScenarioError(Problem(str(key), f"expected a list of values to try, not {given}", where))
    plain = [value.tolist() if hasattr(value, "tolist") else value for value in listed]  # from numpy
    return sorted(plain, key=str) if isinstance(values, set | frozenset) else plain


def _read_axes(given: Mapping[str, list[Any]], where: str) -> _Axes:
    axes: _Axes = {}
    problems = []
    for key, values in given.items():
        if key.partition(".")[0] in _FIXED:
            problems.append(Problem(key, "cannot be varied", where))
            continue
        if is_within(key, "plan"):
            problems.append(Problem(key, "changes no prediction; it is for `simdist plan`", where))
            continue
        distinct = {repr(label(value)): value for value in values}.values()
        read = [(value, Settings({key: value}, where)) for value in distinct]
        problems += [problem for _, settings in read for problem in settings.problems]
        axes[key] = [(value, settings.values) for value, settings in read]
    if problems:
        raise ScenarioError(*dict.fromkeys(problems))
    return axes


def _refuse_clashes(compared: Scenario | None, axes: _Axes, has_sizes: bool, where: str) -> None:
    """One of the two would be a column of values that were never used."""
    keys = {name: {key for _, changes in values for key in changes} for name, values in axes.items()}
    for question, answers in compared.compare.items() if compared else ():
        keys[f"compare.{question}"] = {key for changes in answers.values() for key in changes}
    if has_sizes:
        keys[GPUS] = {"cluster.nodes"}
    for first, second in combinations(keys, 2):
        if first in axes and (both := keys[first] & keys[second]):
            raise ScenarioError(Problem(min(both), f"both {first} and {second} set it; vary one", where))


def _refuse_useless_values(base: Scenario, spots: Sequence[GridPoint], where: str) -> None:
    """Tries points until each value has been seen in one that resolves, or only fails to multiply out."""
    usable: set[object] = set()
    faults: dict[object, tuple[Problem, ...]] = {}
    for spot in spots:
        values = [(key, repr(label(value))) for key, value in spot.values.items()]
        if usable.issuperset(values):
            continue
        if problems := _problems_at(spot, base):
            faults |= {value: problems for value in values if value not in faults}
        else:
            usable.update(values)
    varied = {key for spot in spots for key in spot.changes}
    problems = tuple(problem for value, own in faults.items() if value not in usable for problem in own)
    if problems:
        located = (replace(p, where=where if p.key in varied else "") for p in problems)
        raise ScenarioError(*dict.fromkeys(located))


def _problems_at(spot: GridPoint, base: Scenario) -> tuple[Problem, ...]:
    try:
        resolve(spot.scenario(base))
    except LayoutError:
        pass
    except ScenarioError as error:
        return error.problems
    return ()


def questions_of(scenario: Scenario) -> Mapping[str, Collection[str]]:
    """Each with its answers."""
    if not scenario.compare:
        cause = "missing; add a block such as `compare: {strategy: {ring: {}, servers: {sync.kind: ps}}}`"
        raise ScenarioError(Problem("compare", cause))
    return scenario.compare


def answer_combinations(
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
