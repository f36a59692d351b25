"""NCCL's protocols, from its own estimates and the fitted constants."""

from simdist.cost.constants import constants
from simdist.cost.protocols import Medium, Overheads, Protocol, interconnect_constants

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


def nccl_protocols(medium: Medium, fitted: dict[str, float]) -> dict[str, tuple[Protocol, ...]]:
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
        protocols["in-switch"] = (Protocol(fitted["efficiency"] * fitted["in_switch_efficiency"], *delays),)
    return protocols


def nccl_overheads(medium: Medium, fitted: dict[str, float]) -> Overheads:
    network = constants("links", medium.network)
    return Overheads(
        local_chunk_s=interconnect_constants(medium.interconnect, medium.generation)["chunk_s"],
        network_chunk_s=network["chunk_s"],
        peer_s=network["peer_s"],
        all_to_all_efficiency=network["all_to_all_efficiency"],
        copy_bytes_per_s=medium.memory_bytes_per_s * fitted["copy_share"],
    )
