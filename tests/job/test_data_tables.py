"""A framework is one table and a GPU one row: adding either to a copy of the package is all that it takes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import simdist
from simdist import ScenarioError, override, predict

JOB = {"model": "gpt2", "cluster": {"gpu": "h100-sxm", "gpus_per_node": 4}, "training.global_batch": 32}

NEW_FRAMEWORK = """
[values.new-trainer]
step_overhead_s = 5.0

[values.new-trainer.traits]
bucket_bytes = 1e6

[values.new-trainer.since.2024]
bucket_bytes = 2e6

[values.new-trainer.abilities]
tensor = 2025
"""
NEW_GPU = (
    "h900-nvl,hopper,2023,94,95830,3900,60,417.5,835,,1670,,132,5,300,400,"
    "nvlink-bridge,,,infiniband,200,2,,a test\n"
)
EMPTIED = ("kepler", "ada")  # generations whose GPUs the copy lacks


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    """Evaluates an expression beside a copy of simdist that has the new table and the new row."""
    folder = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(simdist.__file__).parent, folder / "simdist")
    for name, text in ("cost/data/frameworks.toml", NEW_FRAMEWORK), ("hardware/data/gpus.csv", NEW_GPU):
        with (package / name).open("a", encoding="utf-8") as file:
            file.write(text)
    table = package / "hardware/data/gpus.csv"
    rows = table.read_text(encoding="utf-8").splitlines(keepends=True)
    table.write_text("".join(row for row in rows if row.split(",")[1] not in EMPTIED), encoding="utf-8")

    def evaluate(expression):
        script = f"import json, simdist.hardware.gpus; print(json.dumps({expression}))"
        return json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=folder))

    return evaluate


def test_a_new_frameworks_table_gives_its_name_costs_and_traits(evaluate):
    jobs = [JOB | {"software": {"framework": "New Trainer", "year": year}} for year in (2023, 2024)]
    old, new = evaluate(f"[simdist.predict(job).to_dict() for job in {jobs}]")
    assert new["scenario"]["software"]["framework"] == "new-trainer"
    assert (old["scenario"]["sync"]["bucket"], new["scenario"]["sync"]["bucket"]) == ("1 MB", "2 MB")
    assert 5 < new["step_s"] < 5.5


def test_a_search_offers_only_what_a_new_framework_could_run_that_year(evaluate):
    jobs = [JOB | {"software": {"framework": "new-trainer", "year": year}} for year in (2024, 2025)]
    old, new = evaluate(f"[simdist.search(job, top=50, workers=1).to_dict()['layouts'] for job in {jobs}]")
    assert {one["layout"]["tensor"] for one in old} == {1}
    assert {one["layout"]["tensor"] for one in new} == {1, 2, 4}
    assert {one["layout"]["pipeline"] for one in old + new} == {1}


def test_a_new_gpus_row_gives_its_name_figures_and_generation(evaluate):
    result = evaluate(f"simdist.predict({JOB | {'cluster.gpu': 'NVIDIA H900 NVL'}}).to_dict()")
    scenario = result["scenario"]
    assert (scenario["cluster"]["gpu"], result["memory_capacity_bytes"]) == ("h900-nvl", 95830 * 2**20)
    assert scenario["cluster"]["interconnect"]["kind"] == "nvlink-bridge"
    assert (scenario["training"]["precision"], scenario["software"]["attention"]) == ("bf16", "flash3")


def test_a_new_gpu_is_recognised_by_what_its_driver_says(evaluate):
    assert evaluate("simdist.hardware.gpus.identify_gpu('NVIDIA H900 NVL', 100e9, 132)") == "h900-nvl"


@pytest.mark.parametrize(("generation", "sms"), [("kepler", 24), ("ada", 108)])
def test_a_generation_without_gpus_borrows_from_its_neighbour(evaluate, generation, sms):
    sheet = {"memory_gib": 32, "mem_bw_gbs": 900, "fp32_tflops": 10, "generation": generation}
    job = JOB | {"cluster": {"gpu": sheet}, "parallel.pipeline": 2}
    gpu = evaluate(f"simdist.predict({job}).to_dict()")["scenario"]["cluster"]["gpu"]
    assert (gpu["generation"], gpu["sms"]) == (generation, sms)  # an M40's, and an A100's


@pytest.mark.parametrize(("written", "name"), [("TensorFlow 2", "tensorflow2"), ("Deep_Speed", "deepspeed")])
def test_a_framework_is_found_however_it_is_spelled(written, name):
    assert predict(JOB | {"software": written}).to_dict() == predict(JOB | {"software": name}).to_dict()


@pytest.mark.parametrize(
    "call",
    [
        lambda name: predict(JOB | {"software": name}),
        lambda name: predict(JOB | {"compare": {"stack": {"new": {"software": name}}}}),
        lambda name: predict(JOB | {"baselines": [{"step_s": 1, "set": {"software": name}}]}),
        lambda name: override(JOB, {"software": name}),
        lambda name: simdist.sweep(JOB, {"software": ["pytorch", name]}, workers=1),
    ],
    ids=["key", "compare", "baseline", "override", "sweep"],
)
def test_an_unknown_framework_is_refused_with_the_nearest(call):
    with pytest.raises(ScenarioError) as caught:
        call("megatrn")
    (problem,) = caught.value.problems
    assert "software.framework" in str(problem)
    assert "megatron" in problem.cause


def test_an_empty_name_is_no_framework():
    with pytest.raises(ScenarioError):
        predict(JOB | {"software": ""})


@pytest.mark.parametrize(
    ("generation", "precision"),
    [("kepler", "fp32"), ("pascal", "fp32"), ("volta", "fp16"), ("ampere", "bf16"), ("cdna", "bf16")],
)
def test_a_datasheet_trains_in_the_16_bit_type_of_its_generation(generation, precision):
    sheet = {"memory_gib": 32, "mem_bw_gbs": 900, "fp32_tflops": 10, "fp16_tflops": 20}
    result = predict({"model": "gpt2", "cluster.gpu": sheet | {"generation": generation}}).to_dict()
    assert result["scenario"]["training"]["precision"] == precision
