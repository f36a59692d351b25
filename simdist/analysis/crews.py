"""Who does the work that is spread: processes on this machine, or someone else's executor."""

import logging
import os
import pickle
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

from simdist.engine.errors import SimulationError
from simdist.scenario.errors import Problem, ScenarioError

_CONNECT_TIMEOUT_S = 10
_DIED = "a worker process died, perhaps for want of memory; try fewer workers"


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
            raise WorkerDied(_DIED) from None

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


class RemoteCrew:
    is_remote = True
    most_in_flight = 1024

    def __init__(self, executor: Executor, own_client: Any = None) -> None:
        self._executor, self._own_client = executor, own_client

    def submit(self, parcel: bytes, waiting: int) -> Future[bytes]:
        return self._executor.submit(pickle.loads, parcel)

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise _refusal(f"a worker needs the same simdist as this machine, and says: {error}") from None
        except BrokenExecutor:
            raise WorkerDied(_DIED) from None
        except Exception as error:
            if type(error).__name__ == "KilledWorker":  # Dask has tried other workers by now
                raise WorkerDied(_DIED) from None
            if isinstance(error, CancelledError) or type(error).__module__.startswith("distributed"):
                raise WorkerDied("the scheduler went away, or cancelled the work") from None
            raise

    def recover(self) -> bool:
        return False

    def abandon(self, futures: Iterable[Future[bytes]]) -> None:
        for future in futures:
            future.cancel()

    def close(self) -> None:
        if self._own_client:
            self._own_client.close()


def remote_crew(scheduler: object) -> RemoteCrew:
    if isinstance(scheduler, Executor):
        return RemoteCrew(scheduler)
    if isinstance(scheduler, str) and scheduler.strip():
        client = _connect(scheduler.strip())
        return RemoteCrew(client.get_executor(pure=False), client)
    if hasattr(scheduler, "get_executor"):
        return RemoteCrew(scheduler.get_executor(pure=False))
    raise _refusal(f"expected a Dask scheduler's address, a Dask client or an executor, not {scheduler!r}")


def _connect(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise _refusal('needs Dask, here and on the workers: pip install "dask[distributed]"') from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except OSError:
        raise _refusal(f"no Dask scheduler answers at {address}") from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise _refusal(f"expected an address such as tcp://HOST:8786, not {address!r} ({error})") from None
    if not client.nthreads():  # a cluster that scales on demand has none until there is work
        logging.getLogger(__name__).warning("The scheduler has no workers yet; waiting for one.")
    return client


def _refusal(cause: str) -> ScenarioError:
    return ScenarioError(Problem("", cause, "scheduler"))
