"""Samples of link tests, the real files beside the checkout, and clusters that use what was read."""

import csv
from pathlib import Path

import pytest

from simdist.scenario.calibration import write_calibration

SAMPLES = Path(__file__).parents[1] / "importing" / "samples"
REAL = Path(__file__).parents[3] / "shared" / "inputs"


def sample(name):
    return (SAMPLES / name).read_text(encoding="utf-8")


def real_files(kind):
    """Parametrises a test with each real file of this kind whose facts the index gives as `key=value`."""
    index = REAL / "index.csv"
    rows = csv.DictReader(index.read_text(encoding="utf-8").splitlines()) if index.exists() else []
    cases = [
        pytest.param(
            REAL / row["file"], dict(f.split("=", 1) for f in row["expected"].split(";")), id=row["file"]
        )
        for row in rows
        if row["kind"] == kind and "=" in row["expected"]
    ]
    return pytest.mark.parametrize(("path", "expected"), cases)


def cluster_of(found, folder, gpu="a100-80gb-sxm"):
    cluster = {"gpu": gpu} | {key.removeprefix("cluster."): value for key, value in found.settings.items()}
    if found.calibration:
        write_calibration(found.calibration, folder / "links.json")
        cluster["calibration"] = str(folder / "links.json")
    return cluster
