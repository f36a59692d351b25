"""The user's stack: its defaults, what it refuses, and what each choice does to memory and time."""

import json

import pytest

import simdist
from simdist import ScenarioError, explain, override, predict, search

GIB = 2**30
LLAMA_3B = {
    "model_type": "llama",
    "num_hidden_layers": 28,
    "hidden_size": 3072,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
LLAMA_8B = {"model": "llama3-8b", "software.model_code": "transformers", "training.seq_len": 2048}
ALONE = {"cluster": {"gpu": "h100-sxm", "gpus_per_node": 1}}
NODE = {"cluster": {"preset": "dgx-a100"}}
LORA = {"training.lora_rank": 16}
BLOCK_MATRICES = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
EMBEDDING = 128256 * 4096
QWEN_30B = {
    "layers": 48,
    "hidden": 2048,
    "heads": 32,
    "kv_heads": 4,
    "head_dim": 128,
    "ffn": 768,
    "gated": True,
}


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        path = tmp_path / f"config{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(LLAMA_3B | changes))
        return {"model.hf_config": str(path), "training.seq_len": 512}

    return write


def stack(scenario):
    filled = predict(scenario).scenario
    return filled.software.model_code, filled.training.master_weights


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("transformers", "none")),  # loaded as it was saved
        ({"sync.sharding": "zero3"}, ("transformers", "fp32")),  # FSDP upcasts its shards
        ({"software.year": 2025}, ("transformers", "fp32")),  # version 4 loads in 32 bits
        ({"training.precision": "fp16"}, ("transformers", "fp32")),
        (LORA, ("transformers", "fp32")),
        ({"software": "deepspeed"}, ("transformers", "fp32")),
        ({"software": "deepspeed", "parallel.tensor": 2}, ("native", "fp32")),
        ({"parallel.tensor": 2}, ("native", "fp32")),
        ({"parallel.tensor": 2, "software.model_code": "transformers"}, ("transformers", "none")),
    ],
)
def test_defaults_follow_the_stack(config, changes, expected):
    assert stack(config() | NODE | changes) == expected


def test_a_checkpoint_in_32_bits_is_trained_in_32(config):
    assert stack(config(torch_dtype="float32") | NODE) == ("transformers", "fp32")
    assert stack({"model": "llama3-8b"} | NODE) == ("native", "fp32")


def test_a_3b_model_in_pure_bf16_fits_an_l40s(config):
    result = predict(config() | {"cluster": {"gpu": "l40s", "gpus_per_node": 1}, "training.micro_batch": 4})
    assert result.fits and 8 * result.parameters < result.memory_bytes < 36 * GIB


def test_for_each_adam_peaks_in_the_optimizer_with_one_more_copy():
    job = LLAMA_8B | ALONE | {"training.master_weights": "none", "training.recompute": "full"}
    each, fused = (predict(job | {"software.fused_optimizer": one}) for one in (False, True))
    assert each.memory_peak == "the optimizer step" != fused.memory_peak
    assert each.memory_bytes == 10 * each.parameters > fused.memory_bytes > 8 * each.parameters


@pytest.mark.parametrize(
    ("changes", "matrix_bytes", "other_bytes"),
    [
        ({}, 2, 2),
        ({"training.base_weights": "int8"}, 1, 2),
        ({"training.base_weights": "nf4"}, 4.127 / 8, 2),  # Dettmers et al. (2023), section 3
        ({"training.base_weights": "nf4", "training.kbit_upcast": "fp32"}, 4.127 / 8, 4),
    ],
)
def test_frozen_weights_are_stored_as_asked(changes, matrix_bytes, other_bytes):
    result = predict(LLAMA_8B | ALONE | LORA | changes)
    adapters = 41_943_040  # as PEFT counts them
    frozen_bytes = matrix_bytes * BLOCK_MATRICES + other_bytes * (result.parameters - BLOCK_MATRICES)
    assert result.memory_by_part["weights"] == pytest.approx(frozen_bytes + 4 * adapters, rel=1e-4)
    assert result.memory_by_part["optimizer"] == 8 * adapters


def test_dequantizing_costs_most_on_short_sequences():
    def slowdown(tokens):
        job = LLAMA_8B | LORA | {"cluster": {"gpu": "l4", "gpus_per_node": 1}, "training.seq_len": tokens}
        return predict(job | {"training.base_weights": "nf4"}).step_s / predict(job).step_s

    assert slowdown(256) > 1.1 > slowdown(8192) > 1


@pytest.mark.parametrize(
    ("targets", "per_rank"),
    [("qv", 2 * 4096 + 4096 + 1024), ("down", 4096 + 14336), ("gate up", 2 * (4096 + 14336))],
)
@pytest.mark.parametrize("software", [{"model_code": "transformers"}, {"framework": "megatron"}])
def test_each_target_has_its_own_adapter(software, targets, per_rank):
    job = {"model": "llama3-8b", "software": software, "training.lora_targets": targets} | ALONE | LORA
    with_master = 4 * ("framework" in software)
    assert predict(job).memory_by_part["optimizer"] == (8 + with_master) * 32 * 16 * per_rank


@pytest.mark.parametrize("year", [2025, 2026])
def test_every_expert_has_adapters(year):
    job = (
        LLAMA_8B
        | ALONE
        | LORA
        | {"model": "mixtral-8x7b", "software.year": year, "training.lora_targets": "down"}
    )
    assert predict(job).memory_by_part["optimizer"] == 8 * 32 * 8 * 16 * (4096 + 14336)


@pytest.mark.parametrize(
    ("optimizer", "size_bytes"),
    [
        ("adam", 8 * 8.03e9),
        ("adam-8bit", 2.031 * (8.03e9 - EMBEDDING) + 8 * EMBEDDING),
        ("muon", 4 * BLOCK_MATRICES + 8 * 2 * EMBEDDING),
    ],
)
def test_optimizer_state(optimizer, size_bytes):
    result = predict(LLAMA_8B | ALONE | {"training.optimizer": optimizer, "training.micro_batch": 8})
    assert result.memory_by_part["optimizer"] == pytest.approx(size_bytes, rel=1e-3)


def test_adafactor_keeps_almost_nothing_and_muon_multiplies():
    adam, adafactor, muon = (
        predict(LLAMA_8B | ALONE | {"training.optimizer": name, "training.micro_batch": 8})
        for name in ("adam", "adafactor", "muon")
    )
    assert adafactor.memory_by_part["optimizer"] < adam.memory_by_part["optimizer"] / 1000
    orthogonalising_flops = 5 * 4 * 1024 * BLOCK_MATRICES  # at least, by the narrowest matrix
    assert muon.breakdown_s["optimizer"] > adam.breakdown_s["optimizer"] + orthogonalising_flops / 989e12


def test_no_whole_gradient_exists_with_the_optimizer_in_the_backward_pass():
    job = LLAMA_8B | ALONE | {"training": {"master_weights": "none", "recompute": "full", "micro_batch": 1}}
    usual, early = predict(job), predict(job | {"training.optimizer_in_backward": True})
    assert usual.memory_by_part["gradients"] == pytest.approx(2 * usual.parameters, rel=0.01)
    assert early.memory_by_part["gradients"] <= 2 * EMBEDDING and early.memory_bytes < usual.memory_bytes


def test_a_fused_loss_never_holds_whole_logits():
    job = LLAMA_8B | ALONE | LORA | {"training.recompute": "full"}
    plain, fused = predict(job), predict(job | {"software.fused_loss": True})
    assert (plain.memory_peak, plain.memory_by_part["logits"]) == (
        "the loss",
        pytest.approx(12 * 2048 * 128256),
    )
    assert fused.memory_peak == "a recomputed layer" and fused.memory_bytes < plain.memory_bytes - 1.5 * GIB


def test_recomputing_some_layers_lies_between_none_and_all():
    job = LLAMA_8B | ALONE | LORA
    none, half, full = (
        predict(job | one) for one in ({}, {"training.recompute_layers": 16}, {"training.recompute": "full"})
    )
    assert half.memory_bytes == pytest.approx((none.memory_bytes + full.memory_bytes) / 2)
    assert half.step_s == pytest.approx((none.step_s + full.step_s) / 2, rel=0.01)


def test_recomputing_all_layers_by_number_needs_what_full_recomputation_does():
    job = LLAMA_8B | ALONE | LORA
    counted, full = (
        predict(job | {"training.recompute_layers": 32}),
        predict(job | {"training.recompute": "full"}),
    )
    assert counted.memory_needed_bytes == full.memory_needed_bytes


def test_sharded_weights_leave_no_whole_copy_in_any_framework():
    result = predict(NODE | {"model": "llama3-8b", "software": "other", "sync.sharding": "zero3"})
    assert result.memory_by_part["weights"] == pytest.approx(4 * result.parameters / 8, rel=0.01)


def test_fsdp_keeps_a_32_bit_base_in_32_bits():
    result = predict(LLAMA_8B | NODE | LORA | {"sync.sharding": "zero3", "training.base_weights": "fp32"})
    assert result.memory_by_part["weights"] == pytest.approx(4 * result.parameters / 8, rel=0.01)


def test_blocks_before_the_only_adapter_save_nothing_and_run_no_backward_pass():
    job = LLAMA_8B | ALONE | LORA
    head, blocks = (
        predict(job | {"training.lora_targets": "head"}),
        predict(job | {"training.lora_targets": "qv"}),
    )
    assert head.memory_by_part["activations"] < 0.1 * GIB
    assert head.step_s < 0.6 * blocks.step_s


@pytest.mark.parametrize("model", ["vgg16", "resnet50", "gpt2"])
def test_offloading_activations_never_raises_the_peak(model):
    job = ALONE | {"model": model}
    assert predict(job | {"training.offload_activations": True}).memory_bytes <= predict(job).memory_bytes


def test_mixed_precision_by_name_runs_adapters_under_autocast():
    mixed = {"training.precision": "bf16-mixed"}
    assert predict(LLAMA_8B | ALONE | LORA | mixed).scenario.training.autocast
    assert not any("no effect" in text for text in predict(LLAMA_8B | ALONE | mixed).warnings)


def test_explain_offers_the_optimizer_in_the_backward_pass_beside_other_savings():
    training = {"precision": "bf16-true", "optimizer": "adam-8bit", "micro_batch": 2, "seq_len": 4096}
    job = {"model": "llama2-7b", "software.model_code": "transformers", "training": training}
    fixes = explain(job | {"cluster": {"gpu": "rtx5090", "gpus_per_node": 1}}).fixes
    assert any("training.optimizer_in_backward" in fix.changes for fix in fixes)


def test_explain_offers_fp16_on_a_card_without_bf16_units():
    job = {
        "model": "gpt2",
        "training": {"precision": "bf16", "micro_batch": 2},
        "cluster": {"gpu": "t4", "gpus_per_node": 1},
    }
    assert any(fix.changes.get("training.precision") == "fp16" for fix in explain(job).fixes)


def test_recomputed_layers_are_counted_in_each_stage():
    job = {"model": "llama3-8b", "parallel.pipeline": 4} | NODE
    assert (
        predict(job | {"training.recompute_layers": 8}).step_s
        == predict(job | {"training.recompute": "full"}).step_s
    )


def test_frozen_layers_send_no_gradients():
    job = LLAMA_8B | {"cluster": {"gpu": "a100-80gb-sxm", "nodes": 2, "network.bandwidth": "10 Gb/s"}}
    full, lora = (predict(job | one).breakdown_s["gradient_sync"] for one in ({}, LORA))
    assert lora < full / 100


def test_a_host_has_a_capacity():
    offload = {"training": {"offload": True, "offload_weights": True, "recompute": "full", "seq_len": 2048}}
    job = {
        "model": "llama3-70b",
        "cluster": {"gpu": "a100-80gb-sxm", "gpus_per_node": 4},
        "sync.sharding": "zero3",
    }
    unknown = predict(job | offload)
    assert unknown.fits and unknown.host_memory_bytes == pytest.approx(16 * unknown.parameters, rel=1e-4)
    assert any("cluster.host_memory" in warning for warning in unknown.warnings)
    small, large = (predict(job | offload | {"cluster.host_memory": size}) for size in ("512 GiB", "2 TB"))
    assert (small.fits, large.fits) == (False, True)
    assert predict(job).host_memory_bytes == 0
    assert search(job | offload | {"cluster.host_memory": "64 GiB", "training.global_batch": 4}).layouts == ()


def test_a_small_model_is_bound_by_the_host_on_any_fast_gpu(config):
    job = config(hidden_size=1024, num_attention_heads=16, intermediate_size=3072) | LORA
    h100, b200 = (
        predict(job | {"cluster": {"gpu": gpu, "gpus_per_node": 1}}) for gpu in ("h100-sxm", "b200")
    )
    assert h100.bottleneck == "host" and b200.step_s == pytest.approx(h100.step_s, rel=0.01)


def test_zero3s_hooks_take_half_a_second_for_a_7b_model_whatever_the_batch():
    job = {"model": "llama2-7b", "software": {"framework": "deepspeed", "model_code": "transformers"}} | NODE
    short, longer = (
        predict(job | {"sync.sharding": "zero3", "training.seq_len": n}).step_s for n in (128, 512)
    )
    assert 0.4 < short < 0.65 and longer == pytest.approx(short, rel=0.02)


def test_at_long_sequences_fsdp_and_zero3_run_the_same_code_equally_fast():
    job = {
        "model": "llama2-7b",
        "training": {"seq_len": 8192, "recompute": "full"},
        "sync.sharding": "zero3",
    } | NODE
    fsdp, zero3 = (
        predict(job | {"software": {"framework": name, "model_code": "transformers"}}).step_s
        for name in ("pytorch", "deepspeed")
    )
    assert zero3 == pytest.approx(fsdp, rel=0.03)


def test_a_python_loop_over_experts_is_many_times_slower_than_megatron():
    job = {
        "model": QWEN_30B | {"experts": 128, "top_k": 8, "vocab": 151936},
        "cluster": {"preset": "dgx-a100", "nodes": 2},
        "training": {"seq_len": 8192, "micro_batch": 1, "global_batch": 16, "recompute": "full"},
    }
    looped = {
        "software": {"framework": "deepspeed", "model_code": "transformers", "year": 2025},
        "sync.sharding": "zero3",
    }
    megatron = {"software": "megatron", "parallel.expert": 8, "sync.sharding": "zero1"}
    assert predict(job | looped).step_s > 5 * predict(job | megatron).step_s


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"training.base_weights": "nf4"}, "training.base_weights"),
        (
            LORA | {"training.base_weights": "nf4", "software": {"framework": "megatron"}},
            "training.base_weights",
        ),
        ({"software.framework": "megatron"}, "software.model_code"),
        (
            {"training.optimizer_in_backward": True, "training.accumulation": 2},
            "training.optimizer_in_backward",
        ),
        (
            {"software.framework": "deepspeed", "sync.sharding": "zero2", "parallel.pipeline": 2},
            "sync.sharding",
        ),
        ({"software.framework": "deepspeed", "training.offload_weights": True}, "training.offload_weights"),
        (
            {"software.framework": "deepspeed", "sync": {"sharding": "zero2", "keep_gradients": True}},
            "sync.keep_gradients",
        ),
        (LORA | {"training.lora_targets": "q head", "software.fused_loss": True}, "software.fused_loss"),
        ({"training.offload_weights": True, "sync.compression": "int8"}, "sync.compression"),
        (LORA | {"model": "gpt2", "training.lora_targets": "gate"}, "training.lora_targets"),
    ],
)
def test_what_the_library_refuses_is_refused(changes, key):
    with pytest.raises(ScenarioError) as refusal:
        predict(override(LLAMA_8B | NODE, changes))
    assert key in [problem.key for problem in refusal.value.problems]


def test_explain_finds_the_all_reduce_between_shard_groups_in_every_pass():
    job = {
        "model": "llama3-8b",
        "cluster": {"gpu": "h100-sxm", "nodes": 4, "network": {"kind": "ethernet", "bandwidth": "25 Gb/s"}},
        "training": {"seq_len": 4096, "accumulation": 4},
        "sync": {"sharding": "zero3", "shard_group": 8, "every_pass": True},
    }
    (fix,) = [one for one in explain(job).fixes if one.changes == {"sync.every_pass": False}]
    assert fix.kind == "setting" and fix.gain > 1


def test_explain_knows_the_ways_to_make_a_fine_tune_fit():
    def keys(job):
        fixes = explain(job).fixes
        assert all(predict(override(job, fix.changes)).fits for fix in fixes)
        return {key for fix in fixes for key in fix.changes}

    pure = LLAMA_8B | ALONE | {"training.master_weights": "none", "training.seq_len": 8192}
    assert keys(pure) >= {"training.recompute_layers", "training.offload_activations", "training.lora_rank"}
    mixed = pure | {"training.master_weights": "fp32"}
    assert keys(mixed) >= {
        "training.offload",
        "training.optimizer",
        "training.master_weights",
        "software.fused_loss",
    }
    small = LLAMA_8B | LORA | {"cluster": {"gpu": "rtx4080", "gpus_per_node": 1}}
    assert keys(small) >= {"training.base_weights", "training.offload_weights", "training.recompute"}


def test_a_search_that_finds_nothing_else_quantizes():
    job = LLAMA_8B | LORA | {"cluster": {"gpu": "rtx4080", "gpus_per_node": 1}, "training.global_batch": 1}
    result = search(job | {"cluster.host_memory": "8 GiB"}, workers=1)
    assert result.winner.changes["training.base_weights"] == "nf4"


def test_a_pipeline_is_cut_where_it_fits():
    cloud = {"cluster.network": {"kind": "ethernet", "bandwidth": "1 Gb/s"}}
    job = override("vgg16-links", cloud | {"parallel.pipeline": 2, "training.accumulation": 8})
    tight, roomy = predict(job), predict(override(job, {"cluster.gpu": "v100-32gb-sxm"}))
    assert tight.fits and roomy.memory_needed_bytes > tight.memory_capacity_bytes
    assert any("split" in warning for warning in tight.warnings)


@pytest.mark.parametrize("name", sorted(simdist.scenario.settings.examples().keys() - {"lm-out-of-memory"}))
def test_every_example_fits(name):
    assert predict(name).fits is not False


def test_gpt2_is_as_large_by_name_as_its_trace():
    job = {"model": "gpt2", "software": {"model_code": "transformers"}, "training.micro_batch": 8} | ALONE
    assert predict(job).memory_bytes == pytest.approx(12.316 * GIB, rel=0.002)


def test_transformers_5_quantizes_experts_only_on_request():
    job = ALONE | LORA | {"model": "Qwen/Qwen3-30B-A3B", "training.base_weights": "nf4"}
    job |= {"training.lora_targets": "attention", "training.recompute": "full"}
    changes = {}, {"training.quantized_experts": True}, {"software.year": 2025}
    usual, asked, older = (simdist.predict(job | one).memory_by_part["weights"] for one in changes)
    experts = 48 * 128 * 3 * 2048 * 768
    assert usual - asked == pytest.approx(experts * (2 - 0.516), rel=0.01)
    assert older == pytest.approx(asked, rel=0.01)


@pytest.mark.parametrize(
    ("saved", "base_weights"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}, "nf4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}, "int8"),
        ({"quant_method": "awq", "bits": 4}, "nf4"),
        ({"quant_method": "fp8"}, None),
    ],
)
def test_adapters_train_on_a_checkpoint_as_it_was_quantized(tmp_path, saved, base_weights):
    config = {"model_type": "llama", "num_hidden_layers": 2, "quantization_config": saved}
    (tmp_path / "config.json").write_text(json.dumps(config))
    job = ALONE | {"model.hf_config": str(tmp_path)}
    assert simdist.predict(job | LORA).scenario.training.base_weights == base_weights
    assert simdist.predict(job | LORA | {"training.base_weights": "bf16"}).scenario.training.quantized is None
    assert any("lora_rank" in one for one in simdist.predict(job).warnings) == bool(base_weights)
