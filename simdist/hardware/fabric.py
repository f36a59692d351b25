"""A whole cluster: like nodes under leaf switches, with its links numbered in flat arrays."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from simdist.engine.ops import Channel, Floats, Ints, Loads
from simdist.hardware.node import WIRE, Link, NodeSpec, Usage, node_of_kind
from simdist.hardware.tiling import Tiling
from simdist.scenario import limits


@dataclass(frozen=True)
class ClusterSpec:
    """Like nodes, and the network between them."""

    node: NodeSpec
    nodes: int  # those with GPUs in use; dedicated servers are numbered after them
    server_nodes: int = 0
    latency_s: float = 0.0  # one way, between nodes
    nodes_per_leaf: int = 16
    oversubscription: float = 1.0
    nodes_per_domain: int = 1  # that NVLink switches join, and that the job uses

    @property
    def gpus(self) -> int:
        return self.nodes * self.node.gpus

    @property
    def domain_gpus(self) -> int:
        """How many consecutive GPUs reach one another without the network."""
        return self.nodes_per_domain * self.node.gpus

    @property
    def has_network(self) -> bool:
        return self.nodes + self.server_nodes > 1

    @property
    def has_thin_spine(self) -> bool:
        return self.oversubscription > 1 and self.nodes + self.server_nodes > self.nodes_per_leaf

    @property
    def sharing_gpus(self) -> int:
        """How many consecutive GPUs have a way out in common."""
        return self.node.gpus * math.lcm(
            self.nodes_per_leaf if self.has_thin_spine else 1, self.nodes_per_domain
        )


@dataclass(frozen=True)
class Placed:
    """For each byte that `group[i]` sends, `usage` falls on `node[i]`, `times[i]` over."""

    usage: Usage
    group: Ints
    node: Ints
    times: Floats | float = 1.0


class Fabric:
    """Numbers links as they come into use, and makes the engine's channels.

    It holds only the ranks that `tiling` keeps. Those, and their nodes, are numbered without gaps.
    """

    def __init__(self, spec: ClusterSpec, tiling: Tiling | None = None) -> None:
        self.spec, self.tiling = spec, tiling or Tiling.whole(spec.gpus)
        self.node = node_of_kind(spec.node)
        self.channels: list[Channel] = []
        self._nodes = len(self.tiling.ranks) // spec.node.gpus + spec.server_nodes
        self._links: dict[Link, int] = {}  # each has a number for every node
        self._entries = 0  # in all the channels' arrays

    def channel(
        self,
        name: str,
        member_of: Ints,
        placed: Iterable[Placed] = (),
        *,
        remote: Ints | None = None,
        listener_of: Ints | None = None,
    ) -> Channel:
        """A channel whose `remote` groups cross the network."""
        placed = list(placed)
        self._entries += len(member_of) + sum(len(part.usage) * len(part.group) for part in placed)
        self._check_size()
        delay_s = np.zeros(int(member_of.max()) + 1)
        if remote is not None:
            delay_s[remote] = self.spec.latency_s
        empty = Loads(np.empty(0, int), np.empty(0, int), np.empty(0))
        loads = Loads(*map(np.concatenate, zip(empty, *map(self._loads, placed), strict=True)))
        self.channels.append(Channel(name, member_of, delay_s, loads, listener_of))
        return self.channels[-1]

    def across_spine(self, group: Ints, source: Ints, target: Ints, times: Floats | float) -> list[Placed]:
        """What traffic between these nodes puts on the leaves' uplinks. A full spine limits nothing."""
        per_leaf = self.spec.nodes_per_leaf
        return self._up_and_down(group, source, target, (source // per_leaf != target // per_leaf) * times)

    def towards_ranks(self, group: Ints, ranks: Ints, times: Floats | float) -> list[Placed]:
        """The same, where each actor sends to one of the whole cluster's `ranks`."""
        size, tiling = self.spec.node.gpus, self.tiling
        leaf_gpus = size * self.spec.nodes_per_leaf
        times = (tiling.ranks // leaf_gpus != ranks // leaf_gpus) * times
        return self._up_and_down(
            group, np.arange(len(ranks)) // size, tiling.actors_like(ranks) // size, times
        )

    def on_uplinks(self, group: Ints, node: Ints, times: Floats, outward: bool) -> Placed:
        """`times[i]` bytes of `group[i]` on the uplinks above `node[i]`, to the spine if `outward`."""
        spec = self.spec
        rate = spec.nodes_per_leaf * spec.node.nics * spec.node.nic_bytes_per_s / spec.oversubscription
        used = times > 0
        return Placed(
            {Link("a leaf switch's uplinks", outward, rate, "network"): 1.0},
            group[used],
            node[used] // spec.nodes_per_leaf * spec.nodes_per_leaf,
            times[used],
        )

    def capacities(self, nic_speed: Floats | float = 1.0) -> Floats:
        """Every link's rate, with each node's NICs at `nic_speed` of their own."""
        self._check_size()
        rates = np.empty((len(self._links), self._nodes))
        for link, row in self._links.items():
            rates[row] = link.bytes_per_s * (nic_speed if link.name == WIRE else 1.0)
        return rates.ravel()

    def link(self, number: int) -> Link:
        """The link that has this number in `capacities`."""
        return list(self._links)[number // self._nodes]

    def node_of(self, number: int) -> int:
        """The whole cluster's node that the numbered link is on, or for an uplink the first below it."""
        node, size = number % self._nodes, self.spec.node.gpus
        return int(self.tiling.ranks[node * size]) // size if self.tiling.tiles > 1 else node

    def _up_and_down(self, group: Ints, source: Ints, target: Ints, times: Floats) -> list[Placed]:
        if not self.spec.has_thin_spine:
            return []
        return [self.on_uplinks(group, source, times, True), self.on_uplinks(group, target, times, False)]

    def _check_size(self) -> None:
        hint = "fewer GPUs, stages or servers would have fewer"
        limits.WIRING.check(self._entries + len(self._links) * self._nodes, "cluster.nodes", hint)

    def _loads(self, placed: Placed) -> Loads:
        usage = {link: weight for link, weight in placed.usage.items() if weight > 0}
        rows = np.array([self._links.setdefault(link, len(self._links)) for link in usage], int)
        # Rounded, so that sums taken in another order do not pass for an asymmetry.
        weights = np.round(list(usage.values()), 12)
        return Loads(
            np.tile(placed.group, len(usage)),
            np.add.outer(rows * self._nodes, placed.node).ravel(),
            np.outer(weights, np.broadcast_to(placed.times, placed.node.shape)).ravel(),
        )
