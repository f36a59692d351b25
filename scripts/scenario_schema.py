"""Writes docs/scenario.schema.json, for editors. Run it after changing a key or its row in docs/scenarios.md.

Types and ranges come from simdist's schema, and descriptions from the tables of docs/scenarios.md.
"""

import json
import re
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter

from simdist.files.versions import SCENARIO
from simdist.scenario.keys import KEYS, SECTIONS, VALUE_TYPES, parent
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import CANDIDATE_KEYS, INCLUDE
from simdist.scenario.spellings import SPELLINGS, SYNONYMS
from simdist.units import parse_count, parse_share

DOCS = Path(__file__).parents[1] / "docs"
Json = dict[str, Any]

# Pydantic leaves a bound untranslated where it narrows another.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_NUMBER = r"\d[\d.,_ ]*([eE][-+]?\d+)?|\.\d+"
_WITH_UNIT = {"type": "string", "pattern": rf"^({_NUMBER}) *[^\d.,_ ][^\d.,]*$"}
_LARGE = {"type": "string", "pattern": rf"^({_NUMBER}) ?[kKmMbBtT]?$"}
_SHARE = {"type": "string", "pattern": rf"^({_NUMBER}) ?%?$"}
_NUMERAL = {"type": "string", "pattern": rf"^({_NUMBER})$"}  # some YAML readers take 1e9 for text
_SUFFIXED = {parse_count: _LARGE, parse_share: _SHARE}
_TRUTH = {"anyOf": [{"type": "boolean"}, {"enum": ["yes", "no", "on", "off"]}]}
_TEXT = {"type": ["string", "number"]}
_TEXTS = {"type": ["string", "array"], "items": {"type": "string"}}
_CHANGES = {"$ref": "#/definitions/changes"}
_TIMING = {"anyOf": [{"type": ["number", "null"], "exclusiveMinimum": 0}, _NUMERAL]}
_BASELINE = {
    "type": "object",
    "properties": {"step_s": _TIMING, "samples_per_s": _TIMING, "set": _CHANGES},
    "anyOf": [{"required": ["step_s"]}, {"required": ["samples_per_s"]}],
    "additionalProperties": False,
}
_NAMED_CHANGES = {"type": "object", "additionalProperties": _CHANGES}
_ONLY_AT_THE_TOP = {
    SCENARIO.key: {"type": "integer", "minimum": 1, "maximum": SCENARIO.version},
    INCLUDE: _TEXTS,
    "baselines": {"type": "array", "items": _BASELINE},
    "compare": {"type": "object", "additionalProperties": _NAMED_CHANGES},
}
_READ_APART = _ONLY_AT_THE_TOP | dict.fromkeys(CANDIDATE_KEYS, _NAMED_CHANGES)
_READ_APART |= {"cluster.calibration": _TEXTS, "plan.keep": _TEXTS, "training.lora_targets": _TEXTS}


def documented() -> dict[str, tuple[str, str]]:
    """Each key's default and meaning, as the reference's tables give them."""
    page = (DOCS / "scenarios.md").read_text(encoding="utf-8").partition("\n## What is refused")[0]
    rows = re.findall(r"^\| (`[^|]*)\|([^|]*)\|([^|]*)\|$", page, re.MULTILINE)
    return {
        key: (default.strip(), meaning.strip())
        for keys, default, meaning in rows
        for key in re.findall(r"`(.*?)`", keys)
    }


def scenario_schema() -> Json:
    """Nothing is required, since an included file may hold any part of a scenario."""
    rows, keys = documented(), list(dict.fromkeys([*KEYS, *_ONLY_AT_THE_TOP]))
    changes = _block([key for key in keys if key not in _ONLY_AT_THE_TOP])
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "simdist scenario",
        **_block(keys),
        "definitions": {
            "changes": changes | {"type": ["object", "null"]},
            **{key: _description(rows.get(key)) | _or_null(_forms(key)) for key in keys},
        },
    }


def _block(keys: list[str], prefix: str = "") -> Json:
    """Every key below `prefix`, however deep, since keys may be dotted."""
    below = {key.removeprefix(prefix): _ref(key) for key in keys if key.startswith(prefix)}
    return {"type": "object", "properties": below, "additionalProperties": False}


def _ref(key: str) -> Json:
    return {"$ref": f"#/definitions/{key}"}


def _or_null(forms: list[Json]) -> Json:
    return {"anyOf": [*forms, {"type": "null"}]}


def _description(row: tuple[str, str] | None) -> Json:
    if row is None:
        return {}
    default, meaning = (re.sub(r"\[(.*?)\]\(.*?\)", r"\1", cell).replace("†", "").strip() for cell in row)
    return {"description": f"{meaning}. Default: {default}" if default else meaning}


def _forms(key: str) -> list[Json]:
    if key in _READ_APART:
        return [_READ_APART[key]]
    forms = _value_forms(key) if key in VALUE_TYPES else []
    if key in SECTIONS:
        forms.append(_block(KEYS, f"{key}."))
        if shorthand := SECTIONS[key].shorthand:
            forms.append(_ref(f"{key}.{shorthand}"))
    return forms


def _value_forms(key: str) -> list[Json]:
    kind = VALUE_TYPES[key]
    if get_origin(kind) is Literal:
        choices = get_args(kind)
        words = [*(word for word, choice in SYNONYMS.items() if choice in choices), *SPELLINGS.get(key, ())]
        typed = [
            json.loads(word) for word in words if re.fullmatch(r"\d+|true|false", word)
        ]  # as YAML has them
        return [{"enum": [*choices, *words, *typed]}]
    if kind in (str, bool):
        return [_TEXT if kind is str else _TRUTH]
    section, name = SECTIONS.get(parent(key), Scenario), key.rpartition(".")[2]
    annotation = section.model_fields[name].rebuild_annotation()
    written = TypeAdapter(annotation).json_schema(mode="serialization")
    form = written.get("anyOf", [written])[0]
    if form["type"] == "string":
        return [_WITH_UNIT]
    if kind not in (int, float) and get_origin(kind) is not dict:
        return [_translated(form)]
    as_text = next((text for read, text in _SUFFIXED.items() if _is_read_by(annotation, read)), _NUMERAL)
    if kind in (int, float):
        return [_translated(form), as_text]
    return [form | {"additionalProperties": {"anyOf": [_translated(form["additionalProperties"]), as_text]}}]


def _translated(form: Json) -> Json:
    narrowed = {_BOUNDS[word]: value for word, value in form.items() if word in _BOUNDS}
    return {word: value for word, value in form.items() if word not in _BOUNDS} | narrowed


def _is_read_by(annotation: Any, read: object) -> bool:
    inner = get_args(annotation)
    return getattr(annotation, "func", None) is read or any(_is_read_by(one, read) for one in inner)


if __name__ == "__main__":
    text = json.dumps(scenario_schema(), indent=1, ensure_ascii=False)
    (DOCS / "scenario.schema.json").write_text(text + "\n", encoding="utf-8")
