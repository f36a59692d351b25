"""Finds the model that a `config.json` describes, inside a multimodal wrapper if need be."""

import re
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from simdist.models.transformer import Transformer
from simdist.readers.hf_config.config import Config, known_types
from simdist.readers.hf_config.shapes import transformer
from simdist.readers.hf_config.towers import tower_parameters
from simdist.readers.source import SourceFile, open_source
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.values import shown

_TEXT_BLOCKS = ("text_config", "llm_config", "language_config")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_SHARED_WITH_TEXT = ("tie_word_embeddings", "quantization_config", "architectures", "id2label", "num_labels")
_MAIN_SIZES = ("layers", "hidden", "heads", "vocab")
_TELLING_NAME = re.compile(r"(?!checkpoint-\d+$|[0-9a-f]{40}$|config\.json$)\w[\w.+ -]{0,79}")


def load_model(path: Path) -> Transformer:
    """For `model.hf_config`: the file, or the folder that holds it."""
    try:
        file = open_source(path / "config.json" if _is_folder(path) else path)
        return replace(model_in(file), title=_title(file))
    except ScenarioError as error:
        raise ScenarioError(*(Problem("model.hf_config", str(one)) for one in error.problems)) from None


def model_in(file: SourceFile) -> Transformer:
    root, model_type = file.json, _model_type(file)
    if model_type in known_types("families"):
        return _language_model(Config(file, root, model_type), root)
    if model_type not in known_types("towers"):
        model = _wrapped_model(file, model_type, usual_type=None)
        caveat = f"Only the language model of {shown(model_type)} is known: the rest is not counted or timed."
        return replace(model, caveats=(caveat, *model.caveats))
    tower = Config(file, _block(file, "vision_config"), model_type, "vision_config.")
    model = _wrapped_model(file, model_type, tower.fixed("text"))
    parameters = tower_parameters(tower, model.shape.hidden)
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


def _wrapped_model(file: SourceFile, wrapper: str, usual_type: str | None) -> Transformer:
    """Older wrappers keep the language model's keys beside their own."""
    root = file.json
    key = next((key for key in _TEXT_BLOCKS if root.get(key)), None)
    named_type = _block(file, key).get("model_type") if key else None
    text_type = usual_type if named_type in (None, wrapper) else named_type
    if text_type not in known_types("families"):
        inner = f", whose language model is {shown(text_type)}," if text_type else ""
        raise file.refusal(
            f"the model_type {shown(wrapper)}{inner} is not one that simdist can cost; describe it with "
            "model.layers, model.hidden and the other shape keys, or measure it for model.profile"
        )
    shared = {name: root[name] for name in _SHARED_WITH_TEXT if name in root}
    block = shared | _block(file, key) if key else root
    return _language_model(Config(file, block, str(text_type), f"{key}." if key else ""), block)


def _language_model(config: Config, block: dict[str, Any]) -> Transformer:
    expert_keys = [key for key in _EXPERT_KEYS if block.get(key) not in (None, 0, 1)]
    if expert_keys and not config.fixed("experts"):
        raise config.file.refusal(f"it sets {expert_keys[0]}, but a {config.family} model has no experts")
    model, caveats = transformer(config), list(config.caveats)
    if block.get("auto_map") and not config.fixed("own_code"):
        caveats.append(
            f"The model brings code of its own (auto_map), but is costed as a plain {config.family}."
        )
    if config.fixed("headless"):
        caveats.append("The file's architecture has no head, so model.lm_head is false by default.")
    if absent := [name for name in _MAIN_SIZES if not config.is_given(name) and config.fixed(name) > 1]:
        taken = ", ".join(f"{config.key(name)} {config.size(name):,}" for name in absent)
        caveats.append(f"The file leaves sizes to the defaults of {config.family}: {taken}.")
    return replace(model, caveats=tuple(caveats))
