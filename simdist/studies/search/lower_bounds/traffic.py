"""The least time that a job's traffic takes, when nothing else is on its links.

What is not priced here (local SGD, sums on the host, most of what servers do) counts as free.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from simdist.cost.collectives import Collectives
from simdist.cost.transports import Transport
from simdist.engine.folding import Folded, fold
from simdist.engine.ops import Channel, Message, Workload
from simdist.errors import TooIrregularError
from simdist.hardware.fabric import ClusterSpec, Fabric
from simdist.hardware.tiling import Tiling
from simdist.job.job import Job, TimedPass
from simdist.job.pipeline_schedules import Action
from simdist.models.layer import Exchange
from simdist.scenario.schema import Algorithm
from simdist.schedules.lowering import Bucket, Lowering, Pass
from simdist.schedules.tiles import tiling_of

_FOLDING_S = 0.02  # stages that do not line up with the network take longer, and hardly fold
_ALL_REDUCES: tuple[Algorithm, ...] = "ring", "tree", "in-switch"  # among which `auto` chooses


class Speed(NamedTuple):
    """Of a channel, in the luckiest of some of its groups."""

    delay_s: float
    seconds_per_byte: float

    def seconds(self, message: Message) -> float:
        """What the message takes on it."""
        return message.latency_s + message.trips * self.delay_s + message.size_bytes * self.seconds_per_byte


Speeds = Callable[[Channel, int], list[Speed]]  # in each of so many equal parts of the cluster


class Channels:
    """One cluster's channels, which all the layouts that are tiled alike share."""

    def __init__(self, cluster: ClusterSpec, tiling: Tiling) -> None:
        self.fabric = Fabric(cluster, tiling)
        self.speeds: Speeds = cache(self._speeds)
        self.folded = cache(self._folded)
        self._collectives: list[Collectives] = []  # transports cannot be hashed

    def collectives(self, transport: Transport) -> Collectives:
        """Those of a transport on this cluster, made once."""
        for known in self._collectives:
            if known.transport == transport:
                return known
        self._collectives.append(Collectives(self.fabric, transport))
        return self._collectives[-1]

    def _folded(self, channels: tuple[Channel, ...], stages: int) -> Folded | None:
        """The classes of stages that use just these, at one pace. None if there would be many."""
        actors = len(self.fabric.tiling.ranks)
        stage_of, pace = np.arange(actors) // (actors // stages), np.ones((actors, 1))
        workload = Workload([], stage_of, pace, channels, self.fabric.capacities(), np.zeros(actors))
        try:
            return fold(workload, within_s=_FOLDING_S)
        except TooIrregularError:
            return None

    def _speeds(self, channel: Channel, parts: int) -> list[Speed]:
        """A group moves at the rate of its fullest link."""
        loads, capacity = channel.loads, self.fabric.capacities()
        pairs, which = np.unique(loads.group * len(capacity) + loads.link, return_inverse=True)
        groups, links = np.divmod(pairs, max(len(capacity), 1))
        rates = np.zeros(len(channel.delay_s))
        np.maximum.at(rates, groups, np.bincount(which, loads.weight) / capacity[links])
        least = (by_group.reshape(parts, -1).min(axis=1).tolist() for by_group in (channel.delay_s, rates))
        return list(map(Speed, *least))


Networks = Callable[[ClusterSpec, Tiling], Channels]


class Wires(Lowering):
    """A job's lowering, with what each message takes on free links."""

    def __init__(self, job: Job, channels: Channels, speeds: Speeds | None = None) -> None:
        super().__init__(job, channels.fabric, channels.collectives)
        self.channels, self._speeds = channels, speeds or channels.speeds

    @classmethod
    def of(cls, job: Job, networks: Networks) -> "Wires":
        """On the few tiles that stand for its cluster."""
        return cls(job, networks(job.cluster, tiling_of(job, in_step=True)))

    def seconds(self, messages: Iterable[Message]) -> float:
        """Of messages in turn, each in the luckiest of its groups."""
        return sum(self._speeds(message.channel, 1)[0].seconds(message) for message in messages)

    def pass_s(self, timed: TimedPass, pace: float) -> float:
        """One direction of one layer, with its collectives."""
        return sum(
            work_s * pace + (max(self.seconds([message]), beside_s * pace) if message else 0.0)
            for work_s, message, beside_s in self.pieces(timed)
        )

    def best_pass_s(self, timed: TimedPass, pace: float) -> float:
        """The same, with each collective by its fastest algorithm, which a library need not choose."""

        @cache
        def least_s(exchange: Exchange) -> float:
            arguments = exchange.op, self.layout.groups(exchange.axis), exchange.size_bytes
            algorithms = _ALL_REDUCES if exchange.op == "all_reduce" else _ALL_REDUCES[:1]
            return min(
                self.seconds(self.model_collectives.lower(*arguments, one).messages) for one in algorithms
            )

        return sum(
            work_s * pace + (max(least_s(exchange), beside_s * pace) if exchange else 0.0)
            for work_s, exchange, beside_s in timed.work
        )

    def offload_s(self, stage: int, owned: float) -> float:
        """The host's part of an update, for the parameters that each GPU of a stage owns."""
        return sum(self._at_stage_s(message, stage) for _, message in self.offloading(owned))

    def onward_s(self, chunk: int, direction: int) -> float:
        """What `onward` takes from the stage that holds the chunk."""
        if (message := self.onward(chunk, direction)) is None:
            return 0.0
        return self._at_stage_s(message, self.layout.stage_of(chunk))

    def _at_stage_s(self, message: Message, stage: int) -> float:
        return self._speeds(message.channel, self.layout.pipeline)[stage].seconds(message)


class ChunkSync(NamedTuple):
    """One chunk's traffic. Sums and gathers take turns on one stream."""

    reduce_s: float  # for the gradients of one backward pass
    across_s: float  # then between shard groups, on another stream
    gather_s: float  # for its weights
    stream_s: float  # all its sums and gathers in one step
    reduced_after_s: float  # with overlap, the sums last this long after the backward pass has ended
    gathered_pass_s: float  # a forward pass that waits for the gathers ends this long after they began


def chunk_sync(wires: Wires, chunk: int, forward_s: list[float], done_s: list[float]) -> ChunkSync:
    """Takes each layer's forward time, and when the pass that makes the gradients reaches each boundary."""
    job, buckets = wires.job, _buckets(wires, chunk)
    reduce_s = [wires.seconds(wires.reduction(bucket)) for bucket in buckets]
    gather_s = [wires.seconds(_gather(wires, bucket)) for bucket in buckets]
    # A bucket leaves when its layer is done, and all later ones queue behind it.
    queue_s = list(accumulate(reduce_s[::-1]))[::-1]
    sent_s = (done_s[bucket.boundary] + left_s for bucket, left_s in zip(buckets, queue_s, strict=True))
    # A layer runs when its bucket has come, behind all those of earlier layers.
    rest_s = [0.0, *accumulate(forward_s[::-1])]
    in_order = sorted(zip(buckets, gather_s, strict=True), key=lambda pair: pair[0].first_layer)
    came_s = accumulate(seconds for _, seconds in in_order)
    ran_s = (at_s + rest_s[bucket.boundary] for (bucket, _), at_s in zip(in_order, came_s, strict=True))
    return ChunkSync(
        reduce_s=sum(reduce_s),
        across_s=sum(wires.seconds(wires.across_shard_groups(bucket)) for bucket in buckets),
        gather_s=sum(gather_s),
        stream_s=_reductions(job) * sum(reduce_s)
        + sum(_gathers(job, one) * seconds for one, seconds in in_order),
        reduced_after_s=max(max(sent_s, default=0.0) - done_s[-1], 0.0),
        gathered_pass_s=max(ran_s, default=0.0),
    )


def step_messages(wires: Wires, chunk: int) -> Iterator[tuple[Message, int]]:
    """Each with the number of times that it is sent in a step."""
    for bucket in _buckets(wires, chunk):
        yield from ((message, _reductions(wires.job)) for message in wires.reduction(bucket))
        yield from ((message, _gathers(wires.job, bucket)) for message in _gather(wires, bucket))
        yield from ((message, crossings(wires.job)) for message in wires.across_shard_groups(bucket))


def serving_s(job: Job) -> float:
    """Some node with servers takes in at least an even share of every other node's gradients."""
    servers, nodes = job.gradients.servers, job.cluster.nodes
    if not servers or servers.replicas > 1 or job.layout.pipeline > 1:
        return 0.0
    trained = (tensor for layer in job.chunks[0] for tensor in layer.tensors if tensor.trained)
    senders = max(nodes - 1 - servers.backup_workers, 0)  # a late one may push less often
    pushed_bytes = senders * sum(map(job.gradients.codec.pushed_bytes, trained))
    return pushed_bytes / (servers.count or nodes) / job.node_bytes_per_s


def _buckets(wires: Wires, chunk: int) -> list[Bucket]:
    gradients = wires.job.gradients
    if gradients.servers or gradients.period or gradients.through_host:
        return []
    return list(wires.buckets([Pass(Action("backward", chunk, 0), wires.job.chunks[chunk][::-1])]))


def crossings(job: Job) -> int:
    """How often in a step gradients are summed between shard groups."""
    return _reductions(job) if job.gradients.every_pass else 1


def _reductions(job: Job) -> int:
    return job.layout.micro_batches if job.syncs_every_pass else 1


def _gathers(job: Job, bucket: Bucket) -> int:
    """FSDP gathers in both passes, but some layers are still there for the second."""
    each = 1 + (not job.stays_gathered(len(job.chunks[0]) - bucket.boundary))
    return job.layout.micro_batches * each if job.gathers_every_pass else 1


def _gather(wires: Wires, bucket: Bucket) -> Sequence[Message]:
    return wires.all_gather(bucket.tensors) if wires.job.scatters else ()
