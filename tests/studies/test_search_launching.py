import pytest

from simdist.scenario.loading import load
from simdist.studies.search.launch.choose import launch_of

BASE = {
    "model": "llama3-8b",
    "cluster": {"preset": "dgx-h100", "nodes": 4},
    "training": {"micro_batch": 2, "global_batch": 128, "seq_len": 4096},
}
TITAN = {"software": "pytorch", "sync.sharding": "zero3"}
MEGATRON = {"software": "megatron"}


def launch(changes):
    return launch_of(load(BASE, changes))


def test_megatron_gets_the_whole_layout():
    parallel = {"tensor": 2, "sequence": True, "pipeline": 4, "virtual_stages": 2}
    found = launch({"parallel": parallel, "sync.sharding": "zero1", "training.recompute": "full"})
    assert found.program == "Megatron-LM"
    assert " ".join(found.arguments) == (
        "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 4 "
        "--num-layers-per-virtual-pipeline-stage 4 --micro-batch-size 2 --global-batch-size 128 "
        "--seq-length 4096 --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 "
        "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
    )


def test_a_setting_that_was_timed_gets_its_flag_or_is_named():
    tuned = {"sync": {"compression": "fp16", "bucket": "100 MB", "algorithm": "tree"}}
    found = launch({"software": "megatron"} | tuned)
    assert found.arguments[-3:] == ("--ddp-bucket-size", "25000000", "--grad-reduce-in-bf16")
    assert found.omitted == ("sync.algorithm",)
    assert set(launch({"software": "pytorch"} | tuned).omitted) == {
        "sync.compression.kind",
        "sync.bucket",
        "sync.algorithm",
        "sync.every_pass",
    }


def test_megatron_is_told_of_stages_that_are_not_alike():
    """The head of a large vocabulary costs more than a block."""
    arguments = launch({"model.layers": 5, "parallel.pipeline": 2}).arguments
    assert arguments[arguments.index("--pipeline-model-parallel-layout") + 1] == "Et*4|tL"


def test_torchtitan_counts_a_pipelines_batch_as_local():
    parallel = {"tensor": 2, "sequence": True, "pipeline": 2, "virtual_stages": 4}
    found = launch(TITAN | {"parallel": parallel, "sync.shard_group": 2})
    names = (one.removeprefix("--").removeprefix("parallelism.") for one in found.arguments[::2])
    flags = dict(zip(names, found.arguments[1::2], strict=True))
    assert flags == {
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
        ({"parallel": {"pipeline": 2, "schedule": "gpipe"}}, "Megatron-LM has no gpipe"),
        ({"software": "megatron", "sync.sharding": "zero3"}, "only with its distributed optimizer"),
        ({"software.year": 2022, "model.layers": 5, "parallel.pipeline": 2}, "of 2022 takes no list"),
        (TITAN | {"sync.sharding": "zero1"}, "has no zero1"),
        (TITAN | {"sync.sharding": "zero2"}, "for every micro-batch"),
        (TITAN | {"parallel.tensor": 2}, "always uses sequence parallelism"),
        (TITAN | {"model.layers": 5, "parallel.pipeline": 2}, "stages of 4, 1 blocks"),
        ({"software": "deepspeed"}, "timed for deepspeed"),
        ({"model": "bert-base", "training.seq_len": 128}, "a decoder"),
        ({"training.lora_rank": 8, "parallel.tensor": 2}, "set software.framework"),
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


def test_hugging_faces_code_gets_no_flags():
    found = launch(TITAN | {"software.model_code": "transformers"})
    assert not found.arguments and "software.model_code" in found.reason


@pytest.mark.parametrize("every_pass", [True, False])
def test_torchtitan_sums_between_shard_groups_after_every_pass(every_pass):
    found = launch(TITAN | {"sync.shard_group": 8, "sync.every_pass": every_pass})
    assert found.omitted == (() if every_pass else ("sync.every_pass",))
