"""Launches for trainers, read by the parsers that will read them."""

import json
import os
from unittest import mock

import pytest

from simdist.job.resolve import resolve
from simdist.scenario.schema import zero_stage_of
from simdist.studies.search.launch.choose import launch_of
from tests.support.trainer_jobs import carried_out, runnable_jobs

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


@pytest.fixture(autouse=True)
def _own_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


def launches(name, file=None):
    """Resolved scenarios with their launches; if a suffix is named, those that bring such a `file`."""
    for job in runnable_jobs(name, 30):
        launch = launch_of(job)
        if not file or any(one.endswith(file) for one in launch.files):
            yield resolve(job), launch


def test_the_trainer_takes_its_arguments():
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    for resolved, launch in launches(None):
        words = list(launch.arguments)
        if "--deepspeed" in words:  # the Trainer would start it
            assert parser.parse_args(words).deepspeed in launch.files
            del words[(at := words.index("--deepspeed")) : at + 2]
        (arguments,) = parser.parse_args_into_dataclasses([*words, "--use_cpu"], look_for_args_file=False)
        training, software = resolved.scenario.training, resolved.scenario.software
        assert arguments.per_device_train_batch_size == training.micro_batch
        assert arguments.gradient_accumulation_steps == training.accumulation
        assert arguments.activation_checkpointing == (training.recompute == "full")
        assert arguments.bf16
        assert arguments.use_liger_kernel == (software.fused_loss or software.fused_kernels)
        if training.accumulation > 1 and "accelerate" in launch.command:
            each_pass = (arguments.accelerator_config.gradient_accumulation_kwargs or {}).get(
                "sync_each_batch"
            )
            assert bool(each_pass) != resolved.scenario.sync.keep_gradients


def test_accelerate_shards_as_was_timed(tmp_path):
    from accelerate import FullyShardedDataParallelPlugin
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils import prepare_multi_gpu_env

    seen = set()
    for resolved, launch in launches("trl.yaml", ".yaml"):
        carried_out(launch, tmp_path)
        words = [word.replace("NODE_RANK", "0") for word in (*launch.command[2:], *launch.arguments)]
        arguments, *_ = _validate_launch_command(launch_command_parser().parse_args(words))
        with mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False):
            environment = prepare_multi_gpu_env(arguments)
        with mock.patch.dict(os.environ, environment):
            plugin = FullyShardedDataParallelPlugin()
        layout, scenario = resolved.job.layout, resolved.scenario
        assert (arguments.num_processes, arguments.num_machines) == (layout.gpus, scenario.cluster.nodes)
        assert (plugin.fsdp_version, plugin.reshard_after_forward) == (2, scenario.sync.sharding == "zero3")
        assert (type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy") == scenario.training.offload
        if layout.shard_group < layout.data:
            assert environment["PARALLELISM_CONFIG_DP_SHARD_SIZE"] == str(layout.shard_group)
        seen.add(scenario.sync.sharding)
    assert seen == {"zero2", "zero3"}


def test_deepspeed_takes_its_configuration_once_the_trainer_has_filled_it_in():
    config = pytest.importorskip("deepspeed.runtime.config")
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    stages = set()
    for resolved, launch in launches("llama-factory.yaml", ".json"):
        training = resolved.scenario.training
        batch = {
            "per_device_train_batch_size": training.micro_batch,
            "gradient_accumulation_steps": training.accumulation,
        }
        filled = HfTrainerDeepSpeedConfig(json.loads(*launch.files.values()))
        filled.trainer_config_process(transformers.TrainingArguments(use_cpu=True, bf16=True, **batch))
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        parsed = config.DeepSpeedConfig(filled.config)
        zero = parsed.zero_config
        assert zero.stage == zero_stage_of(resolved.scenario.sync.sharding)
        assert (bool(zero.offload_optimizer), bool(zero.offload_param)) == (
            training.offload,
            training.offload_weights,
        )
        assert zero.overlap_comm == resolved.scenario.sync.overlap
        assert 2 * zero.reduce_bucket_size == resolved.scenario.sync.bucket
        assert parsed.gradient_accumulation_steps == training.accumulation and parsed.bfloat16_config.enabled
        stages.add(zero.stage)
    assert stages == {1, 2, 3}


def test_trl_takes_the_changed_file(tmp_path):
    trl = pytest.importorskip("trl")
    from ruamel.yaml import YAML

    parser = transformers.HfArgumentParser((trl.ScriptArguments, trl.SFTConfig, trl.ModelConfig))
    for resolved, launch in launches("trl.yaml"):
        keys = YAML(typ="safe").load(carried_out(launch, tmp_path)[0])
        _, arguments, model = parser.parse_dict(keys | {"use_cpu": True, "deepspeed": None})
        training = resolved.scenario.training
        assert arguments.activation_checkpointing == (training.recompute == "full")
        assert (arguments.packing, arguments.max_length) == (training.packing, training.seq_len)
        assert (model.use_peft and model.lora_r) == (training.lora_rank or False)
