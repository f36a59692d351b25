"""Memory over the step, and what is said of a job that its host alone cannot hold."""

import numpy as np
import pytest

import simdist
from simdist.views.curves import sweep_view
from simdist.views.terminal import plain

GIB = 2**30
SMALL = {"model": "gpt2", "cluster.preset": "dgx-h100", "training.micro_batch": 2}
ALONE = SMALL | {"cluster.gpus_per_node": 1, "software.model_code": "transformers"}
PIPED = SMALL | {"parallel.pipeline": 4, "training.accumulation": 32}
FOR_EACH = ALONE | {"software.fused_optimizer": False, "training.seq_len": 16}
OFFLOADED = SMALL | {"cluster.gpus_per_node": 2, "software": "deepspeed", "sync.sharding": "zero2"}
OFFLOADED |= {"training.offload": True}
SMALL_HOST = OFFLOADED | {"cluster.host_memory": "1 GiB"}
JOBS = {
    "QLoRA": "fine-tune",
    "ResNet-50": "resnet50",
    "a profile": "vgg16-links",
    "a parameter count": {"model.parameters": "340M", "cluster.gpu": "t4", "baselines": [{"step_s": 1}]},
    "servers": {"model": "alexnet", "cluster.gpu": "t4", "sync": {"kind": "ps", "servers": 2}},
    "for-each Adam": FOR_EACH,
    "FSDP": SMALL | {"sync.sharding": "zero3", "training.accumulation": 8},
    "offloaded": OFFLOADED,
    "activations offloaded": ALONE | {"training.offload_activations": True},
    "with a baseline": ALONE | {"baselines": [{"step_s": 0.1}]},
    "thinned": PIPED | {"parallel.schedule": "gpipe", "training.accumulation": 256},
    "interleaved": PIPED | {"parallel.virtual_stages": 2},
    **{name: PIPED | {"parallel.schedule": name} for name in ("1f1b", "zero-bubble-1p", "zero-bubble-v")},
}


def drawn(job):
    prediction = simdist.predict(job)
    figure = simdist.plot(prediction, "memory-timeline")
    return prediction, figure, [trace for trace in figure.data if trace.stackgroup]


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_the_highest_point_is_the_predicted_peak_and_is_marked(job):
    prediction, figure, areas = drawn(job)
    places, live = np.array(areas[0].x), np.array([area.y for area in areas]) * GIB
    totals, (mark,) = live.sum(axis=0), figure.layout.annotations
    assert totals.max() == pytest.approx(prediction.memory_bytes, abs=4)  # each part is rounded
    assert mark.y * GIB == pytest.approx(totals.max(), abs=4) and prediction.memory_peak in mark.text
    assert totals[places == mark.x].max() == pytest.approx(totals.max(), abs=4)
    assert live.min() > -1 and (np.diff(places) >= 0).all() and len(places) < 1300
    levels = [trace.y[0] * GIB for trace in figure.data if not trace.stackgroup]
    assert levels == [prediction.memory_needed_bytes, prediction.memory_capacity_bytes]


@pytest.mark.parametrize(("job", "phase"), [(FOR_EACH, "optimizer"), ("resnet50", "backward")])
def test_the_peak_stands_in_its_phase(job, phase):
    prediction, figure, _ = drawn(job)
    (backward,) = figure.layout.shapes
    assert figure.layout.xaxis.ticktext == ("forward", "backward", "optimizer")
    start, end = (backward.x0, backward.x1) if phase == "backward" else (backward.x1, np.inf)
    assert phase in prediction.memory_peak and start <= figure.layout.annotations[0].x < end


def test_the_axis_says_when_it_leaves_micro_batches_out():
    assert "2 of its 8" in drawn(JOBS["FSDP"])[1].layout.xaxis.title.text
    assert " of its " not in drawn(ALONE)[1].layout.xaxis.title.text


def test_a_host_that_is_too_small_is_blamed_and_the_gpu_is_not():
    prediction = simdist.predict(SMALL_HOST)
    assert prediction.fits is False and prediction.memory_needed_bytes < prediction.memory_capacity_bytes
    (over,) = [line for line in str(prediction).splitlines() if line.startswith("Out of")]
    assert "host" in over and "of 1 GiB" in over and "Fits" not in str(prediction)

    report = simdist.report(SMALL_HOST, gpus=2, workers=1)
    assert "host memory" in report.headline and "GPU" not in report.headline
    assert "does not fit in 1 GiB" in report.html and "does not fit in 79" not in report.html

    planned = SMALL_HOST | {
        "run.samples": "1M",
        "price.gpu_hour": 1,
        "plan": {"gpus": [2], "layout": "written"},
    }
    (why,) = simdist.plan(planned, workers=1).summary
    assert "a host needs" in why and "a GPU needs" not in why


def test_a_report_doubts_a_host_that_is_nearly_full():
    needed = simdist.predict(OFFLOADED).host_memory_bytes
    over = simdist.report(OFFLOADED | {"cluster.host_memory": f"{needed - 1000} B"}, gpus=2, workers=1)
    assert "probably" in over.headline and "host memory" in over.headline


def test_a_sweep_lists_the_peak_and_the_host_and_resumes_with_them(tmp_path):
    vary, out = {"training.offload": [False, True]}, tmp_path / "results.csv"
    frame, prediction = simdist.sweep(SMALL_HOST, vary, out=out, workers=1), simdist.predict(SMALL_HOST)
    plainly, offloaded = frame.to_dict("records")
    assert (plainly["host_memory_bytes"], plainly["fits"], offloaded["fits"]) == (0, True, False)
    for name in ("memory_peak", "host_memory_bytes", "host_capacity_bytes"):
        assert offloaded[name] == getattr(prediction, name)
    assert {
        part: offloaded[f"memory_{part}_bytes"] for part in prediction.memory_by_part
    } == prediction.memory_by_part
    assert simdist.sweep(SMALL_HOST, vary, out=out, workers=1).equals(frame)
    table = plain(*sweep_view(frame.astype(object).where(frame.notna(), None).to_dict("records")))
    assert "host memory" in table and "GPU memory" not in table


@pytest.mark.parametrize(
    ("key", "value"),
    [("base_weights", "nf4"), ("lora_targets", "qv"), ("master_weights", "none"), ("lora_dropout", 0.1)],
)
def test_a_plan_says_when_its_options_are_not_the_same_fine_tune(key, value):
    machines = {"one": {}, "other": {f"training.{key}": value}}
    job = ALONE | {"training.lora_rank": 8, "run.samples": "1M", "price.gpu_hour": 1}
    plan = simdist.plan(job | {"plan": {"gpus": [1], "layout": "written", "machines": machines}}, workers=1)
    assert any("not the same training" in one and f"training.{key}" in one for one in plan.warnings)
