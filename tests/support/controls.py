"""Finds and moves a notebook's sliders. It runs in the notebook's kernel too, as a last cell."""

import ipywidgets
import plotly.graph_objects as go


def parts_of(widget, kind):
    if isinstance(widget, kind):
        return [widget]
    return [part for child in getattr(widget, "children", ()) for part in parts_of(child, kind)]


def move_controls(results):
    """Takes each control through its other values and back, and returns how many moves that was.

    An error in an observer is raised here. One that a widget swallows leaves the figure as it was.
    """
    moves = 0
    for result in results:
        figures = parts_of(result, go.FigureWidget)
        for control in parts_of(result, ipywidgets.SelectionSlider):
            first = control.value
            for value in [*(option for option in control.options if option != first), first]:
                before = _points(figures)
                control.value = value
                assert _points(figures), f"{value} drew nothing"
                assert _points(figures) != before, f"{value} left the figure as it was"
                moves += 1
    return moves


def _points(figures):
    return [(list(trace.x), list(trace.y)) for figure in figures for trace in figure.data]
