"""The one way in which simdist spreads work: over this machine's cores, or over a Dask cluster.

    with pool(workers, scheduler) as running:
        results = running.map(partial(function, what_all_share), tasks, progress)

Functions, tasks and results must pickle. An exception in a task ends the map, so return what is expected.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from simdist.analysis.given import checked_count
from simdist.analysis.pooling.crews import Crew, LocalCrew, WorkerDied, usable_cores
from simdist.analysis.pooling.parcels import Packer, unpack
from simdist.analysis.pooling.remote_crew import remote_crew
from simdist.scenario.errors import refusal

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from distributed import Client

Task = TypeVar("Task")
Result = TypeVar("Result")
Scheduler: TypeAlias = "str | Executor | Client | None"
Progress = Callable[[int, int], None]  # told how many tasks are done, and of how many

_LONG_ENOUGH_TO_JUDGE_S = 0.4  # the first tasks are slow, since they fill caches
_WORTH_PROCESSES_S = 2.5  # starting them takes about a second


@contextmanager
def pool(workers: int | None = None, scheduler: Scheduler = None) -> Iterator["Pool"]:
    """That many processes, of which 1 means this one; or a Dask address, a Dask client or any executor.

    By default, work starts in this process and moves to all cores once there proves to be enough of it.
    What is started here is stopped here, however the block ends. A client or an executor is left open.
    """
    if workers is not None and scheduler is not None:
        raise refusal("workers", "cannot be combined with a scheduler, which has its own")
    running = Pool(None if workers is None else checked_count(workers, "workers"), scheduler)
    try:
        yield running
    finally:
        running.close()


class Pool:
    """Results do not depend on where they are computed. One pool serves any number of maps."""

    def __init__(self, workers: int | None, scheduler: Scheduler) -> None:
        self._workers = workers
        self._crew: Crew | None = None if scheduler is None else remote_crew(scheduler)
        self._spent_here_s = 0.0

    @property
    def width(self) -> int:
        """About how many tasks would run at once. It changes with time, so no result may depend on it."""
        if self._workers:
            return self._workers
        return usable_cores() if self._crew or self._spent_here_s > _WORTH_PROCESSES_S else 1

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        progress: Progress | None = None,
        *,
        slow: bool = False,
    ) -> list[Result]:
        """The results in the order of the tasks."""
        results = dict(self.as_finished(function, tasks, progress, slow=slow))
        return [results[index] for index in range(len(results))]

    def as_finished(
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        progress: Progress | None = None,
        *,
        slow: bool = False,
    ) -> Iterator[tuple[int, Result]]:
        """Each task's index with its result. Tasks known to be `slow` (seconds each) are spread at once."""
        waiting = deque(enumerate(tasks))
        total, report = len(waiting), progress or (lambda done, total: None)
        report(0, total)
        for done, finished in enumerate(self._run(function, waiting, slow), 1):
            yield finished
            report(done, total)

    def close(self) -> None:
        if self._crew:
            self._crew.close()

    def _run(
        self, function: Callable[[Task], Result], waiting: deque[tuple[int, Task]], slow: bool
    ) -> Iterator[tuple[int, Result]]:
        done, spent_s = 0, 0.0
        while waiting and self._crew is None:
            if len(waiting) > 1 and (slow or self._workers or self._is_much(spent_s, done, len(waiting))):
                self._workers = self._workers or usable_cores()
                if self._workers > 1:
                    self._crew = LocalCrew(self._workers)
                    break
            index, task = waiting.popleft()
            start_s = time.perf_counter()
            result = function(task)
            took_s = time.perf_counter() - start_s
            done, spent_s, self._spent_here_s = done + 1, spent_s + took_s, self._spent_here_s + took_s
            yield index, result
        if waiting and self._crew:
            yield from _spread(self._crew, function, waiting)

    def _is_much(self, spent_s: float, done: int, left: int) -> bool:
        """Whether this map has far to go, or many short ones have added up."""
        ahead_s = spent_s / done * left if spent_s > _LONG_ENOUGH_TO_JUDGE_S else 0.0
        return max(ahead_s, self._spent_here_s - spent_s) > _WORTH_PROCESSES_S


def _spread(
    crew: Crew, function: Callable[[Task], Any], waiting: deque[tuple[int, Task]]
) -> Iterator[tuple[int, Any]]:
    packer = Packer(function, checked=crew.is_remote)
    running: dict[Future[bytes], tuple[int, Task]] = {}
    try:
        while waiting or running:
            try:
                with crew.explaining_failure():
                    while waiting and len(running) < crew.most_in_flight:
                        future = crew.submit(packer.pack(waiting[0][1]), len(waiting))
                        running[future] = waiting.popleft()
                    # The timeout lets Ctrl-C through on Windows.
                    finished = next(iter(wait(running, 1, FIRST_COMPLETED).done), None)
                    result = unpack(finished.result()) if finished else None
            except WorkerDied:
                if not crew.recover():
                    raise
                waiting.extendleft(reversed(running.values()))
                running.clear()
                continue
            if finished:
                yield running.pop(finished)[0], result
    finally:
        crew.abandon(running)
