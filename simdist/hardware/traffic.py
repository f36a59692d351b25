"""Where the bytes of rings, all-to-alls and sends between GPUs go."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simdist.engine.ops import NO_GROUP, Channel, Ints
from simdist.hardware.fabric import Fabric, Placed
from simdist.hardware.groups import Groups, footprints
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
    node, member_of = fabric.node, groups.member_of(fabric.spec.gpus)
    on_nodes, remote, lanes = [], [np.empty(0, int)], 1
    for gpus, group, nodes in footprints(member_of, node.spec.gpus):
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
        rank = np.arange(len(member_of))
        following = member_of * groups.span + (rank + groups.stride) % groups.span
        return fabric.across_spine(member_of, rank // node.spec.gpus, following // node.spec.gpus, network)

    return Traffic(
        f"ring {groups}", fabric, member_of, on_nodes, np.concatenate(remote), on_spine, lanes=lanes
    )


def all_pairs(fabric: Fabric, groups: Groups, access: Access) -> Traffic:
    """Every rank sends an equal part of a byte straight to each rank of its ring, itself included."""
    node, member_of = fabric.node, groups.member_of(fabric.spec.gpus)
    on_nodes, remote = [], [np.empty(0, int)]
    for gpus, group, nodes in footprints(member_of, node.spec.gpus):
        parts = []
        for members in groups.rings_among(gpus):
            parts += [
                (1 / groups.size, node.copy(*pair, access)) for pair in itertools.permutations(members, 2)
            ]
            if away := 1 - len(members) / groups.size:
                remote.append(group)
                for gpu, outward in itertools.product(members, (True, False)):
                    parts.append((away, node.network_copy(gpu, access, outward=outward)))
                    parts.append((outward / groups.size, connection(access, (groups, gpu))))
        on_nodes.append(Placed(total(parts), group, nodes))

    def on_spine() -> list[Placed]:
        if not fabric.spec.has_thin_spine:
            return []
        rank = np.arange(len(member_of))
        leaf = rank // node.spec.gpus // fabric.spec.nodes_per_leaf
        ring_and_leaf = (member_of * groups.stride + rank % groups.stride) * (leaf[-1] + 1) + leaf
        _, which, near = np.unique(ring_and_leaf, return_inverse=True, return_counts=True)
        away = 1 - near[which] / groups.size
        return [fabric.on_uplinks(member_of, leaf, away, outward) for outward in (True, False)]

    return Traffic(f"all pairs {groups}", fabric, member_of, on_nodes, np.concatenate(remote), on_spine)


def shift(fabric: Fabric, together: int, distance: int, access: Access) -> Traffic:
    """Every rank sends to the one `distance` further on, wrapping round, in groups of `together` ranks."""
    node, size = fabric.node, fabric.node.spec.gpus
    rank = np.arange(fabric.spec.gpus)
    target, member_of = (rank + distance) % len(rank), rank // together
    listener_of = np.full(len(rank), NO_GROUP)
    listener_of[target] = member_of
    source_node, target_node = rank // size, target // size
    on_nodes = []
    for gpu in range(size):
        peer = (gpu + distance) % size
        group, here, there = member_of[gpu::size], source_node[gpu::size], target_node[gpu::size]
        near, far = here == there, here != there
        if near.any():
            on_nodes.append(Placed(node.copy(gpu, peer, access), group[near], here[near]))
        if far.any():
            on_nodes.append(Placed(_send_out(node, gpu, access, distance), group[far], here[far]))
            on_nodes.append(Placed(node.network_copy(peer, access, outward=False), group[far], there[far]))
    return Traffic(
        f"shift {distance}",
        fabric,
        member_of,
        on_nodes,
        member_of[source_node != target_node],
        lambda: fabric.across_spine(member_of, source_node, target_node, 1.0),
        listener_of,
    )


def connection(access: Access, which: object) -> Usage:
    """The limit of one TCP connection, where the transport has one."""
    if access.connection_bytes_per_s == math.inf:
        return {}
    return {Link(f"a single {access.name} connection", which, access.connection_bytes_per_s, "network"): 1.0}


def _send_out(node: Node, gpu: int, access: Access, purpose: object) -> Usage:
    return node.network_copy(gpu, access, outward=True) | connection(access, (purpose, gpu))


def _doors(node: Node, members: range) -> list[int]:
    """Where rings enter the node: at the first member beside each NIC."""
    return [i for i, gpu in enumerate(members) if i == 0 or node.nics_of(gpu) != node.nics_of(members[i - 1])]
