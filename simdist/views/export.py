"""Results for other programs: JSON and CSV."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from simdist.scenario.sheets import csv_text


def as_json(result: object) -> str:
    return json.dumps(result, indent=2, allow_nan=False) + "\n"


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows that all have the same columns. Text is never left for a spreadsheet to run."""
    return csv_text([rows[0], *(row.values() for row in rows)])
