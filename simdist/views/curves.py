"""A scaling curve, or a comparison of many, for the terminal."""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from simdist.analysis.predict import Prediction
from simdist.analysis.scaling import Curve, Point, Skipped
from simdist.scenario.words import format_count, format_duration, format_number
from simdist.views.notes import notes
from simdist.views.prediction import memory, title
from simdist.views.terminal import Cell, Figures, labelled, text
from simdist.views.whole_run import runs_table

_SHORT_CAUSES = {
    "optimizer": "optim.",
    "gradient_sync": "sync",
    "model_traffic": "traffic",
    "unexplained": "unexpl.",
}
_SHARE_WORTH_A_COLUMN = 0.02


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
