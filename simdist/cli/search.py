"""`simdist search`."""

from pathlib import Path
from typing import Annotated

import typer

from simdist.cli import arguments
from simdist.cli.arguments import loaded, overriding
from simdist.cli.running import progress_bar, remark
from simdist.files.writing import check_scenario_output
from simdist.scenario.loading import input_files
from simdist.studies.search.branch_and_bound import MOST_SIMULATIONS
from simdist.studies.search.choice import layout_keys_in
from simdist.studies.search.search import search as run_search
from simdist.views.search import search_view
from simdist.views.terminal import as_csv, as_json, show

Gpus = Annotated[
    int | None,
    typer.Option("--gpus", min=1, max=10**9, metavar="N", help="Search on this many GPUs instead."),
]
Keep = Annotated[
    list[str] | None,
    typer.Option("--keep", metavar="KEY", help="Leave this key as the scenario has it. Repeatable."),
]
Top = Annotated[int, typer.Option("--top", min=1, metavar="N", help="How many layouts to show.")]
Simulations = Annotated[
    int, typer.Option("--simulations", min=1, metavar="N", help="The most simulations for one result.")
]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each layout.")]
Output = Annotated[
    Path | None, typer.Option("-o", "--out", metavar="OUT.yaml", help="Write the winner as a scenario.")
]


def search(
    file: arguments.File = None,
    model: arguments.Model = None,
    gpu: arguments.Gpu = None,
    preset: arguments.Preset = None,
    gpus: Gpus = None,
    assignments: arguments.Assignments = None,
    keep: Keep = None,
    top: Top = 5,
    simulations: Simulations = MOST_SIMULATIONS,
    output: Output = None,
    force: arguments.Force = False,
    json: arguments.Json = False,
    csv: Csv = False,
    workers: arguments.Workers = None,
    scheduler: arguments.Scheduler = None,
) -> None:
    """Find the fastest layouts that fit in memory."""
    with overriding(assignments, model=model, gpu=gpu, preset=preset) as overrides:
        arguments.check_one_format(json=json, csv=csv)
        with loaded(file, overrides) as scenario, progress_bar("Searching") as progress:
            if output:
                check_scenario_output(output, force=force, inputs=input_files(scenario))
            result = run_search(
                scenario,
                gpus=gpus,
                top=top,
                keep=[*arguments.read_words(",".join(keep or ())), *layout_keys_in(overrides)],
                simulations=simulations,
                workers=workers,
                scheduler=scheduler,
                progress=progress,
            )
        if json:
            print(as_json(result.to_dict()), end="")
        winner = result.winner  # refuses if there is none, though only after the JSON has said why
        if csv:
            print(as_csv(result.to_rows()), end="")
        elif not json:
            show(*search_view(result))
        if output:
            remark(f"Wrote {winner.save(output, force=force)}")
