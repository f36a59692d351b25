"""Megatron's logs of hybrids, against the tensors that its modules make (0.21: ssm/, transformer/)."""

import shutil

import pytest
from pytest import approx

from simdist import ScenarioError, import_files, predict
from simdist.job.model import find_model
from simdist.scenario.loading import baseline_run, load
from tests.support.link_files import sample

HIDDEN = 2048
ENDS = 128_000 * HIDDEN + HIDDEN
ATTENTION = 4 * HIDDEN**2 + HIDDEN
MLP = 3 * HIDDEN * 8192 + HIDDEN
# 64 heads of 64 with 8 groups of 128 states; 32 value heads and 16 key heads of 128.
MAMBA = HIDDEN * (2 * 4096 + 2048 + 64) + (4096 + 2048) * 5 + 3 * 64 + 4096 + 4096 * HIDDEN + HIDDEN
DELTA_NET = HIDDEN * (2 * 2048 + 2 * 4096 + 64) + 8192 * 4 + 2 * 32 + 128 + 4096 * HIDDEN + HIDDEN
EXPERTS = {"num_experts": 8, "moe_ffn_hidden_size": 512, "moe_shared_expert_intermediate_size": 1024}
ROUTED = 3 * HIDDEN * (8 * 512 + 1024) + 8 * HIDDEN + HIDDEN
GIVEN = {"cluster.gpu": "h100-sxm"}


def log(name, **arguments):
    title, rest = sample(f"log-megatron-{name}.txt").split("\n", 1)
    return "\n".join([title, *(f"  {key} ...... {value}" for key, value in arguments.items()), rest])


@pytest.fixture
def imported(tmp_path):
    def of(*texts):
        paths = [tmp_path / f"{name}.log" for name in "ab"[: len(texts)]]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return import_files(paths, GIVEN)

    return of


def parameters(scenario):
    model = find_model(scenario.model)[1]
    return model.parameters(model.training_defaults.one_sample)


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        (log("hybrid"), 11 * MAMBA + 2 * ATTENTION + 11 * MLP),
        (log("hybrid", swiglu=False), 11 * MAMBA + 2 * ATTENTION + 11 * (MLP - HIDDEN * 8192)),
        (
            log("hybrid", hybrid_layer_pattern="ME|*-", num_layers=4, **EXPERTS),
            MAMBA + ROUTED + ATTENTION + MLP,
        ),
        (log("linear-attention"), 18 * DELTA_NET + 6 * ATTENTION + 24 * MLP),
        (
            log("linear-attention", linear_attention_freq=[1, 0] * 12, attention_output_gate=True),
            12 * (DELTA_NET + ATTENTION + HIDDEN**2) + 24 * MLP,
        ),
        (
            log(
                "linear-attention",
                linear_attention_freq=3,
                attention_output_gate=True,
                moe_layer_freq=2,
                **EXPERTS,
            ),
            16 * DELTA_NET + 8 * (ATTENTION + HIDDEN**2) + 12 * (ROUTED + MLP),
        ),
    ],
    ids=["mamba", "ungated", "mamba-experts", "delta", "delta-listed", "delta-experts"],
)
def test_the_written_scenario_has_megatrons_parameters_and_predicts(imported, tmp_path, text, blocks):
    imported(text).save(tmp_path / "first" / "job.yaml")
    scenario = load(shutil.move(tmp_path / "first", tmp_path / "moved") / "job.yaml")
    assert parameters(scenario) == parameters(baseline_run(scenario, 0)) == approx(ENDS + blocks, rel=1e-4)
    assert predict(scenario).step_s > 0


@pytest.mark.parametrize(
    "text",
    [
        log("hybrid", hybrid_layer_pattern="K-K-*-"),
        log("hybrid", hybrid_layer_pattern="M-M-/*-"),
        log("hybrid", multi_latent_attention=True),
        log("linear-attention", experimental_attention_variant="dsa"),
        log("linear-attention", **EXPERTS),
    ],
    ids=["letter", "multi-token", "latent", "sparse", "ungated-experts"],
)
def test_what_no_family_describes_is_named_and_not_read_as_dense(imported, text):
    result = imported(text)
    (file,) = result.files.values()
    assert file.facts["architecture"] in " ".join(file.warnings)
    assert not [key for key in result.merged.values if key.startswith("model.")]


def test_a_period_that_the_log_lacks_is_said_to_be_assumed(imported):
    for arguments, is_said in [({}, True), ({"linear_attention_freq": 4}, False)]:
        (file,) = imported(log("linear-attention", **arguments)).files.values()
        assert ("linear_attention_freq" in " ".join(file.warnings)) == is_said


@pytest.mark.parametrize(("factor", "is_doubted"), [(1, False), (1.3, True)])
def test_the_logs_own_count_checks_the_hybrid(imported, factor, is_doubted):
    count = round(factor * (ENDS + 11 * MAMBA + 2 * ATTENTION + 11 * MLP))
    line = f" > number of parameters on (tensor, pipeline) model parallel rank (0, 0): {count}\n"
    assert ("parameters" in " ".join(imported(log("hybrid") + line).merged.warnings)) == is_doubted


def test_data_beside_a_hybrids_log_is_counted(tmp_path):
    (run := tmp_path / "run.log").write_text(log("hybrid"))
    (data := tmp_path / "data.jsonl").write_text('{"input_ids": [1, 2, 3]}\n{"input_ids": [4, 5]}\n')
    assert sorted(import_files([run, data]).files[data].lengths) == [2, 3]


def test_each_logs_baseline_keeps_its_own_model(imported, tmp_path):
    scenario = load(imported(log("hybrid"), log("linear-attention")).save(tmp_path / "job.yaml"))
    mixers = [find_model(baseline_run(scenario, index).model)[1].shape.mixer.kind for index in range(2)]
    assert mixers == ["mamba2", "delta"]
    with pytest.raises(ScenarioError, match="several models"):
        imported(log("hybrid") + log("linear-attention"))
