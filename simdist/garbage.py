"""Keeps Python's garbage collector from searching what cannot be garbage."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def collector_paused() -> Iterator[None]:
    """A run keeps nearly all that it makes, so searching it for garbage only wastes a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def spare_the_collector() -> None:
    """For a process of simdist's own. Searching modules for garbage takes a fifth of a short command."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
