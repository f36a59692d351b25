"""One scenario at several sizes, and under every combination of its `compare` block."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from simdist.errors import LayoutError, Problem, in_one_line
from simdist.job.what_if import resized
from simdist.models.footprint import PARTS
from simdist.prediction.arguments import at_size, opened
from simdist.prediction.baselines.fit import BaselineFit, fit_baselines
from simdist.prediction.draws import check_repeats
from simdist.prediction.predict import FittedScenario, Prediction
from simdist.prediction.verdict import verdict
from simdist.scenario.loading import Source
from simdist.scenario.schema import Scenario
from simdist.studies.grid import Grid, Variant, blaming, make_grid

if TYPE_CHECKING:
    import pandas as pd


MEASURES = (
    "step_s",
    "step_s_low",
    "step_s_high",
    "samples_per_s",
    "tokens_per_s",
    "mfu",
    "memory_bytes",
    "memory_needed_bytes",
    "memory_capacity_bytes",
    "memory_peak",
    "host_memory_bytes",
    "host_capacity_bytes",
    "fits",
    "bottleneck",
)
PART_COLUMNS: dict[str, str] = {part: f"memory_{part}_bytes" for part in PARTS}


@dataclass(frozen=True)
class Point:
    """A size that works. Speed-up and efficiency are against the curve's smallest such size."""

    prediction: Prediction
    speedup: float
    efficiency: float

    @property
    def gpus(self) -> int:
        return self.prediction.gpus

    def to_dict(self) -> dict[str, Any]:
        """The prediction's keys, with `speedup` and `efficiency`."""
        return self.prediction.to_dict() | {"speedup": self.speedup, "efficiency": self.efficiency}

    def to_row(self) -> dict[str, Any]:
        """The columns of `predict --csv`, but for `skipped`."""
        row: dict[str, Any] = {"gpus": self.gpus, "speedup": self.speedup, "efficiency": self.efficiency}
        row |= {name: getattr(self.prediction, name) for name in MEASURES}
        row |= {f"{cause}_s": seconds for cause, seconds in self.prediction.breakdown_s.items()}
        row |= {PART_COLUMNS[part]: size for part, size in self.prediction.memory_by_part.items()}
        row |= self.prediction.run.to_row() if self.prediction.run else {}
        return row | {"warnings": " | ".join(self.prediction.warnings)}


@dataclass(frozen=True)
class Skipped:
    """A size at which the layout cannot work. `gpus` is None for the size as written."""

    gpus: int | None
    problems: tuple[Problem, ...]

    @property
    def reason(self) -> str:
        return in_one_line(self.problems)

    def to_dict(self) -> dict[str, Any]:
        """`gpus`, and the reason under `skipped`."""
        return {"gpus": self.gpus, "skipped": self.reason}

    to_row = to_dict


@dataclass(frozen=True)
class Curve:
    """Every size asked for, smallest first, under one answer to each question of a comparison."""

    choices: Mapping[str, str]
    sizes: tuple[Point | Skipped, ...]

    @property
    def points(self) -> list[Point]:
        return [size for size in self.sizes if isinstance(size, Point)]

    @property
    def skipped(self) -> list[Skipped]:
        return [size for size in self.sizes if isinstance(size, Skipped)]

    @property
    def label(self) -> str:
        return ", ".join(self.choices.values())

    @property
    def verdict(self) -> str:
        return verdict([point.prediction for point in self.points])


def scaling_curve(scenario: Source, gpus: Iterable[int], *, compare: bool = False) -> "pd.DataFrame":
    """One row for each number of GPUs; with `compare`, for each combination of the `compare` block too.

    A size that cannot work has its reason in `skipped`. `attrs["verdict"]` says where scaling stops paying.
    """
    import pandas as pd

    with opened(scenario) as written:
        curves = scale(written, gpus, compare=compare)
    frame = pd.DataFrame(to_rows(curves))
    frame.attrs["verdict"] = "\n".join(f"{c.label}: {c.verdict}" if compare else c.verdict for c in curves)
    return frame


def scale(
    scenario: Scenario, gpus: Iterable[int] | None, *, compare: bool = False, exact: bool = False
) -> list[Curve]:
    """The curve over `gpus`, or over the one size as written; with `compare`, one for each combination."""
    return predict_curves(make_grid(scenario, gpus, compare), fit_baselines(scenario), exact=exact)


def predict_curves(grid: Grid, fit: BaselineFit, *, exact: bool = False) -> list[Curve]:
    """A curve for each variant. Refuses a grid that would be too much work, and any fault but a size's."""
    repeats = len(grid.variants) * len(grid.sizes)
    curves = []
    for variant in grid.variants:
        answers = variant.answers
        keys = {f"compare.{q}.{answer}": grid.base.compare[q][answer] for q, answer in answers.items()}
        with blaming(keys, f"comparing {', '.join(answers.values())}" if answers else ""):
            scenario = variant.scenario(grid.base)
            outcomes = [
                predict_size(scenario, gpus, fit, exact=exact, repeats=repeats) for gpus in grid.sizes
            ]
        predictions = [one for one in outcomes if isinstance(one, Prediction)]
        if None not in grid.sizes:
            predictions = with_curve_warnings(scenario, predictions)
        curve = curve_of(predictions, [one for one in outcomes if isinstance(one, Skipped)])
        curves.append(replace(curve, choices=answers))
    return curves


def predict_size(
    scenario: Scenario, gpus: int | None, fit: BaselineFit, *, exact: bool = False, repeats: int = 0
) -> Prediction | Skipped:
    """One point of a curve. Given `repeats`, it is refused if so many like it would take too long."""
    try:
        fitted = FittedScenario(at_size(scenario, gpus), fit, exact=exact)
        if repeats:
            check_repeats(fitted.resolved.job, repeats)
        return fitted.prediction
    except LayoutError as error:
        return Skipped(gpus, error.problems)


def to_dicts(curves: Iterable[Curve]) -> list[dict[str, Any]]:
    """Every size of every curve in full, as `--json` prints them."""
    return [
        size.to_dict() | ({"compare": dict(curve.choices)} if curve.choices else {})
        for curve in curves
        for size in curve.sizes
    ]


def to_rows(curves: Iterable[Curve]) -> list[dict[str, Any]]:
    """Every size of every curve as a flat row. All rows have the same columns."""
    rows = [(curve.choices, size.to_row()) for curve in curves for size in curve.sizes]
    blank = dict.fromkeys([*max((row for _, row in rows), key=len), "skipped"])
    return [Variant(choices).columns | blank | row for choices, row in rows]


def curve_of(predictions: Sequence[Prediction], skipped: Sequence[Skipped] = ()) -> Curve:
    """The sizes in order, with speed-ups against the smallest that works."""
    ordered = sorted(predictions, key=lambda one: one.gpus)

    def point(one: Prediction) -> Point:
        return Point(one, *gain(ordered[0].gpus, ordered[0].samples_per_s, one.gpus, one.samples_per_s))

    sizes: list[Point | Skipped] = [*map(point, ordered), *skipped]
    return Curve({}, tuple(sorted(sizes, key=lambda size: size.gpus or 0)))


def gain(first_gpus: int, first_rate: float, gpus: int, rate: float) -> tuple[float, float]:
    """The speed-up over a curve's first size, and the efficiency."""
    speedup = rate / first_rate
    return speedup, speedup * first_gpus / gpus


def with_curve_warnings(scenario: Scenario, predictions: Sequence[Prediction]) -> list[Prediction]:
    """The predictions of one curve, each with the warnings of the whole curve after its own."""
    if not predictions:
        return []
    batches = [one.run.global_batch for one in predictions if one.run]
    warnings = curve_warnings(scenario, max(one.gpus for one in predictions), batches)
    return [replace(one, warnings=(*one.warnings, *warnings)) for one in predictions]


def curve_warnings(scenario: Scenario, most_gpus: int, global_batches: Iterable[int]) -> list[str]:
    """What is amiss with a curve as a whole. The batches are those of its whole runs, if it has any."""
    return [*_unused_network(scenario, most_gpus), *_growing_batch(set(global_batches))]


def _unused_network(scenario: Scenario, most_gpus: int) -> list[str]:
    """Someone who asks about two machines with `--gpus 1,2` would get an answer about one."""
    if scenario.cluster.nodes == 1 or resized(scenario.cluster, most_gpus).nodes > 1:
        return []
    return [
        "Every size fits in one node, so the workers never meet over the network. "
        "For machines with fewer GPUs each, set cluster.gpus_per_node."
    ]


def _growing_batch(batches: set[int]) -> list[str]:
    if len(batches) < 2:
        return []
    return [
        f"The global batch grows from {min(batches):,} to {max(batches):,}, so these runs see the same data "
        "but are not the same training. Give training.global_batch to hold it."
    ]
