"""A sweep's rows, for the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from rich.console import Group, RenderableType

from simdist.analysis.predict import DOES_NOT_FIT
from simdist.scenario.units import format_count, format_duration, format_number
from simdist.views.prediction import memory
from simdist.views.terminal import Cell, Figures, labelled, text

Row = Mapping[str, Any]

_MOST_NOTES = 10


def sweep_view(rows: Sequence[Row]) -> list[RenderableType | None]:
    varied = list(takewhile(lambda column: column != "gpus", rows[0]))
    headers = [*varied, "GPUs", "step", "samples/s", "80% of runs", "allocated", "bottleneck"]
    cells = [[*(_shown(row[column]) for column in varied), *_figures(row)] for row in rows]
    all_fit = all(row.get("fits") is not False for row in rows)
    legend = [] if all_fit else [text("* does not fit in GPU memory", "red")]
    return [Group(Figures(headers, cells, labels=len(varied)), *legend), notes_view(rows)]


def notes_view(rows: Sequence[Row]) -> RenderableType | None:
    """Each reason and warning once, the commonest first."""
    reasons = Counter(("skipped", row["skipped"]) for row in rows if row["skipped"])
    warnings = Counter(
        ("warning", warning)
        for row in rows
        for column in ("warnings", "curve_warnings")
        for warning in (row.get(column) or "").split(" | ")
        if warning and not warning.startswith(DOES_NOT_FIT)
    )
    notes = [
        (kind, words if count == len(rows) else f"({count:,} of {len(rows):,}) {words}")
        for (kind, words), count in [*reasons.most_common(), *warnings.most_common()]
    ]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [("", f"The CSV has {len(notes) - _MOST_NOTES:,} more, each in its row.")]
    return labelled(notes) if notes else None


def _shown(label: object) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


def _figures(row: Row) -> list[Cell]:
    gpus = f"{row['gpus']:,}" if row["gpus"] else ""
    if row["skipped"]:
        return [gpus, "skipped"]
    samples, allocated = row["samples_per_s"] * row["step_s"], memory(row["memory_bytes"])
    return [
        gpus,
        format_duration(row["step_s"]),
        format_number(row["samples_per_s"]),
        "–".join(format_count(samples / row[edge]) for edge in ("step_s_high", "step_s_low")),
        allocated if row["fits"] else text(f"*{allocated}", "red"),
        row["bottleneck"].replace("_", " "),
    ]
