"""A module with its data and its loss, and the optimizers: all that a training step needs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from simdist.scenario.schema import Optimizer, Precision

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

LEARNING_RATE = 1e-6  # learning the one batch by heart would bring on denormals, which slow a CPU
OPTIMIZERS: dict[Optimizer, Callable[[Iterable[Tensor]], torch.optim.Optimizer]] = {
    "sgd": partial(torch.optim.SGD, lr=LEARNING_RATE),
    "momentum": partial(torch.optim.SGD, lr=LEARNING_RATE, momentum=0.9),
    "adam": partial(torch.optim.AdamW, lr=LEARNING_RATE),
}


class Batch(NamedTuple):
    inputs: Any  # a tensor, a tuple of arguments, or a mapping of keyword arguments
    targets: Tensor | None = None


@dataclass(frozen=True)
class Net:
    name: str
    module: nn.Module
    layers: Mapping[str, nn.Module]  # none inside another
    batch: Callable[[int], Batch]  # random samples, on the module's device
    loss: Callable[[Any, Any], Tensor]  # of the module's output and the targets
    precision: Precision = "fp32"

    @property
    def place(self) -> torch.device:
        return next(self.module.parameters()).device

    def forward(self, batch: Batch) -> Tensor:
        """The loss, in mixed precision if asked. The meta device has no autocast: there, cast the module."""
        half = HALF_TYPES.get(self.precision) if self.place.type != "meta" else None
        with torch.autocast(self.place.type, half) if half else nullcontext():
            if isinstance(batch.inputs, Mapping):
                output = self.module(**batch.inputs)
            else:
                output = self.module(*batch.inputs if isinstance(batch.inputs, tuple) else [batch.inputs])
            return self.loss(output, batch.targets)

    def run_pass(self, batch: Batch) -> None:
        """Runs forward and backward, adding to the parameters' gradients."""
        torch.autograd.backward(self.forward(batch))


def storage_of(tensor: Tensor) -> int:
    """An id that is the same for all views of one allocation."""
    return int(tensor.untyped_storage()._cdata)  # meta tensors have no data pointer


def tensors_in(value: object) -> Iterator[Tensor]:
    """The tensors in `value`, however deep in lists, tuples and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)
