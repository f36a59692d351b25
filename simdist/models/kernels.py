"""The work that a layer gives a device, by shape alone. `simdist.cost` puts times on it."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, Literal

from pydantic import TypeAdapter

from simdist.formatting import shown
from simdist.scenario.schema import Precision

_MAY_BE_ZERO = ("padding", "size_bytes")
_EXAMPLE = '[{"matmul": {"m": 8, "n": 64, "k": 32}}]'


@dataclass(frozen=True, slots=True)
class Matmul:
    """`batch` products of (m × k)(k × n)."""

    m: int
    n: int
    k: int
    batch: int = 1
    quantized: bool = False  # runs in a narrow precision, such as fp8; heads and attention scores do not
    weight_gradient: bool = False
    wide: bool = False  # runs in 32 bits although training is in 16

    @property
    def flops(self) -> float:
        return 2.0 * self.batch * self.m * self.n * self.k

    @property
    def is_grouped(self) -> bool:
        """Whether each of the products is with weights of its own, as experts' are."""
        return self.quantized and self.batch > 1

    def input_gradient(self) -> "Matmul":
        """The product that gives the gradient of the (m × k) operand."""
        return Matmul(self.m, self.k, self.n, self.batch, self.quantized, wide=self.wide)

    def operand_gradient(self, *, weights: bool = True) -> "Matmul":
        """The gradient of the (k × n) operand, which is usually a weight."""
        return Matmul(self.k, self.n, self.m, self.batch, self.quantized, weights, self.wide)


@dataclass(frozen=True, slots=True)
class Conv:
    """One direction of a 2-D convolution. Pairs are (height, width)."""

    batch: int
    channels: int
    filters: int
    image: tuple[int, int]
    window: tuple[int, int]
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    direction: Literal["forward", "input", "weights"] = "forward"

    @property
    def output(self) -> tuple[int, int]:
        height, width = (
            (side + 2 * pad - window) // self.stride + 1
            for side, pad, window in zip(self.image, self.padding, self.window, strict=True)
        )
        return height, width

    @property
    def flops(self) -> float:
        height, width = self.output
        taps = self.channels * self.window[0] * self.window[1]
        return 2.0 * self.batch * self.filters * height * width * taps

    @property
    def weight_gradient(self) -> bool:
        return self.direction == "weights"


@dataclass(frozen=True, slots=True)
class Attention:
    """A fused attention kernel: scores, softmax and values, without the projections."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    causal: bool
    backward: bool = False
    weight_gradient = False

    @property
    def unmasked_flops(self) -> float:
        """Of a forward pass in which every query sees every key."""
        return 4.0 * self.batch * self.heads * self.queries * self.keys * self.head_dim

    @property
    def flops(self) -> float:
        """What the kernel executes: it skips masked blocks, and its backward pass redoes the scores."""
        return self.unmasked_flops * (0.5 if self.causal else 1.0) * (2.5 if self.backward else 1.0)


@dataclass(frozen=True, slots=True)
class Pointwise:
    """Memory-bound work (norms, activations, pooling, copies): the bytes read plus the bytes written."""

    size_bytes: float
    launches: int = 1
    flops = 0.0
    weight_gradient = False


@dataclass(frozen=True, slots=True)
class Dequantize(Pointwise):
    """Unpacking 4-bit weights, in which each value is looked up in a table."""


@dataclass(frozen=True, slots=True)
class Measured:
    """Work that was timed, not described."""

    seconds: float
    weight_gradient: bool = False
    flops = 0.0


@dataclass(frozen=True, slots=True, eq=False)
class Typed:
    """A captured kernel, which runs in a precision and a layout of its own."""

    kernel: "Kernel"
    precision: Precision
    channels_last: bool
    doubt: str  # what it is, if it is only estimated
    measured_s: float | None = None  # on this very GPU
    weight_gradient = False

    @property
    def flops(self) -> float:
        return self.kernel.flops


Kernel = Matmul | Conv | Attention | Pointwise | Measured | Typed

# Stored profiles hold these names and the kernels' fields. If one is renamed, translate it in `read_kernels`.
_KINDS = {"matmul": Matmul, "conv": Conv, "attention": Attention, "pointwise": Pointwise}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def write_kernels(kernels: Iterable[Kernel]) -> str:
    """The kernels as one line of JSON, which `read_kernels` reads back."""
    return json.dumps(kernels_to_json(kernels), separators=(",", ":"))


def kernels_to_json(kernels: Iterable[Kernel]) -> list[dict[str, Any]]:
    """The kernels as JSON values, which `kernels_from` reads back."""
    return [{_NAMES[type(one)]: asdict(one)} for one in kernels]


def read_kernels(text: str) -> tuple[Kernel, ...]:
    """The kernels in a profile's cell. Raises `ValueError` with a cause that is fit to show."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    return kernels_from(values)


def kernels_from(values: Any) -> tuple[Kernel, ...]:
    """The kernels that JSON values list. Raises `ValueError` with a cause that is fit to show."""
    try:
        entries = [entry for one in values for entry in one.items()]
        kernels = tuple(_reader(kind).validate_python(fields) for kind, fields in entries)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"is not a list of kernels, such as {_EXAMPLE}") from None
    for (kind, fields), kernel in zip(entries, kernels, strict=True):
        if unknown := sorted(fields.keys() - asdict(kernel).keys()):  # or a default would take its place
            raise ValueError(f"holds a {kind} with the unknown field {shown(unknown[0])}")
    if not all(map(_is_possible, kernels)):
        raise ValueError("holds a kernel of an impossible size")
    return kernels


@cache
def _reader(kind: str) -> TypeAdapter[Kernel]:
    return TypeAdapter(_KINDS[kind])


def _is_possible(kernel: Kernel) -> bool:
    sizes_fit = all(
        (name not in _MAY_BE_ZERO) <= size <= 1e18
        for name, field in asdict(kernel).items()
        for size in (field if isinstance(field, tuple) else (field,))
        if not isinstance(size, bool | str)
    )
    return sizes_fit and not (isinstance(kernel, Conv) and min(kernel.output) < 1)
