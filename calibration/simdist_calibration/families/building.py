"""Builds a language model of transformers on the meta device, from the library's own code alone."""

import re
from typing import Any
from unittest.mock import patch

import torch
import transformers
from huggingface_hub import constants

from simdist.formatting import shown
from simdist.models.trace_cache import UntraceableError
from simdist.scenario import limits
from simdist_calibration.families.graphs import RUNS_IN

LIBRARY = f"transformers {transformers.__version__}"

# These name code or kernels to fetch, or weights that are not there.
_UNHEEDED = re.compile(r"_[^_].*|auto_map|custom_pipelines|quantization_config|(attn|experts)_implementation")


def built(root: dict[str, Any]) -> tuple[Any, list[str]]:
    """The model, and caveats on how it differs from the file's. Nothing is fetched."""
    model_type = root["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise UntraceableError(f"{LIBRARY} does not have it either, and a model's own code is never run")
    with patch.object(constants, "HF_HUB_OFFLINE", True), torch.device("meta"):
        kind: Any = transformers.CONFIG_MAPPING[model_type]
        config = kind.from_dict(kind._decode_special_floats(_heeded(root)))
        maker, name = _maker(config)
        model = maker.from_config(config, dtype=RUNS_IN, attn_implementation="eager", trust_remote_code=False)
    caveats = []
    if (named := config.architectures) and name not in named:
        caveats.append(f"The file names {shown(named[0])}, but it is costed as {name}.")
    if root.get("auto_map"):
        caveats.append(f"The model brings code of its own (auto_map), but is costed as {name}.")
    if root.get("quantization_config"):
        caveats.append(
            "The checkpoint is quantized, but its weights are costed as training.base_weights says."
        )
    return model.train(), caveats


def _maker(config: Any) -> tuple[Any, str]:
    """The class that the file names if that takes text alone, or else the causal one."""
    makers = [transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText]
    known = [
        (one, one._model_mapping[type(config)].__name__)
        for one in makers
        if type(config) in one._model_mapping
    ]
    if not known:
        raise UntraceableError(f"{LIBRARY} has no causal language model of this type")
    maker, name = next((pair for pair in known if pair[1] in (config.architectures or ())), known[0])
    if (
        config.is_encoder_decoder
        and config.architectures
        and not (name in config.architectures and maker is makers[0])
    ):
        raise UntraceableError("an encoder-decoder is not traced")
    return maker, name


def _heeded(block: dict[str, Any]) -> dict[str, Any]:
    for key, value in block.items():
        if re.search(r"layers?$", key) and isinstance(value, int) and value > limits.BLOCKS.most:
            raise UntraceableError(f"{key} should be at most {limits.BLOCKS.most:,}")
    kept = {key: value for key, value in block.items() if not _UNHEEDED.fullmatch(key)}
    return {key: _heeded(value) if isinstance(value, dict) else value for key, value in kept.items()}
