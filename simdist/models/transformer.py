"""Decoders, encoders and encoder-decoders by shape, as lists of layers."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache

from simdist.errors import Problem, ScenarioError
from simdist.models.footprint import Footprint, Part
from simdist.models.layer import Feature, Layer, LayerConfig, Parameter, TrainingDefaults
from simdist.models.transformer_blocks import mtp_blocks, stack
from simdist.models.transformer_ends import head, patch_embedding, token_embedding
from simdist.models.transformer_operators import UNNAMED, Shard, adapted_names
from simdist.models.transformer_shape import Branch, Shape

_VOCAB_MULTIPLE = 128  # Megatron pads each tensor rank's part of the vocabulary to this
MASKED_SHARE = 0.15  # of an encoder's tokens are predicted


@dataclass(frozen=True)
class Transformer:
    """A decoder or an encoder: an embedding, a stack of blocks, and a head."""

    shape: Shape
    training_defaults: TrainingDefaults
    idle_parameters: int = 0  # held, but neither run nor trained: a vision tower beside a language model
    caveats: tuple[str, ...] = ()
    title: str | None = None  # what its configuration file calls it

    @property
    def features(self) -> frozenset[Feature]:
        always: frozenset[Feature] = frozenset(
            {"tensor", "context", "sequence", "lora", "selective", "attention"}
        )
        has_experts = self.shape.experts > 1 and any(block.experts > 1 for block in self.shape.blocks())
        return always | {"expert"} if has_experts else always

    @property
    def fixed_keys(self) -> tuple[str, ...]:
        """The shape keys that mean nothing here."""
        shape = self.shape
        lacking: dict[Branch, tuple[str, ...]] = {
            "attention": ("heads", "kv_heads", "head_dim", "mtp_layers"),
            "mlp": ("ffn", "gated", "experts", "top_k", "mtp_layers"),
        }
        keys = [key for branch, keys in lacking.items() if not shape.has(branch) for key in keys]
        return *keys, *["kv_heads", "head_dim"] * bool(shape.latent), *["mtp_layers"] * shape.encoder

    @property
    def linear_names(self) -> frozenset[str]:
        """Of its linear layers, as targets of LoRA."""
        shape = self.shape
        names: dict[Branch, tuple[str, ...]] = {
            "attention": ("q", "k", "v", "o"),
            "mixer": (UNNAMED,),
            "mlp": (*shape.widening_targets, "down"),
        }
        in_blocks = [name for branch in names if shape.has(branch) for name in names[branch]]
        return frozenset(in_blocks + ["head"] * shape.lm_head)

    def can_adapt(self, targets: frozenset[str]) -> bool:
        """Whether LoRA on these targets would give any layer an adapter."""
        return bool(self.linear_names & adapted_names(targets))

    def parameters(self, config: LayerConfig) -> int:
        """Of all experts, with a tied head counted once."""
        return sum(tensor.size * count for tensor, count in self._whole_tensors(config))

    def active_parameters(self, config: LayerConfig) -> int:
        """Without the experts that a token does not visit."""
        routed = sum(tensor.size * count for tensor, count in self._whole_tensors(config) if tensor.expert)
        unvisited = routed // self.shape.experts * (self.shape.experts - self.shape.top_k)
        return self.parameters(config) - unvisited

    def sample_bytes(self, config: LayerConfig) -> float:
        """64-bit tokens and labels."""
        return 16.0 * config.seq_len

    def layers(self, config: LayerConfig) -> tuple[Layer, ...]:
        """Raises `ScenarioError` unless heads, experts and tokens divide among their ranks."""
        self._check(config)
        multiple = 1 if config.code.follows_family else _VOCAB_MULTIPLE if config.tensor > 1 else 8
        words = math.ceil(self.shape.vocab / config.tensor / multiple) * multiple
        return self._with_reference(config, words) if config.has_reference else self._layers(config, words)

    @lru_cache(maxsize=256)  # noqa: B019 (as for `_layers`)
    def _with_reference(self, config: LayerConfig, words: int) -> tuple[Layer, ...]:
        """With adapters, the reference is the model without them. Otherwise it is a frozen copy."""
        plain = replace(config, lora_targets=frozenset(), recompute="none")
        pairs = [*zip(self._layers(config, words), self._layers(plain, words), strict=True)]
        frozen_bytes = None if config.lora_rank else config.weight_bytes(trained=True)
        joined = {pair: _beside_reference(*pair, frozen_bytes) for pair in dict.fromkeys(pairs)}
        return tuple(joined[pair] for pair in pairs)

    @lru_cache(maxsize=1024)  # noqa: B019 (a search's layouts share a few hundred configs)
    def _layers(self, config: LayerConfig, words: int) -> tuple[Layer, ...]:
        first, last = Shard(self.shape, config), Shard(self.shape, config)
        blocks = *stack(self.shape, config), *mtp_blocks(self.shape, config)
        return (self._embedding(first, words), *blocks, head(last, words))

    def _embedding(self, shard: Shard, words: int) -> Layer:
        return self._with_idle(token_embedding(shard, words))

    def _with_idle(self, layer: Layer) -> Layer:
        idle = [Parameter((self.idle_parameters,), trained=False)] if self.idle_parameters else []
        return replace(layer, tensors=(*layer.tensors, *idle))

    def _lengths(self, config: LayerConfig) -> tuple[int, ...]:
        """The tokens of one sample in each stack of blocks."""
        return (config.seq_len,)

    def _whole_tensors(self, config: LayerConfig) -> list[tuple[Parameter, int]]:
        """Unsharded and unpadded, each with the number of layers that have one."""
        alone = LayerConfig(1, image_size=config.image_size, seq_len=config.seq_len)
        layers = Counter(self._layers(alone, self.shape.vocab))
        return [(one, count) for layer, count in layers.items() for one in layer.tensors if not one.tied]

    def _check(self, config: LayerConfig) -> None:
        shape, tensor, problems = self.shape, config.tensor, []
        if shape.has("attention") and (
            shape.heads % tensor or (shape.kv_heads % tensor and tensor % shape.kv_heads)
        ):
            heads = f"{shape.heads} heads" + f" ({shape.kv_heads} for keys)" * (shape.kv_heads != shape.heads)
            problems.append(Problem("parallel.tensor", f"{heads} do not divide among {tensor} GPUs"))
        if shape.mixer and shape.has("mixer"):
            heads_and_ranks = {
                "parallel.tensor": (shape.mixer.key_heads, tensor),
                "parallel.context": (shape.mixer.heads, tensor * config.context if config.context > 1 else 1),
            }
            problems += [
                Problem(key, f"the mixer's {count} heads or groups do not divide among {ranks} GPUs")
                for key, (count, ranks) in heads_and_ranks.items()
                if count % ranks
            ]
        if shape.mtp_layers and (config.code.follows_family or not shape.lm_head):
            cause = (
                "they need a head, and software.model_code: native, since transformers does not train them"
            )
            problems.append(Problem("model.mtp_layers", cause))
        if shape.experts % config.expert:
            cause = f"{shape.experts} experts do not divide among {config.expert} GPUs"
            problems.append(Problem("parallel.expert", cause))
        problems += [
            Problem("parallel.context", f"{tokens} tokens do not divide among {config.context} GPUs")
            for tokens in self._lengths(config)
            if tokens % config.context
        ]
        if problems:
            raise ScenarioError(*problems)


def _beside_reference(layer: Layer, reference: Layer, frozen_bytes: float | None) -> Layer:
    """The reference saves nothing. It has weights of its own if they have a size."""
    copies = [replace(one, trained=False, frozen_bytes=frozen_bytes) for one in layer.tensors if frozen_bytes]
    passing = reference.memory.forward
    working: dict[Part, float] = {"logits": passing.peak["logits"]} if "logits" in passing.peak else {}
    forward = Footprint.chain([layer.memory.forward, Footprint({}, working, passing.when)])
    return replace(
        layer,
        forward=layer.forward + reference.forward,
        tensors=(*layer.tensors, *copies),
        memory=layer.memory._replace(forward=forward),
    )


@dataclass(frozen=True, kw_only=True)
class EncoderDecoder(Transformer):
    """As T5. `shape` is the encoder's, and the decoder has blocks of the same size."""

    decoder_layers: int

    def sample_bytes(self, config: LayerConfig) -> float:
        """The 64-bit tokens of the source and of the target."""
        return 8.0 * (config.seq_len + config.target_len)

    def _lengths(self, config: LayerConfig) -> tuple[int, ...]:
        return config.seq_len, config.target_len

    @lru_cache(maxsize=1024)  # noqa: B019 (a search's layouts share a few hundred configs)
    def _layers(self, config: LayerConfig, words: int) -> tuple[Layer, ...]:
        shape = replace(self.shape, layers=self.decoder_layers, encoder=False)
        decoding = replace(config, seq_len=config.target_len)
        source, target = Shard(self.shape, config), Shard(shape, decoding)
        both_bytes = (source.full_bytes + target.full_bytes) / config.tensor
        again = token_embedding(target, words)  # the same table, whose gradient joins the first one's
        memory = again.memory._replace(backward=again.memory.accumulating)
        return (
            self._embedding(source, words),
            *stack(self.shape, config),
            replace(again, tensors=(), output_bytes=both_bytes, memory=memory),
            *stack(shape, decoding, (self.shape, config)),
            head(Shard(shape, decoding), words),
        )


@dataclass(frozen=True, kw_only=True)
class VisionTransformer(Transformer):
    """An encoder whose tokens are an image's patches, and one more for its class."""

    patch: int
    channels: int

    @property
    def fixed_keys(self) -> tuple[str, ...]:
        return "vocab", "tied", "lm_head", "mtp_layers"

    def sample_bytes(self, config: LayerConfig) -> float:
        """An image in 32-bit pixels."""
        return 4.0 * self.channels * config.image_size**2

    def _lengths(self, config: LayerConfig) -> tuple[int]:
        if config.image_size < self.patch:
            cause = f"{config.image_size} pixels are fewer than a patch's {self.patch}"
            raise ScenarioError(Problem("training.image_size", cause))
        return ((config.image_size // self.patch) ** 2 + 1,)

    @lru_cache(maxsize=1024)  # noqa: B019 (a search's layouts share a few hundred configs)
    def _layers(self, config: LayerConfig, words: int) -> tuple[Layer, ...]:
        return super()._layers(replace(config, seq_len=self._lengths(config)[0]), words)

    def _embedding(self, shard: Shard, words: int) -> Layer:
        return patch_embedding(shard, self.channels * self.patch**2)
