import json

import pytest

from simdist import ScenarioError, override, predict, scaling_curve
from simdist.formatting import format_span
from simdist.units import parse_power, parse_span

JOB = {
    "model": "gpt2",
    "cluster": {"preset": "dgx-a100", "nodes": 2},
    "training": {"global_batch": 128, "seq_len": 1000},
    "run": {"tokens": "128B"},
}
SMOOTH = {"run.failures_per_gpu_year": 0, "run.checkpoint_time": "0 s"}
OWNED = {"price": {"purchase": "100k", "lifetime": "10000 h", "power": "5 kW", "kwh": 0.2}}


def predicted(*changes):
    return predict(override(JOB, {key: value for change in changes for key, value in change.items()}))


def test_an_undisturbed_run_is_its_steps_end_to_end():
    result = predicted(SMOOTH, {"price.gpu_hour": 2})
    hours = [1e6 * step_s / 3600 for step_s in (result.step_s, result.step_s_low, result.step_s_high)]
    assert (result.run.steps, result.run.goodput) == (1_000_000, 1)
    assert result.run.days == pytest.approx([h / 24 for h in hours])
    assert result.run.gpu_hours == pytest.approx([16 * h for h in hours])
    assert result.run.rented == pytest.approx([32 * h for h in hours])
    assert result.run.owned is result.run.break_even is None


@pytest.mark.parametrize(
    ("length", "steps"),
    [({"samples": "1.28M"}, 10_000), ({"samples": 129}, 2), ({"epochs": 2.5, "dataset_samples": 1280}, 25)],
)
def test_the_length_in_samples_or_epochs(length, steps):
    assert predict(JOB | {"run": length}).run.steps == steps


def test_owning_and_its_break_even():
    run = predicted(OWNED, {"price.utilisation": 0.5, "price.node_hour": 26}).run
    assert run.owned.expected == pytest.approx(run.hours.expected * 2 * (100_000 / 5000 + 1))
    assert (run.break_even.hours, run.break_even.share_of_lifetime) == pytest.approx((4000, 0.4))
    at_that_use = predicted(OWNED, {"price.utilisation": 0.4, "price.node_hour": 26}).run
    assert at_that_use.owned == pytest.approx(at_that_use.rented)
    assert run.break_even.is_reached
    idle = str(predicted(OWNED, {"price.utilisation": 0.3, "price.node_hour": 26}))
    assert "never pays at your 30% use: it needs 40%" in idle
    assert predicted(OWNED, {"price.node_hour": 0.9}).run.break_even is None


@pytest.mark.parametrize(
    ("changes", "per_hour"),
    [
        ({}, 20),
        ({"sync": {"kind": "ps", "servers": 3}}, 20),
        ({"sync": {"kind": "ps", "servers": 3, "colocated": False}}, 50),
        ({"sync": {"kind": "ps", "servers": 3, "colocated": False}, "price.server_share": 0.1}, 23),
        ({"price.network_node_hour": 1}, 22),
        ({"price.network_node_hour": 1, "cluster.nodes": 1, "cluster.gpus_per_node": 2}, 10),
    ],
)
def test_what_is_billed(changes, per_hour):
    assert predicted({"price.node_hour": 10}, changes).run.rent_per_hour == pytest.approx(per_hour)


@pytest.mark.parametrize(
    ("changes", "is_said"),
    [
        ({"price.node_hour": 10, "cluster.gpus_per_node": 2}, True),
        ({"price.purchase": 1000, "cluster.gpus_per_node": 2}, True),
        ({"price.gpu_hour": 2, "cluster.gpus_per_node": 2}, False),
        ({"price.node_hour": 10}, False),
        ({"price.node_hour": 10, "cluster": {"preset": None, "gpu": "t4", "gpus_per_node": 2}}, True),
        ({"price.purchase": 1000, "cluster": {"preset": None, "gpu": "t4", "gpus_per_node": 2}}, False),
    ],
)
def test_paying_for_idle_gpus_is_said(changes, is_said):
    result = predicted({"cluster.nodes": 1}, changes)
    assert any("pays for the whole machine" in warning for warning in result.warnings) == is_said


def test_a_short_run_gives_the_chance_of_a_failure():
    shown = str(predicted({"run.checkpoint_time": "0.001 s", "run.tokens": "1B"}))
    assert "over 99.9%, with a chance of under 1% that it fails" in shown


def test_a_checkpoint_holds_the_trained_weights_and_their_optimizer_state():
    whole = predicted({"run.storage_rate": "1 GB/s"})
    assert whole.run.checkpoint_s == pytest.approx(whole.parameters * 12 / 1e9)
    adapters = predicted({"run.storage_rate": "1 GB/s", "training.lora_rank": 8})
    assert 0 < adapters.run.checkpoint_s < 0.02 * whole.run.checkpoint_s


def test_a_chosen_interval_is_used_and_the_best_is_given_beside_it():
    frail = {"run.failures_per_gpu_year": 50, "run.checkpoint_time": "20 s"}
    best, chosen = predicted(frail).run, predicted(frail, {"run.checkpoint_interval": "6 h"}).run
    assert chosen.checkpoint_interval_s == pytest.approx(6 * 3600, rel=1e-3)
    assert (chosen.best_interval_s, chosen.best_goodput) == (best.checkpoint_interval_s, best.goodput)
    assert chosen.goodput < 0.8 < best.goodput
    assert chosen.goodput + sum(chosen.lost.values()) == pytest.approx(1)
    assert chosen.warnings and not best.warnings


@pytest.mark.parametrize("settings", [{}, {"run.checkpoint_time": "15 s", "run.restart_time": "5 min"}])
def test_llama_3_keeps_over_nine_tenths_of_its_time(settings):
    run = predict(override("llama3-405b", {"run.tokens": "15T"} | settings)).run
    assert 0.9 < run.goodput < 0.95
    assert run.failures / run.days.expected * 54 == pytest.approx(419)


def test_every_default_is_listed_and_the_resolved_scenario_repeats_the_result():
    result = predicted(
        {"price": {"purchase": "100k", "kwh": 0.2}, "sync": {"kind": "ps", "colocated": False}}
    )
    assert {key for key in result.assumed if key.startswith(("run.", "price."))} == {
        *("run.failures_per_gpu_year", "run.restart_time", "run.storage_rate", "run.checkpoint_interval"),
        *("price.lifetime", "price.utilisation", "price.power", "price.server_share"),
    }
    assert predict(json.loads(json.dumps(result.to_dict()))["scenario"]).run == result.run


def test_a_run_and_a_price_are_no_part_of_a_baseline():
    timed = {"baselines": [{"step_s": 0.2, "set": {"model.name": "resnet50", "training.seq_len": None}}]}
    assert predicted(timed).run.steps == 1_000_000


def test_a_curve_says_when_its_batch_grows():
    fixed, growing = (scaling_curve(job, [8, 16]) for job in (JOB, JOB | {"training": {"micro_batch": 8}}))
    assert fixed.days[0] > fixed.days[1] and not fixed.warnings.str.contains("batch").any()
    assert growing.warnings.str.contains("grows from 64 to 128").all()


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"run.samples": 5}, "run.samples"),
        ({"run.tokens": None, "run.restart_time": "1 h"}, "run"),
        ({"run.tokens": None, "run.epochs": 3}, "run.epochs"),
        ({"model": "alexnet", "training.seq_len": None}, "run.tokens"),
        ({"price": {"gpu_hour": 1, "node_hour": 8}}, "price.node_hour"),
        ({"price.purchase": "30.000"}, "price.purchase"),
        ({"run.restart_time": 10}, "run.restart_time"),
        ({"run.restart_time": "200 years"}, "run.restart_time"),
        ({"run.restart_time": "10 m"}, "run.restart_time"),
        ({"run.failures_per_gpu_year": 1e6, "run.restart_time": "1 year"}, "run"),
    ],
)
def test_refusals(changes, key):
    with pytest.raises(ScenarioError) as refusal:
        predicted(changes)
    assert [problem.key for problem in refusal.value.problems] == [key]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"run": None, "price.gpu_hour": 1}, "price has no effect without a run"),
        ({"price": {"gpu_hour": 1, "kwh": 0.1}}, "price.kwh has no effect"),
        ({"price.purchase": 1000}, "Electricity is left out"),
        ({"price": {"purchase": 1000, "lifetime": "1 h"}}, "outlasts"),
    ],
)
def test_warnings(changes, said):
    assert any(said in warning for warning in predicted(changes).warnings)


def test_spans_and_powers():
    spans = ["30 days", "30d", "720 Hours", "2 weeks", "12 months", "1 year"]
    assert [parse_span(span) / 86_400 for span in spans] == [30, 30, 30, 14, 365.25, 365.25]
    assert [format_span(seconds) for seconds in (45, 5400, 86_400)] == ["45 s", "1.5 h", "1 day"]
    assert parse_power("10.2 kW") == parse_power("10200w") == 10_200
