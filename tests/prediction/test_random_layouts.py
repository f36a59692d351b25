"""On any layout: no deadlock, a timeline that could have happened, and the same one folded or not."""

import math
from dataclasses import astuple
from operator import itemgetter

import pytest

import simdist
from simdist.engine.ops import MAIN
from simdist.prediction import draws, periods, steady_state
from simdist.scenario.loading import load
from simdist.schedules import buckets, variation
from simdist.studies.explain.explanation import case_of, explain_case
from tests.support.audit import assert_same_course, audit
from tests.support.layouts import captured_scenario, long_and_wide_scenario, random_scenario


@pytest.fixture(autouse=True)
def no_approximation(monkeypatch):
    """Fewer draws, steps and slices only save time."""
    monkeypatch.setattr(draws, "QUICK_S", math.inf)
    monkeypatch.setattr(variation, "MOST_DRAWS", 2)
    monkeypatch.setattr(variation, "MOST_MEASURED_STEPS", 2)
    monkeypatch.setattr(buckets, "PRIORITY_SLICES", 4)


@pytest.fixture
def last_draws(monkeypatch):
    """The last draw of each prediction, in order."""
    last, mean_of = [], steady_state.mean_of

    def recording(drawn):
        drawn = list(drawn)
        last.append(drawn[-1])
        return mean_of(drawn)

    monkeypatch.setattr(steady_state, "mean_of", recording)
    return last


def assert_equals_exact(scenario):
    quick, exact = (simdist.predict(scenario, exact=mode) for mode in (False, True))
    assert quick.warnings == exact.warnings
    assert quick.step_s == pytest.approx(exact.step_s, rel=1e-6)
    assert sum(quick.breakdown_s.values()) == pytest.approx(quick.step_s)
    assert quick.breakdown_s["compute"] == pytest.approx(exact.breakdown_s["compute"], rel=1e-6)
    if exact.busiest_link:
        assert quick.busiest_link.utilisation == pytest.approx(exact.busiest_link.utilisation)


@pytest.mark.parametrize(
    "scenario",
    [*map(random_scenario, range(200)), *map(captured_scenario, range(20))],
    ids=itemgetter("seed"),
)
def test_folded_equals_exact_and_passes_the_audit(last_draws, scenario):
    assert_equals_exact(scenario)
    folded, exact = last_draws
    audit(exact.built.workload, exact.timeline)
    assert_same_course(folded.timeline, exact.timeline, folded.built.fabric.tiling.ranks)


@pytest.mark.parametrize("seeds", [range(first, first + 10) for first in range(0, 60, 10)], ids=str)
def test_tiles_and_skipped_periods_equal_exact(last_draws, seeds):
    for seed in seeds:
        assert_equals_exact(long_and_wide_scenario(seed))
    quick = last_draws[::2]
    assert any(draw.skips_periods for draw in quick)
    assert any(draw.built.fabric.tiling.counts.max() > 1 for draw in quick)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble-1p", "zero-bubble-v", "dualpipe-v"])
def test_ten_times_the_micro_batches_and_the_gpus_take_no_more_ops(last_draws, schedule):
    def job(times):
        return {
            "model": "llama3-8b",
            "cluster": {"preset": "dgx-h100", "nodes": 8 * times},
            "training": {"micro_batch": 1, "accumulation": 400 * times, "seq_len": 4096},
            "parallel": {"tensor": 2, "pipeline": 4, "schedule": schedule},
        }

    skipping, longer = (simdist.predict(job(times)) for times in (1, 10))
    workloads = [draw.built.workload for draw in last_draws]
    assert [(len(one.program_of), len(one.programs[0][MAIN]) < 1000) for one in workloads] == [(32, True)] * 2
    assert longer.step_s == pytest.approx(10 * skipping.step_s, rel=0.1)
    whole = steady_state.mean_of(draws.simulate_draws(last_draws[0].job, every_span=True))
    assert not last_draws[-1].skips_periods
    assert skipping.breakdown_s == pytest.approx(whole.breakdown_s, abs=1e-9 * skipping.step_s)


def test_an_explanation_is_the_same_with_periods_skipped_and_shows_the_whole_step(monkeypatch):
    def explained():
        case = case_of(load("gpt3-175b"))
        return explain_case(case, only=[])

    skipping = explained()
    assert max(event.end_s for event in skipping.timeline.events) == pytest.approx(skipping.prediction.step_s)
    assert list(skipping.timeline.ranks) == list(range(0, 1024, 64))
    monkeypatch.setattr(periods, "MOST_SPENT", 0)
    for part, whole in zip(skipping.parts, explained().parts, strict=True):
        assert astuple(part) == pytest.approx(astuple(whole))
