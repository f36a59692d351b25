"""Stacked bars of where the step goes, and of what fills the fullest GPU."""

from collections.abc import Sequence

import plotly.graph_objects as go

from simdist.formatting import count_gpus, format_duration
from simdist.prediction.predict import Prediction
from simdist.views.page import BLUE, GREEN, ORANGE, PURPLE, SKY, VERMILION, label
from simdist.views.prediction import memory

CAUSES = {
    "compute": ("computing", BLUE),
    "optimizer": ("updating the weights", GREEN),
    "host": ("waiting for the CPU", "#AAAAAA"),
    "input": ("waiting for data", PURPLE),
    "gradient_sync": ("exchanging gradients", VERMILION),
    "model_traffic": ("exchanging partial results", ORANGE),
    "bubble": ("idle in the pipeline", SKY),
    "straggler": ("waiting for the slowest GPU", "#555555"),
    "unexplained": ("unexplained", "#F0E442"),
}
_LEAST_DRAWN, _LEAST_LABELLED = 0.002, 0.05  # of a step
_ROW_PIXELS = 32

_GIB = 2**30
_PARTS = {
    "weights": ("weights", BLUE),
    "gradients": ("gradients", VERMILION),
    "optimizer": ("optimizer's state", GREEN),
    "activations": ("activations", SKY),
    "gathered": ("layers in transit", ORANGE),
    "logits": ("outputs", PURPLE),
    "overhead": ("software's own share", "#AAAAAA"),
}


def breakdown_figure(predictions: Prediction | Sequence[Prediction], names: Sequence[str] = ()) -> go.Figure:
    """In shares of each step. A bar is called by its number of GPUs, unless `names` are given."""
    rows = [predictions] if isinstance(predictions, Prediction) else list(predictions)
    titles = [
        f"{label(name)}{' (does not fit)' * row.is_too_large}: {format_duration(row.step_s)} "
        for name, row in zip(names or [count_gpus(row.gpus) for row in rows], rows, strict=True)
    ]
    bars = [_bar(cause, rows) for cause in CAUSES]
    return go.Figure([bar for bar in bars if max(bar.x, default=0) >= _LEAST_DRAWN]).update_layout(
        template="plotly_white",
        barmode="stack",
        bargap=0.25,
        height=125 + _ROW_PIXELS * len(rows),
        margin={"t": 60, "b": 50, "r": 25},
        showlegend=True,
        legend={"orientation": "h", "traceorder": "normal", "y": 1, "yanchor": "bottom"},
        xaxis={"title": "share of the step", "tickformat": ".0%", "range": [0, 1]},
        yaxis={
            "tickvals": list(range(len(rows))),
            "ticktext": titles,
            "range": [len(rows) - 0.5, -0.5],
            "showgrid": False,
            "zeroline": False,
            "automargin": True,
        },
    )


def _bar(cause: str, rows: Sequence[Prediction]) -> go.Bar:
    name, colour = CAUSES[cause]
    shares = [row.breakdown_s[cause] / row.step_s for row in rows]
    return go.Bar(
        name=name,
        orientation="h",
        y=list(range(len(rows))),
        x=shares,
        marker={"color": colour, "line_width": 0},
        text=[f"{share:.0%}" if share >= _LEAST_LABELLED else "" for share in shares],
        textposition="inside",
        insidetextanchor="middle",
        textangle=0,
        hovertext=[f"{name}: {format_duration(row.breakdown_s[cause])}" for row in rows],
        hoverinfo="text",
    )


def memory_figure(prediction: Prediction) -> go.Figure:
    needed, capacity = prediction.memory_needed_bytes, prediction.memory_capacity_bytes
    sizes = prediction.memory_by_part | {"overhead": needed - prediction.memory_bytes}
    figure = go.Figure([_memory_bar(*_PARTS[part], size) for part, size in sizes.items() if size > 0])
    figure.add_vline(capacity / _GIB, line={"color": "#222", "dash": "dash", "width": 1.5})
    figure.add_annotation(
        text=f" the GPU holds {memory(capacity)} ",
        x=capacity / _GIB,
        xanchor="right" if capacity > needed / 2 else "left",
        y=1,
        yref="paper",
        yanchor="top",
        showarrow=False,
    )
    return figure.update_layout(
        template="plotly_white",
        barmode="stack",
        height=200,
        margin={"t": 55, "b": 50, "l": 20, "r": 25},
        showlegend=True,
        legend={"orientation": "h", "traceorder": "normal", "y": 1.05, "yanchor": "bottom"},
        xaxis={"title": "GiB on the fullest GPU", "range": [0, 1.03 * max(needed, capacity) / _GIB]},
        yaxis={"visible": False, "range": [-0.55, 1]},
    )


def _memory_bar(name: str, colour: str, size_bytes: float) -> go.Bar:
    words = f"{name}, {memory(size_bytes)}"
    marker = {"color": colour, "line_width": 0}
    return go.Bar(
        name=words,
        orientation="h",
        y=[0],
        x=[size_bytes / _GIB],
        marker=marker,
        hovertext=words,
        hoverinfo="text",
    )
