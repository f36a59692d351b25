"""What a scenario resolves to: defaults, presets, other sizes, refusals and warnings."""

import re

import pytest

from simdist import ScenarioError, predict
from simdist.errors import LayoutError
from tests.schedules.rig import write_profile

BASE = {"model.name": "gpt2", "cluster.gpu": "a100-80gb-sxm", "cluster.nodes": 2}
CNN = {"model.name": "alexnet"}
MOE = {"model.experts": 8}
PS = {"sync.kind": "ps"}
FSDP = {"sync.sharding": "zero3"}
PIPELINE = {"parallel.pipeline": 2}
GBIT = 1e9 / 8


def dotted(block, prefix=""):
    flat = {}
    for name, value in block.items():
        is_block = isinstance(value, dict) and name != "cluster.slow_gpus"
        flat |= dotted(value, f"{prefix}{name}.") if is_block else {prefix + name: value}
    return flat


def job(*changes):
    """`BASE`, as if it had been written with each of `changes`."""
    return BASE | {key: value for one in changes for key, value in dotted(one).items()}


def resolved(changes, **options):
    return predict(job(changes), **options)


def value_at(scenario, key):
    for name in key.split("."):
        scenario = getattr(scenario, name)
    return scenario


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {},
            {"cluster.gpus_per_node": 8, "cluster.interconnect.kind": "nvswitch", "cluster.network.nics": 8},
        ),
        ({}, {"training.precision": "bf16", "training.optimizer": "adam", "training.seq_len": 1024}),
        ({}, {"software.framework": "pytorch", "software.attention": "flash2", "sync.transport": "nccl"}),
        ({}, {"training.accumulation": 1, "training.global_batch": 16 * 8, "sync.bucket": 25 * 2**20}),
        (CNN, {"training.precision": "tf32", "training.optimizer": "momentum", "training.image_size": 224}),
        (
            {"cluster.gpu": "h100-sxm"},
            {"software.attention": "flash3", "cluster.network.bandwidth": 400 * GBIT},
        ),
        ({"cluster.gpu": "v100-16gb-sxm"}, {"training.precision": "fp16", "software.attention": "standard"}),
        (
            {"cluster.gpu": "p100-sxm"},
            {"training.precision": "fp32", "cluster.interconnect.kind": "nvlink-mesh"},
        ),
        ({"cluster.gpu": "rtx4090"}, {"cluster.interconnect.p2p": False, "cluster.network.kind": "ethernet"}),
        ({"cluster.gpu": "cpu"}, {"cluster.gpus_per_node": 1, "sync.transport": "gloo"}),
        ({"cluster.gpus_per_node": 2}, {"cluster.network.nics": 2}),
        (
            {"cluster.network.bandwidth": "10 Gb/s"},
            {"cluster.network.kind": "ethernet", "cluster.network.nics": 1},
        ),
        ({"cluster.network.bandwidth": "100 Gb/s"}, {"cluster.network.kind": "infiniband"}),
        ({"software.year": 2021}, {"software.attention": "standard"}),
        ({"software.year": 2022}, {"software.attention": "flash1"}),
        ({"training.precision": "fp32"}, {"software.attention": "standard"}),
        ({"software": "tensorflow1"} | PS, {"software.year": 2020, "software.launcher": "per-node"}),
        ({"software": "deepspeed"}, {"sync.overlap": False}),
        ({"parallel.tensor": 2}, {"software.framework": "megatron", "parallel.sequence": False}),
        ({"parallel": {"tensor": 2, "tensor_overlap": True}}, {"parallel.sequence": True}),
        ({"parallel.tensor": 2} | FSDP, {"software.framework": "pytorch", "sync.prefetch": 1}),
        (PIPELINE, {"parallel.schedule": "1f1b", "training.accumulation": 8}),
        (PIPELINE | {"parallel.schedule": "interleaved"}, {"parallel.virtual_stages": 2}),
        (PIPELINE | {"parallel.virtual_stages": 3}, {"parallel.schedule": "interleaved"}),
        ({"training.global_batch": 16 * 12}, {"training.micro_batch": 6, "training.accumulation": 2}),
        ({"training": {"global_batch": 640, "accumulation": 2}}, {"training.micro_batch": 20}),
        ({"training": {"global_batch": 640, "micro_batch": 4}}, {"training.accumulation": 10}),
        (PS, {"sync.transport": "grpc", "sync.servers": None, "sync.local_reduce": "gpu", "sync.bucket": 0}),
        (PS | {"sync.mode": "async"}, {"sync.local_reduce": "none", "cluster.jitter": 0.05}),
        ({"sync": "local-sgd"}, {"sync.period": 8}),
        ({"sync.compression": "topk"}, {"sync.compression.ratio": 0.01, "sync.compression.rank": None}),
    ],
)
def test_defaults(changes, expected):
    scenario = resolved(changes).scenario
    assert {key: value_at(scenario, key) for key in expected} == expected


def test_only_what_was_not_given_is_listed_as_assumed():
    assumed = resolved({"training.precision": "fp16"}).assumed
    assert assumed["cluster.network"] == "infiniband, 8 × 200 Gb/s"
    assert assumed["cluster.interconnect"] == "nvswitch"
    assert "training.precision" not in assumed
    assert "cluster.network" not in resolved({"cluster.nodes": 1}).assumed


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"gpu": "titan-x", "gpus_per_node": 8, "interconnect.bandwidth": 13e9, "network.nics": 1}),
        (
            {"gpu": "m40", "gpus_per_node": 4},
            {"gpu": "m40", "gpus_per_node": 4, "interconnect.bandwidth": 13e9},
        ),
        ({"network.bandwidth": "10 Gb/s"}, {"network.kind": "infiniband", "network.bandwidth": 10 * GBIT}),
        ({"network": "ethernet"}, {"network.bandwidth": 100 * GBIT}),
        # A measured rate belongs to its kind of link.
        ({"interconnect": "pcie4"}, {"interconnect.bandwidth": None, "interconnect.gpus_per_switch": 4}),
    ],
)
def test_keys_override_a_preset(changes, expected):
    cluster = predict(CNN | {"cluster": {"preset": "titan-x-box"} | changes}).scenario.cluster
    assert {key: value_at(cluster, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "changes", "spelled_out"),
    [
        ("gpt2", {"layers": 24, "hidden": 1024, "heads": 16}, {"name": "gpt2-medium"}),
        ("llama2-7b", {"layers": 40, "hidden": 5120, "heads": 40, "ffn": 13_824}, {"name": "llama2-13b"}),
        ("llama3-8b", {"experts": 8, "vocab": 32_000}, {"name": "mixtral-8x7b"}),
        ("mixtral-8x7b", {"experts": 1}, {"name": "llama3-8b", "vocab": 32_000}),
    ],
)
def test_what_followed_from_a_changed_key_of_a_built_in_shape_follows_still(name, changes, spelled_out):
    changed, named = (
        resolved({"model": model, "training": {"seq_len": 1024, "micro_batch": 1}})
        for model in ({"name": name} | changes, spelled_out)
    )
    assert (changed.parameters, changed.tflops_per_gpu) == (named.parameters, named.tflops_per_gpu)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"name": None, "layers": 2, "hidden": 256, "lm_head": False}},
        {"cluster": {"gpu": None, "preset": "titan-x-box", "network": "roce"}},
        CNN | PS | {"cluster.nodes": 1},
        CNN | {"sync": "local-sgd", "input.samples_per_s": 100},
        FSDP | {"sync.overlap": False},
        FSDP | PIPELINE | {"parallel.tensor": 2},
        MOE | {"parallel.expert": 4, "sync.compression": "powersgd"},
    ],
)
def test_the_resolved_scenario_gives_the_same_result(changes):
    first = resolved(changes).to_dict()
    assert predict(first["scenario"]).to_dict() | {"assumed": first["assumed"]} == first


def resized(gpus, changes):
    return resolved(changes, gpus=gpus)


@pytest.mark.parametrize(("gpus", "nodes", "each"), [(1, 1, 1), (6, 1, 6), (8, 1, 8), (40, 5, 8)])
def test_gpus_fill_whole_nodes_or_part_of_one(gpus, nodes, each):
    cluster = resized(gpus, {}).scenario.cluster
    assert (cluster.nodes, cluster.gpus_per_node) == (nodes, each)


def test_a_part_of_a_node_is_wired_like_the_whole():
    changes = {"cluster.gpu": "v100-32gb-sxm", "cluster.gpus_per_node": 16}
    assert (
        resized(8, changes).scenario.cluster.interconnect == resolved(changes).scenario.cluster.interconnect
    )


@pytest.mark.parametrize(
    ("training", "micro_batch", "accumulation"),
    [
        ({"micro_batch": 4, "accumulation": 2}, 4, 2),
        ({"micro_batch": 4, "global_batch": 128}, 4, 1),
        ({"micro_batch": 4, "accumulation": 2, "global_batch": 128}, 4, 1),
        ({"accumulation": 2, "global_batch": 128}, 2, 2),
    ],
)
def test_a_given_global_batch_stays_fixed_and_otherwise_the_accumulation(training, micro_batch, accumulation):
    result = resized(32, {"training": training}).scenario.training
    assert (result.micro_batch, result.accumulation) == (micro_batch, accumulation)


def test_degrees_and_given_servers_stay_fixed():
    scenario = resized(64, PS | PIPELINE | {"sync.servers": 3}).scenario
    training = scenario.training
    replicas = training.global_batch / (training.micro_batch * training.accumulation)
    assert (scenario.parallel.pipeline, replicas, scenario.sync.servers) == (2, 32, 3)


def test_gpus_that_leave_a_node_part_filled_are_a_layout_error():
    error = refusal({}, gpus=12)
    assert isinstance(error, LayoutError)
    assert error.problems[0].key == "cluster.gpus_per_node"


def test_batches_that_disagree_are_refused_at_every_size():
    error = refusal({"training": {"micro_batch": 4, "accumulation": 2, "global_batch": 256}}, gpus=32)
    assert not isinstance(error, LayoutError)
    assert error.problems[0].key == "training.accumulation"


def refusal(changes, **options):
    with pytest.raises(ScenarioError) as caught:
        resolved(changes, **options)
    return caught.value


@pytest.mark.parametrize(
    ("changes", "key", "numbers"),
    [
        ({"parallel": {"tensor": 2, "pipeline": 3}}, "parallel.tensor", "16 2 3"),
        ({"training": {"global_batch": 100, "micro_batch": 2}}, "training.global_batch", "100 16 2"),
        ({"training.global_batch": 8}, "training.global_batch", "8 16"),
        (
            {"training": {"global_batch": 64, "micro_batch": 2, "accumulation": 3}},
            "training.accumulation",
            "16 2 3 96 64",
        ),
        (MOE | {"parallel.expert": 3}, "parallel.expert", "16 3"),
        (FSDP | {"sync.shard_group": 3}, "sync.shard_group", "16 3"),
        (FSDP | MOE | {"sync.shard_group": 2, "parallel.expert": 4}, "sync.shard_group", "2"),
        ({"training.accumulation": 10**6}, "training.accumulation", "500,000"),
        (FSDP | {"training.accumulation": 10**5}, "training.accumulation", "100,000"),
        ({"sync.transport": "copy"}, "sync.transport", ""),
        (PS | {"sync.server_replicas": 3}, "sync.server_replicas", "3 2"),
        (PS | {"sync.backup_workers": 2}, "sync.backup_workers", "2"),
        (PS | {"sync.mode": "async", "cluster.nodes": 200}, "sync.mode", "1,600"),
        (
            PS | {"sync.mode": "async", "cluster.nodes": 100, "sync.servers": 4000},
            "sync.servers",
            "3,200,000",
        ),
    ],
)
def test_numbers_that_do_not_work_at_this_size_are_named(changes, key, numbers):
    error = refusal(changes)
    assert isinstance(error, LayoutError)
    (problem,) = error.problems
    assert problem.key == key
    assert set(numbers.split()) <= set(re.findall(r"\d+(?:,\d{3})*", problem.cause))


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"model": {"name": "gpt2", "mlp": [2, 2]}}, "model.mlp"),
        ({"model": {"name": None, "layers": 2}}, "model"),
        ({"model": {"name": "alexnet", "layers": 2}}, "model.layers"),
        ({"model": {"name": None, "layers": 2, "hidden": 100, "heads": 3}}, "model.heads"),
        ({"model.hidden": 1024}, "model.heads"),
        ({"model.kv_heads": 5}, "model.kv_heads"),
        ({"model.top_k": 2}, "model.top_k"),
        ({"model.layers": 10_001}, "model.layers"),
        ({"cluster.gpu": None}, "cluster.gpu"),
        ({"cluster.nodes": 10**6}, "cluster.nodes"),
        ({"cluster": {"gpu": "t4", "interconnect": "nvswitch"}}, "cluster.interconnect.kind"),
        ({"cluster": {"gpus_per_node": 16, "interconnect": "nvlink-mesh"}}, "cluster.interconnect.kind"),
        ({"cluster.network": {"bandwidth": "1 Gb/s", "achieved": "1 GB/s"}}, "cluster.network.achieved"),
        (CNN | {"parallel.tensor": 2}, "parallel.tensor"),
        (CNN | {"parallel.context": 2}, "parallel.context"),
        (CNN | {"parallel.sequence": True}, "parallel.sequence"),
        (CNN | {"parallel.tensor_overlap": True}, "parallel.tensor_overlap"),
        (CNN | {"training.lora_rank": 2}, "training.lora_rank"),
        (CNN | {"training.recompute": "selective"}, "training.recompute"),
        ({"parallel.expert": 2}, "parallel.expert"),
        ({"parallel.tensor": 8}, "parallel.tensor"),
        ({"model.experts": 6, "parallel.expert": 4}, "parallel.expert"),
        ({"parallel.context": 2, "training.seq_len": 99}, "parallel.context"),
        ({"parallel.pipeline": 16}, "parallel.pipeline"),
        (PIPELINE | {"parallel": {"schedule": "gpipe", "virtual_stages": 2}}, "parallel.virtual_stages"),
        (FSDP | PS, "sync.sharding"),
        (FSDP | {"sync.compression": "int8"}, "sync.compression"),
        (FSDP | {"sync.sparse": True}, "sync.sparse"),
        (FSDP | {"sync.priority": True}, "sync.priority"),
        (FSDP | {"sync.local_reduce": "cpu"}, "sync.local_reduce"),
        ({"sync": {"priority": True, "overlap": False}}, "sync.priority"),
        ({"sync": {"priority": True, "every_pass": True}}, "sync.priority"),
        ({"sync.local_reduce": "none"}, "sync.local_reduce"),
        ({"sync.mode": "async"}, "sync.mode"),
        (PS | {"sync.mode": "bounded"}, "sync.staleness"),
        (PS | {"sync.mode": "async", "sync.backup_workers": 1}, "sync.backup_workers"),
        (PS | PIPELINE | {"sync.backup_workers": 1}, "sync.backup_workers"),
        (PIPELINE | {"sync.every_pass": True}, "sync.every_pass"),
        (PS | {"sync.every_pass": True}, "sync.every_pass"),
        (PS | {"sync.servers": 5000}, "sync.servers"),
        (PS | MOE | {"parallel.expert": 2}, "parallel.expert"),
        (PS | {"training.offload": True}, "training.offload"),
        ({"input": {"feed": "rpc", "sample_size": "0 B"}}, "input.sample_size"),
    ],
)
def test_refusals(changes, key):
    error = refusal(changes)
    assert not isinstance(error, LayoutError)
    assert [problem.key for problem in error.problems] == [key]


def test_conflicts_are_reported_together():
    error = refusal(CNN | {"training.lora_rank": 2, "sync.mode": "async"})
    assert {problem.key for problem in error.problems} == {"training.lora_rank", "sync.mode"}


def test_exact_mode_refuses_what_would_take_hours():
    assert "20,000,000" in str(refusal({"cluster.nodes": 2**18}, exact=True))


@pytest.mark.parametrize(
    ("context", "key", "value"),
    [
        ({"model.lm_head": False}, "model.tied", True),
        ({"cluster.interconnect": {"kind": "pcie4", "bandwidth": "9 GB/s"}}, "cluster.interconnect.lanes", 4),
        ({"cluster.gpu": "cpu"}, "cluster.interconnect.lanes", 4),
        ({}, "cluster.network.nodes_per_leaf", 1),
        ({}, "cluster.network.mtu", 9000),
        (CNN, "software.attention", "flash2"),
        (CNN, "training.seq_len", 10),
        ({}, "training.image_size", 10),
        ({}, "parallel.sequence", True),
        ({}, "parallel.tensor_overlap", True),
        ({}, "parallel.schedule", "zero-bubble-2p"),
        ({}, "parallel.virtual_stages", 2),
        (MOE, "parallel.split_experts", False),
        ({}, "sync.servers", 2),
        ({}, "sync.colocated", False),
        ({}, "sync.server_replicas", 2),
        ({}, "sync.placement", "balanced"),
        ({}, "sync.backup_workers", 1),
        ({}, "sync.staleness", 1),
        ({}, "sync.period", 2),
        ({}, "sync.block_momentum", True),
        ({}, "sync.shard_group", 2),
        ({}, "sync.prefetch", 2),
        ({}, "sync.compression.ratio", 0.5),
        ({}, "sync.compression.rank", 2),
        ({"software": "megatron", "training.precision": "fp16"}, "sync.compression", "fp16"),
        ({}, "sync.sparse", True),
        ({"model.tied": False, "training.lora_rank": 2}, "sync.sparse", True),
        ({"sync": "local-sgd", "model.tied": False}, "sync.sparse", True),
        ({"sync": "local-sgd"}, "sync.overlap", True),
        ({"sync": "local-sgd"}, "sync.bucket", "1 MB"),
        ({"sync": "local-sgd"}, "sync.priority", True),
        ({}, "sync.algorithm", "in-switch"),
        (PS | {"cluster.nodes": 1}, "sync.algorithm", "two-level"),
        (FSDP, "sync.algorithm", "tree"),
        ({"sync.local_reduce": "cpu"}, "sync.algorithm", "tree"),
        ({"sync.compression": "int8"}, "sync.algorithm", "tree"),
        (FSDP, "sync.bucket", "1 GB"),
        (FSDP | {"training.accumulation": 2}, "sync.every_pass", True),
        (FSDP | PIPELINE, "sync.prefetch", 3),
        (FSDP | {"sync.overlap": False}, "sync.prefetch", 3),
        ({"input.sample_size": "1 MB"}, "input.shared", True),
        ({"input.sample_size": "0 B"}, "input.prefetch", False),
    ],
)
def test_a_key_that_cannot_matter_draws_a_warning_and_changes_nothing(context, key, value):
    before, after = predict(job(context)), predict(job(context, {key: value}))
    assert (after.step_s, after.memory_bytes) == (before.step_s, before.memory_bytes)
    assert any(key in warning for warning in after.warnings)
    assert not any(key in warning for warning in before.warnings)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sync.compression": "1bit"}, "convergence"),
        ({"sync": "local-sgd"}, "convergence"),
        (PS | {"sync.mode": "async"}, "convergence"),
        (PS | {"sync.backup_workers": 1}, "convergence"),
        ({"sync.transport": "rdma", "cluster.network": "ethernet"}, "roce"),
        ({"software.year": 2090}, "2026"),
        ({"software.attention": "flash3"}, "flash2"),
        ({"software.attention": "flash2", "training.precision": "fp32"}, "Fused attention"),
        ({"software.attention": "flash2", "cluster.gpu": "k80"}, "Fused attention"),
        ({"cluster.gpu": "t4", "training.precision": "bf16"}, "fp32 rate"),
        ({"training.precision": "tf32", "cluster.gpu": "t4"}, "fp32"),
        ({"training.precision": "bf16", "cluster.gpu": "t4"}, "bf16"),
        ({"cluster.interconnect": "pcie5"}, "PCIe 4"),
        ({"cluster.slow_gpus": {16: 0.5}}, "16"),
    ],
)
def test_warnings(changes, words):
    assert sum(words in warning for warning in resolved(changes).warnings) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sync.compression": "fp16"},
        {"cluster.nodes": 1, "cluster.network": {"bandwidth": "1 Gb/s", "oversubscription": 2}},
        {"cluster.network.mtu": 9000, "sync.transport": "gloo"},
        {"cluster.gpu": "h100-sxm", "sync.algorithm": "in-switch"},
        FSDP | {"sync.shard_group": 64},
        FSDP | PIPELINE | {"sync.bucket": "1 GB"},
    ],
)
def test_keys_that_matter_here_or_at_another_size_draw_no_warning(changes):
    assert resolved(changes).warnings == ()


@pytest.mark.parametrize(
    ("measured_on", "faster", "words"),
    [("a100", False, None), ("k80", True, "k80"), ("mystery", False, "mystery")],
)
def test_a_profile_from_another_gpu_is_rescaled(tmp_path, measured_on, faster, words):
    path = tmp_path / "layers.csv"
    write_profile(path, [0.1])
    header, row = path.read_text().splitlines()
    path.write_text(f"{header},gpu\n{row},{measured_on}")
    result = resolved({"model": {"name": None, "profile": str(path)}})
    assert (result.breakdown_s["compute"] < 1) == faster
    assert [words in warning for warning in result.warnings] == ([True] if words else [])
