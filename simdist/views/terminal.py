"""What output is made of: terminal text that never passes through rich's markup, JSON and CSV."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, Group, JustifyMethod, RenderableType, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from simdist.files.tables import csv_text
from simdist.formatting import printable

Cell = str | Text
Paragraphs = list[RenderableType | None]  # a view; None is left out
Note = tuple[str, str]  # a label, such as `warning`, and its words

_ANY_WIDTH = 10_000
_PLAIN_WIDTH = 100


def text(words: str, style: str = "") -> Text:
    """Words without markup or control characters, so that a user's text is safe to print."""
    return Text(printable(words), style=style)


class Figures:
    """A table that outgrows a narrow terminal rather than cut a number short.

    The first `labels` columns are aligned left and the rest right, unless `columns` says as for `wrapping`.
    """

    def __init__(
        self, headers: Sequence[str], rows: Iterable[Sequence[Cell]], labels: int = 0, columns: str = ""
    ) -> None:
        self.table = wrapping(headers, rows, columns or ("l" * labels).ljust(len(headers), "r"))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        natural = Measurement.get(console, options.update_width(_ANY_WIDTH), self.table)
        yield from console.render(self.table, options.update_width(natural.maximum))


def wrapping(headers: Sequence[str], rows: Iterable[Sequence[Cell]], columns: str) -> Table:
    """A table that fits the terminal.

    `columns` has a letter for each: `l`eft, `r`ight, `w`rapped, or a `n`umber under a long header.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for header, kind in zip(headers, columns, strict=True):
        justify: JustifyMethod = "right" if kind in "rn" else "left"
        table.add_column(text(header), justify=justify, no_wrap=kind in "lr", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return table


def labelled(rows: Iterable[Note], style: str = "dim") -> Table:
    """Labels down the left, with text that wraps beside them."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style=style, overflow="fold", max_width=36)
    grid.add_column(overflow="fold")
    for label, words in rows:
        grid.add_row(text(label), text(words))
    return grid


def notes_table(notes: Sequence[Note], style: str = "dim") -> Table | None:
    """As `labelled`, but None if there are no notes."""
    return labelled(notes, style) if notes else None


def show(*paragraphs: RenderableType | None, stderr: bool = False) -> None:
    """Prints the paragraphs that there are, with a blank line between them."""
    _print(Console(stderr=stderr), paragraphs)


def plain(*paragraphs: RenderableType | None) -> str:
    """What `show` prints, without colours, and the same on any terminal."""
    written = io.StringIO()
    _print(Console(file=written, width=_PLAIN_WIDTH, color_system=None, force_jupyter=False), paragraphs)
    return "\n".join(line.rstrip() for line in written.getvalue().splitlines())


def as_json(result: object) -> str:
    """Indented JSON that ends in a newline. Raises `ValueError` on a NaN or an infinity."""
    return json.dumps(result, indent=2, allow_nan=False) + "\n"


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows that all have the same columns. Text is never left for a spreadsheet to run."""
    return csv_text([rows[0], *(row.values() for row in rows)])


def verbatim(heading: str, lines: list[str], style: str = "dim") -> Group:
    """Lines under a heading, never wrapped, so that they can be copied."""
    kept = (Text(text(f"  {line}").plain, no_wrap=True, overflow="ignore") for line in lines)
    return Group(text(heading, style), *kept)


def _print(console: Console, paragraphs: Iterable[RenderableType | None]) -> None:
    for index, paragraph in enumerate(filter(None, paragraphs)):
        if index:
            console.line()
        console.print(paragraph, crop=False)
