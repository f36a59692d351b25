"""A model of which only the parameter count is known. A baseline has to supply its speed."""

import math
from dataclasses import dataclass

from simdist.models.kernels import Matmul
from simdist.models.layer import Feature, Habits, Layer, Setting, Tensor

LAYERS = 48
USES_PER_SAMPLE = 128  # of each weight, as in a short sentence; only a start for the fit to the baseline


@dataclass(frozen=True)
class Counted:
    """Like layers, so that gradients appear evenly through the backward pass."""

    count: int
    habits: Habits = Habits(micro_batch=32, optimizer="adam")  # noqa: RUF009 (frozen)
    features: frozenset[Feature] = frozenset()

    def parameters(self, setting: Setting) -> int:
        return self.count

    def sample_bytes(self, setting: Setting) -> float:
        return 0.0

    def layers(self, setting: Setting) -> tuple[Layer, ...]:
        width = math.ceil(math.sqrt(self.count / LAYERS) / 8) * 8
        product = Matmul(setting.micro_batch * USES_PER_SAMPLE, width, width, quantized=True)
        output_bytes = product.m * width * setting.value_bytes
        layer = Layer(
            name="layer",
            forward=(product,),
            backward=(product.input_gradient(), product.operand_gradient()),
            tensors=(Tensor((width, math.ceil(self.count / LAYERS / width))),),
            output_bytes=output_bytes,
            saved_bytes=0.0,
        )
        return (layer.checkpointed(0.0) if setting.recompute == "full" else layer,) * LAYERS
