"""Families without a table, traced from transformers; and the tables, checked against such traces."""

import json
from dataclasses import replace
from importlib import metadata

import pytest

from simdist import ScenarioError, predict, search
from simdist.job.layer_times import model_flops
from simdist.models import trace_cache
from simdist.models.hf_models import load_model
from simdist.models.layer import LayerConfig
from simdist.models.model_code import model_code
from simdist.models.traced_model import TracedModel, traced_model
from simdist.scenario.lora_targets import targets_of

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

USUAL = LayerConfig(3, 2, seq_len=256, fused_attention=True, code=model_code("transformers", 2026))
SMALL = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
SMALL |= {"head_dim": 64, "intermediate_size": 1024, "vocab_size": 4096, "pad_token_id": 0}
UNLISTED = SMALL | {"model_type": "seed_oss"}
UNLISTED_EXPERTS = SMALL | {"model_type": "ernie4_5_moe", "moe_num_experts": 8, "moe_k": 2}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    trace_cache.trace_of.cache_clear()
    return tmp_path / "simdist" / "traces"


@pytest.fixture
def saved(tmp_path):
    def saved(keys):
        (path := tmp_path / "config.json").write_text(json.dumps(keys))
        return path

    return saved


def scenario(path, **sections):
    return {
        "model": {"hf_config": path},
        "cluster": {"gpu": "h100-sxm"},
        "training": {"seq_len": 256},
        **sections,
    }


def weights(layers, trained=(True, False)):
    return sum(
        one.size for layer in layers for one in layer.tensors if one.trained in trained and not one.tied
    )


def saved_bytes(layers):
    return sum(layer.saved_bytes for layer in layers)


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen3_next",
        "kimi_linear",
        "olmo_hybrid",
        "mamba",
        "mamba2",
        "jamba",
        "falcon_h1",
        "nemotron_h",
        "deepseek_v32",
        "gemma2",
        "llama4_text",
    ],
)
def test_a_table_has_the_parameters_and_flops_of_its_trace(saved, model_type):
    root = {"model_type": model_type}
    listed, traced = load_model(saved(root)), traced_model(root)
    assert listed.parameters(USUAL) == pytest.approx(traced.parameters(USUAL), rel=1e-3)
    assert model_flops(listed.layers(USUAL)) == pytest.approx(model_flops(traced.layers(USUAL)), rel=0.03)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"micro_batch": 1, "seq_len": 1024},
        {"recompute": "full"},
        {"fused_attention": False},
        {"wide_weights": True, "autocast": True},
        {"lora_rank": 8, "lora_targets": targets_of("all-linear")},
        {"lora_rank": 8, "lora_targets": targets_of("qv"), "quantized": "nf4"},
    ],
)
def test_a_traced_llama_runs_as_the_listed_one(saved, changes):
    root, config = SMALL | {"model_type": "llama"}, replace(USUAL, **changes)
    listed, traced = load_model(saved(root)).layers(config), traced_model(root).layers(config)
    assert weights(traced, [True]) == weights(listed, [True])
    assert model_flops(traced) == pytest.approx(model_flops(listed), rel=0.01)
    assert saved_bytes(traced) == pytest.approx(saved_bytes(listed), rel=0.02)
    assert traced[1].memory.backward.peak_bytes == pytest.approx(
        listed[1].memory.backward.peak_bytes, rel=0.25
    )


@pytest.mark.parametrize("model_type", ["seed_oss", "diffllama", "xglm"])
def test_an_unlisted_family_has_the_flops_that_pytorch_counts(saved, model_type):
    from torch.utils.flop_counter import FlopCounterMode

    config = transformers.AutoConfig.for_model(model_type, **SMALL)
    real = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        real(input_ids=torch.ones(3, 32, dtype=torch.long)).logits.sum().backward()
    model = load_model(saved(config.to_dict()))
    layers = model.layers(replace(USUAL, seq_len=32))
    assert isinstance(model, TracedModel)
    assert weights(layers) == model.parameters(USUAL) == real.num_parameters()
    assert model_flops(layers) == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_traced_experts_are_spread_over_their_group(saved):
    path = saved(UNLISTED_EXPERTS)
    alone, spread = (predict(scenario(path, parallel={"expert": one})).to_dict() for one in (1, 8))
    assert spread["memory_bytes"] < alone["memory_bytes"] / 2
    assert any("traced" in one for one in spread["warnings"])
    assert predict(spread["scenario"]).to_dict()["step_s"] == spread["step_s"]


def test_a_search_offers_only_what_a_trace_can_do(saved):
    job = scenario(saved(UNLISTED), training={"seq_len": 256, "global_batch": 8})
    found = search(job | {"cluster": {"gpu": "h100-sxm", "gpus_per_node": 2}})
    assert {one.scenario.parallel.tensor for one in found.layouts} == {1}


@pytest.mark.parametrize("model_type", ["zamba", "hrm_text", "inkling2_loop_text"])
def test_weights_that_blocks_share_are_held_once(saved, model_type):
    model = load_model(saved({"model_type": model_type}))
    assert weights(model.layers(replace(USUAL, seq_len=128))) == pytest.approx(
        model.parameters(USUAL), rel=1e-3
    )


@pytest.mark.parametrize("key", ["tensor", "context"])
def test_splitting_a_traced_block_is_refused(saved, key):
    with pytest.raises(ScenarioError, match=f"parallel.{key}"):
        predict(scenario(saved(UNLISTED), parallel={key: 2}))


def test_a_trace_is_read_back_from_disk_and_made_again_if_damaged(cache, monkeypatch):
    text = json.dumps(UNLISTED_EXPERTS)
    first = trace_cache.trace_of.__wrapped__(text, 64)
    with monkeypatch.context() as patched:
        patched.setattr(trace_cache.TracerHook, "tracer", None)
        assert trace_cache.trace_of.__wrapped__(text, 64) == first
    next(cache.iterdir()).write_text("{")
    assert trace_cache.trace_of.__wrapped__(text, 64) == first


def test_a_models_own_code_is_never_run(saved, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {
        "auto_map": {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"},
        "_name_or_path": str(tmp_path),
    }
    assert any("auto_map" in one for one in load_model(saved(UNLISTED | own)).caveats)
    with pytest.raises(ScenarioError, match="cobra"):
        load_model(saved(SMALL | own | {"model_type": "cobra"}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "keys",
    [
        UNLISTED | {"hidden_size": "wide"},
        UNLISTED | {"num_hidden_layers": 10**9},
        {"model_type": "bart", "architectures": ["BartForConditionalGeneration"]},
        {"model_type": "resnet"},
    ],
)
def test_what_cannot_be_traced_is_refused(saved, keys):
    with pytest.raises(ScenarioError, match=keys["model_type"]):
        load_model(saved(keys))


def test_without_transformers_the_message_says_to_install_it(saved, monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    with pytest.raises(ScenarioError, match="pip install transformers"):
        load_model(saved(UNLISTED))
    assert load_model(saved({"model_type": "qwen3_next"})).shape.mixer
