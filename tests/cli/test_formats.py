"""What one command takes or prints, its siblings do too."""

import csv
import json
from pathlib import Path

import pytest

import simdist as library

JOB = "--model gpt2 --gpu t4 --set cluster.gpus_per_node=2 --set training.global_batch=8"


def test_a_sweep_prints_its_rows_as_json(simdist):
    rows = json.loads(simdist(f"sweep {JOB} --gpus 1,2 --json").stdout)
    alone = json.loads(simdist(f"predict {JOB} --json").stdout)
    assert [row["gpus"] for row in rows] == [1, 2]
    assert all(rows[1][name] == alone[name] for name in ("step_s", "memory_needed_bytes"))


def test_a_search_prints_its_layouts_as_csv(simdist):
    first = next(csv.DictReader(simdist(f"search {JOB} --top 1 --csv").stdout.splitlines()))
    winner = json.loads(simdist(f"search {JOB} --top 1 --json").stdout)["layouts"][0]
    assert (first["place"], float(first["step_s"])) == ("1", winner["prediction"]["step_s"])


def test_a_plan_keeps_a_layout_key_that_is_set_as_a_search_does(simdist):
    Path("job.yaml").write_text(
        "model: gpt2\ncluster: {gpu: t4, gpus_per_node: 2}\nrun.tokens: 1B\nprice.gpu_hour: 1"
    )
    found = json.loads(simdist("plan job.yaml --set training.recompute=full --json").stdout)
    assert [option["layout"]["recompute"] for option in found["options"]] == ["full"]


@pytest.mark.parametrize(
    ("name", "key"), [("config.json", "model.hf_config"), ("layers.csv", "model.profile")]
)
def test_a_file_given_as_a_models_name_gets_its_key(simdist, name, key):
    assert f"--set {key}=FILE" in simdist(f"predict --model {name} --gpu t4", status=2).stderr


def test_python_reads_what_the_commands_do():
    cluster = {"gpu": "t4", "nodes": 2}
    assert library.collective_time(cluster, "AllReduce", "1 MB") == library.collective_time(
        cluster, "all_reduce", 1e6
    )
    job = {"model": "alexnet", "cluster": cluster}
    assert library.predict(job, gpus=32).step_s == library.predict(job | {"cluster.nodes": 4}).step_s
    in_percent = library.override(job, {"cluster.jitter": "7%", "cluster.slow_gpus": {1: "50 %"}}).cluster
    assert (in_percent.jitter, in_percent.slow_gpus) == (0.07, {1: 0.5})
