"""`simdist capture`: records a script, tries whether other sizes would differ, and writes the job."""

import math
import shlex
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from simdist.errors import ScenarioError
from simdist.files.writing import check_output, check_scenario_output, write_whole
from simdist.formatting import printable
from simdist.models.capture_file import CaptureFile
from simdist.models.kernels import Pointwise
from simdist.scenario.loading import job_as_yaml, load
from simdist_calibration.capture.child import Captured, Request, run_child

_SAME, _TRIFLE_BYTES = 1e-3, 2**16  # gathering a metric takes a few bytes for each rank


def capture_job(request: Request, machine: dict[str, str], path: Path, *, force: bool) -> Captured:
    """Writes a scenario whose cluster has these keys, and the capture beside it; or else nothing."""
    companion, inputs = capture_path(path), [*map(Path, request.command)]
    check_scenario_output(path, force=force, inputs=inputs)
    check_output(companion, replace=force, inputs=inputs)
    captured = run_child(request)
    file = captured.file.model_copy(update={"resizable_from": _resizable_from(request, captured)})
    size = {"nodes": file.gpus // file.gpus_per_node, "gpus_per_node": file.gpus_per_node}
    scenario = load(
        {"name": Path(captured.script).name, "model": {"capture": str(companion)}, "cluster": machine | size}
    )
    write_whole(file.to_bytes(), companion)
    heading = f"# Written by `simdist capture`, from: {printable(shlex.join(file.command))}\n"
    write_whole(heading + job_as_yaml(scenario, path.parent), path)
    return captured._replace(file=file)


def capture_path(scenario: Path) -> Path:
    """Of the capture that goes with a scenario."""
    return scenario.with_suffix(".capture")


def _resizable_from(request: Request, captured: Captured) -> int | None:
    """The fewest GPUs on which the script does the same work, if it does so on any other number.

    Only running it tells: a script may divide its batch among the replicas, or use DDP only on several.
    """
    file, one = captured.file, captured.file.replica_gpus
    is_sharded_by_all = any(
        sent.op == "reduce_scatter" and file.is_among_replicas(sent) for sent in file.transfers
    )
    if one == file.gpus or is_sharded_by_all or not captured.repeats:
        return None
    if _is_alike_on(one, request, file):
        return one
    return 2 * one if _is_alike_on(2 * one if file.gpus > 2 * one else 4 * one, request, file) else None


def _is_alike_on(gpus: int, request: Request, file: CaptureFile) -> bool:
    resized = replace(request, gpus=gpus, gpus_per_node=math.gcd(gpus, file.gpus_per_node), as_torchrun=True)
    try:
        other = run_child(resized, quietly=True).file
    except ScenarioError:
        return False
    # On one replica, every group that is left spans the job.
    mine, theirs = _outline(file, with_replicas=gpus > file.replica_gpus), _outline(other, with_replicas=True)
    return (file.micro_batch, file.accumulation) == (other.micro_batch, other.accumulation) and all(
        math.isclose(mine[key], theirs[key], rel_tol=_SAME, abs_tol=_TRIFLE_BYTES) for key in mine | theirs
    )


def _outline(file: CaptureFile, *, with_replicas: bool) -> dict[object, float]:
    """What a step computes, reads, holds and sends, in FLOPs or bytes."""
    totals: dict[object, float] = defaultdict(float)
    for operator, count in file.runs():
        for kernel in operator.kernels:
            totals[type(kernel)] += count * (
                kernel.size_bytes if isinstance(kernel, Pointwise) else kernel.flops
            )
    for transfer in file.transfers:
        totals[transfer.op] += transfer.size_bytes * (with_replicas or not file.is_among_replicas(transfer))
    totals["peak"] = file.peak_bytes
    return totals
