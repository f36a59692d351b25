"""The work that a layer gives a device, by shape alone. `simdist.cost` puts times on it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Matmul:
    """`batch` products of (m × k)(k × n)."""

    m: int
    n: int
    k: int
    batch: int = 1
    quantized: bool = False  # runs in 8 bits under fp8 training; heads and attention scores do not
    weight_gradient: bool = False

    @property
    def flops(self) -> float:
        return 2.0 * self.batch * self.m * self.n * self.k

    def input_gradient(self) -> "Matmul":
        return Matmul(self.m, self.k, self.n, self.batch, self.quantized)

    def operand_gradient(self, *, weights: bool = True) -> "Matmul":
        """The gradient of the (k × n) operand, which is usually a weight."""
        return Matmul(self.k, self.n, self.m, self.batch, self.quantized, weight_gradient=weights)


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
    def flops(self) -> float:
        """What the kernel executes: it skips masked blocks, and its backward pass redoes the scores."""
        forward = 4.0 * self.batch * self.heads * self.queries * self.keys * self.head_dim
        return forward * (0.5 if self.causal else 1.0) * (2.5 if self.backward else 1.0)


@dataclass(frozen=True, slots=True)
class Pointwise:
    """Memory-bound work (norms, activations, pooling, copies): the bytes read plus the bytes written."""

    size_bytes: float
    launches: int = 1
    flops = 0.0
    weight_gradient = False


@dataclass(frozen=True, slots=True)
class Measured:
    """Work that was timed, not described."""

    seconds: float
    weight_gradient: bool = False
    flops = 0.0


Kernel = Matmul | Conv | Attention | Pointwise | Measured
