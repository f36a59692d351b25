"""The Hugging Face Trainer: its log, or the train_results.json or trainer_state.json that it saves."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from simdist.files.text import SourceFile
from simdist.formatting import format_duration
from simdist.importing.imported_file import ImportedFile, unsupported
from simdist.importing.logs.timed_runs import (
    NUMBER,
    WHOLE,
    LoggedRun,
    Reading,
    by_step,
    found_in,
    last,
    number,
    sections,
    whole,
)

BAR = re.compile(
    r"%\|[^|\n]{0,300}\| *(\d{1,9})/(\d{1,9}) \[((?:\d{1,5}:)?\d\d:\d\d)<[^,\]\n]{1,20}, *"
    rf"({NUMBER})(s/it|it/s)"
)
SHORTEST_SPAN_S = 20  # a bar counts whole seconds
PAUSE = 1.25  # a span that is this much slower than usual held an evaluation, a checkpoint or warm-up
MOST_OPEN_BARS = 32  # of ranks and evaluations, printing in turn

_LABELLED = re.compile(
    r"[A-Za-z]{3}[\w ()=-]{0,40}: +\d{1,3}$"
)  # `Map: 100`, `Loading checkpoint shards:  50`

AGREEMENT = 1.25  # warm-up, evaluation and checkpoints seldom add more to a whole run

_HEADER = re.compile(r"\*{5} Running training \*{5}|TrainingArguments\(")
_TIMING = re.compile(r"\{'loss': |train_runtime")
_LOSS = re.compile(r"\{'loss': .*'epoch': ")
_LEAST_PRECISE_STEP_RATE = 0.05  # it is rounded to three decimals


class ProgressBar(NamedTuple):
    total: int
    step_s: float
    paces: list[float]  # of its spans


class _State(NamedTuple):
    total: int
    done: int
    clock_s: int
    pace_s: float


def training_bar(text: str, steps: int | None) -> ProgressBar | None:
    """The longest-running bar that counts to `steps`, or else that has no label."""
    bars = _bars(_states(text, steps))
    if not bars:
        return None
    bar = max(bars, key=lambda bar: bar[-1].clock_s)
    spans = _spans(by_step(Reading(state.done, state.clock_s) for state in bar))
    if spans:
        return ProgressBar(bar[-1].total, _steady(spans), [seconds / steps for steps, seconds in spans])
    return ProgressBar(bar[-1].total, bar[-1].pace_s, []) if bar[-1].done > 1 else None


def _states(text: str, steps: int | None) -> Iterator[_State]:
    for bar in BAR.finditer(text):
        done, total, clock, rate, unit = bar.groups()
        unlabelled = not _LABELLED.search(text, max(bar.start() - 50, 0), bar.start())
        if (pace := number(rate)) and (int(total) == steps if steps else unlabelled):
            yield _State(int(total), int(done), _seconds(clock), pace if unit == "s/it" else 1 / pace)


def _bars(states: Iterable[_State]) -> list[list[_State]]:
    """Neither the count nor the clock of a bar goes back, which tells apart two that have one total."""
    bars: list[list[_State]] = []  # the one that printed last comes last
    for state in states:
        recent = range(len(bars))[: -MOST_OPEN_BARS - 1 : -1]
        index = next((index for index in recent if _continues(bars[index][-1], state)), None)
        bars.append([] if index is None else bars.pop(index))
        bars[-1].append(state)
    return bars


def _continues(before: _State, state: _State) -> bool:
    return before.total == state.total and before.done <= state.done and before.clock_s <= state.clock_s


def _seconds(clock: str) -> int:
    return int(sum(int(part) * 60**place for place, part in enumerate(reversed(clock.split(":")))))


def _spans(states: list[Reading]) -> list[tuple[int, float]]:
    """The steps and the seconds of each."""
    marks = states[:1]  # what came before the first is warm-up
    for state in states:
        if state.value >= marks[-1].value + SHORTEST_SPAN_S:
            marks.append(state)
    return [(end.step - start.step, end.value - start.value) for start, end in pairwise(marks)]


def _steady(spans: list[tuple[int, float]]) -> float:
    usual = median(seconds / steps for steps, seconds in spans)
    kept = [(steps, seconds) for steps, seconds in spans if usual / PAUSE <= seconds / steps <= usual * PAUSE]
    kept = kept or spans[-1:]
    return sum(seconds for _, seconds in kept) / sum(steps for steps, _ in kept)


def recognises(file: SourceFile) -> bool:
    if "train_runtime" in file.text or "Total optimization steps" in file.text:
        return True
    return "{'loss': " in file.text and bool(_LOSS.search(file.text) and BAR.search(file.plain))


def read(file: SourceFile) -> ImportedFile:
    texts = list(sections(file.plain, _HEADER, _TIMING)) or [file.plain]
    runs = [run for text in texts if (run := _run(text, file)).step_s or run.samples_per_s]
    return found_in(file, "hf_trainer", runs)


def _run(text: str, file: SourceFile) -> LoggedRun:
    warnings = unsupported("hf_trainer", lambda name: _argument(name, text))
    micro_batch, passes = _micro_batch(text, warnings), _announced("Gradient Accumulation steps", text)
    batch, steps = (
        _announced(r"Total train batch size \(.*?\)", text),
        _announced("Total optimization steps", text),
    )
    gpus = _gpus(batch, micro_batch * passes, warnings) if batch and micro_batch and passes else None
    settings = _settings(text) | {"training.micro_batch": micro_batch, "training.accumulation": passes}
    step_s, samples_per_s = _averages(text, steps)
    if bar := training_bar(text, steps):
        warnings += _disagreement(bar, step_s)
        step_s, samples_per_s = bar.step_s, None if batch else _rate_at(bar, text)
    else:
        resumed = "" if steps else " If the run was resumed, it is too fast."
        warnings.append(
            f"It has no progress bar, so the timing includes warm-up, evaluation and checkpoints.{resumed}"
        )
    if not {"training.seq_len", "training.image_size"} & set(file.given):
        warnings.append(
            "It does not say how long the sequences were; `--set training.seq_len=S --force` does."
        )
    facts = {
        "steps": steps,
        "trained_parameters": whole(last(rf"Number of trainable parameters = ({NUMBER})", text)),
        "train_runtime_s": _runtime_s(text),
        "train_samples_per_second": _metric("train_samples_per_second", text),
    }
    return LoggedRun(
        step_s, samples_per_s, gpus, batch, settings, facts, tuple(warnings), paces=bar.paces if bar else ()
    )


def _micro_batch(text: str, warnings: list[str]) -> int | None:
    """The Trainer blames DataParallel for any change, but only `auto_find_batch_size` lowers the batch."""
    asked = _announced("Instantaneous batch size per (?:device|GPU)", text)
    adjusted = whole(last(rf"batch size has been adjusted to: ({WHOLE})", text))
    if not (asked and adjusted):
        return asked
    if adjusted > asked:
        warnings.append(
            "One process drove all its GPUs (DataParallel), which is slower than what is simulated."
        )
    return min(asked, adjusted)


def _gpus(batch: int, each: int, warnings: list[str]) -> int | None:
    if batch % each:
        warnings.append(f"Its total batch, {batch:,}, is no multiple of one GPU's, {each:,}.")
        return None
    return batch // each


def _disagreement(bar: ProgressBar, average_s: float | None) -> list[str]:
    if not average_s or 1 / AGREEMENT < average_s / bar.step_s < AGREEMENT:
        return []
    cause = "pauses or warm-up" if average_s > bar.step_s else "a resumed run"
    return [
        f"Its closing figures come to {format_duration(average_s)} a step, as after {cause}; "
        "the bar's pace is used."
    ]


def _rate_at(bar: ProgressBar, text: str) -> float | None:
    """The closing rate counts all the bar's steps, even those before a resumption, so it gives the batch."""
    rate, runtime_s = _metric("train_samples_per_second", text), _runtime_s(text)
    if not (rate and runtime_s and bar.total and "train_steps_per_second" in text):
        return None
    return rate * runtime_s / bar.total / bar.step_s


def _averages(text: str, steps: int | None) -> tuple[float | None, float | None]:
    """The step and the job's rate over the whole run."""
    rate, step_rate = _metric("train_samples_per_second", text), _metric("train_steps_per_second", text)
    resumed_at = whole(last(r"Continuing training from global step (\d+)", text))
    runtime_s = _runtime_s(text)
    if steps and runtime_s and steps > (resumed_at or 0):  # its own rates count the steps before resuming
        return runtime_s / (steps - (resumed_at or 0)), None
    if "train_steps_per_second" not in text:  # versions before 4.7 give steps/s under the name of samples/s
        return rate and 1 / rate, None
    return 1 / step_rate if step_rate and step_rate >= _LEAST_PRECISE_STEP_RATE else None, rate


def _argument(name: str, text: str) -> str | None:
    return last(rf"(?<![\w.-]){name}=(?:OptimizerNames\.)?([^,\n]{{1,100}}),", text)


def _announced(label: str, text: str) -> int | None:
    return whole(last(rf"{label} = ({WHOLE})", text))


def _metric(name: str, text: str) -> float | None:
    return number(last(rf"""{name}["']? *[:=] *'?({NUMBER})(?![\d.:])""", text))


def _runtime_s(text: str) -> float | None:
    if clock := re.search(r"train_runtime += +(\d{1,5}):(\d\d):(\d\d\.?\d*)", text):
        return (
            _metric("train_runtime", text)
            or int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
            or None
        )
    return _metric("train_runtime", text)


def _settings(text: str) -> dict[str, Any]:
    """From the arguments that the example scripts print, and from what DeepSpeed prints."""
    stage = last(r"(?:zero_optimization_stage \.*|Creating \S+ ZeRO stage) *(\d)", text)
    return {
        "software.framework": "deepspeed" if stage else None,
        "software.compiled": last(r"\b(torch_compile)=True", text) and True,
        "training.precision": last(r"\b(bf16|fp16)=True", text),
        "training.recompute": last(r"\b(gradient_checkpointing)=True", text) and "full",
        "sync.sharding": stage and ("none" if stage == "0" else f"zero{stage}"),
    }
