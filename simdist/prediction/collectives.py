"""What nccl-tests should show on a cluster, and how well a calibration's curves are followed."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from statistics import median
from typing import Any

import numpy as np

from simdist.cost.collectives import Collectives, bus_factor
from simdist.cost.transports import make_transport
from simdist.engine.ops import MAIN, Transfer, Workload
from simdist.engine.simulation import simulate
from simdist.hardware.fabric import Fabric
from simdist.hardware.groups import Groups
from simdist.job.calibration import KernelFit
from simdist.job.cluster import fill_cluster
from simdist.job.notes import Notes
from simdist.job.wiring import cluster_spec, medium_of
from simdist.scenario.calibration import Calibration, MeasuredCurve
from simdist.scenario.loading import load_cluster
from simdist.scenario.schema import Cluster, Collective, TransportName
from simdist.scenario.values import MESSAGE_SIZE, read_value, settled
from simdist.units import parse_size

ClusterSource = Mapping[str, Any] | str | Cluster

STAND_IN = {"memory_gib": 80, "mem_bw_gbs": 3000, "fp32_tflops": 60}  # for a GPU that is not listed


@dataclass(frozen=True)
class CollectiveTiming:
    size_bytes: float
    seconds: float
    algorithm_bytes_per_s: float
    bus_bytes_per_s: float
    algorithm: str


def collective_time(
    cluster: ClusterSource, op: str, size_bytes: float | str, transport: str = "nccl"
) -> float:
    """Seconds for one collective over all the GPUs of `cluster`, sized as nccl-tests sizes it.

    The GPUs start together and the network is quiet: jitter, slow GPUs and variation play no part.
    """
    return collective_table(cluster, op, [size_bytes], transport)[0].seconds


def collective_table(
    cluster: ClusterSource, op: str, sizes: Iterable[float | str], transport: str = "nccl"
) -> list[CollectiveTiming]:
    """The collective over all the cluster's GPUs, at each size. Bad input raises `ScenarioError`."""
    notes = Notes()
    filled, gpu = fill_cluster(load_cluster(cluster), notes)
    operation = _read("op", lambda: read_value(op, Collective), notes)
    name = _read("transport", lambda: read_value(transport, TransportName), notes)
    sizes_bytes = [_read("size_bytes", partial(_bytes_in, size), notes) for size in sizes]
    if name == "copy" and filled.nodes > 1:
        notes.refuse("transport", "plain copies cannot leave a node")
    notes.stop_if_refused()
    collectives = Collectives(Fabric(cluster_spec(filled, gpu)), make_transport(name, medium_of(filled, gpu)))
    return [_time(collectives, operation, size_bytes) for size_bytes in sizes_bytes]


def _read(key: str, reader: Callable[[], Any], notes: Notes) -> Any:
    try:
        return reader()
    except ValueError as error:
        notes.refuse(key, str(error))
        return None


def _bytes_in(size: object) -> float:
    if isinstance(size, str):
        return parse_size(settled(MESSAGE_SIZE, size))
    if isinstance(size, bool) or not isinstance(size, Real) or not 0 <= float(size) < math.inf:
        raise ValueError(f"{size!r} is not a number of bytes")
    return float(size)


def _time(collectives: Collectives, op: Collective, size_bytes: float) -> CollectiveTiming:
    fabric, gpus = collectives.fabric, collectives.fabric.spec.gpus
    lowered = collectives.lower(op, Groups(gpus), size_bytes)
    program = {MAIN: [Transfer(op, op, message) for message in lowered.messages]}
    channels = list(dict.fromkeys(message.channel for message in lowered.messages))
    zeros = np.zeros(gpus)
    seconds = simulate(
        Workload([program], zeros.astype(int), np.ones((gpus, 1)), channels, fabric.capacities(), zeros)
    ).end
    rate = size_bytes / seconds if seconds else 0.0
    return CollectiveTiming(size_bytes, seconds, rate, rate * bus_factor(op, gpus), lowered.algorithm)


def curve_misfits(calibration: Calibration, path: str) -> dict[MeasuredCurve, float]:
    """The median error of `collective_time` on each curve, once `calibration` is saved at `path`."""
    gpu = (calibration.device and calibration.device.listed_as) or STAND_IN

    def misfit(curve: MeasuredCurve) -> float:
        cluster = {
            "gpu": gpu,
            "nodes": curve.nodes,
            "gpus_per_node": curve.ranks_per_node,
            "calibration": path,
        }
        timings = collective_table(cluster, curve.op, [p.size_bytes for p in curve.points], curve.transport)
        return median(abs(t.seconds / p.seconds - 1) for t, p in zip(timings, curve.points, strict=True))

    return {curve: misfit(curve) for curve in calibration.curves}


def calibration_warnings(calibration: Calibration) -> list[str]:
    """Warnings that a calibration was noisy, or that simdist follows it poorly."""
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
