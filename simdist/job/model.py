"""Resolves the `model` block, and the settings that only some models have."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from simdist.errors import Problem, ScenarioError
from simdist.files.hub import is_hub_id
from simdist.job.notes import Notes, filled
from simdist.models.capture import Capture, read_capture
from simdist.models.catalog import language_defaults
from simdist.models.fully_connected import Counted, Mlp
from simdist.models.hf_models import load_model
from simdist.models.layer import Architecture, Feature
from simdist.models.names import named_model
from simdist.models.profile import Profile, read_profile
from simdist.models.traced_model import TracedModel
from simdist.models.transformer import Transformer
from simdist.models.transformer_shape import Shape
from simdist.scenario.schema import Model, Scenario

_SOURCES = ("name", "hf_config", "profile", "capture", "mlp", "parameters")

_USUAL_TOP_K = 2
_SHAPE_KEYS = tuple(key for key in Model.model_fields if key in Shape.__dataclass_fields__)


def find_model(model: Model) -> tuple[Model, Architecture]:
    """The block with its defaults filled in, and what it describes."""
    sources = [key for key in _SOURCES if getattr(model, key) is not None]
    shape = {key: getattr(model, key) for key in _SHAPE_KEYS if getattr(model, key) is not None}
    if len(sources) > 1:
        raise ScenarioError(Problem(f"model.{sources[1]}", f"give this or model.{sources[0]}, not both"))
    architecture: Architecture
    if model.profile:
        architecture = read_profile(Path(model.profile))
    elif model.capture:
        architecture = read_capture(Path(model.capture))
    elif model.hf_config:
        architecture = load_model(Path(model.hf_config))
    elif model.mlp:
        architecture = Mlp(model.mlp)
    elif model.parameters:
        architecture = Counted(round(model.parameters))
    elif model.name is not None:
        name, architecture = named_model(model.name)
        model = model.model_copy(update={"name": name})
    else:
        model = _fill_shape(model)
        return model, Transformer(_shape_of(model), language_defaults(2048))
    if not shape:
        return model, architecture
    if not isinstance(architecture, Transformer):
        raise ScenarioError(*(Problem(f"model.{key}", "only a transformer has this key") for key in shape))
    return model, replace(architecture, shape=_reshaped(architecture, shape))


def is_hugging_face(model: Model) -> bool:
    """Whether a `config.json` or a Hub id names the model. Takes the block that `find_model` gives."""
    return bool(model.hf_config) or is_hub_id(model.name or "")


def check_features(scenario: Scenario, architecture: Architecture, notes: Notes) -> None:
    """Refuses each setting that this model has no way to honour."""
    parallel, training = scenario.parallel, scenario.training
    asked: dict[Feature, tuple[str, bool]] = {
        "tensor": ("parallel.tensor", parallel.tensor > 1),
        "context": ("parallel.context", parallel.context > 1),
        "expert": ("parallel.expert", parallel.expert > 1),
        "sequence": ("parallel.sequence", bool(parallel.sequence)),
        "lora": ("training.lora_rank", training.lora_rank is not None),
        "selective": ("training.recompute", training.recompute == "selective"),
    }
    needs = {"tensor": "a transformer or a fully or locally connected net", "expert": "a mixture of experts"}
    usual = "a transformer"
    if isinstance(architecture, TracedModel):
        usual, needs = (
            "a built-in family, and this one is only traced",
            {"expert": "experts that transformers runs as one group"},
        )
    for feature, (key, wanted) in asked.items():
        if wanted and feature not in architecture.features:
            notes.refuse(key, f"this setting needs {needs.get(feature, usual)}")
    if parallel.tensor_overlap and "sequence" not in architecture.features:
        notes.refuse("parallel.tensor_overlap", f"this setting needs {usual}")
    if "attention" not in architecture.features:
        notes.unused("software", scenario.software, "attention", "on a model without attention")
    if isinstance(architecture, Capture):
        notes.warnings += architecture.file.warnings
    if isinstance(architecture, Counted):
        notes.warn(
            "Only the parameter count is known: gradients are taken to appear evenly through the backward "
            "pass, and memory leaves out the activations, so whether the job fits is not known."
        )
    if isinstance(architecture, Transformer):
        notes.warnings += architecture.caveats
        if scenario.model.tied and not architecture.shape.lm_head:
            notes.warn("model.tied has no effect without model.lm_head.")
    if isinstance(architecture, Profile) and scenario.software.compiled:
        notes.warn("software.compiled fuses none of a profile's kernels; profile the compiled model instead.")
    for key in ("image_size", "seq_len", "target_len"):
        if getattr(architecture.training_defaults, key) is None:
            notes.unused("training", training, key, "on this model")


def _fill_shape(model: Model) -> Model:
    """A decoder's shape keys with their defaults. Raises `ScenarioError` without layers and hidden."""
    if not (model.layers and model.hidden):
        cause = "missing; give a name, hf_config, profile or mlp, or a shape with at least layers and hidden"
        raise ScenarioError(Problem("model", cause))
    heads = model.heads or max(model.hidden // (model.head_dim or 128), 1)
    return filled(
        model,
        heads=heads,
        kv_heads=heads,
        head_dim=model.head_dim or _head_dim(model.hidden, heads),
        ffn=-(-8 * model.hidden // (3 * 256)) * 256 if model.gated else 4 * model.hidden,
        gated=False,
        vocab=50_257,
        tied=not model.gated and model.lm_head is not False,
        lm_head=True,
        experts=1,
        top_k=min(model.experts or 1, _USUAL_TOP_K),
    )


def _shape_of(model: Model) -> Shape:
    """Takes a filled block."""
    return _checked(Shape(**model.model_dump(include=set(_SHAPE_KEYS), exclude_none=True)))


def _reshaped(model: Transformer, changes: dict[str, Any]) -> Shape:
    """A model's shape with some keys changed; what followed from them follows still."""
    if fixed := [key for key in changes if key in model.fixed_keys]:
        raise ScenarioError(*(Problem(f"model.{key}", "it does not apply to this model") for key in fixed))
    shape = model.shape
    new = replace(shape, **changes)
    following: dict[str, Any] = {}
    if shape.kv_heads == shape.heads:
        following["kv_heads"] = new.heads
    if shape.ffn == 4 * shape.hidden:
        following["ffn"] = 4 * new.hidden
    if shape.head_dim * shape.heads == shape.hidden and not shape.latent and "head_dim" not in changes:
        following["head_dim"] = _head_dim(new.hidden, new.heads)
    following["top_k"] = min(new.experts, shape.top_k if shape.experts > 1 else _USUAL_TOP_K)
    return _checked(replace(shape, **following | changes))


def _head_dim(hidden: int, heads: int) -> int:
    if hidden % heads:
        cause = f"{heads} heads do not divide a hidden size of {hidden}; give heads or head_dim"
        raise ScenarioError(Problem("model.heads", cause))
    return hidden // heads


def _checked(shape: Shape) -> Shape:
    problems = []
    if shape.heads % shape.kv_heads:
        problems.append(Problem("model.kv_heads", f"{shape.kv_heads} does not divide {shape.heads} heads"))
    if shape.top_k > shape.experts:
        problems.append(Problem("model.top_k", f"{shape.top_k} is more than the {shape.experts} experts"))
    if problems:
        raise ScenarioError(*problems)
    return shape
