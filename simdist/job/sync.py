"""Resolves the `sync` block."""

from dataclasses import replace

from simdist.cost.compression import Codec
from simdist.cost.constants import constants
from simdist.cost.protocols import Medium
from simdist.cost.transports import make_transport
from simdist.hardware.gpus import Gpu
from simdist.job.job import Gradients, Servers
from simdist.job.layout import Layout
from simdist.job.measured_links import transport_as_measured
from simdist.job.notes import Notes, filled
from simdist.job.software import Traits
from simdist.job.sync_checks import check_sync
from simdist.scenario.errors import LayoutError, Problem
from simdist.scenario.schema import Compression, Scenario, Sync, TransportName, zero_stage_of


def fill_sync(scenario: Scenario, gpu: Gpu, traits: Traits, notes: Notes) -> Sync:
    sync = scenario.sync
    by_layer = sync.sharding == "zero3" and scenario.parallel.pipeline == 1
    check_sync(scenario, by_layer, notes)
    transport: TransportName = "gloo" if gpu.is_cpu else "nccl"
    sync = sync.model_copy(update={"compression": _fill_compression(sync.compression, notes)})
    if sync.kind == "local-sgd":
        return filled(sync, transport=transport, period=8)
    if sync.kind == "ps":
        local_reduce = "gpu" if sync.mode == "sync" else "none"
        sync = filled(
            sync, transport="grpc", bucket=0.0, placement=traits.placement, local_reduce=local_reduce
        )
    if by_layer:
        return filled(sync, transport=transport, overlap=True, prefetch=None if sync.overlap is False else 1)
    overlap = traits.overlap or sync.kind == "ps" or sync.sharding in ("zero2", "zero3") or sync.priority
    return filled(sync, transport=transport, overlap=overlap, bucket=float(traits.bucket_bytes))


def in_process(scenario: Scenario) -> bool:
    """Whether "servers" are only the one process's own way of adding up its GPUs' gradients."""
    sync = scenario.sync
    return sync.kind == "ps" and sync.servers is None and sync.colocated and scenario.cluster.nodes == 1


def server_nodes(scenario: Scenario) -> int:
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
    value_bytes: int,
    fitted: dict[str, float],
) -> Gradients:
    """Takes a filled scenario. `value_bytes` is the size of the framework's own gradients."""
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
    transport, measured = make_transport(name, medium), transport_as_measured(scenario.cluster, gpu, name)
    return Gradients(
        transport=replace(
            transport,
            drag=measured.get("drag", transport.drag * fitted["drag_scale"]),
            fan_in_efficiency=measured.get("fan_in_efficiency", transport.fan_in_efficiency),
        ),
        algorithm="auto" if local else sync.algorithm,
        codec=Codec(
            compression.kind,
            value_bytes,
            compression.ratio or 1.0,
            compression.rank or 1,
            sparse_passes,
            fitted["coding_traffic"],
        ),
        overlap=bool(sync.overlap),
        bucket_bytes=sync.bucket or 0.0,
        priority=sync.priority and sends_gradients,
        every_pass=sync.every_pass,
        copy_efficiency=constants("transports", "copy")["efficiency"],
        through_host=sync.local_reduce == "cpu",
        zero_stage=zero_stage_of(sync.sharding),
        prefetch=(sync.prefetch or 0) if sync.overlap else 0,
        overlap_gather=traits.overlap_gather and bool(sync.overlap),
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
