"""Measured layers as the CSV that `model.profile` reads."""

import csv
import io
from collections.abc import Mapping, Sequence


def profile_text(rows: Sequence[Mapping[str, object]]) -> str:
    """The rows' keys are the columns. Floats are seconds, kept to the nanosecond."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(
        [f"{cell:.9f}" if isinstance(cell, float) else cell for cell in row.values()] for row in rows
    )
    return text.getvalue()
