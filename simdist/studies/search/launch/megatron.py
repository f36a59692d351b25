"""A job as arguments for Megatron-LM, as Megatron-Core 0.21 reads them in training/arguments.py."""

from simdist.job.frameworks import NEWEST_YEAR, traits_of
from simdist.job.job import Job
from simdist.job.layer_config import remakes_outputs
from simdist.job.pipeline_schedules import INTERLEAVED, PLAIN
from simdist.job.resolve import Resolved
from simdist.job.stack import code_of
from simdist.models.transformer_shape import Shape
from simdist.scenario.schema import Scenario, is_32_bit, is_narrow
from simdist.studies.search.launch.flags import (
    Flags,
    as_words,
    blocks_by_chunk,
    check_lacks,
    given,
    holding,
    omitted_keys,
    overlaps_experts,
    precision_environment,
)
from simdist.studies.search.launch.record import Launch

# The year from which a flag is relied on. An older stack is given none of them.
_SINCE = {
    "recompute-granularity": 2022,
    "use-distributed-optimizer": 2022,
    "ddp-bucket-size": 2024,
    "moe-grouped-gemm": 2024,
    "moe-token-dispatcher-type": 2024,
    "attention-backend": 2025,
    "cross-entropy-fusion-impl": 2025,
    "expert-tensor-parallel-size": 2025,
    "fp4-format": 2025,
    "fp8-recipe": 2025,
    "grad-reduce-in-bf16": 2025,
    "moe-flex-dispatcher-backend": 2025,
    "num-distributed-optimizer-instances": 2025,
    "optimizer-cpu-offload": 2025,
    "overlap-moe-expert-parallel-comm": 2025,
    "pipeline-model-parallel-layout": 2025,
    "recompute-modules": 2025,
    "use-megatron-fsdp": 2025,
    "cuda-graph-impl": 2026,
}
_KEY_OF = {
    "attention-backend": "software.attention",
    "cross-entropy-loss-fusion": "software.fused_loss",
    "cuda-graph-impl": "software.cuda_graphs",
    "ddp-bucket-size": "sync.bucket",
    "grad-reduce-in-bf16": "sync.compression.kind",
    "moe-token-dispatcher-type": "software.expert_dispatch",
    "optimizer": "training.optimizer",
    "optimizer-cpu-offload": "training.offload",
    "overlap-moe-expert-parallel-comm": "parallel.expert_overlap",
    "recompute-num-layers": "training.recompute_layers",
}
_OPTIMIZERS: dict[str, dict[str, object]] = {
    "sgd": {"optimizer": "sgd", "sgd-momentum": 0},
    "momentum": {"optimizer": "sgd"},
    "muon": {"optimizer": "muon"},
}
_NARROW_FORMATS: dict[str, dict[str, object]] = {
    "fp8": {"fp8-format": "hybrid"},
    "mxfp8": {"fp8-format": "e4m3", "fp8-recipe": "mxfp8"},
    "nvfp4": {"fp4-format": "e2m1", "fp4-recipe": "nvfp4"},
}
_FSDP_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}


def megatron_launch(written: Scenario, resolved: Resolved, shape: Shape) -> Launch:
    """Raises `UnlaunchableError` if the Megatron-LM of the scenario's year cannot run the job."""
    scenario, job, year = resolved.scenario, resolved.job, resolved.scenario.software.year
    assert year
    program = "Megatron-LM 0.21" if year >= NEWEST_YEAR else f"Megatron-LM of {year}"
    check_lacks(program, _lacks(scenario, job, shape))
    flags = given(_layout(scenario, job)) | given(_experts(scenario, job, shape, year))
    flags |= given(_recomputation(scenario, job, shape, year)) | given(_formats(scenario, job))
    flags |= given(_kernels(scenario, shape, year)) | given(_graphs(scenario, shape))
    flags |= given(_update(scenario, job, year, has_own_bucket=written.sync.bucket is not None))
    check_lacks(program, _clashes(scenario, job, flags, year))
    check_lacks(program, {f"has no --{flag}": year < _SINCE.get(flag, year) for flag in flags})
    covered = ["sync.overlap", *(key for flag, key in _KEY_OF.items() if flag in flags)]
    needs = {
        "It needs DeepEP.": "moe-flex-dispatcher-backend" in flags,
        "Its fused loss needs Transformer Engine 2.19 or later.": "cross-entropy-fusion-impl" in flags,
        "Its graphs end at the router, so the host still launches the experts, which was not timed.": (
            "cuda-graph-modules" in flags
        ),
    }
    return Launch(
        program,
        as_words(flags),
        omitted=omitted_keys(written, resolved, covered, {"sync.every_pass": False}),
        environment=_connections(scenario, job) | precision_environment(scenario),
        notes=holding(needs),
    )


def _lacks(scenario: Scenario, job: Job, shape: Shape) -> dict[str, object]:
    layout, parallel, training = job.layout, scenario.parallel, scenario.training
    needs_sequence = layout.tensor > 1 and (shape.experts > 1 or parallel.tensor_overlap)
    parts = (2 * layout.context if layout.context > 1 else 1) * (layout.tensor if parallel.sequence else 1)
    return {
        "has no adapters; to search for another framework, set software.framework": training.lora_rank,
        f"has no {layout.schedule.name} schedule": layout.schedule not in (PLAIN, INTERLEAVED),
        "interleaves only whole rounds of micro-batches": (
            layout.virtual_stages > 1 and layout.micro_batches % layout.pipeline
        ),
        "needs sequence parallelism for experts and for tensor overlap": needs_sequence
        and not parallel.sequence,
        f"needs sequences that divide into {parts} parts": (training.seq_len or 0) % parts,
        "has grouped products for experts only from Ampere on": shape.experts > 1 and not job.gpu.has_bf16,
        "is known here with FSDP only without a pipeline": job.gradients.zero_stage > 1
        and layout.pipeline > 1,
        "has no Muon under FSDP": job.gradients.zero_stage > 1 and training.optimizer == "muon",
        "cuts a state-space hybrid into unequal or virtual stages only by its layer pattern": (
            shape.mixer
            and shape.mixer.kind != "delta"
            and (layout.virtual_stages > 1 or len(set(blocks_by_chunk(job))) > 1)
        ),
        "offloads no weights": training.offload_weights,
        "offloads only Adam, and only under zero1": training.offload
        and (training.optimizer != "adam" or job.gradients.zero_stage != 1),
    }


def _clashes(scenario: Scenario, job: Job, flags: dict[str, object], year: int) -> dict[str, object]:
    """What it refuses of graphs and of the experts' overlap (core/transformer/transformer_config.py)."""
    precision, recomputes = scenario.training.precision, flags.get("recompute-granularity")
    overlaps, has_graphs = overlaps_experts(scenario), scenario.software.cuda_graphs
    has_dropout = "attention-dropout" not in flags
    return {
        "overlaps the experts' traffic in a pipeline only with virtual stages": (
            overlaps and job.layout.pipeline > 1 and job.layout.virtual_stages == 1
        ),
        "overlaps the experts' traffic only in 16 bits or fewer": overlaps and is_32_bit(precision),
        "overlaps the experts' traffic in recomputed layers only from 0.21 on, without dropout or fp8": (
            overlaps and recomputes == "full" and (year < NEWEST_YEAR or has_dropout or precision == "fp8")
        ),
        "has no CUDA graphs for recomputed layers with experts": (
            "cuda-graph-modules" in flags and recomputes == "full"
        ),
        "has no CUDA graphs for recomputed attention with dropout": (
            has_graphs and recomputes == "selective" and has_dropout
        ),
    }


def _connections(scenario: Scenario, job: Job) -> dict[str, str]:
    """Before Blackwell, split layers need one hardware queue. FSDP and the experts' overlap need more."""
    is_split = job.layout.lockstep > 1 and job.gradients.zero_stage < 2
    queues = "32" if overlaps_experts(scenario) else "1" if is_split else None
    return {"CUDA_DEVICE_MAX_CONNECTIONS": queues} if queues and "blackwell" not in job.gpu.generation else {}


def _layout(scenario: Scenario, job: Job) -> Flags:
    layout, parallel, blocks = job.layout, scenario.parallel, blocks_by_chunk(job)
    yield "tensor-model-parallel-size", layout.tensor
    yield "sequence-parallel", bool(parallel.sequence) and layout.tensor > 1
    yield "tp-comm-overlap", parallel.tensor_overlap and layout.tensor > 1
    yield "context-parallel-size", layout.context > 1 and layout.context
    yield "pipeline-model-parallel-size", layout.pipeline
    if len(set(blocks)) == 1:
        yield "num-layers-per-virtual-pipeline-stage", layout.virtual_stages > 1 and blocks[0]
    else:
        stages = "|".join("t" * count if count < 4 else f"t*{count}" for count in blocks)
        yield "pipeline-model-parallel-layout", f"E{stages}L"
    yield "micro-batch-size", layout.micro_batch
    yield "global-batch-size", layout.global_batch
    yield "seq-length", scenario.training.seq_len


def _experts(scenario: Scenario, job: Job, shape: Shape, year: int) -> Flags:
    if shape.experts == 1:
        return
    layout = job.layout
    yield "expert-model-parallel-size", layout.expert
    yield "expert-tensor-parallel-size", layout.expert_tensor != layout.tensor and layout.expert_tensor
    # Up to 0.20, the defaults are a loop over the experts and an all-gather of every token.
    yield "moe-grouped-gemm", year >= _SINCE["moe-grouped-gemm"]
    if layout.expert > 1 and scenario.software.expert_dispatch == "deepep":
        yield from {"moe-token-dispatcher-type": "flex", "moe-flex-dispatcher-backend": "deepep"}.items()
    else:
        yield "moe-token-dispatcher-type", year >= _SINCE["moe-token-dispatcher-type"] and "alltoall"
    yield "overlap-moe-expert-parallel-comm", overlaps_experts(scenario)


def _recomputation(scenario: Scenario, job: Job, shape: Shape, year: int) -> Flags:
    code = code_of(scenario.software, traits_of("megatron", year))
    remakes = remakes_outputs(scenario, code, has_experts=shape.experts > 1)
    recompute, layers = scenario.training.recompute, scenario.training.recompute_layers
    if recompute == "full" and year < _SINCE["recompute-granularity"]:
        yield "checkpoint-activations", True
    elif recompute == "selective":
        yield "recompute-granularity", "selective"
        yield "recompute-modules", remakes and ["layernorm", "moe_act"]
        yield "fp8-recipe", remakes and scenario.training.precision == "fp8" and "tensorwise"  # not delayed
    # The block method takes its layers from each virtual stage, and a scenario from the stage's start.
    elif recompute == "full" or (layers and job.layout.virtual_stages == 1):
        yield "recompute-granularity", "full"
        yield "recompute-method", "uniform" if recompute == "full" else "block"
        yield "recompute-num-layers", 1 if recompute == "full" else layers


def _formats(scenario: Scenario, job: Job) -> Flags:
    precision = scenario.training.precision
    yield "bf16", precision == "bf16" or is_narrow(precision)
    yield "fp16", precision == "fp16"
    yield from _NARROW_FORMATS.get(precision or "", {}).items()
    # The copies replace the weights, as in models/block_scaling.py. That takes the distributed optimizer.
    yield "fp8-param-gather", precision == "mxfp8" and job.gradients.zero_stage in (1, 2)


def _graphs(scenario: Scenario, shape: Shape) -> Flags:
    """Nothing in a graph may wait for the host, as the check for NaNs and the experts' dispatch do."""
    if scenario.software.cuda_graphs and shape.experts == 1:
        yield from {"cuda-graph-impl": "full_iteration", "no-check-for-nan-in-loss-and-grad": True}.items()
    elif scenario.software.cuda_graphs:
        yield "cuda-graph-impl", "transformer_engine"
        yield "cuda-graph-modules", ["attn", "moe_router", "moe_preprocess"]


def _kernels(scenario: Scenario, shape: Shape, year: int) -> Flags:
    software = scenario.software
    is_fused = software.attention != "standard"
    if year >= _SINCE["attention-backend"]:
        yield "attention-backend", not is_fused and "unfused"
    else:
        yield "use-flash-attn", is_fused
    if not shape.style.dropout or (is_fused and not shape.encoder):  # none was timed; the defaults are 0.1
        yield from {"attention-dropout": 0, "hidden-dropout": 0}.items()
    if software.fused_loss:  # only Transformer Engine's avoids 32-bit logits
        yield from {"cross-entropy-loss-fusion": True, "cross-entropy-fusion-impl": "te"}.items()


def _update(scenario: Scenario, job: Job, year: int, has_own_bucket: bool) -> Flags:
    layout, gradients, training = job.layout, job.gradients, scenario.training
    yield from _OPTIMIZERS.get(training.optimizer or "", {}).items()
    yield "optimizer-cpu-offload", training.offload
    yield "use-precision-aware-optimizer", training.offload
    yield "use-distributed-optimizer", gradients.zero_stage > 0
    if strategy := _FSDP_STRATEGIES.get(gradients.zero_stage):
        yield "use-megatron-fsdp", True
        yield "data-parallel-sharding-strategy", strategy
        yield "ckpt-format", "fsdp_dtensor"
    copies = layout.data // layout.shard_group
    yield "num-distributed-optimizer-instances", copies > 1 and copies
    yield "overlap-grad-reduce", gradients.overlap
    yield "overlap-param-gather", gradients.overlap_gather and gradients.zero_stage > 0
    if has_own_bucket and gradients.overlap and gradients.bucket_bytes:  # it counts parameters
        yield "ddp-bucket-size", max(round(gradients.bucket_bytes / job.numerics.gradient_bytes), 1)
    is_halved = scenario.sync.compression.kind == "fp16" and (
        training.precision == "bf16" or is_narrow(training.precision)
    )
    yield "grad-reduce-in-bf16", is_halved and year >= _SINCE["grad-reduce-in-bf16"]
