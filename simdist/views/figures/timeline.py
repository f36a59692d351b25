"""A timeline as a figure: a row for each stream of a few ranks, and one for each of the busiest links."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go

from simdist.engine.ops import MAIN
from simdist.studies.explain.timeline import Event, Levels, Tracks
from simdist.views.page import BLUE, GREEN, ORANGE, PURPLE, SKY, VERMILION, label

MOST_RANKS, MOST_LINKS = 4, 3
SLOTS = 200  # across the figure; what is shorter than one is drawn by the share of it that it fills
_ROW_PIXELS, _ROW_HEIGHT = 24, 0.8
_LINK = "link in use"

_COLOURS = {
    "forward": SKY,
    "backward": BLUE,
    "optimizer": GREEN,
    "gradient sync": VERMILION,
    "model traffic": ORANGE,
    "input": PURPLE,
    "host": "#AAAAAA",
    _LINK: "#555555",
}


class Bar(NamedTuple):
    start_s: float
    end_s: float
    name: str
    height: float = 1.0


def timeline_figure(tracks: Tracks) -> go.Figure:
    rows = _stream_rows(tracks) | _link_rows(tracks)
    unit, scale = ("s", 1.0) if tracks.end_s >= 5 else ("ms", 1e3)
    figure = go.Figure()
    for kind, colour in _COLOURS.items():
        bars = [(row, bar) for row, kinds in enumerate(rows.values()) for bar in kinds.get(kind, ())]
        side = -1 if kind == "forward" else 1  # so that the two passes can share a slot
        if bars:
            figure.add_bar(
                name=kind,
                orientation="h",
                y=[round(row + side * _ROW_HEIGHT * (1 - bar.height) / 2, 3) for row, bar in bars],
                base=[bar.start_s * scale for _, bar in bars],
                x=[(bar.end_s - bar.start_s) * scale for _, bar in bars],
                width=[round(_ROW_HEIGHT * bar.height, 3) for _, bar in bars],
                marker={"color": colour, "line_width": 0},
                hovertext=[label(bar.name) for _, bar in bars],
                hoverinfo="text",
            )
    return figure.update_layout(
        template="plotly_white",
        barmode="overlay",
        height=150 + _ROW_PIXELS * len(rows),
        margin={"t": 60, "b": 50, "r": 20},
        legend={"orientation": "h", "y": 1, "yanchor": "bottom"},
        xaxis={"title": f"time ({unit})", "range": [0, tracks.end_s * scale], "showgrid": True},
        yaxis={
            "tickvals": list(range(len(rows))),
            "ticktext": [f"{label(title)} " for title in rows],
            "range": [len(rows) - 0.5, -0.5],
            "showgrid": False,
            "zeroline": False,
            "automargin": True,
        },
    )


def _stream_rows(tracks: Tracks) -> dict[str, dict[str, list[Bar]]]:
    """By title, and then by kind."""
    every = list(tracks.ranks)
    ranks = {every[index] for index in np.linspace(0, len(every) - 1, MOST_RANKS).round().astype(int)}
    events = (event for event in tracks.events if event.rank in ranks)
    rows: dict[str, dict[str, list[Bar]]] = defaultdict(lambda: defaultdict(list))
    for event in sorted(events, key=lambda e: (e.rank, _stream(e) != MAIN, _stream(e), e.start_s)):
        bars = rows[f"{tracks.ranks[event.rank].title}: {_stream(event)}"][_kind(event)]
        is_same_pass = bars and event.kind == "kernel" and bars[-1].name == event.name
        start_s = (
            bars.pop().start_s
            if is_same_pass and event.start_s - bars[-1].end_s < tracks.end_s / SLOTS
            else event.start_s
        )
        bars.append(Bar(start_s, event.end_s, event.name))
    return {
        title: {kind: _visible(bars, tracks.end_s) for kind, bars in kinds.items()}
        for title, kinds in rows.items()
    }


def _stream(event: Event) -> str:
    """Streams to different servers share a row, and so do the two directions of a pipeline."""
    if event.kind in ("kernel", "host"):
        return MAIN
    if event.stream == MAIN:
        return event.cause.replace("_", " ")
    return re.sub(r" (to|from|on) (all )?server.*| (forward|backward)$", "", event.stream)


def _kind(event: Event) -> str:
    if event.cause == "compute":
        return "forward" if event.name.startswith("forward") else "backward"
    return event.cause.replace("_", " ")


def _link_rows(tracks: Tracks) -> dict[str, dict[str, list[Bar]]]:
    busiest: dict[str, Levels] = {}
    for (name, _), levels in tracks.links.items():
        busiest.setdefault(name, levels)
    return {
        name: {
            _LINK: list(
                _in_slots(
                    (Bar(a, b, name, level) for (a, level), (b, _) in itertools.pairwise(levels)),
                    tracks.end_s,
                )
            )
        }
        for name, levels in list(busiest.items())[:MOST_LINKS]
    }


def _visible(bars: list[Bar], end_s: float) -> list[Bar]:
    """A sliver drawn a pixel wide would look many times as long as it is."""
    long = [bar for bar in bars if bar.end_s - bar.start_s >= end_s / SLOTS]
    return [*long, *_in_slots((bar for bar in bars if bar.end_s - bar.start_s < end_s / SLOTS), end_s)]


def _in_slots(bars: Iterable[Bar], end_s: float) -> Iterator[Bar]:
    slot_s, filled = end_s / SLOTS, defaultdict[int, float](float)
    for bar in bars:
        for slot in range(int(bar.start_s / slot_s), int(bar.end_s / slot_s) + 1):
            filled[slot] += bar.height * (min(bar.end_s / slot_s, slot + 1) - max(bar.start_s / slot_s, slot))
    for slot, share in filled.items():
        if share >= 0.005:
            yield Bar(slot * slot_s, (slot + 1) * slot_s, f"{min(share, 1):.0%} of the time", min(share, 1.0))
