"""Writes fitted values into the TOML files of `simdist.cost`, keeping their comments and their order."""

import re
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from simdist.cost.constants import Key, read_table


def save(values: Mapping[Key, float]) -> None:
    """Rewrite the tables that `values` name. The row `default` stands for the defaults."""
    for table in dict.fromkeys(table for table, _, _ in values):
        path = Path(str(files("simdist.cost") / "data" / f"{table}.toml"))
        text = path.read_text(encoding="utf-8")
        for (owner, row, name), value in values.items():
            if owner == table:
                text = with_value(text, row, name, value)
        path.write_text(text, encoding="utf-8")
    read_table.cache_clear()


def with_value(text: str, row: str, name: str, value: float) -> str:
    """A table's text with one value set, to three digits. A missing row or entry is added."""
    parent, section, key = ("constants", name, "default") if row == "default" else ("values", row, name)
    entry = f"{key} = {_literal(value)}"
    text = text.rstrip("\n") + "\n"
    found = re.search(rf'^\[{parent}\."?{re.escape(section)}"?\].*\n(?:[^\[\n].*\n)*', text, re.MULTILINE)
    if not found:
        return f"{text}\n[{parent}.{section}]\n{entry}\n"
    body, replaced = re.subn(rf"^{key} *= *[^\s#]+", entry, found[0], flags=re.MULTILINE)
    return text[: found.start()] + (body if replaced else f"{body}{entry}\n") + text[found.end() :]


def _literal(value: float) -> str:
    text = f"{value:.3g}" if value >= 1e6 else repr(float(f"{value:.3g}"))
    return re.sub(r"e\+?(-?)0?", r"e\1", text)
