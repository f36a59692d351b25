"""One job's whole run at several sizes, as cost against time."""

from collections.abc import Sequence

import plotly.graph_objects as go

from simdist.analysis.predict import Prediction
from simdist.analysis.whole_run import WholeRun
from simdist.views.figures.plan import log_axis, ring
from simdist.views.page import COLOURS
from simdist.views.whole_run import time_unit


def cost_figure(predictions: Sequence[Prediction], marked_gpus: int) -> go.Figure:
    """Takes predictions with a run. Without a price, the cost is in GPU-hours."""
    runs = [(one, one.run) for one in predictions if one.run]
    first = runs[0][1]
    kinds = [kind for kind in ("rented", "owned") if getattr(first, kind)] or ["gpu_hours"]
    unit, per_day = time_unit(run.days.expected for _, run in runs)
    figure = go.Figure()
    for kind, colour in zip(kinds, COLOURS, strict=False):
        figure.add_traces(_series(runs, kind, colour, per_day))
    own = next(run for one, run in runs if one.gpus == marked_gpus)
    figure.add_trace(
        ring([own.days.expected * per_day] * len(kinds), [getattr(own, kind).expected for kind in kinds])
    )
    money = f"cost of the run, {first.currency}" if first.currency else "cost of the run"
    costs = [value for _, run in runs for kind in kinds for value in getattr(run, kind)]
    return figure.update_layout(
        template="plotly_white",
        height=400,
        margin={"l": 70, "r": 20, "t": 40, "b": 50},
        legend={"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        xaxis=log_axis(unit, [value * per_day for _, run in runs for value in run.days], None),
        yaxis=log_axis("GPU-hours" if kinds == ["gpu_hours"] else money, costs, None),
    )


def _series(
    runs: Sequence[tuple[Prediction, WholeRun]], kind: str, colour: str, per_day: int
) -> list[go.Scatter]:
    strokes = go.Scatter(
        x=[time for _, run in runs for time in (*run.days.times(per_day)[1:], None)],
        y=[cost for _, run in runs for cost in (*getattr(run, kind)[1:], None)],
        mode="lines",
        line={"color": colour, "width": 2},
        opacity=0.35,
        hoverinfo="skip",
        showlegend=False,
    )
    points = go.Scatter(
        x=[run.days.expected * per_day for _, run in runs],
        y=[getattr(run, kind).expected for _, run in runs],
        name="predicted" if kind == "gpu_hours" else kind,
        mode="markers+text",
        marker={
            "color": colour,
            "size": 9,
            "symbol": ["circle-open" if one.is_too_large else "circle" for one, _ in runs],
        },
        text=[f"{one.gpus:,}\N{EM SPACE}" for one, _ in runs],
        textposition="middle left",
        textfont={"color": colour, "size": 11},
        cliponaxis=False,
        hoverinfo="x+y+name",
    )
    return [strokes, points]
