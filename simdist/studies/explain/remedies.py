"""What a practitioner would try against each cause of lost time. Only simulation says whether it helps."""

import math
from collections.abc import Callable

from simdist.formatting import format_number, format_rate, ranks_in_words
from simdist.job.frameworks import NEWEST_YEAR, usual_attention
from simdist.job.pipeline_schedules import INTERLEAVED, ZERO_BUBBLE
from simdist.prediction.baselines.factors import ENDLESS_SAMPLES_PER_S, shared_ranks
from simdist.scenario.schema import Sharding, is_32_bit, is_narrow, zero_stage_of
from simdist.studies.explain.case import Case, Kind, Remedies, Remedy, batches, rebatched, relaid
from simdist.studies.explain.memory_remedies import FUSED_KERNELS, FUSED_LOSS, FUSED_OPTIMIZER

USUAL_BUCKET = "25 MiB"
_SMALL_BUCKET_BYTES, _LARGE_BUCKET_BYTES = 2**20, 100e6
_NIC_GBPS = (10, 25, 100, 200, 400, 800, 1600)
_SLOWEST_INFINIBAND_GBPS, _JUMBO_MTU = 100, 9000
_ACCUMULATION, _AMPLE_PREFETCH = 4, 2
_LESS_SHARDING: dict[Sharding, str] = {
    "zero2": "Keep the weights whole (ZeRO-2)",
    "zero1": "Shard only the optimizer (ZeRO-1)",
    "none": "Shard nothing",
}
_SERVER_KEYS = (
    "kind",
    "transport",
    "bucket",
    "servers",
    "colocated",
    "server_replicas",
    "placement",
    "local_reduce",
    "mode",
    "staleness",
    "backup_workers",
)

NOTABLE_SHARE = 0.02  # of the step; a smaller loss is not worth a remedy


def _gradients(case: Case) -> Remedies:
    sync = case.filled.sync
    yield from _servers(case) if sync.kind == "ps" else _all_reduce(case) if sync.kind == "allreduce" else ()
    yield from _fewer_messages(case)
    yield from _fewer_bytes(case)


def _model_traffic(case: Case) -> Remedies:
    parallel, tensor = case.filled.parallel, case.job.layout.tensor
    if tensor > 1 and not parallel.tensor_overlap:
        yield Remedy(
            "Overlap tensor-parallel traffic", {"parallel.tensor_overlap": True, "parallel.sequence": None}
        )
    if tensor > 1 and not parallel.sequence:
        yield Remedy("Turn sequence parallelism on", {"parallel.sequence": True})
    if tensor % 2 == 0:
        less = min(tensor // 2, max(case.job.cluster.node.gpus, 2))
        lower = f"Lower tensor parallelism to {less}"
        yield Remedy(f"{lower}, with more replicas", relaid(case, {"parallel.tensor": less}))
        deeper = {"parallel.tensor": less, "parallel.pipeline": parallel.pipeline * tensor // less}
        yield Remedy(f"{lower}, with a deeper pipeline", relaid(case, deeper))
    if case.filled.software.expert_dispatch == "alltoall" and case.job.cluster.has_network:
        yield Remedy("Send each token to a node only once (DeepEP)", {"software.expert_dispatch": "deepep"})
    if parallel.expert > 1 and case.filled.software.framework == "megatron" and not parallel.expert_overlap:
        yield Remedy(
            "Overlap the experts' traffic with another micro-batch", {"parallel.expert_overlap": True}
        )
    for axis in ("context", "expert"):
        if (degree := getattr(parallel, axis)) % 2 == 0:
            yield Remedy(f"Halve {axis} parallelism", relaid(case, {f"parallel.{axis}": degree // 2}))


def _all_reduce(case: Case) -> Remedies:
    sync = case.filled.sync
    if sync.transport not in ("nccl", "copy") and not case.job.gpu.is_cpu:
        yield Remedy("Reduce with NCCL", {"sync.transport": "nccl", "sync.local_reduce": None})
    for transport in dict.fromkeys(run.resolved.scenario.sync.transport for run in case.fit.runs):
        if transport not in (sync.transport, "nccl"):
            yield Remedy(f"Reduce with {transport}, as a timed run did", {"sync.transport": transport})
    if sync.algorithm != "auto":
        yield Remedy("Let the library choose the algorithm", {"sync.algorithm": None})
    if sync.every_pass:
        between = " between shard groups" * (case.job.layout.shard_group < case.job.layout.data)
        yield Remedy(f"Synchronise{between} only after the last micro-batch", {"sync.every_pass": False})


def _sharding(case: Case) -> Remedies:
    sync, layout = case.filled.sync, case.job.layout
    in_node = case.job.cluster.node.gpus // layout.lockstep
    if sync.sharding != "none" and 1 < in_node < layout.shard_group:
        yield Remedy("Shard inside each node only (HSDP)", {"sync.shard_group": in_node})
    if sync.sharding == "zero3" and sync.prefetch is not None and sync.prefetch < _AMPLE_PREFETCH:
        yield Remedy(f"Gather {_AMPLE_PREFETCH} layers ahead", {"sync.prefetch": _AMPLE_PREFETCH})
    if case.job.gradients.scatters_every_pass and layout.micro_batches > 1 and layout.pipeline == 1:
        whole = {"sync.keep_gradients": True, "sync.every_pass": None}
        yield Remedy("Keep whole gradients until the last micro-batch (no_sync)", whole)
    if (
        sync.sharding == "zero3"
        and case.job.gradients.by_tensor
        and case.filled.software.model_code == "transformers"
    ):
        yield Remedy(
            "Shard with FSDP in place of ZeRO-3", {"software.framework": "pytorch", "sync.bucket": None}
        )
    for less, action in _LESS_SHARDING.items():
        if zero_stage_of(less) < zero_stage_of(sync.sharding):
            ungrouped = {"sync.shard_group": None} if less == "none" else {}
            yield Remedy(action, {"sync.sharding": less, "sync.prefetch": None, **ungrouped})


def _servers(case: Case) -> Remedies:
    sync, servers, nodes = case.filled.sync, case.job.gradients.servers, case.job.cluster.nodes
    unset = {f"sync.{key}": None for key in _SERVER_KEYS}
    if sync.mode == "sync" and not sync.backup_workers:
        yield Remedy("Use all-reduce in place of servers", unset)
    else:
        yield Remedy("Use all-reduce in place of servers, and wait for every worker", unset, "mathematics")
    if not servers:
        return
    if servers.count and servers.count < nodes:
        kind: Kind = "setting" if sync.colocated else "hardware"
        yield Remedy(
            f"Shard the weights over {nodes} servers",
            {"sync.servers": nodes, "sync.placement": "split"},
            kind,
        )
        if sync.server_replicas == 1 and nodes >= 4:
            yield Remedy("Replicate the servers twice", {"sync.server_replicas": 2}, kind)
    if sync.placement != "split" and (servers.count or nodes) > 1:
        yield Remedy("Split each tensor among all servers", {"sync.placement": "split"})
    if sync.transport != "rdma" and case.filled.cluster.network.kind != "ethernet":
        yield Remedy("Talk to the servers over RDMA", {"sync.transport": "rdma"})


def _fewer_messages(case: Case) -> Remedies:
    sync, job = case.filled.sync, case.job
    if sync.overlap is False:
        yield Remedy("Overlap gradient traffic with the backward pass", {"sync.overlap": True})
    elif not sync.priority and sync.mode == "sync":
        yield Remedy(
            "Send the first layers' gradients first, to overlap with the next step", {"sync.priority": True}
        )
    if sync.bucket is not None and not _SMALL_BUCKET_BYTES <= sync.bucket <= _LARGE_BUCKET_BYTES:
        yield Remedy(f"Send gradients in buckets of {USUAL_BUCKET}", {"sync.bucket": USUAL_BUCKET})
    if sync.local_reduce in ("cpu", "none") and sync.mode == "sync" and job.cluster.node.gpus > 1:
        yield Remedy("Sum each node's gradients on its GPUs", {"sync.local_reduce": "gpu"})
    more = batches(job.layout.micro_batch, _ACCUMULATION * job.layout.micro_batches)
    yield Remedy(f"Accumulate a batch {_ACCUMULATION} times as large", more, "mathematics")


def _fewer_bytes(case: Case) -> Remedies:
    sync, job = case.filled.sync, case.job
    if sync.compression.kind == "none" and job.numerics.gradient_bytes > 2:
        yield Remedy("Send gradients in 16 bits", {"sync.compression": "fp16"}, "mathematics")
    if sync.sharding != "none" or job.cluster.nodes == 1:
        return
    if sync.compression.kind in ("none", "fp16"):
        yield Remedy("Compress gradients to 1 bit", {"sync.compression": "1bit"}, "mathematics")
    if sync.kind == "allreduce":
        if sync.compression.kind in ("none", "fp16"):
            yield Remedy("Compress gradients with PowerSGD", {"sync.compression": "powersgd"}, "mathematics")
        local = {"sync.kind": "local-sgd", "sync.block_momentum": True}
        yield Remedy("Average only every few steps (local SGD with block momentum)", local, "mathematics")


def _links(case: Case) -> Remedies:
    cluster = case.job.cluster
    if cluster.has_network:
        yield from _network(case)
        yield from _fewer_gpus(case)
    if cluster.node.gpus > 1 and case.scenario.cluster.interconnect.p2p is False:
        yield Remedy("Enable peer-to-peer copies", {"cluster.interconnect.p2p": True}, "hardware")


def _host_links(case: Case) -> Remedies:
    if case.filled.cluster.interconnect.lanes != 16:
        yield Remedy("Give each GPU 16 PCIe lanes", {"cluster.interconnect.lanes": 16}, "hardware")


def _network(case: Case) -> Remedies:
    network = case.filled.cluster.network
    assert network.bandwidth
    faster = next((rate for rate in _NIC_GBPS if rate * 1e9 / 8 >= 2 * network.bandwidth), None)
    if faster:
        each = f", {network.nics} in each node" * (network.nics != 1)
        yield Remedy(
            f"Use {faster} Gb/s network cards{each}", case.on_network(bandwidth=f"{faster} Gb/s"), "hardware"
        )
    if network.kind == "ethernet":
        if (network.mtu or 0) < _JUMBO_MTU:
            yield Remedy("Use jumbo frames, if every switch allows them", {"cluster.network.mtu": _JUMBO_MTU})
        rdma = {"sync.transport": "rdma"} if case.filled.sync.transport in ("grpc", "zmq", "gloo") else {}
        action = f"Use RDMA (RoCE) in place of TCP, still at {format_rate(network.bandwidth, bits=True)}"
        yield Remedy(action, case.on_network(kind="roce", mtu=None) | rdma, "hardware")
        rate = f"{max(faster or 0, _SLOWEST_INFINIBAND_GBPS)} Gb/s"
        yield Remedy(
            f"Use {rate} InfiniBand",
            case.on_network(kind="infiniband", bandwidth=rate, mtu=None) | rdma,
            "hardware",
        )
    if case.job.cluster.has_thin_spine:
        yield Remedy(
            "Use a spine that is not oversubscribed", {"cluster.network.oversubscription": 1}, "hardware"
        )
    if network.variation or network.other_traffic:
        quiet = {"cluster.network.variation": None, "cluster.network.other_traffic": None}
        yield Remedy("Get a network without other users' traffic", quiet, "hardware")


def _fewer_gpus(case: Case) -> Remedies:
    cluster, tensor = case.job.cluster, case.job.layout.tensor
    if cluster.nodes > 1:
        yield Remedy("Use one node only, and accumulate the same batch", relaid(case, {"cluster.nodes": 1}))
    for parts in (2, 4, 8):
        if tensor >= parts * cluster.node.gpus and cluster.nodes % parts == tensor % parts == 0:
            fewer = {"cluster.nodes": cluster.nodes // parts, "parallel.tensor": tensor // parts}
            yield Remedy(
                f"Lower tensor parallelism to {tensor // parts}, and free the other machines",
                relaid(case, fewer),
            )


def remedies_for(case: Case) -> list[Remedy]:
    """Those that could shorten a notable part of the step, and those that undo a known mistake."""
    remedies, prediction = [*_mistakes(case)], case.prediction
    for aimed, causes in _CAUSES_WITHIN_REACH.items():
        if sum(prediction.breakdown_s[cause] for cause in causes) > NOTABLE_SHARE * prediction.step_s:
            remedies += aimed(case)
    return list({remedy.action: remedy for remedy in remedies}.values())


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
    shared, slow = shared_ranks(case.resolved), [rank for rank in cluster.slow_gpus if rank < job.layout.gpus]
    if shared:
        yield Remedy(f"Move the other job off {ranks_in_words(shared)}", {"cluster.shared_gpus": None})
    if slow:
        yield Remedy(f"Repair or replace {ranks_in_words(slow)}", {"cluster.slow_gpus": None}, "hardware")
    if shared and slow:
        both = {"cluster.shared_gpus": None, "cluster.slow_gpus": None}
        yield Remedy(f"Move the other job, and also repair {ranks_in_words(slow)}", both, "hardware")


def _input(case: Case) -> Remedies:
    feed, cluster = case.job.feed, case.job.cluster
    if not (feed and feed.samples_per_s):
        return
    never_short = case.changed({"input.samples_per_s": ENDLESS_SAMPLES_PER_S, "input.prefetch": True})
    enough = math.ceil(never_short.ideal_samples_per_s * (cluster.gpus if feed.shared else cluster.node.gpus))
    if enough > feed.samples_per_s:
        action = f"Load {format_number(enough)} samples/s, with more workers, faster storage or less decoding"
        shared = {"input.shared": True} if feed.shared else {}
        yield Remedy(action, {"input.samples_per_s": enough, **shared}, "hardware")


def _compiling(case: Case) -> Remedies:
    software, training = case.filled.software, case.filled.training
    if not (software.compiled or _is_opaque(case) or case.job.layout.schedule.splits_backward):
        yield Remedy("Compile the model", {"software.compiled": True})
    if software.framework == "megatron" and not (software.cuda_graphs or training.lengths):
        yield Remedy("Replay the step as CUDA graphs", {"software.cuda_graphs": True})
    if software.model_code == "transformers":
        yield from (FUSED_KERNELS, FUSED_LOSS)
        if any(tensor.pieces > 1 for layer in set(case.job.layers) for tensor in layer.tensors):
            yield Remedy(
                "Move to transformers 5, which runs all experts at once", {"software.year": NEWEST_YEAR}
            )
    if training.lora_rank and case.job.numerics.layer_bytes > case.job.numerics.value_bytes:
        yield Remedy("Run the adapters under autocast", {"training.autocast": True}, "mathematics")


def _packing(case: Case) -> Remedies:
    if case.resolved.lengths and not case.filled.training.packing:
        yield Remedy("Pack the samples into full rows", {"training.packing": True}, "mathematics")


def _savings_undone(case: Case) -> Remedies:
    """What saves memory at a price in time. A fix is offered only where the job still fits."""
    training = case.filled.training
    if training.offload and not training.offload_weights:
        yield Remedy("Keep the optimizer on the GPUs", {"training.offload": False})
    if training.offload_weights:
        both = {"training.offload": False, "training.offload_weights": False}
        yield Remedy(f"Keep the weights{' and the optimizer' * training.offload} on the GPUs", both)
    if training.offload_activations:
        yield Remedy("Keep the activations on the GPUs", {"training.offload_activations": False})
    if training.recompute_layers:
        yield Remedy("Recompute no whole layer", {"training.recompute_layers": None})
    if training.quantized:
        unquantized = {"training.base_weights": None, "training.kbit_upcast": None}
        yield Remedy("Keep the frozen weights in 16 bits", unquantized, "mathematics")


def _is_opaque(case: Case) -> bool:
    """Whether nothing is known of how its kernels would change."""
    return bool(case.filled.model.parameters) or not case.resolved.flops_per_sample


def _larger_batches(case: Case) -> Remedies:
    size, passes = case.job.layout.micro_batch, case.job.layout.micro_batches
    if passes == 1:
        yield Remedy(f"Double the batch, to {2 * size} a replica", batches(2 * size, 1), "mathematics")
    if passes % 2 == 0:
        yield rebatched(case, 2 * size)
    larger = (rebatched(case, size * merged) for merged in range(passes, 2, -1) if passes % merged == 0)
    if largest := next(
        (one for one in larger if (tried := case.if_possible(one.changes)) and not tried.is_too_large), None
    ):
        yield largest


def _compute(case: Case) -> Remedies:
    scenario, gpu = case.filled, case.job.gpu
    training = scenario.training
    if _is_opaque(case):
        return
    if training.precision == "fp32" and gpu.tf32_flops:
        yield Remedy("Allow TF32 in products", {"training.precision": "tf32"}, "mathematics")
    lacks_units = training.precision == "bf16" and gpu.mixed_precision == "fp16"
    if (is_32_bit(training.precision) or lacks_units) and (narrow := gpu.mixed_precision):
        yield Remedy(f"Train in {narrow} mixed precision", {"training.precision": narrow}, "mathematics")
    elif scenario.software.attention and (best := usual_attention(gpu, NEWEST_YEAR)) != "standard":
        if scenario.software.attention != best:
            yield Remedy(f"Use FlashAttention {best[-1]}", {"software.attention": best})
        if gpu.fp8_flops and not is_narrow(training.precision) and not training.quantized:
            yield Remedy("Run the linear layers in fp8", {"training.precision": "fp8"}, "mathematics")
    for less in {"full": ("selective", "none"), "selective": ("none",)}.get(training.recompute, ()):
        yield Remedy(
            f"Recompute {'nothing' if less == 'none' else 'selectively'}", {"training.recompute": less}
        )


def _optimizer(case: Case) -> Remedies:
    scenario = case.filled
    if scenario.training.offload:
        return
    yield FUSED_OPTIMIZER
    if scenario.sync.sharding == "none" and case.job.layout.data > 1:
        yield Remedy("Shard the optimizer (ZeRO-1)", {"sync.sharding": "zero1"})


def _bubble(case: Case) -> Remedies:
    layout = case.job.layout
    size, passes, virtual = layout.micro_batch, layout.micro_batches, 2 * layout.virtual_stages
    looping = layout.schedule if layout.schedule.takes_virtual_stages(virtual) else INTERLEAVED
    interleaved = {"parallel.schedule": looping.name, "parallel.virtual_stages": virtual}
    yield Remedy(f"Interleave {virtual} chunks on each stage", interleaved)
    if not layout.schedule.splits_backward:
        deferring = {"parallel.schedule": ZERO_BUBBLE.name, "parallel.virtual_stages": None}
        yield Remedy("Use a zero-bubble schedule", deferring)
    for smaller in {size // 2 if size % 2 == 0 else 1, 1} - {size}:
        yield rebatched(case, smaller)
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


_CAUSES_WITHIN_REACH: dict[Callable[[Case], Remedies], tuple[str, ...]] = {
    _compute: ("compute",),
    _compiling: ("compute", "host"),
    _larger_batches: ("compute", "optimizer", "host", "gradient_sync", "model_traffic"),
    _packing: ("compute", "optimizer", "host", "gradient_sync", "straggler"),
    _optimizer: ("optimizer", "gradient_sync"),
    _input: ("input",),
    _gradients: ("gradient_sync",),
    _sharding: ("compute", "host", "gradient_sync"),
    _savings_undone: ("compute", "optimizer", "host", "gradient_sync", "model_traffic"),
    _model_traffic: ("compute", "host", "model_traffic"),
    _links: ("gradient_sync", "model_traffic"),
    _host_links: ("optimizer", "input", "gradient_sync", "model_traffic"),
    _bubble: ("bubble",),
    _stragglers: ("straggler",),
}
