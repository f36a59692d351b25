"""`simdist validate`."""

from pathlib import Path
from typing import Annotated

import typer

from simdist.cli import arguments
from simdist.cli.running import progress_bar
from simdist.errors import refusal
from simdist.files.writing import check_page_output
from simdist.views.terminal import as_csv, as_json, show

Table = Annotated[
    Path | None,
    typer.Argument(
        metavar="TABLE.csv", help="Your own runs. By default, the published ones.", show_default=False
    ),
]
AsFitted = Annotated[
    bool, typer.Option("--as-fitted", help="Use the shipped constants, which have seen the published runs.")
]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each run in each mode.")]
Plot = Annotated[
    Path | None, typer.Option("--plot", metavar="OUT.html", help="Plot predicted against measured.")
]


def validate(
    table: Table = None,
    as_fitted: AsFitted = False,
    json: arguments.Json = False,
    csv: Csv = False,
    plot: Plot = None,
    force: arguments.Force = False,
    workers: arguments.Workers = None,
    scheduler: arguments.Scheduler = None,
) -> None:
    """Score predictions against measured runs."""
    # pandas and plotly are slow to load.
    from simdist.studies.validate.validation import run_trials, scored, trials_for
    from simdist.views.figures.validation import validation_page
    from simdist.views.validation import validation_view

    arguments.check_one_format(json=json, csv=csv)
    trials = trials_for(table, as_fitted=as_fitted)
    if plot:
        named = {path for trial in trials for run in trial.scored for path in run.files}
        check_page_output(plot, force=force, inputs=[table, *named] if table else ())
    with progress_bar("Predicting") as progress:
        outcomes = run_trials(trials, workers, scheduler, progress)
    validation = scored(outcomes, shipped=table is None, as_fitted=as_fitted)
    if json:
        print(as_json(validation.to_dict()), end="")
    elif csv:
        print(as_csv(validation.to_dict()["runs"]), end="")
    else:
        show(*validation_view(validation))
    if plot:
        arguments.write(plot, validation_page(validation))
    if (validation.runs["refusal"] != "").all():
        raise refusal(table, "every run was refused, so nothing was scored")
