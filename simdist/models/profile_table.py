"""Reads a profile from its CSV, and finds the faults in one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from simdist.models.kernel_text import read_kernels
from simdist.models.kernels import Kernel
from simdist.models.profile import Profile, Timing
from simdist.scenario import limits
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.schema import Precision
from simdist.scenario.tables import Row, read_table
from simdist.scenario.values import read_value
from simdist.scenario.versions import PROFILE

KEY = "model.profile"
COLUMNS = ("forward_s", "backward_s", "param_bytes", "output_bytes", "batch")
MEMORY_COLUMNS = ("saved_bytes", "working_bytes")
KERNEL_COLUMNS = ("forward_kernels", "backward_kernels")
GRADIENTS_COLUMN = "gradient_bytes"
MOST_PROBLEMS = 20


def read_profile(path: Path) -> Profile:
    """Read a CSV of per-layer times. Raises `ScenarioError` with the faults of the whole file."""
    rows = read_table(
        path, KEY, COLUMNS, remarks=("name",), versioned=PROFILE, most_rows=limits.PROFILE_ROWS.most
    ).rows
    tensors = sum(row.cells.get(GRADIENTS_COLUMN, "").count(" ") + 1 for row in rows)
    limits.TENSORS.check(tensors, KEY, where=str(path))
    layers = max(Counter(row.cells["batch"] for row in rows).values())
    limits.LAYERS.check(layers, KEY, where=str(path))
    _refuse([*_label_faults(rows), *(problem for row in rows for problem in _cell_faults(row))])
    _refuse([problem for row in rows for problem in _list_faults(row)])
    by_batch: dict[int, list[Row]] = {}
    for row in rows:
        by_batch.setdefault(int(row.number("batch")), []).append(row)
    _refuse([problem for group in by_batch.values() for problem in _repeat_faults(group)])
    _refuse(list(_batch_faults(by_batch)))
    return Profile(
        {batch: tuple(map(_timing, group, range(len(group)))) for batch, group in by_batch.items()},
        gpu=next(iter(_labels(rows, "gpu")), None),
        precision=next((read_value(label, Precision) for label in _labels(rows, "precision")), None),
    )


def _timing(row: Row, index: int) -> Timing:
    kind = row.cells.get("kind", "").lower()
    numbers = {column: row.number(column) for column in _number_columns(row)}
    return Timing(
        name=row.cells.get("name") or f"{kind or 'layer'} {index}",
        kind=kind,
        forward_s=numbers.get("forward_s", 0.0),
        backward_s=numbers.get("backward_s", 0.0),
        param_bytes=numbers["param_bytes"],
        output_bytes=numbers["output_bytes"],
        saved_bytes=numbers.get("saved_bytes"),
        working_bytes=numbers.get("working_bytes"),
        gradient_bytes=_gradient_bytes(row),
        kernels=_kernels(row),
    )


def _is_captured(row: Row) -> bool:
    return all(column in row.cells for column in KERNEL_COLUMNS)


def _number_columns(row: Row) -> list[str]:
    required = COLUMNS[2:] if _is_captured(row) else COLUMNS
    return [*required, *(column for column in MEMORY_COLUMNS if column in row.cells)]


def _gradient_bytes(row: Row) -> tuple[int, ...] | None:
    if GRADIENTS_COLUMN not in row.cells:
        return None
    words = row.cells[GRADIENTS_COLUMN].split()
    if not all(word.isdecimal() for word in words):
        raise ValueError(f"{GRADIENTS_COLUMN} must be whole numbers with spaces between them")
    if sum(map(int, words)) > row.number("param_bytes"):
        raise ValueError(f"{GRADIENTS_COLUMN} adds up to more than param_bytes")
    return tuple(map(int, words))


def _kernels(row: Row) -> tuple[tuple[Kernel, ...], ...] | None:
    if not _is_captured(row):
        return None
    if row.cells["forward_s"] or row.cells["backward_s"]:
        raise ValueError("this row has both times and kernels; keep one or the other")
    try:
        return tuple(read_kernels(row.cells[column]) for column in KERNEL_COLUMNS)
    except ValueError as error:
        raise ValueError(f"{' or '.join(KERNEL_COLUMNS)} {error}") from None


def _refuse(problems: list[Problem]) -> None:
    if len(problems) > MOST_PROBLEMS:
        problems[MOST_PROBLEMS:] = [Problem(KEY, f"and {len(problems) - MOST_PROBLEMS} more faults")]
    if problems:
        raise ScenarioError(*problems)


def _labels(rows: Sequence[Row], column: str) -> dict[str, Row]:
    """Each value in an optional column, with the first row that has it."""
    labels: dict[str, Row] = {}
    for row in rows:
        if label := row.cells.get(column, "").lower():
            labels.setdefault(label, row)
    return labels


def _label_faults(rows: Sequence[Row]) -> Iterator[Problem]:
    for column in ("model", "gpu", "precision"):
        if len(labels := _labels(rows, column)) > 1:
            cause = f"the {column} column mixes {', '.join(labels)}; keep the rows of one {column}"
            yield Problem(KEY, cause, list(labels.values())[1].where)
    for label, row in _labels(rows, "precision").items():
        try:
            read_value(label, Precision)
        except ValueError as error:
            yield Problem(KEY, f"unknown precision: {error}", row.where)


def _cell_faults(row: Row) -> Iterator[Problem]:
    if any(cell.lower() == "total" for cell in row.cells.values()):
        yield Problem(KEY, "this row is a total, not a layer; delete it", row.where)
        return
    for column in _number_columns(row):
        try:
            value = row.number(column) if column.endswith("_s") else row.number(column, float.is_integer)
        except ValueError as error:
            yield Problem(KEY, str(error), row.where)
            continue
        if column == "batch" and (value < 1 or not value.is_integer()):
            yield Problem(KEY, f"batch is {row.cells[column]}; it must be a whole number above 0", row.where)
        elif not 0 <= value <= 1e18:
            yield Problem(KEY, f"{column} is {row.cells[column]}; it must lie between 0 and 1e18", row.where)


def _list_faults(row: Row) -> Iterator[Problem]:
    for read in (_gradient_bytes, _kernels):
        try:
            read(row)
        except ValueError as error:
            yield Problem(KEY, str(error), row.where)


def _repeat_faults(rows: list[Row]) -> Iterator[Problem]:
    """The same layers at the same batch, under a header of their own, are a second measurement."""
    seen = set()
    for _, group in groupby(rows, key=lambda row: row.part):
        part = list(group)
        layers = tuple(
            (row.cells.get("name"), row.number("param_bytes"), row.number("output_bytes")) for row in part
        )
        if layers in seen:
            cause = "the same layers begin again under a second header; keep one copy, or one header"
            yield Problem(KEY, cause, part[0].where)
        seen.add(layers)


def _batch_faults(by_batch: dict[int, list[Row]]) -> Iterator[Problem]:
    first_batch, first = next(iter(by_batch.items()))
    for batch, rows in by_batch.items():
        if not any(_is_captured(row) or row.number("forward_s") or row.number("backward_s") for row in rows):
            yield Problem(KEY, f"every time at batch {batch} is zero", rows[0].where)
        if len(rows) != len(first):
            cause = f"batch {batch} has {len(rows)} layers, but batch {first_batch} has {len(first)}"
            yield Problem(KEY, cause, rows[0].where)
            continue
        for row, twin in zip(rows, first, strict=True):
            if row.number("param_bytes") != twin.number("param_bytes"):
                cause = f"param_bytes differs from the same layer's at batch {first_batch}"
                yield Problem(KEY, cause, row.where)
