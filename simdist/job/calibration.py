"""Merges the files of `cluster.calibration` into what is known of one machine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from simdist.cost.constants import read_table
from simdist.errors import Problem, ScenarioError
from simdist.hardware.gpus import Gpu, Tuning, find_gpu, gpu_names, has_modest_fp16, pcie_bytes_per_s
from simdist.job.notes import Notes
from simdist.scenario.calibration import (
    KEY,
    Calibration,
    Copy,
    FanIn,
    MeasuredCompute,
    MeasuredCurve,
    MeasuredDevice,
    OperatorTiming,
    faulty,
    read_calibration,
)
from simdist.scenario.schema import Cluster, Datasheet, Precision

_NVLINK_OVER_PCIE = 1.5  # GPUs that copy to each other this much faster than to their host have NVLink

NOISY_SPREAD = 0.1  # a timing that spreads more than this deserves a warning
_NOISY_SHARE = 0.2  # of the timings; a few are always disturbed
_POOR_FIT = 0.1
_QUARTILE = 0.6745  # of a normal distribution, in standard deviations


@dataclass(frozen=True)
class Measurements:
    """What a cluster's calibration files say, taken together."""

    device: MeasuredDevice | None = None
    compute: MeasuredCompute | None = None
    copies: tuple[Copy, ...] = ()
    curves: tuple[MeasuredCurve, ...] = ()
    fan_in: FanIn | None = None
    operators: tuple[OperatorTiming, ...] = ()

    @property
    def host_bytes_per_s(self) -> float | None:
        """Between a GPU and pinned memory, in the mean of the two directions."""
        rates = [copy.bytes_per_s for copy in self.copies if "pinned" in (copy.source, copy.target)]
        return sum(rates) / len(rates) if rates else None

    @property
    def peer_copies(self) -> list[Copy]:
        """Those between two GPUs."""
        return [copy for copy in self.copies if copy.gpus]

    def direct_copies(self, gpu: Gpu) -> list[Copy]:
        """Those between two GPUs that are too fast for PCIe, and so went over NVLink or xGMI."""
        most = pcie_bytes_per_s(gpu.pcie_gen)
        if gpu.name not in gpu_names() and (to_host := self.host_bytes_per_s):  # its PCIe is only a guess
            most = _NVLINK_OVER_PCIE * to_host
        return [copy for copy in self.peer_copies if copy.bytes_per_s > most]


@dataclass(frozen=True)
class KernelFit:
    """How well a calibration's kernel model fits its own timings, and how noisy those were."""

    errors: Sequence[float]  # without their signs
    spreads: Sequence[float]

    @classmethod
    def of(cls, compute: MeasuredCompute | None, precision: Precision | None) -> "KernelFit":
        """Of the timings in `precision`; empty if no constants were fitted in it."""
        is_fitted = compute and precision in compute.constants
        timings = (
            [one for one in compute.timings if one.precision == precision] if compute and is_fitted else []
        )
        errors = [abs(one.error) for one in timings if one.error is not None]
        return cls(errors, [one.spread for one in timings])

    @property
    def faults(self) -> list[str]:
        """Why the fit should not be trusted, as clauses for a warning."""
        faults = []
        if self.errors and median(self.errors) > _POOR_FIT:
            faults.append(
                f"its kernel model misses its own timings by {median(self.errors):.0%} at the median"
            )
        noisy = sum(spread > NOISY_SPREAD for spread in self.spreads)
        if noisy > _NOISY_SHARE * len(self.spreads):
            faults.append(f"{noisy} of {len(self.spreads)} timings vary by more than {NOISY_SPREAD:.0%}")
        return faults

    @property
    def least_spread(self) -> float:
        """Of compute time, as a log ratio. Small errors cancel over a step, but a faulty fit's may not."""
        if not self.faults:
            return 0.0
        misfit, noise = median(self.errors or [0.0]), median(self.spreads) / 2
        return math.hypot(math.log1p(misfit), math.log1p(noise)) / _QUARTILE


def measurements_of(cluster: Cluster, notes: Notes | None = None) -> Measurements:
    """The cluster's files, merged. Later ones win, and one of another device is left out with a warning."""
    notes = notes or Notes()
    files = {path: _checked(read_calibration(path), path) for path in cluster.calibration}
    device = _device_in_use(cluster.gpu, list(files.values()))
    compute, fan_in, copies, curves = None, None, dict[object, Copy](), dict[object, MeasuredCurve]()
    operators: tuple[OperatorTiming, ...] = ()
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
        fan_in, operators = file.fan_in or fan_in, operators + file.operators
        copies |= {(copy.source, copy.target): copy for copy in file.copies}
        curves |= {(c.transport, c.op, c.nodes, c.ranks_per_node): c for c in file.curves}
    if not compute and device and any(file.compute for file in files.values() if file.device == device):
        notes.warn(
            f"No kernel model was fitted on {device.name}, so compute is timed from generic figures and may "
            "be many times off. Run `simdist calibrate` to its end."
        )
    return Measurements(device, compute, tuple(copies.values()), tuple(curves.values()), fan_in, operators)


def calibrated_gpu(cluster: Cluster, measured: Measurements) -> Gpu:
    """The cluster's GPU, with the kernel constants, the links and the memory that were found on it."""
    device, compute = measured.device, measured.compute
    if device and compute:
        gpu = tuned_gpu(device, compute)
    elif known := cluster.gpu or (device and device.listed_as):
        gpu = find_gpu(known)
    else:
        cause = "missing; name a GPU, or a machine as cluster.preset"
        unhelpful = f". No file of {KEY} has the kernel timings that could stand for one"
        raise ScenarioError(Problem("cluster.gpu", cause + unhelpful * bool(cluster.calibration)))
    if device and device.memory_bytes and not isinstance(cluster.gpu, Datasheet):
        gpu = replace(gpu, memory_bytes=device.memory_bytes, context_bytes=device.context_bytes)
    return _with_links(gpu, measured) if measured.copies else gpu


def tuned_gpu(device: MeasuredDevice, compute: MeasuredCompute) -> Gpu:
    """The measured device, listed or by its datasheet, with the constants that were fitted on it."""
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


def is_same_device(one: MeasuredDevice, other: MeasuredDevice) -> bool:
    """Whether both are the same listed GPU or, for CPUs and unlisted GPUs, have the same name."""
    is_listed_model = one.listed_as not in (None, "cpu")
    return one.listed_as == other.listed_as and (is_listed_model or one.name == other.name)


def _with_links(gpu: Gpu, measured: Measurements) -> Gpu:
    """Its copies say whether a card has bridges, and how a GPU that is not listed is wired."""
    direct, is_listed = measured.direct_copies(gpu), gpu.name in gpu_names()
    if not direct or (is_listed and not gpu.usual_interconnect.startswith("pcie")):
        return gpu
    is_bridged = is_listed or len(direct) < len(measured.peer_copies)
    return replace(
        gpu,
        usual_interconnect="nvlink-bridge" if is_bridged else gpu.features.links,
        nvlink_bytes_per_s=gpu.nvlink_bytes_per_s or max(copy.bytes_per_s for copy in direct),
    )


def _device_in_use(gpu: str | Datasheet | None, files: list[Calibration]) -> MeasuredDevice | None:
    """Of the files that could be of the cluster's GPU, the last one's; by preference, one with kernels."""

    def could_be(file: Calibration) -> bool:
        if isinstance(gpu, Datasheet):  # kernel timings come with a datasheet of their own
            return bool(file.device and not file.device.listed_as and not file.compute)
        return bool(file.device and gpu in (None, file.device.listed_as))

    ranked = sorted(filter(could_be, files), key=lambda file: bool(file.compute and file.compute.constants))
    return ranked[-1].device if ranked else None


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
