"""Trainers' files. Each expected default is the one in the trainer's source."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from simdist import ScenarioError, import_files, predict
from simdist.scenario.loading import input_files, load
from tests.importing.reading import read_file, read_text, refusal

SAMPLES = Path(__file__).parent / "samples"
REAL = Path(__file__).parents[3] / "shared" / "inputs" / "trainer-config"
GPU = {"cluster.gpu": "a100-80gb-sxm"}

AXOLOTL = "base_model: Qwen/Qwen3-0.6B\n"
FACTORY = "model_name_or_path: Qwen/Qwen3-0.6B\ntemplate: qwen3\nbf16: true\n"
TRL = "model_name_or_path: Qwen/Qwen3-0.6B\n"
ACCELERATE = "compute_environment: LOCAL_MACHINE\nmixed_precision: bf16\nnum_processes: 4\n"
FSDP = ACCELERATE + "distributed_type: FSDP\nfsdp_config:\n"
TUNE = "dtype: bf16\nbatch_size: 1\noptimizer: {_component_: torch.optim.AdamW}\n"
TUNE += "model:\n  _component_: torchtune.models."
TITAN = '[model]\nname = "llama3"\nflavor = "8B"\n'


def by_name(settings):
    return {key.partition(".")[2]: value for key, value in settings.items()}


def assert_sets(settings, expected):
    found = by_name(settings)
    assert {name: found.get(name) for name in expected} == expected


FILES = [
    # What a file leaves out
    (
        AXOLOTL,
        {
            "trainer": "axolotl",
            "seq_len": 512,
            "micro_batch": 1,
            "recompute": "none",
            "master_weights": "none",
            "precision": None,
        },
    ),
    (
        FACTORY,
        {
            "trainer": "llama-factory",
            "seq_len": 2048,
            "micro_batch": 8,
            "lora_rank": 8,
            "lora_targets": "all-linear",
            "recompute": "full",
        },
    ),
    (
        TRL,
        {
            "trainer": "trl",
            "seq_len": 1024,
            "precision": "bf16",
            "recompute": "full",
            "fused_loss": True,
            "master_weights": "fp32",
        },
    ),
    (
        TRL + "max_seq_length: 99",
        {
            "trainer": "trl-0.19",
            "seq_len": 99,
            "recompute": "none",
            "fused_loss": None,
            "fused_optimizer": False,
        },
    ),
    (
        "per_device_train_batch_size: 3",
        {"trainer": "transformers", "micro_batch": 3, "precision": "fp32", "recompute": "none"},
    ),
    (
        TUNE + "llama3_2.llama3_2_1b",
        {"name": "meta-llama/Llama-3.2-1B", "sharding": "zero3", "master_weights": "none", "seq_len": None},
    ),
    (
        TITAN,
        {
            "name": "meta-llama/Llama-3.1-8B",
            "model_code": "native",
            "micro_batch": 8,
            "recompute": "none",
            "recompute_layers": 16,
        },
    ),
    (TRL + "max_length: null", {"seq_len": None}),
    # Number formats
    (
        TRL + "use_peft: true",
        {
            "lora_rank": 16,
            "lora_targets": "qv",
            "lora_dropout": 0.05,
            "base_weights": "fp32",
            "autocast": True,
        },
    ),
    (
        TRL + "use_peft: true\ndtype: bfloat16\nload_in_4bit: true",
        {"base_weights": "nf4", "kbit_upcast": "none", "master_weights": "none"},
    ),
    (TRL + "dtype: bfloat16", {"master_weights": "none", "lora_rank": None}),
    (
        TRL + "dtype: bfloat16\nfsdp: full_shard auto_wrap",
        {"master_weights": "fp32", "compression.kind": "fp16"},
    ),
    (FACTORY + "finetuning_type: full", {"master_weights": "fp32", "lora_rank": None}),
    (FACTORY + "finetuning_type: full\npure_bf16: true", {"master_weights": "none"}),
    (
        FACTORY + "quantization_bit: 8\nlora_target: q_proj,k_proj",
        {"base_weights": "int8", "lora_targets": "q k"},
    ),
    (
        AXOLOTL + "fsdp_config: {offload_params: true}",
        {"master_weights": "none", "offload": True, "offload_weights": True},
    ),
    (
        AXOLOTL + "fp16: true\nadapter: qlora\nlora_r: 4\nload_in_4bit: true",
        {"precision": "fp16", "kbit_upcast": "none"},
    ),
    (
        AXOLOTL + "adapter: lora\nlora_r: 4\nlora_target_modules: 'layers.[\\d]+.mlp.(up|down)_proj'",
        {"lora_targets": "up down"},
    ),
    (
        TUNE + "qwen2_5.qlora_qwen2_5_0_5b\n  lora_attn_modules: [q_proj]",
        {"name": "Qwen/Qwen2.5-0.5B", "base_weights": "nf4", "lora_rank": 8},
    ),
    # Sharding
    (TRL + "fsdp: true\ngradient_accumulation_steps: 2", {"sharding": "zero3", "keep_gradients": True}),
    (TRL + "fsdp: [shard_grad_op, offload]", {"sharding": "zero2", "offload": True, "keep_gradients": None}),
    (
        AXOLOTL + "deepspeed: deepspeed_configs/zero2.json",
        {"framework": "deepspeed", "sharding": "zero2", "offload": True, "overlap": True},
    ),
    (
        FACTORY + "deepspeed: ds_z3_offload_config.json",
        {"sharding": "zero3", "offload_weights": True, "bucket": "2.097152 MB"},
    ),
    (TRL + "deepspeed: {zero_optimization: {stage: 1}}", {"sharding": "zero1", "precision": "bf16"}),
    (
        AXOLOTL + "fsdp_config: {reshard_after_forward: true}\ndp_shard_size: 4\ndp_replicate_size: 4",
        {"shard_group": 4, "nodes": 2},
    ),
    (
        FSDP + "  fsdp_version: 2\n  fsdp_reshard_after_forward: false",
        {"sharding": "zero2", "nodes": 1, "gpus_per_node": 4},
    ),
    (FSDP + "  fsdp_sharding_strategy: 4", {"sharding": "zero3", "shard_group": 4}),
    (
        ACCELERATE
        + "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 2, offload_optimizer_device: cpu}",
        {"sharding": "zero2", "offload": True},
    ),
    (
        "distributed_type: 'NO'\nmixed_precision: 'no'",
        {"gpus_per_node": 1, "sharding": "none", "precision": None},
    ),
    (
        TITAN + "[parallelism]\ndata_parallel_replicate_degree = 2\ndata_parallel_shard_degree = 8",
        {"nodes": 2, "shard_group": 8, "every_pass": True},
    ),
    (
        TITAN + "[parallelism]\npipeline_parallel_degree = 2\ntensor_parallel_degree = 8",
        {"nodes": 2, "micro_batch": 1, "accumulation": 8, "sequence": True},
    ),
    (TITAN + "[training]\nglobal_batch_size = 128", {"global_batch": 128, "accumulation": None}),
    (AXOLOTL + "deepspeed: zero2.json\noptimizer: adamw_bnb_8bit", {"optimizer": "adam", "offload": True}),
    # Methods and kernels
    (TRL + "beta: 0.1", {"objective": "dpo"}),
    (TRL + "beta: 0.1\noutput_dir: runs/orpo", {"objective": "pairs"}),
    (TRL + "beta: 0.1\nprecompute_ref_log_probs: true", {"objective": "pairs"}),
    (TRL + "output_dir: before-dpo", {"objective": None}),
    (
        FACTORY + "stage: dpo\nenable_liger_kernel: true",
        {"objective": "dpo", "fused_kernels": True, "fused_loss": None},
    ),
    (FACTORY + "stage: dpo\npref_loss: simpo", {"objective": "pairs"}),
    (FACTORY + "stage: pt", {"packing": True}),
    (AXOLOTL + "rl: ipo", {"objective": "dpo"}),
    (AXOLOTL + "liger_rms_norm: true", {"fused_kernels": None}),  # without the plugin
    (
        AXOLOTL + "adapter: lora\nlora_r: 4\ngradient_checkpointing: true\nactivation_offloading: true",
        {"recompute": "none", "offload_activations": True},
    ),
    (AXOLOTL + "sequence_len: 1\nsequence_len: 2", {"seq_len": 2}),  # as PyYAML reads it
]
REAL_FILES = {
    "accelerate_zero3.yaml": {
        "framework": "deepspeed",
        "sharding": "zero3",
        "precision": "bf16",
        "nodes": 1,
        "gpus_per_node": 8,
    },
    "accelerate_fsdp_2nodes.yaml": {
        "framework": "pytorch",
        "sharding": "zero3",
        "nodes": 2,
        "gpus_per_node": 8,
    },
    "llamafactory_qwen3_lora_ds3.yaml": {
        "lora_rank": 8,
        "seq_len": 2048,
        "micro_batch": 1,
        "accumulation": 2,
        "sharding": "zero3",
    },
    "axolotl_gptoss20b_fsdp2.yaml": {
        "seq_len": 4096,
        "recompute": "full",
        "optimizer": "adam-8bit",
        "fused_loss": True,
    },
    "axolotl_llama3_70b_qlora_fsdp.yml": {
        "base_weights": "nf4",
        "lora_rank": 8,
        "offload_weights": True,
        "accumulation": 4,
    },
    "torchtune_llama31_8b_full.yaml": {
        "name": "meta-llama/Llama-3.1-8B",
        "micro_batch": 2,
        "master_weights": "none",
    },
    "torchtune_llama32_3b_qlora.yaml": {
        "base_weights": "nf4",
        "lora_rank": 64,
        "accumulation": 8,
        "seq_len": None,
    },
    "torchtitan_llama3_8b.toml": {
        "micro_batch": 1,
        "seq_len": 8192,
        "sharding": "zero3",
        "recompute": "selective",
    },
    "trl_mistral_qlora.yaml": {
        "base_weights": "nf4",
        "lora_rank": 16,
        "lora_targets": "all-linear",
        "seq_len": 2048,
    },
    "trl_dpo_qlora.yaml": {"objective": "dpo", "lora_rank": 128, "seq_len": 1024},
}


@pytest.mark.parametrize(("text", "expected"), FILES)
def test_a_file_gives_what_its_trainer_does(text, expected):
    found = read_text(text)
    assert found.kind == "trainer-config"
    assert_sets(found.settings, expected)


@pytest.mark.skipif(not REAL.exists(), reason="other people's files are not part of the project")
@pytest.mark.parametrize("name", REAL_FILES)
def test_a_real_file_gives_its_facts(name):
    assert_sets(read_file(REAL / name).settings, REAL_FILES[name])


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (TRL + "num_generations: 8", "GRPO"),
        (AXOLOTL + "rl: grpo", "grpo"),
        (FACTORY + "stage: ppo", "ppo"),
        (FACTORY + "export_dir: merged", "export"),
        (AXOLOTL + "micro_batch_size: many", "micro_batch_size"),
        (TITAN + '[activation_checkpoint]\nmode = "ful"', "activation_checkpoint.mode"),
        ("distributed_type: MEGATRON_LM", "MEGATRON_LM"),
        (AXOLOTL + "sample_packing: 3", "sample_packing"),
        (AXOLOTL + "deepspeed: mine.json", "mine.json"),
        (FSDP + "  fsdp_version: 2\nnum_machines: 3", "3 machines"),
    ],
)
def test_what_cannot_be_timed_is_refused_by_name(text, named):
    assert named in refusal(text)


def test_what_is_not_carried_over_is_named_in_every_prediction(tmp_path):
    (path := tmp_path / "job.yml").write_text(
        AXOLOTL + "tiled_mlp: true\nnew_trick: true\nlearning_rate: 1e-4"
    )
    saved = import_files(path, GPU).save(tmp_path / "imported.yaml")
    direct = predict({"include": str(path)} | GPU)
    for prediction in (direct, predict(saved), predict(direct.to_dict()["scenario"])):
        said = " ".join(prediction.warnings)
        assert "tiled_mlp" in said and "new_trick" in said and "learning_rate" not in said
        assert prediction.step_s == direct.step_s


def test_a_named_file_is_followed_from_the_repositorys_root_and_is_an_input(tmp_path):
    (tmp_path / "recipes").mkdir()
    (config := tmp_path / "zero3.json").write_text(json.dumps({"zero_optimization": {"stage": 1}}))
    (path := tmp_path / "recipes" / "job.yml").write_text(AXOLOTL + "deepspeed: zero3.json")
    scenario = load(path, GPU)
    assert scenario.sync.sharding == "zero1"  # its content, and not its name
    assert {path, config} <= input_files(scenario) & import_files(path).inputs
    with pytest.raises(ScenarioError):
        import_files(path, GPU).save(path, force=True)


def test_a_local_model_is_read_from_its_folder(tmp_path):
    (tmp_path / "mine").mkdir()
    (config := tmp_path / "mine" / "config.json").write_text((SAMPLES / "hf_config_experts.json").read_text())
    (path := tmp_path / "job.yml").write_text("base_model: ./mine")
    assert load(path, GPU).model.model_dump(exclude_none=True) == {"hf_config": str(config)}


@pytest.mark.parametrize("order", [1, -1])
def test_accelerates_file_and_the_trainers_make_one_job(order):
    paths = [SAMPLES / "trainer-accelerate.yaml", SAMPLES / "trainer-trl.yaml"][::order]
    expected = {
        "sharding": "zero3",
        "shard_group": 4,
        "nodes": 2,
        "keep_gradients": True,
        "master_weights": "fp32",
    }
    imported = import_files(paths)
    assert_sets(imported.merged.values, expected)
    assert not imported.merged.warnings
    included = load({"include": list(map(str, paths))} | GPU)
    assert included == load(imported.merged.values | GPU)


def test_a_model_in_a_folder_elsewhere_is_known_by_its_name():
    job = read_text("base_model: /data/models/Qwen2.5-7B-Instruct/").settings | GPU
    assert predict(job).parameters == predict({"model": "Qwen/Qwen2.5-7B"} | GPU).parameters


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("job.yml", AXOLOTL + "fsdp_config:\n\toffload_params: true", "tab"),
        ("job.toml", TITAN + "a =", "TOML"),
    ],
)
@pytest.mark.parametrize("read", [import_files, predict])
def test_a_syntax_error_is_named(name, text, named, read, tmp_path):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(ScenarioError, match=named):
        read(path)


def test_a_scenario_with_a_trainers_key_is_still_a_scenario(tmp_path):
    (path := tmp_path / "job.yaml").write_text("model: gpt2\nper_device_train_batch_size: 4")
    with pytest.raises(ScenarioError, match=r"training\.micro_batch"):
        load(path, GPU)


def test_epochs_count_once_the_size_of_the_data_is_known():
    path = SAMPLES / "trainer-axolotl.yml"
    assert "run.epochs" not in import_files(path).merged.values
    assert import_files(path, {"run.dataset_samples": 900}).merged.values["run.epochs"] == 2


def test_epochs_count_once_the_data_is_imported_too(tmp_path):
    (data := tmp_path / "data.jsonl").write_text('{"input_ids": [1, 2, 3]}\n' * 5)
    values = import_files([SAMPLES / "trainer-axolotl.yml", data]).merged.values
    assert (values["run.epochs"], values["run.dataset_samples"]) == (2, 5)


def test_each_gpu_keeps_its_batch_along_a_curve():
    job = load(SAMPLES / "trainer-axolotl.yml", GPU)
    curve = [predict(job, gpus=gpus).scenario for gpus in (1, 2, 4)]
    assert [(one.cluster.nodes, one.training.global_batch) for one in curve] == [(1, 8), (1, 16), (1, 32)]


def test_a_single_device_recipe_grows_into_the_distributed_one(tmp_path):
    (path := tmp_path / "1B_single_device.yaml").write_text(TUNE + "llama3_2.llama3_2_1b")
    job = {"include": str(path), "training.seq_len": 256} | GPU
    assert predict(job).gpus == 1
    grown = predict(job, gpus=4).scenario
    assert (grown.cluster.nodes, grown.sync.sharding) == (1, "zero3")


def test_reading_runs_nothing_of_the_file(tmp_path):
    mark = tmp_path / "ran"
    read_text(AXOLOTL + f"output_dir: !!python/object/apply:os.mkdir [{mark}]")
    assert not mark.exists()


def test_a_plain_scenario_does_not_load_the_trainers():
    code = "import simdist, sys; simdist.predict('vgg16-links'); sys.exit('simdist.importing' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("text", "is_padded"),
    [
        (AXOLOTL + "pad_to_sequence_len: true", True),
        (AXOLOTL + "reward_model: true", True),
        (TRL + "pad_to_multiple_of: 1024", True),
        (AXOLOTL, False),
        (AXOLOTL + "pad_to_sequence_len: true\nrl: dpo", False),
        (TRL + "pad_to_multiple_of: 8", False),
    ],
)
def test_short_samples_save_nothing_where_each_is_padded_to_the_cap(text, is_padded):
    job = read_text(text).settings | GPU
    full, short = predict(job), predict(job | {"training.lengths": [20, 30, 40], "run.epochs": 1})
    assert (short.step_s == full.step_s) == is_padded
    assert short.memory_bytes == full.memory_bytes or not is_padded
    assert short.scenario.run.dataset_samples == 3


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        (TITAN, 10_000),
        (TITAN + "[training]\nsteps = 70", 70),
        *((text + "max_steps: 70", 70) for text in (AXOLOTL, FACTORY, TRL)),
        (TRL + "max_steps: -1", None),
        (TUNE + "llama3_2.llama3_2_1b\nepochs: 2\nmax_steps_per_epoch: 35", 70),
    ],
)
def test_a_count_of_steps_is_the_length_of_the_run(text, steps):
    assert read_text(text).settings.get("run.steps") == steps


def test_a_run_has_the_files_steps_at_every_size_unless_the_user_gives_a_length(tmp_path):
    (path := tmp_path / "job.yml").write_text(AXOLOTL + "max_steps: 70")
    job = {"include": str(path)} | GPU
    assert [predict(job, gpus=gpus).run.steps for gpus in (1, 2)] == [70, 70]
    assert predict(job | {"run.samples": 2000}, gpus=2).run.steps == 1000
    assert "run.steps" not in import_files(path, {"run.tokens": "1B"}).merged.values


@pytest.mark.parametrize("longest", [300, 9000])
@pytest.mark.parametrize("text", [TRL + "max_length: null", TUNE + "llama3_2.llama3_2_1b"])
def test_without_a_cap_no_sample_is_cut(text, longest):
    job = read_text(text).settings | GPU | {"training.lengths": [20, longest]}
    assert predict(job).scenario.training.seq_len == longest


def test_a_prediction_says_when_a_file_is_taken_for_an_old_version():
    old, new = (
        " ".join(predict(read_text(f"{TRL}max_length: 64\n{key}: bfloat16").settings | GPU).warnings)
        for key in ("torch_dtype", "dtype")
    )
    assert all(fact in old for fact in ("0.19", "torch_dtype", "training.recompute"))
    assert "0.19" not in new


@pytest.mark.parametrize(
    ("ending", "weights"), [("AWQ", "nf4"), ("GPTQ-Int4", "nf4"), ("GPTQ-Int8", "int8"), ("bnb-4bit", "nf4")]
)
@pytest.mark.parametrize("text", [AXOLOTL + "adapter: lora", FACTORY, TRL + "use_peft: true"])
def test_adapters_on_a_quantized_checkpoint_leave_it_quantized(text, ending, weights):
    assert read_text(text.replace("0.6B", f"0.6B-{ending}")).settings["training.base_weights"] == weights


def test_an_adapter_that_axolotl_lacks_is_refused_unless_a_plugin_may_bring_it():
    assert "qlora." in refusal(AXOLOTL + "adapter: qlora.")
    assert (
        read_text(AXOLOTL + "adapter: mora\nlora_r: 4\nplugins: [Mora]").settings["training.lora_rank"] == 4
    )
