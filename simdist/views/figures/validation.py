"""Predicted against measured step times, as one HTML page."""

from itertools import cycle, product

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from simdist.studies.validate.validation import Validation
from simdist.views.page import COLOURS, label, page, styled, table_rows
from simdist.views.validation import other_scores

_SHAPES = ("circle", "square", "diamond", "triangle-up")


def validation_page(validation: Validation) -> str:
    """The page of `simdist validate --plot`: a point for each run, and the other scores."""
    caption = "A point on the dashed line is exact. No constant was fitted to the hollow points."
    below = f"<table>{table_rows(other_scores(validation))}</table>"
    return page("Predicted against measured", caption, _figure(validation), "validation", below)


def _figure(validation: Validation) -> go.Figure:
    """A panel for each mode."""
    runs = validation.runs.dropna(subset="error")
    errors = validation.by_mode().set_index("mode")["error"]
    titles = [f"{mode}: {error:.1%} typical error" for mode, error in errors.items()]
    plot = make_subplots(1, max(len(titles), 1), subplot_titles=titles, horizontal_spacing=0.06)
    styles = dict(zip(runs["source"].unique(), cycle(product(_SHAPES, COLOURS))))
    named: set[object] = set()
    for column, mode in enumerate(errors.index, 1):
        of_mode = runs[runs["mode"] == mode]
        ends = [of_mode["measured_s"].min() / 1.3, of_mode["measured_s"].max() * 1.3]
        exact = {"color": "#888", "dash": "dash", "width": 1}
        plot.add_scatter(x=ends, y=ends, mode="lines", line=exact, showlegend=False, row=1, col=column)
        for source, points in of_mode.groupby("source"):
            plot.add_trace(_points(points, *styles[source]).update(showlegend=source not in named), 1, column)
            named.add(source)
    plot.update_xaxes(type="log", title="measured step (s)", dtick=1)
    plot.update_yaxes(type="log", dtick=1)
    plot.update_yaxes(title="predicted step (s)", col=1)
    plot.update_annotations(font_size=14)
    return styled(plot, 560, margin={"r": 10, "t": 50, "b": None}, legend={"y": -0.22, "yanchor": None})


def _points(runs: pd.DataFrame, shape: str, colour: str) -> go.Scatter:
    name, symbol = label(runs["source"].iloc[0]), shape + "-open" * bool(runs["held_out"].iloc[0])
    return go.Scatter(
        x=runs["measured_s"],
        y=runs["predicted_s"],
        name=name,
        legendgroup=name,
        mode="markers",
        marker={"symbol": symbol, "color": colour, "size": 6, "opacity": 0.7},
        hovertext=[
            label(f"{row['where']} {row['name']}: {row['error']:+.0%}") for row in runs.to_dict("records")
        ],
        hoverinfo="text+name",
    )
