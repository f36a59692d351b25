"""What logs and configurations show of the user's stack reaches the scenario."""

import json

import pytest

from simdist import import_files
from simdist.job.resolve import resolve
from simdist.scenario.loading import baseline_run, load
from tests.importing.reading import read_text
from tests.importing.test_nothing_silent import megatron, titan
from tests.support.link_files import sample

LORA = "LoraConfig(task_type='CAUSAL_LM', r=16, target_modules={'v_proj', 'q_proj'}, lora_dropout=0.05)"


def trainer(*lines):
    return "".join(f"{line},\n" for line in ("TrainingArguments(\nseed=1", *lines)) + sample(
        "log-hf-trainer.txt"
    )


@pytest.mark.parametrize(
    ("lines", "keys"),
    [
        (["optim=adamw_torch"], {"training.optimizer": "adam", "software.fused_optimizer": False}),
        (["optim=OptimizerNames.ADAMW_BNB"], {"training.optimizer": "adam-8bit"}),
        (["optim=<OptimizerNames.ADAFACTOR: 'adafactor'>"], {"training.optimizer": "adafactor"}),
        (
            ["optim=adamw_torch", "Using DeepSpeed Optimizer param name adamw"],
            {"software.fused_optimizer": None},
        ),
        (["use_liger_kernel=True"], {"software.fused_loss": True, "software.fused_kernels": True}),
        (["fsdp=[]"], {"sync.sharding": None, "software.model_code": "transformers"}),
        (["fsdp=True"], {"sync.sharding": "zero3", "sync.keep_gradients": True, "training.offload": None}),
        (["fsdp=True", "fsdp_config={'reshard_after_forward': False}"], {"sync.sharding": "zero2"}),
        (
            ["fsdp=[<FSDPOption.SHARD_GRAD_OP: 'shard_grad_op'>, <FSDPOption.OFFLOAD: 'offload'>]"],
            {"sync.sharding": "zero2", "training.offload": True, "training.offload_weights": True},
        ),
        ([LORA], {"training.lora_rank": 16, "training.lora_targets": "qv", "training.lora_dropout": 0.05}),
    ],
)
def test_the_trainer(lines, keys):
    settings = read_text(trainer(*lines)).settings
    assert {key: settings.get(key) for key in keys} == keys


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (trainer("optim=lion_8bit"), "lion_8bit"),
        (trainer("trainable params: 8 || all params: 800"), "training.lora_rank"),
        (trainer(LORA.replace("v_proj", "router")), "training.lora_targets"),
        (trainer("fsdp=['hybrid_shard']"), "cluster.gpus_per_node"),
        (megatron(expert_model_parallel_size=2, moe_token_dispatcher_type="allgather"), "allgather"),
        ('{"train_batch_size": 8, "bf16": {"enabled": true}, "communication_data_type": "fp32"}', "32 bits"),
    ],
    ids=range(6),
)
def test_what_no_key_carries_is_said(text, named):
    assert named in " ".join(read_text(text).warnings)


@pytest.mark.parametrize(
    ("arguments", "key", "value"),
    [
        (
            {"expert_model_parallel_size": 2, "moe_token_dispatcher_type": "flex"},
            "software.expert_dispatch",
            "deepep",
        ),
        ({"moe_token_dispatcher_type": "flex"}, "software.expert_dispatch", None),
        ({"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"}, "software.fused_loss", True),
        (
            {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "native"},
            "software.fused_loss",
            None,
        ),
        ({"grad_reduce_in_bf16": True}, "sync.compression.kind", "fp16"),
        ({"optimizer": "muon"}, "training.optimizer", "muon"),
    ],
)
def test_megatron(arguments, key, value):
    assert read_text(megatron(**arguments)).settings.get(key) == value


def test_torchtitan_offloads_the_weights_too():
    result = read_text(titan("Applied CPU Offloading to the model"))
    assert result.settings["training.offload"] and result.settings["training.offload_weights"]


@pytest.mark.parametrize(
    ("mesh", "every_pass"),
    [("dp_replicate=2, dp_shard=4", True), ("dp_shard=8", None), ("pp=2, dp_replicate=2, dp_shard=2", None)],
)
def test_torchtitan_sums_between_replicas_after_every_pass(mesh, every_pass):
    result = read_text(titan(f"Building device mesh with parallelism: {mesh}"))
    assert result.settings.get("sync.every_pass") is every_pass


def saved(folder, texts, given):
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    return load(import_files([folder / name for name in texts], given).save(folder / "job.yaml"))


def test_a_config_json_does_not_turn_torchtitans_code_into_hugging_faces(tmp_path):
    texts = {"titan.log": titan(""), "config.json": sample("hf_config_experts.json")}
    scenario = saved(tmp_path, texts, {"cluster.gpu": "h100-sxm"})
    assert resolve(baseline_run(scenario, 0)).scenario.software.model_code == "native"


@pytest.mark.parametrize(("given", "size"), [({}, 2 * 4096**2), ({"sync.bucket": "1 MB"}, 1e6)])
def test_an_auto_bucket_is_the_square_of_the_models_width(tmp_path, given, size):
    config = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}
    scenario = saved(
        tmp_path, {"ds.json": json.dumps(config)}, {"model": "llama3-8b", "cluster.gpu": "a10"} | given
    )
    assert scenario.sync.bucket == pytest.approx(size)
