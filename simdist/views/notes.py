"""The small print of a set of curves: each remark once, with the runs that it applies to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import TypeVar

from simdist.analysis.predict import DOES_NOT_FIT, Prediction
from simdist.analysis.scaling import Curve, Point, Skipped
from simdist.scenario.words import count_gpus

Run = tuple[Curve, Point | Skipped]
S = TypeVar("S", Point, Skipped)


def notes(curves: Sequence[Curve]) -> list[tuple[str, str]]:
    """Pairs of a kind (skipped, baselines, assumed or warning) and a remark."""
    skipped = [(curve, size) for curve in curves for size in curve.skipped]
    points = [(curve, point) for curve in curves for point in curve.points]
    reasons = _gather(skipped, lambda size: [size.reason])
    warnings = _gather(points, lambda point: unseen_warnings(point.prediction))
    findings = {factor.meaning: None for _, point in points for factor in point.prediction.factors.values()}

    everything: list[Run] = [*skipped, *points]
    return [
        *(("skipped", _scope(runs, everything) + reason) for reason, runs in reasons.items()),
        *(("baselines", finding) for finding in findings),
        *(("assumed", assumptions) for assumptions in _assumptions(curves, points)),
        *(("warning", _scope(runs, points) + warning) for warning, runs in warnings.items()),
    ]


def unseen_warnings(prediction: Prediction) -> list[str]:
    """Every view shows what does not fit in its own way."""
    return [warning for warning in prediction.warnings if not warning.startswith(DOES_NOT_FIT)]


def _assumptions(curves: Sequence[Curve], points: Sequence[Run]) -> list[str]:
    """By curve and not by size: that a single node needs no network goes without saying."""
    gathered: dict[str, list[Run]] = defaultdict(list)
    for curve in curves:
        assumed = [point.prediction.assumed for point in curve.points]
        for key in dict.fromkeys(chain(*assumed)):
            values = dict.fromkeys(at_size[key] for at_size in assumed if key in at_size)
            gathered[f"{key}: {', then '.join(values)}"] += [(curve, point) for point in curve.points]
    by_scope = defaultdict(list)
    for assumption, runs in gathered.items():
        by_scope[_scope(runs, points)].append(assumption)
    return [scope + "; ".join(together) for scope, together in by_scope.items()]


def _gather(runs: Iterable[tuple[Curve, S]], remarks: Callable[[S], Iterable[str]]) -> dict[str, list[Run]]:
    gathered: dict[str, list[Run]] = defaultdict(list)
    for curve, size in runs:
        for remark in remarks(size):
            gathered[remark].append((curve, size))
    return gathered


def _scope(runs: Sequence[Run], among: Sequence[Run]) -> str:
    """The answers and sizes that narrow `among` down to `runs`, such as `(pipeline, on 1, 2 GPUs) `."""
    parts = []
    for question in runs[0][0].choices:
        answers = dict.fromkeys(curve.choices[question] for curve, _ in runs)
        narrowed = [(curve, size) for curve, size in among if curve.choices[question] in answers]
        if len(narrowed) < len(among):
            parts.append(" or ".join(answers))
        among = narrowed
    sizes = sorted({size.gpus for _, size in runs if size.gpus})
    if sizes and any(size.gpus not in sizes for _, size in among):
        parts.append("on " + ", ".join([*(f"{gpus:,}" for gpus in sizes[:-1]), count_gpus(sizes[-1])]))
    return f"({', '.join(parts)}) " if parts else ""
