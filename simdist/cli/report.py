"""`simdist report`."""

from pathlib import Path
from typing import Annotated

import typer

import simdist
from simdist.cli import arguments
from simdist.cli.arguments import loaded, overriding
from simdist.cli.running import progress_bar, remark
from simdist.files.writing import check_page_output
from simdist.scenario.loading import input_files
from simdist.studies.search.choice import keeping
from simdist.views.terminal import show, text

Out = Annotated[Path, typer.Option("-o", "--out", metavar="OUT.html", help="The web page to write.")]
Gpus = Annotated[
    str | None,
    typer.Option("--gpus", metavar="8,16,32", help="The job's size, or the sizes of its curve or its plan."),
]


def report(
    file: arguments.File = None,
    out: Out = Path("report.html"),
    model: arguments.Model = None,
    gpu: arguments.Gpu = None,
    preset: arguments.Preset = None,
    gpus: Gpus = None,
    deadline: arguments.Deadline = None,
    budget: arguments.Budget = None,
    assignments: arguments.Assignments = None,
    force: arguments.Force = False,
    workers: arguments.Workers = None,
    scheduler: arguments.Scheduler = None,
) -> None:
    """Write the recommendation and its evidence as a web page."""
    with overriding(
        assignments, model=model, gpu=gpu, preset=preset, deadline=deadline, budget=budget
    ) as overrides:
        sizes = None if gpus is None else arguments.read_gpu_counts(gpus)
        with loaded(file, overrides) as scenario, progress_bar("Simulating") as progress:
            check_page_output(out, force=force, inputs=input_files(scenario))
            result = simdist.report(
                keeping(scenario, overrides) if scenario.plan.model_fields_set else scenario,
                gpus=sizes,
                workers=workers,
                scheduler=scheduler,
                progress=progress,
            )
        show(text(result.headline, "bold"))
        arguments.write(out, result.html)
        if scenario.compare:
            remark("Reported as written; the compare block is for `simdist predict --compare`.")
