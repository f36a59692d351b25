"""What fills the fullest GPU, against what it holds."""

import plotly.graph_objects as go

from simdist.analysis.predict import Prediction
from simdist.views.page import BLUE, GREEN, ORANGE, PURPLE, SKY, VERMILION
from simdist.views.prediction import memory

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


def memory_figure(prediction: Prediction) -> go.Figure:
    needed, capacity = prediction.memory_needed_bytes, prediction.memory_capacity_bytes
    sizes = prediction.memory_by_part | {"overhead": needed - prediction.memory_bytes}
    figure = go.Figure([_bar(*_PARTS[part], size) for part, size in sizes.items() if size > 0])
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


def _bar(name: str, colour: str, size_bytes: float) -> go.Bar:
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
