"""A job as arguments for torchtitan 0.2.2, whose model code is the one that is timed.

They override a TOML file, so whatever a search varies is spelled out even where it is off.
"""

from itertools import accumulate, pairwise

from simdist.job.job import Job
from simdist.job.resolve import Resolved
from simdist.models.transformer_shape import Shape
from simdist.scenario.schema import Scenario, is_32_bit
from simdist.studies.search.launch.flags import (
    Flags,
    as_words,
    blocks_by_chunk,
    check_lacks,
    given,
    holding,
    lacks_in_pipelining,
    omitted_keys,
    overlaps_experts,
    precision_environment,
)
from simdist.studies.search.launch.record import Launch

PROGRAM = "torchtitan 0.2.2"

_CONVERTERS = {"fp8": "float8", "mxfp8": "mx"}  # components/quantization/
_COVERED = (
    "parallel.expert_overlap",
    "software.compiled",
    "software.expert_dispatch",
    "software.fused_optimizer",
    "sync.every_pass",
    "training.master_weights",
    "training.offload",
    "training.offload_weights",
    "training.optimizer_in_backward",
)


def torchtitan_launch(written: Scenario, resolved: Resolved, shape: Shape) -> Launch:
    """Raises `UnlaunchableError` if torchtitan cannot run the job."""
    scenario, job = resolved.scenario, resolved.job
    check_lacks(PROGRAM, _lacks_in_training(scenario, job, shape) | _lacks_in_layout(scenario, job, shape))
    check_lacks(PROGRAM, lacks_in_pipelining(scenario, job))
    flags = given(_layout(scenario, job, shape)) | given(_training(scenario, job, shape))
    notes = {
        "Later versions take other flags, and from 0.4 on none.": True,
        "It needs DeepEP.": "parallelism.expert_parallel_comm_backend" in flags,
        "It needs torchao.": "model.converters" in flags,
        "It sends gradients in 32 bits, which is twice what was timed.": (
            _has_fsdp(job) and job.numerics.gradient_bytes < 4
        ),
    }
    return Launch(
        PROGRAM,
        as_words(flags),
        omitted=omitted_keys(written, resolved, _COVERED, {"software.fused_kernels": False}),
        environment=precision_environment(scenario),
        notes=holding(notes),
    )


def _shards(job: Job) -> int:
    return job.layout.shard_group if job.gradients.zero_stage else 1


def _has_fsdp(job: Job) -> bool:
    """distributed/parallel_dims.py: context ranks shard too, and one rank alone is no FSDP."""
    return job.gradients.zero_stage > 1 and _shards(job) * job.layout.context > 1


def _lacks_in_training(scenario: Scenario, job: Job, shape: Shape) -> dict[str, object]:
    layout, training, gradients = job.layout, scenario.training, job.gradients
    accumulates = layout.pipeline == 1 and layout.micro_batches > 1
    keeps_whole = _has_fsdp(job) and scenario.sync.keep_gradients
    return {
        "has no adapters": training.lora_rank,
        "has no state-space or linear-attention layers": shape.has("mixer"),
        f"has no {training.precision}": training.precision in ("fp16", "nvfp4"),
        "has no zero1": gradients.zero_stage == 1,
        "sums gradients after every micro-batch": accumulates
        and (keeps_whole or (layout.data > _shards(job) and not gradients.every_pass)),
        "offloads only under FSDP": training.offload and not _has_fsdp(job),
        "offloads the weights and the optimizer only together": training.offload != training.offload_weights,
        "has no optimizer in the backward pass with a pipeline or expert parallelism": (
            training.optimizer_in_backward and layout.pipeline * layout.expert > 1
        ),
        "has no fp8 for experts with a pipeline or context parallelism": (
            training.precision == "fp8" and shape.experts > 1 and layout.pipeline * layout.context > 1
        ),
        "cannot compile mxfp8 with tensor parallelism": (
            training.precision == "mxfp8" and scenario.software.compiled and layout.tensor > 1
        ),
        "has mxfp8 for experts only on Blackwell": (
            training.precision == "mxfp8" and shape.experts > 1 and "blackwell" not in job.gpu.generation
        ),
    }


def _lacks_in_layout(scenario: Scenario, job: Job, shape: Shape) -> dict[str, object]:
    layout, parallel, software = job.layout, scenario.parallel, scenario.software
    is_split, parts = layout.gpus > layout.data or layout.expert > 1, 2 * layout.lockstep
    # Without FSDP, it splits only a single replica, and casts nothing (distributed/utils.py).
    is_mixed = job.numerics.weight_bytes > job.numerics.value_bytes
    needs_fsdp = is_mixed or layout.data * layout.context * layout.expert > 1
    return {
        "splits this model only under FSDP, over two or more GPUs": is_split
        and needs_fsdp
        and not _has_fsdp(job),
        "always uses sequence parallelism": layout.tensor > 1 and not parallel.sequence,
        f"needs sequences that divide into {parts} parts": (scenario.training.seq_len or 0) % parts,
        "overlaps tensor traffic only when compiled": (
            parallel.tensor_overlap and layout.tensor > 1 and not software.compiled
        ),
        "keeps experts whole only with expert parallelism": (
            shape.experts > 1 and layout.expert == 1 and layout.expert_tensor < layout.tensor
        ),
        "has DeepEP only for whole experts": _has_deepep(scenario) and layout.expert_tensor > 1,
        "overlaps the experts' traffic only under dualpipe-v": overlaps_experts(scenario)
        and not _can_overlap_experts(job),
        "cannot overlap the experts' traffic with recomputation": overlaps_experts(scenario)
        and scenario.training.recompute != "none",
        "interleaves only whole rounds of micro-batches": (
            layout.schedule.wants_whole_rounds and layout.micro_batches % layout.pipeline
        ),
        "cannot tie the embedding to a head on another stage": shape.tied and layout.pipeline > 1,
    }


def _has_deepep(scenario: Scenario) -> bool:
    return scenario.parallel.expert > 1 and scenario.software.expert_dispatch == "deepep"


def _can_overlap_experts(job: Job) -> bool:
    """It then does so unless told otherwise (distributed/dual_pipe_v.py)."""
    layout = job.layout
    return layout.schedule.pytorch_name == "DualPipeV" and min(layout.pipeline, layout.expert) > 1


def _switch(name: str, is_on: bool) -> tuple[str, object]:
    section, _, option = name.partition(".")
    return name if is_on else f"{section}.no-{option}", True


def _layout(scenario: Scenario, job: Job, shape: Shape) -> Flags:
    layout, zero_stage = job.layout, job.gradients.zero_stage
    yield "parallelism.data_parallel_shard_degree", _shards(job)
    yield "parallelism.data_parallel_replicate_degree", layout.data // _shards(job)
    yield "parallelism.fsdp_reshard_after_forward", {2: "never", 3: "default"}.get(zero_stage, False)
    yield "parallelism.tensor_parallel_degree", layout.tensor
    if layout.tensor > 1:
        yield _switch("parallelism.enable_async_tensor_parallel", scenario.parallel.tensor_overlap)
    yield "parallelism.context_parallel_degree", layout.context
    yield "parallelism.context_parallel_rotate_method", layout.context > 1 and "alltoall"
    if shape.experts > 1:
        yield "parallelism.expert_parallel_degree", layout.expert
        yield "parallelism.expert_tensor_parallel_degree", layout.expert_tensor if layout.expert > 1 else 1
        yield "parallelism.expert_parallel_comm_backend", _has_deepep(scenario) and "deepep"
    yield "parallelism.pipeline_parallel_degree", layout.pipeline
    if layout.pipeline > 1:
        yield "parallelism.pipeline_parallel_schedule", layout.schedule.pytorch_name
        yield "parallelism.pipeline_parallel_microbatch_size", layout.micro_batch
        yield from _stages(job)
    if _can_overlap_experts(job):
        yield _switch("parallelism.pipeline_parallel_expert_parallel_overlap", overlaps_experts(scenario))
    at_once = layout.micro_batches if layout.pipeline > 1 else 1
    yield "training.local_batch_size", layout.micro_batch * at_once
    yield "training.global_batch_size", layout.global_batch
    yield "training.seq_len", scenario.training.seq_len


def _stages(job: Job) -> Flags:
    """It deals out the blocks, counting the embedding and the head as `weight` each; or it takes a list."""
    blocks = blocks_by_chunk(job)
    for weight in (0, 1):
        units = {blocks[0] + weight, *blocks[1:-1], blocks[-1] + weight}
        if len(units) == 1:
            yield "parallelism.pipeline_parallel_layers_per_stage", units.pop()
            yield "parallelism.pipeline_parallel_first_stage_less_layers", weight
            yield "parallelism.pipeline_parallel_last_stage_less_layers", weight
            return
    parts = [[f"layers.{index}" for index in range(*ends)] for ends in pairwise(accumulate([0, *blocks]))]
    parts[0], parts[-1] = ["tok_embeddings", *parts[0]], [*parts[-1], "norm", "output"]
    yield "parallelism.pipeline_parallel_layers_per_stage", "None"
    yield "parallelism.module_fqns_per_model_part", [",".join(part) for part in parts]


def _training(scenario: Scenario, job: Job, shape: Shape) -> Flags:
    training, software = scenario.training, scenario.software
    yield "training.dtype", job.numerics.weight_bytes == 2 and "bfloat16"
    yield "training.mixed_precision_param", is_32_bit(training.precision) and "float32"
    if kind := _CONVERTERS.get(training.precision or ""):  # in the blocks' products alone
        has_experts = shape.experts > 1
        yield "model.converters", f"quantize.linear.{kind}" + f",quantize.grouped_mm.{kind}" * has_experts
        yield f"quantize.linear.{kind}.filter_fqns", "output" + ",router.gate" * has_experts
        yield f"quantize.grouped_mm.{kind}.fqns", has_experts and "experts"
    yield "training.enable_cpu_offload", training.offload
    yield "optimizer.implementation", not software.fused_optimizer and "foreach"
    yield "optimizer.early_step_in_backward", training.optimizer_in_backward
    yield "activation_checkpoint.mode", training.recompute
    yield "activation_checkpoint.selective_ac_option", training.recompute == "selective" and "op"
    yield "activation_checkpoint.early_stop", training.recompute != "none"
    yield _switch("compile.enable", software.compiled)
