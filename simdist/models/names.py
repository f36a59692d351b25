"""What a `model.name` stands for: one of simdist's own models, or one on the Hugging Face Hub."""

from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path, PurePath
from typing import NamedTuple

from simdist.advice import Blank, as_settings
from simdist.errors import Problem, ScenarioError, suggest
from simdist.files.hub import HubError, hub_file, is_hub_id
from simdist.files.text import open_source
from simdist.formatting import shown
from simdist.models.catalog import MODELS, catalog_name
from simdist.models.hf_models import model_in
from simdist.models.hub_models import built_in, hub_models, resembled
from simdist.models.layer import Architecture
from simdist.models.transformer import Transformer

_FILE_KEYS = {".json": "model.hf_config", ".csv": "model.profile"}
_ADAPTER = "adapter_config.json"
_WAY_ROUND = "give its config.json as model.hf_config"


class NamedModel(NamedTuple):
    """A model, and its name as it is listed. That of a Hugging Face model is its Hub id."""

    name: str
    architecture: Architecture


@cache
def named_model(name: str) -> NamedModel:
    """Asks the Hub only for an id that is neither built in nor cached. Raises `ScenarioError`."""
    own = catalog_name(name)
    if own and not (is_hub_id(name) and isinstance(MODELS[own], Transformer)):
        return NamedModel(own, MODELS[own])
    if model := built_in(name):
        return NamedModel(model.id, model.transformer())
    if key := _file_key(name):
        raise _refusal(
            f"unknown model {name!r}; for a file or a folder, give {as_settings({key: Blank('FILE')})}"
        )
    if not is_hub_id(name):
        raise _refusal(f"unknown model {name!r}; {_hint(name)}")
    return NamedModel(name, _from_hub(name))


def hub_id_of(name: str) -> str | None:
    """The Hub's id for a `model.name`, if it has one. Raises `ScenarioError` for an unknown name."""
    listed = named_model(name).name
    ids = (model.id for model in hub_models() if catalog_name(model.id) == listed)
    return listed if is_hub_id(listed) else next(ids, None)


def _from_hub(hub_id: str, is_base: bool = False) -> Transformer:
    try:
        if not (path := hub_file(hub_id, "config.json", _ADAPTER)):
            raise HubError("its repository has none")
    except HubError as error:
        return _stand_in(hub_id, f"the config.json of {hub_id} cannot be fetched: {error}")
    try:
        file = open_source(path)
        if path.name != _ADAPTER or is_base:
            return model_in(file)
    except ScenarioError as error:
        raise _refusal(f"{hub_id}: {error.problems[0].cause}") from None
    return _base_of(hub_id, file.json.get("base_model_name_or_path") if isinstance(file.json, dict) else None)


def _base_of(adapter: str, base: object) -> Transformer:
    known = built_in(str(base))
    if not (known or is_hub_id(str(base))):
        raise _refusal(f"{adapter} is an adapter whose base model, {shown(base)}, is no Hub id; {_WAY_ROUND}")
    model = known.transformer() if known else _from_hub(str(base), is_base=True)
    return _warning(model, f"{adapter} is an adapter, so its base model {base} is costed.")


def _stand_in(hub_id: str, failure: str) -> Transformer:
    """The built-in model that the id resembles, with a warning."""
    if alike := resembled(hub_id):
        name, model = alike.id, alike.transformer()
    elif (own := catalog_name(hub_id)) and isinstance(listed := MODELS[own], Transformer):
        name, model = own, listed
    else:
        raise _refusal(f"{failure}; {_WAY_ROUND}")
    guess = f"It is taken to have the shape of {name}, which its name resembles"
    return _warning(model, f"{failure[0].upper()}{failure[1:]}. {guess}; if not, {_WAY_ROUND}.")


def _warning(model: Transformer, text: str) -> Transformer:
    return replace(model, caveats=(text, *model.caveats))


def _file_key(name: str) -> str | None:
    """The key that takes what seems to be a path."""
    try:
        is_path = name.startswith(("/", ".", "~")) or Path(name, "config.json").is_file()
    except (OSError, ValueError):
        is_path = False
    return _FILE_KEYS.get(PurePath(name).suffix.lower(), "model.hf_config" if is_path else None)


def _hint(name: str) -> str:
    names = {model.repository: model.id for model in hub_models()} | {one: one for one in MODELS}
    begun = [one for one in MODELS if one.startswith(f"{name.lower()}-")]
    nearest = [names[one] for one in begun or get_close_matches(name.lower(), names, n=1, cutoff=0.5)]
    return (
        f"did you mean {' or '.join(nearest)}?" if nearest else f"{suggest(name, MODELS)}, or give a Hub id"
    )


def _refusal(cause: str) -> ScenarioError:
    return ScenarioError(Problem("model.name", cause))
