"""Scaling curves, comparisons and sweeps for the terminal, and the notes that go with them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, takewhile
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from simdist.formatting import (
    by_remark,
    count_gpus,
    format_count,
    format_duration,
    format_number,
    gravest_first,
    in_scope,
    scoped_remarks,
    sizes_in_words,
    spaced,
)
from simdist.prediction.bottleneck import CAUSES
from simdist.prediction.predict import DOES_NOT_FIT
from simdist.prediction.whole_run import Figure
from simdist.studies.memory_needs import memory_named, memory_needs, unmet_needs
from simdist.studies.scaling import Curve, Point, Skipped
from simdist.views.prediction import brief_notes, memory, next_steps, title, unseen_warnings, with_meaning
from simdist.views.quantities import ranged, row_rate, time_unit
from simdist.views.terminal import Cell, Figures, Note, Paragraphs, labelled, notes_table, text

Row = Mapping[str, Any]  # as `--csv` writes it
_Labelled = tuple[Sequence[str], Row]  # after the values of what was varied
_Columns = dict[str, Callable[[Row], Cell]]  # by header
_Size = tuple[Curve, Point | Skipped]

_SHARE_WORTH_A_COLUMN = 0.02
_MOST_NOTES = 10
_BRIEFLY = re.compile(r"^(the|a) | (pass|step|layer)$")  # `the backward pass` becomes `backward`

_SPEED: _Columns = {
    "step": lambda row: format_duration(row["step_s"]),
    "samples/s": lambda row: format_number(row["samples_per_s"]),
    "80% of runs": lambda row: "–".join(map(format_count, row_rate(row)[1:])),
}
_SCALING: _Columns = {
    "speed-up": lambda row: f"{format_number(row['speedup'])}×",
    "efficiency": lambda row: f"{row['efficiency']:.0%}",
}
_GOODPUT: _Columns = {"goodput": lambda row: f"{row['goodput']:.1%}"}


def curve_view(curve: Curve) -> Paragraphs:
    """A title, the verdict, a table with a row for each size, the whole runs, what to do, and the notes."""
    points = [point.to_row() for point in curve.points]
    shares = {
        names.abbreviation: partial(_share, cause)
        for cause, names in CAUSES.items()
        if cause != "compute"
        and any(row[f"{cause}_s"] >= _SHARE_WORTH_A_COLUMN * row["step_s"] for row in points)
    }
    columns: _Columns = {**_SPEED, **_SCALING, **_memory_columns(points), **shares}
    rows = ([f"{size.gpus:,}", *_cells(size.to_row(), columns)] for size in curve.sizes)
    return [
        Group(text(title(curve.points[0].prediction), "bold"), text(curve.verdict, "bold")),
        Group(Figures(["GPUs", *columns], rows), _footnote(curve), *_legend(points)),
        _runs([], [((), row) for row in points], _GOODPUT),
        next_steps(curve.points[-1].prediction, with_size=True),
        brief_notes(curve_notes([curve])),
    ]


def comparison_view(curves: Sequence[Curve], name: str) -> Paragraphs:
    """Throughput with a row for each curve and a column for each size; then whole runs and verdicts."""
    questions, sizes = list(curves[0].choices), curves[0].sizes
    # A single size is the one as written, which an answer may change.
    headers = [f"{size.gpus:,}" for size in sizes] if len(sizes) > 1 else ["samples/s"]
    cells: list[list[Cell]] = [[*curve.choices.values(), *map(_throughput, curve.sizes)] for curve in curves]
    points = [([*curve.choices.values()], point.to_row()) for curve in curves for point in curve.points]
    rows = [row for _, row in points]
    return [
        text(f"{name}: samples/s" + " by number of GPUs" * (len(sizes) > 1), "bold"),
        Group(Figures([*questions, *headers], cells, len(questions)), _spread(rows), *_legend(rows)),
        _runs(questions, points, _GOODPUT),
        _verdicts(curves),
        brief_notes(curve_notes(curves), asides=False),
    ]


def sweep_view(rows: Sequence[Row]) -> Paragraphs:
    """A table with a row for each point, the whole runs and the notes."""
    varied = varied_columns(rows[0])
    points = [([_value(row[column]) for column in varied], row) for row in rows]
    columns = _SPEED | (_SCALING if "speedup" in rows[0] else {})
    columns |= _memory_columns(rows)
    columns["peak in"] = lambda row: _BRIEFLY.sub("", row["memory_peak"])
    columns["bottleneck"] = lambda row: spaced(row["bottleneck"])
    return [
        Group(_table(varied, points, columns), *_legend(rows)),
        _runs(varied, points, {}),
        notes_view(rows),
    ]


def varied_columns(columns: Iterable[str]) -> list[str]:
    """The columns of a curve or a sweep that say what was varied: those before `gpus`."""
    return list(takewhile(lambda column: column != "gpus", columns))


def notes_view(rows: Sequence[Row]) -> RenderableType | None:
    """Each of a sweep's reasons and warnings once, the commonest first. None if there are none."""
    remarks = {
        "skipped": by_remark(rows, lambda row: filter(None, [row["skipped"]])),
        "warning": by_remark(rows, _warnings),
    }
    notes = [
        (kind, in_scope(f"{len(about):,} of {len(rows):,}" * (len(about) < len(rows)), words))
        for kind in remarks
        for words, about in sorted(remarks[kind].items(), key=lambda remark: -len(remark[1]))
    ]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [("", f"The CSV has {len(notes) - _MOST_NOTES:,} more, each in its row.")]
    return notes_table(notes)


def curve_notes(curves: Sequence[Curve]) -> list[Note]:
    """Each remark once, with the runs that it is about, as `skipped`, `baselines`, `assumed` or `warning`."""
    skipped = [(curve, size) for curve in curves for size in curve.skipped]
    points = [(curve, point) for curve in curves for point in curve.points]
    remarks = {
        "skipped": scoped_remarks(
            skipped, lambda size: [size[1].reason], partial(_scope, [*skipped, *points])
        ),
        "baselines": {one.meaning: None for _, point in points for one in point.prediction.factors.values()},
        "assumed": _assumptions(curves, points),
        "warning": gravest_first(
            *scoped_remarks(points, lambda size: unseen_warnings(size[1].prediction), partial(_scope, points))
        ),
    }
    return [(kind, words) for kind in remarks for words in remarks[kind]]


def _table(varied: Sequence[str], points: Sequence[_Labelled], columns: _Columns) -> Figures:
    rows = (
        [*labels, _marked(f"{row['gpus']:,}" if row["gpus"] else "", row), *_cells(row, columns)]
        for labels, row in points
    )
    return Figures([*varied, "GPUs", *columns], rows, labels=len(varied))


def _cells(row: Row, columns: _Columns) -> list[Cell]:
    return ["skipped"] if row.get("skipped") else [spell(row) for spell in columns.values()]


def _runs(varied: Sequence[str], points: Sequence[_Labelled], more: _Columns) -> RenderableType | None:
    """The whole runs, if any. They may differ in currency, so each row names its own."""
    runs = [(labels, row) for labels, row in points if row.get("days")]
    if not runs:
        return None
    unit, per_day = time_unit(row["days"] for _, row in runs)
    columns: _Columns = {
        unit: lambda row: ranged(_figure(row, "days").times(per_day), format_number),
        "GPU-hours": lambda row: ranged(_figure(row, "gpu_hours"), format_count),
        **more,
    }
    for tenure in ("rented", "owned"):
        if any(row[tenure] is not None for _, row in runs):
            columns[tenure] = partial(_cost, tenure)
    return Group(text("The whole run, with 80% intervals", "bold"), _table(varied, runs, columns))


def _figure(row: Row, name: str) -> Figure:
    return Figure(row[name], row[f"{name}_low"], row[f"{name}_high"])


def _cost(tenure: str, row: Row) -> str:
    if row[tenure] is None:
        return "-"
    return f"{ranged(_figure(row, tenure), format_count)} {row['currency'] or ''}".rstrip()


def _share(cause: str, row: Row) -> str:
    return f"{row[f'{cause}_s'] / row['step_s']:.0%}"


def _value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _throughput(size: Point | Skipped) -> Text:
    if isinstance(size, Skipped):
        return text("-", "dim")
    return _marked(format_number(size.prediction.samples_per_s), size.to_row())


def _memory_columns(rows: Sequence[Row]) -> _Columns:
    """A GPU's, and a host's if any row offloads."""
    offloads = any(row.get("host_memory_bytes") for row in rows)
    return {"memory": partial(_need, "GPU")} | ({"host RAM": partial(_need, "host")} if offloads else {})


def _need(holder: str, row: Row) -> Text:
    need = next((one for one in memory_needs(row) if one.holder == holder), None)
    if need is None:
        return text("-", "dim")
    figure = ">" * (holder == "GPU" and row["fits"] is None) + memory(need.needed_bytes)
    return text(f"*{figure}", "red") if need.excess_bytes else text(figure)


def _footnote(curve: Curve) -> Text:
    """What a curve's table has no room for."""
    points = [(curve, point) for point in curve.points]
    places = by_remark(points, lambda size: [size[1].prediction.memory_peak])
    each = (f"in {place} {_scope(points, about)}".strip() for place, about in places.items())
    capacity = memory(curve.points[0].prediction.memory_capacity_bytes)
    against = f"Efficiency is against {count_gpus(curve.points[0].gpus)}."
    return text(f"{against} A GPU has {capacity}; memory peaks {'; '.join(each)}.", "dim")


def _marked(figure: str, row: Row) -> Text:
    return text(f"*{figure}", "red") if row.get("fits") is False else text(figure)


def _legend(rows: Sequence[Row]) -> list[Text]:
    unmet = [need for row in rows if row.get("fits") is False for need in unmet_needs(row)]
    return [text(f"* out of {memory_named(unmet, 'or')}", "red")] * bool(unmet)


def _spread(rows: Sequence[Row]) -> Text:
    """A grid has no room for an interval beside each figure."""
    widths = [1 - row["step_s"] / row["step_s_high"] for row in rows]
    reach = f"{min(widths):.0%} to {max(widths):.0%}"
    return text(f"A slow real run may be {reach} below these. --csv gives each 80% interval.", "dim")


def _verdicts(curves: Sequence[Curve]) -> RenderableType:
    """Under a heading for each answer to the first question, which leaves the width to the sentences."""
    if len(curves[0].choices) == 1:
        return labelled([(curve.label, curve.verdict) for curve in curves], style="bold")
    rows = defaultdict(list)
    for curve in curves:
        heading, *others = curve.choices.values()
        rows[heading].append((f"  {', '.join(others)}", curve.verdict))
    return Group(*(Group(text(heading, "bold"), labelled(rows[heading], style="")) for heading in rows))


def _warnings(row: Row) -> list[str]:
    joined = (row.get(column) or "" for column in ("warnings", "curve_warnings"))
    return [one for cell in joined for one in cell.split(" | ") if one and not one.startswith(DOES_NOT_FIT)]


def _assumptions(curves: Sequence[Curve], points: Sequence[_Size]) -> list[str]:
    """By curve and not by size: that a single node needs no network goes without saying."""

    def of_curve(curve: Curve) -> Iterator[str]:
        assumed = [point.prediction.assumed for point in curve.points]
        for key in dict.fromkeys(chain(*assumed)):
            values = dict.fromkeys(with_meaning(key, at_size[key]) for at_size in assumed if key in at_size)
            yield f"{key}: {', then '.join(values)}"

    by_scope = defaultdict(list)
    for assumption, about in by_remark(curves, of_curve).items():
        by_scope[_scope(points, [(curve, point) for curve in about for point in curve.points])].append(
            assumption
        )
    return [in_scope(scope, "; ".join(assumptions)) for scope, assumptions in by_scope.items()]


def _scope(among: Sequence[_Size], about: Sequence[_Size]) -> str:
    """The answers and sizes that narrow `among` down to `about`, such as `pipeline, on 1 and 2 GPUs`."""
    parts = []
    for question in about[0][0].choices:
        answers = dict.fromkeys(curve.choices[question] for curve, _ in about)
        narrowed = [(curve, size) for curve, size in among if curve.choices[question] in answers]
        if len(narrowed) < len(among):
            parts.append(" or ".join(answers))
        among = narrowed
    sizes = sorted({size.gpus for _, size in about if size.gpus})
    if sizes and any(size.gpus not in sizes for _, size in among):
        parts.append(f"on {sizes_in_words(sizes)}")
    return ", ".join(parts)
