"""`simdist.plot`: the figures of each kind of result."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from simdist.errors import refusal
from simdist.prediction.predict import Prediction
from simdist.studies.explain.explanation import Explanation
from simdist.studies.plan.plan import Plan
from simdist.studies.search.search import Search
from simdist.views.figures.breakdown import breakdown_figure
from simdist.views.figures.cost import plan_figure
from simdist.views.figures.curves import frame_figure
from simdist.views.figures.memory import memory_figure, memory_timeline_figure
from simdist.views.figures.timeline import timeline_figure
from simdist.views.search import place_name


def _layouts_figure(search: Search) -> go.Figure:
    rows = search.rows() or {"1": search.winner}  # without rows, asking for the winner says why there is none
    names = [
        f"layout {place}" if place.isdecimal() else place_name(place, one) for place, one in rows.items()
    ]
    return breakdown_figure([one.prediction for one in rows.values()], names)


def _cost_figure(plan: Plan) -> go.Figure:
    if not plan.options:
        raise refusal("plot", " ".join(plan.summary))
    return plan_figure(plan)


def _of_memory(prediction_of: Callable[[Any], Prediction]) -> dict[str, Callable[[Any], go.Figure]]:
    return {
        "memory": lambda result: memory_figure(prediction_of(result)),
        "memory-timeline": lambda result: memory_timeline_figure(prediction_of(result)),
    }


_FIGURES: dict[type, dict[str, Callable[[Any], go.Figure]]] = {
    pd.DataFrame: {"throughput": frame_figure},
    Prediction: {"breakdown": breakdown_figure, **_of_memory(lambda result: result)},
    Explanation: {
        "timeline": lambda result: timeline_figure(result.timeline),
        "breakdown": lambda result: breakdown_figure(result.prediction),
        **_of_memory(lambda result: result.prediction),
    },
    Search: {"breakdown": _layouts_figure, **_of_memory(lambda result: result.winner.prediction)},
    Plan: {"cost": _cost_figure},
}


def plot(
    result: pd.DataFrame | Prediction | Explanation | Search | Plan, kind: str | None = None
) -> go.Figure:
    """A plotly figure of a result. Its first kind is the default.

    From `scaling_curve` or `sweep`: throughput. From `predict` or `search`: breakdown, memory,
    memory-timeline. From `explain`: timeline, and those three. From `plan`: cost.
    """
    name = type(result).__name__
    figures = next((_FIGURES[known] for known in _FIGURES if isinstance(result, known)), None)
    if figures is None:
        raise refusal(
            "plot", f"expected what predict, scaling_curve, sweep, explain, search or plan gave, not a {name}"
        )
    if kind not in (None, *figures):
        raise refusal("plot", f"this {name} has no {kind!r} figure; choose from {', '.join(figures)}")
    return figures[kind or next(iter(figures))](result)
