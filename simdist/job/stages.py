"""Cuts a model into a pipeline's chunks."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from simdist.engine.ops import Floats
from simdist.errors import Problem, ScenarioError
from simdist.job.job import TimedLayer
from simdist.scenario import limits

_CELLS_AT_ONCE = 2**17  # of the table of chunks, which would be quadratic in the layers as a whole


def cut(
    layers: Sequence[TimedLayer], chunks: int, seconds_per_byte: float
) -> tuple[tuple[TimedLayer, ...], ...]:
    """The layers in `chunks` runs: like blocks evenly, as frameworks deal them, and others by their time.

    `seconds_per_byte` prices the activations that cross a cut. Raises `ScenarioError` with too few layers.
    """
    if chunks > len(layers):
        cause = f"the model's {len(layers)} layers cannot fill {chunks} (virtual) stages"
        raise ScenarioError(Problem("parallel.pipeline", cause))
    if chunks == 1:
        cuts = []
    elif (blocks := like_blocks(layers)) and blocks % chunks == 0:
        cuts = [1 + blocks // chunks * chunk for chunk in range(1, chunks)]
    else:
        send_s = np.array([layer.layer.output_bytes for layer in layers[:-1]]) * seconds_per_byte
        cuts = balance(np.array([layer.seconds for layer in layers]), send_s - send_s.min(), chunks)
    return tuple(tuple(layers[start:end]) for start, end in itertools.pairwise([0, *cuts, len(layers)]))


def like_blocks(layers: Sequence[object]) -> int:
    """How many layers lie between the first and the last, if they are all alike; otherwise 0."""
    return len(layers) - 2 if len(set(layers[1:-1])) == 1 else 0


def balance(work_s: Floats, cut_s: Floats, chunks: int) -> list[int]:
    """The cuts that make the slowest chunk fastest, and the rest most alike.

    A cut after layer i costs the chunks on both sides `cut_s[i]`.
    """
    before = np.concatenate([[0], np.cumsum(work_s)])
    edge = np.concatenate([[0], cut_s, [0]])
    # No chunk of a best answer is slower than the slowest of an even deal, which bounds its length.
    even = np.linspace(0, len(work_s), chunks + 1).round().astype(int)
    bound_s = (np.diff(before[even]) + edge[even[:-1]] + edge[even[1:]]).max()
    ends = np.arange(len(before))
    longest = (np.searchsorted(before, before + bound_s * (1 + 1e-9), side="right") - 1 - ends).max()
    limits.CUTS.check(len(work_s) * int(longest) * chunks, "parallel.pipeline")
    # A chunk costs what its end closes, less what its start opens. Row i is for ends at i, shortest first.
    closes, padded = (before + edge)[:, None], np.zeros((2, longest + len(work_s)))
    opens, so_far = sliding_window_view(padded, longest, axis=1)[:, :, ::-1]
    padded[0, longest:] = (before - edge)[:-1]
    height = max(_CELLS_AT_ONCE // longest, 1)

    def best(extend: Callable[[Floats, Floats], Floats]) -> tuple[float, list[int]]:
        totals, lengths = np.where(ends == 0, 0.0, np.inf), np.empty((chunks, len(ends)), np.int32)
        for chunk in range(chunks):
            padded[1, :longest], padded[1, longest:] = np.inf, totals[:-1]
            for first in range(0, len(ends), height):
                rows = slice(first, first + height)
                options = extend(so_far[rows], closes[rows] - opens[rows])
                totals[rows], lengths[chunk, rows] = options.min(axis=1), options.argmin(axis=1) + 1
        cuts = [len(work_s)]
        for length in lengths[:0:-1]:
            cuts.append(cuts[-1] - int(length[cuts[-1]]))
        return totals[-1], cuts[:0:-1]

    slowest_s = best(np.maximum)[0] * (1 + 1e-9)
    return best(lambda total, cost: np.where(cost <= slowest_s, total + cost**2, np.inf))[1]
