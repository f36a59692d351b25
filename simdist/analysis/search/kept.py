"""The layout keys that a search leaves as the scenario has them."""

from collections.abc import Collection, Mapping
from typing import Any

from simdist.analysis.search.choice import KEYS
from simdist.job.defaults import fill
from simdist.job.notes import Notes
from simdist.models.convnet import ConvNet
from simdist.models.counted import Counted
from simdist.models.layer import Architecture
from simdist.models.profile import Profile
from simdist.scenario.errors import refusal, suggest
from simdist.scenario.keys import is_within, tidy_key
from simdist.scenario.loading import override
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import Settings

_UNSET = {"parallel.schedule": "1f1b", "parallel.virtual_stages": 1}  # without a pipeline


def kept_keys(scenario: Scenario, model: Architecture, keep: Collection[str]) -> dict[str, str]:
    """Those that `keep` names, and those that cannot change without changing the training; each with why."""
    asked = {
        key: "as asked" for name in ([keep] if isinstance(keep, str) else keep) for key in keys_named(name)
    }
    return _forced(scenario, model) | asked


def layout_keys_in(overrides: Mapping[str, Any]) -> list[str]:
    """What is set on the command line is meant to hold, so commands keep it."""
    return [key for key, value in Settings(overrides).values.items() if key in KEYS and value is not None]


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
    if keys := [key for key, field in KEYS.items() if word == field or is_within(key, word)]:
        return keys
    cause = f"{name!r} is not a key that the search varies; {suggest(word, KEYS)}"
    raise refusal("--keep", cause)
