"""Hugging Face configurations: their counts, their faults, and the scenario key that names one."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from simdist import ScenarioError, predict
from simdist.job.resolve import resolve
from simdist.models.hf_config import known_types
from simdist.models.hf_models import load_model
from simdist.scenario.loading import load
from tests.importing.hf_counts import OF_DEFAULTS, OF_VARIANTS, SMALL
from tests.importing.reading import read_file, refusal

ROOT = Path(__file__).parents[2]
SAMPLES = Path(__file__).parent / "samples"
INPUTS = ROOT.parent / "shared" / "inputs"
EXPERTS, MULTIMODAL, T5 = (SAMPLES / f"hf_config_{name}.json" for name in ("experts", "multimodal", "t5"))
CLUSTER = {"gpu": "h100-sxm", "gpus_per_node": 2}


@pytest.fixture
def saved(tmp_path):
    def saved(model_type, keys=None, **more):
        path = tmp_path / "config.json"
        path.write_text(json.dumps({"model_type": model_type} | (keys or {}) | more))
        return path

    return saved


def resolved(path, **shape):
    return resolve(load({"model": {"hf_config": path, **shape}, "cluster": CLUSTER}))


@pytest.mark.parametrize(
    ("model_type", "keys", "count"), [(t, {}, n) for t, n in OF_DEFAULTS.items()] + OF_VARIANTS
)
def test_parameters_are_the_librarys(saved, model_type, keys, count):
    assert read_file(saved(model_type, keys)).facts["parameters"] == pytest.approx(count, rel=2e-4)


@pytest.mark.parametrize(
    ("path", "count"), [(EXPERTS, 19_887_744), (MULTIMODAL, 220_026_624), (T5, 4_362_112)]
)
def test_a_prediction_counts_what_the_reader_does(path, count):
    config = read_file(path)
    result = predict(config.settings | {"cluster": CLUSTER})
    assert config.kind == "hf-config"
    assert result.parameters == config.facts["parameters"] == pytest.approx(count, rel=1e-4)
    assert set(config.warnings) <= set(result.warnings)


def test_active_parameters_leave_out_the_unvisited_experts():
    facts = read_file(EXPERTS).facts
    assert facts["parameters"] - facts["active_parameters"] == 3 * (16 - 4) * 3 * 512 * 128


def test_falcons_first_keys_mean_what_its_later_ones_do(saved):
    old = load_model(
        saved("RefinedWeb", n_layer=3, n_head=16, n_head_kv=4, hidden_size=512, parallel_attn=True)
    )
    keys = {"num_hidden_layers": 3, "num_attention_heads": 16, "num_kv_heads": 4, "hidden_size": 512}
    assert old.shape == load_model(saved("falcon", keys, new_decoder_architecture=True)).shape


def test_an_untied_t5_has_a_head_of_its_own(saved):
    tied = resolved(saved("t5")).parameters
    assert resolved(saved("t5", tie_word_embeddings=False)).parameters - tied == 32_128 * 512


@pytest.mark.parametrize(
    ("name", "model_type"), [("gpt2", "gpt2"), ("llama2-7b", "llama"), ("mixtral-8x7b", "mixtral")]
)
def test_a_built_in_models_configuration_predicts_the_same(saved, name, model_type):
    rest = {"cluster": CLUSTER, "training": {"micro_batch": 2, "seq_len": 1024}, "parallel.tensor": 2}
    ours, theirs = predict({"model": name} | rest), predict({"model.hf_config": saved(model_type)} | rest)
    assert (theirs.step_s, theirs.memory_bytes) == (ours.step_s, ours.memory_bytes)


@pytest.mark.parametrize(
    ("model_type", "keys", "windows"),
    [
        ("mistral", {}, [4096] * 4),
        ("mistral", {"sliding_window": None}, [0] * 4),
        ("qwen2", {"sliding_window": 64, "max_window_layers": 1}, [0] * 4),
        (
            "qwen2",
            {"sliding_window": 64, "max_window_layers": 1, "use_sliding_window": True},
            [0, 64, 64, 64],
        ),
        ("gemma3_text", {"sliding_window": 64, "sliding_window_pattern": 3}, [64, 64, 0, 64]),
        ("gpt_oss", {"layer_types": ["full_attention"] * 3 + ["sliding_attention"]}, [0, 0, 0, 128]),
        ("modernbert", {}, [0, 128, 128, 0]),
    ],
)
def test_each_block_has_its_window(saved, model_type, keys, windows):
    assert [one.windows[0] for one in load_model(saved(model_type, SMALL | keys)).shape.blocks()] == windows


@pytest.mark.parametrize(
    ("keys", "tokens"),
    [
        ({"max_position_embeddings": 8192}, 8192),
        ({"max_position_embeddings": 131_072}, 4096),
        (
            {"max_position_embeddings": 131_072, "rope_scaling": {"original_max_position_embeddings": 8192}},
            8192,
        ),
    ],
)
def test_samples_are_as_long_as_in_pretraining(saved, keys, tokens):
    assert resolved(saved("llama", SMALL | keys)).scenario.training.seq_len == tokens


@pytest.mark.parametrize(
    ("model_type", "keys", "said"),
    [
        ("llama", {}, "num_hidden_layers 32"),
        ("llama", SMALL | {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        ("llama", SMALL | {"quantization_config": {"quant_method": "fp8"}}, "unpacked"),
        ("llama", SMALL | {"architectures": ["LlamaModel"]}, "has no head"),
        ("deepseek_v3", SMALL | {"num_nextn_predict_layers": 1}, "multi-token prediction"),
        ("llava", {"text_config": SMALL}, "304M"),
        ("talker", {"text_config": SMALL | {"model_type": "qwen2"}}, "talker"),
    ],
)
def test_what_is_left_out_is_said(saved, model_type, keys, said):
    (warning,) = read_file(saved(model_type, keys)).warnings
    assert said in warning


@pytest.mark.parametrize(
    ("model_type", "keys", "said"),
    [
        ("cobra", SMALL, "cobra"),
        ("_gated", SMALL, "_gated"),
        ("llava", {"text_config": {"model_type": "cobra"}}, "cobra"),
        ("llava", {"text_config": [1]}, "text_config"),
        ("llava", {"vision_config": {"patch_size": 0}}, "vision_config.patch_size"),
        (None, {"architectures": ["Net"]}, "model_type"),
        (None, {"peft_type": "LORA"}, "adapter"),
        ("llama", {"num_local_experts": 8}, "experts"),
        ("llama", {"hidden_size": "big"}, "'big'"),
        ("llama", {"intermediate_size": None}, "intermediate_size"),
        ("llama", {"num_hidden_layers": True}, "num_hidden_layers"),
        ("llama", {"num_hidden_layers": 10**6}, "10,000"),
        ("llama", {"num_key_value_heads": 5}, "num_key_value_heads"),
        ("llama", {"num_attention_heads": 7}, "num_attention_heads"),
        ("falcon", {"multi_query": "no"}, "multi_query"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("deepseek_v2", {}, "num_experts_per_tok"),
        ("gemma2", {"layer_types": ["linear_attention"]}, "linear_attention"),
        ("gpt2", {"add_cross_attention": True}, "encoder"),
    ],
)
def test_a_fault_is_named(saved, model_type, keys, said):
    assert said in refusal(json.dumps({"model_type": model_type} | keys))


def test_the_key_takes_a_folder_beside_the_scenario(tmp_path):
    (tmp_path / "run.yaml").write_text("model: {hf_config: net}\ncluster: {gpu: h100-sxm, gpus_per_node: 1}")
    (tmp_path / "net").mkdir()
    with pytest.raises(ScenarioError, match=r"model\.hf_config: .*config\.json"):
        predict(tmp_path / "run.yaml")
    shutil.copy(EXPERTS, tmp_path / "net" / "config.json")
    result = predict(tmp_path / "run.yaml")
    assert result.parameters == 19_887_744
    assert predict(result.to_dict()["scenario"]).step_s == result.step_s


@pytest.mark.parametrize(
    ("model_type", "shape", "same_as"),
    [
        ("gemma2", {"layers": 7, "heads": 4}, {"num_hidden_layers": 7, "num_attention_heads": 4}),
        ("llama", {"hidden": 512, "tied": True}, {"hidden_size": 512, "tie_word_embeddings": True}),
        ("llama4_text", {"experts": 4}, {"num_local_experts": 4}),
        ("deepseek_v3", {"layers": 2}, {"num_hidden_layers": 2}),
    ],
)
def test_shape_keys_change_the_model_as_editing_the_file_does(saved, model_type, shape, same_as):
    changed = resolved(saved(model_type, SMALL), **shape)
    edited = resolved(saved(model_type, SMALL | same_as))
    assert (changed.parameters, changed.flops_per_sample) == (edited.parameters, edited.flops_per_sample)


@pytest.mark.parametrize(("model_type", "key"), [("deepseek_v3", "kv_heads"), ("vit", "vocab")])
def test_a_shape_key_that_the_model_lacks_is_refused(saved, model_type, key):
    with pytest.raises(ScenarioError, match=f"model.{key}: "):
        resolved(saved(model_type), **{key: 8})


def test_the_manual_lists_every_family():
    page = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    own = [one for one in known_types("families") if "_vl_" not in one]
    assert [one for one in own + known_types("towers") if f"`{one}`" not in page] == []


def real_files():
    if not INPUTS.is_dir():
        return []
    rows = csv.DictReader((INPUTS / "index.csv").read_text(encoding="utf-8").splitlines())
    return [
        (row["file"], row["expected"])
        for row in rows
        if row["kind"] == "hf-config" and "=" in row["expected"]
    ]


@pytest.mark.parametrize(("name", "expected"), real_files(), ids=lambda text: text[:40])
def test_real_files_give_the_facts_in_their_index(name, expected):
    index = dict(pair.replace("params=", "parameters=").split("=", 1) for pair in expected.split(";"))
    facts = read_file(INPUTS / name).facts
    assert facts["model_type"] == index["model_type"]
    numbers = {
        key: int(text) for key, text in index.items() if text.isdigit() and key != "checkpoint_elements"
    }
    assert {key: facts[key] for key in numbers} == pytest.approx(numbers, rel=1e-4)
    assert resolved(INPUTS / name).parameters == facts["parameters"]
