"""`simdist plan`."""

from pathlib import Path
from typing import Annotated

import typer

import simdist
from simdist.cli import arguments
from simdist.cli.arguments import loaded, overriding
from simdist.cli.running import progress_bar, remark
from simdist.errors import refusal
from simdist.files.writing import check_page_output, check_scenario_output
from simdist.scenario.loading import input_files
from simdist.studies.search.choice import keeping
from simdist.views.plan import plan_view
from simdist.views.terminal import as_csv, as_json, show

File = Annotated[
    str, typer.Argument(metavar="FILE", help="A scenario with a plan, a trainer's file, or an example.")
]
Everything = Annotated[bool, typer.Option("--all", help="List every option, not only the best.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each option.")]
Plot = Annotated[
    Path | None, typer.Option("--plot", metavar="OUT.html", help="Plot cost against time as a web page.")
]
Output = Annotated[
    Path | None,
    typer.Option("-o", "--out", metavar="OUT.yaml", help="Write the recommended option as a scenario."),
]


def plan(
    file: File,
    gpu: arguments.Gpu = None,
    deadline: arguments.Deadline = None,
    budget: arguments.Budget = None,
    assignments: arguments.Assignments = None,
    everything: Everything = False,
    json: arguments.Json = False,
    csv: Csv = False,
    plot: Plot = None,
    output: Output = None,
    force: arguments.Force = False,
    workers: arguments.Workers = None,
    scheduler: arguments.Scheduler = None,
) -> None:
    """Find what to buy or rent, for a deadline or a budget."""
    with overriding(assignments, gpu=gpu, deadline=deadline, budget=budget) as overrides:
        arguments.check_one_format(json=json, csv=csv)
        with loaded(file, overrides) as scenario, progress_bar("Planning") as progress:
            if plot:
                check_page_output(plot, force=force, inputs=input_files(scenario))
            if output:
                check_scenario_output(output, force=force, inputs=input_files(scenario))
            result = simdist.plan(
                keeping(scenario, overrides), workers=workers, scheduler=scheduler, progress=progress
            )
        if json or csv:
            print(as_json(result.to_dict()) if json else as_csv(result.to_rows()), end="")
        else:
            show(*plan_view(result, everything=everything))
        if plot:
            from simdist.views.figures.cost import plan_page  # plotly is slow to load

            arguments.write(plot, plan_page(result))
        if output:
            if not result.recommended:
                raise refusal("-o", f"no option qualifies, so {output} is not written")
            remark(f"Wrote {result.recommended.save(output, force=force)}")
