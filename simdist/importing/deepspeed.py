"""DeepSpeed's JSON configuration, as version 0.20 reads it in runtime/{config,engine}.py."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from simdist.files.text import SourceFile, value_at
from simdist.formatting import shown
from simdist.importing.imported_file import ImportedFile, known, unsupported
from simdist.scenario.values import unmistakable

KIND = "deepspeed-config"
AUTO = "auto"

_SIGNS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_LAX = re.compile(r'("[^"\n]*")|(?://|#).*|,(?=\s*[}\]])')  # a string, a comment or a trailing comma
_LONGEST_LAX_TEXT = 100_000
_BATCH_KEYS = {
    "training.global_batch": "train_batch_size",
    "training.micro_batch": "train_micro_batch_size_per_gpu",
    "training.accumulation": "gradient_accumulation_steps",
}
_BUCKET, _OVERLAP = "zero_optimization.reduce_bucket_size", "zero_optimization.overlap_comm"
_OPTIMIZERS = ("adam", "lamb", "sgd", "muon")  # as a part of its name, such as FusedAdam
_NARROW_MASTER = ("bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states")
_SENT_AS, _SUMMED_AS = "communication_data_type", "data_types.grad_accum_dtype"
_TYPE_BYTES = {"fp32": 4, "float32": 4, "float": 4}
_TYPE_BYTES |= {"fp16": 2, "float16": 2, "half": 2, "bf16": 2, "bfloat16": 2}
_PRECISIONS = {
    "bf16.enabled": "bf16",
    "bfloat16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "amp.enabled": "fp16",
}


class _DeepSpeedConfig:
    """Values by dotted path. One that is "auto" reads as absent."""

    def __init__(self, file: SourceFile) -> None:
        self.file = file

    def written(self, path: str) -> Any:
        return value_at(self.file.json, path)

    def count(self, path: str, least: int = 1) -> int | None:
        value = self.written(path)
        if value in (None, AUTO):
            return None
        if type(value) not in (int, float) or not least <= value < 1e15 or value != math.floor(value):
            raise self.file.refusal(f"{path}: expected a whole number from {least} up, not {shown(value)}")
        return int(value)

    def flag(self, path: str) -> bool | None:
        value = self.written(path)
        if value not in (None, AUTO, True, False):
            raise self.file.refusal(f"{path}: expected true or false, not {shown(value)}")
        return None if value in (None, AUTO) else bool(value)

    def if_auto(self, path: str) -> str | None:
        return AUTO if self.written(path) == AUTO else None

    def is_on(self, path: str) -> bool:
        return self.written(path) not in (None, False, AUTO, "none")

    def type_bytes(self, path: str) -> int | None:
        return _TYPE_BYTES.get(str(self.written(path)).lower().removeprefix("torch."))


def recognises(file: SourceFile) -> bool:
    """Whether it is JSON with a key of DeepSpeed's, other than the Trainer's saved state, which has one."""
    document = _strict(file).json
    return isinstance(document, dict) and bool(_SIGNS & set(document)) and "log_history" not in document


def read(file: SourceFile) -> ImportedFile:
    """The batch, precision, optimizer and ZeRO settings. A value that is "auto" sets nothing."""
    config = _DeepSpeedConfig(_strict(file))
    stage = _stage(config)
    settings = known({**_software(config), **_training(config, stage), **_sync(config, stage)})
    summary = _summary(config, stage, settings)
    return ImportedFile(KIND, summary, _facts(config, stage), settings, warnings=tuple(_warnings(config)))


def auto_bucket(file: ImportedFile, hidden: int, precision: str | None) -> str | None:
    """The bucket for a model of this width, if `file` is a configuration that leaves it "auto".

    The Trainer makes it hidden² values (transformers 5.27: integrations/deepspeed.py).
    """
    is_auto = file.kind == KIND and file.facts["zero_stage"] != 0 and file.facts["reduce_bucket_size"] == AUTO
    return _bucket(hidden**2, precision) if is_auto else None


def _bucket(values: int, precision: str | None) -> str:
    megabytes = values * (4 if precision in ("fp32", "tf32") else 2) / 1e6
    return str(unmistakable("sync.bucket", f"{megabytes:.12g} MB"))


def _strict(file: SourceFile) -> SourceFile:
    """DeepSpeed allows comments and trailing commas."""
    if (
        file.json is not None
        or len(file.text) > _LONGEST_LAX_TEXT
        or not any(sign in file.text for sign in _SIGNS)
    ):
        return file
    return replace(file, text=_LAX.sub(r"\1", _LAX.sub(r"\1", file.text)))  # a comment may hide the comma


def _facts(config: _DeepSpeedConfig, stage: int | None) -> dict[str, Any]:
    counts = [*_BATCH_KEYS.values(), _BUCKET]
    flags = {"fp16": "fp16.enabled", "bf16": "bf16.enabled", "overlap_comm": _OVERLAP}
    return {
        "zero_stage": stage,
        "auto_values": _count_autos(config.file.json),
        **{path.rpartition(".")[2]: config.if_auto(path) or config.count(path) for path in counts},
        **{name: config.if_auto(path) or config.flag(path) for name, path in flags.items()},
        "offload_optimizer": _offloaded_to(config, "optimizer"),
        "offload_param": _offloaded_to(config, "param"),
    }


def _stage(config: _DeepSpeedConfig) -> int | None:
    """None if it is "auto"."""
    block = config.written("zero_optimization")
    if block is not None and not isinstance(block, dict):  # early versions took only true or false
        return int(bool(config.flag("zero_optimization")))
    stage = config.count("zero_optimization.stage", least=0)
    if stage and stage > 3:
        raise config.file.refusal(f"zero_optimization.stage: expected 0 to 3, not {stage}")
    return None if config.if_auto("zero_optimization.stage") else stage or 0


def _software(config: _DeepSpeedConfig) -> dict[str, Any]:
    is_adam = str(config.written("optimizer.type")).lower() in ("adam", "adamw")
    is_fused = not config.is_on("optimizer.params.torch_adam")
    return {"software.framework": "deepspeed", "software.fused_optimizer": is_fused if is_adam else None}


def _training(config: _DeepSpeedConfig, stage: int | None) -> dict[str, Any]:
    batch = {key: config.count(name) for key, name in _BATCH_KEYS.items()}
    if all(batch.values()):  # together they fix the number of GPUs, which a curve varies
        batch = batch | {"training.accumulation": None}
    return batch | {
        "training.precision": _precision(config),
        "training.master_weights": "none" if all(map(config.flag, _NARROW_MASTER)) else None,
        "training.optimizer": _optimizer(config),
        "training.offload": bool(_offloaded_to(config, "optimizer")) or None,
        "training.offload_weights": (stage == 3 and bool(_offloaded_to(config, "param"))) or None,
        "parallel.tensor": config.count("tensor_parallel.autotp_size", least=0) or None,
    }


def _optimizer(config: _DeepSpeedConfig) -> str | None:
    named = str(config.written("optimizer.type")).lower()
    optimizer = next((name for name in _OPTIMIZERS if name in named), None)
    return "momentum" if optimizer == "sgd" and config.is_on("optimizer.params.momentum") else optimizer


def _precision(config: _DeepSpeedConfig) -> str | None:
    chosen = {precision for path, precision in _PRECISIONS.items() if config.flag(path)}
    if len(chosen) > 1:
        raise config.file.refusal("fp16 and bf16 are both enabled, which DeepSpeed refuses too")
    if chosen or config.flag("torch_autocast.enabled") or any(config.if_auto(path) for path in _PRECISIONS):
        return next(iter(chosen), None)
    return "fp32"


def _sync(config: _DeepSpeedConfig, stage: int | None) -> dict[str, Any]:
    halved = "fp16" if config.type_bytes(_SENT_AS) == 2 and _precision(config) in (None, "fp32") else None
    if not stage:
        one_bit = str(config.written("optimizer.type")).lower().startswith(("onebit", "zeroone"))
        return {
            "sync.sharding": None if stage is None else "none",
            "sync.compression.kind": "1bit" if one_bit else halved,
        }
    overlap, values = config.flag(_OVERLAP), config.count(_BUCKET)
    group = config.written("zero_optimization.mics_shard_size")
    return {
        "sync.sharding": f"zero{stage}",
        "sync.overlap": stage == 3 if overlap is None else overlap,  # DeepSpeed's default
        "sync.bucket": values and _bucket(values, _precision(config)),
        "sync.compression.kind": halved,
        "sync.shard_group": group if type(group) is int and group > 0 else None,
    }


def _offloaded_to(config: _DeepSpeedConfig, part: str) -> str | None:
    if config.is_on(path := f"zero_optimization.offload_{part}.device"):
        return str(config.written(path))
    earlier_name = "cpu_offload" if part == "optimizer" else "cpu_offload_params"
    return "cpu" if config.flag(f"zero_optimization.{earlier_name}") else None


def _summary(config: _DeepSpeedConfig, stage: int | None, settings: dict[str, Any]) -> tuple[str, ...]:
    parts = [f"ZeRO stage {stage}" if stage else "no ZeRO" if stage == 0 else "any ZeRO stage"]
    parts += [settings[key] for key in ("training.precision", "training.optimizer") if key in settings]
    parts += ["the optimizer offloaded"] if "training.offload" in settings else []
    parts += ["the weights offloaded"] if "training.offload_weights" in settings else []
    parts += [f"{name} {count:,}" for name in _BATCH_KEYS.values() if (count := config.count(name))]
    that_matter = [*_BATCH_KEYS.values(), "fp16.enabled", "bf16.enabled", "zero_optimization.stage"]
    autos = [path for path in that_matter if config.if_auto(path)]
    left = [f'Left to the scenario or its defaults, being "auto": {", ".join(autos)}.'] if autos else []
    if stage != 0 and config.if_auto(_BUCKET):
        left.append('Its "auto" bucket holds hidden² values, and is set if the import has a model.')
    return (f"DeepSpeed with {', '.join(parts)}.", *left)


def _warnings(config: _DeepSpeedConfig) -> Iterator[str]:
    yield from unsupported("deepspeed", config.written)
    for path, what in ((_SENT_AS, "sent"), (_SUMMED_AS, "accumulated")):
        if config.type_bytes(path) == 4 and _precision(config) != "fp32":
            yield f"Gradients are {what} in 32 bits ({path}), which is not carried over: 16 are counted."
    if config.flag(_NARROW_MASTER[0]) and not config.flag(_NARROW_MASTER[1]):
        yield "Its master weights are in bf16 and its optimizer's state is not; both are counted in 32 bits."
    if config.is_on("activation_checkpointing"):
        yield "It does not say whether the model checkpoints its activations; if so, set training.recompute."
    if "nvme" in (_offloaded_to(config, "optimizer"), _offloaded_to(config, "param")):
        yield "Offloading to NVMe is timed as offloading to host memory, which is faster."
    if (config.count("zero_optimization.zero_hpz_partition_size", least=0) or 1) > 1:
        yield "ZeRO++'s copy of the weights in each node is not modelled; sync.shard_group comes nearest."
    named = config.written("optimizer.type")
    if named not in (None, AUTO) and not _optimizer(config):
        yield f"The optimizer {shown(named)} is not modelled; the model's usual one stands in for it."


def _count_autos(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_count_autos, value.values()))
    return int(value == AUTO)
