"""A trainer, as the tables in `tables/` describe it. `tables/trainers.toml` explains their parts."""

import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

from simdist.importing.trainers.document import BLOCK, as_text, flattened, is_on, parents

Lookup = Callable[[str], Any]
Tests = Mapping[str, bool | str]

_PLACEHOLDER = re.compile(r"\{([\w.]+)\}")
_BY_KEY = ("aliases", "written_as", "defaults", "choices", "copies", "unsupported", "builders")


@dataclass(frozen=True)
class Rule:
    """A row of `rules` or of `writes`."""

    of_file: Tests
    of_job: Tests
    differing: Tests
    assignments: Mapping[str, Any]
    caveat: str | None
    refuse: str | None
    cannot: str | None
    reads_deepspeed: bool

    def applies(self, file: Lookup, job: Lookup) -> bool:
        """Whether the file and the job pass its tests."""
        return _passes(self.of_file, file) and _passes(self.of_job, job) and _passes(self.differing, job)


@dataclass(frozen=True, eq=False)
class Trainer:
    """All its parts together."""

    name: str
    title: str
    code: str
    fsdp: str | None
    newer: str | None
    old_keys: str
    rules: tuple[Rule, ...]
    writes: tuple[Rule, ...]
    idle: re.Pattern[str]
    aliases: Mapping[str, str] = field(default_factory=dict)
    written_as: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    choices: Mapping[str, str] = field(default_factory=dict)
    copies: Mapping[str, str] = field(default_factory=dict)
    unsupported: Mapping[str, str] = field(default_factory=dict)
    builders: Mapping[str, str] = field(default_factory=dict)

    def knows(self, key: str) -> bool:
        """Whether its tables say what this key of a file does, or that it does nothing."""
        is_listed = any(
            name in self.unsupported or self.idle.fullmatch(name) for name in (*parents(key), key)
        )
        return is_listed or key in self._read_keys

    @cached_property
    def _read_keys(self) -> set[str]:
        quoted = " ".join(str(value) for rule in self.rules for value in rule.assignments.values())
        tested = (key for rule in self.rules for key in rule.of_file)
        return {*self.copies.values(), *tested, *_PLACEHOLDER.findall(quoted)}


@cache
def table(name: str) -> dict[str, Any]:
    """One file of `tables/`."""
    return tomllib.loads((files("simdist.importing.trainers") / "tables" / f"{name}.toml").read_text("utf-8"))


@cache
def trainer_named(name: str) -> Trainer:
    """The trainer of a name in `trainers.toml`."""
    row = table("trainers")[name]
    parts = [table(part) for part in row["parts"]]
    return Trainer(
        name,
        row["title"],
        row.get("code", "transformers"),
        row.get("fsdp"),
        row.get("newer"),
        row.get("old_keys", ""),
        tuple(_rule(rule) for part in parts for rule in part.get("rules", ())),
        tuple(_rule(rule) for part in parts for rule in part.get("writes", ())),
        re.compile("|".join(part["idle"] for part in parts if "idle" in part), re.VERBOSE),
        **{kind: {k: v for part in parts for k, v in part.get(kind, {}).items()} for kind in _BY_KEY},
    )


def trainer_of(keys: Collection[str]) -> Trainer | None:
    """The trainer whose file has these dotted keys, if any."""

    def shows(sign: str) -> bool:
        return any(re.fullmatch(sign, key) for key in keys)

    def matches(row: Mapping[str, Any]) -> bool:
        signs = [*row["signs"], row.get("old_keys", ".*")]
        return all(map(shows, signs)) and not shows(row.get("unless", ""))

    names = (name for name, row in table("trainers").items() if matches(row))
    return next(map(trainer_named, names), None)


def filled_in(template: Any, lookup: Lookup) -> Any:
    """A value of `set`, or a sentence. A lone placeholder keeps its value's type, and "null" is None."""
    if isinstance(template, list):
        items = [filled_in(item, lookup) for item in template]
        flat = [one for item in items if item for one in (item if isinstance(item, list) else [item])]
        return [one for index, one in enumerate(flat) if one not in flat[:index]]
    if not isinstance(template, str):
        return template
    if match := _PLACEHOLDER.fullmatch(template):
        return lookup(match[1])
    return None if template == "null" else _PLACEHOLDER.sub(lambda one: as_text(lookup(one[1])), template)


def _rule(row: Mapping[str, Any]) -> Rule:
    def keys(*names: str) -> dict[str, Any]:
        flat = (pair for name in names for pair in flattened(row.get(name, {})))
        return {key: value for key, value in flat if value is not BLOCK}

    caveat, refuse, cannot = (row.get(name) for name in ("caveat", "refuse", "cannot"))
    return Rule(
        keys("if"),
        keys("with", "when"),
        keys("for"),
        keys("set"),
        caveat,
        refuse,
        cannot,
        "reads_deepspeed" in row,
    )


def _passes(tests: Tests, lookup: Lookup) -> bool:
    return all(
        is_on(lookup(key)) == test
        if isinstance(test, bool)
        else re.fullmatch(test, as_text(lookup(key)), re.IGNORECASE | re.DOTALL)
        for key, test in tests.items()
    )
