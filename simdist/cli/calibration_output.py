"""How a calibration gets to its file and to the terminal, without harm to an earlier file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from simdist.analysis.calibration import curve_misfits, doubts
from simdist.cli.failure import remark
from simdist.scenario.calibration import Calibration
from simdist.scenario.calibration_file import write_calibration
from simdist.scenario.writing import place_for_measurement, unused, write_whole
from simdist.views.calibration import calibration_view
from simdist.views.terminal import show

INCOMPLETE = 130  # as a shell reports Ctrl-C


@contextmanager
def drafts(path: Path) -> Iterator[Callable[[Calibration], None]]:
    """Saves work in progress beside `path`. It is left there only if the block does not end normally."""
    draft = unused(path.with_stem(f"{path.stem}-draft"))
    yield lambda calibration: write_calibration(calibration, draft)
    draft.unlink(missing_ok=True)


def deliver(calibration: Calibration, path: Path, force: bool, warnings: Sequence[str] = ()) -> None:
    """An incomplete calibration never replaces a file, and ends the command with `INCOMPLETE`."""
    if not (calibration.compute or calibration.curves):
        remark("; ".join(["Nothing was measured, so nothing was written", *calibration.skipped[:1]]))
        raise typer.Exit(INCOMPLETE)
    path = place_for_measurement(path, force=force, complete=calibration.complete)
    write_calibration(calibration, path)
    misfits = curve_misfits(calibration, str(path))
    show(*calibration_view(calibration, misfits, [*warnings, *doubts(calibration)]))
    _announce(path, "cluster.calibration", complete=calibration.complete)


def deliver_profile(table: str, path: Path, force: bool, *, complete: bool) -> None:
    """As `deliver`, for the text of a profile."""
    if not table:
        remark("Nothing was measured, so nothing was written")
        raise typer.Exit(INCOMPLETE)
    path = place_for_measurement(path, force=force, complete=complete)
    write_whole(table, path)
    _announce(path, "model.profile", complete=complete)


def _announce(path: Path, key: str, *, complete: bool) -> None:
    if not complete:
        remark(f"Interrupted. Wrote what was measured to {path}")
        raise typer.Exit(INCOMPLETE)
    remark(f"Wrote {path}; name it in a scenario as {key}")
