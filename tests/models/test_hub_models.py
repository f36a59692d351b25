"""Hub ids as model names: those that are built in, and those that a mock Hub serves."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from simdist import ScenarioError, predict
from simdist.files import hub as hub_files
from simdist.models.hf_models import load_model
from simdist.models.hub_models import hub_models
from simdist.models.names import named_model

CONFIGS = Path(__file__).parents[3] / "shared" / "inputs" / "hf-config"
SMALL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 2,
    "intermediate_size": 512,
    "vocab_size": 1000,
    "torch_dtype": "bfloat16",
}
SMALL_PARAMETERS = 2 * (4 * 256**2 + 3 * 256 * 512 + 2 * 256) + 2 * 1000 * 256 + 256

# From the presets of keras-hub 0.32.
COUNTS = {
    "meta-llama/Llama-2-7b-hf": 6_738_415_616,
    "meta-llama/Llama-3.1-8B": 8_030_261_248,
    "meta-llama/Llama-3.2-1B": 1_498_482_688 - 128_256 * 2048,  # these two presets count the tied head again
    "meta-llama/Llama-3.2-3B": 3_606_752_256 - 128_256 * 3072,
    "Qwen/Qwen2.5-0.5B": 494_032_768,
    "Qwen/Qwen2.5-Math-1.5B": 1_543_714_304,
    "Qwen/Qwen2.5-3B": 3_085_938_688,
    "Qwen/Qwen2.5-Math-7B": 7_615_616_512,
    "Qwen/Qwen3-0.6B": 596_049_920,
    "Qwen/Qwen3-1.7B": 1_720_574_976,
    "Qwen/Qwen3-4B": 4_022_468_096,
    "Qwen/Qwen3-8B": 8_190_735_360,
    "Qwen/Qwen3-14B": 14_768_307_200,
    "Qwen/Qwen3-32B": 32_762_123_264,
    "Qwen/Qwen3-30B-A3B": 30_532_122_624,
    "Qwen/Qwen3-235B-A22B": 235_093_634_560,
    "mistralai/Mistral-7B-v0.1": 7_241_732_096,
    "mistralai/Mistral-7B-v0.3": 7_248_023_552,
    "mistralai/Mistral-Small-24B-Base-2501": 23_572_403_200,
    "mistralai/Mixtral-8x7B-v0.1": 46_702_792_704,
    "google/gemma-2b": 2_506_172_416,
    "google/gemma-7b": 8_537_680_896,
    "google/gemma-2-2b": 2_614_341_888,
    "google/gemma-2-9b": 9_241_705_984,
    "google/gemma-2-27b": 27_227_128_320,
    "google/gemma-3-1b-pt": 999_885_952,
    "google/gemma-3-4b-pt": 4_299_915_632,
    "google/gemma-3-12b-pt": 12_187_079_280,
    "google/gemma-3-27b-pt": 27_432_062_576,
    "openai/gpt-oss-20b": 20_914_757_184,
    "openai/gpt-oss-120b": 116_829_156_672,
}
# Their publishers' round figures, in billions, where the name has no total.
ROUND_COUNTS = {
    "Scout": 109,
    "Maverick": 400,
    "8x22B": 141,
    "Nemo": 12,
    "Large": 123,
    "phi-1_5": 1.3,
    "phi-2": 2.7,
    "-mini": 3.8,
    "3-medium": 14,
    "hi-4": 14,
    "MoE": 42,
    "V2-Lite": 16,
    "V2": 236,
    r"DeepSeek-(V3|R1$|R1-Zero|R1-0528$)": 671,
    "gpt2$": 0.124,
    "gpt2-medium": 0.355,
    "gpt2-xl": 1.56,
    "bert-base": 0.11,
    "bert-large": 0.34,
    "zephyr-sft": 7,
}


def parameters(name):
    model = named_model(name).architecture
    return model.parameters(model.training_defaults.one_sample)


def job(model, **keys):
    return {"model": model, "cluster.gpu": "h100-sxm", "training.seq_len": 256, **keys}


def refusal(name):
    with pytest.raises(ScenarioError) as caught:
        predict(job(name))
    (problem,) = caught.value.problems
    assert problem.key == "model.name"
    assert "model.hf_config" in problem.cause
    return problem.cause


@pytest.mark.parametrize("name", COUNTS)
def test_a_built_in_model_has_its_published_count(name):
    assert parameters(name) == pytest.approx(COUNTS[name], rel=5e-5)


def test_every_other_built_in_model_is_of_the_size_that_it_is_published_as():
    exact = set(map(parameters, COUNTS))
    for name in (model.id for model in hub_models() if parameters(model.id) not in exact):
        stated = next((size for part, size in ROUND_COUNTS.items() if re.search(part, name)), None)
        billions = stated or float(re.search(r"-([\d.]+)b", name, re.IGNORECASE)[1])
        slack = 0.2 if billions < 2 else 0.06  # small models are named without their embeddings
        assert parameters(name) == pytest.approx(billions * 1e9, rel=slack), name


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("meta-llama/Llama-2-7b-chat-hf", "llama-2-7b-chat"),
        ("meta-llama/Meta-Llama-3.1-8B", "llama-3.1-8b"),
        ("meta-llama/Llama-3.1-70B", "llama-3.1-70b"),
        ("mistralai/Mixtral-8x7B-v0.1", "mixtral-8x7b"),
        ("mistralai/Mistral-7B-Instruct-v0.2", "mistral-7b-instruct-v0.2"),
        ("Qwen/Qwen2-7B", "qwen2-7b"),
        ("Qwen/Qwen3-8B", "qwen3-8b"),
        ("Qwen/Qwen3-30B-A3B", "qwen3-30b-a3b"),
        ("deepseek-ai/DeepSeek-V3", "deepseek-v3"),
        ("google/gemma-3-4b-it", "gemma-3-4b"),
        ("openai-community/gpt2", "gpt2"),
        ("google-bert/bert-base-uncased", "bert-base-uncased"),
    ],
)
def test_a_built_in_model_is_what_its_real_file_describes(name, file):
    if not (path := CONFIGS / f"{file}.json").exists():
        pytest.skip("needs the real files")
    ours, real = named_model(name).architecture, load_model(path)
    assert replace(ours.shape, positions=0) == replace(real.shape, positions=0)
    assert parameters(name) == real.parameters(real.training_defaults.one_sample)
    assert ours.training_defaults.is_saved_narrow == real.training_defaults.is_saved_narrow
    assert list(ours.caveats) == [one for one in real.caveats if "to the defaults" not in one]


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        ("QWEN/qwen3-8b", "Qwen/Qwen3-8B"),
        ("qwen3-8b", "Qwen/Qwen3-8B"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "meta-llama/Llama-3.1-8B-Instruct"),
        ("Llama-3.2-3B", "meta-llama/Llama-3.2-3B"),
    ],
)
def test_a_built_in_id_may_be_spelled_freely(name, listed, hub):
    assert predict(job(name)).scenario.model.name == listed
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("unsloth/llama-3-8b-Instruct-bnb-4bit", "meta-llama/Meta-Llama-3-8B"),
        ("unsloth/Qwen3-1.7B-unsloth-bnb-4bit", "Qwen/Qwen3-1.7B"),
        ("unsloth/mistral-7b-bnb-4bit", "mistralai/Mistral-7B-v0.1"),
        ("unsloth/gpt-oss-20b-BF16", "openai/gpt-oss-20b"),
        ("NousResearch/Llama-2-7b-hf", "meta-llama/Llama-2-7b-hf"),
        ("casperhansen/llama-3-70b-fp16", "meta-llama/Meta-Llama-3-70B"),
        ("alignment-handbook/zephyr-7b-sft-qlora", "mistralai/Mistral-7B-v0.1"),
    ],
)
def test_mirrors_need_no_network(name, original, hub):
    assert named_model(name).architecture.shape == named_model(original).architecture.shape
    assert not hub.requests


def test_an_id_runs_the_code_and_formats_of_its_file_and_an_old_name_keeps_its_own():
    def stack(name):
        scenario = predict(job(name)).scenario
        return scenario.software.model_code, scenario.training.master_weights

    assert stack("meta-llama/Llama-3.1-8B") == stack("google/gemma-2-2b-it") == ("transformers", "none")
    assert stack("google/gemma-2-2b") == ("transformers", "fp32")
    assert stack("llama3-8b") == stack("Llama-3.1-8B") == ("native", "fp32")


def test_a_built_in_id_does_not_load_the_hubs_client():
    scenario = job("Qwen/Qwen3-0.6B")
    code = f"import sys, simdist; simdist.predict({scenario}); print('huggingface_hub' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_another_id_is_fetched_once_as_typed_and_predicts_as_its_file(hub, tmp_path):
    hub.models["Acme/Small-LM"] = {"config.json": SMALL, "model.safetensors": "weights"}
    (file := tmp_path / "config.json").write_text(json.dumps(SMALL))
    fetched, saved = predict(job("Acme/Small-LM")), predict(job({"hf_config": str(file)}))
    assert fetched.parameters == SMALL_PARAMETERS
    assert (fetched.step_s, fetched.memory_bytes) == (saved.step_s, saved.memory_bytes)
    assert set(hub.requests) == {"/Acme/Small-LM/resolve/main/config.json"}

    hub.requests.clear()
    command = ["sweep", "--model", "acme/small-lm", "--gpu", "t4", "--vary", "training.micro_batch=1,2,4"]
    subprocess.run([sys.executable, "-m", "simdist", *command, "--workers", "2"], check=True, cwd=tmp_path)
    assert not hub.requests


def test_an_adapter_leads_to_its_base(hub):
    hub.models["acme/base"] = {"config.json": SMALL}
    for name, base in {
        "lora": "acme/base",
        "qwen": "Qwen/Qwen3-8B",
        "lost": "/a/b",
        "loop": "acme/loop",
    }.items():
        adapter = {"peft_type": "LORA", "base_model_name_or_path": base}
        hub.models[f"acme/{name}"] = {"adapter_config.json": adapter}
    assert parameters("acme/qwen") == COUNTS["Qwen/Qwen3-8B"]
    assert parameters("acme/lora") == SMALL_PARAMETERS
    assert "/a/b" in refusal("acme/lost")
    with pytest.raises(ScenarioError):
        parameters("acme/loop")

    hub.requests.clear()
    named_model.cache_clear()
    assert any("acme/base" in warning for warning in predict(job("acme/lora")).warnings)
    assert not hub.requests


def test_the_hub_outranks_a_resemblance(hub):
    hub.models["acme/Llama-3.1-8B"] = {"config.json": SMALL}
    assert parameters("acme/Llama-3.1-8B") == SMALL_PARAMETERS


@pytest.mark.parametrize(
    ("name", "alike"),
    [
        ("acme/Llama-3.1-8B-legal", "meta-llama/Llama-3.1-8B"),
        ("acme/Mistral-7B-v0.3-sql", "mistralai/Mistral-7B-v0.3"),
        ("Qwen/Qwen2.5-7B-Instruct-AWQ", "Qwen/Qwen2.5-7B-Instruct"),
        ("unsloth/phi-4-bnb-4bit", "microsoft/phi-4"),
        ("openai/gpt-3", "gpt3-175b"),
    ],
)
def test_without_the_hub_a_resemblance_stands_in_and_is_named(name, alike, hub):
    model = named_model(name).architecture
    assert hub.requests
    assert model.shape == named_model(alike).architecture.shape
    assert f"{alike}," in model.caveats[0]


@pytest.mark.parametrize(
    "name",
    [
        "meta-llama/Llama-3.2-11B-Vision",
        "meta-llama/Llama-Guard-3-1B",
        "acme/Llama-3.2-1B-Guard",
        "Qwen/Qwen2.5-VL-7B-Instruct",
        "Qwen/Qwen2-57B",
        "unsloth/Qwen3-17B",
        "acme/Llama-3-18B",
        "acme/Llama-3.1-8B-pruned",
        "acme/Qwen3-30B-A3B-REAP-15B",
        "acme/DeepSeek-R1-Medical",
        "microsoft/Phi-4-multimodal-instruct",
        "deepseek-ai/deepseek-coder-6.7b-base",
    ],
)
def test_a_name_that_tells_of_another_model_resembles_none(name, hub):
    assert name in refusal(name)


@pytest.mark.parametrize(
    ("answer", "word"),
    [((401, "GatedRepo"), "gated"), ((401, "RepoNotFound"), "private"), ((503, ""), "503"), ({}, "none")],
)
def test_a_failure_says_why_and_is_not_remembered(answer, word, hub):
    hub.models["acme/model"] = answer
    assert word in refusal("acme/model")
    hub.models["acme/model"] = {"config.json": SMALL}
    assert parameters("acme/model") == SMALL_PARAMETERS


def test_a_hub_that_does_not_answer_is_asked_once(hub, monkeypatch):
    monkeypatch.setattr(hub_files, "_ANSWER_WITHIN_S", 0.5)
    hub.is_awake.clear()
    assert "reached" in refusal("acme/model")
    assert "reached" in refusal("acme/other")
    assert len(hub.requests) <= 1


def test_a_fetched_model_of_an_unknown_family_is_refused_whatever_it_resembles(hub):
    hub.models["acme/Qwen3-8B-ssm"] = {"config.json": {"model_type": "cobra"}}
    with pytest.raises(ScenarioError, match=r"acme/Qwen3-8B-ssm.*cobra"):
        predict(job("acme/Qwen3-8B-ssm"))


def test_a_folder_is_not_sought_on_the_hub(hub, tmp_path, monkeypatch):
    (folder := tmp_path / "runs" / "Qwen3-8B").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(SMALL))
    monkeypatch.chdir(tmp_path)
    for name in ("runs/Qwen3-8B", "./runs/Qwen3-8B", "runs/config.json"):
        refusal(name)
    assert not hub.requests


@pytest.mark.parametrize("ending", ["AWQ", "GPTQ-Int4", "bnb-4bit", "legal"])
def test_a_stand_in_for_a_quantized_checkpoint_is_quantized(ending, hub):
    usual = named_model(f"acme/Qwen3-8B-{ending}").architecture.training_defaults
    assert usual.saved_quantized == (None if ending == "legal" else "nf4")
