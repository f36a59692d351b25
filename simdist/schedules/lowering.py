"""Lowers a job's layers, sends and buckets to the engine's messages.

The programs are built from these, and the search's lower bounds are read off them.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np

from simdist.cost.collectives import Collectives, bus_factor, summed_share
from simdist.cost.transports import Transport
from simdist.engine.ops import Channel, Ints, Message, Op, Piece, Signal
from simdist.hardware.fabric import Fabric
from simdist.hardware.groups import Groups
from simdist.hardware.node import Access, Link, Usage, total
from simdist.hardware.traffic import host_copies, host_ring, hosts_of, per_node
from simdist.job.job import Job, TimedLayer, TimedPass
from simdist.job.pipeline_schedules import Action
from simdist.models.layer import Parameter
from simdist.scenario.schema import Collective

SUMMING_TRAFFIC = 2  # bytes through the CPU for each byte summed: the addend, and the running sum

_DIRECT = Access("copy", all_peers=True)


@dataclass(slots=True, eq=False)
class Pass:
    """An action over its layers, in running order. Boundary b lies after the first b of them."""

    action: Action
    layers: tuple[TimedLayer, ...]
    waits: dict[int, list[Signal]] = field(default_factory=dict)
    stops: dict[int, list[Op]] = field(default_factory=dict)  # where it raises a signal, then runs these ops

    def wait_at(self, boundary: int, signal: Signal) -> None:
        """Holds the pass at a boundary until the signal is raised."""
        self.waits.setdefault(boundary, []).append(signal)

    def reached(self, boundary: int) -> Signal:
        """The signal that the pass raises at a boundary."""
        self.stops.setdefault(boundary, [])
        return self.action, boundary

    def insert(self, boundary: int, op: Op) -> None:
        """Runs an op on the main stream at a boundary."""
        self.stops.setdefault(boundary, []).append(op)


@dataclass(frozen=True, eq=False)
class Bucket:
    """Complete when `source` reaches `boundary`. It stands for `share` of each of its tensors."""

    tensors: tuple[Parameter, ...]
    source: Pass
    boundary: int
    share: float = 1.0

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def expert(self) -> bool:
        return self.tensors[0].expert

    @property
    def first_layer(self) -> tuple[int, int]:
        """The chunk and layer where a forward pass first needs its weights."""
        return self.source.action.chunk, len(self.source.layers) - self.boundary


class Lowering:
    """Of one job. `collectives` gives those of a transport on the `fabric`, which several jobs may share."""

    def __init__(self, job: Job, fabric: Fabric, collectives: Callable[[Transport], Collectives]) -> None:
        self.job, self.layout, self.fabric = job, job.layout, fabric
        self.model_collectives = collectives(job.model_transport)
        self.gradient_collectives = collectives(job.gradients.transport)
        self.pieces, self.send = cache(self._pieces), cache(self._send)
        self._pcie = cache(self._make_pcie)
        self._host_channels = cache(self._make_host_channels)

    @cached_property
    def stage_of(self) -> Ints:
        """By actor."""
        return self.fabric.tiling.ranks // self.layout.stage_gpus

    def hop(self, chunk: int, direction: int) -> int:
        """The stages from this chunk to the next, or with -1 to the one before; 0 if there is none."""
        layout = self.layout
        if not 0 <= chunk + direction < layout.chunks:
            return 0
        ahead = (layout.stage_of(chunk + direction) - layout.stage_of(chunk)) * direction % layout.pipeline
        return direction * (ahead if 2 * ahead <= layout.pipeline else ahead - layout.pipeline)

    def onward(self, chunk: int, direction: int) -> Message | None:
        """What a pass through this chunk sends that way, if the chunk there is on another stage."""
        if not (hop := self.hop(chunk, direction)):
            return None
        return self.send(hop, self.job.chunks[min(chunk, chunk + direction)][-1].layer.output_bytes)

    def buckets(self, passes: Iterable[Pass]) -> Iterator[Bucket]:
        """The gradients of backward passes, as they appear. Under FSDP each layer's travel alone."""
        if not self.job.gathers_every_pass:
            gradients = self.job.gradients
            limit = gradients.bucket_bytes / self.job.numerics.gradient_bytes
            return (
                bucket
                for one in passes
                for bucket in fill_buckets(
                    [one], math.inf if one.action.chunk and gradients.buckets_first_chunk_only else limit
                )
            )
        return (
            bucket
            for one in passes
            for index in range(len(one.layers))
            for bucket in layer_buckets(one, index)
        )

    def reduction(self, bucket: Bucket) -> Sequence[Message]:
        """What sums a bucket: over its shard group if there is one, and otherwise over all its replicas."""
        gradients, lower = self.job.gradients, self.gradient_collectives.lower
        if self.job.scatters:
            shards, size_bytes = (
                self.layout.shards(bucket.expert),
                gradients.codec.payload(bucket.tensors).summable,
            )
            op: Collective = "all_reduce" if gradients.all_reduces_shards else "reduce_scatter"
            leaving = (
                [self.host_copy(size_bytes / shards.size, outward=True)]
                if self.job.offloads_gradients
                else []
            )
            return [*lower(op, shards, size_bytes).messages, *leaving]
        groups, messages = self.layout.replicas(bucket.expert), list[Message]()
        for op, size_bytes in self.reduction_steps(bucket):
            if gradients.through_host:
                messages += self._through_hosts(op, size_bytes, groups)
            else:
                messages += lower(op, groups, size_bytes, gradients.algorithm).messages
        return messages

    def reduction_steps(self, bucket: Bucket) -> list[tuple[Collective, float]]:
        """The collectives that sum an unsharded bucket under the job's compression, with their bytes."""
        steps = self.job.gradients.codec.collectives(bucket.tensors, self.layout.replicas(bucket.expert).size)
        return [(op, size_bytes * bucket.share) for op, size_bytes in steps]

    def across_shard_groups(self, bucket: Bucket) -> Sequence[Message]:
        """What then sums a shard with its copies in the other shard groups."""
        shards, copies = self.layout.shards(bucket.expert), self.layout.shard_copies(bucket.expert)
        if copies.size == 1:
            return []
        shard_bytes = self.job.gradients.codec.payload(bucket.tensors).summable / shards.size
        return self.gradient_collectives.lower("all_reduce", copies, shard_bytes).messages

    def all_gather(self, tensors: Sequence[Parameter]) -> Sequence[Message]:
        """What brings whole copies of these sharded weights to each GPU."""
        messages: list[Message] = []
        for expert in (False, True):
            if own := [(tensor.size, tensor) for tensor in tensors if tensor.expert == expert]:
                numerics, groups = self.job.numerics, self.layout.shards(expert)
                if self.job.offload.weights:
                    stored_bytes = sum(size * numerics.stored_bytes(tensor) for size, tensor in own)
                    messages.append(self.host_copy(stored_bytes / groups.size, outward=False))
                size_bytes = sum(size * numerics.gathered_bytes(tensor) for size, tensor in own)
                messages += self.gradient_collectives.lower("all_gather", groups, size_bytes).messages
        return messages

    def host_copy(self, size_bytes: float, *, outward: bool) -> Message:
        """So many bytes from each GPU to its host, or back, for a whole stage at once."""
        return Message(self._pcie(outward), size_bytes)

    def offloading(self, owned: float) -> list[tuple[str, Message]]:
        """The named phases of an update that involves the host, where each GPU owns so many parameters."""
        job, numerics = self.job, self.job.numerics
        if not (job.update.host_bytes_per_s or job.offload.weights):
            return []
        weights = self.host_copy(owned * numerics.weight_bytes, outward=job.offload.weights)
        if not job.update.host_bytes_per_s:
            return [("weights to the host", weights)]
        is_there = job.offloads_gradients and numerics.gradient_bytes == numerics.update_bytes
        return [
            *[("gradients to the host", self.host_copy(owned * numerics.update_bytes, outward=True))]
            * (not is_there),
            ("optimizer", Message(self._host_optimizer, owned * job.update.fused_bytes_per_parameter)),
            *[("weights from the host", weights)] * (not job.offload.weights),
        ]

    def gathering(self, group_of: Ints, local_reduce: str, *, outward: bool) -> Channel:
        """Gradients to the host, summed on the way as `local_reduce` says; or weights back to every GPU."""
        fabric, tensor = self.fabric, self.job.layout.tensor
        summing = Link("the host's summing", None, self.job.gradients.transport.server_bytes_per_s)
        efficiency = self.job.gradients.copy_efficiency

        def among_replicas(gpus: range) -> Usage:
            copies = host_copies(fabric, gpus, outward=outward)
            if local_reduce == "gpu":  # each GPU sums a part, and only that part crosses to the host
                pairs = (fabric.node.copy(*pair, _DIRECT) for pair in itertools.permutations(gpus, 2))
                return total(
                    [(1 / len(gpus), copies), *((1 / len(gpus) / efficiency, usage) for usage in pairs)]
                )
            if local_reduce == "cpu" and outward:
                return copies | {summing: SUMMING_TRAFFIC * (len(gpus) - 1.0)}
            return copies

        def usage(gpus: range) -> Usage:
            return total(
                (1.0, among_replicas(gpus[first::tensor])) for first in range(min(tensor, len(gpus)))
            )

        return fabric.channel(
            "to the host" if outward else "from the host", group_of, per_node(fabric, group_of, usage)
        )

    @cached_property
    def _host_optimizer(self) -> Channel:
        cpus = Link("the host's optimizer", None, self.job.update.host_bytes_per_s or math.inf)
        placed = per_node(self.fabric, self.stage_of, lambda gpus: {cpus: float(len(gpus))})
        return self.fabric.channel("optimizer", self.stage_of, placed)

    def _make_pcie(self, outward: bool) -> Channel:
        usage = partial(host_copies, self.fabric, outward=outward)
        name = "copies to the host" if outward else "copies from the host"
        return self.fabric.channel(name, self.stage_of, per_node(self.fabric, self.stage_of, usage))

    def _pieces(self, layer: TimedPass) -> list[Piece]:
        """One direction of one layer: its work, each stretch with the collective that follows it."""
        pieces = []
        for seconds, exchange, beside_s in layer.work:
            message = None
            if exchange:
                groups = self.layout.groups(exchange.axis)
                (message,) = self.model_collectives.lower(exchange.op, groups, exchange.size_bytes).messages
            pieces.append(Piece(seconds, message, beside_s))
        return pieces

    def _send(self, hop: int, size_bytes: float) -> Message:
        """From each GPU to its like, so many stages on."""
        message = self.model_collectives.send(self.layout.lockstep, hop * self.layout.stage_gpus, size_bytes)
        return message._replace(latency_s=message.latency_s + self.job.send_overhead_s)

    def _through_hosts(self, op: Collective, size_bytes: float, groups: Groups) -> list[Message]:
        """Each node's CPUs sum its GPUs' gradients, and a ring of hosts does the rest."""
        inward, across, outward = self._host_channels(groups.stride)
        nodes = -(-self.job.layout.stage_gpus // self.job.cluster.node.gpus)
        transport = self.job.gradients.transport
        hops, message_s = bus_factor(op, nodes) * nodes, transport.message_s
        summing_s = size_bytes * summed_share(op, nodes) / transport.overheads.summing_bytes_per_s
        ring = Message(across, size_bytes * bus_factor(op, nodes), hops * message_s + summing_s, hops)
        # A GPU brings only its own part to a gather, and takes only its own part from an all-to-all.
        brought, taken = (
            size_bytes / groups.size if op == one else size_bytes for one in ("all_gather", "all_to_all")
        )
        return [Message(inward, brought, message_s), ring, Message(outward, taken, message_s)]

    def _make_host_channels(self, shards: int) -> tuple[Channel, Channel, Channel]:
        fabric, stage_of = self.fabric, self.stage_of
        hosts = hosts_of(fabric, stage_of, lambda gpus: min(len(gpus), shards))
        placed = host_ring(fabric, hosts, self.job.gradients.transport.access)
        across = fabric.channel("ring of hosts", stage_of, placed, remote=np.unique(stage_of))
        inward, outward = (self.gathering(stage_of, "cpu", outward=way) for way in (True, False))
        return inward, across, outward


def fill_buckets(passes: Iterable[Pass], limit: float) -> Iterator[Bucket]:
    """In the order in which gradients appear. A bucket closes at `limit` values, or when its pass ends."""
    for one in passes:
        held: dict[bool, list[Parameter]] = {False: [], True: []}  # experts have other replicas than the rest
        sizes, boundaries = dict.fromkeys(held, 0), dict.fromkeys(held, 0)
        for boundary, layer in enumerate(one.layers, 1):
            for tensor in reversed(layer.tensors):
                if tensor.trained:
                    kind = tensor.expert
                    held[kind].append(tensor)
                    sizes[kind], boundaries[kind] = sizes[kind] + tensor.size, boundary
                    if sizes[kind] >= limit:
                        yield Bucket(tuple(held[kind]), one, boundary)
                        held[kind], sizes[kind] = [], 0
        yield from (Bucket(tuple(held[kind]), one, boundaries[kind]) for kind in held if held[kind])


def layer_buckets(one: Pass, index: int) -> Iterator[Bucket]:
    """The gradients of one layer of a backward pass: the experts', and the others."""
    trained = [tensor for tensor in one.layers[index].tensors if tensor.trained]
    for expert in (False, True):
        if tensors := tuple(tensor for tensor in trained if tensor.expert == expert):
            yield Bucket(tensors, one, index + 1)
