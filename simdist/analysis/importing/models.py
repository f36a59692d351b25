"""Whether imported files speak of one model, however each of them names it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from simdist.job.model import find_model
from simdist.models.transformer import Transformer
from simdist.readers.found import Found
from simdist.readers.merging import Files, Merged, is_of_model
from simdist.scenario.errors import ScenarioError
from simdist.scenario.loading import OVERRIDES, load
from simdist.scenario.words import format_count

SAME_SIZE = 0.02  # vocabularies are padded, and tools count biases and tied weights in their own ways

_EXACT = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "gated", "tied", "experts", "top_k")
_ROUGH = ("vocab", "parameters")


def model_warnings(files: Files, merged: Merged) -> Iterator[str]:
    chosen = _model_keys(merged.values)
    if not chosen:
        return
    origins = [merged.entries[key].origin for key in chosen]
    winner = OVERRIDES if OVERRIDES in origins else origins[0]
    for path, found in files.items():
        own = _model_keys(found.settings)
        own.pop("model.parameters", None)  # a bare count is the last resort, and contradicts nothing
        if str(path) != winner and (own or found.profile) and (what := _difference(own, chosen)):
            yield f"{path} and {winner} disagree on {what}; {winner} wins."
        if doubt := _miscount(found, own or chosen):
            yield f"{path} {doubt}"


def _difference(one: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    if one == other:
        return None
    ours, theirs = _figures(one), _figures(other)
    if not (ours and theirs):
        return "the model"
    unlike = [name for name in ours if name in theirs and not _agree(name, ours[name], theirs[name])]
    if len(unlike) > 1 and "parameters" in unlike:
        unlike.remove("parameters")  # it follows from the others
    listed = ", ".join(f"{name} {_shown(name, ours)} and {_shown(name, theirs)}" for name in unlike)
    return f"the model ({listed})" if unlike else None


def _shown(name: str, figures: Mapping[str, int]) -> str:
    return format_count(figures[name]) if name == "parameters" else str(figures[name]).lower()


def _miscount(found: Found, model: Mapping[str, Any]) -> str | None:
    """A log that counts its parameters shows whether the model is the one that ran."""
    counted, expected = found.facts.get("trained_parameters"), _figures(model).get("parameters")
    if not (counted and expected) or _agree("parameters", counted, expected):
        return None
    advice = "correct the model" + (
        ", or set training.lora_rank if it was frozen" if counted < expected else ""
    )
    return f"trains {format_count(counted)} parameters, but the model has {format_count(expected)}; {advice}."


def _agree(name: str, one: int, other: int) -> bool:
    return math.isclose(one, other, rel_tol=SAME_SIZE if name in _ROUGH else 0)


def _figures(keys: Mapping[str, Any]) -> dict[str, int]:
    """Empty for a model that cannot be built yet, such as a profile that is still to be written."""
    if "model.profile" in keys:
        return {}
    try:
        _, model = find_model(load({"cluster.gpu": "cpu"}, keys).model)
    except ScenarioError:
        return {}
    habits = model.habits
    setting = habits.one_sample
    figures = {"parameters": model.parameters(setting)}
    if isinstance(model, Transformer):
        figures |= {name: getattr(model.shape, name) for name in (*_EXACT, "vocab")}
    return figures


def _model_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if is_of_model(key)}
