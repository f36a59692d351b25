"""A `plan` block spelled out and checked: every machine on every network at every size."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from simdist.errors import LayoutError, Problem, ScenarioError
from simdist.job.calibration import measurements_of
from simdist.job.cluster import fill_cluster
from simdist.job.defaults import fill
from simdist.job.notes import Notes
from simdist.job.what_if import with_gpus
from simdist.scenario import limits
from simdist.scenario.calibration import KEY as CALIBRATION
from simdist.scenario.keys import is_named, is_within
from simdist.scenario.loading import override
from simdist.scenario.schema import Cluster, Planning, Run, Scenario
from simdist.scenario.settings import Settings
from simdist.studies import grid
from simdist.studies.search.choice import keys_named

_PRICES = ("price.gpu_hour", "price.node_hour", "price.purchase")
_OF_OWNING = ("price.lifetime", "price.utilisation", "price.power", "price.kwh")
_SURCHARGES = ("price.network_node_hour", "price.network_purchase")
_OF_THE_PLAN = ("deadline", "budget", "machines", "networks", "batch", "keep")
_NOT_OF_A_MACHINE = {
    "cluster.nodes": "the plan chooses the size; set plan.gpus instead",
    "training.accumulation": "follows from the global batch, which the plan holds",
    **dict.fromkeys(
        ["run", "plan", *(f"plan.{key}" for key in _OF_THE_PLAN)],
        "holds for the whole plan, not for one machine",
    ),
}


@dataclass(frozen=True)
class Candidate:
    machine: str
    network: str | None  # None: the machine's own, or one node that needs none
    gpus: int
    unsized: Scenario

    @property
    def scenario(self) -> Scenario:
        """Raises `LayoutError` if the GPUs do not fill whole nodes, or are more than the machine has."""
        if (most := self.unsized.plan.max_gpus) and self.gpus > most:
            raise LayoutError(Problem("plan.max_gpus", f"plan.max_gpus is {most:,}"))
        return with_gpus(self.unsized, self.gpus)


def candidates(scenario: Scenario, notes: Notes) -> list[Candidate]:
    """All that a plan is to try. Raises `ScenarioError` for a bad `plan` block, or one that is too large."""
    if scenario.run == Run():
        raise ScenarioError(
            Problem("run", "missing; a plan needs the run's length, as in `run: {tokens: 2T}`")
        )
    for name in scenario.plan.keep:
        try:
            keys_named(name)
        except ScenarioError as error:
            notes.refuse("plan.keep", error.problems[0].cause)
    written = scenario.model_copy(update={"compare": {}})
    if scenario.model.capture:  # each replica does what the script did
        settled = {"layout": "written", "batch": "growing"}
        left_open = settled.keys() - scenario.plan.model_fields_set
        written = override(written, {f"plan.{key}": settled[key] for key in left_open})
    limits.PLAN_VARIANTS.check(len(written.plan.machines), "plan.machines")
    limits.PLAN_VARIANTS.check(len(written.plan.networks), "plan.networks")
    machines = _machines_of(written, notes)
    if any("layout" not in machine.plan.model_fields_set for machine in machines.values()):
        but = f", but for {', '.join(scenario.plan.keep)}" if scenario.plan.keep else ""
        notes.assumed["plan.layout"] = f"best, whatever layout the file has{but}"
    sizes = []
    for name, machine in machines.items():
        sizes += [(name, gpus) for gpus in _sizes(name, machine, written, notes)]
        if len(sizes) > limits.PLAN_CANDIDATES.most:
            raise limits.PLAN_CANDIDATES.refusal(math.inf, "plan")
    count = sum(
        len(machines[name].plan.networks) if _needs_network(machines[name], gpus) else 1
        for name, gpus in sizes
    )
    limits.PLAN_CANDIDATES.check(count, "plan")
    tried = [
        Candidate(name, network, gpus, _with_batch(wired, written, gpus, notes))
        for name, gpus in sizes
        for network, wired in _networks(name, machines[name], gpus, notes).items()
    ]
    notes.stop_if_refused()
    return tried


def blaming(plan: Planning, machine: str, network: str | None = None) -> AbstractContextManager[None]:
    """Points each problem at the candidate that set its key, or else names the machine that led to it."""
    candidates = {
        f"plan.machines.{machine}": plan.machines.get(machine, {}),
        f"plan.networks.{network}": plan.networks.get(network or "", {}),
    }
    return grid.blaming(candidates, f"on {machine}" if plan.machines else "")


def _node_gpus(scenario: Scenario) -> int:
    return fill_cluster(scenario.cluster, Notes())[0].gpus_per_node or 1


def _sizes(name: str, machine: Scenario, written: Scenario, notes: Notes) -> list[int]:
    listed, most = machine.plan.gpus, machine.plan.max_gpus
    with blaming(written.plan, name):
        node = _node_gpus(machine)
    if listed:
        if most and min(listed) > most:
            notes.refuse("plan.max_gpus", f"leaves {name} none of the sizes in plan.gpus")
        return sorted(set(listed))
    if most is None:
        most = written.cluster.nodes * _node_gpus(written)
        notes.assumed["plan.max_gpus"] = f"{most:,}, the scenario's size"
    nodes = most // node
    return sorted({node << doublings for doublings in range(nodes.bit_length())} | {nodes * node or most})


def _needs_network(machine: Scenario, gpus: int) -> bool:
    """Whether the plan has networks to try here. One node is tried once, unless it has servers to reach."""
    alone = gpus <= _node_gpus(machine) and (machine.sync.kind != "ps" or machine.sync.colocated)
    return bool(machine.plan.networks) and not alone


def _networks(name: str, machine: Scenario, gpus: int, notes: Notes) -> dict[str | None, Scenario]:
    if not _needs_network(machine, gpus):
        return {None: machine}
    return {network: _connected(name, machine, network, notes) for network in machine.plan.networks}


def _with_batch(scenario: Scenario, written: Scenario, gpus: int, notes: Notes) -> Scenario:
    """Left to itself, the batch would grow with the GPUs, and each size would be another training."""
    batch = scenario.training.global_batch
    if batch is None:
        batch = fill(written, Notes()).layout.global_batch
        notes.assumed["training.global_batch"] = f"{batch:,}, as at the scenario's own size"
    if written.plan.batch == "growing":
        batch = max(round(batch * gpus / (written.cluster.nodes * _node_gpus(written))), 1)
    spelled_out = {"plan.machines": None, "plan.networks": None}
    return override(scenario, {"training.global_batch": batch, "training.accumulation": None} | spelled_out)


def _machines_of(written: Scenario, notes: Notes) -> dict[str, Scenario]:
    """By name. Without `plan.machines`, the scenario's own."""
    _check_keys(written.plan, notes)
    machines = {name: _machine(written, name, notes) for name in written.plan.machines}
    machines = machines or {_own_name(written): written}
    _check_prices(machines, notes)
    _warn_of_replaced_keys(written, machines, notes)
    return machines


def _connected(name: str, machine: Scenario, network: str, notes: Notes) -> Scenario:
    changes = dict(machine.plan.networks[network])
    # Another kind or rate is another network, to which the machine's own measurements do not apply.
    if "cluster.network.kind" in changes or "cluster.network.bandwidth" in changes:
        changes = {"cluster.network": None} | changes
    has_surcharge = any(key in changes for key in _SURCHARGES)
    for key, is_due in zip(_SURCHARGES, (machine.price.is_rented, machine.price.is_owned), strict=True):
        if not is_due:
            changes.pop(key, None)
        elif has_surcharge and key not in changes:
            notes.warn(f"{network} has no {key}, so it adds nothing to that price of {name}.")
    return override(machine, changes)


def _check_keys(plan: Planning, notes: Notes) -> None:
    for name, changes in plan.machines.items():
        for key in changes:
            if key in _NOT_OF_A_MACHINE:
                notes.refuse(f"plan.machines.{name}.{key}", _NOT_OF_A_MACHINE[key])
    for name, changes in plan.networks.items():
        for key in changes:
            if not is_within(key, "cluster.network") and key not in _SURCHARGES:
                cause = f"a network sets only cluster.network, {' and '.join(_SURCHARGES)}"
                notes.refuse(f"plan.networks.{name}.{key}", cause)
    notes.stop_if_refused()


def _machine(written: Scenario, name: str, notes: Notes) -> Scenario:
    """Other hardware starts from nothing: the file's GPU, links and price would pass for its own."""
    changes, own = written.plan.machines[name], _written_keys(written)
    hardware = [key for key in changes if key == "cluster.preset" or is_within(key, "cluster.gpu")]
    dropped: list[str] = []
    is_other = any(changes[key] != own.get(key) for key in hardware)
    if is_other or (not hardware and _is_of_another_device(changes.get(CALIBRATION), written)):
        dropped = ["cluster", *_PRICES, "price.power"]
        if lapsed := [key for key in own if _describes_links(key) and key not in changes]:
            notes.warn(f"{name} is other hardware, so it does without the file's {', '.join(lapsed)}.")
    elif any(key in changes for key in _PRICES):
        dropped = list(_PRICES)
    if changes.get("price.purchase", None if "price.purchase" in dropped else written.price.purchase) is None:
        dropped += _OF_OWNING  # the file may give them for the machines that are bought
    with blaming(written.plan, name):
        return override(written, dict.fromkeys(dropped) | changes)


def _is_of_another_device(files: Sequence[str] | None, written: Scenario) -> bool:
    """A machine that is known only by its calibration must not pass for the file's GPU."""
    if not files or not measurements_of(Cluster(calibration=tuple(files))).device:
        return False
    cluster, _ = fill_cluster(written.cluster, Notes())
    return measurements_of(cluster.model_copy(update={"calibration": tuple(files)})).device is None


def _written_keys(scenario: Scenario) -> dict[str, Any]:
    sections = scenario.model_dump(mode="json", exclude_unset=True, exclude={"plan", "baselines", "compare"})
    return Settings(sections).values


def _describes_links(key: str) -> bool:
    named = ("cluster.preset", "cluster.gpu", "cluster.nodes", "cluster.gpus_per_node")
    return is_within(key, "cluster") and not is_named(key, named)


def _own_name(scenario: Scenario) -> str:
    return scenario.cluster.preset or fill_cluster(scenario.cluster, Notes())[1].name


def _check_prices(machines: Mapping[str, Scenario], notes: Notes) -> None:
    for name, machine in machines.items():
        if not machine.price.is_rented and not machine.price.is_owned:
            key = f"plan.machines.{name}" if machine.plan.machines else "price"
            notes.refuse(key, f"missing a price; give {', '.join(_PRICES[:-1])} or {_PRICES[-1]}")
    by_currency = {(machine.price.currency or "").casefold(): name for name, machine in machines.items()}
    if len(by_currency) > 1:
        each = (f"{name} in {machines[name].price.currency or 'none'}" for name in by_currency.values())
        notes.refuse("plan.machines", f"prices must be in one currency, not {' and '.join(each)}")
    notes.stop_if_refused()


def _warn_of_replaced_keys(written: Scenario, machines: Mapping[str, Scenario], notes: Notes) -> None:
    """But not of the cluster: every file needs one, and machines are there to replace it."""
    theirs = [_written_keys(machine) for machine in machines.values()]
    for key, value in _written_keys(written).items():
        if not is_within(key, "cluster") and all(keys.get(key) != value for keys in theirs):
            notes.warn(f"The file's {key} has no effect on the plan: no machine of plan.machines keeps it.")
