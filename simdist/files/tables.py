"""CSV files, read as people and spreadsheets save them, and written so that text stays text."""

import csv
import io
import math
import re
from bisect import bisect
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from simdist.errors import Problem, ScenarioError
from simdist.files.text import read_text
from simdist.files.versions import Format
from simdist.formatting import printable, tidy_key
from simdist.units import decimal_marks, plain

Value = str | float | bool | None

MAX_BYTES = 32 * 2**20
HEADER_WITHIN_LINES = 50
DELIMITERS = ",;\t|"

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE | re.ASCII)
_FORMULA = r'(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])'  # full-width signs count in East Asia
_BEFORE_FORMULA = re.compile(f"(^|;){_FORMULA}")  # in much of Europe, a semicolon starts a cell
_GUARD = re.compile(f"(^|;)'{_FORMULA}")
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,30}")
_FRACTION = re.compile(r"-?[0-9]+([.,][0-9]+|([.,][0-9]+)?[eE][-+][0-9]{1,3})")


@dataclass(frozen=True)
class Row:
    """One record: its cells by lower-case column name, without surrounding spaces."""

    where: str  # file:line
    cells: dict[str, str]
    decimal_mark: str | None  # None where the file's numbers leave it open
    part: int = 0  # how many times the header was repeated above it

    def number(self, column: str, is_sensible: Callable[[float], bool] = math.isfinite) -> float:
        """The cell as a finite number. Raises `ValueError` with a cause that is fit to show.

        The file's decimal mark settles `1.250` only if what it gives `is_sensible`.
        """
        if not self.cells[column]:
            raise ValueError(f"{column} is empty")
        text = self._plain(column, self.decimal_mark)
        if not _NUMBER.fullmatch(text) or abs(float(text)) == float("inf"):
            raise ValueError(f"{column} is {self.cells[column]!r}, which is not a plain number")
        return float(text if is_sensible(float(text)) else self._plain(column, None))

    def quantity(self, column: str, settle: Callable[[str], object]) -> str:
        """A number with its unit. A spreadsheet leaves such text as typed, whatever its own decimal mark.

        `settle` gives its one reading, or raises `ValueError`.
        """
        by_point = self.decimal_mark == "." and "," not in self.cells[column]
        text = self._plain(column, "." if by_point else None)
        with _naming(column):
            return str(settle(text))

    def _plain(self, column: str, decimal_mark: str | None) -> str:
        with _naming(column):
            return plain(self.cells[column], decimal_mark)


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    rows: tuple[Row, ...]


def read_table(
    path: Path,
    key: str,
    required: Collection[str],
    telling: Collection[str] = (),
    remarks: Collection[str] = (),
    versioned: Format | None = None,
    most_rows: int | None = None,
) -> Table:
    """The rows below the header, which is the line that names most of the `required` and `telling` columns.

    The `remarks` columns have no say in how numbers are read. A `versioned` table may have a column
    for its version, which is checked before anything else.
    Faults are raised together in a `ScenarioError`, under the scenario key `key`.
    """
    try:
        text = read_text(path, MAX_BYTES)
        if most_rows and text.count("\n") > most_rows:
            raise ValueError(f"has more than {most_rows:,} lines, which is the most that simdist reads")
        delimiter, header_line, columns = _find_header(text, (*required, *telling), versioned)
        records = list(_records(text, delimiter, header_line))
        if versioned:
            _check_version(versioned, columns, [cells for _, cells in records])
    except (ValueError, csv.Error) as error:
        raise ScenarioError(Problem(key, str(error), str(path))) from None
    repeats = [line for line, cells in records if _names(cells) == columns]
    records = [(line, cells) for line, cells in records if _names(cells) != columns]
    faults = [(header_line, cause) for cause in _header_faults(columns, required, bool(records))]
    faults += [(line, cause) for line, cells in records if (cause := _width_fault(cells, columns))]
    if faults:
        raise ScenarioError(*(Problem(key, cause, f"{path}:{line}") for line, cause in faults))
    figures = [
        cell
        for _, cells in records
        for name, cell in zip(columns, cells, strict=False)
        if name not in remarks
    ]
    mark = _decimal_mark(figures, delimiter)
    padding = [""] * len(columns)
    rows = (
        Row(f"{path}:{line}", dict(zip(columns, cells + padding, strict=False)), mark, bisect(repeats, line))
        for line, cells in records
    )
    return Table(tuple(filter(None, columns)), tuple(rows))


def csv_text(records: Iterable[Iterable[object]]) -> str:
    """A line of CSV for each record of values."""
    return joined(map(cell, record) for record in records)


def joined(records: Iterable[Iterable[str]]) -> str:
    """A line for each record of cells that `cell` has made."""
    sheet = io.StringIO()
    csv.writer(sheet, lineterminator="\n").writerows(records)
    return sheet.getvalue()


def cell(value: object) -> str:
    """A value as one line of text, which no spreadsheet takes for a formula. None is empty."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return "" if value is None else str(value)
    value = printable(value)
    return _BEFORE_FORMULA.sub(r"\1'", " ".join(value.split()))


def value_in(text: str) -> Value:
    """Undoes `cell`, to the last digit. It also reads the spellings of spreadsheets and pandas."""
    if text.lower() in ("", "true", "false"):
        return text.lower() == "true" if text else None
    if _WHOLE.fullmatch(text):
        return int(text)
    if _FRACTION.fullmatch(text) and math.isfinite(number := float(text.replace(",", "."))):
        return number
    return _GUARD.sub(r"\1", text)


@contextmanager
def _naming(column: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{column} is unclear: {error}") from None


def _records(text: str, delimiter: str, header_line: int) -> Iterator[tuple[int, list[str]]]:
    """Each record below the header that is neither blank nor a comment, with its line number."""
    lines = io.StringIO(text, newline=None).readlines()[header_line:]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for record in reader:
        line, cells = header_line + reader.line_num, [cell.strip() for cell in record]
        if any("\n" in cell and cell.count(delimiter) >= len(cells) for cell in cells):
            raise ValueError(f"a quotation mark before line {line} swallows whole rows; close it")
        if any(cells) and not cells[0].startswith("# "):
            yield line, cells


def _names(cells: list[str]) -> list[str]:
    return [tidy_key(cell.lstrip("# ") or cell) for cell in cells]  # numpy writes a header as a comment


def _find_header(
    text: str, required: Collection[str], versioned: Format | None
) -> tuple[str, int, list[str]]:
    """The delimiter, line and column names of the likeliest header."""
    lines = enumerate(io.StringIO(text, newline=None).readlines()[:HEADER_WITHIN_LINES], 1)
    candidates = [
        (delimiter, number, _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))
        for number, line in lines
        for delimiter in DELIMITERS
    ]
    known = {*required, *(versioned.stamp if versioned else ())}  # a later version may share no other column
    best = max(candidates, key=lambda header: len(known & set(header[2])), default=None)
    if best is None or known.isdisjoint(best[2]):
        raise ValueError(f"has no header line with any of the columns {', '.join(required)}")
    return best


def _check_version(versioned: Format, columns: list[str], records: list[list[str]]) -> None:
    for cells in records:
        if _names(cells) != columns and not _width_fault(cells, columns):  # a slid row has another's cell
            versioned.check(dict(zip(columns, cells, strict=False)).get(versioned.key))


def _header_faults(columns: list[str], required: Collection[str], has_rows: bool) -> Iterator[str]:
    for name in required:
        if name not in columns:
            yield f"the column {name} is missing; the header has {', '.join(filter(None, columns))}"
    for name in dict.fromkeys(columns):
        if name and columns.count(name) > 1:
            yield f"the column {name} appears {columns.count(name)} times"
    if not has_rows:
        yield "there are no rows below the header"


def _width_fault(cells: list[str], columns: list[str]) -> str | None:
    """A row with cells too many or too few has probably slid sideways, under the wrong names."""
    if any(cells[len(columns) :]) or any(columns[len(cells) :]):
        return f"this row has {len(cells)} cells, but the header has {len(columns)}"
    return None


def _decimal_mark(cells: list[str], delimiter: str) -> str | None:
    """The mark that the file's unmistakable fractions use, if they agree."""
    marks = decimal_marks(cells)
    if not marks and delimiter == ",":
        return "."
    return marks.pop() if len(marks) == 1 else None
