"""The edits that make a trainer's files describe another job. Each is judged by reading the files again."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from simdist.importing.trainers.arithmetic import Keys
from simdist.importing.trainers.document import Document, flattened
from simdist.importing.trainers.setup import ACCELERATE, Setup, deepspeed_config
from simdist.importing.trainers.table import Rule, filled_in, trainer_named
from simdist.units import parse_size

DEEPSPEED_FILE, ACCELERATE_FILE = "simdist_deepspeed.json", "simdist_accelerate.yaml"

# What a trainer does where a reading says nothing, if that is not "off".
_UNSET = {
    **dict.fromkeys(("parallel.tensor", "parallel.context", "parallel.pipeline", "parallel.expert"), 1),
    "training.objective": "plain",
    "sync.compression.kind": "none",
}
_DISTRIBUTION = (
    "software.framework",
    "sync.sharding",
    "sync.shard_group",
    "training.offload",
    "training.offload_weights",
)
_IN_DEEPSPEEDS_FILE = (
    "training.micro_batch",
    "training.accumulation",
    "training.optimizer",
    "sync.overlap",
    "sync.bucket",
)
_FSDP_KEYS = ("fsdp", "fsdp_config", "fsdp_version")


def edited_to_run(setup: Setup, job: Keys) -> tuple[Setup, dict[str, dict[str, Any]]]:
    """`setup`, changed as far as its trainer allows to run `job`, and the new configurations, by file name.

    `job` has scenario keys, and those under `derived.` that the tables write. A key that it lacks may have
    any value. Raises `ValueError` if the files then contradict themselves.
    """
    setup = _with_copies(setup, job)
    setup, files = _redistributed(setup, job) if setup.trainer.code == "transformers" else (setup, {})
    for write in setup.trainer.writes:
        setup = _written(setup, write, job)
    return _with_copies(setup, job), files  # a write may have brought more defaults into play


def differing(setup: Setup, job: Keys, keys: Iterable[str]) -> Iterator[str]:
    """Those of the `keys` in which the files describe something else than `job`."""
    return (key for key in keys if key in job and (value_in(setup, key, job) or None) != (job[key] or None))


def value_in(setup: Setup, key: str, job: Keys) -> Any:
    """A key as the files give it on the GPUs of `job`, in a scenario's own units."""
    keys, replicas = setup.reading.keys, job["derived.shards"] * job["derived.replicas"]
    value = keys.get(key, _UNSET.get(key))
    if key == "training.accumulation" and "training.global_batch" in keys:
        return keys["training.global_batch"] / keys["training.micro_batch"] / replicas
    if key == "sync.shard_group" and value and value >= replicas:
        return None
    return parse_size(value) if key == "sync.bucket" and value else value


def changes_between(old: Setup, new: Setup) -> dict[str, Any]:
    """The keys of the trainer's own file that differ, as it spells them. None removes a key or a block."""
    before, after = old.document.values, new.document.values
    changes = {key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)}
    return {
        old.document.names.get(key) or old.trainer.written_as.get(key, key): value
        for key, value in changes.items()
        if _is_worth_saying(key, value, changes, old, new)
    }


def _is_worth_saying(key: str, value: Any, changes: Mapping[str, Any], old: Setup, new: Setup) -> bool:
    block, is_new = key.rpartition(".")[0], key not in old.document.values
    if key.startswith("file.") or (block in changes and changes[block] is None and value is None):
        return False
    if any(other.startswith(f"{key}.") for other in new.document.values):  # its own keys say it
        return False
    return not (is_new and value is False and not block and _edited(new, {key: None}).reading == new.reading)


def _with_copies(setup: Setup, job: Keys) -> Setup:
    copies = {key: name for key, name in setup.trainer.copies.items() if not key.startswith("derived.")}
    return _edited(
        setup, {copies[key]: job[key] for key in differing(setup, job, copies) if job[key] is not None}
    )


def _written(setup: Setup, write: Rule, job: Keys) -> Setup:
    def lookup(key: str) -> Any:
        return job[key] if key in job else setup.value(key)

    if not write.applies(setup.value, job.get) or (
        write.differing and not any(differing(setup, job, write.differing))
    ):
        return setup
    return _edited(setup, {key: filled_in(value, lookup) for key, value in write.assignments.items()})


def _edited(setup: Setup, edits: Mapping[str, Any]) -> Setup:
    """A value that the trainer would take anyway is not written."""
    needed = {key: value for key, value in edits.items() if value != setup.value(key)}
    return replace(setup, document=setup.document.edited(needed)) if needed else setup


def _redistributed(setup: Setup, job: Keys) -> tuple[Setup, dict[str, dict[str, Any]]]:
    """Hugging Face's trainers take DeepSpeed from a file of its own, and most take FSDP from accelerate's."""
    is_deepspeed = job["software.framework"] == "deepspeed"
    if not any(differing(setup, job, _DISTRIBUTION + _IN_DEEPSPEEDS_FILE * is_deepspeed)):
        return setup, {}
    by_accelerate = job["derived.fsdp"] and setup.trainer.fsdp == ACCELERATE
    cleared = () if job["derived.fsdp"] and not by_accelerate else _FSDP_KEYS
    edits = dict.fromkeys(cleared) | {"deepspeed": DEEPSPEED_FILE if is_deepspeed else None}
    own = dict(setup.deepspeed_keys)
    if any(differing(setup, job, ["training.optimizer"])):
        own.pop("optimizer", None)
    setup = replace(_edited(setup, edits), deepspeed=None)
    if is_deepspeed:
        config = {"gradient_clipping": "auto"} | own | _deepspeed(job)
        return replace(setup, deepspeed=deepspeed_config(config)), {DEEPSPEED_FILE: config}
    if by_accelerate:
        config = _accelerate(job)
        launcher = Document.of(dict(flattened(config)), trainer_named(ACCELERATE).aliases)
        return replace(setup, accelerate=launcher), {ACCELERATE_FILE: config}
    return setup, {}


def _deepspeed(job: Keys) -> dict[str, Any]:
    """The Trainer fills in each "auto" from its own arguments."""
    zero: dict[str, Any] = {"stage": job["derived.zero_stage"]}
    if (overlap := job.get("sync.overlap")) is not None:
        zero["overlap_comm"] = overlap
    if bucket := job.get("sync.bucket"):
        zero["reduce_bucket_size"] = max(round(bucket / job["derived.value_bytes"]), 1)
    for part, key in (("optimizer", "training.offload"), ("param", "training.offload_weights")):
        zero |= {f"offload_{part}": {"device": "cpu", "pin_memory": True}} if job[key] else {}
    if zero["stage"] == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    automatic = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    precisions = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
    return {"zero_optimization": zero, **precisions, **dict.fromkeys(automatic, "auto")}


def _accelerate(job: Keys) -> dict[str, Any]:
    precision = job["derived.precision"]
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP",
        "mixed_precision": precision if precision in ("bf16", "fp16", "fp8") else "no",
        "num_machines": job["derived.nodes"],
        "num_processes": job["derived.gpus"],
        "fsdp_config": {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": job["sync.sharding"] == "zero3",
            "fsdp_offload_params": job["training.offload"],
            "fsdp_cpu_ram_efficient_loading": not job["derived.is_quantized"],
            "fsdp_state_dict_type": "FULL_STATE_DICT",
        },
    }
    mesh = {
        "parallelism_config_dp_replicate_size": job["derived.replicas"],
        "parallelism_config_dp_shard_size": job["derived.shards"],
    }
    return config | ({"parallelism_config": mesh} if job["sync.shard_group"] else {})
