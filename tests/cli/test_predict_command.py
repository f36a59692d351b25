import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from simdist import SimulationError, predict

QUICK = "predict --model resnet50 --gpu v100-16gb-sxm"
JOB = """\
model: resnet50
cluster: {gpu: v100-16gb-sxm, gpus_per_node: 4}
training: {micro_batch: 16}
compare:
  strategy:
    ring:
    servers: {sync.kind: ps}
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path / "job.yaml"


def test_json_is_the_library_s_result_and_hints_stay_out_of_it(simdist, job):
    result = simdist("predict job.yaml --json")
    assert json.loads(result.stdout) == json.loads(json.dumps(predict(job).to_dict()))
    assert "--compare" in result.stderr


def test_a_quick_question_needs_no_file(simdist):
    output = simdist(QUICK).stdout
    assert "25.6M parameters): 8 GPUs" in output
    assert "cluster.interconnect" in output


def test_set_takes_units_blocks_and_null(simdist, job):
    sets = "--set cluster.network.bandwidth=25Gb/s --set 'sync={kind: ps, servers: 2}' --set training=null"
    scenario = json.loads(simdist(f"predict job.yaml --model vgg16 {sets} --json").stdout)["scenario"]
    assert scenario["model"]["name"] == "vgg16"
    assert scenario["cluster"]["network"]["bandwidth"] == "25 Gb/s"
    assert (scenario["sync"]["kind"], scenario["sync"]["servers"]) == ("ps", 2)
    assert scenario["training"]["micro_batch"] != 16


def test_a_curve_lists_the_sizes_that_cannot_work(simdist):
    one, eight, twelve = json.loads(simdist(f"{QUICK} --gpus 1,8,12 --json").stdout)
    assert eight["speedup"] == eight["samples_per_s"] / one["samples_per_s"]
    assert list(twelve) == ["gpus", "skipped"] and twelve["gpus"] == 12
    assert twelve["skipped"].startswith("cluster.gpus_per_node:")


def test_a_comparison_as_csv(simdist, job):
    rows = csv.DictReader(simdist("predict job.yaml --gpus 1,4 --compare --csv").stdout.splitlines())
    runs = [(row["compare.strategy"], row["gpus"]) for row in rows]
    assert runs == [("ring", "1"), ("ring", "4"), ("servers", "1"), ("servers", "4")]


def test_says_when_a_comparison_undoes_an_override(simdist, job):
    assert "sync.kind does not hold" in simdist("predict job.yaml --compare --set sync=allreduce").stderr


def test_a_fault_in_an_answer_is_placed_in_that_answer(simdist, job):
    job.write_text(JOB + "    rpc: {input.feed: rpc, input.sample_size: 0 B}\n")
    error = simdist("predict job.yaml --compare", status=2).stderr
    assert error.startswith("job.yaml:8: compare.strategy.rpc.input.sample_size: ")


@pytest.mark.parametrize("sizes", ["--gpus 1,4", ""])
def test_plots_a_curve(simdist, job, sizes):
    simdist(f"predict job.yaml {sizes} --plot out.html")
    assert "at 4 GPUs" in Path("out.html").read_text(encoding="utf-8")


def test_a_plot_replaces_only_a_page_of_simdist_s_unasked(simdist, job):
    (page := Path("index.html")).write_text("my own page")
    assert "--force" in simdist("predict job.yaml --plot index.html", status=2).stderr
    assert page.read_text() == "my own page"
    simdist("predict job.yaml --gpus 1,2 --plot index.html --force")
    simdist("predict job.yaml --gpus 1,4 --plot index.html")
    assert "at 4 GPUs" in page.read_text(encoding="utf-8")


def test_a_plot_never_replaces_the_scenario(simdist, job):
    Path("link.html").symlink_to(job)
    assert "inputs" in simdist("predict job.yaml --plot link.html", status=2).stderr
    assert job.read_text() == JOB


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict", "--model"),
        ("predict nowhere/job.yaml", "nowhere/job.yaml: no such file"),
        ("predict .", "a folder"),
        ("predict --model resnet50", "cluster: missing"),
        ("predict --model resnet5 --gpu t4", "--model: unknown model 'resnet5'"),
        (f"{QUICK} --gpus 1,two", "--gpus:"),
        (f"{QUICK} --gpus 1,024", "--gpus:"),
        (f"{QUICK} --gpus 12", "cluster.gpus_per_node"),
        (f"{QUICK} --set nodes", "--set: expected KEY=VALUE"),
        (f"{QUICK} --set cluster.nodes=", "cluster.nodes"),
        (f"{QUICK} --set nodes=2", "cluster.nodes?"),
        (f"{QUICK} --set model.mlp=[1,", "--set: model.mlp: not valid YAML"),
        (f"{QUICK} --set parallel.pipeline=3", "parallel"),
        (f"{QUICK} --compare", "compare: missing"),
        (f"{QUICK} --json --csv", "cannot be combined"),
        (f"{QUICK} --plot out.png", "ends in .html"),
        (f"{QUICK} --plot nowhere/out.html", "nowhere/out.html: cannot write"),
    ],
)
def test_bad_input_exits_with_2_and_the_cause(simdist, arguments, message):
    result = simdist(arguments, status=2)
    assert message in result.stderr
    assert result.stdout == ""


def test_a_failed_simulation_exits_with_1(simdist, monkeypatch):
    def deadlock(*_, **__):
        raise SimulationError("deadlock at recv 3")

    monkeypatch.setattr("simdist.studies.scaling.FittedScenario", deadlock)
    assert simdist(QUICK, status=1).stderr.endswith(": deadlock at recv 3\n")


def test_a_prediction_loads_no_slow_library():
    command = [sys.executable, "-X", "importtime", "-m", "simdist", *QUICK.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert loaded & {"simpy", "pandas", "plotly", "scipy", "torch"} == {"simpy"}


def test_a_cpu_has_no_share_of_a_peak(simdist):
    printed = simdist("predict --model resnet50 --gpu cpu").stdout
    assert "TFLOP/s" in printed and "of peak" not in printed


def test_memory_is_plotted_for_one_job(simdist):
    simdist("predict fine-tune --plot-memory memory.html")
    assert "program order" in Path("memory.html").read_text(encoding="utf-8")
    for options in ("--gpus 1,2", "--compare", "--plot other.html"):
        refused = simdist(f"predict vgg16-links --plot-memory other.html {options}", status=2)
        assert "--plot-memory" in refused.stderr and not Path("other.html").exists()
