"""What the `simdist calibrate` commands share."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from simdist.cli.arguments import refusal
from simdist.cli.failure import reporting_failure

DeviceName = Annotated[str, typer.Option("--device", metavar="NAME", help="cuda, cuda:N or cpu.")]
Quick = Annotated[bool, typer.Option("--quick", help="Measure less, and more briefly.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output file if there is one.")]

_NO_TORCH = (
    "calibrating needs PyTorch, which is an extra: run pip install '.[torch]' in a checkout of simdist, "
    "or pip install 'simdist[torch] @ git+URL' with the repository's URL"
)


@contextmanager
def needing_torch() -> Iterator[None]:
    """Wraps a command's body, which imports from `simdist_calibration` only once it is inside.

    Like `reporting_failure`, it turns a `ScenarioError` into one line and exit status 2.
    """
    with reporting_failure():
        if importlib.util.find_spec("torch") is None:
            raise refusal("", _NO_TORCH)
        yield
