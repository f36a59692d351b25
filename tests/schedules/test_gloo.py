"""Where Gloo moves other bytes than NCCL, or moves them later."""

import pytest

from tests.schedules.rig import COMPUTE_S, GB, near

pytestmark = pytest.mark.usefixtures("ideal_software")

ON_CPUS = {"cluster.gpu": "cpu", "cluster.nodes": 2, "training.optimizer": "sgd"}


@pytest.mark.parametrize(("transport", "scatter_s"), [("nccl", 0.75), ("gloo", 1.5)])
def test_its_reduce_scatter_is_a_whole_all_reduce(run, transport, scatter_s):
    result = run(
        {"software": "other", "sync.sharding": "zero1", "sync.overlap": False, "sync.transport": transport}
    )
    assert result.step_s == near(COMPUTE_S + scatter_s + 0.75)


def test_a_stage_receives_nothing_while_it_works(run):
    """Each of the four micro-batches costs the second stage its transfer and its pass, each way."""
    gpipe = {"parallel.pipeline": 2, "parallel.schedule": "gpipe", "training.accumulation": 4}
    result = run(ON_CPUS | gpipe, gigabytes=(1e-6, 1e-6), output_bytes=0.25 * GB)
    assert result.step_s == near((4 + 1) * COMPUTE_S / 2 + 2 * 4 * 0.25)
