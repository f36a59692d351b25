"""Decoders and encoders by shape: their blocks, and the layers before and after those."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache

from simdist.errors import Problem, ScenarioError
from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Exchange, Feature, Layer, LayerConfig, Parameter, TrainingDefaults
from simdist.models.transformer_blocks import Shard, Stretch, stack
from simdist.models.transformer_shape import Shape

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
        return ("kv_heads", "head_dim") if self.shape.latent else ()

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
        multiple = _VOCAB_MULTIPLE if config.tensor > 1 else 8
        return self._layers(config, math.ceil(self.shape.vocab / config.tensor / multiple) * multiple)

    @lru_cache(maxsize=1024)  # noqa: B019 (a search's layouts share a few hundred configs)
    def _layers(self, config: LayerConfig, words: int) -> tuple[Layer, ...]:
        shard = Shard(self.shape, config)
        return (self._embedding(shard, words), *stack(self.shape, config), _head(shard, words))

    def _embedding(self, shard: Shard, words: int) -> Layer:
        layer = _token_embedding(shard, words)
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
        if shape.heads % tensor or (shape.kv_heads % tensor and tensor % shape.kv_heads):
            heads = f"{shape.heads} heads" + f" ({shape.kv_heads} for keys)" * (shape.kv_heads != shape.heads)
            problems.append(Problem("parallel.tensor", f"{heads} do not divide among {tensor} GPUs"))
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
        source = Shard(self.shape, config)
        shape = replace(self.shape, layers=self.decoder_layers, encoder=False)
        target = Shard(shape, replace(config, seq_len=config.target_len))
        both_bytes = (source.full_bytes + target.full_bytes) / config.tensor
        return (
            self._embedding(source, words),
            *stack(self.shape, config),
            replace(_token_embedding(target, words), tensors=(), output_bytes=both_bytes),  # the same table
            *stack(shape, target.config, source),
            _head(target, words),
        )


@dataclass(frozen=True, kw_only=True)
class VisionTransformer(Transformer):
    """An encoder whose tokens are an image's patches, and one more for its class."""

    patch: int
    channels: int

    @property
    def fixed_keys(self) -> tuple[str, ...]:
        return "vocab", "tied", "lm_head"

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
        config, hidden = shard.config, self.shape.hidden
        patches = Matmul(shard.tokens - config.micro_batch, hidden, self.channels * self.patch**2)
        placing = Pointwise(4 * shard.full_bytes, launches=3)
        shapes = (hidden,), (config.seq_len, hidden), (hidden, patches.k), (hidden,)
        return Layer(
            name="embedding",
            forward=(patches, placing),
            backward=(placing, patches.operand_gradient()) if shard.trained else (),
            tensors=tuple(Parameter(shape, shard.trained) for shape in shapes),
            output_bytes=shard.full_bytes / config.tensor,
            saved_bytes=patches.m * patches.k * config.value_bytes,
        )


def _token_embedding(shard: Shard, words: int) -> Layer:
    shape, config, trained = shard.shape, shard.config, shard.trained
    looked_up = None if shape.tied and shape.lm_head else shard.tokens
    table = Parameter((words, shape.embedding_dim or shape.hidden), trained, rows_used=looked_up)
    # The gradient is a dense table, zeroed and then scattered into.
    scatter = Pointwise(table.size * config.value_bytes + 3 * shard.full_bytes, launches=4)
    widen = _projection(shard, shape.embedding_dim, shape.hidden) if shape.embedding_dim else Stretch()
    lookup = Pointwise(2 * shard.full_bytes + 3 * shard.stream_bytes, launches=4)
    return Layer(
        name="embedding",
        forward=(lookup, *shard.combine(), *widen.forward),
        backward=(*widen.backward, *shard.gather(), scatter) if trained else (),
        tensors=(table, *_positions(shard), *widen.tensors),
        output_bytes=shard.full_bytes / config.tensor,
        saved_bytes=shard.stream_bytes / 2 * shard.dropout + widen.saved_bytes,
    )


def _head(shard: Shard, words: int) -> Layer:
    shape, stream_bytes = shard.shape, shard.stream_bytes
    norm = Stretch([Pointwise(2 * stream_bytes)], [Pointwise(3 * stream_bytes, launches=2)], 2 * stream_bytes)
    norm.tensors = shard.stream_norm().tensors * shape.outer_norms
    parts, logit_bytes, working_copies = [norm, _classifier(shard)], 0.0, 0.0
    if shape.embedding_dim:
        parts.append(_projection(shard, shape.hidden, shape.embedding_dim))
    if shape.lm_head:
        if shape.head_transform:
            parts += [_projection(shard, shape.hidden, shape.hidden), shard.stream_norm()]
        scores, logit_bytes, working_copies = _scores(shard, words)
        parts.append(scores)
    whole = Stretch.chain(parts)
    return Layer(
        name="head",
        forward=tuple(whole.forward),
        backward=tuple(whole.backward),
        tensors=tuple(whole.tensors),
        output_bytes=logit_bytes,
        saved_bytes=whole.saved_bytes,
        working_bytes=working_copies * logit_bytes,
        holds_logits=shape.lm_head,
    )


def _positions(shard: Shard) -> list[Parameter]:
    shape = shard.shape
    if shard.style.positioning != "learned":
        return []
    rows = max(shape.positions, shard.config.seq_len) + shape.extra_positions
    return [Parameter((rows, shape.hidden), shard.trained)]


def _projection(shard: Shard, inputs: int, outputs: int) -> Stretch:
    """A layer on the residual stream, which every tensor rank holds whole."""
    config = shard.config
    product = Matmul(math.ceil(shard.tokens / (config.tensor if config.sequence else 1)), outputs, inputs)
    saved_bytes = product.m * inputs * config.value_bytes
    return Stretch(
        [product], shard.gradients(product), saved_bytes, [Parameter((outputs, inputs), shard.trained)]
    )


def _classifier(shard: Shard) -> Stretch:
    """A pooler and a classifier see one token of each sample, which takes no time to speak of."""
    shape = shard.shape
    widths = filter(None, (shape.hidden * shape.pooler, shape.classes))
    shapes = [one for width in widths for one in ((width, shape.hidden), (width,))]
    return Stretch(tensors=[Parameter(one, shard.trained) for one in shapes])


def _scores(shard: Shard, words: int) -> tuple[Stretch, float, float]:
    """The logits and their loss, the logits' size, and the copies of them in use at once."""
    shape, config = shard.shape, shard.config
    passes, launches, saved, working = _loss(shard)
    tokens = math.ceil(shard.tokens * shape.scored_share)
    product = Matmul(tokens, words, shape.embedding_dim or shape.hidden)
    logit_bytes = product.m * product.n * config.value_bytes
    loss = Pointwise(passes * logit_bytes, launches)
    forward = [*shard.gather(), product, loss]
    if config.tensor > 1:
        forward.append(Exchange("tensor", "all_reduce", 3 * 4.0 * tokens))
    tensors = [Parameter((words, product.k), shard.trained, tied=shape.tied)]
    tensors += [Parameter((words,), shard.trained)] * shape.head_bias
    part = Stretch(forward, [loss, *shard.gradients(product), *shard.combine()], saved * logit_bytes, tensors)
    return part, logit_bytes, working


def _loss(shard: Shard) -> tuple[float, int, float, float]:
    """Passes over the logits each way, kernels each way, and copies of the logits saved and in use."""
    shape, config = shard.shape, shard.config
    wide = 4 / config.value_bytes
    if config.fused_attention and not (shape.gated or shape.encoder):  # flash-attn brings a fused loss too
        return 2, 2, 1, 1
    if config.compiled:  # a 32-bit softmax, which its gradient overwrites
        return 6, 4, wide, 1
    return 10, 8, wide, 1 + 2 * wide  # a cast, a softmax, and a gradient of each
