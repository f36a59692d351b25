"""Who counts as one worker of a parameter server."""

import numpy as np

from simdist.engine.ops import Ints
from simdist.job.job import Job


def worker_of(job: Job) -> Ints:
    """By rank. A worker is a node's part of a stage if that sums its own gradients, and else a replica's."""
    layout, node_gpus, servers = job.layout, job.cluster.node.gpus, job.gradients.servers
    rank = np.arange(layout.gpus)
    if not servers or servers.local_reduce == "none" or node_gpus % layout.lockstep:
        return rank // layout.lockstep
    starts_worker = (rank % node_gpus == 0) | (rank % layout.stage_gpus == 0)
    return np.asarray(np.cumsum(starts_worker) - 1)


def workers_per_stage(job: Job) -> int:
    return int(worker_of(job)[job.layout.stage_gpus - 1]) + 1
