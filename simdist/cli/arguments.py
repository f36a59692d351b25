"""What commands share: their options, the scenario that they are given, and the files that they write."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from simdist.cli.running import remark
from simdist.errors import Problem, ScenarioError, refusal, refusing
from simdist.files.writing import write_whole
from simdist.files.yaml_reader import parse
from simdist.formatting import tidy_key
from simdist.prediction.arguments import limits, opened
from simdist.scenario.loading import OVERRIDES, Source
from simdist.scenario.schema import Scenario
from simdist.units import check_list

File = Annotated[
    str | None,
    typer.Argument(
        metavar="FILE", help="A scenario, a trainer's file, or the name of an example.", show_default=False
    ),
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
Force = Annotated[bool, typer.Option("--force", help="Let the output replace any file but an input.")]

_KEYS = {  # that options of their own stand for
    "model": "model.name",
    "gpu": "cluster.gpu",
    "preset": "cluster.preset",
    "deadline": "plan.deadline",
    "budget": "plan.budget",
}
_SUPPLIED_BY = {"model": "--model", "cluster": "--gpu or --preset"}


@contextmanager
def overriding(assignments: Iterable[str] | None, **options: str | None) -> Iterator[dict[str, Any]]:
    """The dotted keys that `--set` and these options give. A fault in the block names the option as typed."""
    given = {name: value for name, value in options.items() if value is not None}
    with naming_options({_KEYS[name]: f"--{name}" for name in given}):
        named = {_KEYS[name]: value for name, value in given.items()}
        yield named | read_overrides(assignments) | limits(given.get("deadline"), given.get("budget"))


@contextmanager
def naming_options(by_key: Mapping[str, str]) -> Iterator[None]:
    """Makes a fault in one of these keys a fault of its option."""
    try:
        yield
    except ScenarioError as error:
        problems = (Problem("", p.cause, by_key[p.key]) if p.key in by_key else p for p in error.problems)
        raise ScenarioError(*problems) from None


def check_one_format(*, json: bool, csv: bool) -> None:
    """Refuses `--json` together with `--csv`."""
    if json and csv:
        raise refusal("--csv", "cannot be combined with --json")


def read_overrides(assignments: Iterable[str] | None) -> dict[str, Any]:
    """The dotted keys of `--set`. The last word on a key holds."""
    overrides: dict[str, Any] = {}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise refusal(OVERRIDES, f"expected KEY=VALUE, such as cluster.nodes=4, not {assignment!r}")
        overrides[tidy_key(key)] = read_value(key, value.strip())
    return overrides


def read_value(key: str, value: str) -> Any:
    """What follows `KEY=`: None for null, YAML if it opens a bracket or a quotation, or else text."""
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
    """The words between commas and spaces."""
    return (listed or "").replace(",", " ").split()


def read_counts(listed: str, option: str, example: str) -> list[int]:
    """The whole numbers that an option lists. Refuses a list that could be read in two ways."""
    words = read_words(listed)
    # A leading zero is what is left of a thousands separator: 1,024 must not mean 1 and 24.
    if not words or not all(word.isascii() and word.isdecimal() and word[0] != "0" for word in words):
        raise refusal(option, f"expected whole numbers from 1 up, such as {example}, not {listed!r}")
    if max(map(len, words)) > 9:
        raise refusal(option, "expected numbers below a billion")
    with refusing(option):
        check_list(re.split(r",|(?<=\d) +(?=\d)", listed))  # a space may stand for a comma
    return [int(word) for word in words]


def read_gpu_counts(counts: str) -> list[int]:
    """The sizes in `--gpus`, in the order given."""
    return read_counts(counts, "--gpus", "1,8,1024")


def source_of(file: str | None) -> Source:
    """The file, or an empty scenario for the options to fill."""
    return {} if file is None else file


@contextmanager
def loaded(file: str | None, overrides: Mapping[str, Any]) -> Iterator[Scenario]:
    """The scenario with its overrides. A fault in the block is located in the file or at `--set`."""
    if file is None and not overrides:
        raise refusal("", "give a scenario file, an example (simdist list examples), or --model and --gpu")
    try:
        with opened(source_of(file), overrides, OVERRIDES) as scenario:
            yield scenario
    except ScenarioError as error:
        raise type(error)(*(_with_options(problem, file) for problem in error.problems)) from None


def _with_options(problem: Problem, file: str | None) -> Problem:
    """Says how a command supplies what is missing, since a trainer's file has no place for it."""
    if problem.key not in _SUPPLIED_BY or not problem.cause.startswith("missing; name"):
        return problem
    if problem.key == "model" and file and _only_distributes(file):
        cause = (
            "missing; this file says how a job is distributed, and names no model. Give --model, or join "
            f"your trainer's file to it with `simdist import TRAINER.yaml {file} --out job.yaml`"
        )
        return replace(problem, cause=cause)
    return replace(problem, cause=f"{problem.cause}, or give {_SUPPLIED_BY[problem.key]}")


def _only_distributes(file: str) -> bool:
    """Whether it is accelerate's or DeepSpeed's."""
    from simdist.importing import deepspeed
    from simdist.importing.read_files import read_file

    with suppress(ScenarioError, OSError):
        if Path(file).is_file():  # a pipe cannot be read twice
            result = read_file(Path(file))
            return result.kind == deepspeed.KIND or result.facts.get("trainer") == "accelerate"
    return False


def write(path: Path, text: str) -> None:
    """Writes the file whole, and says so."""
    write_whole(text, path)
    remark(f"Wrote {path}")
