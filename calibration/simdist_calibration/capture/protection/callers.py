"""Tells a library's own doings from the script's."""

import sys
from collections.abc import Callable
from types import FrameType

AuditChecks = dict[str, Callable[..., None]]
"""For each of Python's audit events, a function of its arguments that raises to refuse it."""


def is_called_by(*packages: str) -> bool:
    """Whether code of one of these packages or modules is on this thread's stack."""
    prefixes = tuple(f"{package}." for package in packages)
    frame: FrameType | None = sys._getframe(1)
    while frame and not f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
        frame = frame.f_back
    return frame is not None


def audited_module() -> str:
    """The module whose call raised the audit event. Only for a check to call, and directly."""
    return str(sys._getframe(3).f_globals.get("__name__"))  # past the check and the hook
