"""Advice in the reader's own language: options in a terminal, and arguments in Python."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_IN_A_TERMINAL = ContextVar("in_a_terminal", default=False)
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=[kMGT]i?[bB](/s)?$)")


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


def as_options(changes: Mapping[str, Any]) -> str:
    """`--set` options, quoted for a shell. They have no spaces, so that none is wrapped in the middle."""
    return shlex.join(f"--set={_BEFORE_UNIT.sub('', one)}" for one in _assignments(changes))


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


def _assignments(changes: Mapping[str, Any]) -> list[str]:
    return [f"{key}={one if isinstance(one, str) else json.dumps(one)}" for key, one in changes.items()]


def _options(settings: Mapping[str, Any]) -> str:
    return " ".join(f"--set {one}" for one in _assignments(settings))
