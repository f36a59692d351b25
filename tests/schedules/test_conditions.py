"""Slow GPUs, jitter and wandering links, and what approximating them costs."""

import numpy as np
import pytest

from simdist.schedules import conditions
from tests.schedules.rig import COMPUTE_S, FREE_NETWORK, near

pytestmark = pytest.mark.usefixtures("ideal_software")

SERIAL = {"sync.overlap": False, "sync.algorithm": "ring"}
PIPELINE = {"parallel.pipeline": 4, "training.accumulation": 8}


def test_everyone_waits_for_one_slow_gpu(run):
    result = run(SERIAL | {"cluster.slow_gpus": {2: 0.75}})
    assert result.step_s == near(COMPUTE_S / 0.75 + 1.5)
    assert result.breakdown_s["straggler"] == near(1)
    assert result.breakdown_s["gradient_sync"] == near(1.5)


def test_a_slow_stage_sets_a_pipelines_pace(run):
    result = run(PIPELINE | {"cluster.slow_gpus": {3: 0.5}})
    assert result.step_s == near(8 * 1.5 + 3 * 0.75)


# The mean of the largest of n normal values, in standard deviations.
@pytest.mark.parametrize(("gpus", "deviations"), [(1, 0), (4, 1.029), (32, 2.070)])
def test_jitter_costs_the_expected_slowest(run, gpus, deviations):
    result = run(FREE_NETWORK | {"cluster.nodes": gpus, "cluster.jitter": 0.05})
    assert result.step_s - COMPUTE_S == near(COMPUTE_S * 0.05 * deviations, rel=0.2)


def test_a_ring_goes_at_the_rate_of_the_worst_wandering_link(run):
    losses = np.abs(np.random.default_rng(1).normal(0, 0.2 / 0.603, (100_000, 4)))
    result = run(SERIAL | {"cluster.network.variation": 0.2})
    assert result.breakdown_s["gradient_sync"] == near(1.5 * np.exp(losses.max(axis=1)).mean(), rel=0.1)


@pytest.mark.parametrize("noise", ["cluster.jitter", "cluster.network.variation"])
def test_the_seed_fixes_the_noise(run, noise):
    first, again, other = (run({noise: 0.2, "seed": seed}).step_s for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"cluster.slow_gpus": {0: 0.9, 5: 0.7, 10: 0.8}}, 1e-6),
        (PIPELINE | {"cluster.slow_gpus": {0: 0.9, 5: 0.7, 10: 0.8}}, 0.01),
        ({"cluster.jitter": 0.1}, 1e-6),
        (PIPELINE | {"cluster.jitter": 0.1}, 0.01),
        (PIPELINE | {"cluster.network.variation": 0.2}, 0.03),
        ({"cluster.jitter": 0.1, "sync.sharding": "zero3"}, 0.01),
    ],
)
def test_the_worst_replica_stands_in_for_the_rest(run, monkeypatch, changes, error):
    monkeypatch.setattr(conditions, "OP_BUDGET", 1)
    approximate, exact = (run(changes | {"cluster.nodes": 16}, exact) for exact in (False, True))
    assert approximate.step_s == pytest.approx(exact.step_s, rel=error)
    assert any("like the worst" in warning for warning in approximate.warnings)
    assert not any("like the worst" in warning for warning in exact.warnings)
