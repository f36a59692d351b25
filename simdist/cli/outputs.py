"""The files that commands write. Each is checked before any work is done."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from simdist.cli.failure import remark
from simdist.scenario.loading import find_file
from simdist.scenario.writing import (
    check_output,
    check_page_output,
    check_scenario_output,
    write_whole,
)

Force = Annotated[bool, typer.Option("--force", help="Let the output replace a file that is there.")]


def check(path: Path, force: bool, *scenarios: str | None) -> None:
    check_output(path, replace=force, inputs=_files(scenarios))


def check_scenario(path: Path, force: bool, *scenarios: str | None) -> None:
    check_scenario_output(path, force=force, inputs=_files(scenarios))


def check_page(path: Path, force: bool, *scenarios: str | None) -> None:
    check_page_output(path, force=force, inputs=_files(scenarios))


def _files(scenarios: Iterable[str | None]) -> list[Path]:
    return [find_file(one) for one in scenarios if one is not None]


def write(path: Path, text: str) -> None:
    write_whole(text, path)
    remark(f"Wrote {path}")
