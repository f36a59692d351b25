"""How a calibration gets to its file and to the terminal, without harm to an earlier file."""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import typer
from rich.console import Console
from rich.progress import track

from simdist.analysis.calibration import curve_misfits, doubts
from simdist.cli.arguments import unwritable
from simdist.cli.failure import remark
from simdist.scenario.calibration import Calibration
from simdist.scenario.calibration_file import unused, write_calibration, write_whole
from simdist.views.calibration import calibration_view
from simdist.views.terminal import show

INCOMPLETE = 130  # as a shell reports Ctrl-C

T = TypeVar("T")


def progress_bar(items: Sequence[T]) -> Iterable[T]:
    console = Console(stderr=True)
    # Redrawn only between measurements, so that no other thread competes with them.
    return track(
        items,
        "Measuring",
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    )


@contextmanager
def stopping_gently() -> Iterator[None]:
    """A scheduler's SIGTERM keeps what was measured, as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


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
    path = _write(partial(write_calibration, calibration), path, replace=force and calibration.complete)
    misfits = curve_misfits(calibration, str(path))
    show(*calibration_view(calibration, misfits, [*warnings, *doubts(calibration)]))
    _announce(path, "cluster.calibration", complete=calibration.complete)


def deliver_profile(table: str, path: Path, force: bool, *, complete: bool) -> None:
    """As `deliver`, for the text of a profile."""
    if not table:
        remark("Nothing was measured, so nothing was written")
        raise typer.Exit(INCOMPLETE)
    path = _write(partial(write_whole, table), path, replace=force and complete)
    _announce(path, "model.profile", complete=complete)


def _write(write: Callable[[Path], None], path: Path, *, replace: bool) -> Path:
    """Returns where it wrote."""
    path = path if replace else unused(path)
    try:
        write(path)
    except OSError as error:
        raise unwritable(path, "-o", error) from None
    return path


def _announce(path: Path, key: str, *, complete: bool) -> None:
    if not complete:
        remark(f"Interrupted. Wrote what was measured to {path}")
        raise typer.Exit(INCOMPLETE)
    remark(f"Wrote {path}; name it in a scenario as {key}")
