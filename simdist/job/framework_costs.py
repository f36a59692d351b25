"""What the software costs beyond its kernels: the framework's constants, or what calibration measured."""

from simdist.cost.constants import constants
from simdist.cost.device import kernel_constants
from simdist.cost.memory import OPTIMIZER_STATES
from simdist.formatting import counted
from simdist.hardware.gpus import Gpu
from simdist.job.calibration import KernelFit, measurements_of
from simdist.job.notes import Notes
from simdist.scenario.calibration import KEY
from simdist.scenario.schema import Optimizer, Scenario

# A CPU's kernels are timed as training calls them, and there is no queue for a host to fill or wait on.
_ON_A_CPU = {
    "launch_s": 0.0,
    "step_overhead_s": 0.0,
    "kernel_speed": 1.0,
    "sustained_speed": 1.0,
    "pointwise_traffic": 1.0,
    "yearly_pointwise_growth": 0.0,
}


def software_costs(scenario: Scenario, gpu: Gpu, notes: Notes) -> dict[str, float]:
    """Takes a filled scenario."""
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
    if scenario.software.framework == "pytorch":  # others launch and update in their own ways
        fitted["launch_s"] = measured.compute.launch_s or fitted["launch_s"]
        if seconds := measured.compute.optimizer_s_per_parameter.get(optimizer):
            stream_bytes_per_s = (
                gpu.memory_bytes_per_s * kernel_constants(gpu, precision)["memory_efficiency"]
            )
            fitted["optimizer_traffic"] = seconds * stream_bytes_per_s / fused_update_bytes(optimizer)
    return fitted | _ON_A_CPU if gpu.is_cpu else fitted


def fused_update_bytes(optimizer: Optimizer) -> float:
    """Read the gradient, then read and write the weight and each state. LAMB passes twice, for its norms."""
    return (12.0 + 8 * OPTIMIZER_STATES[optimizer]) * (1.5 if optimizer == "lamb" else 1)
