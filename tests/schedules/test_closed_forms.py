"""Whole steps against the textbook formulas."""

import pytest

import simdist
from tests.support.ideal import GB, cluster, no_overheads, scenario

F, B = 100.0, 200.0  # so long that NCCL's microseconds on each send vanish
CLOSE = 1e-5


@pytest.fixture(autouse=True)
def _ideal():
    with no_overheads():
        yield


def pipeline(folder, stages, batches, schedule, virtual=1, output_bytes=1, **on):
    """Each stage takes F forward and B backward, half of B for its weights' gradients."""
    layers = [(F / virtual, B / virtual, 4, output_bytes)] * (stages * virtual)
    parallel = {"pipeline": stages, "schedule": schedule, "virtual_stages": virtual}
    return simdist.predict(scenario(folder, layers, cluster(stages) | on, batches, parallel=parallel))


@pytest.mark.parametrize(("stages", "batches"), [(2, 4), (3, 6), (4, 12)])
@pytest.mark.parametrize(
    ("schedule", "virtual", "bubble_per_stage_s"),
    [
        ("gpipe", 1, F + B),
        ("1f1b", 1, F + B),
        ("interleaved", 2, (F + B) / 2),
        ("interleaved", 3, (F + B) / 3),
        ("zero-bubble-1p", 1, F),  # Qi et al.'s F + B − W, with all three equal
        ("zero-bubble-2p", 1, 0),  # and their F + B − 2W
        ("zero-bubble-v", 2, F / 2),  # a chunk's forward pass: the next step would have to fill that wait
        (
            "dualpipe-v",
            2,
            (F + B + B - 3 * B / 2) / 2,
        ),  # DeepSeek's F&B + B − 3W, of a chunk, with no overlap
    ],
)
def test_pipeline_bubbles(tmp_path, stages, batches, schedule, virtual, bubble_per_stage_s):
    result = pipeline(tmp_path, stages, batches, schedule, virtual)
    work_s, bubble_s = batches * (F + B), (stages - 1) * bubble_per_stage_s
    assert result.step_s == pytest.approx(work_s + bubble_s, rel=CLOSE)
    assert result.breakdown_s["compute"] == pytest.approx(work_s, rel=CLOSE)
    assert result.breakdown_s["bubble"] == pytest.approx(bubble_s, abs=CLOSE * work_s)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_fewer_micro_batches_than_stages(tmp_path, schedule):
    assert pipeline(tmp_path, 5, 2, schedule).step_s == pytest.approx((2 + 4) * (F + B), rel=CLOSE)


def test_a_slow_stage_sets_the_pace_of_gpipe(tmp_path):
    result = pipeline(tmp_path, 4, 8, "gpipe", slow_gpus={2: 0.5})
    assert result.step_s == pytest.approx((8 * 2 + 3) * (F + B), rel=CLOSE)


def test_sends_show_only_while_gpipe_fills_and_drains(tmp_path):
    send_s = simdist.collective_time(cluster(4), "send_recv", 20 * GB)
    result = pipeline(tmp_path, 4, 8, "gpipe", output_bytes=20 * GB)
    assert result.step_s == pytest.approx((8 + 3) * (F + B) + 2 * 3 * send_s, rel=CLOSE)


def replicas(folder, gradient_bytes, accumulation=1, **sync):
    """Four layers of 1 s and 2 s on two nodes, where all-reducing a gigabyte takes a second."""
    layers = [(1, 2, gradient_bytes, 1)] * 4
    return simdist.predict(scenario(folder, layers, cluster(2), accumulation, sync=sync))


@pytest.mark.parametrize(
    ("gradient_bytes", "sync", "exposed_s"),
    [
        (GB, {}, 1),  # all but the last layer's are hidden
        (3 * GB, {}, 4 * 3 - 3 * 2),  # the link is busy from the first layer's on
        (GB, {"bucket": "2 GB"}, 2),
        (GB, {"bucket": "100 GB"}, 4),
        (GB, {"overlap": False}, 4),
    ],
)
def test_buckets_hide_behind_the_backward_pass(tmp_path, gradient_bytes, sync, exposed_s):
    result = replicas(tmp_path, gradient_bytes, **sync)
    assert result.step_s == pytest.approx(12 + exposed_s)
    assert result.breakdown_s["gradient_sync"] == pytest.approx(exposed_s)
    assert result.busiest_link.utilisation == pytest.approx(4 * gradient_bytes / GB / (12 + exposed_s))


def test_accumulation_pays_for_the_gradients_once(tmp_path):
    result = replicas(tmp_path, 3 * GB, accumulation=5)
    assert (result.step_s, result.samples_per_s) == pytest.approx((5 * 12 + 6, 2 * 5 / 66))


def test_transfers_drag_the_work_that_they_overlap(tmp_path):
    # Three transfers of 1 s run beside work, which gets 0.8 s done in each.
    with no_overheads(drag=0.25):
        assert replicas(tmp_path, GB).step_s == pytest.approx(12 + 3 * 0.2 + 1)


def test_a_link_is_measured_over_whole_steps_when_steps_overlap(tmp_path):
    result = replicas(tmp_path, 100 * GB, priority=True)
    assert result.busiest_link.utilisation == pytest.approx(400 / result.step_s)


def test_a_slow_gpu_is_blamed_and_not_the_all_reduce_that_waits_for_it(tmp_path):
    result = simdist.predict(scenario(tmp_path, [(1, 2, GB, 1)], cluster(2) | {"slow_gpus": {1: 0.5}}))
    parts = {cause: seconds for cause, seconds in result.breakdown_s.items() if seconds}
    assert parts == pytest.approx({"compute": 3, "straggler": 3, "gradient_sync": 1})
