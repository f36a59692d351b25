"""The one way in which simdist spreads work: over this machine's cores, or over a Dask cluster.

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
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from simdist.errors import ScenarioError, SimulationError, refusal
from simdist.files.fingerprints import Files, build, file_digest
from simdist.prediction.arguments import checked_count

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from distributed import Client


DIED = "a worker process died, perhaps for want of memory; try fewer workers"

Task = TypeVar("Task")
Result = TypeVar("Result")
Scheduler: TypeAlias = "str | Executor | Client | None"
Progress = Callable[[int, int], None]  # told how many tasks are done, and of how many

_LONG_ENOUGH_TO_JUDGE_S = 0.4  # the first tasks are slow, since they fill caches
_WORTH_PROCESSES_S = 2.5  # starting them takes about a second

_CONNECT_TIMEOUT_S = 10


class WorkerDied(SimulationError):
    """Work was lost, and was not the cause of an exception of its own."""


class Crew(Protocol):
    is_remote: bool  # whether its files and its simdist may differ from ours
    most_in_flight: int

    def submit(self, parcel: bytes, waiting: int) -> Future[bytes]:
        """Has a worker unpickle `parcel`, which is one of `waiting`."""

    def explaining_failure(self) -> AbstractContextManager[None]:
        """Turns the executor's own exceptions into ours."""

    def recover(self) -> bool:
        """After a worker died: whether work may be submitted again."""

    def abandon(self, futures: Iterable[Future[bytes]]) -> None: ...

    def close(self) -> None: ...


def usable_cores() -> int:
    """Within the limits of a container or a batch job."""
    import loky

    return int(loky.cpu_count())


class LocalCrew:
    """loky's processes neither fork a notebook's threads nor run the user's script again."""

    is_remote = False

    def __init__(self, workers: int) -> None:
        self.most_in_flight = 2 * workers
        self._workers, self._size = workers, 0
        self._executor: Any = None
        self._has_recovered = False

    def submit(self, parcel: bytes, waiting: int) -> Future[bytes]:
        if self._executor is None:
            self._start(min(self._workers, waiting))
        future: Future[bytes] = self._executor.submit(pickle.loads, parcel)
        return future

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except BrokenExecutor:
            raise WorkerDied(DIED) from None

    def recover(self) -> bool:
        self.close()
        is_first, self._has_recovered = not self._has_recovered, True
        return is_first

    def abandon(self, futures: Iterable[Future[bytes]]) -> None:
        if self._size < self._workers or any(futures):  # the next map may have use for more
            self.close()

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(kill_workers=True)
            self._executor = None

    def _start(self, size: int) -> None:
        import loky

        self._executor = loky.ProcessPoolExecutor(size, initializer=_end_with, initargs=(os.getpid(),))
        self._size = size
        with _ignoring_ctrl_c():
            self._executor.submit(int)  # which starts the processes


def _end_with(parent: int) -> None:
    """A parent that is killed outright cannot stop its workers."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Processes started meanwhile inherit this, and so print no traceback if it comes as they load."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        yield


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


# A parcel does its work as it is unpickled. A scheduler thus sees only `pickle.loads` and bytes, and needs no
# simdist; and a worker compares versions before it reads anything whose shape a version may change.


class Packer:
    """If `checked`, a worker must have our simdist, and every file whose absolute path the work holds."""

    def __init__(self, function: Callable[[Any], Any], *, checked: bool) -> None:
        self._checked = checked
        self._function, self._files = self._pickled(function)

    def pack(self, task: object) -> bytes:
        pickled, files = self._pickled(task)
        wanted = build() if self._checked else None
        return pickle.dumps(_Parcel((wanted, self._files | files, self._function, pickled)))

    def _pickled(self, work: object) -> tuple[bytes, Files]:
        import cloudpickle

        files: Files = {}

        class NotingPaths(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, part: object) -> None:
                if isinstance(part, str | os.PathLike) and os.path.isabs(part):  # noqa: PTH117 (it is hot)
                    files[str(part)] = file_digest(str(part))

        stream = io.BytesIO()
        (NotingPaths if self._checked else cloudpickle.Pickler)(stream).dump(work)
        return stream.getvalue(), files


def unpack(result: bytes) -> Any:
    return pickle.loads(result)


@dataclass(frozen=True)
class _Parcel:
    contents: tuple[str | None, Files, bytes, bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return work_on, self.contents


def work_on(wanted: str | None, files: Files, function: bytes, task: bytes) -> bytes:
    """Runs on the worker. Every release keeps this name and these arguments, so that it can refuse others."""
    if wanted and wanted != build():
        raise _refusal(f"has simdist {build()}, and the work is for {wanted}; install the same on all")
    for path, digest in files.items():
        if (found := file_digest(path)) != digest:
            fault = "cannot read" if found is None else "has another"
            raise _refusal(f"{fault} {path}; every worker needs the same file at the same path")
    return pickle.dumps(_loaded(function)(pickle.loads(task)))


_loaded = lru_cache(maxsize=1)(pickle.loads)


def _refusal(fault: str) -> ScenarioError:
    return refusal("scheduler", f"a worker on {socket.gethostname()} {fault}")


class RemoteCrew:
    is_remote = True
    most_in_flight = 1024

    def __init__(self, executor: Executor, opened: ExitStack | None = None) -> None:
        self._executor, self._opened = executor, opened or ExitStack()

    def submit(self, parcel: bytes, waiting: int) -> Future[bytes]:
        return self._executor.submit(pickle.loads, parcel)

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise refusal(
                "scheduler", f"a worker needs the same simdist as this machine, and says: {error}"
            ) from None
        except BrokenExecutor:
            raise WorkerDied(DIED) from None
        except Exception as error:
            if type(error).__name__ == "KilledWorker":  # Dask has tried other workers by now
                raise WorkerDied(DIED) from None
            if isinstance(error, CancelledError) or type(error).__module__.startswith("distributed"):
                raise WorkerDied("the scheduler went away, or cancelled the work") from None
            raise

    def recover(self) -> bool:
        return False

    def abandon(self, futures: Iterable[Future[bytes]]) -> None:
        for future in futures:
            future.cancel()

    def close(self) -> None:
        self._opened.close()


def remote_crew(scheduler: object) -> RemoteCrew:
    if isinstance(scheduler, Executor):
        return RemoteCrew(scheduler)
    if isinstance(scheduler, str) and scheduler.strip():
        with ExitStack() as opened:
            client = opened.enter_context(_connected(scheduler.strip()))
            return RemoteCrew(client.get_executor(pure=False), opened.pop_all())
    if hasattr(scheduler, "get_executor"):
        return RemoteCrew(scheduler.get_executor(pure=False))
    raise refusal(
        "scheduler", f"expected a Dask scheduler's address, a Dask client or an executor, not {scheduler!r}"
    )


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    client = _client(address)
    if not client.nthreads():  # a cluster that scales on demand has none until there is work
        logging.getLogger(__name__).warning("The scheduler has no workers yet; waiting for one.")
    log = logging.getLogger("distributed.client")  # it tells of a lost scheduler in tracebacks
    was_disabled, log.disabled = log.disabled, True
    try:
        yield client
    finally:
        client.close()
        log.disabled = was_disabled


def _client(address: str) -> Any:
    try:
        distributed: Any = import_module("distributed")
    except ImportError:
        raise refusal(
            "scheduler", 'needs Dask, here and on the workers: pip install "dask[distributed]"'
        ) from None
    try:
        distributed.comm.get_address_host_port(address)  # a client made with a bad one hangs as Python exits
        return distributed.Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except OSError:
        raise refusal("scheduler", f"no Dask scheduler answers at {address}") from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise refusal(
            "scheduler", f"expected an address such as tcp://HOST:8786, not {address!r} ({error})"
        ) from None
