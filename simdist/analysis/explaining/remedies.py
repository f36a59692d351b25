"""What a practitioner would try against each cause of lost time. Only simulation says whether it helps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from simdist.analysis.explaining.case import Case, Changes
from simdist.analysis.explaining.parts import ranks_in_words
from simdist.job.software import NEWEST_YEAR, usual_attention
from simdist.scenario.units import format_rate

# A setting is free; the others cost money, or may change what the training converges to.
Price = Literal["setting", "hardware", "mathematics"]

NOTABLE_SHARE = 0.02  # of the step; a smaller loss is not worth a remedy
USUAL_BUCKET = "25 MiB"
_SMALL_BUCKET_BYTES, _LARGE_BUCKET_BYTES = 2**20, 100e6
_NIC_GBPS = (10, 25, 100, 200, 400, 800, 1600)
_ACCUMULATION = 4


@dataclass(frozen=True)
class Remedy:
    action: str
    changes: Changes
    price: Price = "setting"


Remedies = Iterator[Remedy]


def remedies_for(case: Case) -> list[Remedy]:
    """Those that aim at a notable part of the step, and those that undo a known mistake."""
    prediction = case.prediction
    notable = {cause for cause, s in prediction.breakdown_s.items() if s > NOTABLE_SHARE * prediction.step_s}
    found = [*_mistakes(case)]
    for causes, remedies in _BY_CAUSE:
        if notable.intersection(causes.split()):
            found += remedies(case)
    return list({remedy.action: remedy for remedy in found}.values())


def batches(micro_batch: int, accumulation: int) -> Changes:
    keys = {"micro_batch": micro_batch, "accumulation": accumulation, "global_batch": None}
    return {f"training.{key}": value for key, value in keys.items()}


def relaid(case: Case, changes: Changes) -> Changes:
    """Other GPUs or degrees, with the same global batch, and the same micro-batch if that still divides."""
    job, framework = case.resolved.job, case.filled.software.framework
    layout = job.layout
    gpus = changes.get("cluster.nodes", job.cluster.nodes) * changes.get(
        "cluster.gpus_per_node", job.cluster.node.gpus
    )
    degrees = (
        changes.get(f"parallel.{axis}", getattr(layout, axis)) for axis in ("tensor", "context", "pipeline")
    )
    each = layout.global_batch * math.prod(degrees) // gpus
    batch = {
        "micro_batch": math.gcd(layout.micro_batch, each),
        "global_batch": layout.global_batch,
        "accumulation": None,
    }
    return {
        **changes,
        **{f"training.{key}": value for key, value in batch.items()},
        "software.framework": framework,
    }


def _mistakes(case: Case) -> Remedies:
    """One of these can hide behind another, so each is tried even if it costs nothing now."""
    scenario, job = case.filled, case.job
    cluster, feed = scenario.cluster, job.feed
    if feed and feed.shared and feed.samples_per_s and cluster.nodes > 1:
        yield Remedy("Give each node an input pipeline of its own", {"input.shared": False})
    if feed and feed.rpc:
        yield Remedy("Read samples on the workers, and feed none by RPC", {"input.feed": "local"})
    if feed and not feed.prefetch:
        yield Remedy("Prefetch the next batch", {"input.prefetch": True})
    if job.gpus_per_process > 1:
        action = "Run one process for each GPU"
        if scenario.software.launcher == "per-job":
            action = "Drop the in-graph master, and run one process for each GPU"
        nccl = {"sync.transport": "nccl"} if scenario.sync.transport == "copy" else {}
        yield Remedy(action + ", with NCCL" * bool(nccl), {"software.launcher": "per-gpu", **nccl})
    if shared := [rank for rank in cluster.shared_gpus if rank < job.layout.gpus]:
        yield Remedy(f"Move the other job off {ranks_in_words(set(shared))}", {"cluster.shared_gpus": None})
    if slow := [rank for rank in cluster.slow_gpus if rank < job.layout.gpus]:
        yield Remedy(f"Repair or replace {ranks_in_words(slow)}", {"cluster.slow_gpus": None}, "hardware")


def _input(case: Case) -> Remedies:
    given, cluster = case.filled.input, case.job.cluster
    if not given.samples_per_s:
        return
    each_per_s = case.alone.changed({"input": None}).prediction.samples_per_s
    enough = math.ceil(each_per_s * (cluster.gpus if given.shared else cluster.node.gpus))
    if enough > given.samples_per_s:
        yield Remedy("Speed up the loader until it keeps up", {"input.samples_per_s": enough})


def _host(case: Case) -> Remedies:
    software = case.filled.software
    if software.framework in ("pytorch", "tensorflow2") and not software.compiled:
        yield Remedy("Compile the model", {"software.compiled": True})


def _larger_batches(case: Case) -> Remedies:
    size, passes = case.job.layout.micro_batch, case.job.layout.micro_batches
    if passes % 2 == 0:
        yield Remedy(f"Run half as many micro-batches, of {2 * size}", batches(2 * size, passes // 2))
    else:
        yield Remedy(f"Double the batch, to {2 * size} a replica", batches(2 * size, passes), "mathematics")


def _compute(case: Case) -> Remedies:
    scenario, gpu = case.filled, case.job.gpu
    training, is_measured = scenario.training, bool(scenario.model.profile or scenario.model.parameters)
    if is_measured:  # nothing is known of how its kernels would change
        return
    if training.precision in ("fp32", "tf32") and (narrow := mixed_precision(case)):
        yield Remedy(f"Train in mixed precision ({narrow})", {"training.precision": narrow}, "mathematics")
    elif (
        scenario.software.attention == "standard"
        and (fused := usual_attention(gpu, NEWEST_YEAR)) != "standard"
    ):
        yield Remedy("Use FlashAttention", {"software.attention": fused})
    for less in {"full": ("selective", "none"), "selective": ("none",)}.get(training.recompute, ()):
        yield Remedy(
            f"Recompute {'nothing' if less == 'none' else 'selectively'}", {"training.recompute": less}
        )


def mixed_precision(case: Case) -> str | None:
    gpu = case.resolved.job.gpu
    if not gpu.fp16_flops or gpu.generation == "pascal":
        return None
    return "fp16" if gpu.generation in ("volta", "turing") else "bf16"


def _optimizer(case: Case) -> Remedies:
    scenario = case.filled
    if scenario.training.offload:
        yield Remedy("Keep the optimizer on the GPUs", {"training.offload": False})
    elif scenario.sync.sharding == "none" and case.job.layout.data > 1:
        yield Remedy("Shard the optimizer (ZeRO-1)", {"sync.sharding": "zero1"})


def _all_reduce(case: Case) -> Remedies:
    scenario, layout = case.filled, case.job.layout
    sync = scenario.sync
    if sync.kind != "allreduce":
        return
    if sync.transport not in ("nccl", "copy") and not case.job.gpu.is_cpu:
        yield Remedy("Reduce with NCCL", {"sync.transport": "nccl", "sync.local_reduce": None})
    if sync.algorithm != "auto":
        yield Remedy("Let the library choose the algorithm", {"sync.algorithm": None})
    if sync.every_pass:
        yield Remedy("Synchronise only after the last micro-batch", {"sync.every_pass": False})
    in_node = (scenario.cluster.gpus_per_node or 1) // layout.lockstep
    if sync.sharding != "none" and 1 < in_node < layout.shard_group:
        yield Remedy("Shard inside each node only (HSDP)", {"sync.shard_group": in_node})
    if sync.sharding in ("zero2", "zero3"):
        yield Remedy("Shard only the optimizer (ZeRO-1)", {"sync.sharding": "zero1", "sync.prefetch": None})


def _servers(case: Case) -> Remedies:
    scenario, servers = case.filled, case.job.gradients.servers
    sync, nodes = scenario.sync, scenario.cluster.nodes
    if sync.kind != "ps":
        return
    yield Remedy("Use all-reduce in place of servers", {"sync": None})
    if not servers:
        return
    if servers.count and servers.count < nodes:
        sharded = {"sync.servers": nodes, "sync.placement": "split"}
        yield Remedy(
            f"Shard the weights over {nodes} servers", sharded, "setting" if sync.colocated else "hardware"
        )
        if sync.server_replicas == 1 and nodes >= 4:
            yield Remedy(
                "Replicate the servers twice",
                {"sync.server_replicas": 2},
                "setting" if sync.colocated else "hardware",
            )
    if sync.placement != "split" and (servers.count or nodes) > 1:
        yield Remedy("Split each tensor among all servers", {"sync.placement": "split"})
    if sync.transport != "rdma" and scenario.cluster.network.kind != "ethernet":
        yield Remedy("Talk to the servers over RDMA", {"sync.transport": "rdma"})


def _gradients(case: Case) -> Remedies:
    scenario, job = case.filled, case.job
    sync, layout = scenario.sync, job.layout
    if sync.overlap is False:
        yield Remedy("Overlap gradient traffic with the backward pass", {"sync.overlap": True})
    if sync.bucket is not None and not _SMALL_BUCKET_BYTES <= sync.bucket <= _LARGE_BUCKET_BYTES:
        yield Remedy(f"Send gradients in buckets of {USUAL_BUCKET}", {"sync.bucket": USUAL_BUCKET})
    if sync.local_reduce in ("cpu", "none") and sync.mode == "sync" and job.cluster.node.gpus > 1:
        yield Remedy("Sum each node's gradients on its GPUs", {"sync.local_reduce": "gpu"})
    if sync.compression.kind == "none" and job.numerics.gradient_bytes > 2:
        yield Remedy("Send gradients in 16 bits", {"sync.compression": "fp16"}, "mathematics")
    if sync.compression.kind in ("none", "fp16") and sync.sharding == "none" and job.cluster.nodes > 1:
        yield Remedy("Compress gradients to 1 bit", {"sync.compression": "1bit"}, "mathematics")
    if sync.kind == "allreduce" and sync.sharding == "none" and job.cluster.nodes > 1:
        local = {"sync.kind": "local-sgd", "sync.block_momentum": True}
        yield Remedy("Average only now and then, with block momentum", local, "mathematics")
    more = batches(layout.micro_batch, _ACCUMULATION * layout.micro_batches)
    yield Remedy(f"Accumulate a batch {_ACCUMULATION} times as large", more, "mathematics")


def _network(case: Case) -> Remedies:
    cluster, sync = case.job.cluster, case.filled.sync
    network = case.filled.cluster.network
    if cluster.nodes + cluster.server_nodes == 1 or not network.bandwidth:
        return
    if faster := next((rate for rate in _NIC_GBPS if rate * 1e9 / 8 >= 2 * network.bandwidth), None):
        yield Remedy(
            f"Use {faster} Gb/s network cards", case.on_network(bandwidth=f"{faster} Gb/s"), "hardware"
        )
    if network.kind == "ethernet":
        rdma = {"sync.transport": "rdma"} if sync.transport in ("grpc", "zmq") else {}
        rate = format_rate(network.bandwidth, bits=True)
        changes = case.on_network(kind="roce", mtu=None) | rdma
        yield Remedy(f"Use RDMA (RoCE) in place of TCP, still at {rate}", changes, "hardware")
    if cluster.has_thin_spine:
        yield Remedy(
            "Use a spine that is not oversubscribed", {"cluster.network.oversubscription": 1}, "hardware"
        )
    if network.variation or network.other_traffic:
        quiet = {"cluster.network.variation": None, "cluster.network.other_traffic": None}
        yield Remedy("Get a network without other users' traffic", quiet, "hardware")


def _interconnect(case: Case) -> Remedies:
    inside = case.filled.cluster.interconnect
    if case.job.cluster.node.gpus > 1 and not inside.p2p:
        yield Remedy("Enable peer-to-peer copies", {"cluster.interconnect.p2p": True}, "hardware")
    if inside.lanes != 16:
        yield Remedy("Give each GPU 16 PCIe lanes", {"cluster.interconnect.lanes": 16}, "hardware")


def _fewer_gpus(case: Case) -> Remedies:
    cluster, tensor = case.job.cluster, case.job.layout.tensor
    if cluster.nodes > 1:
        yield Remedy("Use one node only", relaid(case, {"cluster.nodes": 1}))
    for parts in (2, 4, 8):
        if tensor >= parts * cluster.node.gpus and cluster.nodes % parts == tensor % parts == 0:
            fewer = {"cluster.nodes": cluster.nodes // parts, "parallel.tensor": tensor // parts}
            yield Remedy(
                f"Split layers over only {tensor // parts} GPUs, and free the rest", relaid(case, fewer)
            )


def _model_traffic(case: Case) -> Remedies:
    parallel, tensor = case.filled.parallel, case.job.layout.tensor
    if tensor > 1 and not parallel.tensor_overlap:
        yield Remedy(
            "Overlap tensor-parallel traffic", {"parallel.tensor_overlap": True, "parallel.sequence": None}
        )
    if tensor % 2 == 0:
        less = min(tensor // 2, max(case.job.cluster.node.gpus, 2))
        yield Remedy(f"Split layers {less} ways, with more replicas", relaid(case, {"parallel.tensor": less}))
        deeper = {"parallel.tensor": less, "parallel.pipeline": parallel.pipeline * tensor // less}
        yield Remedy(f"Split layers {less} ways, with a deeper pipeline", relaid(case, deeper))
    for axis in ("context", "expert"):
        if (degree := getattr(parallel, axis)) % 2 == 0:
            yield Remedy(f"Halve {axis} parallelism", relaid(case, {f"parallel.{axis}": degree // 2}))


def _bubble(case: Case) -> Remedies:
    layout = case.job.layout
    size, passes, virtual = layout.micro_batch, layout.micro_batches, 2 * layout.virtual_stages
    interleaved = {"parallel.schedule": "interleaved", "parallel.virtual_stages": virtual}
    yield Remedy(f"Interleave {virtual} chunks on each stage", interleaved)
    if not layout.defers_weight_gradients:
        deferring = {"parallel.schedule": "zero-bubble-1p", "parallel.virtual_stages": None}
        yield Remedy("Use a zero-bubble schedule", deferring)
    if size % 2 == 0:
        yield Remedy(f"Run twice as many micro-batches, of {size // 2}", batches(size // 2, 2 * passes))
    if layout.pipeline % 2 == 0:
        yield Remedy("Halve the pipeline's depth", relaid(case, {"parallel.pipeline": layout.pipeline // 2}))
    yield Remedy("Double the number of micro-batches", batches(size, 2 * passes), "mathematics")


def _stragglers(case: Case) -> Remedies:
    servers, uneven = case.job.gradients.servers, case.job.unevenness
    if servers and servers.synchronous and (uneven.speeds or uneven.jitter):
        yield Remedy(
            "Do not wait for the slowest worker",
            {"sync.backup_workers": servers.backup_workers + 1},
            "mathematics",
        )


_BY_CAUSE: tuple[tuple[str, Callable[[Case], Remedies]], ...] = (
    ("input", _input),
    ("host", _host),
    ("host optimizer", _larger_batches),
    ("compute", _compute),
    ("optimizer", _optimizer),
    ("gradient_sync", _all_reduce),
    ("gradient_sync", _servers),
    ("gradient_sync", _gradients),
    ("gradient_sync model_traffic", _network),
    ("gradient_sync model_traffic", _interconnect),
    ("gradient_sync model_traffic", _fewer_gpus),
    ("model_traffic", _model_traffic),
    ("bubble", _bubble),
    ("straggler", _stragglers),
)
