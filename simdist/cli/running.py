"""While a command runs: its progress, and how it ends when it cannot answer."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import typer

from simdist.errors import Problem, ScenarioError, SimulationError
from simdist.formatting import printable
from simdist.workers import Progress

BAD_INPUT = 2
FAILED_SIMULATION = 1

_OPTIONS = {
    "model.name": "--model",
    "cluster.gpu": "--gpu",
    "cluster.preset": "--preset",
    "plan.deadline": "--deadline",
    "plan.budget": "--budget",
    "op": "--op",
    "transport": "--transport",
}

T = TypeVar("T")


@contextmanager
def reporting_failure(named: Mapping[str, str | None] | None = None) -> Iterator[None]:
    """`named` holds the keys that have options of their own, so that a fault names the right option."""
    try:
        yield
    except ScenarioError as error:
        for problem in error.problems:
            remark(str(_as_typed(problem, named or {})))
        raise typer.Exit(BAD_INPUT) from None
    except SimulationError as error:
        remark(f"the simulation failed: {error}")
        raise typer.Exit(FAILED_SIMULATION) from None


def remark(line: str) -> None:
    """Says something beside the result, where it cannot spoil JSON or CSV."""
    print(printable(line), file=sys.stderr)


def _as_typed(problem: Problem, named: Mapping[str, str | None]) -> Problem:
    return problem if named.get(problem.key) is None else Problem("", problem.cause, _OPTIONS[problem.key])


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
