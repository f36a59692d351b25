"""The cells of a sweep's row that hold a prediction, and a checksum of them that survives a spreadsheet.

Excel and pandas respell what they save, and Excel keeps as few as six digits. The checksum is therefore of
values, to four digits, and ignores the order of the columns.
"""

import hashlib
import json
from collections.abc import Mapping
from itertools import islice, product
from typing import Any

from simdist.analysis.limit import CAUSE_NAMES
from simdist.analysis.scaling import MEASURES
from simdist.scenario.sheets import Value, value_in

Row = dict[str, Any]

CHECKSUM_DIGITS = 8
_OF_A_RUN = """steps global_batch days days_low days_high gpu_hours gpu_hours_low gpu_hours_high goodput
    failures checkpoint_s checkpoint_interval_s best_interval_s best_goodput currency rented rented_low
    rented_high owned owned_low owned_high purchase break_even_hours break_even_share"""
COLUMNS = (
    "gpus",
    *MEASURES,
    *(f"{cause}_s" for cause in CAUSE_NAMES),
    *_OF_A_RUN.split(),
    "warnings",
    "skipped",
)
_WHOLE = ("gpus", "memory_bytes", "memory_needed_bytes", "steps", "global_batch")
_ROUNDING = 6e-6  # a little more than keeping six digits can move a number
_MOST_READINGS = 4096


def result_in(cells: Mapping[str, str]) -> Row:
    """In the usual order, and with the usual types."""
    return {column: _typed(column, value_in(cells[column])) for column in COLUMNS if column in cells}


def checksum(result: Row) -> str:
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
    return hashlib.sha256(json.dumps(cells, sort_keys=True).encode()).hexdigest()[:CHECKSUM_DIGITS]
