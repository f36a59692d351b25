"""`simdist predict`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from simdist.cli import arguments
from simdist.cli.arguments import loaded, overriding
from simdist.cli.running import remark
from simdist.errors import ScenarioError, refusal
from simdist.files.writing import check_page_output
from simdist.prediction.predict import Prediction
from simdist.scenario.loading import input_files
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import Settings
from simdist.studies.scaling import Curve, scale, to_dicts, to_rows
from simdist.views.curves import comparison_view, curve_view
from simdist.views.prediction import fit_lines, name_of, prediction_notes, prediction_view
from simdist.views.terminal import as_csv, as_json, show

_PLOTTED_HALVINGS = 6

Gpus = Annotated[str | None, typer.Option("--gpus", metavar="1,2,4", help="The sizes of a scaling curve.")]
Exact = Annotated[bool, typer.Option("--exact", help="Simulate every rank, folding none. Slower.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each size.")]
Plot = Annotated[
    Path | None, typer.Option("--plot", metavar="OUT.html", help="Plot the curve as a web page.")
]
PlotMemory = Annotated[
    Path | None,
    typer.Option("--plot-memory", metavar="OUT.html", help="Plot memory over the step as a web page."),
]


def predict(
    file: arguments.File = None,
    model: arguments.Model = None,
    gpu: arguments.Gpu = None,
    preset: arguments.Preset = None,
    gpus: Gpus = None,
    assignments: arguments.Assignments = None,
    compare: arguments.Compare = False,
    exact: Exact = False,
    json: arguments.Json = False,
    csv: Csv = False,
    plot: Plot = None,
    plot_memory: PlotMemory = None,
    force: arguments.Force = False,
) -> None:
    """Predict speed and memory, at one size or along a curve."""
    with overriding(assignments, model=model, gpu=gpu, preset=preset) as overrides:
        sizes = None if gpus is None else arguments.read_gpu_counts(gpus)
        arguments.check_one_format(json=json, csv=csv)
        if plot_memory:
            _check_memory_plot(plot_memory, plot, is_one_job=not compare and len(sizes or ()) <= 1)
        with loaded(file, overrides) as scenario:
            for out in filter(None, (plot, plot_memory)):
                check_page_output(out, force=force, inputs=input_files(scenario))
            curves = scale(scenario, sizes, compare=compare, exact=exact)
            _print(curves, json=json, csv=csv, as_list=compare or sizes is not None)
            _refuse_if_nothing_works(curves)
            if plot:
                plotted = (
                    curves if sizes else scale(scenario, _halvings(curves), compare=compare, exact=exact)
                )
                _write_plot(plotted, plot)
            if plot_memory:
                _write_memory_plot(curves[0].points[0].prediction, plot_memory)
        _remark_on_comparison(scenario, overrides, compare)


def _check_memory_plot(path: Path, plot: Path | None, *, is_one_job: bool) -> None:
    if not is_one_job:
        raise refusal("--plot-memory", "it draws one job; give at most one size, and no --compare")
    if plot and os.path.realpath(plot) == os.path.realpath(path):
        raise refusal("--plot-memory", f"{path} is also the file of --plot")


def _print(curves: Sequence[Curve], *, json: bool, csv: bool, as_list: bool) -> None:
    first, works = curves[0], any(curve.points for curve in curves)
    if not works and not (as_list and (json or csv)):
        return
    if json:
        print(as_json(to_dicts(curves) if as_list else first.points[0].prediction.to_dict()), end="")
    elif csv:
        print(as_csv(to_rows(curves)), end="")
    elif first.choices:
        show(*comparison_view(curves, _name(curves)))
    elif len(first.sizes) > 1:
        show(*curve_view(first))
    else:
        show(*prediction_view(first.points[0].prediction))


def _refuse_if_nothing_works(curves: Sequence[Curve]) -> None:
    if not any(curve.points for curve in curves):
        problems = [problem for curve in curves for size in curve.skipped for problem in size.problems]
        raise ScenarioError(*dict.fromkeys(problems))


def _halvings(curves: Sequence[Curve]) -> list[int]:
    """Sizes to plot when none were asked for: the scenario's own, and those that lead up to it."""
    largest = max(point.gpus for curve in curves for point in curve.points)
    return [max(largest >> halvings, 1) for halvings in range(_PLOTTED_HALVINGS + 1)]


def _write_plot(curves: Sequence[Curve], path: Path) -> None:
    from simdist.views.figures.curves import plot_page  # plotly is slow to load

    arguments.write(path, plot_page(curves, _name(curves)))


def _write_memory_plot(prediction: Prediction, path: Path) -> None:
    from simdist.views.figures.memory import memory_timeline_figure
    from simdist.views.page import page, table_rows

    caption = " ".join(line.plain for line in fit_lines(prediction))
    below = f'<table class="notes">{table_rows(prediction_notes(prediction))}</table>'
    arguments.write(
        path, page(name_of(prediction), caption, memory_timeline_figure(prediction), "memory", below)
    )


def _name(curves: Sequence[Curve]) -> str:
    return " / ".join(dict.fromkeys(name_of(point.prediction) for curve in curves for point in curve.points))


def _remark_on_comparison(scenario: Scenario, overrides: Mapping[str, Any], compare: bool) -> None:
    if scenario.compare and not compare:
        remark(f"Predicted as written; add --compare to vary {' and '.join(scenario.compare)}.")
    elif compare:
        varied = {key for answers in scenario.compare.values() for keys in answers.values() for key in keys}
        for key in sorted(varied & Settings(overrides).values.keys()):
            remark(f"Your {key} does not hold in the answers of the comparison that set it themselves.")
