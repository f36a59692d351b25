"""A module with its data and its loss: all that a training pass needs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from simdist.scenario.schema import Precision

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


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
        """As far as the loss."""
        with self.casting():
            if isinstance(batch.inputs, Mapping):
                output = self.module(**batch.inputs)
            else:
                output = self.module(*batch.inputs if isinstance(batch.inputs, tuple) else [batch.inputs])
            return self.loss(output, batch.targets)

    def backward(self, loss: Tensor) -> None:
        torch.autograd.backward(loss)

    def casting(self) -> AbstractContextManager[object]:
        """Mixed precision. The meta device has no autocast, so there the module itself is cast."""
        if self.precision in HALF_TYPES and self.place.type != "meta":
            return torch.autocast(self.place.type, HALF_TYPES[self.precision])
        return torch.autocast("cpu", enabled=False)


def tensors_in(value: object) -> Iterator[Tensor]:
    """However deep in lists, tuples and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)
