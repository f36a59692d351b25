"""torchtitan. Every rank prints the tokens that one GPU processed in a second."""

import math
import re
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from typing import Any

from simdist.files.text import SourceFile
from simdist.importing.imported_file import ImportedFile, unsupported
from simdist.importing.logs.timed_runs import (
    NUMBER,
    LoggedRun,
    Reading,
    built_in_model,
    by_step,
    described,
    found_in,
    given_gpus,
    last,
    number,
    paces,
    readings_of,
    sections,
    steady_rate,
    steady_time,
    whole,
)
from simdist.job.pipeline_schedules import SCHEDULES
from simdist.models.catalog import MODELS
from simdist.models.transformer import Transformer

_STEP = re.compile(
    rf"(?<!validate )step: +(?P<step>\d{{1,9}}) +loss: .{{0,200}}?[tw]ps: +(?P<value>{NUMBER}) "
)
_STAMPED_STEP = re.compile(
    r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[,.]\d{3}).{0,80}?(?<!validate )step: +(\d{1,9}) +loss: "
)
_HEADER = re.compile(r"Starting job: ")
_BUILDING = r"Building (?!device mesh)(\w+ [\w.-]+) with"
_SIZES = {
    "n_layers": "layers",
    "dim": "hidden",
    "n_heads": "heads",
    "n_kv_heads": "kv_heads",
    "vocab_size": "vocab",
}
_DEGREES = {"tp": "parallel.tensor", "cp": "parallel.context", "pp": "parallel.pipeline"}
_DATA_AXES = ("dp", "dp_replicate", "dp_shard", "dp_shard_mod_ep", "dp_shard_in_ep")
_SCHEDULE = r"pipeline schedule (\w+)"
_SCHEDULES = {one.pytorch_name: name for name, one in SCHEDULES.items() if one.pytorch_name}
_NO_STEP_TIME = (
    "It gives only tokens/s for each GPU, which is no baseline. Import more of the log, or pass "
    "`--set training.micro_batch=B --set training.seq_len=S --force`, and any `parallel` keys."
)


def recognises(file: SourceFile) -> bool:
    return "mfu:" in file.text and bool(_STEP.search(file.plain))


def read(file: SourceFile) -> ImportedFile:
    texts = [text for text in sections(file.plain, _HEADER, _STEP) if readings_of(_STEP, text)]
    rates = [reading.value for reading in readings_of(_STEP, file.plain)]
    runs = [_run(text, file) for text in texts]
    return found_in(file, "torchtitan", runs, readings=described(rates, "tokens/s per GPU"))


def _run(text: str, file: SourceFile) -> LoggedRun:
    readings, mesh = readings_of(_STEP, text), _mesh(text)
    rate, model = steady_rate(readings), last(_BUILDING, text)
    settings = _settings(text, mesh) | _model(model, text)
    known = {**file.given, **{key: value for key, value in settings.items() if value}}
    splitting = math.prod(known.get(key, 1) for key in _DEGREES.values())
    gpus = splitting * math.prod(mesh.get(axis, 1) for axis in _DATA_AXES) if mesh else given_gpus(file)
    samples, seq_len = _replica_batch(text, known), known.get("training.seq_len")
    computed_s = samples * seq_len / (rate * splitting) if samples and seq_len else None
    # Without the mesh, how many GPUs shared a sample is only assumed.
    step_s = (mesh and computed_s) or _stamped_step_s(text) or computed_s
    facts = {
        "model": model,
        "trained_parameters": whole(last(rf"({NUMBER}) total parameters", text)),
        "seq_len": seq_len,
        "tokens_per_s_per_gpu": rate,
        "mfu_percent": number(last(rf"mfu: +({NUMBER})%", text)),
        "memory_gib": number(last(rf"memory: +({NUMBER})GiB", text)),
        "steps": len(by_step(readings)),
    }
    warnings = _doubts(text, mesh) + ([] if step_s else [_NO_STEP_TIME])
    if step_s and facts["steps"] == 1:
        warnings.append("It has one reading, which may include warm-up.")
    samples_per_s = rate * gpus / seq_len if gpus and seq_len else None
    batch = whole(last(r"global batch size (\d+)", text)) or (
        samples and gpus and samples * gpus // splitting
    )
    return LoggedRun(
        step_s,
        samples_per_s,
        gpus,
        batch,
        settings,
        facts,
        tuple(warnings),
        tokens_only=not step_s,
        paces=paces(readings),
    )


def _model(name: str | None, text: str) -> dict[str, Any]:
    """A flavour keeps its name when its sizes are changed, so those that are printed count."""
    known = built_in_model(name)
    model = MODELS.get(known or "")
    if not isinstance(model, Transformer):
        return {"model.name": known}
    line = last(r"Building \w+ [\w.-]+ with (\w+\(.*)", text) or ""
    sizes = {ours: whole(last(rf"\b{theirs}=(\d+)", line)) for theirs, ours in _SIZES.items()}
    changed = {
        f"model.{key}": size for key, size in sizes.items() if size and size != getattr(model.shape, key)
    }
    return {"model.name": known, **changed}


def _doubts(text: str, mesh: dict[str, int]) -> list[str]:
    doubts = unsupported("torchtitan", text.__contains__)
    if (schedule := last(_SCHEDULE, text)) and schedule not in _SCHEDULES:
        doubts.append(
            f"Its schedule, {schedule}, is not carried over; name the nearest as parallel.schedule."
        )
    if "dp_shard_in_ep" in mesh and mesh.get("tp", 1) > 1:
        doubts.append(
            "Its mesh does not show whether tensor ranks divide the experts; check parallel.expert."
        )
    return doubts


def _mesh(text: str) -> dict[str, int]:
    if listed := last(r"device mesh with parallelism: (.*)", text):
        axes = re.findall(r"(\w+)=(\d+)", listed)
    elif mesh := re.search(r"device mesh with \[(.*?)\], \[(.*?)\]", text):
        axes = [*zip(re.findall(r"\w+", mesh[1]), re.findall(r"\d+", mesh[2]), strict=False)] or [("dp", "1")]
    else:
        axes = []
    return {axis: whole(size) or 1 for axis, size in axes}


def _replica_batch(text: str, known: dict[str, Any]) -> int | None:
    if local := whole(last(r"local batch size (\d+)", text)):
        return local * (whole(last(r"gradient accumulation steps (\d+)", text)) or 1)
    micro_batch: int | None = known.get("training.micro_batch")
    return micro_batch and micro_batch * known.get("training.accumulation", 1)


def _stamped_step_s(text: str) -> float | None:
    stamps = []
    for stamp, step in _STAMPED_STEP.findall(text):
        with suppress(ValueError):
            stamps.append(
                Reading(int(step), (datetime.fromisoformat(stamp) - datetime(2000, 1, 1)).total_seconds())
            )
    gaps = [(end.value - start.value) / (end.step - start.step) for start, end in pairwise(by_step(stamps))]
    return steady_time(forward) if (forward := [gap for gap in gaps if gap > 0]) else None


def _settings(text: str, mesh: dict[str, int]) -> dict[str, Any]:
    micro_batch, samples = whole(last(r"local batch size (\d+)", text)), _replica_batch(text, {})
    if micro_batch and (parts := whole(last(r"with (\d+) microbatches", text))):
        micro_batch = micro_batch // parts or None
    settings = {
        "software.framework": "pytorch",
        "training.micro_batch": micro_batch,
        "training.accumulation": samples // micro_batch if samples and micro_batch else None,
        "training.seq_len": whole(last(r"sequence length (\d+)", text)),
    }
    if not mesh:  # then the lines on what was applied to the model are missing too
        return settings
    copies, shards = (
        mesh.get("dp_replicate", 1),
        math.prod(mesh.get(a, 1) for a in _DATA_AXES if a != "dp_replicate"),
    )
    stages, pipeline = whole(last(r"microbatches and (\d+) stages", text)), mesh.get("pp", 1)
    return settings | {
        **{key: mesh.get(axis, 1) for axis, key in _DEGREES.items()},
        "software.compiled": "with torch.compile" in text,
        "training.precision": "fp8"
        if re.search(r"Float8Linear|Float8 (\w+ scaled )?training", text)
        else None,
        "training.recompute": last(r"Applied (selective|full) activation checkpointing", text) or "none",
        "training.offload": "Applied CPU Offloading" in text,
        "parallel.expert": mesh.get("ep") or mesh.get("dp_shard_in_ep", 0) * mesh.get("cp", 1) or None,
        "parallel.schedule": _SCHEDULES.get(last(_SCHEDULE, text) or ""),
        "parallel.virtual_stages": stages // pipeline if stages and stages > pipeline > 1 else None,
        "parallel.sequence": mesh.get("tp", 1) > 1 or None,
        "parallel.tensor_overlap": bool(re.search(r"Async (Tensor Parallelism|TP)", text)),
        "sync.sharding": "none" if copies > 1 and shards == 1 else "zero3",
        "sync.shard_group": shards if copies > 1 and shards > 1 else None,
    }
