"""What measured copies and collectives say of a cluster's links, where the scenario leaves it open."""

import math
from collections import defaultdict
from decimal import ROUND_CEILING, Context
from statistics import median_low

from simdist.cost.collectives import bus_factor
from simdist.formatting import counted, format_rate
from simdist.hardware.gpus import Gpu
from simdist.hardware.topology import Pair, Reach, Topology
from simdist.job.calibration import Measurements, measurements_of
from simdist.job.notes import Notes, filled
from simdist.scenario.calibration import KEY, Copy, MeasuredCurve
from simdist.scenario.schema import Cluster, Interconnect, Network, TransportName

_TREE_GAIN = 2.0  # a tree over two nodes loads the network half as much as the ring that bus rates assume
_OF_A_COPY = 12 / 13  # NCCL 2.30 plans on 12 GB/s of a PCIe 3 link, on which a copy reaches 13
_FAIR_SHARE = 0.5  # the most of a busy core that the system gives to a second thread
_SURPRISE = 2.0  # a link that is this many times off its description may be another link


def with_peer_copies(given: Interconnect, measured: Measurements, gpu: Gpu) -> Interconnect:
    """`given`, with the rate and `p2p` of the best measured copy, unless it sets another `p2p`."""
    peers = _best_copy(given, measured, gpu)
    if peers is None or (None not in (given.p2p, peers.p2p) and given.p2p != peers.p2p):
        return given
    return filled(given, bandwidth=peers.bytes_per_s, p2p=peers.p2p)


def has_measured_rate(inside: Interconnect, measured: Measurements, gpu: Gpu) -> bool:
    """Whether a filled interconnect's rate is the calibration's, and not one that the scenario gives."""
    best = _best_copy(inside, measured, gpu)
    return bool(best and inside.bandwidth and math.isclose(inside.bandwidth, best.bytes_per_s))


def bridges(measured: Measurements, gpu: Gpu, size: int) -> tuple[Pair, ...]:
    """The GPUs that were found to be joined directly, if as many were measured as a node has in use."""
    rates = {ends: copy.bytes_per_s for copy in measured.direct_copies(gpu) if (ends := copy.gpus)}
    if size > 1 + max((max(copy.gpus) for copy in measured.peer_copies if copy.gpus), default=0):
        return ()
    shares = {(min(ends), max(ends)): rate / max(rates.values()) for ends, rate in rates.items()}
    return tuple((*ends, share) for ends, share in shares.items())


def pcie_copies(
    measured: Measurements, gpu: Gpu, topology: Topology, staged_bytes_per_s: float
) -> tuple[tuple[Reach, float], ...]:
    """What NCCL reaches over each kind of PCIe path, from the median of its measured copies.

    A kind that was not measured is as fast as the next shorter one. Between sockets, NCCL goes through host
    memory even where a copy need not, so `staged_bytes_per_s` is the most that it reaches.
    """
    direct, by_reach = set(measured.direct_copies(gpu)), defaultdict(list)
    for copy in measured.peer_copies:
        if copy.gpus and max(copy.gpus) < len(topology.gpus) and copy not in direct:
            by_reach[topology.reach(*copy.gpus)].append(copy.bytes_per_s)
    rates, rate = [], 0.0
    for reach in (Reach.SWITCH, Reach.SOCKET, Reach.SOCKETS):
        if rate := median_low(by_reach[reach] or [rate]):
            most = staged_bytes_per_s if reach == Reach.SOCKETS else math.inf
            rates.append((reach, min(rate * _OF_A_COPY, most)))
    return tuple(rates)


def crosses_network(curve: MeasuredCurve, cluster: Cluster) -> bool:
    """Nodes of one NVLink domain do not. Takes a cluster whose nodes are filled in."""
    return curve.nodes > 1 and curve.nodes * (cluster.gpus_per_node or 1) > (cluster.interconnect.domain or 0)


def wire_curve(measured: Measurements, gpu: Gpu, cluster: Cluster) -> MeasuredCurve | None:
    """The curve that drew most from the network. Beside GPUs, only NCCL can be trusted to fill it."""
    trusted = (curve for curve in measured.curves if gpu.is_cpu or curve.transport == "nccl")
    curves = [curve for curve in trusted if crosses_network(curve, cluster)]
    curves.sort(key=node_bytes_per_s, reverse=True)
    # On few nodes an all-reduce may have run as a tree, which sends less than its bus bandwidth says.
    sure = [
        curve for curve in curves if curve.op != "all_reduce" or curve.nodes > 3 or curve.ranks_per_node == 1
    ]
    return next(iter(sure or curves), None)


def node_bytes_per_s(curve: MeasuredCurve) -> float:
    """What each node's NICs carried at the largest size."""
    point = max(curve.points, key=lambda point: point.size_bytes)
    share = bus_factor(curve.op, curve.ranks)
    if curve.op == "all_to_all":
        share = curve.ranks_per_node * (1 - 1 / curve.nodes)
    return share * point.size_bytes / point.seconds


def driven_share(curve: MeasuredCurve, size: int, nics: int) -> float:
    """Of the NICs that a node of `size` GPUs drives, the share that the curve's ranks did: one each."""
    return min(curve.ranks_per_node / min(size, nics), 1.0)


def with_wire_rate(given: Network, usual: Network, curve: MeasuredCurve, size: int, notes: Notes) -> Network:
    """`usual` at the rate that `curve` measured. It is `given` filled in, for nodes of `size` GPUs."""
    assert usual.nics
    measured = node_bytes_per_s(curve)
    rate = measured / driven_share(curve, size, usual.nics)
    rated = usual.nics * given.bandwidth if given.bandwidth else rate
    rate_text = f"{format_rate(measured, bits=True)} a node"
    if curve.ranks_per_node < usual.nics:
        rate_text += f" with {counted(curve.ranks_per_node, 'GPU')} in use"
    if rate > measured:
        rate_text += f", so {format_rate(min(rate, rated), bits=True)} with {size}"
    described = f"the {format_rate(rated, bits=True)} that the NICs are rated at"
    if measured > _TREE_GAIN * rated:
        notes.refuse(KEY, f"it measured {rate_text}, more than {described}; unset it to try another network")
    elif rate < rated / _SURPRISE:
        notes.warn(
            f"{KEY} measured {rate_text}, which is used, not {described}; unset it to try another network."
        )
    if "cluster.network" in notes.assumed:
        notes.assumed["cluster.network"] = f"{usual.kind}, measured at {rate_text}"
    bandwidth = given.bandwidth or _rating_for(rate / usual.nics)
    return usual.model_copy(update={"bandwidth": bandwidth, "achieved": min(rate, rated)})


def is_overruled(given: Network, curve: MeasuredCurve, size: int) -> bool:
    """Whether the scenario gives another measured rate than the one that `with_wire_rate` would fill in."""
    nics = given.nics or 1
    rate = min(
        node_bytes_per_s(curve) / driven_share(curve, size, nics), nics * (given.bandwidth or math.inf)
    )
    return given.achieved is not None and not math.isclose(given.achieved, rate, rel_tol=1e-6)


def curves_in_force(cluster: Cluster, measured: Measurements, gpu: Gpu) -> list[MeasuredCurve]:
    """The curves that a filled cluster uses: a rate that it gives overrules those of that link."""
    wire, inside = wire_curve(measured, gpu, cluster), cluster.interconnect
    network, size = cluster.network, cluster.gpus_per_node or 1
    between = not is_overruled(network, wire, size) if wire else network.achieved is None
    within = inside.bandwidth is None or has_measured_rate(inside, measured, gpu)
    return [curve for curve in measured.curves if (between if crosses_network(curve, cluster) else within)]


def scaled_up_curve(cluster: Cluster, measured: Measurements, gpu: Gpu) -> MeasuredCurve | None:
    """The curve that gave a filled cluster's network its rate, if it drove only some of the NICs."""
    wire = wire_curve(measured, gpu, cluster)
    is_short = wire and wire.ranks_per_node < _drivers(cluster)
    return wire if is_short and wire in curves_in_force(cluster, measured, gpu) else None


def transport_as_measured(cluster: Cluster, gpu: Gpu, name: TransportName) -> dict[str, float]:
    """The fields of a `Transport` that were measured beside its curves. Takes a filled cluster."""
    measured, fields = measurements_of(cluster), {}
    curves = [curve for curve in curves_in_force(cluster, measured, gpu) if curve.transport == name]
    fan_in, achieved = measured.fan_in, cluster.network.achieved
    is_timed = any(crosses_network(curve, cluster) for curve in curves)
    if fan_in and fan_in.transport == name and achieved and is_timed:
        fields["fan_in_efficiency"] = fan_in.bytes_per_s / achieved
    alike = [c for c in curves if c.op == "all_reduce" and (c.nodes > 1) == (cluster.nodes > 1)]
    cores = {point.size_bytes: point.cores for curve in alike for point in curve.points if point.cores}
    if cores and measured.device and measured.device.threads:  # the cores that compute also move the data
        share = min(cores[max(cores)] / measured.device.threads, _FAIR_SHARE)
        fields["drag"] = share / (1 - share)
    return fields


def warn_of_conflicts(cluster: Cluster, measured: Measurements, gpu: Gpu, notes: Notes) -> None:
    """Warns where a filled cluster and its calibration disagree, and says which gave way."""
    curves, inside = curves_in_force(cluster, measured, gpu), cluster.interconnect
    if len(curves) < len(measured.curves):
        notes.warn(
            f"The scenario gives a measured rate itself, so {KEY}'s curves for that link are left out."
        )
    if cluster.nodes > 1 and (wire := scaled_up_curve(cluster, measured, gpu)):
        notes.warn(
            f"{KEY} timed the network from {counted(wire.ranks_per_node, 'GPU')} a node, too few to drive "
            f"{_drivers(cluster)} NICs, so its rate with all of them is a guess; measure with every GPU."
        )
    has_curve = any(not crosses_network(curve, cluster) for curve in curves)
    is_measured = has_curve or has_measured_rate(inside, measured, gpu)
    if is_measured and inside.kind != gpu.usual_interconnect:
        notes.warn(f"The rates inside a node are {KEY}'s, even if they were not measured on {inside.kind}.")


def _best_copy(inside: Interconnect, measured: Measurements, gpu: Gpu) -> Copy | None:
    """Between the GPUs that are joined best. A copy over NVLink says nothing of a node on PCIe."""
    is_pcie = (inside.kind or gpu.usual_interconnect).startswith("pcie")
    others = set(measured.direct_copies(gpu) if is_pcie else ())
    copies = (copy for copy in measured.peer_copies if copy not in others)
    return max(copies, key=lambda copy: copy.bytes_per_s, default=None)


def _rating_for(bytes_per_s: float) -> float:
    """Three digits in bits, as a person would write it. Rounded up, since a rating caps what is achieved."""
    return float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(math.ceil(bytes_per_s * 8))) / 8


def _drivers(cluster: Cluster) -> int:
    return min(cluster.gpus_per_node or 1, cluster.network.nics or 1)
