"""Slow GPUs, jitter and wandering links."""

import numpy as np
import pytest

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
