import pytest

import simdist
from simdist.cost.constants import constants, trying
from simdist.studies.validate.runs import MeasuredRun
from simdist.studies.validate.validation import FITTED_SOURCES, shipped_runs
from simdist.workers import pool
from simdist_calibration.fitting.runs import FittedRuns, RunFit, fitted_runs

SPEED = ("frameworks", "pytorch", "kernel_speed")


def timed(batch):
    values = {
        "model.mlp": [8192] * 3,
        "cluster.gpu": "t4",
        "cluster.gpus_per_node": 1,
        "training.micro_batch": batch,
    }
    return MeasuredRun("", "lab", "", "", values, simdist.predict(values).step_s, None, None, False)


def test_a_planted_constant_is_found_and_an_idle_one_is_left_alone():
    planted = constants(*SPEED[:2])[SPEED[2]] * 0.93
    with trying({SPEED: planted}):
        cases = [FittedRuns((timed(batch),)) for batch in (2048, 4096, 8192)]
    with pool(1) as running:
        result = RunFit([SPEED, ("frameworks", "mxnet", "kernel_speed")], cases, running).solve()
    assert result == {SPEED: pytest.approx(planted, rel=0.005)}


def test_three_sources_of_each_table_are_kept_out_of_the_fit():
    for table, fitted in zip(("transformers", "scaling"), fitted_runs(), strict=True):
        left_out = {run.source for run in shipped_runs(table)} - {run.source for run in fitted}
        assert len(left_out) >= 3
        assert left_out.isdisjoint(FITTED_SOURCES)
