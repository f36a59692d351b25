"""A communication library on a given network, as physical quantities."""

import math
from dataclasses import dataclass, replace

from simdist.cost.constants import constants
from simdist.cost.nccl import nccl_overheads, nccl_protocols
from simdist.cost.protocols import Correction, Medium, Overheads, Protocol
from simdist.hardware.node import Access
from simdist.scenario.schema import TransportName

STANDARD_MTU = 1500


@dataclass(frozen=True)
class Transport:
    access: Access
    protocols: dict[str, tuple[Protocol, ...]]  # by algorithm
    message_s: float
    drag: float
    server_bytes_per_s: float
    overheads: Overheads
    fan_in_efficiency: float = 1.0
    scatters_by_all_reduce: bool = False  # a reduce-scatter sums everything everywhere, and keeps a part
    sends_on_request: bool = False  # nothing leaves until the receiver has asked for it
    corrections: tuple[Correction, ...] = ()

    def correction(self, op: str, nodes: int, ranks: int) -> Correction | None:
        """From the most similar ranks that were measured, inside a node or between nodes as these are."""

        def distance(one: Correction) -> tuple[float, float]:
            return abs(math.log(one.ranks_per_node * nodes / ranks)), abs(math.log(one.nodes / nodes))

        alike = (one for one in self.corrections if one.op == op and (one.nodes > 1) == (nodes > 1))
        return min(alike, key=distance, default=None)


_LABELS = {"nccl": "NCCL", "gloo": "Gloo", "grpc": "gRPC", "mpi": "MPI", "zmq": "ZeroMQ", "rdma": "RDMA"}
_TCP_ONLY = ("gloo", "grpc", "zmq")


def make_transport(name: TransportName, medium: Medium) -> Transport:
    fitted = constants("transports", name)
    if name == "nccl":
        protocols, overheads = nccl_protocols(medium, fitted), nccl_overheads(medium, fitted)
    else:
        protocols, overheads = _plain_protocols(medium, fitted), Overheads()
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
        corrections=tuple(correction for owner, correction in medium.corrections if owner == name),
    )
    send = transport.correction("send_recv", nodes=2, ranks=2)
    return replace(transport, message_s=transport.message_s * send.delay_scale) if send else transport


def _access(name: TransportName, medium: Medium, fitted: dict[str, float]) -> Access:
    if name == "copy":
        return Access("copy", all_peers=True)
    if name == "mpi" and medium.network != "ethernet":
        return Access(_LABELS[name], gpu_direct=False, connection_bytes_per_s=fitted["staging_bytes_per_s"])
    if name not in _TCP_ONLY and medium.network != "ethernet":
        return Access(_LABELS[name])
    per_packet = fitted["per_packet_share"]
    speed = 1 / (1 - per_packet + per_packet * STANDARD_MTU / medium.mtu)
    connection = fitted["tcp_connection_bytes_per_s"] * speed
    if medium.latency_s:
        connection = min(connection, fitted["tcp_window_bytes"] / (2 * medium.latency_s))
    return Access(
        _LABELS[name],
        peer_copies=name not in _TCP_ONLY,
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
