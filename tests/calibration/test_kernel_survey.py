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

from torch.utils.flop_counter import FlopCounterMode, flop_registry

from simdist_calibration.device import describe, generation_of, open_device
from simdist_calibration.kernels import survey
from simdist_calibration.kernels.cases import ON_A_GPU, Shapes, cases_for, lacking
from simdist_calibration.kernels.survey import TimedCase
from simdist_calibration.timing import THOROUGH, Effort, Timing
from tests.calibration.simulated_cuda import SimulatedGpu, run_as

SMALL = Shapes(
    linears=((16, 32, 32), (8, 8, 8), (64, 128, 96)),
    batched=((16, 16, 8, 4),),
    convolutions=((2, 3, 8, 12, 3, 1), (1, 4, 4, 4, 1, 1), (2, 8, 16, 8, 3, 2)),
    attentions=((1, 2, 32, 16, True), (1, 1, 8, 8, True), (2, 2, 16, 32, False)),
    sweep_values=(2**12, 2**13, 2**14),
    stream_bytes=2**18,
    weight=(16, 16),
    experts=((16, 32, 16, 2),) * 3,
    quantized=((64, 64),),
)
BEFORE_KERNELS = 5  # four optimizers and a copy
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
    assert file.complete and file.skipped == tuple(lacking())
    assert (file.device.listed_as, file.device.threads) == ("cpu", torch.get_num_threads())
    assert file.device.versions["torch"] == torch.__version__
    assert set(file.compute.optimizer_s_per_parameter) == {"sgd", "momentum", "adam"}
    assert file.compute.fused_optimizer_s_per_parameter["adam"] > 0 < file.compute.operator_s
    calibrated = json.loads(
        simdist("predict --model alexnet --set cluster.calibration=calibration.json --json").stdout
    )
    assert "thread" in calibrated["assumed"]["cluster.gpu"]
    assert calibrated["step_s"] != predict({"model": "alexnet", "cluster": {"gpu": "cpu"}}).step_s


def test_a_shape_that_runs_out_of_memory_is_skipped_and_reported(simdist, small, monkeypatch):
    disturb(monkeypatch, lambda: torch.empty(2**60, dtype=torch.uint8), calls=[12])
    assert "out of memory" in " ".join(simdist(COMMAND).stdout.split())
    file = read_calibration("calibration.json")
    assert len(file.skipped) == 1 + len([*lacking()]) and file.complete and file.compute.constants


@pytest.mark.parametrize(
    ("which", "after", "fitted"), [(signal.SIGINT, 19, True), (signal.SIGTERM, 3, False)]
)
def test_an_interruption_keeps_both_the_timings_and_the_earlier_file(
    simdist, small, monkeypatch, which, after, fitted
):
    Path("calibration.json").write_text("earlier")
    disturb(monkeypatch, lambda: os.kill(os.getpid(), which), calls=[BEFORE_KERNELS + after])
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
    counts_fp8 = torch.ops.aten._scaled_mm in flop_registry  # not in torch 2.6
    for case in (one for one in cases if counts_fp8 or one.precision != "fp8"):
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


def test_a_whole_survey_finds_the_clocks_the_memory_and_the_experts_speed(monkeypatch, tmp_path):
    gpu, drafts = SimulatedGpu(), []
    gpu.hot_after_s, gpu.hot_speed, gpu.used_bytes = 0.2, 0.8, 2**30
    cuda = gpu.install(monkeypatch, gpus=2)
    cuda.precisions = ("bf16",)
    run_as(find_gpu("a100-80gb-sxm"), gpu, monkeypatch, grouped_speed=0.5)
    file = survey.calibrate_device(cuda, quick=True, keep=drafts.append)
    assert file.complete and file.skipped == tuple(lacking())
    assert file.compute.sustained_speed == {"bf16": pytest.approx(0.8)}
    assert (file.device.memory_bytes, file.device.context_bytes) == (cuda.memory_bytes, 2**30)
    if hasattr(torch, "_grouped_mm"):
        assert file.compute.constants["bf16"]["grouped_speed"] == pytest.approx(0.5, rel=0.05)
    assert [copy.gpus for copy in file.copies if copy.gpus] == [(0, 1), (1, 0)]
    assert drafts[-1].compute == file.compute and not any(copy.gpus for copy in drafts[-1].copies)


def test_a_kernel_that_kills_the_process_leaves_the_families_before_it(simdist, small, monkeypatch):
    time_case = survey.Survey._time_case
    monkeypatch.setattr(
        survey.Survey,
        "_time_case",
        lambda self, case: sys.exit(9) if "att" in case.family else time_case(self, case),
    )
    simdist(COMMAND, status=9)
    draft = read_calibration("calibration-draft.json")
    assert draft.compute.constants and not draft.complete
    assert {one.kernel for one in draft.compute.timings} >= {"product", "convolution"}


def test_another_jobs_memory_is_not_taken_for_the_context(monkeypatch):
    (gpu := SimulatedGpu()).used_bytes = 20 * 2**30
    measured = survey.Survey(gpu.install(monkeypatch), ON_A_GPU, THOROUGH)
    run_as(find_gpu("t4"), gpu, monkeypatch)
    dict(measured.tasks())["the host"]()
    assert measured.context_bytes is None and measured.operator_s


@pytest.mark.parametrize(
    ("name", "sms", "gib", "gfx", "listed", "more"),
    [
        ("AMD Instinct MI250X", 110, 64, "gfx90a:sramecc+:xnack-", "mi250x-gcd", set()),
        ("AMD Instinct MI300X", 304, 192, "gfx942:sramecc+:xnack-", "mi300x", {"tf32", "fp8"}),
        ("Radeon RX 7900 XTX", 48, 24, "gfx1100", None, set()),
    ],
)
def test_rocm_gets_only_the_kernels_that_it_has(monkeypatch, name, sms, gib, gfx, listed, more):
    amd = SimulatedGpu().install(monkeypatch, name, sms, gib, capability=(9, 4), gfx=gfx)
    assert (describe(amd).listed_as, generation_of(amd)) == (listed, "cdna")
    cases = list(cases_for(amd, ON_A_GPU))
    assert {case.precision for case in cases} == {"fp32", "fp16", "bf16"} | more
    assert {case.attention for case in cases} == {"flash2"} and describe(amd).versions["rocm"] == "6.4"
