"""Timed waits in place of a device's work: a stand-in for a GPU, and a worker that is slow on purpose."""

import random
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from simdist.job.job import Job, TimedLayer
from simdist.models.profile import MeasuredLayer
from simdist_calibration.nets.net import Batch, Net, tensors_in

_VALUE_BYTES = 4


def stand_in(layers: Sequence[MeasuredLayer], batch: int, place: torch.device) -> Net:
    """A net with a profile's weights and outputs, in fp32, whose passes only wait for the profile's times."""
    hollow = OrderedDict[str, nn.Module]((str(n), _HollowLayer(one, batch)) for n, one in enumerate(layers))
    return Net("stand-in", _StandIn(hollow).to(place), hollow, _empty_batch, lambda output, _: output[0, 0])


def set_pace(net: Net, job: Job, rank: int, jitter: float) -> None:
    """Slows the net as the job's `slow_gpus` slow this rank. Only a stand-in can also have `jitter`."""
    pace, chance = 1 / job.unevenness.speeds.get(rank, 1.0), random.Random(rank)
    if isinstance(net.module, _StandIn):
        net.module.draw_pace = lambda: pace * chance.lognormvariate(-(jitter**2) / 2, jitter)
    elif pace > 1:
        for layer, timed in zip(net.layers.values(), job.layers, strict=True):
            layer.register_forward_hook(partial(_linger, timed, pace - 1))


def _linger(timed: TimedLayer, share: float, _layer: nn.Module, _inputs: object, made: object) -> None:
    """Adds a share of the layer's times. The backward wait comes before its gradients can be sent."""
    output = next(tensors_in(made))
    wait = partial(_wait, output.device)
    wait(share * timed.forward.seconds)
    if output.grad_fn:
        output.grad_fn.register_prehook(lambda _: wait(share * timed.backward.seconds))


def _wait(place: torch.device, seconds: float) -> None:
    if place.type == "cuda":  # or the work that is queued would hide the wait
        torch.cuda.current_stream(place).synchronize()
    time.sleep(seconds)


class _StandIn(nn.Sequential):
    draw_pace: Callable[[], float] = staticmethod(lambda: 1.0)

    def forward(self, input: Tensor) -> Tensor:
        pace = self.draw_pace()
        for layer in self:
            input = layer(input, pace)
        return input


class _HollowLayer(nn.Module):
    def __init__(self, row: MeasuredLayer, batch: int) -> None:
        super().__init__()
        ready_bytes = (row.param_bytes,) if row.gradient_bytes is None else row.gradient_bytes
        sizes = (round(size_bytes / _VALUE_BYTES) for size_bytes in reversed(ready_bytes))
        self.tensors = nn.ParameterList(torch.zeros(size) for size in sizes if size)
        self.row, self.width = row, max(round(row.output_bytes / _VALUE_BYTES / batch), 1)

    def forward(self, inputs: Tensor, pace: float = 1.0) -> Tensor:
        times_s = pace * self.row.forward_s, pace * self.row.backward_s
        output: Tensor = _Waiting.apply(times_s, self.width, inputs, *self.tensors)  # type: ignore[no-untyped-call]
        return output


class _Waiting(torch.autograd.Function):
    """Gives zeros, forward and backward. Making them is part of the wait."""

    @staticmethod
    def forward(ctx: Any, times_s: tuple[float, float], width: int, *operands: Tensor) -> Tensor:
        with _lasting(times_s[0]):
            ctx.backward_s, ctx.shapes = times_s[1], [operand.shape for operand in operands]
            return operands[0].new_zeros(len(operands[0]), width)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with _lasting(ctx.backward_s):
            return None, None, *map(gradients[0].new_zeros, ctx.shapes)


@contextmanager
def _lasting(seconds: float) -> Iterator[None]:
    end_s = time.perf_counter() + seconds
    yield
    time.sleep(max(end_s - time.perf_counter(), 0.0))


def _empty_batch(size: int) -> Batch:
    """The inputs take a gradient, so that even a first layer without weights has a backward pass."""
    return Batch(torch.zeros(size, 1, requires_grad=True), torch.zeros(size))
