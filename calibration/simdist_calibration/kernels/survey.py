"""`simdist calibrate`: measures one device, and makes a calibration of what it found."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    generation_of,
    now,
)
from simdist_calibration.fitting.solver import Vector, fit
from simdist_calibration.kernels.cases import (
    ON_A_CPU,
    ON_A_GPU,
    KernelCase,
    Shapes,
    cases_for,
    computing_in,
    lacking,
)
from simdist_calibration.kernels.host import time_operator
from simdist_calibration.nets.net import LEARNING_RATE, OPTIMIZERS
from simdist_calibration.timing import (
    QUICK,
    THOROUGH,
    Effort,
    Progress,
    Task,
    Timing,
    Work,
    attempted,
    measure,
    rotating,
    rounded,
)

FEWEST_TIMINGS = 4  # of a family; an interrupted run may have too few to fit
BEST_SHARE = 0.95  # of a peak that no datasheet gives, what the best kernel is taken to have reached

# A GPU's sweeps go at the streaming rate, and its host's time is not the kernels'. A CPU's are neither.
_FAMILIES = {
    "kernels": ("stream", "product", "grouped", "convolution", "attention", "dequantize"),
    "cpu": ("sweep", "launches", "product", "grouped", "convolution", "attention", "dequantize"),
}

Place = int | Literal["pinned", "pageable"]

WEIGHTS = 12


class TimedCase(NamedTuple):
    case: KernelCase
    timing: Timing


def calibrate_device(
    device: DeviceUnderTest,
    *,
    quick: bool = False,
    progress: Progress = iter,
    keep: Callable[[Calibration], None] = lambda _: None,
) -> Calibration:
    """Times the device's host, optimizers, copies and kernels, and fits the kernel constants to them.

    What the device cannot run is skipped. After an interruption, the result holds what was measured. A kernel
    or a copy may hang or crash the process instead, so `keep` is given the result so far from time to time.
    """
    shapes = ON_A_CPU if device.is_cpu else ON_A_GPU
    survey = Survey(device, shapes.halved() if quick else shapes, QUICK if quick else THOROUGH)
    source = "simdist calibrate" + " --quick" * quick
    tasks = survey.tasks(save=lambda: keep(survey.result(source, complete=False)))
    complete = attempted(progress(tasks), device, survey.skipped)
    try:
        return survey.result(source, complete=complete)
    except KeyboardInterrupt:
        return survey.result(source, complete=False, fit=False)


class Survey:
    """What there is to measure on a device, and what has been measured so far."""

    def __init__(self, device: DeviceUnderTest, shapes: Shapes, effort: Effort) -> None:
        self.device, self.shapes, self.effort = device, shapes, effort
        self.timed: list[TimedCase] = []
        self.sustained: dict[Precision, float] = {}
        self.optimizers: dict[Optimizer, float] = {}
        self.fused_optimizers: dict[Optimizer, float] = {}
        self.copies: list[Copy] = []
        self.operator_s: float | None = None
        self.context_bytes: int | None = None
        self.skipped = list(lacking())

    def tasks(self, save: Callable[[], None] = lambda: None) -> list[Task]:
        """Each measurement by name, in the order to make them. A task adds its result to the survey.

        `save` is a task too, wherever a family of kernels or the copies between GPUs are about to begin.
        """
        cases, own = list(cases_for(self.device, self.shapes)), self.device.torch_device.index
        largest = () if self.device.is_cpu else _largest_products(cases)
        routes: list[tuple[Place, Place]] = [
            ("pinned", own),
            (own, "pinned"),
            ("pageable", own),
            (own, "pageable"),
        ]
        tasks: list[Task] = [
            ("the host", self._time_host),
            *((f"optimizer {name}", partial(self._time_optimizer, name)) for name in OPTIMIZERS),
            ("optimizer adam, fused", self._time_fused_adam),
            *self._copy_tasks([("pageable", "pageable")] if self.device.is_cpu else routes),
        ]
        for _, family in itertools.groupby(cases, key=lambda case: (case.precision, case.family)):
            tasks.append(("saving a draft", save))
            tasks += [task for case in family for task in self._case_tasks(case, is_long=case in largest)]
        gpus = 0 if self.device.is_cpu else torch.cuda.device_count()
        peers = self._copy_tasks(itertools.permutations(range(gpus), 2))
        return [*tasks, ("saving a draft", save), *peers] if peers else tasks

    def result(self, source: str, *, complete: bool, fit: bool = True) -> Calibration:
        """What has been measured so far."""
        measured = describe(self.device).model_copy(update={"context_bytes": self.context_bytes})
        compute = self.unfitted(measured)
        compute = self.fitted(measured, compute) if fit else compute
        return Calibration(
            source=source,
            created=now(),
            complete=complete and bool(compute.constants),
            device=measured,
            skipped=tuple(self.skipped),
            compute=compute if self.timed else None,
            copies=tuple(self.copies),
        )

    def unfitted(self, measured: MeasuredDevice) -> MeasuredCompute:
        """What has been measured so far, without any fitted constants."""
        return MeasuredCompute(
            sustained=self.device.is_cpu and self.effort == THOROUGH,
            sustained_speed=self.sustained,
            generation=generation_of(self.device),
            datasheet=_datasheet_of(self.device, self.timed) if _needs_datasheet(measured) else None,
            launch_s=self._launch_s(),
            operator_s=self.operator_s,
            optimizer_s_per_parameter=self.optimizers,
            fused_optimizer_s_per_parameter=self.fused_optimizers,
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

    def _case_tasks(self, case: KernelCase, *, is_long: bool) -> list[Task]:
        brief = f"{case.precision} {case.family}, {case.shape}", partial(self._time_case, case)
        long = f"sustained clocks in {case.precision}", partial(self._time_sustained, case)
        return [brief, long] if is_long else [brief]

    def _time_host(self) -> None:
        """Also the context, as a training step leaves it: later kernels load libraries that no job would."""
        is_alone = not self.device.rivals()
        self.operator_s = rounded(time_operator(self.device, self.effort))
        self.device.release_memory()
        if is_alone:
            self.context_bytes = self.device.used_bytes()
        elif not self.device.is_cpu:
            self.skipped.append("the context's memory: another process holds some of the GPU's")

    def _time_sustained(self, case: KernelCase) -> None:
        if brief := dict(self.timed).get(case):
            long = self._measure(case, self.effort.sustained())
            self.sustained[case.precision] = rounded(brief.median_s / long.median_s)

    def _time_case(self, case: KernelCase) -> None:
        self.timed.append(TimedCase(case, self._measure(case, self.effort)))

    def _measure(self, case: KernelCase, effort: Effort) -> Timing:
        with computing_in(case.precision):
            works = rotating(partial(case.work, self.device), case.size_bytes, self.device)
            return measure(works, self.device, effort, hide_launches=case.family != "launches")

    def _time_optimizer(self, name: Optimizer) -> None:
        """In PyTorch's default implementation, which on a GPU is its for-each kernels."""
        weights = self._weights()
        self.optimizers[name] = self._s_per_parameter(OPTIMIZERS[name](weights).step, weights)

    def _time_fused_adam(self) -> None:
        """With the clipping that trainers do, which is a third of such a step."""
        weights = self._weights()
        optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE, fused=True)

        def step() -> None:
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()

        self.fused_optimizers["adam"] = self._s_per_parameter(step, weights)

    def _weights(self) -> list[torch.Tensor]:
        weight, random = self.shapes.weight, partial(torch.randn, device=self.device.torch_device)
        tensors = [random(size).requires_grad_() for size in (weight, weight[:1]) * WEIGHTS]
        for tensor in tensors:
            tensor.grad = torch.randn_like(tensor)
        return tensors

    def _s_per_parameter(self, step: Work, weights: list[torch.Tensor]) -> float:
        seconds, _ = measure(step, self.device, self.effort, hide_launches=True)
        return rounded(seconds / sum(tensor.numel() for tensor in weights))

    def _copy_tasks(self, routes: Iterable[tuple[Place, Place]]) -> list[Task]:
        return [(f"copy from {a} to {b}", partial(self._time_copy, a, b)) for a, b in routes]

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


def _buffer(place: Place, size_bytes: int) -> torch.Tensor:
    where = torch.device("cuda", place) if isinstance(place, int) else torch.device("cpu")
    return torch.empty(size_bytes, dtype=torch.uint8, device=where, pin_memory=place == "pinned").random_()


def _largest_products(cases: Iterable[KernelCase]) -> list[KernelCase]:
    """Only a large product draws enough power to slow the clock."""
    products = sorted(
        (case for case in cases if case.family == "product"), key=lambda case: case.kernels[0].flops
    )
    return list({case.precision: case for case in products}.values())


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
