"""The body of `simdist calibrate check`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from simdist.job.calibration import is_same_device
from simdist.scenario.calibration import MeasuredDevice
from simdist.scenario.calibration_file import read_calibration
from simdist.scenario.errors import Problem, ScenarioError, refusal, suggest
from simdist.scenario.schema import Precision
from simdist.views.export import as_json
from simdist.views.terminal import show
from simdist_calibration.check.comparison import Checking
from simdist_calibration.check.report import check_view
from simdist_calibration.check.subjects import SUBJECTS, Keys, Size
from simdist_calibration.check.trainings import trainings
from simdist_calibration.device import open_device
from simdist_calibration.identity import describe
from simdist_calibration.nets.building import set_math
from simdist_calibration.nets.net import HALF_TYPES
from simdist_calibration.ranks import joined, world_size

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    calibrations: Sequence[Path]
    models: Sequence[str]  # here and in `strategies`, none means all
    strategies: Sequence[str]
    precision: Precision
    overrides: Keys


def run_checks(request: Request, device_name: str, *, quick: bool, json: bool) -> None:
    device = open_device(device_name)
    set_math(request.precision, device)
    size: Size = "tiny" if quick else "cpu" if device.is_cpu else "gpu"
    subjects = _chosen(SUBJECTS, request.models, "--models")
    ranks = world_size()
    shared_keys = _shared_keys(request, ranks)
    chosen = _chosen(trainings(ranks, on_cpu=device.is_cpu), request.strategies, "--strategies")
    # Before joining, so that a node that lacks a file does not leave the others waiting.
    warnings = list(_compare_devices(request.calibrations, describe(device)))
    if (ranks == 1 or not device.is_cpu) and (rivals := device.rivals()):  # ranks on one CPU are each other's
        warnings.append(rivals)
    with joined(device) if ranks > 1 else nullcontext(0) as rank:
        checking = Checking(device, shared_keys, quick, warnings=warnings)
        try:
            for model, sizes in subjects.items():
                checking.check(model, sizes[size], chosen)
        finally:  # an interruption keeps what was measured
            if rank == 0 and (checking.comparisons or checking.warnings):
                _print(f"{ranks} × {device.name}, in {request.precision}", checking, json)


def _compare_devices(paths: Sequence[Path], here: MeasuredDevice) -> Iterator[str]:
    """Refuses a file of another device, and warns of what else would spoil the comparison."""
    for path in paths:
        calibration = read_calibration(str(path))
        there = calibration.device
        if there and not is_same_device(there, here):
            raise refusal(path, f"measured on {there.name}, but this is {here.name}")
        if there and calibration.compute and there.threads != here.threads:
            yield f"{path} was measured with {there.threads} threads, but this run has {here.threads}."
        if not calibration.complete:
            yield f"{path} is from an interrupted run."


def _chosen(known: Mapping[str, T], names: Sequence[str], option: str) -> dict[str, T]:
    for name in names:
        if name not in known:
            hint = "the others need torchrun" if "alone" in known else suggest(name, known)
            raise refusal(option, f"{name!r} is not one of {', '.join(known)}; {hint}")
    return {name: known[name] for name in names or known}


def _shared_keys(request: Request, ranks: int) -> Keys:
    if ranks > 1 and request.precision in HALF_TYPES:
        raise refusal("--precision", "distributed training is checked in fp32 or tf32")
    for key in request.overrides:
        if not key.startswith("cluster."):
            raise ScenarioError(
                Problem(key, "only cluster keys can be set; the trainings are fixed", "--set")
            )
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks % per_node:
        raise refusal("torchrun", f"{ranks} ranks do not make nodes of {per_node}")
    return {
        "cluster.calibration": [str(path) for path in request.calibrations],
        **request.overrides,
        "cluster.nodes": ranks // per_node,
        "cluster.gpus_per_node": per_node,
        "training.precision": request.precision,
    }


def _print(title: str, checking: Checking, json: bool) -> None:
    if json:
        runs = [asdict(one) for one in checking.comparisons]
        print(as_json({"device": checking.device.name, "runs": runs, "warnings": checking.warnings}), end="")
    else:
        show(*check_view(title, checking.comparisons, checking.warnings))
