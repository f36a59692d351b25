"""How long traffic takes when it has its links to itself. The engine never moves it faster."""

from functools import cache

import numpy as np

from simdist.cost.collectives import Collective, Collectives
from simdist.cost.transports import Transport
from simdist.engine.ops import Channel, Floats, Message
from simdist.hardware.fabric import ClusterSpec, Fabric
from simdist.hardware.groups import Groups
from simdist.job.job import Job, Timed
from simdist.scenario.schema import Algorithm


class Wires:
    """For one transport on one cluster. Where groups are placed unlike each other, the luckiest counts."""

    def __init__(self, cluster: ClusterSpec, transport: Transport) -> None:
        self._fabric = Fabric(cluster)
        self._collectives = Collectives(self._fabric, transport)
        self.collective_s = cache(self._collective_s)
        self.send_s = cache(self._send_s)
        self._rates = cache(self._group_rates)

    def pass_s(self, job: Job, timed: Timed, pace: float) -> float:
        """One direction of one layer, with the collectives inside it."""
        seconds = 0.0
        for work_s, exchange, beside_s in timed.work:
            seconds += work_s * pace
            if exchange:
                groups = job.layout.groups(exchange.axis)
                seconds += max(self.collective_s(exchange.op, groups, exchange.size_bytes), beside_s * pace)
        return seconds

    def _collective_s(
        self, op: Collective, groups: Groups, size_bytes: float, algorithm: Algorithm = "auto"
    ) -> float:
        messages = self._collectives.lower(op, groups, size_bytes, algorithm).messages
        return sum(float(self._seconds(message).min()) for message in messages)

    def _send_s(self, together: int, stages: int, direction: int, size_bytes: float) -> list[float]:
        """From each stage to its neighbour."""
        distance = direction * (self._fabric.spec.gpus // stages)
        seconds = self._seconds(self._collectives.send(together, distance, size_bytes))
        return [float(one) for one in seconds.reshape(stages, -1).min(axis=1)]

    def _seconds(self, message: Message) -> Floats:
        """By group."""
        channel = message.channel
        return message.latency_s + message.trips * channel.delay_s + message.size_bytes * self._rates(channel)

    def _group_rates(self, channel: Channel) -> Floats:
        """Seconds per byte on each group's fullest link."""
        loads, capacity = channel.loads, self._fabric.capacities()
        pairs, which = np.unique(loads.group * len(capacity) + loads.link, return_inverse=True)
        groups, links = np.divmod(pairs, max(len(capacity), 1))
        rates = np.zeros(len(channel.delay_s))
        np.maximum.at(rates, groups, np.bincount(which, loads.weight) / capacity[links])
        return rates


class WireCache:
    """Layouts of one scenario share their clusters and transports, and so the prices of their traffic."""

    def __init__(self) -> None:
        self._known: list[tuple[tuple[ClusterSpec, Transport], Wires]] = []  # transports cannot be hashed

    def of(self, cluster: ClusterSpec, transport: Transport) -> Wires:
        for key, wires in self._known:
            if key == (cluster, transport):
                return wires
        self._known.append(((cluster, transport), Wires(cluster, transport)))
        return self._known[-1][1]
