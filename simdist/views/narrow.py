"""A figure laid out again for a phone: one column, its legend beneath, and no text wider than the screen."""

import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import plotly.graph_objects as go

_LETTERS = 34  # across a phone's plot, with room for a legend's symbol
_PLOT_WIDTH, _PANEL_HEIGHT, _ROW_HEIGHT = 280, 260, 44
_LINE_HEIGHT, _LABEL_HEIGHT, _LETTER_WIDTH = 16, 13, 8
_AXIS_HEIGHT = 36  # of the ticks, and the space round the title
_WIDE_MARGINS = 100  # above and below the plot of a wide figure
_WORD = re.compile(rf"(?:<[^>]*>|&\w+;|[^ ]){{1,{_LETTERS}}}")  # no tag or entity is split


class _Box(NamedTuple):
    x: float  # of its middle, in pixels
    y: float
    width: float
    height: float

    def meets(self, other: "_Box") -> bool:
        across, up = 2 * abs(self.x - other.x), 2 * abs(self.y - other.y)
        return across < self.width + other.width and up < self.height + other.height


def on_a_phone(changes: dict[str, Any]) -> dict[str, Any]:
    """A figure's `meta`, for what only it can know: changes to its layout, by plotly's dotted paths."""
    return {"narrow": changes}


def narrowed(wide: go.Figure) -> go.Figure:
    """A copy with the same data, for a screen from 360 px wide."""
    figure = go.Figure(wide)
    layout = figure.layout
    for path, value in (layout.meta or {}).get("narrow", {}).items():
        layout[path] = value
    for note in layout.annotations:
        note.update(text=_wrapped(note.text), font_size=12, align=note.xanchor)
    panels = list(figure.select_xaxes())
    for axis in panels:
        axis.title.update(text=_wrapped(axis.title.text or ""), font_size=12, standoff=6)
        _thin_ticks(axis)
    figure.update_yaxes(title_font_size=12, title_standoff=4, automargin=True)
    under_axis = _AXIS_HEIGHT + max(_height(axis.title.text) for axis in panels)
    top = 10 + max((_height(note.text) for note in layout.annotations), default=0)
    if len(panels) > 1:
        height = _stack_panels(figure, gap=under_axis + top)
    elif layout.yaxis.ticktext and all(trace.type == "bar" for trace in figure.data):
        height = _title_rows_above(figure)
    else:
        height = max((layout.height or 0) - _WIDE_MARGINS, _PANEL_HEIGHT)
        _place_labels(figure, height)
    bottom = under_axis + _lower_legend(figure, -under_axis / height)
    margin = {"l": 12, "r": 18, "t": top, "b": bottom}
    return figure.update_layout(height=top + height + bottom, margin=margin)


def _title_rows_above(figure: go.Figure) -> int:
    """Beside their bars, the titles would take half the width. Returns the height of the rows."""
    titles = figure.layout.yaxis.ticktext
    for trace in figure.data:
        trace.update(y=[place + round(place) for place in trace.y], width=trace.width or 1)
    for row, title in enumerate(titles):
        place = {"x": 0, "xref": "paper", "xanchor": "left", "y": 2 * row - 0.45, "yanchor": "bottom"}
        figure.add_annotation(**place, text=title, font_size=11, showarrow=False, borderpad=0)
    figure.update_yaxes(visible=False, range=[2 * len(titles) - 1.3, -1.4])
    figure.update_layout(uniformtext={"minsize": 11, "mode": "hide"})
    return _ROW_HEIGHT * len(titles)


def _stack_panels(figure: go.Figure, gap: int) -> int:
    """Each subplot under the last, with its title and both its axes. Returns the height of them all."""
    xaxes, yaxes = (sorted(axes, key=_number) for axes in (figure.select_xaxes(), figure.select_yaxes()))
    filled = max(int((trace.xaxis or "x")[1:] or 1) for trace in figure.data)
    height = filled * (_PANEL_HEIGHT + gap) - gap
    for index, (x, y) in enumerate(zip(xaxes, yaxes, strict=True)):
        if index >= filled:  # the rest of a grid's last row
            figure.layout[x.plotly_name] = figure.layout[y.plotly_name] = None
            continue
        top = height - index * (_PANEL_HEIGHT + gap)
        figure.layout.annotations[index].update(x=0.5, y=top / height)
        x.update(domain=[0, 1], title_text=x.title.text or xaxes[-1].title.text, showticklabels=True)
        y.update(domain=[(top - _PANEL_HEIGHT) / height, top / height], showticklabels=True)
        y.title.text = y.title.text or yaxes[0].title.text
    return height


def _number(axis: go.layout.XAxis | go.layout.YAxis) -> int:
    return int(axis.plotly_name[len("xaxis") :] or 1)


def _lower_legend(figure: go.Figure, top: float) -> int:
    """One entry on a line, so that its height is known and it never scrolls. Returns that height."""
    entries = [trace for trace in figure.data if trace.name and trace.showlegend is not False]
    for trace in entries:
        trace.name = _wrapped(trace.name)
    names = filter(None, [figure.layout.legend.title.text, *(trace.name for trace in entries)])
    height = sum(_height(name) + 3 for name in names) + 12
    place = {"x": 0, "xanchor": "left", "y": top, "yref": "paper", "yanchor": "top"}
    figure.layout.legend.update(**place, orientation="v", tracegroupgap=0, maxheight=2 * height)
    return height


def _thin_ticks(axis: go.layout.XAxis) -> None:
    """Keeps as many of a logarithmic axis's own ticks as have room to stand upright."""
    if axis.type != "log" or not axis.ticktext:
        return
    ends = axis.range or (math.log10(min(axis.tickvals)), math.log10(max(axis.tickvals)))
    kept, free_from = {}, -math.inf
    for value, words in sorted(zip(axis.tickvals, axis.ticktext, strict=True)):
        place, half = _PLOT_WIDTH * _share(value, *ends), _LETTER_WIDTH * (len(words) + 1) / 2
        if place >= 0 and place - half >= free_from:
            kept[value], free_from = words, place + half
    axis.update(tickvals=list(kept), ticktext=list(kept.values()), tickangle=0)


def _place_labels(figure: go.Figure, height: int) -> None:
    """Moves each point's label to a free side of it, or drops it. The axes must be logarithmic.

    The last series is the rings, if there are any, and the points nearest to them choose first.
    """
    labelled = [trace for trace in figure.data if trace.type == "scatter" and trace.text]
    if not labelled:
        return
    across, up = figure.layout.xaxis.range, figure.layout.yaxis.range

    def dot(trace: go.Scatter, index: int) -> _Box:
        x, y = _PLOT_WIDTH * _share(trace.x[index], *across), height * _share(trace.y[index], *up)
        return _Box(x, y, trace.marker.size, trace.marker.size)

    rings = [dot(figure.data[-1], index) for index in range(len(figure.data[-1].x))]
    points = [(trace, index, dot(trace, index)) for trace in labelled for index in range(len(trace.text))]
    taken = [*rings, *(box for _, _, box in points)]
    labels = {id(trace): [("", "top center")] * len(trace.text) for trace in labelled}
    for trace, index, at in sorted(points, key=lambda point: math.dist(point[2][:2], rings[0][:2])):
        for words, side, box in _sides(trace.text[index], at):
            if not any(map(box.meets, taken)):
                labels[id(trace)][index] = words, side
                taken.append(box)
                break
    for trace in labelled:
        trace.text, trace.textposition = zip(*labels[id(trace)], strict=True)


def _sides(words: str, dot: _Box) -> Iterator[tuple[str, str, _Box]]:
    """Where a label could stand. The last two clear a ring: by the space that ends it, or a blank line."""
    width = _LETTER_WIDTH * len(words.strip())
    yield words.strip(), "top center", _Box(dot.x, dot.y + _LABEL_HEIGHT, width, _LABEL_HEIGHT)
    yield words.strip(), "bottom center", _Box(dot.x, dot.y - _LABEL_HEIGHT, width, _LABEL_HEIGHT)
    yield words, "middle left", _Box(dot.x - _LINE_HEIGHT - width / 2, dot.y, width, _LABEL_HEIGHT)
    raised = _Box(dot.x, dot.y + 2 * _LABEL_HEIGHT, width, _LABEL_HEIGHT)
    yield f"{words.strip()}<br>\N{NO-BREAK SPACE}", "top center", raised


def _share(value: float, low: float, high: float) -> float:
    """How far along a logarithmic axis a value lies. The ends are logarithms, as plotly has them."""
    return (math.log10(value) - low) / (high - low or 1)


def _wrapped(markup: str) -> str:
    lines = (" ".join(_WORD.findall(line)) for line in markup.split("<br>"))
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return "<br>".join(part for line in lines for part in textwrap.wrap(line, _LETTERS, **options))


def _height(markup: str | None) -> int:
    return _LINE_HEIGHT * (markup.count("<br>") + 1) if markup else 0
