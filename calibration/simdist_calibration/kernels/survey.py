"""`simdist calibrate`: measures one device, and makes a calibration of what it found."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch

from simdist.cost.constants import constants, read_table
from simdist.cost.kernels import KernelTimer
from simdist.hardware.gpus import Gpu, Tuning
from simdist.job.calibration import tuned_gpu
from simdist.models.kernels import Pointwise
from simdist.scenario.calibration import Calibration, Copy, KernelTiming, MeasuredCompute, MeasuredDevice
from simdist.scenario.schema import Datasheet, Optimizer, Precision
from simdist_calibration.device import (
    Cuda,
    DeviceUnderTest,
    describe,
    first_line,
    generation_of,
    is_out_of_memory,
    now,
)
from simdist_calibration.fitting.solver import Vector, fit
from simdist_calibration.kernels.cases import ON_A_CPU, ON_A_GPU, KernelCase, Shapes, cases_for, computing_in
from simdist_calibration.nets.net import OPTIMIZERS
from simdist_calibration.timing import QUICK, THOROUGH, Effort, Progress, Timing, measure, rotating, rounded

FEWEST_TIMINGS = 4  # of a family; an interrupted run may have too few to fit
BEST_SHARE = 0.95  # of a peak that no datasheet gives, what the best kernel is taken to have reached

# A GPU's sweeps go at the streaming rate, and its host's time is not the kernels'. A CPU's are neither.
_FAMILIES = {
    "kernels": ("stream", "product", "convolution", "attention"),
    "cpu": ("sweep", "launches", "product", "convolution", "attention"),
}

Place = int | Literal["pinned", "pageable"]

WEIGHTS = 12
HEATING_S = 4.0  # a GPU's power limit and temperature take seconds to bring its clock down

Task = tuple[str, Callable[[], None]]


class TimedCase(NamedTuple):
    case: KernelCase
    timing: Timing


class _DeviceLostError(Exception):
    """After some CUDA errors, every later call fails too."""


def calibrate_device(
    device: DeviceUnderTest, *, quick: bool = False, progress: Progress = iter
) -> Calibration:
    """Times the device's kernels, optimizers and copies, and fits the kernel constants to them.

    What the device cannot run is skipped. After an interruption, the result holds what was measured.
    """
    shapes = ON_A_CPU if device.is_cpu else ON_A_GPU
    survey = Survey(device, shapes.halved() if quick else shapes, QUICK if quick else THOROUGH)
    complete = False
    with suppress(KeyboardInterrupt, _DeviceLostError):
        for name, task in progress(survey.tasks()):
            survey.attempt(name, task)
        complete = True
    measured = describe(device)
    compute = survey.unfitted(measured)
    try:
        compute = survey.fitted(measured, compute)
    except KeyboardInterrupt:
        complete = False
    return Calibration(
        source="simdist calibrate" + " --quick" * quick,
        created=now(),
        complete=complete and bool(compute.constants),
        device=measured,
        skipped=tuple(survey.skipped),
        compute=compute if survey.timed else None,
        copies=tuple(survey.copies),
    )


class Survey:
    """What there is to measure on a device, and what has been measured so far."""

    def __init__(self, device: DeviceUnderTest, shapes: Shapes, effort: Effort) -> None:
        self.device, self.shapes, self.effort = device, shapes, effort
        self.timed: list[TimedCase] = []
        self.optimizers: dict[Optimizer, float] = {}
        self.copies: list[Copy] = []
        self.skipped: list[str] = []

    def tasks(self) -> list[Task]:
        """Each measurement by name, in the order to make them. A task adds its result to the survey."""
        cases, routes = list(cases_for(self.device, self.shapes)), _copy_routes(self.device)
        heaters = _largest_products(cases) if self.effort == THOROUGH and not self.device.is_cpu else {}
        kernels: list[Task] = []
        for case in cases:
            if heater := heaters.pop(case.precision, None):
                kernels.append((f"heating in {case.precision}", partial(self._heat, heater)))
            kernels.append((f"{case.precision} {case.family}, {case.shape}", partial(self._time_case, case)))
        return [
            *kernels,
            *((f"optimizer {name}", partial(self._time_optimizer, name)) for name in OPTIMIZERS),
            *((f"copy from {a} to {b}", partial(self._time_copy, a, b)) for a, b in routes),
        ]

    def attempt(self, name: str, task: Callable[[], None]) -> None:
        """Runs a task, noting a failure in `skipped`. It raises only if the device no longer answers."""
        try:
            self.device.release_memory()
            task()
        except (RuntimeError, MemoryError) as error:  # PyTorch says so too when it has no kernel for a shape
            cause = "out of memory" if is_out_of_memory(error) else first_line(error)
            self.skipped.append(f"{name}: {cause}")
            try:
                self.device.synchronize()
            except RuntimeError:
                raise _DeviceLostError from error

    def unfitted(self, measured: MeasuredDevice) -> MeasuredCompute:
        """What has been measured so far, without any fitted constants."""
        return MeasuredCompute(
            sustained=self.effort == THOROUGH,
            generation=generation_of(self.device),
            datasheet=_datasheet_of(self.device, self.timed) if _needs_datasheet(measured) else None,
            launch_s=self._launch_s(),
            optimizer_s_per_parameter=self.optimizers,
            timings=tuple(_recorded(one, error=None) for one in self.timed),
        )

    def fitted(self, measured: MeasuredDevice, compute: MeasuredCompute) -> MeasuredCompute:
        """`compute` with the constants of each precision, and the error that they leave on each timing."""
        if _needs_datasheet(measured) and not compute.datasheet:
            return compute
        gpu, constants, errors = tuned_gpu(measured, compute), {}, dict[TimedCase, float]()
        for precision in self.device.precisions:
            if fitted := _fit_constants(gpu, precision, self.timed):
                constants[precision], rows = fitted, _evidence(gpu, precision, self.timed)
                for row, seconds in zip(rows, _predicted_s(gpu, fitted, rows).tolist(), strict=True):
                    errors.setdefault(row, round(seconds / row.timing.median_s - 1, 3))
        timings = tuple(_recorded(one, errors.get(one)) for one in self.timed)
        return compute.model_copy(update={"constants": constants, "timings": timings})

    def _launch_s(self) -> float | None:
        for case, timing in self.timed:
            if case.family == "launches":
                launches = sum(one.launches if isinstance(one, Pointwise) else 1 for one in case.kernels)
                return rounded(timing.median_s / launches)
        return None

    def _heat(self, case: KernelCase) -> None:
        self._measure(case, self.effort._replace(warm_up_s=HEATING_S))

    def _time_case(self, case: KernelCase) -> None:
        self.timed.append(TimedCase(case, self._measure(case, self.effort)))

    def _measure(self, case: KernelCase, effort: Effort) -> Timing:
        with computing_in(case.precision):
            works = rotating(partial(case.work, self.device), case.size_bytes, self.device)
            return measure(works, self.device, effort, hide_launches=case.family != "launches")

    def _time_optimizer(self, name: Optimizer) -> None:
        """For each parameter, in PyTorch's default implementation."""
        weight, random = self.shapes.weight, partial(torch.randn, device=self.device.torch_device)
        tensors = [random(size).requires_grad_() for size in (weight, weight[:1]) * WEIGHTS]
        for tensor in tensors:
            tensor.grad = torch.randn_like(tensor)
        seconds, _ = measure(OPTIMIZERS[name](tensors).step, self.device, self.effort)
        self.optimizers[name] = rounded(seconds / sum(tensor.numel() for tensor in tensors))

    def _time_copy(self, source: Place, target: Place) -> None:
        # A copy between GPUs is queued on its source, so the clock must be there too.
        sender, size_bytes = (
            Cuda(source) if isinstance(source, int) else self.device,
            self.shapes.stream_bytes,
        )
        try:
            work = partial(_buffer(target, size_bytes).copy_, _buffer(source, size_bytes), non_blocking=True)
            seconds, spread = measure(work, sender, self.effort)
        finally:
            self.device.select()
        p2p = None
        if isinstance(source, int) and isinstance(target, int):
            p2p = torch.cuda.can_device_access_peer(source, target)
        rate = rounded(size_bytes / seconds)
        self.copies.append(
            Copy(source=source, target=target, bytes_per_s=rate, spread=round(spread, 3), p2p=p2p)
        )


def _datasheet_of(device: DeviceUnderTest, timed: Sequence[TimedCase]) -> Datasheet | None:
    """From the best rates that were seen. None until both memory and fp32 products have been timed."""

    def tflops(*precisions: Precision) -> float | None:
        products = (one for one in timed if one.case.family == "product" and one.case.precision in precisions)
        best = max((case.kernels[0].flops / timing.median_s for case, timing in products), default=None)
        return best and rounded(best / BEST_SHARE / 1e12)

    streams = [one for one in timed if one.case.family == "stream"]
    if not streams or not (fp32_tflops := tflops("fp32")):
        return None
    case, timing = max(streams, key=lambda one: one.case.size_bytes)
    return Datasheet(
        name=device.name,
        memory_gib=rounded(device.memory_bytes / 2**30),
        mem_bw_gbs=rounded(case.size_bytes / timing.median_s / BEST_SHARE / 1e9),
        fp32_tflops=fp32_tflops,
        tf32_tflops=tflops("tf32"),
        fp16_tflops=tflops("fp16", "bf16"),
        fp8_tflops=tflops("fp8"),
        sms=device.processors,
    )


def _fit_constants(gpu: Gpu, precision: Precision, timed: Sequence[TimedCase]) -> dict[str, float] | None:
    """All of them, so that the file outlasts a change in simdist's own. None without enough to go on."""
    table, rows = _table(gpu), _evidence(gpu, precision, timed)
    counts = Counter(case.family for case, _ in rows)
    if not any(case.family == "product" and case.precision == precision for case, _ in rows):
        return None
    measured_s = np.array([timing.median_s for _, timing in rows])

    def log_errors() -> Vector:
        ratios: Vector = _predicted_s(gpu, constants(table, gpu.generation), rows) / measured_s
        return np.log(ratios)

    ranges = {name: spec["range"] for name, spec in read_table(table)["constants"].items()}
    weights = np.array([1 / max(counts[case.family], 2 * FEWEST_TIMINGS) for case, _ in rows])
    fitted = fit([(table, gpu.generation, name) for name in ranges], log_errors, weights)
    values = constants(table, gpu.generation) | {name: value for (*_, name), value in fitted.items()}
    return {name: rounded(float(np.clip(value, *ranges[name]))) for name, value in values.items()}


def _evidence(gpu: Gpu, precision: Precision, timed: Sequence[TimedCase]) -> list[TimedCase]:
    """The timings of the kernels that training in this precision runs."""

    def is_run(case: KernelCase) -> bool:
        if case.family not in _FAMILIES[_table(gpu)]:
            return False
        # Under fp8, batched products, convolutions and attention stay in bf16.
        stays_wide = precision == "fp8" and case.precision == "bf16"
        return case.precision == precision or stays_wide or isinstance(case.kernels[0], Pointwise)

    rows = [one for one in timed if is_run(one.case)]
    counts = Counter((case.family, case.precision) for case, _ in rows)
    return [
        one
        for one in rows
        if one.case.family == "launches" or counts[one.case.family, one.case.precision] >= FEWEST_TIMINGS
    ]


def _predicted_s(gpu: Gpu, fitted: Mapping[str, float], rows: Sequence[TimedCase]) -> Vector:
    setups = {case.setup for case, _ in rows}
    tunings = tuple(Tuning(setup[0], tuple(fitted.items()), sustained=True) for setup in setups)
    timers = {setup: KernelTimer.of(replace(gpu, tunings=tunings), *setup) for setup in setups}
    return np.array([sum(map(timers[case.setup].seconds, case.kernels)) for case, _ in rows])


def _table(gpu: Gpu) -> str:
    return "cpu" if gpu.is_cpu else "kernels"


def _copy_routes(device: DeviceUnderTest) -> list[tuple[Place, Place]]:
    if device.is_cpu:
        return [("pageable", "pageable")]
    own = device.torch_device.index
    host: tuple[Place, ...] = "pinned", "pageable"
    with_host = [route for memory in host for route in ((memory, own), (own, memory))]
    return [*with_host, *itertools.permutations(range(torch.cuda.device_count()), 2)]


def _buffer(place: Place, size_bytes: int) -> torch.Tensor:
    where = torch.device("cuda", place) if isinstance(place, int) else torch.device("cpu")
    return torch.empty(size_bytes, dtype=torch.uint8, device=where, pin_memory=place == "pinned").random_()


def _largest_products(cases: Iterable[KernelCase]) -> dict[Precision, KernelCase]:
    """Only a large product draws enough power to slow the clock."""
    products = sorted(
        (case for case in cases if case.family == "product"), key=lambda case: case.kernels[0].flops
    )
    return {case.precision: case for case in products}


def _needs_datasheet(device: MeasuredDevice) -> bool:
    return device.listed_as in (None, "cpu")


def _recorded(timed: TimedCase, error: float | None) -> KernelTiming:
    case, (seconds, spread) = timed
    return KernelTiming(
        kernel=case.family,
        precision=case.precision,
        shape=case.shape,
        seconds=rounded(seconds),
        spread=round(spread, 3),
        error=error,
    )
