"""Fits the kernel model's constants to one device's timings, a precision at a time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simdist.cost.constants import constants, read_table
from simdist.cost.kernels import KernelTimer
from simdist.hardware.gpus import Gpu, Tuning
from simdist.models.kernels import Pointwise
from simdist.scenario.schema import Datasheet, Precision
from simdist_calibration.device import Device
from simdist_calibration.fitting.solver import Vector, fit
from simdist_calibration.kernels.cases import Case
from simdist_calibration.timing import Timing, rounded

FEWEST_TIMINGS = 4  # of a family; an interrupted run may have too few to fit
BEST_SHARE = 0.95  # of a peak that no datasheet gives, what the best kernel is taken to have reached

# A GPU's sweeps go at the streaming rate, and its host's time is not the kernels'. A CPU's are neither.
_FAMILIES = {
    "kernels": ("stream", "product", "convolution", "attention"),
    "cpu": ("sweep", "launches", "product", "convolution", "attention"),
}


class Timed(NamedTuple):
    case: Case
    timing: Timing


def datasheet_of(device: Device, timed: Sequence[Timed]) -> Datasheet | None:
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


def fit_constants(gpu: Gpu, precision: Precision, timed: Sequence[Timed]) -> dict[str, float] | None:
    """All of them, so that the file outlasts a change in simdist's own. None without enough to go on."""
    table, rows = _table(gpu), evidence(gpu, precision, timed)
    counts = Counter(case.family for case, _ in rows)
    if not any(case.family == "product" and case.precision == precision for case, _ in rows):
        return None
    measured_s = np.array([timing.median_s for _, timing in rows])

    def log_errors() -> Vector:
        ratios: Vector = predicted_s(gpu, constants(table, gpu.generation), rows) / measured_s
        return np.log(ratios)

    ranges = {name: spec["range"] for name, spec in read_table(table)["constants"].items()}
    weights = np.array([1 / max(counts[case.family], 2 * FEWEST_TIMINGS) for case, _ in rows])
    fitted = fit([(table, gpu.generation, name) for name in ranges], log_errors, weights)
    values = constants(table, gpu.generation) | {name: value for (*_, name), value in fitted.items()}
    return {name: rounded(float(np.clip(value, *ranges[name]))) for name, value in values.items()}


def evidence(gpu: Gpu, precision: Precision, timed: Sequence[Timed]) -> list[Timed]:
    """The timings of the kernels that training in this precision runs."""

    def is_run(case: Case) -> bool:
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


def predicted_s(gpu: Gpu, fitted: Mapping[str, float], rows: Sequence[Timed]) -> Vector:
    setups = {(case.precision, case.attention, case.channels_last) for case, _ in rows}
    tunings = tuple(Tuning(setup[0], tuple(fitted.items()), sustained=True) for setup in setups)
    timers = {setup: KernelTimer.of(replace(gpu, tunings=tunings), *setup) for setup in setups}
    return np.array(
        [
            sum(map(timers[case.precision, case.attention, case.channels_last].seconds, case.kernels))
            for case, _ in rows
        ]
    )


def _table(gpu: Gpu) -> str:
    return "cpu" if gpu.is_cpu else "kernels"
