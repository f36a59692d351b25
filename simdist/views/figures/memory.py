"""The fullest GPU's memory by part: as one bar at its peak, and as areas over the step."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray

from simdist.job.job import Job
from simdist.job.memory import MemoryTimeline, MemoryUse
from simdist.job.pipeline_schedules import StagePosition
from simdist.job.resolve import resolve
from simdist.models.footprint import PARTS
from simdist.prediction.predict import Prediction
from simdist.views.figures.breakdown import STACKED
from simdist.views.narrow import on_a_phone
from simdist.views.page import BLUE, DARK_GREY, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION, bars, styled
from simdist.views.prediction import memory

_GIB = 2**30
_PARTS = {  # from the bottom up: what lasts comes first, so that its bands are flat
    "weights": ("weights", BLUE),
    "optimizer": ("optimizer", GREEN),
    "gradients": ("gradients", VERMILION),
    "gathered": ("layers in transit", ORANGE),
    "activations": ("activations", SKY),
    "logits": ("logits", PURPLE),
    "overhead": ("allocator and runtime", GREY),
}
_PHASES = {"weights": "weights' gradients"}  # the other passes are called by their kind
_CAPTURED_PHASES = {"recompute": "backward", "update": "optimizer"}
_CAPACITY_LINE = {"color": "#222", "dash": "dash", "width": 1.5}

_UPDATE_WIDTH = 0.12  # of all the passes together
_LETTERS_ACROSS, _LETTERS_ON_A_PHONE = 85, 36  # that the axis has room for
_MOST_SLOTS = 600  # across the figure; each keeps only its highest point and its lowest
_MOST_HEADROOM = 4  # a card of more times the job's need is left off the scale


class _Phase(NamedTuple):
    name: str
    start: float
    end: float


class _Profile(NamedTuple):
    """A step along an axis on which each pass is 1 wide."""

    places: NDArray[np.float64]
    live_bytes: NDArray[np.float64]  # a row for each place, and a column for each of `PARTS`
    phases: list[_Phase]
    micro_batches: int  # of those that appear


def memory_figure(prediction: Prediction) -> go.Figure:
    """One bar of the fullest GPU's memory at its peak, in GiB, with a line at its capacity."""
    needed, capacity = prediction.memory_needed_bytes, prediction.memory_capacity_bytes
    sizes = prediction.memory_by_part | {"overhead": needed - prediction.memory_bytes}
    figure = go.Figure([_bar(*_PARTS[part], sizes[part]) for part in _PARTS if sizes.get(part, 0) > 0])
    figure.add_vline(capacity / _GIB, line=_CAPACITY_LINE)
    figure.add_annotation(
        text=f" the GPU holds {memory(capacity)} ",
        x=capacity / _GIB,
        xanchor="right" if capacity > needed / 2 else "left",
        y=1,
        yref="paper",
        yanchor="top",
        showarrow=False,
    )
    xaxis = {"title": "GiB on the fullest GPU", "range": [0, 1.03 * max(needed, capacity) / _GIB]}
    yaxis = {"visible": False, "range": [-0.55, 1]}
    return styled(figure, 200, **STACKED, margin={"t": 55, "l": 20}, legend_y=1.05, xaxis=xaxis, yaxis=yaxis)


def memory_timeline_figure(prediction: Prediction) -> go.Figure:
    """Stacked areas of the fullest GPU's memory in program order, in GiB. The highest is `memory_bytes`.

    It reads the prediction's scenario again, with the files that it names, and simulates nothing.
    """
    job = resolve(prediction.scenario).job
    stage = MemoryUse.of(job).stage
    profile = _thinned(_profile(job, stage))
    needed, capacity = prediction.memory_needed_bytes, prediction.memory_capacity_bytes
    top = max(needed, capacity) if capacity <= _MOST_HEADROOM * needed else needed
    holds = f"the GPU holds {memory(capacity)}" + " (off the scale)" * (capacity > top)
    figure = go.Figure(_areas(profile, prediction))
    with_overhead = f"with allocator and runtime, {memory(needed)}"
    figure.add_trace(_level(profile, with_overhead, needed, {"color": DARK_GREY, "dash": "dot", "width": 1}))
    figure.add_trace(_level(profile, holds, capacity, _CAPACITY_LINE))
    _mark_peak(figure, profile, prediction, 1.08 * top / _GIB)
    where = f"stage {stage + 1} of {job.layout.pipeline}" if job.layout.pipeline > 1 else "the fullest GPU"
    narrow_axis = _phase_axis(profile, job.layout.micro_batches, _LETTERS_ON_A_PHONE)
    return styled(
        figure,
        420,
        xaxis=_phase_axis(profile, job.layout.micro_batches, _LETTERS_ACROSS),
        yaxis={"title": f"GiB on {where}", "range": [0, 1.13 * top / _GIB]},
        shapes=[_shading(phase) for phase in profile.phases[1::2]],
        legend={"orientation": "v", "yanchor": "top", "traceorder": "reversed", "title": "at the peak"},
        hovermode="x unified",
        margin_t=40,
        meta=on_a_phone({"xaxis": narrow_axis, "annotations[0].text": _peak_in_words(prediction)}),
    )


def _bar(name: str, colour: str, size_bytes: float) -> go.Bar:
    words = f"{name}, {memory(size_bytes)}"
    return bars(words, colour, y=[0], x=[size_bytes / _GIB], hovertext=words)


def _profile(job: Job, stage: int) -> _Profile:
    """Each stretch gives its peak and its end. Within a pass, a layer is as wide as its share of the time."""
    timeline = MemoryTimeline(job)
    stretches, position = timeline.stretches(stage), timeline.position(stage)
    nets = np.array([[one.footprint.net.get(part, 0.0) for part in PARTS] for one in stretches])
    rises = np.array([[one.footprint.peak.get(part, 0.0) for part in PARTS] for one in stretches])
    ends = nets.cumsum(axis=0)
    peaks = ends - nets + rises

    kinds, passes_s = zip(*_passes(job, position), strict=True)
    lengths_s = np.array([one.seconds for one in stretches[:-1]])
    times_s = np.column_stack([lengths_s.cumsum() - lengths_s / 2, lengths_s.cumsum()]).ravel()
    places = np.interp(times_s, np.cumsum([0.0, *passes_s]), range(len(kinds) + 1))
    live = np.stack([peaks[:-1], ends[:-1]], axis=1).reshape(-1, len(PARTS))

    # The update is one stretch, whose temporaries last about as long as it does.
    update = _Phase("optimizer", len(kinds), len(kinds) * (1 + _UPDATE_WIDTH * (not job.replay)))
    return _Profile(
        np.append(np.maximum.accumulate(places), [update.start, update.end]),
        np.vstack([live, peaks[-1], peaks[-1]]),
        [*_phases(kinds), update],
        position.micro_batches,
    )


def _passes(job: Job, position: StagePosition) -> Iterator[tuple[str, float]]:
    """Each one's kind and seconds. Those of a captured step are its runs of segments in one phase."""
    if job.replay:
        for name, layers in groupby(job.layers, lambda one: one.layer.name):
            yield _CAPTURED_PHASES.get(name, name), sum(layer.seconds for layer in layers)
        return
    for kind, chunk, _ in job.layout.schedule.order(position):
        yield kind, sum(getattr(layer, kind).seconds for layer in job.chunks[chunk])


def _phases(kinds: Sequence[str]) -> list[_Phase]:
    """Like passes in a row make one."""
    phases, start = [], 0
    for kind, alike in groupby(kinds):
        end = start + len(list(alike))
        phases.append(_Phase(_PHASES.get(kind, kind), start, end))
        start = end
    return phases


def _thinned(profile: _Profile) -> _Profile:
    totals = profile.live_bytes.sum(axis=1)
    if len(totals) <= 2 * _MOST_SLOTS:
        return profile
    slots = np.array_split(np.arange(len(totals)), _MOST_SLOTS)
    extremes = {int(slot[pick(totals[slot])]) for slot in slots for pick in (np.argmax, np.argmin)}
    kept = sorted(extremes | {0, len(totals) - 2, len(totals) - 1})
    return profile._replace(places=profile.places[kept], live_bytes=profile.live_bytes[kept])


def _areas(profile: _Profile, prediction: Prediction) -> list[go.Scatter]:
    by_part: dict[str, NDArray[np.float64]] = dict(zip(PARTS, profile.live_bytes.T, strict=True))
    return [
        go.Scatter(
            name=f"{name}, {memory(prediction.memory_by_part[part])}",
            x=profile.places.tolist(),
            y=(by_part[part] / _GIB).tolist(),
            stackgroup="live",
            mode="lines",
            line={"width": 0, "color": colour},
            fillcolor=colour,
            hovertemplate=f"{name}: %{{y:.2f}} GiB<extra></extra>",
        )
        for part, (name, colour) in _PARTS.items()
        if part in by_part and np.abs(by_part[part]).max() >= 1
    ]


def _level(profile: _Profile, name: str, size_bytes: float, line: dict[str, object]) -> go.Scatter:
    across = [0, profile.phases[-1].end]
    return go.Scatter(
        name=name, x=across, y=[size_bytes / _GIB] * 2, mode="lines", line=line, hoverinfo="skip"
    )


def _mark_peak(figure: go.Figure, profile: _Profile, prediction: Prediction, label_gib: float) -> None:
    """The label stands above every line, and reaches towards the middle."""
    totals = profile.live_bytes.sum(axis=1)
    at = int(np.argmax(totals > totals.max() - 1))  # of peaks that only rounding parts, the first
    place = float(profile.places[at])
    is_late = place > profile.phases[-1].end / 2
    figure.add_annotation(
        text=f"{_peak_in_words(prediction)}, in {prediction.memory_peak}",
        x=place,
        y=totals[at] / _GIB,
        ax=0,
        ay=label_gib,
        ayref="y",
        xanchor="right" if is_late else "left",
        arrowhead=2,
        arrowwidth=1,
    )


def _peak_in_words(prediction: Prediction) -> str:
    return f"<b>peak: {memory(prediction.memory_bytes)}</b>"


def _phase_axis(profile: _Profile, micro_batches: int, letters_across: int) -> dict[str, object]:
    """A narrow phase is labelled with its initial, and a sliver not at all."""
    width, phases = profile.phases[-1].end, profile.phases

    def name(phase: _Phase) -> str:
        share = (phase.end - phase.start) / width
        letters = share * letters_across
        return phase.name if letters >= len(phase.name) else phase.name[0].upper() * (letters >= 1.25)

    title = "one step in program order, not to scale in time"
    if profile.micro_batches < micro_batches:
        title += f"; {profile.micro_batches:,} of its {micro_batches:,} micro-batches"
    if initials := dict.fromkeys(f"{name(one)}: {one.name}" for one in phases if len(name(one)) == 1):
        title += f"<br><sup>{', '.join(initials)}</sup>"
    return {
        "title": title,
        "range": [0, width],
        "tickvals": [(phase.start + phase.end) / 2 for phase in phases],
        "ticktext": list(map(name, phases)),
        "tickangle": 0,
        "showgrid": False,
        "unifiedhovertitle": {"text": "allocated"},
    }


def _shading(phase: _Phase) -> dict[str, object]:
    across = {"x0": phase.start, "x1": phase.end, "y0": 0, "y1": 1, "yref": "paper"}
    return {"type": "rect", "fillcolor": "rgba(0,0,0,0.06)", "line_width": 0, "layer": "below", **across}
