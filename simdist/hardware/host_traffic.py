"""Where bytes go that start or end in host memory: copies to and from GPUs, and talk with servers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from simdist.engine.ops import Floats, Ints
from simdist.hardware.fabric import Fabric, Placed
from simdist.hardware.groups import footprints
from simdist.hardware.node import Access, Usage, total
from simdist.hardware.traffic import connection


@dataclass(frozen=True)
class Hosts:
    """The hosts that take part: `node[i]` handles `copies[i]` bytes for each byte of `group[i]`.

    `process[i]` tells apart the senders on one node.
    """

    group: Ints
    node: Ints
    process: Ints
    copies: Floats


def per_node(fabric: Fabric, group_of: Ints, usage: Callable[[range], Usage]) -> list[Placed]:
    """Places `usage(gpus)` wherever a group has those GPUs of a node."""
    found = footprints(group_of, fabric.node.spec.gpus)
    return [Placed(usage(gpus), group, node) for gpus, group, node in found]


def host_copies(fabric: Fabric, gpus: range, *, outward: bool) -> Usage:
    """A byte between each of these GPUs and host memory."""
    return total((1.0, fabric.node.host_copy(gpu, outward=outward)) for gpu in gpus)


def hosts_of(fabric: Fabric, group_of: Ints, copies: Callable[[range], float]) -> Hosts:
    columns = [
        (group, node, np.full(len(node), gpus.start), np.full(len(node), float(copies(gpus))))
        for gpus, group, node in footprints(group_of, fabric.node.spec.gpus)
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
        usage = connection(access, (purpose, outward, process))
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
    outward = fabric.node.network_copy(None, access, outward=True) | connection(access, "host ring")
    return [
        Placed(outward, group, node, times),
        Placed(fabric.node.network_copy(None, access, outward=False), group, following, times),
        *fabric.across_spine(group, node, following, times),
    ]


def _on_spine(fabric: Fabric, hosts: Hosts, servers: Ints, share: Floats, outward: bool) -> list[Placed]:
    per_leaf = fabric.spec.nodes_per_leaf
    leaves, leaf_of = np.unique(servers // per_leaf, return_inverse=True)
    ends = np.repeat(hosts.node, len(leaves)), np.tile(leaves * per_leaf, len(hosts.node))
    times = np.outer(hosts.copies, np.bincount(leaf_of, share)).ravel()
    source, target = ends if outward else ends[::-1]
    return fabric.across_spine(np.repeat(hosts.group, len(leaves)), source, target, times)
