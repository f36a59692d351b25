"""The channels between one stage's workers and their parameter servers.

Synchronous workers that keep the same pace move as one *cohort*: a server waits for all of them anyway.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from simdist.engine.ops import NO_GROUP, Channel, Floats, Ints
from simdist.hardware.fabric import Placed
from simdist.hardware.node import Link
from simdist.hardware.traffic import Hosts, host_ring, hosts_of, with_servers
from simdist.job.job import Job, Servers, worker_of
from simdist.schedules.lowering import SUMMING_TRAFFIC
from simdist.schedules.program_builder import BuildContext


class ServerLinks:
    """`push`, `pull` and `update` give the channel to, from or on the servers that share some tensors."""

    def __init__(self, context: BuildContext, servers: Servers, stage: int) -> None:
        self.context, self.servers, self.stage = context, servers, stage
        self.job, self.fabric = context.job, context.fabric
        self.access = self.job.gradients.transport.access
        self.in_stage = context.stage_of == stage
        worker = worker_of(self.job)[self.in_stage]
        worker -= worker[0]
        self.workers = int(worker[-1]) + 1
        self.replica_of = np.arange(self.workers) * servers.replicas // self.workers  # by worker
        cohort = self._cohorts(worker)
        self.cohorts = int(cohort.max()) + 1
        self.cohort_of = np.full(len(self.in_stage), NO_GROUP)
        self.cohort_of[self.in_stage] = cohort[worker]
        # Group 0 makes each round. Late cohorts are answered at once, so each is a group with nothing to do.
        is_late = context.conditions.is_late[self.in_stage]
        self.rounds = np.full(len(self.in_stage), NO_GROUP)
        self.rounds[self.in_stage] = np.unique((cohort[worker] + 1) * is_late, return_inverse=True)[1]
        self.everyone = cache(lambda: self.fabric.channel("the servers' clock", self.rounds))
        replica_of_cohort = np.empty(self.cohorts, int)
        replica_of_cohort[cohort] = self.replica_of
        self.hosts = self._hosts_by_replica(replica_of_cohort)
        self.nodes = self._server_nodes(worker)  # by replica and server
        self.count = self.nodes.shape[1]
        self.to_host = context.gathering(self.cohort_of, servers.local_reduce, outward=True)
        self.from_host = context.gathering(self.cohort_of, servers.local_reduce, outward=False)
        self.push, self.pull, self.update = cache(self._push), cache(self._pull), cache(self._update)

    def _push(self, home: range, values_per_byte: float) -> Channel:
        """A push pays for its decoding and summing, or on an asynchronous server for its update."""
        placed, remote = self._both_ends(home, outward=True)
        traffic = (
            4.0 * SUMMING_TRAFFIC if self.servers.synchronous else self.job.update.fused_bytes_per_parameter
        )
        traffic += self.job.gradients.codec.decoding_bytes_per_value
        for hosts, nodes in zip(self.hosts, self.nodes, strict=True):
            copies = np.bincount(hosts.group, hosts.copies)
            groups = np.flatnonzero(copies)
            placed += self._on_cpus(nodes, home, groups, copies[groups] * traffic * values_per_byte)
        if not self.servers.synchronous:  # replicas reconcile once for every round of pushes
            cohorts = np.arange(self.cohorts)
            placed += [
                _for_each(cohorts, part, values_per_byte / self.workers) for part in self._reconciling(home)
            ]
        return self.fabric.channel(f"push to {home}", self.cohort_of, placed, remote=remote)

    def _pull(self, home: range) -> Channel:
        placed, remote = self._both_ends(home, outward=False)
        return self.fabric.channel(f"pull from {home}", self.cohort_of, placed, remote=remote)

    def _update(self, home: range) -> Channel:
        """Sized in values. It needs the gradients of all the workers that make a round."""
        only, traffic = np.zeros(1, int), self.job.update.fused_bytes_per_parameter * self.job.layout.tensor
        placed = [
            part for nodes in self.nodes for part in self._on_cpus(nodes, home, only, np.array([traffic]))
        ]
        placed += self._reconciling(home)
        return self.fabric.channel(f"update on {home}", self.rounds, placed, remote=only)

    def _both_ends(self, home: range, *, outward: bool) -> tuple[list[Placed], Ints]:
        ends = [
            with_servers(
                self.fabric, hosts, nodes[home], self.access, outward=outward, purpose=(self.stage, home)
            )
            for hosts, nodes in zip(self.hosts, self.nodes, strict=True)
        ]
        return [part for placed, _ in ends for part in placed], np.concatenate([remote for _, remote in ends])

    def _on_cpus(self, nodes: Ints, home: range, groups: Ints, traffic: Floats) -> list[Placed]:
        """`traffic[i]` bytes of memory traffic for `groups[i]`, spread over the servers in `home`."""
        servers = np.array(home)
        turn = servers // len(np.unique(nodes))  # servers are dealt to their nodes in turn
        placed = []
        for process in np.unique(turn).tolist():
            cpu = Link("a server's summing and updating", process, _server_bytes_per_s(self.job))
            on = nodes[servers[turn == process]]
            placed.append(_for_each(groups, Placed({cpu: 1 / len(home)}, on, on), traffic))
        return placed

    def _reconciling(self, home: range) -> list[Placed]:
        """A ring all-reduce among each server's replicas, per value, as traffic of group 0."""
        replicas, nodes = self.servers.replicas, self.nodes[:, home].ravel()
        size_bytes = self.job.gradients.codec.value_bytes * self.job.layout.tensor / len(home)
        copies = np.full(len(nodes), size_bytes * 2 * (replicas - 1) / replicas)
        hosts = Hosts(np.tile(home, replicas), nodes, np.zeros_like(nodes), copies)
        placed = host_ring(self.fabric, hosts, self.access) if replicas > 1 else []
        return [replace(part, group=np.zeros_like(part.group)) for part in placed]

    def _cohorts(self, worker: Ints) -> Ints:
        """By worker."""
        if not self.servers.synchronous:
            return np.arange(self.workers)
        pace = np.zeros(self.workers)
        np.maximum.at(pace, worker, self.context.conditions.own_pace[self.in_stage, 0])
        return np.unique(self.replica_of + 1j * pace, return_inverse=True)[1]

    def _hosts_by_replica(self, replica_of_cohort: Ints) -> list[Hosts]:
        summed, tensor = self.servers.local_reduce != "none", self.job.layout.tensor
        hosts = hosts_of(
            self.fabric, self.cohort_of, lambda gpus: min(len(gpus), tensor) if summed else len(gpus)
        )
        masks = (replica_of_cohort[hosts.group] == replica for replica in range(self.servers.replicas))
        return [
            Hosts(hosts.group[own], hosts.node[own], hosts.process[own], hosts.copies[own]) for own in masks
        ]

    def _server_nodes(self, worker: Ints) -> Ints:
        servers, cluster, layout = self.servers, self.job.cluster, self.job.layout
        if not servers.colocated:
            return cluster.nodes + np.arange(cluster.server_nodes).reshape(servers.replicas, -1)
        # Given servers are shared by all stages; otherwise each stage has one on each of its own nodes.
        stages = np.arange(layout.pipeline) if servers.count else np.array([self.stage])
        nodes = [
            np.unique(np.add.outer(stages * layout.stage_gpus, ranks) // cluster.node.gpus)
            for replica in range(servers.replicas)
            for ranks in [np.flatnonzero(self.replica_of[worker] == replica)]
        ]
        return np.array([np.resize(own, servers.count or len(nodes[0])) for own in nodes])


def _server_bytes_per_s(job: Job) -> float:
    """Beside workers that are CPUs, a server is one more like them, and updates as fast as they do."""
    if job.gpu.is_cpu:
        return job.update.fused_bytes_per_parameter / job.update_s(1)
    return job.gradients.transport.server_bytes_per_s


def _for_each(groups: Ints, part: Placed, times: Floats | float) -> Placed:
    """The same load for each of `groups`, multiplied by `times`."""
    each = np.outer(np.broadcast_to(times, groups.shape), np.broadcast_to(part.times, part.node.shape))
    return Placed(
        part.usage, np.repeat(groups, len(part.node)), np.tile(part.node, len(groups)), each.ravel()
    )
