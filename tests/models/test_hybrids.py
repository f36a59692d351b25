"""Blocks that differ: other mixers than attention, sparse attention and multi-token prediction."""

import json
from dataclasses import replace

import pytest

from simdist import ScenarioError, predict
from simdist.job.layer_times import model_flops
from simdist.models.hf_models import load_model
from simdist.models.kernels import Attention
from simdist.models.layer import Exchange, LayerConfig, kernels_of
from simdist.models.model_code import model_code

NATIVE = LayerConfig(1, 2, seq_len=4096, fused_attention=True, code=model_code("megatron", 2026))
KIMI_MIXERS = {"full_attn_layers": [4, 8, 12, 16, 20, 24, 27], "num_heads": 32, "head_dim": 128}
KIMI_MIXERS["kda_layers"] = [one for one in range(1, 28) if one not in KIMI_MIXERS["full_attn_layers"]]
# With the parameters of the model that transformers 5.27 builds from each.
COUNTS = [
    ({"model_type": "qwen3_next"}, 79_674_391_296),
    ({"model_type": "qwen3_5_text", "full_attention_interval": 2}, 8_884_337_664),
    (
        {
            "model_type": "qwen3_5",
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "vision_config": {"out_hidden_size": 4096},
        },
        9_409_813_744,
    ),
    ({"model_type": "olmo_hybrid"}, 7_430_870_688),
    ({"model_type": "kimi_linear", "linear_attn_config": KIMI_MIXERS}, 49_122_675_072),
    ({"model_type": "mamba", "time_step_rank": "auto"}, 159_308_544),
    ({"model_type": "falcon_mamba", "hidden_size": 4096, "time_step_rank": 128}, 3_508_834_304),
    ({"model_type": "mamba2"}, 7_285_403_648),
    (
        {"model_type": "jamba", "attn_layer_offset": 0, "attn_layer_period": 5, "expert_layer_offset": 0},
        51_380_227_104,
    ),
    ({"model_type": "bamba", "attn_layer_indices": [9, 18, 27]}, 9_808_584_064),
    ({"model_type": "falcon_h1", "mamba_d_ssm": None, "mamba_rms_norm": True}, 11_334_942_720),
    ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"] * 16}, 38_021_416_960),
    ({"model_type": "granitemoehybrid", "num_local_experts": 0, "num_experts_per_tok": 0}, 3_971_842_048),
    ({"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*-M-"}, 1_973_107_840),
    (
        {"model_type": "nemotron_h", "hybrid_override_pattern": "MEM*E", "moe_latent_size": 1024},
        1_729_704_704,
    ),
    ({"model_type": "lfm2", "full_attn_idxs": [2, 5], "block_ff_dim": 6656}, 2_119_831_360),
    ({"model_type": "lfm2_moe", "layer_types": ["conv", "full_attention"] * 16}, 11_230_351_360),
    ({"model_type": "deepseek_v32"}, 671_877_929_216),
    ({"model_type": "glm_moe_dsa", "index_topk_freq": 4}, 743_377_000_704),
    ({"model_type": "minimax_m2"}, 228_689_748_992),
    ({"model_type": "ministral3"}, 8_489_553_920),
]
EACH_MIXER = ["qwen3_5_text", "kimi_linear", "mamba", "mamba2", "lfm2"]


@pytest.fixture
def saved(tmp_path):
    def saved(model_type, **keys):
        path = tmp_path / f"{model_type}.json"
        lists = {"full_attn_idxs": [2]} if model_type == "lfm2" else {}
        path.write_text(json.dumps({"model_type": model_type} | lists | keys))
        return path

    return saved


def predicted(path, model=None, **sections):
    scenario = {"model": {"hf_config": path, **(model or {})}, "cluster": {"gpu": "h100-sxm"}, **sections}
    return predict(scenario).to_dict()


def weights(layer):
    return sum(one.size for one in layer.tensors)


@pytest.mark.parametrize(("keys", "count"), COUNTS)
def test_parameters_are_the_librarys(saved, keys, count):
    assert load_model(saved(**keys)).parameters(NATIVE) == pytest.approx(count, rel=1e-4)


@pytest.mark.parametrize("model_type", EACH_MIXER)
def test_a_mixers_work_and_memory_grow_only_in_step_with_the_length(saved, model_type):
    model = load_model(saved(model_type))
    short, long = (model.layers(replace(NATIVE, seq_len=tokens))[1] for tokens in (4096, 65_536))
    assert model_flops([long]) == pytest.approx(16 * model_flops([short]))
    assert long.saved_bytes == pytest.approx(16 * short.saved_bytes)


@pytest.mark.parametrize("model_type", EACH_MIXER)
def test_tensor_and_context_ranks_share_a_mixers_work(saved, model_type):
    model = load_model(saved(model_type))
    whole, by_heads, by_tokens = (
        model.layers(replace(NATIVE, **one))[1] for one in ({}, {"tensor": 2}, {"context": 2})
    )
    assert weights(by_heads) == pytest.approx(weights(whole) / 2, rel=0.02)
    assert model_flops([by_heads]) == pytest.approx(model_flops([whole]) / 2, rel=0.02)
    assert model_flops([by_tokens]) == pytest.approx(model_flops([whole]) / 2)
    assert [step.op for step in by_tokens.forward if isinstance(step, Exchange)] == ["all_to_all"] * 2


@pytest.mark.parametrize("model_type", EACH_MIXER)
def test_a_recomputed_mixer_keeps_only_its_input(saved, model_type):
    model = load_model(saved(model_type))
    block = model.layers(replace(NATIVE, recompute="full"))[1]
    assert block.saved_bytes == 4096 * model.shape.hidden * 2
    assert block.memory.accumulating.net_bytes == pytest.approx(-block.saved_bytes)


def test_mamba_2_saves_what_its_kernel_does(saved):
    """The first product's input and result, and the scan's result; and the norm before them its input."""
    block = load_model(saved("mamba2")).layers(NATIVE)[1]
    assert block.saved_bytes == 4096 * 2 * (2 * 4096 + (2 * 8192 + 2 * 8 * 128 + 128) + 8192)


def test_a_hybrid_is_predicted_on_every_axis_with_a_warning(saved):
    parallel = {"tensor": 2, "context": 2, "pipeline": 2, "expert": 4}
    result = predicted(
        saved("qwen3_next", num_hidden_layers=8), parallel=parallel, software={"framework": "megatron"}
    )
    assert result["fits"]
    assert any("flash-linear-attention" in one for one in result["warnings"])


def test_sparse_attention_skips_keys_only_in_native_code(saved):
    model, long = load_model(saved("deepseek_v32")), replace(NATIVE, seq_len=65_536)
    native, masked = (
        next(one for one in kernels_of(model.layers(config)[1].forward) if isinstance(one, Attention))
        for config in (long, replace(long, code=model_code("transformers", 2026)))
    )
    assert 2000 < native.keys <= 2048
    assert (masked.keys, masked.causal) == (65_536, False)


def test_a_multi_token_layer_is_a_block_a_joining_layer_and_another_pass_through_the_head(saved):
    plain = load_model(saved("deepseek_v3", num_nextn_predict_layers=1))
    further = replace(plain, shape=replace(plain.shape, mtp_layers=1))
    *_, block, head = plain.layers(NATIVE)
    joining = 2 * 7168**2
    assert further.parameters(NATIVE) - plain.parameters(NATIVE) == weights(block) + joining + 3 * 7168
    added = model_flops(further.layers(NATIVE)) - model_flops(plain.layers(NATIVE))
    assert added == pytest.approx(model_flops([block, head]) + 6 * 4096 * joining)


@pytest.mark.parametrize(
    ("model_type", "keys", "sections", "said"),
    [
        ("bamba", {}, {"parallel": {"tensor": 2}}, "parallel.tensor"),
        ("mamba", {}, {"training": {"lora_rank": 8, "lora_targets": "qv"}}, "training.lora_targets"),
        ("mamba", {}, {"model": {"ffn": 1024}}, "model.ffn"),
        ("qwen3", {}, {"model": {"mtp_layers": 1}}, "model.mtp_layers"),
        ("nemotron_h", {"hybrid_override_pattern": "M?"}, {}, "hybrid_override_pattern"),
        ("qwen3_next", {"layer_types": ["linear_attention"]}, {}, "layer_types"),
        ("qwen3_next", {"linear_num_key_heads": 5}, {}, "linear_num_key_heads"),
        ("mamba2", {"expand": 0}, {}, "expand"),
    ],
)
def test_what_cannot_work_is_refused_by_its_key(saved, model_type, keys, sections, said):
    with pytest.raises(ScenarioError, match=said):
        predicted(saved(model_type, **keys), **sections)
