"""Where bytes go: in rings, all-to-alls and sends between GPUs, and to and from host memory."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simdist.engine.ops import NO_GROUP, Channel, Floats, Ints
from simdist.hardware.fabric import Fabric, Placed
from simdist.hardware.groups import Groups, node_shares
from simdist.hardware.node import Access, Link, Node, Usage, total


@dataclass(frozen=True)
class Traffic:
    """A pattern of traffic for every group, per byte of a message. It can be priced before it is used."""

    name: str
    fabric: Fabric
    member_of: Ints
    on_nodes: list[Placed]
    remote: Ints  # the groups that cross the network
    on_spine: Callable[[], list[Placed]] = list
    listener_of: Ints | None = None
    lanes: int = 1  # the NICs that a ring is spread over; on each it competes as one flow

    @cached_property
    def seconds_per_byte(self) -> float:
        """For the slowest group, alone."""
        usages = (placed.usage.items() for placed in self.on_nodes)
        return max((weight / link.bytes_per_s for usage in usages for link, weight in usage), default=0.0)

    @cached_property
    def channel(self) -> Channel:
        """Its messages are sized per lane."""
        placed = [
            Placed(part.usage, part.group, part.node, part.times * self.lanes)
            for part in self.on_nodes + self.on_spine()
        ]
        return self.fabric.channel(
            self.name, self.member_of, placed, remote=self.remote, listener_of=self.listener_of
        )


@dataclass(frozen=True)
class Hosts:
    """The hosts that take part: `node[i]` handles `copies[i]` bytes for each byte of `group[i]`.

    `process[i]` tells apart the senders on one node.
    """

    group: Ints
    node: Ints
    process: Ints
    copies: Floats


def ring(
    fabric: Fabric,
    groups: Groups,
    access: Access,
    local: float = 1.0,
    network: float = 1.0,
    *,
    closed: bool = True,
    spread: bool = True,
) -> Traffic:
    """Every rank sends to the next: `local` bytes on each hop in a node, and `network` between nodes.

    A collective is `spread` over several rings, one for each NIC. Plain sends follow the order of the ranks.
    """
    if _spans_hosts_in_domains(fabric, groups, access):
        return _ring_in_domains(fabric, groups, access, local, network, spread=spread)
    node, member_of = fabric.node, groups.member_of(fabric.tiling.ranks)
    on_nodes, remote, lanes = [], [np.empty(0, int)], 1
    for gpus, group, nodes in node_shares(member_of, node.spec.gpus):
        parts = []
        for members in groups.rings_among(gpus):
            if len(members) == groups.size:
                parts.append((local, node.ring(members, access, closed=closed)))
                continue
            doors = _doors(node, members) if spread else [0]
            lanes = max(lanes, len(doors))
            for door in doors:
                chain = (*members[door:], *members[:door])
                parts.append((local / len(doors), node.ring(chain, access, closed=False)))
                parts.append((network / len(doors), node.network_copy(chain[0], access, outward=False)))
                parts.append((network / len(doors), _send_out(node, chain[-1], access, groups)))
            remote.append(group)
        on_nodes.append(Placed(total(parts), group, nodes))

    def on_spine() -> list[Placed]:
        return fabric.towards_ranks(member_of, groups.after(fabric.tiling.ranks, groups.stride), network)

    return Traffic(
        f"ring {groups}", fabric, member_of, on_nodes, np.concatenate(remote), on_spine, lanes=lanes
    )


def all_pairs(fabric: Fabric, groups: Groups, access: Access) -> Traffic:
    """Every rank sends an equal part of a byte straight to each rank of its ring, itself included."""
    if _spans_hosts_in_domains(fabric, groups, access):
        return _in_domains(
            f"all pairs {groups}",
            fabric,
            groups,
            access,
            lambda near: ((near - 1) / groups.size, 1 - near / groups.size),
        )
    node, member_of = fabric.node, groups.member_of(fabric.tiling.ranks)
    on_nodes, remote = [], [np.empty(0, int)]
    for gpus, group, nodes in node_shares(member_of, node.spec.gpus):
        parts = []
        for members in groups.rings_among(gpus):
            parts += [
                (1 / groups.size, node.copy(*pair, access)) for pair in itertools.permutations(members, 2)
            ]
            if away := 1 - len(members) / groups.size:
                remote.append(group)
                for gpu, outward in itertools.product(members, (True, False)):
                    parts.append((away, node.network_copy(gpu, access, outward=outward)))
                    parts.append((outward / groups.size, _connection(access, (groups, gpu))))
        on_nodes.append(Placed(total(parts), group, nodes))

    def on_spine() -> list[Placed]:
        if not fabric.spec.has_thin_spine:
            return []
        rank = np.arange(len(member_of))
        leaf = rank // node.spec.gpus // fabric.spec.nodes_per_leaf
        ring_and_leaf = (member_of * groups.stride + rank % groups.stride) * (leaf[-1] + 1) + leaf
        _, which, near = np.unique(ring_and_leaf, return_inverse=True, return_counts=True)
        away = 1 - near[which] / groups.size
        return [
            fabric.on_uplinks(member_of, rank // node.spec.gpus, away, outward) for outward in (True, False)
        ]

    return Traffic(f"all pairs {groups}", fabric, member_of, on_nodes, np.concatenate(remote), on_spine)


def shift(fabric: Fabric, together: int, distance: int, access: Access) -> Traffic:
    """Every rank sends to the one `distance` further on, wrapping round, in groups of `together` ranks."""
    node, size, rank = fabric.node, fabric.node.spec.gpus, fabric.tiling.ranks
    target, member_of = (rank + distance) % fabric.spec.gpus, Groups(together).member_of(rank)
    listener_of, listener = np.full(len(rank), NO_GROUP), fabric.tiling.actors_like(target)
    listener_of[listener] = member_of
    source_node, target_node = np.arange(len(rank)) // size, listener // size
    reach = reach_of(fabric, access)
    is_far = rank // reach != target // reach
    on_nodes = []
    for gpu in range(size):
        peer = (gpu + distance) % size
        group, here, there = member_of[gpu::size], source_node[gpu::size], target_node[gpu::size]
        near, far = here == there, is_far[gpu::size]
        if near.any():
            on_nodes.append(Placed(node.copy(gpu, peer, access), group[near], here[near]))
        if (switched := ~near & ~far).any():
            on_nodes.append(Placed(node.switch_copy(gpu, outward=True), group[switched], here[switched]))
            on_nodes.append(Placed(node.switch_copy(peer, outward=False), group[switched], there[switched]))
        if far.any():
            on_nodes.append(Placed(_send_out(node, gpu, access, distance), group[far], here[far]))
            on_nodes.append(Placed(node.network_copy(peer, access, outward=False), group[far], there[far]))
    return Traffic(
        f"shift {distance}",
        fabric,
        member_of,
        on_nodes,
        member_of[is_far],
        lambda: fabric.towards_ranks(member_of, target, is_far * 1.0),
        listener_of,
    )


def reach_of(fabric: Fabric, access: Access) -> int:
    """How many consecutive GPUs this transport joins without the network."""
    return fabric.spec.domain_gpus if access.across_hosts else fabric.node.spec.gpus


def _spans_hosts_in_domains(fabric: Fabric, groups: Groups, access: Access) -> bool:
    size = fabric.node.spec.gpus
    return reach_of(fabric, access) > size and size % groups.span != 0


def _ring_in_domains(
    fabric: Fabric, groups: Groups, access: Access, local: float, network: float, *, spread: bool
) -> Traffic:
    """A ring enters a domain at each of its members in turn, so each NIC carries an equal part."""

    def loads(near: int) -> tuple[float, float]:
        if near == groups.size:
            return local, 0.0
        return local * (1 - 1 / near), network / (near if spread else 1)

    return _in_domains(f"ring {groups}", fabric, groups, access, loads)


def _in_domains(
    name: str, fabric: Fabric, groups: Groups, access: Access, loads: Callable[[int], tuple[float, float]]
) -> Traffic:
    """`loads` gives a rank's bytes over NVLink and over the network, by its ring's ranks in its domain."""
    node, spec = fabric.node, fabric.spec
    rank, member_of = fabric.tiling.ranks, groups.member_of(fabric.tiling.ranks)
    domain = rank // spec.domain_gpus
    ring_and_domain = (member_of * groups.stride + rank % groups.stride) * (domain[-1] + 1) + domain
    _, which, counts = np.unique(ring_and_domain, return_inverse=True, return_counts=True)
    near, on_nodes = counts[which], []
    for gpus, group, nodes in node_shares(member_of, node.spec.gpus):
        nearby = near[np.add.outer(nodes * node.spec.gpus, gpus)]
        for kind in np.unique(nearby, axis=0):
            parts = [
                part
                for gpu, (switched, away) in zip(gpus, map(loads, kind.tolist()), strict=True)
                for outward in (True, False)
                for part in (
                    (switched, node.switch_copy(gpu, outward=outward)),
                    (away, node.network_copy(gpu, access, outward=outward)),
                )
            ]
            alike = (nearby == kind).all(axis=1)
            on_nodes.append(Placed(total(parts), group[alike], nodes[alike]))

    def on_spine() -> list[Placed]:
        away = np.array([loads(int(count))[1] for count in counts])[which]
        return fabric.towards_ranks(member_of, groups.after(rank, max(spec.domain_gpus, groups.stride)), away)

    return Traffic(f"{name} in domains", fabric, member_of, on_nodes, member_of[near < groups.size], on_spine)


def per_node(fabric: Fabric, group_of: Ints, usage: Callable[[range], Usage]) -> list[Placed]:
    """Places `usage(gpus)` wherever a group has those GPUs of a node."""
    places = node_shares(group_of, fabric.node.spec.gpus)
    return [Placed(usage(gpus), group, node) for gpus, group, node in places]


def host_copies(fabric: Fabric, gpus: range, *, outward: bool) -> Usage:
    """A byte between each of these GPUs and host memory."""
    return total((1.0, fabric.node.host_copy(gpu, outward=outward)) for gpu in gpus)


def hosts_of(fabric: Fabric, group_of: Ints, copies: Callable[[range], float]) -> Hosts:
    """A host for each run of a group's ranks on a node, handling `copies(gpus)` bytes for each byte."""
    columns = [
        (group, node, np.full(len(node), gpus.start), np.full(len(node), float(copies(gpus))))
        for gpus, group, node in node_shares(group_of, fabric.node.spec.gpus)
    ]
    return Hosts(*map(np.concatenate, zip(*columns, strict=True)))


def with_servers(
    fabric: Fabric, hosts: Hosts, servers: Ints, access: Access, *, outward: bool, purpose: object
) -> tuple[list[Placed], Ints]:
    """Each host sends equal parts to the nodes `servers`, or gets them. Also returns the remote groups."""
    node = fabric.node
    nodes, counts = np.unique(servers, return_counts=True)
    share = counts / len(servers)
    at_home = np.zeros(max(nodes[-1], hosts.node.max()) + 1)
    at_home[nodes] = share
    near = at_home[hosts.node]

    # Rows are groups and columns are server nodes.
    groups, row = np.unique(hosts.group, return_inverse=True)
    own = np.zeros((len(groups), len(nodes)))
    beside = near > 0
    np.add.at(own, (row[beside], np.searchsorted(nodes, hosts.node[beside])), hosts.copies[beside])
    far = np.bincount(row, hosts.copies)[:, None] - own
    pairs = np.repeat(groups, len(nodes)), np.tile(nodes, len(groups))

    placed = [
        Placed(
            node.network_copy(None, access, outward=outward),
            hosts.group,
            hosts.node,
            hosts.copies * (1 - near),
        ),
        Placed(node.software(access, outward=outward), hosts.group, hosts.node, hosts.copies * near),
        Placed(node.network_copy(None, access, outward=not outward), *pairs, (far * share).ravel()),
        Placed(node.software(access, outward=not outward), *pairs, (own * share).ravel()),
    ]
    for process in np.unique(hosts.process).tolist():
        mine = hosts.process == process
        usage = _connection(access, (purpose, outward, process))
        placed.append(Placed(usage, hosts.group[mine], hosts.node[mine], 1 / len(servers)))
    if fabric.spec.has_thin_spine:
        placed += _on_spine(fabric, hosts, nodes, share, outward)
    return placed, hosts.group[near < 1]


def host_ring(fabric: Fabric, hosts: Hosts, access: Access) -> list[Placed]:
    """Each host of a group sends to the next. A group on one node sends nothing."""
    order = np.lexsort((hosts.node, hosts.group))
    group, node, copies = hosts.group[order], hosts.node[order], hosts.copies[order]
    first, last = np.searchsorted(group, group), np.searchsorted(group, group, side="right") - 1
    following = node[np.where(np.arange(len(node)) == last, first, np.arange(len(node)) + 1)]
    times = copies * (node != following)
    outward = fabric.node.network_copy(None, access, outward=True) | _connection(access, "host ring")
    return [
        Placed(outward, group, node, times),
        Placed(fabric.node.network_copy(None, access, outward=False), group, following, times),
        *fabric.across_spine(group, node, following, times),
    ]


def _connection(access: Access, which: object) -> Usage:
    """The limit of one TCP connection, where the transport has one."""
    if access.connection_bytes_per_s == math.inf:
        return {}
    return {Link(f"a single {access.name} connection", which, access.connection_bytes_per_s, "network"): 1.0}


def _send_out(node: Node, gpu: int, access: Access, purpose: object) -> Usage:
    return node.network_copy(gpu, access, outward=True) | _connection(access, (purpose, gpu))


def _doors(node: Node, members: range) -> list[int]:
    """Where rings enter the node: at the first member beside each NIC."""
    return [i for i, gpu in enumerate(members) if i == 0 or node.nics_of(gpu) != node.nics_of(members[i - 1])]


def _on_spine(fabric: Fabric, hosts: Hosts, servers: Ints, share: Floats, outward: bool) -> list[Placed]:
    per_leaf = fabric.spec.nodes_per_leaf
    leaves, leaf_of = np.unique(servers // per_leaf, return_inverse=True)
    ends = np.repeat(hosts.node, len(leaves)), np.tile(leaves * per_leaf, len(hosts.node))
    times = np.outer(hosts.copies, np.bincount(leaf_of, share)).ravel()
    source, target = ends if outward else ends[::-1]
    return fabric.across_spine(np.repeat(hosts.group, len(leaves)), source, target, times)
