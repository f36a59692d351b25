"""A job as arguments for Megatron-LM."""

from simdist.job.job import Job
from simdist.job.pipeline_schedules import INTERLEAVED, PLAIN
from simdist.job.resolve import Resolved
from simdist.scenario.schema import Scenario
from simdist.studies.search.launch.flags import Flags, as_words, blocks_by_chunk, omitted_keys
from simdist.studies.search.launch.record import Launch, UnlaunchableError


def megatron_launch(written: Scenario, resolved: Resolved) -> Launch:
    """Raises `UnlaunchableError` if Megatron-LM cannot run the job."""
    flags = {flag: value for flag, value in _megatron(resolved.scenario, resolved.job) if value is not False}
    if written.sync.bucket is None:  # the program's own size was timed
        flags.pop("ddp-bucket-size", None)
    return Launch(
        "Megatron-LM",
        as_words(flags),
        omitted=omitted_keys(written, flags, ["sync.overlap"], {"sync.every_pass": False}),
    )


def _megatron(scenario: Scenario, job: Job) -> Flags:
    layout, parallel, gradients, year = job.layout, scenario.parallel, job.gradients, scenario.software.year
    assert year
    if gradients.zero_stage > 1 or layout.shard_group < layout.data or scenario.training.offload:
        raise UnlaunchableError(
            "Megatron-LM is known here only with its distributed optimizer, on the GPUs of all replicas"
        )
    if layout.tensor > 1 and (layout.expert > 1 or parallel.tensor_overlap) and not parallel.sequence:
        raise UnlaunchableError("Megatron-LM needs sequence parallelism for experts and for tensor overlap")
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
    layout, blocks = job.layout, blocks_by_chunk(job)
    if layout.schedule not in (PLAIN, INTERLEAVED):
        raise UnlaunchableError(f"Megatron-LM has no {layout.schedule.name} schedule")
    if layout.virtual_stages > 1 and layout.micro_batches % layout.pipeline:
        raise UnlaunchableError("Megatron-LM interleaves only whole rounds of micro-batches")
    if len(set(blocks)) == 1:
        yield "num-layers-per-virtual-pipeline-stage", layout.virtual_stages > 1 and blocks[0]
    elif year >= 2025:
        stages = "|".join("t" * count if count < 4 else f"t*{count}" for count in blocks)
        yield "pipeline-model-parallel-layout", f"E{stages}L"
    else:
        raise UnlaunchableError(
            f"Megatron-LM of {year} takes no list of stages, and these have {min(blocks)} to {max(blocks)} blocks"
        )
