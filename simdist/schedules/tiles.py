"""Which of a job's ranks must be built."""

import math

from simdist.hardware.tiling import Tiling
from simdist.job.job import Job


def tiling_of(job: Job, *, in_step: bool = False) -> Tiling:
    """The smallest tiles that stand for the job. If `in_step`, each stage's GPUs all keep one pace."""
    layout, uneven, gradients = job.layout, job.unevenness, job.gradients
    groups = [layout.groups("expert"), layout.shards(expert=False), layout.shards(expert=True)]
    groups += [one.groups for one in job.replay.transfers if one.groups] if job.replay else []
    parts = [layout.lockstep, *(one.stride for one in groups)]
    parts += [one.span for one in groups if one.span < layout.stage_gpus]
    size = math.lcm(job.cluster.sharing_gpus, layout.together, *parts)
    has_hubs = gradients.servers or gradients.through_host or (job.feed and job.feed.rpc)
    by_chance = uneven.network_variation or (uneven.jitter and not in_step)
    if has_hubs or by_chance or layout.stage_gpus % size:
        return Tiling.whole(layout.gpus)
    odd = frozenset(() if in_step else (rank % layout.stage_gpus // size for rank in uneven.speeds))
    return Tiling(layout.pipeline, layout.stage_gpus // size, size, odd)
