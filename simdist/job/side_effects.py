"""What a what-if did to the defaults, and how the user is told."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from simdist.job.notes import Notes
from simdist.job.sync import uses_network
from simdist.scenario.baselines import NOT_OF_A_RUN
from simdist.scenario.dotted import as_written, differences, value_at
from simdist.scenario.inferred import is_named
from simdist.scenario.keys import NETWORK, any_within, is_within
from simdist.scenario.schema import Scenario, SideEffect

# Under the same model and layout, these are only what the GPUs and the batch's other keys multiply out to.
_PRODUCTS = ("training.global_batch", "training.accumulation")
_FACTORS = ("cluster.nodes", "cluster.gpus_per_node", "training.micro_batch", *_PRODUCTS)


def side_effects(
    given: Scenario, old: Scenario, new: Scenario, named: Collection[str], kept: Collection[str]
) -> tuple[SideEffect, ...]:
    """Those of `given`, and then of changing its `named` keys. Filled in, it was `old` and is now `new`."""
    moved = {
        key: (one, other) for key, one, other in differences(old, new) if not is_named(key, NOT_OF_A_RUN)
    }
    causes = tuple(name for name in named if any_within(moved, name) or is_named(name, moved)) or tuple(named)
    is_product = any_within(causes, *_FACTORS) and not any_within(causes, "model", "parallel")
    followed = {
        key: values
        for key, values in moved.items()
        if not (is_named(key, named) or any_within(named, key))
        and value_at(given, key) is None
        and not (is_product and key in _PRODUCTS)
        and (None not in values or is_within(key, "cluster"))  # elsewhere, unset means "does not apply"
    }
    effects = {effect.key: effect for effect in given.side_effects if not is_named(effect.key, named)}
    for key, (one, other) in ({key: (value_at(new, key),) * 2 for key in kept} | followed).items():
        first = effects.get(key, SideEffect(key, one, other, ()))
        effects[key] = SideEffect(key, first.old, other, tuple(dict.fromkeys(first.causes + causes)))
    return tuple(effects.values())


def note_side_effects(scenario: Scenario, notes: Notes) -> None:
    """Takes a filled scenario. Leaves out those that another size or layout has since undone or idled."""
    followed = defaultdict(list)
    for key, old, new, causes in scenario.side_effects:
        if value_at(scenario, key) != new or (is_within(key, NETWORK) and not uses_network(scenario)):
            continue
        if old == new:
            notes.assumed[key] = f"{_in_words(key, new)}, as before the change"
        else:
            followed[causes].append(f"{key} from {_in_words(key, old)} to {_in_words(key, new)}")
    for causes, changes in followed.items():
        notes.warn(f"Changing {' and '.join(causes)} also changed what is assumed: {'; '.join(changes)}.")


def _in_words(key: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "unset", True: "true", False: "false"}[value]
    return str(as_written(key, value))
