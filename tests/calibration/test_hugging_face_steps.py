"""The check's Hugging Face steps: for real on the CPU, and by a capture as a GPU would run them."""

import json
import sys
from dataclasses import astuple

import pytest

from simdist import predict
from simdist.scenario.calibration import Calibration, write_calibration

pytest.importorskip("peft")

from simdist_calibration.check.command import THOROUGH
from simdist_calibration.check.hugging_face import FINE_TUNES, FineTuning
from tests.calibration.simulated_cuda import SimulatedGpu
from tests.support.capturing import captured

CHECK = "calibrate check nothing.json --device cpu --quick --set cluster.gpu=cpu --json --models"
ON_A_GPU = """
import torch, simdist
from simdist_calibration.check.hugging_face import _start
step = _start(simdist.predict(%r).scenario, torch.device("cuda", 0))
for _ in range(4):
    step()
"""


@pytest.fixture(autouse=True)
def _empty_calibration(tmp_path):
    write_calibration(Calibration(), tmp_path / "nothing.json")


def test_the_steps_allocate_what_is_predicted(simdist):
    runs = json.loads(simdist(f"{CHECK} {','.join(FINE_TUNES)}").stdout)["fine_tunes"]
    assert [run["model"] for run in runs] == list(FINE_TUNES)
    for run in runs:
        assert run["measured"]["step_s"] > 0
        assert run["from_kernels"]["memory_bytes"] == pytest.approx(run["measured"]["memory_bytes"], rel=0.02)


@pytest.mark.parametrize("name", FINE_TUNES)
def test_on_a_gpu_they_would_too(monkeypatch, tmp_path, name):
    gpu = SimulatedGpu().install(monkeypatch)
    keys = FineTuning(gpu, {}, "gpu", None, None)._keys() | FINE_TUNES[name] | {"cluster.gpus_per_node": 1}
    keys |= {"cluster.gpu": "h100-sxm"}
    (tmp_path / "step.py").write_text(ON_A_GPU % keys)
    job, _ = captured(tmp_path, "python step.py")
    assert predict(job).memory_bytes == pytest.approx(predict(keys).memory_bytes, rel=0.03)


def test_a_gpu_is_timed_at_its_sustained_clocks_with_both_peaks(monkeypatch):
    gpu = SimulatedGpu()
    gpu.hot_after_s, gpu.hot_speed = 3.0, 0.8
    cuda = gpu.install(monkeypatch)
    monkeypatch.setattr("torch.cuda.max_memory_reserved", lambda _: 3 * 2**30)
    cluster = {"cluster.gpu": "a100-80gb-sxm", "cluster.gpus_per_node": 1}
    tuning = FineTuning(cuda, cluster, "gpu", THOROUGH, lambda *_: (gpu.kernel(0.2), 2**31))
    (run,) = tuning.compare("hf-full", [])
    assert astuple(run.measured) == pytest.approx((0.25, 2**31, 3 * 2**30), rel=1e-3)


def test_a_step_whose_library_is_missing_is_left_out(simdist, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    result = json.loads(simdist(f"{CHECK} hf-lora,hf-full").stdout)
    assert [run["model"] for run in result["fine_tunes"]] == ["hf-full"]
    assert any("peft" in warning for warning in result["warnings"])
