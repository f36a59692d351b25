"""A change to try, and the kinds of change that several remedies make."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from simdist.analysis.explaining.case import Case, Changes, batches

# Of a change. A repair mends what was measured to be slower than it should be, and a setting is free. The
# others cost money, or may change what the training converges to.
Kind = Literal["repair", "setting", "hardware", "mathematics"]


@dataclass(frozen=True)
class Remedy:
    action: str
    changes: Changes
    kind: Kind = "setting"


Remedies = Iterator[Remedy]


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


def rebatched(case: Case, micro_batch: int) -> Remedy:
    """The same batch in other parts. Batch norm, which models of images have, would notice."""
    layout = case.resolved.job.layout
    passes = layout.micro_batch * layout.micro_batches // micro_batch
    action = f"Use micro-batches of {micro_batch}, with the same global batch"
    return Remedy(
        action, batches(micro_batch, passes), "mathematics" if case.filled.training.image_size else "setting"
    )
