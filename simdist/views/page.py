"""What every figure and HTML page shares. Pages need no network, and a user's text stays text in them."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from simdist.files.versions import RELEASE
from simdist.views.narrow import narrowed

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, _ = COLOURS
GREY, DARK_GREY = "#AAAAAA", "#555555"
CAUSE_COLOURS = {
    "compute": BLUE,
    "optimizer": GREEN,
    "host": GREY,
    "input": PURPLE,
    "gradient_sync": VERMILION,
    "model_traffic": ORANGE,
    "bubble": SKY,
    "straggler": DARK_GREY,
    "unexplained": "#F0E442",
}

_TEMPLATES = Environment(
    loader=PackageLoader("simdist.views"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["narrowed"] = narrowed
_TEMPLATES.filters["plain"] = lambda figure: json.loads(figure.to_json())


def render(template: str, **values: Any) -> str:
    """A file of `templates/` that extends `page.html`, filled in, with plotly's script inside it."""
    return _TEMPLATES.get_template(template).render(plotly=get_plotlyjs(), version=RELEASE, **values)


def page(title: str, caption: str, plot: go.Figure, plot_id: str, below: str) -> str:
    """A page of one plot. `below` is HTML; the title and the caption are text."""
    return render("plot.html", title=title, caption=caption, figure=plot, plot_id=plot_id, below=below)


def table_rows(rows: Sequence[tuple[str, str]]) -> str:
    """The rows of an HTML table, from pairs of a heading and its words."""
    return "".join(f"<tr><th>{escape(name)}<td>{escape(words)}" for name, words in rows)


def styled(figure: go.Figure, height: int, **layout: Any) -> go.Figure:
    """In the common style, with a legend in a row above and no upload button. `layout` overrides that."""
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom"}
    figure.update_layout(
        template="plotly_white", height=height, margin={"t": 60, "b": 50, "r": 20}, legend=legend
    )
    # In the layout, and not in a renderer's configuration, this goes wherever the figure is shown.
    figure.update_layout(modebar_remove=["sendChartToCloud"])
    return figure.update_layout(**layout)


def row_axis(titles: Iterable[str]) -> dict[str, Any]:
    """The vertical axis of horizontal bars: a title beside each row, from row 0 at the top."""
    ticks = [f"{label(title)} " for title in titles]
    return {
        "tickvals": list(range(len(ticks))),
        "ticktext": ticks,
        "range": [len(ticks) - 0.5, -0.5],
        "showgrid": False,
        "zeroline": False,
        "automargin": True,
    }


def bars(name: str, colour: str, **values: Any) -> go.Bar:
    """A series of horizontal bars without outlines, which show only their `hovertext` under the pointer."""
    return go.Bar(
        name=name, orientation="h", marker={"color": colour, "line_width": 0}, hoverinfo="text", **values
    )


def label(words: str) -> str:
    """Text for a figure, in which plotly would otherwise read a subset of HTML."""
    return escape(words, quote=False)  # plotly knows no entity for quotes
