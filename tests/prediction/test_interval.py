import math

import pytest

import simdist
from simdist import override
from simdist.hardware.gpus import find_gpu
from simdist.job.resolve import resolve
from simdist.prediction.interval import (
    VALIDATED_GENERATIONS,
    VALIDATED_GPUS,
    Exposure,
    LinkExposure,
    bounds,
    unvalidated,
)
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
SPREADS = {"blind_spread": 0.1, "host_spread": 0.4, "network_spread": 0.5, "measured_link_share": 0.2}


def width(scenario):
    prediction = simdist.predict(scenario)
    assert prediction.step_s_low < prediction.step_s < prediction.step_s_high
    return prediction.step_s_high / prediction.step_s_low


def test_compute_alone_gives_the_normal_deciles():
    low, high = bounds(Exposure({}, host=0.0, anchored=False, doublings=0.0), SPREADS)
    assert (low, high) == pytest.approx((math.exp(-0.12816), math.exp(0.12816)))


def test_hidden_traffic_can_only_make_a_run_slower():
    hidden = {"network": LinkExposure(exposed=0.0, busy=0.9, doubt=1.0)}
    low, high = bounds(Exposure(hidden, 0.0, False, 0.0), SPREADS | {"blind_spread": 0.0})
    assert (low, high) == pytest.approx((1.0, 0.9 * math.exp(1.2816 * 0.5)))


def test_an_unmeasured_network_widens_the_interval():
    assert width(JOB) > width(JOB | {"cluster.network.achieved": "9 Gb/s"})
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
