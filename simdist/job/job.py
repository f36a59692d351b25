"""A job: everything that a simulation depends on, as physical quantities."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Literal, NamedTuple

import numpy as np

from simdist.cost.compression import Codec
from simdist.cost.transports import Transport
from simdist.engine.ops import Ints
from simdist.hardware.fabric import ClusterSpec
from simdist.hardware.gpus import Gpu
from simdist.hardware.groups import Groups
from simdist.job.layout import Layout
from simdist.models.capture import Segment
from simdist.models.capture_file import CapturedTransfer
from simdist.models.layer import Exchange, Layer, Parameter
from simdist.scenario.schema import Algorithm, Optimizer, Placement


class Work(NamedTuple):
    """Time on the device, and then perhaps a collective with `beside_s` more work during it."""

    seconds: float
    exchange: Exchange | None = None
    beside_s: float = 0.0


@dataclass(frozen=True, eq=False)
class TimedPass:
    """One direction of one layer."""

    work: tuple[Work, ...]
    launch_s: float

    @property
    def seconds(self) -> float:
        return sum(work.seconds + work.beside_s for work in self.work)

    def scaled(self, work: float, launch: float) -> "TimedPass":
        """With the device's and the host's times multiplied by these."""
        each = (Work(seconds * work, exchange, beside_s * work) for seconds, exchange, beside_s in self.work)
        return TimedPass(tuple(each), self.launch_s * launch)


@dataclass(frozen=True, eq=False)
class TimedLayer:
    """Where a schedule puts off the weight gradients, `backward` leaves them to `weights`."""

    layer: Layer
    tensors: tuple[Parameter, ...]  # those that this layer's GPU holds
    forward: TimedPass
    backward: TimedPass
    weights: TimedPass
    # The mean batch's tokens, over those of the longest, which its memory is for.
    usual_fill: float = field(default=1.0, kw_only=True)

    @cached_property
    def seconds(self) -> float:
        return self.forward.seconds + self.backward.seconds + self.weights.seconds

    @property
    def launch_s(self) -> float:
        return self.forward.launch_s + self.backward.launch_s + self.weights.launch_s

    def scaled(self, work: float, launch: float) -> "TimedLayer":
        """With each pass scaled."""
        forward, backward, weights = (
            one.scaled(work, launch) for one in (self.forward, self.backward, self.weights)
        )
        return replace(self, forward=forward, backward=backward, weights=weights)

    @cached_property
    def offloaded_bytes(self) -> float:
        """Of what it saves, all that could wait in host memory."""
        memory = self.layer.memory
        return memory.forward.net.get("activations", 0.0) + memory.after_forward.net.get("activations", 0.0)


@dataclass(frozen=True)
class Numerics:
    """The bytes of one value of each kind, and the optimizer that they are for."""

    optimizer: Optimizer
    value_bytes: int  # of an activation
    weight_bytes: int  # of a trained weight, as it is stored
    layer_bytes: int  # of one as it reaches its layer, and of the gradient that the layer makes
    gradient_bytes: int  # as gradients are summed and sent
    update_bytes: int  # as the optimizer works on weights and keeps its states
    has_master: bool  # the optimizer has its own copy of the weights
    narrows_frozen: (
        bool  # frozen weights rest in 32 bits, unless quantized, and are cast as they are gathered
    )
    is_fused: bool  # it makes one pass, with no temporary

    def stored_bytes(self, tensor: Parameter) -> float:
        """Of each of the tensor's values, at rest."""
        if tensor.trained:
            return self.weight_bytes
        gathered_bytes = self.gathered_bytes(tensor)
        return 4 if self.narrows_frozen and gathered_bytes == self.value_bytes else gathered_bytes

    def gathered_bytes(self, tensor: Parameter) -> float:
        """Of each of its values, on their way to the layer."""
        return self.layer_bytes if tensor.trained else tensor.frozen_bytes or self.value_bytes


class Offload(NamedTuple):
    """What waits in host memory, besides any optimizer."""

    weights: bool = False
    activations: bool = False


@dataclass(frozen=True)
class Servers:
    """Parameter servers, and how their workers keep in step."""

    count: int | None  # None: one beside the workers on each node
    colocated: bool
    replicas: int
    placement: Placement
    local_reduce: str
    backup_workers: int
    synchronous: bool
    staleness: int | None  # the bound, if there is one


# Where a step's gradients add up: in a buffer that is always ready, in the first micro-batch's own tensors,
# in shards that are made as they are needed, or nowhere, as each is used at once.
Sums = Literal["ready", "first", "shards", "none"]


@dataclass(frozen=True)
class Gradients:
    """How replicas are kept alike."""

    transport: Transport
    algorithm: Algorithm
    codec: Codec
    overhead_s: float  # of the host in each step, during which the GPU has nothing to do
    overlap: bool
    bucket_bytes: float
    buckets_first_chunk_only: bool  # each later chunk's gradients leave in one piece
    priority: bool
    every_pass: bool  # the all-reduce among replicas, or between shard groups, follows each micro-batch
    copy_efficiency: float  # of the plain copies by which a node's GPUs sum for its servers
    through_host: bool  # a node's gradients are summed by its CPUs
    zero_stage: int
    shards_weights: bool
    scatters_every_pass: bool  # so no whole gradients accumulate
    all_reduces_shards: bool  # buckets are summed whole on every GPU, which then keeps its slice
    by_tensor: bool  # weights are gathered tensor by tensor and in place, not as FSDP's units
    kept_parameters: float  # so many of the model's last stay gathered for the backward pass
    sums: Sums
    has_bucket_copies: bool  # gradients are copied into buckets that are there all through the step
    standing_bytes: float  # of a bucket that is always there
    passing_bytes: float  # of buckets that a backward pass allocates
    prefetch: int
    overlap_gather: bool
    period: int | None  # of local SGD
    block_momentum: bool
    servers: Servers | None

    @property
    def is_asynchronous(self) -> bool:
        return self.servers is not None and not self.servers.synchronous

    @property
    def is_bounded(self) -> bool:
        """Whether asynchronous workers are held within some steps of the slowest."""
        return self.servers is not None and self.servers.staleness is not None

    @property
    def drag(self) -> float:
        """On the computing that their collectives run beside."""
        return self.transport.drag if self.overlap else 0.0


@dataclass(frozen=True)
class Update:
    """The optimizer step, as memory traffic."""

    bytes_per_parameter: float
    fused_bytes_per_parameter: float  # on a server or an offloading host
    products_s_per_parameter: float  # beside that traffic
    launch_s: float
    launches_per_tensor: float
    host_bytes_per_s: float | None  # set when the step is offloaded
    in_backward: bool  # each tensor is updated as its gradient comes
    widens_gradients: bool  # it flattens the 16-bit gradients, and makes a 32-bit copy
    keeps_wide_gradients: bool  # or it has such a copy all through the step
    most_at_once: float  # parameters


@dataclass(frozen=True)
class Feed:
    """The input pipeline: what a loader supplies, and how its samples reach the GPUs."""

    samples_per_s: float | None
    sample_bytes: float
    prefetch: bool
    shared: bool
    rpc: Transport | None


@dataclass(frozen=True)
class Unevenness:
    """How GPUs, hosts and the network depart from their usual speed."""

    speeds: dict[int, float]  # by rank, where it is not 1
    jitter: float
    usual_spread: float  # of GPUs' speeds; jitter comes on top of this and the next
    usual_delay_s: float  # the mean of a process's chance delays in a step
    network_variation: float
    seed: int
    padded_pace: float = 1.0  # of the replica whose batches happen to be longest


class ReplayedTransfer(NamedTuple):
    facts: CapturedTransfer
    groups: Groups | None  # None for a copy
    after_segments: int


@dataclass(frozen=True)
class Replay:
    """A captured step, whose segments are the job's layers."""

    segments: tuple[Segment, ...]
    transfers: tuple[ReplayedTransfer, ...]
    reserved_bytes: int
    least_reserved_bytes: int
    trained_parameters: int

    def alone(self) -> "Replay":
        """With nothing to send, and nothing to wait for."""
        return replace(self, segments=tuple(one._replace(waits=()) for one in self.segments), transfers=())


@dataclass(frozen=True)
class Job:
    """A resolved scenario: frozen, and free of defaults and of a framework's name."""

    cluster: ClusterSpec
    gpu: Gpu
    stream_bytes_per_s: float  # what a memory-bound kernel reaches
    layout: Layout
    chunks: tuple[tuple[TimedLayer, ...], ...]  # in model order; the layout says which stage holds each
    numerics: Numerics
    model_transport: Transport
    overlap_sends: bool
    send_overhead_s: float
    gradients: Gradients
    update: Update
    offload: Offload
    recomputed_share: float  # of the layers that could be recomputed whole
    feed: Feed | None
    step_overhead_s: float
    gpus_per_process: int  # for which one process launches kernels
    reads_routing: bool  # the host waits to learn where tokens go, and so cannot launch passes ahead
    unevenness: Unevenness
    rated_nic_bytes_per_s: float
    replay: Replay | None = None

    @property
    def node_bytes_per_s(self) -> float:
        """What one node's gradients can leave at: its NICs' rate, or their transport's limit."""
        return self.cluster.node.network_bytes_per_s(self.gradients.transport.access)

    @property
    def syncs_every_pass(self) -> bool:
        """Whether gradients are summed after each micro-batch, and not only after the last."""
        gradients = self.gradients
        scatters = gradients.scatters_every_pass or (gradients.every_pass and not gradients.zero_stage > 1)
        return scatters and self.layout.pipeline == 1

    @property
    def gathers_every_pass(self) -> bool:
        """Whether weights are fetched layer by layer. Under a pipeline, FSDP keeps them for a step."""
        return (self.gradients.shards_weights or self.offload.weights) and self.layout.pipeline == 1

    @property
    def scatters(self) -> bool:
        """Whether gradients are reduce-scattered and weights gathered, be it from the host alone."""
        return bool(self.gradients.zero_stage) or self.gathers_every_pass

    @property
    def has_root_unit(self) -> bool:
        """FSDP gathers the first and the last layer as one unit, its root, and keeps it for a micro-batch."""
        return self.gathers_every_pass and not self.gradients.by_tensor and len(self.chunks[0]) > 1

    def stays_gathered(self, index: int) -> bool:
        """Whether this layer is still there for its backward pass, and need not be fetched again."""
        return index >= len(self.chunks[0]) - self._layers_kept_gathered or (self.has_root_unit and not index)

    @cached_property
    def _layers_kept_gathered(self) -> int:
        sizes = accumulate(sum(one.size for one in layer.tensors) for layer in reversed(self.chunks[0]))
        return max(sum(1 for _ in takewhile(lambda size: size <= self.gradients.kept_parameters, sizes)), 1)

    @property
    def offloads_gradients(self) -> bool:
        """Whether each bucket leaves for an offloaded optimizer as soon as it is summed."""
        return (
            bool(self.update.host_bytes_per_s)
            and self.gradients.scatters_every_pass
            and self.layout.pipeline == 1
        )

    @property
    def layers(self) -> list[TimedLayer]:
        return [layer for chunk in self.chunks for layer in chunk]

    def in_passes(self, micro_batches: int) -> "Job":
        """With so many micro-batches in a step, and all else as it is."""
        return replace(self, layout=replace(self.layout, micro_batches=micro_batches))

    def optimizer_shards(self, expert: bool) -> int:
        """The GPUs that divide the updating of one copy of those parameters."""
        return self.layout.shards(expert).size if self.gradients.zero_stage else 1

    def updated_parameters(self, layers: Iterable[TimedLayer]) -> float:
        """How many of these layers' parameters each GPU's optimizer updates."""
        shards = {expert: self.optimizer_shards(expert) for expert in (False, True)}
        return sum(one.size / shards[one.expert] for layer in layers for one in layer.tensors if one.trained)

    def update_s(self, parameters: float) -> float:
        """What a GPU takes to update so many."""
        update = self.update
        return parameters * (
            update.bytes_per_parameter / self.stream_bytes_per_s + update.products_s_per_parameter
        )

    def reducer_s(self, stage: int) -> float:
        """A step's cost of having replicas at all: bookkeeping, and DDP's copies to its buckets and back."""
        if self.replay:  # it has its own copies
            return self.gradients.overhead_s
        layers = self.stage_layers(stage) if self.gradients.has_bucket_copies else ()
        copied = sum(one.size for layer in layers for one in layer.tensors if one.trained)
        return self.gradients.overhead_s + 4 * copied * self.numerics.gradient_bytes / self.stream_bytes_per_s

    def stage_layers(self, stage: int) -> list[TimedLayer]:
        """Those of all the chunks that a stage holds."""
        return [layer for chunk in self.layout.chunks_of(stage) for layer in self.chunks[chunk]]


def worker_of(job: Job) -> Ints:
    """Each rank's worker: a node's part of a stage if that sums its own gradients, and else a replica's."""
    layout, node_gpus, servers = job.layout, job.cluster.node.gpus, job.gradients.servers
    rank = np.arange(layout.gpus)
    if not servers or servers.local_reduce == "none" or node_gpus % layout.lockstep:
        return rank // layout.lockstep
    starts_worker = (rank % node_gpus == 0) | (rank % layout.stage_gpus == 0)
    return np.asarray(np.cumsum(starts_worker) - 1)


def workers_per_stage(job: Job) -> int:
    """How many workers, as `worker_of` counts them, push one stage's gradients."""
    return int(worker_of(job)[job.layout.stage_gpus - 1]) + 1
