"""Convolutional nets, written as in PyTorch and traced into layers.

A block is a function from `Maps` to `Maps`. Running it does no arithmetic: each operation notes on a tape
the kernels that it would launch and what autograd would keep.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from simdist.errors import Problem, ScenarioError
from simdist.models.kernels import Conv, Kernel, Matmul, Pointwise
from simdist.models.layer import Feature, Layer, LayerConfig, Parameter, TrainingDefaults, simple_layer

Pair = tuple[int, int]
_MapsShape = tuple[int, Pair]  # channels, image

COLOURS = 3
_INDEX_BYTES = 8  # max pooling remembers each winner's position as an int64


class _Sweeps(NamedTuple):
    """How many times a memory-bound operation reads or writes a whole tensor, and in how many launches."""

    forward: float
    backward: float
    launches: Pair


class _Sweeping(NamedTuple):
    """An operation as its own kernels, and as what it adds to its neighbours' once a compiler fuses them."""

    eager: _Sweeps
    fused: _Sweeps


# Batch norm reads its operands twice: for the statistics, then to apply them.
NORM = _Sweeping(_Sweeps(3, 5, (2, 1)), fused=_Sweeps(3, 5, (2, 2)))
_BIAS = _Sweeping(_Sweeps(2, 1, (1, 1)), fused=_Sweeps(2, 3, (1, 1)))
RELU = _Sweeping(_Sweeps(2, 3, (1, 1)), fused=_Sweeps(0, 0, (0, 0)))
ADD = _Sweeping(_Sweeps(3, 0, (1, 0)), fused=_Sweeps(1, 0, (0, 0)))
_FORK = _Sweeping(_Sweeps(0, 3, (0, 1)), fused=_Sweeps(0, 1, (0, 0)))  # two branches' gradients are summed
_CONCAT = _Sweeping(_Sweeps(2, 0, (1, 0)), fused=_Sweeps(0, 0, (0, 0)))
_DROPOUT = _Sweeping(_Sweeps(2.25, 2.25, (1, 1)), fused=_Sweeps(0.25, 0.25, (0, 0)))
_LOSS = _Sweeping(_Sweeps(2, 4, (2, 3)), fused=_Sweeps(2, 2, (1, 1)))


@dataclass(slots=True)
class _ConvKernels:
    """The kernels of one direction. Memory-bound ones are pooled, since only their totals matter."""

    products: list[Kernel] = field(default_factory=list)
    moved_bytes: float = 0.0
    launches: int = 0

    def move(self, size_bytes: float, launches: int = 1) -> None:
        self.moved_bytes += size_bytes
        self.launches += launches

    def kernels(self) -> tuple[Kernel, ...]:
        pooled = [Pointwise(self.moved_bytes, self.launches)] if self.launches else []
        return (*self.products, *pooled)


@dataclass(slots=True)
class _Tape:
    """What one block has done so far."""

    config: LayerConfig
    forward: _ConvKernels = field(default_factory=_ConvKernels)
    backward: _ConvKernels = field(default_factory=_ConvKernels)
    tensors: list[Parameter] = field(default_factory=list)
    saved: set["Maps"] = field(default_factory=set)
    side_bytes: int = 0  # masks and indices


class Maps:
    """A micro-batch of feature maps inside a block."""

    __slots__ = ("channels", "image", "needs_gradient", "size_bytes", "tape", "values")

    def __init__(self, tape: _Tape, channels: int, image: Pair, *, needs_gradient: bool = True) -> None:
        if min(image) < 1:
            cause = f"{tape.config.image_size} pixels is too small: this model's strides leave nothing of it"
            raise ScenarioError(Problem("training.image_size", cause))
        self.tape, self.channels, self.image, self.needs_gradient = tape, channels, image, needs_gradient
        self.values = tape.config.micro_batch * channels * image[0] * image[1]
        self.size_bytes = self.values * tape.config.value_bytes

    def conv(
        self, filters: int, window: int | Pair, stride: int = 1, pad: int | Pair = 0, *, bias: bool = False
    ) -> "Maps":
        """A 2-D convolution, which saves its input."""
        tape, window = self.tape, _pair(window)
        shape = (tape.config.micro_batch, self.channels, filters, self.image, window, stride, _pair(pad))
        conv = Conv(*shape)
        tape.forward.products.append(conv)
        tape.backward.products.append(Conv(*shape, "weights"))
        if self.needs_gradient:
            tape.backward.products.append(Conv(*shape, "input"))
        tape.tensors.append(Parameter((filters, self.channels, *window)))
        tape.saved.add(self)
        output = Maps(tape, filters, conv.output)
        return output._biased() if bias else output

    def linear(self, width: int) -> "Maps":
        """Flatten, then a fully connected layer with a bias."""
        tape, features = self.tape, self.channels * math.prod(self.image)
        product = Matmul(tape.config.micro_batch, width, features)
        tape.forward.products.append(product)
        tape.backward.products += product.operand_gradient(), product.input_gradient()
        tape.tensors.append(Parameter((width, features)))
        tape.saved.add(self)
        return Maps(tape, width, (1, 1))._biased()

    def norm(self) -> "Maps":
        """Batch normalisation, which saves its input."""
        self.tape.tensors += [Parameter((self.channels,))] * 2
        self.tape.saved.add(self)
        return Maps(self.tape, self.channels, self.image)._swept(NORM)

    def relu(self) -> "Maps":
        """In place, so the tensor that it saves is the one that the next operation reads."""
        self.tape.saved.add(self)
        return self._swept(RELU)

    def dropout(self) -> "Maps":
        """Saves a mask of one byte for each value."""
        self.tape.side_bytes += self.values
        return Maps(self.tape, self.channels, self.image)._swept(_DROPOUT)

    def max_pool(self, window: int, stride: int, pad: int = 0, *, ceil: bool = False) -> "Maps":
        """Saves its input and each winner's index. `ceil` rounds the output's size up."""
        overhang = stride - 1 if ceil else 0
        height, width = ((side + 2 * pad + overhang - window) // stride + 1 for side in self.image)
        output = self._pooled((height, width))
        indices = output.values * _INDEX_BYTES
        self.tape.forward.move(indices, launches=0)
        self.tape.backward.move(indices + self.size_bytes)  # the gradient is zeroed first
        self.tape.side_bytes += indices
        return output

    def average_pool(self, side: int | None = None) -> "Maps":
        """Average down to `side` pixels a side, or else over a sliding window that keeps the size."""
        return self._pooled((side, side) if side else self.image)

    def add(self, other: "Maps") -> "Maps":
        """Rejoin, in place, a branch that forked from the block's input."""
        return self._swept(ADD)

    def fork(self, branches: int) -> "Maps":
        """Note that this many branches read these maps."""
        for _ in range(branches - 1):
            self._swept(_FORK)
        return self

    def join(self, *others: "Maps") -> "Maps":
        """`concat` as a method, which calibration's real feature maps have too."""
        channels = self.channels + sum(other.channels for other in others)
        return Maps(self.tape, channels, self.image)._swept(_CONCAT)

    def loss(self) -> "Maps":
        """Softmax and cross-entropy over the channels."""
        return self._swept(_LOSS)

    def _biased(self) -> "Maps":
        self.tape.tensors.append(Parameter((self.channels,)))
        return self._swept(_BIAS)

    def _pooled(self, image: Pair) -> "Maps":
        output = Maps(self.tape, self.channels, image)
        self.tape.forward.move(self.size_bytes + output.size_bytes)
        self.tape.backward.move(self.size_bytes + output.size_bytes)
        self.tape.saved.add(self)
        return output

    def _swept(self, operation: _Sweeping) -> "Maps":
        forward, backward, launches = operation.fused if self.tape.config.compiled else operation.eager
        self.tape.forward.move(forward * self.size_bytes, launches[0])
        self.tape.backward.move(backward * self.size_bytes, launches[1])
        return self


def concat(first: Maps, *others: Maps) -> Maps:
    """The branches' channels side by side."""
    return first.join(*others)


class ConvBlock(NamedTuple):
    """One layer of a net: `build(maps, *arguments)`. Equal blocks on equal inputs are traced once."""

    name: str
    build: Callable[..., Maps]
    arguments: tuple[int, ...] = ()


@dataclass(frozen=True)
class ConvNet:
    """An image classifier, as a sequence of blocks."""

    blocks: Callable[[], Iterable[ConvBlock]]
    training_defaults: TrainingDefaults
    features: frozenset[Feature] = frozenset()

    def parameters(self, config: LayerConfig) -> int:
        """Counted by tracing, at `config`'s image size."""
        return sum(tensor.size for layer in self.layers(config) for tensor in layer.tensors)

    def sample_bytes(self, config: LayerConfig) -> float:
        """Loaders hand over normalised 32-bit pixels."""
        return 4.0 * COLOURS * config.image_size**2

    @lru_cache(maxsize=64)  # noqa: B019 (a curve's sizes and an explanation's fixes share a few configs)
    def layers(self, config: LayerConfig) -> tuple[Layer, ...]:
        """One for each block. Raises `ScenarioError` if the image is too small for the strides."""
        shape: _MapsShape = COLOURS, _pair(config.image_size)
        traced: dict[tuple[ConvBlock, _MapsShape], tuple[Layer, _MapsShape]] = {}
        layers: list[Layer] = []
        for block in self.blocks():
            key = block, shape
            if key not in traced:
                traced[key] = _trace(block, Maps(_Tape(config), *shape, needs_gradient=bool(layers)))
            layer, shape = traced[key]
            layers.append(layer)
        return tuple(layers)


def _trace(block: ConvBlock, source: Maps) -> tuple[Layer, _MapsShape]:
    tape = source.tape
    output = block.build(source, *block.arguments)
    tape.backward.products.reverse()
    # Both neighbours may save the tensor between them; it is counted once, with the layer that reads it.
    held = [maps.size_bytes for maps in (tape.saved - {output}) | {source}]
    tape.saved.clear()  # maps refer to their tape, so this frees both without the cycle collector
    layer = simple_layer(
        tape.config,
        block.name,
        forward=tape.forward.kernels(),
        backward=tape.backward.kernels(),
        tensors=tuple(tape.tensors),
        output_bytes=output.size_bytes,
        saved_bytes=sum(held) + tape.side_bytes,
        working_bytes=2 * max(*held, output.size_bytes),  # a gradient coming in and one going out
        input_bytes=source.size_bytes,
    )
    return layer, (output.channels, output.image)


def _pair(size: int | Pair) -> Pair:
    return (size, size) if isinstance(size, int) else size
