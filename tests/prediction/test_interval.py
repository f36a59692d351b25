import math

import pytest

import simdist
from simdist import override
from simdist.files.yaml_reader import parse
from simdist.hardware.gpus import find_gpu
from simdist.job.resolve import resolve
from simdist.prediction.exposure import Exposure, Wait
from simdist.prediction.interval import VALIDATED_GENERATIONS, VALIDATED_GPUS, bounds, unvalidated
from simdist.studies.validate.validation import shipped_runs, size_of

JOB = {
    "model": "vgg16",
    "cluster.gpu": "v100-16gb-sxm",
    "cluster.nodes": 4,
    "cluster.network.bandwidth": "10 Gb/s",
}
DECODER = {
    "model": "llama3-8b",
    "cluster.gpu": "h100-sxm",
    "cluster.gpus_per_node": 1,
    "training.seq_len": 4096,
}
SPREADS = {"blind_spread": 0.1, "rdma_spread": 0.5, "measured_share": 0.2, "slow_skew": 1.0}


def width(scenario):
    prediction = simdist.predict(scenario)
    assert prediction.step_s_low < prediction.step_s < prediction.step_s_high
    return prediction.step_s_high / prediction.step_s_low


def test_compute_alone_gives_the_normal_deciles():
    low, high = bounds(Exposure({}, {}), SPREADS)
    assert (low, high) == pytest.approx((math.exp(-0.12816), math.exp(0.12816)))


def test_hidden_traffic_can_only_make_a_run_slower():
    hidden = {"rdma": Wait(exposed=0.0, busy=0.9, doubt=1.0)}
    low, high = bounds(Exposure(hidden, {}), SPREADS | {"blind_spread": 0.0})
    assert (low, high) == pytest.approx((1.0, 0.9 * math.exp(1.2816 * 0.5)))


def test_a_skew_moves_the_slow_end_out_and_the_fast_end_in():
    low, high = bounds(Exposure({}, {}), SPREADS | {"slow_skew": 4.0})
    assert (low, high) == pytest.approx((math.exp(-0.12816 / 2), math.exp(0.12816 * 2)))


def piloted(slowness, repeats=1):
    """A job on 16 nodes whose two-node pilot took so many times as long as it should, and that pilot."""
    job = {"model": "resnet50", "cluster.preset": "dgx-1-v100", "training.micro_batch": 128}
    one, two = ({"cluster.nodes": nodes} for nodes in (1, 2))
    baselines = [{"step_s": simdist.predict(job | one).step_s, "set": one}]
    baselines += [{"step_s": slowness * simdist.predict(job | two).step_s, "set": two}] * repeats
    large, pilot = (simdist.predict(job | {"cluster.nodes": n, "baselines": baselines}) for n in (16, 2))
    assert pilot.step_s == pytest.approx(baselines[-1]["step_s"])
    return large


@pytest.mark.parametrize("slowness", [1.15, 1.3, 1.5])
def test_one_odd_pilot_widens_the_interval_of_larger_jobs_more_than_it_moves_them(slowness):
    usual, odd = piloted(1), piloted(slowness)
    widening = odd.step_s_high / odd.step_s_low / (usual.step_s_high / usual.step_s_low)
    assert 1 <= odd.step_s / usual.step_s < widening


def test_a_slow_pilot_is_believed_once_it_is_repeated_or_far_too_slow():
    usual_s = piloted(1).step_s
    assert piloted(1.15).step_s < 1.15 * usual_s < piloted(1.15, repeats=4).step_s
    assert piloted(4).step_s_low > 3 * usual_s
    assert ["odd one" in str(piloted(*how).warnings) for how in ([1.15], [1.15, 4], [4])] == [
        True,
        False,
        False,
    ]


def test_the_measurement_to_make_next_leaves_about_the_interval_that_it_promised():
    advice = simdist.predict(JOB).next_measurement
    pilots = [run["set"] for run in parse(advice.command, "advice")["baselines"]]
    assert pilots == [{"cluster.nodes": nodes, "cluster.gpus_per_node": "8"} for nodes in "12"]
    baselines = [{"step_s": simdist.predict(JOB | run).step_s, "set": run} for run in pilots]
    assert (
        width(JOB) > advice.high / advice.low == pytest.approx(width(JOB | {"baselines": baselines}), rel=0.1)
    )


def test_a_pilot_is_not_promised_to_settle_the_links_inside_a_node():
    job = {"model": "bert-base", "cluster": {"preset": "aws-g4dn.12xlarge", "nodes": 8}}
    job |= {"training": {"micro_batch": 32, "seq_len": 384}}
    assert "calibrate links" in simdist.predict(job).next_measurement.command


def test_nobody_is_told_to_time_a_job_that_does_not_fit():
    advice = simdist.predict(DECODER | {"model": "llama3-70b", "training.lora_rank": 8}).next_measurement
    assert advice is None or "baselines" not in advice.command


def test_a_fast_wire_does_not_narrow_the_interval_of_sockets_that_cannot_fill_it():
    fast = JOB | {"cluster.network": {"kind": "ethernet", "bandwidth": "100 Gb/s"}}
    del fast["cluster.network.bandwidth"]
    assert width(fast | {"cluster.network.achieved": "40 Gb/s"}) == pytest.approx(width(fast), rel=0.15)


def test_a_timed_job_has_no_doubt_left_about_its_links_even_if_it_was_slow():
    slow = simdist.predict(JOB | {"baselines": [{"step_s": 1.4 * simdist.predict(JOB).step_s}]})
    assert slow.breakdown_s["unexplained"] and slow.step_s_high < 1.15 * slow.step_s


def test_a_lone_slow_pilot_is_to_be_set_beside_a_smaller_run():
    two = {"cluster.nodes": 2}
    baselines = [{"step_s": 3 * simdist.predict(JOB | two).step_s, "set": two}]
    assert "{cluster.nodes: 1," in simdist.predict(JOB | {"baselines": baselines}).next_measurement.command


def test_a_job_that_was_timed_needs_no_further_measurement():
    timed = JOB | {"baselines": [{"step_s": simdist.predict(JOB).step_s}]}
    assert simdist.predict(timed).next_measurement is None


def test_an_unmeasured_network_widens_the_interval():
    assert width(JOB) > width(JOB | {"cluster.network.achieved": "4 Gb/s"})
    assert width(JOB) > width(JOB | {"cluster.nodes": 1})


def test_each_baseline_narrows_the_interval():
    runs = [{"cluster.nodes": 1, "cluster.gpus_per_node": 1}, {"cluster.nodes": 2}]
    baselines = [{"step_s": simdist.predict(JOB | run).step_s, "set": run} for run in runs]
    assert width(JOB) > width(JOB | {"baselines": baselines[:1]}) > width(JOB | {"baselines": baselines})


def test_a_baseline_of_another_model_does_not_anchor_this_one():
    alone = JOB | {"cluster.nodes": 1}
    other = {"step_s": simdist.predict(alone | {"model": "resnet50"}).step_s, "set": {"model": "resnet50"}}
    assert width(alone | {"baselines": [other]}) == pytest.approx(width(alone), rel=0.02)


def test_going_beyond_the_published_runs_is_warned_of():
    assert not simdist.predict(JOB).warnings
    (warning,) = simdist.predict(JOB | {"cluster.nodes": 4096}).warnings
    assert f"more than {VALIDATED_GPUS:,} GPUs" in warning


def test_the_validated_range_is_what_the_shipped_tables_cover():
    runs = [
        run for name in ("scaling", "transformers", "finetuning", "frontier") for run in shipped_runs(name)
    ]
    assert max(size_of(run)[0] for run in runs) == VALIDATED_GPUS
    assert {find_gpu(run.values["cluster.gpu"]).generation for run in runs} == set(VALIDATED_GENERATIONS)


def test_no_published_fine_tune_is_said_to_be_unlike_the_published_runs():
    assert not any(unvalidated(resolve(override(run.values, {}))) for run in shipped_runs("finetuning"))


@pytest.mark.parametrize(
    "change",
    [{"training.optimizer": "muon"}, {"training.lora_rank": 8, "training.base_weights": "int8"}],
)
def test_a_way_to_fine_tune_that_no_published_run_has_is_unvalidated(change):
    assert len(unvalidated(resolve(override(DECODER, change)))) == 1


@pytest.mark.parametrize("change", [{"software.model_code": "transformers"}, {"training.lora_rank": 8}])
def test_a_fine_tune_has_a_wider_interval_until_it_is_timed(change):
    job = DECODER | change
    baselines = [{"step_s": simdist.predict(job).step_s}]
    assert width(job) > width(DECODER) > width(job | {"baselines": baselines})


def test_no_run_is_expected_to_outpace_its_loader():
    prediction = simdist.predict(JOB | {"input.samples_per_s": 5})
    assert prediction.samples_per_s_interval[1] == pytest.approx(4 * 5)
    assert prediction.bottleneck == "input"
    # The loader hides every wait for gradients, which leaves only their drag on the kernels beside them.
    drag = resolve(override(JOB, {})).job.gradients.drag
    assert prediction.breakdown_s["gradient_sync"] <= drag * prediction.breakdown_s["compute"]
