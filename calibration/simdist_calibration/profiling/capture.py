"""A model's kernels by shape, from a pass on the meta device, which does no arithmetic and holds no data."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Pointwise
from simdist.models.profile import MeasuredLayer
from simdist_calibration.nets.net import HALF_TYPES, Batch, Net, tensors_in
from simdist_calibration.profiling.layers import Position, Walk, sized_layers, storage_of

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
_FREE = ("empty", "new_empty", "_unsafe_view", "unsafe_split", "lift_fresh", "transpose_", "squeeze_")
_LOOK_UPS = frozenset({"embedding", "index", "index_select", "gather", "nll_loss_forward"})
# Memory-bound operators that PyTorch tags neither as pointwise nor as reductions, by a part of their names.
_MEMORY_BOUND = (
    *("_norm", "softmax", "_pool", "dropout", "_loss", "embedding", "upsample", "pad", "gelu", "glu"),
    *("copy", "cat", "stack", "repeat", "roll", "flip", "tril", "triu", "slice_", "select_", "index"),
    *("zero", "ones", "full", "fill", "arange", "scalar_tensor", "bernoulli", "rand", "hardswish"),
)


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
        layer._replace(kernels=tuple(_pooled(kernels[Position(backward, row)]) for backward in (False, True)))
        for row, layer in enumerate(layers)
    ]
    return Captured(layers, recorder.warnings)


def _pooled(kernels: list[Kernel]) -> tuple[Kernel, ...]:
    """Memory-bound kernels become one, since only their totals matter."""
    streams = [kernel.size_bytes for kernel in kernels if isinstance(kernel, Pointwise)]
    others = [kernel for kernel in kernels if not isinstance(kernel, Pointwise)]
    return (*others, Pointwise(sum(streams), len(streams))) if streams else tuple(others)


class _Recorder(TorchDispatchMode):
    def __init__(self, walk: Walk) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.walk = walk
        self.weights = set(map(storage_of, walk.net.module.parameters()))  # autograd saves detached views
        self.kernels: list[tuple[Position, Kernel]] = []
        self.warnings: set[str] = set()

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if not _is_free(op):
            self.note(*self._kernels_of(op, args, result))
        return result

    def note(self, *kernels: Kernel) -> None:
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
        if attn_mask is not None:
            self.warnings.add("Attention with a mask is timed as a fused kernel that skips nothing.")
        heads, kv_heads = (one.shape[-3] if one.ndim > 2 else 1 for one in (queries, keys))
        sizes = heads, kv_heads, queries.shape[-2], keys.shape[-2], queries.shape[-1]
        kernel = Attention(queries.shape[:-3].numel(), *sizes, causal=is_causal)
        return _FusedAttention.apply(self, kernel, queries, keys, values)  # type: ignore[no-untyped-call]

    def _kernels_of(self, op: OpOverload, args: Any, result: Any) -> list[Kernel]:
        name = _name_of(op)
        if name in _PRODUCTS:
            has_weights = any(storage_of(one) in self.weights for one in args[-2:])
            product = _matrix_product(
                *args[-2:], has_weights=has_weights, backward=self.walk.position.backward
            )
            return [product] if product.flops else []
        if name == "convolution":
            source, weight, bias, *settings = args
            kernel = _convolution(source, weight, result, settings, "forward")
            if not isinstance(kernel, Conv):
                self.warnings.add("Grouped, dilated, transposed and 3-D convolutions are timed as products.")
            return [kernel] if bias is None else [kernel, Pointwise(2 * result.nbytes)]
        if name == "convolution_backward":
            gradient, source, weight, _, *settings, wanted = args
            kernels = (
                _convolution(source, weight, gradient, settings, "input"),
                _convolution(source, weight, gradient, settings, "weights"),
                Pointwise(gradient.nbytes),
            )
            return [kernel for kernel, runs in zip(kernels, wanted, strict=True) if runs]
        if not _is_memory_bound(op):
            self.warnings.add(f"{name} is not understood, so it is timed only by the bytes that it moves.")
        return [_traffic(op, args, result)]


class _FusedAttention(torch.autograd.Function):
    """Saves what FlashAttention saves, and lays its output out as that does."""

    @staticmethod
    def forward(ctx: Any, recorder: _Recorder, kernel: Attention, *operands: Tensor) -> Tensor:
        queries, _, values = operands
        recorder.note(kernel)
        same_width = values.shape[-1] == queries.shape[-1]
        shape = *queries.shape[:-1], values.shape[-1]
        output = torch.empty_like(queries) if same_width else queries.new_empty(shape)
        ctx.recorder, ctx.kernel = recorder, kernel
        ctx.save_for_backward(*operands, output, queries.new_empty(shape[:-1], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        ctx.recorder.note(replace(ctx.kernel, backward=True))
        return None, None, *map(torch.empty_like, ctx.saved_tensors[:3])


def _name_of(op: OpOverload) -> str:
    return str(op.overloadpacket.__name__)


def _is_free(op: OpOverload) -> bool:
    return op.is_view or _name_of(op).startswith(_FREE)


def _is_memory_bound(op: OpOverload) -> bool:
    tagged = any(tag.name in ("pointwise", "reduction") for tag in op.tags)
    return tagged or _name_of(op) in _LOOK_UPS or any(part in _name_of(op) for part in _MEMORY_BOUND)


def _traffic(op: OpOverload, arguments: object, result: object) -> Pointwise:
    """Every operand read once, and every result written. A look-up reads only what it returns."""
    read = result if _name_of(op) in _LOOK_UPS else arguments
    tensors = tensors_in([read, result])
    return Pointwise(sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors))


def _matrix_product(left: Tensor, right: Tensor, *, has_weights: bool, backward: bool) -> Matmul:
    *batch, m, k = left.shape
    weight_gradient = backward and not has_weights and not batch
    return Matmul(m, right.shape[-1], k, math.prod(batch), has_weights or weight_gradient, weight_gradient)


def _convolution(
    source: Tensor,
    weight: Tensor,
    output: Tensor,
    settings: Sequence[Any],
    direction: Literal["forward", "input", "weights"],
) -> Kernel:
    """A `Conv` where simdist has one for these settings, and otherwise products of as many FLOPs."""
    stride, padding, dilation, transposed, _, groups = settings
    if source.ndim <= 4 and groups == 1 and not transposed and max(dilation) == 1 and len(set(stride)) == 1:
        batch, channels, *image = source.shape
        image, window, padding = [1, *image], [1, *weight.shape[2:]], [0, *_each(padding, len(image))]
        sides = (image[-2], image[-1]), (window[-2], window[-1]), stride[0], (padding[-2], padding[-1])
        return Conv(batch, channels, weight.shape[0], *sides, direction)
    maps = source if transposed else output
    forward = Matmul(
        maps.numel() // maps.shape[1], weight.shape[0] // groups, math.prod(weight.shape[1:]), groups
    )
    by_direction = {"input": forward.input_gradient(), "weights": forward.operand_gradient()}
    return by_direction.get(direction, forward)


def _each(values: Sequence[int], dimensions: int) -> list[int]:
    return list(values) * (dimensions // len(values))
