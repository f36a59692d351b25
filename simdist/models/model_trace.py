"""What tracing a model of transformers tells: its parameters, and each kind of block as a graph."""

from dataclasses import dataclass

from simdist.models.kernels import Attention, Conv, Matmul, Pointwise
from simdist.models.scans import Scan

TRACED_BATCH = 2  # with one sample, PyTorch would skip copies that any other batch needs

PlainKernel = Matmul | Conv | Attention | Pointwise


@dataclass(frozen=True, slots=True)
class TracedTensor:
    """An allocation, which all its views stand for."""

    values: int
    value_bytes: int | None  # None for the type that the model runs in
    follows_batch: bool
    needs_gradient: bool
    weight_shape: tuple[int, ...] | None = None  # if it is a parameter that no earlier block has used


@dataclass(frozen=True, slots=True)
class TracedKernels:
    """Any of PyTorch's operators that simdist has no model of."""

    name: str
    forward: tuple[PlainKernel, ...]
    backward: tuple[PlainKernel, ...]
    saves: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class TracedLinear:
    target: str  # its name for LoRA
    rows: int
    inputs: int
    outputs: int
    bias: bool


@dataclass(frozen=True, slots=True)
class TracedAttention:
    kernel: Attention
    value_dim: int
    window: int


@dataclass(frozen=True, slots=True)
class TracedExperts:
    """With their router."""

    experts: int
    top_k: int
    tokens: int
    hidden: int
    ffn: int
    gated: bool
    bias: bool
    is_borrowed: bool  # an earlier block holds their weights


@dataclass(frozen=True, slots=True)
class TracedScan:
    sizes: Scan
    batch: int
    tokens: int


TracedWork = TracedKernels | TracedLinear | TracedAttention | TracedExperts | TracedScan


@dataclass(frozen=True, slots=True)
class TracedOperator:
    """Its tensors are indices into its graph's."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    work: TracedWork


@dataclass(frozen=True, slots=True)
class Graph:
    """A tensor that no operator makes is a weight, or comes from an earlier graph."""

    tensors: tuple[TracedTensor, ...]
    operators: tuple[TracedOperator, ...]
    output: int


@dataclass(frozen=True, slots=True)
class ModelTrace:
    """One pass of `TRACED_BATCH` samples, between the look-up of their tokens and the head's product."""

    class_name: str
    library: str  # with its version
    parameters: int
    idle_parameters: int  # that the pass never used
    context: int
    embedding: tuple[int, int]  # rows and width
    head: tuple[int, int]
    tied: bool
    head_bias: bool
    capped_logits: bool
    has_sdpa: bool
    is_saved_narrow: bool
    before: Graph
    kinds: tuple[Graph, ...]
    blocks: tuple[int, ...]  # each one's kind
    after: Graph
    doubts: tuple[str, ...]
