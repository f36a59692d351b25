"""Follows one forward and backward pass from layer to layer.

Autograd runs its nodes in the reverse of the order that made them, so a layer's backward pass begins at the
node that made its output. Work between two layers counts with the second, and the loss with the last.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from torch import nn

from simdist_calibration.nets.net import Batch, Net, tensors_in


class Spot(NamedTuple):
    """Where a pass is. `call` counts the layers that ran before; the loss comes after them all."""

    backward: bool
    call: int


class Call(NamedTuple):
    name: str
    layer: nn.Module
    output_bytes: int


class Walk:
    """`on_move` hears of each spot as the pass reaches it."""

    def __init__(self, net: Net, on_move: Callable[[Spot], object] = lambda spot: None) -> None:
        self.net, self.on_move = net, on_move
        self.spot = Spot(backward=False, call=0)
        self.calls: list[Call] = []

    def run(self, batch: Batch) -> None:
        with ExitStack() as hooks:
            for name, layer in self.net.layers.items():
                hooks.callback(layer.register_forward_hook(partial(self._leave, name)).remove)
            self.on_move(self.spot)
            loss = self.net.forward(batch)
            self._move(Spot(backward=True, call=len(self.calls)))
            self.net.backward(loss)
        if not self.calls:  # a module that does all its work itself is one layer
            self.calls.append(Call("model", self.net.module, 0))

    def row_of(self, spot: Spot) -> int:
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
        self._move(Spot(backward=False, call=len(self.calls)))

    def _return_to(self, call: int, _gradients: object) -> None:
        if self.spot.backward and call < self.spot.call:
            self._move(Spot(backward=True, call=call))

    def _move(self, spot: Spot) -> None:
        self.spot = spot
        self.on_move(spot)
