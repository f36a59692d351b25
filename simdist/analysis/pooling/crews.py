"""What a pool asks of those who do its work, and the processes on this machine that can."""

import os
import pickle
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

from simdist.engine.errors import SimulationError

DIED = "a worker process died, perhaps for want of memory; try fewer workers"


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
