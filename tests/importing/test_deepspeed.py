"""DeepSpeed's configuration becomes the settings that it stands for."""

import json
from pathlib import Path

import pytest

from simdist import ScenarioError
from tests.importing.reading import read_file, read_text

SAMPLE = Path(__file__).parent / "samples" / "deepspeed.json"


def read(**config):
    return read_text(json.dumps({"train_batch_size": "auto", **config}))


def test_the_sample():
    result = read_file(SAMPLE)
    assert result.settings == {
        **{"software.framework": "deepspeed", "training.micro_batch": 4, "training.accumulation": 2},
        **{"training.precision": "bf16", "training.optimizer": "adam", "training.offload": True},
        "software.fused_optimizer": True,
        **{"sync.sharding": "zero2", "sync.overlap": True, "sync.bucket": "200 MB"},
    }
    assert (result.kind, result.facts["auto_values"], result.warnings) == ("deepspeed-config", 2, ())
    assert "train_batch_size" in result.summary[-1]


def test_comments_and_trailing_commas_are_allowed(tmp_path):
    lax = "// ours\n" + SAMPLE.read_text().replace('"cpu"}', '"cpu", "path": "//a#b"},  # saves memory')
    (path := tmp_path / "ds.json").write_text(lax)
    assert read_file(path) == read_file(SAMPLE)


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        ({}, "training.precision", "fp32"),
        ({"fp16": {"enabled": "auto"}}, "training.precision", None),
        ({"zero_optimization": True}, "sync.sharding", "zero1"),
        ({"zero_optimization": {"stage": "auto"}}, "sync.sharding", None),
        ({"zero_optimization": {"stage": 2}}, "sync.overlap", False),
        ({"zero_optimization": {"stage": 3}}, "sync.overlap", True),
        ({"zero_optimization": {"stage": 1, "reduce_bucket_size": 1e6}}, "sync.bucket", "4 MB"),
        ({"zero_optimization": {"stage": 2, "cpu_offload": True}}, "training.offload", True),
        (
            {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "none"}}},
            "training.offload",
            None,
        ),
        ({"zero_optimization": {"stage": 3, "mics_shard_size": 8}}, "sync.shard_group", 8),
        ({"optimizer": {"type": "OneBitLamb"}}, "sync.compression.kind", "1bit"),
        ({"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}}, "training.optimizer", "momentum"),
        ({"optimizer": {"type": "Muon"}}, "training.optimizer", "muon"),
        ({"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}, "software.fused_optimizer", False),
        (
            {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}},
            "training.offload_weights",
            True,
        ),
        (
            {"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}},
            "training.offload_weights",
            None,
        ),
        ({"zero_optimization": {"stage": 3, "reduce_bucket_size": 1e6}}, "sync.bucket", "4 MB"),
        ({"communication_data_type": "fp16"}, "sync.compression.kind", "fp16"),
        (
            {"bf16": {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}},
            "training.master_weights",
            "none",
        ),
    ],
)
def test_a_setting(config, key, value):
    assert read(**config).settings.get(key) == value


@pytest.mark.parametrize(
    ("zero", "warning"),
    [
        ({"offload_param": {"device": "nvme"}}, "NVMe"),
        ({"offload_optimizer": {"device": "nvme"}}, "NVMe"),
        ({"zero_hpz_partition_size": 8}, "ZeRO++"),
    ],
)
def test_what_is_not_modelled_is_said(zero, warning):
    assert warning in read(zero_optimization={"stage": 3, **zero}).warnings[0]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage"),
        ({"gradient_accumulation_steps": 1.5}, "gradient_accumulation_steps"),
        ({"fp16": {"enabled": "yes"}}, "fp16.enabled"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "fp16.*bf16"),
    ],
)
def test_what_deepspeed_would_not_run_is_refused(config, cause):
    with pytest.raises(ScenarioError, match=cause):
        read(**config)
