import json
import re
from html import unescape
from pathlib import Path

import pytest

import simdist
from simdist import ScenarioError, override, plan, predict
from simdist.studies.report import report as gathering
from tests.support.link_files import SAMPLES

PROFILE = Path(__file__).parents[2] / "scenarios" / "profiles" / "vgg16-v100.csv"
SMALL = {"model": {"mlp": [1024, 1024, 1024]}, "cluster": {"gpu": "t4", "gpus_per_node": 2}}
RUN = {"run.samples": "1B", "price.gpu_hour": 1}


def report(scenario, gpus=None):
    return simdist.report(scenario, gpus=gpus, workers=1)


def gathered(scenario, gpus=None):
    """What a report is written from, for the facts that its page rounds."""
    return gathering.gather(override(scenario, {}), gpus, workers=1)


def origins(page):
    """Where each setting came from: by its name in the first table, or by its key in the second."""
    leading = re.findall(r'<tr><td>(.*?)<td>.*<td class="r"><span class="origin (\w+)', page.html)
    rest = re.findall(r'<tr><td><span class="origin (\w+)(.*?)(?=<tr>|</table>)', page.html)
    by_key = {key: origin for origin, row in rest for key in re.findall("<code>(.*?)</code>", row)}
    return {unescape(name): origin for name, origin in leading} | by_key


def sizes(page):
    """The job's GPUs, which the scaling figure rings, and those of its curve."""
    figure = json.JSONDecoder().raw_decode(page.html.partition('draw("scaling", ')[2])[0]
    _band, curve, _ideal, ring = figure["data"]
    return ring["x"][0], curve["x"]


def test_each_setting_says_where_it_came_from():
    cluster = {"preset": "titan-x-box", "nodes": 2, "network": {"kind": "ethernet", "achieved": "9 Gb/s"}}
    training = {"micro_batch": 32, "recompute": "none"}
    result = origins(report(SMALL | {"cluster": cluster, "training": training}, [16]))
    expected = {
        "training.recompute": "given",  # although it is also the default
        "Number format": "default",
        "Samples in a step": "derived",
        "GPU": "preset",
        "cluster.interconnect.bandwidth": "preset",  # nobody measured the user's own
        "Speed between a machine's GPUs": "preset",
        "cluster.network.achieved": "measured",
        "Speed between machines": "measured",
        "Speed of a GPU": "default",
    }
    assert {key: result[key] for key in expected} == expected


def test_another_kind_of_network_is_not_the_preset_s():
    cluster = {"preset": "dgx-1-v100", "nodes": 2, "network": "roce"}
    result = origins(report(SMALL | {"cluster": cluster}, [8, 16]))
    assert (result["Network"], result["Speed of a network card"]) == ("given", "default")


def test_what_a_size_fills_in_is_not_called_given_and_an_unused_network_is_left_out():
    result = origins(report(SMALL | {"cluster": {"gpu": "t4"}}, [2]))
    assert (result["GPUs in a machine"], result["cluster.interconnect.gpus_per_switch"]) == (
        "given",
        "default",
    )
    assert not any("network" in name.lower() for name in result)


def test_a_calibration_a_topology_and_a_baseline_are_measurements(tmp_path):
    compute = {"sustained": True, "generation": "ampere", "constants": {"bf16": {"tensor_efficiency": 0.6}}}
    device = {"name": "A100", "listed_as": "a100-80gb-sxm"}
    file = tmp_path / "mine.json"
    file.write_text(
        json.dumps({"kind": "simdist-calibration", "version": 1, "device": device, "compute": compute})
    )
    cluster = {"calibration": str(file), "interconnect.topology": str(SAMPLES / "topology.txt")}
    calibrated = report(SMALL | {"cluster": cluster, "training.precision": "bf16"})
    keys = ["Speed of a GPU", "GPU", "GPUs in a machine", "Links within a machine"]
    assert [origins(calibrated)[key] for key in keys] == ["measured"] * 4
    assert all(f"</code> {name}<" in calibrated.html for name in ("mine.json", "topology.txt"))
    other_precision = report(SMALL | {"cluster": cluster, "training.precision": "fp32"})
    assert origins(other_precision)["Speed of a GPU"] == "default"

    alone = {"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 1}}
    timed, slow = (
        report(alone | {"baselines": [{"step_s": times * predict(alone).step_s}]}) for times in (1.1, 3)
    )
    assert origins(timed)["Speed of a GPU"] == "measured"
    assert origins(slow)["Speed of a GPU"] == "default" and slow.headline.startswith("Find the fault")


def test_a_curve_inside_a_rack_measures_its_nvlink_and_not_its_network(tmp_path):
    points = [{"size_bytes": size, "seconds": 1e-4 + size / 3e11} for size in (1e6, 1e8, 4e9)]
    curve = {"transport": "nccl", "op": "all_reduce", "nodes": 4, "ranks_per_node": 4, "points": points}
    file = tmp_path / "rack.json"
    file.write_text(json.dumps({"kind": "simdist-calibration", "version": 1, "curves": [curve]}))
    cluster = {"preset": "gb200-nvl72", "nodes": 32, "calibration": str(file)}
    result = origins(report({"model": "alexnet", "cluster": cluster}, [128]))
    assert result["Speed between a machine's GPUs"] == "measured"
    assert result["Speed between machines"] == "default"


@pytest.mark.parametrize(("gpu", "origin"), [("v100-16gb-sxm", "measured"), ("t4", "derived")])
def test_a_profile_is_a_measurement_only_of_its_own_gpu(gpu, origin):
    result = report({"model.profile": str(PROFILE), "cluster": {"gpu": gpu, "gpus_per_node": 1}})
    assert origins(result)["Speed of a GPU"] == origin


def test_a_slow_timed_run_leaves_one_prediction_throughout():
    job = {"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 1, "nodes": 2}}
    job["baselines"] = [{"step_s": 3 * predict(job).step_s}]
    study, expected = gathered(job, [1, 2]).study, predict(job)
    assert study.explanation.diagnoses[0].candidates
    assert study.explanation.prediction == expected
    assert study.curve.points[-1].prediction.breakdown_s == expected.breakdown_s
    assert {part.cause for part in study.explanation.parts} <= {
        c for c, s in expected.breakdown_s.items() if s
    }


def test_one_timing_does_not_measure_several_speeds():
    job = {"model": "resnet50", "cluster": {"gpu": "a100-80gb-sxm", "gpus_per_node": 4}}
    result = report(job | {"baselines": [{"step_s": predict(job).step_s / 2}]}, [1, 4])
    fitted = re.findall(r'<td>fitted.*class="origin (\w+)', result.html)
    assert len(fitted) > 1 and set(fitted) == {"derived"}
    assert "Inferred from timings: speed of a GPU" in result.html


def test_a_profile_gives_its_batch_and_all_reduce_has_no_settings_of_servers():
    result = origins(report({"model.profile": str(PROFILE), "cluster.gpu": "v100-16gb-sxm"}, [1, 2]))
    assert (result["Samples that a GPU takes at a time"], result["sync.kind"]) == ("measured", "default")
    assert "sync.colocated" not in result


def test_the_library_blames_no_option_of_the_command():
    with pytest.raises(ScenarioError) as caught:
        simdist.report("plan-lab", deadline=4)
    assert [(one.key, one.where) for one in caught.value.problems] == [("plan.deadline", "arguments")]


def test_one_size_is_the_job_s_and_several_are_the_curve_s():
    assert sizes(report(SMALL)) == (2, [1, 2, 4, 8])
    assert sizes(report(SMALL, [6])) == (6, [1, 2, 6, 12, 24])
    assert sizes(report(SMALL, [2, 4])) == (2, [2, 4])
    assert sizes(report(SMALL, [1, 4, 5])) == (4, [1, 4])
    with pytest.raises(ScenarioError, match="5 GPUs"):
        report(SMALL, [5])


def test_the_headline_is_the_decision():
    assert "does not fit" in report("lm-out-of-memory").headline
    slow = {"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 1}}
    slow |= {"cluster.nodes": 2, "cluster.network.bandwidth": "1 Gb/s"}
    alone, pair = (predict(slow | {"cluster.nodes": nodes}).samples_per_s for nodes in (1, 2))
    assert re.findall(r"\d+\.?\d*", report(slow).headline) == ["2", "1", f"{alone / pair:.3g}"]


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
    every = gathered(job, [1, 3]).study
    monkeypatch.setattr(gathering, "FEW_WORKERS", 2)
    monkeypatch.setattr(gathering, "MOST_WORKERS_IN_ALL", 7)
    result = gathered(job, [1, 3])
    fixes = result.study.explanation.fixes
    assert sum(fix.prediction.gpus for fix in fixes if fix.prediction.staleness is not None) in (6, 7)
    assert any(
        fix.prediction.staleness is None for fix in fixes
    )  # all-reduce is quick, so it is always tried
    assert not every.skipped_fixes
    assert {*result.study.skipped_fixes, *(fix.action for fix in fixes)} == {
        fix.action for fix in every.explanation.fixes
    }
    assert result.study.skipped_fixes[0] in unescape(report(job, [1, 3]).html)


def test_a_plan_describes_its_recommendation_as_it_was_predicted():
    machines = {"dear": {"price.gpu_hour": 5}, "cheap": {"training.precision": "fp16", "price.gpu_hour": 1}}
    scenario = SMALL | RUN | {"plan": {"gpus": [1, 2], "machines": machines}}
    result, page = gathered(scenario), report(scenario)
    assert result.option is result.plan.recommended
    assert (result.option.machine, result.option.gpus) == (
        "cheap",
        1,
    ) and result.option.label in page.headline
    assert result.study.explanation.prediction.step_s == result.option.prediction.step_s
    expected = {
        "Number format": "given",
        "Rent of a GPU for an hour": "given",
        "GPUs in a machine": "chosen",
        "Samples that a GPU takes at a time": "chosen",
        "training.optimizer": "default",
    }
    assert {key: origins(page)[key] for key in expected} == expected


@pytest.mark.parametrize(("speed", "is_close"), [(0.98, True), (0.3, False)])
def test_a_close_call_is_in_the_headline(speed, is_close):
    machines = {"ours": {}, "theirs": {"cluster.slow_gpus": {0: speed}}}
    result = report(SMALL | RUN | {"plan": {"gpus": [1], "layout": "written", "machines": machines}})
    assert "ours" in result.headline and ("lead" in result.headline) == is_close


def test_a_plan_says_when_its_deadline_is_at_risk_or_out_of_reach():
    planned = SMALL | RUN | {"model": "alexnet", "plan": {"gpus": [1, 2], "layout": "written"}}
    fastest = plan(planned, workers=1).fastest
    close = report(planned | {"plan.deadline": f"{1.01 * fastest.days.expected} days"})
    assert fastest.label in close.headline and "miss the deadline" in close.headline
    late = report(planned | {"plan.deadline": "1 s"})
    assert (
        fastest.label not in late.headline and "deadline" in late.headline and sizes(late)[0] == fastest.gpus
    )


def test_a_headline_to_buy_says_what_renting_the_one_run_costs():
    price = {"gpu_hour": 2, "purchase": 3000, "kwh": 0.2}
    scenario = SMALL | {"run.samples": "1M", "price": price, "plan": {"gpus": [2], "layout": "written"}}
    (rented, owned), headline = plan(scenario, workers=1).options, report(scenario).headline
    assert owned.label in headline and f"{rented.cost.expected:.3g}" in headline


def test_a_slow_network_is_to_be_mended_first_and_a_setting_serves_meanwhile():
    network = {"kind": "infiniband", "bandwidth": "200 Gb/s", "achieved": "1 Gb/s"}
    job = {"model": "gpt2", "cluster": {"gpu": "a100-80gb-sxm", "nodes": 2, "network": network}}
    page, fixes = report(job, [8, 16]), simdist.explain(job).fixes
    repair, setting = (next(fix for fix in fixes if fix.kind == kind) for kind in ("repair", "setting"))
    reasons = re.findall("<li>([^<]*)", unescape(page.html.rpartition("<body>")[2]).lower())
    assert page.headline.startswith(repair.action)
    assert repair.action.lower() in reasons[1] and setting.action.lower() in reasons[2]


def marks(scenario):
    """The origins of a report's prices, by machine."""
    prices = gathered(scenario).prices
    return {name: {one.origin for one in terms} for name, terms in prices.items()}


@pytest.mark.parametrize(
    "scenario",
    [
        "plan-lab",
        {"include": "plan-lab", "name": "Ours"},
        override("plan-lab", {"plan.budget": 500, "name": "Ours"}),
    ],
    ids=["named", "included", "overridden"],
)
def test_an_example_s_prices_are_marked_as_examples(scenario):
    assert marks(scenario) == {name: {"example"} for name in ("own box", "cloud T4", "cloud A100")}


def test_in_a_copy_of_an_example_only_the_prices_that_were_changed_are_the_user_s(tmp_path):
    copy = tmp_path / "ours.yaml"
    text = (PROFILE.parents[1] / "plan-lab.yaml").read_text()
    copy.write_text(text.replace("node_hour: 3.9", "node_hour: 22").replace("kwh: 0.2", "kwh: 0.31"))
    assert marks(copy) == {"own box": {"example", "given"}, "cloud T4": {"given"}, "cloud A100": {"example"}}
    result = origins(report(copy))
    assert (result["Price of a machine"], result["Price of electricity for a kWh"]) == ("example", "given")


def test_an_option_that_was_saved_from_an_example_keeps_the_mark(tmp_path):
    saved = plan("plan-lab", workers=1).recommended.save(tmp_path / "best.yaml")
    assert marks(saved) == {"": {"example"}}


@pytest.mark.parametrize(
    "scenario",
    [
        {"include": "plan-lab", "plan.machines": {"cloud A100": {"price.node_hour": 31}}},
        {"include": "plan-lab", "plan.machines": None, "price.node_hour": 22},
        {"include": "fine-tune"} | RUN,
        SMALL | RUN | {"plan": {"gpus": [2], "machines": {"cloud A100": {"price.node_hour": 22}}}},
    ],
)
def test_the_user_s_own_prices_are_never_called_examples(scenario):
    assert list(marks(scenario).values()) == [{"given"}]
    assert "example" not in report(scenario).html.rpartition("<body>")[2].lower()


def test_only_the_prices_that_are_charged_are_listed_and_none_is_rounded():
    price = {"node_hour": 12.345, "network_node_hour": 1, "purchase": 0, "kwh": 0.2, "currency": "EUR"}
    alone, pair = (
        {one.subject: one for one in gathered(SMALL | {"run.samples": "1B", "price": price}, [n]).prices[""]}
        for n in (2, 4)
    )
    assert alone.keys() == {"price.node_hour", "price.purchase", "price.kwh", "price.power"}
    assert pair.keys() - alone.keys() == {"price.network_node_hour"}
    assert "12.345 EUR" in alone["price.node_hour"].value and alone["price.power"].origin == "default"
    assert gathered(SMALL | {"price": price}).prices == {"": []}


def test_a_list_of_lengths_is_summed_up_and_the_cap_is_not_called_every_sample_s_length():
    training = {"seq_len": 512, "lengths": [100, 200, 600] * 50}
    job = {"model": "gpt2", "cluster": {"gpu": "t4", "gpus_per_node": 1}, "run.epochs": 3}
    page = report(job | {"training": training}, [1])
    first_screen = page.html.rpartition("<header>")[2].partition("</header>")[0]
    assert "100 to 600, 300 on average" in first_screen and "every sample" not in first_screen
    assert "150 samples, 3 epochs" in first_screen and origins(page)["Samples in the data"] == "derived"


@pytest.mark.parametrize(("rival_price", "is_doubted"), [(1.01, True), (9, False)])
def test_a_plans_lead_is_doubted_only_against_another_machine(rival_price, is_doubted):
    machines = {"ours": {"price.gpu_hour": 1}, "theirs": {"price.gpu_hour": rival_price}}
    job = {"model": "resnet50", "cluster": {"preset": "dgx-a100"}, "run.samples": "100M"}
    job |= {"training": {"global_batch": 4096, "micro_batch": 256}}
    job |= {"plan": {"gpus": [4, 8], "layout": "written", "machines": machines}}
    assert simdist.plan(job, workers=1).too_close
    assert ("theirs" in simdist.report(job, workers=1).headline) == is_doubted
