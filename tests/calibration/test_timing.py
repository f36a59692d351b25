import itertools

import pytest

from simdist import ScenarioError

torch = pytest.importorskip("torch")

from torch.torch_version import TorchVersion

from simdist_calibration.device import generation_of, listed_name, open_device, torch_lacks
from simdist_calibration.timing import THOROUGH, Effort, Timing, measure, rotating
from tests.calibration.simulated_cuda import CLOCK_HZ, SimulatedGpu


@pytest.fixture
def gpu():
    return SimulatedGpu()


@pytest.fixture
def cuda(gpu, monkeypatch):
    return gpu.install(monkeypatch)


@pytest.mark.parametrize("seconds", [2e-5, 1e-3, 0.4])
def test_a_kernel_takes_its_warm_time_on_the_device(gpu, cuda, seconds):
    timing = measure(gpu.kernel(seconds), cuda, hide_launches=True)
    assert timing == pytest.approx((seconds, 0.0), rel=1e-6, abs=1e-9)
    assert gpu.host_s >= gpu.idle_at_s


def test_without_a_warm_up_the_slow_clock_would_show(gpu, cuda):
    assert measure(gpu.kernel(1e-4), cuda, Effort(0.0, 1e-3, 5)).median_s > 1.9e-4


def test_work_that_was_queued_before_does_not_count(gpu, cuda):
    gpu.kernel(30.0)()
    assert measure(gpu.kernel(1e-3), cuda).median_s == pytest.approx(1e-3, rel=1e-3)


def test_the_host_sets_the_pace_unless_launches_are_hidden(gpu, cuda):
    gpu.ramp_s = 0.0
    assert measure(gpu.kernel(1e-6), cuda).median_s == pytest.approx(gpu.launch_s, rel=1e-3)
    assert measure(gpu.kernel(1e-6), cuda, hide_launches=True).median_s == pytest.approx(1e-6)


def test_buffers_take_turns_so_that_none_stays_in_the_cache(gpu, cuda):
    buffers = itertools.count(1)
    works = rotating(lambda: gpu.kernel(1e-3, next(buffers)), cuda.cache_bytes / 2, cuda)
    assert len(works) == 4
    assert measure(works, cuda).median_s == pytest.approx(1e-3, rel=1e-3)


def test_ranks_that_agree_make_equally_many_calls(monkeypatch):
    def calls(seconds):
        gpu = SimulatedGpu()
        measure(gpu.kernel(seconds), gpu.install(monkeypatch), THOROUGH, agree=lambda own: 0.01)
        return len(gpu.launched)

    assert calls(1e-4) == calls(3e-3)


def test_a_rank_does_not_time_its_wait_for_one_with_a_slower_host(monkeypatch):
    """The other rank's GPU reaches each sample's first collective 1.2 ms after this one."""
    gpu = SimulatedGpu(ramp_s=0.0)
    cuda, collective, late = gpu.install(monkeypatch), gpu.kernel(1e-5), []
    monkeypatch.setattr(
        torch.cuda, "_sleep", lambda cycles: late.append(gpu.queue(cycles / CLOCK_HZ) + 1.2e-3)
    )

    def work():
        gpu.idle_at_s = max([gpu.idle_at_s, *late[-1:]])
        collective()

    assert measure(work, cuda, hide_launches=True).median_s == pytest.approx(1e-5)


def test_ranks_hold_their_gpus_equally_long(monkeypatch):
    def holds(launch_s):
        gpu, cycles = SimulatedGpu(launch_s), []
        cuda = gpu.install(monkeypatch)
        monkeypatch.setattr(torch.cuda, "_sleep", cycles.append)
        measure(gpu.kernel(1e-5), cuda, hide_launches=True, agree=lambda own: 0.01)
        return cycles

    assert holds(5e-6) == holds(2e-5)


def test_one_disturbed_sample_moves_neither_the_median_nor_the_spread():
    assert Timing.of([1.0, 1.0, 9.0, 1.0, 1.0]) == (1.0, 0.0)
    assert Timing.of([1.0, 2.0, 3.0, 4.0, 5.0]) == (3.0, 2 / 3)


def test_a_gpu_that_another_job_holds_draws_a_warning(gpu, cuda):
    assert cuda.rivals() is None
    gpu.used_bytes = 20 * 2**30
    assert "20 GiB" in cuda.rivals()


@pytest.mark.parametrize(
    ("name", "sms", "gib", "capability", "listed", "generation"),
    [
        ("NVIDIA H100 80GB HBM3", 132, 79.1, (9, 0), "h100-sxm", "hopper"),
        ("NVIDIA H100 PCIe", 114, 79.1, (9, 0), "h100-pcie", "hopper"),
        ("NVIDIA H100 NVL", 132, 93.1, (9, 0), "h100-nvl", "hopper"),
        ("NVIDIA A100-SXM4-40GB", 108, 39.4, (8, 0), "a100-40gb-sxm", "ampere"),
        ("NVIDIA A100 80GB PCIe", 108, 79.2, (8, 0), "a100-80gb-pcie", "ampere"),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 42, 39.3, (8, 0), None, "ampere"),
        ("NVIDIA A10G", 80, 22.0, (8, 6), "a10g", "ampere"),
        ("NVIDIA RTX A6000", 84, 47.5, (8, 6), "rtx-a6000", "ampere"),
        ("NVIDIA GeForce RTX 4090", 128, 23.6, (8, 9), "rtx4090", "ada"),
        ("NVIDIA GeForce RTX 5090", 170, 31.4, (12, 0), "rtx5090", "rtx-blackwell"),
        ("NVIDIA GeForce RTX 5080", 84, 15.5, (12, 0), None, "rtx-blackwell"),
        ("Tesla T4", 40, 14.6, (7, 5), "t4", "turing"),
    ],
)
def test_which_gpu_it_is(gpu, monkeypatch, name, sms, gib, capability, listed, generation):
    cuda = gpu.install(monkeypatch, name, sms, gib, capability)
    assert (listed_name(cuda), generation_of(cuda)) == (listed, generation)


@pytest.mark.parametrize(
    ("name", "cause"), [("cuda:1", "no cuda:1"), ("tpu", "expected"), ("cpu:0", "expected")]
)
def test_a_device_that_is_not_there(cuda, name, cause):
    with pytest.raises(ScenarioError, match=cause):
        open_device(name)


@pytest.mark.parametrize(("version", "left_out"), [("2.6.0+cu118", True), ("2.9.1", True), ("2.10.0", False)])
def test_only_pipelines_need_a_later_torch_on_a_gpu(monkeypatch, version, left_out):
    cuda = SimulatedGpu().install(monkeypatch)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    lacking = [name for name in ("ddp", "fsdp", "gpipe", "1f1b", "ps") if torch_lacks(name, cuda)]
    assert lacking == ["gpipe", "1f1b"] * left_out
