"""Megatron's state-space and linear-attention models, as transformers' configurations of the same blocks.

The defaults are those of Megatron-Core 0.21: transformer/transformer_config.py, ssm/mamba_mixer.py.
"""

import re
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from simdist.importing.imported_file import is_on, known
from simdist.importing.logs.timed_runs import whole
from simdist.scenario import limits

Arguments = Mapping[str, str]

_PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")
_VARIANTS = ("experimental_attention_variant", "linear_attention_type")
_SHARED_FFN = "moe_shared_expert_intermediate_size"
# Of the arguments that make a model no plain decoder, those that each kind of configuration can say.
_OF_STATE_SPACE = {*_PATTERNS, "hybrid_attention_ratio", "is_hybrid_model", "moe_latent_size", _SHARED_FFN}
_OF_DELTA_NET = {*_VARIANTS, "linear_attention_freq", "attention_output_gate", _SHARED_FFN}
_DELTA_NET_SIZES = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_USUAL_PERIOD = 4  # Qwen3-Next's


class Hybrid(NamedTuple):
    config: dict[str, Any]  # for `model.hf_config`
    settings: dict[str, Any]  # the model's keys, where its family has no way to say them
    warnings: tuple[str, ...] = ()


def hybrid_in(arguments: Arguments, unusual: Set[str], is_gated: bool) -> Hybrid | None:
    """The model of these printed arguments, or None if it is no hybrid, or one that cannot be described.

    `unusual` names those that are set and make a model other than a plain decoder.
    """
    pattern = next((arguments[name] for name in _PATTERNS if name in unusual), "").replace("|", "")
    variant = next((arguments[name] for name in _VARIANTS if name in unusual), "")
    if re.fullmatch(r"[M*E-]+", pattern) and unusual <= _OF_STATE_SPACE:
        return Hybrid(_state_space(arguments, pattern), {"model.gated": is_gated or None})
    if variant not in ("gdn", "gated_delta_net") or not unusual <= _OF_DELTA_NET:
        return None
    guess = (
        "It does not show linear_attention_freq, so one block in four is taken to have full attention; "
        "correct that in the configuration that is written beside the scenario."
    )
    config = _delta_net(arguments)
    warnings = () if "linear_attention_freq" in unusual else (guess,)
    return Hybrid(config, {"model.gated": is_gated and None}, warnings) if config else None


def _state_space(arguments: Arguments, pattern: str) -> dict[str, Any]:
    """Nemotron-H is Megatron's hybrid: each letter is a block with one branch."""
    hidden, head_dim = _size(arguments, "hidden_size") or 0, _size(arguments, "mamba_head_dim") or 64
    own = {
        "_name_or_path": "Megatron hybrid",
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "mlp_bias": is_on(arguments.get("add_bias_linear")),
        "mamba_num_heads": _size(arguments, "mamba_num_heads") or 2 * hidden // head_dim,
        "mamba_head_dim": head_dim,
        "ssm_state_size": _size(arguments, "mamba_state_dim") or 128,
        "n_groups": _size(arguments, "mamba_num_groups") or 8,
    }
    experts = {
        "n_routed_experts": _size(arguments, "num_experts"),
        _SHARED_FFN: _size(arguments, _SHARED_FFN) or 0,
        "moe_latent_size": _size(arguments, "moe_latent_size"),
        **_routing(arguments),
    }
    return known(own | _decoder(arguments) | (experts if "E" in pattern else {}))


def _delta_net(arguments: Arguments) -> dict[str, Any] | None:
    """Qwen's full attention has an output gate. OLMo's has none, but neither has it experts."""
    has_gate, count = is_on(arguments.get("attention_output_gate")), _size(arguments, "num_experts") or 1
    if count > 1 and not has_gate:
        return None
    linear, routed = arguments.get("linear_attention_freq", ""), arguments.get("moe_layer_freq", "")
    own = {
        "_name_or_path": "Megatron linear attention",
        "model_type": "qwen3_next" if count > 1 else "qwen3_5_text" if has_gate else "olmo_hybrid",
        "full_attention_interval": None if _marks(linear) else whole(linear) or _USUAL_PERIOD,
        "layer_types": ["linear_attention" if one else "full_attention" for one in _marks(linear)] or None,
        **{name: _size(arguments, name) or usual for name, usual in _DELTA_NET_SIZES.items()},
    }
    blocks = range(min(_size(arguments, "num_layers") or 0, limits.BLOCKS.most))
    has_experts = _marks(routed) or [index % (whole(routed) or 1) == 0 for index in blocks]
    experts = {
        "num_experts": count,
        "shared_expert_intermediate_size": _size(arguments, _SHARED_FFN) or 0,
        "mlp_only_layers": [index for index, one in enumerate(has_experts) if not one],
        **_routing(arguments),
    }
    return known(own | _decoder(arguments) | (experts if count > 1 else {}))


def _decoder(arguments: Arguments) -> dict[str, Any]:
    hidden, heads = _size(arguments, "hidden_size") or 0, _size(arguments, "num_attention_heads")
    is_grouped = is_on(arguments.get("group_query_attention"))
    return {
        "num_hidden_layers": _size(arguments, "num_layers"),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": _size(arguments, "num_query_groups") if is_grouped else heads,
        "head_dim": _size(arguments, "kv_channels") or (heads and hidden // heads),
        "intermediate_size": _size(arguments, "ffn_hidden_size") or 4 * hidden,
        "vocab_size": _size(arguments, "vocab_size", "padded_vocab_size"),
        "tie_word_embeddings": not is_on(arguments.get("untie_embeddings_and_output_weights")),
    }


def _routing(arguments: Arguments) -> dict[str, Any]:
    return {
        "num_experts_per_tok": _size(arguments, "moe_router_topk") or 2,
        "moe_intermediate_size": _size(arguments, "moe_ffn_hidden_size", "ffn_hidden_size"),
    }


def _marks(printed: str) -> list[bool]:
    """A list of ones and zeros, one for each block. Empty for anything else, such as a period."""
    return [digit == "1" for digit in re.findall(r"[01]", printed)] if printed.startswith("[") else []


def _size(arguments: Arguments, *names: str) -> int | None:
    return next(filter(None, (whole(arguments.get(name)) for name in names)), None)
