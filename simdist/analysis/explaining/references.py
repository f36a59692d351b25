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
    fits: bool | None


def references_for(case: Case) -> Iterator[Reference]:
    """Smallest first, and last the job itself. Each replica has the job's micro-batches."""
    job, layout = case.job, case.job.layout
    if layout.gpus == 1 and not job.gradients.servers:
        return
    yield Reference(
        "one GPU alone", 1, case.ideal_step_s, case.ideal_samples_per_s, case.alone.prediction.fits
    )
    steps: dict[str, Case | None] = {}
    if job.gradients.servers and layout.data > 1 and (replica := case.on_gpus(layout.gpus // layout.data)):
        one_server = {"sync.servers": 1, "sync.server_replicas": None, "sync.backup_workers": None}
        steps["one worker and one server"] = replica.if_possible(one_server)
    if job.cluster.nodes > 1 and job.cluster.node.gpus > 1 and (node := case.on_gpus(job.cluster.node.gpus)):
        steps["one node"] = node.if_possible({})
    for name, step in (steps | {"this job": case}).items():
        if step:
            own = step.prediction
            yield Reference(name, own.gpus, own.step_s, own.samples_per_s, own.fits)
