"""Notes which operator made, read and saved each tensor of a pass on the meta device."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from simdist.models.kernels import Kernel, Matmul
from simdist.models.model_trace import (
    Graph,
    TracedExperts,
    TracedKernels,
    TracedLinear,
    TracedOperator,
    TracedTensor,
    TracedWork,
)
from simdist.models.trace_cache import UntraceableError
from simdist.models.transformer_operators import UNNAMED
from simdist.scenario.lora_targets import targets_of
from simdist_calibration.capture.values import CPU, SHAPED_BY, Values
from simdist_calibration.nets.net import storage_of, tensors_in
from simdist_calibration.operators import Call, is_free, name_of, written_by
from simdist_calibration.profiling.shapes import KernelRecorder, pooled

RUNS_IN = torch.bfloat16
_MOST_OPERATORS = 20_000


class OpenGraph:
    """A graph while it is traced. Autograd numbers its nodes, and so ties their work to forward operators."""

    def __init__(self) -> None:
        self.tensors: list[TracedTensor] = []
        self.live: dict[int, Tensor] = {}  # by index; autograd says only later which need gradients
        self.latest: dict[int, int] = {}  # the index of each storage's present content
        self.operators: list[tuple[TracedOperator, list[int]]] = []  # each with its nodes
        self.output = 0


class GraphRecorder(KernelRecorder):  # type: ignore[no-untyped-call]
    """Operators go to `graph`. Small tensors that follow from the data keep real values, as in a capture."""

    def __init__(self, model: nn.Module, tokens: Tensor) -> None:
        super().__init__(model)
        self.graph, self.is_in_block = OpenGraph(), False
        self.values = Values(is_fake=lambda tensor: tensor.is_meta)
        self.used: set[int] = set()  # the storages of the parameters that some graph owns
        self._parameters = {storage_of(one): one for one in model.parameters()}
        self._targets = {
            storage_of(module.weight): _target(name)
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear)
        }
        self._batched = {storage_of(tokens)}
        self._alive: list[Tensor] = []  # or another could take a storage's id
        self._claimed, self._unclaimed = -1, list[int]()
        self._saved: dict[int, list[int]] = defaultdict(list)
        self._backward: dict[int, list[Kernel]] = defaultdict(list)

    def index(self, tensor: Tensor) -> int:
        """In the present graph. Of an earlier graph's tensor, it takes only the part that is read."""
        key, graph = storage_of(tensor), self.graph
        if key not in graph.latest:
            weight = None if key in self.used else self._parameters.get(key)
            self._add(tensor, tensor.numel() if weight is None else weight.numel(), weight)
        return graph.latest[key]

    def add(self, work: TracedWork, inputs: Iterable[Tensor], outputs: Sequence[Tensor]) -> None:
        """Appends an operator to the present graph."""
        inputs = [one for one in inputs if one.is_meta]
        read = tuple(dict.fromkeys(map(self.index, inputs)))
        if any(storage_of(one) in self._batched for one in inputs):
            self._batched.update(map(storage_of, outputs))
        made = tuple(self._add(one, one.untyped_storage().nbytes() // one.element_size()) for one in outputs)
        self.graph.operators.append((TracedOperator(read, made, work), self._unclaimed))
        self._unclaimed = []
        if len(self._alive) > _MOST_OPERATORS:
            raise UntraceableError(
                f"its code runs over {_MOST_OPERATORS:,} operators, as in a loop over tokens"
            )

    def take(self, looked_up: Tensor) -> None:
        """Starts afresh from the tokens' embeddings."""
        self._batched.add(storage_of(looked_up))
        self.graph.operators.clear()
        self.graph.latest.clear()

    def save(self, tensor: Tensor) -> Tensor:
        """Autograd's hook for what a node keeps."""
        if tensor.is_meta and (
            storage_of(tensor) in self.graph.latest or storage_of(tensor) not in self._parameters
        ):
            self._saved[_last_node()].append(self.index(tensor))
        return tensor

    def closed(self, graph: OpenGraph) -> Graph:
        """Once the backward pass has run."""
        tensors = [
            replace(one, needs_gradient=graph.live[at].requires_grad) for at, one in enumerate(graph.tensors)
        ]
        operators = []
        for operator, nodes in graph.operators:
            if isinstance(work := operator.work, TracedKernels):
                backward = pooled([kernel for node in nodes for kernel in self._backward[node]])
                saves = {one for node in nodes for one in self._saved[node]} & {
                    *operator.inputs,
                    *operator.outputs,
                }
                work = replace(work, backward=backward, saves=tuple(sorted(saves)))  # type: ignore[arg-type]
            operators.append(replace(operator, work=work))
        return Graph(tuple(tensors), _without_routers(operators, tensors), graph.output)

    def run(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Where the meta device has no answer, it comes from the known values."""
        name, values = name_of(op), self.values
        operands = [one for one in tensors_in([args, kwargs]) if one.is_meta]
        if operands and (name in ("_local_scalar_dense", "equal", "allclose") or kwargs.get("device") == CPU):
            return values.run(op, args, kwargs)
        if name == "index" and operands:
            args = args[0], [index for one in args[1] for index in self._as_indices(one)]
        if name in SHAPED_BY and operands and kwargs.get("output_size") is None:
            return tree_map_only(Tensor, self._lifted, values.run(op, args, kwargs))
        result = op(*args, **kwargs)
        if not is_free(op) and not self.is_backward:
            results = [one for one in tensors_in(result) if one.is_meta]
            if results:
                values.follow(op, args, kwargs, results, written_by(op, args, kwargs))
        if (node := _last_node()) > self._claimed:  # a view's backward pass counts with the next operator
            self._claimed = node
            self._unclaimed.append(node)
        return result

    def note(self, call: Call, kernels: list[Kernel]) -> None:
        """Makes a forward call an operator, and files a backward one under its node."""
        name, operands = name_of(call.op), [*tensors_in([call.args, call.kwargs])]
        if any(one.dtype == torch.float32 for one in operands):
            kernels = [
                replace(one, wide=True, quantized=False) if isinstance(one, Matmul) else one
                for one in kernels
            ]
        made = [
            one
            for one in written_by(call.op, call.args, call.kwargs) or tensors_in(call.result)
            if one.is_meta
        ]
        if call.backward:
            if name not in ("add", "add_"):  # a tape sums gradients itself
                self._backward[torch._C._current_autograd_node()._sequence_nr()] += kernels
        elif linear := self._linear(name, operands):
            self.used.update(storage_of(one) for one in operands if one is not operands[-2])
            self.add(linear, operands[-2:-1], made)
        elif made:
            self.add(TracedKernels(name, tuple(kernels), (), ()), operands, made)  # type: ignore[arg-type]

    def _linear(self, name: str, operands: list[Tensor]) -> TracedLinear | None:
        """The first use of a block's whole `nn.Linear`, in the model's own type."""
        if name not in ("mm", "addmm") or not self.is_in_block:
            return None
        *_, rows, matrix = operands
        key = storage_of(matrix)
        if (
            key not in self._targets
            or key in self.used
            or matrix.numel() != self._parameters[key].numel()
            or not rows.numel()
        ):
            return None
        return TracedLinear(self._targets[key], len(rows), len(matrix), matrix.shape[1], name == "addmm")

    def _add(self, tensor: Tensor, values: int, weight: Tensor | None = None) -> int:
        key, graph = storage_of(tensor), self.graph
        value_bytes = None if tensor.dtype == RUNS_IN else tensor.element_size()
        shape = None if weight is None else tuple(weight.shape)
        self.used.update([key] if shape is not None else [])
        self._alive.append(tensor)
        graph.latest[key] = index = len(graph.tensors)
        graph.live[index] = tensor
        graph.tensors.append(TracedTensor(values, value_bytes, key in self._batched, False, shape))
        return index

    def _as_indices(self, index: Tensor | None) -> Sequence[Tensor | None]:
        if index is None or index.dtype != torch.bool:
            return [index]
        return [self._lifted(one) for one in self.values.of(index).nonzero().unbind(1)]

    def _lifted(self, real: Tensor) -> Tensor:
        tensor = torch.empty_like(real, device="meta")
        self.values.assign(tensor, real)
        return tensor


def _last_node() -> int:
    return int(torch._C._autograd._get_sequence_nr()) - 1


def _target(module_name: str) -> str:
    """A matrix that joins several targets goes by the first."""
    try:
        return max(targets_of(module_name.rpartition(".")[2]), key=lambda name: name in ("q", "up"))
    except ValueError:
        return UNNAMED


def _without_routers(
    operators: list[TracedOperator], tensors: list[TracedTensor]
) -> tuple[TracedOperator, ...]:
    """simdist's experts bring a router of their own: the last product of its shape before their weighing."""
    kept: list[TracedOperator] = []
    shape: tuple[int, int] | None = None
    sources: set[int] = set()
    for one in reversed(operators):
        if isinstance(one.work, TracedExperts):
            shape, sources = (one.work.experts, one.work.hidden), set(one.inputs[1:])
        elif sources.intersection(one.outputs):
            others = tuple(index for index in one.inputs if tensors[index].weight_shape != shape)
            is_linear = isinstance(one.work, TracedLinear) and (one.work.outputs, one.work.inputs) == shape
            if is_linear or others != one.inputs:
                kept.append(TracedOperator(others, one.outputs, TracedKernels("router", (), (), ())))
                sources = set()
                continue
            sources.update(one.inputs)
        kept.append(one)
    return tuple(reversed(kept))
