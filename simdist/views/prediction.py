"""One prediction for the terminal: its step, memory, whole run and small print."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

from rich.console import Group, RenderableType
from rich.text import Text

from simdist.formatting import (
    count_gpus,
    format_count,
    format_duration,
    format_number,
    format_size,
    format_span,
)
from simdist.prediction.baselines.findings import Finding
from simdist.prediction.predict import DOES_NOT_FIT, Prediction
from simdist.prediction.verdict import verdict
from simdist.prediction.whole_run import Figure, WholeRun, describe_break_even, format_money
from simdist.studies.scaling import Curve, Point, Skipped
from simdist.units import DAY_S
from simdist.views.terminal import Cell, Figures, labelled, text

_BAR_WIDTH = 30

Run = tuple[Curve, Point | Skipped]
S = TypeVar("S", Point, Skipped)


def prediction_view(prediction: Prediction) -> list[RenderableType | None]:
    return [
        Group(text(f"{title(prediction)}: {count_gpus(prediction.gpus)}", "bold"), _headline(prediction)),
        _breakdown(prediction),
        Group(_memory(prediction), _fit(prediction)),
        run_view(prediction.run) if prediction.run else None,
        text(verdict([prediction]), "bold"),
        small_print(prediction.assumed, unseen_warnings(prediction), prediction.factors.values()),
    ]


def title(prediction: Prediction) -> str:
    return f"{name_of(prediction)} ({format_count(prediction.parameters)} parameters)"


def name_of(prediction: Prediction) -> str:
    model = prediction.scenario.model
    return prediction.name or model.name or Path(model.profile or "Your model").name


def small_print(
    assumed: Mapping[str, str], warnings: Iterable[str], factors: Iterable[Finding] = ()
) -> RenderableType | None:
    rows = [("baselines", finding.meaning) for finding in factors]
    rows += [("assumed", "; ".join(f"{key}: {value}" for key, value in assumed.items()))] if assumed else []
    rows += [("warning", warning) for warning in dict.fromkeys(warnings)]
    return labelled(rows) if rows else None


def memory(size_bytes: float) -> str:
    return format_size(size_bytes, binary=True)


def _headline(prediction: Prediction) -> RenderableType:
    throughput = f"{format_number(prediction.samples_per_s)} samples/s"
    if prediction.tokens_per_s:
        throughput += f", {format_count(prediction.tokens_per_s)} tokens/s"
    interval = f"{format_duration(prediction.step_s_low)} to {format_duration(prediction.step_s_high)}"
    rows = [
        ("step", f"{format_duration(prediction.step_s)} (80% of real runs: {interval})"),
        ("throughput", throughput),
    ]
    if prediction.tflops_per_gpu:
        of_peak = f", {prediction.mfu:.0%} of peak (MFU)" if prediction.mfu else ""
        if prediction.mfu and prediction.mfu > 1:
            of_peak += "; some kernels skip counted FLOPs"
        rows.append(("per GPU", f"{format_number(prediction.tflops_per_gpu)} TFLOP/s{of_peak}"))
    if link := prediction.busiest_link:
        rows.append(("busiest link", f"{link.name}, {link.utilisation:.0%} used"))
    if prediction.server_bytes:
        rows.append(("servers", _server_load(prediction.server_bytes)))
    if prediction.staleness:
        rows.append(
            (
                "staleness",
                f"{format_number(prediction.staleness)} updates on average; "
                f"{format_number(prediction.staleness_worst or 0)} for the slowest worker",
            )
        )
    return labelled(rows)


def _server_load(server_bytes: tuple[float, ...]) -> str:
    least, most = format_size(min(server_bytes)), format_size(max(server_bytes))
    received = most if least == most else f"{least} to {most}"
    return f"{len(server_bytes):,}, each receiving {received} a step"


def _breakdown(prediction: Prediction) -> Figures:
    rows = [
        _share(cause, format_duration(seconds), seconds / prediction.step_s)
        for cause, seconds in prediction.breakdown_s.items()
        if seconds > 1e-6 * prediction.step_s
    ]
    return Figures(["where the step goes", "time", "share", ""], rows, labels=1)


def _memory(prediction: Prediction) -> Figures:
    overhead = prediction.memory_needed_bytes - prediction.memory_bytes
    parts = prediction.memory_by_part | {"allocator, runtime": overhead}
    rows = [
        _share(part, memory(size), size / prediction.memory_needed_bytes)
        for part, size in parts.items()
        if size > 0
    ]
    return Figures(["on the fullest GPU ", "memory", "share", ""], rows, labels=1)


def _share(name: str, amount: str, fraction: float) -> list[Cell]:
    bar = Text("■" * round(fraction * _BAR_WIDTH), style="cyan", justify="left")
    return [name.replace("_", " "), amount, f"{fraction:.0%}" if fraction > 0.005 else "<1%", bar]


def _fit(prediction: Prediction) -> Text:
    needed, capacity = prediction.memory_needed_bytes, prediction.memory_capacity_bytes
    if prediction.fits is None:
        return text(
            f"May not fit: needs {memory(needed)} of {memory(capacity)} before activations.", "yellow"
        )
    if prediction.fits:
        return text(f"Fits: needs {memory(needed)} of {memory(capacity)}.", "green")
    return text(f"Over by {memory(needed - capacity)}: needs {memory(needed)} of {memory(capacity)}.", "red")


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


def notes(curves: Sequence[Curve]) -> list[tuple[str, str]]:
    """Pairs of a kind (skipped, baselines, assumed or warning) and a remark."""
    skipped = [(curve, size) for curve in curves for size in curve.skipped]
    points = [(curve, point) for curve in curves for point in curve.points]
    reasons = _gather(skipped, lambda size: [size.reason])
    warnings = _gather(points, lambda point: unseen_warnings(point.prediction))
    findings = {factor.meaning: None for _, point in points for factor in point.prediction.factors.values()}

    everything: list[Run] = [*skipped, *points]
    return [
        *(("skipped", _scope(runs, everything) + reason) for reason, runs in reasons.items()),
        *(("baselines", finding) for finding in findings),
        *(("assumed", assumptions) for assumptions in _assumptions(curves, points)),
        *(("warning", _scope(runs, points) + warning) for warning, runs in warnings.items()),
    ]


def unseen_warnings(prediction: Prediction) -> list[str]:
    """Every view shows what does not fit in its own way."""
    return [warning for warning in prediction.warnings if not warning.startswith(DOES_NOT_FIT)]


def _assumptions(curves: Sequence[Curve], points: Sequence[Run]) -> list[str]:
    """By curve and not by size: that a single node needs no network goes without saying."""
    gathered: dict[str, list[Run]] = defaultdict(list)
    for curve in curves:
        assumed = [point.prediction.assumed for point in curve.points]
        for key in dict.fromkeys(chain(*assumed)):
            values = dict.fromkeys(at_size[key] for at_size in assumed if key in at_size)
            gathered[f"{key}: {', then '.join(values)}"] += [(curve, point) for point in curve.points]
    by_scope = defaultdict(list)
    for assumption, runs in gathered.items():
        by_scope[_scope(runs, points)].append(assumption)
    return [scope + "; ".join(together) for scope, together in by_scope.items()]


def _gather(runs: Iterable[tuple[Curve, S]], remarks: Callable[[S], Iterable[str]]) -> dict[str, list[Run]]:
    gathered: dict[str, list[Run]] = defaultdict(list)
    for curve, size in runs:
        for remark in remarks(size):
            gathered[remark].append((curve, size))
    return gathered


def _scope(runs: Sequence[Run], among: Sequence[Run]) -> str:
    """The answers and sizes that narrow `among` down to `runs`, such as `(pipeline, on 1, 2 GPUs) `."""
    parts = []
    for question in runs[0][0].choices:
        answers = dict.fromkeys(curve.choices[question] for curve, _ in runs)
        narrowed = [(curve, size) for curve, size in among if curve.choices[question] in answers]
        if len(narrowed) < len(among):
            parts.append(" or ".join(answers))
        among = narrowed
    sizes = sorted({size.gpus for _, size in runs if size.gpus})
    if sizes and any(size.gpus not in sizes for _, size in among):
        parts.append("on " + ", ".join([*(f"{gpus:,}" for gpus in sizes[:-1]), count_gpus(sizes[-1])]))
    return f"({', '.join(parts)}) " if parts else ""
