"""A trainer's file as flat dotted keys with plain values. Nothing in it is ever run or imported."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from simdist.files.text import SourceFile
from simdist.files.yaml_reader import parse

BLOCK = object()  # the value of a key that has others within it

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_OFF = ("", "false", "none", "0", "0.0")
_NUMBER = re.compile(r"[-+]?\d[\d_]{0,18}(\.\d*)?(e[-+]?\d{1,2})?", re.ASCII | re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")  # OmegaConf's
_TOML_SECTION = re.compile(r"^\[[\w.]+\][ \t]*(#.*)?$", re.MULTILINE)
_KEPT_WHOLE = "deepspeed"  # another tool's configuration, which may stand in place of its path
_MOST_REFERENCES = 8  # in a chain


@dataclass(frozen=True)
class Document:
    """Keys under their tables' names. `names` has those that the file spells otherwise."""

    values: Mapping[str, Any] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, written: Mapping[str, Any], aliases: Mapping[str, str]) -> Self:
        """From a file's flat keys. One that is empty is left out, as if the file lacked it."""
        values, names = {}, {}
        for name, value in written.items():
            matches = (match.expand(to) for old, to in aliases.items() if (match := re.fullmatch(old, name)))
            if value is not None:
                values[key := next(matches, name)], names[key] = value, name
        return cls(values, names)

    def edited(self, edits: Mapping[str, Any]) -> Self:
        """With these values. None removes a key, and all that lies within it."""
        values = dict(self.values)
        for key, value in edits.items():
            values = {name: old for name, old in values.items() if not f"{name}.".startswith(f"{key}.")}
            if value is not None:
                values |= dict.fromkeys(parents(key), BLOCK) | {key: value}
        return replace(self, values=values)


def keys_in(file: SourceFile) -> dict[str, Any] | None:
    """The flat keys of a YAML, JSON or TOML mapping, with references followed; None for another value.

    Raises `ScenarioError` for a syntax error.
    """
    document = file.json
    if document is None and _TOML_SECTION.search(file.plain):
        try:
            document = tomllib.loads(file.plain)
        except (ValueError, RecursionError) as error:
            raise file.refusal(f"not valid TOML: {error}") from None
    elif document is None:
        document = parse(file.plain, str(file.path), is_foreign=True)
    if not isinstance(document, dict):
        return None
    flat = dict(flattened(_typed(document)))
    return {key: _followed(value, flat) for key, value in flat.items()}


def flattened(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key and its value, which is `BLOCK` for a mapping."""
    for name, value in block.items():
        if isinstance(value, Mapping) and prefix + name != _KEPT_WHOLE:
            yield prefix + name, BLOCK if any(inner is not None for inner in value.values()) else None
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def parents(key: str) -> list[str]:
    """The blocks around a dotted key, from the outermost."""
    return [key[:index] for index, letter in enumerate(key) if letter == "."]


def as_text(value: Any) -> str:
    """What patterns are matched against: a list is its items between spaces, and None is empty."""
    if isinstance(value, list):
        return " ".join(map(as_text, value))
    if value is BLOCK or isinstance(value, bool):
        return str(bool(value)).lower()
    return "" if value is None else str(value)


def is_on(value: Any) -> bool:
    """Whether a value switches its key on."""
    return as_text(value).lower() not in _OFF


def _typed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _typed(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_typed(inner) for inner in value]
    if not isinstance(value, str):
        return value
    if _NUMBER.fullmatch(value):
        number = float(value.replace("_", ""))
        return int(number) if number.is_integer() else number
    if value.startswith('{"'):  # the Trainer takes a mapping as JSON too
        with suppress(ValueError, RecursionError):
            return _typed(json.loads(value))
    return _WORDS.get(value.lower(), value)


def _followed(value: Any, flat: Mapping[str, Any]) -> Any:
    for _ in range(_MOST_REFERENCES):
        if isinstance(value, str) and (match := _REFERENCE.fullmatch(value)) and match[1] in flat:
            value = flat[match[1]]
    return value
