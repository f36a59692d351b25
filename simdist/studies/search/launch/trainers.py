"""A job in its user's trainer: what that makes of it, and the edits to its files that start it."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from simdist.errors import ScenarioError
from simdist.files.hub import is_hub_id
from simdist.files.text import open_source
from simdist.importing.imported_file import NODE_SIZE, NODES
from simdist.importing.trainers import config
from simdist.importing.trainers.arithmetic import Keys
from simdist.importing.trainers.document import Document
from simdist.importing.trainers.editing import differing, edited_to_run, value_in
from simdist.importing.trainers.setup import Setup
from simdist.importing.trainers.table import Trainer, trainer_named
from simdist.job.defaults import fill_unsized
from simdist.job.layout import make_layout
from simdist.job.notes import Notes
from simdist.models.transformer import Transformer
from simdist.scenario.keys import default_of, value_at, with_values
from simdist.scenario.lora_targets import targets_of
from simdist.scenario.schema import Scenario, bytes_per_value, zero_stage_of
from simdist.studies.search.launch.record import UnlaunchableError

# A trainer that cannot be given one of these cannot run the job.
CHOSEN = (
    *("software.framework", "software.fused_loss", "software.fused_kernels"),
    *("training.micro_batch", "training.accumulation", "training.recompute", "training.optimizer"),
    *("training.offload", "training.offload_weights", "training.offload_activations"),
    *("training.lora_rank", "training.base_weights", "training.packing", "training.optimizer_in_backward"),
    *("parallel.tensor", "parallel.context", "parallel.pipeline", "parallel.expert", "parallel.sequence"),
    *("sync.sharding", "sync.shard_group", "sync.keep_gradients"),
)
# These are asked for, but the trainer has the last word.
FOLLOWING = (
    *("software.fused_optimizer", "training.master_weights", "training.autocast", "training.kbit_upcast"),
    *("training.recompute_layers", "sync.overlap", "sync.bucket", "sync.every_pass", "sync.compression.kind"),
)
# These are passed on where the trainer has a key for them.
PASSED_ON = (
    *("software.attention", "software.compiled", "training.precision", "training.seq_len"),
    *("training.lora_targets", "training.lora_dropout", "training.objective", "parallel.tensor_overlap"),
    *("training.pad_to_seq_len", "training.quantized_experts"),
)
# Chosen keys that `_job` settles, as where FSDP offloads both or neither.
_SETTLED = (
    "training.offload",
    "training.offload_weights",
    "training.base_weights",
    "sync.keep_gradients",
    "sync.shard_group",
)
_ATTENTION = ("q", "k", "v", "o")


class TrainerRun(NamedTuple):
    """A job, and its trainer's files before and after they were edited to run it."""

    job: Keys
    before: Setup
    after: Setup
    configurations: dict[str, dict[str, Any]]  # new files, by name
    forced: dict[str, Any]  # the scenario's keys that the trainer sets otherwise


def as_the_trainer_runs(scenario: Scenario) -> Scenario | None:
    """`scenario` with the keys that its trainer forces on it, or None if the trainer cannot run it.

    It is returned as it is if it has no trainer, or if it is wrong whatever runs it.
    """
    try:
        run = trainer_run(scenario)
    except UnlaunchableError:
        return None
    except ScenarioError:
        return scenario
    return with_values(scenario, run.forced) if run else scenario


def trainer_run(written: Scenario) -> TrainerRun | None:
    """None if no trainer runs this code. Raises `UnlaunchableError` if its own cannot run this job."""
    filled, architecture, _, _ = fill_unsized(written, Notes())
    if not isinstance(architecture, Transformer) or not (trainer := _trainer_of(filled)):
        return None
    if filled.sync.kind != "allreduce" or filled.software.framework not in ("pytorch", "deepspeed"):
        raise UnlaunchableError(f"{trainer.title} runs only PyTorch's all-reduce, FSDP and DeepSpeed")
    before = _setup(trainer, written.software.trainer_file)
    before = replace(before, given={NODES: filled.cluster.nodes, NODE_SIZE: filled.cluster.gpus_per_node})
    job = _job(written, filled, architecture.training_defaults.micro_batch)
    if all(is_hub_id(name or "") for name in (written.model.name, before.reading.keys.get("model.name"))):
        job["model.name"] = written.model.name
    try:
        after, configurations = edited_to_run(before, job)
        obstacles = after.reading.obstacles
    except ValueError as error:
        raise UnlaunchableError(f"{trainer.title} refuses it: {error}") from None
    if obstacles:
        raise UnlaunchableError(f"{trainer.title} {obstacles[0]}")
    unmet = list(differing(after, job, CHOSEN))
    if lacking := [
        key for key in unmet if not (key.startswith("software.fused") and value_at(written, key) is None)
    ]:
        wanted = f"{lacking[0]}: {json.dumps(job[lacking[0]])}".replace('"', "")
        raise UnlaunchableError(f"{trainer.title} has no way to say {wanted} in this job")
    forced = {key: job[key] for key in _SETTLED} | {
        key: value_in(after, key, job) for key in (*FOLLOWING, *unmet)
    }
    return TrainerRun(job, before, after, configurations, _changes(forced, written, filled))


def _trainer_of(filled: Scenario) -> Trainer | None:
    """The one that the job names, if it still has that code; or else the Trainer, for Hugging Face's."""
    code = filled.software.model_code
    named = trainer_named(filled.software.trainer or "transformers")
    if named.code == code and filled.software.framework != "megatron":
        return named
    return trainer_named("transformers") if code == "transformers" else None


def _setup(trainer: Trainer, path: str | None) -> Setup:
    """Without its file, a trainer has its defaults."""
    with suppress(OSError, ScenarioError):
        if path and (setup := _read(path, Path(path).stat().st_mtime_ns)) and setup.trainer is trainer:
            return setup
    return Setup(trainer, Document())


@lru_cache(maxsize=8)
def _read(path: str, _modified_ns: int) -> Setup | None:
    file = open_source(Path(path))
    return config.setup_of(file)[0] if config.recognises(file) else None


def _job(written: Scenario, filled: Scenario, usual_micro_batch: int) -> Keys:
    """The keys that the trainer is asked for, less those that the scenario leaves to it."""
    layout, training = make_layout(filled, usual_micro_batch), filled.training
    is_deepspeed, zero_stage = filled.software.framework == "deepspeed", zero_stage_of(filled.sync.sharding)
    is_fsdp = not is_deepspeed and zero_stage > 1
    job = {key: value for key in (*FOLLOWING, *PASSED_ON) if (value := value_at(written, key)) is not None}
    job |= {key: value_at(filled, key) for key in CHOSEN}
    job |= {
        "training.micro_batch": layout.micro_batch,
        "training.accumulation": layout.micro_batches,
        "training.global_batch": layout.global_batch,
        "training.lora_targets": training.lora_targets if training.lora_rank else None,
        "sync.shard_group": layout.shard_group if zero_stage and layout.shard_group < layout.data else None,
        "sync.keep_gradients": filled.sync.keep_gradients and is_fsdp and layout.micro_batches > 1,
        "parallel.sequence": filled.parallel.sequence and layout.tensor > 1,
    }
    if not written.software.trainer_file:
        job["training.precision"] = training.precision
    if not training.lora_rank:
        del job["training.lora_dropout"]
    if not (training.quantized or (training.is_base_wide and not is_deepspeed)):
        job["training.base_weights"] = None
    if is_fsdp and (training.offload or training.offload_weights):  # it moves both or neither
        job |= {"training.offload": True, "training.offload_weights": True}
    shards = layout.shard_group if zero_stage else 1
    targets = targets_of(job["training.lora_targets"] or "")
    modules = [f"{name}_proj" for name in (*_ATTENTION, "gate", "up", "down") if name in targets]
    modules += ["lm_head"] * ("head" in targets)
    is_wide = training.is_base_wide or bytes_per_value(training.precision) == 4
    derived = {
        "fsdp": is_fsdp,
        "zero_stage": zero_stage,
        "nodes": filled.cluster.nodes,
        "gpus": layout.gpus,
        "shards": shards,
        "replicas": layout.data // shards,
        "replica_batch": layout.micro_batch * layout.micro_batches,
        "precision": training.precision,
        "value_bytes": bytes_per_value(training.precision),
        "bucket_mib": round((written.sync.bucket or 0) / 2**20),
        "has_lora": bool(training.lora_rank),
        "is_quantized": bool(training.quantized),
        "frozen_dtype": "float32" if is_wide else "float16" if training.precision == "fp16" else "bfloat16",
        "lora_modules": modules,
        "lora_module_list": ",".join(modules),
    }
    return job | {f"derived.{name}": value for name, value in derived.items()}


def _changes(values: dict[str, Any], written: Scenario, filled: Scenario) -> dict[str, Any]:
    """Those that the scenario neither says nor assumes. None stands for a key's default."""
    changes = {}
    for key, value in values.items():
        value, own = default_of(key) if value is None else value, value_at(written, key)
        is_lossy = key == "sync.compression.kind" and own not in ("none", "fp16")  # the script's own hook
        if value != own and not is_lossy and not (own is None and value == value_at(filled, key)):
            changes[key] = value
    return changes
