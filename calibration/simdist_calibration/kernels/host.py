"""Times what surrounds the kernels: the optimizer, and copies to the host and between GPUs."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch

from simdist.scenario.calibration import Copy
from simdist.scenario.schema import Optimizer
from simdist_calibration.device import Device
from simdist_calibration.timing import Effort, Timing, measure, rounded

Place = int | Literal["pinned", "pageable"]

WEIGHTS = 12
OPTIMIZERS: dict[Optimizer, Callable[[list[torch.Tensor]], torch.optim.Optimizer]] = {
    "sgd": partial(torch.optim.SGD, lr=1e-6),
    "momentum": partial(torch.optim.SGD, lr=1e-6, momentum=0.9),
    "adam": partial(torch.optim.AdamW, lr=1e-6),
}


def time_optimizer(name: Optimizer, weight: tuple[int, int], device: Device, effort: Effort) -> Timing:
    """For each parameter, in PyTorch's default implementation."""
    random = partial(torch.randn, device=device.torch_device)
    tensors = [random(size).requires_grad_() for size in (weight, weight[:1]) * WEIGHTS]
    for tensor in tensors:
        tensor.grad = torch.randn_like(tensor)
    seconds, spread = measure(OPTIMIZERS[name](tensors).step, device, effort)
    return Timing(seconds / sum(tensor.numel() for tensor in tensors), spread)


def copy_routes(device: Device) -> list[tuple[Place, Place]]:
    if device.is_cpu:
        return [("pageable", "pageable")]
    own = device.torch_device.index
    with_host: list[tuple[Place, Place]] = [
        ("pinned", own),
        (own, "pinned"),
        ("pageable", own),
        (own, "pageable"),
    ]
    return [*with_host, *itertools.permutations(range(torch.cuda.device_count()), 2)]


def time_copy(source: Place, target: Place, size_bytes: int, device: Device, effort: Effort) -> Copy:
    """`device` is the GPU that the copy is queued on: its source, unless that is the host."""
    work = partial(_buffer(target, size_bytes).copy_, _buffer(source, size_bytes), non_blocking=True)
    seconds, spread = measure(work, device, effort)
    p2p = None
    if isinstance(source, int) and isinstance(target, int):
        p2p = torch.cuda.can_device_access_peer(source, target)
    rate = rounded(size_bytes / seconds)
    return Copy(source=source, target=target, bytes_per_s=rate, spread=round(spread, 3), p2p=p2p)


def _buffer(place: Place, size_bytes: int) -> torch.Tensor:
    where = torch.device("cuda", place) if isinstance(place, int) else torch.device("cpu")
    return torch.empty(size_bytes, dtype=torch.uint8, device=where, pin_memory=place == "pinned").random_()
