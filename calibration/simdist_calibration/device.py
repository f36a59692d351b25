"""The device under test. A GPU and a CPU differ only in their clocks and in what they say of themselves."""

import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch

from simdist.errors import refusal
from simdist.formatting import format_size
from simdist.hardware.gpus import find_gpu, identify_gpu
from simdist.scenario.calibration import MeasuredDevice
from simdist.scenario.schema import Precision
from simdist_calibration.launchers import placement

_FASTEST_CLOCK_HZ = 3e9  # a GPU waits by counting cycles, so it waits at least as long as it is asked to
_USUAL_CPU_CACHE_BYTES = 32 * 2**20
_IDLE_GPU_BYTES = 1.5 * 2**30  # this process's own context, and a desktop
_TIMED_PACKAGES = "transformers", "peft", "bitsandbytes"
_THE_CPU = '--device cpu (in Python, device="cpu")'
_RETRY = "If another job was running, the timings are too slow; calibrate again without it."

# The first compute capability with hardware for each.
_PRECISIONS: dict[Precision, tuple[int, int]] = {
    "fp32": (0, 0),
    "tf32": (8, 0),
    "fp16": (5, 3),
    "bf16": (8, 0),
    "fp8": (8, 9),
}
# ROCm's capabilities mean something else. These begin the names of the architectures that have each
# (torch 2.13: cuda/__init__.py, testing/_internal/common_cuda.py).
_AMD_PRECISIONS: dict[Precision, tuple[str, ...]] = {
    "fp32": ("",),
    "tf32": ("gfx94", "gfx95"),
    "fp16": ("",),
    "bf16": ("",),
    "fp8": ("gfx94", "gfx95", "gfx120"),
}
_INFINITY_CACHE_BYTES = 256 * 2**20  # of an MI300 and later; it lies behind the L2 cache that PyTorch reports
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
# Each generation's first compute capability, newest first.
_GENERATIONS = (
    ((12, 0), "rtx-blackwell"),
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


class DeviceUnderTest:
    """Where tensors go. The controls of a queue do nothing here, which suits a device that has none."""

    torch_device: torch.device
    name: str
    memory_bytes: int
    cache_bytes: int  # of the last level; data must outgrow it to be read from memory
    processors: int  # a GPU's SMs, or the threads that PyTorch uses on a CPU
    precisions: tuple[Precision, ...]  # those that it has hardware for

    @property
    def is_cpu(self) -> bool:
        return self.torch_device.type == "cpu"

    def start_clock(self) -> Callable[[], float]:
        """Starts a clock behind the work that is already queued.

        The function returned waits for what was queued since, and gives the seconds that it took.
        """
        start = Moment(self)
        return lambda: Moment(self).since(start)

    def synchronize(self) -> None:
        """Waits until all queued work is done."""

    def hold(self, seconds: float) -> None:
        """Keeps the device waiting, so that the host can queue work ahead of it."""

    def release_memory(self) -> None:
        """Hands back what the allocator has cached."""

    def select(self) -> None:
        """Makes it the device that the clock is on. It is from the start, until another is opened."""

    def used_bytes(self) -> int | None:
        """Of a GPU's memory, what any process holds now, its context included."""
        return None

    def rivals(self) -> str | None:
        """A warning, if something else seems to be using it. Ask before starting any work."""
        raise NotImplementedError

    def versions(self) -> dict[str, str]:
        """The versions of the software that timings depend on, by name."""
        versions = {"torch": str(torch.__version__), "system": f"{platform.system()} {platform.release()}"}
        for package in _TIMED_PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        return versions


class Cuda(DeviceUnderTest):
    """One GPU, under CUDA or ROCm. Opening it selects it."""

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.torch_device = torch.device("cuda", index)
        self.select()
        self.name = properties.name
        self.memory_bytes = properties.total_memory
        self.cache_bytes = properties.L2_cache_size
        self.processors = properties.multi_processor_count
        self.capability: tuple[int, int] = properties.major, properties.minor
        self.precisions = tuple(name for name, first in _PRECISIONS.items() if self.capability >= first)
        self.amd_architecture: str = properties.gcnArchName if torch.version.hip else ""
        if amd := self.amd_architecture:
            self.precisions = tuple(name for name, has in _AMD_PRECISIONS.items() if amd.startswith(has))
        if amd.startswith(("gfx94", "gfx95")):
            self.cache_bytes = _INFINITY_CACHE_BYTES

    def synchronize(self) -> None:
        """Waits for every stream of this GPU."""
        torch.cuda.synchronize(self.torch_device)

    def hold(self, seconds: float) -> None:
        """Queues a kernel that spins for at least `seconds`."""
        torch.cuda._sleep(int(seconds * _FASTEST_CLOCK_HZ))  # type: ignore[no-untyped-call]

    def release_memory(self) -> None:
        """Empties PyTorch's caching allocator."""
        torch.cuda.empty_cache()

    def select(self) -> None:
        """Makes it CUDA's current device, to which events and the wait in `hold` go."""
        torch.cuda.set_device(self.torch_device)

    def used_bytes(self) -> int:
        """As the driver counts it."""
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.torch_device)
        return total_bytes - free_bytes

    def rivals(self) -> str | None:
        """A warning, if more of its memory is in use than an idle GPU holds."""
        if (used_bytes := self.used_bytes()) < _IDLE_GPU_BYTES:
            return None
        return f"{format_size(used_bytes, binary=True)} of the GPU's memory was in use. {_RETRY}"

    def versions(self) -> dict[str, str]:
        """Also those of the driver, CUDA and cuDNN, or of ROCm."""
        if self.amd_architecture:
            return super().versions() | {"rocm": str(torch.version.hip), "gfx": self.amd_architecture}
        return super().versions() | {
            "driver": _nvidia_driver(),
            "cuda": str(torch.version.cuda),
            "cudnn": str(torch.backends.cudnn.version()),  # type: ignore[no-untyped-call]
        }


class CpuUnderTest(DeviceUnderTest):
    """The host's CPU, on as many threads as PyTorch uses. Its work is done when a call returns."""

    def __init__(self) -> None:
        self.torch_device = torch.device("cpu")
        self.name = _after("model name", Path("/proc/cpuinfo")) or platform.processor() or platform.machine()
        self.memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self.cache_bytes = _cpu_cache_bytes()
        self.processors = torch.get_num_threads()
        self.precisions = ("fp32",)

    def rivals(self) -> str | None:
        """A warning, if the load average leaves too few cores for PyTorch's threads."""
        # This process is one of the load, since it has just imported PyTorch.
        load, cores = os.getloadavg()[0], os.cpu_count() or 1
        if load - 1 + self.processors <= cores:
            return None
        return f"The load average was {load:.1f}, on {cores} cores. {_RETRY}"

    def versions(self) -> dict[str, str]:
        """Also the vector instructions that PyTorch uses."""
        return super().versions() | {"instructions": torch.backends.cpu.get_cpu_capability()}


class Moment:
    """The moment at which the device reaches what has been queued so far. Making one does not wait."""

    def __init__(self, device: DeviceUnderTest) -> None:
        self.host_s = time.perf_counter()
        self.event = None if device.is_cpu else torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        if self.event is not None:
            self.event.record()

    def since(self, earlier: "Moment") -> float:
        """The seconds from `earlier` to this moment, waiting until the device has reached it."""
        if self.event is None or earlier.event is None:
            return self.host_s - earlier.host_s
        self.event.synchronize()
        return float(earlier.event.elapsed_time(self.event)) / 1e3


def open_device(name: str = "cuda") -> DeviceUnderTest:
    """Opens `cpu`, `cuda` or `cuda:N`. Under a launcher, plain `cuda` is the GPU of the local rank.

    It never falls back on the CPU: a missing GPU raises a `ScenarioError` that names the flag.
    """
    index = gpu_index(name)
    return CpuUnderTest() if index is None else Cuda(index)


def gpu_index(name: str) -> int | None:
    """The GPU that `open_device` would open, or None for the CPU. It refuses alike, but takes no memory."""
    kind, colon, number = name.strip().lower().partition(":")
    if kind == "cpu" and not colon:
        return None
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise refusal("--device", f"expected cuda, cuda:N or cpu, not {name!r}")
    if not torch.cuda.is_available():
        lack = "finds no GPU" if torch.version.cuda or torch.version.hip else "has neither CUDA nor ROCm"
        raise refusal("--device", f"PyTorch {torch.__version__} {lack}; to measure the CPU, pass {_THE_CPU}")
    count = torch.cuda.device_count()
    has_its_own = count == 1 and any(map(os.environ.get, _VISIBLE))  # as under `srun --gpus-per-task 1`
    index = int(number or (0 if has_its_own else placement().local_rank))
    if index >= count:
        raise refusal("--device", f"there is no cuda:{index}; the last GPU here is cuda:{count - 1}")
    return index


def describe(device: DeviceUnderTest) -> MeasuredDevice:
    """The device as a calibration file records it."""
    return MeasuredDevice(
        name=device.name,
        listed_as=listed_name(device),
        threads=device.processors if device.is_cpu else None,
        memory_bytes=None if device.is_cpu else device.memory_bytes,
        versions=device.versions(),
    )


def listed_name(device: DeviceUnderTest) -> str | None:
    """The name in `simdist list gpus`. A slice of a GPU, or a variant with other figures, has none."""
    return "cpu" if device.is_cpu else identify_gpu(device.name, device.memory_bytes, device.processors)


def generation_of(device: DeviceUnderTest) -> str:
    """The row of the kernel constants that the device starts from, such as `ampere`."""
    if listed := listed_name(device):
        return find_gpu(listed).generation
    assert isinstance(device, Cuda)
    if device.amd_architecture:
        return "cdna"
    return next(name for first, name in _GENERATIONS if device.capability >= first)


def torch_lacks(strategy: str, device: DeviceUnderTest) -> str | None:
    """Why this PyTorch is too old to train on `device` with one of the check's strategies, if it is."""
    if strategy in ("gpipe", "1f1b") and torch.__version__ < "2.10":  # which can drop a schedule's outputs
        return "it needs torch 2.10 or later"
    if strategy == "fsdp" and device.is_cpu and not hasattr(torch.cpu.Stream, "record_event"):
        return f"torch {torch.__version__} shards only on GPUs"
    return None


def now() -> str:
    """The time in UTC, as a calibration file records it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. The CPU's allocator, cuBLAS and cuDNN say so only in words."""
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")
    worded = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return worded or isinstance(error, torch.cuda.OutOfMemoryError | MemoryError)


@contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """Leaves the block quietly if it runs out of memory."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise


def first_line(error: BaseException) -> str:
    """The gist of one of PyTorch's errors, which run to many lines."""
    return str(error).partition("\n")[0]


def cause_of(error: BaseException) -> str:
    """Why a measurement failed, in a few words."""
    return "out of memory" if is_out_of_memory(error) else first_line(error)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8").splitlines()
    except OSError:
        return []


def _after(label: str, path: Path) -> str:
    return next((line.partition(":")[2].strip() for line in _lines(path) if line.startswith(label)), "")


def _nvidia_driver() -> str:
    words = _after("NVRM version", Path("/proc/driver/nvidia/version")).split()
    return next((word for word in words if word[0].isdecimal() and "." in word), "unknown")


def _cpu_cache_bytes() -> int:
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = [int(line[:-1]) * 2**10 for path in files for line in _lines(path) if line.endswith("K")]
    return max(sizes, default=_USUAL_CPU_CACHE_BYTES)
