"""One sweep at a time writes a results file."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import simdist

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs links and fork")

JOB = {"model.mlp": [64, 64], "cluster.gpu": "t4"}
VARY = {"training.micro_batch": [1, 2, 4]}
STALLING = f"""
import multiprocessing, sys, time, simdist

def stall(done, total):
    if done == 2:
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(120,))
        worker.start()
        print(worker.pid, flush=True)
        time.sleep(120)

simdist.sweep({JOB}, {VARY}, out=sys.argv[1], workers=1, progress=stall)
"""


@pytest.mark.parametrize("spelling", ["out.csv", "folder/../out.csv", "link.csv", "here/out.csv"])
@pytest.mark.parametrize("force", [False, True])
def test_a_second_sweep_is_refused_while_the_first_runs(tmp_path, monkeypatch, spelling, force):
    monkeypatch.chdir(tmp_path)
    Path("folder").mkdir(), Path("link.csv").symlink_to("out.csv"), Path("here").symlink_to(".")
    refusals = []

    def intrude(done, total):
        with pytest.raises(simdist.ScenarioError, match="another sweep") as refusal:
            simdist.sweep(JOB, {"training.micro_batch": [8]}, out=spelling, force=force)
        refusals.append(refusal)

    simdist.sweep(JOB, VARY, out=tmp_path / "out.csv", workers=1, progress=intrude)
    assert len(refusals) >= 3
    assert list(pd.read_csv("out.csv")["training.micro_batch"]) == [1, 2, 4]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder", "here", "link.csv", "out.csv"]


def test_a_killed_sweep_is_resumed_though_its_worker_lives(tmp_path):
    out = tmp_path / "out.csv"
    command = [sys.executable, "-c", STALLING, out]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(simdist.__file__).parents[1]) as first:
        worker = int(first.stdout.readline())
        try:
            with pytest.raises(simdist.ScenarioError, match="another sweep"):
                simdist.sweep(JOB, VARY, out=out)
            first.kill(), first.wait()
            left = []
            resumed = simdist.sweep(
                JOB, VARY, out=out, workers=1, progress=lambda _, total: left.append(total)
            )
        finally:
            first.kill()
            os.kill(worker, signal.SIGKILL)
    assert len(resumed) == 3 and max(left) < 3
