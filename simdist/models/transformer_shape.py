"""What a transformer is made of: its sizes, and the style of its blocks."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from simdist.scenario import limits

Norm = Literal["layer", "unbiased", "bare", "rms"]  # the first three are layer norms, with ever fewer weights
Positioning = Literal["learned", "rotary", "bias", "none"]  # a bias on the scores is ALiBi's or T5's
QkNorm = Literal["none", "head", "all"]  # queries and keys are normed with one head's weights, or with all
Activation = Literal["fused", "relu", "unfused"]  # one kernel; one that saves only its output; or a formula
# The first two are the gated delta rule, with a decay for each head or for each channel.
MixerKind = Literal["delta", "channel-delta", "mamba", "mamba2", "convolution"]
Branch = Literal["attention", "indexer", "mixer", "mlp"]

USUAL_BRANCHES: frozenset[Branch] = frozenset({"attention", "mlp"})

_NORM_TENSORS = {"layer": 2, "unbiased": 1, "bare": 0, "rms": 1}


@dataclass(frozen=True)
class Style:
    """How a block is built, whatever its size."""

    norm: Norm
    positioning: Positioning
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    dropout: bool = False  # until fused attention came, and the pretraining of decoders gave it up
    norms: int = 2  # 1 feeds attention and the MLP alike; 4 also norm what each of them gives
    qk_norm: QkNorm = "none"
    joins_projections: bool = False  # queries, keys and values are one matrix, as are gate and up
    gates_attention: bool = False  # the queries' matrix also makes a gate for the result
    # Only the family's own code has these:
    activation: Activation = "fused"
    scales_in_32_bits: bool = False  # its norm is a 32-bit formula, narrowed only after its weight is applied
    softmax_in_32_bits: bool = True  # of standard attention
    has_sdpa: bool = True  # it calls PyTorch's fused attention unless told otherwise
    all_linear_has_experts: bool = True  # in PEFT
    runs_all_experts: bool = False  # on every token, weighing those that were not chosen by 0

    @property
    def norm_tensors(self) -> int:
        return _NORM_TENSORS[self.norm]


_GPT2_STYLE = Style(
    "layer",
    "learned",
    qkv_bias=True,
    out_bias=True,
    mlp_bias=True,
    dropout=True,
    joins_projections=True,
    softmax_in_32_bits=False,
    activation="unfused",
)
_BERT_STYLE = replace(_GPT2_STYLE, joins_projections=False, activation="fused")
LLAMA_STYLE = Style("rms", "rotary")


@dataclass(frozen=True)
class Latent:
    """Attention whose inputs are first compressed, as in DeepSeek-V2."""

    query_rank: int  # 0 where queries are not compressed
    kv_rank: int
    rotary_dim: int  # the part of each key that all heads share, and that bypasses the compression
    value_dim: int


@dataclass(frozen=True)
class Indexer:
    """Chooses the keys that each query attends to, as in DeepSeek-V3.2."""

    heads: int
    head_dim: int
    top_k: int


@dataclass(frozen=True)
class Mixer:
    """What stands in for attention. Each head keeps a state of `key_dim` × `value_dim`."""

    kind: MixerKind
    heads: int
    key_heads: int  # Mamba 2's groups
    key_dim: int
    value_dim: int
    taps: int  # of its convolution
    chunk: int
    step_rank: int  # of the layer that makes Mamba 1's time steps
    bias: bool
    taps_bias: bool
    has_norm: bool

    @property
    def width(self) -> int:
        return self.heads * self.value_dim


@dataclass(frozen=True)
class Shape:
    """A whole transformer's sizes. The first fields are the scenario's `model` keys."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    gated: bool = False
    tied: bool = True
    lm_head: bool = True
    experts: int = 1
    top_k: int = 1
    mtp_layers: int = 0  # blocks that each predict one token further
    positions: int = 0
    encoder: bool = False
    own_style: Style | None = None

    windows: tuple[int, ...] = (0,)  # the keys that a query sees in each block, repeated; 0 for all
    branches: tuple[frozenset[Branch], ...] = (USUAL_BRANCHES,)  # what each block has, repeated
    latent: Latent | None = None
    indexer: Indexer | None = None
    mixer: Mixer | None = None
    expert_hidden: int = 0  # where tokens are narrowed on their way to the experts
    shared_ffn: int = 0  # the experts that every token visits, side by side
    dense_ffn: int = 0  # of the blocks without experts
    dense_blocks: frozenset[int] = frozenset()
    experts_every: int = 1

    embedding_dim: int = 0  # where the embedding is narrower than the blocks
    extra_positions: int = 0  # rows beside the learned positions, such as BERT's two segments
    outer_norms: int = 1
    pooler: bool = False
    classes: int = 0
    head_transform: bool = False  # a layer and a norm before the vocabulary's scores
    head_bias: bool = False
    scored_share: float = 1.0  # of the tokens go through the head
    capped_logits: bool = False  # they pass through a tanh

    @property
    def style(self) -> Style:
        return self.own_style or (LLAMA_STYLE if self.gated else _BERT_STYLE if self.encoder else _GPT2_STYLE)

    @property
    def widening_targets(self) -> tuple[str, ...]:
        """The matrices that an MLP begins with, by their names as targets of LoRA."""
        return ("gate", "up") if self.gated else ("up",)

    @property
    def tensor_divisor(self) -> int:
        """The most tensor ranks that share all heads without copying any."""
        attending = (self.heads, self.kv_heads) if self.has("attention") else ()
        return math.gcd(*attending, self.mixer.key_heads if self.mixer and self.has("mixer") else 0)

    def has(self, branch: Branch) -> bool:
        """Whether any block does."""
        return any(branch in one for one in self.branches[: self.layers])

    def without_experts(self) -> "Shape":
        """With the dense blocks' MLP in every block."""
        return replace(
            self, experts=1, top_k=1, shared_ffn=0, expert_hidden=0, ffn=self.dense_ffn or self.ffn
        )

    def mtp_block(self) -> "Shape":
        """A block of multi-token prediction: full attention, and the experts if there are any."""
        return self._block(0, USUAL_BRANCHES | ({"indexer"} if self.indexer else set()), dense=False)

    @lru_cache(maxsize=16)  # noqa: B019 (a search asks thousands of times, and shapes are small)
    def blocks(self) -> tuple["Shape", ...]:
        """Each block as a shape of its own, with one window, one set of branches and one kind of MLP."""
        limits.BLOCKS.check(self.layers, "model.layers")
        kinds = [
            (self.windows[i % len(self.windows)], self.branches[i % len(self.branches)], self._is_dense(i))
            for i in range(self.layers)
        ]
        shapes = {kind: self._block(*kind) for kind in set(kinds)}
        return tuple(shapes[kind] for kind in kinds)

    def _is_dense(self, index: int) -> bool:
        return index in self.dense_blocks or (index + 1) % self.experts_every != 0

    def _block(self, window: int, branches: frozenset[Branch], dense: bool) -> "Shape":
        block = replace(self, layers=1, windows=(window,), branches=(branches,))
        return block.without_experts() if dense or "mlp" not in branches else block
