"""Horovod's synthetic benchmark, and those of BytePS, Bagua and others that print like it."""

import re
from dataclasses import replace

from simdist.advice import Blank, importing_again
from simdist.files.text import SourceFile
from simdist.importing.imported_file import ImportedFile
from simdist.importing.logs.timed_runs import (
    NUMBER,
    Log,
    LoggedRun,
    built_in_model,
    imported_log,
    number,
    one_pass,
    paces,
    steady_rate,
    whole,
)

_ITERATION = re.compile(rf"Iter #(?P<step>\d{{1,9}}): (?P<value>{NUMBER}) \w+/sec")
_TOTAL = re.compile(r"Total \w+/sec on (\d{1,9}) [A-Z]PU\(s\): (\d{1,12}\.\d+)")
_TIMING = re.compile(rf"{_ITERATION.pattern}|Total \w+/sec on")
_HEADER = re.compile(r"Model: |Running benchmark")


def recognises(file: SourceFile) -> bool:
    """Whether it has an iteration's rate or the closing total."""
    return "/sec" in file.text and bool(_ITERATION.search(file.plain) or _TOTAL.search(file.plain))


def read(file: SourceFile) -> ImportedFile:
    """A baseline for each run, from its total or else from one GPU's rate."""
    log = Log.of(file)
    runs = [run for part in log.runs(_HEADER, _TIMING) for run in _runs(part)]
    return imported_log(file, "horovod", runs, log.readings(_ITERATION), "samples/s")


def _runs(log: Log) -> list[LoggedRun]:
    totals = dict.fromkeys((whole(gpus), number(rate)) for gpus, rate in _TOTAL.findall(log.text))
    if runs := [_run(log, gpus, rate / gpus) for gpus, rate in totals if gpus and rate]:
        return runs
    # Without "per", an imitator's lines may be the job's rate or one GPU's.
    if re.search(r"Iter #.*/sec per ", log.text) and (rates := log.readings(_ITERATION)):
        return [_run(log, log.whole(r"Number of [A-Z]PUs: (\d+)$") or log.given_gpus, steady_rate(rates))]
    return []


def _run(log: Log, gpus: int | None, gpu_rate: float) -> LoggedRun:
    model, micro_batch = log.last(r"Model: ([\w./-]+)"), log.whole(r"Batch size: (\d+)")
    settings = one_pass(micro_batch) | {
        "model.name": built_in_model(model),
        "cluster.gpu": "cpu" if re.search(r"/sec (per|on \d+) CPU", log.text) else None,
    }
    facts = {"model": model, "gpu_samples_per_s": gpu_rate}
    run = LoggedRun(settings=settings, facts=facts, paces=paces(log.readings(_ITERATION)))
    if gpus:
        return replace(
            run, samples_per_s=gpu_rate * gpus, gpus=gpus, batch=micro_batch and micro_batch * gpus
        )
    advice = importing_again({"cluster.nodes": Blank("N"), "cluster.gpus_per_node": Blank("M")})
    warning = f"It gives one GPU's rate and ends before the total. Say how many there were, with {advice}."
    return replace(run, step_s=micro_batch and micro_batch / gpu_rate, warnings=(warning,))
