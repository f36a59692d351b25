"""The keys of a scenario. `None` means "not given": the job's resolver fills it in."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, StrictBool, model_validator

from simdist.scenario.lora_targets import standard_spelling
from simdist.units import Duration, Large, NetworkRate, Power, Rate, Ratio, Size, Span

USUAL_GPUS_PER_NODE, MOST_IN_A_NODE = 8, 128  # the limit is on NICs too
MOST_BASELINES = 32
SHORTEST_STEP_S, LONGEST_STEP_S = 1e-6, 1e7  # that a timed run can have

Count = Annotated[int, Field(strict=True, ge=1, le=10**9)]
Whole = Annotated[int, Field(strict=True, ge=0, le=10**9)]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
Share = Annotated[Ratio, Field(le=1)]
Amount = Annotated[Large, Field(ge=1, le=1e18)]
Money = Annotated[Large, Field(ge=0, le=1e15)]
Changes = dict[str, Any]  # dotted keys to set

Precision = Literal["fp32", "tf32", "fp16", "bf16", "fp8", "mxfp8", "nvfp4"]
Optimizer = Literal["sgd", "momentum", "adam", "lamb", "adam-8bit", "adafactor", "muon"]
Quantized = Literal["nf4", "int8"]
Recompute = Literal["none", "selective", "full"]
AttentionKernel = Literal["standard", "flash1", "flash2", "flash3"]
Generation = Literal[
    "kepler",
    "maxwell",
    "pascal",
    "volta",
    "turing",
    "ampere",
    "ada",
    "hopper",
    "blackwell",
    "rtx-blackwell",
    "cdna",
]
InterconnectKind = Literal[
    "pcie3", "pcie4", "pcie5", "pcie6", "nvlink-bridge", "nvlink-mesh", "nvswitch", "xgmi"
]
NetworkKind = Literal["ethernet", "infiniband", "roce", "efa", "omnipath", "slingshot"]
TransportName = Literal["nccl", "gloo", "grpc", "mpi", "zmq", "rdma", "copy"]
Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv"]
Algorithm = Literal["auto", "ring", "tree", "two-level", "in-switch"]
Sharding = Literal["none", "zero1", "zero2", "zero3"]
TrainerName = Literal[
    "transformers", "trl", "trl-0.19", "llama-factory", "axolotl", "torchtune", "torchtitan"
]
Placement = Literal["round-robin", "balanced", "split"]


def is_32_bit(precision: Precision | None) -> bool:
    """Whether values are stored in 32 bits, as they are under tf32 too."""
    return precision in ("fp32", "tf32")


def is_narrow(precision: Precision | None) -> bool:
    """Whether linear layers multiply in 8 bits or fewer, while all else is in bf16."""
    return precision in ("fp8", "mxfp8", "nvfp4")


def zero_stage_of(sharding: Sharding) -> int:
    """ZeRO's stage, from 1 to 3, or 0 without sharding."""
    return get_args(Sharding).index(sharding)


def bytes_per_value(precision: Precision | None) -> int:
    """The size of an activation. Only the operands of products are ever narrower than 16 bits."""
    return 4 if is_32_bit(precision) else 2


class Section(BaseModel):
    """A block of keys. Where `shorthand` names one, a bare word stands for that key."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {cls.shorthand: value} if cls.shorthand and isinstance(value, str) else value


class Model(Section):
    shorthand = "name"

    name: str | None = None
    hf_config: str | None = None
    profile: str | None = None
    capture: str | None = None
    parameters: Annotated[Large, Field(ge=1000, le=1e14)] | None = None
    mlp: Annotated[tuple[Count, ...], Field(min_length=2)] | None = None
    layers: Count | None = None
    hidden: Count | None = None
    heads: Count | None = None
    kv_heads: Count | None = None
    head_dim: Count | None = None
    ffn: Count | None = None
    gated: StrictBool | None = None
    vocab: Count | None = None
    tied: StrictBool | None = None
    lm_head: StrictBool | None = None
    experts: Count | None = None
    top_k: Count | None = None
    mtp_layers: Annotated[Count, Field(le=16)] | None = None


class Datasheet(Section):
    """A GPU that is not built in. The columns are those of the built-in table."""

    name: str = "custom"
    memory_gib: Positive
    mem_bw_gbs: Positive
    fp32_tflops: Positive
    tf32_tflops: Positive | None = None
    fp16_tflops: Positive | None = None
    fp8_tflops: Positive | None = None
    fp4_tflops: Positive | None = None
    generation: Generation | None = None
    year: Count | None = None
    sms: Count | None = None
    pcie_gen: Literal[3, 4, 5, 6] | None = None
    nvlink_gbs_per_direction: Positive | None = None
    tdp_w: Positive | None = None


class Interconnect(Section):
    shorthand = "kind"

    kind: InterconnectKind | None = None
    bandwidth: Annotated[Rate, Field(gt=0)] | None = None
    p2p: StrictBool | None = None
    topology: str | None = None
    lanes: Literal[1, 2, 4, 8, 16] | None = None
    domain: Count | None = None
    gpus_per_switch: Count | None = None
    gpus_per_socket: Count | None = None


class Network(Section):
    shorthand = "kind"

    kind: NetworkKind | None = None
    bandwidth: Annotated[NetworkRate, Field(gt=0)] | None = None
    nics: Annotated[Count, Field(le=MOST_IN_A_NODE)] | None = None
    achieved: Annotated[NetworkRate, Field(gt=0)] | None = None
    latency: Duration | None = None
    oversubscription: Annotated[Positive, Field(ge=1)] = 1.0
    nodes_per_leaf: Count = 16
    mtu: Annotated[Count, Field(ge=576, le=65535)] | None = None
    variation: Share = 0.0
    other_traffic: Annotated[Share, Field(lt=1)] = 0.0


class Cluster(Section):
    shorthand = "preset"

    preset: str | None = None
    gpu: str | Datasheet | None = None
    nodes: Count = 1
    gpus_per_node: Annotated[Count, Field(le=MOST_IN_A_NODE)] | None = None
    host_memory: Annotated[Size, Field(gt=0)] | None = None
    interconnect: Interconnect = Interconnect()
    network: Network = Network()
    slow_gpus: dict[Annotated[int, Field(ge=0)], Annotated[Share, Field(ge=0.01)]] = Field(
        default_factory=dict
    )
    shared_gpus: tuple[Whole, ...] = ()
    jitter: Share | None = None
    calibration: tuple[str, ...] = ()

    @property
    def gpus(self) -> int:
        """Of a block that is filled in."""
        return self.nodes * (self.gpus_per_node or 1)


class Software(Section):
    shorthand = "framework"

    framework: str | None = None  # a table of `cost/data/frameworks.toml`
    year: Annotated[Count, Field(ge=2010, le=2100)] | None = None
    attention: AttentionKernel | None = None
    compiled: StrictBool = False
    model_code: Literal["transformers", "native"] | None = None
    fused_loss: StrictBool | None = None
    fused_kernels: StrictBool | None = None
    fused_optimizer: StrictBool | None = None
    keeps_outputs: StrictBool | None = None
    expert_dispatch: Literal["alltoall", "deepep"] | None = None
    cuda_graphs: StrictBool = False
    launcher: Literal["per-gpu", "per-node", "per-job"] | None = None
    trainer: TrainerName | None = None
    trainer_file: str | None = None
    caveats: tuple[str, ...] = ()


class Training(Section):
    micro_batch: Count | None = None
    global_batch: Count | None = None
    accumulation: Count | None = None
    image_size: Count | None = None
    seq_len: Count | None = None
    target_len: Count | None = None
    lengths: Annotated[tuple[Count, ...], Field(min_length=1)] | str | None = None  # or a file of them
    packing: StrictBool = False
    pad_to_seq_len: StrictBool = False
    objective: Literal["plain", "dpo", "pairs"] = "plain"
    expert_imbalance: Annotated[float, Field(ge=1, le=1000)] | None = None
    lora_rank: Count | None = None
    lora_targets: Annotated[str, AfterValidator(standard_spelling)] | None = None
    lora_dropout: Share = 0.0
    base_weights: Literal[Quantized, "fp16", "bf16", "fp32"] | None = None
    quantized_experts: StrictBool = False
    kbit_upcast: Literal["none", "autocast", "fp32"] | None = None
    precision: Precision | None = None
    autocast: StrictBool | None = None
    master_weights: Literal["fp32", "none"] | None = None
    optimizer: Optimizer | None = None
    optimizer_in_backward: StrictBool = False
    recompute: Recompute = "none"
    recompute_layers: Whole = 0
    offload: StrictBool = False
    offload_weights: StrictBool = False
    offload_activations: StrictBool = False

    @property
    def sequences(self) -> int:
        """In one sample: a preference has a chosen and a rejected one."""
        return 1 if self.objective == "plain" else 2

    @property
    def quantized(self) -> Quantized | None:
        """The format of the frozen matrices, if it is below 16 bits."""
        return self.base_weights if self.base_weights in ("nf4", "int8") else None

    @property
    def is_base_wide(self) -> bool:
        """Whether frozen weights that are not quantized are loaded in 32 bits."""
        is_upcast = self.quantized and self.kbit_upcast not in (None, "none")
        return bool(self.lora_rank and (is_upcast or self.base_weights == "fp32"))


class Parallel(Section):
    tensor: Count = 1
    pipeline: Count = 1
    context: Count = 1
    expert: Count = 1
    split_experts: StrictBool | None = None
    schedule: str | None = None  # a name in `job/pipeline_schedules.py`
    virtual_stages: Count | None = None
    sequence: StrictBool | None = None
    tensor_overlap: StrictBool = False
    expert_overlap: StrictBool = False


class Compression(Section):
    shorthand = "kind"

    kind: Literal["none", "fp16", "int8", "1bit", "topk", "powersgd"] = "none"
    ratio: Annotated[Share, Field(gt=0)] | None = None
    rank: Count | None = None


class Sync(Section):
    shorthand = "kind"

    kind: Literal["allreduce", "ps", "local-sgd"] = "allreduce"
    transport: TransportName | None = None
    algorithm: Algorithm = "auto"
    overlap: StrictBool | None = None
    drag: Share | None = None
    bucket: Size | None = None
    compression: Compression = Compression()
    sparse: StrictBool = False
    priority: StrictBool = False
    every_pass: StrictBool | None = None
    keep_gradients: StrictBool = False
    sharding: Sharding = "none"
    shard_group: Count | None = None
    prefetch: Whole | None = None
    servers: Count | None = None
    colocated: StrictBool = True
    server_replicas: Count = 1
    local_reduce: Literal["gpu", "cpu", "none"] | None = None
    mode: Literal["sync", "async", "bounded"] = "sync"
    staleness: Whole | None = None
    backup_workers: Whole = 0
    placement: Placement | None = None
    period: Count | None = None
    block_momentum: StrictBool = False


class Input(Section):
    samples_per_s: Positive | None = None
    sample_size: Size | None = None
    prefetch: StrictBool = True
    shared: StrictBool = False
    feed: Literal["local", "rpc"] = "local"


class Run(Section):
    tokens: Amount | None = None
    samples: Amount | None = None
    steps: Count | None = None
    epochs: Annotated[Positive, Field(le=1e9)] | None = None
    dataset_samples: Amount | None = None
    checkpoint_time: Span | None = None
    storage_rate: Annotated[Rate, Field(ge=1)] | None = None
    checkpoint_interval: Annotated[Span, Field(gt=0)] | None = None
    restart_time: Span | None = None
    failures_per_gpu_year: Annotated[float, Field(strict=True, ge=0, le=1e6)] | None = None


class Price(Section):
    currency: str | None = None
    gpu_hour: Annotated[Money, Field(gt=0)] | None = None
    node_hour: Annotated[Money, Field(gt=0)] | None = None
    purchase: Money | None = None
    lifetime: Annotated[Span, Field(ge=1)] | None = None
    utilisation: Annotated[Share, Field(ge=0.001)] | None = None
    power: Annotated[Power, Field(le=1e9)] | None = None
    kwh: Money | None = None
    network_node_hour: Money | None = None
    network_purchase: Money | None = None
    server_share: Annotated[Ratio, Field(le=100)] | None = None

    @property
    def is_rented(self) -> bool:
        return bool(self.gpu_hour or self.node_hour)

    @property
    def is_owned(self) -> bool:
        return self.purchase is not None


class Planning(Section):
    deadline: Annotated[Span, Field(gt=0)] | None = None
    budget: Annotated[Money, Field(gt=0)] | None = None
    machines: dict[str, Changes] = Field(default_factory=dict)
    networks: dict[str, Changes] = Field(default_factory=dict)
    gpus: Annotated[tuple[Count, ...], Field(min_length=1)] | None = None
    max_gpus: Count | None = None
    layout: Literal["best", "written"] = "best"
    keep: tuple[str, ...] = ()
    batch: Literal["fixed", "growing"] = "fixed"


class Baseline(BaseModel):
    """A run that the user has timed, and the dotted keys in which it differed."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    step_s: Positive | None = None
    samples_per_s: Positive | None = None
    set: Changes = Field(default_factory=dict)


class SideEffect(NamedTuple):
    """A default that changes of the `causes` moved. If `old` equals `new`, it was kept from moving."""

    key: str
    old: Any
    new: Any
    causes: tuple[str, ...]


@dataclass(frozen=True)
class _History:
    """How a scenario came about. Copies have it and files do not, and it plays no part in equality."""

    side_effects: tuple[SideEffect, ...] = field(default=(), compare=False)
    # As bytes, since a remote worker must have every path that its work names, and needs none of these.
    input_files: frozenset[bytes] = field(default=frozenset(), compare=False)


class Scenario(Section):
    name: str | None = None
    seed: Whole = 0
    model: Model
    cluster: Cluster
    software: Software = Software()
    training: Training = Training()
    parallel: Parallel = Parallel()
    sync: Sync = Sync()
    input: Input = Input()
    run: Run = Run()
    price: Price = Price()
    plan: Planning = Planning()
    baselines: Annotated[tuple[Baseline, ...], Field(max_length=MOST_BASELINES)] = ()
    # question -> answer -> the dotted keys that the answer sets
    compare: dict[str, dict[str, Changes]] = Field(default_factory=dict)

    _history: _History = PrivateAttr(default_factory=_History)

    @property
    def side_effects(self) -> tuple[SideEffect, ...]:
        """Of the what-ifs that led here."""
        return self._history.side_effects

    def has_kept(self, key: str) -> bool:
        """Whether `key` is set only because a what-if kept its default."""
        return any(one.key == key and one.old == one.new for one in self.side_effects)

    @property
    def input_files(self) -> list[Path]:
        """Those that it, or the scenario that it is a changed copy of, was read from."""
        return [Path(os.fsdecode(path)) for path in self._history.input_files]

    def with_side_effects(self, side_effects: tuple[SideEffect, ...]) -> Self:
        """A copy that has these in place of its own."""
        return self._with_history(side_effects=side_effects)

    def read_from(self, paths: Iterable[Path]) -> Self:
        """A copy whose input files are these."""
        return self._with_history(input_files=frozenset(map(os.fsencode, paths)))

    def _with_history(self, **changes: Any) -> Self:
        copy = self.model_copy()
        copy._history = replace(self._history, **changes)
        return copy
