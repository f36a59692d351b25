"""Follows a real pass from layer to layer: what each takes, and what each holds."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from simdist.models.profile import MeasuredLayer
from simdist.models.profile import MeasuredLayer as Row
from simdist_calibration.device import DeviceUnderTest
from simdist_calibration.nets.net import HALF_TYPES, Batch, Net, tensors_in
from simdist_calibration.timing import Effort, Timing, measure

THOROUGH = Effort(warm_up_s=0.3, sample_s=0.05, samples=12)
QUICK = Effort(warm_up_s=0.0, sample_s=0.004, samples=4)

_Seconds = NDArray[np.float64]


class TimedLayers(NamedTuple):
    layers: list[Row]
    pass_s: float  # forward and backward, without hooks
    spread: float

    @property
    def layers_s(self) -> float:
        return sum(layer.forward_s + layer.backward_s for layer in self.layers)


def time_layers(net: Net, batch_size: int, device: DeviceUnderTest, effort: Effort) -> TimedLayers:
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
    return TimedLayers(layers, statistics.median(plain_s), Timing.of(plain_s).spread)


def _pass_s(run: Callable[[], None], device: DeviceUnderTest) -> float:
    stop = device.start_clock()
    run()
    return stop()


def _layers_s(net: Net, batch: Batch, device: DeviceUnderTest) -> _Seconds:
    """By layer and direction."""
    marks: list[tuple[Position, _Mark]] = []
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

    def __init__(self, device: DeviceUnderTest) -> None:
        self.host_s = time.perf_counter()
        self.event = None if device.is_cpu else torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        if self.event is not None:
            self.event.record()

    def since(self, earlier: "_Mark") -> float:
        """Once the device has passed both."""
        if self.event is None or earlier.event is None:
            return self.host_s - earlier.host_s
        return float(earlier.event.elapsed_time(self.event)) / 1e3


# Autograd runs its nodes in the reverse of the order that made them, so a layer's backward pass begins at the
# node that made its output. Work between two layers counts with the second, and the loss with the last.


class Position(NamedTuple):
    """Where a pass is. `call` counts the layers that ran before; the loss comes after them all."""

    backward: bool
    call: int


class Call(NamedTuple):
    name: str
    layer: nn.Module
    output_bytes: int


class Walk:
    """`on_move` hears of each spot as the pass reaches it."""

    def __init__(self, net: Net, on_move: Callable[[Position], object] = lambda spot: None) -> None:
        self.net, self.on_move = net, on_move
        self.spot = Position(backward=False, call=0)
        self.calls: list[Call] = []

    def run(self, batch: Batch) -> None:
        with ExitStack() as hooks:
            for name, layer in self.net.layers.items():
                hooks.callback(layer.register_forward_hook(partial(self._leave, name)).remove)
            self.on_move(self.spot)
            loss = self.net.forward(batch)
            self._move(Position(backward=True, call=len(self.calls)))
            self.net.backward(loss)
        if not self.calls:  # a module that does all its work itself is one layer
            self.calls.append(Call("model", self.net.module, 0))

    def row_of(self, spot: Position) -> int:
        """Once the pass is over."""
        return min(spot.call, len(self.calls) - 1)

    def _leave(self, name: str, layer: nn.Module, _inputs: object, output: object) -> None:
        if self.spot.backward:  # checkpointing is redoing it
            return
        outputs = list(tensors_in(output))
        for tensor in outputs:
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(partial(self._return_to, len(self.calls)))
        self.calls.append(Call(name, layer, sum(tensor.nbytes for tensor in outputs)))
        self._move(Position(backward=False, call=len(self.calls)))

    def _return_to(self, call: int, _gradients: object) -> None:
        if self.spot.backward and call < self.spot.call:
            self._move(Position(backward=True, call=call))

    def _move(self, spot: Position) -> None:
        self.spot = spot
        self.on_move(spot)


def sized_layers(walk: Walk, batch: Batch) -> list[MeasuredLayer]:
    """Runs the walk. Returns a row for each call of a layer, without its times."""
    module, ledger = walk.net.module, _SizeLedger(walk)
    module.zero_grad()
    with ExitStack() as hooks:
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(ledger.save, lambda tensor: tensor))
        for parameter in module.parameters():
            if parameter.requires_grad:
                handle = parameter.register_post_accumulate_grad_hook(ledger.finish)  # type: ignore[no-untyped-call]
                hooks.callback(handle.remove)
        walk.run(batch)
    module.zero_grad()
    return ledger.rows()


class _SizeLedger:
    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        module = walk.net.module
        self.counted = {storage_of(tensor) for tensor in (*module.parameters(), *module.buffers())}
        self.saved: list[tuple[Position, int]] = []
        self.ready: dict[Tensor, Position] = {}

    def save(self, tensor: Tensor) -> Tensor:
        # A saved tensor lives until the backward pass, so no other can take its address before then.
        if not (self.walk.spot.backward or storage_of(tensor) in self.counted or _is_cast_weight(tensor)):
            self.counted.add(storage_of(tensor))
            self.saved.append((self.walk.spot, tensor.untyped_storage().nbytes()))
        return tensor.detach()

    def finish(self, parameter: Tensor) -> None:
        self.ready.pop(parameter, None)
        self.ready[parameter] = self.walk.spot

    def rows(self) -> list[MeasuredLayer]:
        """A shared parameter goes with the layer that completes its gradient: the first to use it."""
        walk, saved, gradients = self.walk, defaultdict(list), defaultdict(list)
        for spot, size_bytes in self.saved:
            saved[walk.row_of(spot)].append(size_bytes)
        for parameter, spot in self.ready.items():
            gradients[walk.row_of(spot)].append(self._bytes(parameter))
        frozen = self._frozen_bytes()
        return [
            MeasuredLayer(
                name=call.name,
                kind=type(call.layer).__name__.lower(),
                forward_s=0.0,
                backward_s=0.0,
                param_bytes=sum(gradients[row]) + frozen[row],
                output_bytes=call.output_bytes,
                saved_bytes=sum(saved[row]),
                working_bytes=2 * max([call.output_bytes, *saved[row]]),  # a gradient in, and one out
                gradient_bytes=tuple(gradients[row]),
            )
            for row, call in enumerate(walk.calls)
        ]

    def _frozen_bytes(self) -> list[int]:
        """By row, for parameters that got no gradient. Those of no layer go with the first."""
        calls = list(enumerate(self.walk.calls))
        row_of = {parameter: row for row, call in reversed(calls) for parameter in call.layer.parameters()}
        frozen = [0] * len(calls)
        for parameter in self.walk.net.module.parameters():
            if parameter not in self.ready:
                frozen[row_of.get(parameter, 0)] += self._bytes(parameter)
        return frozen

    def _bytes(self, parameter: Tensor) -> int:
        """As the profile's format counts them."""
        return parameter.numel() * (2 if self.walk.net.precision in HALF_TYPES else 4)


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)  # meta tensors have no data pointer


def _is_cast_weight(tensor: Tensor) -> bool:
    """Autocast's copy of a parameter, which simdist counts with the weights."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return False
    return hasattr(node.next_functions[0][0], "variable")  # it leads straight to a leaf
