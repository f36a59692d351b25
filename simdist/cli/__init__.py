"""The `simdist` command: arguments in, views out."""

import io
import shlex
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from simdist.advice import in_a_terminal
from simdist.cli.running import reporting_failure
from simdist.errors import refusal
from simdist.files.versions import RELEASE
from simdist.garbage import spare_the_collector

# By name: its module in this package, and its function or group there.
COMMANDS = {
    "predict": ("predict", "predict"),
    "explain": ("explain", "explain"),
    "sweep": ("sweep", "sweep"),
    "search": ("search", "search"),
    "plan": ("plan", "plan"),
    "report": ("report", "report"),
    "collective": ("collective", "collective"),
    "validate": ("validate", "validate"),
    "import": ("importing", "import_"),
    "capture": ("capture", "capture"),
    "calibrate": ("calibrate", "app"),
    "list": ("listing", "list_built_ins"),
}
_OF_ONE_SCENARIO = ("predict", "sweep", "search", "plan", "report")


def main() -> None:
    """Runs the command that `sys.argv` names, and exits with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every console has × and ≈
    spare_the_collector()
    named = [word for word in sys.argv[1:2] if word in COMMANDS]  # it need not wait for the others to load
    application(named or COMMANDS)(prog_name="simdist")


def application(names: Iterable[str] = COMMANDS) -> typer.Typer:
    """The command line with these commands, whose modules it imports."""
    app = typer.Typer(
        cls=_Commands,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name in names:
        module, attribute = COMMANDS[name]
        command = getattr(import_module(f"simdist.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, cls=_OfOneFile if name in _OF_ONE_SCENARIO else None)(command)
    return app


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with reporting_failure(), in_a_terminal():
            return super().invoke(ctx)


class _OfOneFile(TyperCommand):
    allow_extra_args = True  # so as to refuse them with advice

    def invoke(self, ctx: Any) -> Any:
        if ctx.args:
            files = shlex.join([ctx.params["file"], *ctx.args])
            advice = f"to make one job of several, run `simdist import {files} --out job.yaml`"
            raise refusal(ctx.args[0], f"`simdist {self.name}` takes one file; {advice}")
        return super().invoke(ctx)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"simdist {RELEASE}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Predicts how distributed training will scale, before you rent the GPUs."""
