"""The inside of one machine: GPUs, PCIe switches, CPU sockets, NVLink and NICs, as a graph."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import networkx as nx

from simdist.hardware.topology import Branch, Topology, Vertex, Wiring

WIRE = "the network card"
PEER_ISLAND = 9  # without NVSwitch, CUDA gives a GPU direct access to eight peers at most


class Link(NamedTuple):
    """One direction of something that has a rate. `name` is for people; `place` tells like links apart."""

    name: str
    place: object
    bytes_per_s: float
    part: Literal["interconnect", "network", "host"] = "host"


Usage = dict[Link, float]  # bytes on each link for each byte sent


def total(parts: Iterable[tuple[float, Usage]]) -> Usage:
    """A weighted sum of usages."""
    summed: Usage = defaultdict(float)
    for weight, usage in parts:
        for link, amount in usage.items():
            summed[link] += weight * amount
    return summed


@dataclass(frozen=True)
class Access:
    """How a transport gets at the hardware."""

    name: str
    peer_copies: bool = True  # GPU to GPU without the host, where the machine allows it
    all_peers: bool = False  # it talks to every GPU directly, so the limit on peers applies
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
    nvlink_bytes_per_s: float  # of all one GPU's NVLinks
    nic_bytes_per_s: float
    is_cpu: bool = False  # the workers are the CPUs themselves

    @property
    def gpus(self) -> int:
        return len(self.topology.gpus)

    @property
    def nics(self) -> int:
        return len(self.topology.nics)

    @property
    def wiring(self) -> Wiring:
        return self.topology.wiring


class Node:
    """Says which links a copy inside the machine, or to its NICs, crosses."""

    def __init__(self, spec: NodeSpec) -> None:
        self.spec = spec
        self.pcie: nx.DiGraph[Vertex] = nx.DiGraph()
        self.nvlink: nx.DiGraph[Vertex] = nx.DiGraph()
        self._paths: dict[tuple[Vertex, Vertex, bool], Usage] = {}
        self.ring = cache(self._ring)
        self._build_pcie()
        self._build_nvlink()
        self._nvlinked = {end: part for part in nx.weakly_connected_components(self.nvlink) for end in part}

    def nics_of(self, gpu: int) -> tuple[int, ...]:
        return self.spec.topology.nics_of[gpu]

    def copy(self, source: int, target: int, access: Access) -> Usage:
        """From one GPU to another, by the best way that is open."""
        spec, ends = self.spec, (("gpu", source), ("gpu", target))
        same_island = source // PEER_ISLAND == target // PEER_ISLAND or spec.wiring == "switch"
        if access.peer_copies and spec.p2p and (same_island or not access.all_peers):
            if ends[1] in self._nvlinked.get(ends[0], ()):
                return self._path(*ends, nvlink=True)
            if self._socket(source) == self._socket(target):
                return self._path(*ends)
        memory, weight = ("memory", self._socket(source)), 1 / spec.staged_efficiency
        legs = self._path(ends[0], memory), self._path(memory, ends[1]), self.software(access)
        return total(zip((weight, weight, 0.0 if access.peer_copies else 1.0), legs, strict=True))

    def _ring(self, gpus: Sequence[int], access: Access, *, closed: bool) -> Usage:
        """Each GPU sending to the next. On a mesh, several rings share the work over all its links."""
        hops = list(itertools.pairwise([*gpus, gpus[0]] if closed else gpus))
        if self.spec.topology.pairs and self.spec.p2p and access.peer_copies and len(gpus) > 2:
            inside = {("gpu", gpu) for gpu in gpus}
            edges = {
                ends: self.nvlink.edges[ends]["link"] for ends in self.nvlink.edges if inside.issuperset(ends)
            }
            mesh = nx.from_edgelist(edges)
            if len(mesh) == len(gpus) and nx.is_biconnected(mesh):
                narrowest = min(sum(edges[gpu, peer].bytes_per_s for peer in mesh[gpu]) for gpu in mesh)
                share = len(hops) / len(gpus) / narrowest
                return {link: link.bytes_per_s * share for link in edges.values()}
        return total((1.0, self.copy(source, target, access)) for source, target in hops)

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
        return self._path(near, far) if outward else self._path(far, near)

    def _path(self, source: Vertex, target: Vertex, *, nvlink: bool = False) -> Usage:
        key = source, target, nvlink
        if key not in self._paths:
            links = _route(self.nvlink if nvlink else self.pcie, source, target)
            self._paths[key] = {link: 1.0 for link in links if link.bytes_per_s < math.inf}
        return self._paths[key]

    def _socket(self, gpu: int) -> int:
        return self.spec.topology.gpus[gpu][0][1]

    def _build_pcie(self) -> None:
        spec, graph, topology = self.spec, self.pcie, self.spec.topology
        to_gpu = math.inf if spec.is_cpu else spec.pcie_bytes_per_s
        for gpu, branch in enumerate(topology.gpus):
            self._plug(("gpu", gpu), branch, "a GPU's PCIe link", to_gpu)
        for nic, branch in enumerate(topology.nics):
            self._plug(("nic", nic), branch, WIRE, spec.nic_bytes_per_s)
        sockets = sorted({branch[0] for branch in topology.gpus + topology.nics})
        for socket in sockets:
            _join(graph, socket, ("memory", socket[1]), "host memory", spec.memory_bytes_per_s)
        for one, other in itertools.combinations(sockets, 2):
            _join(graph, one, other, "the link between CPUs", spec.socket_bytes_per_s)

    def _plug(self, device: Vertex, branch: Branch, name: str, rate: float) -> None:
        _join(self.pcie, device, branch[-1], name, rate)
        for above, switch in itertools.pairwise(branch):
            if not self.pcie.has_edge(switch, above):
                _join(self.pcie, switch, above, "a PCIe switch's uplink", self.spec.uplink_bytes_per_s)

    def _build_nvlink(self) -> None:
        spec = self.spec
        if spec.wiring == "switch":
            for gpu in range(spec.gpus):
                _join(self.nvlink, ("gpu", gpu), ("nvswitch", 0), "NVLink", spec.nvlink_bytes_per_s)
        for one, other, share in spec.topology.pairs:
            if other < spec.gpus:
                _join(self.nvlink, ("gpu", one), ("gpu", other), "NVLink", share * spec.nvlink_bytes_per_s)


def _route(graph: "nx.DiGraph[Vertex]", source: Vertex, target: Vertex) -> list[Link]:
    """By the fewest hops, then the widest links, then the longest stride first, to spread the load."""

    def links(path: list[Vertex]) -> list[Link]:
        return [graph.edges[edge]["link"] for edge in itertools.pairwise(path)]

    def merit(path: list[Vertex]) -> tuple[list[float], list[int]]:
        strides = [abs(one[1] - other[1]) for one, other in itertools.pairwise(path)]
        return sorted(link.bytes_per_s for link in links(path)), strides

    return links(max(sorted(nx.all_shortest_paths(graph, source, target)), key=merit))


def _join(graph: "nx.DiGraph[Vertex]", one: Vertex, other: Vertex, name: str, rate: float) -> None:
    for edge in ((one, other), (other, one)):
        graph.add_edge(*edge, link=Link(name, edge, rate, "network" if name == WIRE else "interconnect"))
