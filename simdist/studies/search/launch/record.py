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
    command: tuple[str, ...] = ()  # the words before the arguments, where they are known
    file: str | None = None  # the user's own, in which to make the `changes`
    changes: dict[str, Any] = field(default_factory=dict)  # by the trainer's dotted keys. None removes one
    files: dict[str, str] = field(default_factory=dict)  # the text of those to save, by name

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
        return {name: list(one) if isinstance(one, tuple) else one for name, one in asdict(self).items()}


class UnlaunchableError(Exception):
    """A program cannot run the job. The message is the launch's `reason`."""
