import pytest

from simdist import predict, search
from simdist.job.resolve import resolve
from simdist.scenario.loading import load
from simdist.studies.search.launch.choose import launch_of
from simdist.views.launch import launch_view
from simdist.views.terminal import plain
from tests.importing.reading import read_text

BASE = {
    "model": "llama3-8b",
    "cluster": {"preset": "dgx-h100", "nodes": 4},
    "training": {"micro_batch": 2, "global_batch": 128, "seq_len": 4096},
}
TITAN = {"software": "pytorch", "sync.sharding": "zero3"}
MEGATRON = {"software": "megatron"}
MOE = {"model": "mixtral-8x7b"}
EXPERTS = MOE | {"parallel.expert": 8}
OVERLAP = EXPERTS | {"parallel.expert_overlap": True}
DUAL = {"parallel.pipeline": 2, "parallel.schedule": "dualpipe-v"}
MXFP8, NVFP4 = ({"cluster.preset": "dgx-b200", "training.precision": one} for one in ("mxfp8", "nvfp4"))


def launch(changes):
    return launch_of(load(BASE, changes))


def test_megatron_gets_the_whole_layout():
    parallel = {"tensor": 2, "sequence": True, "pipeline": 4, "virtual_stages": 2}
    found = launch({"parallel": parallel, "sync.sharding": "zero1", "training.recompute": "full"})
    assert found.program == "Megatron-LM 0.21"
    assert " ".join(found.arguments) == (
        "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 4 "
        "--num-layers-per-virtual-pipeline-stage 4 --micro-batch-size 2 --global-batch-size 128 "
        "--seq-length 4096 --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 "
        "--bf16 --attention-dropout 0 --hidden-dropout 0 "
        "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (MEGATRON | MXFP8 | {"sync.sharding": "zero1"}, "--fp8-recipe mxfp8 --fp8-param-gather"),
        (MEGATRON | NVFP4, "--bf16 --fp4-format e2m1"),
        (MEGATRON | {"software.cuda_graphs": True}, "--cuda-graph-impl full_iteration"),
        (MEGATRON | OVERLAP, "--overlap-moe-expert-parallel-comm"),
        (TITAN | MXFP8, "--model.converters quantize.linear.mx"),
        (TITAN | OVERLAP | DUAL, "--parallelism.pipeline_parallel_expert_parallel_overlap"),
        (TITAN | EXPERTS | DUAL, "--parallelism.no-pipeline_parallel_expert_parallel_overlap"),
        (TITAN | NVFP4, "NVFP4"),
    ],
)
def test_formats_graphs_and_overlap_reach_the_program(changes, words):
    found = launch(changes)
    assert words in " ".join([*found.arguments, *found.notes]) and not found.omitted


@pytest.mark.parametrize(
    ("changes", "lack"),
    [
        (MEGATRON | OVERLAP | {"parallel.pipeline": 2}, "virtual stages"),
        (MEGATRON | OVERLAP | {"training.precision": "fp8", "training.recompute": "full"}, "fp8"),
        (MEGATRON | EXPERTS | {"software.cuda_graphs": True, "training.recompute": "full"}, "CUDA graphs"),
        (TITAN | OVERLAP, "dualpipe-v"),
        (TITAN | OVERLAP | DUAL | {"training.recompute": "full"}, "recomputation"),
        (TITAN | DUAL | {"software.compiled": True}, "compiled"),
        (TITAN | EXPERTS | NVFP4, "nvfp4"),
        ({"software": "deepspeed"} | MXFP8, "mxfp8"),
        ({"software": "deepspeed"} | OVERLAP, "overlap"),
        ({"software": "pytorch", "software.model_code": "transformers"} | MXFP8, "mxfp8"),
    ],
)
def test_what_a_program_refuses_of_them_has_no_launch(changes, lack):
    assert lack in launch(changes).reason


def test_a_setting_that_was_timed_gets_its_flag_or_is_named():
    tuned = {"sync": {"compression": "fp16", "bucket": "100 MB", "algorithm": "tree"}}
    found = launch({"software": "megatron"} | tuned)
    assert found.arguments[-3:] == ("--ddp-bucket-size", "50000000", "--grad-reduce-in-bf16")
    assert found.omitted == ("sync.algorithm",)
    assert set(launch({"software": "pytorch"} | tuned).omitted) == {
        "sync.compression.kind",
        "sync.bucket",
        "sync.algorithm",
    }


def test_megatron_is_told_of_stages_that_are_not_alike():
    """The head of a large vocabulary costs more than a block."""
    arguments = launch({"model.layers": 5, "parallel.pipeline": 2}).arguments
    assert arguments[arguments.index("--pipeline-model-parallel-layout") + 1] == "Et*4|tL"


def test_torchtitan_counts_a_pipelines_batch_as_local():
    parallel = {"tensor": 2, "sequence": True, "pipeline": 2, "virtual_stages": 4}
    found = launch(TITAN | {"parallel": parallel, "sync.shard_group": 2})
    *words, compiles = (one.removeprefix("--").removeprefix("parallelism.") for one in found.arguments)
    words.remove("no-enable_async_tensor_parallel")
    assert (found.program, compiles) == ("torchtitan 0.2.2", "compile.no-enable")
    assert dict(zip(words[::2], words[1::2], strict=True)) == {
        "fsdp_reshard_after_forward": "default",
        "data_parallel_shard_degree": "2",
        "data_parallel_replicate_degree": "4",
        "tensor_parallel_degree": "2",
        "context_parallel_degree": "1",
        "pipeline_parallel_degree": "2",
        "pipeline_parallel_schedule": "Interleaved1F1B",
        "pipeline_parallel_microbatch_size": "2",
        "pipeline_parallel_layers_per_stage": "4",
        "pipeline_parallel_first_stage_less_layers": "0",
        "pipeline_parallel_last_stage_less_layers": "0",
        "training.local_batch_size": "16",
        "training.global_batch_size": "128",
        "training.seq_len": "4096",
        "activation_checkpoint.mode": "none",
    }


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"parallel": {"pipeline": 2, "schedule": "gpipe"}}, "has no gpipe"),
        (MEGATRON | {"sync.sharding": "zero3", "parallel.pipeline": 2}, "without a pipeline"),
        ({"software.year": 2022, "model.layers": 5, "parallel.pipeline": 2}, "of 2022 has no --pipeline"),
        (TITAN | MOE | {"parallel.expert": 8, "sync.sharding": "zero1"}, "has no zero1"),
        (TITAN | {"parallel": {"pipeline": 2, "schedule": "zero-bubble-1p"}}, "has no zero-bubble-1p"),
        ({"software": "deepspeed", "sync": {"sharding": "zero3", "shard_group": 8}}, "shard groups"),
        ({"software": "mxnet"}, "mxnet"),
        ({"training.lora_rank": 8, "parallel.tensor": 2} | MEGATRON, "set software.framework"),
    ],
)
def test_no_arguments_are_given_that_would_run_another_layout(changes, reason):
    found = launch(changes)
    assert (found.program, found.arguments) == (None, ())
    assert reason in found.reason


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        (MEGATRON | {"training.recompute_layers": 3}, "--recompute-method block --recompute-num-layers 3"),
        (
            MEGATRON | {"software.fused_loss": True},
            "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te",
        ),
        (
            MEGATRON | {"model": "mixtral-8x7b", "parallel.expert": 8, "software.expert_dispatch": "deepep"},
            "--moe-token-dispatcher-type flex",
        ),
        (TITAN | {"training.precision": "bf16-true"}, "--training.dtype bfloat16"),
        (TITAN | {"training.optimizer": "adamw_torch"}, "--optimizer.implementation foreach"),
        (
            TITAN | {"training.optimizer_in_backward": True, "training.global_batch": 64},
            "--optimizer.early_step_in_backward",
        ),
        (
            TITAN | {"training.offload": True, "training.offload_weights": True},
            "--training.enable_cpu_offload",
        ),
    ],
)
def test_a_key_of_the_stack_becomes_its_flag(changes, flags):
    found = launch(changes)
    assert flags in " ".join(found.arguments) and not found.omitted


@pytest.mark.parametrize("program", [MEGATRON, TITAN])
@pytest.mark.parametrize(
    "changes",
    [
        {"training.optimizer": "adafactor"},
        {"training.offload_activations": True},
        {"training.offload_weights": True},
        {"training.master_weights": "none"},
        {"training.recompute": "selective", "training.recompute_layers": 2},
        {"software.fused_kernels": True},
        {"software.fused_loss": True},
        {"software.fused_optimizer": False},
        {"sync.keep_gradients": True},
    ],
)
def test_no_key_of_the_stack_is_dropped_in_silence(program, changes):
    *others, key = changes
    without, found = launch(program | {name: changes[name] for name in others}), launch(program | changes)
    assert found.reason or key in found.omitted or found.arguments != without.arguments


def test_hugging_faces_code_gets_the_trainers_arguments():
    found = launch(TITAN | {"software.model_code": "transformers"})
    assert "--per_device_train_batch_size" in found.arguments


def test_by_default_shard_groups_are_timed_as_torchtitan_sums_them():
    hybrid = TITAN | {"sync.shard_group": 8}
    assert resolve(load(BASE, hybrid)).job.gradients.every_pass
    assert launch(hybrid).program.startswith("torchtitan")


@pytest.mark.parametrize("expert", [1, 8])
def test_megatrons_experts_are_grouped_and_dispatched_by_all_to_all(expert):
    flags = " ".join(launch(MEGATRON | MOE | {"parallel": {"expert": expert, "tensor": 2}}).arguments)
    assert "--moe-grouped-gemm --moe-token-dispatcher-type alltoall" in flags
    assert "--sequence-parallel" in flags


@pytest.mark.parametrize(
    ("changes", "connections"),
    [
        ({"parallel.tensor": 2}, "1"),
        ({"parallel.context": 2}, "1"),
        ({"parallel.pipeline": 2}, None),
        ({"parallel.tensor": 2, "cluster.preset": "dgx-b200"}, None),
        ({"parallel.tensor": 2, "sync.sharding": "zero3"}, None),
    ],
)
def test_megatron_wants_one_connection_for_split_layers_before_blackwell(changes, connections):
    found = launch(MEGATRON | changes)
    assert found.program and found.environment.get("CUDA_DEVICE_MAX_CONNECTIONS") == connections


def test_torchtitan_is_told_of_stages_that_are_not_alike():
    arguments = launch(TITAN | {"model.layers": 5, "parallel.pipeline": 2}).arguments
    start = arguments.index("--parallelism.module_fqns_per_model_part") + 1
    assert arguments[start : start + 2] == (
        "tok_embeddings,layers.0,layers.1,layers.2,layers.3",
        "layers.4,norm,output",
    )


@pytest.mark.parametrize(
    ("changes", "calls"),
    [
        ({"sync.sharding": "zero1"}, ["DistributedDataParallel", "ZeroRedundancyOptimizer"]),
        ({"sync.sharding": "none"}, ["DistributedDataParallel", "no_sync"]),
        ({"sync.shard_group": 8, "sync.every_pass": False}, ["4 × 8", "set_requires_all_reduce"]),
        ({"sync.keep_gradients": True}, ["fully_shard", "set_requires_gradient_sync"]),
        ({"training.precision": "fp16"}, ["float16"]),
        ({"parallel.tensor": 2}, ["parallelize_module", "16 GPUs"]),
        ({"model": "gpt2-xl", "training.seq_len": 1024, "parallel.pipeline": 2}, ["25, 25", "Schedule1F1B"]),
        ({"model": "resnet50", "sync.sharding": "none"}, ["DistributedDataParallel"]),
    ],
)
def test_what_torchtitan_cannot_run_is_left_to_a_script(changes, calls):
    found = launch(TITAN | changes)
    assert found.arguments == ("--nnodes", "4", "--nproc-per-node", "8")
    assert [call for call in calls if call not in " ".join(found.notes)] == []


@pytest.mark.parametrize(
    "changes",
    [
        {"sync.sharding": "none", "training.precision": "fp16"},
        {"sync.sharding": "zero1", "parallel": {"tensor": 2, "pipeline": 4}},
        {"sync": {"sharding": "zero2", "overlap": True, "bucket": "200 MB"}, "training.offload": True},
        {"sync.sharding": "zero3", "training": {"offload": True, "offload_weights": True}},
    ],
)
def test_deepspeeds_configuration_reads_back_as_the_job(changes):
    found = launch({"software": "deepspeed"} | changes)
    (text,) = found.files.values()
    unsaid = {"training.seq_len": 4096, "parallel": changes.get("parallel", {})}
    machine = {"model": BASE["model"], "cluster": BASE["cluster"]}
    run = predict(load(machine | unsaid, read_text(text).settings))
    timed = predict(load(BASE, {"software": "deepspeed"} | changes))
    assert (run.step_s, run.memory_bytes, found.omitted) == (timed.step_s, timed.memory_bytes, ())
    assert ("8, 8, 8, 8" in " ".join(found.notes)) == ("parallel" in changes)


def test_the_terminal_shows_the_environment_and_the_notes():
    found = launch(
        MEGATRON | MOE | {"parallel": {"tensor": 2, "expert": 8}, "software.expert_dispatch": "deepep"}
    )
    shown = plain(launch_view("It", found))
    assert "export CUDA_DEVICE_MAX_CONNECTIONS=1" in shown and "DeepEP" in shown


@pytest.mark.parametrize("framework", ["pytorch", "megatron", "deepspeed"])
def test_every_layout_that_is_offered_for_experts_has_a_launch(framework):
    job = load(BASE, MOE | {"software": framework, "cluster.nodes": 8, "training.global_batch": 64})
    found = search(job, top=8, workers=1).layouts
    assert any(one.layout()["expert"] > 1 for one in found)
    assert [launch_of(one.scenario).reason for one in found] == [None] * len(found)


def test_the_terminal_shows_deepspeeds_configuration():
    deepspeed = launch({"software": "deepspeed", "sync.sharding": "zero2"})
    assert '"zero_optimization"' in plain(launch_view("It", deepspeed))
