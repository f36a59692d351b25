"""Fits the spreads of the 80% interval to the errors that are left once everything else is fitted."""

import math
from collections import Counter

import numpy as np
from scipy.optimize import minimize

from simdist.analysis.interval import bounds
from simdist.analysis.validating.trials import blind_trials, run_trials, scaling_trials
from simdist.cost.constants import constants, read_table
from simdist_calibration.fitting.runs import fitted_runs
from simdist_calibration.fitting.solver import Vector
from simdist_calibration.fitting.store import save

TAIL = 0.1


def refit() -> None:
    """Minimises the interval score (Gneiting and Raftery, 2007): the width, plus a fine for each miss."""
    layouts, series = fitted_runs()
    outcomes = run_trials([*scaling_trials(series), *blind_trials(layouts)])
    scored = [(outcome, outcome.exposure) for outcome in outcomes if outcome.exposure]
    truth = np.array([math.log(outcome.measured_s / outcome.predicted_s) for outcome, _ in scored])
    rows = Counter((outcome.mode, outcome.run.source) for outcome, _ in scored)
    weights = np.array([rows[outcome.mode, outcome.run.source] ** -0.5 for outcome, _ in scored])
    specs = read_table("uncertainty")["constants"]
    names = [name for name in specs if name.endswith(("_spread", "_share"))]

    def edges(logs: Vector) -> Vector:
        fitted = dict(zip(names, map(math.exp, logs), strict=True))
        return np.log([bounds(exposure, fitted) for _, exposure in scored]).T

    def score(logs: Vector) -> float:
        low, high = edges(logs)
        misses = np.maximum(low - truth, 0) + np.maximum(truth - high, 0)
        return float(np.average(high - low + misses / TAIL, weights=weights))

    start = np.log([constants("uncertainty", "default")[name] for name in names])
    ranges = [(math.log(low), math.log(high)) for low, high in (specs[name]["range"] for name in names)]
    best = minimize(score, start, method="Powell", bounds=ranges, options={"xtol": 0.02, "ftol": 1e-3}).x
    low, high = edges(best)
    print(f"{np.mean((low <= truth) & (truth <= high)):.0%} of {len(truth)} runs lie inside their intervals")
    save({("uncertainty", "default", name): math.exp(log) for name, log in zip(names, best, strict=True)})
