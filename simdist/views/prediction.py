"""One prediction for the terminal: its step, memory, whole run and small print."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from simdist.advice import command, spelled
from simdist.formatting import (
    Aside,
    count_gpus,
    counted,
    format_count,
    format_duration,
    format_number,
    format_size,
    format_span,
    gravest_first,
    spaced,
    uncapitalised,
)
from simdist.prediction.predict import DOES_NOT_FIT, Prediction
from simdist.prediction.verdict import loss_in_words, lost_share
from simdist.prediction.whole_run import WholeRun, describe_break_even, format_money
from simdist.studies.memory_needs import MemoryNeed, memory_needs
from simdist.units import DAY_S
from simdist.views.quantities import ranged, step_with_interval
from simdist.views.terminal import Figures, Note, Paragraphs, labelled, notes_table, text, verbatim

_MOST_WARNINGS = 3
_LEAST_SHOWN = 0.005  # of a step, or of the memory
_WORTH_EXPLAINING = 0.15  # of a step, lost to the bottleneck
_BUSY = 0.05  # of a link
_MEANINGS = {  # of assumed values that do not explain themselves
    ("software.model_code", "native"): "not Hugging Face's code",
    ("software.fused_optimizer", "false"): "as adamw_torch",
    ("training.master_weights", "fp32"): "mixed precision",
    ("training.master_weights", "none"): "pure 16-bit",
    ("training.kbit_upcast", "none"): "no prepare_model_for_kbit_training",
    ("sync.keep_gradients", "false"): "plain FSDP; the Trainer sets it, and needs more memory",
    ("training.quantized_experts", "false"): "transformers 5 does not quantize them",
    ("training.expert_imbalance", "1"): "even routing",
}


def prediction_view(prediction: Prediction) -> Paragraphs:
    """What `simdist predict` prints for one size: the answer, then why, then what to do."""
    return [
        Group(heading(prediction), *fit_lines(prediction), _headline(prediction)),
        run_view(prediction.run) if prediction.run else None,
        _time_and_memory(prediction),
        next_steps(prediction),
        brief_notes(prediction_notes(prediction)),
    ]


def next_steps(prediction: Prediction, *, with_size: bool = False) -> RenderableType | None:
    """The command that finds fixes, and the measurement that would narrow a wide interval."""
    if prediction.is_too_large:
        return text(f"To see what would make it fit, run {command('explain')} on the same job.")
    steps: list[RenderableType] = []
    where = f" on {count_gpus(prediction.gpus)}" * with_size
    if lost_share(prediction) >= _WORTH_EXPLAINING:
        steps.append(text(f"To see what would speed it up{where}, run {command('explain')} on the same job."))
    if advice := prediction.next_measurement:
        aim = f"To narrow the interval{where} to about {advice.low - 1:+.0%}/{advice.high - 1:+.0%}"
        steps.append(verbatim(f"{aim}, {uncapitalised(advice.action)}:", advice.command.splitlines(), ""))
    return Group(*steps) if steps else None


def heading(prediction: Prediction) -> Text:
    """The title and the number of GPUs, in bold."""
    return text(f"{title(prediction)}: {_workers(prediction)}", "bold")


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


def small_print(assumed: Mapping[str, str], warnings: Iterable[str]) -> RenderableType | None:
    """What was assumed, and each warning once. None if there is nothing."""
    return notes_table(small_print_notes(assumed, warnings, ()))


def prediction_notes(prediction: Prediction, *warnings: str) -> list[Note]:
    """The small print of a prediction, with these further warnings before its own."""
    findings = (finding.meaning for finding in prediction.factors.values())
    return small_print_notes(prediction.assumed, [*warnings, *unseen_warnings(prediction)], findings)


def brief_notes(notes: Sequence[Note], *, asides: bool = True) -> RenderableType | None:
    """Notes that end in their warnings, gravest first, with only the first few of those."""
    warnings = [words for label, words in notes if label == "warning"]
    wanted = sum(asides or not isinstance(one, Aside) for one in warnings)
    spare = len(warnings) - min(wanted, _MOST_WARNINGS)
    source = spelled("--json", "The prediction's `warnings`")
    more = ("", f"{source} has {counted(spare, 'more warning')}.")
    return notes_table([*notes[:-spare], more] if spare else notes)


def small_print_notes(
    assumed: Mapping[str, str], warnings: Iterable[str], findings: Iterable[str]
) -> list[Note]:
    """What the baselines showed, what was assumed, and each warning, the gravest first."""
    notes = [("baselines", finding) for finding in findings]
    notes += [("assumed", assumed_in_words(assumed))] if assumed else []
    return notes + [("warning", warning) for warning in gravest_first(*warnings)]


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
        lead = "Probably out of memory" if gpu.is_narrow else "Out of memory"
        line = text(f"{lead}: {needs}. {peak}", "bold red")
    elif prediction.scenario.model.parameters:
        line = text(f"May not fit: {needs} before activations.", "bold yellow")
    elif prediction.fits and gpu.is_narrow:
        line = text(f"Fits narrowly, and may run out of memory: {needs}. {peak}", "bold yellow")
    else:
        line = text(f"{'Fits' if prediction.fits else 'The GPU has room'}: {needs}. {peak}", "bold green")
    lines = [line, *map(_host_line, hosts)]
    return lines[::-1] if prediction.is_too_large and not gpu.excess_bytes else lines


def unseen_warnings(prediction: Prediction) -> list[str]:
    """Its warnings, less the one that it does not fit, which every view shows in its own way."""
    return [warning for warning in prediction.warnings if not warning.startswith(DOES_NOT_FIT)]


def memory(size_bytes: float) -> str:
    """A size in binary units, as GPU memory is counted."""
    return format_size(size_bytes, binary=True)


def _workers(prediction: Prediction) -> str:
    return counted(prediction.gpus, "CPU" if prediction.scenario.cluster.gpu == "cpu" else "GPU")


def _headline(prediction: Prediction) -> RenderableType:
    rates = [f"{format_number(prediction.samples_per_s)} samples/s"]
    if prediction.tokens_per_s:
        rates.append(f"{format_count(prediction.tokens_per_s)} tokens/s")
    if prediction.tflops_per_gpu:
        skipping = "; some kernels skip counted FLOPs" * ((prediction.mfu or 0) > 1)
        mfu = f" ({prediction.mfu:.0%} MFU{skipping})" if prediction.mfu else ""
        rates.append(f"{format_number(prediction.tflops_per_gpu)} TFLOP/s per GPU{mfu}")
    rows = [
        ("step", step_with_interval(prediction) + ", if it did fit" * prediction.is_too_large),
        ("throughput", ", ".join(rates)),
        ("bottleneck", loss_in_words(prediction)),
    ]
    if (link := prediction.busiest_link) and link.utilisation >= _BUSY:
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


def _time_and_memory(prediction: Prediction) -> Figures:
    """Side by side, to save lines."""
    overhead = prediction.memory_needed_bytes - prediction.memory_bytes
    times = _shares(prediction.breakdown_s, format_duration)
    sizes = _shares(prediction.memory_by_part | {"allocator, runtime": overhead}, memory)
    pairs = zip_longest(times, sizes, fillvalue=("", "", ""))
    rows = ([*time, f"    {part}", *size] for time, (part, *size) in pairs)
    return Figures(
        ["the step", "time", "share", "    GPU memory", "at peak", "share"], rows, columns="lrrlrr"
    )


def _shares(amounts: Mapping[str, float], spell: Callable[[float], str]) -> list[tuple[str, str, str]]:
    """Largest first, without those that round to nothing."""
    whole = sum(amounts.values())
    return [
        (spaced(name), spell(amount), f"{amount / whole:.0%}")
        for name, amount in sorted(amounts.items(), key=lambda pair: -pair[1])
        if amount > _LEAST_SHOWN * whole
    ]


def _host_line(host: MemoryNeed) -> Text:
    needs = f"needs {host.amount} of RAM" if host.capacity_bytes is None else f"needs {host.amount}"
    if host.excess_bytes:
        return text(f"Out of host memory: offloading {needs}.", "bold red")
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
