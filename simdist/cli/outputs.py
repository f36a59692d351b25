"""The files that commands write. Each is checked once the inputs are known, before any work is done."""

from pathlib import Path
from typing import Annotated

import typer

from simdist.cli.failure import remark
from simdist.scenario.writing import write_whole

Force = Annotated[bool, typer.Option("--force", help="Let the output replace any file but an input.")]


def write(path: Path, text: str) -> None:
    write_whole(text, path)
    remark(f"Wrote {path}")
