"""Cost against time: of a plan's options, or of one job at several sizes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from itertools import cycle
from typing import Any

import plotly.graph_objects as go

from simdist.formatting import format_count, format_number, format_span
from simdist.prediction.predict import Prediction
from simdist.prediction.whole_run import WholeRun, format_money
from simdist.studies.plan.options import Option
from simdist.studies.plan.plan import Plan
from simdist.studies.plan.summary import up_front
from simdist.units import DAY_S
from simdist.views.page import COLOURS, label, page, table_rows
from simdist.views.plan import layouts, plan_notes
from simdist.views.prediction import time_unit

_SYMBOLS = {"rented": "circle", "owned": "square"}
_LIMIT = {"color": "#444", "dash": "dash", "width": 1.2}
_PADDING = 0.06  # of an axis, on each side


def plan_page(plan: Plan) -> str:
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
    plot = go.Figure([_front(plan.front, per_day)])
    for (hardware, tenure), options in series.items():
        plot.add_traces(_series(plan, options, f"{hardware}, {tenure}", colours[hardware], per_day))
    if plan.recommended:
        plot.add_trace(ring(**_at([plan.recommended], per_day), name="recommended"))
    _draw_limits(plot, plan, per_day)
    times = [value * per_day for option in plan.options for value in option.days]
    costs = [value for option in plan.options for value in option.cost]
    plot.update_layout(
        template="plotly_white",
        height=560,
        margin={"l": 70, "r": 20, "t": 60, "b": 50},
        legend={"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        xaxis=log_axis(unit, times, (plan.deadline_days or 0) * per_day),
        yaxis=log_axis(
            f"cost of the run, {plan.currency}" if plan.currency else "cost of the run", costs, plan.budget
        ),
    )
    return plot


def _at(options: Sequence[Option], per_day: int) -> dict[str, list[float]]:
    return {
        "x": [option.days.expected * per_day for option in options],
        "y": [option.cost.expected for option in options],
    }


def _front(front: Sequence[Option], per_day: int) -> go.Scatter:
    """In steps: nothing between two options can be had."""
    line = {"color": "#bbb", "width": 3, "shape": "vh"}
    return go.Scatter(**_at(front, per_day), name="the front", mode="lines", line=line, hoverinfo="skip")


def _series(plan: Plan, options: Sequence[Option], name: str, colour: str, per_day: int) -> list[go.Scatter]:
    intervals = go.Scatter(
        x=[time for option in options for time in (*option.days.times(per_day)[1:], None)],
        y=[cost for option in options for cost in (option.cost.low, option.cost.high, None)],
        mode="lines",
        line={"color": colour, "width": 2},
        opacity=0.35,
        hoverinfo="skip",
        legendgroup=label(name),
        showlegend=False,
    )
    points = go.Scatter(
        **_at(options, per_day),
        name=label(name),
        legendgroup=label(name),
        mode="markers+text",
        marker={"color": colour, "size": 9, "symbol": [_symbol(plan, option) for option in options]},
        text=[f"{option.gpus:,}\N{EN SPACE}" for option in options],
        textposition="middle left",
        textfont={"color": colour, "size": 11},
        hovertext=[_hover(option) for option in options],
        hoverinfo="text",
    )
    return [intervals, points]


def _symbol(plan: Plan, option: Option) -> str:
    return _SYMBOLS[option.tenure] + "-open" * _is_too_dear_to_buy(plan, option)


def _is_too_dear_to_buy(plan: Plan, option: Option) -> bool:
    """Its place on the axis of cost does not show that."""
    return bool(option.purchase) and not plan.affordable(option.outlay.expected)


def _hover(option: Option) -> str:
    cost = format_money(option.cost.expected, option.run.currency) + up_front(option)
    lines = [option.label, f"{format_span(option.days.expected * DAY_S)} for {cost}", option.layout]
    return "<br>".join(map(label, lines))


def _draw_limits(plot: go.Figure, plan: Plan, per_day: int) -> None:
    """On a logarithmic axis, plotly places a line by its value and a label by its logarithm."""
    if plan.deadline_days:
        words = f"deadline, {format_span(plan.deadline_days * DAY_S)}"
        plot.add_vline(plan.deadline_days * per_day, line=_LIMIT)
        place = {"x": math.log10(plan.deadline_days * per_day), "y": 0, "yref": "paper"}
        side = "right" if plan.cheapest else "left"  # with nothing in time, the line is at the left edge
        plot.add_annotation(**place, text=words, showarrow=False, xanchor=side, yanchor="bottom")
    if plan.budget:
        hollow = any(_is_too_dear_to_buy(plan, option) for option in plan.options)
        words = label(f"budget, {format_money(plan.budget, plan.currency)}")
        words += "; a hollow square is over it with its purchase" * hollow
        plot.add_hline(plan.budget, line=_LIMIT)
        place = {"y": math.log10(plan.budget), "x": 1, "xref": "paper"}
        plot.add_annotation(**place, text=words, showarrow=False, xanchor="right", yanchor="bottom")


def ring(x: Sequence[float], y: Sequence[float], name: str = "this job") -> go.Scatter:
    marker = {"symbol": "circle-open", "size": 22, "color": "black", "line": {"width": 2}}
    return go.Scatter(x=x, y=y, name=name, mode="markers", marker=marker, hoverinfo="skip")


def log_axis(title: str, values: Sequence[float], limit: float | None) -> dict[str, Any]:
    logs = [math.log10(value) for value in (*values, limit) if value] or [0.0, 1.0]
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


def cost_figure(predictions: Sequence[Prediction], marked_gpus: int) -> go.Figure:
    """Takes predictions with a run. Without a price, the cost is in GPU-hours."""
    runs = [(one, one.run) for one in predictions if one.run]
    first = runs[0][1]
    kinds = [kind for kind in ("rented", "owned") if getattr(first, kind)] or ["gpu_hours"]
    unit, per_day = time_unit(run.days.expected for _, run in runs)
    figure = go.Figure()
    for kind, colour in zip(kinds, COLOURS, strict=False):
        figure.add_traces(_tenure_series(runs, kind, colour, per_day))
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


def _tenure_series(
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
