"""`simdist import`, from files to a scenario that predicts."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from simdist import predict
from simdist.scenario.loading import baseline_run, load

SAMPLES = Path(__file__).parents[1] / "importing" / "samples"
NAMES = {
    "nccl.log": "nccl_tests.txt",
    "train.log": "log-horovod.txt",
    "megatron.log": "log-megatron.txt",
    "trainer.log": "log-hf-trainer.txt",
    "ds.json": "deepspeed.json",
    "config.json": "hf_config_t5.json",
    "graph.txt": "pipedream-residual.txt",
}


@pytest.fixture(autouse=True)
def _inputs(tmp_path):
    for name, sample in NAMES.items():
        shutil.copy(SAMPLES / sample, tmp_path / name)


def words(result):
    return " ".join(result.output.split())


def written():
    return {path.name for path in Path().iterdir()} - set(NAMES)


def test_several_files_make_one_scenario_that_predicts(simdist):
    output = simdist("import nccl.log trainer.log config.json ds.json --set training.seq_len=512").output
    assert written() == {"imported.yaml", "imported-nccl.json"}
    assert "hf_config: config.json" in Path("imported.yaml").read_text()
    explaining, predicting = output.partition("Next: ")[2].splitlines()
    assert explaining == "simdist explain imported.yaml"
    (run,) = json.loads(simdist(predicting.partition("simdist ")[2] + " --json").stdout)[:1]
    assert run["name"] == "t5"
    assert run["scenario"]["sync"]["sharding"] == "zero2"
    assert run["scenario"]["cluster"]["calibration"] == [str(Path("imported-nccl.json").resolve())]
    assert run["scenario"]["baselines"][0]["step_s"] == 0.5


def test_what_is_missing_is_said_with_the_command_that_adds_it(simdist):
    result = simdist("import train.log")
    assert "missing the GPU" in words(result)
    simdist(result.output.partition("Next: simdist ")[2].replace("NAME", "v100-16gb-sxm"))
    assert json.loads(simdist("predict imported.yaml --json").stdout)["samples_per_s"] == pytest.approx(
        1000, rel=0.05
    )


def test_explain_is_suggested_only_for_a_timed_run(simdist):
    assert "simdist explain" not in simdist("import nccl.log config.json").output


def test_advice_to_import_again_works_as_printed(simdist):
    command = "import nccl.log trainer.log config.json"
    (advice,) = re.findall(r"`(--set training.seq_len=S[^`]*)`", words(simdist(command)))
    simdist(f"{command} {advice.replace('=S', '=512')}")
    assert load("imported.yaml").training.seq_len == 512


@pytest.mark.parametrize(
    ("named", "title"),
    [
        ("google/flan-t5-base", "flan-t5-base"),
        ("C:\\models\\my-t5\\", "my-t5"),
        ("out/checkpoint-500", "t5"),
        ("./", "t5"),
        (7, "t5"),
    ],
)
def test_a_configuration_titles_its_model(simdist, named, title):
    config = Path("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_name_or_path": named}))
    output = simdist("predict --set model.hf_config=config.json --set cluster.gpu=h100-sxm --gpus 1").output
    assert output.startswith(f"{title} (")


def test_json_prints_the_facts_and_writes_only_when_asked(simdist):
    facts = json.loads(simdist("import train.log --json").stdout)
    assert (facts["kind"], facts["samples_per_s"]) == ("training-log", 1000)
    kinds = [one["kind"] for one in json.loads(simdist("import train.log ds.json --json").stdout)]
    assert (kinds, written()) == (["training-log", "deepspeed-config"], set())
    simdist("import graph.txt --json -o net.yaml")
    assert written() == {"net.yaml", "net-graph.csv"}


def test_a_disagreement_names_both_files_and_each_baseline_keeps_its_run(simdist):
    said = words(simdist("import train.log megatron.log --set cluster.gpu=a10 --set training.seq_len=64"))
    assert "train.log and megatron.log disagree on the model (parameters 25.6M and " in said
    assert "megatron.log and --set disagree on training.seq_len (2048 and 64); --set wins." in said
    scenario = load("imported.yaml")
    assert (scenario.model.name, scenario.cluster.nodes, scenario.training.accumulation) == (None, 2, None)
    first, second = baseline_run(scenario, 0), baseline_run(scenario, 1)
    assert (first.model.name, first.model.layers, first.parallel.tensor) == ("resnet50", None, 1)
    assert (first.cluster.nodes, first.cluster.gpus_per_node, first.training.global_batch) == (1, 4, None)
    assert second.training.seq_len == 2048


@pytest.mark.parametrize(
    ("option", "scenario_size", "run_size"),
    [
        ("", (2, 8), (2, 8)),
        ("--set cluster.gpus_per_node=4", (4, 4), (4, 4)),
        ("--set cluster.nodes=9", (9, 8), (2, 8)),
        ("--set cluster.preset=dgx-2", (1, 16), (1, 16)),
        ("--set cluster.gpus_per_node=32", (1, 32), (1, 16)),
    ],
)
def test_a_runs_gpus_are_dealt_to_nodes(simdist, option, scenario_size, run_size):
    simdist(f"import megatron.log --set cluster.gpu=a10 {option}")
    scenario = load("imported.yaml")
    sizes = [(one.cluster.nodes, one.cluster.gpus_per_node) for one in (scenario, baseline_run(scenario, 0))]
    assert sizes == [scenario_size, run_size]


def test_a_run_of_unknown_size_is_said_to_be_of_the_scenario(simdist):
    Path("train.log").write_text("{'train_runtime': 8.0, 'train_samples_per_second': 0.25}")
    assert (
        "how many GPUs ran or the batch, so its baseline will be read as a run of the scenario as written"
        in words(simdist("import train.log"))
    )


def test_a_scenario_of_ones_own_includes_the_result(simdist):
    Path("site").mkdir()
    simdist("import train.log nccl.log -o site/ours.yaml")
    Path("job.yaml").write_text("include: site/ours.yaml\ntraining: {micro_batch: 8}")
    scenario = json.loads(simdist("predict job.yaml --json").stdout)["scenario"]
    assert "include" not in scenario
    assert (scenario["training"]["micro_batch"], baseline_run(load(scenario), 0).training.micro_batch) == (
        8,
        50,
    )


@pytest.mark.parametrize("output", ["other/folder/x.yaml", "../x.yaml"])
def test_paths_resolve_from_wherever_the_scenario_is_written_and_read(simdist, output, monkeypatch, tmp_path):
    Path("here").mkdir()
    inputs = [Path(shutil.copy(path, "here")).resolve() for path in ("config.json", SAMPLES / "topology.txt")]
    monkeypatch.chdir("here")
    simdist(f"import config.json topology.txt ../nccl.log -o {output}")
    saved = Path(output).resolve()
    monkeypatch.chdir(tmp_path.parent)
    scenario = predict(saved).scenario
    assert [Path(scenario.model.hf_config), Path(scenario.cluster.interconnect.topology)] == inputs
    assert scenario.cluster.calibration == (str(saved.with_name("x-nccl.json")),)


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs pipes that have names")
def test_a_pipe_is_not_named_in_a_scenario(simdist):
    source, sink = os.pipe()
    with os.fdopen(source) as pipe:
        with os.fdopen(sink, "w") as writer:
            writer.write((SAMPLES / "topology.txt").read_text())
        assert "save it first" in simdist(f"import /dev/fd/{pipe.fileno()}", status=2).stderr
    assert not written()


def test_nothing_is_replaced_without_force_and_an_input_never(simdist):
    Path("imported-nccl.json").write_text("mine")
    assert "imported-nccl.json: it exists" in simdist("import nccl.log", status=2).stderr
    assert (written(), Path("imported-nccl.json").read_text()) == ({"imported-nccl.json"}, "mine")
    simdist("import nccl.log --force")
    Path("train.log").rename("train.yaml")
    assert "inputs" in simdist("import train.yaml -o train.yaml --force", status=2).stderr
    assert "ends in .yaml" in simdist("import nccl.log -o ds.json --force", status=2).stderr
    assert "out.yaml: cannot write" in simdist("import nccl.log -o ds.json/out.yaml", status=2).stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\x7fELF\0\0\0\x01\xff\xfe" * 9, "binary"),
        (b"Dear all,\nthe cluster is down.\n", "not a file that simdist can import"),
        (b'{"train_batch_size": 8, "fp16": {"ena', "cut short"),
        (b"Total optimization steps = 10\n", "without a usable timing"),
        (b"model: vgg16\ncluster: {gpu: t4}\n", "looks like a scenario"),
        (b'{"kind": "simdist-calibration", "version": 1}', "cluster.calibration"),
        (b"forward_s,backward_s,param_bytes\n1,2,3\n", "model.profile"),
    ],
)
def test_a_file_that_cannot_be_used_gets_one_line_and_nothing_is_written(simdist, content, cause):
    Path("ds.json").write_bytes(content)
    (line,) = simdist("import train.log ds.json", status=2).stderr.splitlines()
    assert line.startswith("ds.json: ")
    assert cause in line
    assert not written()


def test_a_faulty_set_is_refused(simdist):
    assert simdist("import train.log --set cluster.nodes=0", status=2).stderr.startswith(
        "--set: cluster.nodes"
    )
    assert "unknown GPU" in simdist("import train.log --set cluster.gpu=NAME", status=2).stderr
