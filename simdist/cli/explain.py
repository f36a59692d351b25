"""`simdist explain`."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from simdist.cli import arguments
from simdist.cli.arguments import loaded, overriding, source_of
from simdist.cli.running import remark
from simdist.errors import refusal
from simdist.files.writing import check_output, check_page_output
from simdist.prediction.arguments import checked_share
from simdist.scenario.loading import input_files, located
from simdist.scenario.schema import Scenario
from simdist.studies.explain.case import Case
from simdist.studies.explain.explanation import Explanation, case_of, explain_case, sized
from simdist.views.explanation import explanation_view
from simdist.views.prediction import name_of
from simdist.views.terminal import as_json, show

Files = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FIRST] FILE",
        help="A scenario or an example. Given two, the second is explained against the first.",
        show_default=False,
    ),
]
Gpus = Annotated[
    str | None, typer.Option("--gpus", metavar="8,16", help="One size, or two whose difference is explained.")
]
Efficiency = Annotated[
    str | None,
    typer.Option("--efficiency", metavar="90%", help="Find the least bandwidth and batch that reach it."),
]
Trace = Annotated[
    Path | None, typer.Option("--trace", metavar="OUT.json", help="Write a Chrome trace, for Perfetto.")
]
Plot = Annotated[
    Path | None, typer.Option("--plot", metavar="OUT.html", help="Plot the timeline as a web page.")
]


def explain(
    files: Files = None,
    model: arguments.Model = None,
    gpu: arguments.Gpu = None,
    preset: arguments.Preset = None,
    gpus: Gpus = None,
    assignments: arguments.Assignments = None,
    efficiency: Efficiency = None,
    trace: Trace = None,
    plot: Plot = None,
    force: arguments.Force = False,
    json: arguments.Json = False,
) -> None:
    """Say why a job is slow, and simulate each fix."""
    with overriding(assignments, model=model, gpu=gpu, preset=preset) as overrides:
        target = None if efficiency is None else checked_share(efficiency, "--efficiency")
        given: Sequence[str | None] = files or [None]
        sizes: Sequence[int | None] = [None] if gpus is None else arguments.read_gpu_counts(gpus)
        _refuse_more_than_two(given, sizes)
        scenarios = [_scenario(file, overrides) for file in given]
        _check_outputs(input_files(*scenarios), trace, plot, force)
        *first, case = _cases(given, scenarios, sizes, overrides)
        with located(source_of(given[-1]), overrides):
            explanation = explain_case(case, next(iter(first), None), target)
        _write_timeline(explanation, trace, plot)
        if json:
            print(as_json(explanation.to_dict()), end="")
        else:
            show(*explanation_view(explanation))
        if case.scenario.compare:
            remark("Explained as written; the compare block is for `simdist predict --compare`.")


def _refuse_more_than_two(files: Sequence[str | None], sizes: Sequence[int | None]) -> None:
    if len(files) > 2 or len(sizes) > 2:
        raise refusal(
            "--gpus" * (len(sizes) > 2),
            "a difference is explained between two; for more, use `simdist predict`",
        )


def _scenario(file: str | None, overrides: Mapping[str, Any]) -> Scenario:
    with loaded(file, overrides) as scenario:
        return scenario


def _cases(
    files: Sequence[str | None],
    scenarios: Sequence[Scenario],
    sizes: Sequence[int | None],
    overrides: Mapping[str, Any],
) -> list[Case]:
    """One, or two. With two files and two sizes, each file has its own."""
    cases = []
    for index, (file, scenario) in enumerate(zip(files, scenarios, strict=True)):
        own_sizes = sizes if len(files) == 1 else [sizes[index % len(sizes)]]
        with located(source_of(file), overrides):
            written = case_of(scenario)
            cases += [sized(written, size) for size in own_sizes]
    return cases


def _check_outputs(inputs: Collection[Path], trace: Path | None, plot: Path | None, force: bool) -> None:
    if trace and plot and os.path.realpath(trace) == os.path.realpath(plot):
        raise refusal("--trace", f"{trace} is also the file of --plot")
    if trace:
        check_output(trace, replace=force, inputs=inputs)
    if plot:
        check_page_output(plot, force=force, inputs=inputs)


def _write_timeline(explanation: Explanation, trace: Path | None, plot: Path | None) -> None:
    if trace:
        from simdist.views.chrome_trace import chrome_trace

        arguments.write(trace, chrome_trace(explanation.timeline))
    if plot:
        from simdist.views.figures.timeline import timeline_figure
        from simdist.views.page import page, table_rows  # plotly is slow to load

        below = f"<table>{table_rows([('', sentence) for sentence in explanation.summary])}</table>"
        figure = timeline_figure(explanation.timeline)
        html = page(name_of(explanation.prediction), "The simulated timeline", figure, "timeline", below)
        arguments.write(plot, html)
