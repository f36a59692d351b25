"""Rank 0 of a job whose other ranks do not exist. Each of them is taken to be just like it."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed
from torch._ops import OpOverload
from torch.distributed import distributed_c10d

from simdist.scenario.schema import Collective
from simdist_calibration.capture.ending import caller, refuse
from simdist_calibration.capture.recorder import Clock
from simdist_calibration.capture.values import is_small
from simdist_calibration.nets.net import tensors_in
from simdist_calibration.operators import by_name, name_of

if TYPE_CHECKING:
    from simdist_calibration.capture.tracer import Tracer

# By a part of the operator's name, without underscores. A reduce or a gather to one rank is timed as to all.
_KINDS: dict[str, Collective] = {
    "reducescatter": "reduce_scatter",
    "reduce": "all_reduce",
    "gather": "all_gather",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "scatter": "broadcast",
}
Ranks = tuple[int, ...]

_DATA_PARALLEL = ("torch.distributed.fsdp", "torch.nn.parallel", "torch.distributed.algorithms")
_SUM = 0  # as c10d::ReduceOp numbers it
_LEAST_ACTIVATION_BYTES = 2**12


class CollectiveTracer:
    """Records collectives, and learns from them which ranks work on the same samples."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer = tracer
        self.axes: dict[str, int] = {}  # the sizes of a device mesh's tensor and context axes
        self._summing: set[Ranks] = set()  # that were seen to sum parts of one activation
        self._replicas: set[Ranks] = set()  # that DDP or FSDP joins, whatever else they sum
        self.latest: Clock = {}  # the end of the transfer that began last
        self._model_groups: set[str] = set()

    @property
    def lockstep(self) -> int:
        """The ranks that work on the same samples."""
        return max(math.prod(self.axes.values()), *map(len, self._summing - self._replicas), 1)

    @property
    def context(self) -> int:
        """Those of them that each get a part of every sequence."""
        return self.axes.get("cp") or self.axes.get("context") or 1

    def in_place(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Stands in for an operator of `torch.distributed`, whose first operand takes the result."""
        name = name_of(op)
        named = by_name(op, args, kwargs)
        results = [*tensors_in(args[0])]
        if name.startswith(("send", "recv")):
            refuse(
                f"the ranks send at {caller()}, as a pipeline's do, and only rank 0 is captured. "
                "Describe the job in a scenario, with parallel.pipeline"
            )
        if "barrier" not in name:
            group = distributed.ProcessGroup.unbox(named["process_group"])
            sources = [*tensors_in(args[1])] or results
            self._note(name, group, sources, results, is_async=named.get("async_op", True))
            if name.startswith("allreduce") and named["reduce_op"].op() == _SUM:
                for result in filter(self._tracer.values.knows, results):
                    self._tracer.values.of(result).detach().mul_(
                        1 if result.dtype == torch.bool else group.size()
                    )
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(results)  # DDP's reducer reads it
        work = torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
        return work if len(op._schema.returns) == 1 else (args[0], work)

    def functional(self, name: str, args: Sequence[Any], results: list[Tensor]) -> None:
        """Notes one of the operators that DTensors use, which return their results."""
        group = (
            args[-1]
            if isinstance(args[-1], distributed.ProcessGroup)
            else distributed_c10d._resolve_process_group(args[-1])  # type: ignore[attr-defined]
        )
        self._note(name, group, [*tensors_in(args[0])], results, is_async=True)

    def _note(
        self, name: str, group: Any, sources: list[Tensor], results: list[Tensor], *, is_async: bool
    ) -> None:
        tracer, recorder = self._tracer, self._tracer.recorder
        op = next(kind for part, kind in _KINDS.items() if part in name.replace("_", ""))
        self._follow_values(sources, results)
        if group.size() == 1 or not sources or tracer.part_of(sources[0]) is None:
            return
        tracer.touch(sources)
        size_bytes = max(sum(one.nbytes for one in side) for side in (sources, results))
        queue = group.group_name, tuple(distributed.get_process_group_ranks(group))
        if _is_called_from(_DATA_PARALLEL):
            cause = "gradient_sync"
            self._note_replicas(op, queue[1], sources, results)
        else:
            if tracer.modules_running and size_bytes >= _LEAST_ACTIVATION_BYTES:
                self._model_groups.add(group.group_name)
                if op in ("all_reduce", "reduce_scatter") and sources[0].ndim > 1:
                    self._summing.add(queue[1])
            cause = "model_traffic" if group.group_name in self._model_groups else "gradient_sync"
        self.latest = recorder.transfer(queue, op=op, size_bytes=size_bytes, cause=cause)
        if is_async:
            tracer.expect(results, self.latest)
        else:
            recorder.wait(recorder.stream, self.latest)

    def _note_replicas(
        self, op: Collective, ranks: Ranks, sources: list[Tensor], results: list[Tensor]
    ) -> None:
        if op == "all_gather":
            self._tracer.label(results, "gathered")
        elif op != "broadcast":
            self._tracer.label(sources, "gradients" if op == "all_reduce" else "gathered")
            self._replicas.add(ranks)

    def _follow_values(self, sources: list[Tensor], results: list[Tensor]) -> None:
        values = self._tracer.values
        if not sources or sources[0] is results[0]:
            return
        is_known = len(sources) == 1 and values.knows(sources[0]) and sources[0].numel()
        for result in results:
            if not (is_known and is_small(result) and result.numel()):
                values.forget(result)
            else:
                own = values.of(sources[0]).reshape(-1)
                alike = own.repeat(-(-result.numel() // own.numel()))[: result.numel()].view(result.shape)
                values.assign(result, alike)


def _is_called_from(modules: tuple[str, ...]) -> bool:
    """Whether the nearest caller beyond PyTorch's plumbing is one of these, or autograd, as DDP's is."""
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        module = frame.f_globals.get("__name__", "")
        if module.startswith(modules) or module.startswith("torch.autograd.graph"):
            return True
        if not module.startswith(("torch.", "simdist_calibration.")) or module.startswith(
            "torch.distributed.tensor"
        ):
            return False
    return False
