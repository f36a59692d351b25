"""What `cluster.calibration` does to a prediction. None of this needs PyTorch."""

import errno
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from simdist import ScenarioError, collective_time, explain, predict
from simdist.cost.collectives import bus_factor
from simdist.cost.constants import constants, trying
from simdist.job.resolve import resolve
from simdist.scenario.calibration import Calibration, read_calibration, write_calibration
from simdist.scenario.loading import load
from simdist.scenario.schema import Collective

A100 = {"name": "NVIDIA A100-SXM4-80GB", "listed_as": "a100-80gb-sxm"}
A100_CARD = {"name": "NVIDIA A100 80GB PCIe", "listed_as": "a100-80gb-pcie"}
CPU = {"name": "Some CPU", "listed_as": "cpu", "threads": 4}
SHEET = {"name": "Newcomer", "memory_gib": 48, "mem_bw_gbs": 900, "fp32_tflops": 30, "fp16_tflops": 200}
SIZES = [4.0**power for power in range(5, 16)]


@pytest.fixture
def write(tmp_path):
    def write(name="a.json", **parts):
        (tmp_path / name).write_text(json.dumps({"kind": "simdist-calibration", "version": 1} | parts))
        return str(tmp_path / name)

    return write


def kernels(efficiency=0.6, **more):
    fitted = {"bf16": {"tensor_efficiency": efficiency}}
    return {"sustained": True, "generation": "ampere", "constants": fitted} | more


def true_s(op, ranks, size, rate):
    return 4e-5 * ranks + size * bus_factor(op, ranks) / rate


def curve(op="all_reduce", nodes=2, ranks_per_node=1, rate=1e8, transport="nccl"):
    points = [
        {"size_bytes": size, "seconds": true_s(op, nodes * ranks_per_node, size, rate)} for size in SIZES
    ]
    return {
        "transport": transport,
        "op": op,
        "nodes": nodes,
        "ranks_per_node": ranks_per_node,
        "points": points,
    }


def gpt2(calibration, **keys):
    cluster = {"gpus_per_node": 1, "calibration": calibration}
    return predict(
        {"model": "gpt2", "cluster": cluster} | {key.replace("__", "."): v for key, v in keys.items()}
    )


def test_fitted_constants_replace_the_generations_and_later_files_win(write):
    slow, fast = (write(f"{e}.json", device=A100, compute=kernels(e)) for e in (0.5, 0.95))
    assert gpt2(slow).step_s > gpt2(None, cluster__gpu="a100-80gb-sxm").step_s > gpt2(fast).step_s
    assert gpt2([fast, slow]).step_s == gpt2(slow).step_s


def test_sustained_timings_are_not_slowed_again(write):
    same = constants("kernels", "ampere")["tensor_efficiency"]
    with trying({("clocks", "ampere", "sustained_speed"): 0.8}):
        burst = gpt2(write(device=A100, compute=kernels(same, sustained=False)))
        assert burst.step_s == gpt2(None, cluster__gpu="a100-80gb-sxm").step_s
        assert gpt2(write(device=A100, compute=kernels(same))).step_s < burst.step_s


def test_the_measured_launch_and_optimizer_are_used(write):
    compute = kernels(launch_s=1e-3, optimizer_s_per_parameter={"adam": 1e-8})
    path = write(device=A100, compute=compute)
    result = gpt2(path, software__fused_optimizer=False)  # as the survey times it
    assert result.breakdown_s["optimizer"] == pytest.approx(1e-8 * result.parameters, rel=0.01)
    assert (
        gpt2(path, software__fused_optimizer=True).breakdown_s["optimizer"]
        < result.breakdown_s["optimizer"] / 2
    )
    assert result.breakdown_s["host"] > 0.1


def test_measured_copies_set_the_links_inside_a_node(write):
    copies = [
        {"source": "pinned", "target": 0, "bytes_per_s": 2e9},
        {"source": 0, "target": 1, "bytes_per_s": 5e10, "p2p": True},
    ]
    path = write(device=A100, copies=copies)
    fed = gpt2(path, input={"sample_size": "1 GB", "prefetch": False}, training__micro_batch=4)
    assert fed.breakdown_s["input"] == pytest.approx(2.0, rel=0.01)
    assert collective_time({"calibration": path}, "send_recv", 5e10) == pytest.approx(1.0, rel=0.02)


def test_a_gpu_that_is_not_listed(write):
    path = write(device={"name": "Newcomer"}, compute=kernels(datasheet=SHEET))
    assert gpt2(path).memory_capacity_bytes == 48 * 2**30


@pytest.mark.parametrize(
    "parts",
    [
        {"device": A100, "compute": kernels()},
        {
            "device": CPU,
            "compute": kernels(generation="cpu", constants={"fp32": {"call_s": 1e-5}}, datasheet=SHEET),
        },
    ],
)
def test_another_devices_file_is_left_out(write, parts):
    result = gpt2(write(**parts), cluster__gpu="h100-sxm")
    assert result.step_s == gpt2(None, cluster__gpu="h100-sxm").step_s
    assert any("left out" in warning for warning in result.warnings)


def test_a_precision_that_was_not_timed_draws_a_warning(write):
    result = gpt2(write(device=A100, compute=kernels()), training__precision="fp16")
    assert any("no timings in fp16" in warning for warning in result.warnings)


def test_the_interval_lies_between_a_baselines_and_a_blind_one(write):
    blind = gpt2(None, cluster__gpu="a100-80gb-sxm")
    anchored = gpt2(None, cluster__gpu="a100-80gb-sxm", baselines=[{"step_s": blind.step_s}])
    calibrated = gpt2(write(device=A100, compute=kernels()))
    widths = [one.step_s_high / one.step_s_low for one in (anchored, calibrated, blind)]
    assert widths[0] < widths[1] < widths[2]


def test_paths_are_relative_to_the_scenario_and_the_result_loads_again(write, tmp_path):
    write(
        "gpu.json", device=A100, compute=kernels(), copies=[{"source": 0, "target": 1, "bytes_per_s": 2.1e11}]
    )
    write("links.json", curves=[curve(nodes=n, ranks_per_node=8, rate=7.3e10) for n in (1, 2)])
    (tmp_path / "s.yaml").write_text("model: gpt2\ncluster: {nodes: 4, calibration: [gpu.json, links.json]}")
    first = predict(tmp_path / "s.yaml").to_dict()
    again = predict(first["scenario"]).to_dict()
    assert again | {"assumed": None} == first | {"assumed": None}


@pytest.mark.parametrize("op", get_args(Collective))
@pytest.mark.parametrize(
    ("device", "transport", "nodes", "size", "rate"),
    [
        (CPU, "gloo", 4, 1, 2.4e7),
        (CPU, "gloo", 1, 2, 9e8),
        (A100, "nccl", 1, 8, 2e11),
        (A100, "nccl", 4, 8, 9e10),
    ],
)
def test_a_measured_curve_is_reproduced(write, op, device, transport, nodes, size, rate):
    cluster = {
        "nodes": nodes,
        "calibration": write(device=device, curves=[curve(op, nodes, size, rate, transport)]),
    }
    errors = sorted(
        abs(collective_time(cluster, op, one, transport) / true_s(op, nodes * size, one, rate) - 1)
        for one in SIZES
    )
    assert errors[len(errors) // 2] < 0.05


def test_other_sizes_of_cluster_are_scaled_from_it(write):
    cluster = {"nodes": 16, "calibration": write(device=CPU, curves=[curve(transport="gloo")])}
    assert collective_time(cluster, "all_reduce", 1e9, "gloo") == pytest.approx(
        true_s("all_reduce", 16, 1e9, 1e8), rel=0.02
    )


@pytest.mark.parametrize(("slowdown", "carried"), [(1.02, 1.0), (3.0, 3.0)])
def test_only_a_clear_departure_carries_over_to_other_ranks(write, slowdown, carried):
    def usual_s(gpus, size):
        return collective_time({"gpu": "a100-80gb-sxm", "gpus_per_node": gpus}, "all_reduce", size)

    points = [{"size_bytes": size, "seconds": slowdown * usual_s(4, size)} for size in SIZES]
    path = write(device=A100, curves=[curve(nodes=1, ranks_per_node=4) | {"points": points}])
    for gpus, factor, tolerance in ((4, slowdown, 1e-6), (8, carried, 0.1 * (carried - 1) + 0.005)):
        timed_s = collective_time({"calibration": path, "gpus_per_node": gpus}, "all_reduce", SIZES[-1])
        assert timed_s / usual_s(gpus, SIZES[-1]) == pytest.approx(factor, abs=tolerance)


def test_a_gpu_is_its_calibrations_however_it_is_spelled(write):
    path = write(device=A100, compute=kernels())
    typed = gpt2(path, cluster__gpu="A100 80GB SXM")
    assert (typed.scenario.cluster.gpu, typed.step_s) == ("a100-80gb-sxm", gpt2(path).step_s)


def test_cpu_workers_compute_more_slowly_while_their_cores_move_gradients(write):
    measured = curve(transport="gloo")
    measured["points"][-1]["cores"] = 1.0
    cluster = {"nodes": 2, "calibration": write(device=CPU, curves=[measured])}
    transport = resolve(load({"model": "resnet50", "cluster": cluster})).job.gradients.transport
    assert transport.drag == pytest.approx(1 / 3)  # three of the four cores are left


def test_a_measured_fan_in_sets_the_rate_of_a_server(write):
    fan_in = {"transport": "gloo", "senders": 3, "bytes_per_s": 5e7}
    cluster = {"nodes": 4, "calibration": write(device=CPU, curves=[curve(transport="gloo")], fan_in=fan_in)}
    sync = {"kind": "ps", "servers": 1, "transport": "gloo", "overlap": False, "bucket": "1 TB"}
    result = predict({"model": "vgg16", "cluster": cluster, "sync": sync})
    assert result.breakdown_s["gradient_sync"] == pytest.approx(2 * 3 * 4 * result.parameters / 5e7, rel=0.02)


def test_files_of_two_different_cpus_are_not_mixed(write):
    files = [
        write("a.json", device=CPU | {"name": "Another CPU"}, curves=[curve()]),
        write(device=CPU, name="b.json"),
    ]
    assert any("a.json was measured on Another CPU" in warning for warning in gpt2(files).warnings)


def test_the_wires_rate_is_not_taken_from_an_all_reduce_that_may_have_been_a_tree(write):
    curves = [
        curve(op, ranks_per_node=8, rate=rate) for op, rate in (("all_reduce", 2e9), ("all_gather", 1e9))
    ]
    network = gpt2(write(device=A100, curves=curves), cluster__nodes=2).scenario.cluster.network
    assert network.achieved == pytest.approx(1e9, rel=0.01)


@pytest.mark.parametrize("network", [{}, {"nics": 8}, {"nics": 8, "bandwidth": "200 Gb/s"}])
def test_a_rate_from_one_gpu_a_node_is_one_nics(write, network):
    one, eight = (
        write(f"{size}.json", device=A100, curves=[curve(ranks_per_node=size, nodes=4, rate=size * 1e10)])
        for size in (1, 8)
    )
    cluster = {"nodes": 4, "gpus_per_node": 8, "network": {"kind": "infiniband"} | network}
    for transport in ("nccl", "rdma"):
        scaled_s, measured_s = (
            collective_time(cluster | {"calibration": path}, "all_reduce", 1e10, transport)
            for path in (one, eight)
        )
        assert scaled_s == pytest.approx(measured_s, rel=0.1)
    result = predict({"model": "gpt2", "cluster": cluster | {"calibration": one}})
    assert result.scenario.cluster.network.achieved == pytest.approx(8e10, rel=0.01)
    assert any("too few to drive 8 NICs" in warning for warning in result.warnings)
    assert predict(result.to_dict()["scenario"]).step_s == result.step_s


def test_a_rate_that_was_scaled_up_leaves_the_interval_as_wide_as_no_measurement(write):
    def width(**cluster):
        network = {"kind": "infiniband", "bandwidth": "10 Gb/s", "nics": 8}
        cluster |= {"gpu": "a100-80gb-sxm", "nodes": 4, "gpus_per_node": 8, "network": network}
        result = predict({"model": "vgg16", "cluster": cluster, "training.micro_batch": 4})
        return result.step_s_high / result.step_s_low

    scaled, measured = (
        width(
            calibration=write(f"{size}.json", curves=[curve(ranks_per_node=size, nodes=4, rate=size * 1.1e9)])
        )
        for size in (1, 8)
    )
    assert scaled == pytest.approx(width(), rel=0.1) and measured < 0.9 * scaled


def test_a_file_without_a_kernel_model_draws_a_warning(write):
    warnings = gpt2(write(device=A100, compute=kernels(constants={}))).warnings
    assert any("No kernel model was fitted" in warning for warning in warnings)


def test_gloo_says_nothing_of_what_nccl_would_reach(write):
    cluster = {"gpu": "a100-80gb-sxm", "nodes": 2, "gpus_per_node": 1}
    calibrated = cluster | {"calibration": write(curves=[curve(transport="gloo")])}
    assert collective_time(calibrated, "all_reduce", 1e9) == collective_time(cluster, "all_reduce", 1e9)


def test_trying_another_network_is_never_silently_ignored(write):
    path = write(device=A100, curves=[curve()])

    def on(**network):
        return gpt2(path, cluster__nodes=2, cluster__network=network)

    assert not on(bandwidth="1 Gb/s").warnings
    assert "unset it" in on(bandwidth="25 Gb/s").warnings[0]
    assert "left out" in on(achieved="5 Gb/s").warnings[0]
    assert on(other_traffic=0.5).step_s > 1.7 * on().step_s
    with pytest.raises(ScenarioError, match="more than"):
        on(bandwidth="100 Mb/s")


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"version": 2}, "upgrade simdist"),
        ({"version": "1"}, "version: expected 1"),
        ({"kind": "trace"}, "not a calibration file"),
        ({"curvs": []}, "curvs: unknown key"),
        ({"compute": kernels()}, "need the device"),
        ({"device": CPU, "compute": kernels()}, "whether it is a CPU"),
        ({"device": A100, "compute": kernels(7.0)}, "tensor_efficiency: must be from"),
        ({"device": A100, "compute": kernels(math.nan)}, "finite"),
        ({"device": A100, "compute": kernels(constants={"bf16": {"magic": 1}})}, "no such constant"),
        ({"device": {"name": "Newcomer"}, "compute": kernels()}, "datasheet: missing"),
        ({"device": {"name": "x", "listed_as": "x"}}, "simdist list gpus"),
        ({"curves": [curve(rate=-1)]}, r"curves\.1\.points\.1\.seconds"),
        ({"curves": [curve(nodes=1)]}, "two ranks"),
        ({"curves": [curve()]}, "cluster.gpu: missing"),
    ],
)
def test_bad_values_are_refused(write, parts, cause):
    with pytest.raises(ScenarioError, match=cause):
        gpt2(write(**parts))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\x89PNG\r\n\xff\xfe", "not a calibration file"),
        (b"[" * 10**5, "not a calibration file"),
        (b'{"kind": "simdist-calibration", "ver', "cut short"),
        (b'{"version": 1, "version": 1}', "given twice"),
        (b" " * 5_000_000, "larger than"),
    ],
    ids=range(6),
)
def test_other_files_are_refused(tmp_path, content, cause):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(ScenarioError, match=cause):
        read_calibration(tmp_path / "a.json")


def test_a_failed_write_leaves_the_earlier_file(write, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "no space left")

    path = Path(write(source="earlier"))
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(ScenarioError, match="no space"):
        write_calibration(Calibration(source="later"), path)
    assert [read_calibration(one).source for one in path.parent.iterdir()] == ["earlier"]


def test_predicting_on_nvswitch_loads_no_slow_library(write):
    scenario = {
        "model": "gpt2",
        "cluster": {"calibration": write(device=A100, compute=kernels(), curves=[curve()])},
    }
    script = f"import sys, simdist.cli; simdist.predict({scenario}); "
    script += "print({'torch', 'scipy', 'networkx'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).strip()
        == b"set()"
    )


def timed_kernels(error, spread, precision="bf16"):
    timing = {"kernel": "product", "precision": precision, "shape": "", "seconds": 1e-3, "spread": spread}
    return kernels(timings=[timing | {"error": error * sign} for sign in (1, -1, 1)])


@pytest.mark.parametrize(
    ("error", "spread", "said", "stretch"),
    [(0.42, 0.0, "by 42% at the median", 1.95), (0.0, 0.4, "3 of 3 timings vary", 1.41)],
)
def test_a_poor_or_noisy_kernel_fit_is_warned_of_and_widens_the_interval(write, error, spread, said, stretch):
    result = gpt2(write(device=A100, compute=timed_kernels(error, spread)))
    assert any(said in warning for warning in result.warnings)
    assert result.step_s_high / result.step_s_low == pytest.approx(stretch**2, rel=0.05)


@pytest.mark.parametrize("compute", [timed_kernels(0.04, 0.02), timed_kernels(0.42, 0.4, "fp32")])
def test_a_fit_that_is_sound_in_the_precision_used_costs_nothing(write, compute):
    result, plain = (
        gpt2(write(device=A100, compute=compute)),
        gpt2(write("b.json", device=A100, compute=kernels())),
    )
    assert (result.warnings, result.step_s_high) == (plain.warnings, plain.step_s_high)


def copies(between, gpus=8, host=24e9):
    pairs = itertools.permutations(range(gpus), 2)
    peers = [{"source": a, "target": b, "bytes_per_s": between(a, b), "p2p": True} for a, b in pairs]
    return [{"source": "pinned", "target": 0, "bytes_per_s": host}, *peers]


def bus_rate(path, gpus):
    cluster = {"calibration": path, "gpus_per_node": gpus}
    return 4e9 * bus_factor("all_reduce", gpus) / collective_time(cluster, "all_reduce", 4e9)


@pytest.mark.parametrize(("partner", "of_two"), [(1, 270e9), (2, 18e9)])
def test_bridges_speed_up_only_the_pairs_that_have_them(write, partner, of_two):
    path = write(device=A100_CARD, copies=copies(lambda a, b: 270e9 if a ^ b == partner else 20e9))
    assert bus_rate(path, 8) == pytest.approx(18e9, rel=0.05)
    assert bus_rate(path, 2) == pytest.approx(of_two, rel=0.05)
    first = gpt2(path, cluster__gpus_per_node=8).to_dict()
    assert first["scenario"]["cluster"]["interconnect"]["kind"] == "nvlink-bridge"
    assert predict(first["scenario"]).step_s == first["step_s"]


def test_one_bridged_pair_says_nothing_of_pcie(write):
    path = write(device=A100_CARD, copies=copies(lambda a, b: 270e9, gpus=2))
    assert bus_rate(path, 8) < 24e9 < 250e9 < bus_rate(path, 2)


def test_each_kind_of_pcie_path_has_its_own_rate(write):
    def between(a, b):
        return 26e9 if a // 2 == b // 2 else 12e9 if a // 4 == b // 4 else 5e9

    path = write(device=A100_CARD, copies=copies(between, host=10e9))
    assert [bus_rate(path, gpus) for gpus in (2, 4, 8)] == pytest.approx([24e9, 11e9, 4.6e9], rel=0.03)
    fed = gpt2(path, input={"sample_size": "1 GB", "prefetch": False}, training__micro_batch=4)
    assert fed.breakdown_s["input"] == pytest.approx(0.4, rel=0.01)


def test_a_listed_card_has_the_memory_that_was_found_on_it(write):
    found = {"memory_bytes": 70 * 2**30, "context_bytes": 3 * 2**30}
    result, usual = gpt2(write(device=A100 | found)), gpt2(None, cluster__gpu="a100-80gb-sxm")
    assert result.memory_capacity_bytes == 70 * 2**30
    assert result.memory_needed_bytes - usual.memory_needed_bytes == pytest.approx(2.4 * 2**30)


def test_a_slower_clock_in_a_long_run_slows_the_products(write):
    full, half = (
        gpt2(write(device=A100, compute=kernels(sustained=False, sustained_speed={"bf16": speed})))
        for speed in (1.0, 0.5)
    )
    assert full.step_s == gpt2(write(device=A100, compute=kernels())).step_s
    assert 1.3 < half.breakdown_s["compute"] / full.breakdown_s["compute"] < 2


@pytest.mark.parametrize("framework", ["pytorch", "deepspeed"])
def test_hugging_faces_code_waits_for_the_measured_operators(write, framework):
    keys = {"software__framework": framework, "software__model_code": "transformers"}
    slow, slower = (
        gpt2(write(device=A100, compute=kernels(launch_s=1e-6, operator_s=seconds)), **keys).step_s
        for seconds in (1e-3, 2e-3)
    )
    assert slower / slow == pytest.approx(2, rel=0.1)


def test_a_fused_optimizer_takes_its_own_measured_time(write):
    times = {"optimizer_s_per_parameter": {"adam": 1e-8}, "fused_optimizer_s_per_parameter": {"adam": 1e-9}}
    for is_fused, seconds in ((False, 1e-8), (True, 1e-9)):
        result = gpt2(write(device=A100, compute=kernels(**times)), software__fused_optimizer=is_fused)
        assert result.breakdown_s["optimizer"] == pytest.approx(seconds * result.parameters, rel=0.02)


@pytest.mark.parametrize(
    ("constant", "keys"),
    [
        ("grouped_speed", {"model": "mixtral-8x7b"}),
        ("dequantize_speed", {"model": "llama3-8b", "training.lora_rank": 8, "training.base_weights": "nf4"}),
    ],
)
def test_a_slow_kernel_slows_only_the_jobs_that_run_it(write, constant, keys):
    usual, slow = (
        write(f"{speed}.json", device=A100, compute=kernels(constants={"bf16": {constant: speed}}))
        for speed in (1.0, 0.1)
    )
    keys = keys | {"training.seq_len": 1024, "training.micro_batch": 1}
    assert gpt2(slow, **keys).step_s > 1.3 * gpt2(usual, **keys).step_s
    assert gpt2(slow).step_s == gpt2(usual).step_s


@pytest.mark.parametrize(
    ("nodes", "ranks_per_node", "is_on_nvlink"), [(16, 4, True), (36, 1, False), (36, 4, False)]
)
def test_only_a_curve_inside_a_rack_describes_its_nvlink(write, nodes, ranks_per_node, is_on_nvlink):
    points = [{"size_bytes": size, "seconds": 1e-4 + 2 * size / 45e9} for size in (1e6, 1e8, 4e9)]
    curve = {"transport": "nccl", "op": "all_reduce", "nodes": nodes, "ranks_per_node": ranks_per_node}
    rack = {"preset": "gb200-nvl72", "nodes": 16}
    measured = rack | {"calibration": write(curves=[curve | {"points": points}])}
    expected_s = points[-1]["seconds"] if is_on_nvlink else collective_time(rack, "all_reduce", 4e9)
    assert collective_time(measured, "all_reduce", 4e9) == pytest.approx(expected_s, rel=0.01)


@pytest.mark.parametrize(("domain", "is_inside"), [(16, True), (8, False)])
def test_a_curve_inside_a_rack_is_said_to_give_its_links_rates(write, domain, is_inside):
    inside = {"kind": "nvswitch", "domain": domain}
    cluster = {"gpu": "v100-16gb-sxm", "nodes": 2, "interconnect": inside}
    cluster["calibration"] = write(curves=[curve(ranks_per_node=8, rate=1e10)])
    warnings = predict({"model": "gpt2", "cluster": cluster}).warnings
    assert any("nvswitch" in warning for warning in warnings) == is_inside


@pytest.mark.parametrize(("nodes", "is_used"), [(2, False), (36, True)])
def test_a_fan_in_inside_a_rack_says_nothing_of_its_network(write, nodes, is_used):
    fan_in = {"transport": "nccl", "senders": nodes - 1, "bytes_per_s": 1e9}
    curves = [curve(nodes=nodes, ranks_per_node=4, rate=1e10)]
    cluster = {"preset": "gb200-nvl72", "nodes": 36, "calibration": write(curves=curves, fan_in=fan_in)}
    if not is_used:
        cluster["network.achieved"] = "10 GB/s"
    transport = resolve(load({"model": "gpt2", "cluster": cluster})).job.gradients.transport
    assert (transport.fan_in_efficiency == pytest.approx(0.1, rel=0.05)) == is_used


def test_another_network_keeps_what_was_measured_inside_a_rack(write):
    path = write(curves=[curve(nodes=4, ranks_per_node=4, rate=4e11)])
    cluster = {"preset": "gb200-nvl72", "nodes": 32, "calibration": path, "network.bandwidth": "25 Gb/s"}
    fixes = explain({"model": "vgg16", "cluster": cluster}).fixes
    faster = [fix for fix in fixes if "cluster.network.bandwidth" in fix.changes]
    assert faster and all(fix.prediction.scenario.cluster.calibration == (path,) for fix in faster)
