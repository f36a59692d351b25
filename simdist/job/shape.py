"""Resolves the keys that give a transformer its shape."""

from dataclasses import replace
from typing import Any

from simdist.job.notes import filled
from simdist.models.shape import Shape
from simdist.models.transformer import Transformer
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.schema import Model

USUAL_TOP_K = 2
SHAPE_KEYS = tuple(key for key in Model.model_fields if key in Shape.__dataclass_fields__)


def fill_shape(model: Model) -> Model:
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
        top_k=min(model.experts or 1, USUAL_TOP_K),
    )


def shape_of(model: Model) -> Shape:
    """Takes a filled block."""
    return _checked(Shape(**{key: getattr(model, key) for key in SHAPE_KEYS}))


def reshaped(model: Transformer, changes: dict[str, Any]) -> Shape:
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
    following["top_k"] = min(new.experts, shape.top_k if shape.experts > 1 else USUAL_TOP_K)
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
