"""Fills in the `cluster` block, from its preset, its measurements and the defaults."""

import math
from functools import cache

from simdist.cost.constants import constants
from simdist.cost.transports import STANDARD_MTU
from simdist.formatting import counted, format_rate
from simdist.hardware.gpus import Gpu, find_gpu, gpu_names
from simdist.hardware.presets import find_preset
from simdist.hardware.topology import Matrix
from simdist.job import measured_links, wiring
from simdist.job.calibration import calibrated_gpu, measurements_of
from simdist.job.notes import Notes, filled
from simdist.scenario import limits
from simdist.scenario.calibration import MeasuredCurve
from simdist.scenario.loading import load_cluster
from simdist.scenario.schema import (
    Cluster,
    Datasheet,
    Interconnect,
    Network,
    NetworkKind,
    Precision,
    is_narrow,
)

_PLAIN_ETHERNET_BYTES_PER_S = 25e9 / 8  # a network no faster is taken to be Ethernet
_SLOWEST_FABRIC_BYTES_PER_S = 100e9 / 8
_OVER_ETHERNET = ("ethernet", "roce")


def fill_cluster(cluster: Cluster, notes: Notes) -> tuple[Cluster, Gpu]:
    """The cluster with every key filled in, and its GPU."""
    if cluster.preset:
        cluster = _over_preset(cluster, _preset_cluster(cluster.preset))
    if isinstance(cluster.gpu, str):  # as listed, which is how a calibration file names it
        cluster = cluster.model_copy(update={"gpu": find_gpu(cluster.gpu).name})
    measured = measurements_of(cluster, notes)
    gpu = calibrated_gpu(cluster, measured)
    if isinstance(cluster.gpu, Datasheet):
        cluster = cluster.model_copy(update={"gpu": _fill_datasheet(cluster.gpu, gpu, notes)})
    measured_size = max((curve.ranks_per_node for curve in measured.curves), default=None)
    matrix = wiring.matrix_of(cluster.interconnect)
    known_size = matrix.gpus if matrix else measured_size
    size = cluster.gpus_per_node or known_size or (1 if gpu.is_cpu else gpu.usual_gpus_per_node)
    limits.GPUS.check(cluster.nodes * size, "cluster.nodes")
    if cluster.gpus_per_node is None and not (cluster.preset or matrix or gpu.is_cpu):
        notes.assumed["cluster.gpus_per_node"] = str(size)
    inside, network = cluster.interconnect, cluster.network
    if matrix:
        inside = wiring.with_kind_shown(inside, matrix, gpu, notes)
        network = _with_nics_shown(network, matrix, gpu, size, notes)
    inside = measured_links.with_peer_copies(inside, measured, gpu)
    inside = _fill_interconnect(inside, gpu, max(size, known_size or 0), notes)
    cluster = cluster.model_copy(update={"gpus_per_node": size, "interconnect": inside})
    wire = measured_links.wire_curve(measured, gpu, cluster)
    cluster = cluster.model_copy(update={"network": _fill_measured_network(network, gpu, size, wire, notes)})
    if matrix:
        wiring.check_matrix(cluster, matrix, gpu, measured_size or 0, notes)
    if matrix and not cluster.preset:
        wiring.warn_of_unused_counts(cluster.interconnect, _usual_counts(gpu, matrix.gpus), matrix, notes)
    measured_links.warn_of_conflicts(cluster, measured, gpu, notes)
    return cluster, gpu


def is_another_network(given: Network, kind: NetworkKind | None) -> bool:
    """Whether `given` has another kind and a rate too, and so takes nothing from a network of `kind`."""
    return given.kind not in (None, kind) and bool(given.bandwidth or given.achieved)


def is_too_slow_for(kind: NetworkKind | None, bytes_per_s: float | None) -> bool:
    """Whether this kind of network is not sold at a rate that the machine's Ethernet has."""
    return kind not in (None, *_OVER_ETHERNET) and (bytes_per_s or math.inf) <= _PLAIN_ETHERNET_BYTES_PER_S


def check_precision(precision: Precision, gpu: Gpu, notes: Notes) -> None:
    """Refuses a precision that `gpu` cannot run, and warns of one that it runs on its 32-bit units."""
    if gpu.native_flops(precision):
        return
    if is_narrow(precision) and not gpu.is_cpu:
        # Transformer Engine 2.22 (`pytorch/quantization.py`) and torchtitan 0.2.2
        # (`components/quantization/float8.py`) both raise.
        cause = f"{gpu.name} has no {precision} units, and training libraries refuse {precision} without them"
        instead = f"use {'fp8' if gpu.fp8_flops else gpu.mixed_precision or 'fp32'}"
        if gpu.name not in gpu_names():
            instead += ", or give the datasheet's fp8_tflops"
            instead += "" if precision == "fp8" else " and fp4_tflops, and a generation that has the format"
        notes.refuse("training.precision", f"{cause}; {instead}")
    else:
        faster = f" It has units for {gpu.mixed_precision}, which is much faster." * bool(gpu.mixed_precision)
        notes.warn(f"{gpu.name} has no {precision} units, so matrix products run at its fp32 rate.{faster}")


def _fill_datasheet(given: Datasheet, gpu: Gpu, notes: Notes) -> Datasheet:
    if given.generation is None:
        notes.assumed["cluster.gpu.generation"] = gpu.generation
    return filled(given, generation=gpu.generation, sms=gpu.sms, pcie_gen=gpu.pcie_gen)


@cache
def _preset_cluster(name: str) -> Cluster:
    return load_cluster(find_preset(name).cluster)


def _over_preset(cluster: Cluster, preset: Cluster) -> Cluster:
    """Another kind of interconnect, or another network, does not inherit the preset's rate."""
    inside, network = dict(preset.interconnect), dict(preset.network)
    if cluster.interconnect.kind not in (None, preset.interconnect.kind):
        del inside["bandwidth"], inside["domain"]
    is_measured_on_another = cluster.calibration and cluster.network.kind not in (None, preset.network.kind)
    if is_measured_on_another or is_another_network(cluster.network, preset.network.kind):
        del network["bandwidth"], network["nics"]
    elif cluster.network.kind != network["kind"] and is_too_slow_for(
        cluster.network.kind, network["bandwidth"]
    ):
        network["bandwidth"] = _SLOWEST_FABRIC_BYTES_PER_S
    size = preset.gpus_per_node
    if cluster.interconnect.topology:
        inside["kind"] = size = None  # the file knows better
    update = {
        "interconnect": filled(cluster.interconnect, **inside),
        "network": filled(cluster.network, **network),
    }
    machine = filled(cluster, gpu=preset.gpu, gpus_per_node=size, host_memory=preset.host_memory)
    return machine.model_copy(update=update)


def _fill_interconnect(given: Interconnect, gpu: Gpu, size: int, notes: Notes) -> Interconnect:
    if (given.kind, gpu.features.links) == ("nvlink-mesh", "xgmi"):  # AMD's mesh by NVIDIA's name
        given = given.model_copy(update={"kind": "xgmi"})
    kind = given.kind or gpu.usual_interconnect
    if given.kind is None and wiring.WIRINGS.get(kind) == "mesh" and size > 8:
        kind = "nvswitch"
    if given.kind is None and size > 1:
        notes.assumed["cluster.interconnect"] = kind
    on_nvlink = kind in wiring.WIRINGS
    if on_nvlink and not (wiring.nvlink_bytes_per_s(given, gpu) or given.bandwidth):
        link = wiring.link_name(kind)
        cause = (
            f"{gpu.name} has no {link} rate on record; choose PCIe, or give cluster.interconnect.bandwidth"
        )
        notes.refuse("cluster.interconnect.kind", cause)
    if wiring.WIRINGS.get(kind) == "mesh" and size > 8 and not given.topology:
        cause = f"an {wiring.link_name(kind)} mesh joins at most 8 GPUs, not {size}; try nvswitch"
        notes.refuse("cluster.interconnect.kind", cause)
    if not on_nvlink and int(kind[-1]) > gpu.pcie_gen and not gpu.is_cpu:
        notes.warn(f"{gpu.name} is a PCIe {gpu.pcie_gen} device; it is simulated on {kind} as asked.")
    if given.domain and (kind != "nvswitch" or given.domain < size):
        cause = (
            f"a domain joins whole nodes by NVLink switches, and these have {counted(size, 'GPU')} on {kind}"
        )
        notes.refuse("cluster.interconnect.domain", cause)
    p2p = on_nvlink or not gpu.refuses_peer_copies
    domain = gpu.usual_domain if kind == "nvswitch" and size <= (gpu.usual_domain or 0) else None
    if domain and given.domain is None:
        notes.assumed["cluster.interconnect.domain"] = str(domain)
    return filled(given, kind=kind, domain=domain, p2p=p2p, lanes=16, **_usual_counts(gpu, size))


def _usual_counts(gpu: Gpu, size: int) -> dict[str, int]:
    """A switch is of no use to cards without peer access, and since PCIe 4 a host has lanes for eight."""
    sharing = 1 if gpu.refuses_peer_copies and gpu.pcie_gen >= 4 else 2
    return {"gpus_per_switch": sharing if size <= 8 else 4, "gpus_per_socket": max(4, math.ceil(size / 2))}


def _fill_measured_network(
    given: Network, gpu: Gpu, size: int, curve: MeasuredCurve | None, notes: Notes
) -> Network:
    if curve is None or measured_links.is_overruled(given, curve, size):
        return _fill_network(given, gpu, size, notes)
    rate = None if given.bandwidth else measured_links.node_bytes_per_s(curve)  # a slow one means Ethernet
    largest = max(size, curve.ranks_per_node)
    usual = _fill_network(given.model_copy(update={"achieved": rate}), gpu, largest, notes)
    return measured_links.with_wire_rate(given, usual, curve, size, notes)


def _with_nics_shown(given: Network, matrix: Matrix, gpu: Gpu, size: int, notes: Notes) -> Network:
    """A matrix lists the ports that can do RDMA, so TCP is taken to have one of its own."""
    if given.nics or not matrix.nics:
        return given
    if _network_kind(given, gpu) == "ethernet":
        return filled(given, nics=1)
    nics = len(matrix.near_nics(min(size, matrix.gpus)))
    notes.assumed["cluster.network.nics"] = f"{nics}, the topology's nearest to the GPUs"
    return filled(given, nics=nics)


def _network_kind(given: Network, gpu: Gpu) -> NetworkKind:
    slow = (given.bandwidth or given.achieved or math.inf) <= _PLAIN_ETHERNET_BYTES_PER_S
    return given.kind or ("ethernet" if slow else gpu.usual_network)


def _fill_network(given: Network, gpu: Gpu, size: int, notes: Notes) -> Network:
    kind = _network_kind(given, gpu)
    usual_nics = math.ceil(gpu.usual_nics * min(size / gpu.usual_gpus_per_node, 1))
    # Someone who gives a NIC's speed and no count means one NIC, and so does a rate measured over TCP.
    beside_fabric = bool(given.achieved) and kind == "ethernet" != gpu.usual_network
    nics = given.nics or (1 if given.bandwidth or beside_fabric else usual_nics)
    rate = _PLAIN_ETHERNET_BYTES_PER_S if beside_fabric else gpu.usual_nic_bytes_per_s
    rate = _SLOWEST_FABRIC_BYTES_PER_S if is_too_slow_for(kind, rate) else rate
    rate = max(rate, (given.achieved or 0.0) / nics)
    latency_s = constants("links", kind)["latency_s"]
    network = filled(given, kind=kind, bandwidth=rate, nics=nics, latency=latency_s, mtu=STANDARD_MTU)
    assert network.bandwidth
    if None in (given.kind, given.bandwidth):
        notes.assumed["cluster.network"] = f"{kind}, {nics} × {format_rate(network.bandwidth, bits=True)}"
    elif given.nics is None and nics != usual_nics:
        notes.assumed["cluster.network.nics"] = str(nics)
    if network.achieved and network.achieved > nics * network.bandwidth:
        rated = format_rate(nics * network.bandwidth, bits=True)
        notes.refuse("cluster.network.achieved", f"more than the {rated} that the node's NICs are rated at")
    return network
