"""`simdist validate`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from simdist.cli import arguments
from simdist.cli.failure import reporting_failure
from simdist.views.export import as_csv, as_json
from simdist.views.terminal import show

Table = Annotated[
    Path | None,
    typer.Argument(
        metavar="TABLE.csv", help="Your own runs. By default, the published ones.", show_default=False
    ),
]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each run in each mode.")]
Plot = Annotated[
    Path | None, typer.Option("--plot", metavar="OUT.html", help="Plot predicted against measured.")
]
Workers = Annotated[
    int | None, typer.Option("--workers", min=1, help="Processes to use. By default, all cores.")
]


def validate(
    table: Table = None,
    json: arguments.Json = False,
    csv: Csv = False,
    plot: Plot = None,
    workers: Workers = None,
) -> None:
    """Score predictions against measured runs."""
    # Only this command needs pandas, plotly and progress bars, which are slow to load.
    from rich.progress import Progress

    from simdist.analysis.validation import score, trials_for
    from simdist.views.validation import validation_view
    from simdist.views.validation_plot import validation_page

    with reporting_failure():
        if json and csv:
            raise arguments.refusal("--csv", "cannot be combined with --json")
        if plot:
            arguments.check_page_path(plot, "--plot", table if table and table.exists() else None)
        trials, console = trials_for(table), Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Predicting", total=len(trials))
            validation = score(trials, workers, shipped=table is None, advance=lambda: progress.advance(task))
        if json:
            print(as_json(validation.to_dict()), end="")
        elif csv:
            print(as_csv(validation.to_dict()["runs"]), end="")
        else:
            show(*validation_view(validation))
        if plot:
            arguments.write_page(plot, "--plot", validation_page(validation))
