"""Captures scripts as a user would, and sums what a capture holds."""

import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from simdist.models.capture import read_capture

SCRIPTS = Path(__file__).parents[1] / "capture" / "scripts"


def run_capture(folder, line, gpus=1, options=("--gpu", "h100-sxm")):
    """`line` may name one of the scripts by its file's name alone."""
    words = [str(SCRIPTS / one) if (SCRIPTS / one).is_file() else one for one in shlex.split(line)]
    command = [sys.executable, "-m", "simdist", "capture", *["--gpus", str(gpus)] * bool(gpus), *options]
    return subprocess.run([*command, "--", *words], cwd=folder, capture_output=True, text=True, check=False)


def captured(folder, line, gpus=1):
    """The scenario's path, and its capture."""
    pytest.importorskip("torch", minversion="2.12")
    result = run_capture(folder, line, gpus)
    assert result.returncode == 0, result.stderr
    return folder / "job.yaml", read_capture(folder / "job.capture").file


def operators(file):
    return [file.operators[number] for kind, number in file.events if kind == "run"]


def names(file):
    return Counter(one.name.partition("::")[2] for one in operators(file))


def flops(file):
    return sum(kernel.flops for one in operators(file) for kernel in one.kernels)


def sent_bytes(file):
    sizes = Counter()
    for one in file.transfers:
        sizes[one.op] += one.size_bytes
    return sizes
