"""An approximation is within 3% of exact mode, or is not used."""

import gc

import pytest

import simdist
from simdist.prediction import draws
from simdist.schedules import variation
from tests.support.ideal import GB, cluster, no_overheads, scenario
from tests.support.irregular import asynchronous_workers, unaligned_stages, uneven_replicas

LAYERS = [(100, 200, GB, 1)] * 2


def is_approximate(result):
    return any("lower bound" in warning for warning in result.warnings)


@pytest.mark.parametrize("random_job", [uneven_replicas, unaligned_stages, asynchronous_workers])
def test_random_jobs_agree_with_exact_mode(monkeypatch, random_job):
    monkeypatch.setattr(draws, "QUICK_S", 0.0)
    monkeypatch.setattr(variation, "MOST_DRAWS", 2)
    monkeypatch.setattr(variation, "NETWORK_DRAWS", 2)
    monkeypatch.setattr(variation, "MOST_MEASURED_STEPS", 6)
    approximated = 0
    for seed in range(16):
        result = simdist.predict(random_job(seed))
        if is_approximate(result):
            approximated += 1
            exact = simdist.predict(random_job(seed), exact=True)
            assert not is_approximate(exact)
            assert result.step_s == pytest.approx(exact.step_s, rel=0.03), seed
            assert sum(result.breakdown_s.values()) == pytest.approx(result.step_s)
    assert 0 < approximated < 16  # the bounds both agree and disagree


def test_stages_that_share_a_slow_nic_are_simulated_in_full():
    job = {
        "model": "gpt2-xl",
        "cluster": "aws-p3.16xlarge",
        "parallel.pipeline": 24,
        "training.micro_batch": 1,
    }
    result = simdist.predict(job, gpus=216)
    assert not is_approximate(result)
    assert result.step_s == pytest.approx(simdist.predict(job, gpus=216, exact=True).step_s)


def test_the_slow_gpu_that_matters_is_found_though_another_is_slower(tmp_path, monkeypatch):
    monkeypatch.setattr(draws, "QUICK_S", 0.0)
    slow = {0: 0.5, 1: 0.9, 2: 0.8, 11: 0.45}
    job = scenario(
        tmp_path, [(100, 200, 4, 1)] * 2, cluster(16) | {"slow_gpus": slow}, 2, parallel={"pipeline": 2}
    )
    result = simdist.predict(job)
    assert is_approximate(result)
    assert result.step_s == pytest.approx(simdist.predict(job, exact=True).step_s, rel=0.005)


def test_thousands_of_unlike_replicas_need_not_be_simulated_apart(tmp_path):
    with no_overheads():
        result = simdist.predict(scenario(tmp_path, LAYERS, cluster(2047, 2), 8, parallel={"pipeline": 2}))
    assert is_approximate(result)
    assert result.step_s == pytest.approx((8 + 1) * 300 + 2, rel=0.005)


def test_the_garbage_collector_is_back_on_after_a_prediction(tmp_path):
    simdist.predict(scenario(tmp_path, LAYERS, cluster(2)))
    assert gc.isenabled()
