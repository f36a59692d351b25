"""While a command runs: its progress, and how it ends when it cannot answer."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import typer

from simdist.errors import ScenarioError, SimulationError
from simdist.formatting import printable
from simdist.workers import Progress, handling

BAD_INPUT = 2
_FAILED_SIMULATION = 1

T = TypeVar("T")


@contextmanager
def reporting_failure() -> Iterator[None]:
    """Ends any command that meets bad input, or a failed simulation, with its cause and its exit status."""
    try:
        yield
    except ScenarioError as error:
        for problem in error.problems:
            remark(str(problem))
        raise typer.Exit(BAD_INPUT) from None
    except SimulationError as error:
        remark(f"the simulation failed: {error}")
        raise typer.Exit(_FAILED_SIMULATION) from None


def remark(line: str) -> None:
    """Says something beside the result, where it cannot spoil JSON or CSV."""
    print(printable(line), file=sys.stderr)


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Within it, SIGTERM unwinds as Ctrl-C does, so that worker processes are stopped."""
    exiting = handling(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with exiting, _bar(label, ticking=True) as progress:
        yield progress


def measuring(items: Sequence[T]) -> Iterator[T]:
    """The bar is redrawn only between measurements, so that no other thread competes with them."""
    with _bar("Measuring", ticking=False) as progress:
        for done, item in enumerate(items):
            progress(done, len(items))
            yield item


def stopping_gently() -> AbstractContextManager[None]:
    """SIGTERM keeps what was measured, as Ctrl-C does. Both Slurm and a parent may send it; one counts."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    return handling(signal.SIGTERM, interrupt)


@contextmanager
def _bar(label: str, *, ticking: bool) -> Iterator[Progress]:
    """On standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=ticking,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=not ticking)
