"""Parameter servers: workers push gradients, servers update, and workers pull the new weights."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from simdist.engine.ops import Channel, Earlier, Message, Signal, Transfer
from simdist.job.job import Servers, workers_per_stage
from simdist.scenario import limits
from simdist.scenario.schema import Placement
from simdist.schedules.buckets import by_priority, hold_next_forward, when_all_ready
from simdist.schedules.lowering import Bucket
from simdist.schedules.pipeline import add_tied_exchange
from simdist.schedules.program_builder import BuildContext, ProgramBuilder, wait
from simdist.schedules.server_links import ServerLinks

PUSH = "push to"  # how the name of each stream of pushes begins


@dataclass
class _Load:
    """What some waves of gradients have for one set of servers."""

    values: float = 0.0
    pushed_bytes: float = 0.0
    pulled_bytes: float = 0.0
    messages: float = 0.0
    trips: int = 0


class ParameterServers:
    """With `most_waves`, neighbouring waves wait for each other and travel together, which is no faster."""

    def __init__(self, context: BuildContext, servers: Servers, most_waves: int | None) -> None:
        self.context, self.job, self.servers, self.most_waves = context, context.job, servers, most_waves
        self.waves = 0  # of the stage that has most, before any are joined
        # By the stage that owns the server, its replica, and its number.
        self.received_bytes: dict[tuple[int, int, int], float] = defaultdict(float)

    def add_to(self, builder: ProgramBuilder) -> None:
        """Adds a stage's pushes and pulls, and its wait for the new weights."""
        stage = _Stage(builder, self.servers)
        waves = stage.waves()
        self.waves = max(self.waves, len(waves))
        arrivals = []
        for together in _joined(waves, self.most_waves):
            arrived = stage.exchange(together)
            arrivals += [(wave, arrived) for wave in together]
        if self.job.gradients.priority:
            hold_next_forward(builder, arrivals)
        else:
            builder.tail.append(
                wait("wait for weights", "gradient_sync", *(signal for _, signal in arrivals[-1:]))
            )
        add_tied_exchange(builder)
        owner = 0 if self.servers.count else builder.stage
        for (replica, server), size_bytes in np.ndenumerate(stage.received_bytes()):
            self.received_bytes[owner, replica, server] += float(size_bytes)

    def rough_step_s(self) -> float:
        """Of a worker that has the links to itself, unless the busiest server needs longer for them all."""
        job, received = self.job, self.received_bytes.values()
        compute_s = job.layout.micro_batches * sum(layer.seconds for layer in job.stage_layers(0))
        one_way_s = sum(received) / (workers_per_stage(job) * job.layout.pipeline) / job.node_bytes_per_s
        alone_s = (
            max(compute_s, compute_s / 3 + one_way_s) if job.gradients.overlap else compute_s + 2 * one_way_s
        )
        return max(alone_s, max(received) / job.node_bytes_per_s)


class _Stage:
    """One stage's exchange with its servers. Gradients leave in waves: a layer's, or a bucket's."""

    def __init__(self, builder: ProgramBuilder, servers: Servers) -> None:
        self.builder, self.job, self.servers = builder, builder.job, servers
        self.codec = self.job.gradients.codec
        self.links = ServerLinks(builder.context, servers, builder.stage)
        # Blocks share their tensor objects, so each use gets an object of its own to be placed.
        self.buckets = [
            replace(bucket, tensors=tuple(replace(tensor) for tensor in bucket.tensors))
            for bucket in builder.context.buckets(builder.gradient_passes(last_only=True))
        ]
        tensors = [tensor for bucket in self.buckets for tensor in bucket.tensors][::-1]
        homes = place([tensor.size for tensor in tensors], self.links.count, servers.placement)
        self.home_of = dict(zip(map(id, tensors), homes, strict=True))
        self.whole = self._loads(self.buckets)
        hosts = sum(len(hosts.node) for hosts in self.links.hosts)
        connections = max(hosts * len(self.whole), self.links.cohorts * self.links.count)
        limits.CONNECTIONS.check(
            connections, "sync.servers", "sync.placement: split or sync.mode: sync may do"
        )

    def waves(self) -> list[Bucket]:
        waves = self.buckets
        if not self.job.gradients.bucket_bytes:
            layers = itertools.groupby(waves, key=lambda bucket: (bucket.source, bucket.boundary))
            waves = [_merged(list(same_layer)) for _, same_layer in layers]
        return by_priority(waves, self._seconds) if self.job.gradients.priority else waves

    def exchange(self, waves: list[Bucket]) -> Signal:
        """Sends waves out together, and brings their weights back. Returns the signal of their arrival."""
        builder, links, loads = self.builder, self.links, self._loads(waves)
        transport = self.job.gradients.transport
        efficiency = transport.fan_in_efficiency if links.workers > 1 else 1.0
        # A GPU's copy engines take nothing from its kernels.
        drag = self.job.gradients.drag if self.job.gpu.is_cpu else 0.0

        def send(stream: str, channel: Channel, size_bytes: float, load: _Load, *after: Signal) -> Signal:
            message = Message(
                channel, size_bytes / efficiency, load.messages * transport.message_s, load.trips
            )
            return builder.send(stream, stream, [message], after, drag)

        outward = self._through_host(links.to_host, sum(load.pushed_bytes for load in loads.values()))
        on_host = builder.send("to the host", "to the host", [outward], when_all_ready(builder, waves))
        pulled = []
        for home, load in loads.items():
            name = "all servers" if len(home) > 1 else f"server {home[0]}"
            push = links.push(home, self.whole[home].values / self.whole[home].pushed_bytes)
            applied = send(f"{PUSH} {name}", push, load.pushed_bytes, load, on_host)
            if self.servers.synchronous:
                update = Message(links.update(home), load.values, trips=2 * (self.servers.replicas - 1))
                applied = builder.send(f"update on {name}", "update", [update], [applied])
            due = applied, *self._bound(name, applied)
            pulled.append(send(f"pull from {name}", links.pull(home), load.pulled_bytes, load, *due))
        inward = self._through_host(links.from_host, sum(load.pulled_bytes for load in loads.values()))
        return builder.send("from the host", "from the host", [inward], pulled)

    def _through_host(self, channel: Channel, size_bytes: float) -> Message:
        """Between the GPUs and the wire. One wave is serialised while the one before it travels."""
        transport = self.job.gradients.transport
        serialising_s = size_bytes / transport.access.node_bytes_per_s if transport.serialises else 0.0
        # A CPU has no bus to cross, but its values are still copied at both ends of the wire.
        copying_s = 4 * size_bytes / self.job.stream_bytes_per_s if self.job.gpu.is_cpu else 0.0
        return Message(channel, size_bytes, serialising_s + copying_s)

    def _bound(self, server: str, pushed: Signal) -> list[Signal]:
        """Weights must hold every worker's push of `staleness` steps ago, so their pull waits for that."""
        if self.servers.staleness is None:
            return []
        clock = self.builder.streams[f"clock of {server}"]
        everyones = "round", pushed
        clock.append(Transfer("round", "straggler", Message(self.links.everyone()), [pushed], everyones))
        return [Earlier(everyones, self.servers.staleness)]

    def received_bytes(self) -> np.ndarray:
        """By replica and server, in a step of every worker."""
        each = np.zeros(self.links.count)
        for home, load in self.whole.items():
            each[home] += load.pushed_bytes / len(home)
        return np.outer([hosts.copies.sum() for hosts in self.links.hosts], each)

    def _loads(self, waves: Sequence[Bucket]) -> dict[range, _Load]:
        loads: dict[range, _Load] = defaultdict(_Load)
        for wave in waves:
            by_home = defaultdict(list)
            for tensor in wave.tensors:
                by_home[self.home_of[id(tensor)]].append(tensor)
            for home, held in by_home.items():
                load, share = loads[home], wave.share
                load.values += share * sum(map(self.codec.values, held))
                load.pushed_bytes += share * sum(map(self.codec.pushed_bytes, held))
                load.pulled_bytes += share * sum(map(self.codec.pulled_bytes, held))
                load.messages += 1 if self.job.gradients.bucket_bytes else max(share * len(held), 1)
                load.trips += 1
        return loads

    def _seconds(self, wave: Bucket) -> float:
        """Roughly, for ordering by priority: the busier of a worker's and a server's NIC."""
        crowding = max(self.links.workers / self.links.nodes.size, 1)
        pushed_bytes = sum(map(self.codec.pushed_bytes, wave.tensors)) * wave.share
        return pushed_bytes * crowding / self.job.node_bytes_per_s


def _merged(buckets: list[Bucket]) -> Bucket:
    """One wave, of buckets that are ready at the same time."""
    return replace(buckets[0], tensors=tuple(tensor for bucket in buckets for tensor in bucket.tensors))


def _joined(waves: list[Bucket], most: int | None) -> list[list[Bucket]]:
    """In at most so many runs of like size."""
    if most is None:
        return [[wave] for wave in waves]
    before = np.cumsum([0, *(wave.size * wave.share for wave in waves)])
    runs = itertools.groupby(range(len(waves)), key=lambda index: before[index] * most // before[-1])
    return [[waves[index] for index in run] for _, run in runs]


def place(sizes: Sequence[int], servers: int, placement: Placement) -> list[range]:
    """For each tensor, in the model's order, the servers that share it equally."""
    if placement == "split":
        return [range(servers)] * len(sizes)
    if placement == "round-robin":
        return [range(index % servers, index % servers + 1) for index in range(len(sizes))]
    loads, homes = [(0, server) for server in range(servers)], {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, server = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], server))
        homes[index] = range(server, server + 1)
    return [homes[index] for index in range(len(sizes))]
