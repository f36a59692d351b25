"""Cuts a model into a pipeline's chunks."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from simdist.engine.ops import Floats
from simdist.errors import Problem, ScenarioError
from simdist.formatting import Aside
from simdist.job.job import Job, TimedLayer
from simdist.job.memory import MemoryTimeline
from simdist.job.notes import Notes
from simdist.job.pipeline_schedules import in_flight_by_chunk, most_in_flight
from simdist.job.resident import held_by, resident
from simdist.scenario import limits

_CELLS_AT_ONCE = 2**17  # of the table of chunks, which would be quadratic in the layers as a whole
_EXPOSED_SHARES = (1.0, 0.25, 2.0)
_MOST_RECUTS = 8
_SLOWEST_RECUT = 3  # times an even deal's slowest chunk


class Budgets(NamedTuple):
    """Chunk c may hold layers i to j only if `before[c, j] - before[c, i]` is at most `most[c]`."""

    before: Floats
    most: Floats


def staged(
    job: Job,
    weighed: Sequence[TimedLayer],
    recomputed: Mapping[TimedLayer, TimedLayer],
    recompute_layers: int,
    notes: Notes,
) -> Job:
    """`job`, whose layers are all one chunk so far, with those dealt to its stages.

    Like blocks are dealt evenly where they divide, as frameworks deal them. Otherwise the chunks are balanced
    by the times of `weighed`, among the cuts that fit in memory if there are any. In each stage, the first
    `recompute_layers` that are in `recomputed` are replaced. Raises `ScenarioError` with too few layers.
    """
    layers, chunks = job.layers, job.layout.chunks
    if chunks > len(layers):
        cause = f"the model's {len(layers)} layers cannot fill {chunks} (virtual) stages"
        raise ScenarioError(Problem("parallel.pipeline", cause))

    def cut_at(cuts: list[int]) -> Job:
        left = [recompute_layers] * job.layout.pipeline
        pieces = [list(layers[start:end]) for start, end in itertools.pairwise([0, *cuts, len(layers)])]
        for chunk, piece in enumerate(pieces if recomputed else ()):
            stage = job.layout.stage_of(chunk)
            for index in [index for index, layer in enumerate(piece) if layer in recomputed][: left[stage]]:
                piece[index], left[stage] = recomputed[piece[index]], left[stage] - 1
        done = recompute_layers * job.layout.pipeline - sum(left)
        share = done / sum(layer in recomputed for layer in layers) if done else job.recomputed_share
        return replace(job, chunks=tuple(map(tuple, pieces)), recomputed_share=share)

    if chunks == 1 or ((blocks := like_blocks(layers)) and blocks % chunks == 0):
        return cut_at([1 + like_blocks(layers) // chunks * chunk for chunk in range(1, chunks)])
    send_s = np.array([layer.layer.output_bytes for layer in layers[:-1]]) * _seconds_per_sent_byte(job)
    work_s = np.array([layer.seconds for layer in weighed])
    return _fitting(job, partial(_best_cuts, job, work_s, send_s), cut_at, notes)


def _best_cuts(job: Job, work_s: Floats, send_s: Floats, budgets: Budgets | None) -> list[int]:
    """How much of a send is exposed depends on the cut, so cuts for several shares of it are compared."""
    layout, extra_s = job.layout, send_s - send_s.min()
    if not (job.overlap_sends and extra_s.any()):
        return balance(work_s, extra_s, layout.chunks, budgets)
    in_flight = most_in_flight(layout.schedule, layout.schedule.shortened(layout.position(0)))

    def step_s(cuts: list[int]) -> float:
        chunks_s, sends_s = np.add.reduceat(work_s, [0, *cuts]), send_s[np.array(cuts) - 1]
        round_trip_s = work_s.sum() + 2 * sends_s.sum()
        period_s = max(chunks_s.max(), sends_s.max(), round_trip_s / in_flight) * layout.virtual_stages
        return float(round_trip_s + (layout.micro_batches - 1) * period_s)

    candidates = (balance(work_s, share * extra_s, layout.chunks, budgets) for share in _EXPOSED_SHARES)
    return min(filter(None, candidates), key=step_s, default=[])


def _fitting(
    job: Job,
    best_cuts: Callable[[Budgets | None], list[int]],
    cut_at: Callable[[list[int]], Job],
    notes: Notes,
) -> Job:
    """The best cut; or if a stage overflows, the best in which its chunks weigh that much less, and so on."""
    cuts = best_cuts(None)
    fastest = current = cut_at(cuts)
    layout, budgets, timeline = job.layout, None, MemoryTimeline(fastest)
    for _ in range(_MOST_RECUTS):
        timeline = timeline.recut(current)
        excess = [timeline.needed_bytes(stage) - job.gpu.memory_bytes for stage in range(layout.pipeline)]
        if max(excess) <= 0:
            if current is not fastest:
                notes.warn(Aside("The pipeline's fastest split runs out of memory, so a slower one is used."))
            return current
        budgets = budgets or Budgets(_weights(job), np.full(layout.chunks, np.inf))
        for stage in (stage for stage in range(layout.pipeline) if excess[stage] > 0):
            own, ends = list(layout.chunks_of(stage)), np.array([0, *cuts, len(job.layers)])
            weights = budgets.before[own, ends[1:][own]] - budgets.before[own, ends[:-1][own]]
            budgets.most[own[weights.argmax()]] = weights.max() - excess[stage] / len(own) / 2
        if not (cuts := best_cuts(budgets)):
            break
        current = cut_at(cuts)
    return fastest


def _weights(job: Job) -> Floats:
    """Roughly what the layers before each boundary would add to each chunk's stage, to guide the cut."""
    layout, layers = job.layout, job.layers
    standing = {layer: sum(resident(job, {held_by(job, layer): 1}).values()) for layer in set(layers)}
    held, saved = np.cumsum([(0, 0), *((standing[one], one.layer.saved_bytes) for one in layers)], axis=0).T
    positions = [layout.schedule.shortened(layout.position(stage)) for stage in range(layout.pipeline)]
    waiting = [
        in_flight_by_chunk(layout.schedule, positions[layout.stage_of(chunk)])[chunk]
        for chunk in range(layout.chunks)
    ]
    return np.asarray(held + np.outer(waiting, saved))


def _seconds_per_sent_byte(job: Job) -> float:
    """Roughly, on the slowest link between stages."""
    node = job.cluster.node
    if job.cluster.nodes > 1:
        return min(job.layout.stage_gpus, node.gpus) / node.network_bytes_per_s(job.model_transport.access)
    return 1 / (node.pcie_bytes_per_s if node.wiring in ("none", "bridge") else node.nvlink_bytes_per_s)


def like_blocks(layers: Sequence[object]) -> int:
    """How many layers lie between the first and the last, if they are all alike; otherwise 0."""
    return len(layers) - 2 if len(set(layers[1:-1])) == 1 else 0


def balance(work_s: Floats, cut_s: Floats, chunks: int, budgets: Budgets | None = None) -> list[int]:
    """The cuts that make the slowest chunk fastest, and the rest most alike; none if the budgets allow none.

    A cut after layer i costs the chunks on both sides `cut_s[i]`.
    """
    before = np.concatenate([[0], np.cumsum(work_s)])
    edge = np.concatenate([[0], cut_s, [0]])
    # No chunk of a best answer is slower than the slowest of an even deal, which bounds its length.
    even = np.linspace(0, len(work_s), chunks + 1).round().astype(int)
    bound_s = (np.diff(before[even]) + edge[even[:-1]] + edge[even[1:]]).max()
    bound_s *= _SLOWEST_RECUT if budgets else 1
    ends = np.arange(len(before))
    longest = (np.searchsorted(before, before + bound_s * (1 + 1e-9), side="right") - 1 - ends).max()
    limits.CUTS.check(len(work_s) * int(longest) * chunks, "parallel.pipeline")
    # A chunk costs what its end closes, less what its start opens. Arrays by boundary are padded in front.
    closes, opens = before + edge, np.concatenate([np.zeros(longest), before - edge])
    lengths = np.arange(1, longest + 1)[:, None]
    # The most layers that each chunk may have, if it ends at each boundary.
    allowed = {
        chunk: ends - np.searchsorted(weights, weights - most)
        for chunk, (weights, most) in enumerate(zip(*budgets, strict=True) if budgets else ())
        if most < np.inf
    }

    def by_start(padded: Floats) -> Floats:
        """At [..., n - 1, i], the value at the start of the n layers that end at boundary i."""
        return sliding_window_view(padded, len(ends), axis=-1)[..., longest - 1 :: -1, :]

    def best(join: np.ufunc, price: Callable[[Floats], Floats]) -> Floats:
        """At [c, longest + i], the least joined price of c chunks that end at boundary i."""
        totals = np.full((chunks + 1, len(opens)), np.inf)
        totals[0, longest] = 0.0
        so_far, least, width = by_start(totals), totals[1:, longest:], max(_CELLS_AT_ONCE // longest, 1)
        for first in range(0, len(ends), width):
            at = slice(first, first + width)
            prices = price(closes[at] - by_start(opens)[:, at])
            for chunk in range(chunks):
                own = np.where(lengths <= allowed[chunk][at], prices, np.inf) if chunk in allowed else prices
                np.minimum.reduce(join(so_far[chunk, :, at], own), out=least[chunk, at])
        return totals

    slowest_s = best(np.maximum, np.asarray)[-1, -1] * (1 + 1e-9)
    if np.isinf(slowest_s):
        return []

    def squared(cost_s: Floats) -> Floats:
        return np.where(cost_s <= slowest_s, cost_s**2, np.inf)

    so_far, cuts = by_start(best(np.add, squared)), [len(work_s)]
    starts = by_start(opens)
    for chunk in range(chunks - 1, 0, -1):
        end = cuts[-1]
        options = so_far[chunk, :, end] + squared(closes[end] - starts[:, end])
        cuts.append(end - 1 - int(options[: allowed[chunk][end] if chunk in allowed else None].argmin()))
    return cuts[:0:-1]
