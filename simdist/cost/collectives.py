"""Lowers every collective to messages for the engine, choosing the algorithm as NCCL does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal, NamedTuple

from simdist.cost.transports import Protocol, Transport
from simdist.engine.ops import Message
from simdist.hardware import traffic
from simdist.hardware.fabric import Fabric
from simdist.hardware.groups import Groups
from simdist.hardware.traffic import Traffic
from simdist.scenario.schema import Algorithm

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv"]


def bus_factor(op: Collective, ranks: int) -> float:
    """What each link of a ring carries per byte of the collective: nccl-tests' bus bandwidth factor."""
    if op in ("broadcast", "send_recv"):
        return 1.0
    return (2 if op == "all_reduce" else 1) * (ranks - 1) / ranks


@dataclass(frozen=True)
class _Method:
    """An algorithm for one collective on one set of groups."""

    algorithm: str
    traffic: Traffic
    volume: float  # bytes of traffic per byte of the collective
    local_hops: float
    network_hops: float
    protocols: tuple[Protocol, ...]


class Lowered(NamedTuple):
    """Messages to send one after another, and how long they should take on free links."""

    algorithm: str
    messages: tuple[Message, ...]
    seconds: float


class Collectives:
    """The collectives of one transport on one fabric."""

    def __init__(self, fabric: Fabric, transport: Transport) -> None:
        self.fabric, self.transport = fabric, transport
        self.lower = cache(self._lower)
        self._methods = cache(lambda op, groups: list(self._find_methods(op, groups)))
        self._ring = cache(lambda groups, *loads: traffic.ring(fabric, groups, transport.access, *loads))
        self._all_pairs = cache(lambda groups: traffic.all_pairs(fabric, groups, transport.access))
        self._shift = cache(partial(traffic.shift, fabric, access=transport.access))

    def send(self, together: int, distance: int, size_bytes: float) -> Message:
        """From each rank to the one `distance` further on, which listens for it."""
        pattern: Traffic = self._shift(together, distance)
        remote = len(pattern.remote) > 0
        method = _Method("direct", pattern, 1.0, not remote, remote, self.transport.protocols["ring"][-1:])
        return self._cheapest([method], size_bytes).messages[0]._replace(trips=1)

    def _lower(
        self, op: Collective, groups: Groups, size_bytes: float, algorithm: Algorithm = "auto"
    ) -> Lowered:
        """`op` in every one of `groups`. Where `algorithm` cannot serve it, the cheapest one does."""
        if groups.size == 1:
            return Lowered("none", (), 0.0)
        if algorithm == "two-level" and op == "all_reduce":
            return self._two_level(groups, size_bytes)
        methods: list[_Method] = self._methods(op, groups)
        return self._cheapest([m for m in methods if m.algorithm == algorithm] or methods, size_bytes)

    def _cheapest(self, methods: list[_Method], size_bytes: float) -> Lowered:
        def costs(method: _Method, protocol: Protocol) -> tuple[float, float, float]:
            latency_s = protocol.base_s + method.local_hops * protocol.local_hop_s
            latency_s += method.network_hops * protocol.network_hop_s
            wire_bytes = size_bytes * method.volume / protocol.efficiency
            delay_s = method.network_hops * self.fabric.spec.latency_s
            return latency_s + delay_s + wire_bytes * method.traffic.seconds_per_byte, latency_s, wire_bytes

        priced = ((costs(method, protocol), method) for method in methods for protocol in method.protocols)
        (seconds, latency_s, wire_bytes), method = min(priced, key=lambda choice: choice[0])
        pattern = method.traffic
        message = Message(pattern.channel, wire_bytes / pattern.lanes, latency_s, method.network_hops)
        return Lowered(method.algorithm, (message,), seconds)

    def _find_methods(self, op: Collective, groups: Groups) -> Iterator[_Method]:
        ranks, protocols = groups.size, self.transport.protocols
        nodes = self._nodes_spanned(groups)
        remote, volume = nodes > 1, bus_factor(op, ranks)
        rounds = 2 if op == "all_reduce" else 1
        if op == "all_to_all":
            yield _Method("direct", self._all_pairs(groups), 1.0, not remote, remote, protocols["ring"][-1:])
        elif op == "send_recv":
            yield _Method("direct", self._ring(groups), 1.0, not remote, remote, protocols["ring"][-1:])
        elif self.transport.access.all_peers and op != "broadcast":
            yield _Method(
                "direct", self._all_pairs(groups), rounds, rounds * (ranks - 1), 0, protocols["ring"]
            )
        else:
            hops = rounds * (ranks - nodes), rounds * (nodes - 1)
            yield _Method("ring", self._ring(groups), volume, *hops, protocols["ring"])
            if op == "all_reduce":
                yield from self._trees(groups, nodes)

    def _trees(self, groups: Groups, nodes: int) -> Iterator[_Method]:
        """Chains or NVSwitch inside a node, and a double binary tree between nodes."""
        local, protocols = math.ceil(groups.size / nodes), self.transport.protocols
        depth = 2 * math.ceil(math.log2(nodes))
        # A node with children sends half of the data up and down in one tree, and half up in the other.
        network = min(nodes / 2, 2.0)
        yield _Method(
            "tree", self._ring(groups, 2.0, network), 1.0, 2 * (local - 1), depth, protocols["tree"]
        )
        if "in-switch" in protocols and local > 2:
            # Each GPU sends its data to the switch once, and its own share of the sum once more.
            pattern = self._ring(groups, (local + 1) / (local - (nodes > 1)), network)
            yield _Method("in-switch", pattern, 1.0, 0, depth, protocols["in-switch"])

    def _two_level(self, groups: Groups, size_bytes: float) -> Lowered:
        """Reduce-scatter in each node, all-reduce each part between nodes, and all-gather in each node."""
        fitting = self.fabric.node.spec.gpus // math.gcd(self.fabric.node.spec.gpus, groups.stride)
        inner = Groups(math.gcd(groups.size, fitting), groups.stride)
        outer = Groups(groups.size // inner.size, inner.span)
        phases = (
            self.lower("reduce_scatter", inner, size_bytes),
            self.lower("all_reduce", outer, size_bytes / inner.size, "ring"),
            self.lower("all_gather", inner, size_bytes),
        )
        messages = tuple(message for phase in phases for message in phase.messages)
        return Lowered("two-level", messages, sum(phase.seconds for phase in phases))

    def _nodes_spanned(self, groups: Groups) -> int:
        """By the ring that spans most."""
        per_node = self.fabric.node.spec.gpus
        starts = range(0, min(math.lcm(groups.span, per_node), self.fabric.spec.gpus), groups.span)
        offsets = {
            (start + ring) % per_node for start in starts for ring in range(min(groups.stride, per_node))
        }
        return min(groups.size, (max(offsets) + groups.span - groups.stride) // per_node + 1)
