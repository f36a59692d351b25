"""The view of each result of the library, as text or as HTML. They are the commands' own views."""

from collections.abc import Iterable
from functools import singledispatch
from html import escape

from rich.console import Console, Group, RenderableType
from rich.style import Style
from rich.table import Column, Table
from rich.text import Text

from simdist.formatting import capitalised, count_gpus, format_duration, printable
from simdist.importing.import_files import Imported
from simdist.prediction.predict import Prediction
from simdist.studies.explain.explanation import Explanation
from simdist.studies.plan.plan import Plan
from simdist.studies.search.search import Search
from simdist.views.explanation import explanation_view
from simdist.views.importing import imported_view
from simdist.views.plan import plan_view
from simdist.views.prediction import name_of, prediction_view
from simdist.views.search import search_view
from simdist.views.terminal import Figures, Paragraphs, plain, text

_COLOURS = {"red": "#D5422B", "green": "#009E73", "yellow": "#C28400"}
# Without these classes, Jupyter would set what stands between two dollar signs as a formula.
_ROOT = '<div class="mathjax_ignore tex2jax_ignore" style="line-height:1.45">{}</div>'
_TABLE = "border-collapse:collapse;table-layout:auto;margin:0;font-size:inherit;color:inherit"
_CELL = "padding:.15em 1.4em .15em 0;vertical-align:top;max-width:none;font-variant-numeric:tabular-nums"
_RULE = "border-bottom:1px solid #8884"
_STYLES = Console()  # only looks styles up by name


def as_text(result: object) -> str:
    """What the result's command prints, without colours."""
    return plain(*view_of(result))


def as_html(result: object) -> str:
    """The same as HTML, for Jupyter."""
    return html_of(*view_of(result))


@singledispatch
def view_of(result: object) -> Paragraphs:
    # A validation is not registered, or printing any other result would wait for pandas to load.
    """A result's paragraphs. Raises `NotImplementedError` for a type that has registered none."""
    from simdist.studies.validate.validation import Validation
    from simdist.views.validation import validation_view

    if isinstance(result, Validation):
        return validation_view(result)
    raise NotImplementedError(f"{type(result).__name__} has no view")


view_of.register(Prediction, prediction_view)
view_of.register(Explanation, explanation_view)
view_of.register(Imported, imported_view)
view_of.register(Plan, lambda plan: plan_view(plan, everything=True))
view_of.register(
    Search, lambda one: [text(f"{capitalised(one.reason)}.")] if one.reason else search_view(one)
)


def headline(result: object) -> str:
    """One line about a result, for its `repr`."""
    match result:
        case Prediction():
            words = f"{name_of(result)} on {count_gpus(result.gpus)}, {format_duration(result.step_s)} a step"
        case Explanation():
            words = headline(result.prediction)
        case Search():
            words = result.reason or headline(result.winner.prediction)
        case Plan():
            words = result.summary[0]
        case Imported():
            words = ", ".join(path.name for path in result.files)
        case _:
            words = as_text(result).partition("\n")[0]
    return printable(words)


def html_of(*paragraphs: RenderableType | None) -> str:
    """Paragraphs as HTML. Styles are inline and colours inherited, to suit any notebook and either theme."""
    blocks = (f'<div style="margin:.4em 0 1.1em">{_block(one)}</div>' for one in paragraphs if one)
    return _ROOT.format("".join(blocks))


def _block(part: RenderableType) -> str:
    match part:
        case Group():
            return "".join(map(_block, part.renderables))
        case Figures():
            return _block(part.table)
        case Table():
            return f'<div style="overflow-x:auto">{_table(part)}</div>'
        case Text(no_wrap=True):  # to be copied
            return f'<div style="font-family:monospace;white-space:pre;overflow-x:auto">{_words(part)}</div>'
    return f"<div>{_words(part)}</div>"


def _table(table: Table) -> str:
    def row(tag: str, cells: Iterable[RenderableType]) -> str:
        written = (
            f'<{tag} style="{_cell_style(table, column)}">{_words(cell)}</{tag}>'
            for column, cell in zip(table.columns, cells, strict=True)
        )
        return f'<tr style="background:none">{"".join(written)}</tr>'

    head = row("th", (column.header for column in table.columns)) if table.show_header else ""
    body = "".join(
        row("td", cells) for cells in zip(*(column.cells for column in table.columns), strict=True)
    )
    return f'<table style="{_TABLE}"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _cell_style(table: Table, column: Column) -> str:
    is_label = not table.show_header and column is table.columns[0]
    rules = [
        _CELL,
        _RULE * table.show_header,
        f"text-align:{column.justify}",
        f"white-space:{'pre' if column.no_wrap or is_label else 'pre-line'}",
        _css(Style.parse(str(column.style))),
    ]
    return ";".join(filter(None, rules))


def _words(words: RenderableType) -> str:
    if isinstance(words, str):  # as rich pads a short row
        return escape(words)
    if not isinstance(words, Text):
        raise TypeError(f"a view has a {type(words).__name__}, which has no HTML")
    own = Style.parse(str(words.style))
    pieces = ((escape(piece.text), _css(own + piece.style)) for piece in words.render(_STYLES))
    return "".join(f'<span style="{css}">{piece}</span>' if css else piece for piece, css in pieces)


def _css(style: Style) -> str:
    colour = style.color and _COLOURS.get(style.color.name)
    rules = [style.bold and "font-weight:600", style.dim and "opacity:.65", colour and f"color:{colour}"]
    return ";".join(rule for rule in rules if rule)
