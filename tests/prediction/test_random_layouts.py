"""On any layout: no deadlock, a timeline that could have happened, and the same one folded or not."""

import math

import pytest

import simdist
from simdist.engine.simulation import simulate
from simdist.prediction import draws
from simdist.schedules import buckets, variation
from tests.support.audit import assert_same_course, audit
from tests.support.layouts import random_scenario


@pytest.fixture
def runs(monkeypatch):
    """The last workload and timeline of each mode. Fewer draws, steps and slices only save time."""
    last = {}

    def recording(workload, *, exact=False, folded=None):
        last[exact] = workload, simulate(workload, exact=exact, folded=folded)
        return last[exact][1]

    monkeypatch.setattr(draws, "simulate", recording)
    monkeypatch.setattr(draws, "QUICK_S", math.inf)
    monkeypatch.setattr(variation, "MOST_DRAWS", 2)
    monkeypatch.setattr(variation, "MOST_MEASURED_STEPS", 2)
    monkeypatch.setattr(buckets, "PRIORITY_SLICES", 4)
    return last


@pytest.mark.parametrize("seed", range(200))
def test_folded_equals_exact_and_passes_the_audit(runs, seed):
    folded, exact = (simdist.predict(random_scenario(seed), exact=mode) for mode in (False, True))
    assert folded.warnings == exact.warnings
    assert folded.step_s == pytest.approx(exact.step_s, rel=1e-6)
    assert sum(folded.breakdown_s.values()) == pytest.approx(folded.step_s)
    assert folded.breakdown_s["compute"] == pytest.approx(exact.breakdown_s["compute"], rel=1e-6)
    if exact.busiest_link:
        assert folded.busiest_link.utilisation == pytest.approx(exact.busiest_link.utilisation)
    audit(*runs[True])
    assert_same_course(runs[False][1], runs[True][1])
