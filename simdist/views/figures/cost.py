"""Cost against time: of a plan's options, or of one job at several sizes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from itertools import chain, cycle
from typing import Any, NamedTuple

import plotly.graph_objects as go

from simdist.formatting import format_count, format_days, format_number
from simdist.prediction.predict import Prediction
from simdist.prediction.whole_run import Figure, format_money
from simdist.studies.plan.options import Option
from simdist.studies.plan.plan import Plan
from simdist.studies.plan.summary import up_front
from simdist.views.narrow import on_a_phone
from simdist.views.page import COLOURS, label, page, styled, table_rows
from simdist.views.plan import layouts, plan_notes
from simdist.views.quantities import priced, time_unit

_SYMBOLS = {"rented": "circle", "owned": "square"}
_LIMIT = {"color": "#444", "dash": "dash", "width": 1.2}
_COST = "cost of the run"
_PADDING = 0.06  # of an axis, on each side


class _Dot(NamedTuple):
    gpus: int
    time: Figure  # in the unit of the axis
    cost: Figure
    symbol: str


def plan_page(plan: Plan) -> str:
    """The page of `simdist plan --plot`: the figure, the summary, the layouts and the notes."""
    caption = (
        "Predicted, not measured: 80% of real runs fall along each option's stroke, since a slower run is a "
        "dearer one. Numbers are GPUs. Both axes are logarithmic."
    )
    answer, *rest = plan.summary
    below = f"<p><b>{escape(answer)}</b> {escape(' '.join(rest))}</p>"
    below += f'<table class="notes">{table_rows(layouts(plan))}</table>'
    below += f'<table class="notes">{table_rows(plan_notes(plan))}</table>'
    return page(plan.name or "Cost against time", caption, plan_figure(plan), "plan", below)


def plan_figure(plan: Plan) -> go.Figure:
    """A colour for each machine and network; the front, the intervals, the deadline and the budget."""
    series: dict[tuple[str, str], list[Option]] = defaultdict(list)
    for option in plan.options:
        series[option.hardware, option.tenure].append(option)
    colours = dict(zip(dict.fromkeys(hardware for hardware, _ in series), cycle(COLOURS)))
    unit, per_day = time_unit(option.days.expected for option in plan.options)

    def dots(options: Sequence[Option]) -> list[_Dot]:
        return [_Dot(one.gpus, one.days.times(per_day), one.cost, _symbol(plan, one)) for one in options]

    steps = {"color": "#bbb", "width": 3, "shape": "vh"}  # nothing between two options can be had
    front = go.Scatter(**_at(dots(plan.front)), name="the front", mode="lines", line=steps, hoverinfo="skip")
    plot = go.Figure([front])
    for (hardware, tenure), options in series.items():
        name = label(f"{hardware}, {tenure}")
        strokes, points = _series(dots(options), name, colours[hardware])
        points.update(hovertext=[_hover(option) for option in options], hoverinfo="text")
        plot.add_traces([strokes.update(legendgroup=name), points.update(legendgroup=name)])
    if plan.recommended:
        plot.add_trace(ring(**_at(dots([plan.recommended])), name="recommended"))
    _draw_limits(plot, plan, per_day)
    xaxis = _log_axis(unit, [dot.time for dot in dots(plan.options)], (plan.deadline_days or 0) * per_day)
    yaxis = _log_axis(priced(_COST, plan.currency), [option.cost for option in plan.options], plan.budget)
    return styled(plot, 560, margin_l=70, legend_y=1.02, **_axes(xaxis, yaxis))


def cost_figure(predictions: Sequence[Prediction], marked_gpus: int) -> go.Figure:
    """The runs of one job at several sizes, with a ring round one. Without a price, cost is in GPU-hours."""
    runs = [(one, one.run) for one in predictions if one.run]
    first = runs[0][1]
    tenures = [tenure for tenure in _SYMBOLS if getattr(first, tenure)]
    unit, per_day = time_unit(run.days.expected for _, run in runs)
    plot, drawn = go.Figure(), []
    for kind, colour in zip(tenures or ["gpu_hours"], COLOURS, strict=False):
        dots = [
            _Dot(one.gpus, run.days.times(per_day), getattr(run, kind), "circle" + "-open" * one.is_too_large)
            for one, run in runs
        ]
        strokes, points = _series(dots, kind if tenures else "predicted", colour)
        plot.add_traces([strokes, points.update(cliponaxis=False, hoverinfo="x+y+name")])
        drawn += dots
    plot.add_trace(ring(**_at([dot for dot in drawn if dot.gpus == marked_gpus])))
    xaxis = _log_axis(unit, [dot.time for dot in drawn])
    yaxis = _log_axis(priced(_COST, first.currency) if tenures else "GPU-hours", [dot.cost for dot in drawn])
    return styled(plot, 400, margin={"l": 70, "t": 40}, legend_y=1.02, **_axes(xaxis, yaxis))


def ring(x: Sequence[float], y: Sequence[float], name: str = "this job") -> go.Scatter:
    """A black ring round each point, to mark the one that the text is about."""
    marker = {"symbol": "circle-open", "size": 22, "color": "black", "line": {"width": 2}}
    return go.Scatter(x=x, y=y, name=name, mode="markers", marker=marker, hoverinfo="skip")


def _at(dots: Sequence[_Dot]) -> dict[str, Any]:
    return {"x": [dot.time.expected for dot in dots], "y": [dot.cost.expected for dot in dots]}


def _series(dots: Sequence[_Dot], name: str, colour: str) -> list[go.Scatter]:
    """Strokes along the intervals, and on them the dots, with their GPUs to the left, clear of a ring."""
    strokes = go.Scatter(
        x=[time for dot in dots for time in (dot.time.low, dot.time.high, None)],
        y=[cost for dot in dots for cost in (dot.cost.low, dot.cost.high, None)],
        mode="lines",
        line={"color": colour, "width": 2},
        opacity=0.35,
        hoverinfo="skip",
        showlegend=False,
    )
    points = go.Scatter(
        **_at(dots),
        name=name,
        mode="markers+text",
        marker={"color": colour, "size": 9, "symbol": [dot.symbol for dot in dots]},
        text=[f"{dot.gpus:,}\N{EM SPACE}" for dot in dots],
        textposition="middle left",
        textfont={"color": colour, "size": 11},
    )
    return [strokes, points]


def _symbol(plan: Plan, option: Option) -> str:
    return _SYMBOLS[option.tenure] + "-open" * _is_too_dear_to_buy(plan, option)


def _is_too_dear_to_buy(plan: Plan, option: Option) -> bool:
    """Its place on the axis of cost does not show that."""
    return bool(option.purchase) and not plan.affordable(option.outlay.expected)


def _hover(option: Option) -> str:
    cost = option.money(option.cost.expected) + up_front(option)
    lines = [option.label, f"{format_days(option.days.expected)} for {cost}", option.layout]
    return "<br>".join(map(label, lines))


def _draw_limits(plot: go.Figure, plan: Plan, per_day: int) -> None:
    """On a logarithmic axis, plotly places a line by its value and a label by its logarithm."""
    if plan.deadline_days:
        words = f"deadline, {format_days(plan.deadline_days)}"
        plot.add_vline(plan.deadline_days * per_day, line=_LIMIT)
        place = {"x": math.log10(plan.deadline_days * per_day), "y": 0, "yref": "paper"}
        days = [option.days.expected for option in plan.options]
        side = "right" if plan.deadline_days**2 > min(days) * max(days) else "left"  # towards the middle
        plot.add_annotation(**place, text=words, showarrow=False, xanchor=side, yanchor="bottom")
    if plan.budget:
        hollow = any(_is_too_dear_to_buy(plan, option) for option in plan.options)
        words = label(f"budget, {format_money(plan.budget, plan.currency)}")
        words += "; a hollow square is over it with its purchase" * hollow
        plot.add_hline(plan.budget, line=_LIMIT)
        place = {"y": math.log10(plan.budget), "x": 1, "xref": "paper"}
        plot.add_annotation(**place, text=words, showarrow=False, xanchor="right", yanchor="bottom")


def _axes(xaxis: dict[str, Any], yaxis: dict[str, Any]) -> dict[str, Any]:
    """A phone's are shorter, so the labels to the left of the dots and below them need more of each."""
    (left, right), (low, high) = xaxis["range"], yaxis["range"]
    meta = on_a_phone(
        {
            "xaxis.range": [left - 2 * _PADDING * (right - left), right],
            "yaxis.range": [low - _PADDING * (high - low), high],
        }
    )
    return {"xaxis": xaxis, "yaxis": yaxis, "meta": meta}


def _log_axis(title: str, figures: Sequence[Figure], limit: float | None = None) -> dict[str, Any]:
    logs = [math.log10(value) for value in (*chain(*figures), limit) if value] or [0.0, 1.0]
    low, high = min(logs), max(logs)
    margin = _PADDING * max(high - low, 0.1)
    digits = (1, 2, 5) if high - low > 1.2 else (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8)
    ticks = [
        digit * 10.0**power for power in range(math.floor(low) - 1, math.ceil(high) + 1) for digit in digits
    ]
    return {
        "title": label(title),
        "type": "log",
        "range": [low - margin, high + margin],
        "tickvals": ticks,
        "ticktext": [format_count(tick) if tick >= 1e4 else format_number(tick) for tick in ticks],
    }
