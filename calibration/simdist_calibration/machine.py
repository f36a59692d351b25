"""`simdist.calibrate`: what `simdist calibrate` does, from Python. PyTorch is loaded only by the call."""

import os
from dataclasses import dataclass
from pathlib import Path

from rich.console import RenderableType

from simdist.errors import Problem, ScenarioError, require
from simdist.files.writing import check_output, place_for_measurement
from simdist.prediction.collectives import calibration_warnings
from simdist.prediction.display import Displayed
from simdist.scenario.calibration import Calibration, write_calibration
from simdist.views.calibration import calibration_view
from simdist.views.results import view_of
from simdist.views.terminal import text

_INCOMPLETE = "The measurement was cut short; the file holds what was done."


@dataclass(frozen=True, repr=False)
class Calibrated(Displayed):
    """What `calibrate` found. `path` is for `cluster.calibration`."""

    path: Path
    calibration: Calibration
    warnings: tuple[str, ...]


def calibrate(
    out: str | os.PathLike[str] = "calibration.json",
    *,
    device: str = "cuda",
    quick: bool = False,
    force: bool = False,
) -> Calibrated:
    """Times the kernels of `device`: `cuda`, `cuda:N` or `cpu`.

    Only `force` replaces `out`, and a measurement that was cut short goes beside it even then.
    """
    require("torch")
    from simdist_calibration.device import open_device
    from simdist_calibration.kernels.survey import calibrate_device

    opened = open_device(device)
    wanted = Path(out).expanduser().absolute()  # so that it still holds after a change of folder
    check_output(wanted, replace=force, inputs=())
    rivals = opened.rivals()
    calibration = calibrate_device(opened, quick=quick)
    if not calibration.compute:
        raise ScenarioError(Problem("", "; ".join(["nothing was measured", *calibration.skipped[:1]])))
    path = place_for_measurement(wanted, force=force, complete=calibration.complete)
    write_calibration(calibration, path)
    warnings = [_INCOMPLETE * (not calibration.complete), rivals, *calibration_warnings(calibration)]
    return Calibrated(path, calibration, tuple(filter(None, warnings)))


@view_of.register
def _view(result: Calibrated) -> list[RenderableType | None]:
    return [*calibration_view(result.calibration, {}, result.warnings), text(f"Wrote {result.path.name}.")]
