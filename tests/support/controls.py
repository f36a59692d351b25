"""Moves a notebook's controls. It runs in the notebook's kernel, as a last cell."""

import ipywidgets
import plotly.graph_objects as go


def within(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from within(child)


def move_controls(results):
    """Takes each control through its other values and back, and returns how many moves that was.

    An error in an observer is raised here. One that a widget swallows leaves the figure as it was.
    """
    moves = 0
    for result in results:
        parts = list(within(result)) if isinstance(result, ipywidgets.Widget) else []
        figures = [part for part in parts if isinstance(part, go.FigureWidget)]
        for control in filter(_is_control, parts):
            first = control.value
            for value in [*(option for option in control.options if option != first), first]:
                before = _points(figures)
                control.value = value
                assert _points(figures), f"{control.description}: {value} drew nothing"
                assert _points(figures) != before, f"{control.description}: {value} left the figure as it was"
                moves += 1
    return moves


def _is_control(widget):
    is_text = isinstance(widget, ipywidgets.HTML | ipywidgets.Label)
    return isinstance(widget, ipywidgets.ValueWidget) and not is_text


def _points(figures):
    return [(list(trace.x), list(trace.y)) for figure in figures for trace in figure.data]
