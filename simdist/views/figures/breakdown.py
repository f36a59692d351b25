"""Stacked bars of where the step goes, and of what fills the fullest GPU."""

from collections.abc import Sequence

import plotly.graph_objects as go

from simdist.formatting import count_gpus, format_duration
from simdist.prediction.bottleneck import CAUSES
from simdist.prediction.predict import Prediction
from simdist.views.page import (
    BLUE,
    CAUSE_COLOURS,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    SKY,
    VERMILION,
    bars,
    row_axis,
    styled,
)
from simdist.views.prediction import memory

_LEAST_DRAWN, _LEAST_LABELLED = 0.002, 0.05  # of a step
_ROW_PIXELS = 32
_STACKED = {"barmode": "stack", "showlegend": True, "legend_traceorder": "normal", "margin_r": 25}

_GIB = 2**30
_PARTS = {
    "weights": ("weights", BLUE),
    "gradients": ("gradients", VERMILION),
    "optimizer": ("optimizer's state", GREEN),
    "activations": ("activations", SKY),
    "gathered": ("layers in transit", ORANGE),
    "logits": ("outputs", PURPLE),
    "overhead": ("software's own share", GREY),
}


def breakdown_figure(predictions: Prediction | Sequence[Prediction], names: Sequence[str] = ()) -> go.Figure:
    """A bar of shares for each step, called by its number of GPUs unless `names` are given."""
    rows = [predictions] if isinstance(predictions, Prediction) else list(predictions)
    titles = [
        f"{name}{' (does not fit)' * row.is_too_large}: {format_duration(row.step_s)}"
        for name, row in zip(names or [count_gpus(row.gpus) for row in rows], rows, strict=True)
    ]
    series = (_cause_bars(cause, rows) for cause in CAUSES)
    figure = go.Figure([one for one in series if max(one.x, default=0) >= _LEAST_DRAWN])
    xaxis = {"title": "share of the step", "tickformat": ".0%", "range": [0, 1]}
    height = 125 + _ROW_PIXELS * len(rows)
    return styled(figure, height, **_STACKED, bargap=0.25, xaxis=xaxis, yaxis=row_axis(titles))


def memory_figure(prediction: Prediction) -> go.Figure:
    """One bar of the fullest GPU's memory at its peak, in GiB, with a line at its capacity."""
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
    xaxis = {"title": "GiB on the fullest GPU", "range": [0, 1.03 * max(needed, capacity) / _GIB]}
    yaxis = {"visible": False, "range": [-0.55, 1]}
    return styled(figure, 200, **_STACKED, margin={"t": 55, "l": 20}, legend_y=1.05, xaxis=xaxis, yaxis=yaxis)


def _cause_bars(cause: str, rows: Sequence[Prediction]) -> go.Bar:
    name, shares = CAUSES[cause].activity, [row.breakdown_s[cause] / row.step_s for row in rows]
    return bars(
        name,
        CAUSE_COLOURS[cause],
        y=list(range(len(rows))),
        x=shares,
        text=[f"{share:.0%}" if share >= _LEAST_LABELLED else "" for share in shares],
        textposition="inside",
        insidetextanchor="middle",
        textangle=0,
        hovertext=[f"{name}: {format_duration(row.breakdown_s[cause])}" for row in rows],
    )


def _memory_bar(name: str, colour: str, size_bytes: float) -> go.Bar:
    words = f"{name}, {memory(size_bytes)}"
    return bars(words, colour, y=[0], x=[size_bytes / _GIB], hovertext=words)
