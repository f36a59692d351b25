"""Decoders and encoders, by shape."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache

from simdist.models.blocks import stack
from simdist.models.ends import embedding, head
from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Feature, Habits, Layer, Setting, Tensor
from simdist.models.shape import Shape
from simdist.models.shard import Shard
from simdist.scenario.errors import Problem, ScenarioError

VOCAB_MULTIPLE = 128  # Megatron pads each tensor rank's part of the vocabulary to this
MASKED_SHARE = 0.15  # of an encoder's tokens are predicted


@dataclass(frozen=True)
class Transformer:
    shape: Shape
    habits: Habits
    idle_parameters: int = 0  # held, but neither run nor trained: a vision tower beside a language model
    caveats: tuple[str, ...] = ()
    title: str | None = None  # what its configuration file calls it

    @property
    def features(self) -> frozenset[Feature]:
        always: frozenset[Feature] = frozenset(
            {"tensor", "context", "sequence", "lora", "selective", "attention"}
        )
        return always | {"expert"} if any(block.experts > 1 for block in self.shape.blocks()) else always

    @property
    def fixed_keys(self) -> tuple[str, ...]:
        """The shape keys that mean nothing here."""
        return ("kv_heads", "head_dim") if self.shape.latent else ()

    def parameters(self, setting: Setting) -> int:
        return sum(tensor.size * count for tensor, count in self._whole_tensors(setting))

    def active_parameters(self, setting: Setting) -> int:
        """Without the experts that a token does not visit."""
        routed = sum(tensor.size * count for tensor, count in self._whole_tensors(setting) if tensor.expert)
        unvisited = routed // self.shape.experts * (self.shape.experts - self.shape.top_k)
        return self.parameters(setting) - unvisited

    def sample_bytes(self, setting: Setting) -> float:
        return 16.0 * setting.seq_len  # 64-bit tokens and labels

    def layers(self, setting: Setting) -> tuple[Layer, ...]:
        self._check(setting)
        multiple = VOCAB_MULTIPLE if setting.tensor > 1 else 8
        return self._layers(setting, math.ceil(self.shape.vocab / setting.tensor / multiple) * multiple)

    @lru_cache(maxsize=1024)  # noqa: B019 (a search's layouts share a few hundred settings)
    def _layers(self, setting: Setting, words: int) -> tuple[Layer, ...]:
        shard = Shard(self.shape, setting)
        return (self._embedding(shard, words), *stack(self.shape, setting), head(shard, words))

    def _embedding(self, shard: Shard, words: int) -> Layer:
        layer = embedding(shard, words)
        idle = [Tensor((self.idle_parameters,), trained=False)] if self.idle_parameters else []
        return replace(layer, tensors=(*layer.tensors, *idle))

    def _lengths(self, setting: Setting) -> tuple[int, ...]:
        """The tokens of one sample in each stack of blocks."""
        return (setting.seq_len,)

    def _whole_tensors(self, setting: Setting) -> list[tuple[Tensor, int]]:
        """Unsharded and unpadded, each with the number of layers that have one."""
        alone = Setting(1, image_size=setting.image_size, seq_len=setting.seq_len)
        layers = Counter(self._layers(alone, self.shape.vocab))
        return [(one, count) for layer, count in layers.items() for one in layer.tensors if not one.tied]

    def _check(self, setting: Setting) -> None:
        shape, tensor, problems = self.shape, setting.tensor, []
        if shape.heads % tensor or (shape.kv_heads % tensor and tensor % shape.kv_heads):
            heads = f"{shape.heads} heads" + f" ({shape.kv_heads} for keys)" * (shape.kv_heads != shape.heads)
            problems.append(Problem("parallel.tensor", f"{heads} do not divide among {tensor} GPUs"))
        if shape.experts % setting.expert:
            cause = f"{shape.experts} experts do not divide among {setting.expert} GPUs"
            problems.append(Problem("parallel.expert", cause))
        problems += [
            Problem("parallel.context", f"{tokens} tokens do not divide among {setting.context} GPUs")
            for tokens in self._lengths(setting)
            if tokens % setting.context
        ]
        if problems:
            raise ScenarioError(*problems)


@dataclass(frozen=True, kw_only=True)
class EncoderDecoder(Transformer):
    """As T5. `shape` is the encoder's, and the decoder has blocks of the same size."""

    decoder_layers: int

    def sample_bytes(self, setting: Setting) -> float:
        return 8.0 * (setting.seq_len + setting.target_len)

    def _lengths(self, setting: Setting) -> tuple[int, ...]:
        return setting.seq_len, setting.target_len

    @lru_cache(maxsize=1024)  # noqa: B019 (a search's layouts share a few hundred settings)
    def _layers(self, setting: Setting, words: int) -> tuple[Layer, ...]:
        source = Shard(self.shape, setting)
        shape = replace(self.shape, layers=self.decoder_layers, encoder=False)
        target = Shard(shape, replace(setting, seq_len=setting.target_len))
        both_bytes = (source.full_bytes + target.full_bytes) / setting.tensor
        return (
            self._embedding(source, words),
            *stack(self.shape, setting),
            replace(embedding(target, words), tensors=(), output_bytes=both_bytes),  # the same table
            *stack(shape, target.setting, source),
            head(target, words),
        )


@dataclass(frozen=True, kw_only=True)
class VisionTransformer(Transformer):
    """An encoder whose tokens are an image's patches, and one more for its class."""

    patch: int
    channels: int

    @property
    def fixed_keys(self) -> tuple[str, ...]:
        return "vocab", "tied", "lm_head"

    def sample_bytes(self, setting: Setting) -> float:
        return 4.0 * self.channels * setting.image_size**2

    def _lengths(self, setting: Setting) -> tuple[int]:
        if setting.image_size < self.patch:
            cause = f"{setting.image_size} pixels are fewer than a patch's {self.patch}"
            raise ScenarioError(Problem("training.image_size", cause))
        return ((setting.image_size // self.patch) ** 2 + 1,)

    @lru_cache(maxsize=1024)  # noqa: B019 (a search's layouts share a few hundred settings)
    def _layers(self, setting: Setting, words: int) -> tuple[Layer, ...]:
        return super()._layers(replace(setting, seq_len=self._lengths(setting)[0]), words)

    def _embedding(self, shard: Shard, words: int) -> Layer:
        setting, hidden = shard.setting, self.shape.hidden
        patches = Matmul(shard.tokens - setting.micro_batch, hidden, self.channels * self.patch**2)
        placing = Pointwise(4 * shard.full_bytes, launches=3)
        shapes = (hidden,), (setting.seq_len, hidden), (hidden, patches.k), (hidden,)
        return Layer(
            name="embedding",
            forward=(patches, placing),
            backward=(placing, patches.operand_gradient()) if shard.trained else (),
            tensors=tuple(Tensor(shape, shard.trained) for shape in shapes),
            output_bytes=shard.full_bytes / setting.tensor,
            saved_bytes=patches.m * patches.k * setting.value_bytes,
        )
