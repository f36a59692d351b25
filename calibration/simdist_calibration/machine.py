"""`simdist.calibrate`: what `simdist calibrate` does, from Python. PyTorch is loaded only by the call."""

import os
from dataclasses import dataclass
from pathlib import Path

from rich.console import RenderableType

from simdist.analysis.calibration import doubts
from simdist.analysis.shown import Shown
from simdist.scenario.calibration import Calibration
from simdist.scenario.calibration_file import write_calibration
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.extras import require
from simdist.scenario.writing import check_output, unused
from simdist.views.calibration import calibration_view
from simdist.views.results import view_of
from simdist.views.terminal import text

_NO_GPU = "PyTorch finds no CUDA GPU, so this measured the CPU. It says nothing about any GPU."
_INCOMPLETE = "The measurement was cut short; the file holds what was done."


@dataclass(frozen=True, repr=False)
class Calibrated(Shown):
    """What `calibrate` found. `path` is for `cluster.calibration`."""

    path: Path
    calibration: Calibration
    warnings: tuple[str, ...]


def calibrate(
    out: str | os.PathLike[str] = "calibration.json", *, device: str | None = None, quick: bool = False
) -> Calibrated:
    """Times the kernels of `device` (`cuda`, `cuda:N` or `cpu`): by default the GPU, or without one the CPU.

    No file is ever replaced: if `out` exists, it writes `calibration-2.json`, and so on.
    """
    require("torch")
    import torch

    from simdist_calibration.device import open_device
    from simdist_calibration.kernels.survey import calibrate_device

    falls_back = device is None and not torch.cuda.is_available()
    opened = open_device("cpu" if falls_back else device or "cuda")
    wanted = Path(out).expanduser().absolute()  # so that it still holds after a change of folder
    check_output(unused(wanted), replace=False)
    rivals = opened.rivals()
    calibration = calibrate_device(opened, quick=quick)
    if not calibration.compute:
        raise ScenarioError(Problem("", "; ".join(["nothing was measured", *calibration.skipped[:1]])))
    path = unused(wanted)
    write_calibration(calibration, path)
    warnings = [_NO_GPU * falls_back, _INCOMPLETE * (not calibration.complete), rivals, *doubts(calibration)]
    return Calibrated(path, calibration, tuple(filter(None, warnings)))


@view_of.register
def _view(found: Calibrated) -> list[RenderableType | None]:
    others = [warning for warning in found.warnings if warning != _NO_GPU]
    return [
        text(_NO_GPU, "bold red") if _NO_GPU in found.warnings else None,
        *calibration_view(found.calibration, {}, others),
        text(f"Wrote {found.path.name}."),
    ]
