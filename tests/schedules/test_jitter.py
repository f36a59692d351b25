"""A given jitter comes on top of the usual unevenness."""

import pytest

import simdist
from tests.support.layouts import random_scenario

RESNET = {"model": "resnet50", "cluster.preset": "dgx-1-v100"}
BOUNDED = {"sync": {"kind": "ps", "mode": "bounded", "staleness": 0}, "cluster.network.bandwidth": "100 Gb/s"}
JOBS = {
    "256 GPUs": RESNET | {"cluster.nodes": 32},
    "one GPU": RESNET | {"cluster.gpus_per_node": 1},
    "one slow GPU": RESNET | {"cluster.slow_gpus": {3: 0.5}},
    "a wandering network": RESNET | {"cluster.nodes": 2, "cluster.network.variation": 0.3},
    "a pipeline": RESNET | {"model": "gpt2", "parallel.pipeline": 4},
    "stages that share links": random_scenario(88),
    "bounded staleness": RESNET | BOUNDED | {"cluster.gpus_per_node": 4, "training.micro_batch": 8192},
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_more_jitter_never_speeds_a_step(job):
    jitters = 0, None, 0.001, 0.01, 0.1
    steps_s = [
        round(simdist.predict(simdist.override(job, {"cluster.jitter": one})).step_s, 9) for one in jitters
    ]
    assert steps_s == sorted(steps_s)
    assert steps_s[2] == pytest.approx(steps_s[1], rel=0.005)


@pytest.mark.parametrize("jitter", [0, None, 0.01])
@pytest.mark.parametrize("name", ["a pipeline", "bounded staleness"])
def test_the_resolved_scenario_is_as_uneven(name, jitter):
    first = simdist.predict(JOBS[name] | {"cluster.jitter": jitter})
    assert simdist.predict(first.to_dict()["scenario"]).step_s == first.step_s
