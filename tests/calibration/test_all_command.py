"""`simdist calibrate all`."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import simdist as library
from simdist.scenario.calibration import read_calibration
from simdist.studies.validate.runs import read_runs

pytest.importorskip("torch")

from simdist_calibration.campaign.parts import OUT_OF_TIME, PartRunner
from simdist_calibration.campaign.results import Findings, present
from simdist_calibration.launchers import Placement

ROOT = Path(__file__).parents[2]
PATHS = os.pathsep.join(map(str, (ROOT, ROOT / "calibration")))

# The links, a check that only rank 1 refuses, and one that works.
FEW_PARTS = """
import os
from simdist.cli import main
from simdist_calibration.campaign import command, parts

links, *_, transformer, _, mlp = [*command.parts_for(2)][1:]
command.parts_for = lambda ranks: [links, transformer, mlp._replace(arguments=(*mlp.arguments[:-1], "ddp"))]
if os.environ["SLURM_PROCID"] == "1":
    order = parts._Order
    parts._Order = lambda words, *rest: order([w.replace("transformer", "rnn") for w in words], *rest)
main()
"""


def test_under_srun_a_failed_part_is_listed_and_the_rest_is_kept(tmp_path):
    (tmp_path / "calibrated").mkdir()
    (tmp_path / "calibrated" / "runs.csv").write_text("earlier")
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", FEW_PARTS, "calibrate", "all", "--device", "cpu", "--quick"],
            cwd=tmp_path,
            env=os.environ | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "PYTHONPATH": PATHS},
        )
        for rank in "01"
    ]
    assert [task.wait() for task in tasks] == [0, 0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["calibrated", "calibrated-2"]
    assert (tmp_path / "calibrated" / "runs.csv").read_text() == "earlier"
    folder = (tmp_path / "calibrated-2").rename(tmp_path / "sent to us")
    assert len(read_calibration(folder / "calibration.json").curves) == 6
    (run,) = library.validate(folder / "runs.csv", workers=1).runs.to_dict("records")
    assert (run["name"], run["gpus"], run["refusal"]) == ("mlp, ddp", 2, "") and run["predicted_s"] > 0
    page = (folder / "report.html").read_text()
    assert "mlp, ddp" in page and "rank 1: --models: &#39;rnn&#39;" in page


@pytest.mark.parametrize(
    ("program", "failure"),
    [
        ("import os; os.abort()", "SIGABRT"),
        ("raise RuntimeError('CUDA error\\nCompile with DSA')", "RuntimeError: CUDA error"),
        ("import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)", OUT_OF_TIME),
    ],
)
def test_a_part_that_crashes_or_hangs_ends_with_its_cause(tmp_path, monkeypatch, program, failure):
    (tmp_path / "simdist.py").write_text(program)
    monkeypatch.chdir(tmp_path)
    started_s, seconds = time.monotonic(), 1 if failure == OUT_OF_TIME else 600
    result = PartRunner(Placement(), None, tmp_path).run([], seconds, "", everywhere=False)
    assert failure in result.failure and time.monotonic() - started_s < 300


def test_a_reserved_peak_gets_a_row_of_its_own(tmp_path):
    calibration = read_calibration(ROOT / "tests" / "stored" / "v1" / "calibration.json")
    measured = {"step_s": 0.5, "memory_bytes": 2**30, "reserved_bytes": 2**31}
    run = {"model": "m", "strategy": "alone", "measured": measured, "from_kernels": measured}
    run["scenario"] = {"model.mlp": [8, 8], "sync": {"kind": "ps"}}
    Findings(tmp_path, Placement(), calibration).add_check({"runs": [], "fine_tunes": [run], "warnings": []})
    allocated, reserved = read_runs(tmp_path / "runs.csv")
    assert (allocated.step_s, allocated.allocated_bytes, allocated.values["sync.kind"]) == (0.5, 2**30, "ps")
    assert (reserved.step_s, reserved.values) == (None, allocated.values)
    assert (tmp_path / "runs.csv").read_text().endswith(",2.0,reserved\n")


def test_a_warning_that_every_part_gives_is_shown_once(tmp_path):
    findings = Findings(
        tmp_path, Placement(), warnings=["The load was 2.1.", "Left out 1f1b.", "The load was 3."]
    )
    present(findings)
    page = (tmp_path / "report.html").read_text()
    assert (page.count("The load was"), page.count("Left out 1f1b")) == (1, 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--minutes 0", "--minutes"), ("--minutes nan", "--minutes"), ("--device tpu", "--device")],
)
def test_refusals_leave_nothing(simdist, options, cause):
    assert cause in simdist(f"calibrate all {options}", status=2).stderr
    assert not [*Path().iterdir()]
