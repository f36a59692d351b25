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

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# Earlier curves get larger marks, so that a curve stays visible under one that coincides with it.
_MARKS = (("circle", 12), ("square", 7), ("diamond", 8), ("triangle-up", 8), ("triangle-down", 8))
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }}
h1 {{ font-size: 1.4rem; margin: 0 }}
th {{ text-align: left; vertical-align: top; padding-right: 1rem; white-space: nowrap }}
small, .notes {{ color: #555; font-size: 13px }}
table {{ margin: 1rem 0 }}
</style>
<h1>{title}</h1>
<small>Predicted, not measured. Both axes are logarithmic.{hollow}</small>
{plot}
{verdicts}
<table class="notes">{notes}</table>
</html>
"""


def plot_page(curves: Sequence[Curve], title: str) -> str:
    all_fit = all(point.prediction.fits for curve in curves for point in curve.points)
    plot = figure(curves).to_html(
        full_html=False, include_plotlyjs=True, div_id="scaling", config={"displaylogo": False}
    )
    if len(curves) == 1:
        verdicts = f"<p>{escape(curves[0].verdict)}</p>"
    else:
        verdicts = f"<table>{_table_rows([(curve.label, curve.verdict) for curve in curves])}</table>"
    return _PAGE.format(
        title=escape(title),
        hollow="" if all_fit else " A hollow point does not fit in GPU memory.",
        plot=plot,
        verdicts=verdicts,
        notes=_table_rows(notes(curves)),
    )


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
        subplot_titles=[_label(name) for name in panels],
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
    lines = [_line(*styled) for styled in zip(panel, cycle(_COLOURS), cycle(_MARKS))]
    return [*lines, _ideal(points)] if points else lines


def _line(curve: Curve, colour: str, mark: tuple[str, int]) -> go.Scatter:
    shape, size = mark
    symbols = [shape if point.prediction.fits else f"{shape}-open" for point in curve.points]
    return go.Scatter(
        x=[point.gpus for point in curve.points],
        y=[point.prediction.samples_per_s for point in curve.points],
        name=_label(next(iter(curve.choices.values()), "predicted")),
        mode="lines+markers",
        line={"color": colour},
        marker={"size": size, "symbol": symbols},
        hovertext=[_hover(point) for point in curve.points],
        hoverinfo="text+name",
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
        trace.update(legendgroup=trace.name, showlegend=bool(trace.x) and trace.name not in named)
        if trace.x:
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


def _label(words: str) -> str:
    # Plotly reads a subset of HTML in every label, but knows no entity for quotes.
    return escape(words, quote=False)


def _table_rows(rows: Sequence[tuple[str, str]]) -> str:
    return "".join(f"<tr><th>{escape(label)}<td>{escape(words)}" for label, words in rows)
