"""The whole run for the terminal: of one prediction, or along curves."""

import math
from collections.abc import Callable, Iterable, Sequence

from rich.console import Group, RenderableType

from simdist.analysis.money import describe_break_even, format_money
from simdist.analysis.scaling import Curve
from simdist.analysis.whole_run import Figure, WholeRun
from simdist.scenario.units import DAY_S
from simdist.scenario.words import format_count, format_number, format_span
from simdist.views.terminal import Cell, Figures, labelled, text


def run_view(run: WholeRun) -> RenderableType:
    def money(amount: float) -> str:
        return format_money(amount, run.currency)

    rows = [
        ("time", _with_interval(run.days.times(DAY_S), format_span)),
        ("GPU-hours", _with_interval(run.gpu_hours, format_count)),
    ]
    if run.rented:
        rows.append(("rented", _with_interval(run.rented, money)))
    if run.owned and run.ownership:
        bought = f", as its part of a purchase of {money(run.ownership.purchase)}"
        bought = bought if run.ownership.purchase else ", for electricity"
        rows.append(("owned", _with_interval(run.owned, money) + bought))
    if run.rented and run.owned:
        rows.append(("break-even", f"owning {describe_break_even(run.break_even)}"))
    rows += [("goodput", _goodput(run)), ("checkpoints", _checkpoints(run))]
    return Group(text(f"The whole run: {run.steps:,} steps of {run.global_batch:,}", "bold"), labelled(rows))


def runs_table(curves: Sequence[Curve]) -> RenderableType | None:
    """None without a run. Answers of a comparison may differ in currency, so each row names its own."""
    found = [
        (curve, p.prediction, run) for curve in curves for p in curve.points if (run := p.prediction.run)
    ]
    if not found:
        return None
    unit, per_day = time_unit(run.days.expected for *_, run in found)
    tenures = [name for name in ("rented", "owned") if any(getattr(run, name) for *_, run in found)]
    rows: list[list[Cell]] = [
        [
            *curve.choices.values(),
            text(f"*{prediction.gpus:,}", "red") if prediction.is_too_large else f"{prediction.gpus:,}",
            ranged(run.days.times(per_day), format_number),
            ranged(run.gpu_hours, format_count),
            f"{run.goodput:.1%}",
            *(cost_cell(getattr(run, name), run.currency) for name in tenures),
        ]
        for curve, prediction, run in found
    ]
    questions = list(curves[0].choices)
    table = Figures([*questions, "GPUs", unit, "GPU-hours", "goodput", *tenures], rows, len(questions))
    return Group(text("The whole run, with 80% intervals", "bold"), table)


def time_unit(days: Iterable[float]) -> tuple[str, int]:
    """For a column or an axis: its name, and how many make a day."""
    return ("hours", 24) if min(days, default=1) < 1 else ("days", 1)


def ranged(figure: Figure, spell: Callable[[float], str]) -> str:
    """`28.4 (25.1–33)`."""
    return f"{spell(figure.expected)} ({spell(figure.low)}–{spell(figure.high)})"


def cost_cell(figure: Figure | None, currency: str | None) -> str:
    return f"{ranged(figure, format_count)} {currency or ''}".rstrip() if figure else "-"


def _with_interval(figure: Figure, spell: Callable[[float], str]) -> str:
    return f"{spell(figure.expected)} ({spell(figure.low)} to {spell(figure.high)})"


def _goodput(run: WholeRun) -> str:
    lost = ", ".join(f"{cause} {share:.1%}" for cause, share in run.lost.items() if share >= 0.0005)
    kept = "over 99.9%" if 0.999 < run.goodput < 1 else f"{run.goodput:.1%}"
    return f"{kept}, with {_failures(run.failures)}" + (f"; {lost}" if lost else "")


def _failures(expected: float) -> str:
    if expected >= 1:
        return f"{format_number(expected)} failures expected"
    chance = -math.expm1(-expected)
    odds = f"{chance:.0%}" if chance >= 0.01 else "under 1%"
    return f"a chance of {odds} that it fails" if expected else "no failures"


def _checkpoints(run: WholeRun) -> str:
    def when(interval_s: float) -> str:
        work_s = run.days.expected * DAY_S * run.goodput
        return "only at the end" if round(interval_s / work_s, 9) >= 1 else f"every {format_span(interval_s)}"

    used = f"{format_span(run.checkpoint_s)} each, {when(run.checkpoint_interval_s)}"
    if run.best_interval_s == run.checkpoint_interval_s:
        return f"{used}, which is best"
    return f"{used}; {when(run.best_interval_s)} is best, for a goodput of {run.best_goodput:.1%}"
