"""Smaller versions of a job, which show at which step up its speed is lost."""

from collections.abc import Iterator
from dataclasses import dataclass

from simdist.analysis.explaining.case import Case


@dataclass(frozen=True)
class Reference:
    name: str
    gpus: int
    step_s: float
    samples_per_s: float


def references_for(case: Case) -> Iterator[Reference]:
    """Smallest first, and last the job itself. Each replica has the job's micro-batches."""
    job, layout = case.job, case.job.layout
    if layout.gpus == 1 and not job.gradients.servers:
        return
    yield Reference("one GPU alone", 1, case.ideal_step_s, case.ideal_samples_per_s)
    steps: dict[str, Case | None] = {}
    own_batch = {"training.global_batch": None, "training.micro_batch": layout.micro_batch}
    one_node = own_batch | {"training.accumulation": layout.micro_batches, "cluster.nodes": 1}
    if job.gradients.servers and layout.data > 1:
        served = {"cluster.gpus_per_node": layout.gpus // layout.data, "sync.servers": 1}
        simple = {"sync.server_replicas": None, "sync.backup_workers": None}
        steps["one worker and one server"] = case.if_possible(one_node | served | simple)
    if job.cluster.nodes > 1 and job.cluster.node.gpus > 1:
        steps["one node"] = case.if_possible(one_node)
    for name, step in (steps | {"this job": case}).items():
        if step:
            yield Reference(name, step.prediction.gpus, step.prediction.step_s, step.prediction.samples_per_s)
