"""An operator's call as JSON, with its tensors' types and layouts but no data; and the call made again."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from simdist.models.capture_file import CapturedOperator
from simdist_calibration.operators import by_name, name_of
from simdist_calibration.timing import Work

_CONSTANTS = torch.dtype, torch.layout, torch.memory_format
_NAMESPACES = "aten", "fsdp"
# On random data these fail an assertion on the GPU, after which it runs nothing more.
_NEEDING_TRUE_DATA = "repeat_interleave", "embedding_bag", "masked_scatter", "ctc_loss", "_assert", "_padded_"


@dataclass(frozen=True)
class Operand:
    """A tensor without its values."""

    dtype: torch.dtype
    shape: list[int]
    stride: list[int]
    on_host: bool

    @property
    def span(self) -> int:
        """The values of its storage that it reaches over."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return last + 1 if all(self.shape) else 0

    def random(self, place: torch.device, least: float, indices: int) -> Tensor:
        """Floats from `least` to 1, or integers below `indices`."""
        values = torch.empty(self.span, dtype=self.dtype, device="cpu" if self.on_host else place)
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            values.random_(2 if self.dtype.itemsize == 1 else indices)
        elif self.dtype.itemsize > 1:
            values.uniform_(least, 1)
        else:  # there are no random numbers in 8 bits
            values.copy_(torch.rand_like(values, dtype=torch.float16))
        return values.as_strided(self.shape, self.stride)


def written_call(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """For `CapturedOperator.call`. Empty if an argument is of a kind that cannot be made again."""
    try:
        return json.dumps(
            [op._overloadname, by_name(op, args, kwargs)], default=_plain, separators=(",", ":")
        )
    except TypeError:
        return ""


@dataclass(frozen=True)
class StoredCall:
    """A captured operator, for this build of PyTorch to run on `place`."""

    op: OpOverload
    arguments: dict[str, Any]
    place: torch.device
    computes: bool

    @classmethod
    def of(cls, operator: CapturedOperator, place: torch.device) -> "StoredCall":
        """A capture is passed around, so only PyTorch's own kernels are run, and none that takes a file."""
        namespace, _, name = operator.name.partition("::")
        if not operator.call or namespace not in _NAMESPACES:
            raise ValueError("it is not one of PyTorch's own eager kernels")
        if any(part in name for part in _NEEDING_TRUE_DATA):
            raise ValueError("it cannot run on random data")
        overload, arguments = json.loads(operator.call)
        op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
        if any("filename" in one.name for one in op._schema.arguments):
            raise ValueError("it works on a file")
        arguments = {key: _restored(value, place) for key, value in arguments.items()}
        return cls(op, arguments, place, any(kernel.flops for kernel in operator.kernels))

    @property
    def size_bytes(self) -> int:
        return sum(one.span * one.dtype.itemsize for one in self._operands)

    def parts(self, most_bytes: float) -> Iterator["StoredCall"]:
        """Itself; or a call on lists of tensors, as an optimizer's is, cut into parts of this size."""
        lists = {key: one for key, one in self.arguments.items() if isinstance(one, list) and len(one) > 1}
        is_by_tensor = name_of(self.op).startswith(("_foreach_", "_fused_", "_amp_foreach_"))
        if self.size_bytes <= most_bytes or not (is_by_tensor and lists):
            yield self
            return
        for start in (0, 1):
            half = {key: one[start::2] for key, one in lists.items()}
            yield from replace(self, arguments=self.arguments | half).parts(most_bytes)

    def work(self) -> Work:
        """The call, on new random data. Signs cost a product power, but a root or a logarithm time."""
        name, least = name_of(self.op), -1.0 if self.computes else 0.0
        named = tree_map_only(
            Operand, lambda one: one.random(self.place, least, self._indices), self.arguments
        )
        if name.startswith("_scaled_dot_product_"):
            return _attention(named, backward=name.endswith("backward"))
        if name == "_grouped_mm" and (ends := named.get("offs")) is not None:
            left, right = named["self"], named["mat2"]
            cut = right.shape[-1] if left.ndim == 3 else left.shape[right.ndim == 2]
            ends.copy_(torch.arange(1, len(ends) + 1) * cut // len(ends) // 16 * 16)  # aligned, and even
        in_order = [
            named.pop(one.name)
            for one in self.op._schema.arguments
            if one.name in named and not one.kwarg_only
        ]
        return partial(self.op, *in_order, **named)

    @property
    def _operands(self) -> list[Operand]:
        return [one for one in tree_leaves(self.arguments) if isinstance(one, Operand)]

    @property
    def _indices(self) -> int:
        """An index below this is valid along any side of the first operand, or in an embedding."""
        sides = self._operands[0].shape
        rows = sides[0] if name_of(self.op) == "embedding" else self.arguments.get("num_weights")
        return max(rows or min(sides, default=1), 1)


def _attention(named: dict[str, Any], *, backward: bool) -> Work:
    """By whichever kernel this build picks, as in training. The backward one needs the forward's results."""
    operands = query, key, value = [named[name].requires_grad_() for name in ("query", "key", "value")]
    forward = partial(
        functional.scaled_dot_product_attention,
        query,
        key,
        value,
        attn_mask=named.get("attn_bias"),
        dropout_p=named.get("dropout_p", 0.0),
        is_causal=named.get("is_causal", False),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    if not backward:
        return forward
    output = forward()
    return partial(torch.autograd.grad, output, operands, torch.randn_like(output), retain_graph=True)


def _plain(value: object) -> object:
    match value:
        case Tensor():
            on_host = value.device.type == "cpu"
            return {"dtype": value.dtype, "shape": value.shape, "stride": value.stride(), "on_host": on_host}
        case torch.device():
            return {"on_host": value.type == "cpu"}
        case torch._C.Generator():
            return None
    if not isinstance(value, _CONSTANTS):
        raise TypeError
    return {"torch": str(value).removeprefix("torch.")}


def _restored(value: Any, place: torch.device) -> Any:
    match value:
        case list():
            return [_restored(one, place) for one in value]
        case {"shape": _}:
            return Operand(**value | {"dtype": _restored(value["dtype"], place)})
        case {"on_host": on_host}:
            return torch.device("cpu") if on_host else place
        case {"torch": name} if isinstance(constant := vars(torch).get(name), _CONSTANTS):
            return constant
    return value
