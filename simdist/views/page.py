"""What every HTML page shares. Pages need no network, and a user's text stays text in them."""

import json
from collections.abc import Sequence
from html import escape
from typing import Any

import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from simdist.files.versions import RELEASE

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, _ = COLOURS

_TEMPLATES = Environment(
    loader=PackageLoader("simdist.views"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["plain"] = lambda figure: json.loads(figure.to_json())


def render(template: str, **values: Any) -> str:
    """A file of `templates/` that extends `page.html`."""
    return _TEMPLATES.get_template(template).render(plotly=get_plotlyjs(), version=RELEASE, **values)


def page(title: str, caption: str, plot: go.Figure, plot_id: str, below: str) -> str:
    """A page of one plot. `below` is HTML; the title and the caption are text."""
    return render("plot.html", title=title, caption=caption, figure=plot, plot_id=plot_id, below=below)


def label(words: str) -> str:
    # Plotly reads a subset of HTML in every label, but knows no entity for quotes.
    return escape(words, quote=False)


def table_rows(rows: Sequence[tuple[str, str]]) -> str:
    return "".join(f"<tr><th>{escape(name)}<td>{escape(words)}" for name, words in rows)
