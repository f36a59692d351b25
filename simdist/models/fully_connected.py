"""Stacks of plain products: fully connected nets, and the stand-in for a model known only by its size."""

import math
from dataclasses import dataclass
from itertools import pairwise

from simdist.errors import Problem, ScenarioError
from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Exchange, Feature, Layer, LayerConfig, Parameter, Step, TrainingDefaults
from simdist.scenario import limits

LAYERS = 48
USES_PER_SAMPLE = 128  # of each weight, as in a short sentence; only a start for the fit to the baseline


@dataclass(frozen=True)
class Mlp:
    """Layers with biases and an activation. `widths` runs from the input to the output."""

    widths: tuple[int, ...]
    training_defaults: TrainingDefaults = TrainingDefaults(micro_batch=256, optimizer="momentum")  # noqa: RUF009 (frozen)
    features: frozenset[Feature] = frozenset({"tensor"})

    def __post_init__(self) -> None:
        limits.LAYERS.check(len(self.widths) - 1, "model.mlp")

    def parameters(self, setting: LayerConfig) -> int:
        return sum((inputs + 1) * units for inputs, units in pairwise(self.widths))

    def sample_bytes(self, setting: LayerConfig) -> float:
        return 4.0 * self.widths[0]

    def layers(self, setting: LayerConfig) -> tuple[Layer, ...]:
        if setting.tensor > (widest := max(self.widths[1:])):
            cause = f"{setting.tensor} machines cannot share layers of at most {widest} units"
            raise ScenarioError(Problem("parallel.tensor", cause))
        return tuple(
            dense_layer(f"fc{number}", inputs, units, setting, first=number == 1)
            for number, (inputs, units) in enumerate(pairwise(self.widths), 1)
        )


def dense_layer(name: str, inputs: int, units: int, setting: LayerConfig, *, first: bool = False) -> Layer:
    """The largest machine's share of a layer.

    Each unit reads every unit below it, so the machines gather the inputs and sum their gradients.
    The `first` layer does neither: every machine is handed the samples.
    """
    own = math.ceil(units / setting.tensor)
    input_bytes = setting.micro_batch * inputs * setting.value_bytes
    output_bytes = setting.micro_batch * own * setting.value_bytes
    product = Matmul(setting.micro_batch, own, inputs, quantized=True)
    forward: list[Step] = [product, Pointwise(2 * output_bytes)]
    backward: list[Step] = [Pointwise(4 * output_bytes, launches=1 if setting.compiled else 2)]
    if not first:
        backward.append(product.input_gradient())
        if setting.tensor > 1:
            forward.insert(0, Exchange("tensor", "all_gather", input_bytes))
            backward.append(Exchange("tensor", "reduce_scatter", input_bytes))
    layer = Layer(
        name=name,
        forward=tuple(forward),
        backward=(*backward, product.operand_gradient()),
        tensors=(Parameter((own, inputs)), Parameter((own,))),
        output_bytes=output_bytes,
        saved_bytes=input_bytes,
        working_bytes=input_bytes + output_bytes,
    )
    return layer.checkpointed(input_bytes) if setting.recompute == "full" else layer


@dataclass(frozen=True)
class Counted:
    """Like layers, so that gradients appear evenly through the backward pass."""

    count: int
    training_defaults: TrainingDefaults = TrainingDefaults(micro_batch=32, optimizer="adam")  # noqa: RUF009 (frozen)
    features: frozenset[Feature] = frozenset()

    def parameters(self, setting: LayerConfig) -> int:
        return self.count

    def sample_bytes(self, setting: LayerConfig) -> float:
        return 0.0

    def layers(self, setting: LayerConfig) -> tuple[Layer, ...]:
        width = math.ceil(math.sqrt(self.count / LAYERS) / 8) * 8
        product = Matmul(setting.micro_batch * USES_PER_SAMPLE, width, width, quantized=True)
        output_bytes = product.m * width * setting.value_bytes
        layer = Layer(
            name="layer",
            forward=(product,),
            backward=(product.input_gradient(), product.operand_gradient()),
            tensors=(Parameter((width, math.ceil(self.count / LAYERS / width))),),
            output_bytes=output_bytes,
            saved_bytes=0.0,
        )
        return (layer.checkpointed(0.0) if setting.recompute == "full" else layer,) * LAYERS
