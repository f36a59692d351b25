"""Tables of measured runs: a scenario a row, in dotted keys, with what was observed."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from simdist.errors import Problem, ScenarioError, suggest
from simdist.files.tables import Row, read_table
from simdist.files.yaml_reader import parse
from simdist.scenario.keys import KEYS, VALUE_TYPES, why_unknown
from simdist.scenario.settings import PATH_KEYS, Settings
from simdist.scenario.values import is_sensible, read_value, settled

_DESCRIPTIONS = ("source", "series", "name", "assumed", "note", "url")
_MEASUREMENTS = tuple(
    f"measured.{name}" for name in ("step_s", "samples_per_s", "memory_gib", "memory_kind", "oom")
)
_MEMORY_KINDS = ("allocated", "reserved", "nvidia-smi")
_MOST_PROBLEMS = 20


@dataclass(frozen=True)
class MeasuredRun:
    """`values` is the scenario. Nothing that merely describes the row is in it."""

    where: str
    source: str
    series: str
    name: str
    values: dict[str, Any]
    step_s: float | None
    samples_per_s: float | None
    allocated_bytes: float | None
    out_of_memory: bool
    table: str = ""  # its file's name, without the suffix

    @property
    def is_timed(self) -> bool:
        return bool(self.step_s or self.samples_per_s)

    @property
    def files(self) -> set[Path]:
        """Those that its scenario names."""
        return Settings(self.values).files


def read_runs(path: Path) -> list[MeasuredRun]:
    """The rows of a CSV table. Raises `ScenarioError` for unknown columns and unreadable cells."""
    table = read_table(path, "", required=(), telling=_MEASUREMENTS, remarks=_DESCRIPTIONS)
    problems = [
        Problem(column, _why_unknown(column), str(path))
        for column in table.columns
        if column not in (*_DESCRIPTIONS, *_MEASUREMENTS, *KEYS) or column in ("baselines", "compare")
    ]
    runs = []
    for row in () if problems else table.rows:
        try:
            runs.append(_run(row, path))
        except ValueError as error:
            problems.append(Problem("", str(error), row.where))
    if problems:
        raise ScenarioError(*problems[:_MOST_PROBLEMS])
    return runs


def _why_unknown(column: str) -> str:
    if column in KEYS:
        return "a table cannot hold this; runs of one series are each other's baselines"
    if column.startswith("measured"):
        return f"unknown column; {suggest(column, _MEASUREMENTS)}"
    return f"{why_unknown(column)} (remarks belong in the column `note`)"


def _run(row: Row, path: Path) -> MeasuredRun:
    cells = {column: text for column, text in row.cells.items() if column and text}
    step_s, samples_per_s, memory_gib = (_positive(row, column) for column in _MEASUREMENTS[:3])
    kind = cells.get("measured.memory_kind", "").lower()
    if kind and kind not in _MEMORY_KINDS:
        raise ValueError(f"measured.memory_kind must say what was measured: {', '.join(_MEMORY_KINDS)}")
    values = {
        column: _value(row, column) for column in cells if column not in (*_DESCRIPTIONS, *_MEASUREMENTS)
    }
    paths = {key: values[key] for key in (*PATH_KEYS, "cluster.calibration") if key in values}
    values |= Settings(paths, folder=path.parent).values
    return MeasuredRun(
        where=row.where,
        source=cells.get("source", path.stem),
        series=cells.get("series", ""),
        name=cells.get("name", ""),
        values=values,
        step_s=step_s,
        samples_per_s=samples_per_s,
        allocated_bytes=memory_gib * 2**30 if memory_gib and kind == "allocated" else None,
        out_of_memory=_ran_out_of_memory(cells.get("measured.oom", "false")),
        table=path.stem,
    )


def _ran_out_of_memory(cell: str) -> bool:
    try:
        return bool(read_value({"0": False, "1": True}.get(cell, cell), bool))
    except ValueError as error:
        raise ValueError(f"measured.oom: {error}") from None


def _positive(row: Row, column: str) -> float | None:
    number = row.number(column) if row.cells.get(column) else None
    if number is not None and number <= 0:
        raise ValueError(f"{column} must be more than 0")
    return number


def _value(row: Row, column: str) -> Any:
    """A number as the file writes numbers; any other text is left to the scenario's reader."""
    if row.cells[column].startswith(("[", "{")):
        return parse(row.cells[column], row.where)
    if VALUE_TYPES.get(column) not in (int, float):
        return row.cells[column]
    if row.cells[column][-1].isalpha():
        return row.quantity(column, lambda text: settled(column, text, is_stored=True))
    return row.number(
        column, float.is_integer if VALUE_TYPES[column] is int else partial(is_sensible, column)
    )
