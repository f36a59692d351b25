"""Image nets whose filters are local but not shared, split across machines by image region."""

import math
from dataclasses import dataclass

from simdist.errors import Problem, ScenarioError
from simdist.models.convnet import COLOURS
from simdist.models.fully_connected import dense_layer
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


@dataclass(frozen=True)
class Region:
    """The largest machine's part of a square image."""

    side: int
    height: int
    width: int

    @classmethod
    def of(cls, side: int, machines: int) -> "Region":
        """Cut along the squarest grid that the machines make."""
        rows = max(rows for rows in range(1, math.isqrt(machines) + 1) if machines % rows == 0)
        return cls(side, math.ceil(side / rows), math.ceil(side / (machines // rows)))

    @property
    def positions(self) -> int:
        return self.height * self.width

    def border(self, window: int) -> int:
        """The neighbours' positions that windows centred in this region reach."""
        height, width = (min(own + window - 1, self.side) for own in (self.height, self.width))
        return height * width - self.positions


@dataclass(frozen=True)
class LocallyConnected:
    """Stages of filtering, pooling and contrast normalisation, under a linear classifier."""

    image_size: int
    stages: int
    maps: int  # units that read the same patch
    window: int
    pool_window: int  # of the pooling, and of the normalisation
    summary_size: int  # the side to which the last stage is averaged for the classifier
    classes: int
    training_defaults: TrainingDefaults
    features: frozenset[Feature] = frozenset({"tensor"})

    def parameters(self, config: LayerConfig) -> int:
        """The weights of every position, as on one machine."""
        return sum(
            tensor.size for layer in self.layers(LayerConfig(micro_batch=1)) for tensor in layer.tensors
        )

    def sample_bytes(self, config: LayerConfig) -> float:
        """An image in 32-bit pixels."""
        return 4.0 * COLOURS * self.image_size**2

    def layers(self, config: LayerConfig) -> tuple[Layer, ...]:
        """The stages, then the classifier. Raises `ScenarioError` with more ranks than positions."""
        if config.tensor > (positions := self._side(self.stages) ** 2):
            cause = f"{config.tensor} machines cannot share the last stage's {positions} positions"
            raise ScenarioError(Problem("parallel.tensor", cause))
        stages = (self._stage(number, config) for number in range(1, self.stages + 1))
        return *stages, dense_layer("classifier", self.maps * self.summary_size**2, self.classes, config)

    def _side(self, stage: int) -> int:
        return self.image_size - stage * (self.window - 1)

    def _stage(self, number: int, config: LayerConfig) -> Layer:
        first = number == 1
        channels = COLOURS if first else self.maps
        below, region = (Region.of(self._side(stage), config.tensor) for stage in (number - 1, number))
        map_bytes = config.micro_batch * config.value_bytes
        input_bytes = map_bytes * channels * (below.positions + below.border(self.window))
        output_bytes = map_bytes * self.maps * region.positions

        def swap(positions: int) -> tuple[Exchange, ...]:
            return (Exchange("tensor", "send_recv", map_bytes * self.maps * positions),) if positions else ()

        filtering = Matmul(config.micro_batch, self.maps, channels * self.window**2, batch=region.positions)
        patches = () if first else swap(below.border(self.window))
        input_gradient: tuple[Step, ...] = () if first else (filtering.input_gradient(), *patches)
        neighbours = swap(region.border(self.pool_window))
        pooling: tuple[Step, ...] = (*neighbours, Pointwise(2 * output_bytes))
        unpooling: tuple[Step, ...] = (Pointwise(3 * output_bytes), *neighbours)
        return simple_layer(
            config,
            f"stage{number}",
            forward=(*patches, filtering, *pooling * 2),  # normalising costs what pooling does
            backward=(*unpooling * 2, *input_gradient, filtering.operand_gradient()),
            tensors=(Parameter((region.positions, self.maps, filtering.k)),),
            output_bytes=output_bytes,
            saved_bytes=input_bytes + 2 * output_bytes,
            working_bytes=input_bytes + output_bytes,
            input_bytes=input_bytes,
        )
