"""What starts a job."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Launch:
    """Either a program and its arguments, or why there are none. They leave out model and data."""

    program: str | None = None  # with the version that the arguments are for
    arguments: tuple[str, ...] = ()  # word by word, unquoted
    reason: str | None = None
    omitted: tuple[str, ...] = ()  # keys that were set and timed, and that no argument stands for
    environment: dict[str, str] = field(default_factory=dict)  # variables that the program needs
    notes: tuple[str, ...] = ()  # sentences on what else it needs, or does otherwise than was timed

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
        return {name: list(one) if isinstance(one, tuple) else one for name, one in asdict(self).items()}


class UnlaunchableError(Exception):
    """A program cannot run the job. The message is the launch's `reason`."""
