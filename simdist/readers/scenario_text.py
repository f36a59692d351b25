"""A merged scenario as YAML, with a comment that says where each value came from."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from simdist.readers.merging import Entry, Merged
from simdist.scenario.keys import KEYS
from simdist.scenario.paths import portable
from simdist.scenario.readings import unmistakable
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import nested
from simdist.scenario.versions import SCENARIO
from simdist.scenario.words import printable

WIDTH = 100
COMMENT_COLUMN = 40

_PLAIN = re.compile(r"(?!null$)\w[\w./+-]*( [\w./+-]+)*", re.ASCII | re.IGNORECASE)


def scenario_text(merged: Merged, folder: Path) -> str:
    """`folder` is where the text will be saved."""
    entries = {
        key: Entry(unmistakable(key, portable(key, value, folder), is_stored=True), origin)
        for key, (value, origin) in sorted(merged.entries.items(), key=lambda item: _place_of(item[0]))
    }
    lines = ["# Written by `simdist import`. Edit it, or name it under `include` in a scenario of yours."]
    for comment in merged.comments:
        lines += textwrap.wrap(
            printable(comment), WIDTH, initial_indent="# Warning: ", subsequent_indent="#   "
        )
    lines.append(f"{SCENARIO.key}: {SCENARIO.version}")
    lines += _block(nested(entries), "")
    if merged.baselines:
        lines += ["baselines:", *(line for entry in merged.baselines for line in _baseline(entry))]
    return "\n".join(lines) + "\n"


def _place_of(key: str) -> tuple[int, int]:
    return list(Scenario.model_fields).index(key.partition(".")[0]), KEYS.index(key)


def _block(block: Mapping[str, Any], indent: str) -> Iterator[str]:
    for name, inner in block.items():
        if isinstance(inner, Entry):
            yield _commented(f"{indent}{name}: {_flow(inner.value)}", inner.origin)
        else:
            yield f"{indent}{name}:"
            yield from _block(inner, indent + "  ")


def _baseline(entry: Entry) -> Iterator[str]:
    (timing,) = (f"{key}: {value}" for key, value in entry.value.items() if key != "set")
    yield _commented(f"  - {timing}", entry.origin)
    if not entry.value["set"]:
        return
    line = "    set: {"
    for index, (key, value) in enumerate(entry.value["set"].items()):
        pair = f"{key}: {_flow(unmistakable(key, value, is_stored=True))},"
        if index and len(line) + len(pair) >= WIDTH:
            yield line
            line = " " * len("    set: ")
        line += f" {pair}" if index else pair
    yield line.removesuffix(",") + "}"


def _commented(line: str, origin: str) -> str:
    return f"{line:<{COMMENT_COLUMN - 2}}  # {printable(Path(origin).name)}"


def _flow(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    return value if isinstance(value, str) and _PLAIN.fullmatch(value) else json.dumps(value)
