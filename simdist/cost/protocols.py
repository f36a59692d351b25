"""What a library's collectives cost on free links, and how a measurement corrects that."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simdist.cost.constants import constants, read_table
from simdist.hardware.traffic import Traffic
from simdist.scenario.schema import NetworkKind, TransportName

_RANK_COUNT_SPREAD = 0.1  # about the log error of a price on a typical machine, which varies with the ranks


@dataclass(frozen=True)
class Protocol:
    """One way to run a collective: its share of the bandwidth, and its delays in seconds."""

    efficiency: float
    base_s: float
    local_hop_s: float
    network_hop_s: float
    network_efficiency: float = 1.0  # what is left of `efficiency` once it crosses the network


@dataclass(frozen=True)
class Overheads:
    """What a library's collectives cost under any protocol. The tables in `data/` explain each."""

    local_chunk_s: float = 0.0
    network_chunk_s: float = 0.0
    peer_s: float = 0.0
    all_to_all_efficiency: float = 1.0
    copy_bytes_per_s: float = math.inf  # of a rank's own part, from its input to its output
    summing_bytes_per_s: float = math.inf  # where a rank sends nothing while it sums what has come


@dataclass(frozen=True)
class Correction:
    """What one collective was measured to cost on these ranks, beside what its protocol assumes."""

    op: str
    nodes: int
    ranks_per_node: int
    delay_scale: float = 1.0  # of the software's delay at the start and on each hop
    ramp: float = 0.0  # in √s: filling its pipeline takes ramp × √(time on the wire)
    efficiency: float = 1.0
    # What those three leave unexplained, such as a change of protocol: a factor at each measured size.
    sizes_bytes: tuple[float, ...] = ()
    residuals: tuple[float, ...] = ()

    def residual(self, size_bytes: float) -> float:
        """Straight between the measured sizes on a log scale, and level beyond them."""
        if not self.residuals:
            return 1.0
        return float(np.interp(math.log(max(size_bytes, 1e-9)), np.log(self.sizes_bytes), self.residuals))


@dataclass(frozen=True)
class Medium:
    """What a transport's costs depend on."""

    interconnect: str
    network: NetworkKind
    latency_s: float
    mtu: int
    in_switch: bool
    memory_bytes_per_s: float = math.inf  # of a GPU
    generation: str = ""
    corrections: tuple[tuple[TransportName, Correction], ...] = ()


class CollectiveCost(NamedTuple):
    """A collective's time on free links, in parts."""

    delay_s: float  # in software
    ramp_s: float
    copy_s: float  # of a rank's own part, and any summing that stops its sends
    travel_s: float
    wire_s: float
    wire_bytes: float

    @property
    def latency_s(self) -> float:
        """The part that the message carries with it, whatever the links' load."""
        return self.delay_s + self.ramp_s + self.copy_s

    @property
    def seconds(self) -> float:
        return self.latency_s + self.travel_s + self.wire_s

    def corrected(self, by: Correction) -> "CollectiveCost":
        """With the delay, ramp and efficiency that were measured, before any residual."""
        wire_s, wire_bytes = self.wire_s / by.efficiency, self.wire_bytes / by.efficiency
        ramp_s = by.ramp * math.sqrt(self.wire_s)
        return CollectiveCost(
            self.delay_s * by.delay_scale, ramp_s, self.copy_s, self.travel_s, wire_s, wire_bytes
        )

    def scaled(self, factor: float) -> "CollectiveCost":
        """In all but the travel, which is the network's own."""
        return CollectiveCost(*(part * factor for part in self))._replace(travel_s=self.travel_s)


@dataclass(frozen=True)
class Method:
    """An algorithm for one collective on one set of groups."""

    algorithm: str
    traffic: Traffic
    volume: float  # bytes of traffic per byte of the collective
    local_hops: float
    network_hops: float
    protocols: tuple[Protocol, ...]
    ramp: float = 0.0  # in √s: filling and draining its pipeline takes ramp × √(time on the wire)
    own_part: float = 0.0  # bytes that a rank copies to itself per byte of the collective
    peers_s: float = 0.0  # to serve its peers on other nodes, one after another
    handicap: float = 1.0  # how many times slower the library believes it is, when it chooses
    summed: float = 0.0  # bytes that a rank adds up per byte of the collective

    def price(self, protocol: Protocol, size_bytes: float, overheads: Overheads) -> CollectiveCost:
        """The time of a collective of `size_bytes` under `protocol`, on free links."""
        efficiency = protocol.efficiency * (protocol.network_efficiency if self.network_hops else 1.0)
        wire_bytes = size_bytes * self.volume / efficiency
        wire_s = wire_bytes * self.traffic.seconds_per_byte
        hops_s = self.local_hops * protocol.local_hop_s + self.network_hops * protocol.network_hop_s
        copy_s = size_bytes * self.own_part / overheads.copy_bytes_per_s
        copy_s += size_bytes * self.summed / overheads.summing_bytes_per_s
        delay_s = protocol.base_s + hops_s + self.peers_s
        travel_s = self.network_hops * self.traffic.fabric.spec.latency_s
        return CollectiveCost(delay_s, self.ramp * math.sqrt(wire_s), copy_s, travel_s, wire_s, wire_bytes)

    def ideal_price(self, size_bytes: float, overheads: Overheads) -> CollectiveCost:
        """The least delay and the best rate of its protocols, for a measured curve to join up."""
        prices = [self.price(protocol, size_bytes, overheads) for protocol in self.protocols]
        delay_s = min(price.delay_s for price in prices)
        return min(prices, key=lambda price: price.wire_s)._replace(delay_s=delay_s, ramp_s=0.0)

    def believed_s(self, price: CollectiveCost) -> float:
        """What the library expects of it when it chooses."""
        return price.seconds + (price.seconds - price.latency_s) * (self.handicap - 1)


def machines_part(departure: float) -> float:
    """Of a measured time over the usual one, the factor that should hold for other numbers of GPUs in a node.

    A small departure is most likely the library's tuning for those ranks, and a large one is the machine's.
    """
    squared = math.log(departure) ** 2
    return math.pow(departure, squared / (squared + _RANK_COUNT_SPREAD**2))


def interconnect_constants(kind: str, generation: str) -> dict[str, float]:
    """NVLink's constants go with its generation, however it is wired."""
    row = f"nvlink-{generation}"
    measured = kind.startswith("nv") and row in read_table("links")["values"]
    return constants("links", row if measured else kind)
