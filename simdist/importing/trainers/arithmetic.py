"""The scenario keys that a file gives only through others, or together with its model."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from math import inf, prod
from typing import Any

from simdist.errors import ScenarioError
from simdist.formatting import counted, shown
from simdist.importing.imported_file import NODE_SIZE, NODES, usual_node_size
from simdist.importing.trainers.document import as_text
from simdist.job.model import find_model
from simdist.job.pipeline_schedules import SCHEDULES
from simdist.models.transformer import Transformer
from simdist.models.transformer_shape import Shape
from simdist.scenario.lora_targets import ALL_LINEAR, standard_spelling, targets_of
from simdist.scenario.schema import Model

Keys = dict[str, Any]

_SPLITS = ("parallel.tensor", "parallel.context", "parallel.pipeline")


def work_out(keys: Keys, builders: Mapping[str, str], given: Mapping[str, Any]) -> list[str]:
    """Sets the scenario keys that follow from those under `derived.`, and returns what had to be assumed.

    `given` has the user's own keys. Raises `ValueError` for figures that contradict one another.
    """
    if builder := keys.get("derived.builder"):
        keys["model.name"] = _hub_id(str(builder), builders)
    caveats = [*_targets(keys), *_size(keys, given), *_stages(keys), *_recomputed_layers(keys)]
    _batch(keys)
    if steps := keys.get("derived.epoch_steps"):
        keys["run.steps"] = max(round(steps * keys.pop("derived.epochs", 1)), 1)
    if keys.get("derived.pad_multiple", 0) >= keys.get("training.seq_len", inf):
        keys["training.pad_to_seq_len"] = True
    for key in (*_SPLITS, "parallel.expert"):
        if keys.get(key) == 1:
            del keys[key]
    return caveats


def shape_of(keys: Mapping[str, Any]) -> Shape | None:
    """Of the model that the keys name, or None if it cannot be had."""
    named = ((key.removeprefix("model."), value) for key, value in keys.items() if key.startswith("model."))
    return _shape(tuple(named))


@cache
def _shape(model: tuple[tuple[str, Any], ...]) -> Shape | None:
    with suppress(ScenarioError):
        _, architecture = find_model(Model.model_construct(**dict(model)))
        return architecture.shape if isinstance(architecture, Transformer) else None
    return None


def _hub_id(builder: str, builders: Mapping[str, str]) -> str:
    """An unknown builder keeps its name, which a prediction refuses unless the user names another model."""
    name = re.sub(r"^(\w+\.)+(?=[a-z])(q?lora_)?", "", builder.lower())
    ids = (match.expand(to) for pattern, to in builders.items() if (match := re.fullmatch(pattern, name)))
    return next(ids, "").replace("_", ".") or name


def _targets(keys: Keys) -> Iterator[str]:
    if not keys.get("training.lora_rank"):
        return
    known: list[str] = []
    unknown: list[str] = []
    for word in re.findall(r"[^\s,]+", as_text(keys.get("training.lora_targets"))):
        try:
            known += targets_of(word)
        except ValueError:  # a path or a pattern may still name its matrices
            named = _matrices_in(word)
            known += named
            unknown += [] if named else [word]
    keys["training.lora_targets"] = standard_spelling(" ".join(known) or ALL_LINEAR)
    if unknown:
        instead = "are left out" if known else "are taken to be on every linear layer"
        yield f"Adapters on {', '.join(map(shown, unknown[:3]))} are not modelled, and {instead}."


def _matrices_in(pattern: str) -> list[str]:
    names = re.findall(r"(?<![a-z])(qkv|q|k|v|o|gate|up|down)(?![a-z])", pattern) if "proj" in pattern else []
    return list(targets_of(" ".join(names)))


def _size(keys: Keys, given: Mapping[str, Any]) -> Iterator[str]:
    split = prod(keys.get(key, 1) for key in _SPLITS)
    shards, replicas = keys.get("derived.shards"), keys.get("derived.replicas", 1)
    node = given.get(NODE_SIZE) or usual_node_size(given)
    gpus = keys.get("derived.gpus") or (shards and shards * replicas * split)
    least = max(split * replicas, keys.get("parallel.expert", 1) * keys.get("parallel.pipeline", 1))
    usual = node * given.get(NODES, 1)
    if not gpus and least > usual:
        gpus = least
        yield f"It does not give the number of GPUs, so {gpus} are assumed: the fewest that its layout needs."
    if gpus:
        nodes = keys.get("derived.nodes") or -(-gpus // node)
        if gpus % nodes:
            raise ValueError(f"{counted(gpus, 'GPU')} cannot be divided among {nodes} machines")
        keys[NODES], keys[NODE_SIZE] = nodes, (node := gpus // nodes)
    elif replicas > 1:
        yield f"Its {replicas} shard groups are sized for {usual} GPUs (sync.shard_group)."
    data = (gpus or usual) // split
    is_fsdp = keys.get("software.framework") == "pytorch" and keys.get("sync.sharding") != "none"
    if is_fsdp and shards == keys.get("parallel.context", 1) == 1 and "derived.gpus" not in keys:
        keys["sync.sharding"] = "none"
    elif is_fsdp and replicas > 1:
        keys["sync.shard_group"] = shards or max(data // replicas, 1)
    elif is_fsdp and keys.get("derived.shards_by_node"):
        keys["sync.shard_group"] = node
        if not gpus and NODE_SIZE not in given:
            yield f"It shards within each node, which is taken to have {node} GPUs (sync.shard_group)."
    if keys.get("derived.sums_every_pass") and replicas > 1 and keys.get("parallel.pipeline", 1) == 1:
        keys["sync.every_pass"] = True


def _batch(keys: Keys) -> None:
    if batch := keys.get("derived.replica_batch"):
        keys["training.accumulation"] = max(batch // keys["training.micro_batch"], 1)
    if "training.global_batch" in keys:  # it stays fixed along a curve, and the accumulation follows
        keys.pop("training.accumulation", None)


def _stages(keys: Keys) -> Iterator[str]:
    if not (name := keys.get("derived.schedule")):
        return
    named = (one for one in SCHEDULES.values() if (one.pytorch_name or "").lower() == str(name).lower())
    if not (schedule := next(named, None)):
        yield f"Its pipeline schedule, {name}, is not modelled; 1F1B stands in for it."
        return
    keys["parallel.schedule"] = schedule.name
    if (
        schedule.virtual_stages > 1
        and (each := keys.get("derived.layers_per_stage"))
        and (shape := shape_of(keys))
    ):
        keys["parallel.virtual_stages"] = max(round(shape.layers / each / keys["parallel.pipeline"]), 2)


def _recomputed_layers(keys: Keys) -> Iterator[str]:
    if (every := keys.get("derived.recompute_every", 1)) == 1:
        return
    if shape := shape_of(keys):
        keys["training.recompute"] = "none"
        keys["training.recompute_layers"] = shape.layers // every // keys.get("parallel.pipeline", 1)
    else:
        yield f"It recomputes one layer in {every}, and is timed as recomputing all."
