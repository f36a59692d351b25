"""A timeline as a figure: a row for each stream of a few ranks, and one for each of the busiest links."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go

from simdist.engine.ops import MAIN
from simdist.formatting import spaced
from simdist.studies.explain.timeline import Event, Levels, Tracks
from simdist.views.page import BLUE, CAUSE_COLOURS, DARK_GREY, SKY, bars, label, row_axis, styled

_MOST_RANKS, _MOST_LINKS = 4, 3
_SLOTS = 200  # across the figure; what is shorter than one is drawn by the share of it that it fills
_ROW_PIXELS, _ROW_HEIGHT = 24, 0.8
_LINK = "link in use"

_COLOURS = {
    "forward": SKY,
    "backward": BLUE,
    **{spaced(c): CAUSE_COLOURS[c] for c in ("optimizer", "gradient_sync", "model_traffic", "input", "host")},
    _LINK: DARK_GREY,
}


class _Bar(NamedTuple):
    start_s: float
    end_s: float
    name: str
    height: float = 1.0


def timeline_figure(tracks: Tracks) -> go.Figure:
    """Bars against time, coloured by the kind of work. A low bar is busy for only part of its length."""
    rows = _stream_rows(tracks) | _link_rows(tracks)
    unit, scale = ("s", 1.0) if tracks.end_s >= 5 else ("ms", 1e3)
    figure = go.Figure()
    for kind in _COLOURS:
        if spans := [(row, span) for row, kinds in enumerate(rows.values()) for span in kinds.get(kind, ())]:
            figure.add_trace(_series(kind, spans, scale))
    xaxis = {"title": f"time ({unit})", "range": [0, tracks.end_s * scale], "showgrid": True}
    return styled(figure, 150 + _ROW_PIXELS * len(rows), barmode="overlay", xaxis=xaxis, yaxis=row_axis(rows))


def _series(kind: str, spans: list[tuple[int, _Bar]], scale: float) -> go.Bar:
    side = -1 if kind == "forward" else 1  # so that the two passes can share a slot
    return bars(
        kind,
        _COLOURS[kind],
        y=[round(row + side * _ROW_HEIGHT * (1 - span.height) / 2, 3) for row, span in spans],
        base=[span.start_s * scale for _, span in spans],
        x=[(span.end_s - span.start_s) * scale for _, span in spans],
        width=[round(_ROW_HEIGHT * span.height, 3) for _, span in spans],
        hovertext=[label(span.name) for _, span in spans],
    )


def _stream_rows(tracks: Tracks) -> dict[str, dict[str, list[_Bar]]]:
    """By title, and then by kind."""
    every = list(tracks.ranks)
    ranks = {every[index] for index in np.linspace(0, len(every) - 1, _MOST_RANKS).round().astype(int)}
    events = (event for event in tracks.events if event.rank in ranks)
    rows: dict[str, dict[str, list[_Bar]]] = defaultdict(lambda: defaultdict(list))
    for event in sorted(events, key=lambda e: (e.rank, _stream(e) != MAIN, _stream(e), e.start_s)):
        spans = rows[f"{tracks.ranks[event.rank].title}: {_stream(event)}"][_kind(event)]
        is_same_pass = spans and event.kind == "kernel" and spans[-1].name == event.name
        continues = is_same_pass and event.start_s - spans[-1].end_s < tracks.end_s / _SLOTS
        start_s = spans.pop().start_s if continues else event.start_s
        spans.append(_Bar(start_s, event.end_s, event.name))
    return {
        title: {kind: _visible(spans, tracks.end_s) for kind, spans in kinds.items()}
        for title, kinds in rows.items()
    }


def _stream(event: Event) -> str:
    """Streams to different servers share a row, and so do the two directions of a pipeline."""
    if event.kind in ("kernel", "host"):
        return MAIN
    if event.stream == MAIN:
        return spaced(event.cause)
    return re.sub(r" (to|from|on) (all )?server.*| (forward|backward)$", "", event.stream)


def _kind(event: Event) -> str:
    if event.cause == "compute":
        return "forward" if event.name.startswith("forward") else "backward"
    return spaced(event.cause)


def _link_rows(tracks: Tracks) -> dict[str, dict[str, list[_Bar]]]:
    busiest: dict[str, Levels] = {}
    for (name, _), levels in tracks.links.items():
        busiest.setdefault(name, levels)
    rows = {}
    for name, levels in list(busiest.items())[:_MOST_LINKS]:
        spans = (_Bar(since, until, name, level) for (since, level), (until, _) in itertools.pairwise(levels))
        rows[name] = {_LINK: list(_in_slots(spans, tracks.end_s))}
    return rows


def _visible(spans: list[_Bar], end_s: float) -> list[_Bar]:
    """A sliver drawn a pixel wide would look many times as long as it is."""
    long = [span for span in spans if span.end_s - span.start_s >= end_s / _SLOTS]
    return [*long, *_in_slots((span for span in spans if span.end_s - span.start_s < end_s / _SLOTS), end_s)]


def _in_slots(spans: Iterable[_Bar], end_s: float) -> Iterator[_Bar]:
    slot_s, filled = end_s / _SLOTS, defaultdict[int, float](float)
    for span in spans:
        for slot in range(int(span.start_s / slot_s), int(span.end_s / slot_s) + 1):
            filled[slot] += span.height * (
                min(span.end_s / slot_s, slot + 1) - max(span.start_s / slot_s, slot)
            )
    for slot, share in filled.items():
        if share >= 0.005:
            yield _Bar(
                slot * slot_s, (slot + 1) * slot_s, f"{min(share, 1):.0%} of the time", min(share, 1.0)
            )
