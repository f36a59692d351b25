"""`simdist calibrate`: measures one device, and makes a calibration of what it found."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from simdist.job.calibration import tuned_gpu
from simdist.models.kernels import Pointwise
from simdist.scenario.calibration import Calibration, Compute, Copy, KernelTiming, MeasuredDevice
from simdist.scenario.schema import Optimizer, Precision
from simdist_calibration.device import Cuda, Device, is_out_of_memory
from simdist_calibration.identity import describe, generation_of, now
from simdist_calibration.kernels import host
from simdist_calibration.kernels.cases import Case, cases_for, computing_in
from simdist_calibration.kernels.fit import Timed, datasheet_of, evidence, fit_constants, predicted_s
from simdist_calibration.kernels.shapes import ON_A_CPU, ON_A_GPU, Shapes
from simdist_calibration.timing import QUICK, THOROUGH, Effort, Progress, Timing, measure, rotating, rounded

HEATING_S = 4.0  # a GPU's power limit and temperature take seconds to bring its clock down

Task = tuple[str, Callable[[], None]]


class DeviceLostError(Exception):
    """After some CUDA errors, every later call fails too."""


def calibrate_device(device: Device, *, quick: bool = False, progress: Progress = iter) -> Calibration:
    """What the device cannot run is skipped. After an interruption, the result holds what was measured."""
    shapes = ON_A_CPU if device.is_cpu else ON_A_GPU
    survey = Survey(device, shapes.halved() if quick else shapes, QUICK if quick else THOROUGH)
    complete = False
    with suppress(KeyboardInterrupt, DeviceLostError):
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

    def __init__(self, device: Device, shapes: Shapes, effort: Effort) -> None:
        self.device, self.shapes, self.effort = device, shapes, effort
        self.timed: list[Timed] = []
        self.optimizers: dict[Optimizer, float] = {}
        self.copies: list[Copy] = []
        self.skipped: list[str] = []

    def tasks(self) -> list[Task]:
        cases, routes = list(cases_for(self.device, self.shapes)), host.copy_routes(self.device)
        heaters = _largest_products(cases) if self.effort == THOROUGH and not self.device.is_cpu else {}
        kernels: list[Task] = []
        for case in cases:
            if heater := heaters.pop(case.precision, None):
                kernels.append((f"heating in {case.precision}", partial(self._heat, heater)))
            kernels.append((f"{case.precision} {case.family}, {case.shape}", partial(self._time_case, case)))
        return [
            *kernels,
            *((f"optimizer {name}", partial(self._time_optimizer, name)) for name in host.OPTIMIZERS),
            *((f"copy from {a} to {b}", partial(self._time_copy, a, b)) for a, b in routes),
        ]

    def attempt(self, name: str, task: Callable[[], None]) -> None:
        try:
            self.device.release_memory()
            task()
        except (RuntimeError, MemoryError) as error:  # PyTorch says so too when it has no kernel for a shape
            cause = "out of memory" if is_out_of_memory(error) else str(error).partition("\n")[0]
            self.skipped.append(f"{name}: {cause}")
            try:
                self.device.synchronize()
            except RuntimeError:
                raise DeviceLostError from error

    def unfitted(self, measured: MeasuredDevice) -> Compute:
        return Compute(
            sustained=self.effort == THOROUGH,
            generation=generation_of(self.device),
            datasheet=datasheet_of(self.device, self.timed) if _needs_datasheet(measured) else None,
            launch_s=self._launch_s(),
            optimizer_s_per_parameter=self.optimizers,
            timings=tuple(_recorded(one, error=None) for one in self.timed),
        )

    def fitted(self, measured: MeasuredDevice, compute: Compute) -> Compute:
        """With the constants of each precision, and the error that they leave on each timing."""
        if _needs_datasheet(measured) and not compute.datasheet:
            return compute
        gpu, constants, errors = tuned_gpu(measured, compute), {}, dict[Timed, float]()
        for precision in self.device.precisions:
            if fitted := fit_constants(gpu, precision, self.timed):
                constants[precision], rows = fitted, evidence(gpu, precision, self.timed)
                for row, seconds in zip(rows, predicted_s(gpu, fitted, rows).tolist(), strict=True):
                    errors.setdefault(row, round(seconds / row.timing.median_s - 1, 3))
        timings = tuple(_recorded(one, errors.get(one)) for one in self.timed)
        return compute.model_copy(update={"constants": constants, "timings": timings})

    def _launch_s(self) -> float | None:
        for case, timing in self.timed:
            if case.family == "launches":
                launches = sum(one.launches if isinstance(one, Pointwise) else 1 for one in case.kernels)
                return rounded(timing.median_s / launches)
        return None

    def _heat(self, case: Case) -> None:
        self._measure(case, self.effort._replace(warm_up_s=HEATING_S))

    def _time_case(self, case: Case) -> None:
        self.timed.append(Timed(case, self._measure(case, self.effort)))

    def _measure(self, case: Case, effort: Effort) -> Timing:
        with computing_in(case.precision):
            works = rotating(partial(case.work, self.device), case.size_bytes, self.device)
            return measure(works, self.device, effort, hide_launches=case.family != "launches")

    def _time_optimizer(self, name: Optimizer) -> None:
        timing = host.time_optimizer(name, self.shapes.weight, self.device, self.effort)
        self.optimizers[name] = rounded(timing.median_s)

    def _time_copy(self, source: host.Place, target: host.Place) -> None:
        # A copy between GPUs is queued on its source, so the clock must be there too.
        sender = Cuda(source) if isinstance(source, int) else self.device
        try:
            self.copies.append(host.time_copy(source, target, self.shapes.stream_bytes, sender, self.effort))
        finally:
            self.device.select()


def _largest_products(cases: Iterable[Case]) -> dict[Precision, Case]:
    """Only a large product draws enough power to slow the clock."""
    products = sorted(
        (case for case in cases if case.family == "product"), key=lambda case: case.kernels[0].flops
    )
    return {case.precision: case for case in products}


def _needs_datasheet(device: MeasuredDevice) -> bool:
    return device.listed_as in (None, "cpu")


def _recorded(timed: Timed, error: float | None) -> KernelTiming:
    case, (seconds, spread) = timed
    return KernelTiming(
        kernel=case.family,
        precision=case.precision,
        shape=case.shape,
        seconds=rounded(seconds),
        spread=round(spread, 3),
        error=error,
    )
