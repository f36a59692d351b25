"""Work as bytes for another process, which refuses it unless it would give the answer that this one would.

A parcel does its work as it is unpickled. A scheduler thus sees only `pickle.loads` and bytes, and needs no
simdist; and a worker compares versions before it reads anything whose shape a version may change.
"""

import io
import os
import pickle
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from simdist.analysis.fingerprints import Files, build, file_digest
from simdist.scenario.errors import ScenarioError, refusal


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
