"""Runs one capture in a process of its own, and reads what that leaves."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from simdist.errors import refusal
from simdist.models.capture_file import CaptureFile, read_capture_file
from simdist_calibration.capture import ending
from simdist_calibration.capture.launch import interpreter_of

ELSEWHERE = (
    "Capture on Linux in another environment, with simdist and torch 2.13; the CPU build will do. "
    "`simdist calibrate capture` can then time the result with this one"
)


@dataclass(frozen=True)
class Request:
    """Counts that are None are left to the command's launcher."""

    command: tuple[str, ...]
    gpu: str
    gpus: int | None = None
    gpus_per_node: int | None = None
    as_torchrun: bool = False  # with a rank's variables, even on one GPU


class Captured(NamedTuple):
    file: CaptureFile
    script: str
    repeats: bool  # its steps' shapes do not depend on the data
    held_back: list[str]  # paths, programs, trackers and hosts


def run_child(request: Request, *, quietly: bool = False) -> Captured:
    """What the script prints goes to standard error. Raises `ScenarioError` if it gives no capture."""
    python = interpreter_of(request.command) or sys.executable
    with tempfile.TemporaryDirectory() as scratch:
        folder, output = Path(scratch), subprocess.DEVNULL if quietly else sys.__stderr__
        status = subprocess.run(
            [python, "-P", "-m", __package__, json.dumps(asdict(request))],
            env=os.environ | {ending.FOLDER: scratch, "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            check=False,
        ).returncode
        if (folder / ending.RESULT).exists():
            return Captured(
                read_capture_file(folder / ending.RESULT), **json.loads((folder / ending.NOTES).read_text())
            )
        if (folder / ending.NEEDS_RANK).exists():
            return run_child(replace(request, as_torchrun=True), quietly=quietly)
        if (folder / ending.REFUSAL).exists():
            raise refusal("", (folder / ending.REFUSAL).read_text(errors="replace"))
        if (folder / ending.READY).exists():
            raise refusal("", f"the script's process ended with status {status} before it had a steady step")
    raise refusal(
        python,
        f"capturing does not work with this Python's packages. {ELSEWHERE}",
    )
