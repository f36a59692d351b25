"""A what-if changes what the user changed. A guessed default is kept, and one that must follow is noted."""

from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, NamedTuple

from simdist.job.cluster import is_another_network
from simdist.job.defaults import fill_unsized, with_batch
from simdist.job.layout import make_layout
from simdist.job.notes import Notes
from simdist.job.side_effects import side_effects
from simdist.scenario.dotted import as_written, value_at, with_values
from simdist.scenario.errors import LayoutError, Problem, ScenarioError
from simdist.scenario.inferred import INFERRED_FROM, is_named, swayed_by
from simdist.scenario.keys import NETWORK, parent
from simdist.scenario.loading import Source, cluster_in, load, load_before_and_after, override
from simdist.scenario.schema import Changes, Cluster, Datasheet, Model, Network, Scenario
from simdist.scenario.settings import Settings
from simdist.scenario.validation import Checks

_ANY_MODEL = Model(name="gpt2")  # no default of a cluster depends on it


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
        effects = side_effects(before, old.scenario, new.scenario, named, kept)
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
        filled, architecture, *_ = fill_unsized(scenario, notes)
    except ScenarioError:
        return None
    with suppress(LayoutError):
        filled = with_batch(filled, make_layout(filled, architecture.habits.micro_batch))
    return _Assumed(filled, notes.problems)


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
