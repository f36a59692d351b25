"""MXNet's Speedometer, and the GluonCV scripts that print like it. Each process prints its own rate."""

import re
from collections import Counter
from dataclasses import replace
from statistics import median_high
from typing import Any

from simdist.advice import Blank, importing_again
from simdist.files.text import SourceFile
from simdist.importing.imported_file import ImportedFile, unsupported
from simdist.importing.logs.timed_runs import (
    NUMBER,
    Log,
    LoggedRun,
    Reading,
    built_in_model,
    imported_log,
    number,
    one_pass,
    paces,
    steady_rate,
    whole,
)

_SPEED = re.compile(
    r"(?:Epoch|Iter) ?\[? ?(?P<epoch>\d{1,6}).{0,30}?Batch ?\[? ?(?:\d{1,9}-)?(?P<step>\d{1,9}).{0,20}?"
    rf"Speed: ?({NUMBER}) samples/s"
)
_ARGUMENTS = re.compile(r"Namespace\(.*\)")
_ARGUMENT = re.compile(r"\b(\w+)=('[^']*'|\[[^\]]*\]|[^,)]*)")
_MOST_BATCHES = 10**9  # in an epoch
_PRECISIONS = {"float16": "fp16", "float32": "fp32"}
_OPTIMIZERS = {"sgd": "momentum", "nag": "momentum", "adam": "adam"}


def recognises(file: SourceFile) -> bool:
    """Whether it has a line of the Speedometer."""
    return "samples/s" in file.text and bool(_SPEED.search(file.plain))


def read(file: SourceFile) -> ImportedFile:
    """A baseline for each run, from one worker's rate and the number of workers."""
    log = Log.of(file)
    runs = [_run(part) for part in log.runs(_ARGUMENTS, _SPEED) if _readings(part)]
    return imported_log(file, "mxnet", runs, _readings(log), "samples/s")


def _readings(log: Log) -> list[Reading]:
    return [
        Reading(int(epoch) * _MOST_BATCHES + int(batch), rate)
        for epoch, batch, speed in _SPEED.findall(log.text)
        if (rate := number(speed))
    ]


def _run(log: Log) -> LoggedRun:
    dump = _ARGUMENTS.search(log.text)
    arguments = {key: value.strip("'") for key, value in _ARGUMENT.findall(dump[0] if dump else "")}
    readings = _readings(log)
    run = _job(arguments, readings, log)
    return replace(run, paces=paces(readings), warnings=(*run.warnings, *unsupported("mxnet", arguments.get)))


def _job(arguments: dict[str, str], readings: list[Reading], log: Log) -> LoggedRun:
    store = arguments.get("kv_store") or arguments.get("kvstore")
    rate, (gpus, batch) = steady_rate(readings), _process(arguments)
    model = _model(arguments)
    facts: dict[str, Any] = {"model": model, "kv_store": store, "dtype": arguments.get("dtype")}
    settings = _settings(arguments, store) | {"model.name": built_in_model(model)}
    if store == "horovod":  # its scripts scale the rate to the job, and each counts the batch in its own way
        return LoggedRun(None, rate, settings=settings, facts=facts)
    settings |= one_pass(batch // gpus if batch and gpus else None)
    workers, warnings = (1, ()) if "num_gpus" in arguments and not store else _workers(readings, store, log)
    facts |= {"workers": workers, "worker_samples_per_s": rate}
    run = LoggedRun(settings=settings, facts=facts, warnings=warnings)
    if not workers:
        step_s = batch / rate if batch else None
        return replace(run, step_s=step_s, settings=settings | {"cluster.gpus_per_node": gpus})
    gpus, batch = gpus and gpus * workers, batch and batch * workers
    return replace(run, samples_per_s=rate * workers, gpus=gpus, batch=batch, nodes=workers)


def _process(arguments: dict[str, str]) -> tuple[int | None, int | None]:
    """The GPUs of one process, and its batch over all of them."""
    batch = whole(arguments.get("batch_size"))
    if gpus := whole(arguments.get("num_gpus")):  # GluonCV counts the batch per GPU
        return gpus, batch and batch * gpus
    return len(re.findall(r"\d+", arguments.get("gpus", ""))) or None, batch


def _workers(readings: list[Reading], store: str | None, log: Log) -> tuple[int | None, tuple[str, ...]]:
    if store and not store.startswith("dist"):
        return 1, ()
    if nodes := log.given.get("cluster.nodes"):
        return nodes, (f"One worker's rate is multiplied by the {nodes} nodes given.",) * (nodes > 1)
    # A line that is the same to the last digit is one worker's, logged twice.
    printing = median_high(Counter(reading.step for reading in set(readings)).values())
    settles = f"say how many there were, with {importing_again({'cluster.nodes': Blank('N')})}"
    if printing > 1:
        return printing, (f"{printing} workers print here, and their rates are added up; {settles}.",)
    if store:
        return None, (f"It shows one worker of a {store} job, so the job's rate is unknown; {settles}.",)
    return 1, (f"Each worker prints its own rate, and this is taken to be the only one; {settles}.",)


def _model(arguments: dict[str, str]) -> str | None:
    name = arguments.get("network") or arguments.get("model")
    if name in ("resnet", "resnet-v1", "vgg"):
        return name.removesuffix("-v1") + arguments.get("num_layers", "")
    return name


def _settings(arguments: dict[str, str], store: str | None) -> dict[str, Any]:
    settings = {
        "software.framework": "mxnet",
        "training.precision": _PRECISIONS.get(arguments.get("dtype", "")),
        "training.optimizer": _OPTIMIZERS.get(arguments.get("optimizer", "")),
        "training.image_size": whole(
            arguments.get("input_size") or arguments.get("image_shape", "").split(",")[-1]
        ),
    }
    if store in ("nccl", "horovod"):
        return settings | {"sync.kind": "allreduce"}
    if not store:
        return settings
    return settings | {
        "sync.kind": "ps",
        "sync.transport": "zmq" if store.startswith("dist") else None,
        "sync.mode": "async" if "async" in store else "sync",
        "sync.local_reduce": "gpu" if "device" in store else "cpu",
    }
