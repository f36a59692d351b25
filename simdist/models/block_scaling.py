"""Training in `mxfp8` and `nvfp4`: the casts around a linear layer's products, and the copies that they keep.

A few neighbouring values share a scale, so a matrix needs one copy that is scaled along its rows and another
along its columns. All three of a layer's products run on such copies, and write 16 bits.
"""

from dataclasses import dataclass
from typing import Literal

from simdist.models.kernels import Matmul, Pointwise
from simdist.scenario.schema import Precision

# Of a value, with its share of a one-byte scale: 32 values have one in MXFP8, and 16 in NVFP4.
BLOCK_SCALED_BYTES: dict[Precision, float] = {"mxfp8": 1 + 1 / 32, "nvfp4": 0.5 + 1 / 16}

Library = Literal["transformer-engine", "torchao"]

_SOURCE_BYTES = 2  # of the values that are cast


@dataclass(frozen=True, slots=True)
class BlockScaling:
    """How one library trains in one format."""

    value_bytes: float
    reads: int  # of the source, by one cast. NVFP4 first finds the largest value, for a second scale
    casts_both_ways: bool  # one cast makes both copies, and the input's second is saved in its place
    gathers_copies: bool = False  # tensor ranks cast their parts first, and exchange the copies
    # Weights are cast for each pass; or once a step, to copies that stay beside them or that replace them.
    weights: Literal["each pass", "beside", "instead"] = "each pass"

    def cast(self, values: float, copies: int = 1) -> Pointwise:
        """The kernels that make so many copies of a tensor."""
        moved_bytes = self.reads * _SOURCE_BYTES + copies * self.value_bytes
        return Pointwise(values * moved_bytes, self.reads)

    def casts(
        self, product: Matmul, inputs: float, outputs: float, *, trained: bool, saves_copy: bool
    ) -> tuple[list[Pointwise], list[Pointwise]]:
        """Those of the forward and of the backward pass, for a GPU's so many `inputs` and `outputs`."""
        forward = [self.cast(inputs, 1 + saves_copy)]
        if self.casts_both_ways:
            backward = [self.cast(outputs, 1 + trained)]
        else:
            backward = [self.cast(outputs)] * (1 + trained)
        if trained and not saves_copy:
            backward.append(self.cast(inputs))
        weights = [self.cast(product.batch * product.n * product.k)] * (self.weights == "each pass")
        return forward + weights, backward + weights

    @property
    def extra_weight_bytes(self) -> float:
        """What the copies that last all through a step add to each 16-bit weight."""
        both_bytes = 2 * self.value_bytes
        return {"each pass": 0.0, "beside": both_bytes, "instead": both_bytes - _SOURCE_BYTES}[self.weights]


_MXFP8, _NVFP4 = BLOCK_SCALED_BYTES["mxfp8"], BLOCK_SCALED_BYTES["nvfp4"]
RECIPES: dict[tuple[Library, Precision | None], BlockScaling] = {
    # Transformer Engine 2.22 (`pytorch/module/linear.py`, `common/recipe`), set up as Megatron Bridge 0.3.1
    # does (`training/mixed_precision.py`), which gathers the parameters in MXFP8 but not in NVFP4.
    ("transformer-engine", "mxfp8"): BlockScaling(_MXFP8, 1, True, gathers_copies=True, weights="instead"),
    ("transformer-engine", "nvfp4"): BlockScaling(_NVFP4, 2, True, gathers_copies=True, weights="beside"),
    # torchao 0.18 (`prototype/moe_training`: `mxfp8_linear.py`, `nvfp4_training/nvfp4_linear.py`)
    ("torchao", "mxfp8"): BlockScaling(_MXFP8, 1, casts_both_ways=False),
    ("torchao", "nvfp4"): BlockScaling(_NVFP4, 2, casts_both_ways=True),
}
