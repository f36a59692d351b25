"""Fails when a change makes predictions of the published runs worse. Lower a ceiling when one gets better."""

import pytest

import simdist
from simdist.studies.search.search import TOO_CLOSE

pytestmark = pytest.mark.accuracy


def test_the_published_runs_are_predicted_no_worse():
    validation = simdist.validate()
    scores, runs = validation.scores(), validation.runs
    scores["vtrain"] = runs.query("source == 'vtrain' and gpus > 8")["error"].abs().mean()
    ceilings = {
        "anchored": 0.097,
        "pilot": 0.085,
        "blind": 0.091,
        "regret": 0.048,
        "memory": 0.03,
        "vtrain": 0.07,
    }
    assert {name: scores[name] for name, ceiling in ceilings.items() if scores[name] > ceiling} == {}
    assert scores["refused"] == 0
    pairs = validation.orderings()
    assert pairs[pairs["gap"] < TOO_CLOSE]["right"].mean() < 0.8  # or the search's margin can shrink
    assert pairs[pairs["gap"] >= TOO_CLOSE]["right"].mean() > 0.88
    assert scores["finished_said_to_fit"] >= 0.97
    assert scores["failed_said_not_to_fit"] >= 0.5
    assert validation.by_mode()["inside"].between(0.7, 0.9).all()
