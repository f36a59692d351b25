"""Fills in the `cluster` block, from its preset, its measurements and the defaults."""

import math
from functools import cache

from simdist.cost.constants import constants
from simdist.cost.transports import STANDARD_MTU
from simdist.hardware.gpus import Gpu, find_gpu
from simdist.hardware.matrix import Matrix
from simdist.hardware.presets import find_preset
from simdist.job import measured_links, wiring
from simdist.job.calibration import Measurements, calibrated_gpu, measurements_of
from simdist.job.notes import Notes, filled
from simdist.scenario import limits
from simdist.scenario.loading import load_cluster
from simdist.scenario.schema import USUAL_GPUS_PER_NODE, Cluster, Interconnect, Network, NetworkKind
from simdist.scenario.words import format_rate

_USUAL_NIC_GBPS = {
    "ethernet": 25,
    "infiniband": 100,
    "roce": 100,
    "efa": 100,
    "omnipath": 100,
    "slingshot": 200,
}


def fill_cluster(cluster: Cluster, notes: Notes) -> tuple[Cluster, Gpu]:
    """The cluster with every key filled in, and its GPU."""
    if cluster.preset:
        cluster = _over_preset(cluster, _preset_cluster(cluster.preset))
    if isinstance(cluster.gpu, str):  # as listed, which is how a calibration file names it
        cluster = cluster.model_copy(update={"gpu": find_gpu(cluster.gpu).name})
    measured = measurements_of(cluster, notes)
    gpu = calibrated_gpu(cluster, measured)
    measured_size = max((curve.ranks_per_node for curve in measured.curves), default=None)
    matrix = wiring.matrix_of(cluster.interconnect)
    known_size = matrix.gpus if matrix else measured_size
    size = cluster.gpus_per_node or known_size or (1 if gpu.is_cpu else USUAL_GPUS_PER_NODE)
    limits.GPUS.check(cluster.nodes * size, "cluster.nodes")
    if cluster.gpus_per_node is None and not (cluster.preset or matrix or gpu.is_cpu):
        notes.assumed["cluster.gpus_per_node"] = str(size)
    inside = measured_links.with_peer_copies(cluster.interconnect, measured)
    network = cluster.network
    if matrix:
        inside = wiring.with_kind_shown(inside, matrix, gpu, notes)
        network = _with_nics_shown(network, matrix, gpu, size, notes)
    update = {
        "gpus_per_node": size,
        "interconnect": _fill_interconnect(inside, gpu, max(size, known_size or 0), notes),
        "network": _fill_measured_network(network, gpu, size, measured, notes),
    }
    cluster = cluster.model_copy(update=update)
    if matrix:
        wiring.check_matrix(cluster, matrix, gpu, measured_size or 0, notes)
    if matrix and not cluster.preset:
        wiring.warn_of_idle_counts(cluster.interconnect, _usual_counts(matrix.gpus), matrix, notes)
    measured_links.warn_of_conflicts(cluster, measured, gpu, notes)
    return cluster, gpu


@cache
def _preset_cluster(name: str) -> Cluster:
    return load_cluster(find_preset(name).cluster)


def _over_preset(cluster: Cluster, preset: Cluster) -> Cluster:
    """A rate belongs to its kind of link, so another kind does not inherit the preset's."""
    inside, network = dict(preset.interconnect), dict(preset.network)
    if cluster.interconnect.kind not in (None, preset.interconnect.kind):
        del inside["bandwidth"]
    if cluster.network.kind not in (None, preset.network.kind):
        del network["bandwidth"], network["nics"]
    size = preset.gpus_per_node
    if cluster.interconnect.topology:
        inside["kind"] = size = None  # the file knows better
    update = {
        "interconnect": filled(cluster.interconnect, **inside),
        "network": filled(cluster.network, **network),
    }
    return filled(cluster, gpu=preset.gpu, gpus_per_node=size).model_copy(update=update)


def _fill_interconnect(given: Interconnect, gpu: Gpu, size: int, notes: Notes) -> Interconnect:
    kind = given.kind or gpu.usual_interconnect
    if given.kind is None and kind == "nvlink-mesh" and size > 8:
        kind = "nvswitch"
    if given.kind is None and size > 1:
        notes.assumed["cluster.interconnect"] = kind
    on_nvlink = kind in wiring.WIRINGS
    if on_nvlink and not (wiring.nvlink_bytes_per_s(given, gpu) or given.bandwidth):
        cause = (
            f"{gpu.name} has no NVLink rate on record; choose PCIe, or give cluster.interconnect.bandwidth"
        )
        notes.refuse("cluster.interconnect.kind", cause)
    if kind == "nvlink-mesh" and size > 8 and not given.topology:
        notes.refuse(
            "cluster.interconnect.kind", f"an NVLink mesh joins at most 8 GPUs, not {size}; try nvswitch"
        )
    if not on_nvlink and int(kind[-1]) > gpu.pcie_gen and not gpu.is_cpu:
        notes.warn(f"{gpu.name} is a PCIe {gpu.pcie_gen} device; it is simulated on {kind} as asked.")
    p2p = on_nvlink or bool(given.bandwidth) or not gpu.refuses_peer_copies
    return filled(given, kind=kind, p2p=p2p, lanes=16, **_usual_counts(size))


def _usual_counts(size: int) -> dict[str, int]:
    return {"gpus_per_switch": 2 if size <= 8 else 4, "gpus_per_socket": max(4, math.ceil(size / 2))}


def _fill_measured_network(
    given: Network, gpu: Gpu, size: int, measured: Measurements, notes: Notes
) -> Network:
    curve = measured_links.wire_curve(measured, gpu)
    if curve is None or measured_links.is_overruled(given, curve, size):
        return _fill_network(given, gpu, size, notes)
    rate = None if given.bandwidth else measured_links.node_bytes_per_s(curve)  # a slow one means Ethernet
    largest = max(size, curve.ranks_per_node)
    usual = _fill_network(given.model_copy(update={"achieved": rate}), gpu, largest, notes)
    return measured_links.with_wire_rate(given, usual, curve, size, notes)


def _with_nics_shown(given: Network, matrix: Matrix, gpu: Gpu, size: int, notes: Notes) -> Network:
    """A matrix lists the ports that can do RDMA, so it does not say how many TCP uses."""
    if given.nics or not matrix.nics or _network_kind(given, gpu) == "ethernet":
        return given
    nics = len(matrix.near_nics(min(size, matrix.gpus)))
    notes.assumed["cluster.network.nics"] = f"{nics}, the topology's nearest to the GPUs"
    return filled(given, nics=nics)


def _network_kind(given: Network, gpu: Gpu) -> NetworkKind:
    slow = (given.bandwidth or given.achieved or math.inf) <= 25e9 / 8
    return given.kind or ("ethernet" if slow else gpu.usual_network)


def _fill_network(given: Network, gpu: Gpu, size: int, notes: Notes) -> Network:
    kind = _network_kind(given, gpu)
    if kind == gpu.usual_network:
        rate, nics = gpu.usual_nic_bytes_per_s, math.ceil(gpu.usual_nics * min(size / USUAL_GPUS_PER_NODE, 1))
    else:
        rate, nics = _USUAL_NIC_GBPS[kind] * 1e9 / 8, 1
    # Someone who gives a NIC's speed and no count means one NIC.
    nics = given.nics or (1 if given.bandwidth else nics)
    rate = max(rate, (given.achieved or 0.0) / nics)
    latency_s = constants("links", kind)["latency_s"]
    network = filled(given, kind=kind, bandwidth=rate, nics=nics, latency=latency_s, mtu=STANDARD_MTU)
    assert network.bandwidth
    if None in (given.kind, given.bandwidth):
        notes.assumed["cluster.network"] = f"{kind}, {nics} × {format_rate(network.bandwidth, bits=True)}"
    if network.achieved and network.achieved > nics * network.bandwidth:
        rated = format_rate(nics * network.bandwidth, bits=True)
        notes.refuse("cluster.network.achieved", f"more than the {rated} that the node's NICs are rated at")
    return network
