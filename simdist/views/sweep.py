"""A sweep's rows, for the terminal."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from rich.console import Group, RenderableType

from simdist.analysis.predict import DOES_NOT_FIT
from simdist.analysis.whole_run import Figure
from simdist.scenario.words import format_count, format_duration, format_number
from simdist.views.prediction import memory
from simdist.views.terminal import Cell, Figures, labelled, text
from simdist.views.whole_run import cost_cell, ranged, time_unit

Row = Mapping[str, Any]
Columns = dict[str, Callable[[Row], str]]  # by header

_MOST_NOTES = 10


def sweep_view(rows: Sequence[Row]) -> list[RenderableType | None]:
    varied = list(takewhile(lambda column: column != "gpus", rows[0]))
    all_fit = all(row.get("fits") is not False for row in rows)
    legend = [] if all_fit else [text("* does not fit in GPU memory", "red")]
    step = _table(rows, varied, _step_columns("speedup" in rows[0]))
    return [Group(step, *legend), _runs(rows, varied), notes_view(rows)]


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


def _table(rows: Sequence[Row], varied: Sequence[str], columns: Columns) -> Figures:
    def cells(row: Row) -> list[Cell]:
        figures = ["skipped"] if row["skipped"] else [spell(row) for spell in columns.values()]
        gpus = f"{row['gpus']:,}" if row["gpus"] else ""
        marked = text(f"*{gpus}", "red") if row.get("fits") is False else gpus
        return [*(_shown(row[column]) for column in varied), marked, *figures]

    return Figures([*varied, "GPUs", *columns], map(cells, rows), labels=len(varied))


def _step_columns(is_curve: bool) -> Columns:
    along_curves: Columns = {
        "speed-up": lambda row: f"{format_number(row['speedup'])}×",
        "effic.": lambda row: f"{row['efficiency']:.0%}",
    }
    return {
        "step": lambda row: format_duration(row["step_s"]),
        "samples/s": lambda row: format_number(row["samples_per_s"]),
        "80% of runs": _rate_interval,
        **(along_curves if is_curve else {}),
        "memory": lambda row: memory(row["memory_needed_bytes"]),
        "bottleneck": lambda row: row["bottleneck"].replace("_", " "),
    }


def _rate_interval(row: Row) -> str:
    samples = row["samples_per_s"] * row["step_s"]
    return "–".join(format_count(samples / row[edge]) for edge in ("step_s_high", "step_s_low"))


def _runs(rows: Sequence[Row], varied: Sequence[str]) -> RenderableType | None:
    runs = [row for row in rows if row.get("days")]
    if not runs:
        return None
    unit, per_day = time_unit(row["days"] for row in runs)
    columns: Columns = {
        unit: lambda row: ranged(_figure(row, "days").times(per_day), format_number),
        "GPU-hours": lambda row: ranged(_figure(row, "gpu_hours"), format_count),
        **{name: partial(_cost, name) for name in ("rented", "owned") if any(row[name] for row in runs)},
    }
    return Group(text("The whole run, with 80% intervals", "bold"), _table(runs, varied, columns))


def _figure(row: Row, name: str) -> Figure:
    return Figure(row[name], row[f"{name}_low"], row[f"{name}_high"])


def _cost(tenure: str, row: Row) -> str:
    return cost_cell(None if row[tenure] is None else _figure(row, tenure), row["currency"])
