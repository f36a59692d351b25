"""`include`: other files' keys, lying under a scenario's own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, ClassVar

from simdist.errors import Problem, ScenarioError, refusing
from simdist.files.text import read_text
from simdist.files.versions import SCENARIO
from simdist.files.yaml_reader import MAX_BYTES, LocatedMapping, document_in
from simdist.formatting import tidy_key
from simdist.scenario.baselines import rebased
from simdist.scenario.calibration import KEY as CALIBRATION
from simdist.scenario.calibration import read_calibration
from simdist.scenario.keys import any_within
from simdist.scenario.settings import INCLUDE, Settings, changed

_MAX_DEPTH = 8


class ForeignFiles:
    """The package's root fills in `read`, which gives a trainer's file as keys, or else None."""

    read: ClassVar[Callable[[Path, str, Sequence[Path]], Settings | None]]


def settings_in(path: Path, beside: Sequence[Path] = ()) -> Settings:
    """The file's own keys, without those that it includes. A trainer's file gains from those `beside` it."""
    with refusing(path):
        text = read_text(path, MAX_BYTES)
    try:
        settings = own_settings(document_in(text, path), str(path), path.parent)
    except ScenarioError:
        if not (foreign := ForeignFiles.read(path, text, beside)):
            raise
        settings = foreign
    if settings.problems:  # so a sound scenario never waits for the trainers' tables
        settings = ForeignFiles.read(path, text, beside) or settings
    settings.files.add(path.resolve())
    return settings


def own_settings(document: Mapping[Any, Any], origin: str = "", folder: Path = Path()) -> Settings:
    """The keys of a whole scenario. Its `version` is checked first, and is no setting."""
    rest = LocatedMapping()
    rest.places = document.places if isinstance(document, LocatedMapping) else {}
    for key, value in document.items():
        if tidy_key(key) != SCENARIO.key:
            rest[key] = value
            continue
        with refusing(rest.places.get(key, origin)):
            SCENARIO.check(value)
    has_version = len(rest) < len(document)  # as every scenario that simdist writes has
    return Settings(rest, origin, folder, is_stored=has_version)


def with_includes(settings: Settings, path: Path | None = None) -> Settings:
    """`settings`, which were read from `path`, over the files that they include."""
    if not settings.includes:
        return settings
    top = _opened(settings, (path.resolve(),) if path else (), {})
    merged, baselines, keeps_baselines = Settings({}, settings.origin), list[dict[str, Any]](), True
    for chain in reversed(list(top.chains(set()))):  # the top's baselines and places come first
        own, shift = chain[0].own, len(baselines)
        merged.places = {_renumbered(key, shift): place for key, place in own.places.items()} | merged.places
        merged.problems[:0] = [replace(p, key=_renumbered(p.key, shift)) for p in own.problems]
        merged.files |= own.files
        keeps_baselines = keeps_baselines and own.values.get("baselines", ()) is not None
        if keeps_baselines:
            baselines += _pinned(chain)
    merged.values = changed(top.values, {"baselines": baselines or None})
    return merged


@dataclass(eq=False)
class _File:
    own: Settings
    included: list["_File"]

    def chains(self, seen: set["_File"]) -> Iterator[list["_File"]]:
        """Each file once, in the order in which their keys are laid, followed by those that include it."""
        seen.add(self)
        for file in self.included:
            if file not in seen:
                yield from ([*chain, self] for chain in file.chains(seen))
        yield [self]

    @cached_property
    def values(self) -> dict[str, Any]:
        """Its keys over those that it includes."""
        return reduce(_laid_over, (chain[0].own.values for chain in self.chains(set())), {})

    @property
    def is_whole(self) -> bool:
        """Whether it could be predicted on its own."""
        has_device = any_within(self.values, "cluster.gpu", "cluster.preset")
        with suppress(ScenarioError):  # reported if the job uses that file
            has_device = has_device or any(
                read_calibration(one).device for one in self.values.get(CALIBRATION, ())
            )
        return has_device and any_within(self.values, "model")


def _opened(settings: Settings, within: tuple[Path, ...], known: dict[Path, _File]) -> _File:
    for path in settings.includes:
        if path in within:
            raise _refusal(settings, f"{path} includes itself, directly or through other files")
        if len(within) > _MAX_DEPTH:
            raise _refusal(settings, f"files include each other more than {_MAX_DEPTH} deep")
        if path not in known:
            known[path] = _opened(_read(path, settings), (*within, path), known)
    return _File(settings, [known[path] for path in settings.includes])


def _read(path: Path, including: Settings) -> Settings:
    try:
        return settings_in(path, including.includes)
    except ScenarioError as error:  # a fault of the whole file is best shown where the file is named
        of_the_file = Problem(INCLUDE, str(error), including.places[INCLUDE])
        raise ScenarioError(*(of_the_file if p.where == str(path) else p for p in error.problems)) from None


def _refusal(settings: Settings, cause: str) -> ScenarioError:
    return ScenarioError(Problem(INCLUDE, cause, settings.places[INCLUDE]))


def _laid_over(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Calibrations add up."""
    both = changed(lower, upper)
    if lower.get(CALIBRATION) and upper.get(CALIBRATION):
        both[CALIBRATION] = list(dict.fromkeys([*lower[CALIBRATION], *upper[CALIBRATION]]))
    return both


def _pinned(chain: list[_File]) -> list[dict[str, Any]]:
    """The first file's baselines, spelled out against the last, so that they describe the same runs there."""
    written: list[dict[str, Any]] = chain[0].own.values.get("baselines", [])
    if len(chain) == 1 or not written:
        return written
    spelled_out = rebased(_as_timed(chain) | {"baselines": written}, chain[-1].values)
    return [one | {"set": one["set"] | full["set"]} for one, full in zip(written, spelled_out, strict=True)]


def _as_timed(chain: list[_File]) -> dict[str, Any]:
    """A whole scenario's keys. A fragment takes what it lacks from the file that includes it."""
    file, *including = chain
    if file.is_whole or not including:
        return file.values
    own_model = {"model": None} if any_within(file.values, "model") else {}
    return _laid_over(_as_timed(including), own_model | file.values)


def _renumbered(key: str, shift: int) -> str:
    first, *rest = key.split(".")
    if first != "baselines" or not rest or not rest[0].isdecimal():
        return key
    return ".".join([first, str(int(rest[0]) + shift), *rest[1:]])
