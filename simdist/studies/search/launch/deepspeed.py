"""A job in a model's own code as a configuration for DeepSpeed 0.20 (runtime/config.py, runtime/zero/)."""

import json
from typing import Any

from simdist.importing.imported_file import known
from simdist.job.job import Job
from simdist.job.pipeline_schedules import PLAIN
from simdist.job.resolve import Resolved
from simdist.scenario.schema import Scenario, is_narrow
from simdist.scenario.settings import nested
from simdist.studies.search.launch.flags import (
    blocks_by_chunk,
    check_lacks,
    holding,
    omitted_keys,
    overlaps_experts,
    precision_environment,
)
from simdist.studies.search.launch.record import Launch

PROGRAM, FILE = "DeepSpeed 0.20", "ds_config.json"

_COVERED = "sync.bucket", "sync.overlap", "training.offload", "training.offload_weights"


def deepspeed_launch(written: Scenario, resolved: Resolved) -> Launch:
    """Its `notes` say how the script splits the model. Raises `UnlaunchableError`."""
    scenario, job, layout = resolved.scenario, resolved.job, resolved.job.layout
    lacks = {
        "no longer has shard groups": layout.shard_group < layout.data and job.gradients.zero_stage,
        "has only the 1f1b schedule": layout.schedule != PLAIN,
        "has no expert parallelism under zero3": layout.expert > 1 and job.gradients.zero_stage == 3,
        "has no ring attention": layout.context > 1,
        f"has no {scenario.training.precision} of its own": is_narrow(scenario.training.precision),
        "does not overlap the experts' traffic": overlaps_experts(scenario),
        "offloads only under ZeRO": scenario.training.offload and not job.gradients.zero_stage,
    }
    check_lacks(PROGRAM, lacks)
    covered = _COVERED if job.gradients.zero_stage else ()
    return Launch(
        PROGRAM,
        ("--deepspeed", "--deepspeed_config", FILE),
        omitted=omitted_keys(written, resolved, covered, {}),
        environment=precision_environment(scenario),
        notes=_script(scenario, job),
        files={FILE: json.dumps(nested(known(_configuration(written, scenario, job))), indent=2) + "\n"},
    )


def _configuration(written: Scenario, scenario: Scenario, job: Job) -> dict[str, Any]:
    layout, training, gradients = job.layout, scenario.training, job.gradients
    values = written.sync.bucket and max(round(written.sync.bucket / job.numerics.value_bytes), 1)
    zero = {
        "overlap_comm": gradients.overlap,
        "reduce_bucket_size": values or None,
        "offload_optimizer.device": "cpu" if training.offload else None,
        "offload_param.device": "cpu" if training.offload_weights else None,
    }
    return {
        "train_batch_size": layout.global_batch,
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": layout.micro_batches,
        f"{training.precision}.enabled": training.precision in ("bf16", "fp16") or None,
        "zero_optimization.stage": gradients.zero_stage,
        **{f"zero_optimization.{key}": value for key, value in zero.items() if gradients.zero_stage},
    }


def _script(scenario: Scenario, job: Job) -> tuple[str, ...]:
    """What no configuration can say."""
    layout, recompute = job.layout, scenario.training.recompute
    blocks = ", ".join(map(str, blocks_by_chunk(job)))
    sequence = ", with sequence parallelism" * bool(scenario.parallel.sequence)
    return holding(
        {
            f"Split Megatron's layers over {layout.tensor} GPUs{sequence}.": layout.tensor > 1,
            f"Make a PipelineModule whose stages hold {blocks} blocks.": layout.pipeline > 1,
            f"Give each MoE layer ep_size={layout.expert}.": layout.expert > 1,
            "Checkpoint each block.": recompute == "full",
            "Checkpoint attention.": recompute == "selective",
        }
    )
