"""A scenario as the text of a file that loads to it again."""

import io
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from simdist.scenario.paths import portable
from simdist.scenario.readings import unmistakable
from simdist.scenario.schema import Scenario
from simdist.scenario.versions import SCENARIO


def job_as_yaml(scenario: Scenario, folder: Path | None) -> str:
    """Without its `compare` and `plan`. Paths are absolute unless a `folder` says where it will be saved."""
    written = scenario.model_dump(mode="json", exclude_unset=True, exclude={"compare", "plan"})
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output, yaml.width = False, sys.maxsize  # type: ignore[assignment]
    yaml.dump(SCENARIO.stamp | _as_typed("", written, folder), text)
    return text.getvalue()


def _as_typed(key: str, value: Any, folder: Path | None) -> Any:
    """As a person would write it."""
    if key == "baselines":
        return [_as_typed("", entry, folder) for entry in value]
    if isinstance(value, dict):
        prefix = "" if key in ("", "set") else f"{key}."  # a baseline's keys start from the top again
        return {name: _as_typed(prefix + name, inner, folder) for name, inner in value.items()}
    if isinstance(value, float) and value.is_integer():
        return int(value)
    value = unmistakable(key, value, is_stored=True)
    return portable(key, value, folder) if folder else value
