"""Resolves the `model` block, and the settings that only some models have."""

from dataclasses import replace
from pathlib import Path

from simdist.job.notes import Notes
from simdist.job.shape import SHAPE_KEYS, fill_shape, reshaped, shape_of
from simdist.models.catalog import MODELS, language_habits, model_name
from simdist.models.counted import Counted
from simdist.models.layer import Architecture, Feature
from simdist.models.mlp import Mlp
from simdist.models.profile import Profile
from simdist.models.profile_table import read_profile
from simdist.models.transformer import Transformer
from simdist.readers.hf_config.model import load_model
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.schema import Model, Scenario

_SOURCES = ("name", "hf_config", "profile", "mlp", "parameters")


def find_model(model: Model) -> tuple[Model, Architecture]:
    """The block with its defaults filled in, and what it describes."""
    sources = [key for key in _SOURCES if getattr(model, key) is not None]
    shape = {key: getattr(model, key) for key in SHAPE_KEYS if getattr(model, key) is not None}
    if len(sources) > 1:
        raise ScenarioError(Problem(f"model.{sources[1]}", f"give this or model.{sources[0]}, not both"))
    found: Architecture
    if model.profile:
        found = read_profile(Path(model.profile))
    elif model.hf_config:
        found = load_model(Path(model.hf_config))
    elif model.mlp:
        found = Mlp(model.mlp)
    elif model.parameters:
        found = Counted(round(model.parameters))
    elif model.name is not None:
        model = model.model_copy(update={"name": model_name(model.name)})
        found = MODELS[str(model.name)]
    else:
        model = fill_shape(model)
        return model, Transformer(shape_of(model), language_habits(2048))
    if not shape:
        return model, found
    if not isinstance(found, Transformer):
        raise ScenarioError(*(Problem(f"model.{key}", "only a transformer has this key") for key in shape))
    return model, replace(found, shape=reshaped(found, shape))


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
    for feature, (key, wanted) in asked.items():
        if wanted and feature not in architecture.features:
            notes.refuse(key, f"this setting needs {needs.get(feature, 'a transformer')}")
    if parallel.tensor_overlap and "sequence" not in architecture.features:
        notes.refuse("parallel.tensor_overlap", "this setting needs a transformer")
    if "attention" not in architecture.features:
        notes.unused("software", scenario.software, "attention", "on a model without attention")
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
        if getattr(architecture.habits, key) is None:
            notes.unused("training", training, key, "on this model")
