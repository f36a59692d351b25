"""Restores the symmetry of a large pipeline whose stages do not line up with its nodes or leaf switches.

Neighbouring replicas then share links in a chain that runs through the whole job, and nothing folds.
A few more replicas in each stage break the chain. What is lost is the contention where two stages meet.
"""

import math
from dataclasses import replace

from simdist.hardware.fabric import ClusterSpec
from simdist.job.job import Job
from simdist.job.layout import Layout
from simdist.schedules.conditions import OP_BUDGET, ops_per_replica

CHAINED_OP_BUDGET = OP_BUDGET // 4  # ops that share links are dearer


def aligned(job: Job) -> tuple[Job, list[str]]:
    """The job to simulate, and a warning if it is not `job`."""
    layout, cluster = job.layout, job.cluster
    replicas = _unlike_replicas(layout, _sharing_gpus(cluster))
    if job.gradients.servers or replicas <= 2 or replicas * ops_per_replica(job) <= CHAINED_OP_BUDGET:
        return job, []
    fills_a_leaf = layout.stage_gpus >= _sharing_gpus(cluster)
    padded = _padded(layout, _sharing_gpus(cluster) if fills_a_leaf else cluster.node.gpus)
    if padded.expert_tensor != layout.expert_tensor:  # its layers were timed for another split
        return job, []
    stage_nodes, per_leaf = padded.stage_gpus // cluster.node.gpus, cluster.nodes_per_leaf
    if not fills_a_leaf:
        per_leaf = max(per_leaf // stage_nodes, 1) * stage_nodes
    lined_up = replace(cluster, nodes=stage_nodes * layout.pipeline, nodes_per_leaf=per_leaf)
    leaves = f" and leaves of {per_leaf} nodes" if cluster.has_thin_spine else ""
    warning = (
        f"Stages of {layout.stage_gpus:,} GPUs do not line up with the network, which leaves too many "
        f"unlike replicas to simulate; the step is timed for stages of {padded.stage_gpus:,}{leaves}. "
        "Where the network is the limit, that can be too fast."
    )
    return _moved(job, padded, lined_up), [warning]


def _sharing_gpus(cluster: ClusterSpec) -> int:
    """How many consecutive GPUs have a way out in common."""
    return cluster.node.gpus * (cluster.nodes_per_leaf if cluster.has_thin_spine else 1)


def _unlike_replicas(layout: Layout, sharing_gpus: int) -> int:
    if layout.pipeline == 1 or layout.stage_gpus % sharing_gpus == 0:
        return 1
    return min(layout.stage_gpus // math.gcd(layout.stage_gpus, sharing_gpus), layout.data)


def _padded(layout: Layout, gpus: int) -> Layout:
    """With stages rounded up to a multiple of `gpus` that keeps every group whole."""
    hybrid = layout.shard_group < layout.data
    unit = math.lcm(
        gpus, layout.lockstep * (layout.shard_group if hybrid else 1), layout.groups("expert").span
    )
    data = math.ceil(layout.stage_gpus / unit) * unit // layout.lockstep
    return replace(layout, data=data, shard_group=layout.shard_group if hybrid else data)


def _moved(job: Job, layout: Layout, cluster: ClusterSpec) -> Job:
    """Slow GPUs stay in their stages, and a shared loader gives each replica as much as before."""
    old, feed = job.layout, job.feed
    added = layout.stage_gpus - old.stage_gpus
    speeds = {rank + rank // old.stage_gpus * added: speed for rank, speed in job.unevenness.speeds.items()}
    if feed and feed.shared and feed.samples_per_s:
        feed = replace(feed, samples_per_s=feed.samples_per_s * layout.data / old.data)
    unevenness = replace(job.unevenness, speeds=speeds)
    return replace(job, layout=layout, cluster=cluster, feed=feed, unevenness=unevenness)
