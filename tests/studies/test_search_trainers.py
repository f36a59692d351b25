"""A job stays in its trainer, and what is timed is what its launch runs."""

import json

import pytest

from simdist import ScenarioError, explain, import_files, override, search
from simdist.job.resolve import resolve
from simdist.scenario.keys import differences
from simdist.scenario.loading import load
from simdist.studies.search.launch.choose import launch_of
from simdist.studies.search.launch.trainers import as_the_trainer_runs
from simdist.views.launch import launch_view
from simdist.views.terminal import plain
from tests.support.trainer_jobs import FILES, MODEL, SAMPLES, carried_out, runnable_jobs

CLUSTER = {"cluster.gpu": "a100-80gb-sxm", "cluster.gpus_per_node": 4}
OF_THE_FILES = ("software.trainer", "software.trainer_file", "software.caveats")
FSDP = {"software.framework": "pytorch", "sync.sharding": "zero3"}


def job(name, changes=None):
    return load(SAMPLES / f"trainer-{name}" if name else {"model": MODEL}, CLUSTER | (changes or {}))


def lost_on_the_way(scenario, launch, folder):
    """The keys that resolve otherwise once the launch is carried out and its files are read."""
    again = load({"include": list(map(str, carried_out(launch, folder))), "cluster": scenario.cluster})
    changed = differences(resolve(scenario).scenario, resolve(again).scenario)
    return {key: (old, new) for key, old, new in changed if key not in OF_THE_FILES}


@pytest.mark.parametrize("name", [*FILES, None])
def test_importing_a_launch_gives_back_the_job_that_was_simulated(name, tmp_path):
    for scenario in runnable_jobs(name, 25):
        launch = launch_of(scenario)
        assert launch.program and not launch.omitted, launch
        assert lost_on_the_way(scenario, launch, tmp_path) == {}, launch.changes
        assert as_the_trainer_runs(scenario) == scenario


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_it_is_needs_no_change(name):
    launch = launch_of(job(name))
    assert (launch.changes, launch.files, launch.omitted) == ({}, {}, ())
    assert launch.file in launch.arguments


@pytest.mark.parametrize("name", FILES)
def test_every_layout_that_a_search_ranks_has_its_launch(name, tmp_path):
    for one in search(job(name, {"cluster.gpus_per_node": 2}), workers=1).layouts:
        assert one.launch.file and not one.launch.omitted
        assert lost_on_the_way(one.scenario, one.launch, tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("torchtune.yaml", {"sync.sharding": "none"}),
        ("torchtune.yaml", {"software.framework": "deepspeed"}),
        ("torchtune.yaml", {"software.fused_kernels": True}),
        ("torchtune.yaml", {"training.offload_activations": True}),  # without checkpointing
        ("torchtitan.toml", {"sync.sharding": "zero1"}),
        ("trl.yaml", {"software.fused_loss": False}),
        ("llama-factory.yaml", {"software.fused_loss": True}),  # Liger comes whole
        (None, {"sync.sharding": "zero1"}),
        (None, {"training.offload": True}),
        (None, {"training.recompute": "selective"}),
    ],
)
def test_what_a_trainer_cannot_run_is_no_candidate(name, changes):
    assert as_the_trainer_runs(job(name, changes)) is None
    assert launch_of(job(name, changes)).reason


def test_fsdp_offloads_everything_and_widens_the_weights():
    run = as_the_trainer_runs(job("trl.yaml", FSDP | {"training.offload": True})).training
    assert (run.offload_weights, run.master_weights) == (True, "fp32")


def test_a_job_without_a_trainer_is_left_alone():
    scenario = load({"model": "resnet50", "sync.sharding": "zero1"} | CLUSTER)
    assert as_the_trainer_runs(scenario) is scenario


def test_changes_are_in_the_files_own_words():
    launch = launch_of(job("axolotl.yml", {"training.micro_batch": 8, "training.recompute": "none"}))
    assert launch.changes == {"micro_batch_size": 8, "gradient_checkpointing": False}
    assert "micro_batch_size: 8" in plain(launch_view("It", launch))


@pytest.mark.parametrize("overlaps", [True, False])
def test_torchtitans_file_gets_the_experts_format_and_overlap(overlaps, tmp_path):
    keys = {"model": "Qwen/Qwen3-30B-A3B", "cluster": {"gpu": "b200", "nodes": 2, "gpus_per_node": 8}}
    keys |= {"parallel.pipeline": 2, "parallel.expert": 8, "parallel.schedule": "dualpipe-v"}
    keys |= {"training.precision": "mxfp8", "training.recompute": "none", "training.accumulation": 4}
    keys |= {"parallel.expert_overlap": overlaps, "software.compiled": False}
    launch = launch_of(load(SAMPLES / "trainer-torchtitan.toml", keys))
    assert launch.changes["model.converters"] == ["quantize.linear.mx", "quantize.grouped_mm.mx"]
    back = load(*carried_out(launch, tmp_path), {"cluster": keys["cluster"]})
    assert (back.training.precision, back.parallel.expert_overlap) == ("mxfp8", overlaps)
    assert not launch.omitted


def test_a_key_that_the_trainer_lacks_is_left_to_the_user():
    assert launch_of(job("axolotl.yml", {"sync.algorithm": "tree"})).omitted == ("sync.algorithm",)


def test_the_winner_is_never_saved_over_the_users_file(tmp_path):
    (path := tmp_path / "job.yaml").write_text(text := (SAMPLES / "trainer-trl.yaml").read_text())
    with pytest.raises(ScenarioError):
        search(load(path, CLUSTER), gpus=1, workers=1).winner.save(path, force=True)
    assert path.read_text() == text


def test_a_launch_outlives_the_users_file(tmp_path):
    scenario = override(job("axolotl.yml"), {"software.trainer_file": str(tmp_path / "gone.yml")})
    assert launch_of(scenario).changes["lora_r"] == 32


def full_fine_tune(folder, **deepspeed):
    config = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": "auto"}, **deepspeed}
    (folder / "ds.json").write_text(json.dumps(config))
    lines = "base_model: Qwen/Qwen3-1.7B", "sequence_len: 2048", "micro_batch_size: 1", "bf16: true"
    (folder / "job.yml").write_text("\n".join([*lines, f"deepspeed: {folder / 'ds.json'}"]))
    return load(folder / "job.yml", CLUSTER)


def test_no_layout_gives_up_the_master_weights(tmp_path):
    found = search(full_fine_tune(tmp_path), top=6, workers=1).layouts
    assert {one.prediction.scenario.training.master_weights for one in found} == {"fp32"}


def test_a_new_deepspeed_file_keeps_how_the_old_one_trained(tmp_path):
    own = {"gradient_clipping": 0.3, "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}
    scenario = full_fine_tune(tmp_path, **own)
    (text,) = launch_of(override(scenario, {"sync.sharding": "zero3"})).files.values()
    assert own.items() <= json.loads(text).items()
    assert json.loads(text)["zero_optimization"]["stage"] == 3
    assert "scheduler, gradient_clipping" in " ".join(launch_of(override(scenario, FSDP)).notes)


def test_a_launch_names_another_model():
    launch = launch_of(job("axolotl.yml", {"model": "Qwen/Qwen3-4B"}))
    assert launch.changes["base_model"] == "Qwen/Qwen3-4B"


def test_explain_offers_a_trainer_only_what_it_can_run():
    crowded = {"cluster.gpu": "t4", "cluster.gpus_per_node": 1, "training.micro_batch": 16}
    fixes = explain(job("axolotl.yml", crowded)).fixes
    assert fixes
    assert all(fix.prediction.scenario.parallel.pipeline == 1 for fix in fixes)


@pytest.mark.parametrize("sharding", ["zero2", "zero3"])
def test_a_single_device_file_is_launched_on_every_gpu_that_was_timed(sharding, tmp_path):
    text = (SAMPLES / "trainer-torchtune.yaml").read_text().replace("_distributed", "_single_device")
    (path := tmp_path / "job_single_device.yaml").write_text(text)
    assert as_the_trainer_runs(load(path, CLUSTER | {"sync.sharding": "none"})) is None
    launch = launch_of(scenario := load(path, CLUSTER | {"sync.sharding": sharding}))
    assert launch.command[2:4] == ("--nproc_per_node", "4") and launch.command[4].endswith("_distributed")
    (copy := tmp_path / "copy").mkdir()
    assert lost_on_the_way(scenario, launch, copy) == {}
    assert "cluster.gpus_per_node" not in import_files(copy / path.name).merged.values
