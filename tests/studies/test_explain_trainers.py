"""What is advised for a trainer's file holds when that trainer runs it."""

import pytest

import simdist

SFT = """
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
max_length: 4096
bf16: true
"""
AXOLOTL = """
base_model: Qwen/Qwen3-30B-A3B
adapter: qlora
load_in_4bit: true
lora_r: 16
sequence_len: 1024
micro_batch_size: 1
gradient_checkpointing: true
"""


@pytest.fixture
def job(tmp_path):
    def job(text, **cluster):
        (tmp_path / "sft.yaml").write_text(text)
        return {"include": str(tmp_path / "sft.yaml"), "cluster": cluster}

    return job


def test_sharding_a_trainers_job_keeps_its_gradients_whole_unless_told_otherwise(job):
    sharded = simdist.override(job(SFT, gpu="a100-80gb-sxm", gpus_per_node=2), {"sync.sharding": "zero3"})
    usual = simdist.predict(sharded)
    synced = simdist.predict(simdist.override(sharded, {"sync.keep_gradients": False}))
    assert usual.scenario.sync.keep_gradients and not synced.scenario.sync.keep_gradients
    assert usual.memory_bytes > synced.memory_bytes


def test_a_saving_that_the_trainer_lacks_does_not_hide_a_free_way_to_fit(job):
    written = job(SFT, gpu="a100-80gb-sxm", gpus_per_node=2)
    best = simdist.explain(written).fixes[0]
    assert best.kind == "setting" and best.changes["sync.sharding"] == "zero3"
    assert simdist.predict(simdist.override(written, best.changes)).fits


def test_a_search_quantizes_the_experts_if_nothing_else_fits(job):
    winner = simdist.search(job(AXOLOTL, gpu="l40s", gpus_per_node=1, host_memory="32 GiB"), top=1).winner
    assert winner.prediction.fits and winner.launch.changes["quantize_moe_experts"] is True


def test_sharded_experts_are_compared_with_one_gpu_that_runs_the_same_kernels():
    experts = {"model": "Qwen/Qwen3-30B-A3B", "cluster": {"preset": "dgx-h100", "nodes": 4}}
    experts |= {"sync.sharding": "zero3", "training": {"recompute": "full", "micro_batch": 4}}
    assert 0.5 < simdist.explain(experts).efficiency <= 1
