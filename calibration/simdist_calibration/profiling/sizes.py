"""What each layer holds, and the order in which its gradients become ready."""

from collections import defaultdict
from contextlib import ExitStack

import torch
from torch import Tensor

from simdist.models.profile import Timing
from simdist_calibration.nets.net import HALF_TYPES, Batch
from simdist_calibration.profiling.walk import Spot, Walk


def sized_layers(walk: Walk, batch: Batch) -> list[Timing]:
    """Runs the walk. Returns a row for each call of a layer, without its times."""
    module, ledger = walk.net.module, _Ledger(walk)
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


class _Ledger:
    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        module = walk.net.module
        self.counted = {storage_of(tensor) for tensor in (*module.parameters(), *module.buffers())}
        self.saved: list[tuple[Spot, int]] = []
        self.ready: dict[Tensor, Spot] = {}

    def save(self, tensor: Tensor) -> Tensor:
        # A saved tensor lives until the backward pass, so no other can take its address before then.
        if not (self.walk.spot.backward or storage_of(tensor) in self.counted or _is_cast_weight(tensor)):
            self.counted.add(storage_of(tensor))
            self.saved.append((self.walk.spot, tensor.untyped_storage().nbytes()))
        return tensor.detach()

    def finish(self, parameter: Tensor) -> None:
        self.ready.pop(parameter, None)
        self.ready[parameter] = self.walk.spot

    def rows(self) -> list[Timing]:
        """A shared parameter goes with the layer that completes its gradient: the first to use it."""
        walk, saved, gradients = self.walk, defaultdict(list), defaultdict(list)
        for spot, size_bytes in self.saved:
            saved[walk.row_of(spot)].append(size_bytes)
        for parameter, spot in self.ready.items():
            gradients[walk.row_of(spot)].append(self._bytes(parameter))
        frozen = self._frozen_bytes()
        return [
            Timing(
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
