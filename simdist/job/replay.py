"""Resolves a captured step: which keys may differ from the capture's, and its transfers on this cluster."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from simdist.errors import LayoutError, Problem, ScenarioError
from simdist.formatting import counted
from simdist.hardware.gpus import Gpu
from simdist.hardware.groups import Groups
from simdist.job.calibration import measurements_of
from simdist.job.job import Job, Replay, ReplayedTransfer
from simdist.job.notes import Notes
from simdist.models.capture import Capture
from simdist.scenario.calibration import KEY
from simdist.scenario.keys import differences, value_at, with_values
from simdist.scenario.schema import Cluster, Parallel, Scenario, Software, Sync, Training

_OF_THE_SCRIPT = {"software": Software(), "training": Training(), "parallel": Parallel(), "sync": Sync()}
_OF_THE_CLUSTER = ("sync.transport", "sync.algorithm")  # the environment chooses these, not the script
_NOTABLE_SHARE = 0.02
MOSTLY_TIMED = 0.9


def as_captured(given: Scenario, capture: Capture) -> Scenario:
    """`given`, with what the script settles in place of its own software, training, parallel and sync."""
    file = capture.file
    facts: dict[str, Any] = {
        "software.framework": "pytorch",
        "training.micro_batch": file.micro_batch,
        "training.accumulation": file.accumulation,
        "training.precision": capture.precision,
        "parallel.tensor": file.lockstep,
    }
    facts |= {key: value_at(given, key) for key in _OF_THE_CLUSTER}
    return with_values(given.model_copy(update=_OF_THE_SCRIPT), facts)


def check_unchanged(given: Scenario, filled: Scenario, capture: Capture, gpu: Gpu) -> None:
    """Refuses whatever `given` asks for that only the script could tell. `filled` is as it was captured."""
    file, node_gpus = capture.file, filled.cluster.gpus_per_node or 1
    gpus = filled.cluster.nodes * node_gpus
    again = f"capture it again: {capture.command(gpus, node_gpus, gpu.name)}"
    asked = [
        key
        for name, blank in _OF_THE_SCRIPT.items()
        for key, _, value in differences(blank, getattr(given, name), f"{name}.")
        if key != "training.global_batch" and value != value_at(filled, key)
    ]
    if asked:
        raise ScenarioError(
            *(Problem(key, f"the script settles this; change it there, and {again}") for key in asked)
        )
    if file.has_flash not in (None, gpu.has_bf16):
        cause = f"PyTorch would choose another attention kernel on {gpu.name}; {again}"
        raise ScenarioError(Problem("cluster.gpu", cause))
    is_alike = file.resizable_from and gpus >= file.resizable_from and gpus % file.replica_gpus == 0
    if gpus != file.gpus and not is_alike:
        cause = f"the script was captured on {counted(file.gpus, 'GPU')}, and may do other work on {gpus:,}"
        raise LayoutError(Problem("cluster.nodes", f"{cause}; {again}"))
    if file.gpus > file.gpus_per_node != node_gpus and tuple(range(file.gpus_per_node)) in file.groups:
        cause = f"the script may size its groups by its nodes, which had {file.gpus_per_node} GPUs; {again}"
        raise LayoutError(Problem("cluster.gpus_per_node", cause))
    batch = file.micro_batch * file.accumulation * gpus // file.lockstep
    if given.training.global_batch not in (None, batch):
        cause = f"the script's is {batch:,} on {counted(gpus, 'GPU')}; change it there, and {again}"
        raise LayoutError(Problem("training.global_batch", cause))


def as_timed(capture: Capture, cluster: Cluster) -> Capture:
    """With the times that the calibration of a filled cluster has for its operators."""
    timings = measurements_of(cluster).operators
    return replace(capture, measured_s={one.call: one.seconds for one in timings}) if timings else capture


def note_timed_share(share: float, notes: Notes) -> None:
    """Says how much of a capture's time on the GPU comes from timing its own operators."""
    notes.assumed["model.capture"] = f"{share:.0%} of its kernels' time was measured"
    if share < MOSTLY_TIMED:
        notes.warn(
            f"{KEY} has timed only {share:.0%} of this capture's kernel time, and the rest is modelled; "
            "see what `simdist calibrate capture` skips of this job."
        )


def warn_of_estimates(shares: Mapping[str, float], notes: Notes) -> None:
    """Names each kind of estimated operator that takes enough time to matter."""
    for doubt, share in shares.items():
        if share >= _NOTABLE_SHARE:
            notes.warn(f"{share:.0%} of the GPU's time is only estimated, and widens the interval: {doubt}.")


def replaying(job: Job, capture: Capture) -> Job:
    """`job`, with the whole step as its one pass. The groups that span all its GPUs grow with it."""
    file, layout, gpus = capture.file, job.layout, job.layout.gpus
    starts = [segment.start for segment in capture.segments]
    groups = [
        Groups(gpus // ranks[1] if file.spans_job(queue) else len(ranks), ranks[1])
        for queue, ranks in enumerate(file.groups)
    ]
    transfers = (
        ReplayedTransfer(
            one,
            None if one.is_copy else groups[one.queue],
            bisect_left(starts, one.after_operators),
        )
        for one in file.transfers
    )
    return replace(
        job,
        layout=replace(layout, micro_batch=layout.micro_batch * layout.micro_batches, micro_batches=1),
        replay=Replay(
            capture.segments,
            tuple(transfers),
            file.reserved_bytes,
            file.least_reserved_bytes,
            file.trained_parameters,
        ),
    )
