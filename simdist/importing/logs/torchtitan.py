"""torchtitan up to 0.5. Every rank prints the tokens that one GPU processed in a second."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from typing import Any

from simdist.advice import Blank, importing_again
from simdist.files.text import SourceFile
from simdist.formatting import letters
from simdist.importing.imported_file import ImportedFile, unsupported
from simdist.importing.logs.timed_runs import (
    NUMBER,
    Log,
    LoggedRun,
    Reading,
    built_in_model,
    by_step,
    imported_log,
    paces,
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
_BUILDING = r"Building (?!device mesh)(\w+ [\w.-]+?)(?: ?with |\s*$)"  # 0.2.2 forgets the space
_FAMILY = r"Model (\w+?)Model\.Config size: "  # all that 0.4 says, beside the parameters
_PARAMETERS = rf"({NUMBER}) total parameters"
_TOKENS = r"(\d+) tokens per DP rank"  # from 0.4 on
_RECOMPUTATION = r"Applied (\w+) (?:activation checkpointing|to \d+ transformer blocks)"
_RECOMPUTES = {
    **dict.fromkeys(["full", "FullAC", "FullActivationRematConfig"], "full"),
    **dict.fromkeys(["selective", "SelectiveAC", "DefaultActivationRematConfig"], "selective"),
}
# 0.2.2: components/quantization/; 0.4: config/transform/quantization.py
_FORMATS = {
    "nvfp4": r"NVFP4Linear|dynamic NVFP4",
    "mxfp8": r"MXFP8Linear|MX training active|MXFP8 MoE training",
    "fp8": r"Float8Linear|Float8 (\w+ scaled )?training",
}
_SIZES = {
    "n_layers": "layers",
    "dim": "hidden",
    "n_heads": "heads",
    "n_kv_heads": "kv_heads",
    "vocab_size": "vocab",
}
_DEGREES = {"tp": "parallel.tensor", "cp": "parallel.context", "pp": "parallel.pipeline"}
_DATA_AXES = ("dp", "dp_replicate", "dp_shard", "dp_shard_mod_ep", "dp_shard_in_ep")
_AXES = {*_DEGREES, *_DATA_AXES, "ep", "etp"}
_SCHEDULE = r"pipeline schedule (\w+)"
_SCHEDULES = {one.pytorch_name: name for name, one in SCHEDULES.items() if one.pytorch_name}


def _no_step_time() -> str:
    advice = importing_again({"training.micro_batch": Blank("B"), "training.seq_len": Blank("S")})
    return (
        "It gives only tokens/s for each GPU, which is no baseline. Import more of the log, or add "
        f"{advice} and any `parallel` keys."
    )


def recognises(file: SourceFile) -> bool:
    """Whether it has a step's line of metrics."""
    return "mfu:" in file.text and bool(_STEP.search(file.plain))


def read(file: SourceFile) -> ImportedFile:
    """A baseline for each run whose step time follows from its batch or its timestamps."""
    log = Log.of(file)
    runs = [_run(part) for part in log.runs(_HEADER, _STEP) if part.readings(_STEP)]
    return imported_log(file, "torchtitan", runs, log.readings(_STEP), "tokens/s per GPU")


def _run(log: Log) -> LoggedRun:
    readings, mesh = log.readings(_STEP), _mesh(log)
    rate, model = steady_rate(readings), log.last(_BUILDING) or _model_of_family(log)
    settings = _settings(log, mesh) | _model(model, log)
    known = {**log.given, **{key: value for key, value in settings.items() if value}}
    splitting = math.prod(known.get(key, 1) for key in _DEGREES.values())
    gpus = splitting * math.prod(mesh.get(axis, 1) for axis in _DATA_AXES) if mesh else log.given_gpus
    samples, seq_len = _replica_batch(log, known), known.get("training.seq_len")
    computed_s = samples * seq_len / (rate * splitting) if samples and seq_len else None
    # Without the mesh, how many GPUs shared a sample is only assumed.
    step_s = (mesh and computed_s) or _stamped_step_s(log) or computed_s
    facts = {
        "model": model,
        "trained_parameters": log.whole(_PARAMETERS),
        "seq_len": seq_len,
        "tokens_per_s_per_gpu": rate,
        "mfu_percent": log.number(rf"mfu: +({NUMBER})%"),
        "memory_gib": log.number(rf"memory: +({NUMBER})GiB"),
        "steps": len(by_step(readings)),
    }
    warnings = _warnings(log, mesh) + ([] if step_s else [_no_step_time()])
    if step_s and facts["steps"] == 1:
        warnings.append("It has one reading, which may include warm-up.")
    samples_per_s = rate * gpus / seq_len if gpus and seq_len else None
    batch = log.whole(r"global batch size (\d+)") or (samples and gpus and samples * gpus // splitting)
    run = LoggedRun(step_s, samples_per_s, gpus, batch, settings, facts, tuple(warnings))
    return replace(run, tokens_only=not step_s, paces=paces(readings))


def _model_of_family(log: Log) -> str | None:
    """The built-in model of the printed family and size, or else the family."""
    family, parameters = log.last(_FAMILY), log.whole(_PARAMETERS)
    for name in (name for name in MODELS if family and letters(name).startswith(letters(family))):
        if MODELS[name].parameters(MODELS[name].training_defaults.one_sample) == parameters:
            return name
    return family


def _model(name: str | None, log: Log) -> dict[str, Any]:
    """A flavour keeps its name when its sizes are changed, so those that are printed count."""
    known = built_in_model(name)
    model = MODELS.get(known or "")
    if not isinstance(model, Transformer):
        return {"model.name": known}
    printed = log.last(r"Building \w+ [\w.-]+? ?with (\w+\(.*|\{[^{}]{0,3000})")
    sizes = {
        ours: Log(printed or "", {}).whole(rf'\b{theirs}(?:=|": )(\d+)') for theirs, ours in _SIZES.items()
    }
    changed = {
        f"model.{key}": size for key, size in sizes.items() if size and size != getattr(model.shape, key)
    }
    return {"model.name": known, **changed}


def _warnings(log: Log, mesh: dict[str, int]) -> list[str]:
    warnings = unsupported("torchtitan", log.text.__contains__)
    if (schedule := log.last(_SCHEDULE)) and schedule not in _SCHEDULES:
        warnings.append(
            f"Its schedule, {schedule}, is not carried over; name the nearest as parallel.schedule."
        )
    if unknown := [axis for axis, size in mesh.items() if size > 1 and axis not in _AXES]:
        warnings.append(f"Its mesh has an unknown axis, {unknown[0]}, whose GPUs are not counted.")
    policy = log.last(_RECOMPUTATION)
    if policy and policy not in _RECOMPUTES:
        warnings.append(f"Its recomputation, {policy}, is not known; name the nearest as training.recompute.")
    elif mesh and not policy and log.last(_TOKENS) and "training.recompute" not in log.given:
        warnings.append(
            "It does not show what was recomputed, so this version's default is assumed, as `selective`; "
            f"if nothing was, add {importing_again({'training.recompute': 'none'})}."
        )
    if _overlaps_experts(log, mesh) and "parallel.expert_overlap" not in log.given:
        warnings.append(
            "It does not show whether DualPipeV overlapped the experts' traffic, which is its default; "
            f"if it did not, add {importing_again({'parallel.expert_overlap': False})}."
        )
    if "dp_shard_in_ep" in mesh and mesh.get("tp", 1) > 1:
        warnings.append(
            "Its mesh does not show whether tensor ranks divide the experts; check parallel.expert."
        )
    return warnings


def _mesh(log: Log) -> dict[str, int]:
    if listed := log.last(r"device mesh with parallelism: (.*)"):
        axes = re.findall(r"(\w+)=(\d+)", listed)
    elif mesh := re.search(r"device mesh with \[(.*?)\], \[(.*?)\]", log.text):
        axes = [*zip(re.findall(r"\w+", mesh[1]), re.findall(r"\d+", mesh[2]), strict=False)] or [("dp", "1")]
    else:
        axes = []
    return {axis: whole(size) or 1 for axis, size in axes}


def _seq_len(log: Log) -> int | None:
    return log.whole(r"(?:sequence|maximum context) length (\d+)")


def _local_batch(log: Log) -> int | None:
    """The samples of one replica in one round of accumulation. Documents are packed to fill them."""
    tokens, seq_len = log.whole(_TOKENS), _seq_len(log)
    if tokens and seq_len and not tokens % seq_len:
        return tokens // seq_len
    return log.whole(r"local batch size (\d+)")


def _recomputation(log: Log) -> str | None:
    if policy := log.last(_RECOMPUTATION):
        return _RECOMPUTES.get(policy)
    return log.given.get("training.recompute", "selective") if log.last(_TOKENS) else "none"


def _overlaps_experts(log: Log, mesh: dict[str, int]) -> bool:
    """0.2.2 does by default, and then refuses to recompute (distributed/dual_pipe_v.py). 0.4 cannot."""
    is_able = log.last(_SCHEDULE) == "DualPipeV" and mesh.get("ep", 1) > 1
    is_wanted = log.given.get("parallel.expert_overlap", True)
    return is_able and is_wanted and not (log.last(_RECOMPUTATION) or log.last(_TOKENS))


def _replica_batch(log: Log, known: dict[str, Any]) -> int | None:
    if local := _local_batch(log):
        return local * (log.whole(r"gradient accumulation steps (\d+)") or 1)
    micro_batch: int | None = known.get("training.micro_batch")
    return micro_batch and micro_batch * known.get("training.accumulation", 1)


def _stamped_step_s(log: Log) -> float | None:
    stamps = []
    for stamp, step in _STAMPED_STEP.findall(log.text):
        with suppress(ValueError):
            stamps.append(
                Reading(int(step), (datetime.fromisoformat(stamp) - datetime(2000, 1, 1)).total_seconds())
            )
    gaps = [(end.value - start.value) / (end.step - start.step) for start, end in pairwise(by_step(stamps))]
    return steady_time(forward) if (forward := [gap for gap in gaps if gap > 0]) else None


def _settings(log: Log, mesh: dict[str, int]) -> dict[str, Any]:
    micro_batch, samples = _local_batch(log), _replica_batch(log, {})
    if micro_batch and (parts := log.whole(r"with (\d+) microbatches")):
        micro_batch = micro_batch // parts or None
    settings = {
        "software.framework": "pytorch",
        "software.model_code": "native",  # also beside a config.json
        "training.micro_batch": micro_batch,
        "training.accumulation": samples // micro_batch if samples and micro_batch else None,
        "training.seq_len": _seq_len(log),
    }
    if not mesh:  # then the lines on what was applied to the model are missing too
        return settings
    copies = mesh.get("dp_replicate", 1)
    shards = math.prod(mesh.get(axis, 1) for axis in _DATA_AXES if axis != "dp_replicate")
    narrow = next((name for name, sign in _FORMATS.items() if re.search(sign, log.text)), None)
    stages, pipeline = log.whole(r"microbatches and (\d+) stages"), mesh.get("pp", 1)
    splits_both = min(mesh.get("ep", 1), mesh.get("tp", 1)) > 1
    offloads = "Applied CPU Offloading" in log.text
    return settings | {
        **{key: mesh.get(axis, 1) for axis, key in _DEGREES.items()},
        "software.compiled": "with torch.compile" in log.text,
        "software.cuda_graphs": "Recorded CUDA graph" in log.text,
        "training.precision": narrow,
        "training.recompute": _recomputation(log),
        "training.offload": offloads,
        "training.offload_weights": offloads,
        "parallel.expert": mesh.get("ep") or mesh.get("dp_shard_in_ep", 0) * mesh.get("cp", 1) or None,
        "parallel.expert_overlap": _overlaps_experts(log, mesh),
        "parallel.split_experts": mesh["etp"] > 1 if splits_both and "etp" in mesh else None,
        "parallel.schedule": _SCHEDULES.get(log.last(_SCHEDULE) or ""),
        "parallel.virtual_stages": stages // pipeline if stages and stages > pipeline > 1 else None,
        "parallel.sequence": mesh.get("tp", 1) > 1 or None,
        "parallel.tensor_overlap": bool(re.search(r"Async (Tensor Parallelism|TP)", log.text)),
        "sync.sharding": "none" if copies > 1 and shards == 1 else "zero3",
        "sync.shard_group": shards if copies > 1 and shards > 1 else None,
        # Only from 0.4 on is the replicas' all-reduce held back (0.2.2: train.py; 0.4: training_engine.py).
        "sync.every_pass": not log.last(_TOKENS) if copies > 1 and pipeline == 1 else None,
    }
