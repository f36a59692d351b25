"""Which blocks of a configuration have attention, another mixer or an MLP, and those mixers' sizes."""

import math
from dataclasses import replace

from simdist.formatting import shown
from simdist.models.hf_config import HfConfig
from simdist.models.transformer_shape import Branch, Indexer, Mixer, Shape

_ATTENTION: frozenset[Branch] = frozenset({"attention"})
_MIXER: frozenset[Branch] = frozenset({"mixer"})
_MLP: frozenset[Branch] = frozenset({"mlp"})
# By the names in `layer_types`, and the letters of Megatron's patterns.
_BRANCHES = {
    **dict.fromkeys(("full_attention", "attention", "*"), _ATTENTION),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), _MIXER),
    **dict.fromkeys(("mlp", "moe", "-", "E"), _MLP),
    "hybrid": _ATTENTION | _MIXER,
}
_DENSE = ("mlp", "-")


def listed_blocks(config: HfConfig) -> list[str]:
    """The kinds of a hybrid's blocks, if the file lists them one by one."""
    return list(config.text("block_letters")) or config.entries("block_types", str)


def with_mixers(shape: Shape, config: HfConfig) -> Shape:
    """The shape with its family's mixers, or its indexer. Raises `ScenarioError` for a faulty file."""
    if config.fixed("index_top_k"):
        return _with_indexer(shape, config)
    if not config.fixed("mixer"):
        return shape
    kinds = listed_blocks(config) or _spaced_blocks(config, shape.layers)
    key = config.key("block_letters" if config.text("block_letters") else "block_types")
    if unknown := [one for one in kinds if one not in _BRANCHES]:
        raise config.file.refusal(f"{key} has {shown(unknown[0])}, which is not modelled")
    if len(kinds) < shape.layers:
        raise config.file.refusal(f"{key} lists only {len(kinds)} of the {shape.layers} layers")
    branches = tuple(_BRANCHES[one] | (set() if config.flag("lone_branches") else _MLP) for one in kinds)
    dense = shape.dense_blocks | {index for index, one in enumerate(kinds) if one in _DENSE}
    shape = replace(shape, mixer=_mixer(config, shape), branches=branches, dense_blocks=dense)
    return (
        shape
        if "E" in kinds or "moe" in kinds or not config.flag("lone_branches")
        else shape.without_experts()
    )


def _spaced_blocks(config: HfConfig, layers: int) -> list[str]:
    if config.fixed("every_block") and not config.entries("attention_blocks", int):
        return [config.fixed("every_block")] * layers
    attending = {one - config.amount("first_block") for one in config.entries("attention_blocks", int)}
    if not attending and (period := config.amount("attention_every")):
        first = config.amount("first_attention") if config.fixed("first_attention") else period - 1
        attending = set(range(first, layers, period))
    return ["attention" if index in attending else "mamba" for index in range(layers)]


def _mixer(config: HfConfig, shape: Shape) -> Mixer:
    kind = config.fixed("mixer")
    width = config.amount("mixer_width") or int(config.number("expand") * shape.hidden)
    # Mamba 1 and a convolution treat each channel alone.
    heads = width if kind in ("mamba", "convolution") else config.amount("mixer_heads") or shape.heads
    key_heads = heads if kind in ("mamba", "convolution") else config.amount("key_heads") or heads
    if config.fixed("expand") and width < max(heads, 1):
        raise config.unexpected("expand", "large enough to give each head a channel")
    if heads % key_heads:
        raise config.unexpected("key_heads", f"a divisor of the mixer's {heads} heads")
    key_dim = config.size_or("key_dim", int(config.number("key_ratio") * shape.hidden / key_heads)) or 1
    value_dim = config.size_or("mixer_dim", width // heads or 2 * key_dim)
    is_automatic = config.is_automatic("step_rank") or not config.amount("step_rank")
    return Mixer(
        kind,
        heads,
        key_heads,
        key_dim,
        value_dim,
        taps=config.size("taps"),
        chunk=config.size("chunk"),
        step_rank=math.ceil(shape.hidden / 16) if is_automatic else config.size("step_rank"),
        bias=config.flag("mixer_bias"),
        taps_bias=config.flag("taps_bias"),
        has_norm=config.flag("mixer_norm"),
    )


def _with_indexer(shape: Shape, config: HfConfig) -> Shape:
    """A block without an indexer of its own takes the choices of an earlier one."""
    if not config.amount("query_rank"):
        raise config.unexpected("query_rank", "above 0, since the indexer reads the compressed queries")
    period, first = config.size("index_every"), config.amount("leading_indexed")
    listed = config.entries("indexer_types", str) or config.text("indexer_letters")
    owns = [one in ("full", "F") for one in listed] or [
        max(index - first + 1, 0) % period == 0 for index in range(shape.layers)
    ]
    plain = _ATTENTION | _MLP
    indexer = Indexer(*map(config.size, ("index_heads", "index_dim", "index_top_k")))
    return replace(
        shape, indexer=indexer, branches=tuple(plain | {"indexer"} if one else plain for one in owns)
    )
