"""What the fits share: robust least squares over constants within their ranges, and writing them back."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tomlkit
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import least_squares

from simdist.cost.constants import Key, constants, read_table, trying
from simdist.files.writing import write_whole
from simdist.studies.validate.folds import FOLDS_FILE, Fold, folds_json

Vector = NDArray[np.float64]
T = TypeVar("T")

OUTLIER_SCALE = 0.1  # a log error beyond this counts in proportion, not by its square
PRIOR_WEIGHT = 2e-4  # enough to settle a constant that the measurements barely constrain
FOLDS = 5  # of whole sources, in cross-validation
NEAR_A_BOUND = 0.02  # of a range
STEP = 0.01  # finite differences are wide, to see past the steps that tiles and waves make

# Sources that share their machines or their code, so that a fit to one has all but seen the other.
_SAME_TEAM_AS = {
    "automodel": "nemo-automodel",
    "bigscience-v100": "bigscience-176b",
    "bridge-blackwell": "megatron-bridge",
    "ds3lab-gpipe": "ds3lab-megatron",
    "lambda-resnet": "lambda-tf",
    "llmq-native": "llmq-llamafactory",
    "mcore-recipes": "moe-modelzoo",
    "nvidia-dle-resnet": "nvidia-dle",
    "vocab-parallel": "zero-bubble",
}


class Ranges:
    """Constants as positions, each from 0 to 1 across the logarithm of its plausible range."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self.keys = keys
        self.low, self.high = np.log([_spec(key)["range"] for key in keys]).T

    @cached_property
    def prior(self) -> Vector:
        """The position of each constant's prior: the middle of its range, unless its table gives one."""
        middles = self.values(np.full(len(self.keys), 0.5))
        return self.position({key: _spec(key).get("prior", middles[key]) for key in self.keys})

    def position(self, values: Mapping[Key, float]) -> Vector:
        """Of these values, moved into their ranges if they lie outside."""
        position: Vector = (np.log([values[key] for key in self.keys]) - self.low) / (self.high - self.low)
        return np.clip(position, 0.0, 1.0)

    def values(self, position: Vector) -> dict[Key, float]:
        """Each constant's value at `position`, in its own unit."""
        return dict(
            zip(self.keys, np.exp(self.low + position * (self.high - self.low)).tolist(), strict=True)
        )


def fit(
    keys: Sequence[Key], log_errors: Callable[[], Vector], weights: Vector, *, afresh: bool = False
) -> dict[Key, float]:
    """The values that minimise the weighted `log_errors()`, starting from the present ones or the priors.

    A constant that no error depends on is left out. The rest are drawn weakly to their priors.
    """
    scale = np.sqrt(weights / weights.sum())
    ranges = Ranges(_influential(keys, lambda: scale * log_errors()))
    prior = ranges.prior

    def residuals(shifted: Vector) -> Vector:
        """Of a position plus 1: SciPy's steps are relative, and would vanish near 0."""
        with trying(ranges.values(shifted - 1)):
            surprises = np.sqrt(PRIOR_WEIGHT) * (shifted - 1 - prior)
            return np.concatenate([scale * softened(log_errors()), surprises])

    first = prior if afresh else ranges.position({key: _present(key) for key in ranges.keys})
    start, steps = 1 + np.clip(first, STEP, 1 - STEP), [STEP] * len(ranges.keys)
    best = least_squares(residuals, start, bounds=(1, 2), diff_step=steps, ftol=1e-3, max_nfev=25)
    return ranges.values(best.x - 1)


def priors_of(keys: Sequence[Key]) -> dict[Key, float]:
    """Their values before any fit."""
    ranges = Ranges(keys)
    return ranges.values(ranges.prior)


def folds_of(sources: Iterable[str]) -> list[list[str]]:
    """The distinct sources, dealt out in the order in which they come. Those of one team stay together."""
    teams = defaultdict(list)
    for source in dict.fromkeys(sources):
        teams[_SAME_TEAM_AS.get(source, source)].append(source)
    dealt = (list(teams.values())[first::FOLDS] for first in range(min(FOLDS, len(teams))))
    return [[source for team in fold for source in team] for fold in dealt]


def at_their_bounds(values: Mapping[Key, float]) -> list[Key]:
    """Those that ended at an end of their range, which shows that they stand in for something else."""
    places = zip(values, Ranges(list(values)).position(values), strict=True)
    return [key for key, place in places if not NEAR_A_BOUND < place < 1 - NEAR_A_BOUND]


def save(values: Mapping[Key, float]) -> None:
    """Writes `values` into the tables in `simdist/cost/data`. The row `default` stands for the defaults."""
    for table in dict.fromkeys(table for table, _, _ in values):
        path = Path(str(files("simdist.cost") / "data" / f"{table}.toml"))
        own = {(row, name): value for (owner, row, name), value in values.items() if owner == table}
        write_whole(with_values(path.read_text(encoding="utf-8"), own), path)
    read_table.cache_clear()
    for key in at_their_bounds(values):
        print(f"{'.'.join(key)} ended at a bound of its range: {values[key]:.3g}")


def save_folds(folds: Iterable[Fold]) -> None:
    """Writes the constants with which `simdist validate` predicts each published source."""
    write_whole(folds_json(folds), FOLDS_FILE)


def with_values(text: str, values: Mapping[tuple[str, str], float]) -> str:
    """A table's text with these values, by row and name, set to three digits. All else stays as written."""
    document: Any = tomlkit.parse(text)
    for (row, name), value in values.items():
        if row == "default":
            document["constants"][name]["default"] = _literal(value)
        else:
            document["values"].setdefault(row, {})[name] = _literal(value)
    return tomlkit.dumps(document)


def keys_fitted_to(evidence: str, *tables: str) -> list[Key]:
    """Every value whose constant lists its row, or `all`, under `fitted.EVIDENCE`. Its own row goes first."""

    def evidence_of(key: Key) -> str | None:
        fitted: dict[str, list[str]] = _spec(key).get("fitted", {})
        return next((name for row in (key[1], "all") for name, rows in fitted.items() if row in rows), None)

    return [key for table in tables for key in listed_keys(table) if evidence_of(key) == evidence]


def listed_keys(table: str) -> list[Key]:
    """Every default of a table, and every constant that its rows spell out."""
    content = read_table(table)
    rows = {"default": content["constants"]} | content["values"]
    return [
        (table, row, name) for row, names in rows.items() for name in names if name in content["constants"]
    ]


def read_records(path: Path) -> Iterable[dict[str, str]]:
    """The rows of a CSV of published timings, by column."""
    return csv.DictReader(path.read_text(encoding="utf-8").splitlines())


def thinned(rows: Iterable[T], group_of: Callable[[T], Hashable], most: int) -> list[T]:
    """At most `most` rows of each group, drawn at random but the same every time."""
    groups = defaultdict(list)
    for row in rows:
        groups[group_of(row)].append(row)
    random = np.random.default_rng(0)
    return [group[index] for group in groups.values() for index in random.permutation(len(group))[:most]]


def balanced(weights: ArrayLike, groups: Iterable[Hashable]) -> Vector:
    """The rows' `weights`, scaled to sum to 1 in each group, so that each group counts the same."""
    numbers: dict[Hashable, int] = {}
    group, weight = [numbers.setdefault(one, len(numbers)) for one in groups], np.asarray(weights, np.float64)
    return weight / np.bincount(group, weight)[group]


def softened(errors: Vector, scale: float = OUTLIER_SCALE) -> Vector:
    """Residuals whose squares are the soft L1 loss. SciPy's own would soften the weights too."""
    shrinkage: Vector = np.sqrt(2 / (1 + np.hypot(1, errors / scale)))
    return errors * shrinkage


def _spec(key: Key) -> dict[str, Any]:
    table, _, name = key
    spec: dict[str, Any] = read_table(table)["constants"][name]
    return spec


def _present(key: Key) -> float:
    table, row, name = key
    return constants(table, row)[name]


def _influential(keys: Sequence[Key], log_errors: Callable[[], Vector]) -> list[Key]:
    def matters(key: Key) -> bool:
        with trying({key: _present(key) * (1 + STEP)}):
            return not np.array_equal(log_errors(), before)

    before = log_errors()
    return [key for key in keys if matters(key)]


def _literal(value: float) -> object:
    """As the tables spell numbers: `1.23e-5`, `0.5`, `2e9`."""
    text = f"{value:.3g}" if value >= 1e6 else repr(float(f"{value:.3g}"))
    return tomlkit.value(re.sub(r"e\+?(-?)0?", r"e\1", text))
