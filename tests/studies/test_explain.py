import json

import pytest

from simdist import ScenarioError, explain, override, predict
from simdist.prediction.bisection import least_whole
from simdist.prediction.draws import simulate_draws
from simdist.studies.explain.explanation import _dissected, case_of
from simdist.studies.explain.parts import ON_A_SERVER, _Blamer
from tests.support import ideal
from tests.support.ideal import GB
from tests.support.layouts import random_scenario

RESNET = {"model": "resnet50", "cluster.preset": "aws-p3.16xlarge", "cluster.nodes": 2}
SLOW = RESNET | {"cluster.network.bandwidth": "2 Gb/s"}


@pytest.fixture
def two_layers(tmp_path):
    """Three seconds of compute, and a gigabyte of gradients."""
    with ideal.no_overheads():
        yield lambda on, **more: ideal.scenario(tmp_path, [(0.5, 1.0, GB / 2, 1)] * 2, on, **more)


def seconds(found):
    return {(part.cause, part.resource): part.seconds for part in found.parts if part.seconds > 1e-6}


def test_exposed_traffic_is_blamed_on_its_link(two_layers):
    found = explain(two_layers(ideal.cluster(2), sync={"overlap": False}))
    assert seconds(found) == pytest.approx(
        {("compute", "the forward and backward passes"): 3, ("gradient_sync", "the network card"): 1}
    )
    assert (found.limit.busy, found.efficiency) == pytest.approx((1 / 4, 3 / 4))
    overlapped = next(fix for fix in found.fixes if fix.changes == {"sync.overlap": True})
    assert overlapped.gain == pytest.approx(4 / 3.5 - 1)


def test_a_long_wire_is_blamed_on_the_delay_and_not_on_the_card(two_layers):
    found = explain(two_layers(ideal.cluster(2, nic=1000 * GB, latency="1 s"), sync={"overlap": False}))
    assert (found.limit.resource, found.limit.seconds) == (
        "the fixed delay of each message",
        pytest.approx(4),
    )


@pytest.mark.parametrize(("parallel", "micro_batches"), [({}, 1), ({"pipeline": 2}, 8)])
def test_a_wait_is_blamed_on_the_late_rank(two_layers, parallel, micro_batches):
    on = ideal.cluster(4, nic=1e6 * GB) | {"slow_gpus": {3: 0.5}}
    found = explain(two_layers(on, parallel=parallel, accumulation=micro_batches))
    assert "rank 3" in found.limit.resource and "50%" in found.limit.resource
    assert found.limit.seconds == pytest.approx(12 if parallel else 3, rel=0.05)
    assert "cluster.slow_gpus" in found.fixes[0].changes and "rank 3" in found.fixes[0].action


def test_a_bubble_is_split_into_the_ramp_and_the_busiest_stage(tmp_path):
    with ideal.no_overheads():
        layers = [(1, 1, 1, 1), (2, 2, 1, 1)]
        found = explain(ideal.scenario(tmp_path, layers, ideal.cluster(2), 10, parallel={"pipeline": 2}))
    assert seconds(found)["bubble", "stage 1, which has the most work"] == pytest.approx(10)
    assert seconds(found)["bubble", "filling and draining the pipeline"] == pytest.approx(2, rel=1e-4)


def test_a_healthy_job_is_told_so():
    found = explain({"model": "resnet50", "cluster": {"preset": "dgx-h100"}, "training.micro_batch": 256})
    assert found.healthy and found.limit.cause == found.prediction.bottleneck
    assert any("healthy" in sentence for sentence in found.summary)


def test_each_fix_is_what_predict_gives_with_its_changes():
    found = explain(SLOW)
    assert [fix.gain for fix in found.fixes] == pytest.approx(
        sorted((f.gain for f in found.fixes), reverse=True), abs=0.01
    )
    for fix in (*found.fixes, *found.in_turn):
        rate = predict(SLOW | fix.changes).samples_per_s
        assert rate == pytest.approx(found.prediction.samples_per_s * (1 + fix.gain))


@pytest.mark.parametrize("seed", range(12))
def test_on_any_layout_the_parts_add_up_and_free_fixes_keep_the_mathematics(seed):
    found, draw = (
        explain(random_scenario(seed)),
        next(simulate_draws(case_of(override(random_scenario(seed), {})).job)),
    )
    assert sum(seconds for _, _, seconds in _Blamer(draw).blame()) == pytest.approx(draw.step_s)

    def mathematics(scenario):
        training, sync = scenario.training, scenario.sync
        return training.global_batch, training.precision, sync.mode, sync.compression, sync.backup_workers

    for fix in (fix for fix in found.fixes if fix.kind == "setting"):
        assert mathematics(fix.prediction.scenario) == mathematics(found.prediction.scenario)
    json.dumps(found.to_dict(), allow_nan=False)


def test_a_difference_adds_up(two_layers):
    change = explain(two_layers(ideal.cluster(4), sync={"overlap": False}), against=2).difference
    assert (change.before_s, change.resizing_s) == pytest.approx((8, -4))  # of four samples
    assert (change.parts[0].resource, change.parts[0].seconds) == ("the network card", pytest.approx(0.5))
    assert 8 - 4 + sum(part.seconds for part in change.parts) == pytest.approx(change.after.step_s)
    assert change.changed["cluster.nodes"] == (2, 4)


def test_solving_backwards_meets_the_closed_form(two_layers):
    needs = explain(two_layers(ideal.cluster(2), sync={"overlap": False}), efficiency=0.92).needs
    bandwidth, _, _, accumulation = needs
    scenario = two_layers(ideal.cluster(2), sync={"overlap": False})
    rate = bandwidth.changes["cluster.network.bandwidth"]
    network = scenario["cluster"]["network"] | {"achieved": None, "bandwidth": rate}
    assert bandwidth.answer.startswith(rate)
    assert (
        0.92 <= 3 / predict(scenario | {"cluster": scenario["cluster"] | {"network": network}}).step_s < 0.923
    )
    assert accumulation.changes == {"training.accumulation": 4}  # 12 / 13, where three make 9 / 10


def test_an_efficiency_that_no_bandwidth_reaches_is_said_to_be_so():
    need = explain(SLOW | {"cluster.slow_gpus": {0: 0.5}}, efficiency=0.7).needs[0]
    assert need.changes is None and "stragglers" in need.answer


@pytest.mark.parametrize("least", [1, 5, 37, 64])
def test_the_least_whole_number(least):
    assert least_whole(lambda number: number >= least, 0, 64) == least


def test_a_slow_gpu_is_not_blamed_for_jitter():
    found = explain(RESNET | {"cluster.slow_gpus": {3: 0.97}, "cluster.jitter": 0.3})
    own_s = sum(part.seconds for part in found.parts if part.resource.startswith("rank 3"))
    assert found.limit.resource == "chance delays" and own_s < 0.03 * found.prediction.step_s


def test_two_stragglers_that_hide_each_other_are_mended_together():
    both = {"cluster.slow_gpus": {3: 0.5}, "cluster.shared_gpus": [0], "training.precision": "fp16"}
    best = explain(RESNET | both | {"cluster.nodes": 1}).fixes[0]
    assert set(best.changes) == {"cluster.slow_gpus", "cluster.shared_gpus"} and best.gain > 0.7


def test_a_slow_gpu_is_named_where_stages_do_not_line_up_with_nodes():
    model = {"layers": 8, "hidden": 1024, "heads": 16, "vocab": 3000}
    cluster = {"preset": "dgx-h100", "nodes": 25, "slow_gpus": {150: 0.5}}
    training = {"micro_batch": 8, "accumulation": 128}
    parts, _ = _dissected(
        case_of(
            override({"model": model, "cluster": cluster, "parallel.pipeline": 8, "training": training}, {})
        )
    )
    assert any("rank 150 " in part.resource for part in parts)


def test_an_offloaded_optimizer_is_not_useful_work():
    found = explain(
        {"model": "gpt2-xl", "cluster": {"gpu": "h100-sxm", "gpus_per_node": 1}, "training.offload": True}
    )
    assert not found.healthy and "optimizer" in found.limit.resource


def test_a_network_below_its_rating_is_mended_before_one_is_bought():
    job = RESNET | {"cluster.network.achieved": "1 Gb/s"}
    summary = explain(job | {"baselines": [{"step_s": predict(job).step_s}]}).summary
    assert "rating" in summary[2]
    assert not any("network cards" in sentence for sentence in summary)


def test_tcp_is_named_where_faster_cards_stop_helping():
    job = {"model": "vgg16", "cluster": {"preset": "dgx-h100", "nodes": 4, "network": "ethernet"}}
    found = explain(job, efficiency=0.9)
    assert "TCP" in found.needs[1].answer
    assert any("InfiniBand" in fix.action and fix.helps for fix in found.fixes)


def test_savings_of_memory_are_stacked_before_gpus_are_added():
    best = explain({"model": "llama2-13b", "cluster.preset": "aws-p4d.24xlarge"}).fixes[0]
    assert (best.kind, best.changes) == ("setting", {"training.recompute": "full", "sync.sharding": "zero3"})


def test_a_link_is_the_same_link_in_a_difference_whether_or_not_all_nodes_have_servers():
    job = {
        "model": "vgg16",
        "cluster": {"gpu": "t4", "gpus_per_node": 1},
        "sync": {"kind": "ps", "servers": 2},
    }
    names = [
        part.resource.removesuffix(ON_A_SERVER) for part in explain(job, gpus=4, against=2).difference.parts
    ]
    assert len(set(names)) == len(names)


def test_a_baseline_that_cannot_have_fitted_asks_for_the_missing_setting_and_blames_nothing():
    job = {"model": "llama3-8b", "cluster.preset": "dgx-h100", "baselines": [{"step_s": 60}]}
    found = explain(job)
    assert "a setting is missing" in found.summary[0] and not found.diagnoses
    assert found.summary[0] in predict(job).warnings
    assert not any("is missing" in one for one in predict(job | {"sync.sharding": "zero3"}).warnings)


def test_experiments_skip_sizes_at_which_the_layout_cannot_run():
    job = {
        "model": "gpt2",
        "cluster": {"preset": "dgx-h100", "nodes": 3},
        "parallel": {"tensor": 4, "pipeline": 3},
    }
    job["training"] = {"accumulation": 3}
    (short,) = explain(job | {"baselines": [{"step_s": 3 * predict(job).step_s}]}).diagnoses
    assert short.experiments and not any("GPU" in one.action for one in short.experiments)


@pytest.mark.parametrize(
    ("fault", "culprit", "claim"),
    [
        ({"cluster.network.achieved": "2 Gb/s"}, "the network", "delivers 2"),
        ({"input.samples_per_s": 900}, "the loader", "supplies 900"),
    ],
)
def test_a_planted_fault_is_a_candidate_and_its_experiments_come_true(fault, culprit, claim):
    sizes = [{"cluster.nodes": 1, "cluster.gpus_per_node": 1}, {}]
    baselines = [{"step_s": predict(RESNET | fault | size).step_s, "set": size} for size in sizes]
    sound, short = explain(RESNET | {"baselines": baselines}).diagnoses
    assert not sound.candidates
    assert short.expected_samples_per_s == pytest.approx(predict(RESNET).samples_per_s, rel=0.01)
    found = next(one for one in short.candidates if one.name == culprit)
    assert found.likelihood in ("likely", "possible") and found.claim.startswith(claim)
    doubled = next(one for one in short.experiments if one.action == "Run with micro-batches of 128")
    really = predict(RESNET | fault | {"training.micro_batch": 128}).samples_per_s
    assert doubled.samples_per_s[culprit] == pytest.approx(really, rel=0.03)


@pytest.mark.parametrize("options", [{"efficiency": 90}, {"gpus": 12}, {"gpus": "8"}, {"against": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(ScenarioError):
        explain(RESNET, **options)


def test_a_repair_comes_before_hardware_that_gains_no_more():
    network = {"kind": "infiniband", "bandwidth": "200 Gb/s", "nics": 8, "achieved": "5 Gb/s"}
    found = explain({"model": "vgg16", "cluster": {"gpu": "a100-80gb-sxm", "nodes": 2, "network": network}})
    assert [fix.kind for fix in found.fixes[:2]] == ["repair", "hardware"]
    assert any("NET/Socket" in words for words in found.summary)
