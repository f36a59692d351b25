"""`include`: other files' keys, lying under a scenario's own."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from simdist.scenario.baselines import rebased
from simdist.scenario.document import Block, read_document
from simdist.scenario.errors import Problem, ScenarioError, refusal
from simdist.scenario.keys import is_within, tidy_key
from simdist.scenario.settings import INCLUDE, Settings, changed
from simdist.scenario.versions import SCENARIO

MAX_DEPTH = 8
CALIBRATION = "cluster.calibration"
_NAMING_A_GPU = ("cluster.gpu", "cluster.preset")


def own_settings(document: Mapping[Any, Any], origin: str = "", folder: Path = Path()) -> Settings:
    """The keys of a whole scenario. Its `version` is checked first, and is no setting."""
    rest = Block()
    rest.places = document.places if isinstance(document, Block) else {}
    for key, value in document.items():
        if tidy_key(key) != SCENARIO.key:
            rest[key] = value
            continue
        try:
            SCENARIO.check(value)
        except ValueError as error:
            raise refusal(rest.places.get(key, origin), str(error)) from None
    return Settings(rest, origin, folder)


def with_includes(settings: Settings, path: Path | None = None) -> Settings:
    """`settings`, which were read from `path`, over the files that they include."""
    return _expanded(settings, (path.resolve(),) if path else (), set())


def _expanded(settings: Settings, within: tuple[Path, ...], seen: set[Path]) -> Settings:
    layers = []
    for path in settings.includes:
        if path in within:
            raise _refusal(settings, f"{path} includes itself, directly or through other files")
        if len(within) > MAX_DEPTH:
            raise _refusal(settings, f"files include each other more than {MAX_DEPTH} deep")
        if path not in seen:  # or its baselines would count twice
            seen.add(path)
            layers.append(_expanded(_read(path, settings), (*within, path), seen))
    return reduce(_laid_under, [*layers, settings])


def _read(path: Path, including: Settings) -> Settings:
    try:
        return own_settings(read_document(path), str(path), path.parent)
    except ScenarioError as error:  # a fault of the whole file is best shown where the file is named
        of_the_file = Problem(INCLUDE, str(error), including.places[INCLUDE])
        raise ScenarioError(*(of_the_file if p.where == str(path) else p for p in error.problems)) from None


def _refusal(settings: Settings, cause: str) -> ScenarioError:
    return ScenarioError(Problem(INCLUDE, cause, settings.places[INCLUDE]))


def _laid_under(lower: Settings, upper: Settings) -> Settings:
    both = copy(upper)
    both.includes = []
    both.values = changed(lower.values, upper.values)
    if lower.values.get(CALIBRATION) and upper.values.get(CALIBRATION):
        both.values[CALIBRATION] = [*lower.values[CALIBRATION], *upper.values[CALIBRATION]]
    own_baselines = upper.values.get("baselines") or []
    if lower.values.get("baselines") and "baselines" in both.values:
        both.values["baselines"] = [*own_baselines, *_pinned(lower.values, both.values)]
    both.values |= {key: None for key, value in upper.values.items() if value is None}
    shift = len(own_baselines)
    both.places = {_renumbered(key, shift): place for key, place in lower.places.items()} | upper.places
    both.problems = [*(replace(p, key=_renumbered(p.key, shift)) for p in lower.problems), *upper.problems]
    return both


def _pinned(lower: Mapping[str, Any], both: Mapping[str, Any]) -> list[dict[str, Any]]:
    """An included file's baselines keep its keys. Only a fragment's take the rest from the includer."""
    own = {key: value for key, value in lower.items() if key != CALIBRATION}
    if _has(own, "model"):
        own["model"] = None
    has_gpu = _has(lower, *_NAMING_A_GPU) or (CALIBRATION in lower and not _has(both, *_NAMING_A_GPU))
    timed = dict(lower) if has_gpu and _has(own, "model") else changed(both, own)
    # More measurements of the machine hold for its past too, but dropping some asks what would change.
    timed[CALIBRATION] = both.get(CALIBRATION) or lower.get(CALIBRATION)
    return [
        {**spelled_out, "set": {**written["set"], **spelled_out["set"]}}
        for written, spelled_out in zip(
            lower["baselines"], rebased(timed | {"baselines": lower["baselines"]}, both), strict=True
        )
    ]


def _has(values: Mapping[str, Any], *sections: str) -> bool:
    return any(is_within(key, section) for key in values for section in sections)


def _renumbered(key: str, shift: int) -> str:
    first, *rest = key.split(".")
    if first != "baselines" or not rest or not rest[0].isdecimal():
        return key
    return ".".join([first, str(int(rest[0]) + shift), *rest[1:]])
