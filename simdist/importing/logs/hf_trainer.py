"""The Hugging Face Trainer: its log, or the train_results.json or trainer_state.json that it saves."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from simdist.advice import Blank, importing_again
from simdist.files.text import SourceFile
from simdist.formatting import format_duration
from simdist.importing.imported_file import ImportedFile, unsupported
from simdist.importing.logs.hf_settings import argument, logged_settings
from simdist.importing.logs.timed_runs import (
    NUMBER,
    WHOLE,
    Log,
    LoggedRun,
    Reading,
    built_in_model,
    by_step,
    imported_log,
    number,
)

SHORTEST_SPAN_S = 20  # a bar counts whole seconds
PAUSE = 1.25  # a span that is this much slower than usual held an evaluation, a checkpoint or warm-up
MOST_OPEN_BARS = 32  # of ranks and evaluations, printing in turn
AGREEMENT = 1.25  # warm-up, evaluation and checkpoints seldom add more to a whole run

_BAR = re.compile(
    r"%\|[^|\n]{0,300}\| *(\d{1,9})/(\d{1,9}) \[((?:\d{1,5}:)?\d\d:\d\d)<[^,\]\n]{1,20}, *"
    rf"({NUMBER})(s/it|it/s)"
)
# `Map: 100`, `Loading checkpoint shards:  50`
_LABELLED = re.compile(r"[A-Za-z]{3}[\w ()=-]{0,40}: +\d{1,3}$")
_HEADER = re.compile(r"\*{5} Running training \*{5}|TrainingArguments\(")
_TIMING = re.compile(r"\{'loss': |train_runtime")
_LOSS = re.compile(r"\{'loss': .*'epoch': ")
_MODEL = r'(?:"_name_or_path": "|generate\.py inside |/models--)(\w[\w.-]*?(?:/|--)[\w.-]*\w)'  # a Hub id
_LEAST_PRECISE_STEP_RATE = 0.05  # it is rounded to three decimals


class _ProgressBar(NamedTuple):
    total: int
    step_s: float
    paces: list[float]  # of its spans


class _State(NamedTuple):
    total: int
    done: int
    clock_s: float
    pace_s: float


def recognises(file: SourceFile) -> bool:
    """Whether it has the Trainer's header or closing figures, or its losses beside a progress bar."""
    if "train_runtime" in file.text or "Total optimization steps" in file.text:
        return True
    return "{'loss': " in file.text and bool(_LOSS.search(file.text) and _BAR.search(file.plain))


def read(file: SourceFile) -> ImportedFile:
    """A baseline for each run, from its progress bar or else its closing figures."""
    log = Log.of(file)
    runs = map(_run, log.runs(_HEADER, _TIMING) or [log])
    return imported_log(file, "hf_trainer", [run for run in runs if run.step_s or run.samples_per_s])


def _run(log: Log) -> LoggedRun:
    warnings = unsupported("hf_trainer", lambda name: argument(name, log))
    micro_batch, passes = _micro_batch(log, warnings), _announced("Gradient Accumulation steps", log)
    batch = _announced(r"Total train batch size \(.*?\)", log)
    steps = _announced("Total optimization steps", log)
    model = (log.last(_MODEL) or "").replace("--", "/") or None
    gpus = _gpus(batch, micro_batch * passes, warnings) if batch and micro_batch and passes else None
    settings = logged_settings(log, passes, warnings) | {
        "model.name": built_in_model(model),
        "training.micro_batch": micro_batch,
        "training.accumulation": passes,
    }
    step_s, samples_per_s = _averages(log, steps or _saved("max_steps", log))
    if bar := _training_bar(log, steps):
        warnings += _disagreement(bar, step_s)
        step_s, samples_per_s = bar.step_s, None if batch else _rate_at(bar, log)
    else:
        resumed = "" if steps else " If the run was resumed, it is too fast."
        warnings.append(
            f"It has no progress bar, so the timing includes warm-up, evaluation and checkpoints.{resumed}"
        )
    samples = batch * steps if batch and steps else _samples(log)
    tokens = _tokens_per_sample(log, samples)
    if not {"training.seq_len", "training.image_size"} & set(log.given):
        settings["training.seq_len"] = tokens and max(round(tokens), 1)
        warnings += _on_lengths(tokens)
    if samples and not batch and (saved_steps := _saved("max_steps", log)):
        batch = round(samples / saved_steps)  # only roughly, as each epoch's last batch is short
    facts = {
        "model": model,
        "steps": steps,
        "tokens_per_sample": tokens,
        "trained_parameters": log.whole(rf"Number of trainable parameters = ({NUMBER})"),
        "train_runtime_s": _runtime_s(log),
        "train_samples_per_second": _metric("train_samples_per_second", log),
    }
    return LoggedRun(
        step_s, samples_per_s, gpus, batch, settings, facts, tuple(warnings), paces=bar.paces if bar else ()
    )


def _micro_batch(log: Log, warnings: list[str]) -> int | None:
    """The Trainer blames DataParallel for any change, but only `auto_find_batch_size` lowers the batch."""
    asked = _announced("Instantaneous batch size per (?:device|GPU)", log)
    if _saved("max_steps", log):
        asked = _saved("train_batch_size", log)
    adjusted = log.whole(rf"batch size has been adjusted to: ({WHOLE})")
    if not (asked and adjusted):
        return asked
    if adjusted > asked:
        warnings.append(
            "One process drove all its GPUs (DataParallel), which is slower than what is simulated."
        )
    return min(asked, adjusted)


def _samples(log: Log) -> float | None:
    """In the whole run, by its closing figures."""
    rate, runtime_s = _metric("train_samples_per_second", log), _runtime_s(log)
    return rate * runtime_s if rate and runtime_s and "train_steps_per_second" in log.text else None


def _tokens_per_sample(log: Log, samples: float | None) -> float | None:
    """The mean, if the run counted its tokens and came to its end."""
    tokens = _metric("num_input_tokens_seen", log)
    return tokens / samples if tokens and samples and _samples(log) else None


def _on_lengths(tokens: float | None) -> list[str]:
    if not tokens:
        advice = importing_again({"training.seq_len": Blank("S")})
        return [f"It does not say how long the sequences were; add {advice}."]
    mean = f"Every sample is taken to have the mean length, {tokens:,.0f}; longer ones need more memory."
    return [] if tokens.is_integer() else [mean]


def _gpus(batch: int, each: int, warnings: list[str]) -> int | None:
    if batch % each:
        warnings.append(f"Its total batch, {batch:,}, is no multiple of one GPU's, {each:,}.")
        return None
    return batch // each


def _disagreement(bar: _ProgressBar, average_s: float | None) -> list[str]:
    if not average_s or 1 / AGREEMENT < average_s / bar.step_s < AGREEMENT:
        return []
    cause = "pauses or warm-up" if average_s > bar.step_s else "a resumed run"
    return [
        f"Its closing figures come to {format_duration(average_s)} a step, as after {cause}; "
        "the bar's pace is used."
    ]


def _rate_at(bar: _ProgressBar, log: Log) -> float | None:
    """The closing rate counts all the bar's steps, even those before a resumption, so it gives the batch."""
    samples = _samples(log)
    return samples / bar.total / bar.step_s if samples and bar.total else None


def _averages(log: Log, steps: int | None) -> tuple[float | None, float | None]:
    """The step and the job's rate over the whole run."""
    rate, step_rate = _metric("train_samples_per_second", log), _metric("train_steps_per_second", log)
    resumed_at = log.whole(r"Continuing training from global step (\d+)")
    runtime_s = _runtime_s(log)
    if steps and runtime_s and steps > (resumed_at or 0):  # its own rates count the steps before resuming
        return runtime_s / (steps - (resumed_at or 0)), rate if _saved("max_steps", log) else None
    if "train_steps_per_second" not in log.text:  # versions before 4.7 call steps/s samples/s
        return rate and 1 / rate, None
    return 1 / step_rate if step_rate and step_rate >= _LEAST_PRECISE_STEP_RATE else None, rate


def _announced(label: str, log: Log) -> int | None:
    return log.whole(rf"{label} = ({WHOLE})")


def _saved(name: str, log: Log) -> int | None:
    """A field of a trainer_state.json."""
    return log.whole(rf'"{name}": *(\d+)') if '"log_history"' in log.text else None


def _metric(name: str, log: Log) -> float | None:
    return log.number(rf"""{name}["']? *[:=] *'?({NUMBER})(?![\d.:])""")


def _runtime_s(log: Log) -> float | None:
    clock = re.search(r"train_runtime += +(\d{1,5}:\d\d:\d\d\.?\d*)", log.text)
    return _metric("train_runtime", log) or (clock and _seconds(clock[1])) or None


def _training_bar(log: Log, steps: int | None) -> _ProgressBar | None:
    """The longest-running bar that counts to `steps`, or else that has no label."""
    bars = _bars(_states(log, steps))
    if not bars:
        return None
    bar = max(bars, key=lambda bar: bar[-1].clock_s)
    spans = _spans(by_step(Reading(state.done, state.clock_s) for state in bar))
    if spans:
        return _ProgressBar(bar[-1].total, _steady(spans), [seconds / steps for steps, seconds in spans])
    return _ProgressBar(bar[-1].total, bar[-1].pace_s, []) if bar[-1].done > 1 else None


def _states(log: Log, steps: int | None) -> Iterator[_State]:
    for bar in _BAR.finditer(log.text):
        done, total, clock, rate, unit = bar.groups()
        unlabelled = not _LABELLED.search(log.text, max(bar.start() - 50, 0), bar.start())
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


def _seconds(clock: str) -> float:
    return float(sum(float(part) * 60**place for place, part in enumerate(reversed(clock.split(":")))))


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
