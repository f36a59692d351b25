"""How long a job's traffic takes when nothing else is on its links. The engine never moves it faster."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from simdist.cost.collectives import Collectives
from simdist.cost.transports import Transport
from simdist.engine.ops import Channel, Message
from simdist.hardware.fabric import ClusterSpec, Fabric
from simdist.job.job import Job, Timed
from simdist.models.layer import Exchange
from simdist.schedules.optimizer import offload_bytes, offload_channels


class Speed(NamedTuple):
    """Of a channel, in the luckiest of some of its groups."""

    delay_s: float
    seconds_per_byte: float

    def seconds(self, message: Message) -> float:
        return message.latency_s + message.trips * self.delay_s + message.size_bytes * self.seconds_per_byte


Speeds = Callable[[Channel, int], list[Speed]]  # in each of so many equal parts of the cluster


class Network:
    """One cluster's channels, which all the layouts on it share."""

    def __init__(self, cluster: ClusterSpec) -> None:
        self.fabric = Fabric(cluster)
        self.speeds: Speeds = cache(self._speeds)
        self.offload_rates = cache(self._offload_rates)
        self._collectives: list[Collectives] = []  # transports cannot be hashed

    def collectives(self, transport: Transport) -> Collectives:
        for known in self._collectives:
            if known.transport == transport:
                return known
        self._collectives.append(Collectives(self.fabric, transport))
        return self._collectives[-1]

    def _offload_rates(self, gpus: int, stages: int, host_bytes_per_s: float) -> list[list[float]]:
        """Seconds for a byte of each GPU's, by phase and then by stage."""
        channels = offload_channels(self.fabric, np.arange(gpus) // (gpus // stages), host_bytes_per_s)
        return [[own.seconds_per_byte for own in self.speeds(one, stages)] for one in channels.values()]

    def _speeds(self, channel: Channel, parts: int) -> list[Speed]:
        """A group moves at the rate of its fullest link."""
        loads, capacity = channel.loads, self.fabric.capacities()
        pairs, which = np.unique(loads.group * len(capacity) + loads.link, return_inverse=True)
        groups, links = np.divmod(pairs, max(len(capacity), 1))
        rates = np.zeros(len(channel.delay_s))
        np.maximum.at(rates, groups, np.bincount(which, loads.weight) / capacity[links])
        least = (by_group.reshape(parts, -1).min(axis=1).tolist() for by_group in (channel.delay_s, rates))
        return list(map(Speed, *least))


class Wires:
    def __init__(self, job: Job, network: Network, speeds: Speeds | None = None) -> None:
        self.job, self.network, self._speeds = job, network, speeds or network.speeds
        self._model = network.collectives(job.model_transport)
        self.gradients = network.collectives(job.gradients.transport)
        self.send = cache(self._model.send)

    def seconds(self, messages: Iterable[Message]) -> float:
        return sum(self._speeds(message.channel, 1)[0].seconds(message) for message in messages)

    def inner(self, exchange: Exchange) -> tuple[Message, ...]:
        """A collective inside a layer."""
        return self._model.lower(
            exchange.op, self.job.layout.groups(exchange.axis), exchange.size_bytes
        ).messages

    def pass_s(self, timed: Timed, pace: float) -> float:
        """One direction of one layer, with its collectives."""
        return sum(
            work_s * pace + (max(self.seconds(self.inner(exchange)), beside_s * pace) if exchange else 0.0)
            for work_s, exchange, beside_s in timed.work
        )

    def offload_s(self, stage: int, owned: float) -> float:
        """The step on the host, for the parameters that each GPU of a stage owns."""
        layout, host_bytes_per_s = self.job.layout, self.job.update.host_bytes_per_s
        assert host_bytes_per_s
        rates = self.network.offload_rates(layout.gpus, layout.pipeline, host_bytes_per_s)
        return owned * sum(
            size * rate[stage] for size, rate in zip(offload_bytes(self.job), rates, strict=True)
        )

    def onward(self, chunk: int, direction: int) -> Message | None:
        """What a pass through this chunk sends to the next chunk, or to the one before."""
        layout = self.job.layout
        if not 0 <= chunk + direction < layout.chunks:
            return None
        size_bytes = self.job.chunks[min(chunk, chunk + direction)][-1].layer.output_bytes
        return self.send(layout.lockstep, direction * layout.stage_gpus, size_bytes)

    def onward_s(self, chunk: int, direction: int) -> float:
        message, stages = self.onward(chunk, direction), self.job.layout.pipeline
        if message is None:
            return 0.0
        return (
            self._speeds(message.channel, stages)[chunk % stages].seconds(message) + self.job.send_overhead_s
        )
