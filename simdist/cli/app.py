"""The `simdist` command."""

import io
import sys
from typing import Annotated

import typer

from simdist import __version__
from simdist.cli import calibrate
from simdist.cli.collective import collective
from simdist.cli.explain import explain
from simdist.cli.importing import import_
from simdist.cli.listing import list_built_ins
from simdist.cli.plan import plan
from simdist.cli.predict import predict
from simdist.cli.report import report
from simdist.cli.search import search
from simdist.cli.sweep import sweep
from simdist.cli.validate import validate

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(predict)
app.command()(explain)
app.command()(sweep)
app.command()(search)
app.command()(plan)
app.command()(report)
app.command()(collective)
app.command()(validate)
app.command("import")(import_)
app.add_typer(calibrate.app, name="calibrate")
app.command("list")(list_built_ins)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"simdist {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Predicts how distributed training will scale, before you rent the GPUs."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every console has × and ■
    app(prog_name="simdist")
