"""NeMo, as printed lines or a progress bar (2.3: lightning/pytorch/callbacks/progress_printer.py)."""

import re

from simdist.files.text import SourceFile
from simdist.importing.imported_file import ImportedFile
from simdist.importing.logs.timed_runs import NUMBER, Log, LoggedRun, by_step, imported_log, steady_time

_TIMING = rf"train_step_timing(?: in s)?[:=] *(?P<value>{NUMBER})"
# A bar rounds some counts to three digits and an exponent, which makes them useless.
_COUNT = r"\d{1,9}(?=(?:\.0+)?(?![\d.e]))"
_STEP = re.compile(rf"\bglobal_step[:=] *(?P<step>{_COUNT})[^\r\n]{{0,400}}?{_TIMING}")
_BATCH = re.compile(rf"\bglobal_batch_size[:=] *({_COUNT})")
_HEADER = re.compile(r"Rank 0 has data parallel group|Starting with \d+ processes")
# Megatron-Core 0.21: full_cuda_graph.py, transformer/cuda_graphs.py
_GRAPHS = re.compile(r"Capture CUDA graph for training|Creating \d+ CUDA graphs|Start CUDA Graphs capture")
_GROUPS = {  # lightning/megatron_init.py
    "parallel.tensor": "tensor model",
    "parallel.pipeline": "pipeline model",
    "parallel.context": "context",
}


def recognises(file: SourceFile) -> bool:
    """Whether it has a step's timing."""
    return "train_step_timing" in file.text and bool(re.search(_TIMING, file.plain))


def read(file: SourceFile) -> ImportedFile:
    """A baseline for each run, with its GPUs and degrees if the log begins at the start."""
    log = Log.of(file)
    runs = [_run(part) for part in log.runs(_HEADER, _STEP) if part.readings(_STEP)]
    return imported_log(file, "nemo", runs, log.readings(_STEP), "s")


def _run(log: Log) -> LoggedRun:
    batch, warnings = log.whole(_BATCH.pattern), []
    lines = [(line, _BATCH.search(line)) for line in log.text.splitlines()]
    settled = "\n".join(line for line, found in lines if not found or int(found[1]) == batch)
    readings = Log(settled, log.given).readings(_STEP) or log.readings(_STEP)
    if len(readings) < len(log.readings(_STEP)):
        warnings.append(f"Its batch was ramping up; only the steps at the last size, {batch}, are used.")
    seconds = [reading.value for reading in by_step(readings)]
    if len(seconds) == 1:
        warnings.append("It has one usable reading, which may include warm-up.")
    groups = {key: log.last(rf"has {name} parallel group: \[(.*?)\]") for key, name in _GROUPS.items()}
    degrees = {key: ranks.count(",") + 1 for key, ranks in groups.items() if ranks}
    unshown = "model, micro-batch and sequence length" if degrees else "model and layout"
    warnings.append(f"NeMo prints few of its settings, so the run is taken to have the scenario's {unshown}.")
    # Megatron's sampler counts them. NeMo's speech models are trained without Megatron.
    stack = {"software.framework": "megatron", "software.model_code": "native"}
    settings = (stack if "consumed_samples" in log.text else {}) | degrees | {"training.global_batch": batch}
    settings["software.cuda_graphs"] = bool(_GRAPHS.search(log.text)) or None
    gpus = log.whole(r"Starting with (\d+) processes")
    return LoggedRun(steady_time(seconds), None, gpus, batch, settings, {}, tuple(warnings), paces=seconds)
