"""Fits the parts of a collective's price to a measured curve."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from simdist.cost.collectives import Collectives
from simdist.cost.prices import Price
from simdist.cost.protocols import Correction
from simdist.engine.ops import Floats
from simdist.hardware.groups import Groups
from simdist.scenario.calibration import Curve

LARGEST_SIZES = 2  # gradients travel in large messages, so these count for more
LARGE_WEIGHT = 3.0
OUTLIER_SCALE = 0.03  # a relative error beyond this counts in proportion, not by its square
_ROUNDS, _REWEIGHTINGS = 4, 8
_SMALL_SIZES, _GAP = [8.0**power for power in range(3, 11)], 4
_LEAST_SHARE = 0.05


def fit_correction(curve: Curve, collectives: Collectives) -> Correction:
    """`collectives` are those of the measured ranks, uncorrected."""
    groups = Groups(curve.ranks)
    times_s = _with_small_sizes(curve, collectives)
    sizes, measured_s = tuple(times_s), np.array(list(times_s.values()))
    correction = Correction(curve.op, curve.nodes, curve.ranks_per_node)
    for _ in range(_ROUNDS):  # a correction may change which algorithm is cheapest at some size
        prices = [collectives.basis(curve.op, groups, size, correction) for size in sizes]
        delay_scale, ramp, slowdown = _best_scales(prices, measured_s).tolist()
        correction = replace(correction, delay_scale=delay_scale, ramp=ramp, efficiency=1 / slowdown)
    residuals = (
        _residual(collectives.price(curve.op, groups, size, correction), times_s[size]) for size in sizes
    )
    return replace(correction, sizes_bytes=sizes, residuals=tuple(residuals))


def _with_small_sizes(curve: Curve, collectives: Collectives) -> dict[float, float]:
    """Times by ascending size. Large messages say nothing of delays, so below them the usual ones stand."""
    times_s = dict(sorted((point.size_bytes, point.seconds) for point in curve.points))
    smallest, largest = min(times_s), max(times_s)

    def usual(size_bytes: float) -> Price:
        return collectives.price(curve.op, Groups(curve.ranks), size_bytes, None)

    slowdown = _residual(usual(largest), times_s[largest])
    prices = {size: usual(size) for size in _SMALL_SIZES if size * _GAP < smallest}
    small_s = {size: price.seconds + price.wire_s * (slowdown - 1) for size, price in prices.items()}
    return {size: min(seconds, times_s[smallest]) for size, seconds in small_s.items()} | times_s


def _residual(price: Price, measured_s: float) -> float:
    """A latency that was assumed too long may leave no time at all, so some is always kept."""
    return max(measured_s - price.travel_s, _LEAST_SHARE * measured_s) / (price.seconds - price.travel_s)


def _best_scales(prices: list[Price], measured_s: Floats) -> Floats:
    """Of the delay, the root of the time on the wire, and that time."""
    parts = np.array([(p.delay_s, math.sqrt(p.wire_s), p.wire_s) for p in prices]) / measured_s[:, None]
    target = 1 - np.array([price.copy_s + price.travel_s for price in prices]) / measured_s
    weights = np.where(np.arange(len(prices)) < len(prices) - LARGEST_SIZES, 1.0, LARGE_WEIGHT)
    return min(_candidates(parts, target, weights), key=lambda x: weights @ np.abs(parts @ x - target))


def _candidates(parts: Floats, target: Floats, weights: Floats) -> Iterator[Floats]:
    """Fits in which nothing takes negative time: with every part, and with the delay or the ramp left out."""
    yield np.array([1.0, 0.0, 1.0])
    for kept in itertools.product((1.0, 0.0), (1.0, 0.0), (1.0,)):
        scales = _least_deviation(parts * kept, target, weights) * kept
        if scales.min() >= 0 and scales[-1] > 0:
            yield scales


def _least_deviation(parts: Floats, target: Floats, weights: Floats) -> Floats:
    errors = np.zeros(len(target))
    for _ in range(_REWEIGHTINGS):
        root = np.sqrt(weights / np.maximum(np.abs(errors), OUTLIER_SCALE))
        scales: Floats = np.linalg.lstsq(parts * root[:, None], target * root)[0].astype(np.float64)
        errors = parts @ scales - target
    return scales
