"""Fits the interval's spreads to the errors of each source under a fit that has not seen it."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from simdist.cost.constants import Key
from simdist.prediction.interval import bounds
from simdist.studies.validate.folds import Fold, shipped_folds
from simdist.studies.validate.validation import Outcome, run_trials, trials_for
from simdist_calibration.fitting.solver import Ranges, Vector, keys_fitted_to, save, save_folds

TAIL = 0.1  # the share of runs that may lie beyond each end of the interval
PRIOR_WEIGHT = 0.02  # of a whole range's squared length, beside a score of about 0.6


def refit() -> None:
    """Rewrites the spreads' table, and gives each fold those that the other folds' sources show."""
    folds = shipped_folds()
    outcomes = [one for one in run_trials(trials_for(None)) if one.run.is_timed]
    save(fitted_spreads(outcomes))
    save_folds(
        Fold(sources, values | fitted_spreads([one for one in outcomes if one.run.source not in sources]))
        for sources, values in folds
    )


def fitted_spreads(outcomes: Sequence[Outcome]) -> dict[Key, float]:
    """Those that minimise the interval score (Gneiting and Raftery, 2007): its width, and a fine for a miss.

    A source counts by the root of its runs, which are neither independent nor all one.
    """
    scored = [(outcome, outcome.exposure) for outcome in outcomes if outcome.exposure]
    truth = np.array([math.log(outcome.measured_s / outcome.predicted_s) for outcome, _ in scored])
    rows = Counter((outcome.mode, outcome.run.source) for outcome, _ in scored)
    weights = np.array([rows[outcome.mode, outcome.run.source] ** -0.5 for outcome, _ in scored])
    ranges = Ranges(keys_fitted_to("interval", "uncertainty"))

    def score(position: Vector) -> float:
        fitted = {name: value for (*_, name), value in ranges.values(position).items()}
        low, high = np.log([bounds(exposure, fitted) for _, exposure in scored]).T
        misses = np.maximum(low - truth, 0) + np.maximum(truth - high, 0)
        surprise = PRIOR_WEIGHT * np.square(position - ranges.prior).sum()
        return float(np.average(high - low + misses / TAIL, weights=weights) + surprise)

    best = minimize(
        score, ranges.prior, bounds=[(0, 1)] * len(ranges.keys), options={"eps": 0.01, "ftol": 1e-5}
    )
    return ranges.values(best.x)
