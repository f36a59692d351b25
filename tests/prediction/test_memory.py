"""Memory against ZeRO's bytes per parameter, Korthikanti et al.'s formulas, and each schedule's peak."""

import pytest

import simdist
from simdist import override, predict

TOKENS, BATCH, HIDDEN, HEADS, VOCAB = 512, 2, 1024, 16, 2048
GPT = {
    "model": {"layers": 8, "hidden": HIDDEN, "heads": HEADS, "vocab": VOCAB},
    "cluster": {"preset": "dgx-a100"},
    "software": {"framework": "deepspeed", "attention": "standard"},
    "training": {"micro_batch": BATCH, "seq_len": TOKENS, "precision": "fp16", "optimizer": "adam"},
}
MEGATRON = {"software.framework": "megatron"}
BLOCK = 12 * HIDDEN**2 + 13 * HIDDEN
PARAMETERS = 8 * BLOCK + (VOCAB + TOKENS + 2) * HIDDEN
SBH = TOKENS * BATCH * HIDDEN
SCORES = 5 * HEADS * TOKENS / HIDDEN


def memory(changes):
    return predict(override(GPT, changes)).memory_by_part


def state_bytes(changes):
    """At the loss of a later micro-batch, when the gradients exist. DeepSpeed's buckets are left out."""
    parts = memory({"training.accumulation": 2, "training.micro_batch": 32, "sync.bucket": "0 B"} | changes)
    return parts["weights"] + parts["gradients"] + parts["optimizer"]


def activations_per_block(changes, stages=1):
    """What one more block on each stage adds."""
    changes = changes | {"training.optimizer": "sgd", "training.micro_batch": 16 * BATCH}
    few, more = (memory(changes | {"model.layers": each * stages})["activations"] for each in (8, 16))
    return (more - few) / 8 / 16


@pytest.mark.parametrize(
    ("sharding", "bytes_each"),  # Rajbhandari et al. (2020), figure 1
    [("none", 2 + 2 + 12), ("zero1", 2 + 2 + 12 / 8), ("zero2", 2 + 14 / 8), ("zero3", 16 / 8)],
)
def test_zero_bytes_per_parameter(sharding, bytes_each):
    assert state_bytes({"sync.sharding": sharding}) == pytest.approx(bytes_each * PARAMETERS, rel=0.05)


@pytest.mark.parametrize(
    ("changes", "bytes_each"),
    [
        ({"training.precision": "fp32", "training.optimizer": "sgd"}, 4 + 4),
        ({"training.precision": "fp32", "training.optimizer": "momentum"}, 4 + 4 + 4),
        (MEGATRON, 16),
        (MEGATRON | {"sync.sharding": "zero1"}, 4 + 12 / 8),
        (MEGATRON | {"training.precision": "bf16"}, 18),  # these gradients are summed in 32 bits
        (MEGATRON | {"training.precision": "bf16", "sync.sharding": "zero1"}, 6 + 12 / 8),
        ({"software.framework": "pytorch"}, 4 + 2 + 4 + 4 + 8),  # with autocast's copy, and DDP's buckets
        ({"software.framework": "pytorch", "training.master_weights": "none"}, 2 + 2 + 2 + 4),
        ({"software.framework": "pytorch", "sync.sharding": "zero3"}, 16 / 8),
        ({"sync.sharding": "zero3", "sync.shard_group": 2}, 16 / 2),
        ({"sync.sharding": "zero1", "parallel.context": 4}, 4 + 12 / 8),  # context ranks shard it too
        ({"sync.sharding": "zero2", "training.offload": True}, 2),
        ({"sync.kind": "ps", "sync.servers": 1}, 2 + 2),
    ],
)
def test_bytes_per_parameter(changes, bytes_each):
    assert state_bytes(changes) == pytest.approx(bytes_each * PARAMETERS, rel=0.05)


def test_under_a_pipeline_fsdp_keeps_16_bit_weights_gathered():
    parts = memory({"software.framework": "pytorch", "sync.sharding": "zero3", "parallel.pipeline": 2})
    first_stage = 4 * BLOCK + (VOCAB + TOKENS) * HIDDEN
    assert (parts["gathered"], parts["optimizer"]) == (2 * first_stage, 8 / 4 * first_stage)


def test_lora_keeps_gradients_and_state_only_for_its_adapters():
    adapters = 8 * 4 * HIDDEN * (4 * (1 + 1) + (1 + 4) + (4 + 1))
    assert state_bytes({"training.lora_rank": 4}) == 2 * PARAMETERS + 16 * adapters


def test_experts_are_sharded_only_among_their_own_replicas():
    experts = 8 * 8 * (8 * HIDDEN**2 + 5 * HIDDEN)
    rest = PARAMETERS - experts / 8 + 8 * 8 * HIDDEN
    parts = memory(
        {"model.experts": 8, "parallel.expert": 4, "sync.sharding": "zero1", "training.micro_batch": 32}
    )
    assert parts["optimizer"] == 12 * (rest / 8 + experts / 4 / 2)


@pytest.mark.parametrize(
    ("sync", "blocks"),
    [
        ({}, 1),
        ({"prefetch": 0}, 0),
        ({"prefetch": 3}, 3),
        ({"overlap": False}, 0),
        ({"sharding": "zero2"}, 1 + 8),
    ],
)
def test_at_the_loss_fsdp_holds_its_root_and_the_blocks_that_it_prefetches(sync, blocks):
    words = 2**16
    parts = memory({"software": "pytorch", "model.vocab": words, "sync": {"sharding": "zero3"} | sync})
    assert parts["gathered"] == 2 * (blocks * BLOCK + (words + TOKENS + 2) * HIDDEN)


@pytest.mark.parametrize(
    ("parallel", "recompute", "factor"),  # Korthikanti et al. (2022), table 2
    [
        ({}, "none", 34 + SCORES),
        ({"tensor": 4}, "none", 10 + 24 / 4 + SCORES / 4),
        ({"tensor": 4, "sequence": True}, "none", 34 / 4 + SCORES / 4),
        ({"tensor": 4}, "selective", 10 + 24 / 4),
        ({"tensor": 4, "sequence": True}, "selective", 34 / 4),
        ({"tensor": 4}, "full", 2),
    ],
)
@pytest.mark.parametrize("framework", ["megatron", "pytorch"])
def test_activations_of_a_block(framework, parallel, recompute, factor):
    changes = {"software.framework": framework, "parallel": parallel, "training.recompute": recompute}
    changes["training.master_weights"] = "none"  # or autocast would keep some in 32 bits
    assert activations_per_block(changes) == pytest.approx(factor * SBH)


@pytest.mark.parametrize("context", [1, 4])
def test_flash_attention_keeps_one_number_for_each_row_of_scores(context):
    changes = {"software.attention": "flash2", "parallel.context": context}
    # 32, not 34: such a decoder is taken to train without dropout.
    assert activations_per_block(changes) == pytest.approx((32 * SBH + 4 * TOKENS * BATCH * HEADS) / context)


@pytest.mark.parametrize(
    ("parallel", "micro_batches", "held"),
    [
        ({"schedule": "gpipe"}, 16, 16),
        ({"schedule": "1f1b"}, 16, 4),
        ({"schedule": "1f1b"}, 3, 3),
        ({"virtual_stages": 2}, 16, 4 * (1 + 3 / (4 * 2))),  # Korthikanti et al., section 4.2.3
        ({"schedule": "zero-bubble-1p"}, 16, 4),  # Qi et al. (2024), table 2
        ({"schedule": "zero-bubble-2p"}, 16, 2 * 4 - 1),
        ({"schedule": "zero-bubble-v"}, 16, 4),  # their section 6
        (
            {"schedule": "dualpipe-v"},
            16,
            (2 * 4 + 1) / 2,
        ),  # one more than there are chunks, of half a stage each
    ],
)
def test_micro_batches_that_the_fullest_stage_holds(parallel, micro_batches, held):
    changes = {"parallel": parallel | {"pipeline": 4}, "training.accumulation": micro_batches}
    assert activations_per_block(changes, stages=4) == pytest.approx(held * (34 + SCORES) * SBH)


def test_accumulation_holds_one_micro_batch_at_a_time():
    one, two, eight = (
        memory({"training.accumulation": count, "training.micro_batch": 32}) for count in (1, 2, 8)
    )
    assert two == eight and one["activations"] == pytest.approx(two["activations"])
    assert two["gradients"] - one["gradients"] == pytest.approx(2 * PARAMETERS, rel=0.01)


def test_logits_are_kept_in_16_and_in_32_bits_and_split_by_tensor():
    def logit_bytes(vocab):
        return memory({"model.vocab": vocab, "parallel.tensor": 2})["logits"]

    assert logit_bytes(2**18) - logit_bytes(2**17) == TOKENS * BATCH * 2**17 / 2 * (2 + 4)


def test_a_run_that_does_not_fit_is_timed_and_says_by_how_much():
    job = {"model": "llama3-8b", "cluster": {"preset": "dgx-h100"}, "training.recompute": "full"}
    whole, sharded = predict(job), predict(job | {"sync.sharding": "zero3"})
    excess_gib = whole.memory_needed_bytes / 2**30 - 81559 / 1024
    assert (whole.fits, sharded.fits) == (False, True)
    assert whole.memory_needed_bytes > whole.memory_bytes > 16 * 8e9
    assert any(f"needs {excess_gib:.3g} GiB more" in warning for warning in whole.warnings)
    assert whole.step_s > 0


def test_logits_are_known_by_what_a_layer_holds_and_not_by_its_name(tmp_path):
    def logits(model):
        return predict({"model": model, "cluster": {"gpu": "v100-16gb-sxm"}}).memory_by_part["logits"]

    tokens = 128 * 35  # the log-probabilities and two gradients, beside the head's input
    assert logits("lstm-lm") == 4 * tokens * (3 * 200_000 + 1024)
    profile = tmp_path / "p.csv"
    profile.write_text("name,forward_s,backward_s,param_bytes,output_bytes,batch\nhead,1,2,400,800,8\n")
    assert logits({"profile": str(profile)}) == 0
    assert logits({"layers": 1, "hidden": 128, "lm_head": False}) == 0


def test_a_cpu_keeps_nothing_for_cuda():
    on_cpus, on_gpus = (
        simdist.predict({"model": "resnet18", "cluster": {"gpu": gpu, "nodes": 2, "gpus_per_node": 1}})
        for gpu in ("cpu", "t4")
    )
    on_cpu, on_gpu = (one.memory_needed_bytes - one.memory_bytes for one in (on_cpus, on_gpus))
    assert 0 < on_cpu < 0.1 * on_cpus.memory_bytes and on_gpu == pytest.approx(on_cpu + 1.2 * 2**30, rel=0.05)
