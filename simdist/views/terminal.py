"""The pieces that terminal output is made of. Nothing passes through rich's markup."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, ConsoleOptions, JustifyMethod, RenderableType, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from simdist.scenario.words import printable

Cell = str | Text

_ANY_WIDTH = 10_000
_PLAIN_WIDTH = 100


def text(words: str, style: str = "") -> Text:
    return Text(printable(words), style=style)


class Figures:
    """A table that outgrows a narrow terminal rather than cut a number short.

    The first `labels` columns are aligned left and the rest right.
    """

    def __init__(self, headers: Sequence[str], rows: Iterable[Sequence[Cell]], labels: int = 0) -> None:
        self.table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        for index, header in enumerate(headers):
            self.table.add_column(text(header), justify="left" if index < labels else "right", no_wrap=True)
        for row in rows:
            self.table.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        natural = Measurement.get(console, options.update_width(_ANY_WIDTH), self.table)
        yield from console.render(self.table, options.update_width(natural.maximum))


def wrapping(headers: Sequence[str], rows: Iterable[Sequence[Cell]], columns: str) -> Table:
    """It fits the terminal. A column is `l`eft, `r`ight, `w`rapped, or a `n`umber under a long header."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for header, kind in zip(headers, columns, strict=True):
        justify: JustifyMethod = "right" if kind in "rn" else "left"
        table.add_column(text(header), justify=justify, no_wrap=kind in "lr", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return table


def labelled(rows: Iterable[tuple[str, str]], style: str = "dim") -> Table:
    """Labels down the left, with text that wraps beside them."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style=style, overflow="fold", max_width=36)
    grid.add_column(overflow="fold")
    for label, words in rows:
        grid.add_row(text(label), text(words))
    return grid


def show(*paragraphs: RenderableType | None, stderr: bool = False) -> None:
    """Prints the paragraphs that there are, with a blank line between them."""
    _print(Console(stderr=stderr), paragraphs)


def plain(*paragraphs: RenderableType | None) -> str:
    """What `show` prints, without colours, and the same on any terminal."""
    written = io.StringIO()
    _print(Console(file=written, width=_PLAIN_WIDTH, color_system=None, force_jupyter=False), paragraphs)
    return "\n".join(line.rstrip() for line in written.getvalue().splitlines())


def _print(console: Console, paragraphs: Iterable[RenderableType | None]) -> None:
    for index, paragraph in enumerate(filter(None, paragraphs)):
        if index:
            console.line()
        console.print(paragraph, crop=False)
