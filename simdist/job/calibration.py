"""Merges the files of `cluster.calibration` into what is known of one machine."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from simdist.cost.constants import read_table
from simdist.hardware.gpus import Gpu, Tuning, find_gpu, gpu_names, has_modest_fp16
from simdist.job.notes import Notes
from simdist.scenario.calibration import Calibration, Compute, Copy, Curve, FanIn, MeasuredDevice
from simdist.scenario.calibration_file import KEY, faulty, read_calibration
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.schema import Cluster, Datasheet

NVLINK_OVER_PCIE = 1.5  # GPUs that copy to each other this much faster than to their host have NVLink


@dataclass(frozen=True)
class Measurements:
    device: MeasuredDevice | None = None
    compute: Compute | None = None
    copies: tuple[Copy, ...] = ()
    curves: tuple[Curve, ...] = ()
    fan_in: FanIn | None = None

    @property
    def host_bytes_per_s(self) -> float | None:
        """Between a GPU and pinned memory, in the mean of the two directions."""
        rates = [copy.bytes_per_s for copy in self.copies if "pinned" in (copy.source, copy.target)]
        return sum(rates) / len(rates) if rates else None

    @property
    def best_peers(self) -> Copy | None:
        """The copy between the GPUs that are joined best."""
        peers = (c for c in self.copies if isinstance(c.source, int) and isinstance(c.target, int))
        return max(peers, key=lambda copy: copy.bytes_per_s, default=None)


def measurements_of(cluster: Cluster, notes: Notes | None = None) -> Measurements:
    """Later files win. A file of another device than the cluster's is left out, with a warning."""
    notes = notes or Notes()
    files = {path: _checked(read_calibration(path), path) for path in cluster.calibration}
    device = _device_in_use(cluster.gpu, list(files.values()))
    compute, fan_in, copies, curves = None, None, dict[object, Copy](), dict[object, Curve]()
    for path in cluster.calibration:
        file, name = files[path], Path(path).name
        if file.device and not (device and is_same_device(file.device, device)):
            notes.warn(
                f"{name} was measured on {file.device.name}, not on this cluster's device, so it is left out."
            )
            continue
        if not file.complete:
            notes.warn(f"{name} is from an interrupted run; what it lacks is assumed.")
        compute = file.compute if file.compute and file.compute.constants else compute
        fan_in = file.fan_in or fan_in
        copies |= {(copy.source, copy.target): copy for copy in file.copies}
        curves |= {(c.transport, c.op, c.nodes, c.ranks_per_node): c for c in file.curves}
    if not compute and device and any(file.compute for file in files.values() if file.device == device):
        notes.warn(
            f"No kernel model was fitted on {device.name}, so compute is timed from generic figures and may "
            "be many times off. Run `simdist calibrate` to its end."
        )
    return Measurements(device, compute, tuple(copies.values()), tuple(curves.values()), fan_in)


def calibrated_gpu(cluster: Cluster, measured: Measurements) -> Gpu:
    """The cluster's GPU, with the kernel model's constants as they were fitted on it."""
    device, compute = measured.device, measured.compute
    if device and compute:
        return _with_links(tuned_gpu(device, compute), measured)
    if known := cluster.gpu or (device and device.listed_as):
        return find_gpu(known)
    cause = "missing; name a GPU, or a machine as cluster.preset"
    unhelpful = f". No file of {KEY} has the kernel timings that could stand for one"
    raise ScenarioError(Problem("cluster.gpu", cause + unhelpful * bool(cluster.calibration)))


def tuned_gpu(device: MeasuredDevice, compute: Compute) -> Gpu:
    sheet = compute.datasheet
    if sheet and not device.listed_as:
        sheet = sheet.model_copy(update={"generation": compute.generation})
    gpu = find_gpu(device.listed_as or sheet or device.name)
    if sheet:
        figures = find_gpu(sheet) if gpu.is_cpu else gpu
        gpu = replace(
            gpu,
            generation=compute.generation,
            memory_bytes=figures.memory_bytes,
            memory_bytes_per_s=figures.memory_bytes_per_s,
            fp32_flops=figures.fp32_flops,
            modest_fp16=has_modest_fp16(gpu.fp16_flops, figures.fp32_flops),  # as the constants were fitted
            sms=figures.sms,
        )
    fitted = compute.constants.items()
    return replace(gpu, tunings=tuple(Tuning(p, tuple(row.items()), compute.sustained) for p, row in fitted))


def _with_links(gpu: Gpu, measured: Measurements) -> Gpu:
    """Nothing but its copies says how a GPU that is not listed is wired."""
    peers, to_host = measured.best_peers, measured.host_bytes_per_s or math.inf
    if gpu.name in gpu_names() or not peers or peers.bytes_per_s < NVLINK_OVER_PCIE * to_host:
        return gpu
    return replace(gpu, usual_interconnect="nvswitch", nvlink_bytes_per_s=peers.bytes_per_s)


def _device_in_use(gpu: str | Datasheet | None, files: list[Calibration]) -> MeasuredDevice | None:
    """Of the files that could be of the cluster's GPU, the last one's; by preference, one with kernels."""

    def could_be(file: Calibration) -> bool:
        if isinstance(gpu, Datasheet):  # kernel timings come with a datasheet of their own
            return bool(file.device and not file.device.listed_as and not file.compute)
        return bool(file.device and gpu in (None, file.device.listed_as))

    ranked = sorted(filter(could_be, files), key=lambda file: bool(file.compute and file.compute.constants))
    return ranked[-1].device if ranked else None


def is_same_device(one: MeasuredDevice, other: MeasuredDevice) -> bool:
    is_listed_model = one.listed_as not in (None, "cpu")
    return one.listed_as == other.listed_as and (is_listed_model or one.name == other.name)


def _checked(file: Calibration, path: str) -> Calibration:
    """What the file's schema cannot know: the names of GPUs, and the constants' ranges."""
    if file.device and file.device.listed_as not in (None, *gpu_names()):
        raise faulty(path, f"device.listed_as: {file.device.listed_as!r} is not in `simdist list gpus`")
    if not (file.compute and file.device):
        return file
    if file.compute.generation not in read_table("kernels")["values"]:
        raise faulty(path, f"compute.generation: {file.compute.generation!r} is not known")
    if file.compute.constants and not (file.device.listed_as or file.compute.datasheet):
        raise faulty(path, "compute.datasheet: missing; a device that is not listed needs one")
    known = read_table("cpu" if file.is_of_cpu else "kernels")["constants"]
    for precision, row in file.compute.constants.items():
        for name, value in row.items():
            key = f"compute.constants.{precision}.{name}"
            if name not in known:
                raise faulty(path, f"{key}: this simdist has no such constant; calibrate again")
            low, high = known[name]["range"]
            if not low <= value <= high:
                raise faulty(path, f"{key}: must be from {low:g} to {high:g}, not {value:g}")
    return file
