"""What the `simdist calibrate` commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from simdist.cli.failure import reporting_failure
from simdist.scenario.extras import require

DeviceName = Annotated[str, typer.Option("--device", metavar="NAME", help="cuda, cuda:N or cpu.")]
Quick = Annotated[bool, typer.Option("--quick", help="Measure less, and more briefly.")]


@contextmanager
def needing_torch() -> Iterator[None]:
    """Wraps a command's body, which imports from `simdist_calibration` only once it is inside.

    Like `reporting_failure`, it turns a `ScenarioError` into one line and exit status 2.
    """
    with reporting_failure():
        require("torch")
        yield
