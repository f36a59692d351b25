"""A communication library on a given network as physical quantities, NCCL's protocols among them."""

import math
from dataclasses import dataclass, replace

from simdist.cost.constants import constants
from simdist.cost.protocols import Correction, Medium, Overheads, Protocol, interconnect_constants
from simdist.hardware.node import Access
from simdist.scenario.schema import TransportName

STANDARD_MTU = 1500

_LABELS = {"nccl": "NCCL", "gloo": "Gloo", "grpc": "gRPC", "mpi": "MPI", "zmq": "ZeroMQ", "rdma": "RDMA"}
_TCP_ONLY = ("gloo", "grpc", "zmq")

# NCCL 2.30's own estimates, for its LL, LL128 and Simple protocols. Delays are in µs.
_LL, _LL128, _SIMPLE = range(3)
_EFFICIENCY = (0.5, 0.92, 1.0)
_DELAYS = {
    "ring": {
        "base": (6.6, 14, 8.4),
        "nvlink": (0.6, 1.9, 3.4),
        "pcie": (1, 2.5, 5.7),
        "network": (2.7, 4, 14),
    },
    "tree": {"base": (6.8, 14, 8.4), "nvlink": (0.6, 1.25, 4), "pcie": (1, 1.9, 4), "network": (5, 8.5, 14)},
}
_IN_SWITCH_US, _IN_SWITCH_NETWORK_US = 25.0, 19.5


@dataclass(frozen=True)
class Transport:
    """A library's access to the links, its protocols, and its costs per message and to compute."""

    access: Access
    protocols: dict[str, tuple[Protocol, ...]]  # by algorithm
    message_s: float
    drag: float
    server_bytes_per_s: float
    overheads: Overheads
    fan_in_efficiency: float = 1.0
    scatters_by_all_reduce: bool = False  # a reduce-scatter sums everything everywhere, and keeps a part
    sends_on_request: bool = False  # nothing leaves until the receiver has asked for it
    serialises: bool = False  # a message is copied whole before any of it leaves, and after all has come
    guessed_bytes_per_s: float = math.inf  # the limit of a TCP connection that nobody has measured
    corrections: tuple[Correction, ...] = ()

    def correction(self, op: str, nodes: int, ranks: int) -> Correction | None:
        """From the most similar ranks that were measured, inside a node or between nodes as these are."""

        def distance(one: Correction) -> tuple[float, float]:
            return abs(math.log(one.ranks_per_node * nodes / ranks)), abs(math.log(one.nodes / nodes))

        alike = (one for one in self.corrections if one.op == op and (one.nodes > 1) == (nodes > 1))
        return min(alike, key=distance, default=None)


def make_transport(name: TransportName, medium: Medium) -> Transport:
    """The library `name` as it performs on `medium`, with the corrections that were measured for it."""
    fitted = constants("transports", name)
    if name == "nccl":
        protocols, overheads = _nccl_protocols(medium, fitted), _nccl_overheads(medium, fitted)
    else:
        protocols, overheads = _plain_protocols(medium, fitted), _plain_overheads(name, medium, fitted)
    access = _access(name, medium, fitted)
    transport = Transport(
        access,
        protocols,
        fitted["message_s"],
        fitted["drag"],
        fitted["server_bytes_per_s"],
        overheads,
        fitted["fan_in_efficiency"],
        scatters_by_all_reduce=name == "gloo",
        sends_on_request=name == "gloo",
        serialises=name == "grpc",  # as timed with grpcio 1.86
        corrections=tuple(correction for owner, correction in medium.corrections if owner == name),
    )
    send = transport.correction("send_recv", nodes=2, ranks=2)
    return replace(transport, message_s=transport.message_s * send.delay_scale) if send else transport


def in_training(name: TransportName, medium: Medium) -> Transport:
    """The library inside a training step, where it shares the GPU and the CPUs with the job.

    A curve that was measured between nodes shows that its sockets are tuned, and so lifts their limit.
    """
    transport, fitted = make_transport(name, medium), constants("transports", name)
    share, is_tcp = fitted["step_share"], _is_tcp(name, medium)
    if is_tcp and not any(one.nodes > 1 for one in transport.corrections):
        limit = fitted["tcp_step_bytes_per_s"] * _frames_speed(medium, fitted)
        access = replace(
            transport.access, connection_bytes_per_s=min(transport.access.connection_bytes_per_s, limit)
        )
        transport = replace(transport, access=access, guessed_bytes_per_s=limit)
    if name != "nccl":  # no other runs on the GPU
        return transport

    def shared(one: Protocol) -> Protocol:
        over_network = one.network_efficiency / (share if is_tcp else 1.0)  # no GPU holds a socket back
        return replace(one, efficiency=one.efficiency * share, network_efficiency=over_network)

    protocols = {algorithm: tuple(map(shared, own)) for algorithm, own in transport.protocols.items()}
    return replace(transport, protocols=protocols)


def _is_tcp(name: TransportName, medium: Medium) -> bool:
    return name in _TCP_ONLY or (medium.network == "ethernet" and name != "copy")


def _frames_speed(medium: Medium, fitted: dict[str, float]) -> float:
    """How much more a CPU can send in this network's frames than in standard ones."""
    per_packet = fitted["per_packet_share"]
    return 1 / (1 - per_packet + per_packet * STANDARD_MTU / medium.mtu)


def _access(name: TransportName, medium: Medium, fitted: dict[str, float]) -> Access:
    if name == "copy":
        return Access("copy", all_peers=True)
    if name == "mpi" and not _is_tcp(name, medium):
        return Access(_LABELS[name], gpu_direct=False, connection_bytes_per_s=fitted["staging_bytes_per_s"])
    if not _is_tcp(name, medium):
        return Access(_LABELS[name], across_hosts=name == "nccl")
    speed = _frames_speed(medium, fitted)
    connection = fitted["tcp_connection_bytes_per_s"] * speed
    if medium.latency_s:
        connection = min(connection, fitted["tcp_window_bytes"] / (2 * medium.latency_s))
    return Access(
        _LABELS[name],
        peer_copies=name not in _TCP_ONLY,
        across_hosts=name == "nccl",
        gpu_direct=False,
        node_bytes_per_s=fitted["tcp_node_bytes_per_s"] * speed,
        connection_bytes_per_s=connection,
    )


def _plain_protocols(medium: Medium, fitted: dict[str, float]) -> dict[str, tuple[Protocol, ...]]:
    efficiency, message_s = fitted["efficiency"], fitted["message_s"]
    # Over TCP, the limits of a node and of a connection stand for the library's costs instead.
    over_network = 1 / efficiency if medium.network == "ethernet" else 1.0
    plain = Protocol(efficiency, message_s, message_s, message_s, over_network)
    tree = replace(plain, efficiency=efficiency * fitted["tree_efficiency"])
    return {"ring": (plain,), "direct": (plain,), "tree": (tree,)}


def _plain_overheads(name: TransportName, medium: Medium, fitted: dict[str, float]) -> Overheads:
    """As timed over TCP with MPICH 5.0, whose one thread sends and sums by turns.

    On other networks, the limit of a connection is fitted to both together.
    """
    by_turns = name == "mpi" and _is_tcp(name, medium)
    return Overheads(summing_bytes_per_s=fitted["staging_bytes_per_s"] if by_turns else math.inf)


def _nccl_protocols(medium: Medium, fitted: dict[str, float]) -> dict[str, tuple[Protocol, ...]]:
    inside = interconnect_constants(medium.interconnect, medium.generation)
    network = constants("links", medium.network)
    local = "pcie" if medium.interconnect.startswith("pcie") else "nvlink"

    def network_hop_s(estimate_us: float) -> float:
        return estimate_us * 1e-6 * network["hop_scale"] + network["stack_s"]

    def protocol(algorithm: str, which: int, efficiency: float = 1.0) -> Protocol:
        delays_us = {name: row[which] for name, row in _DELAYS[algorithm].items()}
        return Protocol(
            _EFFICIENCY[which] * fitted["efficiency"] * efficiency,
            delays_us["base"] * 1e-6 * inside["launch_scale"],
            delays_us[local] * 1e-6 * inside["hop_scale"],
            network_hop_s(delays_us["network"]),
            1.0 if which == _SIMPLE else network["low_latency_efficiency"],
        )

    # LL128 relies on NVLink's 128-byte stores, and sends between pairs never use it.
    allowed = (_LL, _LL128, _SIMPLE) if local == "nvlink" else (_LL, _SIMPLE)
    protocols = {
        "ring": tuple(protocol("ring", which) for which in allowed),
        "tree": tuple(protocol("tree", which, fitted["tree_efficiency"]) for which in allowed),
        "direct": (protocol("ring", _LL), protocol("ring", _SIMPLE)),
    }
    if medium.in_switch:
        delays = _IN_SWITCH_US * 1e-6, 0.0, network_hop_s(_IN_SWITCH_NETWORK_US)
        efficiency = fitted["efficiency"] * fitted["in_switch_efficiency"] * inside["in_switch_share"]
        protocols["in-switch"] = (Protocol(efficiency, *delays),)
    return protocols


def _nccl_overheads(medium: Medium, fitted: dict[str, float]) -> Overheads:
    network = constants("links", medium.network)
    return Overheads(
        local_chunk_s=interconnect_constants(medium.interconnect, medium.generation)["chunk_s"],
        network_chunk_s=network["chunk_s"],
        peer_s=network["peer_s"],
        all_to_all_efficiency=network["all_to_all_efficiency"],
        copy_bytes_per_s=medium.memory_bytes_per_s * fitted["copy_share"],
    )
