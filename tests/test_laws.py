"""Laws that hold on any scenario. `SIMDIST_LAW_EXAMPLES=1000` tries each on more than CI does."""

import os

import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from simdist import ScenarioError, explain, override, plan, predict
from simdist.hardware.gpus import gpu_names
from simdist.hardware.presets import PRESETS
from simdist.job.resolve import resolve
from simdist.scenario.keys import as_written, differences, value_at
from simdist.scenario.loading import load
from simdist.scenario.settings import Settings
from simdist.studies.report.report import gather
from tests.support.layouts import random_scenario

SCHEDULING_TOLERANCE = 0.05  # as docs/scenarios.md states it
EXAMPLES = int(os.environ.get("SIMDIST_LAW_EXAMPLES", "120"))
NETWORK_KINDS = ["ethernet", "infiniband", "roce", "efa"]
FASTER = st.sampled_from([1.02, 1.13, 1.5, 2.0, 4.0])


def law(share=1.0):
    return settings(
        max_examples=max(round(EXAMPLES * share), 1),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # a scenario is drawn from a seed, which does not shrink
        suppress_health_check=list(HealthCheck),
    )


def some_of(**keys):
    return st.fixed_dictionaries({}, optional={key: st.sampled_from(values) for key, values in keys.items()})


@st.composite
def datasheets(draw):
    fp32 = draw(st.sampled_from([4, 12, 20, 45, 80]))
    sheet = {"memory_gib": draw(st.sampled_from([2, 4, 16, 80])), "fp32_tflops": fp32}
    sheet["mem_bw_gbs"] = draw(st.sampled_from([250, 900, 2000, 5000]))
    if tensor := draw(st.sampled_from([0, 2, 2.8, 7.5, 16])):
        units = {"tf32_tflops": [fp32 * tensor / 2], "fp8_tflops": [fp32 * tensor * 2]}
        sheet |= {"fp16_tflops": fp32 * tensor} | draw(some_of(**units))
    return sheet | draw(some_of(nvlink_gbs_per_direction=[50, 300], tdp_w=[70, 400], pcie_gen=[3, 4]))


NETWORKS = some_of(kind=NETWORK_KINDS, bandwidth=["1 Gb/s", "25 Gb/s", "100 Gb/s"], nics=[1, 2])
CUSTOM = st.fixed_dictionaries({"gpu": datasheets(), "network": NETWORKS})
MACHINES = st.one_of(
    st.none(),  # the layout's own, with every link spelled out
    st.fixed_dictionaries({"gpu": st.sampled_from(gpu_names()), "network": NETWORKS}),
    st.fixed_dictionaries({"preset": st.sampled_from(sorted(PRESETS))}),
    CUSTOM,
)


@st.composite
def scenarios(draw, machines=MACHINES, *, synchronous=False):
    """As dotted keys: the random layouts, also on other machines and models, and with more left open."""
    scenario = random_scenario(draw(st.integers(0, 10**6)))
    assume(not synchronous or "mode" not in scenario["sync"])
    if machine := draw(machines):
        scenario["cluster"] = {key: scenario["cluster"][key] for key in ("nodes", "gpus_per_node")} | machine
    if model := draw(st.sampled_from([None, None, None, "alexnet", "resnet50"])):
        scenario |= {"model": model, "parallel": draw(some_of(pipeline=[2])), "training": {"micro_batch": 32}}
        scenario["sync"].pop("shard_group", None)
    scenario["training"] |= draw(some_of(precision=["fp32", "fp16", "fp8"]))
    scenario["input"] |= draw(some_of(samples_per_s=[50.0, 2000.0]))
    keys = {key: value for key, value in Settings(scenario).values.items() if value is not None}
    assume(is_valid(keys))
    return keys


def is_valid(scenario, changes=None):
    try:
        resolve(override(scenario, changes or {}))
    except ScenarioError:
        return False
    return True


def assert_no_slower(before, after):
    assert predict(after).step_s <= predict(before).step_s * (1 + SCHEDULING_TOLERANCE)


def scaled(scenario, key, times):
    """The change that multiplies a key, whether that was given or assumed."""
    value = value_at(resolve(load(scenario)).scenario, key)
    assume(value)
    return {key: as_written(key, value * times)}


@law()
@given(scenarios(CUSTOM, synchronous=True), st.data(), FASTER)
def test_a_faster_gpu_is_no_slower(scenario, data, times):
    figures = [key for key in scenario if key.endswith(("_tflops", "_gbs", "_per_direction", "tdp_w"))]
    changes = scaled(scenario, data.draw(st.sampled_from(figures)), times)
    assert override(scenario, changes) == load(scenario | changes)  # asked, or written so
    assert_no_slower(scenario, scenario | changes)


@law()
@given(scenarios(synchronous=True), FASTER)
def test_a_faster_network_is_no_slower(scenario, times):
    assume(scenario["cluster.nodes"] > 1)
    assert_no_slower(scenario, override(scenario, scaled(scenario, "cluster.network.bandwidth", times)))


@law()
@given(
    scenarios(synchronous=True), st.sampled_from(["network.achieved", "interconnect.bandwidth"]), st.data()
)
def test_a_link_that_was_measured_to_be_faster_is_no_slower(scenario, link, data):
    key, gigabits = f"cluster.{link}", data.draw(st.sampled_from([0.5, 20, 80]))
    slow, fast = ({key: f"{gigabits * times} Gb/s"} for times in (1, data.draw(FASTER)))
    assume(is_valid(scenario | slow) and is_valid(scenario | slow, fast))
    assert_no_slower(scenario | slow, override(scenario | slow, fast))


@law(1 / 2)
@given(scenarios(synchronous=True), st.sampled_from([20.0, 500.0, 5000.0]), FASTER)
def test_a_faster_loader_is_no_slower(scenario, rate, times):
    assert_no_slower(*(scenario | {"input.samples_per_s": one} for one in (rate, rate * times)))


@law(1 / 2)
@given(scenarios(synchronous=True), st.data())
def test_a_faster_host_is_no_slower(scenario, data):
    """A host is slower if it launches for more GPUs, or reaches each over fewer lanes."""
    hosts = {
        "software.launcher": ["per-job", "per-node", "per-gpu"],
        "cluster.interconnect.lanes": [4, 8, 16],
    }
    key, step = data.draw(st.sampled_from(sorted(hosts))), data.draw(st.sampled_from([0, 1]))
    assert_no_slower(*(scenario | {key: value} for value in hosts[key][step : step + 2]))


@law(1 / 2)
@given(scenarios(CUSTOM), FASTER)
def test_more_memory_never_stops_a_job_from_fitting(scenario, times):
    before = predict(scenario)
    after = predict(scenario | scaled(scenario, "cluster.gpu.memory_gib", times))
    assert after.fits or not before.fits
    assert (after.memory_bytes, after.step_s) == (before.memory_bytes, before.step_s)


WHAT_IFS = st.one_of(
    st.fixed_dictionaries({key: st.sampled_from(values)})
    for key, values in {
        "cluster.gpu": gpu_names(),
        "cluster.preset": sorted(PRESETS),
        "cluster.gpu.fp8_tflops": [500],
        "cluster.gpu.nvlink_gbs_per_direction": [100, None],
        "cluster.interconnect.kind": ["pcie3", "nvswitch"],
        "cluster.interconnect.bandwidth": ["10 GB/s"],
        "cluster.network.kind": NETWORK_KINDS,
        "cluster.network.bandwidth": ["10 Gb/s", "800 Gb/s", None],
        "cluster.network.achieved": ["1 Gb/s", "90 Gb/s"],
        "software.framework": ["megatron", "tensorflow1"],
        "software.year": [2019, 2022],
        "training.precision": ["fp32", "bf16"],
        "parallel.tensor": [1, 2],
        "parallel.pipeline": [1, 2],
        "sync.sharding": ["none", "zero2", "zero3"],
        "sync.kind": ["allreduce", "ps"],
    }.items()
)


@law(4)
@given(scenarios(), WHAT_IFS)
def test_a_what_if_changes_no_other_value_in_silence(scenario, changes):
    assume(is_valid(scenario, changes))
    before, after = (resolve(override(scenario, one)) for one in ({}, changes))
    said, (changed,) = " ".join(after.notes.warnings), changes
    for key, old, new in differences(before.scenario, after.scenario):
        is_idle = key.startswith("cluster.network") and not after.job.cluster.has_network
        if key != changed and None not in (old, new) and not is_idle:
            assert changed in said and f"{key} from" in said


@law()
@given(scenarios(), WHAT_IFS)
def test_the_breakdown_sums_to_the_step_and_the_resolved_scenario_gives_it_again(scenario, changes):
    first = predict(override(scenario, changes if is_valid(scenario, changes) else {})).to_dict()
    assert sum(first["breakdown_s"].values()) == pytest.approx(first["step_s"])
    assert min(first["breakdown_s"].values()) >= 0
    remarks = {key: first[key] for key in ("assumed", "warnings")}  # they speak of what was left open
    assert predict(first["scenario"]).to_dict() | remarks == first


@law(1 / 6)
@given(scenarios(synchronous=True))
def test_the_four_commands_agree_on_the_step_and_the_limit(scenario):
    expected = predict(scenario)
    assume(expected.fits)  # or a plan would skip it
    asked = {"run.samples": "1M", "price.gpu_hour": 1, "plan": {"layout": "written", "gpus": [expected.gpus]}}
    explanations = (
        explain(scenario),
        gather(load(scenario), expected.gpus, workers=1).study.explanation,
    )
    for found in (*explanations, plan(scenario | asked, workers=1).options[0]):
        assert found.prediction.step_s == pytest.approx(expected.step_s)
        assert found.prediction.bottleneck == expected.bottleneck
    limit = "compute" if expected.bottleneck == "none" else expected.bottleneck
    assert [found.limit.cause for found in explanations] == [limit, limit]
