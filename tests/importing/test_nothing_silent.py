"""What a file says and a scenario cannot, and figures that should agree, are reconciled or warned about."""

import json
import re

import pytest
from pytest import approx

from simdist import ScenarioError, import_files, predict
from simdist.models.profile import read_profile
from simdist.scenario.loading import load
from tests.importing.reading import read_text
from tests.support.link_files import sample


@pytest.fixture
def imported(tmp_path):
    def of(*texts, given=None):
        paths = [tmp_path / f"{name}.log" for name in "abc"[: len(texts)]]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, encoding="utf-8")
        return import_files(paths, given)

    return of


@pytest.fixture
def read(imported):
    return lambda *texts: list(imported(*texts).files.values())[-1]


def said(result):
    return " ".join(result.warnings)


def megatron(**arguments):
    """The first of each name counts."""
    lines = "".join(f"  {name} ...... {value}\n" for name, value in arguments.items())
    return re.sub(r"(?m)^  \w+ \.{3}", lambda first: lines + first[0], sample("log-megatron.txt"), count=1)


def titan(line):
    return sample("log-torchtitan.txt").replace("a short trial", f"a short trial\n{line}")


def bar(steps, pace_s, total=100, first=1):
    clocks = ((done, divmod(int((done - first + 1) * pace_s), 60)) for done in range(first, steps + 1))
    return [f" 50%|##| {done}/{total} [{m:02}:{s:02}<00:10, {pace_s}s/it]\n" for done, (m, s) in clocks]


def trainer(*header, micro_batch=8):
    return (
        f"***** Running training *****\nInstantaneous batch size per device = {micro_batch}\n"
        "Total train batch size (w. parallel) = 64\nGradient Accumulation steps = 1\n"
        "Total optimization steps = 100\n" + "".join(f"{line}\n" for line in header)
    )


def nccl(nodes, size, bus_gbs, op="all_reduce"):
    ranks = nodes * size
    lines = [
        f"# Rank {r} Pid 1 on n{r // size} device {r % size} [0x0{r % size}] NVIDIA H200"
        for r in range(ranks)
    ]
    algorithm = bus_gbs / (2 - 2 / ranks) if op == "all_reduce" else bus_gbs
    for size_bytes in (2**28, 2**29, 2**30):
        timing = f"{size_bytes / algorithm / 1e3:.1f} {algorithm:.2f} {bus_gbs:.2f} 0"
        middle = (
            f"{size_bytes // 4} float sum" if op == "all_reduce" else f"{size_bytes // 4 // ranks} float none"
        )
        lines.append(f"{size_bytes} {middle} -1 {timing} {timing}")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (megatron(window_size=(4096, 0)), "window_size"),
        (megatron(optimizer="lion"), "optimizer"),
        (titan("Selected memory budget"), "Selected memory budget"),
        ("group_by_length=True,\n" + sample("log-hf-trainer.txt"), "group_by_length"),
        (sample("log-mxnet.txt").replace("Namespace(", "Namespace(gc_type='2bit', "), "gc_type"),
        ('{"train_batch_size": 8, "pipeline": {"stages": 4}}', "pipeline.stages"),
        ('{"zero_optimization": {"offload_optimizer": {"ratio": 0.3}}}', "offload_optimizer.ratio"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_setting_that_is_not_carried_over_is_named(read, text, name):
    assert f"{name})" in said(read(text))


def test_a_setting_that_is_off_or_usual_draws_no_warning(read):
    usual = megatron(window_size=None, optimizer_offload_fraction=1.0, hybrid_attention_ratio=0.0)
    assert read(usual).warnings == read(megatron()).warnings
    assert "carried" not in said(read("fsdp=[],\noptim=adamw_torch,\n" + sample("log-hf-trainer.txt")))


@pytest.mark.parametrize(
    ("strategy", "sharding"), [("optim_grads_params", "zero3"), ("optim_grads", "zero2")]
)
def test_megatrons_fsdp_outranks_the_distributed_optimizer(read, strategy, sharding):
    text = megatron(
        use_megatron_fsdp=True, use_distributed_optimizer=True, data_parallel_sharding_strategy=strategy
    )
    assert read(text).settings["sync.sharding"] == sharding


@pytest.mark.parametrize(
    ("each", "virtual", "recompute", "layers"), [(1, 1, "none", 1), (3, 2, "none", 6), (8, 1, "full", None)]
)
def test_recomputing_some_layers_of_each_stage(read, each, virtual, recompute, layers):
    block = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": each}
    result = read(megatron(num_layers=16, virtual_pipeline_model_parallel_size=virtual, **block))
    assert result.runs[0].settings["training.recompute"] == recompute
    assert result.runs[0].settings.get("training.recompute_layers") == layers


EXPERTS = {"num_experts": 8, "expert_model_parallel_size": 2}
BUCKETS = {"overlap_grad_reduce": True, "ddp_bucket_size": 1000, "bf16": True, "fp16": False}


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        (megatron(fp8="e4m3", fp8_recipe="mxfp8", fp8_param_gather=True), "training.precision", "mxfp8"),
        (megatron(fp8=None, fp8_recipe="mxfp8", bf16=True), "training.precision", "bf16"),
        (megatron(fp4="e2m1"), "training.precision", "nvfp4"),
        (megatron(cuda_graph_impl="full_iteration", cuda_graph_modules=[]), "software.cuda_graphs", True),
        (megatron(cuda_graph_impl="none"), "software.cuda_graphs", None),
        (megatron(overlap_moe_expert_parallel_comm=True, **EXPERTS), "parallel.expert_overlap", True),
        (megatron(moe_router_force_load_balancing=True, **EXPERTS), "training.expert_imbalance", 1),
        (megatron(**BUCKETS), "sync.bucket", "4000 B"),
        (megatron(grad_reduce_in_bf16=True, **BUCKETS), "sync.bucket", "2000 B"),
        (titan("MX training active with recipe mxfp8_cublas"), "training.precision", "mxfp8"),
        (titan("Converted Linear layers to NVFP4Linear"), "training.precision", "nvfp4"),
        (titan("Recorded CUDA graph"), "software.cuda_graphs", True),
        ("Creating 64 CUDA graphs\nglobal_step: 1 | train_step_timing in s: 2", "software.cuda_graphs", True),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_formats_graphs_and_overlap_are_carried_over(read, text, key, value):
    result = read(text)
    assert (result.settings.get(key), "carried" in said(result)) == (value, False)


@pytest.mark.parametrize(
    ("line", "overlaps"), [("", True), ("Applied full activation checkpointing to the model", None)]
)
def test_dualpipe_v_overlaps_experts_unless_it_recomputes(read, line, overlaps):
    text = (
        "Building device mesh with parallelism: pp=2, dp_replicate=1, dp_shard=8, cp=1, tp=1, ep=8, etp=1\n"
        f"Using pipeline schedule DualPipeV with 8 microbatches and 4 stages.\n{line}\n"
        "local batch size 8, sequence length 4096\nstep: 10  loss: 7.0  tps: 5,000  mfu: 30.0%\n"
    )
    settings = read(text).settings
    assert (settings["parallel.schedule"], settings.get("parallel.expert_overlap")) == (
        "dualpipe-v",
        overlaps,
    )


@pytest.mark.parametrize(("gpu", "size"), [("gb200", 4), ("h100-sxm", 8)])
@pytest.mark.parametrize(
    "text",
    [megatron(world_size=32), '[model]\nflavor = "8B"\n[parallelism]\ndata_parallel_shard_degree = 32\n'],
    ids=["log", "trainer"],
)
def test_a_node_of_unknown_size_is_the_gpus_usual_one(tmp_path, text, gpu, size):
    (path := tmp_path / ("run.toml" if text.startswith("[model]") else "run.log")).write_text(text)
    values = import_files(path, {"cluster.gpu": gpu}).merged.values
    assert (values["cluster.nodes"], values["cluster.gpus_per_node"]) == (32 // size, size)


def test_a_hybrid_is_no_decoder(read):
    assert "model.layers" not in read(megatron(hybrid_attention_ratio=0.08)).settings


def test_megatrons_degrees_must_come_to_its_replicas(read):
    result = read(megatron(ds_sequence_parallel_size=2, data_parallel_size=2))
    assert (result.settings["parallel.context"], "replicas" in said(result)) == (2, False)
    assert re.search("2 replicas.* 4", said(read(megatron(data_parallel_size=2))))


def test_torchtitans_printed_sizes_and_count_correct_its_models_name(imported):
    counted = titan("Model llama3 8B size: 2,795,573,248 total parameters")
    assert re.search(r"2\.8B .* 8\.03B", said(imported(counted).merged))
    merged = imported(counted.replace("dim=4096", "dim=4096, n_layers=8")).merged
    assert (merged.values["model.layers"], "parameters" in said(merged)) == (8, False)


@pytest.mark.parametrize(
    "mesh",
    [
        "Building 2-D device mesh with ['dp_shard_mod_ep', 'dp_shard_in_ep'], [2, 8]",
        "Building device mesh with parallelism: pp=1, dp_shard=16, tp=1, ep=8",
    ],
)
def test_torchtitans_experts_and_offloading(read, mesh):
    text = re.sub("Building 3-D.*", mesh, titan("Applied CPU Offloading to the model"))
    result = read(text.replace("llama3 8B", "qwen3 30B-A3B"))
    assert (result.settings["parallel.expert"], result.settings["training.offload"]) == (8, True)
    assert (result.facts["gpus"], result.facts["model"]) == (16, "qwen3 30B-A3B")


def test_a_resumed_trainers_rate_follows_its_bar(read):
    closing = "{'train_runtime': 40.0, 'train_samples_per_second': 320.0, 'train_steps_per_second': 2.5}"
    result = read("".join(bar(100, 2, first=81)) + closing)
    assert (result.facts["step_s"], result.facts["samples_per_s"]) == (2, 64)
    assert "resumed" in said(result)


@pytest.mark.parametrize("after", [5, 50, 100])
def test_an_evaluations_bar_of_the_same_length_is_kept_apart(read, after):
    training = bar(100, 2)
    assert read(trainer() + "".join(training[:after] + bar(100, 0.2) + training[after:])).facts["step_s"] == 2


@pytest.mark.parametrize(
    ("asked", "adjusted"), [(32, 8), (8, 64)], ids=["auto_find_batch_size", "DataParallel"]
)
def test_a_batch_that_the_trainer_adjusted(read, asked, adjusted):
    line = f"Training with DataParallel so batch size has been adjusted to: {adjusted}"
    result = read(trainer(line, micro_batch=asked) + "".join(bar(100, 2)))
    assert (result.facts["gpus"], result.facts["micro_batch"]) == (8, 8)
    assert ("DataParallel" in said(result)) == (adjusted > asked)


READINGS = {
    "megatron": lambda step, s: f"iteration {step}/ 99 | elapsed time per iteration (ms): {s * 1000:.1f} |",
    "torchtitan": lambda step, s: f"step: {step} loss: 1.0 tps: {1000 / s:.0f} mfu: 9%",
    "horovod": lambda step, s: f"Iter #{step}: {100 / s:.1f} img/sec per GPU\nBatch size: 8",
    "mxnet": lambda step, s: f"Epoch[0] Batch [{step}] Speed: {100 / s:.1f} samples/sec",
}


@pytest.mark.parametrize("tool", READINGS)
@pytest.mark.parametrize(
    ("seconds", "is_unsteady"),
    [([1] * 11 + [2] * 9, True), ([1, 1.5] * 10, True), ([9, 4, 2] + [1] * 8 + [5] + [1.05] * 8, False)],
    ids=["slows down", "wavers", "warm-up and a checkpoint"],
)
def test_an_unsteady_run(read, tool, seconds, is_unsteady):
    assert ("unsteady" in said(read("\n".join(map(READINGS[tool], range(1, 21), seconds))))) == is_unsteady


def test_models_are_compared_by_shape(imported):
    config = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 2816}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 31_990}
    assert "disagree" not in said(imported(megatron(), json.dumps(config)).merged)
    deeper = json.dumps(config | {"num_hidden_layers": 6})
    assert "(layers 4 and 6)" in said(imported(megatron(), deeper).merged)


def test_two_tests_of_one_link_that_disagree(read):
    assert read(nccl(2, 4, 20), nccl(2, 4, 21)).warnings == ()
    assert re.search("a.log.* 20 GB/s.* 5 GB/s", said(read(nccl(2, 4, 20), nccl(2, 4, 5))))


def test_a_test_of_one_node_does_not_shrink_the_cluster(imported):
    assert imported(nccl(4, 4, 20), nccl(1, 4, 200)).merged.values["cluster.nodes"] == 4


def test_a_hypercube_is_no_all_gather(read):
    with pytest.raises(ScenarioError, match=" hypercube"):
        read(nccl(2, 4, 20, "hypercube"))


def test_a_network_that_was_timed_from_too_few_gpus(imported, tmp_path):
    path = imported(nccl(2, 1, 20), given={"model": "gpt2"}).save(tmp_path / "a.yaml")
    for size in (1, 8):
        scenario = {"include": str(path), "cluster": {"gpus_per_node": size, "network": {"nics": 8}}}
        assert ("8 NICs" in said(predict(scenario))) == (size == 8)


@pytest.mark.parametrize(("second_address", "times"), [("192.0.2.1", 2), ("192.0.2.9", 1)])
def test_iperf3s_that_ran_at_once_add_up_on_one_machine(read, second_address, times):
    lines = sample("iperf3.txt").splitlines(keepends=True)

    def labelled(label, address):
        return [f"{label}:  " + re.sub(r"local \S+", f"local {address}", line) for line in lines]

    one, two = labelled("s1", "192.0.2.1"), labelled("s2", second_address)
    rate = read("".join(lines)).facts["bytes_per_s"]
    assert read("".join(map(str.__add__, one, two))).facts["bytes_per_s"] == approx(times * rate)
    assert read("".join(one + two)).facts["bytes_per_s"] == rate


def test_iperf3s_json_appended_to_another(read):
    assert read(sample("iperf3.json") * 2).facts == read(sample("iperf3.json")).facts | {"runs": 2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version https://git-lfs.github.com/spec/v1\nsize 12", "git lfs pull"),
        ("<!DOCTYPE html>", "raw file"),
    ],
)
def test_a_stand_in_for_the_file_is_called_one(read, text, cause):
    with pytest.raises(ScenarioError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("name", "choice"),
    [("NVIDIA H200 PCIe", "(h200-sxm)"), ("NVIDIA H100 CNX", "h100-pcie"), ("Z9", "list gpus")],
)
def test_an_unlisted_gpu_has_a_way_on(name, choice):
    assert choice in said(read_text(nccl(1, 4, 200).replace("NVIDIA H200", name)))


def test_a_neighbouring_folder_is_named_by_a_relative_path(imported, tmp_path):
    both = imported(sample("topology.txt"), given={"model": "gpt2", "cluster.gpu": "a100-80gb-sxm"})
    path = both.save(tmp_path / "out" / "s.yaml")
    assert '"../a.log"' in path.read_text()
    assert (tmp_path / "a.log").samefile(load(path).cluster.interconnect.topology)


def test_a_profile_may_be_appended_to_another_batch_but_not_to_itself(tmp_path):
    text = "name,batch,forward_s,backward_s,output_bytes,param_bytes\na,8,1,2,64,40\nb,8,1,2,32,80\n"
    (path := tmp_path / "profile.csv").write_text(text + text.replace(",8,", ",16,"))
    assert read_profile(path).batches == (8, 16)
    path.write_text(text + text.replace("1,2", "1.1,2.1"))
    with pytest.raises(ScenarioError, match=r"csv:5.*begin again"):
        read_profile(path)
