"""What a framework does, can do and costs in a given year, from its table in `cost/data/frameworks.toml`."""

from dataclasses import dataclass
from functools import cache

from simdist.cost.constants import constants, read_table
from simdist.cost.device import Device
from simdist.cost.memory import fused_update_bytes
from simdist.formatting import counted
from simdist.hardware.gpus import Gpu
from simdist.job.calibration import KernelFit, measurements_of
from simdist.job.notes import Notes
from simdist.scenario.calibration import KEY
from simdist.scenario.schema import AttentionKernel, Placement, Scenario

NEWEST_YEAR = 2026

# A CPU's kernels are timed as training calls them, and there is no queue for a host to fill or wait on.
_ON_A_CPU = {
    "launch_s": 0.0,
    "step_overhead_s": 0.0,
    "kernel_speed": 1.0,
    "sustained_speed": 1.0,
    "pointwise_traffic": 1.0,
    "yearly_pointwise_growth": 0.0,
}


@dataclass(frozen=True)
class Traits:
    """A framework in one year. The defaults are typical behaviour."""

    newest: int = NEWEST_YEAR  # the year of its last release
    fused_kernels: bool = False  # hand-fused norms, softmax and activations, without a compiler
    brings_no_model: bool = False  # but it was checked on Megatron's, whose kernels it is given
    master_weights: bool = False  # 16-bit weights with a 32-bit copy, and not a cast in every pass
    fp16_gradient_bytes: int = 4  # the type that gradients are summed and reduced in, under fp16
    shards_narrow_gradients: bool = False  # from ZeRO-2 on, that type also holds under bf16
    widens_gradients: bool = False  # 16-bit gradients also have a 32-bit copy for the optimizer
    keeps_narrow_gradients: bool = False  # 32-bit sums of gradients do not replace the 16-bit ones
    channels_last: bool = True  # images are laid out as tensor cores want them, without a compiler
    dispatch_once_per_node: bool = False  # a token crosses the network once for all its experts on a node
    fused_accumulation: bool = False  # the weight-gradient product adds to the sum itself
    recompute_by_op: bool = False
    gradient_overlap: bool = False
    overlap: bool = True  # gradients leave during the backward pass
    overlap_gather: bool = True  # sharded weights are gathered during the next forward pass
    overlap_sends: bool = True  # a pipeline stage works on while it sends
    bucket_bytes: float = 25 * 2**20
    drives_node: bool = False  # with servers or plain copies, one process drives all of a node's GPUs
    placement: Placement = "split"
    measured_by_calibrate: bool = False  # it launches and updates as `simdist calibrate` does
    needs_full_pipeline: bool = False  # its schedules want a micro-batch for each stage
    abilities: frozenset[str] | None = None  # what it can run; None for everything


def framework_names() -> list[str]:
    """The choices of `software.framework`."""
    return list(read_table("frameworks")["values"])


@cache
def traits_of(framework: str, year: int = NEWEST_YEAR) -> Traits:
    """How the framework of this listed name behaved in `year`, and what it could run."""
    facts = read_table("frameworks")["facts"][framework]
    traits = dict(facts.get("traits", {}))
    for since, changes in sorted(facts.get("since", {}).items()):
        if int(since) <= year:
            traits |= changes
    if "abilities" in facts:
        traits["abilities"] = frozenset(name for name, since in facts["abilities"].items() if since <= year)
    return Traits(**traits)


def software_costs(scenario: Scenario, gpu: Gpu, traits: Traits, notes: Notes) -> dict[str, float]:
    """A filled scenario's constants of `frameworks` and `clocks`, or what calibration measured of them."""
    fitted = constants("frameworks", str(scenario.software.framework)) | constants("clocks", gpu.generation)
    measured = measurements_of(scenario.cluster)
    precision, optimizer = scenario.training.precision, scenario.training.optimizer
    assert precision and optimizer
    if not (measured.compute and measured.device):
        return fitted
    if threads := measured.device.threads:
        notes.assumed["cluster.gpu"] = f"{measured.device.name}, {counted(threads, 'thread')} a worker"
    tuning = gpu.tuning(precision)
    if tuning is None:
        notes.warn(f"{KEY} has no timings in {precision}, so those kernels are not calibrated.")
    elif tuning.sustained:
        fitted["sustained_speed"] = 1.0
    if faults := KernelFit.of(measured.compute, precision).faults:
        notes.warn(
            f"{KEY} is unreliable in {precision}: {', and '.join(faults)}. Compute times that come from it "
            "are rough; calibrate again on an idle machine, or give a baseline."
        )
    if traits.measured_by_calibrate:
        fitted["launch_s"] = measured.compute.launch_s or fitted["launch_s"]
        if seconds := measured.compute.optimizer_s_per_parameter.get(optimizer):
            stream_bytes_per_s = Device.of(gpu, precision).stream_bytes_per_s
            fitted["optimizer_traffic"] = seconds * stream_bytes_per_s / fused_update_bytes(optimizer)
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
