"""A communication library on a given network, as physical quantities."""

from dataclasses import dataclass

from simdist.cost.constants import constants
from simdist.hardware.node import Access
from simdist.scenario.schema import NetworkKind, TransportName

STANDARD_MTU = 1500


@dataclass(frozen=True)
class Protocol:
    """One way to run a collective: its share of the bandwidth, and its delays in seconds."""

    efficiency: float
    base_s: float
    local_hop_s: float
    network_hop_s: float


@dataclass(frozen=True)
class Transport:
    access: Access
    protocols: dict[str, tuple[Protocol, ...]]  # by algorithm
    message_s: float
    drag: float
    server_bytes_per_s: float


@dataclass(frozen=True)
class Medium:
    """What a transport's costs depend on."""

    interconnect: str
    network: NetworkKind
    latency_s: float
    mtu: int
    in_switch: bool


# NCCL 2.30's own estimates, for its LL, LL128 and Simple protocols. Delays are in µs.
_NCCL_EFFICIENCY = (0.5, 0.92, 1.0)
_NCCL_DELAYS = {
    "ring": {
        "base": (6.6, 14, 8.4),
        "nvlink": (0.6, 1.9, 3.4),
        "pcie": (1, 2.5, 5.7),
        "network": (2.7, 4, 14),
    },
    "tree": {"base": (6.8, 14, 8.4), "nvlink": (0.6, 1.25, 4), "pcie": (1, 1.9, 4), "network": (5, 8.5, 14)},
}
_NCCL_IN_SWITCH_US, _NCCL_IN_SWITCH_NETWORK_US = 25.0, 19.5

_LABELS = {"nccl": "NCCL", "gloo": "Gloo", "grpc": "gRPC", "mpi": "MPI", "zmq": "ZeroMQ", "rdma": "RDMA"}
_TCP_ONLY = ("gloo", "grpc", "zmq")


def make_transport(name: TransportName, medium: Medium) -> Transport:
    fitted = constants("transports", name)
    if name == "nccl":
        protocols = _nccl_protocols(medium, fitted)
    else:
        plain = Protocol(fitted["efficiency"], *[fitted["message_s"]] * 3)
        protocols = {"ring": (plain,), "tree": (plain,)}
    access = _access(name, medium, fitted)
    return Transport(access, protocols, fitted["message_s"], fitted["drag"], fitted["server_bytes_per_s"])


def _access(name: TransportName, medium: Medium, fitted: dict[str, float]) -> Access:
    if name == "copy":
        return Access("copy", all_peers=True)
    if name not in _TCP_ONLY and medium.network != "ethernet":
        return Access(_LABELS[name], gpu_direct=name != "mpi")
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


def _nccl_protocols(medium: Medium, fitted: dict[str, float]) -> dict[str, tuple[Protocol, ...]]:
    local = "pcie" if medium.interconnect.startswith("pcie") else "nvlink"
    local_s = constants("links", medium.interconnect)["hop_scale"] * 1e-6
    network_s = constants("links", medium.network)["hop_scale"] * 1e-6
    allowed = (0, 1, 2) if local == "nvlink" else (0, 2)  # LL128 relies on NVLink's 128-byte stores
    efficiency = {"ring": fitted["efficiency"], "tree": fitted["efficiency"] * fitted["tree_efficiency"]}
    protocols = {
        algorithm: tuple(
            Protocol(
                _NCCL_EFFICIENCY[i] * efficiency[algorithm],
                delays["base"][i] * 1e-6,
                delays[local][i] * local_s,
                delays["network"][i] * network_s,
            )
            for i in allowed
        )
        for algorithm, delays in _NCCL_DELAYS.items()
    }
    if medium.in_switch:
        share = fitted["efficiency"] * fitted["in_switch_efficiency"]
        delays = _NCCL_IN_SWITCH_US * 1e-6, 0.0, _NCCL_IN_SWITCH_NETWORK_US * network_s
        protocols["in-switch"] = (Protocol(share, *delays),)
    return protocols
