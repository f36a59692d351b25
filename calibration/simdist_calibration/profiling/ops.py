"""PyTorch's operators as simdist's kernels."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor
from torch._ops import OpOverload

from simdist.models.kernels import Conv, Kernel, Matmul, Pointwise
from simdist_calibration.nets.net import tensors_in

PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
_FREE = ("empty", "new_empty", "_unsafe_view", "unsafe_split", "lift_fresh", "transpose_", "squeeze_")
_LOOK_UPS = frozenset({"embedding", "index", "index_select", "gather", "nll_loss_forward"})
# Memory-bound operators that PyTorch tags neither as pointwise nor as reductions, by a part of their names.
_MEMORY_BOUND = (
    *("_norm", "softmax", "_pool", "dropout", "_loss", "embedding", "upsample", "pad", "gelu", "glu"),
    *("copy", "cat", "stack", "repeat", "roll", "flip", "tril", "triu", "slice_", "select_", "index"),
    *("zero", "ones", "full", "fill", "arange", "scalar_tensor", "bernoulli", "rand", "hardswish"),
)


def name_of(op: OpOverload) -> str:
    return str(op.overloadpacket.__name__)


def is_free(op: OpOverload) -> bool:
    return op.is_view or name_of(op).startswith(_FREE)


def is_memory_bound(op: OpOverload) -> bool:
    tagged = any(tag.name in ("pointwise", "reduction") for tag in op.tags)
    return tagged or name_of(op) in _LOOK_UPS or any(part in name_of(op) for part in _MEMORY_BOUND)


def traffic(op: OpOverload, arguments: object, result: object) -> Pointwise:
    """Every operand read once, and every result written. A look-up reads only what it returns."""
    read = result if name_of(op) in _LOOK_UPS else arguments
    tensors = tensors_in([read, result])
    return Pointwise(sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors))


def product(left: Tensor, right: Tensor, *, has_weights: bool, backward: bool) -> Matmul:
    *batch, m, k = left.shape
    weight_gradient = backward and not has_weights and not batch
    return Matmul(m, right.shape[-1], k, math.prod(batch), has_weights or weight_gradient, weight_gradient)


def convolution(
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
