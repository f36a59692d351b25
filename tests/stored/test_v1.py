"""Every value of a stored file arrives. No prediction is pinned, since predictions may improve."""

import gzip
import json
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from simdist import plan, plot, predict
from simdist.job.calibration import measurements_of
from simdist.job.resolve import NAME_CHECKS, resolve
from simdist.models.capture import read_capture
from simdist.models.kernels import Attention, Conv, Matmul, Pointwise
from simdist.models.profile import MeasuredLayer, read_profile
from simdist.scenario.calibration import read_calibration
from simdist.scenario.keys import VALUE_TYPES
from simdist.scenario.loading import baseline_run, find_file, load, load_cluster
from simdist.studies import sweep_results
from simdist.studies.validate.runs import read_runs

V1 = Path(__file__).parent / "v1"
NAMES = json.loads((V1 / "names.json").read_text(encoding="utf-8"))
MORE_NAMES = json.loads((V1 / "more_names.json").read_text(encoding="utf-8"))
CALIBRATION = json.loads((V1 / "calibration.json").read_text(encoding="utf-8"))
SMALLEST = {"model": "vgg16", "cluster.gpu": "t4"}

IMPORTED = {
    "model": {"name": "llama3-8b"},
    "cluster": {
        "gpu": "a100-80gb-sxm",
        "nodes": 2,
        "gpus_per_node": 8,
        "network": {"kind": "ethernet", "nics": 1, "achieved": 1.17e9},
    },
    "software": {"framework": "pytorch", "year": 2025},
    "training": {"micro_batch": 2, "accumulation": 2, "seq_len": 4096, "recompute": "full"},
    "parallel": {"tensor": 2, "sequence": True},
    "sync": {"sharding": "zero3", "shard_group": 4},
}


def given(scenario):
    return scenario.model_dump(exclude_unset=True, exclude={"baselines"})


def test_a_scenario_and_the_imported_one_that_it_includes():
    scenario = load(V1 / "scenario.yaml")
    network = {"bandwidth": 1.25e9, "latency": 50e-6, "mtu": 9000}
    cluster = {"nodes": 4, "interconnect": {"kind": "nvswitch"}, "slow_gpus": {3: 0.8}, "jitter": 0.02}
    assert given(scenario) == IMPORTED | {
        "name": "Llama 3 8B on four nodes",
        "seed": 7,
        "cluster": IMPORTED["cluster"] | cluster | {"network": IMPORTED["cluster"]["network"] | network},
        "software": IMPORTED["software"] | {"attention": "flash2"},
        "training": IMPORTED["training"] | {"precision": "bf16", "optimizer": "adam"},
        "sync": IMPORTED["sync"] | {"bucket": 26_214_400, "compression": {"kind": "fp16"}, "prefetch": 2},
        "input": {"samples_per_s": 500, "sample_size": 16_000},
        "run": {
            "tokens": 2e12,
            "checkpoint_time": 120,
            "checkpoint_interval": 10_800,
            "failures_per_gpu_year": 0.2,
        },
        "price": {
            "currency": "EUR",
            "gpu_hour": 1.5,
            "purchase": 150e3,
            "lifetime": 94_672_800,
            "power": 6500,
            "kwh": 0.25,
        },
        "compare": {"recomputation": {"all": {}, "selective": {"training.recompute": "selective"}}},
    }
    assert [(run.step_s, run.samples_per_s) for run in scenario.baselines] == [(None, 6.5), (4.0, None)]
    own, included = (baseline_run(scenario, index).cluster for index in range(2))
    assert (own.nodes, own.slow_gpus, included.nodes) == (1, {}, 2)


def test_an_imported_scenario():
    scenario = load(V1 / "imported.yaml")
    assert given(scenario) == IMPORTED
    assert given(baseline_run(scenario, 0)) == IMPORTED | {
        "software": IMPORTED["software"] | {"compiled": False},
        "training": IMPORTED["training"] | {"offload": False},
        "parallel": IMPORTED["parallel"] | {"context": 1, "pipeline": 1, "tensor_overlap": False},
    }


def test_a_searched_scenario():
    wiring = {"gpus_per_switch": 2, "gpus_per_socket": 4}
    assert given(load(V1 / "searched.yaml")) == {
        "model": {"name": "gpt2"},
        "cluster": {"gpu": "a100-80gb-sxm", "nodes": 1, "gpus_per_node": 2, "interconnect": wiring},
        "training": {"micro_batch": 8, "global_batch": 16, "accumulation": 1},
        "sync": {"sharding": "zero2"},
    }


def test_a_predictions_resolved_scenario():
    result = predict(V1 / "resolved.json")
    assert holds(result.to_dict()["scenario"], json.loads((V1 / "resolved.json").read_text(encoding="utf-8")))
    assert any("parallel.sequence" in warning for warning in result.warnings)


def test_a_plan():
    fast = {"cluster.network.kind": "ethernet", "cluster.network.bandwidth": "50 Gb/s"}
    assert given(load(V1 / "plan.yaml")) == {
        "model": {"name": "resnet50"},
        "cluster": {"gpu": "rtx4090", "gpus_per_node": 4},
        "training": {"global_batch": 1024, "micro_batch": 64},
        "run": {"epochs": 90, "dataset_samples": 1_280_000},
        "plan": {
            "deadline": 172_800,
            "budget": 1500,
            "max_gpus": 8,
            "layout": "written",
            "batch": "fixed",
            "machines": {
                "own": {"plan.gpus": [4], "price.purchase": "12k", "price.utilisation": 0.5},
                "rented": {"cluster.preset": "aws-g4dn.12xlarge", "price.node_hour": 4},
            },
            "networks": {"fast": fast | {"price.network_node_hour": 0.5}},
        },
    }
    assert set(plan(V1 / "plan.yaml", workers=1).to_frame()["machine"]) == {"own", "rented"}


def test_a_measured_profile():
    profile = read_profile(V1 / "measured.csv")
    assert (profile.gpu, profile.precision) == ("cpu", "fp32")
    assert profile.timings == {
        2: (
            MeasuredLayer("0", "conv2d", 171.018e-6, 143.314e-6, 896, 1024, 1536, 3072, (864, 32)),
            MeasuredLayer("1", "relu", 23.528e-6, 7.390e-6, 0, 1024, 1024, 2048, ()),
            MeasuredLayer("2", "attend", 110.545e-6, 81.299e-6, 0, 1024, 6144, 8192, ()),
            MeasuredLayer("3", "linear", 52.378e-6, 80.194e-6, 5160, 80, 1024, 2048, (40, 5120)),
        ),
        4: (
            MeasuredLayer("0", "conv2d", 266.376e-6, 167.301e-6, 896, 2048, 3072, 6144, (864, 32)),
            MeasuredLayer("1", "relu", 33.860e-6, 10.626e-6, 0, 2048, 2048, 4096, ()),
            MeasuredLayer("2", "attend", 165.294e-6, 92.799e-6, 0, 2048, 12288, 16384, ()),
            MeasuredLayer("3", "linear", 78.398e-6, 114.587e-6, 5160, 160, 2048, 4096, (40, 5120)),
        ),
    }


def test_a_captured_profile():
    profile = read_profile(V1 / "captured.csv")
    assert (profile.gpu, profile.precision, profile.batches) == (None, "fp32", (4,))
    assert [layer._replace(kernels=None) for layer in profile.timings[4]] == [
        MeasuredLayer("0", "conv2d", 0, 0, 896, 2048, 3072, 6144, (864, 32)),
        MeasuredLayer("1", "relu", 0, 0, 0, 2048, 2048, 4096, ()),
        MeasuredLayer("2", "attend", 0, 0, 0, 2048, 2560, 4096, ()),
        MeasuredLayer("3", "linear", 0, 0, 5160, 160, 2048, 4096, (40, 5120)),
    ]
    conv, attention = (4, 3, 8, (8, 8), (3, 3), 2, (1, 1)), (4, 2, 2, 16, 16, 4, True)
    gradients = Matmul(4, 128, 10, 1, True, False), Matmul(10, 128, 4, 1, True, True)
    assert [layer.kernels for layer in profile.timings[4]] == [
        ((Conv(*conv, "forward"), Pointwise(4096, 1)), (Conv(*conv, "weights"), Pointwise(2048, 1))),
        ((Pointwise(4096, 1),), (Pointwise(6144, 1),)),
        (
            (Attention(*attention, False), Pointwise(4096, 1)),
            (Attention(*attention, True), Pointwise(12288, 2)),
        ),
        ((Matmul(4, 10, 128, 1, True, False), Pointwise(164, 1)), (*gradients, Pointwise(372, 3))),
    ]


def test_a_calibration():
    path = V1 / "calibration.json"
    assert read_calibration(path).model_dump(mode="json", exclude_unset=True) == CALIBRATION
    measured = measurements_of(load_cluster({"calibration": path}))
    assert (measured.device.name, measured.compute.launch_s) == ("AMD EPYC", 4.474e-6)
    assert measured.compute.constants["fp32"]["product_efficiency"] == 0.9266
    assert [copy.bytes_per_s for copy in measured.copies] == [18.92e9]
    assert [(curve.op, [point.seconds for point in curve.points]) for curve in measured.curves] == [
        ("all_reduce", [345.9e-6, 6.031e-3]),
        ("send_recv", [729.7e-6, 4.71e-3]),
    ]
    assert (measured.fan_in.senders, measured.fan_in.bytes_per_s) == (1, 1.757e9)


def test_a_sweeps_results(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep_results, "build", lambda: "0.1.0+fb15c9e5")  # no other build resumes them
    points = "pa19f23577f139ab8", "p08bd7b0487e31906", "pab822812d8ddbd7b"
    wanted = [sweep_results.StoredPoint(point, {"training.global_batch": 64}, {}) for point in points]
    file = sweep_results.ResultsFile(Path(shutil.copy(V1 / "sweep.csv", tmp_path)), ())
    rows = file.resume(wanted, force=False)
    assert {column: value for column, value in rows[1].items() if value} == {
        "gpus": 2,
        "step_s": 0.04721647308207618,
        "step_s_low": 0.042890352261105436,
        "step_s_high": 0.05237099129132265,
        "samples_per_s": 1355.4591400494714,
        "mfu": 0.3450740267701091,
        "memory_bytes": 858_367_456,
        "fits": True,
        "bottleneck": "gradient_sync",
        "compute_s": 0.027748455169369197,
        "optimizer_s": 0.007997021705882353,
        "host_s": 0.00392,
        "gradient_sync_s": 0.004065751443680068,
        "straggler_s": 0.0034852447631445686,
    }
    assert [rows[n]["step_s"] for n in range(3)] == [0.06253183953972338, 0.04721647308207618, None]
    assert rows[2]["skipped"].startswith("training.global_batch: 64 cannot be divided")


def test_any_build_draws_a_sweeps_results():
    frame = pd.read_csv(V1 / "sweep.csv")
    assert list(frame.loc[1, ["speedup", "efficiency"]]) == pytest.approx([1.3243649, 0.6621824])
    drawn = [list(trace.y) for trace in plot(frame).data]
    assert pytest.approx([1023.4786, 1355.4591]) in [values[:2] for values in drawn]


def test_a_table_of_runs():
    runs = read_runs(V1 / "runs.csv")
    assert [(run.source, run.series, run.name) for run in runs] == [
        ("made up", "scaling", "one node"),
        ("made up", "scaling", "two nodes"),
        ("made up", "", "too large"),
    ]
    assert [(run.step_s, run.samples_per_s, run.allocated_bytes, run.out_of_memory) for run in runs] == [
        (0.2, None, 5_905_580_032, False),
        (None, 4500, None, False),
        (None, None, None, True),
    ]
    job = {
        "model": "resnet50",
        "cluster.gpu": "v100-16gb-sxm",
        "cluster.nodes": 1,
        "training.micro_batch": 64,
    }
    changes = {}, {"cluster.nodes": 2, "cluster.network.bandwidth": "25 Gb/s"}, {"training.micro_batch": 1024}
    assert [load(run.values) for run in runs] == [load(job | change) for change in changes]


@pytest.mark.parametrize(
    ("scenario", "gpus"),
    [
        (V1 / "scenario.yaml", 32),
        (V1 / "searched.yaml", 2),
        ({"model.profile": V1 / "measured.csv", "cluster.gpu": "cpu"}, 1),
        (
            {
                "model.profile": V1 / "captured.csv",
                "cluster.calibration": V1 / "calibration.json",
                "cluster.nodes": 2,
            },
            2,
        ),
    ],
)
def test_they_resolve_into_jobs(scenario, gpus):
    assert resolve(load(scenario)).job.layout.gpus == gpus


@pytest.mark.usefixtures("hub")  # an empty one, so that an id must be built in
@pytest.mark.parametrize("names", [NAMES, MORE_NAMES], ids=["names", "more_names"])
def test_every_key_choice_and_name_is_still_read(names):
    assert set(names["keys"]) <= set(VALUE_TYPES)
    sheet = {"cluster.gpu": {"memory_gib": 16, "mem_bw_gbs": 900, "fp32_tflops": 15}}
    for key, words in (names["choices"] | names["built_in"]).items():
        for word in words:
            load(SMALLEST | sheet, {key: word}, NAME_CHECKS)
    assert all(find_file(example).is_file() for example in names["examples"])


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("generation", NAMES["generations"] + MORE_NAMES["generations"])
def test_a_calibration_may_hold_any_constant_at_either_end_of_its_range(tmp_path, generation, end):
    kind = "cpu" if generation == "cpu" else "gpu"
    ranges = NAMES[f"{kind}_constants"] | MORE_NAMES[f"{kind}_constants"]
    constants = {"fp32": {name: ends[end] for name, ends in ranges.items()}}
    device = {"name": "any", "listed_as": "cpu" if kind == "cpu" else None}
    compute = CALIBRATION["compute"] | {"generation": generation, "constants": constants}
    (path := tmp_path / "c.json").write_text(json.dumps(CALIBRATION | {"device": device, "compute": compute}))
    assert measurements_of(load_cluster({"calibration": path})).compute.constants == constants


def test_a_fine_tune_and_the_lengths_of_its_samples():
    scenario = load(V1 / "tuned.yaml")
    assert given(scenario) == {
        "model": {"name": "Qwen/Qwen3-0.6B"},
        "cluster": {"gpu": "l4", "gpus_per_node": 1},
        "training": {
            "seq_len": 256,
            "lengths": str(V1 / "tuned-chats.lengths.txt"),
            "lora_rank": 8,
            "lora_targets": "qv",
            "base_weights": "nf4",
        },
    }
    result = predict(scenario)
    assert result.tokens_per_s / result.samples_per_s == pytest.approx((5 + 120 + 37 + 37 + 256 + 64) / 6)


def holds(read, stored):
    """Whether `read` has all that is stored. A later format may add keys at any depth."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


@pytest.mark.parametrize("name", ["step.capture", "captioner.capture"])
def test_a_capture_opens_whole(name):
    stored = json.loads(gzip.decompress((V1 / name).read_bytes()))
    assert holds(read_capture(V1 / name).file.model_dump(mode="json"), stored)


def test_a_capture_of_replicas_runs_on_any_number():
    scenario = load({"model.capture": str(V1 / "step.capture"), "cluster.preset": "dgx-h100"})
    assert resolve(scenario).samples_per_step == 8 * 8
    larger = predict(scenario, gpus=32)
    assert larger.samples_per_s * larger.step_s == pytest.approx(32 * 8)


def test_a_split_and_sharded_capture():
    file = read_capture(V1 / "captioner.capture").file
    assert (file.parameters, file.trained_parameters, file.has_flash) == (2_295_040, 2_098_176, True)
    sent = Counter()
    for one in file.transfers:
        sent[one.op, None if one.is_copy else file.groups[one.queue], one.cause] += one.size_bytes
    replicas, pair = tuple(range(0, 16, 2)), (0, 1)
    assert sent == {
        ("all_gather", replicas, "gradient_sync"): 9_184_256,
        ("reduce_scatter", replicas, "gradient_sync"): 10_493_952,
        ("all_reduce", pair, "model_traffic"): 2_359_296,
        ("from_host", None, "input"): 393_216,
        ("to_host", None, "model_traffic"): 131_072,
    }
    kernels = {
        (kernel, one.channels_last, bool(one.doubt)) for one in file.operators for kernel in one.kernels
    }
    assert kernels >= {
        (Conv(4, 3, 256, (64, 64), (16, 16), 16, (0, 0), "forward"), True, False),
        (Attention(4, 4, 4, 64, 64, 32, False, False), False, True),
        (Attention(4, 4, 2, 64, 64, 32, True, True), False, False),
    }


def test_a_captured_scenario_is_predicted():
    file, result = read_capture(V1 / "captioner.capture").file, predict(V1 / "captioner.yaml")
    assert (result.gpus, result.parameters, result.scenario.cluster.gpu) == (16, 2_295_040, "h100-sxm")
    assert result.samples_per_s * result.step_s == pytest.approx(8 * 2 * 4)
    assert result.tokens_per_s / result.samples_per_s == pytest.approx(48)
    assert result.memory_reserved_bytes == 56_623_104
    assert result.breakdown_s["gradient_sync"] > 0 < result.breakdown_s["model_traffic"]
    assert len(file.warnings) == 2 and set(file.warnings) <= set(result.warnings)


def test_timed_operators_open_whole_and_are_found_by_their_capture(tmp_path):
    stored = json.loads((V1 / "operators.json").read_text(encoding="utf-8"))
    assert holds(read_calibration(V1 / "operators.json").model_dump(mode="json"), stored)
    seconds = {one["call"]: one["seconds"] for one in stored["operators"]}
    runs = read_capture(V1 / "captioner.capture").file.runs()
    assert len(seconds) == 106 and seconds.keys() <= {one.digest for one, _ in runs}

    # They were timed on a CPU, and count only on their own device. They are so slow that they are the step.
    device = {"name": "NVIDIA H100 80GB HBM3", "listed_as": "h100-sxm"}
    (path := tmp_path / "operators.json").write_text(json.dumps(stored | {"device": device}))
    timed = predict(load(V1 / "captioner.yaml", {"cluster.calibration": str(path)})).breakdown_s
    total_s = sum(count * seconds.get(one.digest, 0) for one, count in runs)
    assert timed["compute"] + timed["optimizer"] == pytest.approx(total_s, rel=0.1)
