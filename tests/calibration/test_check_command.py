"""`simdist calibrate check`. How close its predictions come is a benchmark's business."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from simdist.scenario.calibration import Calibration, MeasuredDevice, write_calibration

torch = pytest.importorskip("torch")

ROOT = Path(__file__).parents[2]
CHECK = "calibrate check nothing.json --device cpu --quick --set cluster.gpu=cpu"
USUAL = ["ddp", "fsdp", "gpipe", "1f1b", "local-sgd", "ps", "ps+sharded+overlap", "ps+async"]


@pytest.fixture(autouse=True)
def _empty_calibration(tmp_path):
    write_calibration(Calibration(), tmp_path / "nothing.json")


def torchrun(ranks, arguments, folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        launcher = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {server.getsockname()[1]}"
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "calibration")))
    variables = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", *launcher.split(), *arguments.split()]
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_one_device_trains_each_model(simdist):
    runs = json.loads(simdist(f"{CHECK} --models cnn,transformer,mlp --json").stdout)["runs"]
    assert [run["model"] for run in runs] == ["cnn", "transformer", "mlp"]
    for run in runs:
        assert min(run[source]["step_s"] for source in ("measured", "from_profile", "from_kernels")) > 0
        for source in ("from_profile", "from_kernels"):
            assert run[source]["memory_bytes"] == pytest.approx(run["measured"]["memory_bytes"], rel=0.25)


def test_the_peak_counts_what_is_held_and_what_a_step_adds_but_not_the_start():
    from simdist_calibration.check.command import start_watched
    from simdist_calibration.device import CpuUnderTest

    def start():
        torch.empty(10**6)
        held = torch.empty(1000)
        return lambda: (held, torch.empty(500))

    assert start_watched(start, CpuUnderTest())[1] == 4 * 1500


@pytest.mark.parametrize(("failure", "status"), [(torch.cuda.OutOfMemoryError, 0), (KeyboardInterrupt, 130)])
def test_what_was_measured_outlasts_a_failure(simdist, monkeypatch, failure, status):
    def fail(*_, **__):
        raise failure

    monkeypatch.setattr(torch.optim.AdamW, "__init__", fail)  # only the transformer uses it
    printed = simdist(f"{CHECK} --models mlp,transformer", status).stdout
    assert "mlp, alone" in printed
    assert "transformer, alone" not in printed
    assert ("transformer ran out of memory" in printed) == (status == 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (f"{CHECK} --models rnn", "--models: 'rnn'"),
        (f"{CHECK} --strategies ddp", "torchrun"),
        (f"{CHECK} --set training.micro_batch=2", "training.micro_batch"),
        ("calibrate check absent.json --device cpu --quick", "absent.json"),
    ],
)
def test_refusals(simdist, arguments, cause):
    assert cause in simdist(arguments, status=2).stderr


def test_every_strategy_runs_under_torchrun(tmp_path):
    runs = json.loads(torchrun(2, f"-m simdist {CHECK} --models transformer --json", tmp_path))["runs"]
    assert [run["strategy"] for run in runs] == USUAL
    assert [run["strategy"] for run in runs if run["measured"]["staleness"]] == ["ps+async"]
    for run in runs:
        assert run["measured"]["step_s"] > 0
        # Gloo copies what it scatters, on a thread that frees it sooner or later.
        least = 0.6 if run["strategy"] == "fsdp" else 0.75
        assert least < run["from_profile"]["memory_bytes"] / run["measured"]["memory_bytes"] < 1.25


def test_all_ranks_skip_a_model_for_which_one_lacks_the_memory(tmp_path):
    (tmp_path / "short.py").write_text(
        "import os\n"
        "from simdist.cli import main\n"
        "from simdist_calibration.profiling import layers\n"
        "def fail(*_): raise MemoryError\n"
        "if os.environ['RANK'] == '1': layers.time_layers = fail\n"
        "main()\n"
    )
    result = json.loads(torchrun(2, f"short.py {CHECK} --models mlp --json", tmp_path))
    assert not result["runs"] and any("mlp" in one and "memory" in one for one in result["warnings"])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_every_strategy_runs_over_nccl(tmp_path):
    arguments = "-m simdist calibrate check nothing.json --quick --set cluster.gpu=a100-80gb-sxm --json"
    assert len(json.loads(torchrun(2, arguments, tmp_path))["runs"]) == 3 * len(USUAL)


def test_a_file_of_another_device_is_refused(simdist, tmp_path):
    other = MeasuredDevice(name="NVIDIA H100", listed_as="h100-sxm")
    write_calibration(Calibration(device=other), tmp_path / "nothing.json")
    assert "NVIDIA H100" in simdist(CHECK, status=2).stderr
