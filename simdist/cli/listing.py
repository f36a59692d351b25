"""`simdist list`."""

from typing import Annotated

import typer

from simdist.cli.failure import reporting_failure
from simdist.scenario.errors import refusal, suggest
from simdist.views.listing import LISTS
from simdist.views.terminal import show

Kind = Annotated[
    str | None, typer.Argument(metavar="|".join(LISTS), help="By default, all.", show_default=False)
]


def list_built_ins(kind: Kind = None) -> None:
    """List the built-in models, GPUs, presets and examples."""
    with reporting_failure():
        if kind is not None and kind.lower() not in LISTS:
            raise refusal("", f"there is no list of {kind!r}; {suggest(kind, LISTS)}")
        show(*(view() for name, view in LISTS.items() if kind is None or name == kind.lower()))
