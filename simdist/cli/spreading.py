"""What the commands that run many predictions share: where they run, and the progress bar."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

import typer

from simdist.analysis.workers import Progress

Workers = Annotated[
    int | None,
    typer.Option("--workers", min=1, metavar="N", help="Processes to use. By default, all cores."),
]
Scheduler = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """On standard error, if that is a terminal. Within it, SIGTERM unwinds as Ctrl-C does."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield stack.enter_context(_bar(label)) if sys.stderr.isatty() else lambda done, total: None


@contextmanager
def _bar(label: str) -> Iterator[Progress]:
    from rich import console, progress

    columns = (
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
