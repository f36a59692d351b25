"""One layout among those that a search chooses from, and the keys that stay fixed in all of them."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple, get_args

from simdist.advice import spelled
from simdist.errors import refusal, suggest
from simdist.formatting import tidy_key
from simdist.job.defaults import fill
from simdist.job.notes import Notes
from simdist.job.pipeline_schedules import PLAIN
from simdist.models.convnet import ConvNet
from simdist.models.fully_connected import Counted
from simdist.models.layer import Architecture
from simdist.models.profile import Profile
from simdist.scenario.keys import default_of, is_within, with_values
from simdist.scenario.loading import override
from simdist.scenario.schema import Recompute, Scenario, Sharding
from simdist.scenario.settings import Settings
from simdist.studies.search.stack import FRAMEWORK, STACK_KEYS, Variant, names_framework

_RECOMPUTES, _SHARDINGS = get_args(Recompute), get_args(Sharding)  # from the mildest up

_UNSET = {"parallel.schedule": PLAIN.name, "parallel.virtual_stages": 1}  # without a pipeline


class Choice(NamedTuple):
    """The fields up to `servers` are scenario keys, and so is what `variant` holds. The rest follow."""

    tensor: int
    context: int
    pipeline: int
    expert: int
    micro_batch: int
    schedule: str
    virtual_stages: int
    sequence: bool
    recompute: Recompute
    sharding: Sharding
    shard_group: int | None
    kind: str
    servers: int | None
    data: int
    micro_batches: int
    framework: str
    variant: Variant = ()

    def with_micro_batch(self, size: int) -> "Choice":
        """On the same global batch."""
        return self._replace(micro_batch=size, micro_batches=self.micro_batch * self.micro_batches // size)

    @property
    def family(self) -> Hashable:
        """What sets results apart: layouts that agree on this are variations on one idea."""
        return self.tensor, self.context > 1, self.pipeline, self.expert, self.sharding == "zero3", self.kind

    @property
    def complexity(self) -> tuple[int, ...]:
        """How many things it adds to plain data parallelism, and then how drastic those are."""
        features = (
            *(degree > 1 for degree in (self.tensor, self.context, self.pipeline, self.expert)),
            self.schedule != PLAIN.name,
            self.recompute != "none",
            self.sharding != "none",
            self.shard_group is not None,
            self.kind == "ps",
            *(value is True or key == FRAMEWORK for key, value in self.variant),
        )
        levels = _RECOMPUTES.index(self.recompute), _SHARDINGS.index(self.sharding)
        return sum(features), self.kind == "ps", self.context > 1, *levels


class Ladder(NamedTuple):
    """Layouts that differ only in their micro-batch."""

    first: Choice  # with the smallest
    larger: tuple[int, ...] = ()  # the others' micro-batches, in rising order

    def choices(self) -> list[Choice]:
        """All of them, in that order."""
        return [self.first, *map(self.first.with_micro_batch, self.larger)]

    def rest(self) -> "Ladder":
        """Without its first layout, which must not be its only one."""
        return Ladder(self.first.with_micro_batch(self.larger[0]), self.larger[1:])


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
    keys |= {key: None for key, value in keys.items() if value == default_of(key)}
    keys["training.accumulation"] = None  # it follows, and would pin the micro-batch
    keys["training.global_batch"] = choice.data * choice.micro_batch * choice.micro_batches
    if not names_framework(scenario):
        keys["software.framework"] = None  # the user named none, so it follows the layout
    if choice.pipeline == 1:
        keys |= dict.fromkeys(["parallel.schedule", "parallel.virtual_stages"])
    if choice.tensor == 1:
        keys |= dict.fromkeys(["parallel.sequence", "parallel.tensor_overlap", "parallel.split_experts"])
    if choice.expert == 1 and scenario.parallel.expert > 1:
        keys |= dict.fromkeys(["parallel.expert_overlap", "software.expert_dispatch"])
    if choice.kind != scenario.sync.kind:
        keys |= {f"sync.{name}": None for name in _OF_ONE_KIND}
    return keys | dict(choice.variant)


def sketched(choice: Choice, scenario: Scenario) -> Scenario:
    """`scenario` with this layout, many times faster than by `override`. Its baselines are dropped."""
    updates: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in keys_of(choice, scenario).items():
        section, _, name = key.partition(".")
        updates[section][name] = default_of(key) if value is None else value
    sections = {name: with_values(getattr(scenario, name), update) for name, update in updates.items()}
    return scenario.model_copy(update={**sections, "baselines": ()})


def fixed_keys(scenario: Scenario, model: Architecture, keep: Collection[str]) -> dict[str, str]:
    """Those that `keep` names, and those that cannot change without changing the training; each with why."""
    asked = {
        key: "as asked" for name in ([keep] if isinstance(keep, str) else keep) for key in keys_named(name)
    }
    return _forced(scenario, model) | asked


def layout_keys_in(overrides: Mapping[str, Any]) -> list[str]:
    """What is set on the command line is meant to hold, so commands keep it."""
    return [
        key
        for key, value in Settings(overrides).values.items()
        if key in (*KEYS, *STACK_KEYS) and value is not None
    ]


def keeping(scenario: Scenario, overrides: Mapping[str, Any]) -> Scenario:
    """With a plan that leaves the layout keys among these overrides as they are."""
    keys = list(dict.fromkeys([*scenario.plan.keep, *layout_keys_in(overrides)]))
    return override(scenario, {"plan.keep": keys}) if keys else scenario


def kept_value(scenario: Scenario, key: str) -> Any:
    """As written, or else as it resolves."""
    section, name = key.split(".")
    value = getattr(getattr(scenario, section), name)
    if value is None and section != "sync":
        value = getattr(getattr(fill(scenario, Notes()).scenario, section), name)
    return _UNSET.get(key) if value is None else value


def _forced(scenario: Scenario, model: Architecture) -> dict[str, str]:
    sync, training = scenario.sync, scenario.training
    reasons: dict[str, str] = {}
    if sync.kind == "local-sgd" or sync.mode != "sync" or sync.backup_workers:
        replicas = "parallel.tensor", "parallel.context", "parallel.pipeline", "parallel.expert"
        reasons |= dict.fromkeys(["sync.kind", *replicas], "the replicas do not take the same steps")
    if isinstance(model, Counted):
        reasons["training.recompute"] = "the model's activations are not known"
    if isinstance(model, Counted | Profile):
        reasons["training.micro_batch"] = "the model was timed at this size"
    elif isinstance(model, ConvNet) and training.micro_batch:
        reasons["training.micro_batch"] = "any batch norm would see other samples"
    elif isinstance(model, ConvNet) and not training.global_batch:
        reasons["training.micro_batch"] = "the model's usual one, since no batch is given"
    return reasons


def keys_named(name: str) -> list[str]:
    """A dotted key, its last word, or a whole section."""
    word = tidy_key(name)
    if keys := [key for key in (*KEYS, *STACK_KEYS) if word == key.partition(".")[2] or is_within(key, word)]:
        return keys
    cause = f"{name!r} is not a key that the search varies; {suggest(word, KEYS)}"
    raise refusal(spelled("--keep", "keep"), cause)
