"""A capture in every command, and what only its script could change. None of this needs PyTorch."""

import gzip
import json
from pathlib import Path

import pytest

import simdist
from simdist import ScenarioError, predict
from simdist.scenario.loading import load
from simdist.studies.report.report import gather

STEP = Path(__file__).parents[1] / "stored" / "v1" / "step.capture"
JOB = {"model.capture": str(STEP), "cluster.gpu": "h100-sxm", "cluster.nodes": 2, "cluster.gpus_per_node": 8}
SLOW = JOB | {"cluster.network": {"kind": "ethernet", "bandwidth": "100 Mb/s"}}
GRADIENT_BYTES = 4 * 414_760


def test_the_links_and_the_card_can_be_changed():
    assert predict(SLOW).step_s > GRADIENT_BYTES * 8 / 100e6 > predict(JOB).step_s
    on_t4, on_h100 = predict(JOB | {"cluster.gpu": "t4"}), predict(JOB)
    assert on_t4.breakdown_s["compute"] > on_h100.breakdown_s["compute"]
    assert on_t4.memory_bytes == on_h100.memory_bytes <= on_h100.memory_reserved_bytes


def test_folding_changes_nothing_and_the_resolved_scenario_gives_the_same():
    result = predict(SLOW)
    assert predict(SLOW, exact=True).step_s == pytest.approx(result.step_s)
    assert predict(result.to_dict()["scenario"]).step_s == result.step_s


@pytest.mark.parametrize(
    "change", [{"training.micro_batch": 16}, {"sync.sharding": "zero3"}, {"training.global_batch": 64}]
)
def test_what_the_script_settles_is_refused_with_the_command_to_run(change):
    with pytest.raises(ScenarioError, match=r"simdist capture --gpus 16 .* -- python convnet\.py") as refusal:
        predict(JOB | change)
    assert [problem.key for problem in refusal.value.problems] == list(change)


def test_explain_blames_the_network_and_offers_only_what_needs_no_new_capture():
    explanation = simdist.explain(SLOW)
    assert explanation.limit.cause == "gradient_sync"
    assert explanation.fixes
    assert all(key.startswith("cluster.") for fix in explanation.fixes for key in fix.changes)


def test_a_timed_run_is_given_back():
    assert predict(JOB | {"baselines": [{"step_s": 0.02}]}).step_s == pytest.approx(0.02, rel=0.02)


def test_a_plan_grows_the_batch_with_the_gpus_and_a_report_holds_it():
    job = JOB | {"run.samples": "1B", "price.gpu_hour": 2, "plan.gpus": [8, 32]}
    options = simdist.plan(job, workers=1).options
    assert {one.gpus: one.prediction.run.global_batch for one in options} == {8: 64, 32: 256}
    assert "step.capture" in simdist.report(job, workers=1).html
    listed = {one.subject for one in gather(load(JOB), None, workers=1).study.settings}
    assert "training.micro_batch" in listed
    assert not listed & {"training.recompute", "sync.sharding"}  # the script settles these


def test_the_memory_figure_reaches_the_peak():
    result = predict(JOB)
    stacked = [trace.y for trace in simdist.plot(result, "memory-timeline").data if trace.stackgroup]
    assert max(map(sum, zip(*stacked, strict=True))) == pytest.approx(result.memory_bytes / 2**30, rel=0.01)


def test_search_says_why_it_cannot():
    with pytest.raises(ScenarioError, match=r"model\.capture"):
        simdist.search(JOB)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"capture_version": 2}, "upgrade"),
        ({"events": [["run", 10**6]]}, "damaged"),
        ({"groups": [[0, 3]]}, "damaged"),
        ({"gpus": "many"}, "damaged"),
        ({"least_reserved_bytes": 0}, "damaged"),
    ],
)
def test_a_faulty_file_is_refused(tmp_path, damage, cause):
    facts = json.loads(gzip.decompress(STEP.read_bytes())) | damage
    (tmp_path / "bad.capture").write_bytes(gzip.compress(json.dumps(facts).encode()))
    with pytest.raises(ScenarioError, match=f"(?i){cause}"):
        predict(JOB | {"model.capture": str(tmp_path / "bad.capture")})
