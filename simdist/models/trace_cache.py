"""Asks the tracer about a configuration once, and keeps the answer in memory and on disk."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from pydantic import TypeAdapter

from simdist.errors import ScenarioError
from simdist.files.fingerprints import build, sources_digest
from simdist.files.writing import write_whole
from simdist.models.model_trace import ModelTrace

_LIBRARIES = ("transformers", "torch")


class UntraceableError(Exception):
    """Why a configuration could not be traced, as a clause that is fit to show."""


class TracerHook:
    """The package's root fills it, since the tracer needs PyTorch. It loads the module that has `trace`."""

    tracer: ClassVar[Callable[[], ModuleType]]
    package: ClassVar[Callable[[], ModuleType]]  # that the tracer is in, which loads without PyTorch


@lru_cache(maxsize=64)
def trace_of(configuration: str, seq_len: int | None) -> ModelTrace:
    """For the text of a `config.json`; without a length, on a short sample. Raises `UntraceableError`."""
    try:
        versions = [metadata.version(name) for name in _LIBRARIES]
    except metadata.PackageNotFoundError:
        raise UntraceableError(
            "other families are read from transformers' own code (pip install transformers torch)"
        ) from None
    versions.append(sources_digest(Path(TracerHook.package().__path__[0])))
    digest = hashlib.sha256(json.dumps([configuration, seq_len, versions, build()]).encode()).hexdigest()
    adapter = TypeAdapter(ModelTrace)
    with suppress(OSError, RuntimeError, ValueError):  # it is not there yet, or is damaged
        return adapter.validate_json(_path(digest).read_bytes())
    try:
        trace: ModelTrace = TracerHook.tracer().trace(json.loads(configuration), seq_len)
    except ImportError as error:
        raise UntraceableError(f"tracing it needs a newer transformers or torch ({error})") from None
    with suppress(OSError, RuntimeError, ScenarioError):  # without a place to write, it is traced again
        _path(digest).parent.mkdir(parents=True, exist_ok=True)
        write_whole(adapter.dump_json(trace), _path(digest))
    return trace


def _path(digest: str) -> Path:
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "simdist", "traces", f"{digest}.json"
    )
