"""The Hugging Face Trainer: its log, or the train_results.json or trainer_state.json that it saves."""

import re
from typing import Any

from simdist.readers.found import Found
from simdist.readers.left_out import left_out
from simdist.readers.logs.progress_bars import BAR, Bar, training_bar
from simdist.readers.logs.readings import NUMBER, WHOLE, last, number, sections, whole
from simdist.readers.logs.timed import Timed, found_in
from simdist.readers.source import SourceFile
from simdist.scenario.words import format_duration

AGREEMENT = 1.25  # warm-up, evaluation and checkpoints seldom add more to a whole run

_HEADER = re.compile(r"\*{5} Running training \*{5}|TrainingArguments\(")
_TIMING = re.compile(r"\{'loss': |train_runtime")
_LOSS = re.compile(r"\{'loss': .*'epoch': ")
_LEAST_PRECISE_STEP_RATE = 0.05  # it is rounded to three decimals


def recognises(file: SourceFile) -> bool:
    if "train_runtime" in file.text or "Total optimization steps" in file.text:
        return True
    return "{'loss': " in file.text and bool(_LOSS.search(file.text) and BAR.search(file.plain))


def read(file: SourceFile) -> Found:
    texts = list(sections(file.plain, _HEADER, _TIMING)) or [file.plain]
    runs = [run for text in texts if (run := _run(text, file)).step_s or run.samples_per_s]
    return found_in(file, "hf_trainer", runs)


def _run(text: str, file: SourceFile) -> Timed:
    warnings = left_out("hf_trainer", lambda name: _argument(name, text))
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
    return Timed(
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


def _disagreement(bar: Bar, average_s: float | None) -> list[str]:
    if not average_s or 1 / AGREEMENT < average_s / bar.step_s < AGREEMENT:
        return []
    cause = "pauses or warm-up" if average_s > bar.step_s else "a resumed run"
    return [
        f"Its closing figures come to {format_duration(average_s)} a step, as after {cause}; "
        "the bar's pace is used."
    ]


def _rate_at(bar: Bar, text: str) -> float | None:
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
