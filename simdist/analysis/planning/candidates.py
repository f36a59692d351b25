"""A `plan` block spelled out: every machine on every network at every size."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from simdist.job.cluster import fill_cluster
from simdist.job.defaults import fill
from simdist.job.notes import Notes
from simdist.job.resizing import with_gpus
from simdist.scenario.errors import LayoutError, Problem, ScenarioError
from simdist.scenario.keys import is_within
from simdist.scenario.loading import override
from simdist.scenario.schema import Planning, Run, Scenario
from simdist.scenario.settings import Settings

MOST_CANDIDATES = 2000

_PRICES = ("price.gpu_hour", "price.node_hour", "price.purchase")
_OF_OWNING = ("price.lifetime", "price.utilisation", "price.power", "price.kwh")
_SURCHARGES = ("price.network_node_hour", "price.network_purchase")
_NOT_OF_A_MACHINE = {
    "cluster.nodes": "the plan chooses the size; set plan.gpus instead",
    "training.accumulation": "follows from the global batch, which the plan holds",
    **dict.fromkeys(
        ["run", "plan", "plan.deadline", "plan.budget", "plan.machines", "plan.networks", "plan.batch"],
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
        """Raises `LayoutError` if the GPUs do not fill whole nodes."""
        return with_gpus(self.unsized, self.gpus)


def candidates(scenario: Scenario, notes: Notes) -> list[Candidate]:
    if scenario.run == Run():
        raise ScenarioError(
            Problem("run", "missing; a plan needs the run's length, as in `run: {tokens: 2T}`")
        )
    _check_keys(scenario.plan, notes)
    written = scenario.model_copy(update={"compare": {}})
    machines = {name: _machine(written, name, notes) for name in scenario.plan.machines}
    machines = machines or {_own_name(written): written}
    _check_prices(machines, notes)
    found = [
        Candidate(name, network, gpus, _with_batch(connected, written, gpus, notes))
        for name, machine in machines.items()
        for gpus in _sizes(name, machine, written, notes)
        for network, connected in _networks(name, machine, gpus, notes).items()
    ]
    notes.stop_if_refused()
    if len(found) > MOST_CANDIDATES:
        raise ScenarioError(
            Problem("plan", f"{len(found):,} candidates; at most {MOST_CANDIDATES:,} are tried")
        )
    return found


@contextmanager
def blaming(plan: Planning, machine: str, network: str | None = None) -> Iterator[None]:
    """Points each problem at the candidate that set its key, or else names the machine that led to it."""

    def blame(problem: Problem) -> Problem:
        for group, name in (("networks", network), ("machines", machine)):
            if problem.key in getattr(plan, group).get(name, ()):
                return Problem(f"plan.{group}.{name}.{problem.key}", problem.cause)
        return replace(problem, cause=f"{problem.cause} (on {machine})") if plan.machines else problem

    try:
        yield
    except LayoutError:
        raise
    except ScenarioError as error:
        raise ScenarioError(*map(blame, error.problems)) from None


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
    if any(changes[key] != own.get(key) for key in hardware):
        dropped = ["cluster", *_PRICES, "price.power"]
        if lapsed := [key for key in own if _describes_links(key) and key not in changes]:
            notes.warn(f"{name} is other hardware, so it does without the file's {', '.join(lapsed)}.")
    elif any(key in changes for key in _PRICES):
        dropped = list(_PRICES)
    if not changes.get("price.purchase", "price.purchase" not in dropped and written.price.purchase):
        dropped += _OF_OWNING  # the file may give them for the machines that are bought
    with blaming(written.plan, name):
        return override(written, dict.fromkeys(dropped) | changes)


def _written_keys(scenario: Scenario) -> dict[str, Any]:
    return Settings({"cluster": scenario.cluster}).values


def _describes_links(key: str) -> bool:
    named = ("cluster.preset", "cluster.gpu", "cluster.nodes", "cluster.gpus_per_node")
    return not any(is_within(key, name) for name in named)


def _own_name(scenario: Scenario) -> str:
    return scenario.cluster.preset or fill_cluster(scenario.cluster, Notes())[1].name


def _check_prices(machines: Mapping[str, Scenario], notes: Notes) -> None:
    for name, machine in machines.items():
        if not machine.price.is_rented and not machine.price.purchase:
            key = f"plan.machines.{name}" if machine.plan.machines else "price"
            notes.refuse(key, f"missing a price; give {', '.join(_PRICES[:-1])} or {_PRICES[-1]}")
    by_currency = {(machine.price.currency or "").casefold(): name for name, machine in machines.items()}
    if len(by_currency) > 1:
        each = (f"{name} in {machines[name].price.currency or 'none'}" for name in by_currency.values())
        notes.refuse("plan.machines", f"prices must be in one currency, not {' and '.join(each)}")
    notes.stop_if_refused()


def _node_gpus(scenario: Scenario) -> int:
    return fill_cluster(scenario.cluster, Notes())[0].gpus_per_node or 1


def _sizes(name: str, machine: Scenario, written: Scenario, notes: Notes) -> list[int]:
    listed, most = machine.plan.gpus, machine.plan.max_gpus
    with blaming(written.plan, name):
        node = _node_gpus(machine)
    if listed:
        if most and min(listed) > most:
            notes.refuse("plan.max_gpus", f"leaves {name} none of the sizes in plan.gpus")
        return sorted({gpus for gpus in listed if gpus <= (most or gpus)})
    if most is None:
        most = written.cluster.nodes * _node_gpus(written)
        notes.assumed["plan.max_gpus"] = f"{most:,}, the scenario's size"
    nodes = most // node
    return sorted({node << doublings for doublings in range(nodes.bit_length())} | {nodes * node or most})


def _networks(name: str, machine: Scenario, gpus: int, notes: Notes) -> dict[str | None, Scenario]:
    """One node is tried once, unless it has servers to reach."""
    alone = gpus <= _node_gpus(machine) and (machine.sync.kind != "ps" or machine.sync.colocated)
    if alone or not machine.plan.networks:
        return {None: machine}
    return {network: _connected(name, machine, network, notes) for network in machine.plan.networks}


def _connected(name: str, machine: Scenario, network: str, notes: Notes) -> Scenario:
    changes = dict(machine.plan.networks[network])
    # Another kind or rate is another network, to which the machine's own measurements do not apply.
    if "cluster.network.kind" in changes or "cluster.network.bandwidth" in changes:
        changes = {"cluster.network": None} | changes
    has_surcharge = any(key in changes for key in _SURCHARGES)
    for key, is_due in zip(_SURCHARGES, (machine.price.is_rented, machine.price.purchase), strict=True):
        if not is_due:
            changes.pop(key, None)
        elif has_surcharge and key not in changes:
            notes.warn(f"{network} has no {key}, so it adds nothing to that price of {name}.")
    return override(machine, changes)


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
