import csv
import json
from pathlib import Path

import pytest

import simdist
from tests.importing.reading import read_file
from tests.support.traces import MAIN, Recording, recorded

SAMPLE = Path(__file__).parent / "samples" / "torch-trace.json"
INPUTS = Path(__file__).parents[3] / "shared" / "inputs"


@pytest.fixture
def read(tmp_path):
    def read(document, **given):
        (tmp_path / "trace").write_text(json.dumps(document))
        return read_file(tmp_path / "trace", {f"training.{key}": value for key, value in given.items()})

    return read


def without(document, unwanted):
    return document | {"traceEvents": [event for event in document["traceEvents"] if not unwanted(event)]}


def milliseconds(times_s):
    return {name: round(time_s * 1e3, 1) for name, time_s in times_s.items() if time_s > 1e-4}


def says(result, words):
    return any(words in warning for warning in result.warnings)


def predicted(result, folder, fitted=True):
    [run] = result.runs
    scenario = result.settings | {"cluster.gpus_per_node": run.gpus}
    if result.profile:
        (folder / "profile.csv").write_text(result.profile)
        scenario["model.profile"] = str(folder / "profile.csv")
    return simdist.predict(scenario | {"baselines": [{"step_s": run.step_s}] * fitted}).to_dict()


def test_a_data_parallel_step():
    result = read_file(SAMPLE)
    assert result.facts["step_s"] == pytest.approx(0.011)
    assert result.facts["host_step_s"] < 0.001
    assert result.facts["samples_per_s"] == pytest.approx(2 * 16 / 0.011)
    split = {"forward": 3, "backward": 6, "optimizer": 1, "communication": 1}
    assert milliseconds(result.facts["split_s"]) == split
    assert result.facts["communication_s"] == pytest.approx(0.003)
    assert result.facts["gradient_bytes"] == 4 * (128 * 64 + 10 * 128)
    assert result.runs[0].gpus == 2
    assert result.settings == {
        "cluster.gpu": "a100-80gb-sxm",
        "training.micro_batch": 16,
        "training.accumulation": 1,
        "training.precision": "fp32",
        "training.optimizer": "adam",
    }
    assert not result.warnings


@pytest.mark.parametrize(("modules", "names"), [(True, ["Linear_0", "Linear_1"]), (False, ["linear"] * 2)])
def test_backward_kernels_and_gradients_go_to_their_layers(read, modules, names):
    rows = list(csv.DictReader(read(recorded(modules=modules)).profile.splitlines()))
    assert [row["name"] for row in rows] == names
    columns = ("forward_s", "backward_s", "param_bytes", "output_bytes")
    figures = [[float(row[column]) for column in columns] for row in rows]
    assert figures == [[0.001, 0.002, 4 * 128 * 64, 4 * 16 * 128], [0.002, 0.004, 4 * 10 * 128, 4 * 16 * 10]]


def test_the_profile_alone_predicts_the_traced_compute(read, tmp_path):
    prediction = predicted(read(recorded()), tmp_path, fitted=False)
    assert prediction["breakdown_s"]["compute"] == pytest.approx(0.009)
    assert prediction["parameters"] == 128 * 64 + 10 * 128


def test_older_names_and_the_gpus_copy_of_a_marker_change_nothing(read):
    old = {"cpu_op": "Operator", "user_annotation": "Operator", "cuda_runtime": "Runtime", "kernel": "Kernel"}
    document = recorded()
    events = [event | {"cat": old[event["cat"]]} for event in document["traceEvents"]]
    events += [event | {"cat": "gpu_user_annotation", "dur": 10**6} for event in events]
    assert read(document | {"traceEvents": events[::-1]}).profile == read(document).profile
    assert read(document | {"traceEvents": events}).facts["step_s"] == pytest.approx(0.01)


def test_a_slow_first_step_and_a_last_stub_are_left_out(read):
    recording = Recording().step(load_us=900_000).step()
    recording.host_us += 5
    recording.span("ProfilerStep#99", recording.host_us - 5)
    facts = read(recording.document()).facts
    assert (facts["steps"], facts["step_s"]) == (2, pytest.approx(0.01))


def test_without_markers_the_optimizer_marks_the_steps(read):
    result = read(without(recorded(), lambda event: "ProfilerStep" in event["name"]))
    assert result.facts["step_s"] == pytest.approx(0.01)


@pytest.mark.parametrize("marks_each_pass", [False, True])
def test_an_accumulation_is_one_step(read, marks_each_pass):
    recording = Recording()
    for _ in range(4):
        if marks_each_pass:
            recording.step(update=False).step(update=False).step()
        else:
            recording.step(passes=3)
    result = read(recording.document())
    assert result.runs[0].step_s == pytest.approx(0.028)
    assert result.settings["training.accumulation"] == 3
    assert result.profile == read(recorded()).profile


def test_part_of_an_accumulation_is_no_baseline(read):
    result = read(Recording().step(update=False).step().step(update=False).step(update=False).document())
    assert not result.runs
    assert says(result, "two whole optimizer steps")


def test_a_loader_in_the_process_adds_to_the_step(read):
    result = read(recorded(load_us=20_000))
    assert milliseconds(result.facts["split_s"])["input"] == 20
    assert (result.settings["input.samples_per_s"], result.settings["input.prefetch"]) == (800, False)


def test_a_loaders_rate_is_never_shared_among_more_gpus_than_it_fed(read, tmp_path):
    assert read(recorded(load_us=20_000)).settings["cluster.gpus_per_node"] == 1
    larger = read_file(tmp_path / "trace", {"cluster.gpus_per_node": 4})
    assert larger.settings["input.samples_per_s"] == 4 * 800
    assert larger.runs[0].settings["input.samples_per_s"] == 800


def test_workers_that_deliver_in_bursts_count_with_their_mean(read):
    recording = Recording().step()
    for load_us in [60_000, 0, 0] * 2:
        recording.step(load_us, "MultiProcessing")
    result = read(recording.document())
    assert result.facts["step_s"] == pytest.approx(0.03, rel=0.01)
    assert result.settings["input.samples_per_s"] == pytest.approx(16 / 0.03, rel=0.01)
    assert result.settings["input.prefetch"]


def test_without_shapes_the_messages_give_the_models_size(read):
    result = read(recorded(world_size=2, shapes=False, collective="allreduce"), micro_batch=4)
    assert (result.profile, result.settings["model.parameters"], result.facts["batch"]) == (None, 9472, 4)
    assert [layer["backward_s"] for layer in result.facts["layers"]] == pytest.approx([0.002, 0.004])
    assert says(result, "record_shapes=True")


def test_a_rank_of_a_sharded_job_does_not_stand_for_the_model(read):
    result = read(recorded(world_size=2, collective="reduce_scatter"))
    assert (result.profile, result.facts["samples_per_s"]) == (None, None)
    assert "model.parameters" not in result.settings
    assert says(result, "reducescatter")


def test_a_gpu_run_without_kernels_is_not_taken_for_a_cpu_run(read):
    document = without(recorded(), lambda event: event["cat"] in ("kernel", "cuda_runtime"))
    result = read(document)
    assert (result.profile, result.facts["split_s"]) == (None, None)
    assert says(result, "ProfilerActivity.CUDA")
    on_cpu = read({"traceEvents": [event | {"tid": MAIN} for event in document["traceEvents"]]})
    assert on_cpu.settings["cluster.gpu"] == "cpu"
    assert on_cpu.profile


def test_inference_is_no_baseline(read):
    result = read(without(recorded(), lambda event: event["tid"] != MAIN and event["cat"] != "kernel"))
    assert not result.runs
    assert says(result, "no backward pass")


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([{"ph": "X", "cat": "v8", "name": "Compile", "ts": 0, "dur": 5}], " torch.profiler"),
        ([{"ph": "X", "pid": "CPU functions", "name": "mm", "ts": 0, "dur": 5}], "torch.autograd.profiler"),
        (without(recorded(), lambda event: event["cat"] == "cpu_op"), "ProfilerActivity.CPU"),
        (without(recorded(), lambda event: event["cat"] == "user_annotation"), "no whole step"),
    ],
)
def test_other_traces_are_refused_by_name(read, document, cause):
    with pytest.raises(simdist.ScenarioError, match=cause):
        read(document)


def indexed_traces():
    index = INPUTS / "index.csv"
    rows = csv.DictReader(index.read_text().splitlines()) if index.exists() else ()
    return {row["file"]: row["expected"] for row in rows if row["kind"] == "kineto-trace"}


@pytest.mark.parametrize("name", indexed_traces())
def test_real_traces_give_their_facts_and_predict_their_own_step(name, tmp_path):
    expected = dict(pair.split("=", 1) for pair in indexed_traces()[name].split(";"))
    result = read_file(INPUTS / name)
    facts = result.facts
    assert facts["gpu"] == expected["gpu"]
    assert facts["host_step_s"] * 1e3 == pytest.approx(float(expected["step_ms_median"]), abs=0.01)
    assert 0.99 < facts["step_s"] / facts["host_step_s"] < 1.2
    assert sum(facts["split_s"].values()) == pytest.approx(facts["step_s"])
    ours = facts | {"nccl_kernels": facts["communication_kernels"]}
    ours["allreduce_buckets_per_step"] = facts["gradient_messages"]
    ours["allreduce_elems_per_step"] = result.settings.get("model.parameters")
    counts = {key: int(value) for key, value in expected.items() if key in ours and value.isdecimal()}
    assert {key: ours[key] for key in counts} == counts
    if "resnet" in expected["model"]:
        prediction = predicted(result, tmp_path)
        assert prediction["step_s"] == pytest.approx(facts["step_s"], rel=0.01)
        assert prediction["parameters"] == (25_557_032 if "resnet50" in expected["model"] else 11_689_512)
