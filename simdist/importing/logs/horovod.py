"""Horovod's synthetic benchmark, and those of BytePS, Bagua and others that print like it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from simdist.files.text import SourceFile
from simdist.importing.imported_file import ImportedFile
from simdist.importing.logs.timed_runs import (
    NUMBER,
    LoggedRun,
    built_in_model,
    described,
    found_in,
    given_gpus,
    last,
    number,
    one_pass,
    paces,
    readings_of,
    sections,
    steady_rate,
    whole,
)

_ITERATION = re.compile(rf"Iter #(?P<step>\d{{1,9}}): (?P<value>{NUMBER}) \w+/sec")
_TOTAL = re.compile(r"Total \w+/sec on (\d{1,9}) [A-Z]PU\(s\): (\d{1,12}\.\d+)")
_TIMING = re.compile(rf"{_ITERATION.pattern}|Total \w+/sec on")
_HEADER = re.compile(r"Model: |Running benchmark")


def recognises(file: SourceFile) -> bool:
    return "/sec" in file.text and bool(_ITERATION.search(file.plain) or _TOTAL.search(file.plain))


def read(file: SourceFile) -> ImportedFile:
    rates = [reading.value for reading in readings_of(_ITERATION, file.plain)]
    return found_in(file, "horovod", list(_runs(file)), readings=described(rates, "samples/s"))


def _runs(file: SourceFile) -> Iterator[LoggedRun]:
    for text in sections(file.plain, _HEADER, _TIMING):
        totals = [(whole(gpus), number(rate)) for gpus, rate in _TOTAL.findall(text)]
        complete = [(gpus, rate) for gpus, rate in dict.fromkeys(totals) if gpus and rate]
        yield from (_run(text, gpus, rate / gpus) for gpus, rate in complete)
        # Without "per", an imitator's lines may be the job's rate or one GPU's.
        if (
            not complete
            and re.search(r"Iter #.*/sec per ", text)
            and (rates := readings_of(_ITERATION, text))
        ):
            gpus = whole(last(r"Number of [A-Z]PUs: (\d+)$", text)) or given_gpus(file)
            yield _run(text, gpus, steady_rate(rates))


def _run(text: str, gpus: int | None, gpu_rate: float) -> LoggedRun:
    model, micro_batch = last(r"Model: ([\w./-]+)", text), whole(last(r"Batch size: (\d+)", text))
    settings = one_pass(micro_batch) | {
        "model.name": built_in_model(model),
        "cluster.gpu": "cpu" if re.search(r"/sec (per|on \d+) CPU", text) else None,
    }
    facts = {"model": model, "gpu_samples_per_s": gpu_rate}
    run = LoggedRun(settings=settings, facts=facts, paces=paces(readings_of(_ITERATION, text)))
    if gpus:
        return replace(
            run, samples_per_s=gpu_rate * gpus, gpus=gpus, batch=micro_batch and micro_batch * gpus
        )
    warning = (
        "It gives one GPU's rate and ends before the total; "
        "`--set cluster.nodes=N --set cluster.gpus_per_node=M --force` says how many there were."
    )
    return replace(run, step_s=micro_batch and micro_batch / gpu_rate, warnings=(warning,))
