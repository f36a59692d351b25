"""Predicts every point of a grid, and remembers those that are done."""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simdist.errors import Problem, ScenarioError, in_one_line, refusal
from simdist.files.fingerprints import Files, digest_of, file_digest, files_in
from simdist.files.tables import cell
from simdist.files.writing import locked
from simdist.job.resolve import resolve
from simdist.prediction.arguments import opened
from simdist.prediction.baselines.fit import BaselineFit, fit_baselines
from simdist.prediction.predict import predict_resolved
from simdist.scenario.loading import Source, input_files, to_mapping
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import Settings
from simdist.studies.grid import GPUS, Grid, GridPoint, answer_columns, label, make_grid
from simdist.studies.scaling import Point, Skipped, curve_warnings, gain
from simdist.studies.sweep_results import ResultsFile, Row, columns_of, result_in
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
        grid = make_grid(written, vary, compare, "vary")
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
    changes = list({repr(item): item for spot in grid.spots for item in spot.changes.items()}.values())
    digests = files_in([to_mapping(grid.base), *changes])
    inputs = input_files(grid.base).union(*(Settings({key: value}).files for key, value in changes))
    file = ResultsFile(out, inputs) if out else None
    with locked(out, "sweep") if out else nullcontext():
        results = _Results(grid, file, force)
        missing = [index for index in range(len(grid.spots)) if index not in results.known]
        if missing:
            with pool(workers, scheduler) as running:
                predict = partial(_result_at, grid.base, fit_baselines(grid.base))
                for task, result in running.as_finished(predict, (grid.spots[i] for i in missing), progress):
                    _check_unchanged(digests)
                    results.add(missing[task], result)
        return Sweep(results.finish(), reused=len(grid.spots) - len(missing))


class _Results:
    """By index in the grid; kept in the file too, if there is one."""

    def __init__(self, grid: Grid, file: ResultsFile | None, force: bool) -> None:
        self._grid, self._file = grid, file
        self.known: dict[int, Row] = {}
        if file:
            self._points = [_identity(grid.base, spot) for spot in grid.spots]
            of_a_curve = dict.fromkeys(_OF_A_CURVE if grid.curve_length else ())
            wanted = [self._entry(i, {GPUS: spot.gpus} | of_a_curve) for i, spot in enumerate(grid.spots)]
            stored = file.read(wanted, force)
            self.known = {index: stored[p] for index, p in enumerate(self._points) if p in stored}
            file.keep([self._entry(index, result) for index, result in self.known.items()])

    def add(self, index: int, result: Row) -> None:
        self.known[index] = result
        if self._file:
            self._file.add(*self._entry(index, result))

    def finish(self) -> list[Row]:
        rows = _finished(self._grid, [self.known[index] for index in sorted(self.known)])
        if self._file:
            self._file.write(list(zip(self._points, rows, strict=True)))
        return rows

    def _entry(self, index: int, result: Row) -> tuple[str, Row]:
        return self._points[index], _row(self._grid.spots[index], result)


def _result_at(base: Scenario, fit: BaselineFit, spot: GridPoint) -> Row:
    """A row of `predict --csv`, with values that a file gives back unchanged."""
    try:
        prediction, _ = predict_resolved(resolve(spot.scenario(base)), fit)
        row = Point(prediction, speedup=1, efficiency=1).to_row() | {"skipped": None}
    except ScenarioError as error:
        row = Skipped(spot.gpus, error.problems).to_row()
    # One point's failure, even one that is simdist's own fault, must not cost the others.
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        row = Skipped(spot.gpus, (Problem("", f"the simulation failed: {error}"),)).to_row()
    return result_in({column: cell(value) for column, value in row.items()})


def _row(spot: GridPoint, result: Row) -> Row:
    return answer_columns(spot.answers) | {key: label(value) for key, value in spot.values.items()} | result


def _finished(grid: Grid, results: list[Row]) -> list[Row]:
    if length := grid.curve_length:
        starts = range(0, len(results), length)
        results = [
            row for at in starts for row in _curve(grid.base, grid.spots[at], results[at : at + length])
        ]
    rows = [_row(spot, result) for spot, result in zip(grid.spots, results, strict=True)]
    blank = dict.fromkeys(columns_of(rows))
    return [blank | row for row in rows]


def _curve(base: Scenario, first: GridPoint, results: list[Row]) -> list[Row]:
    """Adds what only a whole curve shows."""
    working = [row for row in results if not row["skipped"]]
    if not working:
        return results
    scenario = replace(first, gpus=None).scenario(base)
    batches = [row["global_batch"] for row in working if row.get("global_batch")]
    warnings = " | ".join(curve_warnings(scenario, working[-1][GPUS], batches)) or None

    def completed(row: Row) -> Row:
        speedup, efficiency = gain(
            working[0][GPUS], working[0]["samples_per_s"], row[GPUS], row["samples_per_s"]
        )
        return (
            {GPUS: row[GPUS], "speedup": speedup, "efficiency": efficiency}
            | row
            | {"curve_warnings": warnings}
        )

    return [row if row["skipped"] else completed(row) for row in results]


def _identity(base: Scenario, spot: GridPoint) -> str:
    """The same wherever the answer must be: under another name or spelling, or in another folder."""
    try:
        described: object = to_mapping(spot.scenario(base)) | {"name": None}
    except ScenarioError as error:
        described = [spot.gpus, in_one_line(error.problems)]
    return "p" + digest_of(described)[:16]  # the letter keeps a spreadsheet from reading a number


def _check_unchanged(digests: Files) -> None:
    for path, digest in digests.items():
        if file_digest(path) != digest:
            raise refusal(path, "changed while the sweep was running")
