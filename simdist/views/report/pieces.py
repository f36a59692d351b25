"""What a report's sections are made of. All of it is text, which the template escapes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import plotly.graph_objects as go

from simdist.formatting import format_count, format_number
from simdist.prediction.predict import Prediction
from simdist.prediction.whole_run import Figure, format_money


class Plot(NamedTuple):
    id: str
    figure: go.Figure
    caption: str


class ReportRow(NamedTuple):
    cells: Sequence[str]
    marked: bool = False
    aside: str = ""  # small print under the first cell


class ReportTable(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[ReportRow]
    numeric: Collection[str] = ()


class ReportSection(NamedTuple):
    title: str
    lead: str
    plot: Plot | None = None
    tables: Sequence[ReportTable] = ()
    notes: Sequence[str] = ()


def table_of(
    rows: Sequence[Mapping[str, str]], marked: Sequence[bool], words: Collection[str] = ()
) -> ReportTable:
    """A column with nothing in it is left out. All but those of `words` are numbers."""
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    cells = [
        ReportRow([row[header] for header in headers], mark) for row, mark in zip(rows, marked, strict=True)
    ]
    return ReportTable(headers, cells, [header for header in headers if header not in words])


def between(figure: Figure, spell: Callable[[float], str]) -> str:
    """`7 to 9 h`, or where the units differ, `50 min to 2 h`."""
    low, high = spell(figure.low), spell(figure.high)
    number, _, unit = low.partition(" ")
    return f"{number if unit == high.partition(' ')[2] else low} to {high}"


def with_range(figure: Figure | None, spell: Callable[[float], str]) -> str:
    return f"{spell(figure.expected)} ({between(figure, spell)})" if figure else ""


def amount(value: float) -> str:
    """Of anything but time, to three digits: a prediction has no more."""
    return format_count(value) if value >= 1e5 else format_number(float(f"{value:.3g}"))


def money(value: float, currency: str | None) -> str:
    return format_money(float(f"{value:.3g}"), currency)


def priced(header: str, currency: str | None) -> str:
    return f"{header}, {currency}" if currency else header


def rate(prediction: Prediction) -> Figure:
    """Samples a second, with their interval."""
    return Figure(prediction.samples_per_s, *prediction.samples_per_s_interval)
