"""A Hugging Face `config.json`."""

from typing import Any

from simdist.files.text import SourceFile
from simdist.formatting import format_count
from simdist.importing.imported_file import ImportedFile
from simdist.models.hf_models import model_in
from simdist.models.transformer import EncoderDecoder, Transformer, VisionTransformer


def recognises(file: SourceFile) -> bool:
    """Whether it is a model's configuration, or an adapter's, which is refused by name."""
    return isinstance(file.json, dict) and bool({"model_type", "architectures", "peft_type"} & set(file.json))


def read(file: SourceFile) -> ImportedFile:
    """The model's sizes as facts, and `model.hf_config` pointing to the file."""
    model = model_in(file)
    facts = {"model_type": file.json["model_type"], **_facts(model)}
    settings = {"model.hf_config": str(file.path)}
    return ImportedFile("hf-config", _summary(facts), facts, settings, warnings=model.caveats)


def _facts(model: Transformer) -> dict[str, Any]:
    shape, config = model.shape, model.training_defaults.one_sample
    facts = {"parameters": model.parameters(config)}
    facts |= {
        name: getattr(shape, name) for name in ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn")
    }
    if not isinstance(model, VisionTransformer):
        facts |= {"vocab": shape.vocab, "tied": shape.tied}
    if isinstance(model, EncoderDecoder):
        facts["decoder_layers"] = model.decoder_layers
    if shape.experts > 1:
        facts |= {"experts": shape.experts, "top_k": shape.top_k}
        facts["active_parameters"] = model.active_parameters(config)
    if model.idle_parameters:
        facts["text_parameters"] = facts["parameters"] - model.idle_parameters
    return facts


def _summary(facts: dict[str, Any]) -> tuple[str, ...]:
    layers = (
        f"{facts['layers']} + {facts['decoder_layers']}" if "decoder_layers" in facts else facts["layers"]
    )
    sentences = [
        f"A model of type {facts['model_type']} with {format_count(facts['parameters'])} parameters: "
        f"{layers} layers, {facts['hidden']:,} wide, with {facts['heads']} heads."
    ]
    if "experts" in facts:
        sentences.append(
            f"A token visits {facts['top_k']} of {facts['experts']} experts, "
            f"so {format_count(facts['active_parameters'])} parameters are active."
        )
    return tuple(sentences)
