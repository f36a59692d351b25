"""What every kind of model is reduced to: a list of layers, as one GPU sees them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from simdist.models.kernels import Kernel
from simdist.scenario.schema import Optimizer, Recompute

Axis = Literal["tensor", "context", "expert"]


@dataclass(frozen=True, slots=True)
class Exchange:
    """A collective inside a layer, sized as nccl-tests sizes it. The `beside` kernels run during it."""

    axis: Axis
    op: Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]
    size_bytes: float
    beside: tuple[Kernel, ...] = ()


Step = Kernel | Exchange


def kernels_of(steps: Iterable[Step]) -> tuple[Kernel, ...]:
    """The kernels among `steps` in order, including those that run beside an exchange."""
    return tuple(
        kernel for step in steps for kernel in (step.beside if isinstance(step, Exchange) else (step,))
    )


@dataclass(frozen=True, slots=True)
class Parameter:
    """One GPU's part of a parameter tensor."""

    shape: tuple[int, ...]
    trained: bool = True
    expert: bool = False  # replicated only across expert groups
    rows_used: int | None = None  # of an embedding: the rows that one micro-batch looks up
    tied: bool = False  # the first layer's tensor again; a pipeline has to keep a copy

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    """A piece of a model that a pipeline may be cut after. Sizes are for one micro-batch on one GPU.

    Identical layers should be the same object, so that they are costed once.
    """

    name: str
    forward: tuple[Step, ...]
    backward: tuple[Step, ...]
    tensors: tuple[Parameter, ...]
    output_bytes: float
    saved_bytes: float  # held from the forward pass until the backward pass
    working_bytes: float = 0.0  # needed on top of that while this layer runs
    holds_logits: bool = False  # its memory is mostly scores over a vocabulary

    def with_recompute(self, config: "LayerConfig", input_bytes: float) -> "Layer":
        """Under full recomputation it keeps only `input_bytes`, and runs forward again to go backward."""
        if config.recompute != "full":
            return self
        return replace(
            self,
            backward=self.forward + self.backward,
            saved_bytes=input_bytes,
            working_bytes=self.working_bytes + self.saved_bytes,
        )


@dataclass(frozen=True, slots=True)
class LayerConfig:
    """How a model is run: all that its layers depend on."""

    micro_batch: int
    value_bytes: int = 4  # of an activation
    image_size: int = 0
    seq_len: int = 0
    recompute: Recompute = "none"
    fused_attention: bool = False
    compiled: bool = False  # neighbouring memory-bound kernels are fused
    lora_rank: int | None = None
    tensor: int = 1
    context: int = 1
    expert: int = 1
    expert_tensor: int = 1
    sequence: bool = False
    tensor_overlap: bool = False
    gradient_overlap: bool = False  # tensor-parallel traffic of the backward pass runs beside its products
    dispatch_nodes: int = 1  # the nodes of an expert group, if a token is sent to each only once
    recompute_by_op: bool = False  # selective recomputation keeps attention and every other product
    target_len: int = 0  # the tokens of an encoder-decoder's decoder


@dataclass(frozen=True, slots=True)
class TrainingDefaults:
    """How a model is usually trained. An input size is `None` where the model has no such thing."""

    micro_batch: int
    optimizer: Optimizer
    mixed_precision: bool = False
    image_size: int | None = None
    seq_len: int | None = None
    target_len: int | None = None

    @property
    def one_sample(self) -> LayerConfig:
        return LayerConfig(micro_batch=1, image_size=self.image_size or 0, seq_len=self.seq_len or 0)


Feature = Literal["tensor", "context", "expert", "sequence", "lora", "selective", "attention"]


class Architecture(Protocol):
    """A model, before it is told how it will be run."""

    @property
    def training_defaults(self) -> TrainingDefaults: ...

    @property
    def features(self) -> frozenset[Feature]:
        """The optional settings that `layers` honours; the others are refused before it is called."""

    def parameters(self, config: LayerConfig) -> int:
        """The whole model's parameter count, without padding or adapters."""

    def sample_bytes(self, config: LayerConfig) -> float:
        """What one sample weighs on its way to the GPU."""

    def layers(self, config: LayerConfig) -> tuple[Layer, ...]:
        """The layers in forward order. Raises `ScenarioError` if `config` cannot work."""
