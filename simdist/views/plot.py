"""Scaling curves against ideal scaling, as one HTML page that needs no network."""

import math
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from itertools import cycle

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from simdist.analysis.scaling import Curve, Point
from simdist.scenario.units import format_duration, format_number
from simdist.views.notes import notes
from simdist.views.page import COLOURS, label, page, table_rows

# Earlier curves get larger marks, so that a curve stays visible under one that coincides with it.
_MARKS = (("circle", 12), ("square", 7), ("diamond", 8), ("triangle-up", 8), ("triangle-down", 8))


def plot_page(curves: Sequence[Curve], title: str) -> str:
    all_fit = all(point.prediction.fits for curve in curves for point in curve.points)
    if len(curves) == 1:
        verdicts = f"<p>{escape(curves[0].verdict)}</p>"
    else:
        verdicts = f"<table>{table_rows([(curve.label, curve.verdict) for curve in curves])}</table>"
    caption = "Predicted, not measured: 80% of real runs fall in the band. Both axes are logarithmic."
    hollow = "" if all_fit else " A hollow point does not fit in GPU memory."
    small_print = f'<table class="notes">{table_rows(notes(curves))}</table>'
    return page(title, caption + hollow, figure(curves), "scaling", verdicts + small_print)


def figure(curves: Sequence[Curve]) -> go.Figure:
    """A colour for each answer to a comparison's first question, and a panel for each of the rest."""
    panels: dict[str, list[Curve]] = defaultdict(list)
    for curve in curves:
        panels[", ".join(list(curve.choices.values())[1:])].append(curve)
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = math.ceil(len(panels) / columns)
    plot = make_subplots(
        rows,
        columns,
        shared_xaxes="all",
        shared_yaxes="all",
        subplot_titles=[label(name) for name in panels],
        horizontal_spacing=0.04,
        vertical_spacing=0.2 / rows,
    )
    for index, panel in enumerate(panels.values()):
        row, column = divmod(index, columns)
        plot.add_traces(_traces(panel), rows=row + 1, cols=column + 1)
    _name_each_series_once(plot)
    _style(plot, rows, sizes=sorted({point.gpus for curve in curves for point in curve.points}))
    return plot


def _traces(panel: Sequence[Curve]) -> list[go.Scatter]:
    points = [point for curve in panel for point in curve.points]
    lines = [_line(*styled) for styled in zip(panel, cycle(COLOURS), cycle(_MARKS))]
    bands = [_band(curve, line) for curve, line in zip(panel, lines, strict=True)]
    return [*bands, *lines, _ideal(points)] if points else lines


def _line(curve: Curve, colour: str, mark: tuple[str, int]) -> go.Scatter:
    shape, size = mark
    symbols = [shape if point.prediction.fits else f"{shape}-open" for point in curve.points]
    return go.Scatter(
        x=[point.gpus for point in curve.points],
        y=[point.prediction.samples_per_s for point in curve.points],
        name=label(next(iter(curve.choices.values()), "predicted")),
        mode="lines+markers",
        line={"color": colour},
        marker={"size": size, "symbol": symbols},
        hovertext=[_hover(point) for point in curve.points],
        hoverinfo="text+name",
    )


def _band(curve: Curve, line: go.Scatter) -> go.Scatter:
    rates = [point.prediction.samples_per_s_interval for point in curve.points]
    return go.Scatter(
        x=[*line.x, *line.x[::-1]],
        y=[low for low, _ in rates] + [high for _, high in rates[::-1]],
        name=line.name,
        mode="none",
        fill="toself",
        fillcolor=line.line.color,
        opacity=0.15,
        hoverinfo="skip",
    )


def _ideal(points: Sequence[Point]) -> go.Scatter:
    """Throughput in proportion to GPUs, from the fastest run of the smallest size."""
    start = min(points, key=lambda point: (point.gpus, -point.prediction.samples_per_s))
    sizes = [start.gpus, max(point.gpus for point in points)]
    return go.Scatter(
        x=sizes,
        y=[start.prediction.samples_per_s * gpus / start.gpus for gpus in sizes],
        name="ideal scaling",
        mode="lines",
        line={"color": "#888", "dash": "dash", "width": 1.5},
        hoverinfo="skip",
    )


def _hover(point: Point) -> str:
    prediction = point.prediction
    return (
        f"{point.gpus:,} GPUs: {format_number(prediction.samples_per_s)} samples/s<br>"
        f"{format_duration(prediction.step_s)} a step, {point.efficiency:.0%} efficiency<br>"
        f"largest loss: {prediction.bottleneck.replace('_', ' ')}"
    )


def _name_each_series_once(plot: go.Figure) -> None:
    named = set()
    for trace in plot.data:
        is_line = bool(trace.x) and not trace.fill
        trace.update(legendgroup=trace.name, showlegend=is_line and trace.name not in named)
        if is_line:
            named.add(trace.name)


def _style(plot: go.Figure, rows: int, sizes: Sequence[int]) -> None:
    ticks = [f"{gpus:,}" for gpus in sizes]
    plot.update_xaxes(type="log", tickvals=sizes, ticktext=ticks, showticklabels=True)
    plot.update_xaxes(title="GPUs", row=rows)
    plot.update_yaxes(type="log", tickformat=",~r", dtick="D2")
    plot.update_yaxes(title="samples/s", col=1)
    plot.update_annotations(font_size=14)
    plot.update_layout(
        template="plotly_white",
        height=200 + 300 * rows,
        margin={"l": 70, "r": 20, "t": 70, "b": 50},
        legend={"orientation": "h", "yref": "container", "y": 0.99, "yanchor": "top"},
    )
