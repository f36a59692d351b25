import pytest

import simdist
from simdist.cost.constants import constants, read_table, trying
from simdist.studies.validate.folds import shipped_folds
from simdist.studies.validate.runs import MeasuredRun
from simdist.studies.validate.validation import TIMED_TABLES, shipped_runs, trials_for
from simdist.workers import pool
from simdist_calibration.fitting.runs import FittedRuns, RunFit, run_keys
from simdist_calibration.fitting.solver import at_their_bounds, keys_fitted_to

SPEED, IDLE = (("clocks", generation, "sustained_speed") for generation in ("turing", "hopper"))
TABLES = "kernels", "links", "transports", "frameworks", "clocks", "uncertainty"


def timed_at(speed, source):
    job = {"model.mlp": [8192] * 3, "cluster.gpu": "t4", "cluster.gpus_per_node": 1}
    job |= {"training.micro_batch": 8192}
    with trying({SPEED: speed}):
        step_s = simdist.predict(job).step_s
    return FittedRuns((MeasuredRun("", source, "", "", job, step_s, None, None, False),))


def test_a_planted_constant_is_found_and_an_idle_one_keeps_its_prior():
    with pool(1) as running:
        fit = RunFit([SPEED, IDLE], [timed_at(0.8, source) for source in "abcdef"], running)
        best = fit.solve()
    assert fit.ranges.values(best.position) == pytest.approx({SPEED: 0.8, IDLE: 0.9}, rel=0.01)
    speed, idle = fit.report(best)["doubt left"]
    assert speed < 0.2 and idle == pytest.approx(1)


def test_a_fold_learns_nothing_from_its_own_sources():
    cases = [timed_at(0.75, source) for source in "abcdefg"] + [timed_at(0.85, source) for source in "xyz"]
    with pool(1) as running:
        fit = RunFit([SPEED], cases, running)
        best = fit.solve()
        assert fit.ranges.values(best.position)[SPEED] < 0.78
        assert fit.without(list("abcdefg"), best)[SPEED] == pytest.approx(0.85, rel=0.01)


def test_every_published_source_is_predicted_by_one_fold_that_has_every_constant():
    folds, sources = shipped_folds(), {run.source for name in TIMED_TABLES for run in shipped_runs(name)}
    assert sorted(source for fold in folds for source in fold.sources) == sorted(sources)
    assert all(set(fold.constants) == {*run_keys(), *keys_fitted_to("interval", *TABLES)} for fold in folds)
    assert {one.scored[0].source for one in trials_for(None) if one.constants} >= {"amp", "dlperf", "litgpt"}
    assert not any(one.constants for one in trials_for(None, as_fitted=True))


@pytest.mark.parametrize("stage", ["kernels", "collectives", "runs", "interval"])
def test_no_fitted_constant_is_at_a_bound_of_its_range(stage):
    keys = [key for key in keys_fitted_to(stage, *TABLES) if key[1] != "cpu"]  # the tables time no CPU
    assert keys and not at_their_bounds({key: constants(*key[:2])[key[2]] for key in keys})


@pytest.mark.parametrize("table", TABLES)
def test_every_constant_says_where_its_range_comes_from(table):
    assert all(spec["source"] for spec in read_table(table)["constants"].values())


@pytest.mark.parametrize(
    "job",
    [
        {"model": "resnet50", "training.micro_batch": 64},
        {"model": "gpt2"},
        {"model": "llama3-8b", "sync.sharding": "zero3"},
    ],
)
def test_a_healthy_node_loses_little_to_stragglers(job):
    prediction = simdist.predict(job | {"cluster.preset": "dgx-a100"})
    assert 0 < prediction.breakdown_s["straggler"] < 0.04 * prediction.step_s
