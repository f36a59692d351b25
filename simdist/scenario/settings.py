"""A scenario as flat dotted keys: the one form in which files, mappings and overrides are combined."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from simdist.errors import Problem
from simdist.files.yaml_reader import LocatedMapping
from simdist.formatting import shown, tidy_key
from simdist.scenario.keys import SECTIONS, VALUE_TYPES, is_named, keys_of, parent, why_unknown
from simdist.scenario.schema import Section
from simdist.scenario.spellings import meaning
from simdist.scenario.values import SENSIBLE, read_value, settled

INCLUDE = "include"  # not in the schema: it is gone once the files are read

LENGTHS = "training.lengths"
TRAINER_FILE, CAVEATS = "software.trainer_file", "software.caveats"
PATH_KEYS = {
    LENGTHS,
    TRAINER_FILE,
    "model.hf_config",
    "model.profile",
    "model.capture",
    "cluster.interconnect.topology",
}
CANDIDATE_KEYS = ("plan.machines", "plan.networks")
_ONLY_AT_THE_TOP = {"compare", "baselines", INCLUDE}
_CATALOG_KEYS = {"model.name", "cluster.gpu", "cluster.preset"}
_WAYS_TO_NAME_A_MODEL = {
    "model.name",
    "model.hf_config",
    "model.profile",
    "model.capture",
    "model.mlp",
    "model.parameters",
}

_STEPS = "run.steps"
RUN_LENGTHS = ("run.tokens", "run.samples", _STEPS, "run.epochs")

_PACKAGE = Path(__file__).resolve().parents[1]


class Settings:
    """The keys that one source sets (to None where it unsets them), where it does, and its faults.

    `is_stored` says that simdist may have written the source, which settles how its numbers are read.
    """

    def __init__(
        self, mapping: Mapping[Any, Any], origin: str = "", folder: Path = Path(), *, is_stored: bool = False
    ) -> None:
        self.values: dict[str, Any] = {}
        self.places: dict[str, str] = {}
        self.problems: list[Problem] = []
        self.includes: list[Path] = []
        self.files: set[Path] = set()  # those that it was read from, and those that any of its keys names
        self.origin = origin
        self._folder, self._is_stored = folder, is_stored
        self._spelled: dict[str, Any] = {}  # as typed, by key
        self._add_block("", mapping, origin)
        for key, word in self._spelled.items():
            self._add_implied(key, word)

    def _add_block(self, prefix: str, block: Mapping[Any, Any], place: str) -> None:
        for written, value in block.items():
            key = f"{prefix}{written}"
            self._add(key if key in VALUE_TYPES else tidy_key(key), value, _place_in(block, written, place))

    def _add(self, key: str, value: Any, place: str) -> None:
        if isinstance(value, Section):
            value = value.model_dump(mode="json", exclude_unset=True)
        if key == INCLUDE:
            self._add_includes(value, place)
        elif key in SECTIONS and isinstance(value, Mapping):
            self.places.setdefault(key, place)
            self._add_block(f"{key}.", value, place)
        elif key in VALUE_TYPES or (key in SECTIONS and value is None):
            self._add_value(key, value, place)
        elif key not in SECTIONS:
            self.problems.append(Problem(key, why_unknown(key), place))
        elif SECTIONS[key].shorthand and isinstance(value, str):
            self.places.setdefault(key, place)
            self._add_value(f"{key}.{SECTIONS[key].shorthand}", value, place)
        else:
            cause = f"expected a block of keys ({', '.join(keys_of(key))}), not {shown(value)}"
            self.problems.append(Problem(key, cause, place))

    def _add_includes(self, value: Any, place: str) -> None:
        self.places[INCLUDE] = place
        try:
            self.includes += [] if value is None else map(self._included, _listed(value))
        except ValueError as error:
            self.problems.append(Problem(INCLUDE, str(error), place))

    def _included(self, name: str) -> Path:
        """The file at this path, or else the shipped example of this name."""
        path = Path(self._absolute(name))
        with suppress(OSError):  # reading the file will say why
            if not path.is_file():
                return examples().get(name, path)
        return path

    def _add_value(self, key: str, value: Any, place: str) -> None:
        if key in self.values:
            first = f"; first at {self.places[key]}" if self.places[key] != place else ""
            self.problems.append(Problem(key, f"given twice{first}", place))
            return
        self.places[key] = place
        if keys := meaning(key, value):
            self.values[key], self._spelled[key] = keys[key], value
            return
        try:
            self.values[key] = None if value is None else self._read(key, value, place)
        except ValueError as error:
            self.problems.append(Problem(key, str(error), place))

    def _add_implied(self, key: str, word: Any) -> None:
        """The other keys that a spelling sets, unless this source contradicts it."""
        for other, value in (meaning(key, word) or {}).items():
            if (given := self.values.get(other)) is None:
                self.values[other], self.places[other] = value, self.places[key]
            elif given != value:
                cause = f"{word} means {other}: {value}, but that is given as {given}".lower()
                self.problems.append(Problem(key, f"{cause}; drop one of the two", self.places[key]))

    def _read(self, key: str, value: Any, place: str) -> Any:
        if key == "compare":
            return self._read_comparison(value, place)
        if key in CANDIDATE_KEYS:
            return self._read_candidates(key, value, place)
        if key == "baselines":
            if not isinstance(value, list | tuple):
                raise ValueError(
                    "expected a list of timed runs, such as [{step_s: 0.4, set: {cluster.nodes: 1}}]"
                )
            return [self._read_baseline(f"{key}.{n}", entry, place) for n, entry in enumerate(value, 1)]
        if key == "cluster.calibration":
            return [self._absolute(path) for path in _listed(value)]
        if key == LENGTHS and not isinstance(value, str | os.PathLike):
            return read_value(value, tuple[int, ...])
        if key in ("plan.keep", CAVEATS):
            return _listed(value)
        if key == "training.lora_targets":
            return " ".join(_listed(value))
        if VALUE_TYPES[key] is float or key in SENSIBLE:
            value = settled(key, value, is_stored=self._is_stored)
        value = read_value(value, VALUE_TYPES[key], key)
        if key in PATH_KEYS:
            value = self._absolute(value)
        if key == "model.hf_config":  # it may name the model's folder
            self.files.add(Path(value, "config.json"))
        return (
            value.lower() if key in _CATALOG_KEYS and "/" not in value else value
        )  # a Hub id keeps its case

    def _absolute(self, path: str) -> str:
        try:
            absolute = (self._folder / Path(path).expanduser()).resolve()
        except (OSError, RuntimeError, ValueError):
            raise ValueError(f"{shown(path)} is not a usable path") from None
        self.files.add(absolute)
        return str(absolute)

    def _read_baseline(self, prefix: str, entry: Any, place: str) -> dict[str, Any]:
        written = entry if isinstance(entry, Mapping) else {}
        place = self.places[prefix] = next((_place_in(written, key, place) for key in written), place)
        given = {tidy_key(key): value for key, value in written.items() if value is not None}
        changes, timing = given.pop("set", None), next(iter(given), None)
        read = {"set": self._read_changes(f"{prefix}.set", changes, _place_in(written, "set", place))}
        if len(given) != 1 or timing not in ("step_s", "samples_per_s"):
            others = f", not {' and '.join(given)}" if given else ""
            self.problems.append(
                Problem(prefix, f"expected either step_s or samples_per_s beside set{others}", place)
            )
            return read
        try:
            return read | {timing: self._read_timing(timing, given[timing])}
        except ValueError as error:
            self.problems.append(Problem(f"{prefix}.{timing}", str(error), place))
            return read

    def _read_timing(self, name: str, value: Any) -> float:
        number = settled(f"baselines.{name}", value, is_stored=self._is_stored)
        with suppress(ValueError):
            number = read_value(number, float)
        if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number < math.inf:
            raise ValueError(f"expected a plain number above 0, not {shown(value)}")
        return number

    def _read_comparison(self, questions: Any, place: str) -> dict[str, dict[str, dict[str, Any]]]:
        if not isinstance(questions, Mapping):
            raise ValueError("expected questions with answers, such as {strategy: {servers: {sync: ps}}}")
        comparison = {}
        for question, answers in questions.items():
            key, here = f"compare.{question}", _place_in(questions, question, place)
            if not isinstance(answers, Mapping) or not answers:
                self.problems.append(Problem(key, "expected named answers, each with the keys it sets", here))
                continue
            comparison[str(question)] = {
                str(answer): self._read_changes(f"{key}.{answer}", changes, _place_in(answers, answer, here))
                for answer, changes in answers.items()
            }
        return comparison

    def _read_candidates(self, key: str, candidates: Any, place: str) -> dict[str, dict[str, Any]]:
        if not isinstance(candidates, Mapping):
            raise ValueError("expected names with the keys they set, such as {cloud: {price.gpu_hour: 2}}")
        return {
            str(name): self._read_changes(f"{key}.{name}", changes, _place_in(candidates, name, place))
            for name, changes in candidates.items()
        }

    def _read_changes(self, prefix: str, changes: Any, place: str) -> dict[str, Any]:
        self.places[prefix] = place
        changes = {} if changes is None else changes
        if not isinstance(changes, Mapping) or _ONLY_AT_THE_TOP & set(map(tidy_key, changes)):
            cause = "expected the keys to set (not compare, baselines or include), such as {sync.kind: ps}"
            self.problems.append(Problem(prefix, cause, place))
            return {}
        answer = Settings(changes, place, self._folder, is_stored=self._is_stored)
        self.places |= {f"{prefix}.{key}": where for key, where in answer.places.items()}
        self.problems += [Problem(f"{prefix}.{p.key}", p.cause, p.where) for p in answer.problems]
        self.files |= answer.files
        return answer.values


def changed(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with `changes` laid over them, and nothing left that is None."""
    replaced = [key for key in changes if key in SECTIONS]
    if any(changes.get(key) is not None for key in _WAYS_TO_NAME_A_MODEL):
        replaced.append("model")
    if any(changes.get(key) is not None for key in RUN_LENGTHS):
        replaced += [_STEPS]  # which a trainer's file gives unasked
    kept = {key: value for key, value in values.items() if not is_named(key, replaced)}
    if any(parent(key) == "cluster.gpu" and value is not None for key, value in changes.items()):
        kept.pop("cluster.gpu", None)  # a datasheet takes the place of a name
    return {key: value for key, value in {**kept, **changes}.items() if value is not None}


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as the blocks that the schema reads."""
    blocks: dict[str, dict[str, Any]] = {"": {}}

    def block_of(section: str) -> dict[str, Any]:
        if section not in blocks:
            blocks[section] = block_of(parent(section))[section.rpartition(".")[2]] = {}
        return blocks[section]

    for key, value in values.items():
        section, _, name = key.rpartition(".")
        block_of(section).setdefault(name, value)
    return blocks[""]


def examples() -> dict[str, Path]:
    """Each example's file, by its name."""
    in_wheel, in_checkout = _PACKAGE / "examples", _PACKAGE.parent / "scenarios"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _listed(value: Any) -> list[str]:
    """One word or path, or a list."""
    return list(read_value(value if isinstance(value, list | tuple) else [value], tuple[str, ...]))


def _place_in(block: Mapping[Any, Any], key: Any, otherwise: str) -> str:
    return block.places.get(key, otherwise) if isinstance(block, LocatedMapping) else otherwise
