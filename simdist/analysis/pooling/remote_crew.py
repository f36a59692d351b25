"""Work on someone else's executor, usually a Dask cluster's."""

import logging
import pickle
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from simdist.analysis.pooling.crews import DIED, WorkerDied
from simdist.scenario.errors import refusal

_CONNECT_TIMEOUT_S = 10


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
