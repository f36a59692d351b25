"""The inside of one machine: GPUs, PCIe switches, CPU sockets, NVLink and NICs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Literal, NamedTuple

from simdist.hardware.topology import Branch, Reach, Topology, Vertex, Wiring

WIRE = "the network card"
PEER_ISLAND = 9  # without NVSwitch, CUDA gives a GPU direct access to eight peers at most

Hop = tuple[int, int]  # from one GPU to another


class Link(NamedTuple):
    """One direction of something that has a rate. `name` is for people; `place` tells like links apart."""

    name: str
    place: object
    bytes_per_s: float
    part: Literal["interconnect", "network", "host"] = "host"


Usage = dict[Link, float]  # bytes on each link for each byte sent


@dataclass(frozen=True)
class Access:
    """How a transport gets at the hardware."""

    name: str
    peer_copies: bool = True  # GPU to GPU without the host, where the machine allows it
    all_peers: bool = False  # it talks to every GPU directly, so the limit on peers applies
    across_hosts: bool = False  # those copies reach every host of an NVLink domain
    gpu_direct: bool = True  # GPU to NIC without the host
    node_bytes_per_s: float = math.inf  # what a node's CPUs can push through its software
    connection_bytes_per_s: float = math.inf


@dataclass(frozen=True)
class NodeSpec:
    """Rates are payload rates, per direction."""

    topology: Topology
    p2p: bool
    pcie_bytes_per_s: float
    uplink_bytes_per_s: float
    socket_bytes_per_s: float
    memory_bytes_per_s: float
    staged_efficiency: float  # of a GPU-to-GPU copy that stops in host memory
    nvlink_bytes_per_s: float  # of all one GPU's NVLinks, or xGMI links
    nic_bytes_per_s: float
    is_cpu: bool = False  # the workers are the CPUs themselves
    nvlink_name: str = "NVLink"
    host_memory_bytes: float | None = None  # the whole node's RAM, however few of its GPUs are in use
    pcie_copies: tuple[tuple[Reach, float], ...] = ()  # a lone copy between GPUs, where that was measured

    @property
    def gpus(self) -> int:
        return len(self.topology.gpus)

    @property
    def nics(self) -> int:
        return len(self.topology.nics)

    @property
    def wiring(self) -> Wiring:
        return self.topology.wiring

    def network_bytes_per_s(self, access: Access) -> float:
        """What the node can send at: its NICs' rate, or the limit of the transport's software."""
        return min(self.nics * self.nic_bytes_per_s, access.node_bytes_per_s)


class Node:
    """Says which links a copy inside the machine, or to its NICs, crosses."""

    def __init__(self, spec: NodeSpec) -> None:
        self.spec = spec
        self.ring = cache(self._ring)
        self._over_pcie, self._over_mesh = cache(self._find_pcie_path), cache(self._find_mesh_path)

    def nics_of(self, gpu: int) -> tuple[int, ...]:
        """The NICs that this GPU sends through."""
        return self.spec.topology.nics_of[gpu]

    def copy(self, source: int, target: int, access: Access) -> Usage:
        """From one GPU to another, by the best way that is open."""
        spec, ends = self.spec, (("gpu", source), ("gpu", target))
        same_island = source // PEER_ISLAND == target // PEER_ISLAND or spec.wiring == "switch"
        are_peers = access.peer_copies and (same_island or not access.all_peers)
        if are_peers and spec.p2p:
            if spec.wiring == "switch":
                legs = self.switch_copy(source, outward=True) | self.switch_copy(target, outward=False)
                return legs if source != target else {}
            if spec.topology.pairs and self._mesh.joins(source, target):
                return self._over_mesh(source, target)
            if self._socket(source) == self._socket(target):
                return self._as_measured(source, target, self._over_pcie(*ends))
        memory, weight = ("memory", self._socket(source)), 1 / spec.staged_efficiency
        staged = self._over_pcie(ends[0], memory), self._over_pcie(memory, ends[1]), self.software(access)
        usage = total(zip((weight, weight, 0.0 if access.peer_copies else 1.0), staged, strict=True))
        return self._as_measured(source, target, usage) if are_peers else usage

    def _as_measured(self, source: int, target: int, usage: Usage) -> Usage:
        """A path over PCIe, scaled so that a lone copy has the rate that was measured for its kind."""
        rates = dict(self.spec.pcie_copies)
        if not (usage and rates and (rate := rates.get(self.spec.topology.reach(source, target)))):
            return usage
        s_per_byte = max(amount / link.bytes_per_s for link, amount in usage.items())
        return total([(1 / (rate * s_per_byte), usage)])

    def _ring(self, gpus: Sequence[int], access: Access, *, closed: bool) -> Usage:
        """Each GPU sending to the next. On a mesh, several rings share the work over all its links."""
        hops = list(itertools.pairwise([*gpus, gpus[0]] if closed else gpus))
        on_mesh = self.spec.topology.pairs and self.spec.p2p and access.peer_copies and len(gpus) > 2
        if on_mesh and (rings := self._mesh.rings(gpus)):
            used, bytes_per_s = rings
            share = len(hops) / len(gpus) / bytes_per_s
            return {link: link.bytes_per_s * share for link in map(self._nvlink, used)}
        return total((1.0, self.copy(source, target, access)) for source, target in hops)

    def switch_copy(self, gpu: int, *, outward: bool) -> Usage:
        """From a GPU to the NVLink switches, or back."""
        hop = (("gpu", gpu), ("nvswitch", 0))[:: 1 if outward else -1]
        return _usage([_link(self.spec.nvlink_name, (hop[0], hop[1]), self.spec.nvlink_bytes_per_s)])

    def host_copy(self, gpu: int, *, outward: bool) -> Usage:
        """From a GPU to host memory, or back."""
        return self._towards(("gpu", gpu), ("memory", self._socket(gpu)), outward)

    def network_copy(self, gpu: int | None, access: Access, *, outward: bool) -> Usage:
        """From a GPU (or, for `None`, from host memory) onto the network, or back."""
        nics = range(self.spec.nics) if gpu is None else self.nics_of(gpu)
        parts = [(1.0, self.software(access, outward=outward))]
        if gpu is not None and not access.gpu_direct:
            parts.append((1.0, self.host_copy(gpu, outward=outward)))
        for nic in nics:
            direct = gpu is not None and access.gpu_direct
            start = ("gpu", gpu or 0) if direct else ("memory", self.spec.topology.nics[nic][0][1])
            parts.append((1 / len(nics), self._towards(start, ("nic", nic), outward)))
        return total(parts)

    @staticmethod
    def software(access: Access, *, outward: bool = True) -> Usage:
        """The host's cost of copying and serialising, which it also pays when a node talks to itself."""
        if access.node_bytes_per_s == math.inf:
            return {}
        return {
            Link(f"the host's {access.name} processing", outward, access.node_bytes_per_s, "network"): 1.0
        }

    def _towards(self, near: Vertex, far: Vertex, outward: bool) -> Usage:
        return self._over_pcie(near, far) if outward else self._over_pcie(far, near)

    def _socket(self, gpu: int) -> int:
        return self.spec.topology.gpus[gpu][0][1]

    def _find_pcie_path(self, source: Vertex, target: Vertex) -> Usage:
        """Each socket is the root of a tree, and is joined to every other."""
        up, down = self._from_socket(source), self._from_socket(target)
        shared = sum(one == other for one, other in zip(up, down, strict=False))
        path = *up[max(shared - 1, 0) :][::-1], *down[shared:]
        return _usage(map(self._pcie_link, itertools.pairwise(path)))

    def _from_socket(self, device: Vertex) -> Branch:
        (kind, number), topology = device, self.spec.topology
        if kind == "memory":
            return ("socket", number), device
        return *(topology.gpus if kind == "gpu" else topology.nics)[number], device

    def _pcie_link(self, hop: tuple[Vertex, Vertex]) -> Link:
        spec, kinds = self.spec, {kind for kind, _ in hop}
        if "gpu" in kinds:
            return _link("a GPU's PCIe link", hop, math.inf if spec.is_cpu else spec.pcie_bytes_per_s)
        if "nic" in kinds:
            return _link(WIRE, hop, spec.nic_bytes_per_s)
        if "memory" in kinds:
            return _link("host memory", hop, spec.memory_bytes_per_s)
        if kinds == {"socket"}:
            return _link("the link between CPUs", hop, spec.socket_bytes_per_s)
        return _link("a PCIe switch's uplink", hop, spec.uplink_bytes_per_s)

    @cached_property
    def _mesh(self) -> "_Mesh":
        spec = self.spec
        in_use = (pair for pair in spec.topology.pairs if pair[1] < spec.gpus)
        return _Mesh((one, other, share * spec.nvlink_bytes_per_s) for one, other, share in in_use)

    def _find_mesh_path(self, source: int, target: int) -> Usage:
        return _usage(map(self._nvlink, self._mesh.route(source, target)))

    def _nvlink(self, hop: Hop) -> Link:
        return _link(self.spec.nvlink_name, (("gpu", hop[0]), ("gpu", hop[1])), self._mesh.bytes_per_s(hop))


node_of_kind = lru_cache(maxsize=64)(Node)  # so that its routes serve every job on such machines


class _Mesh:
    """GPUs that NVLinks join in pairs. networkx is slow to load, so only a machine with a mesh imports it."""

    def __init__(self, pairs: Iterable[tuple[int, int, float]]) -> None:
        """Takes each pair of GPUs with the rate between them."""
        import networkx as nx

        self._graph: nx.DiGraph[int] = nx.DiGraph()
        for one, other, bytes_per_s in pairs:
            self._graph.add_edges_from([(one, other), (other, one)], bytes_per_s=bytes_per_s)
        self._island = {gpu: part for part in nx.weakly_connected_components(self._graph) for gpu in part}

    def joins(self, source: int, target: int) -> bool:
        return target in self._island.get(source, ())

    def bytes_per_s(self, hop: Hop) -> float:
        return float(self._graph.edges[hop]["bytes_per_s"])

    def route(self, source: int, target: int) -> list[Hop]:
        """By the fewest hops, then the widest links, then the longest stride first, to spread the load."""
        import networkx as nx

        def merit(hops: list[Hop]) -> tuple[list[float], list[int]]:
            return sorted(map(self.bytes_per_s, hops)), [abs(one - other) for one, other in hops]

        paths = sorted(nx.all_shortest_paths(self._graph, source, target))
        return max((list(itertools.pairwise(path)) for path in paths), key=merit)

    def rings(self, gpus: Sequence[int]) -> tuple[list[Hop], float] | None:
        """The hops that rings among `gpus` share, and their joint rate; None if no ring can be closed."""
        import networkx as nx

        inside = set(gpus)
        hops = [hop for hop in self._graph.edges if inside.issuperset(hop)]
        among = nx.from_edgelist(hops)
        if len(among) < len(gpus) or not nx.is_biconnected(among):
            return None

        def through(gpu: int) -> float:
            """A ring comes from one peer and goes to another, so the widest link alone carries none."""
            rates = [self.bytes_per_s((gpu, peer)) for peer in among[gpu]]
            return min(sum(rates), 2 * (sum(rates) - max(rates)))

        return hops, min(map(through, among))


def total(parts: Iterable[tuple[float, Usage]]) -> Usage:
    """A weighted sum of usages."""
    summed: Usage = defaultdict(float)
    for weight, usage in parts:
        for link, amount in usage.items():
            summed[link] += weight * amount
    return summed


def _link(name: str, hop: tuple[Vertex, Vertex], bytes_per_s: float) -> Link:
    return Link(name, hop, bytes_per_s, "network" if name == WIRE else "interconnect")


def _usage(path: Iterable[Link]) -> Usage:
    return {link: 1.0 for link in path if link.bytes_per_s < math.inf}
