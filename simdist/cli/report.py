"""`simdist report`."""

from pathlib import Path
from typing import Annotated

import typer

import simdist
from simdist.cli import arguments, spreading
from simdist.cli.arguments import refusal
from simdist.cli.failure import remark, reporting_failure
from simdist.cli.plan import Budget, Deadline, lifted
from simdist.job.resolve import NAME_CHECKS
from simdist.scenario.loading import Source, find_file, load, located
from simdist.views.terminal import show, text

_OUR_MARK, _MARK_WITHIN_BYTES = b'<meta name="generator" content="simdist ', 300

Out = Annotated[Path, typer.Option("-o", "--out", metavar="OUT.html", help="The web page to write.")]
Gpus = Annotated[
    str | None,
    typer.Option("--gpus", metavar="8,16,32", help="The job's size, or the sizes of its curve or its plan."),
]
Force = Annotated[bool, typer.Option("--force", help="Replace a page that simdist did not write.")]


def report(
    file: arguments.File = None,
    out: Out = Path("report.html"),
    model: arguments.Model = None,
    gpu: arguments.Gpu = None,
    preset: arguments.Preset = None,
    gpus: Gpus = None,
    deadline: Deadline = None,
    budget: Budget = None,
    assignments: arguments.Assignments = None,
    force: Force = False,
    workers: spreading.Workers = None,
    scheduler: spreading.Scheduler = None,
) -> None:
    """Write a page to send or print: the recommendation, the evidence and the assumptions."""
    limits = {"plan.deadline": deadline, "plan.budget": budget}
    named = {"model.name": model, "cluster.gpu": gpu, "cluster.preset": preset} | limits
    with reporting_failure(named):
        overrides = arguments.read_overrides(named, assignments) | lifted(limits)
        sizes = None if gpus is None else arguments.read_gpu_counts(gpus)
        if file is None and not overrides:
            raise refusal("", arguments.NO_SCENARIO)
        arguments.check_page_path(out, "-o", None if file is None else find_file(file))
        if not _is_ours(out):
            arguments.check_output(out, force)
        source: Source = {} if file is None else file
        scenario = load(source, overrides, NAME_CHECKS)
        with located(source, overrides), spreading.progress_bar("Simulating") as progress:
            found = simdist.report(
                scenario, gpus=sizes, workers=workers, scheduler=scheduler, progress=progress
            )
        show(text(found.headline, "bold"))
        arguments.write_page(out, "-o", found.html)
        if scenario.compare:
            remark("Reported as written; the compare block is for `simdist predict --compare`.")


def _is_ours(path: Path) -> bool:
    """Whether nothing would be lost: the file is an earlier page of simdist's, or is empty."""
    try:
        with path.open("rb") as page:
            start = page.read(_MARK_WITHIN_BYTES)
    except OSError:
        return False
    return not start or _OUR_MARK in start
