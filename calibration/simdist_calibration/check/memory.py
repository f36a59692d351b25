"""The most memory that a training step has allocated, as PyTorch's allocator counts it."""

import gc
import os
from collections.abc import Callable
from itertools import accumulate

import torch
from torch.autograd import profiler

from simdist_calibration.check.trainings import Step
from simdist_calibration.device import Device

SETTLING_STEPS = 2  # the first makes the optimizer's state, and the second lays DDP's buckets out anew
_WATCHED = "watched step"


def start_watched(start: Callable[[], Step], device: Device) -> tuple[Step, int]:
    """Starts a training. Returns its step, and the peak of all that it holds during a settled step."""
    gc.collect()
    return _on_cpu(start) if device.is_cpu else _on_gpu(start, device.torch_device)


def _settled(start: Callable[[], Step]) -> Step:
    step = start()
    for _ in range(SETTLING_STEPS):
        step()
    gc.collect()
    return step


def _on_gpu(start: Callable[[], Step], gpu: torch.device) -> tuple[Step, int]:
    before = torch.cuda.memory_allocated(gpu)
    step = _settled(start)
    torch.cuda.reset_peak_memory_stats(gpu)
    step()
    return step, torch.cuda.max_memory_allocated(gpu) - before


def _on_cpu(start: Callable[[], Step]) -> tuple[Step, int]:
    """The CPU's allocator keeps no totals, but it tells the profiler of every block."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with profiler.profile(profile_memory=True) as watching:
        step = _settled(start)
        with profiler.record_function(_WATCHED):
            step()
    events = sorted(watching.kineto_results.events(), key=lambda event: event.start_ns())
    levels = list(accumulate(event.nbytes() if event.name() == "[memory]" else 0 for event in events))
    first = next(index for index, event in enumerate(events) if event.name() == _WATCHED)
    return step, max(levels[first:])
