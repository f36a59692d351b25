"""What a scenario resolves to: defaults, presets, other sizes, refusals and warnings."""

import pytest

from simdist import ScenarioError, predict
from simdist.errors import LayoutError
from simdist.job.resolve import resolve
from simdist.job.what_if import with_gpus
from simdist.scenario.loading import load
from tests.schedules.rig import write_profile

BASE = {"model": "gpt2", "cluster": {"gpu": "a100-80gb-sxm", "nodes": 2}}
CNN = {"model": "alexnet"}
MOE = {"model.experts": 8}
PS = {"sync.kind": "ps"}
FSDP = {"sync.sharding": "zero3"}
PIPELINE = {"parallel.pipeline": 2}
GBIT = 1e9 / 8


def resolved(changes):
    return resolve(load(BASE, changes))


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
    assumed = resolved({"training.precision": "fp16"}).notes.assumed
    assert assumed["cluster.network"] == "infiniband, 8 × 200 Gb/s"
    assert assumed["cluster.interconnect"] == "nvswitch"
    assert "training.precision" not in assumed
    assert "cluster.network" not in resolved({"cluster.nodes": 1}).notes.assumed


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
    cluster = resolve(load(CNN | {"cluster": {"preset": "titan-x-box"} | changes})).scenario.cluster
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
        resolve(load(BASE | {"model": model, "training.seq_len": 1024}))
        for model in ({"name": name} | changes, spelled_out)
    )
    assert (changed.parameters, changed.flops_per_sample) == (named.parameters, named.flops_per_sample)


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
    first = predict(load(BASE, changes)).to_dict()
    assert predict(first["scenario"]).to_dict() | {"assumed": first["assumed"]} == first


def resized(gpus, changes):
    return resolve(with_gpus(load(BASE, changes), gpus))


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
    layout = resized(32, {"training": training}).job.layout
    assert (layout.micro_batch, layout.micro_batches) == (micro_batch, accumulation)


def test_degrees_and_given_servers_stay_fixed():
    job = resized(64, PS | PIPELINE | {"sync.servers": 3}).job
    assert (job.layout.pipeline, job.layout.data, job.gradients.servers.count) == (2, 32, 3)


def test_gpus_that_leave_a_node_part_filled_are_a_layout_error():
    with pytest.raises(LayoutError, match="12 GPUs do not fill nodes of 8"):
        resized(12, {})


def test_batches_that_disagree_are_refused_at_every_size():
    with pytest.raises(ScenarioError, match="but global_batch is 256") as caught:
        resized(32, {"training": {"micro_batch": 4, "accumulation": 2, "global_batch": 256}})
    assert not isinstance(caught.value, LayoutError)


def refusal(changes, **options):
    with pytest.raises(ScenarioError) as caught:
        predict(load(BASE, changes), **options)
    return caught.value


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"parallel": {"tensor": 2, "pipeline": 3}},
            "parallel.tensor: 16 GPUs cannot be divided by tensor 2 × pipeline 3",
        ),
        (
            {"training": {"global_batch": 100, "micro_batch": 2}},
            "100 cannot be divided by data-parallel replicas 16 × micro_batch 2",
        ),
        (
            {"training.global_batch": 8},
            "training.global_batch: 8 cannot be divided by data-parallel replicas 16",
        ),
        (
            {"training": {"global_batch": 64, "micro_batch": 2, "accumulation": 3}},
            "16 × micro_batch 2 × accumulation 3 makes 96, but global_batch is 64",
        ),
        (MOE | {"parallel.expert": 3}, "a stage's 16 GPUs cannot be divided into expert groups of 3"),
        (FSDP | {"sync.shard_group": 3}, "16 data-parallel replicas cannot be divided into groups of 3"),
        (FSDP | MOE | {"sync.shard_group": 2, "parallel.expert": 4}, "2 GPUs must hold whole expert groups"),
        ({"training.accumulation": 10**6}, "at most 500,000"),
        (FSDP | {"training.accumulation": 10**5}, "100,000 micro-batches"),
        ({"sync.transport": "copy"}, "sync.transport: plain copies cannot leave a node"),
        (PS | {"sync.server_replicas": 3}, "sync.server_replicas: 3 for only 2 workers"),
        (PS | {"sync.backup_workers": 2}, "sync.backup_workers: 2 of only 2 workers"),
        (PS | {"sync.mode": "async", "cluster.nodes": 200}, "1,600 asynchronous workers"),
        (
            PS | {"sync.mode": "async", "cluster.nodes": 100, "sync.servers": 4000},
            "3,200,000 connections",
        ),
    ],
)
def test_numbers_that_do_not_work_at_this_size_are_named(changes, message):
    error = refusal(changes)
    assert isinstance(error, LayoutError)
    assert message in str(error)


@pytest.mark.parametrize(
    ("changes", "key", "cause"),
    [
        ({"model": {"name": "gpt2", "mlp": [2, 2]}}, "model.mlp", "not both"),
        ({"model": {"name": None, "layers": 2}}, "model", "at least layers and hidden"),
        ({"model": {"name": "alexnet", "layers": 2}}, "model.layers", "only a transformer"),
        ({"model": {"name": None, "layers": 2, "hidden": 100, "heads": 3}}, "model.heads", "do not divide"),
        ({"model.hidden": 1024}, "model.heads", "12 heads do not divide a hidden size of 1024"),
        ({"model.kv_heads": 5}, "model.kv_heads", "5 does not divide 12 heads"),
        ({"model.top_k": 2}, "model.top_k", "more than the 1 experts"),
        ({"model.layers": 10_001}, "model.layers", "at most 10,000"),
        ({"cluster.gpu": None}, "cluster.gpu", "missing"),
        ({"cluster.nodes": 10**6}, "cluster.nodes", "8,000,000 GPUs"),
        ({"cluster": {"gpu": "t4", "interconnect": "nvswitch"}}, "cluster.interconnect.kind", "no NVLink"),
        (
            {"cluster": {"gpus_per_node": 16, "interconnect": "nvlink-mesh"}},
            "cluster.interconnect.kind",
            "at most 8",
        ),
        (
            {"cluster.network": {"bandwidth": "1 Gb/s", "achieved": "1 GB/s"}},
            "cluster.network.achieved",
            "the 1 Gb/s",
        ),
        (CNN | {"parallel.tensor": 2}, "parallel.tensor", "needs a transformer or"),
        (CNN | {"parallel.context": 2}, "parallel.context", "needs a transformer"),
        (CNN | {"parallel.sequence": True}, "parallel.sequence", "needs a transformer"),
        (CNN | {"parallel.tensor_overlap": True}, "parallel.tensor_overlap", "needs a transformer"),
        (CNN | {"training.lora_rank": 2}, "training.lora_rank", "needs a transformer"),
        (CNN | {"training.recompute": "selective"}, "training.recompute", "needs a transformer"),
        ({"parallel.expert": 2}, "parallel.expert", "needs a mixture of experts"),
        ({"parallel.tensor": 8}, "parallel.tensor", "12 heads do not divide among 8"),
        ({"model.experts": 6, "parallel.expert": 4}, "parallel.expert", "6 experts do not divide among 4"),
        ({"parallel.context": 2, "training.seq_len": 99}, "parallel.context", "99 tokens do not divide"),
        ({"parallel.pipeline": 16}, "parallel.pipeline", "14 layers cannot fill 16"),
        (
            PIPELINE | {"parallel": {"schedule": "gpipe", "virtual_stages": 2}},
            "parallel.virtual_stages",
            "not gpipe",
        ),
        (FSDP | PS, "sync.sharding", "needs all-reduce"),
        (FSDP | {"sync.compression": "int8"}, "sync.compression", "16 bits"),
        (FSDP | {"sync.sparse": True}, "sync.sparse", "dense"),
        (FSDP | {"sync.priority": True}, "sync.priority", "order of its own"),
        (FSDP | {"sync.local_reduce": "cpu"}, "sync.local_reduce", "on the GPUs"),
        ({"sync": {"priority": True, "overlap": False}}, "sync.priority", "needs sync.overlap"),
        ({"sync": {"priority": True, "every_pass": True}}, "sync.priority", "sync.every_pass"),
        ({"sync.local_reduce": "none"}, "sync.local_reduce", "only workers of servers"),
        ({"sync.mode": "async"}, "sync.mode", "needs sync.kind: ps"),
        (PS | {"sync.mode": "bounded"}, "sync.staleness", "missing"),
        (PS | {"sync.mode": "async", "sync.backup_workers": 1}, "sync.backup_workers", "sync.mode: sync"),
        (PS | PIPELINE | {"sync.backup_workers": 1}, "sync.backup_workers", "pipeline"),
        (PIPELINE | {"sync.every_pass": True}, "sync.every_pass", "once a step"),
        (PS | {"sync.every_pass": True}, "sync.every_pass", "allreduce"),
        (PS | {"sync.servers": 5000}, "sync.servers", "at most 4,096"),
        (PS | MOE | {"parallel.expert": 2}, "parallel.expert", "not modelled"),
        (PS | {"training.offload": True}, "training.offload", "already"),
        ({"input": {"feed": "rpc", "sample_size": "0 B"}}, "input.sample_size", "missing"),
    ],
)
def test_refusals(changes, key, cause):
    error = refusal(changes)
    assert not isinstance(error, LayoutError)
    assert [(problem.key, cause in problem.cause) for problem in error.problems] == [(key, True)]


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
    without = load(BASE, context)
    before, after = predict(without), predict(load(without, {key: value}))
    assert (after.step_s, after.memory_bytes) == (before.step_s, before.memory_bytes)
    assert any(key in warning and "no effect" in warning for warning in after.warnings)
    assert not any(key in warning for warning in before.warnings)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sync.compression": "1bit"}, "not convergence"),
        ({"sync": "local-sgd"}, "not convergence"),
        (PS | {"sync.mode": "async"}, "not convergence"),
        (PS | {"sync.backup_workers": 1}, "not convergence"),
        ({"sync.transport": "rdma", "cluster.network": "ethernet"}, "held to TCP's limits"),
        ({"software.year": 2090}, "Nothing is known of software after"),
        ({"software.attention": "flash3"}, "timed as flash2"),
        ({"software.attention": "flash2", "training.precision": "fp32"}, "extrapolated"),
        ({"software.attention": "flash2", "cluster.gpu": "k80"}, "extrapolated"),
        ({"training.precision": "fp8"}, "no fp8 units on record; products are timed at its 16-bit rate"),
        ({"training.precision": "tf32", "cluster.gpu": "t4"}, "at its fp32 rate"),
        ({"training.precision": "bf16", "cluster.gpu": "t4"}, "no bf16 units"),
        ({"cluster.interconnect": "pcie5"}, "is a PCIe 4 device"),
        ({"cluster.slow_gpus": {16: 0.5}}, "no rank 16"),
    ],
)
def test_warnings(changes, words):
    (warning,) = resolved(changes).notes.warnings
    assert words in warning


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
    assert resolved(changes).notes.warnings == []


@pytest.mark.parametrize(
    ("measured_on", "faster", "words"),
    [("a100", False, None), ("k80", True, "was measured on k80"), ("mystery", False, "used as measured")],
)
def test_a_profile_from_another_gpu_is_rescaled(tmp_path, measured_on, faster, words):
    path = tmp_path / "layers.csv"
    write_profile(path, [0.1])
    header, row = path.read_text().splitlines()
    path.write_text(f"{header},gpu\n{row},{measured_on}")
    result = resolved({"model": {"profile": str(path)}})
    assert (result.job.chunks[0][0].forward.seconds < 1) == faster
    assert [words in warning for warning in result.notes.warnings] == ([True] if words else [])
