"""The physical rates of a cluster whose keys are all filled in."""

import math
from dataclasses import replace
from functools import lru_cache

from simdist.cost.collectives import Collectives
from simdist.cost.constants import constants
from simdist.cost.corrections import fit_correction
from simdist.cost.protocols import Correction, Medium, interconnect_constants
from simdist.cost.transports import make_transport
from simdist.hardware.fabric import ClusterSpec, Fabric
from simdist.hardware.gpus import Gpu
from simdist.hardware.node import NodeSpec
from simdist.job import measured_links, wiring
from simdist.job.calibration import measurements_of
from simdist.scenario.calibration import Curve
from simdist.scenario.schema import Cluster, Network

_PCIE3_LANE_BYTES_PER_S = 8e9 / 8 * 128 / 130  # each generation doubles it
_FRAME_OVERHEAD_BYTES, _HEADER_BYTES = 38, 52  # Ethernet's framing; IP's and TCP's headers


def cluster_spec(cluster: Cluster, gpu: Gpu, server_nodes: int = 0) -> ClusterSpec:
    inside, network = cluster.interconnect, cluster.network
    assert inside.lanes
    topology = wiring.topology_of(cluster, gpu)
    on_pcie = topology.wiring == "none"
    pcie_kind = str(inside.kind) if on_pcie else f"pcie{gpu.pcie_gen}"
    pcie = constants("links", pcie_kind)
    full_width = 16 * _PCIE3_LANE_BYTES_PER_S * 2 ** (int(pcie_kind[-1]) - 3) * pcie["efficiency"]
    to_gpu = full_width * inside.lanes / 16
    if to_host := measurements_of(cluster).host_bytes_per_s:
        to_gpu = to_host if inside.lanes == 16 else min(to_host, to_gpu)
        full_width = max(full_width, to_gpu)
    payload_share = interconnect_constants(str(inside.kind), gpu.generation)["efficiency"]
    nvlink = wiring.nvlink_bytes_per_s(inside, gpu) * payload_share
    staged = pcie["staged_efficiency"]
    if inside.bandwidth and not on_pcie:
        # Measured between neighbours, which on a mesh have only some of a GPU's links between them.
        nvlink = inside.bandwidth / topology.best_share
    if inside.bandwidth and (on_pcie or not inside.p2p):
        to_gpu = inside.bandwidth if inside.p2p else inside.bandwidth / staged
        full_width = max(full_width, to_gpu)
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
    )
    latency_s = network.latency or 0.0
    return ClusterSpec(
        node, cluster.nodes, server_nodes, latency_s, network.nodes_per_leaf, network.oversubscription
    )


def medium_of(cluster: Cluster, gpu: Gpu) -> Medium:
    inside, network = cluster.interconnect, cluster.network
    assert inside.kind and network.kind and network.mtu
    in_switch = inside.kind == "nvswitch" and bool(inside.p2p) and gpu.is_hopper_or_later
    # A rate that was measured already includes the GPUs' own copying.
    memory = math.inf if inside.bandwidth else gpu.memory_bytes_per_s
    latency_s = network.latency or 0.0
    medium = Medium(inside.kind, network.kind, latency_s, network.mtu, in_switch, memory, gpu.generation)
    curves = measured_links.curves_in_force(cluster, measurements_of(cluster), gpu)
    fits = ((c.transport, _correction(c, _as_measured(cluster, gpu, c), medium)) for c in curves)
    return replace(medium, corrections=tuple(fits))


def _as_measured(cluster: Cluster, gpu: Gpu, curve: Curve) -> ClusterSpec:
    """The part of the cluster that a curve was measured on, with no other job's traffic."""
    network = cluster.network
    assert cluster.gpus_per_node and network.nics
    share = measured_links.driven_share(curve, cluster.gpus_per_node, network.nics)
    driven = {"nics": round(network.nics * share), "achieved": network.achieved and network.achieved * share}
    quiet = network.model_copy(update=driven | {"other_traffic": 0.0})
    update = {"nodes": curve.nodes, "gpus_per_node": curve.ranks_per_node, "network": quiet}
    return cluster_spec(cluster.model_copy(update=update), gpu)


@lru_cache(maxsize=256)
def _correction(curve: Curve, spec: ClusterSpec, medium: Medium) -> Correction:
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
