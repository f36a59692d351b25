"""One prediction for the terminal: its step, memory, whole run and small print."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from simdist.formatting import (
    count_gpus,
    format_count,
    format_duration,
    format_number,
    format_size,
    format_span,
    spaced,
)
from simdist.prediction.baselines.findings import Finding
from simdist.prediction.predict import DOES_NOT_FIT, Prediction
from simdist.prediction.verdict import verdict
from simdist.prediction.whole_run import WholeRun, describe_break_even, format_money
from simdist.studies.memory_needs import MemoryNeed, memory_needs
from simdist.units import DAY_S
from simdist.views.quantities import ranged
from simdist.views.terminal import Cell, Figures, Note, Paragraphs, labelled, notes_table, text, verbatim

_BAR_WIDTH = 30
_MEANINGS = {  # of assumed values that do not explain themselves
    ("software.model_code", "transformers"): "Hugging Face's code",
    ("software.model_code", "native"): "not Hugging Face's code",
    ("software.fused_optimizer", "true"): "as adamw_torch_fused",
    ("software.fused_optimizer", "false"): "for-each, as adamw_torch",
    ("training.master_weights", "fp32"): "what is trained stays in 32 bits",
    ("training.master_weights", "none"): "weights and optimizer in 16 bits",
    ("training.kbit_upcast", "none"): "prepare_model_for_kbit_training is not called",
    ("sync.keep_gradients", "false"): "Hugging Face's Trainer does keep them, and then needs more memory",
    ("training.lora_targets", "all-linear"): "adapters on attention and MLP",
}


def prediction_view(prediction: Prediction) -> Paragraphs:
    """What `simdist predict` prints for one size."""
    return [
        Group(heading(prediction), _headline(prediction)),
        _breakdown(prediction),
        Group(_memory(prediction), *fit_lines(prediction)),
        run_view(prediction.run) if prediction.run else None,
        text(verdict([prediction]), "bold"),
        _measure_next(prediction),
        small_print(prediction.assumed, unseen_warnings(prediction), prediction.factors.values()),
    ]


def _measure_next(prediction: Prediction) -> RenderableType | None:
    if not (advice := prediction.next_measurement):
        return None
    low, high = (end_s / prediction.step_s for end_s in (prediction.step_s_low, prediction.step_s_high))
    now, then = (
        f"{ends[0] - 1:+.0%} to {ends[1] - 1:+.0%}" for ends in ((low, high), (advice.low, advice.high))
    )
    gain = f"The interval, now {now}, would be about {then}."
    return verbatim(f"{advice.action}. {gain}", [advice.command])


def heading(prediction: Prediction) -> Text:
    """The title and the number of GPUs, in bold."""
    return text(f"{title(prediction)}: {count_gpus(prediction.gpus)}", "bold")


def run_view(run: WholeRun) -> RenderableType:
    """A whole run's time, cost, goodput and checkpoints, with 80% intervals."""
    money, with_interval = partial(format_money, currency=run.currency), partial(ranged, to=" to ")
    rows = [
        ("time", with_interval(run.days.times(DAY_S), format_span)),
        ("GPU-hours", with_interval(run.gpu_hours, format_count)),
    ]
    if run.rented:
        rows.append(("rented", with_interval(run.rented, money)))
    if run.owned and run.ownership:
        bought = f", as its part of a purchase of {money(run.ownership.purchase)}"
        bought = bought if run.ownership.purchase else ", for electricity"
        rows.append(("owned", with_interval(run.owned, money) + bought))
    if run.rented and run.owned:
        rows.append(("break-even", f"owning {describe_break_even(run.break_even)}"))
    rows += [("goodput", _goodput(run)), ("checkpoints", _checkpoints(run))]
    return Group(text(f"The whole run: {run.steps:,} steps of {run.global_batch:,}", "bold"), labelled(rows))


def title(prediction: Prediction) -> str:
    """`gpt2 (124M parameters)`."""
    return f"{name_of(prediction)} ({format_count(prediction.parameters)} parameters)"


def name_of(prediction: Prediction) -> str:
    """The scenario's name, or else its model's, or else that of its profile's file."""
    model = prediction.scenario.model
    return prediction.name or model.name or Path(model.profile or model.capture or "Your model").name


def small_print(
    assumed: Mapping[str, str], warnings: Iterable[str], factors: Iterable[Finding] = ()
) -> RenderableType | None:
    """What the baselines showed, what was assumed, and each warning once. None if there is nothing."""
    return notes_table(small_print_notes(assumed, warnings, (finding.meaning for finding in factors)))


def small_print_notes(
    assumed: Mapping[str, str], warnings: Iterable[str], findings: Iterable[str]
) -> list[Note]:
    """The rows of `small_print`."""
    notes = [("baselines", finding) for finding in findings]
    notes += [("assumed", assumed_in_words(assumed))] if assumed else []
    return notes + [("warning", warning) for warning in dict.fromkeys(warnings)]


def assumed_in_words(assumed: Mapping[str, str]) -> str:
    """`key: value; key: value`, each value with its meaning."""
    return "; ".join(f"{key}: {with_meaning(key, value)}" for key, value in assumed.items())


def with_meaning(key: str, value: str) -> str:
    """An assumed value, followed by what it means if that is not plain."""
    return f"{value} ({_MEANINGS[key, value]})" if (key, value) in _MEANINGS else value


def fit_lines(prediction: Prediction) -> list[Text]:
    """Whether the job fits on the fullest GPU, and when that peaks; then the host, if it offloads."""
    gpu, *hosts = memory_needs(prediction)
    needs, peak = f"needs {gpu.amount}", f"The peak is in {prediction.memory_peak}."
    if gpu.excess_bytes:
        line = text(f"Over by {memory(gpu.excess_bytes)}: {needs}. {peak}", "red")
    elif prediction.scenario.model.parameters:
        line = text(f"May not fit: {needs} before activations.", "yellow")
    elif prediction.fits and gpu.is_narrow:
        line = text(f"Fits narrowly: {needs}. {peak}", "yellow")
    else:
        line = text(f"{'Fits' if prediction.fits else 'The GPU has room'}: {needs}. {peak}", "green")
    return [line, *map(_host_line, hosts)]


def unseen_warnings(prediction: Prediction) -> list[str]:
    """Its warnings, less the one that it does not fit, which every view shows in its own way."""
    return [warning for warning in prediction.warnings if not warning.startswith(DOES_NOT_FIT)]


def memory(size_bytes: float) -> str:
    """A size in binary units, as GPU memory is counted."""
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
        mean, worst = format_number(prediction.staleness), format_number(prediction.staleness_worst or 0)
        rows.append(("staleness", f"{mean} updates on average; {worst} for the slowest worker"))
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
    return Figures(["on the fullest GPU ", "at peak", "share", ""], rows, labels=1)


def _share(name: str, amount: str, fraction: float) -> list[Cell]:
    bar = Text("■" * round(fraction * _BAR_WIDTH), style="cyan", justify="left")
    return [spaced(name), amount, f"{fraction:.0%}" if fraction > 0.005 else "<1%", bar]


def _host_line(host: MemoryNeed) -> Text:
    needs = f"needs {host.amount} of RAM" if host.capacity_bytes is None else f"needs {host.amount}"
    if host.excess_bytes:
        return text(f"Over by {memory(host.excess_bytes)} in the host's RAM: offloading {needs}.", "red")
    return text(f"On the host, offloading {needs}.", "green" if host.capacity_bytes else "yellow")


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
