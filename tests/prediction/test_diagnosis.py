"""Timed runs are believed, and time is charged only where they show it to go."""

from pathlib import Path

import pytest
from pytest import approx

import simdist
from simdist import ScenarioError, explain, override, plan, predict, report
from simdist.studies.report.report import gather

CASES = Path(__file__).parents[1] / "cases"
ONE_NODE = {"cluster.nodes": 1}
ONE_GPU = ONE_NODE | {"cluster.gpus_per_node": 1}
JOBS = {
    "resnet on V100s": {"model": "resnet50", "cluster.gpu": "v100-16gb-sxm", "training.micro_batch": 64},
    "vgg on T4s": {"model": "vgg16", "cluster.preset": "aws-g4dn.12xlarge", "training.micro_batch": 32},
    "llama on H100s": {"model": "llama3-8b", "cluster.gpu": "h100-sxm", "sync.sharding": "zero3"},
}
RESNET = JOBS["resnet on V100s"]
TWO_NODES = RESNET | {"cluster.nodes": 2}
SLOW_NETWORK = {"cluster.network.kind": "infiniband", "cluster.network.achieved": "5 Gb/s"}

any_job = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)


def case(name):
    return str(CASES / f"{name}.yaml")


def timed(job, *runs):
    """Each run is its step, and the keys in which it differed."""
    return job | {"baselines": [{"step_s": step_s, "set": changes} for step_s, changes in runs]}


def planted(job, fault, *runs):
    """`job`, with what those runs would take if it had the `fault` that it does not mention."""
    return timed(job, *((predict(job | fault | changes).step_s, changes) for changes in runs))


def slowed(job, times):
    return timed(job, (times * predict(job).step_s, {}))


def width(prediction):
    return prediction.step_s_high / prediction.step_s_low


def repairs(found):
    return [fix for fix in found.fixes if fix.kind == "repair"]


def test_a_second_node_that_slows_the_job_is_said_to_and_the_path_between_nodes_is_blamed():
    found = explain(case("slow-second-node"), gpus=16, against=8)
    assert (found.difference.before.samples_per_s, found.prediction.samples_per_s) == approx((2560, 1760))
    assert (
        found.prediction.bottleneck == found.limit.cause == found.difference.parts[0].cause == "gradient_sync"
    )
    assert found.diagnoses[-1].candidates[0].name == found.assumed_fault == "the network"
    assert found.fixes[0].kind == "repair" and found.prediction.breakdown_s["input"] == 0


@any_job
@pytest.mark.parametrize("times", [1.5, 12])
def test_if_one_node_is_healthy_and_two_are_slow_the_network_is_charged(job, times):
    two = job | {"cluster.nodes": 2}
    found = explain(timed(two, (predict(job).step_s, ONE_NODE), (times * predict(two).step_s, {})))
    assert (found.assumed_fault, found.limit.cause) == ("the network", "gradient_sync")
    assert found.prediction.breakdown_s["unexplained"] == 0
    assert repairs(found)[0].prediction.step_s == approx(predict(two).step_s, rel=0.03)


def test_a_slow_network_is_found_beside_a_loss_that_all_runs_share():
    one_s = 2 * predict(RESNET).step_s
    scenario = timed(TWO_NODES, (one_s, ONE_NODE), (3 * one_s, {}))
    assert predict(scenario).bottleneck == "gradient_sync"
    assert predict(scenario, gpus=8).breakdown_s["unexplained"] == approx(one_s / 2, rel=0.02)


def test_one_slow_run_cannot_tell_why():
    found = explain(case("slow-baseline"))
    own, (short,) = found.prediction, found.diagnoses
    assert own.step_s == approx(3) and own.breakdown_s["unexplained"] == approx(2.44, rel=0.05)
    assert own.bottleneck == found.limit.cause == "unexplained" and not found.healthy
    assert found.assumed_fault is None and {one.likelihood for one in short.candidates} == {"possible"}
    assert len(short.candidates) > 3 and short.experiments
    assert not repairs(found) and max(fix.gain for fix in found.fixes) < 0.1


@any_job
def test_no_fix_is_credited_with_removing_unexplained_time(job):
    found = explain(slowed(job | {"cluster.nodes": 2}, 4))
    assert found.fixes and max(fix.gain for fix in found.fixes) < 1 / 3


@pytest.mark.parametrize("gpus", [8, 64])
def test_unexplained_time_widens_the_interval(gpus):
    sound, slow = (predict(slowed(RESNET, times), gpus=gpus) for times in (1, 3))
    assert width(slow) > 1.2 * width(sound)


def test_unexplained_time_carries_only_in_part_to_a_job_without_the_suspect_links():
    scenario = slowed(TWO_NODES | {"cluster.network.bandwidth": "5 Gb/s"}, 3)
    alone, two, four = (predict(scenario, gpus=gpus).breakdown_s["unexplained"] for gpus in (1, 16, 32))
    assert 0 < alone < two / 2 and four == approx(two)


def test_the_interval_allows_for_unexplained_time_that_comes_once_a_step():
    step_s = predict(RESNET).step_s
    longer = predict(override(slowed(RESNET, 5), {"training.accumulation": 8}))
    assert longer.step_s_low < (8 + 4) * step_s < 8 * 4.5 * step_s < longer.step_s_high


@pytest.mark.parametrize(
    "runs",
    [
        [(0.6, {})],
        [(0.05, {})],
        [(0.2, ONE_GPU), (0.9, ONE_NODE), (0.25, {})],  # which no machine would give
        [(0.3, {}), (0.3, {"training.precision": "fp16"}), (0.5, {"software.compiled": True})],
    ],
)
def test_every_command_gives_a_timed_job_its_time_back(runs):
    scenario = timed(TWO_NODES, *runs)
    asked = {"run.samples": "1M", "price.gpu_hour": 1, "plan.layout": "written"}
    for step_s, changes in runs:
        job = override(scenario, changes)
        own = predict(job)
        (option,) = plan(override(job, asked | {"plan.gpus": [own.gpus]}), workers=1).options
        studied = gather(job, own.gpus, workers=1).study.explanation
        for one in (own, explain(job).prediction, studied.prediction, option.prediction):
            assert (one.step_s, sum(one.breakdown_s.values())) == approx((step_s, step_s))
            assert one.bottleneck == own.bottleneck and min(one.breakdown_s.values()) >= 0


@pytest.mark.parametrize("times", [0.8, 1, 3])
def test_a_pair_that_differs_in_prefetching_measures_the_loader(times):
    with_s = times * predict(RESNET).step_s
    scenario = timed(
        RESNET | {"input.prefetch": False}, (with_s * 255 / 189, {}), (with_s, {"input.prefetch": True})
    )
    found = explain(scenario)
    assert found.limit.cause == "input" and not found.healthy
    assert next(fix.gain for fix in found.fixes if fix.changes == {"input.prefetch": True}) == approx(
        255 / 189 - 1
    )
    if times == 1:
        assert found.prediction.factors["loader"].speed == approx(512 / (with_s * 66 / 189), rel=0.1)


@pytest.mark.parametrize(
    "other", [{"sync.overlap": False}, {"training.accumulation": 4}, {"cluster.nodes": 8}]
)
def test_a_pair_that_differs_in_its_traffic_measures_the_network(other):
    scenario = planted(TWO_NODES, SLOW_NETWORK, {}, other)
    for untimed in ({"training.accumulation": 8}, {"cluster.nodes": 4}, ONE_NODE):
        truth = predict(TWO_NODES | SLOW_NETWORK | untimed)
        assert predict(override(scenario, untimed)).step_s == approx(truth.step_s, rel=0.03)


def test_a_pair_that_differs_in_accumulation_measures_a_pause_on_one_gpu():
    job = RESNET | ONE_GPU
    with_pause = {n: predict(job | {"training.accumulation": n}).step_s + 0.5 for n in (1, 4, 16)}
    scenario = timed(job, (with_pause[1], {}), (with_pause[4], {"training.accumulation": 4}))
    assert predict(scenario).bottleneck == "host"
    assert predict(override(scenario, {"training.accumulation": 16})).step_s == approx(
        with_pause[16], rel=0.02
    )


@pytest.mark.parametrize("slow", ["nccl", "gloo"])
def test_a_pair_that_differs_in_transport_charges_only_the_slow_one(slow):
    job = TWO_NODES | {"sync.transport": slow}
    sound = {"sync.transport": "gloo" if slow == "nccl" else "nccl"}
    scenario = timed(job, (2.5 * predict(job).step_s, {}), (predict(job | sound).step_s, sound))
    assert predict(scenario).bottleneck == "gradient_sync"
    larger = sound | {"cluster.nodes": 8}
    assert predict(override(scenario, larger)).step_s == approx(predict(job | larger).step_s, rel=0.05)


def test_a_rate_that_stays_flat_over_three_sizes_is_evidence_of_a_shared_loader():
    starved = {"input": {"samples_per_s": 1400, "shared": True}}
    found = explain(planted(TWO_NODES, starved, ONE_GPU, ONE_NODE, {}, {"cluster.nodes": 4}))
    assert (found.assumed_fault, found.limit.cause) == ("a shared loader", "input")
    first = found.diagnoses[-1].candidates[0]
    assert first.changes == {"input.samples_per_s": approx(1400, rel=0.02), "input.shared": True}
    with pytest.raises(ScenarioError, match="no key stands for a repair"):
        override(RESNET, repairs(found)[0].changes)


def test_a_loader_that_keeps_up_by_far_is_not_blamed_for_a_slow_second_node():
    job = TWO_NODES | {"input": {"samples_per_s": 30000, "shared": True}}
    step_s = predict(job | ONE_NODE).step_s
    assert predict(timed(job, (step_s, ONE_NODE), (1.6 * step_s, {}))).bottleneck == "gradient_sync"


def test_a_run_corrects_the_given_rate_of_the_loader_that_limits_it():
    found = predict(timed(RESNET | {"input.samples_per_s": 1000}, (512 / 1300, {})))
    assert found.bottleneck == "input" and found.factors["loader"].speed == approx(1300, rel=0.02)


@pytest.mark.parametrize("times", [1, 1.2, 2])
def test_a_job_that_got_slower_is_explained_by_the_difference(times):
    found = explain(slowed(RESNET, times * 111 / 105), against=slowed(RESNET, times))
    assert [fix.gain for fix in repairs(found)] == [approx(111 / 105 - 1)]
    first, *rest = found.difference.parts
    assert (first.cause, first.seconds) == ("unexplained", approx(found.prediction.step_s * 6 / 111))
    assert sum(abs(part.seconds) for part in rest) == approx(0, abs=1e-9)
    (short,) = found.diagnoses
    assert short.expected_samples_per_s / short.measured_samples_per_s == approx(111 / 105)


def test_two_timings_of_one_job_are_set_against_each_other():
    before_s = predict(RESNET).step_s
    found = explain(timed(RESNET, (before_s, {}), (before_s * 1.3, {})))
    sound, short = found.diagnoses
    assert not sound.candidates and short.expected_samples_per_s == approx(sound.measured_samples_per_s)
    assert found.prediction.step_s_low < before_s < 1.3 * before_s < found.prediction.step_s_high
    assert not repairs(found)


@pytest.mark.parametrize(
    ("scenario", "gpus"),
    [
        (case("explain-against-predict"), None),
        (case("slow-second-node"), None),
        (case("slow-second-node"), 32),
        (case("slow-baseline"), None),
        (case("count-only"), 4),
        ("tiny-on-16-k80s", None),
        ("pilot", 8),
    ],
)
def test_a_fixs_gain_is_predicts(scenario, gpus):
    found = explain(scenario, gpus=gpus)
    fixes = [fix for fix in (*found.fixes, *found.in_turn, *found.after_hardware) if fix.changes]
    assert fixes
    for fix in fixes:
        again = predict(override(scenario, fix.changes))
        assert again.step_s == approx(fix.prediction.step_s) and again.fits is not False


def test_mixed_precision_is_offered_beside_unexplained_time():
    fixes = explain(case("explain-against-predict")).fixes
    assert next(fix.gain for fix in fixes if fix.changes == {"training.precision": "fp16"}) > 0.5


@pytest.mark.parametrize(
    "scenario", [case("baseline-of-another-model"), slowed(RESNET, 1.2), slowed(RESNET, 0.7)]
)
def test_what_one_model_showed_about_compute_lapses_for_another(scenario):
    other = override(scenario, {"model": "gpt2"})
    found, blind = predict(other), predict(override(other, {"baselines": None}))
    assert found.step_s == approx(blind.step_s, rel=0.1) and found.step_s_high >= 0.9 * blind.step_s_high
    assert "compute" not in found.factors and any("lapses" in warning for warning in found.warnings)


def test_what_one_model_showed_about_the_network_stays_for_another():
    scenario, other = planted(TWO_NODES, SLOW_NETWORK, ONE_NODE, {}), {"model": "vgg16"}
    truth = predict(TWO_NODES | SLOW_NETWORK | other)
    assert predict(override(scenario, other)).step_s == approx(truth.step_s, rel=0.02)


def test_more_memory_leaves_what_the_runs_showed():
    job = {"model": "resnet50", "cluster.gpu": {"memory_gib": 16, "mem_bw_gbs": 900, "fp32_tflops": 15}}
    scenario = slowed(job, 2)
    assert predict(override(scenario, {"cluster.gpu.memory_gib": 32})).step_s == approx(
        predict(scenario).step_s
    )


def test_whether_a_counted_model_fits_is_unknown_unless_its_weights_do_not():
    huge_batch = override(case("count-only"), {"training.micro_batch": 100_000})
    found = predict(huge_batch)
    assert found.fits is None and found.to_dict()["fits"] is None
    assert not explain(huge_batch).healthy
    page = report(huge_batch, workers=1)
    assert not page.headline.startswith("Go ahead") and "does not fit" not in page.html
    assert predict(override(case("count-only"), {"model.parameters": "7B"})).fits is False


def test_a_counted_model_is_not_offered_larger_micro_batches_that_may_not_fit():
    found = explain(override(case("count-only"), {"training.accumulation": 4}))
    assert all(fix.prediction.scenario.training.micro_batch <= 16 for fix in found.fixes)


def test_a_counted_model_is_searched_and_drawn_though_its_memory_is_unknown():
    assert simdist.search(case("count-only"), workers=1).winner.prediction.fits is None
    figure = simdist.plot(simdist.scaling_curve(case("count-only"), [1, 8]))
    assert not any("open" in str(trace.marker.symbol) for trace in figure.data)


def test_unexplained_time_does_not_keep_a_search_from_proving_its_winner():
    job = {"model": "gpt2-xl", "cluster.preset": "dgx-a100", "training.global_batch": 64}
    slow = simdist.search(slowed(job, 4), top=1, workers=1, simulations=20)
    assert not any("not proved" in words for words in slow.warnings)
    assert slow.winner.prediction.breakdown_s["unexplained"] == approx(3 * predict(job).step_s, rel=0.02)


def test_compiling_is_tried_where_the_host_is_no_limit():
    studied = gather(override("plan-lab", {}), workers=1).study.explanation
    fix = next(fix for fix in studied.fixes if fix.changes == {"software.compiled": True})
    assert fix.gain > 0.5


def test_a_run_too_large_for_one_gpu_is_not_told_to_shard():
    found = predict(
        {"model": "llama3-8b", "cluster.gpu": "h100-sxm", **ONE_GPU, "baselines": [{"step_s": 1}]}
    )
    (hint,) = (warning for warning in found.warnings if "a setting is missing" in warning)
    assert "training.lora_rank" in hint and "sync.sharding" not in hint


@pytest.mark.parametrize("rating", ["99 Gb/s", "25 Gb/s"])
def test_a_lower_rating_does_not_mend_a_slow_network(rating):
    scenario = timed(
        TWO_NODES | {"cluster.network": {"kind": "roce", "bandwidth": "100 Gb/s"}}, (0.2, ONE_NODE), (0.6, {})
    )
    assert predict(override(scenario, {"cluster.network.bandwidth": rating})).step_s == approx(0.6, rel=0.01)


@pytest.mark.parametrize("change", [{"cluster.gpu.mem_bw_gbs": 890}, {"cluster.gpu.name": "mine"}])
def test_a_what_if_on_a_datasheet_keeps_what_the_runs_showed(change):
    job = {"model": "resnet50", "cluster.gpu": {"memory_gib": 32, "mem_bw_gbs": 900, "fp32_tflops": 15}}
    assert predict(override(timed(job, (0.6, {})), change)).step_s == approx(0.6, rel=0.01)


def test_a_run_that_outpaces_the_given_loader_shows_only_that_it_keeps_up():
    scenario = timed(RESNET | {"input.samples_per_s": 1000}, (predict(RESNET).step_s, {}))
    for change in ({"training.precision": "fp16"}, {"input.samples_per_s": 1200}):
        truth = predict(RESNET | {"training.precision": change.get("training.precision")})
        assert predict(override(scenario, change)).step_s == approx(truth.step_s, rel=0.05)


@pytest.mark.parametrize(
    "other",
    [
        (0.4, {"model.parameters": "700M"}),
        (0.33, {"training.micro_batch": 8}),
        (0.19, {"model": "resnet50", "cluster.gpus_per_node": 1, "training.micro_batch": 64}),
    ],
)
def test_a_counted_model_has_a_speed_of_its_own_at_each_count_and_micro_batch(other):
    job = {"model.parameters": "340M", "cluster.preset": "aws-p3.16xlarge", "training.micro_batch": 16}
    found = explain(timed(job, (0.5, {}), other))
    assert found.prediction.step_s == approx(0.5) and not any(one.candidates for one in found.diagnoses)


@pytest.mark.parametrize("times", [1.5, 3])
def test_one_slow_size_among_healthy_ones_keeps_its_loss_and_no_loader_is_invented(times):
    job = {"model": "gpt2", "cluster.preset": "dgx-a100", "cluster.nodes": 4, "training.micro_batch": 8}
    scenario = planted(job, {}, ONE_NODE, {"cluster.nodes": 2})
    scenario["baselines"] += slowed(job, times)["baselines"]
    assert predict(scenario).breakdown_s["input"] == 0
    assert predict(scenario).bottleneck in ("unexplained", "gradient_sync")
    assert not predict(scenario, gpus=16).breakdown_s["unexplained"]


def test_a_mildly_slow_network_is_the_limit_though_usual_unevenness_takes_longer():
    job = {
        "model": "bert-large",
        "cluster.preset": "dgx-a100",
        "cluster.nodes": 2,
        "training.micro_batch": 16,
    }
    found = explain(timed(job, (predict(job | ONE_NODE).step_s, ONE_NODE), (1.15 * predict(job).step_s, {})))
    assert (found.assumed_fault, found.limit.cause) == ("the network", "gradient_sync")


def test_naming_a_models_own_shape_changes_nothing():
    scenario = slowed({"model": "gpt2", "cluster.preset": "dgx-a100"}, 3)
    assert predict(override(scenario, {"model.layers": 12})).step_s == approx(predict(scenario).step_s)


def test_a_transport_that_was_timed_to_be_faster_is_offered_and_faster_cards_are_not_credited():
    gloo = {"sync.transport": "gloo"}
    gloo_s = predict(TWO_NODES | gloo).step_s
    found = explain(timed(TWO_NODES, (1.6 * gloo_s, {}), (gloo_s, gloo)))
    assert next(fix.gain for fix in found.fixes if fix.changes == gloo) == approx(0.6)
    assert all(fix.gain < 0.05 for fix in found.fixes if "network cards" in fix.action)
