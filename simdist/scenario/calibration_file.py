"""Reads and writes calibration files: JSON, with a line for each measurement."""

import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from simdist.scenario.calibration import KIND, Calibration
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.text import read_text
from simdist.scenario.values import shown
from simdist.scenario.versions import CALIBRATION
from simdist.scenario.writing import write_whole

KEY = "cluster.calibration"
MAX_BYTES = 4 * 2**20
MOST_FAULTS_SHOWN = 5


def read_calibration(path: str | os.PathLike[str]) -> Calibration:
    """Raises `ScenarioError`, naming the file and the cause."""
    try:
        return _parse(read_text(Path(path), MAX_BYTES))
    except ValidationError as error:
        raise faulty(path, *map(_cause, error.errors()[:MOST_FAULTS_SHOWN])) from None
    except ValueError as error:
        raise faulty(path, str(error)) from None


def write_calibration(calibration: Calibration, path: Path) -> None:
    write_whole(_formatted(calibration.model_dump(mode="json", exclude_none=True)) + "\n", path)


def faulty(path: str | os.PathLike[str], *causes: str) -> ScenarioError:
    return ScenarioError(*(Problem(KEY, f"{path}: {cause}") for cause in causes))


@lru_cache(maxsize=16)  # a sweep reads the same files for every prediction
def _parse(text: str) -> Calibration:
    document = _json(text)
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise ValueError(
            f'not a calibration file, which has "kind": "{KIND}"; `simdist calibrate` writes one'
        )
    CALIBRATION.refuse_newer(version := document.get("version"))
    if type(version) is not int or version < 1:
        raise ValueError(f"version: expected {CALIBRATION.version}, not {shown(version)}")
    return Calibration.model_validate(document)


def _json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        if KIND not in error.doc:
            return None
        raise ValueError(f"damaged or cut short: not valid JSON at line {error.lineno}") from None
    except RecursionError:
        return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    block: dict[str, Any] = {}
    for key, value in pairs:
        if key in block:
            raise ValueError(f"{shown(key)} is given twice")
        block[key] = value
    return block


def _cause(detail: ErrorDetails) -> str:
    where = ".".join(str(part + 1) if isinstance(part, int) else part for part in detail["loc"])
    plain = {"missing": "missing", "extra_forbidden": "unknown key"}.get(detail["type"])
    cause = detail["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("Tuple ")
    if detail["type"] not in ("value_error", "too_short"):
        cause = plain or f"{cause}, not {shown(detail['input'])}"
    return f"{where}: {cause}" if where else cause


def _formatted(value: Any, indent: str = "", *, in_list: bool = False) -> str:
    inner = indent + "  "
    if isinstance(value, list) and value:
        lines = (inner + _formatted(item, inner, in_list=True) for item in value)
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    if isinstance(value, dict) and value and (not in_list or list in map(type, value.values())):
        lines = (f"{inner}{json.dumps(key)}: {_formatted(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    return json.dumps(value)
