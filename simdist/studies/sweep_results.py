"""A sweep's CSV file, which is also its memory: each point is appended as it finishes.

The last three columns make that safe. `sweep_version` is this layout's version, `simdist` is the build that
computed the row, and `point` is a digest of all that the answer depends on, then one of the result.
Columns that the user adds are carried along.

Excel and pandas respell what they save, and Excel keeps as few as six digits. The checksum is therefore of
values, to four digits, and ignores the order of the columns.
"""

import csv
import hashlib
import io
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice, product, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from simdist.errors import refusal, refusing
from simdist.files.fingerprints import build
from simdist.files.tables import DELIMITERS, HEADER_WITHIN_LINES, Value, cell, joined, value_in
from simdist.files.text import read_text
from simdist.files.versions import SWEEP
from simdist.files.writing import check_output, check_suffix, how_to_force, write_whole, writing
from simdist.formatting import shown
from simdist.prediction.bottleneck import CAUSE_NAMES
from simdist.studies.scaling import MEASURES, PART_COLUMNS

Row = dict[str, Any]
_Cells = dict[str, str]

_CHECKSUM_DIGITS = 8
_OF_A_RUN = """steps global_batch days days_low days_high gpu_hours gpu_hours_low gpu_hours_high goodput
    failures checkpoint_s checkpoint_interval_s best_interval_s best_goodput currency rented rented_low
    rented_high owned owned_low owned_high purchase break_even_hours break_even_share"""
COLUMNS = (
    "gpus",
    *MEASURES,
    *(f"{cause}_s" for cause in CAUSE_NAMES),
    *PART_COLUMNS.values(),
    *_OF_A_RUN.split(),
    "warnings",
    "skipped",
)
_WHOLE = ("gpus", "steps", "global_batch", *(column for column in COLUMNS if column.endswith("_bytes")))
_ROUNDING = 6e-6  # a little more than keeping six digits can move a number
_MOST_READINGS = 4096
_OWN_COLUMNS = (SWEEP.key, "simdist", "point")
_MAX_BYTES = 2**31


class StoredPoint(NamedTuple):
    """A point of the sweep, as the file knows it."""

    digest: str  # of all that its result depends on
    labels: Row  # the cells before its result
    others: Row  # the other columns that a finished sweep has, with the values that are known beforehand


class ResultsFile:
    """A point is named by its index among the entries that `resume` was given."""

    def __init__(self, path: Path, inputs: Iterable[Path]) -> None:
        """Refuses, before any work is done, a file that could not or must not be written."""
        self.path = path
        check_suffix(path, ".csv")
        check_output(path, replace=True, inputs=inputs)
        self._columns: list[str] = []  # empty until this run has written the file
        self._their_columns: list[str] = []
        self._entries: Sequence[StoredPoint] = ()
        self._rows: dict[int, Row] = {}
        self._added: dict[str, list[_Cells]] = defaultdict(list)  # by the user, to each row of a point

    def resume(self, entries: Sequence[StoredPoint], force: bool) -> dict[int, Row]:
        """The results that the file holds for these points. Any other row is refused, unless `force`."""
        self._entries = entries
        points = {entry.digest for entry in entries}
        wanted = [entry.labels | entry.others for entry in entries]
        ours = {*COLUMNS, *_OWN_COLUMNS, *map(cell, wanted[0])}
        rows: dict[str, Row] = {}
        faults = []
        for line, record in self._records(wanted):
            if fault := _fault(record, points):
                faults.append((line, fault))
                continue
            rows[_point(record)] = result_in(record)
            self._added[_point(record)].append(
                {name: text for name, text in record.items() if name not in ours}
            )
        if faults and not force:
            line, fault = faults[0]
            others = f" (and {len(faults) - 1:,} more)" if len(faults) > 1 else ""
            kept = f", keeping the points that still hold ({len(rows):,})" if rows else ""
            advice = f"name another file, or overwrite it with {how_to_force()}{kept}"
            raise refusal(f"{self.path}:{line}" if line else self.path, f"{fault}{others}; {advice}")
        results = {index: rows[entry.digest] for index, entry in enumerate(entries) if entry.digest in rows}
        self._rows = {index: entries[index].labels | result for index, result in results.items()}
        return results

    def add(self, index: int, result: Row) -> None:
        """Appends a point's row. The first one, and one with new columns, rewrites the file."""
        row = self._rows[index] = self._entries[index].labels | result
        if not row.keys() <= set(self._columns):
            self.write(self._rows)
            return
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(joined([self._cells(self._entries[index].digest, row, {})]))

    def write(self, rows: Mapping[int, Row]) -> None:
        """Replaces the file with these rows, all at once."""
        self._columns = columns_of(rows.values())
        self._their_columns = columns_of(cells for own in self._added.values() for cells in own)
        added = {point: iter(own) for point, own in self._added.items()}
        lines = [[*map(cell, self._columns), *self._their_columns, *_OWN_COLUMNS]]
        for index, row in rows.items():
            point = self._entries[index].digest
            lines.append(self._cells(point, row, next(added.get(point, iter(())), {})))
        write_whole(joined(lines), self.path)

    def _cells(self, point: str, row: Row, added: _Cells) -> list[str]:
        return [
            *(cell(row.get(column)) for column in self._columns),
            *(added.get(column, "") for column in self._their_columns),
            *(str(SWEEP.version), build(), f"{point}-{checksum(row)}"),
        ]

    def _records(self, wanted: Sequence[Row]) -> Iterator[tuple[int, _Cells]]:
        """Each line's number and its cells by column, of which a line that is no row has none."""
        if not self.path.exists() or not self.path.stat().st_size:
            return
        try:
            text = read_text(self.path, _MAX_BYTES)
            records = _split(text)
        except (ValueError, csv.Error):
            records = []
        header = next((cells for _, cells in records if SWEEP.key in cells), None)
        if header is None:
            yield 0, {}
            return
        names = _names(header, max(len(cells) for _, cells in records))
        unfinished = None if text.endswith(("\n", "\r")) else records[-1][0]
        for line, cells in records:
            record = dict(zip_longest(names, cells, fillvalue="")) if len(names) == len(set(names)) else {}
            with refusing(self.path):
                SWEEP.refuse_newer(record.get(SWEEP.key))
            if cells != header and not (line == unfinished and _is_cut_short(record, wanted)):
                yield line, record


def result_in(cells: Mapping[str, str]) -> Row:
    """The values of a prediction in a row's cells, in the usual order and with the usual types."""
    return {column: _typed(column, value_in(cells[column])) for column in COLUMNS if column in cells}


def columns_of(rows: Iterable[Row]) -> list[str]:
    """Every column that any row has, in the order of the fullest row."""
    layouts = sorted(dict.fromkeys(map(tuple, rows)), key=len, reverse=True)
    return list(dict.fromkeys(column for layout in layouts for column in layout))


def checksum(result: Row) -> str:
    """A digest of the result's values, to four digits."""
    return _digest({column: _readings(value)[0] for column, value in _filled(result).items()})


def has_checksum(result: Row, expected: str) -> bool:
    """Rounding may have carried a number over the edge of its fourth digit, so both sides are tried."""
    filled = _filled(result)
    readings = islice(product(*map(_readings, filled.values())), _MOST_READINGS)
    return any(_digest(dict(zip(filled, reading, strict=True))) == expected for reading in readings)


def _typed(column: str, value: Value) -> Value:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    return round(value) if column in _WHOLE else float(value)


def _filled(result: Row) -> Row:
    return {column: result[column] for column in COLUMNS if result.get(column) is not None}


def _readings(value: Value) -> list[str]:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return [str(value)]
    return list(dict.fromkeys(f"{value * (1 + moved) + 0.0:.3e}" for moved in (0, -_ROUNDING, _ROUNDING)))


def _digest(cells: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(cells, sort_keys=True).encode()).hexdigest()[:_CHECKSUM_DIGITS]


def _split(text: str) -> list[tuple[int, list[str]]]:
    """The lines that are not blank, as cells. No cell of ours spans lines, so a cut quotation harms one."""
    lines = io.StringIO(text, newline=None).readlines()
    header = next((line for line in lines[:HEADER_WITHIN_LINES] if SWEEP.key in line), "")
    delimiter = max(DELIMITERS, key=header.count)
    records = []
    for number, line in enumerate(lines, 1):
        cells = [
            part.strip() for part in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            records.append((number, cells))
    return records


def _names(header: Sequence[str], width: int) -> list[str]:
    """A column without a name, such as pandas' index, gets the one that pandas would give it."""
    return [name or f"Unnamed: {index}" for index, name in zip_longest(range(width), header)]


def _fault(record: _Cells, points: Collection[str]) -> str | None:
    if not all(record.get(column) for column in _OWN_COLUMNS):
        return "holds something other than a sweep's results"
    if record["simdist"] != build():
        return f"computed by simdist {shown(record['simdist'])}, and this is {build()!r}"
    if not has_checksum(result_in(record), record["point"].partition("-")[2]):
        return "changed since it was written, or saved with fewer than six digits"
    if _point(record) not in points:
        return "not a point of this sweep: the scenario or one of its files has changed, or the grid lacks it"
    return None


def _is_cut_short(record: _Cells, wanted: Sequence[Row]) -> bool:
    """Whether this is the start of a row that was being written, and not a line of the user's."""
    if not record or len(record.get("point", "").partition("-")[2]) >= _CHECKSUM_DIGITS:
        return False
    column, start = next(iter(record.items()))
    return any(cell(row.get(column)).startswith(start) for row in wanted)


def _point(record: _Cells) -> str:
    return record["point"].partition("-")[0]
