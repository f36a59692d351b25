"""One layout among those that a search chooses from."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple, get_args

from simdist.scenario.keys import SECTIONS
from simdist.scenario.schema import Framework, Recompute, Scenario, Schedule, Sharding

_RECOMPUTES, _SHARDINGS = get_args(Recompute), get_args(Sharding)  # from the mildest up


class Choice(NamedTuple):
    """The fields up to `servers` are scenario keys. The rest follow from them."""

    tensor: int
    context: int
    pipeline: int
    expert: int
    micro_batch: int
    schedule: Schedule
    virtual_stages: int
    sequence: bool
    recompute: Recompute
    sharding: Sharding
    shard_group: int | None
    kind: str
    servers: int | None
    data: int
    micro_batches: int
    framework: Framework

    @property
    def without_batch(self) -> tuple[object, ...]:
        return self[:4] + self[5:-2]

    @property
    def family(self) -> Hashable:
        """What sets results apart: layouts that agree on this are variations on one idea."""
        return self.tensor, self.context > 1, self.pipeline, self.expert, self.sharding == "zero3", self.kind

    @property
    def complexity(self) -> tuple[int, ...]:
        """How many things it adds to plain data parallelism, and then how drastic those are."""
        features = (
            *(degree > 1 for degree in (self.tensor, self.context, self.pipeline, self.expert)),
            self.schedule != "1f1b",
            self.recompute != "none",
            self.sharding != "none",
            self.shard_group is not None,
            self.kind == "ps",
        )
        levels = _RECOMPUTES.index(self.recompute), _SHARDINGS.index(self.sharding)
        return sum(features), self.kind == "ps", self.context > 1, *levels


KEYS = {
    "parallel.tensor": "tensor",
    "parallel.context": "context",
    "parallel.pipeline": "pipeline",
    "parallel.expert": "expert",
    "parallel.schedule": "schedule",
    "parallel.virtual_stages": "virtual_stages",
    "parallel.sequence": "sequence",
    "training.micro_batch": "micro_batch",
    "training.recompute": "recompute",
    "sync.sharding": "sharding",
    "sync.shard_group": "shard_group",
    "sync.kind": "kind",
    "sync.servers": "servers",
}

# These tune one way of synchronising, and would hobble or idle under another.
_OF_ONE_KIND = "transport", "algorithm", "local_reduce", "placement", "colocated", "server_replicas"


def keys_of(choice: Choice, scenario: Scenario) -> dict[str, Any]:
    """The dotted keys that turn `scenario` into this layout. None unsets a key."""
    keys = {key: getattr(choice, field) for key, field in KEYS.items()}
    keys |= {key: None for key, value in keys.items() if value == _default(key)}
    keys["training.accumulation"] = None  # it follows, and would pin the micro-batch
    keys["training.global_batch"] = choice.data * choice.micro_batch * choice.micro_batches
    if scenario.software.framework is None or scenario.has_kept("software.framework"):
        keys["software.framework"] = None  # the user named none, so it follows the layout
    if choice.pipeline == 1:
        keys |= dict.fromkeys(["parallel.schedule", "parallel.virtual_stages"])
    if choice.tensor == 1:
        keys |= dict.fromkeys(["parallel.sequence", "parallel.tensor_overlap", "parallel.split_experts"])
    if choice.kind != scenario.sync.kind:
        keys |= {f"sync.{name}": None for name in _OF_ONE_KIND}
    return keys


def sketched(choice: Choice, scenario: Scenario) -> Scenario:
    """`scenario` with this layout, many times faster than by `override`. Its baselines are dropped."""
    updates: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in keys_of(choice, scenario).items():
        section, name = key.split(".")
        updates[section][name] = _default(key) if value is None else value
    sections = {name: getattr(scenario, name).model_copy(update=update) for name, update in updates.items()}
    return scenario.model_copy(update={**sections, "baselines": ()})


@cache
def _default(key: str) -> Any:
    section, name = key.split(".")
    return SECTIONS[section].model_fields[name].default
