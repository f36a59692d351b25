"""What every kind of model is reduced to: a list of layers, as one GPU sees them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from simdist.models.block_scaling import BlockScaling
from simdist.models.footprint import NOTHING, Change, Footprint, Part
from simdist.models.kernels import Kernel
from simdist.models.model_code import ModelCode
from simdist.scenario.schema import Optimizer, Quantized, Recompute

Axis = Literal["tensor", "context", "expert"]

# For each weight, in bitsandbytes 0.51. NF4 has an 8-bit scale to 64 values, and 32 bits to 256 scales.
QUANTIZED_BYTES: dict[Quantized, float] = {"nf4": 0.5 + (1 + 4 / 256) / 64, "int8": 1.0}

_LONGEST_PRETRAINING = 8192  # tokens; a longer context was added afterwards, and is seldom trained in full
_USUAL_SEQ_LEN = 4096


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
    role: Literal["embedding", "head"] | None = None
    matrices: int = 1  # that its rows are made of, one for each expert
    pieces: int = 1  # the separate tensors that those are
    frozen_bytes: float | None = None  # of each value, if it is frozen and its model says
    scaling: BlockScaling | None = None  # if its products run on block-scaled copies of it

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class LayerMemory(NamedTuple):
    """What one micro-batch's passes through a layer allocate."""

    forward: Footprint
    after_forward: Footprint  # once the whole model's forward pass has ended
    backward: Footprint  # the weights' gradients stay
    accumulating: Footprint  # the backward pass, where each of them is added to a sum and freed
    buffer_bytes: float = 0.0  # that its code keeps all through the step, and that all layers share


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
    memory: LayerMemory

    @property
    def saved_bytes(self) -> float:
        """Held from the forward pass until the backward pass."""
        return self.memory.forward.net_bytes + self.memory.after_forward.net_bytes


@dataclass(frozen=True, slots=True)
class NodeDispatch:
    """Experts on several nodes, to each of which a token is sent only once."""

    nodes: int
    network_over_nvlink: float  # a GPU's share of the network's rate, over that of its NVLinks
    time_share: float  # of an all-to-all's, for the same bytes on the network
    least_token_bytes: float  # what the network could carry in the time that it takes to post a token


@dataclass(frozen=True, slots=True)
class LayerConfig:
    """How a model is run: all that its layers depend on."""

    micro_batch: int
    value_bytes: int = 4  # of an activation
    image_size: int = 0
    seq_len: int = 0
    packed_len: int = 0  # of the sample that a packed row's typical token is in, if attention stays inside it
    recompute: Recompute = "none"
    remakes_outputs: bool = False  # selective recomputation is of norms and activations, not of attention
    fused_attention: bool = False
    compiled: bool = False  # neighbouring memory-bound kernels are fused
    code: ModelCode = ModelCode()  # noqa: RUF009 (frozen)
    wide_weights: bool = False  # trained ones reach the layers in 32 bits
    wide_frozen: bool = False  # frozen ones do, unless they are quantized
    quantized: Quantized | None = None  # the frozen matrices of the blocks
    quantized_experts: bool = True  # the experts' are among them
    scaling: BlockScaling | None = None  # of the linear layers, in mxfp8 and nvfp4
    autocast: bool = False  # products cast their operands to `value_bytes`
    lora_rank: int | None = None
    lora_targets: frozenset[str] = frozenset()
    lora_dropout: bool = False
    keeps_outputs: bool = False  # the loop holds the logits through the backward pass
    has_reference: bool = False  # each batch also goes forward through the model as it was before training
    tensor: int = 1
    context: int = 1
    expert: int = 1
    expert_tensor: int = 1
    sequence: bool = False
    tensor_overlap: bool = False
    expert_imbalance: float = 1.0  # the tokens of the busiest GPU's experts, over the mean
    dispatch: NodeDispatch | None = None
    target_len: int = 0  # the tokens of an encoder-decoder's decoder

    def weight_bytes(self, trained: bool) -> int:
        """Of a weight that is not quantized, as it reaches its layer."""
        return 4 if (self.wide_weights if trained else self.wide_frozen) else self.value_bytes


def simple_layer(
    config: LayerConfig,
    name: str,
    *,
    forward: tuple[Step, ...],
    backward: tuple[Step, ...],
    tensors: tuple[Parameter, ...],
    output_bytes: float,
    saved_bytes: float,
    working_bytes: float = 0.0,
    input_bytes: float | None = None,
    part: Part = "activations",
) -> Layer:
    """A layer whose memory is what it saves for the backward pass, and what it needs on top while it runs.

    One with `input_bytes` can be recomputed: it then keeps only those, and runs forward again to go backward.
    """
    trained = sum(tensor.size for tensor in tensors if tensor.trained)
    casts_bytes = trained * config.value_bytes * config.autocast
    kept: list[Change] = [(part, saved_bytes), ("weights", casts_bytes)]
    working: list[Change] = [(part, working_bytes)]
    when = "the loss" if part == "logits" else ""
    if config.recompute == "full" and input_bytes is not None:
        kept, working = [(part, input_bytes)], [*kept, *working]
        backward, when = forward + backward, "a recomputed layer"
    gradients: Change = "gradients", trained * config.weight_bytes(trained=True)
    returning = [*working, gradients, *_freed([*working, *kept])]
    memory = LayerMemory(
        forward=Footprint.of([*kept, *working, *_freed(working)], when or "the forward pass"),
        after_forward=NOTHING,
        backward=Footprint.of(returning, when or "the backward pass"),
        accumulating=Footprint.of([*returning, *_freed([gradients])], when or "the backward pass"),
    )
    return Layer(name, forward, backward, tensors, output_bytes, memory)


def _freed(changes: list[Change]) -> list[Change]:
    return [(part, -size_bytes) for part, size_bytes in changes]


@dataclass(frozen=True, slots=True)
class TrainingDefaults:
    """How a model is usually trained. An input size is `None` where the model has no such thing."""

    micro_batch: int
    optimizer: Optimizer
    mixed_precision: bool = False
    image_size: int | None = None
    seq_len: int | None = None
    target_len: int | None = None
    is_saved_narrow: bool = False  # its checkpoint holds 16-bit weights
    saved_quantized: Quantized | None = None  # or these, which stay so when they are loaded

    @property
    def one_sample(self) -> LayerConfig:
        return LayerConfig(micro_batch=1, image_size=self.image_size or 0, seq_len=self.seq_len or 0)


def usual_seq_len(context: int) -> int:
    """The tokens that a model with this context, or 0 for none, is likely to be trained on."""
    return context if 0 < context <= _LONGEST_PRETRAINING else _USUAL_SEQ_LEN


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
