import json

import pytest

import simdist
from simdist import override
from simdist.job.factors import Factors, adjusted
from simdist.job.resolve import resolve
from simdist.prediction.draws import simulate_draws
from simdist.prediction.steady_state import steady_state

JOB = {
    "model": "vgg16",
    "cluster": {
        "gpu": "v100-16gb-sxm",
        "nodes": 8,
        "gpus_per_node": 4,
        "network": {"kind": "ethernet", "bandwidth": "25 Gb/s"},
    },
    "training": {"micro_batch": 32, "precision": "fp32"},
}
ONE_GPU = {"cluster.nodes": 1, "cluster.gpus_per_node": 1}
ONE_NODE, TWO_NODES = {"cluster.nodes": 1}, {"cluster.nodes": 2}


def true_step_s(changes=None, **factors):
    """What a machine with these factors would be timed at."""
    return steady_state(adjusted(resolve(override(JOB, changes or {})).job, Factors(**factors))).step_s


def timed(*runs, **factors):
    return JOB | {"baselines": [{"step_s": true_step_s(run, **factors), "set": run} for run in runs]}


def test_one_gpu_gives_the_compute_speed():
    prediction = simdist.predict(timed(ONE_GPU, compute=0.85))
    assert prediction.factors["compute"].speed == pytest.approx(0.85, rel=0.02)
    assert list(prediction.factors) == ["compute"]


def test_a_pilot_finds_a_slow_network_and_predicts_the_whole_cluster():
    machine = {"compute": 0.85, "network": 0.2}
    prediction = simdist.predict(timed(ONE_GPU, ONE_NODE, TWO_NODES, **machine))
    assert prediction.step_s == pytest.approx(true_step_s(**machine), rel=0.02)
    assert prediction.step_s > 3 * simdist.predict(JOB).step_s
    assert prediction.factors["network"].meaning.endswith("Gb/s of its 25 Gb/s to one connection")
    assert not prediction.warnings


def test_a_network_that_overlap_hides_by_default_is_still_found():
    fast = {"cluster.network.kind": "infiniband", "cluster.network.bandwidth": "200 Gb/s"}
    runs = [ONE_GPU | fast, TWO_NODES | fast]
    prediction = simdist.predict(override(override(timed(*runs, network=0.06), {}), fast))
    assert prediction.factors["network"].speed == pytest.approx(0.06, rel=0.1)


def test_a_rate_and_a_step_time_say_the_same():
    by_step = simdist.predict(JOB | {"baselines": [{"step_s": 0.25, "set": ONE_GPU}]})
    by_rate = simdist.predict(JOB | {"baselines": [{"samples_per_s": 32 / 0.25, "set": ONE_GPU}]})
    assert by_rate.step_s == by_step.step_s


def test_a_faster_network_does_not_rewrite_the_measurement():
    scenario = override(timed(ONE_GPU, TWO_NODES, network=0.2), {})
    upgraded = simdist.predict(override(scenario, {"cluster.network.bandwidth": "100 Gb/s"}))
    untimed = simdist.predict(override(JOB, {"cluster.network.bandwidth": "100 Gb/s"}))
    assert upgraded.step_s == pytest.approx(untimed.step_s, rel=0.03)
    assert "network" not in upgraded.factors
    assert any("the network lapses" in warning for warning in upgraded.warnings)


def test_a_factor_outlives_a_change_of_software():
    scenario, change = override(timed(ONE_GPU, TWO_NODES, network=0.2), {}), {"sync.compression.kind": "fp16"}
    prediction = simdist.predict(override(scenario, change))
    assert prediction.step_s == pytest.approx(true_step_s(change, network=0.2), rel=0.02)


def test_a_baseline_without_a_set_stays_at_the_size_that_was_written():
    scenario = JOB | {"baselines": [{"step_s": true_step_s(network=0.5)}]}
    curve = simdist.scaling_curve(scenario, [1, 32])
    assert curve["step_s"].iloc[1] == pytest.approx(true_step_s(network=0.5), rel=0.01)
    assert curve["step_s_low"].iloc[0] <= 1.01 * true_step_s(ONE_GPU) < curve["step_s_high"].iloc[0]
    assert curve["unexplained_s"].iloc[0] < 0.2 * curve["unexplained_s"].iloc[1]  # most suspects are links


def test_the_result_spells_its_baselines_out_and_loads_again():
    changed = override(timed(ONE_GPU, TWO_NODES, network=0.3), {"model": "resnet50", "cluster.nodes": 4})
    result = json.loads(json.dumps(simdist.predict(changed).to_dict()))
    assert result["scenario"]["baselines"][0]["set"]["model.name"] == "vgg16"
    again = simdist.predict(result["scenario"]).to_dict()
    unlike = {"assumed": None, "warnings": None}  # only the first knows what was changed
    assert again | unlike == result | unlike


def test_null_in_a_set_unsets_the_key():
    served = JOB | {"sync": {"kind": "ps", "servers": 2, "colocated": False}}
    alone = ONE_GPU | {"sync.servers": None, "sync.colocated": None}
    prediction = simdist.predict(served | {"baselines": [{"step_s": true_step_s(ONE_GPU), "set": alone}]})
    assert prediction.factors["compute"].speed == pytest.approx(1, abs=0.005)


def test_runs_that_contradict_each_other_draw_a_warning():
    step_s = true_step_s(ONE_GPU)
    runs = [{"step_s": step_s, "set": ONE_GPU}, {"step_s": step_s / 2, "set": TWO_NODES}]
    warnings = simdist.predict(JOB | {"baselines": runs}).warnings
    assert any("No plausible machine explains baseline" in warning for warning in warnings)


def test_an_absurd_speed_draws_a_warning():
    runs = [{"step_s": true_step_s(ONE_GPU) / 8, "set": ONE_GPU}]
    assert any("not plausible" in warning for warning in simdist.predict(JOB | {"baselines": runs}).warnings)


def test_a_parameter_count_and_a_baseline_are_enough():
    scenario = {
        "model": {"parameters": "340M"},
        "cluster": {"gpu": "t4", "nodes": 4, "gpus_per_node": 1, "network": {"achieved": "1 Gb/s"}},
        "sync": {"overlap": False},
        "baselines": [{"step_s": 0.5, "set": {"cluster.nodes": 1}}],
    }
    prediction = simdist.predict(scenario)
    ring_s = 2 * 3 / 4 * 340e6 * 4 / 125e6
    assert prediction.parameters == 340_000_000
    assert prediction.step_s == pytest.approx(0.5 + ring_s, rel=0.04)


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"baselines": {"step_s": 1}}, "baselines"),
        ({"baselines": [{"set": ONE_GPU}]}, "baselines.1"),
        ({"baselines": [{"step_s": 1, "samples_per_s": 2}]}, "baselines.1"),
        ({"baselines": [{"step_s": 0}]}, "baselines.1.step_s"),
        ({"baselines": [{"samples_per_s": 1e-320}]}, "baselines.1"),
        ({"baselines": [{"step_s": 1, "set": {"cluster.node": 1}}]}, "baselines.1.set.cluster.node"),
        ({"baselines": [{"step_s": 1, "set": {"parallel.pipeline": 3}}]}, "baselines.1"),
        ({"model": {"parameters": "1B"}}, "model.parameters"),
    ],
)
def test_bad_baselines_are_refused(change, key):
    with pytest.raises(simdist.ScenarioError) as refusal:
        simdist.predict(JOB | change)
    assert [problem.key for problem in refusal.value.problems] == [key]


MLP = {"model.mlp": [4096] * 3, "training.micro_batch": 4096, "cluster.gpu": "a100-80gb-sxm"}
COUNTED = {"model.parameters": "340M", "cluster.gpu": "v100-16gb-sxm", "cluster.gpus_per_node": 1}


def test_more_gpus_in_a_node_are_not_another_network():
    alone = {"step_s": simdist.predict(MLP | ONE_GPU).step_s, "set": ONE_GPU}
    pilot = {"step_s": 0.2, "set": {"cluster.gpus_per_node": 1}}
    prediction = simdist.predict(
        MLP | {"cluster.nodes": 2, "cluster.gpus_per_node": 2, "baselines": [alone, pilot]}
    )
    assert prediction.factors["network"].speed < 0.1


def test_a_lone_run_on_two_gpus_is_not_blamed_on_their_link_alone():
    job = MLP | {"cluster.gpu": "v100-16gb-sxm", "cluster.gpus_per_node": 2}
    factors = simdist.predict(job | {"baselines": [{"step_s": 1.4 * simdist.predict(job).step_s}]}).factors
    assert "interconnect" not in factors


def test_a_counted_models_baseline_does_not_stretch_the_optimizer_or_invent_flops():
    fast, slow = (simdist.predict(COUNTED | {"baselines": [{"step_s": step_s}]}) for step_s in (0.4, 4.0))
    assert slow.breakdown_s["optimizer"] == pytest.approx(fast.breakdown_s["optimizer"], rel=0.02)
    assert (slow.step_s, slow.mfu) == (pytest.approx(4.0, rel=0.01), None)


def test_a_counted_model_needs_a_baseline_of_its_own():
    other = override(MLP | {"baselines": [{"step_s": 0.1}]}, {"model.parameters": "340M"})
    with pytest.raises(simdist.ScenarioError, match=r"model\.parameters"):
        simdist.predict(other)


def test_baselines_that_disagree_widen_the_interval():
    prediction = simdist.predict(
        MLP | {"cluster.gpus_per_node": 1} | {"baselines": [{"step_s": 0.01}, {"step_s": 0.02}]}
    )
    assert prediction.step_s_low < 0.01
    assert prediction.step_s_high > 0.02


def test_a_run_with_jitter_is_reproduced_from_few_of_its_dear_predictions(monkeypatch):
    job = {"model": "resnet50", "cluster": {"preset": "aws-p3.16xlarge", "nodes": 2, "jitter": 0.1}}
    measured_s, dear = 1.15 * simdist.predict(job).step_s, []
    monkeypatch.setattr(
        "simdist.prediction.baselines.runs.simulate_draws",
        lambda one: dear.append(one) or simulate_draws(one),
    )
    assert simdist.predict(job | {"baselines": [{"step_s": measured_s}]}).step_s == pytest.approx(
        measured_s, rel=0.02
    )
    assert 0 < len(dear) <= 3


def test_a_run_that_outpaces_the_measured_network_draws_a_warning():
    job = {"model": "vgg16", "cluster": {"gpu": "v100-16gb-sxm", "nodes": 2}}
    job["cluster"]["network"] = {"kind": "infiniband", "bandwidth": "100 Gb/s", "achieved": "2 Gb/s"}
    sizes = [{"cluster.nodes": 1}, {}]
    halved = job | {"sync.compression": "fp16"}
    timed = {"baselines": [{"step_s": simdist.predict(halved | one).step_s, "set": one} for one in sizes]}
    result = simdist.predict(job | timed)
    assert any("faster than it was measured" in warning for warning in result.warnings)
    assert not simdist.predict(halved | timed).warnings
    rerated = simdist.override(job | timed, {"cluster.network.bandwidth": "400 Gb/s"})
    assert simdist.predict(rerated).step_s == pytest.approx(result.step_s)


def test_a_faster_card_keeps_what_the_runs_showed_of_fast_sockets():
    job = {"model": "vgg16", "cluster": {"gpu": "l40s", "nodes": 2, "gpus_per_node": 4}}
    job |= {"cluster.network": {"kind": "ethernet", "bandwidth": "100 Gb/s"}}
    one, two = (simdist.predict(job, gpus=gpus).step_s for gpus in (4, 8))
    job |= {"baselines": [{"step_s": one, "set": {"cluster.nodes": 1}}, {"step_s": 0.8 * two}]}
    faster = simdist.predict(simdist.override(job, {"cluster.network.bandwidth": "200 Gb/s"}))
    assert faster.step_s <= 1.01 * 0.8 * two
