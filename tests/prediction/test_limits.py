"""Whatever multiplies work or memory is refused before the work starts, and the manual says where."""

from functools import partial
from pathlib import Path

import pytest

from simdist import ScenarioError, explain, plan, predict, scaling_curve, search, sweep
from simdist.scenario import limits
from tests.schedules.rig import write_profile

RESNET = {"model": "resnet50", "cluster.preset": "dgx-h100"}
LLAMA = RESNET | {"model": "llama3-8b"}
RUN = {"run.samples": 1e9, "price.gpu_hour": 1}
ASYNCHRONOUS = RESNET | {"sync.kind": "ps", "sync.mode": "async"}
QUESTIONS = {"compare": {f"q{n}": {answer: {"seed": n} for answer in "abc"} for n in range(24)}}
DEEP = RESNET | {"model": {"name": "gpt2", "layers": 5040}, "cluster.nodes": 16}
NETWORKS = {f"n{n}": {"cluster.network.nics": n} for n in range(1, 102)}
FEW_NETWORKS = {"plan.networks": dict(list(NETWORKS.items())[:50])}
MANY_PASSES = LLAMA | {"sync.sharding": "zero3", "training.accumulation": 10_000}

TOO_LARGE = [
    (limits.GPUS, predict, RESNET | {"cluster.nodes": 10**9}),
    (limits.GPUS_UNDER_CHANCE, predict, RESNET | {"cluster.nodes": 2**18, "cluster.jitter": 0.05}),
    (limits.GPUS_UNDER_CHANCE, predict, RESNET | {"cluster.nodes": 2**18, "cluster.network.variation": 0.1}),
    (limits.LAYERS, predict, RESNET | {"model": {"mlp": [64] * 50_000}}),
    (limits.STAGES, predict, DEEP | {"parallel": {"pipeline": 2, "virtual_stages": 2520}}),
    (limits.PASSES, predict, RESNET | {"training.accumulation": 10**9}),
    (limits.REPLICA_OPS, predict, MANY_PASSES | {"training.accumulation": 100_000}),
    (limits.OPS, predict, ASYNCHRONOUS | {"training.accumulation": 100_000}),
    (limits.OPS, predict, MANY_PASSES | {"cluster.jitter": 0.1}),
    (
        limits.SECONDS,
        predict,
        ASYNCHRONOUS
        | {"cluster.nodes": 128, "sync.servers": 16, "sync.placement": "round-robin", "model": "gpt2-xl"},
    ),
    (
        limits.WIRING,
        predict,
        DEEP | {"cluster.nodes": 2**15, "parallel.pipeline": 256, "sync.kind": "ps"},
    ),
    (limits.EXACT_LAYER_PASSES, partial(predict, exact=True), MANY_PASSES | {"cluster.nodes": 100}),
    (limits.PREDICTIONS, partial(scaling_curve, gpus=[8], compare=True), RESNET | QUESTIONS),
    (limits.PREDICTIONS, partial(scaling_curve, gpus=range(1, 10**12)), RESNET),
    (limits.REPEATED_SECONDS, partial(scaling_curve, gpus=range(8, 8000, 8)), MANY_PASSES),
    (limits.REPEATED_SECONDS, explain, MANY_PASSES),
    (limits.SWEEP_POINTS, partial(sweep, vary={}, compare=True), RESNET | QUESTIONS),
    (limits.SWEEP_POINTS, partial(sweep, vary={"seed": range(10**12)}), RESNET),
    (limits.PLAN_VARIANTS, plan, RESNET | RUN | {"plan.networks": NETWORKS}),
    (limits.PLAN_CANDIDATES, plan, RESNET | RUN | FEW_NETWORKS | {"plan.gpus": list(range(8, 8000, 8))}),
    (limits.SEARCHED_LAYERS, search, DEEP | {"training.global_batch": 1024}),
    (limits.SEARCHED_SAMPLES, search, RESNET | {"training.global_batch": 4_194_304}),
]


@pytest.mark.parametrize(("limit", "call", "job"), TOO_LARGE, ids=[one[0].counted for one in TOO_LARGE])
def test_too_much_is_refused_with_its_limit(limit, call, job):
    with pytest.raises(ScenarioError) as refusal:
        call(job)
    assert limit.counted in str(refusal.value) and f"{limit.most:,}" in str(refusal.value)


@pytest.mark.parametrize(
    "call", [predict, search, partial(plan, workers=1)], ids=["predict", "search", "plan"]
)
@pytest.mark.parametrize("nodes", [1, 128])
def test_a_batch_in_tokens_is_told_its_samples(call, nodes):
    job = LLAMA | RUN | {"cluster.nodes": nodes, "training": {"global_batch": 4_194_304, "seq_len": 4096}}
    with pytest.raises(ScenarioError, match=r"training\.global_batch.*tokens.*1,024"):
        call(job)


def test_a_huge_batch_that_the_accumulation_makes_is_taken():
    first = predict(LLAMA | {"cluster.nodes": 1024, "training": {"micro_batch": 4, "accumulation": 16}})
    assert predict(first.to_dict()["scenario"]).step_s == first.step_s


def test_a_profile_of_12_000_rows_is_cut_in_two(tmp_path):
    profile = write_profile(tmp_path / "layers.csv", [1e-5] * 12_000)
    job = {"model.profile": profile, "cluster.preset": "dgx-h100", "cluster.jitter": 0}
    result = predict(job | {"parallel.pipeline": 2, "training.accumulation": 8})
    assert result.breakdown_s["compute"] == pytest.approx(8 * 1.5, rel=0.01)
    assert result.breakdown_s["bubble"] == pytest.approx(1.5, rel=0.1)


@pytest.mark.parametrize(("rows", "limit"), [(20_001, limits.LAYERS), (100_001, limits.PROFILE_ROWS)])
def test_a_longer_profile_is_refused(tmp_path, rows, limit):
    profile = write_profile(tmp_path / "layers.csv", [1e-5] * rows)
    with pytest.raises(ScenarioError, match=f"{limit.most:,}"):
        predict({"model.profile": profile, "cluster.preset": "dgx-h100"})


def test_a_search_that_has_used_up_its_passes_says_that_it_proved_nothing(monkeypatch):
    monkeypatch.setattr(limits, "SEARCHED_PASSES", limits.Limit(1, "passes"))
    job = {"model": "gpt2", "cluster": {"preset": "aws-p3.16xlarge", "nodes": 2}, "training.global_batch": 64}
    found = search(job, top=1, workers=1)
    assert found.layouts and found.counts.untried
    assert any("not proved best" in warning for warning in found.warnings)


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[2] / "docs/speed.md").read_text()
    stated = [
        line.split("|")[2].strip() for line in manual.partition("## Limits")[2].splitlines() if "|" in line
    ]
    for limit in vars(limits).values():
        if isinstance(limit, limits.Limit):
            stated.remove(f"{limit.most:,}")
