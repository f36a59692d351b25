"""Predicts every point of a grid, and remembers those that are done."""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simdist.errors import Problem, ScenarioError, in_one_line, refusal
from simdist.files.fingerprints import Files, digest_of, file_digest, files_in
from simdist.files.tables import cell
from simdist.files.writing import locked
from simdist.prediction.arguments import opened
from simdist.prediction.baselines.fit import BaselineFit, fit_baselines
from simdist.scenario.loading import Source, input_files, to_mapping
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import Settings
from simdist.studies.grid import GPUS, Grid, GridPoint, Variant, read_grid
from simdist.studies.scaling import Point, Skipped, curve_warnings, gain, predict_size
from simdist.studies.sweep_results import ResultsFile, Row, StoredPoint, columns_of, result_in
from simdist.workers import Progress, Scheduler, pool

if TYPE_CHECKING:
    import pandas as pd


_OF_A_CURVE = ("speedup", "efficiency", "curve_warnings")


@dataclass(frozen=True)
class Sweep:
    rows: list[Row]  # in the grid's order, all with the same columns; those before `gpus` were varied
    reused: int


def sweep(
    scenario: Source,
    vary: Mapping[str, Iterable[Any]],
    *,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
    compare: bool = False,
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
) -> "pd.DataFrame":
    """A row for each combination of the values in `vary`, whose keys are dotted keys or `gpus`.

    A point that cannot work has its reason in `skipped`. Given `out`, a CSV file, each point is saved as it
    finishes, and those already there are reused. It is refused while another sweep writes it.
    """
    import pandas as pd

    with opened(scenario) as written:
        grid = read_grid(written, vary, compare, "vary")
        path = None if out is None else Path(out)
        return pd.DataFrame(run_sweep(grid, path, force, workers, scheduler, progress).rows)


def run_sweep(
    grid: Grid,
    out: Path | None,
    force: bool,
    workers: int | None,
    scheduler: Scheduler,
    progress: Progress | None,
) -> Sweep:
    """Predicts the points that `out` does not hold, and saves each there as it finishes."""
    changes = list({repr(item): item for one in grid.variants for item in one.changes.items()}.values())
    digests = files_in([to_mapping(grid.base), *changes])
    inputs = input_files(grid.base).union(*(Settings({key: value}).files for key, value in changes))
    points = grid.points()
    file = ResultsFile(out, inputs) if out else None
    with locked(out, "sweep") if out else nullcontext():
        results = file.resume(_entries(grid), force) if file else {}
        missing = [index for index in range(len(points)) if index not in results]
        if missing:
            with pool(workers, scheduler) as running:
                predict = partial(_result_at, grid.base, fit_baselines(grid.base))
                for task, result in running.as_finished(predict, (points[i] for i in missing), progress):
                    _check_unchanged(digests)
                    results[missing[task]] = result
                    if file:
                        file.add(missing[task], result)
        rows = _rows(grid, [results[index] for index in range(len(points))])
        if file:
            file.write(dict(enumerate(rows)))
    return Sweep(rows, reused=len(points) - len(missing))


def _result_at(base: Scenario, fit: BaselineFit, point: GridPoint) -> Row:
    """A row of `predict --csv`, with values that a file gives back unchanged."""
    try:
        outcome = predict_size(point.variant.scenario(base), point.gpus, fit)
    except ScenarioError as error:
        outcome = Skipped(point.gpus, error.problems)
    # One point's failure, even one that is simdist's own fault, must not cost the others.
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        outcome = Skipped(point.gpus, (Problem("", f"the simulation failed: {error}"),))
    size = outcome if isinstance(outcome, Skipped) else Point(outcome, speedup=1, efficiency=1)
    row = {"skipped": None} | size.to_row()
    # Excel misreads `×` in a CSV, and would save it beside a user's own accents in two encodings at once.
    return result_in({column: cell(value).replace("×", "x") for column, value in row.items()})


def _rows(grid: Grid, results: list[Row]) -> list[Row]:
    """The results of all the points, named by their variants, and all with the same columns."""
    rows, length = [], len(grid.sizes)
    for index, variant in enumerate(grid.variants):
        curve = results[index * length : (index + 1) * length]
        if None not in grid.sizes:
            curve = _as_curve(grid.base, variant, curve)
        rows += [variant.columns | result for result in curve]
    blank = dict.fromkeys(columns_of(rows))
    return [blank | row for row in rows]


def _as_curve(base: Scenario, variant: Variant, results: list[Row]) -> list[Row]:
    """Adds what only a whole curve shows."""
    working = [row for row in results if not row["skipped"]]
    if not working:
        return results
    first, last = working[0], working[-1]
    batches = [row["global_batch"] for row in working if row.get("global_batch")]
    warnings = " | ".join(curve_warnings(variant.scenario(base), last[GPUS], batches)) or None

    def completed(row: Row) -> Row:
        speedup, efficiency = gain(first[GPUS], first["samples_per_s"], row[GPUS], row["samples_per_s"])
        leading = {GPUS: row[GPUS], "speedup": speedup, "efficiency": efficiency}
        return leading | row | {"curve_warnings": warnings}

    return [row if row["skipped"] else completed(row) for row in results]


def _entries(grid: Grid) -> list[StoredPoint]:
    of_a_curve = dict.fromkeys(() if None in grid.sizes else _OF_A_CURVE)
    return [
        StoredPoint(_identity(grid.base, point), point.variant.columns, {GPUS: point.gpus} | of_a_curve)
        for point in grid.points()
    ]


def _identity(base: Scenario, point: GridPoint) -> str:
    """The same wherever the answer must be: under another name or spelling, or in another folder."""
    try:
        described: object = to_mapping(point.scenario(base)) | {"name": None, "compare": {}}
    except ScenarioError as error:
        described = [point.gpus, in_one_line(error.problems)]
    return "p" + digest_of(described)[:16]  # the letter keeps a spreadsheet from reading a number


def _check_unchanged(digests: Files) -> None:
    for path, digest in digests.items():
        if file_digest(path) != digest:
            raise refusal(path, "changed while the sweep was running")
