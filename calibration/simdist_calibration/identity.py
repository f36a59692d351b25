"""Which of simdist's GPUs a device is, if any."""

from datetime import UTC, datetime

from simdist.hardware.gpus import find_gpu, identify_gpu
from simdist.scenario.calibration import MeasuredDevice
from simdist_calibration.device import Cuda, Device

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
    return "cpu" if device.is_cpu else identify_gpu(device.name, device.memory_bytes, device.processors)


def generation_of(device: Device) -> str:
    if listed := listed_name(device):
        return find_gpu(listed).generation
    assert isinstance(device, Cuda)
    if "amd" in device.name.lower():  # ROCm answers as CUDA, with capabilities of its own
        return "cdna"
    return next(name for first, name in _GENERATIONS if device.capability >= first)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
