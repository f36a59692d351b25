"""Measured layers as the CSV that `model.profile` reads."""

from collections.abc import Mapping, Sequence

from simdist.scenario.sheets import csv_text
from simdist.scenario.versions import PROFILE


def profile_text(rows: Sequence[Mapping[str, object]]) -> str:
    """The rows' keys are the columns. Floats are seconds, kept to the nanosecond."""
    rows = [{**row, **PROFILE.stamp} for row in rows]
    figures = ([f"{v:.9f}" if isinstance(v, float) else v for v in row.values()] for row in rows)
    return csv_text([rows[0], *figures])
