"""Times a real pass layer by layer, and again without the hooks, to show what the hooks cost."""

import math
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from simdist.models.profile import Timing as Row
from simdist_calibration.device import Device
from simdist_calibration.nets.net import Batch, Net
from simdist_calibration.profiling.sizes import sized_layers
from simdist_calibration.profiling.walk import Spot, Walk
from simdist_calibration.timing import Effort, Timing, measure

THOROUGH = Effort(warm_up_s=0.3, sample_s=0.05, samples=12)
QUICK = Effort(warm_up_s=0.0, sample_s=0.004, samples=4)

_Seconds = NDArray[np.float64]


class Timed(NamedTuple):
    layers: list[Row]
    pass_s: float  # forward and backward, without hooks
    spread: float

    @property
    def layers_s(self) -> float:
        return sum(layer.forward_s + layer.backward_s for layer in self.layers)


def time_layers(net: Net, batch_size: int, device: Device, effort: Effort) -> Timed:
    with device.torch_device:
        batch = net.batch(batch_size)
    rows = sized_layers(Walk(net), batch)

    def plain_pass() -> None:
        net.module.zero_grad()
        net.backward(net.forward(batch))

    rough_s = measure(plain_pass, device, effort._replace(samples=2)).median_s  # after its warm-up
    plain_s, by_layer_s = [], []
    for _ in range(effort.samples * math.ceil(effort.sample_s / rough_s)):
        # In turns, so that a drifting clock slows both alike.
        plain_s.append(_pass_s(plain_pass, device))
        by_layer_s.append(_layers_s(net, batch, device))
    net.module.zero_grad()
    if any(len(sample) != len(rows) for sample in by_layer_s):
        raise ValueError("it calls a different number of layers from one pass to the next")
    layers = [
        row._replace(forward_s=float(forward_s), backward_s=float(backward_s))
        for row, (forward_s, backward_s) in zip(rows, _typical(by_layer_s), strict=True)
    ]
    return Timed(layers, statistics.median(plain_s), Timing.of(plain_s).spread)


def _pass_s(run: Callable[[], None], device: Device) -> float:
    stop = device.start_clock()
    run()
    return stop()


def _layers_s(net: Net, batch: Batch, device: Device) -> _Seconds:
    """By layer and direction."""
    marks: list[tuple[Spot, _Mark]] = []
    walk = Walk(net, lambda spot: marks.append((spot, _Mark(device))))
    marks.append((walk.spot, _Mark(device)))
    net.module.zero_grad()
    walk.run(batch)
    marks.append((walk.spot, _Mark(device)))
    device.synchronize()
    seconds = np.zeros((len(walk.calls), 2))
    for (spot, start), (_, end) in pairwise(marks):
        seconds[walk.row_of(spot), int(spot.backward)] += end.since(start)
    return seconds


def _typical(samples: list[_Seconds]) -> _Seconds:
    """The mean of the middling passes. Each layer's own median would drop the stalls that every pass has."""
    ordered, quarter = sorted(samples, key=lambda sample: sample.sum()), len(samples) // 4
    typical: _Seconds = np.mean(ordered[quarter : len(ordered) - quarter], axis=0)
    return typical


class _Mark:
    """The moment at which the device reaches what has been queued so far. Making one does not wait."""

    def __init__(self, device: Device) -> None:
        self.host_s = time.perf_counter()
        self.event = None if device.is_cpu else torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        if self.event is not None:
            self.event.record()

    def since(self, earlier: "_Mark") -> float:
        """Once the device has passed both."""
        if self.event is None or earlier.event is None:
            return self.host_s - earlier.host_s
        return float(earlier.event.elapsed_time(self.event)) / 1e3
