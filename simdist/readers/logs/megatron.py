"""Megatron-LM of any age, and Megatron-DeepSpeed."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from simdist.readers.found import Found
from simdist.readers.logs.megatron_arguments import Arguments
from simdist.readers.logs.readings import (
    NUMBER,
    Reading,
    by_step,
    described,
    number,
    sections,
    steady_time,
    whole,
)
from simdist.readers.logs.timed import Timed, found_in
from simdist.readers.source import SourceFile

_ITERATION = re.compile(r"iteration[ =]\s*(?P<step>\d{1,9})/\s*\d+\s*\|")
_ELAPSED = re.compile(
    r"elapsedtimeperiteration\(?(ms|s)\)?[:=](\d{1,12}(?:\.\d+|(?=\|)))"
)  # never half a number
_HEADER = re.compile(r"using world size: |-{4} arguments -{4}")
_LONGEST_RECORD = 1500  # characters
_BATCH = "globalbatchsize"


class _Record(NamedTuple):
    step: int
    seconds: float
    fields: str  # without spaces, since a terminal may have wrapped the line anywhere

    def field(self, name: str) -> str | None:
        found = re.search(rf"\|(?:{name})[:=]({NUMBER})\|", self.fields)
        return found[1] if found else None


def recognises(file: SourceFile) -> bool:
    if "iteration" not in file.text or not _ITERATION.search(file.plain):
        return False
    return "elapsed time per iteration" in file.text or any(_records(file.plain))


def read(file: SourceFile) -> Found:
    runs = [
        _run(records, Arguments(text))
        for text in sections(file.plain, _HEADER, _ITERATION)
        if (records := list(_records(text)))
    ]
    records = list(_records(file.plain))
    tool = "megatron-deepspeed" if "consumed tokens" in file.text else "megatron"
    return found_in(file, tool, runs, readings=described([record.seconds for record in records], "s"))


def _records(text: str) -> Iterator[_Record]:
    starts = list(_ITERATION.finditer(text))
    for start, following in zip(starts, [*(one.start() for one in starts[1:]), len(text)], strict=False):
        end = min(following, start.end() + _LONGEST_RECORD)
        fields = "|" + re.sub(r"[\s_]+", "", text[start.end() : end])
        elapsed = _ELAPSED.search(fields)
        if elapsed and (value := number(elapsed[2])):
            yield _Record(int(start["step"]), value / 1000 if elapsed[1] == "ms" else value, fields)


def _run(records: list[_Record], arguments: Arguments) -> Timed:
    newest = next((record for record in reversed(records) if record.field(_BATCH)), records[-1])
    settled = [record for record in records if record.field(_BATCH) == newest.field(_BATCH)]
    seconds = [reading.value for reading in by_step(Reading(one.step, one.seconds) for one in settled)]
    batch = whole(newest.field(_BATCH)) or arguments.global_batch
    settings = arguments.settings(uses_deepspeed=bool(newest.field("consumedtokens")))
    settings["training.global_batch"] = batch
    settings["training.seq_len"] = (
        whole(newest.field("actualseqlen")) or arguments.seq_len or _seq_len(newest)
    )
    warnings = arguments.warnings()
    if len({record.field(_BATCH) for record in records} - {None}) > 1:
        warnings.append(f"Its batch was ramping up; only the steps at the last size, {batch}, are used.")
    if len(seconds) == 1:
        warnings.append("It has one usable reading, which may include warm-up.")
    facts = arguments.facts() | {
        "seq_len": settings["training.seq_len"],
        "tflops_per_gpu": number(newest.field(r"TFLOPs|throughputperGPU\(TFLOP/s/GPU\)")),
    }
    return Timed(
        steady_time(seconds), None, arguments.gpus, batch, settings, facts, tuple(warnings), paces=seconds
    )


def _seq_len(record: _Record) -> int | None:
    tokens, samples = (whole(record.field(name)) for name in ("consumedtokens", "consumedsamples"))
    return tokens // samples if tokens and samples and tokens % samples == 0 else None
