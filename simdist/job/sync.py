"""Resolves the `sync` block, and refuses what it cannot combine."""

import math
from dataclasses import replace

from simdist.cost.compression import Codec
from simdist.cost.constants import constants
from simdist.cost.protocols import Medium
from simdist.cost.transports import in_training
from simdist.errors import LayoutError, Problem
from simdist.hardware.gpus import Gpu
from simdist.job.frameworks import Traits
from simdist.job.job import Gradients, Numerics, Servers
from simdist.job.layout import Layout
from simdist.job.measured_links import transport_as_measured
from simdist.job.notes import Notes, filled
from simdist.job.stack import make_numerics, uses_fsdp
from simdist.scenario import limits
from simdist.scenario.schema import Compression, Scenario, Sync, TransportName, zero_stage_of

_SERVER_KEYS = "servers colocated server_replicas placement backup_workers"
_PLAIN_COMPRESSIONS = ("none", "fp16")  # at most a cast


def _trainer_keeps_gradients(scenario: Scenario, traits: Traits) -> bool:
    """Hugging Face's Trainer accumulates under `no_sync`, which leaves FSDP's gradients whole."""
    software, sync = scenario.software, scenario.sync
    is_open = "keep_gradients" not in sync.model_fields_set and not sync.every_pass
    is_trainer = bool(software.trainer) and software.model_code == "transformers"
    accumulates = (scenario.training.accumulation or 1) > 1
    return is_open and is_trainer and accumulates and uses_fsdp(scenario, traits)


def fill_sync(scenario: Scenario, gpu: Gpu, traits: Traits, notes: Notes) -> Sync:
    """The `sync` block with its defaults filled in. Conflicts and unused keys go to `notes`."""
    sync = scenario.sync
    by_layer, transport = shards_by_layer(scenario, traits), usual_transport(gpu)
    limits.SERVERS.check((sync.servers or 1) * sync.server_replicas, "sync.servers")
    _refuse_conflicts(scenario, notes)
    _warn_of_unused_keys(scenario, traits, notes)
    _warn_of_changed_mathematics(sync, notes)
    sync = sync.model_copy(update={"compression": _fill_compression(sync.compression, notes)})
    if _trainer_keeps_gradients(scenario, traits):
        sync = sync.model_copy(update={"keep_gradients": True})
        notes.assumed["sync.keep_gradients"] = "true, as the Trainer does without sync_each_batch"
    is_hybrid = (
        sync.shard_group is not None and uses_fsdp(scenario, traits) and by_layer and not sync.keep_gradients
    )
    sync = filled(
        sync,
        every_pass=is_hybrid
        and traits.replicas_every_pass
        and scenario.software.model_code != "transformers",
    )
    if sync.kind == "local-sgd":
        return filled(sync, transport=transport, period=8)
    if sync.kind == "ps":
        local_reduce = "gpu" if sync.mode == "sync" else "none"
        sync = filled(
            sync, transport="grpc", bucket=0.0, placement=traits.placement, local_reduce=local_reduce
        )
    if by_layer:
        bucket = traits.bucket_bytes if traits.shards_by_tensor else None
        return filled(
            sync,
            transport=transport,
            overlap=True,
            bucket=bucket,
            prefetch=None if sync.overlap is False else 1,
        )
    overlap = traits.overlap or sync.kind == "ps" or sync.sharding == "zero3" or sync.priority
    return filled(sync, transport=transport, overlap=overlap, bucket=_usual_bucket_bytes(scenario, traits))


def _usual_bucket_bytes(scenario: Scenario, traits: Traits) -> float:
    if not traits.bucket_parameters:
        return float(traits.bucket_bytes)
    (least, each), cluster, parallel = traits.bucket_parameters, scenario.cluster, scenario.parallel
    replicas = cluster.gpus // (parallel.tensor * parallel.pipeline)
    return max(least, each * replicas) * make_numerics(scenario, traits).gradient_bytes


def usual_transport(gpu: Gpu) -> TransportName:
    """The library that runs collectives between these devices unless another is named."""
    return "gloo" if gpu.is_cpu else "nccl"


def shards_by_layer(scenario: Scenario, traits: Traits) -> bool:
    """Whether weights are fetched for each layer in every micro-batch: from other GPUs, or from the host."""
    is_fetched = _shards_weights(scenario, traits) or scenario.training.offload_weights
    return is_fetched and scenario.parallel.pipeline == 1


def _splits_gradients(scenario: Scenario, traits: Traits) -> bool:
    """Whether a GPU can let go of most of each gradient as soon as it is made."""
    return zero_stage_of(scenario.sync.sharding) > 1 or shards_by_layer(scenario, traits)


def _shards_weights(scenario: Scenario, traits: Traits) -> bool:
    sharding = scenario.sync.sharding
    return (
        sharding == "zero3"
        or uses_fsdp(scenario, traits)
        or (sharding != "none" and scenario.training.offload_weights)
    )


def in_process(scenario: Scenario) -> bool:
    """Whether "servers" are only the one process's own way of adding up its GPUs' gradients."""
    sync = scenario.sync
    return sync.kind == "ps" and sync.servers is None and sync.colocated and scenario.cluster.nodes == 1


def server_nodes(scenario: Scenario) -> int:
    """How many nodes run parameter servers and no worker."""
    sync = scenario.sync
    if sync.kind != "ps" or sync.colocated:
        return 0
    return (sync.servers or scenario.cluster.nodes) * sync.server_replicas


def uses_network(scenario: Scenario) -> bool:
    """Whether the job spans more than one node, dedicated servers included."""
    return scenario.cluster.nodes > 1 or server_nodes(scenario) > 0


def make_gradients(
    scenario: Scenario,
    gpu: Gpu,
    layout: Layout,
    medium: Medium,
    traits: Traits,
    numerics: Numerics,
    fitted: dict[str, float],
) -> Gradients:
    """How a filled scenario sums its gradients, and where it keeps them meanwhile."""
    sync, compression = scenario.sync, scenario.sync.compression
    assert sync.transport
    if sync.transport == "copy" and uses_network(scenario):
        raise LayoutError(
            Problem("sync.transport", "plain copies cannot leave a node; choose nccl, mpi or grpc")
        )
    local = in_process(scenario)
    on_gpus = local and sync.local_reduce == "gpu" and sync.mode == "sync" and not sync.backup_workers
    sends_gradients = sync.kind != "local-sgd"
    sparse_passes = (1 if sync.every_pass else layout.micro_batches) if sync.sparse and sends_gradients else 0
    name = "copy" if local else sync.transport
    transport, measured = in_training(name, medium), transport_as_measured(scenario.cluster, gpu, name)
    zero_stage, by_layer = zero_stage_of(sync.sharding), shards_by_layer(scenario, traits)
    shards_weights, splits_gradients = _shards_weights(scenario, traits), _splits_gradients(scenario, traits)
    # A 32-bit sum of 16-bit gradients needs a buffer of its own.
    is_ready = zero_stage >= traits.sums_ready_from or (
        numerics.gradient_bytes > numerics.layer_bytes and not splits_gradients
    )
    in_backward, is_replicated = (
        scenario.training.optimizer_in_backward,
        layout.replicas(expert=False).size > 1,
    )
    # Each bucket is flattened for its collective. ZeRO-3 keeps one; the others fill one, or two with overlap.
    bucket_bytes = (sync.bucket or 0.0) * traits.shards_by_tensor
    buckets = (1 if by_layer else 2 + bool(sync.overlap)) if zero_stage else is_replicated
    return Gradients(
        transport=replace(
            transport,
            drag=measured.get("drag", transport.drag) if sync.drag is None else sync.drag,
            fan_in_efficiency=measured.get("fan_in_efficiency", transport.fan_in_efficiency),
        ),
        algorithm="auto" if local else sync.algorithm,
        codec=Codec(
            compression.kind,
            numerics.gradient_bytes,
            compression.ratio or 1.0,
            compression.rank or 1,
            sparse_passes,
        ),
        overhead_s=fitted["reducer_s"] * (is_replicated and sync.kind == "allreduce"),
        overlap=bool(sync.overlap),
        bucket_bytes=sync.bucket or 0.0,
        buckets_first_chunk_only=traits.buckets_first_chunk_only,
        priority=sync.priority and sends_gradients,
        every_pass=bool(sync.every_pass),
        copy_efficiency=constants("transports", "copy")["efficiency"],
        through_host=sync.local_reduce == "cpu",
        zero_stage=zero_stage,
        shards_weights=shards_weights,
        scatters_every_pass=splits_gradients and not sync.keep_gradients,
        all_reduces_shards=traits.all_reduces_shards and not shards_weights,
        by_tensor=traits.shards_by_tensor,
        kept_parameters=math.inf if zero_stage == 2 and traits.has_fsdp else traits.kept_parameters,
        sums="none" if in_backward else "ready" if is_ready else "shards" if splits_gradients else "first",
        has_bucket_copies=traits.bucket_copies
        and is_replicated
        and sync.kind == "allreduce"
        and not splits_gradients,
        standing_bytes=bucket_bytes * by_layer,
        passing_bytes=bucket_bytes * buckets,
        prefetch=(sync.prefetch or 0) if sync.overlap else 0,
        overlap_gather=(traits.overlap_gather or shards_weights) and bool(sync.overlap),
        period=sync.period if sync.kind == "local-sgd" else None,
        block_momentum=sync.block_momentum,
        servers=_servers(scenario) if sync.kind == "ps" and not on_gpus else None,
    )


def _servers(scenario: Scenario) -> Servers:
    sync = scenario.sync
    assert sync.placement and sync.local_reduce
    return Servers(
        count=sync.servers if sync.colocated else sync.servers or scenario.cluster.nodes,
        colocated=sync.colocated,
        replicas=sync.server_replicas,
        placement=sync.placement,
        local_reduce=sync.local_reduce,
        backup_workers=sync.backup_workers,
        synchronous=sync.mode == "sync",
        staleness=sync.staleness if sync.mode == "bounded" else None,
    )


def _fill_compression(compression: Compression, notes: Notes) -> Compression:
    for key, kind in (("ratio", "topk"), ("rank", "powersgd")):
        if compression.kind != kind:
            notes.unused("sync.compression", compression, key, f"unless the kind is {kind}")
    defaults: dict[str, dict[str, float]] = {"topk": {"ratio": 0.01}, "powersgd": {"rank": 4}}
    return filled(compression, **defaults.get(compression.kind, {}))


def _refuse_conflicts(scenario: Scenario, notes: Notes) -> None:
    sync, parallel = scenario.sync, scenario.parallel
    served, sharded = sync.kind == "ps", sync.sharding != "none"
    encoded = sync.compression.kind not in _PLAIN_COMPRESSIONS
    # Offloaded weights take ZeRO's path, even where nothing is divided.
    is_scattered = sharded or scenario.training.offload_weights
    zero = "ZeRO" if sharded else "training.offload_weights"
    conflicts = (
        (
            "sync.sharding",
            sharded and sync.kind != "allreduce",
            f"a sharded job (FSDP or ZeRO) cannot use sync.kind: {sync.kind}",
        ),
        ("sync.compression", is_scattered and encoded, f"with {zero}, gradients can only be cut to 16 bits"),
        ("sync.sparse", is_scattered and sync.sparse, f"{zero} sends dense gradients only"),
        ("sync.priority", is_scattered and sync.priority, f"{zero} has an order of its own"),
        ("sync.priority", sync.priority and sync.overlap is False, "it needs sync.overlap"),
        ("sync.priority", sync.priority and sync.every_pass, "it cannot be combined with sync.every_pass"),
        ("sync.local_reduce", is_scattered and sync.local_reduce == "cpu", f"{zero} sums on the GPUs"),
        (
            "sync.local_reduce",
            not served and sync.local_reduce == "none",
            "only workers of servers can skip it",
        ),
        ("sync.mode", not served and sync.mode != "sync", f"{sync.mode} training needs sync.kind: ps"),
        (
            "sync.staleness",
            sync.mode == "bounded" and sync.staleness is None,
            "missing; give the bound, in steps",
        ),
        ("sync.backup_workers", sync.mode != "sync" and sync.backup_workers, "they need sync.mode: sync"),
        (
            "sync.backup_workers",
            parallel.pipeline > 1 and sync.backup_workers,
            "not modelled with a pipeline",
        ),
        ("sync.every_pass", sync.every_pass and parallel.pipeline > 1, "a pipeline synchronises once a step"),
        (
            "sync.every_pass",
            sync.every_pass and sync.keep_gradients,
            "sync.keep_gradients sends nothing until the last pass",
        ),
        ("sync.every_pass", sync.every_pass and sync.kind != "allreduce", "it needs sync.kind: allreduce"),
        ("parallel.expert", served and parallel.expert > 1, "parameter servers for experts are not modelled"),
        (
            "training.offload",
            served and scenario.training.offload,
            "servers already run the optimizer on CPUs",
        ),
    )
    for key, applies, cause in conflicts:
        if applies:
            notes.refuse(key, cause)


def _warn_of_unused_keys(scenario: Scenario, traits: Traits, notes: Notes) -> None:
    sync, by_layer = scenario.sync, shards_by_layer(scenario, traits)
    splits_gradients = _splits_gradients(scenario, traits)
    unused = (
        (sync.kind != "ps", _SERVER_KEYS, "unless sync.kind is ps"),
        (sync.kind != "local-sgd", "period block_momentum", "unless sync.kind is local-sgd"),
        (sync.kind == "local-sgd", "overlap drag bucket priority sparse", "on local SGD"),
        (sync.kind == "ps" or sync.sharding != "none", "algorithm", "with servers or sharding"),
        (sync.mode != "bounded", "staleness", "unless sync.mode is bounded"),
        (sync.sharding == "none", "shard_group", "without sync.sharding"),
        (not by_layer, "prefetch", "unless weights are gathered layer by layer"),
        (by_layer and sync.overlap is False, "prefetch", "without sync.overlap"),
        (by_layer and not traits.shards_by_tensor, "bucket", "under FSDP, which sends a layer at a time"),
        (
            splits_gradients and sync.every_pass and not sync.shard_group,
            "every_pass",
            "under zero2 and zero3 without sync.shard_group",
        ),
        (not splits_gradients, "keep_gradients", "unless sync.sharding is zero2 or zero3"),
    )
    for applies, keys, reason in unused:
        if applies:
            notes.unused("sync", sync, keys, reason)


def _warn_of_changed_mathematics(sync: Sync, notes: Notes) -> None:
    kind = sync.compression.kind
    changes = (
        (kind not in _PLAIN_COMPRESSIONS, f"Compression ({kind}) loses information"),
        (sync.kind == "local-sgd", "Local SGD lets the replicas drift between averagings"),
        (sync.mode != "sync", "Asynchronous workers apply stale gradients"),
        (sync.kind == "ps" and sync.backup_workers > 0, "The slowest workers' gradients are dropped"),
    )
    for applies, change in changes:
        if applies:
            notes.warn(f"{change}, which may affect convergence. simdist predicts only speed.", first=True)
