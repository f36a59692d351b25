"""A search stays inside the user's stack, and goes only as far as it must to make a job fit."""

import pytest

from simdist import plan, predict, search
from simdist.scenario.loading import load
from simdist.studies.search.space import Space
from simdist.studies.search.stack import Reach

QWEN = {"model": "Qwen/Qwen3-8B", "training.seq_len": 2048, "training.global_batch": 8}
LORA = QWEN | {"training.lora_rank": 16}


def on(gpu, count, **cluster):
    return {"cluster": {"gpu": gpu, "gpus_per_node": count, **cluster}}


def best(scenario, **options):
    return search(scenario, workers=1, **options)


def test_a_hugging_face_job_is_never_split_or_ported():
    result = best(LORA | on("h100-sxm", 2))
    for one in result.layouts:
        scenario = one.prediction.scenario
        assert (scenario.software.model_code, one.layout()["data"]) == ("transformers", 2)
        assert (scenario.training.base_weights, scenario.training.offload) == (None, False)
        assert predict(one.scenario).step_s == one.step_s


def test_two_gpus_are_at_most_twice_as_fast_in_a_plan():
    job = LORA | on("h100-sxm", 2) | {"run.samples": "100k", "price.gpu_hour": 2, "plan.gpus": [1, 2]}
    days = {one.gpus: one.days.expected for one in plan(job, workers=1).options}
    assert 1.5 < days[1] / days[2] < 2.1


@pytest.mark.parametrize("shown", [{"training.lora_rank": 8}, {"baselines": [{"step_s": 9}]}])
def test_a_job_that_shows_its_stack_keeps_it(shown):
    job = {
        "model": "llama2-7b",
        "cluster.preset": "dgx-a100",
        "training.global_batch": 8,
        "sync.sharding": "zero3",
    }
    assert {one.layout()["framework"] for one in best(job | shown, top=3).layouts} == {"pytorch"}


def test_a_much_faster_stack_is_named_but_does_not_win():
    looped = {"model": "Qwen/Qwen3-30B-A3B", "software.year": 2025, "cluster.preset": "dgx-h100"}
    result = best(QWEN | looped, top=1)
    assert result.winner.prediction.scenario.software.model_code == "transformers"
    assert result.other_stack.layout()["framework"] == "megatron"
    assert result.other_stack.step_s < result.winner.step_s / 1.25


def test_it_offloads_before_it_changes_the_mathematics():
    training = best(QWEN | on("rtx4090", 1), top=1).winner.prediction.scenario.training
    assert (training.offload, training.optimizer, training.lora_rank) == (True, "adam", None)


def test_qlora_leads_only_where_nothing_else_fits():
    result = best(LORA | on("rtx4080", 1, host_memory="8 GiB"), top=1)
    assert result.winner.changes["training.base_weights"] == "nf4"
    assert any("convergence" in text for text in result.warnings)


def test_a_faster_training_is_offered_apart():
    result = best(LORA | on("rtx4080", 1) | {"training.seq_len": 256, "training.global_batch": 1}, top=1)
    assert result.winner.prediction.scenario.training.base_weights is None
    assert result.other_mathematics.changes["training.base_weights"] == "nf4"


def test_a_kept_key_of_the_stack_stays():
    job = LORA | on("h100-sxm", 1) | {"software.fused_kernels": False}
    assert best(job, top=1).winner.layout()["fused_kernels"]
    assert not best(job, top=1, keep=["software.fused_kernels"]).winner.layout()["fused_kernels"]


def test_a_winner_leaves_4_percent_of_the_card():
    job = {"model": "gpt2", "training.global_batch": 8, "training.micro_batch": 8}
    sheet = {"mem_bw_gbs": 1500, "fp32_tflops": 20, "fp16_tflops": 300}
    needed_gib = predict(job | on(sheet | {"memory_gib": 80}, 1)).memory_needed_bytes / 2**30
    keep = ["training.micro_batch", "training.recompute"]
    assert best(job | on(sheet | {"memory_gib": needed_gib / 0.95}, 1), keep=keep).layouts
    assert "4%" in best(job | on(sheet | {"memory_gib": needed_gib / 0.97}, 1), keep=keep).reason


def test_a_split_checkpoint_stays_in_the_code_that_splits_it():
    job = QWEN | on("h100-sxm", 8) | {"parallel.pipeline": 2}
    winner = best(job, top=1).winner
    assert winner.prediction.scenario.software.model_code == "native"
    assert "Trainer" not in winner.launch.program


def test_only_what_recomputation_leaves_is_offloaded():
    choices = Space(load(QWEN | on("t4", 2)), reach=Reach(offloads=True)).choices()
    offloading = [one for one in choices if dict(one.variant).get("training.offload_activations")]
    assert {one.recompute for one in offloading} == {"full"}
