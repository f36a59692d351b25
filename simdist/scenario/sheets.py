"""Values as the cells of a CSV file, and back. Text is never left for a spreadsheet or a terminal to obey."""

import csv
import io
import math
import re
from collections.abc import Iterable

from simdist.scenario.words import printable

Value = str | float | bool | None

_FORMULA = r'(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])'  # full-width signs count in East Asia
_BEFORE_FORMULA = re.compile(f"(^|;){_FORMULA}")  # in much of Europe, a semicolon starts a cell
_GUARD = re.compile(f"(^|;)'{_FORMULA}")
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,30}")
_FRACTION = re.compile(r"-?[0-9]+([.,][0-9]+|([.,][0-9]+)?[eE][-+][0-9]{1,3})")


def csv_text(records: Iterable[Iterable[object]]) -> str:
    return joined(map(cell, record) for record in records)


def joined(records: Iterable[Iterable[str]]) -> str:
    """A line for each record of cells that `cell` has made."""
    sheet = io.StringIO()
    csv.writer(sheet, lineterminator="\n").writerows(records)
    return sheet.getvalue()


def cell(value: object) -> str:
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
