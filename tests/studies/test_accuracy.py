"""Fails when a change makes predictions of the published runs worse. Tighten a limit when one gets better."""

import numpy as np
import pytest

import simdist
from simdist.studies.search.search import TOO_CLOSE

pytestmark = pytest.mark.accuracy

CEILINGS = {
    "anchored": 0.097,
    "pilot": 0.085,
    "blind": 0.091,
    "regret": 0.048,
    "memory": 0.03,
    "vtrain": 0.07,
    "refused": 0,
    "anchored_interval": 0.85,
    "pilot_interval": 0.545,
    "blind_interval": 0.70,
}
FLOORS = {
    "finished_said_to_fit": 0.97,
    "failed_said_not_to_fit": 0.5,
    "least_coverage": 0.7,
    "pairs_in_order": 0.81,
    "distant_pairs_in_order": 0.88,
}


def interval_scores(runs):
    """Gneiting and Raftery's score of the 80% intervals, in logarithms, by mode. Less is better.

    It is the width plus ten times any miss, so that neither a wide interval nor a narrow one can cheat it.
    """
    low, high, measured = (np.log(runs[column]) for column in ("low_s", "high_s", "measured_s"))
    miss = (measured - measured.clip(low, high)).abs()
    return (high - low + 10 * miss).groupby(runs["mode"]).mean()


def test_the_published_runs_are_predicted_no_worse():
    validation = simdist.validate()
    runs, pairs = validation.to_frame(), validation.orderings()
    scores = validation.scores() | {
        **interval_scores(runs).add_suffix("_interval"),
        "vtrain": runs.query("source == 'vtrain' and gpus > 8")["error"].abs().mean(),
        "least_coverage": validation.by_mode()["inside"].min(),
        "pairs_in_order": pairs["right"].mean(),
        "distant_pairs_in_order": pairs[pairs["gap"] >= TOO_CLOSE]["right"].mean(),
    }
    assert {name: scores[name] for name, most in CEILINGS.items() if not scores[name] <= most} == {}
    assert {name: scores[name] for name, least in FLOORS.items() if not scores[name] >= least} == {}
