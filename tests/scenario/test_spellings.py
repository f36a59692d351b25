"""Other programs' words set the keys that they stand for."""

import pytest

from simdist import ScenarioError, predict, sweep
from simdist.job.what_if import what_if
from simdist.scenario.keys import value_at
from simdist.scenario.loading import baseline_run, load
from simdist.scenario.spellings import SPELLINGS
from simdist.studies.validate.runs import read_runs

JOB = {"model": "gpt2", "cluster": {"gpu": "a100-80gb-sxm", "gpus_per_node": 1}}
PRECISION, MASTER, OPTIMIZER = "training.precision", "training.master_weights", "training.optimizer"
FUSED, TARGETS = "software.fused_optimizer", "training.lora_targets"


def refusal(changes):
    with pytest.raises(ScenarioError) as refused:
        load(JOB, changes)
    (problem,) = refused.value.problems
    return problem


@pytest.mark.parametrize(
    ("key", "word", "keys"),
    [
        (PRECISION, "bf16-true", {PRECISION: "bf16", MASTER: "none"}),
        (PRECISION, "BF16_mixed", {PRECISION: "bf16", MASTER: "fp32"}),
        (PRECISION, "16-true", {PRECISION: "fp16", MASTER: "none"}),
        (PRECISION, 16, {PRECISION: "fp16", MASTER: "fp32"}),
        (PRECISION, "32", {PRECISION: "fp32"}),
        (OPTIMIZER, "paged_adamw_8bit", {OPTIMIZER: "adam-8bit"}),
        (OPTIMIZER, "adamw_torch_fused", {OPTIMIZER: "adam", FUSED: True}),
        (OPTIMIZER, "adamw_torch", {OPTIMIZER: "adam", FUSED: False}),
        ("software.attention", "eager", {"software.attention": "standard"}),
        ("software.attention", "flash_attention_3", {"software.attention": "flash3"}),
        ("training.base_weights", "4bit", {"training.base_weights": "nf4"}),
        ("training.base_weights", "8-bit", {"training.base_weights": "int8"}),
        ("software.model_code", "Hugging Face", {"software.model_code": "transformers"}),
        ("training.recompute", True, {"training.recompute": "full"}),
        ("training.recompute", "false", {"training.recompute": "none"}),
    ],
)
def test_a_spelling_sets_its_keys(key, word, keys):
    scenario = load(JOB, {key: word})
    assert {name: value_at(scenario, name) for name in keys} == keys


def test_every_spelling_is_short_for_valid_keys():
    for key, words in SPELLINGS.items():
        for word, keys in words.items():
            assert load(JOB, {key: word}) == load(JOB, keys)


@pytest.mark.parametrize(("precision", "kernel"), [("bf16", "flash2"), ("fp32", "standard")])
def test_sdpa_holds_whole_scores_only_where_pytorch_has_no_fused_kernel(precision, kernel):
    """Llama 3 has grouped queries."""
    job = JOB | {"model": "llama3-8b", "software.model_code": "hf", PRECISION: precision}
    sdpa, named = (predict(job | {"software.attention": one}) for one in ("sdpa", kernel))
    assert sdpa.memory_bytes == named.memory_bytes


@pytest.mark.parametrize(
    ("key", "word", "other", "value"),
    [(PRECISION, "bf16-true", MASTER, "fp32"), (OPTIMIZER, "adamw_torch", FUSED, True)],
)
def test_a_contradiction_names_both_keys_in_either_order(key, word, other, value):
    for changes in ({key: word, other: value}, {other: value, key: word}):
        problem = refusal(changes)
        assert problem.key == key and word in problem.cause and other in problem.cause


@pytest.mark.parametrize("beside", ["none", None])
def test_a_key_that_agrees_or_is_null_may_stand_beside_a_spelling(beside):
    assert load(JOB, {PRECISION: "bf16-true", MASTER: beside}).training.master_weights == "none"


def test_a_what_if_replaces_what_a_spelling_set_and_its_baselines_stay_as_they_ran(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        "model: gpt2\ncluster: {gpu: a10}\ntraining: {precision: bf16-true}\n"
        "baselines: [{step_s: 1}, {step_s: 2, set: {training.precision: 16-mixed}}]"
    )
    for change in ({PRECISION: "bf16-mixed"}, {MASTER: "fp32"}):
        mixed = what_if(path, change)
        trainings = [one.training for one in (mixed, baseline_run(mixed, 0), baseline_run(mixed, 1))]
        formats = [(one.precision, one.master_weights) for one in trainings]
        assert formats == [("bf16", "fp32"), ("bf16", "none"), ("fp16", "fp32")]


def test_a_sweep_varies_spellings():
    table = sweep(JOB, vary={PRECISION: ["bf16-true", "bf16-mixed"]}, workers=1)
    expected = [predict(JOB | {PRECISION: "bf16", MASTER: one}).memory_bytes for one in ("none", "fp32")]
    assert list(table["memory_bytes"]) == expected and expected[0] < expected[1]


def test_a_table_of_runs_takes_spellings(tmp_path):
    (path := tmp_path / "runs.csv").write_text(
        f"model.name,cluster.gpu,{PRECISION},{OPTIMIZER},measured.step_s\ngpt2,a10,16,adamw_8bit,1"
    )
    training = load(read_runs(path)[0].values).training
    assert (training.precision, training.master_weights, training.optimizer) == ("fp16", "fp32", "adam-8bit")


@pytest.mark.parametrize(
    ("key", "word"),
    [
        *((OPTIMIZER, word) for word in ("lion_8bit", "galore_adamw", "adagrad", "adamw_torch_4bit")),
        (PRECISION, "64-true"),
        ("software.attention", "flex_attention"),
    ],
)
def test_what_is_not_modelled_is_not_taken_for_a_slip(key, word):
    assert "not modelled" in (cause := refusal({key: word}).cause) and "did you mean" not in cause


def test_a_slip_is_led_to_the_spelling():
    assert "bf16-true?" in refusal({PRECISION: "bf16-ture"}).cause


@pytest.mark.parametrize(
    ("typed", "targets"),
    [
        (["q_proj", "v_proj"], "qv"),
        ("q_proj,k_proj, v_proj self_attn.o_proj", "attention"),
        (["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"], "q k v o up down"),
        (["c_attn", "c_proj"], "q k v o down"),
        (["all-linear", "lm_head"], "q k v o gate up down head"),
    ],
)
def test_lora_targets_are_named_as_for_peft(typed, targets):
    assert load(JOB, {TARGETS: typed}).training.lora_targets == targets


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (["q_proj", "x_proj"], "x_proj"),
        ("embed_tokens", "not modelled"),
        (".*_proj", "pattern"),
        ([], "qv"),
        ({"q": 1}, "single"),
    ],
)
def test_bad_lora_targets_name_the_key_and_the_cause(typed, cause):
    problem = refusal({TARGETS: typed})
    assert problem.key == TARGETS and cause in problem.cause
