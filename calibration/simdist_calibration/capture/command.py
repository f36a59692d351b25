"""`simdist capture`: records a script, tries whether other sizes would differ, and writes the job."""

import math
import shlex
from collections import Counter
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from simdist.errors import ScenarioError
from simdist.files.writing import check_output, check_scenario_output, write_whole
from simdist.formatting import printable
from simdist.models.capture_file import CaptureFile
from simdist.models.footprint import PARTS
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
    size = {"nodes": file.gpus // captured.gpus_per_node, "gpus_per_node": captured.gpus_per_node}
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
    if (
        one == file.gpus
        or not captured.repeats
        or any(t.op == "reduce_scatter" and file.spans_job(t.queue) for t in file.transfers)
    ):
        return None
    for gpus, least in (one, one), (2 * one if file.gpus > 2 * one else 4 * one, 2 * one):
        per_node = math.gcd(gpus, captured.gpus_per_node)
        try:
            other = run_child(
                replace(request, gpus=gpus, gpus_per_node=per_node, as_torchrun=True), quietly=True
            )
        except ScenarioError:
            continue
        mine, theirs = _outline(file, gpus > one), _outline(other.file, gpus > one)
        if all(
            math.isclose(mine[key], theirs[key], rel_tol=_SAME, abs_tol=_TRIFLE_BYTES)
            for key in mine | theirs
        ):
            return (
                least
                if (file.micro_batch, file.accumulation) == (other.file.micro_batch, other.file.accumulation)
                else None
            )
    return None


def _outline(file: CaptureFile, with_replicas: bool) -> Counter[object]:
    """What a step computes, reads, holds and sends, in FLOPs or bytes."""
    totals: dict[object, Any] = Counter()
    for number, count in Counter(number for kind, number in file.events if kind == "run").items():
        for kernel in file.operators[number].kernels:
            totals[type(kernel)] += count * (
                kernel.size_bytes if isinstance(kernel, Pointwise) else kernel.flops
            )
    for transfer in file.transfers:
        is_among_replicas = not transfer.op.endswith("host") and file.spans_job(transfer.queue)
        totals[transfer.op] += transfer.size_bytes * (with_replicas or not is_among_replicas)
    totals["peak"] = max(accumulate(size for kind, size in file.events if kind in PARTS))
    return Counter(totals)
