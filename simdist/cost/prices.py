"""What one way of running a collective takes on free links."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from simdist.cost.protocols import Correction, Overheads, Protocol
from simdist.hardware.traffic import Traffic


class Price(NamedTuple):
    """A collective's time on free links, in parts."""

    delay_s: float  # in software
    ramp_s: float
    copy_s: float  # of a rank's own part, which shrinks as ranks are added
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

    def corrected(self, by: Correction) -> "Price":
        wire_s, wire_bytes = self.wire_s / by.efficiency, self.wire_bytes / by.efficiency
        ramp_s = by.ramp * math.sqrt(self.wire_s)
        return Price(self.delay_s * by.delay_scale, ramp_s, self.copy_s, self.travel_s, wire_s, wire_bytes)

    def scaled(self, factor: float) -> "Price":
        """In all but the travel, which is the network's own."""
        return Price(*(part * factor for part in self))._replace(travel_s=self.travel_s)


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

    def price(self, protocol: Protocol, size_bytes: float, overheads: Overheads) -> Price:
        efficiency = protocol.efficiency * (protocol.network_efficiency if self.network_hops else 1.0)
        wire_bytes = size_bytes * self.volume / efficiency
        wire_s = wire_bytes * self.traffic.seconds_per_byte
        hops_s = self.local_hops * protocol.local_hop_s + self.network_hops * protocol.network_hop_s
        copy_s = size_bytes * self.own_part / overheads.copy_bytes_per_s
        delay_s = protocol.base_s + hops_s + self.peers_s
        travel_s = self.network_hops * self.traffic.fabric.spec.latency_s
        return Price(delay_s, self.ramp * math.sqrt(wire_s), copy_s, travel_s, wire_s, wire_bytes)

    def ideal_price(self, size_bytes: float, overheads: Overheads) -> Price:
        """The least delay and the best rate of its protocols, for a measured curve to join up."""
        prices = [self.price(protocol, size_bytes, overheads) for protocol in self.protocols]
        delay_s = min(price.delay_s for price in prices)
        return min(prices, key=lambda price: price.wire_s)._replace(delay_s=delay_s, ramp_s=0.0)

    def believed_s(self, price: Price) -> float:
        """What the library expects of it when it chooses."""
        return price.seconds + (price.seconds - price.latency_s) * (self.handicap - 1)
