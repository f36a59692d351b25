"""The files that commands write. Each is checked before any work is done."""

from pathlib import Path
from typing import Annotated

import typer

from simdist.cli.failure import remark
from simdist.scenario.loading import find_file
from simdist.scenario.writing import check_output, check_suffix, is_our_page, write_whole

Force = Annotated[bool, typer.Option("--force", help="Let the output replace a file that is there.")]


def check(path: Path, force: bool, *scenarios: str | None) -> None:
    check_output(path, replace=force, inputs=[find_file(one) for one in scenarios if one is not None])


def check_scenario(path: Path, force: bool, *scenarios: str | None) -> None:
    check_suffix(path, ".yaml", ".yml")
    check(path, force, *scenarios)


def check_page(path: Path, force: bool, *scenarios: str | None) -> None:
    """A page that simdist wrote can be made again, so it is replaced unasked."""
    check_suffix(path, ".html", ".htm")
    check(path, force or is_our_page(path), *scenarios)


def write(path: Path, text: str) -> None:
    write_whole(text, path)
    remark(f"Wrote {path}")
