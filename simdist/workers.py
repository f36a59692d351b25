"""Spreads tasks over an executor: this machine's cores, or a Dask cluster.

    with pool(workers, scheduler) as running:
        results = running.map(partial(function, what_all_share), tasks, progress)

Functions, tasks and results must pickle. An exception in a task ends the map, so return what is expected.
"""

import io
import logging
import os
import pickle
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Executor, Future, wait
from contextlib import ExitStack, closing, contextmanager
from functools import lru_cache, partial
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from simdist.errors import SimulationError, refusal
from simdist.files.fingerprints import Files, build, file_digest
from simdist.garbage import spare_the_collector
from simdist.prediction.arguments import checked_count

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")
R = TypeVar("R")
Scheduler: TypeAlias = "str | Executor | Client | None"
Progress = Callable[[int, int], None]  # told how many tasks are done, and of how many

_LONG_ENOUGH_TO_JUDGE_S = 0.4  # the first tasks are slow, since they fill caches
_WORTH_PROCESSES_S = 2.5  # starting them takes about a second
_MOST_IN_FLIGHT = 1024  # on a scheduler; a sweep may have a million tasks
# Dask takes longer over a task than a prediction does, so quick ones travel in batches.
_FEWEST_BATCHES, _LARGEST_BATCH, _LONGEST_BATCH_S = 64, 32, 0.5
_CONNECT_TIMEOUT_S = 10


@contextmanager
def pool(workers: int | None = None, scheduler: Scheduler = None) -> Iterator["Pool"]:
    """That many processes, of which 1 means this one; or a Dask address, a Dask client or any executor.

    By default, work starts in this process and moves to all cores once there proves to be enough of it.
    What is started here is stopped here, however the block ends. A client or an executor is left open.
    """
    if workers is not None and scheduler is not None:
        raise refusal("workers", "cannot be combined with a scheduler, which has its own")
    with ExitStack() as opened:
        count = None if workers is None else checked_count(workers, "workers")
        remote = None if scheduler is None else _executor_of(scheduler, opened)
        yield opened.enter_context(closing(Pool(count, remote)))


class Pool:
    """Results do not depend on where they are computed. One pool serves any number of maps."""

    def __init__(self, workers: int | None, remote: Executor | None) -> None:
        self._workers, self._remote = workers, remote
        self._local: Any = None  # loky's executor, of `_processes` processes
        self._processes = 0
        self._spent_here_s = 0.0

    @property
    def width(self) -> int:
        """About how many tasks would run at once. It changes with time, so no result may depend on it."""
        is_spread = self._remote or self._spent_here_s > _WORTH_PROCESSES_S
        return self._workers or (_usable_cores() if is_spread else 1)

    def map(
        self, work: Callable[[T], R], tasks: Iterable[T], progress: Progress | None = None, slow: bool = False
    ) -> list[R]:
        """The results in the order of the tasks."""
        results = dict(self.as_finished(work, tasks, progress, slow))
        return [results[index] for index in range(len(results))]

    def as_finished(
        self, work: Callable[[T], R], tasks: Iterable[T], progress: Progress | None = None, slow: bool = False
    ) -> Iterator[tuple[int, R]]:
        """Each task's index with its result. Tasks known to be `slow` (seconds each) are spread at once."""
        waiting = dict(enumerate(tasks))
        total, report = len(waiting), progress or (lambda done, total: None)
        report(0, total)
        for index, result in chain(self._run_here(work, waiting, slow), self._spread(work, waiting)):
            del waiting[index]
            yield index, result
            report(total - len(waiting), total)

    def close(self) -> None:
        """Kills the processes that the pool started, with any task that they are running."""
        if self._local:
            self._local.shutdown(kill_workers=True)
        self._local, self._processes = None, 0

    def _run_here(self, work: Callable[[T], R], waiting: dict[int, T], slow: bool) -> Iterator[tuple[int, R]]:
        """Stops once this map has far to go, or many short ones have added up."""
        before_s = self._spent_here_s
        for index, task in list(waiting.items()):
            spent_s = self._spent_here_s - before_s
            ahead_s = spent_s / index * len(waiting) if spent_s > _LONG_ENOUGH_TO_JUDGE_S else 0.0
            if slow or max(ahead_s, before_s) > _WORTH_PROCESSES_S:
                self._workers = self._workers or _usable_cores()
            if self._remote or self._local or min(self._workers or 1, len(waiting)) > 1:
                return
            start_s = time.perf_counter()
            result = work(task)
            self._spent_here_s += time.perf_counter() - start_s
            yield index, result

    def _spread(self, work: Callable[[T], R], waiting: dict[int, T]) -> Iterator[tuple[int, R]]:
        """What a dead process of ours leaves waiting is run again, once. Dask retries by itself."""
        if not waiting:
            return
        with _explaining_failure(is_remote=bool(self._remote)):
            try:
                yield from self._submit(work, waiting)
            except BrokenExecutor:
                if self._remote:
                    raise
                yield from self._submit(work, waiting)

    def _submit(self, work: Callable[[T], R], waiting: dict[int, T]) -> Iterator[tuple[int, R]]:
        is_remote = bool(self._remote)
        executor = self._remote or self._local_executor(min(self.width, len(waiting)))
        wanted = build() if is_remote else None
        function, shared_files = _pickled(partial(_for_a_moment, work), is_remote)
        unsent, most = deque(waiting), _MOST_IN_FLIGHT if is_remote else 4 * self._processes
        size = min(max(len(waiting) // max(_FEWEST_BATCHES, self._processes), 1), _LARGEST_BATCH)
        running: dict[Future[bytes], list[int]] = {}
        try:
            while waiting:
                while unsent and len(running) < most:
                    batch = [unsent.popleft() for _ in range(min(size, len(unsent)))]
                    argument, files = _pickled([waiting[index] for index in batch], is_remote)
                    message = pickle.dumps(_Task(wanted, shared_files | files, function, argument))
                    running[executor.submit(pickle.loads, message)] = batch
                for future in wait(running, 1, FIRST_COMPLETED).done:  # a timeout lets Ctrl-C in on Windows
                    batch, results = running.pop(future), pickle.loads(future.result())
                    if left := batch[len(results) :]:
                        unsent.extendleft(reversed(left))
                        size = len(results)
                    yield from zip(batch, results, strict=False)
        finally:
            if is_remote:
                for future in running:
                    future.cancel()
            elif waiting:
                self.close()

    def _local_executor(self, processes: int) -> Any:
        """loky's processes neither fork a notebook's threads nor run the user's script again."""
        import loky

        if self._processes < processes:
            self.close()
            self._local = loky.ProcessPoolExecutor(processes, initializer=_end_with, initargs=(os.getpid(),))
            self._processes = processes
            # They inherit this, and so print no traceback if Ctrl-C comes as they load.
            with handling(signal.SIGINT, signal.SIG_IGN):
                self._local.submit(int)  # which starts them
        return self._local


@contextmanager
def handling(number: signal.Signals, handler: Callable[[int, Any], Any] | signal.Handlers) -> Iterator[None]:
    """Gives a signal this handler for the block. It does nothing outside the main thread, where none may."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def work_on(wanted: str | None, files: Files, function: bytes, argument: bytes) -> bytes:
    """Runs a task on a worker, or raises `ScenarioError` if that has another simdist or other files.

    Every release keeps this name and these arguments, so that it can refuse the tasks of others.
    """
    worker = f"a worker on {socket.gethostname()}"
    if wanted and wanted != build():
        cause = f"{worker} has simdist {build()}, and the work is for {wanted}; install the same on all"
        raise refusal("scheduler", cause)
    for path, digest in files.items():
        if (own := file_digest(path)) != digest:
            fault = f"{'cannot read' if own is None else 'has another'} {path}"
            raise refusal("scheduler", f"{worker} {fault}; every worker needs the same file at the same path")
    return pickle.dumps(_unpickled(function)(pickle.loads(argument)))


def _for_a_moment(work: Callable[[T], R], batch: list[T]) -> list[R]:
    """The results of as many tasks as are quickly done, so that slow ones do not queue behind each other."""
    results, start_s = [], time.perf_counter()
    for task in batch:
        results.append(work(task))
        if time.perf_counter() - start_s > _LONGEST_BATCH_S:
            break
    return results


class _Task(NamedTuple):
    """It runs as it is unpickled, so a scheduler sees only `pickle.loads` and bytes, and needs no simdist."""

    wanted: str | None
    files: Files
    function: bytes
    argument: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return work_on, tuple(self)


_unpickled = lru_cache(maxsize=1)(pickle.loads)  # the tasks of a map share one function


def _pickled(value: object, is_remote: bool) -> tuple[bytes, Files]:
    """For a remote worker, with the digest of every file whose absolute path it holds."""
    import cloudpickle

    files: Files = {}

    class NotingPaths(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> None:
            if isinstance(part, str | os.PathLike) and os.path.isabs(part):  # noqa: PTH117 (it is hot)
                files[str(part)] = file_digest(str(part))

    stream = io.BytesIO()
    (NotingPaths if is_remote else cloudpickle.Pickler)(stream).dump(value)
    return stream.getvalue(), files


def _usable_cores() -> int:
    """Within the limits of a container or a batch job."""
    import loky

    return int(loky.cpu_count())


def _end_with(parent: int) -> None:
    """A parent that is killed outright cannot stop its workers."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    spare_the_collector()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _explaining_failure(is_remote: bool) -> Iterator[None]:
    """Turns an executor's own exceptions into ours. Dask's are known by name, since it may be absent."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
            cause = "a worker process died, perhaps for want of memory; try fewer workers"
            raise SimulationError(cause) from None
        if isinstance(error, CancelledError) or type(error).__module__.startswith("distributed"):
            raise SimulationError("the scheduler went away, or cancelled the work") from None
        if is_remote and isinstance(error, ImportError):
            cause = f"a worker needs the same simdist as this machine, and says: {error}"
            raise refusal("scheduler", cause) from None
        raise


def _executor_of(scheduler: Any, opened: ExitStack) -> Executor:
    if isinstance(scheduler, str) and scheduler.strip():
        log = logging.getLogger("distributed.client")  # it tells of a lost scheduler in tracebacks
        opened.callback(setattr, log, "disabled", log.disabled)
        scheduler = opened.enter_context(closing(_dask_client(scheduler.strip())))
        log.disabled = True
        if not scheduler.nthreads():  # a cluster that scales on demand has none until there is work
            logging.getLogger(__name__).warning("The scheduler has no workers yet; waiting for one.")
    executor = scheduler.get_executor(pure=False) if hasattr(scheduler, "get_executor") else scheduler
    if not isinstance(executor, Executor):
        cause = f"expected a Dask scheduler's address, a Dask client or an executor, not {scheduler!r}"
        raise refusal("scheduler", cause)
    return executor


def _dask_client(address: str) -> Any:
    try:
        distributed: Any = import_module("distributed")
        distributed.comm.get_address_host_port(address)  # a client made with a bad one hangs as Python exits
        return distributed.Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except ImportError:
        cause = 'needs Dask, here and on the workers: pip install "dask[distributed]"'
    except OSError:
        cause = f"no Dask scheduler answers at {address}"
    except (ValueError, TypeError, RuntimeError) as error:
        cause = f"expected an address such as tcp://HOST:8786, not {address!r} ({error})"
    raise refusal("scheduler", cause)
