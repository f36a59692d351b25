"""A job as what a PyTorch script must do, and the `torchrun` line that starts it."""

from collections.abc import Iterator

from simdist.formatting import counted
from simdist.job.job import Job
from simdist.job.resolve import Resolved
from simdist.scenario.schema import Scenario
from simdist.studies.search.launch.flags import (
    as_words,
    check_lacks,
    holding,
    lacks_in_pipelining,
    omitted_keys,
    precision_environment,
)
from simdist.studies.search.launch.record import Launch

_COVERED = (
    "software.compiled",
    "software.cuda_graphs",
    "software.fused_optimizer",
    "sync.every_pass",
    "sync.keep_gradients",
    "training.master_weights",
)
_CONVERSIONS = {"fp8": "float8", "mxfp8": "MXFP8 training", "nvfp4": "NVFP4 training"}  # torchao's
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", **dict.fromkeys(_CONVERSIONS, "bfloat16")}


def torchrun_launch(written: Scenario, resolved: Resolved) -> Launch:
    """For a job that all-reduces. Raises `UnlaunchableError` if `torch.distributed` lacks a part of it."""
    scenario, job, layout = resolved.scenario, resolved.job, resolved.job.layout
    check_lacks("PyTorch", {"has no expert parallelism of its own": layout.expert > 1})
    check_lacks("PyTorch", lacks_in_pipelining(scenario, job))
    flags = {"nnodes": scenario.cluster.nodes, "nproc-per-node": scenario.cluster.gpus_per_node}
    return Launch(
        "torchrun of PyTorch 2.13",
        as_words(flags),
        omitted=omitted_keys(written, resolved, _COVERED, {"training.optimizer": None}),
        environment=precision_environment(scenario),
        notes=(
            *_splitting(scenario, job),
            *_replication(job),
            _batch(scenario, job),
            *_kernels(scenario, job),
        ),
    )


def _splitting(scenario: Scenario, job: Job) -> Iterator[str]:
    layout, parallel = job.layout, scenario.parallel
    if layout.tensor > 1:
        extras = {" and SequenceParallel": parallel.sequence, ", asynchronously": parallel.tensor_overlap}
        yield f"Split each layer over {layout.tensor} GPUs with parallelize_module{''.join(holding(extras))}."
    if layout.context > 1:
        yield f"Split each sequence over {layout.context} GPUs with context_parallel, rotating by alltoall."
    if layout.pipeline > 1:
        sizes = ", ".join(str(len(layers)) for layers in job.chunks)
        yield (
            f"Cut the model's {len(job.layers)} layers, the first and last included, into parts of {sizes}, "
            f"and run them on {layout.pipeline} stages with Schedule{layout.schedule.pytorch_name}."
        )
        if layout.schedule.fixes_virtual_stages:
            yield "Deal the parts to the stages in order, and then back again, so the first has both ends."


def _replication(job: Job) -> Iterator[str]:
    layout, zero_stage = job.layout, job.gradients.zero_stage
    replicas, shards = layout.replicas(expert=False).size, layout.shards(expert=False).size
    if replicas == 1:
        return
    if zero_stage < 2:
        yield f"Wrap the model in DistributedDataParallel, over {replicas} GPUs."
    else:
        mesh = f"a {replicas // shards} × {shards} mesh" if replicas > shards else f"{shards} GPUs"
        yield (
            f"Call fully_shard on each block and then on the model, over {mesh}, "
            f"with reshard_after_forward={zero_stage == 3 and layout.pipeline == 1}."
        )
    if zero_stage == 1:
        yield f"Make the optimizer a ZeroRedundancyOptimizer over {shards} GPUs."


def _batch(scenario: Scenario, job: Job) -> str:
    layout, sync = job.layout, scenario.sync
    samples = counted(layout.micro_batch, "sample")
    if layout.micro_batches == 1:
        return f"Give each replica {samples} a step."
    # A pipeline's schedule does this itself.
    defers = layout.data * layout.context > 1 and layout.pipeline == 1 and not sync.every_pass
    deferrals = {
        "under no_sync()": defers and job.gradients.zero_stage < 2,
        "with set_requires_gradient_sync(False)": defers and sync.keep_gradients,
        "with set_requires_all_reduce(False)": defers and layout.shard_group < layout.data,
    }
    deferral = "".join(f", all but the last {how}" for how in holding(deferrals)[:1])
    return f"Give each replica {layout.micro_batches} micro-batches of {samples} a step{deferral}."


def _kernels(scenario: Scenario, job: Job) -> tuple[str, ...]:
    training, dtype = scenario.training, _DTYPES.get(scenario.training.precision or "")
    software, is_selective = scenario.software, training.recompute == "selective"
    conversion = _CONVERSIONS.get(training.precision or "")
    is_pure, is_sharded = training.master_weights == "none", job.gradients.zero_stage > 1
    return holding(
        {
            f"Cast the model to {dtype}.": dtype and is_pure,
            f"Compute in {dtype}, under autocast.": dtype and not is_pure and not is_sharded,
            f"Compute in {dtype}, with a MixedPrecisionPolicy that reduces in float32.": (
                dtype and not is_pure and is_sharded
            ),
            f"Convert the blocks' linear layers with torchao's {conversion}.": conversion,
            "Checkpoint each block.": training.recompute == "full",
            "Checkpoint attention.": is_selective and software.attention == "standard",
            "Checkpoint each block, saving attention and every other product.": (
                is_selective and software.attention != "standard"
            ),
            "Give the optimizer fused=True.": software.fused_optimizer,
            "Compile the model.": software.compiled,
            "Record the whole step with torch.cuda.graph, and replay it.": software.cuda_graphs,
        }
    )
