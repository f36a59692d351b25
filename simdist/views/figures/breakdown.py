"""Stacked bars of where the step goes."""

from collections.abc import Sequence

import plotly.graph_objects as go

from simdist.formatting import count_gpus, format_duration
from simdist.prediction.bottleneck import CAUSES
from simdist.prediction.predict import Prediction
from simdist.views.page import CAUSE_COLOURS, bars, row_axis, styled

_LEAST_DRAWN, _LEAST_LABELLED = 0.002, 0.05  # of a step
_ROW_PIXELS = 32
STACKED = {"barmode": "stack", "showlegend": True, "legend_traceorder": "normal", "margin_r": 25}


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
    return styled(figure, height, **STACKED, bargap=0.25, xaxis=xaxis, yaxis=row_axis(titles))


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
