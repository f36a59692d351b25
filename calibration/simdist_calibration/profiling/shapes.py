"""A model's kernels by shape, from a pass on the meta device, which does no arithmetic and holds no data."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from simdist.models.kernels import Kernel, Pointwise
from simdist.models.profile import MeasuredLayer
from simdist_calibration.nets.net import HALF_TYPES, Batch, Net, storage_of, tensors_in
from simdist_calibration.operators import Call, is_free, kernels_of_call
from simdist_calibration.profiling.layers import Position, Walk, sized_layers


class Captured(NamedTuple):
    layers: list[MeasuredLayer]
    warnings: set[str]


def capture(net: Net, batch_size: int) -> Captured:
    """The layers of `net`, which must be on the meta device, with their kernels in place of times."""
    value_type = HALF_TYPES.get(net.precision, torch.float32)
    net.module.to(value_type)
    with torch.device("meta"):
        inputs, targets = net.batch(batch_size)
        inputs = tree_map_only(Tensor, lambda x: x.to(value_type) if x.is_floating_point() else x, inputs)
    recorder = _Recorder(walk := Walk(net))
    # Left alone, attention on meta tensors falls apart into products that ignore causality.
    with torch.library._scoped_library("aten", "IMPL") as library, recorder:
        library.impl("scaled_dot_product_attention", recorder.attend, "AutogradMeta")
        layers = sized_layers(walk, Batch(inputs, targets))
    kernels: dict[Position, list[Kernel]] = defaultdict(list)
    for position, kernel in recorder.kernels:
        kernels[Position(position.backward, walk.row_of(position))].append(kernel)
    layers = [
        layer._replace(kernels=tuple(pooled(kernels[Position(backward, row)]) for backward in (False, True)))
        for row, layer in enumerate(layers)
    ]
    return Captured(layers, recorder.warnings)


def pooled(kernels: list[Kernel]) -> tuple[Kernel, ...]:
    """Memory-bound kernels become one, since only their totals matter."""
    streams = [kernel.size_bytes for kernel in kernels if isinstance(kernel, Pointwise)]
    others = [kernel for kernel in kernels if not isinstance(kernel, Pointwise)]
    return (*others, Pointwise(sum(streams), len(streams))) if streams else tuple(others)


class KernelRecorder(TorchDispatchMode):
    """Within it, each operator that launches kernels is handed to `note`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.weights = set(map(storage_of, module.parameters()))  # autograd saves detached views
        self.warnings: set[str] = set()

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = self.run(op, args, kwargs or {})
        if not is_free(op):
            call = Call(
                op, args, kwargs or {}, result, lambda one: storage_of(one) in self.weights, self.is_backward
            )
            kernels, doubt = kernels_of_call(call)
            self.note(call, kernels)
            self.warnings |= (
                {f"Only estimated: {doubt}."}
                if doubt and any(one.is_meta for one in tensors_in(result))
                else set()
            )
        return result

    @property
    def is_backward(self) -> bool:
        return torch._C._current_autograd_node() is not None

    def run(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The operator's result."""
        return op(*args, **kwargs)

    def note(self, call: Call, kernels: list[Kernel]) -> None:
        """Keeps what is wanted of one call."""
        raise NotImplementedError


class _Recorder(KernelRecorder):  # type: ignore[no-untyped-call]
    def __init__(self, walk: Walk) -> None:
        super().__init__(walk.net.module)
        self.walk = walk
        self.kernels: list[tuple[Position, Kernel]] = []

    def note(self, call: Call, kernels: list[Kernel]) -> None:
        self.kernels += [(self.walk.position, kernel) for kernel in kernels]

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: object,
    ) -> Any:
        """One fused kernel, in any precision, since a profile may be timed in another."""
        if attn_mask is not None:
            self.warnings.add("Attention with a mask is timed as a fused kernel that skips nothing.")
        operands = (one.reshape(-1, *(1, *one.shape)[-3:]) for one in (queries, keys, values))
        attended = torch.ops.aten._scaled_dot_product_flash_attention(*operands, dropout_p, is_causal)[0]
        return attended.reshape(*queries.shape[:-1], -1)
