"""The Hugging Face Trainer: its log, or the train_results.json or trainer_state.json that it saves."""

import re
from typing import Any

from simdist.readers.found import Found
from simdist.readers.logs.progress_bars import BAR, bar_step_s
from simdist.readers.logs.readings import NUMBER, WHOLE, last, number, sections, whole
from simdist.readers.logs.timed import Timed, found_in
from simdist.readers.source import SourceFile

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
    micro_batch = _announced("Instantaneous batch size per (?:device|GPU)", text)
    batch = _announced(r"Total train batch size \(.*?\)", text)
    passes, steps = (
        _announced("Gradient Accumulation steps", text),
        _announced("Total optimization steps", text),
    )
    gpus = batch // (micro_batch * passes) or None if batch and micro_batch and passes else None
    settings = _settings(text) | {"training.micro_batch": micro_batch, "training.accumulation": passes}
    step_s, samples_per_s, warnings = bar_step_s(text, steps), None, []
    if not step_s:
        step_s, samples_per_s = _averages(text, steps)
        warnings.append("It has no progress bar, so the timing includes warm-up, evaluation and checkpoints.")
    elif not batch:
        samples_per_s = _averages(text, steps)[1]
    if not {"training.seq_len", "training.image_size"} & set(file.given):
        warnings.append("It does not say how long the sequences were; `--set training.seq_len=S` does.")
    facts = {
        "steps": steps,
        "train_runtime_s": _runtime_s(text),
        "train_samples_per_second": _metric("train_samples_per_second", text),
    }
    return Timed(step_s, samples_per_s, gpus, batch, settings, facts, tuple(warnings))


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
    stage = last(r"zero_optimization_stage \.* *(\d)", text)
    return {
        "software.framework": "deepspeed" if stage else None,
        "software.compiled": last(r"\b(torch_compile)=True", text) and True,
        "training.precision": last(r"\b(bf16|fp16)=True", text),
        "training.recompute": last(r"\b(gradient_checkpointing)=True", text) and "full",
        "sync.sharding": stage and ("none" if stage == "0" else f"zero{stage}"),
    }
