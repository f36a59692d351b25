"""The wiring and the physical rates of a cluster."""

import math
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from simdist.cost.collectives import Collectives, fit_correction
from simdist.cost.constants import constants
from simdist.cost.protocols import Correction, Medium, interconnect_constants
from simdist.cost.transports import make_transport
from simdist.errors import Problem, ScenarioError
from simdist.files.text import open_source
from simdist.formatting import format_rate
from simdist.hardware.fabric import ClusterSpec, Fabric
from simdist.hardware.gpus import Gpu, pcie_bytes_per_s
from simdist.hardware.node import NodeSpec
from simdist.hardware.nvidia_smi_topo import read_matrix
from simdist.hardware.rocm_smi_topo import is_rocm_topology, read_rocm_matrix
from simdist.hardware.topology import (
    XGMI_DIES,
    Matrix,
    Topology,
    Wiring,
    full_mesh,
    matrix_topology,
    nvlink_pairs,
    regular_topology,
)
from simdist.job import measured_links
from simdist.job.calibration import Measurements, measurements_of
from simdist.job.notes import Notes
from simdist.scenario.calibration import MeasuredCurve
from simdist.scenario.schema import Cluster, Interconnect, InterconnectKind, Network

_FRAME_OVERHEAD_BYTES, _HEADER_BYTES = 38, 52  # Ethernet's framing; IP's and TCP's headers

_KEY = "cluster.interconnect.topology"
WIRINGS: dict[InterconnectKind | None, Wiring] = {
    "nvlink-bridge": "bridge",
    "nvlink-mesh": "mesh",
    "nvswitch": "switch",
    "xgmi": "mesh",
}


def cluster_spec(cluster: Cluster, gpu: Gpu, server_nodes: int = 0, together: int = 1) -> ClusterSpec:
    """A filled cluster's wiring and payload rates, with `server_nodes` dedicated servers beside it.

    Its job has groups of so many GPUs that should stay `together` in an NVLink domain.
    """
    inside, network = cluster.interconnect, cluster.network
    assert inside.lanes
    measured = measurements_of(cluster)
    topology = _topology_of(cluster, gpu, measured)
    on_pcie = topology.wiring == "none"
    pcie_kind = str(inside.kind) if on_pcie else f"pcie{gpu.pcie_gen}"
    pcie = constants("links", pcie_kind)
    full_width = pcie_bytes_per_s(int(pcie_kind[-1])) * pcie["efficiency"]
    to_gpu = full_width * inside.lanes / 16
    if to_host := measured.host_bytes_per_s:
        to_gpu = to_host if inside.lanes == 16 else min(to_host, to_gpu)
        full_width = max(full_width, to_gpu)
    payload_share = interconnect_constants(str(inside.kind), gpu.generation)["efficiency"]
    nvlink = nvlink_bytes_per_s(inside, gpu) * payload_share
    staged = pcie["staged_efficiency"]
    if inside.bandwidth and not on_pcie:
        # Measured between neighbours, which on a mesh have only some of a GPU's links between them.
        nvlink = inside.bandwidth / topology.best_share
    is_calibrated = measured_links.has_measured_rate(inside, measured, gpu)
    if inside.bandwidth and (on_pcie or not inside.p2p) and not (is_calibrated and to_host and inside.p2p):
        to_gpu = inside.bandwidth if inside.p2p else inside.bandwidth / staged
        full_width = max(full_width, to_gpu)
    copies = measured_links.pcie_copies(measured, gpu, topology, to_gpu * staged) if is_calibrated else ()
    node = NodeSpec(
        topology=topology,
        p2p=bool(inside.p2p),
        pcie_bytes_per_s=to_gpu,
        uplink_bytes_per_s=full_width,
        socket_bytes_per_s=full_width * pcie["socket_share"],
        memory_bytes_per_s=full_width * pcie["memory_share"],
        staged_efficiency=staged,
        nvlink_bytes_per_s=nvlink,
        nic_bytes_per_s=_nic_bytes_per_s(network),
        is_cpu=gpu.is_cpu,
        nvlink_name=link_name(inside.kind),
        host_memory_bytes=cluster.host_memory,
        pcie_copies=copies,
    )
    latency_s = network.latency or 0.0
    return ClusterSpec(
        node,
        cluster.nodes,
        server_nodes,
        latency_s,
        network.nodes_per_leaf,
        network.oversubscription,
        _nodes_per_domain(cluster, together),
    )


def domain_gpus(cluster: Cluster, together: int) -> int:
    """Those that a job uses of each NVLink domain, or without one, of each node."""
    return _nodes_per_domain(cluster, together) * (cluster.gpus_per_node or 1)


def _nodes_per_domain(cluster: Cluster, together: int) -> int:
    """A job is spread so that no group is cut, and every rack holds the same if none is then half empty."""
    size, domain = cluster.gpus_per_node or 1, cluster.interconnect.domain
    if not domain or not cluster.interconnect.p2p:
        return 1
    most = domain // size
    if cluster.nodes <= most or most < 2:
        return min(cluster.nodes, most) or 1
    unit = math.lcm(together, size) // size
    uncut = range(unit, most + 1, unit) or range(1, most + 1)
    if even := [nodes for nodes in uncut if cluster.nodes % nodes == 0 and 2 * nodes > most]:
        return even[-1]
    racks = math.ceil(cluster.nodes / uncut[-1])
    return next(nodes for nodes in uncut if nodes * racks >= cluster.nodes)


def medium_of(cluster: Cluster, gpu: Gpu) -> Medium:
    """What a filled cluster's links mean to a transport, with the corrections from its measured curves."""
    inside, network = cluster.interconnect, cluster.network
    assert inside.kind and network.kind and network.mtu
    in_switch = inside.kind == "nvswitch" and bool(inside.p2p) and gpu.features.sums_in_switch
    # A rate that was measured already includes the GPUs' own copying.
    memory = math.inf if inside.bandwidth else gpu.memory_bytes_per_s
    latency_s = network.latency or 0.0
    medium = Medium(inside.kind, network.kind, latency_s, network.mtu, in_switch, memory, gpu.generation)
    curves = measured_links.curves_in_force(cluster, measurements_of(cluster), gpu)
    fits = ((c.transport, _correction(c, _as_measured(cluster, gpu, c), medium)) for c in curves)
    return replace(medium, corrections=tuple(fits))


def link_name(kind: InterconnectKind | None) -> str:
    """What people call the direct links between GPUs that are joined this way."""
    return "Infinity Fabric" if kind == "xgmi" else "NVLink"


def matrix_of(inside: Interconnect) -> Matrix | None:
    """The saved topology, if there is one. Raises `ScenarioError` if it cannot be read."""
    if inside.topology is None:
        return None
    path = Path(inside.topology)
    try:
        status = path.stat()
        return _read(path, status.st_mtime_ns, status.st_size)
    except OSError as error:
        raise ScenarioError(Problem(_KEY, f"{path}: cannot be read: {error.strerror}")) from None
    except ScenarioError as error:
        raise ScenarioError(Problem(_KEY, str(error))) from None


def nvlink_bytes_per_s(inside: Interconnect, gpu: Gpu) -> float:
    """The rated speed of all the NVLinks that a GPU has in use, or 0 if it is not known."""
    matrix = matrix_of(inside)
    if matrix is None or matrix.is_amd:
        return gpu.nvlink_bytes_per_s or 0.0
    features = gpu.features
    links = min(matrix.nvlinks_in_use(WIRINGS.get(inside.kind, "none")), features.nvlinks)
    if gpu.nvlink_bytes_per_s:
        return gpu.nvlink_bytes_per_s * links / features.nvlinks
    is_graphics = links <= features.graphics_nvlinks
    return links * (features.graphics_link_bytes_per_s if is_graphics else features.link_bytes_per_s)


def with_kind_shown(given: Interconnect, matrix: Matrix, gpu: Gpu, notes: Notes) -> Interconnect:
    """`given`, with the kind that the matrix shows. Only PCIe's generation is left for the user to say."""
    wiring = matrix.wiring(gpu.features.nvlinks)
    kinds = [kind for kind, its in WIRINGS.items() if its == wiring] or ["pcie3", "pcie4", "pcie5", "pcie6"]
    if wiring == "mesh" and matrix.gpus == 2:  # one pair looks the same however it is joined
        kinds = list(WIRINGS)
    if matrix.is_amd and matrix.linked:
        kinds = ["xgmi", "nvlink-mesh"]
    if given.kind not in (None, *kinds):
        shown = f"no {'xGMI' if matrix.is_amd else 'NVLink'}" if wiring == "none" else kinds[0]
        notes.refuse(
            "cluster.interconnect.kind", f"{_KEY} shows {shown}, not {given.kind}; unset one of them"
        )
    wanted = given.kind, gpu.usual_interconnect, f"pcie{gpu.pcie_gen}", kinds[0]
    return given.model_copy(update={"kind": next(kind for kind in wanted if kind in kinds)})


def check_matrix(cluster: Cluster, matrix: Matrix, gpu: Gpu, measured_size: int, notes: Notes) -> None:
    """Notes where a filled cluster, or a calibration of `measured_size` ranks a node, outgrows the matrix."""
    inside, nics = cluster.interconnect, cluster.network.nics or 1
    if gpu.is_cpu:
        notes.refuse(_KEY, "it describes GPUs, and this cluster's workers are CPUs")
    for key, size in (("gpus_per_node", cluster.gpus_per_node or 0), ("calibration", measured_size)):
        if size > matrix.gpus:
            notes.refuse(f"cluster.{key}", f"{size} GPUs in a node, but {_KEY} has {matrix.gpus}")
            break
    if 0 < matrix.nics < nics:
        notes.warn(f"{_KEY} shows {matrix.nics} of the {nics} NICs, so they are spread evenly over the GPUs.")
    if matrix.is_amd and gpu.features.links != "xgmi":
        notes.warn(f"{_KEY} is of AMD's GPUs, and {gpu.name} is not one.")
    if matrix.linked and not (inside.bandwidth or matrix.is_amd):
        _warn_of_nvlinks(inside, matrix, gpu, notes)


def warn_of_unused_counts(inside: Interconnect, usual: dict[str, int], matrix: Matrix, notes: Notes) -> None:
    """Warns of a `gpus_per_switch` or `gpus_per_socket` that the matrix overrules. `usual` has both."""
    given = {name: getattr(inside, name) for name in usual}
    for name, count in usual.items():
        other = given | {name: count}
        if other != given and matrix.branches(*other.values()) == matrix.branches(*given.values()):
            notes.warn(f"cluster.interconnect.{name} has no effect on what {_KEY} shows.")


def _as_measured(cluster: Cluster, gpu: Gpu, curve: MeasuredCurve) -> ClusterSpec:
    """The part of the cluster that a curve was measured on, with no other job's traffic."""
    network = cluster.network
    assert cluster.gpus_per_node and network.nics
    share = measured_links.driven_share(curve, cluster.gpus_per_node, network.nics)
    driven = {"nics": round(network.nics * share), "achieved": network.achieved and network.achieved * share}
    quiet = network.model_copy(update=driven | {"other_traffic": 0.0})
    inside = cluster.interconnect
    domain = inside.domain and inside.domain // cluster.gpus_per_node * curve.ranks_per_node
    update = {"nodes": curve.nodes, "gpus_per_node": curve.ranks_per_node, "network": quiet}
    update["interconnect"] = inside.model_copy(update={"domain": domain})
    return cluster_spec(cluster.model_copy(update=update), gpu)


@lru_cache(maxsize=256)
def _correction(curve: MeasuredCurve, spec: ClusterSpec, medium: Medium) -> Correction:
    return fit_correction(curve, Collectives(Fabric(spec), make_transport(curve.transport, medium)))


def _nic_bytes_per_s(network: Network) -> float:
    assert network.bandwidth and network.nics and network.mtu
    if network.achieved:
        rate = network.achieved / network.nics
    else:
        rate = network.bandwidth * constants("links", str(network.kind))["efficiency"]
        if network.kind == "ethernet":
            rate *= (network.mtu - _HEADER_BYTES) / (network.mtu + _FRAME_OVERHEAD_BYTES)
    return rate * (1 - network.other_traffic)


@lru_cache(maxsize=16)  # a sweep reads the same file for every prediction
def _read(path: Path, *version: int) -> Matrix:
    file = open_source(path)
    return read_rocm_matrix(file) if is_rocm_topology(file) else read_matrix(file)


def _topology_of(cluster: Cluster, gpu: Gpu, measured: Measurements) -> Topology:
    """Takes a filled cluster."""
    inside, size, nics = cluster.interconnect, cluster.gpus_per_node, cluster.network.nics or 1
    per_switch, per_socket = inside.gpus_per_switch, inside.gpus_per_socket
    assert size and per_switch and per_socket
    wiring = WIRINGS.get(inside.kind, "none")
    matrix = matrix_of(inside)
    if inside.kind == "xgmi":
        whole = max(matrix.gpus if matrix else size, gpu.usual_gpus_per_node)
        pairs = XGMI_DIES if gpu.is_half_a_module else full_mesh(whole)
    else:
        bridges = measured_links.bridges(measured, gpu, size) if wiring == "bridge" else ()
        pairs = bridges or nvlink_pairs(size, wiring, gpu.features.nvlinks)
    if matrix:
        return matrix_topology(matrix, size, per_switch, per_socket, nics, wiring, pairs)
    return regular_topology(size, None if gpu.is_cpu else per_switch, per_socket, nics, wiring, pairs)


def _warn_of_nvlinks(inside: Interconnect, matrix: Matrix, gpu: Gpu, notes: Notes) -> None:
    links, rate = matrix.nvlinks_in_use(WIRINGS[inside.kind]), nvlink_bytes_per_s(inside, gpu)
    if links > (most := gpu.features.nvlinks):
        notes.warn(f"{_KEY} shows {links} NVLinks on a GPU, but {gpu.name} is held to its {most}.")
    if rate and not gpu.nvlink_bytes_per_s:
        notes.warn(
            f"{gpu.name} has no NVLink rate on record, so the {links} links in {_KEY} are taken to carry "
            f"{format_rate(rate)}; cluster.interconnect.bandwidth takes a measured rate."
        )
