"""`3.350` is a fraction only where the thousands make no sense, and what simdist writes is read back."""

import json
import shlex
from datetime import timedelta
from functools import reduce

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import simdist
from simdist.cli.arguments import read_counts, read_overrides
from simdist.importing.merging import Entry, Merged
from simdist.importing.saving import scenario_text
from simdist.models.profile import read_profile
from simdist.prediction.arguments import limits
from simdist.scenario.keys import VALUE_TYPES
from simdist.scenario.loading import baseline_run, job_as_yaml, load, to_mapping
from simdist.scenario.settings import Settings
from simdist.scenario.values import SENSIBLE
from simdist.studies.validate.runs import read_runs
from simdist.views.explanation import as_options

SHEET = {"cluster.gpu.memory_gib": 80, "cluster.gpu.mem_bw_gbs": 3000, "cluster.gpu.fp32_tflops": 60}
JOB = {"model.name": "gpt2"} | SHEET
FLOAT_KEYS = [key for key, kind in VALUE_TYPES.items() if kind is float]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("readings") / "file"

    def saved(text):
        path.write_text(text, encoding="utf-8")
        return path

    return saved


def yaml_of(keys):
    return "".join(f"{key}: {value}\n" for key, value in keys.items())


def routes(saved, key, text):
    """Each way in which a user gives a key, as a function that loads the scenario."""
    yield lambda: load(saved(yaml_of(JOB | {key: text})))
    yield lambda: load(JOB | {key: text})
    yield lambda: load(JOB, read_overrides([f"{key}={text}"]))
    yield lambda: load(JOB, read_overrides(["{}={{{}: {}}}".format(*key.rsplit(".", 1), text)]))
    yield lambda: baseline_run(
        load(saved(f"{yaml_of(JOB)}baselines: [{{step_s: 1, set: {{{key}: {text}}}}}]")), 0
    )


@pytest.mark.parametrize(
    ("key", "text", "whole", "fraction"),
    [
        ("cluster.network.bandwidth", "10.000 Mbit/s", "10000 Mbit/s", "10 Mbit/s"),
        ("cluster.network.achieved", "3.200 Gb/s", "3200 Gb/s", "3.2 Gb/s"),
        ("cluster.network.latency", "1.500 us", "1500 us", "1.5 us"),
        ("cluster.interconnect.bandwidth", "1.800 GB/s", "1800 GB/s", "1.8 GB/s"),
        ("cluster.gpu.mem_bw_gbs", "3.350", "3350", "3.35"),
        ("cluster.gpu.mem_bw_gbs", "2.039", "2039", "2.0390"),
        ("cluster.gpu.fp16_tflops", "1.979", "1979", "1.9790"),
        ("run.tokens", "1.400B", "1400B", "1.4B"),
        ("run.samples", "50.000", "50000", "50"),
        ("price.power", "3.500 W", "3500 W", "3.5 W"),
        ("price.purchase", "14.000", "14000", "14"),
        ("price.lifetime", "1.825 days", "1825 days", "1.8250 days"),
        ("input.samples_per_s", "2.500", "2500", "2.5"),
        ("sync.bucket", "1.024 MB", "1024 MB", "1.0240 MB"),
        ("training.micro_batch", "1.000", "1000", "1"),
    ],
)
def test_two_readings_are_refused_with_both_and_either_is_then_taken(saved, key, text, whole, fraction):
    for read in routes(saved, key, text):
        with pytest.raises(simdist.ScenarioError) as refusal:
            read()
        assert all(part in str(refusal.value) for part in (key, whole, fraction))
    large, small = (value_at(load(JOB | {key: clear}), key) for clear in (whole, fraction))
    assert large == pytest.approx(1000 * small)


def value_at(scenario, key):
    return reduce(getattr, key.split("."), scenario)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("cluster.gpu.fp32_tflops", "8.736", 8.736),
        ("cluster.gpu.memory_gib", "15.750", 15.75),
        ("cluster.gpu.mem_bw_gbs", "897.024", 897.024),
        ("cluster.network.achieved", "9.414 Gb/s", 9.414e9 / 8),
        ("cluster.network.oversubscription", "1.500", 1.5),
        ("cluster.jitter", "0.125", 0.125),
        ("cluster.jitter", "1.250%", 0.0125),
        ("run.tokens", "1.400T", 1.4e12),
        ("price.power", "10.200 kW", 10_200),
        ("price.node_hour", "32.773", 32.773),
        ("price.purchase", "1.250.000", 1_250_000),
        ("input.samples_per_s", "1843.250", 1843.25),
        ("training.seq_len", "8 192", 8192),
    ],
)
def test_one_sensible_reading_is_taken(saved, key, text, expected):
    assert {value_at(read(), key) for read in routes(saved, key, text)} == {expected}


def test_a_baselines_step_has_one_reading_and_its_rate_two(saved):
    assert load(saved(f"{yaml_of(JOB)}baselines: [{{step_s: 1.250}}]")).baselines[0].step_s == 1.25
    with pytest.raises(simdist.ScenarioError, match=r"samples_per_s.*1250.* 1\.25"):
        load(saved(f"{yaml_of(JOB)}baselines: [{{samples_per_s: 1.250}}]"))


def test_a_programs_numbers_are_not_in_doubt(saved):
    job = JOB | {"input.samples_per_s": 1.234, "baselines": [{"samples_per_s": 230.125}]}
    assert load(job).input.samples_per_s == 1.234
    assert load(saved(json.dumps(job))) == load(job)
    assert load(JOB, limits(timedelta(seconds=1.234), 1.234)).plan.deadline == 1.234


def test_a_stored_file_opens_as_it_was_written(saved):
    stored = "version: 1\nmodel: gpt2\ncluster: {gpu: t4, network: {achieved: 2.345 Gb/s}}\n"
    scenario = load(saved(stored + "baselines: [{samples_per_s: 230.125, set: {sync.bucket: 1.234 MB}}]"))
    assert (scenario.cluster.network.achieved, scenario.baselines[0].samples_per_s) == (2.345e9 / 8, 230.125)
    assert baseline_run(simdist.override(scenario, {"cluster.nodes": 2}), 0).sync.bucket == 1_234_000


@pytest.mark.parametrize(
    "edit",
    [
        {"input.samples_per_s": "2.500"},
        {"cluster.gpu.mem_bw_gbs": "2.039"},
        {"price.power": "1.275 W"},
        {"plan.budget": "12.345"},
    ],
)
def test_what_a_person_adds_to_a_stored_file_is_still_questioned(saved, edit):
    with pytest.raises(simdist.ScenarioError, match="ambiguous"):
        load(saved(yaml_of({"version": 1} | JOB | edit)))


@pytest.mark.parametrize(
    ("listed", "whole", "apart"),
    [
        ("[8 128]", "8128", "8, 128"),
        ("[8, 64 128 256]", "64128256", "64, 128, 256"),
        ("[512, 16,384]", "16384", "16, 384"),
        ("[1.024]", "1024", "1.024"),
    ],
)
def test_a_list_with_two_readings(saved, listed, whole, apart):
    for read in (
        lambda: load(saved(yaml_of(JOB | {"plan.gpus": listed}))),
        lambda: load(JOB, read_overrides([f"plan.gpus={listed}"])),
    ):
        with pytest.raises(simdist.ScenarioError) as refusal:
            read()
        assert whole in str(refusal.value) and apart in str(refusal.value)


def test_lists_with_one_reading(saved):
    assert load(saved(yaml_of(JOB | {"plan.gpus": "[64,128,256]"}))).plan.gpus == (64, 128, 256)
    assert load(saved(yaml_of(JOB | {"plan.gpus": "[512, 1 024]"}))).plan.gpus == (512, 1024)
    for listed in ("64,128,256", "64, 128, 256", "64 128 256"):
        assert read_counts(listed, "--gpus", "") == [64, 128, 256]


def test_the_size_of_a_collective():
    with pytest.raises(simdist.ScenarioError, match="1024 MB"):
        simdist.collective_time("dgx-h100", "all_reduce", "1.024 MB")
    as_text, as_bytes = (
        simdist.collective_time("dgx-h100", "all_reduce", size) for size in ("1.500 GB", 1.5e9)
    )
    assert as_text == as_bytes


@pytest.mark.parametrize(
    "table",
    [
        "cluster.gpu.mem_bw_gbs,measured.step_s\n3.350,0.5",
        "cluster.gpu.mem_bw_gbs;measured.step_s\n3,350;0,5",
        "cluster.network.bandwidth,measured.step_s\n3.350 Mbit/s,0.5",
        "training.micro_batch,measured.step_s\n3.350,0.5",
    ],
)
def test_a_tables_decimal_mark_does_not_settle_a_senseless_fraction(saved, table):
    with pytest.raises(simdist.ScenarioError, match=r":2: .*3350"):
        read_runs(saved(table))


def test_a_tables_decimal_mark_settles_a_sensible_one(saved):
    [run] = read_runs(saved("input.samples_per_s,sync.bucket,measured.samples_per_s\n2.500,1.234 MB,1.250"))
    scenario = load(JOB | run.values)
    assert (scenario.input.samples_per_s, scenario.sync.bucket, run.samples_per_s) == (2.5, 1_234_000, 1.25)


def test_a_profile_has_no_fraction_of_a_byte(saved):
    with pytest.raises(simdist.ScenarioError, match=r"param_bytes.*147456"):
        read_profile(saved("forward_s,backward_s,param_bytes,output_bytes,batch\n1.250,0.5,147.456,64,8"))


def test_every_key_that_takes_fractions_says_what_is_sensible():
    assert set(FLOAT_KEYS) <= set(SENSIBLE)


def is_valid(key, value):
    try:
        load(JOB, {key: value})
    except simdist.ScenarioError:
        return False
    return True


@pytest.mark.parametrize("key", [key for key in FLOAT_KEYS if key != "model.parameters"])
def test_whatever_simdist_writes_is_read_back(saved, key):
    units = ["", "%", "M", " B", " MB", " MiB", " Mb/s", " Gb/s", " GiB/s", " ns", " us", " s", " days", " W"]

    @settings(derandomize=True, deadline=None, database=None, max_examples=6)
    @given(st.integers(1000, 99_999), st.sampled_from([unit for unit in units if is_valid(key, f"1{unit}")]))
    def check(thousandths, unit):
        number = thousandths / 1000
        changes = {key: f"{number:.4f}{unit}" if unit else number}
        assume(is_valid(key, changes[key]))
        baseline = {"samples_per_s": number, "set": changes}
        scenario = load(JOB | changes | {"baselines": [baseline]})
        keys = Settings(to_mapping(scenario)).values
        imported = Merged(
            {name: Entry(keys[name], "log") for name in JOB | changes}, [Entry(baseline, "log")]
        )
        texts = [json.dumps(to_mapping(scenario)), scenario_text(imported, saved("").parent)]
        texts += [] if key.startswith("plan.") else [job_as_yaml(scenario, None)]
        for text in texts:
            again = load(saved(text))
            assert (value_at(again, key), again.baselines[0].samples_per_s) == (
                value_at(scenario, key),
                number,
            )
        options = [word.removeprefix("--set=") for word in shlex.split(as_options({key: keys[key]}))]
        assert value_at(load(JOB, read_overrides(options)), key) == value_at(scenario, key)

    check()
