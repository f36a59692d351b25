import json
from pathlib import Path

import pytest

from simdist import ScenarioError, predict
from simdist.scenario.loading import load
from simdist.studies.report import report as gathering
from simdist.studies.report.report import gather
from simdist.views.report import document
from simdist.views.report.document import report_page
from simdist.views.report.front import job_reasons
from tests.support.link_files import SAMPLES

PROFILE = Path(__file__).parents[2] / "scenarios" / "profiles" / "vgg16-v100.csv"
SMALL = {"model": {"mlp": [1024, 1024, 1024]}, "cluster": {"gpu": "t4", "gpus_per_node": 2}}
RUN = {"run.samples": "1B", "price.gpu_hour": 1}


def report(scenario, gpus=None):
    return gather(load(scenario), gpus, workers=1)


def origins(found):
    return {one.subject: one.origin for one in (*found.study.speeds, *found.study.settings)}


def sizes(found):
    return found.study.explanation.prediction.gpus, [point.gpus for point in found.study.curve.points]


def test_each_setting_says_where_it_came_from():
    cluster = {"preset": "titan-x-box", "nodes": 2, "network": {"kind": "ethernet", "achieved": "9 Gb/s"}}
    training = {"micro_batch": 32, "recompute": "none"}
    found = origins(report(SMALL | {"cluster": cluster, "training": training}, [16]))
    expected = {
        "training.recompute": "given",  # although it is also the default
        "training.precision": "default",
        "training.global_batch": "derived",
        "cluster.gpu": "preset",
        "cluster.interconnect.bandwidth": "preset",  # nobody measured the user's own
        "Speed between a machine's GPUs": "preset",
        "cluster.network.achieved": "measured",
        "Speed between machines": "measured",
        "Speed of a GPU": "default",
    }
    assert {key: found[key] for key in expected} == expected


def test_another_kind_of_network_is_not_the_preset_s():
    cluster = {"preset": "dgx-1-v100", "nodes": 2, "network": "roce"}
    found = origins(report(SMALL | {"cluster": cluster}, [8, 16]))
    assert (found["cluster.network.kind"], found["cluster.network.bandwidth"]) == ("given", "default")


def test_what_a_size_fills_in_is_not_called_given_and_an_unused_network_is_left_out():
    found = origins(report(SMALL | {"cluster": {"gpu": "t4"}}, [2]))
    assert (found["cluster.gpus_per_node"], found["cluster.interconnect.gpus_per_switch"]) == (
        "given",
        "default",
    )
    assert not any(key.startswith("cluster.network") for key in found)


def test_a_calibration_a_topology_and_a_baseline_are_measurements(tmp_path):
    compute = {"sustained": True, "generation": "ampere", "constants": {"bf16": {"tensor_efficiency": 0.6}}}
    device = {"name": "A100", "listed_as": "a100-80gb-sxm"}
    file = tmp_path / "mine.json"
    file.write_text(
        json.dumps({"kind": "simdist-calibration", "version": 1, "device": device, "compute": compute})
    )
    cluster = {"calibration": str(file), "interconnect.topology": str(SAMPLES / "topology.txt")}
    calibrated = report(SMALL | {"cluster": cluster, "training.precision": "bf16"})
    keys = ["Speed of a GPU", "cluster.gpu", "cluster.gpus_per_node", "cluster.interconnect.kind"]
    assert [origins(calibrated)[key] for key in keys] == ["measured"] * 4
    assert {"mine.json", "topology.txt"} <= {one.value for one in calibrated.study.settings}
    other_precision = report(SMALL | {"cluster": cluster, "training.precision": "fp32"})
    assert origins(other_precision)["Speed of a GPU"] == "default"

    alone = {"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 1}}
    timed, slow = (
        report(alone | {"baselines": [{"step_s": times * predict(alone).step_s}]}) for times in (1.1, 3)
    )
    assert origins(timed)["Speed of a GPU"] == "measured"
    assert origins(slow)["Speed of a GPU"] == "default" and slow.headline.startswith("Find the fault")


@pytest.mark.parametrize(("gpu", "origin"), [("v100-16gb-sxm", "measured"), ("t4", "derived")])
def test_a_profile_is_a_measurement_only_of_its_own_gpu(gpu, origin):
    found = report({"model.profile": str(PROFILE), "cluster": {"gpu": gpu, "gpus_per_node": 1}})
    assert origins(found)["Speed of a GPU"] == origin


def test_a_slow_timed_run_leaves_one_prediction_throughout():
    job = {"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 1, "nodes": 2}}
    job["baselines"] = [{"step_s": 3 * predict(job).step_s}]
    study, expected = report(job, [1, 2]).study, predict(job)
    assert study.explanation.diagnoses[0].candidates
    assert study.explanation.prediction == expected
    assert study.curve.points[-1].prediction.breakdown_s == expected.breakdown_s
    assert {part.cause for part in study.explanation.parts} <= {
        c for c, s in expected.breakdown_s.items() if s
    }


def test_one_timing_does_not_measure_several_speeds():
    job = {"model": "resnet50", "cluster": {"gpu": "a100-80gb-sxm", "gpus_per_node": 4}}
    found = report(job | {"baselines": [{"step_s": predict(job).step_s / 2}]}, [1, 4])
    fitted = [one.origin for one in found.study.speeds if one.value.startswith("fitted")]
    assert len(fitted) > 1 and set(fitted) == {"derived"}
    assert "Inferred from timings: speed of a GPU" in report_page(found)


def test_a_profile_gives_its_batch_and_all_reduce_has_no_settings_of_servers():
    found = origins(report({"model.profile": str(PROFILE), "cluster.gpu": "v100-16gb-sxm"}, [1, 2]))
    assert (found["training.micro_batch"], found["sync.kind"]) == ("measured", "default")
    assert "sync.colocated" not in found


def test_the_library_blames_no_option_of_the_command():
    with pytest.raises(ScenarioError, match=r"^arguments: plan\.deadline: 4 has no unit"):
        document.report("plan-lab", deadline=4)


def test_one_size_is_the_job_s_and_several_are_the_curve_s():
    assert sizes(report(SMALL)) == (2, [1, 2, 4, 8])
    assert sizes(report(SMALL, [6])) == (6, [1, 2, 6, 12, 24])
    assert sizes(report(SMALL, [2, 4])) == (2, [2, 4])
    assert sizes(report(SMALL, [1, 4, 5])) == (4, [1, 4])
    with pytest.raises(ScenarioError, match="5 GPUs do not fill nodes of 2"):
        report(SMALL, [5])


def test_the_headline_is_the_decision():
    assert report("lm-out-of-memory").headline.endswith("the job does not fit in GPU memory.")
    slow = {"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 1}}
    slow |= {"cluster.nodes": 2, "cluster.network.bandwidth": "1 Gb/s"}
    alone, pair = (predict(slow | {"cluster.nodes": nodes}).samples_per_s for nodes in (1, 2))
    expected = f"Do not pay for 2 GPUs as things stand: 1 would run {alone / pair:.3g} times as fast."
    assert report(slow).headline == expected


@pytest.mark.parametrize(
    ("room", "words"), [(0.95, "probably does not fit"), (1.05, "only just fits"), (2, "Go ahead")]
)
def test_a_narrow_margin_of_memory_is_not_passed_off_as_certain(room, words):
    def job(memory_gib):
        sheet = {"memory_gib": memory_gib, "mem_bw_gbs": 300, "fp32_tflops": 8}
        return {"model": "alexnet", "cluster": {"gpu": sheet, "gpus_per_node": 1}, "software.compiled": True}

    assert words in report(job(room * predict(job(16)).memory_needed_bytes / 2**30), [1]).headline


def test_many_asynchronous_workers_get_only_some_remedies_and_the_report_says_so(monkeypatch):
    job = SMALL | {
        "cluster": {"gpu": "t4", "gpus_per_node": 1, "nodes": 3},
        "sync": {"kind": "ps", "mode": "async"},
    }
    every = report(job, [1, 3]).study
    monkeypatch.setattr(gathering, "FEW_WORKERS", 2)
    monkeypatch.setattr(gathering, "MOST_WORKERS_IN_ALL", 7)
    found = report(job, [1, 3])
    fixes = found.study.explanation.fixes
    assert sum(fix.prediction.gpus for fix in fixes if fix.prediction.staleness is not None) in (6, 7)
    assert any(
        fix.prediction.staleness is None for fix in fixes
    )  # all-reduce is quick, so it is always tried
    assert not every.left_out
    assert {*found.study.left_out, *(fix.action for fix in fixes)} == {
        fix.action for fix in every.explanation.fixes
    }
    assert f"slow to simulate: {found.study.left_out[0]}" in report_page(found)


def test_a_plan_describes_its_recommendation_as_it_was_predicted():
    machines = {"dear": {"price.gpu_hour": 5}, "cheap": {"training.precision": "fp16", "price.gpu_hour": 1}}
    found = report(SMALL | RUN | {"plan": {"gpus": [1, 2], "machines": machines}})
    assert found.option is found.plan.recommended
    assert found.headline.startswith("Choose cheap (1 GPU, rented).")
    assert found.study.explanation.prediction.step_s == found.option.prediction.step_s
    expected = {
        "training.precision": "given",
        "price.gpu_hour": "given",
        "cluster.gpus_per_node": "chosen",
        "training.micro_batch": "chosen",
        "training.optimizer": "default",
    }
    assert {key: origins(found)[key] for key in expected} == expected


@pytest.mark.parametrize(("speed", "doubt"), [(0.98, " Its lead is too small to be sure of."), (0.3, "")])
def test_a_close_call_is_in_the_headline(speed, doubt):
    machines = {"ours": {}, "theirs": {"cluster.slow_gpus": {0: speed}}}
    found = report(SMALL | RUN | {"plan": {"gpus": [1], "layout": "written", "machines": machines}})
    assert found.headline == f"Choose ours (1 GPU, rented).{doubt}"


def test_a_plan_says_when_its_deadline_is_at_risk_or_out_of_reach():
    planned = SMALL | RUN | {"model": "alexnet", "plan": {"gpus": [1, 2], "layout": "written"}}
    fastest = report(planned).plan.fastest
    close = report(planned | {"plan.deadline": f"{1.01 * fastest.days.expected} days"})
    assert close.headline == f"Choose {fastest.label}, but a slow run would miss the deadline."
    late = report(planned | {"plan.deadline": "1 s"})
    assert (late.headline, late.option.gpus) == (
        "Do not order yet: no option meets the deadline.",
        fastest.gpus,
    )


def test_a_headline_to_buy_says_what_renting_the_one_run_costs():
    price = {"gpu_hour": 2, "purchase": 3000, "kwh": 0.2}
    found = report(SMALL | {"run.samples": "1M", "price": price, "plan": {"gpus": [2], "layout": "written"}})
    assert found.plan.recommended.tenure == "owned" and "only if you keep it busy" in found.headline


def test_a_slow_network_is_to_be_mended_first_and_a_setting_serves_meanwhile():
    network = {"kind": "infiniband", "bandwidth": "200 Gb/s", "achieved": "1 Gb/s"}
    found = report(
        {"model": "gpt2", "cluster": {"gpu": "a100-80gb-sxm", "nodes": 2, "network": network}}, [8, 16]
    )
    assert found.headline.startswith("Bring the network up to its rating before you buy more")
    leads = [reason.partition(":")[0] for reason in job_reasons(found.study)]
    assert leads[1:3] == ["By a repair", "By settings alone"]
