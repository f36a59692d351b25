"""Scaling curves and sweeps, against ideal scaling."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle, takewhile
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from simdist.errors import refusal
from simdist.formatting import count_gpus, format_duration, format_number
from simdist.studies.grid import GPUS
from simdist.studies.scaling import Curve
from simdist.views.page import COLOURS, label, page, table_rows
from simdist.views.prediction import notes

# Earlier curves get larger marks, so that a curve stays visible under one that coincides with it.
_MARKS = (("circle", 12), ("square", 7), ("diamond", 8), ("triangle-up", 8), ("triangle-down", 8))

Mark = tuple[str, int]
Row = Mapping[str, Any]  # of `predict --csv`


MOST_PANELS = 12
_NEEDED = (GPUS, "samples_per_s", "step_s", "step_s_low", "step_s_high", "fits", "bottleneck")


class Line(NamedTuple):
    names: Sequence[str]  # the first picks its colour, and the rest its panel
    rows: Sequence[Row]  # of the points that work


def plot_page(curves: Sequence[Curve], title: str) -> str:
    all_fit = not any(point.prediction.is_too_large for curve in curves for point in curve.points)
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
    lines = [Line([*curve.choices.values()], [point.to_row() for point in curve.points]) for curve in curves]
    return lines_figure(lines, "gpus", sorted({point.gpus for curve in curves for point in curve.points}))


def lines_figure(lines: Sequence[Line], along: str, ticks: Sequence[Any]) -> go.Figure:
    """Throughput against the column `along`. Unless that is `gpus`, its `ticks` are evenly spaced."""
    panels: dict[str, list[Line]] = defaultdict(list)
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


def _name(line: Line) -> str:
    return next(iter(line.names), "predicted")


def _traces(panel: Sequence[Line], along: str, styles: Mapping[str, tuple[str, Mark]]) -> list[go.Scatter]:
    rows = [row for line in panel for row in line.rows]
    drawn = [_line(line, along, *styles[_name(line)]) for line in panel]
    bands = [_band(line.rows, own) for line, own in zip(panel, drawn, strict=True)]
    return [*bands, *drawn, *([_ideal(rows)] if rows and along == "gpus" else [])]


def _line(line: Line, along: str, colour: str, mark: Mark) -> go.Scatter:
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
    def rates(step: str) -> list[float]:
        return [row["samples_per_s"] * row["step_s"] / row[step] for row in rows]

    return go.Scatter(
        x=[*line.x, *line.x[::-1]],
        y=rates("step_s_high") + rates("step_s_low")[::-1],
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
        f"largest loss: {row['bottleneck'].replace('_', ' ')}"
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
    plot.update_layout(
        template="plotly_white",
        height=200 + 300 * rows,
        margin={"l": 70, "r": 20, "t": 70, "b": 50},
        legend={"orientation": "h", "yref": "container", "y": 0.99, "yanchor": "top"},
    )


def frame_figure(frame: pd.DataFrame) -> go.Figure:
    """The columns before `gpus` were varied. Along the axis goes the size if it varies, or else the last."""
    working = _working_rows(frame)
    varied = list(takewhile(lambda column: column != GPUS, frame.columns))
    is_curve = "speedup" in frame and frame[GPUS].nunique() > 1
    along = GPUS if is_curve or not varied else varied.pop()
    if frame.duplicated([*varied, along]).any():
        raise refusal(
            "plot", f"several rows are of one point; put a column that tells them apart before {GPUS}"
        )
    rows: dict[tuple[str, ...], list[Mapping[str, Any]]] = defaultdict(list)
    for row in working:
        rows[tuple(_named(key, row[key]) for key in varied)].append(row)
    if (panels := len({names[1:] for names in rows})) > MOST_PANELS:
        raise refusal(
            "plot", f"that would be {panels:,} panels, and {MOST_PANELS} fit; select some rows first"
        )
    lines = [Line(names, own) for names, own in rows.items()]
    return lines_figure(lines, along, list(dict.fromkeys(frame[along])))


def _working_rows(frame: pd.DataFrame) -> list[dict[Any, Any]]:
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
