"""A what-if changes what the user changed. Where a default has to follow, the result says so."""

import json

import pytest

import simdist
from simdist import override, predict
from simdist.hardware.gpus import find_gpu
from simdist.job.resolve import resolve
from simdist.prediction.arguments import opened
from simdist.prediction.baselines.fit import fit_baselines
from simdist.scenario.keys import differences

KIND, RATE, NICS, ACHIEVED, LATENCY = (
    f"cluster.network.{name}" for name in ("kind", "bandwidth", "nics", "achieved", "latency")
)
SHEET = {"memory_gib": 80, "mem_bw_gbs": 900, "fp32_tflops": 20, "fp16_tflops": 150}
H100 = {"model": "gpt2", "cluster.gpu": "h100-sxm", "cluster.nodes": 2}
DGX = {"model": "gpt2", "cluster.preset": "dgx-1-v100", "cluster.nodes": 2}
CUSTOM = {"model": "gpt2-xl", "cluster": {"nodes": 2, "gpu": SHEET}}
GEFORCE = H100 | {"cluster.gpu": "rtx4090"}
BATCHED = H100 | {"training.global_batch": 16, "training.micro_batch": 1}


def moved(before, after):
    """The keys that two resolved scenarios differ in."""
    return {key: (old, new) for key, old, new in differences(before, after) if key != "baselines"}


def side_effects(scenario, changes):
    before, after = (predict(override(scenario, one)).scenario for one in ({}, changes))
    return {key: values for key, values in moved(before, after).items() if key not in changes}


def is_told(warnings, *words):
    return any(all(word in warning for word in words) for warning in warnings)


def timed_runs(scenario):
    with opened(scenario) as written:
        return [run.resolved.scenario for run in fit_baselines(written).runs]


@pytest.mark.parametrize("figure", [*SHEET, "tdp_w"])
@pytest.mark.parametrize("times", [170 / 150, 2, 8])
def test_a_higher_figure_on_a_datasheet_changes_no_default_and_is_no_slower(figure, times):
    sheet = SHEET | {"tdp_w": 300}
    higher = sheet | {figure: sheet[figure] * times}
    before, after = (predict(CUSTOM | {"cluster": {"nodes": 2, "gpu": one}}) for one in (sheet, higher))
    assert set(moved(before.scenario, after.scenario)) == {f"cluster.gpu.{figure}"}
    assert after.step_s <= before.step_s


def test_a_higher_figure_moves_no_layer_of_a_pipeline():
    deep = CUSTOM | {"parallel": {"pipeline": 4, "virtual_stages": 5}}
    jobs = (resolve(override(deep, {"cluster.gpu.mem_bw_gbs": rate})).job for rate in range(900, 2000, 100))
    assert len({tuple(map(len, job.chunks)) for job in jobs}) == 1


def test_nics_that_tcp_cannot_fill_do_not_move_a_pipelines_cut():
    job = H100 | {"model": "resnet50", "parallel.pipeline": 2, KIND: "ethernet", NICS: 3}
    slow, fast = (predict(job | {RATE: rate}) for rate in ("100 Gb/s", "800 Gb/s"))
    assert fast.step_s <= slow.step_s * 1.001


@pytest.mark.parametrize("name", ["a100-80gb-sxm", "h100-sxm", "rtx3090", "titan-xp"])
def test_the_datasheet_of_a_built_in_gpu_is_about_as_fast(name):
    gpu = find_gpu(name)
    flops = {f"{unit}_tflops": gpu.native_flops(unit) for unit in ("fp32", "tf32", "fp16", "fp8")}
    sheet = {key: rate and rate / 1e12 for key, rate in flops.items()}
    sheet |= {"memory_gib": 80, "mem_bw_gbs": gpu.memory_bytes_per_s / 1e9, "tdp_w": gpu.tdp_w}
    named, custom = (
        predict({"model": "gpt2-xl", "cluster": {"gpu": one, "gpus_per_node": 1}}) for one in (name, sheet)
    )
    assert custom.step_s == pytest.approx(named.step_s, rel=0.05)


@pytest.mark.parametrize("machine", [H100, DGX])
def test_as_written_a_networks_kind_says_nothing_of_its_rate_or_nics(machine):
    one, other = (predict(machine | {KIND: kind}).scenario for kind in ("infiniband", "ethernet"))
    assert set(moved(one, other)) == {KIND, LATENCY}


@pytest.mark.parametrize(
    ("machine", "gbit_s"), [(GEFORCE, 10), (DGX | {"cluster.preset": "aws-p3.16xlarge"}, 25)]
)
def test_infiniband_has_a_rate_that_is_sold_unless_a_what_if_keeps_the_machines(machine, gbit_s):
    written, changed = (
        predict(machine | {KIND: "infiniband"}),
        predict(simdist.override(machine, {KIND: "infiniband"})),
    )
    assert written.scenario.cluster.network.bandwidth == 100e9 / 8
    assert changed.scenario.cluster.network.bandwidth == gbit_s * 1e9 / 8 and is_told(changed.warnings, RATE)


@pytest.mark.parametrize(
    ("scenario", "changes"),
    [
        (H100, {RATE: "800 Gb/s"}),
        (H100, {RATE: "10 Gb/s"}),
        (H100, {ACHIEVED: "10 Gb/s"}),
        (H100, {KIND: "infiniband", RATE: "200 Gb/s"}),
        (H100 | {RATE: "10 Gb/s"}, {RATE: "100 Gb/s"}),
        (DGX, {RATE: "10 Gb/s"}),
        (GEFORCE, {"cluster.interconnect.bandwidth": "20 GB/s"}),
        (CUSTOM, {"cluster.gpu.fp16_tflops": 170}),
        (CUSTOM, {"cluster.gpu.fp8_tflops": 300}),
        (BATCHED | {"parallel.tensor": 2}, {"sync.sharding": "zero2"}),
    ],
)
def test_nothing_else_changes(scenario, changes):
    assert side_effects(scenario, changes) == {}
    assert predict(override(scenario, changes)).warnings == predict(scenario).warnings


def test_a_layout_keeps_the_framework_unless_that_is_unset_too():
    assert predict(override(H100, {"parallel.tensor": 2})).assumed["software.framework"].startswith("pytorch")
    freed = override(H100, {"parallel.tensor": 2, "software.framework": None})
    assert predict(freed).step_s == predict(H100 | {"parallel.tensor": 2}).step_s


@pytest.mark.parametrize(
    ("scenario", "changes", "key", "old", "new"),
    [
        (H100, {"cluster.gpu": "t4"}, RATE, "400 Gb/s", "25 Gb/s"),
        (H100, {"cluster.gpu": "t4", RATE: "50 Gb/s"}, KIND, "infiniband", "ethernet"),
        (DGX, {"cluster.preset": "dgx-2"}, "cluster.gpus_per_node", "8", "16"),
        (DGX, {KIND: "ethernet", RATE: "1 Gb/s"}, NICS, "4", "1"),
        (H100 | {ACHIEVED: "9 Gb/s"}, {ACHIEVED: "40 Gb/s"}, RATE, "25 Gb/s", "40 Gb/s"),
        (H100 | {RATE: "10 Gb/s"}, {RATE: None}, KIND, "ethernet", "infiniband"),
        (H100, {"training.precision": "fp32"}, "software.attention", "flash3", "standard"),
        (H100, {"parallel.pipeline": 2}, "training.accumulation", "1", "8"),
        (H100, {"sync.kind": "ps"}, "sync.transport", "nccl", "grpc"),
        (H100, {"model.name": "vgg16"}, "training.optimizer", "adam", "momentum"),
    ],
)
def test_what_follows_is_said_beside_the_result(scenario, changes, key, old, new):
    after = predict(override(scenario, changes))
    assert is_told(after.warnings, *changes, f"{key} from {old} to {new}")
    assert predict(after.to_dict()["scenario"]).step_s == after.step_s


def test_what_a_later_change_undoes_is_not_said():
    there = override(H100, {"cluster.gpu": "t4"})
    assert predict(override(there, {"cluster.gpu": "h100-sxm"})).warnings == ()
    assert not is_told(predict(override(there, {NICS: 1})).warnings, NICS)
    assert not is_told(predict(there, gpus=8).warnings, "cluster.network")


def test_a_change_is_judged_even_if_the_layout_works_only_at_another_size():
    after = predict(override(H100, {"parallel.pipeline": 3, "training.precision": "fp32"}), gpus=24)
    assert after.scenario.software.framework == "pytorch"
    assert is_told(after.warnings, "software.attention")


def test_sweeps_and_comparisons_are_what_ifs():
    faster, other = {RATE: "800 Gb/s"}, {"cluster.gpu": "t4"}
    expected = [predict(override(H100, changes)) for changes in (faster, other)]
    assert expected[0].step_s <= predict(H100).step_s
    asked = H100 | {"compare": {"what": {"faster": faster, "other": other}}}
    compared = simdist.scaling_curve(asked, [16], compare=True).to_dict("records")
    swept = [
        simdist.sweep(H100, {key: [value]}, workers=1).to_dict("records")[0]
        for key, value in (faster | other).items()
    ]
    for rows in (compared, swept):
        assert [row["step_s"] for row in rows] == pytest.approx([one.step_s for one in expected])
        assert is_told([rows[1]["warnings"]], "cluster.gpu", RATE)


def test_a_searched_layouts_changes_give_its_prediction():
    job = {"model": "gpt2", "cluster.gpu": "h100-sxm", "cluster.gpus_per_node": 2, "training.global_batch": 4}
    split = override(job, {"parallel.tensor": 2})
    best = simdist.search(split, keep=["tensor"], workers=1).winner
    assert best.layout()["framework"] == "megatron"
    for scenario in (job, split):
        assert predict(override(scenario, best.changes)).step_s == best.step_s


PAIRS = [
    (H100, {RATE: "10 Gb/s"}),
    (H100 | {RATE: "10 Gb/s"}, {RATE: "100 Gb/s"}),
    (BATCHED | {"parallel.tensor": 2}, {"sync.sharding": "zero2"}),
]


def with_pair(scenario, changes):
    step_s = predict(scenario).step_s
    return scenario | {"baselines": [{"step_s": step_s}, {"step_s": step_s, "set": changes}]}


@pytest.mark.parametrize(("scenario", "changes"), PAIRS)
def test_two_timed_runs_differ_in_their_one_key_whatever_is_asked_later(scenario, changes):
    timed = with_pair(scenario, changes)
    runs = timed_runs(timed)
    assert set(moved(*runs)) == set(changes)
    later = [{RATE: "800 Gb/s"}, {"cluster.gpu": "t4"}, {"parallel": None}, {"cluster.network": None}]
    for asked in (override(timed, one) for one in later):
        assert timed_runs(asked) == runs
        assert timed_runs(predict(asked).to_dict()["scenario"]) == runs


def test_a_file_that_includes_a_timed_job_does_not_rewrite_its_network(tmp_path):
    timed = H100 | {RATE: "100 Gb/s", "baselines": [{"step_s": 0.1}]}
    (path := tmp_path / "timed.json").write_text(json.dumps(timed), encoding="utf-8")
    assert timed_runs({"include": str(path), RATE: "10 Gb/s"}) == timed_runs(timed)


def test_flash3_on_an_older_gpu_is_timed_as_flash2():
    older = H100 | {"cluster.gpu": "a100-80gb-sxm"}
    two, three = (predict(older | {"software.attention": kernel}) for kernel in ("flash2", "flash3"))
    assert three.step_s == two.step_s


def test_roce_is_suggested_only_where_there_is_a_network():
    rdma = GEFORCE | {"sync.transport": "rdma"}
    assert [is_told(predict(rdma, gpus=gpus).warnings, "roce") for gpus in (8, 16)] == [False, True]
