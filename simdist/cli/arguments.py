"""Options that commands share, and how their text is read."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from simdist.scenario.document import parse
from simdist.scenario.errors import Problem, ScenarioError, refusal
from simdist.scenario.keys import tidy_key
from simdist.scenario.loading import OVERRIDES
from simdist.scenario.numerals import check_list

File = Annotated[
    str | None,
    typer.Argument(metavar="FILE", help="A scenario file, or the name of an example.", show_default=False),
]
Model = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="A model from `simdist list models`.")
]
Gpu = Annotated[str | None, typer.Option("--gpu", metavar="NAME", help="A GPU from `simdist list gpus`.")]
Preset = Annotated[
    str | None, typer.Option("--preset", metavar="NAME", help="A machine from `simdist list presets`.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a dotted key; null unsets it. Repeatable."),
]
Compare = Annotated[bool, typer.Option("--compare", help="Run every combination of the compare block.")]
Deadline = Annotated[str | None, typer.Option("--deadline", metavar="TIME", help="Such as 30days, or none.")]
Budget = Annotated[str | None, typer.Option("--budget", metavar="AMOUNT", help="Such as 2.5M, or none.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Workers = Annotated[
    int | None,
    typer.Option("--workers", min=1, metavar="N", help="Processes to use. By default, all cores."),
]
Scheduler = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]


def check_one_format(*, json: bool, csv: bool) -> None:
    if json and csv:
        raise refusal("--csv", "cannot be combined with --json")


def read_overrides(named: dict[str, str | None], assignments: Iterable[str] | None) -> dict[str, Any]:
    """The keys given by options of their own, then by `--set`. The last word on a key holds."""
    overrides: dict[str, Any] = {key: name for key, name in named.items() if name is not None}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise refusal(OVERRIDES, f"expected KEY=VALUE, such as cluster.nodes=4, not {assignment!r}")
        overrides[tidy_key(key)] = read_value(key, value.strip())
    return overrides


def read_value(key: str, value: str) -> Any:
    if not value:  # more often an empty shell variable than a wish
        raise ScenarioError(Problem(key, "no value after `=`; write null to unset a key", OVERRIDES))
    if value.lower() in ("null", "~"):
        return None
    if not value.startswith(("{", "[", '"', "'")):
        return value
    try:
        return parse(value, OVERRIDES)
    except ScenarioError as error:
        raise ScenarioError(*(Problem(key, p.cause, OVERRIDES) for p in error.problems)) from None


def read_words(listed: str | None) -> list[str]:
    return (listed or "").replace(",", " ").split()


def check_values(items: Sequence[str], option: str) -> None:
    """Refuses an option's list, split at its commas, if it could also be read as other numbers."""
    try:
        check_list(items)
    except ValueError as error:
        raise refusal(option, str(error)) from None


def read_counts(listed: str, option: str, example: str) -> list[int]:
    words = read_words(listed)
    # A leading zero is what is left of a thousands separator: 1,024 must not mean 1 and 24.
    if not words or not all(word.isascii() and word.isdecimal() and word[0] != "0" for word in words):
        raise refusal(option, f"expected whole numbers from 1 up, such as {example}, not {listed!r}")
    if max(map(len, words)) > 9:
        raise refusal(option, "expected numbers below a billion")
    check_values(re.split(r",|(?<=\d) +(?=\d)", listed), option)  # a space may stand for a comma
    return [int(word) for word in words]


def read_gpu_counts(counts: str) -> list[int]:
    return read_counts(counts, "--gpus", "1,8,1024")
