"""Runs each part as a command of its own, on rank 0 or on every rank.

A crash, a hang or a lost GPU then costs only that part. The processes that wait here never open a GPU.
"""

import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from torch._C._distributed_c10d import TCPStore

from simdist_calibration.launchers import Placement, as_torchrun

CALIBRATION = "calibration.json"  # each part finds what has been measured so far under this name
OUT_OF_TIME, INTERRUPTED = "it ran out of time", "it was interrupted"

_LOOK_S = 0.25
_MOST_GRACE_S, _GRACE_SHARE = 10.0, 0.15  # to fit and save; Slurm allows 30 s after its own SIGTERM
_PARTING_S = 3.0  # for a rank to leave, once another has


class PartResult(NamedTuple):
    failure: str  # empty if it ended well
    printed: str
    log: str
    written: list[Path]  # the latest first


class _Order(NamedTuple):
    """What rank 0 tells every rank to run."""

    arguments: Sequence[str]
    seconds: float
    calibration: str
    port: int = 0
    number: int = 0


class PartRunner:
    """One on each rank. Rank 0 calls `run`, and the others `follow`."""

    def __init__(self, place: Placement, store: TCPStore | None, scratch: Path) -> None:
        self.place, self.store, self.scratch, self._shared = place, store, scratch, 0

    def run(
        self, arguments: Sequence[str], seconds: float, calibration: str, *, everywhere: bool
    ) -> PartResult:
        """Runs `simdist calibrate ARGUMENTS`, which is asked to stop in time to be over after `seconds`."""
        if not (everywhere and self.store):
            return self._run(
                _Order(arguments, seconds, calibration), self.place._replace(ranks=1, ranks_per_node=1)
            )
        with socket.create_server(("localhost", 0)) as free:
            order = _Order(arguments, seconds, calibration, free.getsockname()[1], self._shared)
        self._tell(order)
        return self._run(order, self.place)

    def follow(self, seconds: float) -> None:
        """Runs rank 0's orders until it has no more, is gone, or has been silent for `seconds`."""
        assert self.store
        with suppress(RuntimeError):
            for number in count():
                deadline_s = time.monotonic() + seconds
                while not self.store.check([f"order {number}"]):  # waiting there would put off a signal
                    if time.monotonic() > deadline_s:
                        return
                    time.sleep(_LOOK_S)
                if not (order := json.loads(self.store.get(f"order {number}"))):
                    self.store.set(f"left {self.place.rank}", "")
                    return
                if self._run(_Order(*order), self.place).failure == INTERRUPTED:
                    return

    @contextmanager
    def leading(self) -> Iterator[None]:
        """However the block ends, the other ranks are let go."""
        try:
            yield
        finally:
            with suppress(RuntimeError):
                if self.store:
                    self._tell(None)
                    left = [f"left {rank}" for rank in range(1, self.place.ranks)]
                    deadline_s = time.monotonic() + _PARTING_S
                    while not self.store.check(left) and time.monotonic() < deadline_s:
                        time.sleep(_LOOK_S)

    def _tell(self, order: _Order | None) -> None:
        assert self.store
        self.store.set(f"order {self._shared}", json.dumps(order))
        self._shared += 1

    def _run(self, order: _Order, place: Placement) -> PartResult:
        folder, store = Path(tempfile.mkdtemp(dir=self.scratch)), self.store if place.ranks > 1 else None
        (given := folder / CALIBRATION).write_text(order.calibration, encoding="utf-8")
        arguments = [word.replace("{}", str(folder)) for word in order.arguments]
        with (
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as err,
        ):
            child = subprocess.Popen(
                [sys.executable, "-m", "simdist", "calibrate", *arguments],
                env=as_torchrun(place, store.host if store else "localhost", order.port),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),  # it is told once, from here
            )
            stopped = _watch(child, order, store)
            for file in (out, err):
                file.seek(0)
            printed, log = out.read(), err.read()
        has_failed = child.returncode or stopped == INTERRUPTED
        failure = (stopped or _cause(child.returncode, log)) if has_failed else ""
        if failure and store and not stopped:
            store.compare_set(f"failed {order.number}", "", f"rank {place.rank}: {failure}")
        written = sorted(set(folder.glob("*.json")) - {given}, key=lambda path: -path.stat().st_mtime_ns)
        return PartResult(failure, printed, log, written)


def _watch(child: subprocess.Popen[bytes], order: _Order, store: TCPStore | None) -> str:
    """Waits for the child, and says why it was stopped, if it was. One rank's failure stops them all."""
    grace_s, failed = min(_MOST_GRACE_S, _GRACE_SHARE * order.seconds), f"failed {order.number}"
    deadline_s, stopped = time.monotonic() + order.seconds - grace_s, ""
    try:
        while not stopped and child.poll() is None:
            time.sleep(_LOOK_S)
            if store and store.check([failed]):
                stopped, grace_s = store.get(failed).decode(), min(grace_s, _PARTING_S)
            elif time.monotonic() > deadline_s:
                stopped = OUT_OF_TIME
    except KeyboardInterrupt:
        stopped = INTERRUPTED
    finally:
        child.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                child.wait(grace_s)
        finally:
            child.kill()
            child.wait()
    return stopped


def _cause(status: int, log: str) -> str:
    if status < 0:
        hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
        return f"it was ended by {signal.Signals(-status).name}{hint}"
    lines = [line.strip() for line in log.splitlines() if line.strip()] or [f"it ended with status {status}"]
    errors = [match[0] for line in lines if (match := re.search(r"\w*(Error|Exception): .*", line))]
    return (errors or lines)[-1]
