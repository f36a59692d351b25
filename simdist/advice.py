"""Advice in the reader's own language: options in a terminal, and arguments in Python."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_IN_A_TERMINAL = ContextVar("in_a_terminal", default=False)


class Blank(str):
    """Stands for a value that the reader fills in, such as `N`."""


@contextmanager
def in_a_terminal() -> Iterator[None]:
    """Within it, advice names options. Worker processes do not know, so warnings of a job name neither."""
    token = _IN_A_TERMINAL.set(True)
    try:
        yield
    finally:
        _IN_A_TERMINAL.reset(token)


def spelled(terminal: str, python: str) -> str:
    """The one that the reader can type."""
    return terminal if _IN_A_TERMINAL.get() else python


def command(name: str) -> str:
    """`simdist explain`, or `simdist.explain`, in backticks."""
    return spelled(f"`simdist {name}`", f"`simdist.{name}`")


def assignments(changes: Mapping[str, Any]) -> list[str]:
    """Each as it follows `--set`."""
    return [f"{key}={one if isinstance(one, str) else json.dumps(one)}" for key, one in changes.items()]


def as_mapping(changes: Mapping[str, Any]) -> str:
    """The same as Python, for `simdist.override`."""
    pairs = (f"{key!r}: {one if isinstance(one, Blank) else repr(one)}" for key, one in changes.items())
    return f"{{{', '.join(pairs)}}}"


def as_settings(settings: Mapping[str, Any]) -> str:
    """Either of those, inside a sentence."""
    return spelled(f"`{_options(settings)}`", f"`{as_mapping(settings)}`")


def importing_again(settings: Mapping[str, Any]) -> str:
    """What to add to an import so that it has these keys."""
    return spelled(f"`{_options(settings)} --force`", f"`settings={as_mapping(settings)}`")


def _options(settings: Mapping[str, Any]) -> str:
    return " ".join(f"--set {one}" for one in assignments(settings))
