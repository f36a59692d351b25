"""`torch.cuda` for a card that is not there."""

import itertools
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.cuda.nccl
from torch._subclasses import fake_tensor

from simdist.hardware.gpus import Gpu
from simdist_calibration.capture.recorder import Clock, Recorder

# What a script finds when it asks. AMD's cards and the unknown answer as an A100 does.
_CAPABILITIES = {
    **{"kepler": (3, 7), "maxwell": (5, 2), "pascal": (6, 0), "volta": (7, 0), "turing": (7, 5)},
    **{"ada": (8, 9), "hopper": (9, 0), "blackwell": (10, 0), "rtx-blackwell": (12, 0)},
}
_USUAL_PROPERTIES = {
    **{"is_integrated": 0, "is_multi_gpu_board": 0, "uuid": 0, "warp_size": 32, "clock_rate": 1_410_000},
    **{"max_threads_per_multi_processor": 2048, "L2_cache_size": 40 * 2**20, "memory_bus_width": 5120},
    **{"shared_memory_per_block": 48 * 2**10, "shared_memory_per_multiprocessor": 164 * 2**10},
}
_DOING_NOTHING = """
    _lazy_init init set_device set_device_index set_device_idx empty_cache ipc_collect set_sync_debug_mode
    manual_seed manual_seed_all seed seed_all set_rng_state set_rng_state_all
    reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats
    set_per_process_memory_fraction _record_memory_history _dump_snapshot
"""
_CUDA_VERSION, _NCCL_VERSION = "12.8", (2, 27, 5)  # scripts ask for these before they dare to use bf16


def fake_cuda(recorder: Recorder, gpu: Gpu) -> None:
    """Replaces all that would talk to a driver. Streams and events report to the recorder."""
    answers = _answers(recorder, gpu) | _streams(recorder)
    for module in (
        torch.cuda,
        torch.cuda.memory,
        torch.cuda.random,
        torch.accelerator,
        torch.accelerator.memory,
    ):
        vars(module).update({name: one for name, one in answers.items() if hasattr(module, name)})
    vars(torch.cuda.nvtx).update(dict.fromkeys(["range_push", "range_pop", "mark"], _nothing))
    vars(torch).update(Generator=_Generator, Event=answers["Event"])
    vars(torch._C).update(_cuda_getCurrentRawStream=lambda _: 0, _cuda_clearCublasWorkspaces=_nothing)
    vars(fake_tensor).update(init_gpu_context=_nothing)
    fake_tensor.FakeTensorMode.avoid_device_init = True  # type: ignore[method-assign, assignment]
    torch._C._set_only_lift_cpu_tensors(True)
    vars(torch.cuda).update(default_generators=(torch.Generator(),))
    vars(torch.cuda.nccl).update(version=lambda: _NCCL_VERSION)
    vars(torch.version).update(cuda=torch.version.cuda or _CUDA_VERSION)
    _profile_only_the_cpu()


def set_device_count(gpus: int) -> None:
    """Of the script's node."""
    for module in (torch.cuda, torch.accelerator):
        vars(module).update(device_count=lambda: gpus)


def _profile_only_the_cpu() -> None:
    make: Any = torch.autograd.profiler.profile.__init__

    def init(profiler: Any, *args: Any, **options: Any) -> None:
        make(profiler, *args, **options | {"use_device": None, "use_cuda": False, "use_cpu": True})

    torch.autograd.profiler.profile.__init__ = init  # type: ignore[method-assign, assignment]


def _nothing(*_: object, **__: object) -> None:
    pass


def _answers(recorder: Recorder, gpu: Gpu) -> dict[str, Any]:
    major, minor = _CAPABILITIES.get(gpu.generation, (8, 0))
    name, total = f"NVIDIA {gpu.name.upper()}", int(gpu.memory_bytes)
    card = SimpleNamespace(
        **_USUAL_PROPERTIES,
        name=name,
        major=major,
        minor=minor,
        total_memory=total,
        multi_processor_count=gpu.sms,
        memory_clock_rate=round(
            gpu.memory_bytes_per_s * 8 / _USUAL_PROPERTIES["memory_bus_width"] / 2e3
        ),  # kHz
    )
    fixed = {
        **dict.fromkeys(_DOING_NOTHING.split()),
        **dict.fromkeys(["current_device", "current_device_index", "current_device_idx", "utilization"], 0),
        **dict.fromkeys(["_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["is_available", "is_initialized"], True),
        "is_current_stream_capturing": False,
        "is_tf32_supported": major >= 8,
        "device_count": 1,
        "current_accelerator": torch.device("cuda"),
        "get_device_properties": card,
        "get_device_name": name,
        "get_device_capability": (major, minor),
        "mem_get_info": (total, total),
        "memory_summary": "",
    }

    def peak_bytes(*_: object, **__: object) -> int:
        return recorder.step.peak_bytes

    def statistics(*_: object, **__: object) -> dict[str, int]:
        kinds = itertools.product(("active", "allocated", "reserved"), ("current", "peak"))
        return defaultdict(int) | {f"{kind}_bytes.all.{when}": peak_bytes() for kind, when in kinds}

    return {name: (lambda *_, answer=answer, **__: answer) for name, answer in fixed.items()} | {
        **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda *_, **__: recorder.live_bytes),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], peak_bytes),
        "memory_stats": statistics,
        "is_bf16_supported": lambda including_emulation=True: gpu.has_bf16 or including_emulation,
        "get_rng_state": lambda *_, **__: torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": list,
        "synchronize": lambda *_, **__: recorder.synchronize(),
    }


def _streams(recorder: Recorder) -> dict[str, Any]:
    numbers = itertools.count()

    class Event:
        def __init__(self, *_: object, **__: object) -> None:
            self.clock: Clock = {}

        def record(self, stream: "Stream | None" = None) -> None:
            self.clock = recorder.clock(stream.number if stream else recorder.stream)

        def wait(self, stream: "Stream | None" = None) -> None:
            recorder.wait(stream.number if stream else recorder.stream, self.clock)

        def synchronize(self) -> None:
            recorder.synchronize(self.clock)

        def query(self) -> bool:
            return True

        def elapsed_time(self, _: object) -> float:
            return 1.0

    class Stream:
        device, cuda_stream = torch.device("cuda", 0), 0

        def __init__(self, *_: object, **__: object) -> None:
            self.number = self.stream_id = next(numbers)
            self._outer: list[int] = []
            made[self.number] = self

        def __enter__(self) -> Self:
            self._outer.append(recorder.stream)
            recorder.stream = self.number
            return self

        def __exit__(self, *_: object) -> None:
            recorder.stream = self._outer.pop()

        def wait_stream(self, other: "Stream") -> None:
            recorder.wait(self.number, recorder.clock(other.number))

        def wait_event(self, event: Event) -> None:
            event.wait(self)

        def record_event(self, event: Event | None = None) -> Event:
            (event := event or Event()).record(self)
            return event

        def synchronize(self) -> None:
            recorder.synchronize(recorder.clock(self.number))

        def query(self) -> bool:
            return True

        def is_capturing(self) -> bool:
            return False

    made: dict[int, Stream] = {}
    main = Stream()
    return {
        "Event": Event,
        "Stream": Stream,
        "stream": lambda stream: stream or nullcontext(),
        "set_stream": lambda stream: setattr(recorder, "stream", stream.number),
        "current_stream": lambda *_, **__: made[recorder.stream],
        "default_stream": lambda *_, **__: main,
    }


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """Whatever device is named, it draws on the CPU."""

    def __new__(cls, device: object = None) -> Any:
        return torch._C.Generator()
