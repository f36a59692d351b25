"""Puts a report together."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from simdist.analysis.given import Budget, Deadline, limits, opened
from simdist.analysis.pooling.workers import Progress, Scheduler
from simdist.analysis.reporting.report import Report, Study, gather
from simdist.scenario.loading import Source, input_files
from simdist.scenario.writing import check_page_output, write_whole
from simdist.views.notes import notes
from simdist.views.page import render
from simdist.views.prediction import name_of
from simdist.views.report import assumptions, costs, job
from simdist.views.report.front import front_of
from simdist.views.report.pieces import Section
from simdist.views.report.trust import trust


@dataclass(frozen=True)
class Document:
    """A report as a web page that needs no network."""

    headline: str
    html: str = field(repr=False)
    inputs: frozenset[Path] = field(repr=False, compare=False)

    def save(self, out: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Only `force` replaces a file that is not a page of simdist's, and nothing replaces an input."""
        path = Path(out)
        check_page_output(path, force=force, inputs=self.inputs)
        write_whole(self.html, path)
        return path


def report(
    scenario: Source,
    *,
    gpus: int | Iterable[int] | None = None,
    deadline: Deadline = None,
    budget: Budget = None,
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
) -> Document:
    """The report of a scenario, or of its plan if it has a `plan` block, a `deadline` or a `budget`.

    `gpus` are the sizes of the plan or of the curve. One size alone is the job's.
    """
    with opened(scenario, limits(deadline, budget)) as loaded:
        found = gather(loaded, gpus, workers, scheduler, progress)
    return Document(found.headline, report_page(found), input_files(loaded))


def report_page(found: Report) -> str:
    study, plan = found.study, found.plan
    return render(
        "report.html",
        title=found.scenario.name or (name_of(study.explanation.prediction) if study else "A plan"),
        front=front_of(found),
        sections=list(_sections(found)),
        leading=study and assumptions.leading(study),
        rest=study and assumptions.the_rest(study),
        origins=study and assumptions.origins(study),
        candidates=assumptions.candidates(found.scenario.plan),
        plan_assumed=plan and "; ".join(f"{key}: {value}" for key, value in plan.assumed.items()),
        warnings=plan.warnings if plan else study and _warnings(study),
        trust=study and list(trust(study, is_planned=plan is not None)),
    )


def _sections(found: Report) -> Iterator[Section]:
    study, plan = found.study, found.plan
    if study:
        yield job.scaling(study, plan)
        yield job.breakdown(study)
        yield job.fullness(study.explanation.prediction)
        yield job.timeline(study.explanation)
    if plan:
        yield costs.plan_costs(plan, found.option)
    elif study:
        yield costs.job_costs(study)
    if study:
        yield from job.faults(study.explanation)
        yield job.fixes(study)


def _warnings(study: Study) -> list[str]:
    return [words for kind, words in notes([study.curve]) if kind == "warning"]
