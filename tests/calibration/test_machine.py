"""`simdist.calibrate`. The notebook's test runs it on a CPU."""

import pytest

pytest.importorskip("torch")

import simdist
from simdist.cost.constants import trying
from simdist.hardware.gpus import find_gpu
from simdist_calibration.kernels import survey
from tests.calibration.simulated_cuda import SimulatedGpu, run_as


def test_it_takes_the_gpu_if_there_is_one(monkeypatch, tmp_path):
    (gpu := SimulatedGpu(launch_s=3.2e-5)).install(monkeypatch, "Tesla T4", sms=40, gib=15, capability=(7, 5))
    run_as(find_gpu("t4"), gpu, monkeypatch)
    measured = simdist.calibrate(tmp_path / "gpu.json", quick=True)
    assert str(measured).startswith("Tesla T4") and not measured.warnings
    job = {"model": "resnet18", "cluster.gpus_per_node": 1}
    calibrated = simdist.predict(job | {"cluster.calibration": measured.path})
    with trying({("clocks", "turing", "sustained_speed"): 1.0}):  # the simulated one never slows
        assert calibrated.step_s == pytest.approx(
            simdist.predict(job | {"cluster.gpu": "t4"}).step_s, rel=0.05
        )


def test_a_path_that_cannot_be_written_is_refused_before_measuring(monkeypatch, tmp_path):
    monkeypatch.delattr(survey.Survey, "tasks")
    with pytest.raises(simdist.ScenarioError, match="cannot write"):
        simdist.calibrate(tmp_path / "no-such-folder" / "cpu.json", device="cpu")


def test_as_the_command_it_neither_replaces_a_file_nor_falls_back_on_the_cpu(monkeypatch, tmp_path):
    (out := tmp_path / "mine.json").write_text("mine")
    with pytest.raises(simdist.ScenarioError, match="force=True"):
        simdist.calibrate(out, device="cpu")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(simdist.ScenarioError, match='device="cpu"'):
        simdist.calibrate(out, force=True)
    assert out.read_text() == "mine"
