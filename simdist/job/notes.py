"""What resolving a scenario has to tell the user."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from simdist.errors import Problem, ScenarioError
from simdist.scenario.schema import Section

S = TypeVar("S", bound=Section)


@dataclass
class Notes:
    """Warnings, the defaults that were assumed (by key, in words), and problems not yet raised."""

    warnings: list[str] = field(default_factory=list)
    assumed: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def warn(self, text: str, *, first: bool = False) -> None:
        """Adds a sentence to the prediction's warnings, of which only the first few are printed."""
        self.warnings.insert(0 if first else len(self.warnings), text)

    def refuse(self, key: str, cause: str) -> None:
        """Records a problem without raising, so that all are reported together."""
        self.problems.append(Problem(key, cause))

    def assume(self, prefix: str, section: S, name: str, value: Any, text: str) -> S:
        """`section`, with `value` for the key `name` if it was not given. That is then listed as `text`."""
        if getattr(section, name) is None:
            self.assumed[f"{prefix}.{name}"] = text
        return filled(section, **{name: value})

    def unused(self, prefix: str, section: Section, names: str, reason: str) -> None:
        """Warns of each key in `names` that the user set although it cannot matter."""
        for name in names.split():
            if getattr(section, name) != type(section).model_fields[name].default:
                self.warn(f"{prefix}.{name} has no effect {reason}.")

    def stop_if_refused(self) -> None:
        """Raises `ScenarioError` with every problem so far, if there is any."""
        if self.problems:
            raise ScenarioError(*self.problems)


def filled(section: S, **defaults: Any) -> S:
    """`section`, with `defaults` for the keys that were not given."""
    missing = {name: value for name, value in defaults.items() if getattr(section, name) is None}
    return section.model_copy(update=missing) if missing else section
