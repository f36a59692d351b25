"""Fails when a change makes predictions of the published runs worse. Tighten a limit when one gets better."""

import numpy as np
import pytest

from simdist.studies.search.search import TOO_CLOSE
from simdist.studies.validate.validation import run_trials, scored, trials_for

# Each source is predicted by a fit that has not seen it.
CEILINGS = {
    "scaling": {"anchored": 0.083, "anchored_interval": 1.1, "pilot": 0.077, "pilot_interval": 0.47},
    "transformers": {
        "blind": 0.141,
        "blind_interval": 0.92,
        "regret": 0.055,
        "vtrain": 0.093,
        "memory": 0.052,
        "memory_median": 0.032,
    },
    "finetuning": {"blind": 0.141, "blind_interval": 0.84, "memory": 0.073, "memory_median": 0.071},
    "frontier": {"blind": 0.2, "blind_interval": 1.15, "regret": 0.042},
    "traced": {"memory": 0.002, "memory_worst": 0.01},
}
FLOORS = {
    "scaling": {"anchored_inside": 0.72, "pilot_inside": 0.8},
    "transformers": {
        "blind_inside": 0.75,
        "finished_said_to_fit": 0.975,
        "failed_said_not_to_fit": 3 / 9,
        "pairs_in_order": 0.755,
        "distant_pairs_in_order": 0.825,
    },
    "finetuning": {"blind_inside": 0.76, "finished_said_to_fit": 0.97, "failed_said_not_to_fit": 16 / 23},
    "frontier": {"blind_inside": 0.74, "finished_said_to_fit": 0.93},
    "traced": {},
}


@pytest.fixture(scope="module")
def trials():
    return trials_for(None)


def interval_scores(runs):
    """Gneiting and Raftery's score of the 80% intervals, in logarithms, by mode. Less is better.

    It is the width plus ten times any miss, so that neither a wide interval nor a narrow one can cheat it.
    """
    low, high, measured = (np.log(runs[column]) for column in ("low_s", "high_s", "measured_s"))
    miss = (measured - measured.clip(low, high)).abs()
    return (high - low + 10 * miss).groupby(runs["mode"]).mean()


def all_scores(validation):
    runs, pairs, modes = validation.to_frame(), validation.orderings(), validation.by_mode().set_index("mode")
    return validation.scores() | {
        **interval_scores(runs).add_suffix("_interval"),
        **modes["inside"].add_suffix("_inside"),
        "vtrain": runs.query("source == 'vtrain' and gpus > 8")["error"].abs().mean(),
        "pairs_in_order": pairs["right"].mean(),
        "distant_pairs_in_order": pairs[pairs["gap"] >= TOO_CLOSE]["right"].mean(),
    }


@pytest.mark.parametrize(
    ("table", "workers"),
    [
        ("traced", 1),
        ("finetuning", 1),
        pytest.param("transformers", None, marks=pytest.mark.accuracy),
        pytest.param("frontier", None, marks=pytest.mark.accuracy),
        pytest.param("scaling", None, marks=pytest.mark.accuracy),
    ],
)
def test_a_shipped_table_is_predicted_no_worse(trials, table, workers):
    own = [trial for trial in trials if trial.scored[0].table == table]
    scores = all_scores(scored(run_trials(own, workers), shipped=True))
    assert scores["refused"] == 0
    assert {name: scores[name] for name, most in CEILINGS[table].items() if not scores[name] <= most} == {}
    assert {name: scores[name] for name, least in FLOORS[table].items() if not scores[name] >= least} == {}
