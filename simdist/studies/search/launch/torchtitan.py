"""A job as arguments for torchtitan."""

from simdist.job.job import Job
from simdist.job.resolve import Resolved
from simdist.scenario.schema import Scenario
from simdist.studies.search.launch.flags import Flags, as_words, blocks_by_chunk, omitted_keys
from simdist.studies.search.launch.record import Launch, UnlaunchableError


def torchtitan_launch(written: Scenario, resolved: Resolved) -> Launch:
    """Raises `UnlaunchableError` if torchtitan cannot run the job."""
    flags = {
        flag: value for flag, value in _torchtitan(resolved.scenario, resolved.job) if value is not False
    }
    omitted = omitted_keys(written, flags, ["software.compiled"], {"sync.every_pass": True})
    if _defers_all_reduce(resolved.job):
        omitted = tuple(dict.fromkeys([*omitted, "sync.every_pass"]))
    return Launch("torchtitan 0.2", as_words(flags), omitted=omitted)


def _defers_all_reduce(job: Job) -> bool:
    """Whether replicas were timed as summing once a step, where torchtitan 0.2 sums after every pass."""
    layout = job.layout
    has_replicas = layout.data > (layout.shard_group if job.gradients.zero_stage else 1)
    return has_replicas and layout.pipeline == 1 and layout.micro_batches > 1 and not job.gradients.every_pass


def _torchtitan(scenario: Scenario, job: Job) -> Flags:
    layout, parallel, recompute = job.layout, scenario.parallel, scenario.training.recompute
    _check_for_torchtitan(scenario, job)
    shards = layout.shard_group if job.gradients.zero_stage else 1
    yield "parallelism.data_parallel_shard_degree", shards
    yield "parallelism.data_parallel_replicate_degree", layout.data // shards
    yield "parallelism.fsdp_reshard_after_forward", job.gradients.zero_stage == 2 and "never"
    yield "parallelism.tensor_parallel_degree", layout.tensor
    yield "parallelism.enable_async_tensor_parallel", parallel.tensor_overlap and layout.tensor > 1
    yield "parallelism.context_parallel_degree", layout.context
    yield "parallelism.context_parallel_rotate_method", layout.context > 1 and "alltoall"
    yield "parallelism.expert_parallel_degree", layout.expert > 1 and layout.expert
    yield "parallelism.expert_tensor_parallel_degree", layout.expert > 1 and layout.expert_tensor
    yield "parallelism.pipeline_parallel_degree", layout.pipeline
    if layout.pipeline > 1:
        yield from (
            (f"parallelism.pipeline_parallel_{flag}", value) for flag, value in _torchtitan_stages(job)
        )
    yield (
        "training.local_batch_size",
        layout.micro_batch * (layout.micro_batches if layout.pipeline > 1 else 1),
    )
    yield "training.global_batch_size", layout.global_batch
    yield "training.seq_len", scenario.training.seq_len
    yield "training.enable_cpu_offload", scenario.training.offload
    is_pure = scenario.training.master_weights == "none" and scenario.training.precision in ("bf16", "fp8")
    yield "training.dtype", is_pure and "bfloat16"
    yield "optimizer.implementation", not scenario.software.fused_optimizer and "foreach"
    yield "optimizer.early_step_in_backward", scenario.training.optimizer_in_backward
    yield "activation_checkpoint.mode", recompute
    yield "activation_checkpoint.selective_ac_option", recompute == "selective" and "op"
    yield "compile.enable", scenario.software.compiled


def _check_for_torchtitan(scenario: Scenario, job: Job) -> None:
    layout, parallel, zero_stage = job.layout, scenario.parallel, job.gradients.zero_stage
    overlaps, lent = parallel.tensor_overlap and layout.tensor > 1, layout.lockstep // layout.expert_tensor
    training, plain = scenario.training, " without virtual stages" if layout.virtual_stages == 1 else ""
    lacks = {
        "has no zero1": zero_stage == 1,
        "splits a model only under FSDP": not zero_stage and (layout.gpus > layout.data or layout.expert > 1),
        "offloads only under FSDP": not zero_stage and training.offload,
        "offloads the weights and the optimizer only together": training.offload != training.offload_weights,
        "has no optimizer in the backward pass with a pipeline or expert parallelism": (
            training.optimizer_in_backward and layout.pipeline * layout.expert > 1
        ),
        "gathers weights for every micro-batch, unlike zero2": zero_stage == 2 and layout.micro_batches > 1,
        "always uses sequence parallelism": layout.tensor > 1 and not parallel.sequence,
        "overlaps tensor traffic only when compiled": overlaps and not scenario.software.compiled,
        f"needs expert groups that are a multiple of {lent}": layout.expert > 1 and layout.expert % lent,
        f"has no {layout.schedule.name} schedule{plain}": not layout.schedule.pytorch_name,
    }
    if lack := next((words for words, applies in lacks.items() if applies), None):
        raise UnlaunchableError(f"torchtitan 0.2 {lack}")


def _torchtitan_stages(job: Job) -> Flags:
    """It deals out the blocks, counting the embedding and the head as `weight` each. Spares go first."""
    layout, blocks = job.layout, blocks_by_chunk(job)
    for weight in (0, 1):
        units = [blocks[0] + weight, *blocks[1:-1], blocks[-1] + weight]
        each, spare = divmod(sum(units), len(units))
        told = layout.virtual_stages <= 2 or not spare  # without `layers_per_stage`, it interleaves two
        if each and told and units == [each + (stage < spare) for stage in range(len(units))]:
            yield "schedule", layout.schedule.pytorch_name
            yield "microbatch_size", layout.micro_batch
            yield "layers_per_stage", not spare and each
            yield from (("first_stage_less_layers", weight), ("last_stage_less_layers", weight))
            return
    raise UnlaunchableError(
        f"torchtitan 0.2 needs module_fqns_per_model_part for stages of {', '.join(map(str, blocks))} blocks"
    )
