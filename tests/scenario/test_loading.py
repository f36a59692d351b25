import json
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from simdist import ScenarioError, collective_time, override, predict
from simdist.scenario.loading import load, to_mapping

SMALL = {"model": "vgg16", "cluster": {"gpu": "t4"}}
DATASHEET = {"memory_gib": 16, "mem_bw_gbs": 900, "fp32_tflops": 15.7}
FULL = """\
name: 2024
model: vgg16
cluster:
  gpu: v100-16gb-sxm
  nodes: 4
  interconnect: nvlink-mesh
  network: {kind: ethernet, bandwidth: 1 Gb/s, latency: 0.1 ms}
  slow_gpus: {3: 0.5}
training: {micro_batch: 64, precision: bf16}
sync: {kind: ps, servers: 4, bucket: 25 MiB, overlap: no}
compare:
  link:
    as written:
    2.5 Gb: {cluster: {network: {bandwidth: 2.5 Gb/s}}, sync.servers: null}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="s.yaml"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        return name

    return write


def faults(source, overrides=None):
    with pytest.raises(ScenarioError) as caught:
        override(source, overrides or {})
    return caught.value.problems


def test_reads_each_value_as_its_key_means_it(write):
    scenario = load(write(FULL))
    assert (scenario.name, scenario.model.name, scenario.cluster.nodes) == ("2024", "vgg16", 4)
    assert scenario.cluster.interconnect.kind == "nvlink-mesh"
    assert (scenario.cluster.network.bandwidth, scenario.cluster.network.latency) == (125e6, 1e-4)
    assert scenario.cluster.slow_gpus == {3: 0.5}
    assert scenario.sync.overlap is False
    assert scenario.compare == {
        "link": {"as written": {}, "2.5 Gb": {"cluster.network.bandwidth": "2.5 Gb/s", "sync.servers": None}}
    }


@pytest.mark.parametrize("changes", [{}, {"cluster.gpu": DATASHEET}])
def test_a_scenario_survives_json(write, changes):
    scenario = load(write(FULL), changes)
    dumped = json.dumps(to_mapping(scenario))
    assert load(json.loads(dumped)) == load(write(dumped, "s.json")) == scenario


def test_dotted_keys_letter_case_and_stray_spaces_change_nothing():
    tidy = SMALL | {"training": {"precision": "bf16", "micro_batch": 8}}
    untidy = {"Model": " VGG16", "cluster.GPU ": "T4", "training": {"Precision": "BF16 ", "micro-batch": "8"}}
    assert load(untidy | {"sync": "All-Reduce"}) == load(tidy)


def test_takes_numbers_from_numpy_and_pandas():
    cluster = load(SMALL, {"cluster.nodes": np.int64(4), "cluster.gpus_per_node": np.float64(2)}).cluster
    assert (cluster.nodes, cluster.gpus_per_node) == (4, 2)


def test_null_leaves_the_default():
    assert load(SMALL | {"seed": None, "sync": None, "parallel": {"tensor": None}}) == load(SMALL)


def test_an_override_changes_only_the_keys_that_it_names(write):
    scenario = override(
        load(write(FULL)), {"cluster.network": "roce", "sync.servers": None, "training": None}
    )
    assert (scenario.cluster.network.kind, scenario.cluster.network.bandwidth) == ("roce", 125e6)
    assert (scenario.sync.kind, scenario.sync.servers) == ("ps", None)
    assert scenario.training.micro_batch is None


def test_naming_a_model_replaces_the_old_one_but_a_shape_key_adjusts_it():
    shaped = load(SMALL | {"model": {"layers": 2, "hidden": 64}})
    named = override(shaped, {"model": "gpt2"})
    assert named.model.model_dump(exclude_none=True) == {"name": "gpt2"}
    assert override(named, {"model.layers": 3}).model.name == "gpt2"
    assert override(named, {"model.mlp": [4, 2]}).model.model_dump(exclude_none=True) == {"mlp": (4, 2)}


def test_a_datasheet_and_a_name_replace_each_other():
    custom = override(load(SMALL), {"cluster.gpu": DATASHEET})
    assert override(custom, {"cluster.gpu.memory_gib": 32}).cluster.gpu.memory_gib == 32
    assert override(custom, {"cluster.gpu": "k80"}).cluster.gpu == "k80"


def test_a_path_is_relative_to_what_names_it(write):
    text = "model: {profile: a.csv}\ncluster: dgx-h100\ncompare: {q: {b: {model.profile: b.csv}}}"
    path, here = write(text, "jobs/s.yaml"), Path.cwd()
    assert load(path).model.profile == str(here / "jobs/a.csv")
    assert load(path).compare["q"]["b"] == {"model.profile": str(here / "jobs/b.csv")}
    assert load(path, {"model.profile": Path("c.csv")}).model.profile == str(here / "c.csv")


def test_every_fault_is_reported_at_once_in_reading_order(write):
    text = """\
model: {nmae: vgg16}
cluster:
  gpu: {memory_gib: 0, mem_bw_gbs: 900}
  network: {bandwidth: 100}
  precision: bf16
training: {micro_batch: 2.5}
baselines: 3
compare:
  strategy:
    many: {sync.servers: 0}
"""
    expected = [
        ("s.yaml:1", "model.nmae", "model.name"),
        ("s.yaml:3", "cluster.gpu.memory_gib", "0"),
        ("s.yaml:3", "cluster.gpu.fp32_tflops", "missing"),
        ("s.yaml:4", "cluster.network.bandwidth", "100 Gb/s"),
        ("s.yaml:5", "cluster.precision", "training.precision"),
        ("s.yaml:6", "training.micro_batch", "2.5"),
        ("s.yaml:7", "baselines", "step_s"),
        ("s.yaml:10", "compare.strategy.many.sync.servers", "1"),
        ("arguments", "sync.knid", "sync.kind"),
    ]
    for problem, (where, key, named) in zip(faults(write(text), {"sync.knid": "ps"}), expected, strict=True):
        assert (problem.where, problem.key) == (where, key) and named in problem.cause


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cluster.nodes": True}, "true"),
        ({"cluster.nodes": "1.000"}, "ambiguous"),
        ({"cluster.nodes": "1,024"}, "1024"),
        ({"cluster.nodes": [1, 2]}, "list"),
        ({"cluster.jitter": "5 s"}, "5 s"),
        ({"input.samples_per_s": float("inf")}, "finite"),
        ({"cluster.slow_gpus": {"first": 0.5}}, "first"),
        ({"cluster.slow_gpus.3": 0.5}, "whole"),
        ({"cluster.gpu.memory_gib": 32}, "built-in"),
        ({"cluster.gpu": "t4", "cluster.gpu.sms": 40}, "datasheet"),
        ({"training.precision": "bf-61"}, "bf16?"),
        ({"training.batch_size": 8}, "training.micro_batch or training.global_batch"),
        ({"verison": 1}, "version"),
        ({"inlcude": "base.yaml"}, "include"),
        ({"training": "fast"}, "micro_batch"),
        ({"sync.overlap": 2}, "false"),
        ({"sync": "ps", "sync.kind": "ps"}, "given twice"),
        ({"model.mlp": [8]}, "2"),
        ({"model": None}, "model: missing"),
        ({"compare": {"link": {}}}, "answers"),
    ],
)
def test_says_the_cause(changes, cause):
    assert cause in str(faults(SMALL, changes)[0])


def test_names_are_checked_beside_other_faults(write):
    path = write("seed: -1\nmodel: vgg\ncluster: dgx-h100\ncompare: {q: {a: {model: bert}}}")
    assert [(problem.where, problem.key) for problem in faults(path)] == [
        ("s.yaml:1", "seed"),
        ("s.yaml:2", "model.name"),
        ("s.yaml:4", "compare.q.a.model.name"),
    ]


def test_a_problem_that_only_resolving_finds_is_placed_where_its_key_was_written(write):
    with pytest.raises(ScenarioError) as caught:
        predict(write("model: gpt2\ncluster: {gpu: t4, gpus_per_node: 4}\nparallel:\n  tensor: 8"))
    assert {problem.where for problem in caught.value.problems} == {"s.yaml:4"}


def test_a_cluster_loads_alone():
    cluster = {"gpu": "t4", "nodes": 2, "gpus_per_node": 1, "network.bandwidth": "8 Gb/s"}
    assert 1 < collective_time(cluster, "send_recv", "1 GB") < 2
    with pytest.raises(ScenarioError, match=r"cluster\.nodes"):
        collective_time(cluster | {"nodes": 0}, "send_recv", "1 GB")


def test_an_example_loads_by_name_unless_a_file_has_that_name(write):
    assert load("vgg16-links") == load(Path(__file__).parents[2] / "scenarios" / "vgg16-links.yaml")
    assert "vgg16-links" in faults("vgg16-link")[0].cause
    assert load(write(FULL, "vgg16-links")).name == "2024"


def test_a_damaged_file_loads_or_is_refused_but_never_crashes(write):
    rng, loaded = random.Random(0), []
    for _ in range(300):
        at = rng.randrange(len(FULL))
        damage = rng.choice([*":{}[],-&*!%'\"\n\t\0?|", "", "null", "1e999", "<<: ", "\\U"])
        with suppress(ScenarioError):
            loaded.append(load(write(FULL[:at] + damage + FULL[at + rng.randrange(6) :])))
    assert 0 < len(loaded) < 150
    assert all(load(to_mapping(scenario)) == scenario for scenario in loaded)
