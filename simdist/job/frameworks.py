"""What a framework does, can do and costs in a given year, from its table in `cost/data/frameworks.toml`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from simdist.cost.constants import constants, read_table
from simdist.cost.device import Device
from simdist.cost.optimizers import OPTIMIZERS
from simdist.formatting import counted
from simdist.hardware.gpus import Gpu
from simdist.job.calibration import KernelFit, measurements_of
from simdist.job.notes import Notes
from simdist.models.model_code import in_year
from simdist.scenario.calibration import KEY
from simdist.scenario.schema import AttentionKernel, Placement, Scenario, Software

NEWEST_YEAR = 2026

_HOOKS = "hook_s", "fsdp_layer_s", "fsdp_tensor_s"
_OF_A_STEP = "step_overhead_s", "reducer_s"
_REPLAYED = dict.fromkeys(["launch_s", *_HOOKS, *_OF_A_STEP, "host_noise_s"], 0.0)  # as one CUDA graph
_UNCALIBRATED = {"optimizer_slowdown": 1.0}  # over the time that its bytes need; only calibration knows it

# A CPU's kernels are timed as training calls them, and there is no queue for a host to fill or wait on.
_ON_A_CPU = dict.fromkeys(["launch_s", "operator_s", *_OF_A_STEP], 0.0) | {"sustained_speed": 1.0}


@dataclass(frozen=True)
class Traits:
    """A framework in one year. The defaults are typical behaviour."""

    newest: int = NEWEST_YEAR  # the year of its last release
    model_code: str = "typical"  # its own, as a row of `models/model_codes.toml`
    # When a config.json means Hugging Face's code. Unsplit is without tensor and pipeline parallelism.
    runs_transformers: Literal["always", "unsplit", "if asked"] = "if asked"
    fused_optimizer: bool = True
    master_weights: bool = False  # 16-bit weights with a 32-bit copy, and not a cast in every pass
    narrow_gradients_from: int = 4  # the ZeRO stage from which their bf16 gradients are summed in bf16
    keeps_gradients_as_sent: bool = False  # so under `sync.compression: fp16` they never have 32 bits
    widens_gradients: Literal["never", "in the step", "for good"] = "never"  # 16-bit ones, for the optimizer
    most_updated_at_once: float = math.inf  # parameters, under ZeRO-3
    sums_ready_from: int = 4  # the ZeRO stage from which gradients are added into a standing buffer
    bucket_copies: bool = False  # unsharded gradients are copied into standing buckets
    has_fsdp: bool = False  # it shards the weights under zero2 too, and keeps them between the passes
    shards_by_tensor: bool = False  # ZeRO works from hooks on each tensor, through buckets that it allocates
    kept_parameters: float = 0  # that stay gathered at the end of the forward pass
    all_reduces_shards: bool = False  # ZeRO's buckets, unless the weights are sharded too
    replicas_every_pass: bool = False  # its own code all-reduces between shard groups after each micro-batch
    channels_last: bool = True  # images are laid out as tensor cores want them, without a compiler
    fused_accumulation: bool = False  # the weight-gradient product adds to the sum itself
    overlap: bool = True  # gradients leave during the backward pass
    overlap_gather: bool = True  # sharded weights are gathered during the next forward pass
    overlap_sends: Literal["always", "if interleaved", "never"] = "always"  # a stage works on while it sends
    bucket_bytes: float = 25 * 2**20
    bucket_parameters: tuple[float, float] | None = (
        None  # in its place: the least, and so many for each replica
    )
    buckets_first_chunk_only: bool = False
    drives_node: bool = False  # with servers or plain copies, one process drives all of a node's GPUs
    placement: Placement = "split"
    measured_by_calibrate: bool = False  # it launches and updates as `simdist calibrate` does
    uses_transformer_engine: bool = False  # whose Python around each kernel is far longer than PyTorch's
    needs_full_pipeline: bool = False  # its schedules want a micro-batch for each stage
    abilities: frozenset[str] | None = None  # what it can run; None for everything
    refusals: Mapping[str, str] = field(default_factory=dict)  # what it cannot run, and why


def framework_names() -> list[str]:
    """The choices of `software.framework`."""
    return list(read_table("frameworks")["values"])


@cache
def traits_of(framework: str, year: int = NEWEST_YEAR) -> Traits:
    """How the framework of this listed name behaved in `year`, and what it could run."""
    facts = read_table("frameworks")["facts"][framework]
    traits = in_year(facts.get("traits", {}) | {"since": facts.get("since", {})}, year)
    if "abilities" in facts:
        traits["abilities"] = frozenset(name for name, since in facts["abilities"].items() if since <= year)
    return Traits(**traits, refusals=facts.get("refusals", {}))


def software_costs(scenario: Scenario, gpu: Gpu, traits: Traits, notes: Notes) -> dict[str, float]:
    """A filled scenario's constants of `frameworks` and `clocks`, or what calibration measured of them."""
    software = scenario.software
    fitted = constants("frameworks", str(software.framework)) | constants("clocks", gpu.generation)
    fitted = _as_calibrated(fitted | _UNCALIBRATED, scenario, gpu, traits, notes)
    launch_s = fitted[_launch_constant(scenario, traits)]
    fitted["launch_s"] = launch_s * (fitted["compiled_launch_share"] if software.compiled else 1)
    return fitted | (_REPLAYED if software.cuda_graphs else {})


def calibration_times_the_host(software: Software, traits: Traits) -> bool:
    """Whether the job launches its kernels as `simdist calibrate` does."""
    return software.model_code == "transformers" or traits.measured_by_calibrate


def _launch_constant(scenario: Scenario, traits: Traits) -> str:
    """The host's time for a kernel goes by the code that launches it, whoever distributes that."""
    code = scenario.software.model_code
    if scenario.model.capture or (code and calibration_times_the_host(scenario.software, traits)):
        return "operator_s"
    return "engine_launch_s" if code and traits.uses_transformer_engine else "launch_s"


def _as_calibrated(
    fitted: dict[str, float], scenario: Scenario, gpu: Gpu, traits: Traits, notes: Notes
) -> dict[str, float]:
    measured = measurements_of(scenario.cluster)
    compute, precision, optimizer = measured.compute, scenario.training.precision, scenario.training.optimizer
    assert precision and optimizer
    if not (compute and measured.device):
        return fitted | _ON_A_CPU if gpu.is_cpu and measured.operators else fitted
    if threads := measured.device.threads:
        notes.assumed["cluster.gpu"] = f"{measured.device.name}, {counted(threads, 'thread')} a worker"
    tuning = gpu.tuning(precision)
    if tuning is None:
        notes.warn(f"{KEY} has no timings in {precision}, so those kernels are not calibrated.")
    else:
        unmeasured = 1.0 if tuning.sustained else fitted["sustained_speed"]
        fitted["sustained_speed"] = compute.sustained_speed.get(precision, unmeasured)
    if faults := KernelFit.of(compute, precision).faults:
        notes.warn(
            f"{KEY} is unreliable in {precision}: {', and '.join(faults)}. Compute times that come from it "
            "are rough; calibrate again on an idle machine, or give a baseline."
        )
    fitted["operator_s"] = compute.operator_s or compute.launch_s or fitted["operator_s"]
    if traits.measured_by_calibrate:
        fitted["launch_s"] = compute.launch_s or fitted["launch_s"]
        fused = compute.fused_optimizer_s_per_parameter if scenario.software.fused_optimizer else {}
        if seconds := (compute.optimizer_s_per_parameter | fused).get(optimizer):
            size_bytes = 4 * OPTIMIZERS[optimizer].passes(fused=optimizer in fused)
            least_s = size_bytes / Device.of(gpu, precision).stream_bytes_per_s
            fitted["optimizer_slowdown"] = seconds / least_s
    return fitted | _ON_A_CPU if gpu.is_cpu else fitted


def timed_attention(asked: AttentionKernel | None, gpu: Gpu) -> AttentionKernel:
    """The kernel that stands in for the one asked for, which may need a later GPU."""
    lacks_it = asked == "flash3" and usual_attention(gpu, NEWEST_YEAR) != "flash3"
    return "flash2" if lacks_it else asked or "standard"


def usual_attention(gpu: Gpu, year: int) -> AttentionKernel:
    """The newest kernel that `gpu` could run in `year`. FlashAttention's versions came in 2022 to 2024."""
    if year < 2022 or not gpu.has_bf16:  # like bf16, it needs Ampere
        return "standard"
    if year >= 2024 and gpu.features.runs_flash3:
        return "flash3"
    return "flash1" if year == 2022 else "flash2"
