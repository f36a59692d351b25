"""From a configuration's values to a transformer."""

from dataclasses import replace

from simdist.models.catalog import encoder_habits, language_habits
from simdist.models.layer import Habits
from simdist.models.shape import Latent, Shape, Style
from simdist.models.transformer import EncoderDecoder, Transformer, VisionTransformer
from simdist.readers.hf_config.config import Config
from simdist.scenario import limits
from simdist.scenario.values import shown

LONGEST_PRETRAINING = 8192  # tokens; a longer context was added afterwards, and is seldom trained in full
USUAL_SEQ_LEN = 4096

_HAS_WINDOW = {
    "full_attention": False,
    "global": False,
    "sliding_attention": True,
    "chunked_attention": True,
    "local": True,
}


def transformer(config: Config) -> Transformer:
    shape = _with_ends(_with_experts(block_shape(config), config), config)
    match config.fixed("kind"):
        case "encoder":
            return Transformer(shape, encoder_habits())
        case "vision":
            habits = Habits(64, "adam", mixed_precision=True, image_size=config.size("image"))
            if config.size("image") < config.size("patch"):
                raise config.unexpected("image", "at least one patch")
            return VisionTransformer(
                shape, habits, patch=config.size("patch"), channels=config.size("channels")
            )
        case "encoder-decoder":
            habits = replace(language_habits(_seq_len(config), micro_batch=8), target_len=128)
            layers = _layers(config, "decoder_layers" if config.amount("decoder_layers") else "layers")
            return EncoderDecoder(shape, habits, decoder_layers=layers)
    return Transformer(shape, language_habits(_seq_len(config)))


def block_shape(config: Config) -> Shape:
    """Dense blocks, with nothing before or after them."""
    hidden, heads, latent = config.size("hidden"), config.size("heads"), _latent(config)
    kv_heads = config.amount("kv_heads") or heads
    if heads % kv_heads:
        raise config.unexpected("kv_heads", f"a divisor of the {heads} heads")
    head_dim = config.size("plain_dim") + latent.rotary_dim if latent else config.amount("head_dim")
    if not head_dim and hidden % heads:
        raise config.unexpected("heads", f"a divisor of the hidden size, {hidden}")
    if not (ffn := config.size_or("ffn", int(config.number("ffn_ratio") * hidden))):
        raise config.unexpected("ffn_ratio", "above 0")
    return Shape(
        layers=_layers(config, "layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim or hidden // heads,
        ffn=ffn,
        vocab=1,
        gated=config.flag("gated"),
        encoder=config.fixed("kind") != "decoder",
        own_style=_style(config),
        windows=_windows(config),
        latent=latent,
    )


def _layers(config: Config, name: str) -> int:
    if config.size(name) > limits.BLOCKS.most:
        raise config.unexpected(name, f"at most {limits.BLOCKS.most:,}")
    return config.size(name)


def _style(config: Config) -> Style:
    traits = {name: config.fixed(name) for name in ("norm", "norms", "qk_norm", "positioning")}
    traits |= {name: config.flag(name) for name in ("qkv_bias", "out_bias", "mlp_bias")}
    return Style(**traits, dropout=config.number("dropout") > 0)


def _latent(config: Config) -> Latent | None:
    if not config.fixed("kv_rank"):
        return None
    return Latent(config.amount("query_rank"), *map(config.size, ("kv_rank", "rotary_dim", "value_dim")))


def _windows(config: Config) -> tuple[int, ...]:
    window, types = config.amount("window"), config.entries("layer_types", str)
    if unknown := [one for one in types if one not in _HAS_WINDOW]:
        raise config.file.refusal(
            f"{config.key('layer_types')} has {shown(unknown[0])}, which is not modelled"
        )
    if not window:
        return (0,)
    if types:
        return tuple(window * _HAS_WINDOW[one] for one in types)
    if period := min(config.amount("full_every"), limits.BLOCKS.most):
        windowed = (window,) * (period - 1)
        return (0, *windowed) if config.flag("full_first") else (*windowed, 0)
    first = config.amount("first_windowed")
    return tuple(window * (index >= first) for index in range(_layers(config, "layers")))


def _with_experts(shape: Shape, config: Config) -> Shape:
    if not (experts := config.amount("experts")):
        return shape
    if not 0 < config.amount("top_k") <= experts:
        raise config.unexpected("top_k", f"from 1 to the {experts} experts")
    width = config.size_or("expert_ffn", shape.ffn)
    leading = range(min(config.amount("leading_dense"), limits.BLOCKS.most))
    return replace(
        shape,
        experts=experts,
        top_k=config.size("top_k"),
        ffn=width,
        shared_ffn=config.amount("shared_ffn") + config.amount("shared_experts") * width,
        dense_ffn=shape.ffn,
        dense_blocks=frozenset([*leading, *config.entries("dense_blocks", int)]),
        experts_every=config.size("experts_every"),
    )


def _with_ends(shape: Shape, config: Config) -> Shape:
    embedding_dim = config.amount("embedding_dim")
    classes = len(config.entries("labels", str)) or config.amount("classes")
    return replace(
        shape,
        vocab=config.size("vocab"),
        tied=config.flag("tied"),
        lm_head=config.flag("lm_head"),
        positions=config.amount("context"),
        extra_positions=config.amount("extra_positions"),
        embedding_dim=0 if embedding_dim == shape.hidden else embedding_dim,
        outer_norms=config.amount("outer_norms"),
        pooler=config.flag("pooler"),
        classes=classes if config.flag("classifier") else 0,
        head_transform=config.flag("head_transform"),
        head_bias=config.flag("head_bias"),
    )


def _seq_len(config: Config) -> int:
    context = config.amount("original_context") or config.amount("context")
    return context if 0 < context <= LONGEST_PRETRAINING else USUAL_SEQ_LEN
