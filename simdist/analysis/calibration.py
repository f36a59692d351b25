"""How far can a calibration be trusted?"""

from statistics import median

from simdist.analysis.collectives import collective_table
from simdist.job.kernel_fit import KernelFit
from simdist.scenario.calibration import Calibration, Curve

STAND_IN = {"memory_gib": 80, "mem_bw_gbs": 3000, "fp32_tflops": 60}  # for a GPU that is not listed


def curve_misfits(calibration: Calibration, path: str) -> dict[Curve, float]:
    """The median error of `collective_time` on each curve, once `calibration` is saved at `path`."""
    gpu = (calibration.device and calibration.device.listed_as) or STAND_IN

    def misfit(curve: Curve) -> float:
        cluster = {
            "gpu": gpu,
            "nodes": curve.nodes,
            "gpus_per_node": curve.ranks_per_node,
            "calibration": path,
        }
        timings = collective_table(cluster, curve.op, [p.size_bytes for p in curve.points], curve.transport)
        return median(abs(t.seconds / p.seconds - 1) for t, p in zip(timings, curve.points, strict=True))

    return {curve: misfit(curve) for curve in calibration.curves}


def doubts(calibration: Calibration) -> list[str]:
    timings = calibration.compute.timings if calibration.compute else ()
    points = [point for curve in calibration.curves for point in curve.points]
    spreads = [one.spread for part in (timings, calibration.copies, points) for one in part]
    errors = [abs(timing.error) for timing in timings if timing.error is not None]
    if not (faults := KernelFit(errors, spreads).faults):
        return []
    return [
        f"This calibration is doubtful: {', and '.join(faults)}. "
        "If something else was using the machine, calibrate again when it is idle."
    ]
