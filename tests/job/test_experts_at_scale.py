"""Uneven routing, overlapped all-to-alls, CUDA graphs, and what Megatron and a compiled loss keep."""

import pytest

from simdist import ScenarioError, explain, predict

JOB = {
    "model": "Qwen/Qwen3-30B-A3B",
    "cluster": {"preset": "dgx-h100", "nodes": 2, "jitter": 0},
    "software": "megatron",
    "training": {"micro_batch": 1, "accumulation": 16, "seq_len": 4096},
    "parallel.expert": 16,
    "sync.sharding": "zero1",
}


def test_the_busiest_gpu_sets_traffic_and_memory_but_not_the_models_flops():
    even, uneven = predict(JOB), predict(JOB | {"training.expert_imbalance": 1.5})
    assert uneven.breakdown_s["model_traffic"] == pytest.approx(1.5 * even.breakdown_s["model_traffic"], 0.05)
    assert uneven.memory_by_part["activations"] > 1.2 * even.memory_by_part["activations"]
    assert uneven.mfu * uneven.step_s == pytest.approx(even.mfu * even.step_s)
    assert "training.expert_imbalance" in even.assumed.keys() - uneven.assumed.keys()


def test_overlap_hides_no_more_than_the_shorter_of_traffic_and_kernels():
    plain, overlapped = predict(JOB), predict(JOB | {"parallel.expert_overlap": True})
    most_s = min(plain.breakdown_s["model_traffic"], plain.breakdown_s["compute"])
    assert most_s / 2 < plain.step_s - overlapped.step_s < most_s * 1.1
    assert {"parallel.expert_overlap": True} in [fix.changes for fix in explain(JOB).fixes]


def test_one_micro_batch_has_nothing_to_overlap_with():
    alone = JOB | {"training.accumulation": 1}
    assert predict(alone | {"parallel.expert_overlap": True}).step_s == predict(alone).step_s


def test_graphs_free_a_job_that_waits_for_its_host():
    small = JOB | {"training.seq_len": 128, "cluster.nodes": 1, "parallel.expert": 8, "model.layers": 8}
    eager, graphed = predict(small), predict(small | {"software.cuda_graphs": True})
    assert eager.bottleneck == "host"
    assert graphed.breakdown_s["host"] < eager.breakdown_s["host"] / 10
    assert {"software.cuda_graphs": True} in [fix.changes for fix in explain(small).fixes]


def test_megatron_keeps_gradients_as_it_sends_them():
    wide, narrow = predict(JOB), predict(JOB | {"sync.compression": "fp16"})
    assert narrow.memory_by_part["gradients"] == pytest.approx(wide.memory_by_part["gradients"] / 2, 0.01)
    assert not any("no effect" in warning for warning in narrow.warnings)


def test_a_compiled_loss_holds_two_16_bit_copies_of_the_logits():
    job = {"model": "llama3-8b", "cluster.preset": "dgx-h100", "sync.sharding": "zero3"}
    job |= {"software.compiled": True, "training": {"micro_batch": 4, "seq_len": 8192, "recompute": "full"}}
    assert predict(job).memory_by_part["logits"] == pytest.approx(2 * 2 * 4 * 8192 * 128256, rel=0.01)


def test_deepep_is_no_faster_across_nodes_than_inside_one():
    job = JOB | {"cluster": {"preset": "hgx-h800", "nodes": 2}, "software.expert_dispatch": "deepep"}
    across, inside = (predict(job | {"parallel.expert": size}) for size in (16, 8))
    assert across.breakdown_s["model_traffic"] > inside.breakdown_s["model_traffic"]


def test_no_gpu_gets_more_tokens_than_there_are():
    with pytest.raises(ScenarioError, match="16 times the mean"):
        predict(JOB | {"training.expert_imbalance": 20})
    two, four = (predict(JOB | {"parallel.expert": 2, "training.expert_imbalance": one}) for one in (2, 4))
    assert two.step_s == four.step_s


def test_gpipe_pairs_no_passes():
    piped = JOB | {"parallel.expert": 8, "parallel.pipeline": 2, "parallel.schedule": "gpipe"}
    overlapped = predict(piped | {"parallel.expert_overlap": True})
    assert overlapped.step_s == predict(piped).step_s
    assert any("parallel.expert_overlap has no effect" in warning for warning in overlapped.warnings)


def test_deepep_gains_on_infiniband_but_not_where_small_tokens_are_posted_one_by_one():
    def gain(network):
        job = JOB | {"cluster.nodes": 4, "parallel.expert": 32, "cluster.network.kind": network}
        plain, by_node = (predict(job | {"software.expert_dispatch": one}) for one in ("alltoall", "deepep"))
        return plain.breakdown_s["model_traffic"] / by_node.breakdown_s["model_traffic"]

    assert gain("infiniband") > 2 > 1 > gain("efa")


def test_megatron_recomputes_an_experts_norm_and_activation_but_not_fused_attention():
    job = JOB | {"training.seq_len": 32768, "model.layers": 4}
    kept, remade = predict(job), predict(job | {"training.recompute": "selective"})
    assert 1 < remade.breakdown_s["compute"] / kept.breakdown_s["compute"] < 1.01
    block_bytes = 2 * 32768 * (2048 + 8 * 768)  # the norm's output, and that of each visit's activation
    saved_bytes = kept.memory_by_part["activations"] - remade.memory_by_part["activations"]
    assert saved_bytes == pytest.approx(4 * block_bytes)
