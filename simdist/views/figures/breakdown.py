"""Where the step goes, as a bar for each prediction."""

from collections.abc import Sequence

import plotly.graph_objects as go

from simdist.analysis.predict import Prediction
from simdist.scenario.words import count_gpus, format_duration
from simdist.views.page import BLUE, GREEN, ORANGE, PURPLE, SKY, VERMILION, label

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
