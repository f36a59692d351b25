"""A layout as arguments for Megatron-LM or torchtitan, where they can run exactly that layout."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from simdist.job.job import Job
from simdist.job.model import find_model
from simdist.job.pipeline_schedules import INTERLEAVED, PLAIN
from simdist.job.resolve import resolve
from simdist.models.transformer import Transformer
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import Settings
from simdist.studies.search.choice import KEYS

MEGATRON, TORCHTITAN = "Megatron-LM", "torchtitan 0.2"  # from 0.4 on, torchtitan has no such flags

Flags = Iterator[tuple[str, object]]  # True and False put a flag in or leave it out

# The scenario's keys that the arguments stand for: always, in one program, or where a flag is given.
_ALWAYS_COVERED = (
    *KEYS,
    "software.framework",
    "software.year",
    "parallel.tensor_overlap",
    "parallel.split_experts",
    "training.global_batch",
    "training.accumulation",
    "training.seq_len",
    "training.precision",
)
_COVERED_BY = {MEGATRON: ["sync.overlap"], TORCHTITAN: ["software.compiled"]}
_KEYS_OF = {
    "grad-reduce-in-bf16": ["sync.compression.kind"],
    "ddp-bucket-size": ["sync.bucket"],
    "recompute-num-layers": ["training.recompute_layers"],
    "moe-token-dispatcher-type": ["software.expert_dispatch"],
    "cross-entropy-loss-fusion": ["software.fused_loss"],
    "training.enable_cpu_offload": ["training.offload", "training.offload_weights"],
    "training.dtype": ["training.master_weights"],
    "optimizer.implementation": ["software.fused_optimizer"],
    "optimizer.early_step_in_backward": ["training.optimizer_in_backward"],
}
# What both programs do without a flag.
_USUAL = {
    "software.model_code": "native",
    "software.fused_optimizer": True,
    "software.fused_loss": False,
    "training.master_weights": "fp32",
    "training.autocast": True,
    "training.optimizer": "adam",
}


@dataclass(frozen=True)
class Launch:
    """Either a program and its arguments, or why there are none. They leave out model, data and precision."""

    program: str | None = None
    arguments: tuple[str, ...] = ()  # word by word, unquoted
    reason: str | None = None
    omitted: tuple[str, ...] = ()  # keys that were set and timed, and that no argument stands for

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
        return asdict(self) | {"arguments": list(self.arguments), "omitted": list(self.omitted)}


class _CannotError(Exception):
    """Says what the program lacks."""


def launch_of(scenario: Scenario) -> Launch:
    """The arguments that start exactly this job in Megatron-LM or torchtitan, or the reason why none do."""
    written, resolved = scenario, resolve(scenario)
    scenario, framework = resolved.scenario, resolved.scenario.software.framework
    model = find_model(scenario.model)[1]
    if type(model) is not Transformer or model.shape.encoder or scenario.training.lora_rank:
        reason = "Megatron-LM's and torchtitan's arguments are given for pretraining a decoder"
        if framework == "megatron":
            reason += "; to search for another framework, set software.framework"
        return Launch(reason=reason)
    if framework not in ("megatron", "pytorch") or scenario.sync.kind != "allreduce":
        how = framework if scenario.sync.kind == "allreduce" else f"sync.kind: {scenario.sync.kind}"
        return Launch(reason=f"it was timed for {how}, and not for Megatron-LM or torchtitan")
    if scenario.software.model_code == "transformers":
        return Launch(
            reason="it was timed for Hugging Face's model code; for Megatron-LM's or torchtitan's, "
            "set software.model_code: native"
        )
    program, flags = (MEGATRON, _megatron) if framework == "megatron" else (TORCHTITAN, _torchtitan)
    try:
        given = {flag: value for flag, value in flags(scenario, resolved.job) if value is not False}
    except _CannotError as error:
        return Launch(reason=f"{program} {error}")
    if written.sync.bucket is None:  # the program's own size was timed
        given.pop("ddp-bucket-size", None)
    words = (
        word for flag, value in given.items() for word in (f"--{flag}", *[str(value)] * (value is not True))
    )
    omitted = _omitted(written, given, program)
    if program == TORCHTITAN and _defers_all_reduce(resolved.job):
        omitted = tuple(dict.fromkeys([*omitted, "sync.every_pass"]))
    return Launch(program, tuple(words), omitted=omitted)


def _omitted(written: Scenario, flags: Collection[str], program: str) -> tuple[str, ...]:
    covered = {
        *_ALWAYS_COVERED,
        *_COVERED_BY[program],
        *(key for flag in flags for key in _KEYS_OF.get(flag, ())),
    }
    usual = _USUAL | {"sync.every_pass": program == TORCHTITAN}
    sections = {"software", "training", "parallel", "sync"}
    tuning = Settings(written.model_dump(mode="json", include=sections, exclude_defaults=True)).values
    return tuple(key for key, value in tuning.items() if key not in covered and usual.get(key) != value)


def _defers_all_reduce(job: Job) -> bool:
    """Whether replicas were timed as summing once a step, where torchtitan 0.2 sums after every pass."""
    layout = job.layout
    has_replicas = layout.data > (layout.shard_group if job.gradients.zero_stage else 1)
    return has_replicas and layout.pipeline == 1 and layout.micro_batches > 1 and not job.gradients.every_pass


def _megatron(scenario: Scenario, job: Job) -> Flags:
    layout, parallel, gradients, year = job.layout, scenario.parallel, job.gradients, scenario.software.year
    assert year
    if gradients.zero_stage > 1 or layout.shard_group < layout.data or scenario.training.offload:
        raise _CannotError("is known here only with its distributed optimizer, on the GPUs of all replicas")
    if layout.tensor > 1 and (layout.expert > 1 or parallel.tensor_overlap) and not parallel.sequence:
        raise _CannotError("needs sequence parallelism for experts and for tensor overlap")
    yield "tensor-model-parallel-size", layout.tensor
    yield "sequence-parallel", bool(parallel.sequence) and layout.tensor > 1
    yield "tp-comm-overlap", parallel.tensor_overlap and layout.tensor > 1
    yield "context-parallel-size", layout.context > 1 and layout.context
    yield "pipeline-model-parallel-size", layout.pipeline
    yield from _megatron_stages(job, year)
    yield "expert-model-parallel-size", layout.expert > 1 and layout.expert
    if layout.expert > 1 and scenario.software.expert_dispatch == "deepep":
        yield from {"moe-token-dispatcher-type": "flex", "moe-flex-dispatcher-backend": "deepep"}.items()
    else:
        yield "moe-token-dispatcher-type", layout.expert > 1 and "alltoall"
    if parallel.split_experts is not None and layout.expert_tensor != layout.tensor:
        yield "expert-tensor-parallel-size", layout.expert_tensor
    yield "micro-batch-size", layout.micro_batch
    yield "global-batch-size", layout.global_batch
    yield "seq-length", scenario.training.seq_len
    if scenario.training.recompute == "full" and year < 2022:
        yield "checkpoint-activations", True
    elif scenario.training.recompute != "none":
        yield "recompute-granularity", scenario.training.recompute
        if scenario.training.recompute == "full":
            yield from {"recompute-method": "uniform", "recompute-num-layers": 1}.items()
    elif (layers := scenario.training.recompute_layers) and year >= 2022 and layout.virtual_stages == 1:
        yield from {
            "recompute-granularity": "full",
            "recompute-method": "block",
            "recompute-num-layers": layers,
        }.items()
    if scenario.software.fused_loss and year >= 2025:  # only Transformer Engine's avoids 32-bit logits
        yield from {"cross-entropy-loss-fusion": True, "cross-entropy-fusion-impl": "te"}.items()
    yield "use-distributed-optimizer", gradients.zero_stage == 1
    yield "overlap-grad-reduce", gradients.overlap
    yield "overlap-param-gather", gradients.overlap_gather and gradients.zero_stage == 1
    if year >= 2024 and gradients.overlap and scenario.sync.bucket:  # it counts parameters
        yield "ddp-bucket-size", max(round(gradients.bucket_bytes / job.numerics.gradient_bytes), 1)
    halved = scenario.sync.compression.kind == "fp16" and scenario.training.precision == "bf16"
    yield "grad-reduce-in-bf16", year >= 2025 and halved


def _megatron_stages(job: Job, year: int) -> Flags:
    layout, blocks = job.layout, _blocks(job)
    if layout.schedule not in (PLAIN, INTERLEAVED):
        raise _CannotError(f"has no {layout.schedule.name} schedule")
    if layout.virtual_stages > 1 and layout.micro_batches % layout.pipeline:
        raise _CannotError("interleaves only whole rounds of micro-batches")
    if len(set(blocks)) == 1:
        yield "num-layers-per-virtual-pipeline-stage", layout.virtual_stages > 1 and blocks[0]
    elif year >= 2025:
        stages = "|".join("t" * count if count < 4 else f"t*{count}" for count in blocks)
        yield "pipeline-model-parallel-layout", f"E{stages}L"
    else:
        raise _CannotError(
            f"of {year} takes no list of stages, and these have {min(blocks)} to {max(blocks)} blocks"
        )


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
        raise _CannotError(lack)


def _torchtitan_stages(job: Job) -> Flags:
    """It deals out the blocks, counting the embedding and the head as `weight` each. Spares go first."""
    layout, blocks = job.layout, _blocks(job)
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
    raise _CannotError(f"needs module_fqns_per_model_part for stages of {', '.join(map(str, blocks))} blocks")


def _blocks(job: Job) -> list[int]:
    """In each chunk, without the embedding and the head."""
    last = len(job.chunks) - 1
    return [len(layers) - (chunk == 0) - (chunk == last) for chunk, layers in enumerate(job.chunks)]
