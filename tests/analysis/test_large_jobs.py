"""What keeps the cost of a large job bounded: approximations that say so, and refusals."""

import gc

import pytest

import simdist
from simdist.analysis import draws
from simdist.engine.folding import fold
from simdist.schedules import alignment
from tests.support.ideal import GB, cluster, no_overheads, scenario

LAYERS = [(100, 200, GB, 1)] * 2
LOADER = {"samples_per_s": 1e-3, "shared": True}


@pytest.fixture(autouse=True)
def _few_classes(monkeypatch):
    """Fails at once where a job would take minutes."""
    simulate = draws.simulate

    def checked(workload, *, exact):
        assert exact or len(fold(workload).actors) <= 32
        return simulate(workload, exact=exact)

    monkeypatch.setattr(draws, "simulate", checked)
    with no_overheads():
        yield


def warns(result, words):
    return any(words in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("on", "words"),
    [
        (cluster(2047, 2), "stages of 2,048."),
        (cluster(2 * 1009, oversubscription=4), "stages of 1,024 and leaves of 16 nodes"),
        (cluster(2 * 1009, oversubscription=4, nodes_per_leaf=1500), "1,009 and leaves of 1009 nodes"),
    ],
    ids=["nodes", "leaves", "leaves larger than stages"],
)
def test_stages_that_do_not_line_up_with_the_network_are_padded(tmp_path, on, words):
    result = simdist.predict(scenario(tmp_path, LAYERS, on, 8, parallel={"pipeline": 2}))
    assert warns(result, words)
    assert result.step_s == pytest.approx((8 + 1) * 300 + 2, abs=0.01)
    assert result.samples_per_s == pytest.approx(8 * result.gpus / 2 / result.step_s)


def test_padding_keeps_a_slow_gpu_in_its_stage_and_a_shared_loader_as_busy(tmp_path, monkeypatch):
    monkeypatch.setattr(alignment, "CHAINED_OP_BUDGET", 0)
    layers, parallel = [(100, 200, 4, 1), (200, 400, 4, 1)], {"pipeline": 2}
    for changes in ({"cluster": cluster(3, 2) | {"slow_gpus": {3: 0.5}}}, {"input": LOADER}):
        job = scenario(tmp_path, layers, cluster(3, 2), 4, parallel=parallel) | changes
        padded, exact = simdist.predict(job), simdist.predict(job, exact=True)
        assert warns(padded, "line up")
        assert not warns(exact, "line up")
        assert padded.step_s == pytest.approx(exact.step_s)


def test_wandering_links_under_many_shard_groups_are_all_taken_as_the_worst(tmp_path):
    sync = {"sharding": "zero3", "shard_group": 2}
    result = simdist.predict(scenario(tmp_path, LAYERS, cluster(4096, variation=0.1), sync=sync))
    assert warns(result, "like the worst")


def test_a_step_of_too_many_ops_is_refused(tmp_path):
    job = scenario(tmp_path, LAYERS * 50, cluster(2), 100_000, sync={"sharding": "zero3"})
    with pytest.raises(simdist.ScenarioError, match=r"training\.accumulation.*at most 3,000,000"):
        simdist.predict(job)


def test_the_garbage_collector_is_back_on_after_a_prediction(tmp_path):
    simdist.predict(scenario(tmp_path, LAYERS, cluster(2)))
    assert gc.isenabled()


def test_exact_mode_refuses_what_it_could_not_finish(tmp_path):
    with pytest.raises(simdist.ScenarioError, match="exact mode would run 200,000,000 layer passes"):
        simdist.predict(scenario(tmp_path, LAYERS, cluster(100_000), 1000), exact=True)
