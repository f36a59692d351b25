"""One prediction for the terminal."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from simdist.analysis.baselines.findings import Finding
from simdist.analysis.predict import Prediction
from simdist.analysis.verdict import verdict
from simdist.scenario.words import count_gpus, format_count, format_duration, format_number, format_size
from simdist.views.notes import unseen_warnings
from simdist.views.terminal import Cell, Figures, labelled, text
from simdist.views.whole_run import run_view

_BAR_WIDTH = 30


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
