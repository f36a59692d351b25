"""`simdist sweep`."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from simdist.cli import arguments
from simdist.cli.arguments import loaded, overriding
from simdist.cli.running import BAD_INPUT, progress_bar, remark
from simdist.errors import Problem, ScenarioError, refusal, refusing
from simdist.formatting import counted, tidy_key
from simdist.studies.grid import GPUS, read_grid
from simdist.studies.sweep import Sweep, run_sweep
from simdist.units import check_list
from simdist.views.curves import notes_view, sweep_view
from simdist.views.terminal import as_csv, as_json, show

_VARY = "--vary"
_PIECES = re.compile(r"""(?<![^\s,:\[{])("(\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)  # a quotation is one piece

Vary = Annotated[
    list[str] | None,
    typer.Option(_VARY, metavar="KEY=A,B,C", help="A dotted key or gpus, and the values to try. Repeatable."),
]
Gpus = Annotated[str | None, typer.Option("--gpus", metavar="1,2,4", help="Short for --vary gpus=1,2,4.")]
Out = Annotated[
    Path | None,
    typer.Option(
        "-o", "--out", metavar="OUT.csv", help="Save each point here, and reuse those that are there."
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Overwrite whatever in OUT.csv is not of this sweep.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each point.")]


def sweep(
    file: arguments.File = None,
    vary: Vary = None,
    gpus: Gpus = None,
    compare: arguments.Compare = False,
    model: arguments.Model = None,
    gpu: arguments.Gpu = None,
    preset: arguments.Preset = None,
    assignments: arguments.Assignments = None,
    out: Out = None,
    force: Force = False,
    json: arguments.Json = False,
    csv: Csv = False,
    workers: arguments.Workers = None,
    scheduler: arguments.Scheduler = None,
) -> None:
    """Predict every combination of the values given for some keys."""
    with overriding(assignments, model=model, gpu=gpu, preset=preset) as overrides:
        arguments.check_one_format(json=json, csv=csv)
        if not (vary or compare) and gpus is None:
            raise refusal("", "say what to vary, as in --vary training.micro_batch=16,32,64")
        values = _read_varied([*(vary or ()), *([] if gpus is None else [f"{GPUS}={gpus}"])])
        with loaded(file, overrides) as scenario:
            grid = read_grid(scenario, values, compare, _VARY)
            with _saying_how_to_resume(out), progress_bar("Predicting") as progress:
                swept = run_sweep(grid, out, force, workers, scheduler, progress)
    _print(swept, out, json=json, csv=csv)


def _read_varied(options: Iterable[str]) -> dict[str, list[Any]]:
    varied: dict[str, list[Any]] = {}
    for option in options:
        written, equals, values = option.partition("=")
        if not equals or not (key := tidy_key(written)):
            raise refusal(_VARY, f"expected KEY=A,B,C, such as training.micro_batch=16,32, not {option!r}")
        if key in varied:
            raise ScenarioError(Problem(key, "given twice; list all its values at once", _VARY))
        try:
            varied[key] = arguments.read_gpu_counts(values) if key == GPUS else _read_values(key, values)
        except ScenarioError as error:
            raise ScenarioError(*(Problem(key, problem.cause, _VARY) for problem in error.problems)) from None
    return varied


def _read_values(key: str, values: str) -> list[Any]:
    """Commas part them, except within brackets and quotations."""
    words, depth = [""], 0
    for piece in (match[0] for match in _PIECES.finditer(values)):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth <= 0:
            words.append("")
        else:
            words[-1] += piece
    with refusing(_VARY):
        check_list(words)
    words = [word.strip() for word in words]
    if not all(words):
        raise refusal(_VARY, "one value is empty; write null to unset the key")
    return [arguments.read_value(key, word) for word in words]


@contextmanager
def _saying_how_to_resume(out: Path | None) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        kept = f"The same command goes on from what {out} holds."
        remark(f"Interrupted. {kept if out else 'With -o OUT.csv, a sweep keeps its finished points.'}")
        raise


def _print(swept: Sweep, out: Path | None, *, json: bool, csv: bool) -> None:
    rows = swept.rows
    if json or csv:
        print(as_json(rows) if json else as_csv(rows), end="")
    if json or csv or out:
        show(notes_view(rows), stderr=True)
    else:
        show(*sweep_view(rows))
    skipped = sum(bool(row["skipped"]) for row in rows)
    if out:
        remark(f"Wrote {out}: {counted(len(rows), 'point')}, {swept.reused:,} reused, {skipped:,} skipped")
    if skipped == len(rows):
        remark("No point of the sweep works.")
        raise typer.Exit(BAD_INPUT)
