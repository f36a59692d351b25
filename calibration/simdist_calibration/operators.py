"""PyTorch's operators as simdist's kernels, and the choice that a CUDA build makes for attention."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Pointwise
from simdist_calibration.nets.net import tensors_in

aten = torch.ops.aten

_FREE = (
    *("empty", "new_empty", "_unsafe_view", "unsafe_split", "lift_fresh", "set_", "resize_", "record_stream"),
    *("wait_tensor", "_wrap_tensor_autograd", "is_pinned", "promote_types", "_reshape_alias"),
)
_LOOK_UPS = frozenset({"embedding", "index", "index_select", "gather"})  # they read only what they return
_OVERWRITING = (
    "copy_",
    "fill_",
    "zero_",
    "_foreach_copy_",
    "_foreach_zero_",
    "normal_",
    "uniform_",
    "bernoulli_",
)
_SHAPE_ONLY = (
    "zeros_like",
    "ones_like",
    "full_like",
    "rand_like",
    "randn_like",
    "new_zeros",
    "new_ones",
    "new_full",
)
# Memory-bound operators that PyTorch tags neither as pointwise nor as reductions, by a part of their names.
_MEMORY_BOUND = (
    *("_norm", "softmax", "_pool", "dropout", "_loss", "embedding", "upsample", "pad", "gelu", "glu", "silu"),
    *(
        "copy",
        "cat",
        "stack",
        "repeat",
        "roll",
        "flip",
        "tril",
        "triu",
        "slice_",
        "select_",
        "index",
        "scatter",
    ),
    *("zero", "ones", "full", "fill", "arange", "scalar_tensor", "bernoulli", "rand", "hardswish", "normal"),
    *(
        "_foreach",
        "_fused_adam",
        "_fused_sgd",
        "_amp_",
        "cum",
        "uniform",
        "mean",
        "_backward",
        "gather",
        "equal",
    ),
    *(
        "cross_entropy",
        "where",
        "one_hot",
        "linspace",
        "eye",
        "hist",
        "bincount",
        "topk",
        "sort",
        "polar",
        "sigmoid",
        "floor_divide",
    ),
)
# Those that torch 2.13 tags, and torch 2.6 does not.
_REDUCTIONS = (
    *("all", "any", "amax", "amin", "aminmax", "argmax", "argmin", "max", "min"),
    *("count_nonzero", "logsumexp", "nansum", "norm", "prod", "std", "sum", "var"),
)
_NOT_MEMORY_BOUND = ("lstm", "gru", "rnn", "attention", "linalg_", "fft", "cdist", "conv", "ctc")
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "_addmm_activation"})
_WIDEST_FLASH_HEAD = 256


class Call(NamedTuple):
    """One operator that ran."""

    op: OpOverload
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    is_weight: Callable[[Tensor], bool]
    backward: bool


class CallKernels(NamedTuple):
    kernels: list[Kernel]
    doubt: str = ""  # what is only estimated, and how


def name_of(op: OpOverload) -> str:
    """Without its namespace and overload."""
    return str(op.overloadpacket.__name__)


@cache
def is_free(op: OpOverload) -> bool:
    """Whether it launches no kernel."""
    return op.is_view or name_of(op).startswith(_FREE) or torch.Tag.inplace_view in op.tags


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that were given."""
    return dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | {**kwargs}


def written_by(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The operands that it changes in place."""
    return [*tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in _mutated(op)])]


def kernels_of_call(call: Call) -> CallKernels:
    """Whatever is not a product, a convolution or attention is timed by the bytes that it moves."""
    name = name_of(call.op)
    if name in _PRODUCTS:
        product = _matrix_product(call)
        return CallKernels([product] * bool(product.flops))
    if name in _RULES:
        return _RULES[name](call)
    doubt = f"{name}, which is timed only by the bytes that it moves"
    return CallKernels([_traffic(call)], "" if _is_memory_bound(call.op) else doubt)


def attention_as_on_cuda(has_flash: bool) -> Callable[..., Any]:
    """`scaled_dot_product_attention`: by flash, or else the memory-efficient kernel, or else by formula."""

    def attend(
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        operands, allowed = (queries, keys, values), torch.backends.cuda
        takes_flash = has_flash and (allowed.flash_sdp_enabled() or allowed.cudnn_sdp_enabled())  # type: ignore[no-untyped-call]
        is_narrow = (
            queries.element_size() == 2 and queries.shape[-1] == values.shape[-1] <= _WIDEST_FLASH_HEAD
        )
        if takes_flash and is_narrow and attn_mask is None and queries.ndim == 4:
            return aten._scaled_dot_product_flash_attention(*operands, dropout_p, is_causal, scale=scale)[0]
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, queries.new_zeros(()), -math.inf)
        if queries.ndim == 4 and queries.shape[1] == keys.shape[1] and allowed.mem_efficient_sdp_enabled():  # type: ignore[no-untyped-call]
            bias = None if attn_mask is None else attn_mask.expand(*queries.shape[:3], keys.shape[2])
            efficient = aten._scaled_dot_product_efficient_attention
            return efficient(*operands, bias, True, dropout_p, is_causal, scale=scale)[0]
        formula = aten._scaled_dot_product_attention_math
        return formula(*operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]

    return attend


@cache
def _mutated(op: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(at, one.name) for at, one in arguments if one.alias_info and one.alias_info.is_write]


@cache
def _is_memory_bound(op: OpOverload) -> bool:
    name = name_of(op)
    tagged = name in _REDUCTIONS or any(tag.name in ("pointwise", "reduction") for tag in op.tags)
    is_listed = op.namespace in ("aten", "fsdp") and any(part in name for part in _MEMORY_BOUND)
    return (
        tagged or "vector_norm" in name or (is_listed and not any(part in name for part in _NOT_MEMORY_BOUND))
    )


def _bytes(tensors: object) -> int:
    """A dimension that is only broadcast is read once."""
    return sum(
        one.element_size()
        * math.prod(size for size, step in zip(one.shape, one.stride(), strict=True) if step or not size)
        for one in tensors_in(tensors)
    )


def _traffic(call: Call) -> Pointwise:
    """Every operand read once, and every result written."""
    name, written = name_of(call.op), written_by(call.op, call.args, call.kwargs)
    made_bytes = _bytes(written or call.result)
    if name in _LOOK_UPS:
        return Pointwise(2 * made_bytes)
    if name in _SHAPE_ONLY or name.startswith("nll_loss"):
        return Pointwise(made_bytes)
    if name.startswith(("index_add", "index_put", "index_copy", "scatter")) and written:
        return Pointwise(3 * _bytes(call.args[1:]))  # only the places named are touched
    if name == "all_gather_copy_in":  # FSDP fills only its own shard of the buffer
        return Pointwise(2 * _bytes(call.args[0]))
    is_unread = name in _OVERWRITING or "out" in call.kwargs
    return Pointwise(made_bytes + _bytes([call.args, call.kwargs]) - made_bytes * is_unread * bool(written))


def _matrix_product(call: Call) -> Matmul:
    left, right = [one for one in call.args if isinstance(one, Tensor)][-2:]
    *batch, m, k = left.shape
    has_weights = call.is_weight(left) or call.is_weight(right)
    weight_gradient = call.backward and not has_weights and not batch
    return Matmul(m, right.shape[-1], k, math.prod(batch), has_weights or weight_gradient, weight_gradient)


def _scaled_product(call: Call) -> CallKernels:
    """In 8 bits. The script quantizes in operators of its own."""
    (m, k), n = call.args[0].shape, call.args[1].shape[-1]
    return CallKernels([Matmul(m, n, k, quantized=True)])


def _grouped_product(call: Call) -> CallKernels:
    """A two-dimensional operand is cut among the experts, each of which is taken to get as much of it."""
    left, right, *rest = call.args
    offsets = next(tensors_in([rest, call.kwargs]), None)
    groups, (m, k), n = len(left if offsets is None else offsets), left.shape[-2:], right.shape[-1]
    match left.ndim, right.ndim:
        case 2, 2:
            k = math.ceil(k / groups)
        case 2, 3:
            m = math.ceil(m / groups)
        case 3, 2:
            n = math.ceil(n / groups)
    return CallKernels([Matmul(m, n, k, groups, True, left.ndim == right.ndim == 2)] * bool(m * n * k))


def _attention(call: Call) -> CallKernels:
    named = by_name(call.op, call.args, call.kwargs)
    (batch, heads, queries, width), (_, kv_heads, keys, _) = named["query"].shape, named["key"].shape
    mean_width = (width + named["value"].shape[-1]) // 2
    kernel = Attention(batch, heads, kv_heads, queries, keys, mean_width, causal=bool(named.get("is_causal")))
    is_flash = "flash" in name_of(call.op)
    doubt = "attention with a mask or in 32 bits, which is timed as a flash kernel that skips nothing"
    return CallKernels(
        [replace(kernel, backward=name_of(call.op).endswith("backward"))], doubt * (not is_flash)
    )


def _convolution_forward(call: Call) -> CallKernels:
    source, weight, bias, *settings = call.args
    kernel = _convolution(source, weight, call.result, settings, "forward")
    return CallKernels(
        [kernel, *[Pointwise(2 * call.result.nbytes)] * (bias is not None)], _convolution_doubt(kernel)
    )


def _convolution_backward(call: Call) -> CallKernels:
    gradient, source, weight, _, *settings, wanted = call.args
    kernels = (
        _convolution(source, weight, gradient, settings, "input"),
        _convolution(source, weight, gradient, settings, "weights"),
        Pointwise(gradient.nbytes),
    )
    return CallKernels(
        [one for one, runs in zip(kernels, wanted, strict=True) if runs], _convolution_doubt(kernels[0])
    )


def _convolution_doubt(kernel: Kernel) -> str:
    return (
        ""
        if isinstance(kernel, Conv)
        else "grouped, dilated, transposed or 3-D convolutions, which are timed as products"
    )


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
    # The groups go side by side: as products of their own, a depthwise one's would be padded a hundredfold.
    forward = Matmul(maps.numel() // maps.shape[1], weight.shape[0], math.prod(weight.shape[1:]))
    by_direction = {"input": forward.input_gradient(), "weights": forward.operand_gradient()}
    return by_direction.get(direction, forward)


def _each(values: Sequence[int], dimensions: int) -> list[int]:
    return list(values) * (dimensions // len(values))


_RULES: dict[str, Callable[[Call], CallKernels]] = {
    "convolution": _convolution_forward,
    "convolution_backward": _convolution_backward,
    "_grouped_mm": _grouped_product,
    "_scaled_mm": _scaled_product,
    **{
        f"_scaled_dot_product_{kernel}_attention{direction}": _attention
        for kernel in ("flash", "efficient")
        for direction in ("", "_backward")
    },
}
