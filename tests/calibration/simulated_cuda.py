"""A GPU with known costs that runs behind its host, in place of `torch.cuda`. No real time passes."""

from types import SimpleNamespace

import torch

from simdist_calibration import device, timing

CLOCK_HZ = 1.5e9


class SimulatedGpu:
    """Its clock is slow until it has worked for `ramp_s`, and the first launch on a buffer allocates."""

    def __init__(self, launch_s=5e-6, ramp_s=0.05, first_launch_s=0.5):
        self.launch_s, self.ramp_s, self.first_launch_s = launch_s, ramp_s, first_launch_s
        self.host_s = self.idle_at_s = self.worked_s = 0.0
        self.launched = []
        self.used_bytes = 5e8

    def kernel(self, seconds, buffer=0):
        def launch():
            self.host_s += self.launch_s if buffer in self.launched else self.first_launch_s
            self.launched.append(buffer)
            cached = self.launched[-2:] == [buffer, buffer] and buffer != 0
            taken_s = seconds * (2 if self.worked_s < self.ramp_s else 1) * (0.3 if cached else 1)
            self.worked_s += taken_s
            self.queue(taken_s)

        return launch

    def queue(self, seconds):
        self.idle_at_s = max(self.idle_at_s, self.host_s) + seconds
        return self.idle_at_s

    def wait_until(self, moment_s):
        self.host_s = max(self.host_s, moment_s)

    def install(self, monkeypatch, name="NVIDIA A100-SXM4-80GB", sms=108, gib=79.2, capability=(8, 0)):
        properties = SimpleNamespace(
            name=name,
            total_memory=int(gib * 2**30),
            L2_cache_size=40 * 2**20,
            multi_processor_count=sms,
            major=capability[0],
            minor=capability[1],
        )
        calls = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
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
        }
        for call, stand_in in calls.items():
            monkeypatch.setattr(torch.cuda, call, stand_in)
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.host_s))
        return device.open_device("cuda")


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
