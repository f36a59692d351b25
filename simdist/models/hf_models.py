"""The transformer that a Hugging Face `config.json` describes, inside any multimodal wrapper."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any

from simdist.errors import Problem, ScenarioError
from simdist.files.text import SourceFile, open_source
from simdist.formatting import Aside, shown
from simdist.models.catalog import encoder_defaults, language_defaults
from simdist.models.hf_config import HfConfig, known_types
from simdist.models.hf_hybrids import listed_blocks, with_mixers
from simdist.models.layer import LayerConfig, TrainingDefaults, usual_seq_len
from simdist.models.scans import scan_caveat
from simdist.models.trace_cache import UntraceableError
from simdist.models.traced_model import traced_model
from simdist.models.transformer import EncoderDecoder, Transformer, VisionTransformer
from simdist.models.transformer_blocks import stack
from simdist.models.transformer_shape import Activation, Latent, Shape, Style
from simdist.scenario import limits

_TEXT_BLOCKS = ("text_config", "llm_config", "language_config")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_SHARED_WITH_TEXT = ("quantization_config", "architectures", "id2label", "num_labels", "dtype", "torch_dtype")
_TIED = "tie_word_embeddings"
_MAIN_SIZES = ("layers", "hidden", "heads", "vocab")
_TELLING_NAME = re.compile(r"(?!checkpoint-\d+$|[0-9a-f]{40}$|config\.json$)\w[\w.+ -]{0,79}")

_SAME_COUNT = 1e-3  # the tables leave out a few small tensors

_FIXED_STYLE = (
    "norm",
    "norms",
    "qk_norm",
    "positioning",
    "joins_projections",
    "gates_attention",
    "scales_in_32_bits",
    "softmax_in_32_bits",
    "has_sdpa",
    "all_linear_has_experts",
    "runs_all_experts",
)
# Any other in transformers' activations.py is one kernel that saves its input.
_ACTIVATIONS: dict[str, Activation] = {"relu": "relu", "gelu_new": "unfused", "gelu_fast": "unfused"}
_HAS_WINDOW = {
    "full_attention": False,
    "global": False,
    "sliding_attention": True,
    "chunked_attention": True,
    "local": True,
}


def load_model(path: Path) -> Transformer:
    """For `model.hf_config`: the file, or the folder that holds it."""
    try:
        file = open_source(path / "config.json" if _is_folder(path) else path)
        return replace(model_in(file), title=_title(file))
    except ScenarioError as error:
        raise ScenarioError(*(Problem("model.hf_config", str(one)) for one in error.problems)) from None


def model_in(file: SourceFile) -> Transformer:
    """The model that the file describes. Raises `ScenarioError` if it is faulty or cannot be costed."""
    root, model_type = file.json, _model_type(file)
    if model_type in known_types("families"):
        return _language_model(HfConfig(file, root, model_type), root)
    has_tower = model_type in known_types("towers")
    tower = HfConfig(file, _block(file, "vision_config"), model_type, "vision_config.") if has_tower else None
    key, text_type = _text_block(file, model_type, tower)
    if text_type not in known_types("families"):
        return _unlisted_model(file, model_type, key, text_type)
    model = _wrapped_model(file, key, text_type, tower)
    if not tower:
        return _in_unlisted_wrapper(file, model_type, model)
    if tower.fixed("has_text_class") and "ConditionalGeneration" not in str(root.get("architectures")):
        return model
    parameters = _tower_parameters(tower, model.shape.hidden)
    caveat = (
        f"The vision tower's {parameters / 1e6:,.0f}M parameters are counted and held as frozen weights, but "
        "its time and activations are left out. Count each image's tokens in training.seq_len."
    )
    return replace(model, idle_parameters=parameters, caveats=(caveat, *model.caveats))


def _title(file: SourceFile) -> str:
    """The last part of `_name_or_path`, unless that is only a checkpoint's or a download's folder."""
    named = file.json.get("_name_or_path")
    last = PureWindowsPath(named).name if isinstance(named, str) else ""  # splits at either kind of slash
    return last if _TELLING_NAME.fullmatch(last) else _model_type(file)


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:  # opening it will say why
        return False


def _model_type(file: SourceFile) -> str:
    root = file.json
    if not isinstance(root, dict):
        raise file.refusal(file.json_fault or "not a Hugging Face config.json, which is a JSON object")
    if "peft_type" in root:
        raise file.refusal("an adapter's configuration; give its base model's, and set training.lora_rank")
    if not isinstance(root.get("model_type"), str):
        raise file.refusal("no model_type names its architecture, as one does in a Hugging Face config.json")
    return str(root["model_type"])


def _block(file: SourceFile, key: str) -> dict[str, Any]:
    block = file.json.get(key) or {}
    if not isinstance(block, dict):
        raise file.refusal(f"{key} should be an object, not {shown(block)}")
    return block


def _text_block(file: SourceFile, wrapper: str, tower: HfConfig | None) -> tuple[str | None, object]:
    """The language model's key and type. Older wrappers keep its keys beside their own."""
    key = next((key for key in _TEXT_BLOCKS if file.json.get(key)), None)
    named_type = _block(file, key).get("model_type") if key else None
    return key, (tower and tower.fixed("text")) if named_type in (None, wrapper) else named_type


def _unlisted_model(file: SourceFile, model_type: str, key: str | None, text_type: object) -> Transformer:
    try:
        return traced_model(file.json)
    except UntraceableError as error:
        if key and isinstance(text_type, str):
            with suppress(UntraceableError):
                return _text_alone(model_type, traced_model(_block(file, key) | {"model_type": text_type}))
        inner = f", whose language model is {shown(text_type)}," if text_type else ""
        raise file.refusal(
            f"the model_type {shown(model_type)}{inner} is not built in, and {error}; or describe it with "
            "model.layers, model.hidden and the other shape keys, or measure it for model.profile"
        ) from None


def _in_unlisted_wrapper(file: SourceFile, wrapper: str, model: Transformer) -> Transformer:
    """A trace tells what else there is, and is taken whole if text runs more than the listed family."""
    try:
        traced = traced_model(file.json)
    except UntraceableError:
        return _text_alone(wrapper, model)
    sample, idle = model.training_defaults.one_sample, traced.idle_parameters
    if not math.isclose(model.parameters(sample) + idle, traced.parameters(sample), rel_tol=_SAME_COUNT):
        return traced
    caveat = f"Only the language model of {shown(wrapper)} is timed: the rest is held as frozen weights."
    return replace(model, idle_parameters=idle, caveats=(caveat, *model.caveats))


def _text_alone(wrapper: str, model: Transformer) -> Transformer:
    caveat = f"Only the language model of {shown(wrapper)} is known: the rest is not counted or timed."
    return replace(model, caveats=(caveat, *model.caveats))


def _wrapped_model(
    file: SourceFile, key: str | None, text_type: object, tower: HfConfig | None
) -> Transformer:
    root = file.json
    shared = {name: root[name] for name in _SHARED_WITH_TEXT if name in root}
    block = shared | _block(file, key) if key else root
    if tower and key:  # the wrapper's own setting wins, unless it is one that also heeds its language model's
        is_tied = root.get(_TIED, tower.fixed("tied")) or (
            tower.fixed("heeds_text_tying") and block.get(_TIED)
        )
        block[_TIED] = is_tied or False
    elif _TIED in root:
        block[_TIED] = root[_TIED]
    return _language_model(HfConfig(file, block, str(text_type), f"{key}." if key else ""), block)


def _language_model(config: HfConfig, block: dict[str, Any]) -> Transformer:
    expert_keys = [key for key in _EXPERT_KEYS if block.get(key) not in (None, 0, 1)]
    if expert_keys and not config.fixed("experts"):
        raise config.file.refusal(f"it sets {expert_keys[0]}, but a {config.family} model has no experts")
    model, caveats = _transformer(config), list[str](map(Aside, config.caveats))
    if block.get("auto_map") and not config.fixed("own_code"):
        caveats.append(
            f"The model brings code of its own (auto_map), but is costed as a plain {config.family}."
        )
    if model.shape.mixer and model.shape.has("mixer"):
        caveats.append(scan_caveat(model.shape.mixer.kind))
    if further := config.amount("mtp_layers"):
        layers = f"multi-token prediction layers ({config.key('mtp_layers')}: {further})"
        caveats.append(Aside(f"Its {layers} are trained only if you set model.mtp_layers."))
    if config.fixed("headless"):
        caveats.append(Aside("The file's architecture has no head, so model.lm_head is false by default."))
    if absent := [
        name for name in _MAIN_SIZES if not config.is_given(name) and (config.fixed(name) or 0) > 1
    ]:
        taken = ", ".join(f"{config.key(name)} {config.size(name):,}" for name in absent)
        caveats.append(Aside(f"The file leaves sizes to the defaults of {config.family}: {taken}."))
    saved = config.fixed("saved_quantized")
    if block.get("quantization_config") and not saved:
        caveats.append(Aside("The checkpoint's own number format is taken to be unpacked for training."))
    is_narrow = config.text("dtype") in ("bfloat16", "float16")
    usual = replace(model.training_defaults, is_saved_narrow=is_narrow, saved_quantized=saved)
    return replace(model, caveats=tuple(caveats), training_defaults=usual)


def _transformer(config: HfConfig) -> Transformer:
    shape = _with_ends(with_mixers(_with_experts(_block_shape(config), config), config), config)
    match config.fixed("kind"):
        case "encoder":
            return Transformer(shape, encoder_defaults())
        case "vision":
            training_defaults = TrainingDefaults(
                64, "adam", mixed_precision=True, image_size=config.size("image")
            )
            if config.size("image") < config.size("patch"):
                raise config.unexpected("image", "at least one patch")
            return VisionTransformer(
                shape, training_defaults, patch=config.size("patch"), channels=config.size("channels")
            )
        case "encoder-decoder":
            training_defaults = replace(language_defaults(_seq_len(config), micro_batch=8), target_len=128)
            layers = _layers(config, "decoder_layers" if config.amount("decoder_layers") else "layers")
            return EncoderDecoder(shape, training_defaults, decoder_layers=layers)
    return Transformer(shape, language_defaults(_seq_len(config)))


def _block_shape(config: HfConfig) -> Shape:
    """Dense blocks, with nothing before or after them."""
    hidden, heads, latent = config.size("hidden"), config.size("heads"), _latent(config)
    kv_heads = config.amount("kv_heads") or heads
    if heads % kv_heads:
        raise config.unexpected("kv_heads", f"a divisor of the {heads} heads")
    head_dim = config.size("plain_dim") + latent.rotary_dim if latent else config.amount("head_dim")
    if not head_dim and (hidden < heads if config.fixed("rounds_heads") else hidden % heads):
        raise config.unexpected("heads", f"a divisor of the hidden size, {hidden}")
    if not (ffn := config.size_or("ffn", int(config.number("ffn_ratio") * hidden))):
        raise config.unexpected("ffn_ratio", "above 0")
    if multiple := config.amount("ffn_multiple"):  # the file gives the width of an MLP without a gate
        ffn = (
            math.ceil(int((config.number("ffn_scale") or 1) * (2 * ffn // 3)) / multiple) * multiple
            or multiple
        )
    return Shape(
        layers=(len(listed_blocks(config)) if config.flag("lone_branches") else 0)
        or _layers(config, "layers"),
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


def _layers(config: HfConfig, name: str) -> int:
    if config.size(name) > limits.BLOCKS.most:
        raise config.unexpected(name, f"at most {limits.BLOCKS.most:,}")
    return config.size(name)


def _style(config: HfConfig) -> Style:
    traits = {name: config.fixed(name) for name in _FIXED_STYLE}
    traits |= {name: config.flag(name) for name in ("qkv_bias", "out_bias", "mlp_bias")}
    activation = _ACTIVATIONS.get(config.text("activation"), "fused")
    return Style(**traits, dropout=config.number("dropout") > 0, activation=activation)


def _latent(config: HfConfig) -> Latent | None:
    if not config.fixed("kv_rank"):
        return None
    return Latent(config.amount("query_rank"), *map(config.size, ("kv_rank", "rotary_dim", "value_dim")))


def _windows(config: HfConfig) -> tuple[int, ...]:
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


def _with_experts(shape: Shape, config: HfConfig) -> Shape:
    if not (experts := config.amount("experts")):
        return replace(shape, ffn=config.size("shared_ffn")) if config.flag("keeps_shared") else shape
    if not 0 < config.amount("top_k") <= experts:
        raise config.unexpected("top_k", f"from 1 to the {experts} experts")
    width = config.size_or("expert_ffn", shape.ffn)
    dense = [
        *range(min(config.amount("leading_dense"), limits.BLOCKS.most)),
        *config.entries("dense_blocks", int),
    ]
    if types := config.entries("mlp_types", str):
        dense = [index for index, one in enumerate(types) if one == "dense"]
    if period := config.amount("expert_period"):
        dense = [index for index in range(shape.layers) if index % period != config.amount("first_experts")]
    return replace(
        shape,
        experts=experts,
        top_k=config.size("top_k"),
        ffn=width,
        shared_ffn=config.amount("shared_ffn") + config.amount("shared_experts") * width,
        dense_ffn=shape.ffn,
        dense_blocks=frozenset(dense),
        expert_hidden=config.amount("expert_hidden"),
        experts_every=config.size("experts_every"),
    )


def _with_ends(shape: Shape, config: HfConfig) -> Shape:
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
        capped_logits=config.number("logit_cap") > 0,
    )


def _seq_len(config: HfConfig) -> int:
    return usual_seq_len(config.amount("original_context") or config.amount("context"))


def _tower_parameters(config: HfConfig, text_hidden: int) -> int:
    """Without the norms and biases outside its blocks, which come to a few thousand."""
    shape, patch = _block_shape(config), config.size("patch")
    block = stack(shape, LayerConfig(micro_batch=1, seq_len=1))[0]
    blocks = (shape.layers + config.flag("pooling_block")) * sum(tensor.size for tensor in block.tensors)
    pixels = config.size("channels") * config.size("frames") * patch**2
    positions = config.amount("positions") or (config.amount("image") // patch) ** 2

    known = {"text": text_hidden, "merged": shape.hidden * config.size("merge") ** 2}
    widths = [known.get(name) or config.size(name) for name in config.fixed("projector")]
    projector = sum(inputs * outputs for inputs, outputs in pairwise(widths))
    projectors = 1 + len(config.entries("extra_projectors", int))
    return blocks + (pixels + positions) * shape.hidden + projectors * projector
