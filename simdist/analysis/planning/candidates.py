"""A `plan` block spelled out: every machine on every network at every size."""

import math
from dataclasses import dataclass

from simdist.analysis.planning.machines import blaming, connected, machines_of
from simdist.analysis.search.kept import keys_named
from simdist.job.cluster import fill_cluster
from simdist.job.defaults import fill
from simdist.job.notes import Notes
from simdist.job.resizing import with_gpus
from simdist.scenario import limits
from simdist.scenario.errors import LayoutError, Problem, ScenarioError
from simdist.scenario.loading import override
from simdist.scenario.schema import Run, Scenario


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
    limits.PLAN_VARIANTS.check(len(written.plan.machines), "plan.machines")
    limits.PLAN_VARIANTS.check(len(written.plan.networks), "plan.networks")
    machines = machines_of(written, notes)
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
    found = [
        Candidate(name, network, gpus, _with_batch(wired, written, gpus, notes))
        for name, gpus in sizes
        for network, wired in _networks(name, machines[name], gpus, notes).items()
    ]
    notes.stop_if_refused()
    return found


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
    return {network: connected(name, machine, network, notes) for network in machine.plan.networks}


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
