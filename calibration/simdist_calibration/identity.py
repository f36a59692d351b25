"""Which of simdist's GPUs a device is, if any."""

import math
import re
from datetime import UTC, datetime

from simdist.hardware.gpus import find_gpu, gpu_names
from simdist.scenario.calibration import MeasuredDevice
from simdist_calibration.device import Cuda, Device

MEMORY_TOLERANCE = 0.13  # ECC and the driver keep some of what the datasheet counts

# Each generation's first compute capability, newest first.
_GENERATIONS = (
    ((10, 0), "blackwell"),
    ((9, 0), "hopper"),
    ((8, 9), "ada"),
    ((8, 0), "ampere"),
    ((7, 5), "turing"),
    ((7, 0), "volta"),
    ((6, 0), "pascal"),
    ((5, 0), "maxwell"),
    ((0, 0), "kepler"),
)


def describe(device: Device) -> MeasuredDevice:
    threads = device.processors if device.is_cpu else None
    return MeasuredDevice(
        name=device.name, listed_as=listed_name(device), threads=threads, versions=device.versions()
    )


def listed_name(device: Device) -> str | None:
    """The name in `simdist list gpus`. A slice of a GPU, or a variant with other figures, has none."""
    if device.is_cpu:
        return "cpu"
    words = re.findall(r"[a-z0-9]+", device.name.lower())
    spellings = {"".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}

    def is_it(name: str) -> bool:
        gpu = find_gpu(name)
        same_memory = math.isclose(gpu.memory_bytes, device.memory_bytes, rel_tol=MEMORY_TOLERANCE)
        return (
            re.split(r"-(?=\d+gb|sxm|pcie)", name)[0].replace("-", "") in spellings
            and gpu.sms == device.processors
            and same_memory
        )

    # The H100 NVL has the figures of a listed H100, and another power limit.
    found = [name for name in gpu_names() if is_it(name) and "nvl" not in words]
    form = "sxm" if any(word.startswith("sxm") for word in words) else "pcie"
    if len(found) > 1:
        found = [name for name in found if form in name]
    return found[0] if len(found) == 1 else None


def generation_of(device: Device) -> str:
    if listed := listed_name(device):
        return find_gpu(listed).generation
    assert isinstance(device, Cuda)
    if "amd" in device.name.lower():  # ROCm answers as CUDA, with capabilities of its own
        return "cdna"
    return next(name for first, name in _GENERATIONS if device.capability >= first)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
