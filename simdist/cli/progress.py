"""While a long command runs: its progress bar, and how it takes a scheduler's SIGTERM."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from simdist.analysis.pooling.workers import Progress

T = TypeVar("T")


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Within it, SIGTERM unwinds as Ctrl-C does, so that worker processes are stopped."""
    with _on_sigterm(lambda number, _: sys.exit(128 + number)), _bar(label, ticking=True) as progress:
        yield progress


def measuring(items: Sequence[T]) -> Iterator[T]:
    """The bar is redrawn only between measurements, so that no other thread competes with them."""
    with _bar("Measuring", ticking=False) as progress:
        for done, item in enumerate(items):
            progress(done, len(items))
            yield item


def stopping_gently() -> AbstractContextManager[None]:
    """SIGTERM keeps what was measured, as Ctrl-C does."""
    return _on_sigterm(signal.default_int_handler)


@contextmanager
def _on_sigterm(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # no other may set a handler
        yield
        return
    before = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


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
