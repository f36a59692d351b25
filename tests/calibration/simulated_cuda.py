"""A GPU with known costs that runs behind its host, in place of `torch.cuda`. No real time passes."""

from types import SimpleNamespace

import torch

from simdist.cost.kernels import KernelTimer
from simdist_calibration import device, timing
from simdist_calibration.kernels import cases, survey

CLOCK_HZ = 1.5e9


class SimulatedGpu:
    """Its clock is slow until it has worked for `ramp_s`, and the first launch on a buffer allocates."""

    def __init__(self, launch_s=5e-6, ramp_s=0.05, first_launch_s=0.5):
        self.launch_s, self.ramp_s, self.first_launch_s = launch_s, ramp_s, first_launch_s
        self.host_s = self.idle_at_s = self.worked_s = 0.0
        self.launched = []
        self.used_bytes = 5e8
        self.hot_after_s, self.hot_speed, self.run_s = 1e9, 1.0, 0.0  # one kernel's long run slows it

    def kernel(self, seconds, buffer=0):
        self.run_s = 0.0

        def launch():
            self.host_s += self.launch_s if buffer in self.launched else self.first_launch_s
            self.launched.append(buffer)
            cached = self.launched[-2:] == [buffer, buffer] and buffer != 0
            taken_s = seconds * (2 if self.worked_s < self.ramp_s else 1) * (0.3 if cached else 1)
            taken_s /= self.hot_speed if self.run_s > self.hot_after_s else 1
            self.worked_s, self.run_s = self.worked_s + taken_s, self.run_s + taken_s
            self.queue(taken_s)

        return launch

    def queue(self, seconds):
        self.idle_at_s = max(self.idle_at_s, self.host_s) + seconds
        return self.idle_at_s

    def wait_until(self, moment_s):
        self.host_s = max(self.host_s, moment_s)

    def install(
        self,
        monkeypatch,
        name="NVIDIA A100-SXM4-80GB",
        sms=108,
        gib=79.2,
        capability=(8, 0),
        gfx=None,
        gpus=1,
    ):
        properties = SimpleNamespace(
            name=name,
            total_memory=int(gib * 2**30),
            L2_cache_size=40 * 2**20,
            multi_processor_count=sms,
            major=capability[0],
            minor=capability[1],
            gcnArchName=gfx or name,
        )
        calls = {
            "is_available": lambda: True,
            "device_count": lambda: gpus,
            "set_device": lambda index: None,
            "get_device_properties": lambda index: properties,
            "mem_get_info": lambda index: (
                properties.total_memory - self.used_bytes,
                properties.total_memory,
            ),
            "Event": lambda enable_timing=False: Event(self, enable_timing),
            "synchronize": lambda index: self.wait_until(self.idle_at_s),
            "_sleep": lambda cycles: self.queue(cycles / CLOCK_HZ),
            "empty_cache": lambda: None,
            "can_device_access_peer": lambda source, target: True,
        }
        for call, stand_in in calls.items():
            monkeypatch.setattr(torch.cuda, call, stand_in)
        monkeypatch.setattr(torch.version, "hip", gfx and "6.4")
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.host_s))
        return device.open_device("cuda")


def run_as(true, gpu, monkeypatch, grouped_speed=1.0):
    """The survey's work takes `gpu` as long as the kernel model says of `true`, and makes no tensor."""

    def work(case, _device):
        seconds = sum(map(KernelTimer.of(true, *case.setup).seconds, case.kernels))
        return gpu.kernel(seconds / (grouped_speed if case.family == "grouped" else 1))

    def copy(place, size_bytes):
        return SimpleNamespace(copy_=lambda *_, **__: gpu.kernel(size_bytes / 2e10)())

    monkeypatch.setattr(cases.KernelCase, "work", work)
    monkeypatch.setattr(survey, "time_operator", lambda *_: 3e-5)
    monkeypatch.setattr(survey, "_buffer", copy)
    monkeypatch.setattr(survey.Survey, "_weights", lambda _: [torch.zeros(1)])
    monkeypatch.setattr(survey.Survey, "_s_per_parameter", lambda *_: 3e-11)


class Event:
    def __init__(self, gpu, enable_timing):
        assert enable_timing
        self.gpu = gpu

    def record(self):
        self.reached_s = self.gpu.queue(0.0)

    def synchronize(self):
        self.gpu.wait_until(self.reached_s)

    def elapsed_time(self, end):
        if end.reached_s > self.gpu.host_s:
            raise RuntimeError("CUDA error: device not ready")
        return (end.reached_s - self.reached_s) * 1e3
