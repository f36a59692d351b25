"""Lowers every collective to messages for the engine, and corrects its price by a measured curve."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from simdist.cost.protocols import CollectiveCost, Correction, Method, machines_part
from simdist.cost.transports import Transport
from simdist.engine.ops import Floats, Message
from simdist.hardware import traffic
from simdist.hardware.fabric import Fabric
from simdist.hardware.groups import Groups
from simdist.hardware.traffic import Traffic
from simdist.scenario.calibration import MeasuredCurve
from simdist.scenario.schema import Algorithm, Collective

_LARGEST_SIZES = 2  # gradients travel in large messages, so these count for more
_LARGE_WEIGHT = 3.0
_OUTLIER_SCALE = 0.03  # a relative error beyond this counts in proportion, not by its square
_ROUNDS, _REWEIGHTINGS = 4, 8
_SMALL_SIZES, _GAP = [8.0**power for power in range(3, 11)], 4
_LEAST_SHARE = 0.05


def bus_factor(op: Collective, ranks: int) -> float:
    """What each link of a ring carries per byte of the collective: nccl-tests' bus bandwidth factor."""
    if op in ("broadcast", "send_recv"):
        return 1.0
    return (2 if op == "all_reduce" else 1) * (ranks - 1) / ranks


def summed_share(op: Collective, ranks: int) -> float:
    """What each rank adds up per byte of the collective."""
    return (ranks - 1) / ranks * (op in ("all_reduce", "reduce_scatter"))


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
        self._methods = cache(
            lambda op, groups: [
                replace(one, summed=summed_share(op, groups.size)) for one in self._find_methods(op, groups)
            ]
        )
        self._ring = cache(
            lambda groups, *loads, **shape: traffic.ring(fabric, groups, transport.access, *loads, **shape)
        )
        self._all_pairs = cache(lambda groups: traffic.all_pairs(fabric, groups, transport.access))
        self._shift = cache(partial(traffic.shift, fabric, access=transport.access))

    def send(self, together: int, distance: int, size_bytes: float) -> Message:
        """From each rank to the one `distance` further on, which listens for it."""
        method = self._one_hop(self._shift(together, distance))
        correction = self.transport.correction("send_recv", nodes=2 if method.network_hops else 1, ranks=2)
        return self._lowered([method], size_bytes, correction).messages[0]._replace(trips=1)

    def basis(
        self, op: Collective, groups: Groups, size_bytes: float, correction: Correction
    ) -> CollectiveCost:
        """The price that `correction` would be applied to: that of the algorithm that it makes cheapest."""
        _, method = self._cheapest(self._choices(op, groups, "auto"), size_bytes, correction)
        return method.ideal_price(size_bytes, self.transport.overheads)

    def price(
        self, op: Collective, groups: Groups, size_bytes: float, correction: Correction | None
    ) -> CollectiveCost:
        """Of the cheapest algorithm, before any residual."""
        return self._cheapest(self._choices(op, groups, "auto"), size_bytes, correction)[0]

    def _lower(
        self, op: Collective, groups: Groups, size_bytes: float, algorithm: Algorithm = "auto"
    ) -> Lowered:
        """`op` in every one of `groups`. Where `algorithm` cannot serve it, the cheapest one does."""
        if groups.size == 1:
            return Lowered("none", (), 0.0)
        if algorithm == "two-level" and op == "all_reduce":
            return self._two_level(groups, size_bytes)
        methods = self._choices(op, groups, algorithm)
        if not self.transport.corrections:
            return self._lowered(methods, size_bytes, None)
        nodes = self.nodes_spanned(groups)
        correction = self.transport.correction(op, nodes, groups.size)
        # Between nodes the uncorrected price is no second opinion, since its rate comes from the same curve.
        other_ranks = correction is not None and nodes == 1 and groups.size != correction.ranks_per_node
        return self._lowered(methods, size_bytes, correction, other_ranks)

    def _choices(self, op: Collective, groups: Groups, algorithm: Algorithm) -> list[Method]:
        if op == "reduce_scatter" and self.transport.scatters_by_all_reduce:
            op, algorithm = "all_reduce", "ring"
        methods: list[Method] = self._methods(op, groups)
        return [method for method in methods if method.algorithm == algorithm] or methods

    def _cheapest(
        self, methods: list[Method], size_bytes: float, correction: Correction | None
    ) -> tuple[CollectiveCost, Method]:
        overheads = self.transport.overheads
        if correction:
            priced = [(m.ideal_price(size_bytes, overheads).corrected(correction), m) for m in methods]
        else:
            priced = [(m.price(one, size_bytes, overheads), m) for m in methods for one in m.protocols]
        return min(priced, key=lambda choice: choice[1].believed_s(choice[0]))

    def _lowered(
        self,
        methods: list[Method],
        size_bytes: float,
        correction: Correction | None,
        other_ranks: bool = False,
    ) -> Lowered:
        price, method = self._cheapest(methods, size_bytes, correction)
        if correction:
            price = price.scaled(correction.residual(size_bytes))
        if other_ranks:
            departure = price.seconds / self._cheapest(methods, size_bytes, None)[0].seconds
            price = price.scaled(machines_part(departure) / departure)
        pattern = method.traffic
        lane_bytes = price.wire_bytes / pattern.lanes
        message = Message(pattern.channel, lane_bytes, price.latency_s, method.network_hops)
        return Lowered(method.algorithm, (message,), price.seconds)

    def _ramp(self, network_stages: int) -> float:
        """Large chunks fill a pipeline slowly and small ones each cost time. The best size leaves a root."""
        overheads = self.transport.overheads
        return math.sqrt(overheads.local_chunk_s + network_stages**2 * overheads.network_chunk_s)

    def _find_methods(self, op: Collective, groups: Groups) -> Iterator[Method]:
        ranks, nodes, protocols = groups.size, self.nodes_spanned(groups), self.transport.protocols["ring"]
        rounds = 2 if op == "all_reduce" else 1
        if op == "all_to_all":
            yield self._all_to_all(groups, nodes)
        elif op == "send_recv":
            yield self._one_hop(self._ring(groups, spread=False))
        elif op == "broadcast" and ranks == 2:  # one send, with nothing coming back to share its links
            yield self._one_hop(self._ring(groups, closed=False))
        elif self.transport.access.all_peers and op != "broadcast":
            yield Method("direct", self._all_pairs(groups), rounds, rounds * (ranks - 1), 0, protocols)
        else:
            hops = rounds * (ranks - nodes), rounds * (nodes - 1)
            ramp, own_part = self._ramp(nodes > 1), 0.0 if op == "broadcast" else 1 / ranks
            yield Method("ring", self._ring(groups), bus_factor(op, ranks), *hops, protocols, ramp, own_part)
            if op == "all_reduce":
                yield from self._trees(groups, nodes)

    def _one_hop(self, pattern: Traffic) -> Method:
        remote = len(pattern.remote) > 0
        return Method("direct", pattern, 1.0, not remote, remote, self.transport.protocols["direct"])

    def _all_to_all(self, groups: Groups, nodes: int) -> Method:
        overheads, remote = self.transport.overheads, nodes > 1
        return replace(
            self._one_hop(self._all_pairs(groups)),
            volume=1 / overheads.all_to_all_efficiency if remote else 1.0,
            ramp=self._ramp(remote),
            own_part=1 / groups.size,
            peers_s=groups.size * (1 - 1 / nodes) * overheads.peer_s,
        )

    def _trees(self, groups: Groups, nodes: int) -> Iterator[Method]:
        """Chains or NVSwitch inside a node, and a double binary tree between nodes."""
        local, protocols = math.ceil(groups.size / nodes), self.transport.protocols
        depth = 2 * math.ceil(math.log2(nodes))
        # A node with children sends half of the data up and down in one tree, and half up in the other.
        network = min(nodes / 2, 2.0)
        ramp = self._ramp(depth)  # a ring's links all start at once, but a tree's levels fill in turn
        pattern = self._ring(groups, 2.0, network)
        # NCCL counts on the lighter load of a tree over few nodes only where they have NVLink inside.
        handicap = 1.0 if self.fabric.node.spec.wiring in ("mesh", "switch") or nodes == 1 else 2 / network
        yield Method("tree", pattern, 1.0, 2 * (local - 1), depth, protocols["tree"], ramp, handicap=handicap)
        if "in-switch" in protocols and local > 2:
            # Each GPU sends its data to the switch once, and its own share of the sum once more.
            pattern = self._ring(groups, (local + 1) / (local - (nodes > 1)), network)
            yield Method("in-switch", pattern, 1.0, 0, depth, protocols["in-switch"], ramp)

    def _two_level(self, groups: Groups, size_bytes: float) -> Lowered:
        """Reduce-scatter in each node, all-reduce each part between nodes, and all-gather in each node."""
        fitting, spare = divmod(traffic.reach_of(self.fabric, self.transport.access), groups.stride)
        inner = Groups(1 if spare else math.gcd(groups.size, fitting), groups.stride)
        outer = Groups(groups.size // inner.size, inner.span)
        phases = (
            self.lower("reduce_scatter", inner, size_bytes),
            self.lower("all_reduce", outer, size_bytes / inner.size, "ring"),
            self.lower("all_gather", inner, size_bytes),
        )
        messages = tuple(message for phase in phases for message in phase.messages)
        return Lowered("two-level", messages, sum(phase.seconds for phase in phases))

    def nodes_spanned(self, groups: Groups) -> int:
        """By the ring that spans most. To a collective, an NVLink domain is one node."""
        per_node = traffic.reach_of(self.fabric, self.transport.access)
        starts = range(0, min(math.lcm(groups.span, per_node), self.fabric.spec.gpus), groups.span)
        offsets = {
            (start + ring) % per_node for start in starts for ring in range(min(groups.stride, per_node))
        }
        return min(groups.size, (max(offsets) + groups.span - groups.stride) // per_node + 1)


def fit_correction(curve: MeasuredCurve, collectives: Collectives) -> Correction:
    """What makes the prices match `curve`. `collectives` are those of its ranks, uncorrected."""
    groups = Groups(curve.ranks)
    times_s = _with_small_sizes(curve, collectives)
    sizes, measured_s = tuple(times_s), np.array(list(times_s.values()))
    nodes = collectives.nodes_spanned(groups)
    correction = Correction(curve.op, nodes, curve.ranks // nodes)
    for _ in range(_ROUNDS):  # a correction may change which algorithm is cheapest at some size
        prices = [collectives.basis(curve.op, groups, size, correction) for size in sizes]
        delay_scale, ramp, slowdown = _best_scales(prices, measured_s).tolist()
        correction = replace(correction, delay_scale=delay_scale, ramp=ramp, efficiency=1 / slowdown)
    residuals = (
        _residual(collectives.price(curve.op, groups, size, correction), times_s[size]) for size in sizes
    )
    return replace(correction, sizes_bytes=sizes, residuals=tuple(residuals))


def _with_small_sizes(curve: MeasuredCurve, collectives: Collectives) -> dict[float, float]:
    """Times by ascending size. Large messages say nothing of delays, so below them the usual ones stand."""
    times_s = dict(sorted((point.size_bytes, point.seconds) for point in curve.points))
    smallest, largest = min(times_s), max(times_s)

    def usual(size_bytes: float) -> CollectiveCost:
        return collectives.price(curve.op, Groups(curve.ranks), size_bytes, None)

    slowdown = _residual(usual(largest), times_s[largest])
    prices = {size: usual(size) for size in _SMALL_SIZES if size * _GAP < smallest}
    small_s = {size: price.seconds + price.wire_s * (slowdown - 1) for size, price in prices.items()}
    return {size: min(seconds, times_s[smallest]) for size, seconds in small_s.items()} | times_s


def _residual(price: CollectiveCost, measured_s: float) -> float:
    """A latency that was assumed too long may leave no time at all, so some is always kept."""
    return max(measured_s - price.travel_s, _LEAST_SHARE * measured_s) / (price.seconds - price.travel_s)


def _best_scales(prices: list[CollectiveCost], measured_s: Floats) -> Floats:
    """Of the delay, the root of the time on the wire, and that time."""
    parts = np.array([(p.delay_s, math.sqrt(p.wire_s), p.wire_s) for p in prices]) / measured_s[:, None]
    target = 1 - np.array([price.copy_s + price.travel_s for price in prices]) / measured_s
    weights = np.where(np.arange(len(prices)) < len(prices) - _LARGEST_SIZES, 1.0, _LARGE_WEIGHT)
    return min(_candidates(parts, target, weights), key=lambda x: weights @ np.abs(parts @ x - target))


def _candidates(parts: Floats, target: Floats, weights: Floats) -> Iterator[Floats]:
    """Fits in which nothing takes negative time: with every part, and with the delay or the ramp left out."""
    yield np.array([1.0, 0.0, 1.0])
    for kept in itertools.product((1.0, 0.0), (1.0, 0.0), (1.0,)):
        scales = _least_deviation(parts * kept, target, weights) * kept
        if scales.min() >= 0 and scales[-1] > 0:
            yield scales


def _least_deviation(parts: Floats, target: Floats, weights: Floats) -> Floats:
    errors = np.zeros(len(target))
    for _ in range(_REWEIGHTINGS):
        root = np.sqrt(weights / np.maximum(np.abs(errors), _OUTLIER_SCALE))
        scales: Floats = np.linalg.lstsq(parts * root[:, None], target * root)[0].astype(np.float64)
        errors = parts @ scales - target
    return scales
