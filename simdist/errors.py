"""Bad input, said so that the user can fix it, and simulations that cannot give a result."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec

_EXTRAS = {
    "torch": ("calibrating needs PyTorch, which is an extra", ["torch"]),
    "tokenizers": ("counting tokens needs the tokenizers library, which is an extra", ["tokenizers"]),
    "notebooks": ("sliders need ipywidgets and anywidget, which are an extra", ["ipywidgets", "anywidget"]),
}


@dataclass(frozen=True)
class Problem:
    """One fault: the dotted key (empty for a whole file), its cause, and where it was written."""

    key: str
    cause: str
    where: str = ""

    def __str__(self) -> str:
        return ": ".join(part for part in (self.where, self.key, self.cause) if part)


class ScenarioError(ValueError):
    """The input cannot be predicted. `problems` lists every fault found."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))

    def _render_traceback_(self) -> list[str]:
        """Jupyter shows this in place of a traceback: the fault is in the input, not in the code."""
        return [f"{type(self).__name__}: {problem}" for problem in self.problems]


class LayoutError(ScenarioError):
    """The numbers do not multiply out at this size; another number of GPUs may work."""


class SimulationError(RuntimeError):
    """A deadlock or a cost that is not a finite number. The message names the op."""


class TooIrregularError(Exception):
    """A workload has too little symmetry to be simulated in the time that was allowed for it."""


def refusal(where: object, cause: str) -> ScenarioError:
    """For a fault that is no key's: `where` is a file, an option or an argument."""
    return ScenarioError(Problem("", cause, str(where)))


@contextmanager
def refusing(where: object) -> Iterator[None]:
    """Raises a `ValueError` of the block as a refusal of `where`."""
    try:
        yield
    except ValueError as error:
        raise refusal(where, str(error)) from None


def in_one_line(problems: Iterable[Problem]) -> str:
    """For a table's cell, so without where they were written."""
    return "; ".join(str(replace(problem, where="")) for problem in problems)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint that names the valid choices that the word begins, or the nearest, or else all."""
    known = list(choices)
    begun = [choice for choice in known if word and choice.startswith(f"{word.lower()}-")]
    nearest = begun or difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.5)
    return f"did you mean {' or '.join(nearest)}?" if nearest else f"choose from {', '.join(known)}"


def require(extra: str) -> None:
    """Raises `ScenarioError`, saying how to install this extra, unless it is installed."""
    need, modules = _EXTRAS[extra]
    if not all(map(find_spec, modules)):
        cause = (
            f"{need}: run pip install '.[{extra}]' in a checkout of simdist, "
            f"or pip install 'simdist[{extra}] @ git+URL' with the repository's URL"
        )
        raise ScenarioError(Problem("", cause))
