"""Scaling curves, comparisons and sweeps, for the terminal."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from simdist.formatting import format_count, format_duration, format_number
from simdist.prediction.predict import DOES_NOT_FIT, Prediction
from simdist.prediction.whole_run import Figure
from simdist.studies.scaling import Curve, Point, Skipped
from simdist.views.prediction import cost_cell, memory, notes, ranged, runs_table, time_unit, title
from simdist.views.terminal import Cell, Figures, labelled, text

_SHORT_CAUSES = {
    "optimizer": "optim.",
    "gradient_sync": "sync",
    "model_traffic": "traffic",
    "unexplained": "unexpl.",
}
_SHARE_WORTH_A_COLUMN = 0.02

Row = Mapping[str, Any]
Columns = dict[str, Callable[[Row], str]]  # by header

_MOST_NOTES = 10


def curve_view(curve: Curve) -> list[RenderableType | None]:
    causes = _causes_worth_showing(curve.points)
    headers = ["GPUs", "step", "samples/s", "80% of runs", "speed-up", "effic.", "memory"]
    headers += [_SHORT_CAUSES.get(cause, cause) for cause in causes]
    return [
        text(title(curve.points[0].prediction), "bold"),
        Group(Figures(headers, [_row(size, causes) for size in curve.sizes]), *_legend([curve])),
        runs_table([curve]),
        text(curve.verdict, "bold"),
        _notes([curve]),
    ]


def comparison_view(curves: Sequence[Curve], name: str) -> list[RenderableType | None]:
    questions = list(curves[0].choices)
    headers = [*questions, *_size_headers(curves)]
    rows: list[list[Cell]] = [[*curve.choices.values(), *map(_throughput, curve.sizes)] for curve in curves]
    return [
        text(f"{name}: samples/s" + (" by number of GPUs" if len(curves[0].sizes) > 1 else ""), "bold"),
        Group(Figures(headers, rows, labels=len(questions)), _spread(curves), *_legend(curves)),
        runs_table(curves),
        _verdicts(curves),
        _notes(curves),
    ]


def _verdicts(curves: Sequence[Curve]) -> RenderableType:
    """Under a heading for each answer to the first question, which leaves the width to the sentences."""
    if len(curves[0].choices) == 1:
        return labelled([(curve.label, curve.verdict) for curve in curves], style="bold")
    rows = defaultdict(list)
    for curve in curves:
        heading, *others = curve.choices.values()
        rows[heading].append((f"  {', '.join(others)}", curve.verdict))
    return Group(*(Group(text(heading, "bold"), labelled(rows[heading], style="")) for heading in rows))


def _causes_worth_showing(points: Sequence[Point]) -> list[str]:
    def largest_share(cause: str) -> float:
        return max(point.prediction.breakdown_s[cause] / point.prediction.step_s for point in points)

    return [
        cause for cause in points[0].prediction.breakdown_s if largest_share(cause) >= _SHARE_WORTH_A_COLUMN
    ]


def _row(size: Point | Skipped, causes: Sequence[str]) -> list[Cell]:
    if isinstance(size, Skipped):
        return [f"{size.gpus:,}", "skipped"]
    prediction = size.prediction
    return [
        f"{size.gpus:,}",
        format_duration(prediction.step_s),
        format_number(prediction.samples_per_s),
        "–".join(map(format_count, prediction.samples_per_s_interval)),
        f"{format_number(size.speedup)}×",
        f"{size.efficiency:.0%}",
        _marked(">" * (prediction.fits is None) + memory(prediction.memory_needed_bytes), prediction),
        *(f"{prediction.breakdown_s[cause] / prediction.step_s:.0%}" for cause in causes),
    ]


def _size_headers(curves: Sequence[Curve]) -> list[str]:
    if len(curves[0].sizes) == 1:  # at the size as written, which an answer may change
        return ["samples/s"]
    return [f"{size.gpus:,}" for size in curves[0].sizes]


def _throughput(size: Point | Skipped) -> Text:
    if isinstance(size, Skipped):
        return text("-", "dim")
    return _marked(format_number(size.prediction.samples_per_s), size.prediction)


def _marked(figure: str, prediction: Prediction) -> Text:
    return text(f"*{figure}", "red") if prediction.is_too_large else text(figure)


def _spread(curves: Sequence[Curve]) -> Text:
    """A grid has no room for an interval beside each figure."""
    predictions = [point.prediction for curve in curves for point in curve.points]
    widths = [1 - prediction.step_s / prediction.step_s_high for prediction in predictions]
    return text(
        f"The 80% intervals reach {min(widths):.0%} to {max(widths):.0%} below these; --csv lists them.",
        "dim",
    )


def _legend(curves: Sequence[Curve]) -> list[Text]:
    all_fit = not any(point.prediction.is_too_large for curve in curves for point in curve.points)
    return [] if all_fit else [text("* does not fit in GPU memory", "red")]


def _notes(curves: Sequence[Curve]) -> RenderableType | None:
    rows = notes(curves)
    return labelled(rows) if rows else None


def sweep_view(rows: Sequence[Row]) -> list[RenderableType | None]:
    varied = list(takewhile(lambda column: column != "gpus", rows[0]))
    all_fit = all(row.get("fits") is not False for row in rows)
    legend = [] if all_fit else [text("* does not fit in GPU memory", "red")]
    step = _table(rows, varied, _step_columns("speedup" in rows[0]))
    return [Group(step, *legend), _runs(rows, varied), notes_view(rows)]


def notes_view(rows: Sequence[Row]) -> RenderableType | None:
    """Each reason and warning once, the commonest first."""
    reasons = Counter(("skipped", row["skipped"]) for row in rows if row["skipped"])
    warnings = Counter(
        ("warning", warning)
        for row in rows
        for column in ("warnings", "curve_warnings")
        for warning in (row.get(column) or "").split(" | ")
        if warning and not warning.startswith(DOES_NOT_FIT)
    )
    notes = [
        (kind, words if count == len(rows) else f"({count:,} of {len(rows):,}) {words}")
        for (kind, words), count in [*reasons.most_common(), *warnings.most_common()]
    ]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [("", f"The CSV has {len(notes) - _MOST_NOTES:,} more, each in its row.")]
    return labelled(notes) if notes else None


def _shown(label: object) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


def _table(rows: Sequence[Row], varied: Sequence[str], columns: Columns) -> Figures:
    def cells(row: Row) -> list[Cell]:
        figures = ["skipped"] if row["skipped"] else [spell(row) for spell in columns.values()]
        gpus = f"{row['gpus']:,}" if row["gpus"] else ""
        marked = text(f"*{gpus}", "red") if row.get("fits") is False else gpus
        return [*(_shown(row[column]) for column in varied), marked, *figures]

    return Figures([*varied, "GPUs", *columns], map(cells, rows), labels=len(varied))


def _step_columns(is_curve: bool) -> Columns:
    along_curves: Columns = {
        "speed-up": lambda row: f"{format_number(row['speedup'])}×",
        "effic.": lambda row: f"{row['efficiency']:.0%}",
    }
    return {
        "step": lambda row: format_duration(row["step_s"]),
        "samples/s": lambda row: format_number(row["samples_per_s"]),
        "80% of runs": _rate_interval,
        **(along_curves if is_curve else {}),
        "memory": lambda row: memory(row["memory_needed_bytes"]),
        "bottleneck": lambda row: row["bottleneck"].replace("_", " "),
    }


def _rate_interval(row: Row) -> str:
    samples = row["samples_per_s"] * row["step_s"]
    return "–".join(format_count(samples / row[edge]) for edge in ("step_s_high", "step_s_low"))


def _runs(rows: Sequence[Row], varied: Sequence[str]) -> RenderableType | None:
    runs = [row for row in rows if row.get("days")]
    if not runs:
        return None
    unit, per_day = time_unit(row["days"] for row in runs)
    columns: Columns = {
        unit: lambda row: ranged(_figure(row, "days").times(per_day), format_number),
        "GPU-hours": lambda row: ranged(_figure(row, "gpu_hours"), format_count),
        **{name: partial(_cost, name) for name in ("rented", "owned") if any(row[name] for row in runs)},
    }
    return Group(text("The whole run, with 80% intervals", "bold"), _table(runs, varied, columns))


def _figure(row: Row, name: str) -> Figure:
    return Figure(row[name], row[f"{name}_low"], row[f"{name}_high"])


def _cost(tenure: str, row: Row) -> str:
    return cost_cell(None if row[tenure] is None else _figure(row, tenure), row["currency"])
