"""`include` lays a scenario over other files."""

from pathlib import Path

import pytest

from simdist import ScenarioError, override, predict
from simdist.scenario.loading import baseline_run, load


@pytest.fixture
def write(tmp_path):
    def written(name, text):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    return written


def refusal(source, overrides=None):
    with pytest.raises(ScenarioError) as caught:
        load(source, overrides or {})
    return str(caught.value)


def test_own_keys_win_then_later_files(write):
    write("a.yaml", "model: vgg16\ncluster: {gpu: t4, nodes: 2, gpus_per_node: 2}\nsync.bucket: 1 MB")
    write("b.yaml", "cluster: {nodes: 3, gpus_per_node: 3}\nsync.bucket: null")
    scenario = load(write("job.yaml", "cluster.nodes: 4\ninclude: [a.yaml, b.yaml]"))
    assert (scenario.cluster.gpu, scenario.cluster.gpus_per_node, scenario.cluster.nodes) == ("t4", 3, 4)
    assert scenario.sync.bucket is None


def test_paths_stay_with_their_file_and_calibrations_add_up(write, tmp_path):
    write("site/links.yaml", "model.profile: layers.csv\ncluster.calibration: nccl.json")
    scenario = load(write("job.yaml", "include: site/links.yaml\ncluster.calibration: gpu.json"))
    assert scenario.model.profile == str(tmp_path / "site/layers.csv")
    assert scenario.cluster.calibration == (str(tmp_path / "site/nccl.json"), str(tmp_path / "gpu.json"))


def test_baselines_add_up_once_and_null_drops_them(write):
    write("runs.yaml", "baselines: [{step_s: 2}]")
    write("site.yaml", "include: runs.yaml\nmodel: vgg16\ncluster.gpu: t4")
    both = load(write("job.yaml", "include: [runs.yaml, site.yaml]\nbaselines: [{step_s: 1}]"))
    assert [baseline.step_s for baseline in both.baselines] == [1, 2]
    assert load(write("none.yaml", "include: site.yaml\nbaselines: null")).baselines == ()


def test_an_included_baseline_keeps_the_keys_of_its_file(write):
    write("past.yaml", "model: {layers: 2, hidden: 256}\ncluster.gpu: t4\nbaselines: [{step_s: 1}]")
    job = write("job.yaml", "include: past.yaml\nmodel: gpt2\ncluster.gpu: a10\ntraining.seq_len: 64")
    run = baseline_run(load(job), 0)
    assert (run.model.name, run.model.layers, run.cluster.gpu, run.training.seq_len) == (None, 2, "t4", None)


def test_the_resolved_scenario_stands_alone(write):
    site = write("site.yaml", "cluster: {gpu: t4, gpus_per_node: 1}")
    result = predict({"include": str(site), "model": "alexnet"}).to_dict()
    site.unlink()
    assert predict(result["scenario"]).step_s == result["step_s"]


def test_a_fault_is_placed_in_the_file_that_has_it(write):
    site = write("site.yaml", "cluster:\n  gpu: t4\n  nodes: 0\nbaselines:\n  - step_s: -1")
    lines = refusal(write("job.yaml", "include: site.yaml\nmodel: vgg16\nbaselines: [{step_s: 1}]"))
    assert f"{site}:3: cluster.nodes:" in lines
    assert f"{site}:5: baselines.2.step_s" in lines


def test_what_cannot_be_included_is_refused_where_it_is_named(write):
    job = write("job.yaml", "model: vgg16\ninclude: other.yaml")
    assert refusal(job).startswith(f"{job}:2: include: {job.with_name('other.yaml')}: ")
    other = write("other.yaml", "include: job.yaml")
    assert refusal(job).startswith(f"{other}:1: include: {job} includes itself")
    chain = [write(f"{level}.yaml", f"include: {level + 1}.yaml") for level in range(12)]
    assert "more than 8 deep" in refusal(chain[0])


def test_only_a_scenario_includes():
    job = {"model": "vgg16", "cluster.gpu": "t4"}
    assert refusal(job, {"include": "a.yaml"}).startswith("--set: include:")
    assert "baselines.1.set" in refusal(job | {"baselines": [{"step_s": 1, "set": {"include": "a.yaml"}}]})
    assert "include: expected" in refusal(job | {"include": {"a": 1}})


def test_an_example_is_included_by_name_unless_a_file_has_that_name(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    varied = {"include": "resnet50", "cluster.nodes": 2}
    assert load(varied) == load("resnet50", {"cluster.nodes": 2})
    assert "cannot be read" in refusal({"include": "resnet50.yaml"})
    write("resnet50", "model: alexnet\ncluster: {gpu: t4}")
    assert load(varied).model.name == "alexnet"


def test_including_a_whole_scenario_changes_it_as_an_override_does(write):
    past = write("past.yaml", "model: vgg16\ncluster: {gpu: t4, nodes: 2}\nbaselines: [{step_s: 3}]")
    changes = {"sync.compression": "fp16", "training.micro_batch": 16}
    included = load({"include": past} | changes)
    assert baseline_run(included, 0) == baseline_run(load(past), 0)
    assert predict(included).step_s == predict(override(past, changes)).step_s < 0.7 * predict(past).step_s


def test_a_fragments_baselines_take_the_rest_from_the_including_file(write):
    log = write("log.yaml", "cluster.gpu: t4\nbaselines: [{step_s: 3}]")
    run = baseline_run(load({"include": log, "model": "vgg16", "sync.compression": "fp16"}), 0)
    assert (run.model.name, run.sync.compression.kind) == ("vgg16", "fp16")


PAST = "model: vgg16\ncluster: {gpu: t4, nodes: 2}\nbaselines: [{step_s: 3}]"


@pytest.mark.parametrize(
    "order", [("past", "half"), ("half", "past"), ("halved", "again"), ("again", "halved")]
)
def test_no_other_file_rewrites_a_whole_scenarios_runs(write, order):
    texts = {
        "past": PAST,
        "half": "sync.compression: fp16",
        "halved": "include: past.yaml\nsync.compression: fp16",
        "again": "include: past.yaml\nbaselines: [{step_s: 3.1}]",
    }
    paths = {name: write(f"{name}.yaml", text) for name, text in texts.items()}
    job = load({"include": [paths[name] for name in order]})
    assert job.sync.compression.kind == "fp16" and len(job.baselines) == 1 + ("again" in order)
    assert all(
        baseline_run(job, n) == baseline_run(load(paths["past"]), 0) for n in range(len(job.baselines))
    )


def test_a_run_keeps_its_calibration_and_the_device_that_it_names(write):
    measured = Path(__file__).parents[1] / "stored" / "v1" / "calibration.json"
    past = write("past.yaml", f"model: vgg16\ncluster.calibration: {measured}\nbaselines: [{{step_s: 3}}]")
    job = load({"include": past, "cluster.gpu": "t4", "cluster.calibration": "newer.json"})
    assert len(job.cluster.calibration) == 2
    assert baseline_run(job, 0) == baseline_run(load(past), 0)
