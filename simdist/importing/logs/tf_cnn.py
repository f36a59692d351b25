"""tf_cnn_benchmarks. A step's line has one worker's mean so far, and the total is the job's."""

import re
from dataclasses import replace
from typing import Any

from simdist.advice import Blank, importing_again
from simdist.files.text import SourceFile
from simdist.importing.imported_file import ImportedFile
from simdist.importing.logs.timed_runs import (
    NUMBER,
    Log,
    LoggedRun,
    built_in_model,
    by_step,
    imported_log,
    one_pass,
    paces,
    whole,
)

_STEP = re.compile(rf"(?<!\d)(?P<step>\d{{1,9}})\s+images/sec: (?P<value>{NUMBER}) \+/-")
_TOTAL = re.compile(r"total images/sec: (\d{1,12}\.\d+)")
_TIMING = re.compile(f"{_STEP.pattern}|{_TOTAL.pattern}")
_HEADER = re.compile(r"tf_cnn_benchmarks\.py |TensorFlow: +\d")
_OPTIMIZERS = {"sgd": "sgd", "momentum": "momentum", "rmsprop": "adam", "adam": "adam"}


def recognises(file: SourceFile) -> bool:
    """Whether it has a step's rate or the closing total."""
    return "images/sec" in file.text and bool(_STEP.search(file.plain) or _TOTAL.search(file.plain))


def read(file: SourceFile) -> ImportedFile:
    """A baseline for each run that trained and exchanged gradients."""
    log = Log.of(file)
    runs = [_if_training(_run(part), part) for part in log.runs(_HEADER, _TIMING)]
    return imported_log(file, "tf_cnn_benchmarks", runs, log.readings(_STEP), "images/s")


def _if_training(run: LoggedRun, log: Log) -> LoggedRun:
    mode = _field("Mode", log) or "training"
    if "train" in mode.lower() and (_field("Variables", log) != "independent" or run.gpus == 1):
        return run
    why = "exchanged no gradients" if "train" in mode.lower() else f"was not training ({mode})"
    return LoggedRun(gpus=run.gpus, facts=run.facts, warnings=(f"A run that {why} is no baseline.",))


def _run(log: Log) -> LoggedRun:
    steps = by_step(log.readings(_STEP))
    worker_rate, total = steps[-1].value if steps else None, log.number(_TOTAL.pattern)
    micro_batch, batch = log.whole(rf"({NUMBER}) per device"), whole(_field("Batch size", log))
    devices = log.last(r"Devices: +\[(.*)\]") or ""
    listed = devices.count(",") + 1 if devices else None
    gpus = batch // micro_batch if batch and micro_batch else listed
    model = _field("Model", log)
    settings = _settings(log) | one_pass(micro_batch) | {"model.name": built_in_model(model)}
    run = LoggedRun(
        None, total, gpus, batch, settings, {"model": model, "total_images_per_s": total}, paces=paces(steps)
    )
    if not (worker_rate and gpus and listed):
        return (
            run if total else replace(run, warnings=("A run without its total or its header is left out.",))
        )
    if "horovod" in devices or _field("Variables", log) == "horovod":
        return _of_workers(run, worker_rate, 1, gpus)
    if "/job:" not in devices or _field("SingleSess", log) == "True":
        nodes = max(len(set(re.findall(r"task:(\d+)", devices))), 1)
        return replace(run, samples_per_s=total or worker_rate, nodes=nodes)
    workers = gpus // listed
    if workers <= 1:  # early versions call one worker's batch global
        workers = log.given.get("cluster.nodes") or (max(round(total / worker_rate), 1) if total else 0)
    if not workers:
        advice = importing_again({"cluster.nodes": Blank("N")})
        warning = f"It shows one worker and no total. Say how many there were, with {advice}."
        step_s = micro_batch and micro_batch * listed / worker_rate
        return replace(run, step_s=step_s, gpus=None, batch=None, warnings=(warning,))
    return _of_workers(replace(run, nodes=workers), worker_rate, listed, workers)


def _of_workers(run: LoggedRun, worker_rate: float, worker_gpus: int, workers: int) -> LoggedRun:
    """Some forks print one worker's rate as the total."""
    total, micro_batch = run.samples_per_s or worker_rate, run.settings["training.micro_batch"]
    if abs(total - worker_rate) < abs(total - worker_rate * workers):
        total *= workers
    gpus = worker_gpus * workers
    return replace(run, samples_per_s=total, gpus=gpus, batch=micro_batch and micro_batch * gpus)


def _field(name: str, log: Log) -> str | None:
    return log.last(rf"(?<!\w){name}: +(\S+)")


def _settings(log: Log) -> dict[str, Any]:
    variables = _field("Variables", log) or ""
    served = variables in ("parameter_server", "distributed_replicated")
    return {
        "software.framework": "tensorflow1",
        "software.compiled": bool(re.search(r"--xla(_compile)?(?![\w=]|\s+False)|--xla\w*=[Tt]rue", log.text))
        or None,
        "training.precision": "fp16" if re.search(r"--use_fp16(?![= ]+[Ff]alse)", log.text) else None,
        "training.optimizer": _OPTIMIZERS.get(_field("Optimizer", log) or ""),
        "sync.kind": "ps" if served else "allreduce" if variables else None,
        "sync.mode": "async" if served and _field("Sync", log) == "False" else None,
    }
