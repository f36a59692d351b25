import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from functools import cache
from pathlib import Path

import pytest

from simdist import ScenarioError, override, plan, predict
from simdist.formatting import format_size

SMALL = {
    "model": "resnet50",
    "cluster": {"preset": "aws-p3.16xlarge"},
    "training": {"global_batch": 4096, "precision": "fp16"},
    "run": {"samples": "10B"},
    "price": {"currency": "EUR"},
    "plan": {
        "layout": "written",
        "max_gpus": 32,
        "machines": {
            "V100": {"price.gpu_hour": 1},
            "A100": {"cluster.preset": "dgx-a100", "price.gpu_hour": 4},
        },
    },
}
LARGE = {
    "model": {"layers": 8, "hidden": 4096},
    "cluster": {"gpu": "v100-16gb-sxm"},
    "training": {"global_batch": 4, "seq_len": 512},
    "run": {"tokens": "1B"},
    "price": {"gpu_hour": 1},
    "plan": {"gpus": [1, 4]},
}


def planned(changes, **limits):
    return plan(override(SMALL, changes), workers=1, **limits)


def machines(**named):
    return {"plan.machines": named}


@cache
def unlimited():
    return planned({})


def where(option):
    return option and (option.machine, option.gpus)


def said(result):
    return " ".join(result.summary)


def test_the_front_is_what_nothing_beats_on_both_time_and_cost():
    options = unlimited().options
    assert [where(o) for o in options] == [(name, gpus) for name in ("V100", "A100") for gpus in (8, 16, 32)]

    def beaten(one):
        return any(
            o.days.expected < one.days.expected and o.cost.expected < one.cost.expected for o in options
        )

    assert set(unlimited().front) == {option for option in options if not beaten(option)} != set(options)
    assert where(unlimited().recommended) == ("V100", 8)


def test_each_option_is_the_prediction_of_its_own_scenario():
    option = unlimited().options[4]
    again = predict(option.prediction.to_dict()["scenario"])
    assert (again.scenario.cluster.gpu, again.gpus) == ("a100-80gb-sxm", 16)
    assert option.cost == pytest.approx([24 * days * 16 * 4 for days in again.run.days])


def test_a_deadline_that_only_the_prediction_meets_names_the_option_that_is_safe():
    tight = unlimited().options[4]
    result = planned({}, deadline=f"{tight.days.expected * 1.01} days")
    assert (where(result.recommended), where(result.cheapest_safe)) == (("A100", 16), ("A100", 32))
    assert "It misses the deadline at the slow end" in said(result)
    assert result.cheapest_safe.label in said(result)
    assert list(result.to_frame().deadline_outlook[3:]) == ["no", "likely", "safe"]
    assert "It meets the deadline" in said(planned({}, deadline=f"{tight.days.high * 1.01} days"))


def test_a_budget_alone_asks_for_the_fastest():
    result = planned({}, budget=unlimited().options[4].cost.expected * 1.001)
    assert where(result.recommended) == where(result.fastest) == ("A100", 16)
    assert result.fastest_safe.cost.high <= result.budget < result.fastest.cost.high
    assert result.fastest_safe.label in said(result)


def test_why_nothing_qualifies_and_what_would():
    cheapest, fastest = unlimited().front[0], unlimited().front[-1]
    late = planned({}, deadline=f"{fastest.days.expected / 1.9} days")
    assert late.recommended is None and "64 GPUs" in said(late)
    assert cheapest.label in planned({}, budget=1).summary[0]
    both = planned({}, deadline=f"{fastest.days.expected * 1.01} days", budget=cheapest.cost.expected * 1.01)
    assert both.recommended is None and "each limit can be met alone" in said(both)
    assert f"{math.ceil(fastest.cost.expected):,} EUR" in said(both)


@pytest.mark.parametrize("samples", ["1M", "70M", "10B", "3T"])
def test_the_limits_that_are_said_to_be_needed_hold_when_typed_back(samples):
    one = {"run.samples": samples, "plan.gpus": [8]} | machines(V100={"price.gpu_hour": 1})
    budget = re.search(r"It would take a budget of (\S+) EUR", said(planned(one, budget=0.001)))[1]
    too_soon = planned(one, deadline=timedelta(seconds=1), budget=1e12)
    deadline = re.search(r"The soonest deadline that holds is (.+?), for", said(too_soon))[1]
    result = planned(one, deadline=deadline, budget=budget.replace(",", ""))
    assert result.budget < 1.01 * result.recommended.cost.expected
    assert result.deadline_days < 1.01 * result.recommended.days.expected


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"training": {"global_batch": 512, "micro_batch": 64}},
            "on 16, 32 GPUs: 512 .* plan.batch: growing",
        ),
        (
            {"training": {"global_batch": 512, "micro_batch": 64}, "plan.layout": "best"},
            "keeping training.micro_batch: 64. A larger training.global_batch",
        ),
        ({"plan.gpus": [8, 64]}, "V100 on 64 GPUs: plan.max_gpus is 32"),
    ],
)
def test_sizes_that_were_skipped_come_first_when_nothing_is_in_time(changes, words):
    result = planned(changes | machines(V100={"price.gpu_hour": 1}), deadline="1 h")
    assert result.summary[0] == "Nothing finishes in 1 h, but larger sizes were skipped."
    assert re.search(words, result.summary[1])


def test_a_key_that_no_machine_keeps_is_warned_of():
    (warning,) = planned({"price.gpu_hour": 9, "plan.gpus": [8]}).warnings
    assert "price.gpu_hour" in warning


def test_a_larger_size_for_little_more_money_is_offered_and_is_no_rival():
    flat = {"cluster.preset": "dgx-a100", "price.gpu_hour": 1}
    result = planned({"plan.gpus": [8, 16], "training.global_batch": 16384} | machines(A100=flat))
    assert "more money, see A100 (16 GPUs" in said(result) and "Too close" not in said(result)


def test_a_layout_with_little_memory_to_spare_is_priced_with_room_and_safe_only_so():
    def on(memory_gib, **changes):
        gpu = {"memory_gib": memory_gib, "mem_bw_gbs": 1500, "fp32_tflops": 19, "fp16_tflops": 300}
        job = {"model": "resnet50", "cluster": {"gpu": gpu}, "training.micro_batch": 128, "price.gpu_hour": 1}
        return plan(job | {"run.samples": "1B", "plan": {"gpus": [1], **changes}}, workers=1)

    free = on(80).recommended
    full_gib, deadline = free.prediction.memory_needed_bytes / 2**30 / 0.95, f"{free.days.high * 1.01} days"
    tight = on(full_gib, deadline=deadline)
    (row,), roomy = tight.to_rows(), tight.recommended.with_room
    assert "full recomputation" in roomy.layout and roomy.cost.expected > 1.2 * free.cost.expected
    assert (row["little_spare_memory"], row["roomy_cost"]) == (True, roomy.cost.expected)
    assert (row["deadline_outlook"], tight.cheapest_safe) == ("likely", None)
    assert format_size(0.05 * full_gib * 2**30, binary=True) in said(tight)
    assert f" {roomy.cost.expected:,.0f} (" in said(tight)
    assert on(full_gib, deadline="1 year").to_rows()[0]["deadline_outlook"] == "safe"
    assert on(full_gib, deadline="1 year", layout="written").to_rows()[0]["deadline_outlook"] == "likely"


def test_a_recommendation_that_rests_on_context_parallelism_says_so():
    long = {
        "model": {"layers": 1, "hidden": 1024, "heads": 1},
        "training": {"global_batch": 1, "seq_len": 8192},
    }
    result = plan(LARGE | long | {"cluster": {"gpu": "a100-80gb-sxm"}, "plan": {"gpus": [2]}}, workers=1)
    assert "context parallelism" in said(result) and "Without that, it takes" in said(result)


def test_more_gpus_are_not_advised_where_they_are_slower():
    thin = {"cluster.network.bandwidth": "1 Gb/s"} | machines(V100={"price.gpu_hour": 1})
    result = planned(thin | {"model": "alexnet"}, deadline="1 min")
    assert "More GPUs of that kind are no faster" in said(result)


@pytest.mark.parametrize(("dearer", "close"), [(1.05, True), (1.6, False)])
def test_another_gpu_is_too_close_to_call_within_the_error(dearer, close):
    slow, fast = unlimited().options[0], unlimited().options[3]
    rival = {"cluster.preset": "dgx-a100", "price.gpu_hour": dearer * slow.days.expected / fast.days.expected}
    result = planned({"plan.gpus": [8]} | machines(V100={"price.gpu_hour": 1}, A100=rival))
    assert [where(option) for option in result.too_close] == [("A100", 8)] * close
    assert ("Too close to call on cost: A100 (8 GPUs, rented), 5% dearer" in said(result)) == close


def test_one_cluster_at_two_prices_is_never_too_close():
    assert not planned(
        {"plan.gpus": [8]} | machines(a={"price.gpu_hour": 1}, b={"price.gpu_hour": 1.01})
    ).too_close


def test_a_network_pays_its_surcharge_only_between_nodes():
    networks = {"own": {}, "IB": {"cluster.network": "infiniband", "price.network_node_hour": 2}}
    result = planned({"plan.gpus": [8, 16], "plan.networks": networks} | machines(V100={"price.gpu_hour": 1}))
    found = [(option.network, option.gpus, option.run.rent_per_hour) for option in result.options]
    assert found == [(None, 8, 8), ("own", 16, 16), ("IB", 16, 20)]
    assert result.fastest.network == "IB"


def test_prices_of_owning_and_of_renting_go_to_the_machines_that_they_fit():
    offers = machines(cloud={"price.gpu_hour": 1}, box={"price.purchase": "50k"})
    shared = {"price.kwh": 0.2, "plan.gpus": [16]} | offers
    both = planned(
        shared | {"plan.networks": {"IB": {"price": {"network_node_hour": 2, "network_purchase": 500}}}}
    )
    cloud, box = both.options
    assert (cloud.run.rent_per_hour, box.purchase, both.warnings) == (20, 101_000, ())
    assert box.run.ownership.electricity_per_hour == pytest.approx(2 * 1.8 * 8 * 0.3 * 0.2)
    (warning,) = planned(shared | {"plan.networks": {"IB": {"price.network_node_hour": 2}}}).warnings
    assert all(name in warning for name in ("IB", "price.network_purchase", "box"))


def test_other_hardware_inherits_neither_the_gpu_nor_the_links_nor_the_price():
    written = {"cluster.gpu": "t4", "cluster.interconnect": "pcie3", "price.gpu_hour": 1, "plan.gpus": [8]}
    result = planned(written | machines(old={}, new={"cluster.preset": "dgx-a100", "price.node_hour": 30}))
    found = [(o.prediction.scenario.cluster.gpu, o.run.rent_per_hour) for o in result.options]
    assert found == [("t4", 8), ("a100-80gb-sxm", 30)]
    assert any("new" in warning and "cluster.interconnect.kind" in warning for warning in result.warnings)


def test_the_batch_is_held_unless_it_is_asked_to_grow():
    unsaid = {"training.global_batch": None, "cluster.nodes": 2} | machines(V100={"price.gpu_hour": 1})
    held, grown = planned(unsaid), planned(unsaid | {"plan.batch": "growing"})
    batch = predict(override(SMALL, unsaid)).scenario.training.global_batch
    assert [option.run.global_batch for option in held.options] == [batch] * 3
    assert "training.global_batch" in held.assumed and not held.warnings
    assert [option.run.global_batch for option in grown.options] == [batch // 2, batch, 2 * batch]
    assert "training.global_batch" in grown.warnings[0]


def test_baselines_are_fitted_to_the_scenario_as_written():
    usual = predict(SMALL).samples_per_s
    result = plan(SMALL | {"baselines": [{"samples_per_s": 0.8 * usual}], "plan.gpus": [8]}, workers=1)
    timed, other = (option.prediction for option in result.options)
    assert timed.samples_per_s == pytest.approx(0.8 * usual, rel=0.04)
    assert other.step_s == unlimited().options[3].prediction.step_s
    assert any(warning.startswith("(A100)") and "lapses" in warning for warning in result.warnings)
    assert predict(timed.to_dict()["scenario"]).step_s == pytest.approx(timed.step_s)


def test_only_what_fits_is_an_option_and_a_search_finds_a_layout_that_does():
    written, searched = plan(override(LARGE, {"plan.layout": "written"}), workers=1), plan(LARGE, workers=1)
    assert not written.options and "memory" in written.summary[0]
    assert [(one["gpus"], "memory" in one["skipped"]) for one in searched.to_dict()["skipped"]] == [(1, True)]
    assert searched.recommended.gpus == 4 and searched.recommended.prediction.fits


def test_a_size_that_fails_too_often_to_end_is_skipped_for_that():
    frail = {
        "run.failures_per_gpu_year": 1e5,
        "run.restart_time": "1 day",
        "plan.gpus": [1],
        "model.layers": 1,
    }
    assert "would never end" in plan(override(LARGE, frail), workers=1).rejected[0].reason


def test_a_layout_key_that_a_machine_sets_is_kept_in_the_search():
    result = plan(
        override(LARGE, {"plan.gpus": [4]} | machines(box={"training.recompute": "full"})), workers=1
    )
    assert result.recommended.prediction.scenario.training.recompute == "full"


def test_the_lab_should_buy_only_if_the_box_has_work():
    busy = plan("plan-lab", workers=1)
    assert (busy.recommended.machine, busy.recommended.purchase) == ("own box", 14_000)
    assert "14,000 USD" in busy.summary[0] and "pays after" in said(busy)
    assert plan("plan-lab", budget=500, workers=1).recommended.tenure == "rented"
    offers = override("plan-lab", {}).plan.machines
    idle = offers | {"own box": offers["own box"] | {"price.utilisation": 0.05}}
    assert where(plan(override("plan-lab", {"plan.machines": idle}), workers=1).recommended) == (
        "cloud A100",
        8,
    )


def test_buying_is_held_against_the_cheapest_rental_and_the_use_that_it_gets():
    offers = machines(box={"price.purchase": "80k"}, cloud={"price.gpu_hour": 1, "plan.gpus": [8, 32]})
    result = planned({"plan.gpus": [8], "price.utilisation": 0.1} | offers, budget="1M")
    assert where(result.recommended) == ("cloud", 32)
    assert "cheapest rental, cloud (8 GPUs" in said(result) and "such runs" not in said(result)
    assert re.search("never .*10%.*28.5%.*10,000 hours", said(result))


def buy_or_rent(purchase="80k", **limits):
    """The box draws 2 kW, so its electricity is 1 EUR an hour."""
    box = {"price": {"purchase": purchase, "power": "2 kW", "kwh": 0.5}}
    return planned({"plan.gpus": [8]} | machines(box=box, cloud={"price.gpu_hour": 1}), **limits)


@pytest.mark.parametrize("deadline", [None, "1 year"])
def test_a_budget_has_to_cover_the_purchase_and_the_electricity(deadline):
    box, cloud = buy_or_rent().options
    assert box.outlay == pytest.approx([80_000 + hours for hours in box.run.hours])
    assert box.cost.expected < cloud.cost.expected == cloud.outlay.expected
    short = buy_or_rent(deadline=deadline, budget=80_000 + box.run.hours.low - 1)
    picks = short.recommended, short.cheapest, short.fastest, short.cheapest_safe, short.fastest_safe
    assert {pick.machine for pick in picks} == {"cloud"}
    assert [row["budget_outlook"] for row in short.to_rows()] == ["no", "safe"]
    assert f"{box.outlay.expected:,.0f} EUR" in said(short)
    enough = buy_or_rent(deadline=deadline, budget=box.outlay.expected + 1)
    assert enough.recommended.machine == "box" and enough.budget_outlook(enough.recommended) == "likely"
    assert re.search(f"breaks .*{box.outlay.high:,.0f} EUR", said(enough))


def test_the_budget_that_is_needed_is_the_least_that_has_to_be_spent():
    cloud = buy_or_rent().options[1]
    assert f"a budget of {math.ceil(cloud.cost.expected):,} EUR, for cloud" in said(buy_or_rent(budget=1))
    only_box = planned({"plan.gpus": [8]} | machines(box={"price.purchase": "80k"}), budget="20k")
    assert only_box.recommended is None and "It would take a budget of 80,000 EUR" in said(only_box)


def test_a_recommended_purchase_comes_with_the_cheapest_rental_that_qualifies():
    result = buy_or_rent()
    box, cloud = result.options
    assert (result.recommended, result.front, result.notable) == (box, [box], {box, cloud})
    assert cloud.label in said(result)
    assert "No rental qualifies." in said(buy_or_rent(100, budget=cloud.cost.expected / 2))


def test_a_small_difference_in_cost_is_never_given_without_the_purchase():
    box = {"cluster.preset": "dgx-a100", "price.purchase": "100k"}
    rival = {"cluster.preset": "dgx-h100", "price.purchase": "100k", "plan.gpus": [8]}
    job = {"plan.gpus": [8, 16], "training.global_batch": 16384}
    slow, _, fast = planned(job | machines(A100=box, H100=rival)).options
    rival["price.purchase"] = price = round(105_000 * slow.days.expected / fast.days.expected)
    words = said(planned(job | machines(A100=box, H100=rival)))
    assert re.search(r"For 200,000 EUR up front and [\d.]+% more a run, see A100 \(16 GPUs", words)
    assert re.search(rf"5% dearer and taking [^,]+, with {price:,} EUR up front", words)


def test_hardware_that_is_already_owned_costs_its_electricity():
    result = buy_or_rent(0, budget="20k")
    box = result.recommended
    assert (box.machine, box.purchase) == ("box", 0)
    assert box.cost == box.outlay == pytest.approx(box.run.hours)
    assert "electricity" in said(result) and "up front" not in said(result)
    assert "cloud" in said(result) and "pays" not in said(result)


def test_a_machine_with_both_prices_is_two_options():
    both = planned({"plan.gpus": [8]} | machines(V100={"price": {"gpu_hour": 1, "purchase": "80k"}}))
    assert [option.tenure for option in both.options] == ["rented", "owned"]
    assert "after 10,000 hours" in said(both)


def test_the_result_does_not_depend_on_where_it_is_computed():
    with ThreadPoolExecutor(2) as executor:
        results = [unlimited(), plan(SMALL, workers=2), plan(SMALL, scheduler=executor)]
    assert len({json.dumps(result.to_dict(), allow_nan=False) for result in results}) == 1


def test_dask_changes_nothing(dask_address):
    assert plan(SMALL, scheduler=dask_address).to_dict() == unlimited().to_dict()


def test_a_limit_that_is_just_met_holds():
    option = unlimited().options[0]
    just = replace(unlimited(), deadline_days=option.days.expected, budget=option.cost.expected)
    assert just.recommended is option


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"run": None}, "run"),
        (machines(a={"price.gpu_hour": 1}, b={"price": {"gpu_hour": 1, "currency": "USD"}}), "plan.machines"),
        ({"price.gpu_hour": 1} | machines(a={"cluster.gpu": "t4"}), "plan.machines.a"),
        (machines(a={"cluster.gpu": "t5"}), "plan.machines.a.cluster.gpu"),
        (machines(a={"price.gpu_hour": -1}), "plan.machines.a.price.gpu_hour"),
        (machines(a={"cluster.nodes": 2}), "plan.machines.a.cluster.nodes"),
        (machines(a={"plan.budget": 2}), "plan.machines.a.plan.budget"),
        (machines(a={"price.gpu_hour": 1, "parallel.context": 2}), "plan.machines.a.parallel.context"),
        ({"plan.networks": {"a": {"price.gpu_hour": 2}}}, "plan.networks.a.price.gpu_hour"),
        (machines(a={"price.purchase": 0}), "plan.machines.a.price.purchase"),
        (machines(a={"price": {"purchase": 0, "kwh": 1, "power": "0 W"}}), "plan.machines.a.price.power"),
        ({"plan.gpus": [64]}, "plan.max_gpus"),
        ({"plan.deadline": 30}, "plan.deadline"),
    ],
)
def test_a_refusal_names_the_key(changes, key):
    with pytest.raises(ScenarioError) as caught:
        planned(changes)
    assert caught.value.problems[0].key == key


def test_a_machine_known_by_its_calibration_is_not_the_files_gpu():
    own = {
        "cluster.calibration": Path(__file__).parents[1] / "stored/v1/calibration.json",
        "price.gpu_hour": 1,
    }
    job = {"model": {"mlp": [64, 64]}, "cluster": "dgx-a100", "run.samples": "1M", "training.global_batch": 8}
    (option,) = plan(
        job | machines(mine=own) | {"plan.gpus": [1], "plan.layout": "written"}, workers=1
    ).options
    assert option.scenario.cluster.preset is None and option.prediction.mfu is None  # a CPU has no peak


def test_a_plan_keeps_the_layout_keys_that_it_is_told_to():
    def tensor(**keys):
        return plan(
            LARGE | {"parallel.tensor": 2} | keys, workers=1
        ).recommended.prediction.scenario.parallel.tensor

    assert tensor(**{"plan.keep": "tensor"}) == 2 != tensor()
    with pytest.raises(ScenarioError, match=r"plan\.keep: .*did you mean parallel\.tensor"):
        tensor(**{"plan.keep": ["parallel.tenser"]})
