"""`simdist calibrate capture`: times a capture's distinct operators on this device, one at a time."""

from functools import partial

import torch.distributed.fsdp  # noqa: F401 (it defines operators of its own)

from simdist.cost.kernels import KernelTimer
from simdist.hardware.gpus import typical_gpu
from simdist.models.capture_file import CapturedOperator, CaptureFile
from simdist.scenario.calibration import Calibration, OperatorTiming
from simdist_calibration.calls import StoredCall
from simdist_calibration.device import DeviceUnderTest, describe, generation_of, now
from simdist_calibration.kernels.cases import computing_in
from simdist_calibration.timing import (
    QUICK,
    THOROUGH,
    Effort,
    Progress,
    attempted,
    measure,
    rotating,
    rounded,
)

_LISTS_SHARE = 1 / 8  # of the memory, for one part of a call on lists of tensors; it may make as many again


def time_capture(
    file: CaptureFile, device: DeviceUnderTest, *, quick: bool = False, progress: Progress = iter
) -> Calibration:
    """Only one operator's tensors exist at a time. What cannot run here is skipped, and so stays modelled.

    Those that take most of the step come first: they heat the GPU, and an interruption loses the least.
    """
    effort, gpu = QUICK if quick else THOROUGH, typical_gpu(generation_of(device))
    timings: list[OperatorTiming] = []
    skipped: list[str] = []

    def modelled_s(run: tuple[CapturedOperator, int]) -> float:
        return run[1] * sum(map(KernelTimer.of(gpu, run[0].precision).seconds, run[0].kernels))

    def time(operator: CapturedOperator) -> None:
        timings.append(_timed(operator, device, effort if timings else effort.sustained()))

    operators = [one for one, _ in sorted(file.runs(), key=modelled_s, reverse=True) if one.kernels]
    tasks = [(_title(one), partial(time, one)) for one in operators]
    complete = attempted(progress(tasks), device, skipped)
    return Calibration(
        source="simdist calibrate capture" + " --quick" * quick,
        created=now(),
        complete=complete,
        device=describe(device),
        skipped=tuple(skipped),
        operators=tuple(timings),
    )


def _timed(operator: CapturedOperator, device: DeviceUnderTest, effort: Effort) -> OperatorTiming:
    seconds, spread = 0.0, 0.0
    for call in StoredCall.of(operator, device.torch_device).parts(_LISTS_SHARE * device.memory_bytes):
        if call.size_bytes > device.memory_bytes:  # on a CPU, the system would end the process
            raise MemoryError
        with computing_in(operator.precision):
            timing = measure(
                rotating(call.work, call.size_bytes + 1, device), device, effort, hide_launches=True
            )
        seconds, spread = seconds + timing.median_s, max(spread, timing.spread)
    return OperatorTiming(
        name=_title(operator), call=operator.digest, seconds=rounded(seconds), spread=round(spread, 3)
    )


def _title(operator: CapturedOperator) -> str:
    return " ".join([operator.name, *(f"{kind}{list(shape)}" for kind, shape in operator.operands[:3])])
