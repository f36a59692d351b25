"""Predicted against measured step times and memory, as one HTML page."""

import math
from collections.abc import Iterator
from itertools import cycle, product
from typing import NamedTuple

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from simdist.studies.validate.validation import Validation
from simdist.views.page import COLOURS, label, page, styled, table_rows
from simdist.views.validation import other_scores

_SHAPES = ("circle", "square", "diamond", "triangle-up", "triangle-down", "star", "hexagon", "cross")
_MOST_COLUMNS = 3
_PANEL_HEIGHT, _LEGEND_HEIGHT = 360, 220


class _Panel(NamedTuple):
    title: str
    quantity: str
    runs: pd.DataFrame  # with the columns `measured` and `predicted`


def validation_page(validation: Validation) -> str:
    """The page of `simdist validate --plot`: a point for each run, and the other scores."""
    caption = "A point on the dashed line is exact."
    (_, *tables), *scores = other_scores(validation)
    rows = [
        (name, ", ".join(f"{one} on {table}" for table, one in zip(tables, row, strict=True) if one != "-"))
        for name, *row in scores
    ]
    below = f"<table>{table_rows(rows)}</table>"
    return page("Predicted against measured", caption, validation_figure(validation), "validation", below)


def _panels(validation: Validation) -> Iterator[_Panel]:
    """Step time in each mode of each table, and then each table's memory."""
    tables = validation.tables()
    for name, table in tables.items():
        for mode, error in table.by_mode()[["mode", "error"]].itertuples(index=False):
            runs = table.runs[table.runs["mode"] == mode]
            runs = runs.assign(measured=runs["measured_s"], predicted=runs["predicted_s"])
            yield _Panel(f"{label(name)}<br>{mode}: {error:.1%} typical error", "step (s)", runs)
    for name, table in tables.items():
        if (error := table.scores()["memory"]) is not None:
            runs = table.runs.query("mode == 'blind'")
            gib = runs["memory_bytes"] / 2**30
            runs = runs.assign(measured=gib / (1 + runs["memory_error"]), predicted=gib)
            yield _Panel(f"{label(name)}<br>memory: {error:.1%} typical error", "memory (GiB)", runs)


def validation_figure(validation: Validation) -> go.Figure:
    """A panel for step time in each mode of each table, and one for each table's memory."""
    panels = list(_panels(validation))
    columns, rows = min(len(panels), _MOST_COLUMNS) or 1, math.ceil(len(panels) / _MOST_COLUMNS) or 1
    titles = [panel.title for panel in panels]
    plot = make_subplots(
        rows, columns, subplot_titles=titles, horizontal_spacing=0.08, vertical_spacing=0.36 / rows
    )
    styles = dict(zip(validation.runs["source"].unique(), cycle(product(_SHAPES, COLOURS))))
    named: set[object] = set()
    for index, panel in enumerate(panels):
        at = {"row": index // columns + 1, "col": index % columns + 1}
        runs = panel.runs.dropna(subset=["measured", "predicted"])
        ends = [runs["measured"].min() / 1.3, runs["measured"].max() * 1.3]
        exact = {"color": "#888", "dash": "dash", "width": 1}
        plot.add_scatter(x=ends, y=ends, mode="lines", line=exact, showlegend=False, **at)
        for source, points in runs.groupby("source"):
            plot.add_trace(_points(points, *styles[source]).update(showlegend=source not in named), **at)
            named.add(source)
        ticks = 1 if ends[1] > 100 * ends[0] else "D2"  # at powers of ten, or also at 2 and 5 times them
        axis = {"type": "log", "dtick": ticks, "tickformat": "~g", "title_standoff": 4}
        plot.update_xaxes(title_text=f"measured {panel.quantity}", **axis, **at)
        plot.update_yaxes(title_text=f"predicted {panel.quantity}", **axis, **at)
    plot.update_annotations(font_size=14)
    legend = {"y": -0.22 / rows, "yanchor": None}
    height = rows * _PANEL_HEIGHT + _LEGEND_HEIGHT
    return styled(plot, height, margin={"r": 10, "t": 60, "b": None}, legend=legend)


def _points(runs: pd.DataFrame, shape: str, colour: str) -> go.Scatter:
    name = label(runs["source"].iloc[0])
    return go.Scatter(
        x=runs["measured"],
        y=runs["predicted"],
        name=name,
        legendgroup=name,
        mode="markers",
        marker={"symbol": shape, "color": colour, "size": 6, "opacity": 0.7},
        hovertext=[
            label(f"{row['where']} {row['name']}: {row['predicted'] / row['measured'] - 1:+.0%}")
            for row in runs.to_dict("records")
        ],
        hoverinfo="text+name",
    )
