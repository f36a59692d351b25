"""Scaling curves and sweeps, against ideal scaling."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from simdist.errors import refusal
from simdist.formatting import count_gpus, format_duration, format_number, spaced
from simdist.studies.grid import GPUS
from simdist.studies.scaling import Curve
from simdist.views.curves import Row, curve_notes, varied_columns
from simdist.views.page import COLOURS, label, page, styled, table_rows
from simdist.views.quantities import row_rate

if TYPE_CHECKING:
    import pandas as pd

# Earlier curves get larger marks, so that a curve stays visible under one that coincides with it.
_MARKS = (("circle", 12), ("square", 7), ("diamond", 8), ("triangle-up", 8), ("triangle-down", 8))
_MOST_PANELS = 12
_NEEDED = (GPUS, "samples_per_s", "step_s", "step_s_low", "step_s_high", "fits", "bottleneck")

_Mark = tuple[str, int]  # a shape and a size


class _Line(NamedTuple):
    names: Sequence[str]  # the first picks its colour, and the rest its panel
    rows: Sequence[Row]  # of the points that work


def plot_page(curves: Sequence[Curve], title: str) -> str:
    """The page of `simdist predict --plot`: the curves, their verdicts and their notes."""
    all_fit = not any(point.prediction.is_too_large for curve in curves for point in curve.points)
    if len(curves) == 1:
        verdicts = f"<p>{escape(curves[0].verdict)}</p>"
    else:
        verdicts = f"<table>{table_rows([(curve.label, curve.verdict) for curve in curves])}</table>"
    caption = "Predicted, not measured: 80% of real runs fall in the band. Both axes are logarithmic."
    hollow = "" if all_fit else " A hollow point does not fit in memory."
    small_print = f'<table class="notes">{table_rows(curve_notes(curves))}</table>'
    return page(title, caption + hollow, curves_figure(curves), "scaling", verdicts + small_print)


def curves_figure(curves: Sequence[Curve]) -> go.Figure:
    """Throughput against GPUs, with a colour for each answer to a first question and panels for the rest."""
    lines = [_Line([*curve.choices.values()], [point.to_row() for point in curve.points]) for curve in curves]
    return _lines_figure(lines, "gpus", sorted({point.gpus for curve in curves for point in curve.points}))


def frame_figure(frame: "pd.DataFrame") -> go.Figure:
    """Throughput from a curve's or a sweep's rows. Raises `ScenarioError` if they cannot be drawn.

    Along the axis goes the size if it varies, or else the last column that was varied.
    """
    working = _working_rows(frame)
    varied = varied_columns(frame.columns)
    is_curve = "speedup" in frame and frame[GPUS].nunique() > 1
    along = GPUS if is_curve or not varied else varied.pop()
    if frame.duplicated([*varied, along]).any():
        raise refusal(
            "plot", f"several rows are of one point; put a column that tells them apart before {GPUS}"
        )
    rows: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in working:
        rows[tuple(_named(key, row[key]) for key in varied)].append(row)
    if (panels := len({names[1:] for names in rows})) > _MOST_PANELS:
        raise refusal(
            "plot", f"that would be {panels:,} panels, and {_MOST_PANELS} fit; select some rows first"
        )
    lines = [_Line(names, of_line) for names, of_line in rows.items()]
    return _lines_figure(lines, along, list(dict.fromkeys(frame[along])))


def _lines_figure(lines: Sequence[_Line], along: str, ticks: Sequence[Any]) -> go.Figure:
    """Throughput against the column `along`. Unless that is `gpus`, its `ticks` are evenly spaced."""
    panels: dict[str, list[_Line]] = defaultdict(list)
    for line in lines:
        panels[", ".join(line.names[1:])].append(line)
    styles = dict(zip(dict.fromkeys(map(_name, lines)), zip(cycle(COLOURS), cycle(_MARKS)), strict=False))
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
        plot.add_traces(_traces(panel, along, styles), rows=row + 1, cols=column + 1)
    _name_each_series_once(plot)
    _style(plot, rows, along, ticks)
    return plot


def _name(line: _Line) -> str:
    return next(iter(line.names), "predicted")


def _traces(panel: Sequence[_Line], along: str, styles: Mapping[str, tuple[str, _Mark]]) -> list[go.Scatter]:
    rows = [row for line in panel for row in line.rows]
    drawn = [_line(line, along, *styles[_name(line)]) for line in panel]
    bands = [_band(line.rows, trace) for line, trace in zip(panel, drawn, strict=True)]
    return [*bands, *drawn, *([_ideal(rows)] if rows and along == "gpus" else [])]


def _line(line: _Line, along: str, colour: str, mark: _Mark) -> go.Scatter:
    shape, size = mark
    return go.Scatter(
        x=[row[along] if along == "gpus" else label(str(row[along])) for row in line.rows],
        y=[row["samples_per_s"] for row in line.rows],
        name=label(_name(line)),
        mode="lines+markers",
        line={"color": colour},
        marker={"size": size, "symbol": [shape + "-open" * (row["fits"] is False) for row in line.rows]},
        hovertext=[_hover(row) for row in line.rows],
        hoverinfo="text+name",
    )


def _band(rows: Sequence[Row], line: go.Scatter) -> go.Scatter:
    rates = [row_rate(row) for row in rows]
    return go.Scatter(
        x=[*line.x, *line.x[::-1]],
        y=[rate.low for rate in rates] + [rate.high for rate in reversed(rates)],
        name=line.name,
        mode="none",
        fill="toself",
        fillcolor=line.line.color,
        opacity=0.15,
        hoverinfo="skip",
    )


def _ideal(rows: Sequence[Row]) -> go.Scatter:
    """Throughput in proportion to GPUs, from the fastest run of the smallest size."""
    start = min(rows, key=lambda row: (row["gpus"], -row["samples_per_s"]))
    sizes = [start["gpus"], max(row["gpus"] for row in rows)]
    return go.Scatter(
        x=sizes,
        y=[start["samples_per_s"] * gpus / start["gpus"] for gpus in sizes],
        name="ideal scaling",
        mode="lines",
        line={"color": "#888", "dash": "dash", "width": 1.5},
        hoverinfo="skip",
    )


def _hover(row: Row) -> str:
    efficiency = f", {row['efficiency']:.0%} efficiency" if "efficiency" in row else ""
    return (
        f"{count_gpus(int(row['gpus']))}: {format_number(row['samples_per_s'])} samples/s<br>"
        f"{format_duration(row['step_s'])} a step{efficiency}<br>"
        f"largest loss: {spaced(row['bottleneck'])}"
    )


def _name_each_series_once(plot: go.Figure) -> None:
    named = set()
    for trace in plot.data:
        is_line = bool(trace.x) and not trace.fill
        trace.update(legendgroup=trace.name, showlegend=is_line and trace.name not in named)
        if is_line:
            named.add(trace.name)


def _style(plot: go.Figure, rows: int, along: str, ticks: Sequence[Any]) -> None:
    if along == "gpus":
        plot.update_xaxes(type="log", tickvals=ticks, ticktext=[f"{gpus:,}" for gpus in ticks])
        plot.update_yaxes(type="log", tickformat=",~r", dtick="D2")
    else:
        plot.update_xaxes(type="category", categoryarray=[label(str(tick)) for tick in ticks])
        plot.update_yaxes(rangemode="tozero", tickformat=",~r")
    plot.update_xaxes(showticklabels=True)
    plot.update_xaxes(title="GPUs" if along == "gpus" else label(along), row=rows)
    plot.update_yaxes(title="samples/s", col=1)
    plot.update_annotations(font_size=14)
    legend = {"yref": "container", "y": 0.99, "yanchor": "top"}
    styled(plot, 200 + 300 * rows, margin={"l": 70, "t": 70}, legend=legend)


def _working_rows(frame: "pd.DataFrame") -> list[dict[Any, Any]]:
    if "skipped" in frame and len(frame) and frame["skipped"].notna().all():
        raise refusal("plot", f"no point works: {frame['skipped'].iloc[0]}")
    if missing := [column for column in _NEEDED if column not in frame]:
        raise refusal(
            "plot", f"expected a frame from scaling_curve or sweep; this one lacks {', '.join(missing)}"
        )
    if frame.empty:
        raise refusal("plot", "the frame has no rows")
    return frame.dropna(subset="step_s").to_dict("records")


def _named(key: str, value: object) -> str:
    """A word speaks for itself, but a number does not."""
    return value if isinstance(value, str) else f"{key} = {str(value).lower()}"
