"""tf_cnn_benchmarks. A step's line has one worker's mean so far, and the total is the job's."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from simdist.files.text import SourceFile
from simdist.importing.imported_file import ImportedFile
from simdist.importing.logs.timed_runs import (
    NUMBER,
    LoggedRun,
    built_in_model,
    by_step,
    described,
    found_in,
    last,
    number,
    one_pass,
    paces,
    readings_of,
    sections,
    whole,
)

TOOL = "tf_cnn_benchmarks"

_STEP = re.compile(rf"(?<!\d)(?P<step>\d{{1,9}})\s+images/sec: (?P<value>{NUMBER}) \+/-")
_TOTAL = re.compile(r"total images/sec: (\d{1,12}\.\d+)")
_TIMING = re.compile(f"{_STEP.pattern}|{_TOTAL.pattern}")
_HEADER = re.compile(r"tf_cnn_benchmarks\.py |TensorFlow: +\d")
_OPTIMIZERS = {"sgd": "sgd", "momentum": "momentum", "rmsprop": "adam", "adam": "adam"}


def recognises(file: SourceFile) -> bool:
    return "images/sec" in file.text and bool(_STEP.search(file.plain) or _TOTAL.search(file.plain))


def read(file: SourceFile) -> ImportedFile:
    rates = [reading.value for reading in readings_of(_STEP, file.plain)]
    return found_in(file, TOOL, list(_runs(file)), readings=described(rates, "images/s"))


def _runs(file: SourceFile) -> Iterator[LoggedRun]:
    for text in sections(file.plain, _HEADER, _TIMING):
        run = _run(text, file)
        mode, variables = _field("Mode", text) or "training", _field("Variables", text)
        if "train" not in mode.lower() or (variables == "independent" and run.gpus != 1):
            why = "exchanged no gradients" if "train" in mode.lower() else f"was not training ({mode})"
            run = LoggedRun(gpus=run.gpus, facts=run.facts, warnings=(f"A run that {why} is no baseline.",))
        yield run


def _run(text: str, file: SourceFile) -> LoggedRun:
    steps = by_step(readings_of(_STEP, text))
    worker_rate, total = steps[-1].value if steps else None, number(last(_TOTAL.pattern, text))
    micro_batch, batch = whole(last(rf"({NUMBER}) per device", text)), whole(_field("Batch size", text))
    devices = last(r"Devices: +\[(.*)\]", text) or ""
    listed = devices.count(",") + 1 if devices else None
    gpus = batch // micro_batch if batch and micro_batch else listed
    model = _field("Model", text)
    settings = _settings(text) | one_pass(micro_batch) | {"model.name": built_in_model(model)}
    run = LoggedRun(
        None, total, gpus, batch, settings, {"model": model, "total_images_per_s": total}, paces=paces(steps)
    )
    if not (worker_rate and gpus and listed):
        return (
            run if total else replace(run, warnings=("A run without its total or its header is left out.",))
        )
    if "horovod" in devices or _field("Variables", text) == "horovod":
        return _of_workers(run, worker_rate, 1, gpus)
    if "/job:" not in devices or _field("SingleSess", text) == "True":
        return replace(
            run,
            samples_per_s=total or worker_rate,
            nodes=max(len(set(re.findall(r"task:(\d+)", devices))), 1),
        )
    workers = gpus // listed
    if workers <= 1:  # early versions call one worker's batch global
        workers = file.given.get("cluster.nodes") or (max(round(total / worker_rate), 1) if total else 0)
    if not workers:
        warning = (
            "It shows one worker and no total; `--set cluster.nodes=N --force` says how many there were."
        )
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


def _field(name: str, text: str) -> str | None:
    return last(rf"(?<!\w){name}: +(\S+)", text)


def _settings(text: str) -> dict[str, Any]:
    variables = _field("Variables", text) or ""
    served = variables in ("parameter_server", "distributed_replicated")
    return {
        "software.framework": "tensorflow1",
        "software.compiled": bool(re.search(r"--xla(_compile)?(?![\w=]|\s+False)|--xla\w*=[Tt]rue", text))
        or None,
        "training.precision": "fp16" if re.search(r"--use_fp16(?![= ]+[Ff]alse)", text) else None,
        "training.optimizer": _OPTIMIZERS.get(_field("Optimizer", text) or ""),
        "sync.kind": "ps" if served else "allreduce" if variables else None,
        "sync.mode": "async" if served and _field("Sync", text) == "False" else None,
    }
