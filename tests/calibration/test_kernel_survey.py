import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from simdist import predict
from simdist.cost.kernels import KernelTimer
from simdist.hardware.gpus import find_gpu
from simdist.job.resolve import resolve
from simdist.models.layer import kernels_of
from simdist.scenario.calibration import Calibration, read_calibration, write_calibration
from simdist.scenario.loading import load

torch = pytest.importorskip("torch")

from torch.utils.flop_counter import FlopCounterMode

from simdist_calibration.device import describe, open_device
from simdist_calibration.kernels import survey
from simdist_calibration.kernels.cases import ON_A_GPU, Shapes, cases_for
from simdist_calibration.kernels.survey import TimedCase
from simdist_calibration.timing import THOROUGH, Effort, Timing
from tests.calibration.simulated_cuda import SimulatedGpu

SMALL = Shapes(
    linears=((16, 32, 32), (8, 8, 8), (64, 128, 96)),
    batched=((16, 16, 8, 4),),
    convolutions=((2, 3, 8, 12, 3, 1), (1, 4, 4, 4, 1, 1), (2, 8, 16, 8, 3, 2)),
    attentions=((1, 2, 32, 16, True), (1, 1, 8, 8, True), (2, 2, 16, 32, False)),
    sweep_values=(2**12, 2**13, 2**14),
    stream_bytes=2**18,
    weight=(16, 16),
)
COMMAND = "calibrate --device cpu --quick"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(survey, "ON_A_CPU", SMALL)
    monkeypatch.setattr(survey, "QUICK", Effort(0.0, 1e-4, 3))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # threads that spin for a busy core would waste seconds
    yield
    torch.set_num_threads(threads)


def disturb(monkeypatch, trouble, calls):
    """Calls `trouble` in place of these measurements, counted from 0."""
    real, count = survey.measure, iter(range(1000))
    monkeypatch.setattr(
        survey, "measure", lambda *a, **k: trouble() if next(count) in calls else real(*a, **k)
    )


def test_the_command_writes_a_file_that_predict_uses(simdist, small):
    assert "convolution" in simdist(COMMAND).stdout
    file = read_calibration("calibration.json")
    assert file.complete and not file.skipped
    assert (file.device.listed_as, file.device.threads) == ("cpu", torch.get_num_threads())
    assert file.device.versions["torch"] == torch.__version__
    assert set(file.compute.optimizer_s_per_parameter) == {"sgd", "momentum", "adam"}
    calibrated = json.loads(
        simdist("predict --model alexnet --set cluster.calibration=calibration.json --json").stdout
    )
    assert "thread" in calibrated["assumed"]["cluster.gpu"]
    assert calibrated["step_s"] != predict({"model": "alexnet", "cluster": {"gpu": "cpu"}}).step_s


def test_a_shape_that_runs_out_of_memory_is_skipped_and_reported(simdist, small, monkeypatch):
    disturb(monkeypatch, lambda: torch.empty(2**60, dtype=torch.uint8), calls=[12])
    assert "out of memory" in " ".join(simdist(COMMAND).stdout.split())
    file = read_calibration("calibration.json")
    assert len(file.skipped) == 1 and file.complete and file.compute.constants


@pytest.mark.parametrize(
    ("which", "after", "fitted"), [(signal.SIGINT, 19, True), (signal.SIGTERM, 3, False)]
)
def test_an_interruption_keeps_both_the_timings_and_the_earlier_file(
    simdist, small, monkeypatch, which, after, fitted
):
    Path("calibration.json").write_text("earlier")
    disturb(monkeypatch, lambda: os.kill(os.getpid(), which), calls=[after])
    assert "calibration-2.json" in simdist(f"{COMMAND} --force", status=130).stderr
    assert Path("calibration.json").read_text() == "earlier"
    file = read_calibration("calibration-2.json")
    assert (len(file.compute.timings), bool(file.compute.constants), file.complete) == (after, fitted, False)
    warnings = predict({"model": "alexnet", "cluster": {"calibration": "calibration-2.json"}}).warnings
    assert any("interrupted" in warning for warning in warnings)


def test_a_noisy_device_draws_a_warning(simdist, small, monkeypatch):
    disturb(monkeypatch, lambda: Timing(1e-3, spread=0.5), calls=range(1000))
    assert "vary by more than 10%" in simdist(COMMAND).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (COMMAND, "--force"),
        (f"{COMMAND} -o .", "not a file"),
        (f"{COMMAND} -o nowhere/a.json", "cannot write"),
        ("calibrate --device cpu links", "--device: write it after `links`"),
        ("calibrate links --device cpu", "torchrun"),
    ],
)
def test_refusals_come_before_any_work(simdist, arguments, cause):
    Path("calibration.json").write_text("earlier")
    assert cause in simdist(arguments, status=2).stderr
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]


def test_without_cuda_it_names_the_flag(simdist, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "--device cpu" in simdist("calibrate", status=2).stderr


def test_without_pytorch_it_says_how_to_install_it(simdist, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install '.[torch]'" in simdist("calibrate", status=2).stderr


def test_the_gpus_calls_do_the_arithmetic_that_their_kernels_describe(monkeypatch):
    cuda = SimulatedGpu().install(monkeypatch, capability=(9, 0))
    cuda.torch_device = torch.device("meta")
    cases = [case for case in cases_for(cuda, ON_A_GPU) if case.family in ("product", "convolution")]
    assert {case.precision for case in cases} == {"fp32", "tf32", "fp16", "bf16", "fp8"}
    for case in cases:
        work = case.work(cuda)
        with FlopCounterMode(display=False) as counter:
            work()
        assert counter.get_total_flops() == case.kernels[0].flops, case.shape


@pytest.mark.parametrize("name", ["NVIDIA A100-SXM4-80GB", "Newcomer 9000"])
def test_the_fit_recovers_a_gpu_from_its_kernels(monkeypatch, tmp_path, name):
    """The true device is an A100 at a fraction of its datasheet's rates."""
    a100 = find_gpu("a100-80gb-sxm")
    true = replace(a100, memory_bytes_per_s=1.7e12, fp32_flops=15e12, fp16_flops=240e12)
    cuda = SimulatedGpu().install(monkeypatch, name)
    cuda.precisions = ("fp32", "bf16")
    measured = survey.Survey(cuda, ON_A_GPU, THOROUGH)
    for case in cases_for(cuda, ON_A_GPU):
        timer = KernelTimer.of(true, case.precision, case.attention, case.channels_last)
        measured.timed.append(TimedCase(case, Timing(sum(map(timer.seconds, case.kernels)), 0.0)))
    device = describe(cuda)
    compute = measured.fitted(device, measured.unfitted(device))
    write_calibration(Calibration(device=device, compute=compute), tmp_path / "gpu.json")
    for model in ("resnet50", "gpt2"):
        scenario = load(
            {"model": model, "cluster": {"calibration": tmp_path / "gpu.json"}, "training.precision": "bf16"}
        )
        resolved = resolve(scenario)
        kernels = [
            k for one in resolved.job.chunks[0] for k in kernels_of(one.layer.forward + one.layer.backward)
        ]
        fitted_s, true_s = (
            sum(map(KernelTimer.of(gpu, "bf16").seconds, kernels)) for gpu in (resolved.job.gpu, true)
        )
        assert fitted_s == pytest.approx(true_s, rel=0.05)


@pytest.mark.gpu
@needs_gpu
def test_a_real_gpu_is_calibrated(simdist):
    simdist("calibrate --quick")
    file = read_calibration("calibration.json")
    assert set(file.compute.constants) == set(open_device().precisions)
    assert 1e9 < next(copy.bytes_per_s for copy in file.copies if copy.source == "pinned") < 1e12
    assert predict({"model": "resnet50", "cluster": {"calibration": "calibration.json"}}).step_s > 0


def test_a_survey_that_fails_throughout_does_not_replace_a_file(simdist, small, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("an illegal memory access was encountered")

    Path("calibration.json").write_text("earlier")
    monkeypatch.setattr(survey.Survey, "_time_case", fail)
    simdist("calibrate --device cpu --quick --force", status=130)
    assert Path("calibration.json").read_text() == "earlier"


def test_each_precision_is_heated_on_its_largest_product(monkeypatch):
    device = SimulatedGpu().install(monkeypatch, capability=(9, 0))
    tasks = survey.Survey(device, ON_A_GPU, THOROUGH).tasks()
    heaters = [task.args[0] for name, task in tasks if name.startswith("heating")]
    largest = max(case.kernels[0].flops for case in cases_for(device, ON_A_GPU) if case.family == "product")
    assert {case.precision: case.kernels[0].flops for case in heaters} == dict.fromkeys(
        device.precisions, largest
    )
