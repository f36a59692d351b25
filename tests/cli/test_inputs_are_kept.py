"""No output replaces a file that the job was read from, however either is named."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

import simdist as library

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs links")

STORED = Path(__file__).parents[1] / "stored" / "v1"
CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_embd": 128, "n_head": 2, "vocab_size": 1000}
FILES = {
    "job.yaml": """
include: parts/near.yaml
model: {hf_config: tiny}
run: {samples: 1M}
price: {gpu_hour: 2}
baselines: [{step_s: 0.01, set: {model.profile: timed.csv, training.global_batch: null}}]
compare: {links: {measured: {cluster.calibration: answer.json}}}
plan: {gpus: [1], layout: written, machines: {own: {}, other: {cluster.calibration: machine.json}}}
""",
    "parts/near.yaml": "include: ../deep.yaml\ncluster.interconnect.topology: null",
    "deep.yaml": """
cluster: {gpu: cpu, gpus_per_node: 1, interconnect: {topology: replaced.txt}}
training.global_batch: 8
""",
    "tiny/config.json": json.dumps(CONFIG),
    "replaced.txt": "a topology that another file unsets",
}
COPIES = {"timed.csv": "measured.csv", "answer.json": "calibration.json", "machine.json": "calibration.json"}
INPUTS = [*FILES, *COPIES]
WRITERS = {
    "predict job.yaml --plot": ".html",
    "explain job.yaml --plot": ".html",
    "explain job.yaml --trace": ".json",
    "explain job.yaml resnet50 --trace": ".json",
    "explain resnet50 job.yaml --plot": ".html",
    "sweep job.yaml --gpus 1,2 -o": ".csv",
    "search job.yaml -o": ".yaml",
    "plan job.yaml -o": ".yaml",
    "plan job.yaml --plot": ".html",
    "report job.yaml -o": ".html",
}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    """Lays out the job's files, and checks afterwards that each is as it was."""
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    for name, sample in COPIES.items():
        shutil.copyfile(STORED / sample, name)
    before = {name: Path(name).read_bytes() for name in INPUTS}
    yield
    assert {name: (tmp_path / name).read_bytes() for name in INPUTS} == before


def link_to(name, suffix, make=os.symlink):
    (link := Path(f"link{suffix}")).unlink(missing_ok=True)
    make(name, link)
    return link


def refused(simdist, command):
    result = simdist(f"{command} --force", status=2)
    assert "inputs" in result.stderr and not result.stdout


@pytest.mark.parametrize("make", [os.symlink, os.link])
@pytest.mark.parametrize("command", WRITERS)
def test_every_output_refuses_every_input_before_the_work(simdist, monkeypatch, command, make):
    monkeypatch.setattr("simpy.Environment", lambda *_: pytest.fail("the work began"))
    for name in INPUTS:
        refused(simdist, f"{command} {link_to(name, WRITERS[command], make)}")


@pytest.mark.parametrize("spelling", ["deep.yaml", "parts/../deep.yaml", "./deep.yaml/", "here/deep.yaml"])
def test_other_spellings_of_the_path(simdist, spelling):
    Path("here").symlink_to(".")
    refused(simdist, f"search job.yaml -o {spelling}")


@pytest.mark.parametrize("spelling", ["absent/../deep.yaml", "job.yaml/../deep.yaml"])
def test_a_path_through_a_folder_that_is_none_replaces_nothing(simdist, spelling):
    simdist(f"search resnet50 -o {spelling}", status=2)


@pytest.mark.parametrize(
    "command",
    [
        "explain --gpu t4 --set model.hf_config=tiny --trace tiny/config.json",
        "explain --gpu t4 --model gpt2 --set cluster.calibration=answer.json --trace answer.json",
        "sweep --gpu cpu --model gpt2 --vary model.profile=timed.csv -o timed.csv",
        "sweep --gpu cpu --model gpt2 --vary 'model=alexnet,{hf_config: tiny}' -o link.csv",
        "import tiny/config.json -o link.yaml",
        f"import {STORED.parents[1]}/importing/samples/iperf3.txt --set model.hf_config=tiny -o link.yaml",
    ],
)
def test_files_that_only_the_arguments_name(simdist, command):
    link_to("tiny/config.json", ".csv"), link_to("tiny/config.json", ".yaml")
    refused(simdist, command)


@pytest.mark.parametrize("name", ["runs.csv", "timed.csv"])
def test_a_table_of_runs_and_the_files_of_its_rows(simdist, name):
    Path("runs.csv").write_text("model.profile,cluster.gpu,measured.step_s\ntimed.csv,cpu,0.5\n")
    refused(simdist, f"validate runs.csv --plot {link_to(name, '.html')}")


@pytest.mark.parametrize(
    "scenario",
    [
        lambda: "job.yaml",
        lambda: {"include": "job.yaml"},
        lambda: library.override("job.yaml", {"model": {"mlp": [64, 64]}}),
        lambda: library.predict("job.yaml").scenario,
        lambda: pickle.loads(pickle.dumps(library.override("job.yaml", {}))),
    ],
    ids=["path", "mapping", "overridden", "resolved", "pickled"],
)
def test_a_search_and_a_sweep_from_python(scenario):
    given = scenario()
    winner = library.search(given, top=1, workers=1).winner
    for name in INPUTS:
        with pytest.raises(library.ScenarioError, match="inputs"):
            winner.save(link_to(name, ".yaml"), force=True)
        with pytest.raises(library.ScenarioError, match="inputs"):
            library.sweep(given, {"gpus": [1]}, out=link_to(name, ".csv"), force=True)


def test_a_plan_and_a_report_from_python():
    option, page = library.plan("job.yaml", workers=1).recommended, library.report("job.yaml", workers=1)
    for name in INPUTS:
        for result, suffix in ((option, ".yaml"), (page, ".html")):
            with pytest.raises(library.ScenarioError, match="inputs"):
                result.save(link_to(name, suffix), force=True)


def test_inputs_are_kept_after_a_change_of_folder(tmp_path, monkeypatch):
    results = library.search("job.yaml", top=1, workers=1).winner, library.import_files("tiny/config.json")
    link = tmp_path / link_to("tiny/config.json", ".yaml")
    monkeypatch.chdir("parts")
    for result in results:
        with pytest.raises(library.ScenarioError):
            result.save(link, force=True)
    assert link.is_symlink()


def test_force_replaces_an_earlier_output_that_another_job_has_read():
    winner = library.search("job.yaml", top=1, workers=1).winner
    library.predict(winner.save("best.yaml"))
    Path("best.yaml").write_text("stale")
    assert library.predict(winner.save("best.yaml", force=True)).step_s == winner.step_s


def test_where_a_scenario_was_read_is_no_part_of_it():
    shutil.copyfile("job.yaml", "copy.yaml")
    assert library.override("copy.yaml", {}) == library.override("job.yaml", {})
