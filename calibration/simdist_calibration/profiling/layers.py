"""Follows a real pass from layer to layer: what each takes, and what each holds."""

import math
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
from simdist_calibration.device import DeviceUnderTest, Moment
from simdist_calibration.nets.net import HALF_TYPES, Batch, Net, storage_of, tensors_in
from simdist_calibration.timing import Effort, Timing, measure

THOROUGH = Effort(warm_up_s=0.3, sample_s=0.05, samples=12)
QUICK = Effort(warm_up_s=0.0, sample_s=0.004, samples=4)

_Seconds = NDArray[np.float64]


class TimedLayers(NamedTuple):
    layers: list[MeasuredLayer]
    pass_s: float  # forward and backward, without hooks
    spread: float

    @property
    def layers_s(self) -> float:
        return sum(layer.forward_s + layer.backward_s for layer in self.layers)


class Position(NamedTuple):
    """Where a pass is. `call` counts the layers that ran before; the loss comes after them all."""

    backward: bool
    call: int


class _Call(NamedTuple):
    name: str
    layer: nn.Module
    output_bytes: int


class Walk:
    """One pass through a net, which tells `on_move` of each position as it reaches it.

    Autograd runs its nodes in the reverse of the order that made them, so a layer's backward pass begins at
    the node that made its output. Work between two layers counts with the second, and the loss with the last.
    """

    def __init__(self, net: Net, on_move: Callable[[Position], object] = lambda position: None) -> None:
        self.net, self.on_move = net, on_move
        self.position = Position(backward=False, call=0)
        self.calls: list[_Call] = []

    def run(self, batch: Batch) -> None:
        """Runs forward and backward once, and fills `calls`."""
        with ExitStack() as hooks:
            for name, layer in self.net.layers.items():
                hooks.callback(layer.register_forward_hook(partial(self._leave, name)).remove)
            self.on_move(self.position)
            loss = self.net.forward(batch)
            self._move(Position(backward=True, call=len(self.calls)))
            torch.autograd.backward(loss)
        if not self.calls:  # a module that does all its work itself is one layer
            self.calls.append(_Call("model", self.net.module, 0))

    def row_of(self, position: Position) -> int:
        """The index in `calls` that work at `position` counts with. Ask once the pass is over."""
        return min(position.call, len(self.calls) - 1)

    def _leave(self, name: str, layer: nn.Module, _inputs: object, output: object) -> None:
        if self.position.backward:  # checkpointing is redoing it
            return
        outputs = list(tensors_in(output))
        for tensor in outputs:
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(partial(self._return_to, len(self.calls)))
        self.calls.append(_Call(name, layer, sum(tensor.nbytes for tensor in outputs)))
        self._move(Position(backward=False, call=len(self.calls)))

    def _return_to(self, call: int, _gradients: object) -> None:
        if self.position.backward and call < self.position.call:
            self._move(Position(backward=True, call=call))

    def _move(self, position: Position) -> None:
        self.position = position
        self.on_move(position)


def time_layers(net: Net, batch_size: int, device: DeviceUnderTest, effort: Effort) -> TimedLayers:
    """Each layer's times and sizes. Raises `ValueError` if the layers change from pass to pass."""
    with device.torch_device:
        batch = net.batch(batch_size)
    rows = sized_layers(Walk(net), batch)

    def plain_pass() -> None:
        net.module.zero_grad()
        net.run_pass(batch)

    rough_s = measure(plain_pass, device, effort._replace(samples=2)).median_s  # after its warm-up
    plain_s, by_layer_s = [], []
    for _ in range(effort.samples * math.ceil(effort.sample_s / rough_s)):
        # In turns, so that a drifting clock slows both alike.
        stop = device.start_clock()
        plain_pass()
        plain_s.append(stop())
        by_layer_s.append(_layers_s(net, batch, device))
    net.module.zero_grad()
    if any(len(sample) != len(rows) for sample in by_layer_s):
        raise ValueError("it calls a different number of layers from one pass to the next")
    layers = [
        row._replace(forward_s=float(forward_s), backward_s=float(backward_s))
        for row, (forward_s, backward_s) in zip(rows, _typical(by_layer_s), strict=True)
    ]
    return TimedLayers(layers, *Timing.of(plain_s))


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


def _layers_s(net: Net, batch: Batch, device: DeviceUnderTest) -> _Seconds:
    """By layer and direction."""
    marks: list[tuple[Position, Moment]] = []
    walk = Walk(net, lambda position: marks.append((position, Moment(device))))
    marks.append((walk.position, Moment(device)))
    net.module.zero_grad()
    walk.run(batch)
    marks.append((walk.position, Moment(device)))
    seconds = np.zeros((len(walk.calls), 2))
    for (position, start), (_, end) in pairwise(marks):
        seconds[walk.row_of(position), int(position.backward)] += end.since(start)
    return seconds


def _typical(samples: list[_Seconds]) -> _Seconds:
    """The mean of the middling passes. Each layer's own median would drop the stalls that every pass has."""
    ordered, quarter = sorted(samples, key=lambda sample: sample.sum()), len(samples) // 4
    typical: _Seconds = np.mean(ordered[quarter : len(ordered) - quarter], axis=0)
    return typical


class _SizeLedger:
    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        module = walk.net.module
        self.counted = {storage_of(tensor) for tensor in (*module.parameters(), *module.buffers())}
        self.saved: list[tuple[Position, int]] = []
        self.ready: dict[Tensor, Position] = {}

    def save(self, tensor: Tensor) -> Tensor:
        # A saved tensor lives until the backward pass, so no other can take its address before then.
        if not (self.walk.position.backward or storage_of(tensor) in self.counted or _is_cast_weight(tensor)):
            self.counted.add(storage_of(tensor))
            self.saved.append((self.walk.position, tensor.untyped_storage().nbytes()))
        return tensor.detach()

    def finish(self, parameter: Tensor) -> None:
        self.ready.pop(parameter, None)
        self.ready[parameter] = self.walk.position

    def rows(self) -> list[MeasuredLayer]:
        """A shared parameter goes with the layer that completes its gradient: the first to use it."""
        walk, saved, gradients = self.walk, defaultdict(list), defaultdict(list)
        for position, size_bytes in self.saved:
            saved[walk.row_of(position)].append(size_bytes)
        for parameter, position in self.ready.items():
            gradients[walk.row_of(position)].append(self._bytes(parameter))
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


def _is_cast_weight(tensor: Tensor) -> bool:
    """Autocast's copy of a parameter, which simdist counts with the weights."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return False
    return hasattr(node.next_functions[0][0], "variable")  # it leads straight to a leaf
