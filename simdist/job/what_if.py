"""A scenario with other keys or other GPUs. A guessed default is kept, and one that must follow is noted."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, NamedTuple

from simdist.errors import LayoutError, Problem, ScenarioError
from simdist.formatting import Aside
from simdist.job.cluster import fill_cluster, is_another_network, is_too_slow_for
from simdist.job.defaults import fill, fill_unsized, with_batch
from simdist.job.layout import make_layout
from simdist.job.notes import Notes
from simdist.job.sync import uses_network
from simdist.scenario.baselines import INFERRED_FROM, NOT_OF_A_RUN, swayed_by
from simdist.scenario.keys import (
    NETWORK,
    any_within,
    as_written,
    differences,
    is_named,
    is_within,
    parent,
    value_at,
    with_values,
)
from simdist.scenario.loading import (
    Source,
    cluster_in,
    keeping_baselines,
    load,
    load_before_and_after,
    override,
)
from simdist.scenario.schema import (
    USUAL_GPUS_PER_NODE,
    Changes,
    Cluster,
    Datasheet,
    Model,
    Network,
    Scenario,
    SideEffect,
)
from simdist.scenario.settings import Settings
from simdist.scenario.validation import Checks

_ANY_MODEL = Model(name="gpt2")  # no default of a cluster depends on it

# Under the same model and layout, these are only what the GPUs and the batch's other keys multiply out to.
_PRODUCTS = ("training.global_batch", "training.accumulation")
_FACTORS = ("cluster.nodes", "cluster.gpus_per_node", "training.micro_batch", *_PRODUCTS)


class _Assumed(NamedTuple):
    scenario: Scenario  # filled in as far as can be, since another size or change may yet mend it
    problems: list[Problem]


def what_if(
    source: Source, changes: Mapping[str, Any], checks: Checks = MappingProxyType({}), where: str = ""
) -> Scenario:
    """The scenario in `source` with dotted keys changed, and with what it assumed before kept.

    Its `side_effects` are the defaults that were kept and those that followed. Each baseline's `set` is
    a what-if too, and is spelled out. If `source` is no whole scenario, the changes only complete it.
    `checks` and `where` are as for `load`.
    """
    before, after = load_before_and_after(source, changes, checks, where)
    if before is None or not changes:
        return _with_runs_spelled_out(after)
    named = Settings(changes).values
    spelled_out = _with_runs_spelled_out(before)
    kept = _kept(before, after, named)
    if kept or spelled_out is not before:
        after = load(spelled_out, named | kept)
    old, new = _assumed(before), _assumed(after)
    if old and new:
        effects = _side_effects(before, old.scenario, new.scenario, named, kept)
        after = after.with_side_effects(effects)
    return _with_runs_spelled_out(after) if "baselines" in named else after


def cluster_what_if(source: Source, changes: Mapping[str, Any], checks: Checks) -> Cluster:
    """The cluster of `what_if`, from a scenario that need not have a model."""
    after = cluster_in(source, changes, checks)
    try:
        before = cluster_in(source) if changes else after
    except ScenarioError:
        return after
    old, new = (Scenario(model=_ANY_MODEL, cluster=cluster) for cluster in (before, after))
    return override(new, _kept(old, new, Settings(changes).values)).cluster


def with_gpus(scenario: Scenario, gpus: int) -> Scenario:
    """The scenario on `gpus` workers. A given global batch stays fixed; otherwise the accumulation does."""
    training = scenario.training
    if training.global_batch and training.accumulation:
        _check_batches_agree(scenario)
        if training.micro_batch:
            training = training.model_copy(update={"accumulation": None})
    cluster, sync = scenario.cluster, scenario.sync
    if gpus > 1 and scenario.software.trainer == "torchtune" and sync.sharding == "none":
        # A single-device recipe says nothing of the machine, and the distributed ones all use FSDP.
        cluster = cluster.model_copy(update={"gpus_per_node": None} if cluster.gpus_per_node == 1 else {})
        sync = sync.model_copy(update={"sharding": "zero3"})
    update = {"cluster": resized(cluster, gpus), "training": training, "sync": sync}
    return keeping_baselines(scenario, scenario.model_copy(update=update))


def resized(cluster: Cluster, gpus: int) -> Cluster:
    """The cluster with `gpus` in use: whole nodes, or a part of one. Raises `LayoutError` otherwise."""
    whole, _ = fill_cluster(cluster, Notes())
    size = whole.gpus_per_node or 1
    if gpus < 1 or (gpus > size and gpus % size):
        raise LayoutError(Problem("cluster.gpus_per_node", f"{gpus} GPUs do not fill nodes of {size}"))
    if gpus >= size:
        return cluster.model_copy(update={"nodes": gpus // size})
    tree = {key: getattr(whole.interconnect, key) for key in ("gpus_per_switch", "gpus_per_socket")}
    if size > USUAL_GPUS_PER_NODE:  # a smaller node would be assumed to be wired otherwise
        tree["kind"] = whole.interconnect.kind
    part = cluster.model_copy(update={"nodes": 1, "gpus_per_node": gpus})
    assumed = fill_cluster(part, Notes())[0].interconnect
    kept = {key: value for key, value in tree.items() if getattr(assumed, key) != value}
    return part.model_copy(update={"interconnect": cluster.interconnect.model_copy(update=kept)})


def note_side_effects(scenario: Scenario, notes: Notes) -> None:
    """Notes the defaults that what-ifs kept or moved in a filled scenario, if they still stand and matter."""
    followed: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for key, old, new, causes in scenario.side_effects:
        if value_at(scenario, key) != new or (is_within(key, NETWORK) and not uses_network(scenario)):
            continue
        if old == new:
            notes.assumed[key] = f"{_in_words(key, new)}, as before the change"
            if key == f"{NETWORK}.bandwidth" and is_too_slow_for(scenario.cluster.network.kind, new):
                kept = f"The network keeps its {_in_words(key, new)}, since only its kind was changed"
                notes.warn(f"{kept}. To try a faster one, set {key} too.", first=True)
        else:
            followed[causes][key] = f"{key} from {_in_words(key, old)} to {_in_words(key, new)}"
    for causes, changes in followed.items():
        said = f"Changing {' and '.join(causes)} also changed what is assumed: {'; '.join(changes.values())}."
        # Another kind of network has another latency, and other factors another product: no surprise.
        is_expected = all(
            any_within(causes, *_FACTORS) if key in _PRODUCTS else f"{parent(key)}.kind" in causes
            for key in changes
        )
        notes.warn(Aside(said) if is_expected else said)


def _kept(before: Scenario, after: Scenario, named: Changes) -> Changes:
    """The defaults that the change would flip, as they are without the keys that flip them."""
    open_keys = [key for key in swayed_by(named) if not is_named(key, named) and value_at(after, key) is None]
    sources = {source for key in open_keys for source in INFERRED_FROM[key]}
    undone = {key: value_at(before, key) for key in sources if _would_flip(key, before, after)}
    if not (undone and (earlier := _assumed(with_values(after, undone))) and (now := _assumed(after))):
        return {}
    if _describes_another_network(after, named, earlier.scenario):
        open_keys = [key for key in open_keys if parent(key) != NETWORK]
    kept: Changes = {}
    for key in open_keys:
        value = value_at(earlier.scenario, key)
        if value == value_at(now.scenario, key):
            continue
        tried = _assumed(with_values(after, kept | {key: value}))
        if tried and len(tried.problems) <= len(now.problems):  # else it has to follow
            kept[key], now = value, tried
    return {key: as_written(key, value) for key, value in kept.items()}


def _would_flip(source: str, before: Scenario, after: Scenario) -> bool:
    """Whether this key changed, in a way that no default should follow."""
    if value_at(before, source) == value_at(after, source):
        return False
    if parent(source) == "cluster.gpu":  # a datasheet in place of a name is another GPU
        return all(isinstance(one.cluster.gpu, Datasheet) for one in (before, after))
    # Unsetting a network's key asks for the usual network again.
    return parent(source) != NETWORK or value_at(after, source) is not None


def _describes_another_network(after: Scenario, named: Changes, earlier: Scenario) -> bool:
    given = {name: value for name, value in after.cluster.network if f"{NETWORK}.{name}" in named}
    return is_another_network(Network.model_construct(**given), earlier.cluster.network.kind)


def _assumed(scenario: Scenario) -> _Assumed | None:
    """None without a model and a GPU that can be found."""
    notes = Notes()
    try:
        completed, architecture, *_ = fill_unsized(scenario, notes)
    except ScenarioError:
        return None
    with suppress(LayoutError):
        completed = with_batch(completed, make_layout(completed, architecture.training_defaults.micro_batch))
    return _Assumed(completed, notes.problems)


def _with_runs_spelled_out(scenario: Scenario) -> Scenario:
    """With each baseline's `set` naming every default that it sways: as kept, or else unset."""
    baselines = tuple(
        run.model_copy(update={"set": _spelled_out(scenario, run.set)}) for run in scenario.baselines
    )
    return (
        scenario if baselines == scenario.baselines else scenario.model_copy(update={"baselines": baselines})
    )


def _spelled_out(scenario: Scenario, changes: Changes) -> Changes:
    open_keys = [key for key in swayed_by(changes) if not is_named(key, changes)]
    if not (open_keys := [key for key in open_keys if value_at(scenario, key) is None]):
        return changes
    job = scenario.model_copy(update={"baselines": (), "compare": {}})
    try:
        return changes | dict.fromkeys(open_keys) | _kept(job, override(job, changes), changes)
    except ScenarioError:  # fitting the baselines says which one is at fault
        return changes


def _side_effects(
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


def _in_words(key: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "unset", True: "true", False: "false"}[value]
    return str(as_written(key, value))


def _check_batches_agree(scenario: Scenario) -> None:
    try:
        fill(scenario, Notes())
    except LayoutError as error:
        if error.problems[0].key == "training.accumulation":
            raise ScenarioError(*error.problems) from None
