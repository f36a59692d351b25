"""What every HTML page shares. Pages need no network, and a user's text stays text in them."""

from collections.abc import Sequence
from html import escape

import plotly.graph_objects as go

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }}
h1 {{ font-size: 1.4rem; margin: 0 }}
th {{ text-align: left; vertical-align: top; padding-right: 1rem; white-space: nowrap }}
small, .notes {{ color: #555; font-size: 13px }}
table {{ margin: 1rem 0 }}
</style>
<h1>{title}</h1>
<small>{caption}</small>
{plot}
{below}
</html>
"""


def page(title: str, caption: str, plot: go.Figure, plot_id: str, below: str) -> str:
    """`below` is HTML; the title and the caption are text."""
    drawn = plot.to_html(
        full_html=False, include_plotlyjs=True, div_id=plot_id, config={"displaylogo": False}
    )
    return _PAGE.format(title=escape(title), caption=escape(caption), plot=drawn, below=below)


def label(words: str) -> str:
    # Plotly reads a subset of HTML in every label, but knows no entity for quotes.
    return escape(words, quote=False)


def table_rows(rows: Sequence[tuple[str, str]]) -> str:
    return "".join(f"<tr><th>{escape(name)}<td>{escape(words)}" for name, words in rows)
