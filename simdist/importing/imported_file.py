"""What a reader finds in a file, and what it says of settings and GPUs that a scenario cannot express."""

import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from simdist.files.tables import csv_text
from simdist.files.versions import PROFILE
from simdist.formatting import shown
from simdist.hardware.gpus import gpus_called
from simdist.scenario.calibration import Calibration

_OFF = ("", "none", "false", "0", "0.0", "[]", "{}", "auto")

# Variants, by the listed family that has the same chip. Their clocks, units or links differ.
_SAME_CHIP = {
    "a10g": "a10",
    "a800": "a100",
    "h800": "h100",
    "l40": "l40s",
    "gb200": "b200",
    "mi250": "mi250x",
}


@dataclass(frozen=True)
class ImportedRun:
    """A timed training run: either rate or both, and the dotted keys that the file reveals of it."""

    step_s: float | None = None
    samples_per_s: float | None = None  # of the whole job
    gpus: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # None unsets a key
    nodes: int | None = None  # that its GPUs were spread over


@dataclass(frozen=True)
class ImportedFile:
    kind: str
    summary: tuple[str, ...]  # sentences
    facts: dict[str, Any]  # JSON values, printed beside the kind
    settings: dict[str, Any] = field(default_factory=dict)  # dotted keys, as a person would write them
    runs: tuple[ImportedRun, ...] = ()  # become baselines
    calibration: Calibration | None = None  # becomes a file of `cluster.calibration`
    profile: str | None = None  # the text of a CSV for `model.profile`
    warnings: tuple[str, ...] = ()
    on_sockets: bool = False  # NCCL says that it used TCP between nodes


def is_on(value: object) -> bool:
    return str(value).lower() not in _OFF


def unsupported(tool: str, value_of: Callable[[str], object]) -> list[str]:
    """A warning, or none. `value_of` gives a setting as the file has it, or None."""
    found = []
    for name, row in _table()[tool].items():
        what, usual = (row, ()) if isinstance(row, str) else (row["what"], row["usual"])
        if is_on(value := value_of(name)) and str(value).lower() not in usual:
            found.append(f"{what} ({name})")
    return [f"These change speed or memory, and are not carried over: {'; '.join(found)}."] if found else []


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads((files("simdist.importing") / "unsupported.toml").read_text(encoding="utf-8"))


def unlisted_gpu(name: str) -> str:
    """The warning."""
    nearest = " or ".join(_nearest(name.lower()))
    choice = f"the nearest ({nearest})" if nearest else "one of `simdist list gpus`"
    return (
        f"Its GPU, {shown(name)}, is no single built-in one. Name {choice} with "
        "`--set cluster.gpu=NAME --force`, or give its datasheet's figures as cluster.gpu."
    )


def _nearest(name: str) -> list[str]:
    words = [_SAME_CHIP.get(word, word) for word in re.findall(r"[a-z0-9]+", name)]
    families = (gpus_called(word) for word in words if re.fullmatch(r"[a-z]+\d+[a-z]?", word))
    return gpus_called(" ".join(words)) or next(filter(None, families), [])


def profile_text(rows: Sequence[Mapping[str, object]]) -> str:
    """The rows' keys are the columns. Floats are seconds, kept to the nanosecond."""
    rows = [{**row, **PROFILE.stamp} for row in rows]
    figures = ([f"{v:.9f}" if isinstance(v, float) else v for v in row.values()] for row in rows)
    return csv_text([rows[0], *figures])
