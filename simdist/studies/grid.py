"""A grid of scenarios: every combination of sizes, of keys' values, and of named changes."""

import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import combinations, islice, product
from typing import Any, NamedTuple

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

_Axes = dict[str, list[tuple[Any, dict[str, Any]]]]  # by key: each value, and the dotted keys that it sets


@dataclass(frozen=True)
class Variant:
    """All that tells one point of a grid from another, but for its size. It has one scaling curve."""

    answers: Mapping[str, str]  # to the questions of the `compare` block
    values: Mapping[str, Any] = field(default_factory=dict)  # by varied key, as given
    changes: Mapping[str, Any] = field(default_factory=dict)  # the dotted keys that those values set

    @property
    def columns(self) -> dict[str, object]:
        """The cells that name it in a table."""
        answers = {f"compare.{question}": answer for question, answer in self.answers.items()}
        return answers | {key: _label(value) for key, value in self.values.items()}

    def scenario(self, base: Scenario) -> Scenario:
        """`base` under each answer in turn, then all values together: one may be valid only with another."""
        scenario = base.model_copy(update={"compare": {}})  # or each change would check every answer again
        for question, answer in self.answers.items():
            scenario = what_if(scenario, base.compare[question][answer])
        return what_if(scenario, self.changes, NAME_CHECKS, OVERRIDES) if self.changes else scenario


class GridPoint(NamedTuple):
    variant: Variant
    gpus: int | None

    def scenario(self, base: Scenario) -> Scenario:
        """The variant of `base` at this size. Raises `LayoutError` if the GPUs do not fill nodes."""
        return at_size(self.variant.scenario(base), self.gpus)


@dataclass(frozen=True)
class Grid:
    """Every variant of a scenario at every size."""

    base: Scenario
    variants: Sequence[Variant]
    sizes: Sequence[int | None]  # numbers of GPUs, smallest first; or only None, for the size as written

    def points(self) -> list[GridPoint]:
        """The last varied key changes fastest, and the size faster still."""
        return [GridPoint(variant, gpus) for variant in self.variants for gpus in self.sizes]


def make_grid(
    base: Scenario,
    gpus: Iterable[int] | None,
    compare: bool,
    axes: _Axes | None = None,
    limit: limits.Limit = limits.PREDICTIONS,
) -> Grid:
    """Sizes by values and, with `compare`, by the answers to each question. Refuses more than `limit`."""
    sizes: Sequence[int | None] = [None] if gpus is None else checked_sizes(gpus)
    questions, axes = questions_of(base) if compare else {}, axes or {}
    points = math.prod(map(len, [sizes, *axes.values(), *questions.values()]))
    limit.check(points, "compare", "every combination is predicted")
    variants = [
        Variant(
            answers=dict(zip(questions, answers, strict=True)),
            values={key: value for key, (value, _) in zip(axes, picked, strict=True)},
            changes={key: value for _, own in picked for key, value in own.items()},
        )
        for answers, picked in product(product(*questions.values()), product(*axes.values()))
    ]
    return Grid(base, variants, sizes)


def read_grid(base: Scenario, vary: Mapping[str, Iterable[Any]], compare: bool, where: str) -> Grid:
    """The grid of a sweep. A key or a value that no point could use is refused, as a fault at `where`."""
    if not isinstance(vary, Mapping) or not (vary or compare):
        raise refusal(where, "expected keys, each with the values to try")
    given = {tidy_key(key): _listed(key, values, where) for key, values in vary.items()}
    if len(given) < len(vary):
        raise refusal(where, "one key is given twice")
    sizes = checked_sizes(given.pop(GPUS)) if GPUS in given else None
    points = math.prod(map(len, given.values())) * len(sizes or [0])
    limits.SWEEP_POINTS.check(points, "", where=where)
    axes = _read_axes(given, where)
    _refuse_clashes(base if compare else None, axes, sizes is not None, where)
    grid = make_grid(base, sizes, compare, axes, limits.SWEEP_POINTS)
    _refuse_useless_values(grid, where)
    return grid


def questions_of(scenario: Scenario) -> Mapping[str, Collection[str]]:
    """The questions of the `compare` block, each with its answers. Refuses a scenario without one."""
    if not scenario.compare:
        cause = "missing; add a block such as `compare: {strategy: {ring: {}, servers: {sync.kind: ps}}}`"
        raise ScenarioError(Problem("compare", cause))
    return scenario.compare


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


def _label(value: object) -> object:
    """A varied value as a table shows it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_word(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_word, value))}]"
    return value if isinstance(value, int | float) else "null" if value is None else str(value)


def _word(value: object) -> str:
    return shown(value) if isinstance(value, bool) else str(_label(value))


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
        distinct = {repr(_label(value)): value for value in values}.values()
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


def _refuse_useless_values(grid: Grid, where: str) -> None:
    """Tries points until each value has been seen in one that resolves, or only fails to multiply out."""
    usable: set[object] = set()
    faults: dict[object, tuple[Problem, ...]] = {}
    for point in grid.points():
        values = [(key, repr(_label(value))) for key, value in point.variant.values.items()]
        if usable.issuperset(values):
            continue
        if problems := _problems_at(point, grid.base):
            faults |= {value: problems for value in values if value not in faults}
        else:
            usable.update(values)
    varied = {key for variant in grid.variants for key in variant.changes}
    problems = tuple(problem for value, own in faults.items() if value not in usable for problem in own)
    if problems:
        located = (replace(p, where=where if p.key in varied else "") for p in problems)
        raise ScenarioError(*dict.fromkeys(located))


def _problems_at(point: GridPoint, base: Scenario) -> tuple[Problem, ...]:
    try:
        resolve(point.scenario(base))
    except LayoutError:
        pass
    except ScenarioError as error:
        return error.problems
    return ()
