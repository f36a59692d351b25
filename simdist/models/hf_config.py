"""A configuration's values under our own names, whatever its family calls them and leaves to its class."""

import tomllib
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from simdist.errors import ScenarioError
from simdist.files.text import SourceFile, value_at
from simdist.formatting import shown

_LARGEST_SIZE = 10**9

Table = dict[str, Any]
_ABSENT = object()
_INSTRUCTIONS = ("like", "keys", "when", "caveat", "refusal")


def known_types(name: str) -> list[str]:
    """The `model_type`s that `hf_families.toml` or `hf_towers.toml` lists, for `families` or `towers`."""
    return [model_type for model_type in _tables(name) if not model_type.startswith("_")]


class HfConfig:
    """One block of the file, read by its family's table. `prefix` is the block's place, for messages."""

    def __init__(self, file: SourceFile, block: Mapping[str, Any], family: str, prefix: str = "") -> None:
        self.file, self.family, self._block, self._prefix = file, family, block, prefix
        self.caveats: list[str] = []
        self._defaults: Table = {}
        self._keys: dict[str, list[str]] = {}
        lineage = list(_lineage(family))
        for table in lineage:
            self._apply(table)
        for condition, table in (case for one in lineage for case in one.get("when", {}).items()):
            if self._holds(condition):
                self._keys = {name: keys for name, keys in self._keys.items() if name not in table}
                self._apply(table)

    def fixed(self, name: str) -> Any:
        """What only the table can say."""
        return self._defaults.get(name)

    def is_given(self, name: str) -> bool:
        """Whether the file has the value, rather than leaving it to its family."""
        return self._find(name)[0] is not None

    def is_automatic(self, name: str) -> bool:
        """Whether the file says `auto`."""
        return bool(self._find(name)[1] == "auto")

    def size(self, name: str) -> int:
        """A whole number from 1 up. This and the other readers raise `ScenarioError` for anything else."""
        return self._whole(name, least=1)

    def amount(self, name: str) -> int:
        """A size that may be none."""
        return self._whole(name, least=0) if self._find(name)[1] is not None else 0

    def size_or(self, name: str, otherwise: int) -> int:
        """A size that may be left to follow from others, unless the family has a figure for it."""
        return self.size(name) if self.fixed(name) else self.amount(name) or otherwise

    def number(self, name: str) -> float:
        """A number from 0 up; 0 if there is none."""
        value = self._find(name)[1] or 0
        if type(value) not in (int, float) or not 0 <= value <= _LARGEST_SIZE:
            raise self.unexpected(name, "a number")
        return float(value)

    def flag(self, name: str) -> bool:
        """True or false; false if there is none."""
        value = self._find(name)[1]
        if not isinstance(value, bool | None):
            raise self.unexpected(name, "true or false")
        return bool(value)

    def text(self, name: str) -> str:
        """A word; empty if there is none."""
        value = self._find(name)[1] or ""
        if not isinstance(value, str):
            raise self.unexpected(name, "a name")
        return value

    def entries(self, name: str, kind: type) -> list[Any]:
        """A list's items or a mapping's keys, all of type `kind`; empty if there are none."""
        value = self._find(name)[1] or []
        if not isinstance(value, list | dict) or any(type(entry) is not kind for entry in value):
            raise self.unexpected(name, f"a list of {'names' if kind is str else 'whole numbers'}")
        return list(value)

    def key(self, name: str) -> str:
        """As the file spells it."""
        return self._prefix + (self._find(name)[0] or next(iter(self._keys.get(name, ())), name))

    def unexpected(self, name: str, expected: str) -> ScenarioError:
        """The error to raise when the value is not what was `expected`. It names the file's own key."""
        key, value = self._find(name)
        instead = f"not {'null' if value is None else shown(value)}" if key else "but it is missing"
        return self.file.refusal(f"{self.key(name)} should be {expected}, {instead}")

    def _whole(self, name: str, least: int) -> int:
        value = self._find(name)[1]
        if type(value) not in (int, float) or not least <= value <= _LARGEST_SIZE or value % 1:
            raise self.unexpected(name, f"a whole number from {least} to {_LARGEST_SIZE:,}")
        return int(value)

    def _find(self, name: str) -> tuple[str | None, Any]:
        """The key that gives a value, if any does, and the value. An explicit null overrides the default."""
        values = {key: value_at(self._block, key, _ABSENT) for key in self._keys.get(name, ())}
        given = [(key, value) for key, value in values.items() if value is not _ABSENT]
        return min(given, key=lambda pair: pair[1] is None, default=(None, self._defaults.get(name)))

    def _apply(self, table: Table) -> None:
        if "refusal" in table:
            raise self.file.refusal(table["refusal"])
        if "caveat" in table:
            self.caveats.append(table["caveat"])
        self._defaults |= {name: value for name, value in table.items() if name not in _INSTRUCTIONS}
        for name, keys in table.get("keys", {}).items():
            self._keys[name] = [keys] if isinstance(keys, str) else keys

    def _holds(self, condition: str) -> bool:
        key, pattern = condition.split("=")
        value = value_at(self._block, key, _ABSENT)
        if value is _ABSENT or value is None:
            return False
        if pattern in ("true", "false") and not isinstance(value, bool):
            raise self.file.refusal(f"{self._prefix}{key} should be true or false, not {shown(value)}")
        first = value[0] if isinstance(value, list) and value else value
        return fnmatchcase(str(first).lower(), pattern.lower())


def _lineage(family: str) -> Iterator[Table]:
    """A family's table, after those that it is like."""
    table = _tables("families").get(family) or _tables("towers")[family]
    if "like" in table:
        yield from _lineage(table["like"])
    yield table


@cache
def _tables(name: str) -> dict[str, Table]:
    return tomllib.loads(Path(__file__).with_name(f"hf_{name}.toml").read_text(encoding="utf-8"))
