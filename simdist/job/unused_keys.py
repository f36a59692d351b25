"""Keys that were given, but that the resolved job cannot feel at any size."""

import math
from collections.abc import Iterator

from simdist.cost.transports import STANDARD_MTU
from simdist.job.frameworks import Traits
from simdist.job.job import Job
from simdist.job.notes import Notes
from simdist.job.stack import usual_gradient_bytes
from simdist.scenario.schema import Cluster, Input, Network, Scenario

_UnusedKeys = Iterator[tuple[str, str]]  # a key, and when it has no effect


def warn_of_unused_keys(scenario: Scenario, job: Job, traits: Traits, notes: Notes) -> None:
    """Warns of each key of a filled scenario that has no effect on `job`."""
    unused = (
        *_in_cluster(scenario.cluster, job),
        *_in_sync(scenario, job, traits),
        *_in_input(scenario.input, job),
    )
    if scenario.parallel.expert_overlap and job.layout.expert > 1 and not job.layout.paired_share:
        unused += (("parallel.expert_overlap", "under gpipe, or without more micro-batches than stages"),)
    for key, reason in unused:
        notes.warn(f"{key} has no effect {reason}.")
    on_ethernet = job.cluster.has_network and scenario.cluster.network.kind == "ethernet"
    if on_ethernet and scenario.sync.transport == "rdma":
        notes.warn("On ethernet, sync.transport: rdma is held to TCP's limits; RDMA over Ethernet is roce.")


def _in_cluster(cluster: Cluster, job: Job) -> _UnusedKeys:
    inside, network = cluster.interconnect, cluster.network
    on_pcie = job.cluster.node.wiring == "none" or not inside.p2p
    if inside.lanes != 16 and (job.gpu.is_cpu or (inside.bandwidth and on_pcie)):
        yield "cluster.interconnect.lanes", "on CPUs, or beside a measured bandwidth"
    if network.oversubscription == 1 and network.nodes_per_leaf != Network().nodes_per_leaf:
        yield "cluster.network.nodes_per_leaf", "without oversubscription"
    transports = job.model_transport, job.gradients.transport, job.feed and job.feed.rpc
    if network.mtu != STANDARD_MTU and not any(
        one and one.access.node_bytes_per_s < math.inf for one in transports
    ):
        yield "cluster.network.mtu", "where nothing is sent over TCP"


def _in_sync(scenario: Scenario, job: Job, traits: Traits) -> _UnusedKeys:
    sync, gradients = scenario.sync, job.gradients
    if sync.compression.kind == "fp16" and usual_gradient_bytes(scenario, traits) <= 2:
        yield "sync.compression", "on gradients that have 16 bits already"
    layers = set(job.layers) if sync.sparse else None
    if layers and not any(one.rows_used and one.trained for layer in layers for one in layer.tensors):
        yield "sync.sparse", "without a trained embedding that is not tied to the head"
    if sync.algorithm == "auto" or sync.kind == "ps" or gradients.zero_stage:
        return
    if gradients.through_host or gradients.transport.access.all_peers:
        yield "sync.algorithm", "on plain copies or sums on the CPU"
    elif sync.compression.kind in ("int8", "1bit", "topk"):
        yield "sync.algorithm", f"under {sync.compression.kind}, which needs no all-reduce"
    elif sync.algorithm == "in-switch" and "in-switch" not in gradients.transport.protocols:
        yield "sync.algorithm", "as in-switch, which needs NCCL on NVSwitch, and Hopper or later"


def _in_input(given: Input, job: Job) -> _UnusedKeys:
    if not job.feed or given.samples_per_s:
        return
    if given.shared:
        yield "input.shared", "without input.samples_per_s"
    if not given.prefetch and not job.feed.sample_bytes:
        yield "input.prefetch", "without input.samples_per_s or input.sample_size"
