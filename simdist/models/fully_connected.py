"""Stacks of plain products: fully connected nets, and the stand-in for a model known only by its size."""

import math
from dataclasses import dataclass
from itertools import pairwise

from simdist.errors import Problem, ScenarioError
from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import (
    Exchange,
    Feature,
    Layer,
    LayerConfig,
    Parameter,
    Step,
    TrainingDefaults,
    simple_layer,
)
from simdist.scenario import limits

_COUNTED_LAYERS = 48
_USES_PER_SAMPLE = 128  # of each weight, as in a short sentence; only a start for the fit to the baseline


@dataclass(frozen=True)
class Mlp:
    """Layers with biases and an activation. `widths` runs from the input to the output."""

    widths: tuple[int, ...]
    training_defaults: TrainingDefaults = TrainingDefaults(micro_batch=256, optimizer="momentum")  # noqa: RUF009 (frozen)
    features: frozenset[Feature] = frozenset({"tensor"})

    def __post_init__(self) -> None:
        limits.LAYERS.check(len(self.widths) - 1, "model.mlp")

    def parameters(self, config: LayerConfig) -> int:
        """Weights and biases."""
        return sum((inputs + 1) * units for inputs, units in pairwise(self.widths))

    def sample_bytes(self, config: LayerConfig) -> float:
        """The input vector, in 32 bits."""
        return 4.0 * self.widths[0]

    def layers(self, config: LayerConfig) -> tuple[Layer, ...]:
        """One for each weight matrix. Raises `ScenarioError` with more tensor ranks than units."""
        if config.tensor > (widest := max(self.widths[1:])):
            cause = f"{config.tensor} machines cannot share layers of at most {widest} units"
            raise ScenarioError(Problem("parallel.tensor", cause))
        return tuple(
            dense_layer(f"fc{number}", inputs, units, config, first=number == 1)
            for number, (inputs, units) in enumerate(pairwise(self.widths), 1)
        )


@dataclass(frozen=True)
class Counted:
    """Like layers, so that gradients appear evenly through the backward pass."""

    count: int
    training_defaults: TrainingDefaults = TrainingDefaults(micro_batch=32, optimizer="adam")  # noqa: RUF009 (frozen)
    features: frozenset[Feature] = frozenset()

    def parameters(self, config: LayerConfig) -> int:
        """The count as given, which the layers' tensors only approximate."""
        return self.count

    def sample_bytes(self, config: LayerConfig) -> float:
        """Nothing, since the input is not known."""
        return 0.0

    def layers(self, config: LayerConfig) -> tuple[Layer, ...]:
        """One square product, repeated. It saves no activations, since those are not known."""
        width = math.ceil(math.sqrt(self.count / _COUNTED_LAYERS) / 8) * 8
        product = Matmul(config.micro_batch * _USES_PER_SAMPLE, width, width, quantized=True)
        output_bytes = product.m * width * config.value_bytes
        casts, gradient_casts = _casts(product, config)
        layer = simple_layer(
            config,
            "layer",
            forward=(*casts, product),
            backward=(*gradient_casts, product.input_gradient(), product.operand_gradient()),
            tensors=(
                Parameter((width, math.ceil(self.count / _COUNTED_LAYERS / width)), scaling=config.scaling),
            ),
            output_bytes=output_bytes,
            saved_bytes=0.0,
            input_bytes=0.0,
        )
        return (layer,) * _COUNTED_LAYERS


def dense_layer(name: str, inputs: int, units: int, config: LayerConfig, *, first: bool = False) -> Layer:
    """The largest machine's share of a layer.

    Each unit reads every unit below it, so the machines gather the inputs and sum their gradients.
    The `first` layer does neither: every machine is handed the samples.
    """
    own = math.ceil(units / config.tensor)
    input_bytes = config.micro_batch * inputs * config.value_bytes
    output_bytes = config.micro_batch * own * config.value_bytes
    product = Matmul(config.micro_batch, own, inputs, quantized=True)
    casts, gradient_casts = _casts(product, config)
    forward: list[Step] = [*casts, product, Pointwise(2 * output_bytes)]
    backward: list[Step] = [
        Pointwise(4 * output_bytes, launches=1 if config.compiled else 2),
        *gradient_casts,
    ]
    if not first:
        backward.append(product.input_gradient())
        if config.tensor > 1:
            forward.insert(0, Exchange("tensor", "all_gather", input_bytes))
            backward.append(Exchange("tensor", "reduce_scatter", input_bytes))
    return simple_layer(
        config,
        name,
        forward=tuple(forward),
        backward=(*backward, product.operand_gradient()),
        tensors=(Parameter((own, inputs), scaling=config.scaling), Parameter((own,))),
        output_bytes=output_bytes,
        saved_bytes=input_bytes,
        working_bytes=input_bytes + output_bytes,
        input_bytes=input_bytes,
    )


def _casts(product: Matmul, config: LayerConfig) -> tuple[list[Pointwise], list[Pointwise]]:
    """Of a trained matrix's operands in a block-scaled format, in the forward and the backward pass."""
    if config.scaling is None:
        return [], []
    inputs, outputs = product.m * product.k, product.m * product.n
    return config.scaling.casts(product, inputs, outputs, trained=True, saves_copy=False)
