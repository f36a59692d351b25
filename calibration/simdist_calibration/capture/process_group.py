"""`torch.distributed` without other processes: every back end is a fake one, and this is rank 0."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import distributed
from torch.distributed import device_mesh, distributed_c10d
from torch.testing._internal.distributed.fake_pg import FakeStore

from simdist_calibration.capture.ending import refuse
from simdist_calibration.capture.recorder import Clock
from simdist_calibration.capture.tracer import Tracer, on_gpu
from simdist_calibration.nets.net import tensors_in

_CALLBACKS_STREAM = -1
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce", "broadcast")
_SAME_SAMPLES = ("tp", "cp", "sp", "tensor", "context", "tensor_parallel")  # names of a device mesh's axes


def fake_process_groups(tracer: Tracer, gpus: int) -> None:
    """Whatever size or rank the script asks for, it is rank 0 of `gpus`."""
    start, make_group, make_mesh = (
        distributed.init_process_group,
        distributed.new_group,
        device_mesh.DeviceMesh.__init__,
    )

    def init_process_group(*_: object, **__: object) -> None:
        start("fake", rank=0, world_size=gpus, store=FakeStore())

    def new_group(ranks: Any = None, timeout: Any = None, *_: object, **options: Any) -> Any:
        return make_group(ranks, timeout, group_desc=options.get("group_desc"))

    def init_mesh(mesh: Any, *args: Any, **kwargs: Any) -> None:
        make_mesh(mesh, *args, **kwargs)
        for axis, name in enumerate(mesh.mesh_dim_names or ()):
            if name in _SAME_SAMPLES:
                tracer.collectives.axes[name] = mesh.size(axis)

    def spawn(
        function: Callable[..., object], args: tuple[Any, ...] = (), nprocs: int = 1, *_: object, **__: object
    ) -> None:
        if gpus % nprocs:
            refuse(f"the script starts {nprocs} processes; give --gpus {nprocs}, or a multiple")
        function(0, *args)

    replacements = {"init_process_group": init_process_group, "new_group": new_group, **_OF_OBJECTS}
    for module in (distributed, distributed_c10d, device_mesh):
        vars(module).update({name: one for name, one in replacements.items() if hasattr(module, name)})
    device_mesh.DeviceMesh.__init__ = init_mesh  # type: ignore[method-assign, assignment]
    vars(torch.multiprocessing).update(spawn=spawn, start_processes=spawn)
    vars(distributed).update(
        is_nccl_available=lambda: True,
        get_backend=lambda *_, **__: "nccl",
        monitored_barrier=lambda *_, **__: None,
    )
    _note_waits(tracer)
    # DDP's statistics need CUDA's timers, which it starts once it has counted a forward pass.
    for owner, method in ("Logger", "set_runtime_stats_and_log"), ("Reducer", "prepare_for_forward"):
        setattr(getattr(distributed, owner), method, lambda _: None)


def _note_waits(tracer: Tracer) -> None:
    """A script may wait for a collective well before it reads the result."""
    recorder = tracer.recorder

    class Arriving(torch.futures.Future[Any]):
        """NCCL runs a callback, such as that of a DDP hook, on a stream of its own."""

        end: Clock

        def then(self, callback: Callable[[Any], Any]) -> Any:
            outer, recorder.stream = recorder.stream, _CALLBACKS_STREAM
            recorder.wait(recorder.stream, recorder.clock(outer) | self.end)
            try:
                result = callback(self)
                self.end = recorder.clock(recorder.stream)
            finally:
                recorder.stream = outer
            return arriving(result, self.end)

    def arriving(result: object, end: Clock) -> Arriving:
        future = Arriving()
        future.end = end
        future.set_result(result)
        tracer.expect([*filter(on_gpu, tensors_in(result))], end)
        return future

    class Started(distributed.Work):
        def __init__(self, work: Any) -> None:
            super().__init__()
            self._work, self._end = work, tracer.collectives.latest

        def get_future(self) -> Any:
            return arriving(self._work.get_future().value(), self._end)

        def wait(self, *_: object, **__: object) -> bool:
            recorder.wait(recorder.stream, self._end)
            return True

        def is_completed(self) -> bool:
            return True

    def noting(collective: Callable[..., Any]) -> Callable[..., Any]:
        def start(*args: Any, **kwargs: Any) -> Any:
            work = collective(*args, **kwargs)
            return work and Started(work)

        return start

    for name, collective in list(vars(distributed).items()):
        if name.startswith(_COLLECTIVES) and type(collective) is FunctionType and "object" not in name:
            setattr(distributed, name, noting(collective))


def _gather_objects(gathered: list[object], own: object, *_: object, **__: object) -> None:
    gathered[:] = [own] * len(gathered)


def _scatter_objects(
    received: list[object], scatter_object_input_list: list[object], *_: object, **__: object
) -> None:
    received[0] = scatter_object_input_list[0]


_OF_OBJECTS: dict[str, Callable[..., object]] = {
    "broadcast_object_list": lambda *_, **__: None,
    "all_gather_object": lambda object_list, obj, *_, **__: _gather_objects(object_list, obj),
    "gather_object": lambda obj, object_gather_list=None, *_, **__: _gather_objects(
        object_gather_list or [], obj
    ),
    "scatter_object_list": _scatter_objects,
}
