"""`simdist calibrate`. Each command imports what measures as it runs, so that no other one loads PyTorch."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from simdist.cli import arguments
from simdist.cli.arguments import read_words
from simdist.cli.running import measuring, remark, stopping_gently
from simdist.errors import refusal, require, suggest
from simdist.files.writing import check_output, place_for_measurement, unused, write_whole
from simdist.models.capture_file import read_capture_file
from simdist.prediction.collectives import calibration_warnings, curve_misfits
from simdist.scenario.calibration import Calibration, write_calibration
from simdist.scenario.loading import load
from simdist.scenario.schema import Precision
from simdist.views.calibration import calibration_view
from simdist.views.terminal import show

_INCOMPLETE = 130  # as a shell reports Ctrl-C
_MOST_MINUTES = 24 * 60
_PRECISIONS: dict[str, Precision] = {"fp32": "fp32", "tf32": "tf32", "fp16": "fp16", "bf16": "bf16"}
_MODEL = "A name from `simdist list models`, or package.module:factory."

DeviceName = Annotated[str, typer.Option("--device", metavar="NAME", help="cuda, cuda:N or cpu.")]
Quick = Annotated[bool, typer.Option("--quick", help="Measure less, and more briefly.")]
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL, show_default=False)]
ProfileOutput = Annotated[
    Path | None, typer.Option("--out", "-o", metavar="CSV", help="[default: MODEL.csv]")
]
Batches = Annotated[
    str | None, typer.Option("--batches", metavar="8,16,32", help="[default: up to the model's usual one]")
]
PrecisionName = Annotated[str, typer.Option("--precision", metavar="NAME", help="fp32, tf32, fp16 or bf16.")]
SeqLen = Annotated[int | None, typer.Option("--seq-len", min=1, metavar="N", help="Tokens in a sample.")]
ImageSize = Annotated[int | None, typer.Option("--image-size", min=1, metavar="N", help="An image's side.")]
ShapesOnly = Annotated[
    bool, typer.Option("--shapes-only", help="Capture kernels for simdist to time. It needs no device.")
]
Calibrations = Annotated[
    list[Path], typer.Argument(metavar="FILE...", help="From `simdist calibrate`, and from its `links`.")
]
Models = Annotated[
    str | None,
    typer.Option(
        "--models",
        metavar="A,B",
        help="Of cnn, transformer and mlp; alone, also hf-full, hf-lora and hf-checkpointed. "
        "Or a profile's CSV, whose times are waited for.",
    ),
]
Strategies = Annotated[
    str | None,
    typer.Option(
        "--strategies",
        metavar="A,B",
        help="Under torchrun: of ddp, fsdp, gpipe, 1f1b, local-sgd and ps, with variants as in ps+async.",
    ),
]
Output = Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The calibration file to write.")]
CapturedJob = Annotated[
    Path, typer.Argument(metavar="JOB.yaml", help="From `simdist capture`.", show_default=False)
]
Folder = Annotated[
    Path, typer.Option("--out", "-o", metavar="FOLDER", help="If it is in use, a numbered one beside it.")
]
Minutes = Annotated[float, typer.Option("--minutes", metavar="N", help="The most that it may take.")]
RanksPerNode = Annotated[
    int | None,
    typer.Option("--ranks-per-node", metavar="N", help="Where host names do not tell the nodes apart."),
]

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def kernels(
    context: typer.Context,
    device: DeviceName = "cuda",
    quick: Quick = False,
    out: Output = Path("calibration.json"),
    force: arguments.Force = False,
) -> None:
    """Measure this machine, for cluster.calibration. On its own, it times the device's kernels."""
    if context.invoked_subcommand:
        _refuse_early_options(context)
        return
    require("torch")
    from simdist_calibration.device import open_device
    from simdist_calibration.kernels.survey import calibrate_device
    from simdist_calibration.ranks import world_size

    if world_size() > 1:
        raise refusal(
            "", "kernels are timed by one process; under a launcher, run `calibrate all` or `links`"
        )
    opened = open_device(device)
    check_output(out, replace=force, inputs=())
    rivals = opened.rivals()
    with stopping_gently(), _drafts(out) as keep:
        calibration = calibrate_device(opened, quick=quick, progress=measuring, keep=keep)
    _deliver(calibration, out, force, [rivals] if rivals else [])


@app.command("all")
def everything(
    out: Folder = Path("calibrated"),
    minutes: Minutes = 10,
    device: DeviceName = "cuda",
    quick: Quick = False,
) -> None:
    """Kernels, links and the check, in ten minutes. Run it alone, or under srun, mpirun or torchrun."""
    require("torch")
    from simdist_calibration.campaign.command import run_campaign

    if not 0 < minutes <= _MOST_MINUTES:
        raise refusal("--minutes", f"expected more than 0 and at most {_MOST_MINUTES}, not {minutes:g}")
    with stopping_gently():
        if not run_campaign(out, 60 * minutes, device, quick=quick):
            raise typer.Exit(_INCOMPLETE)


@app.command()
def links(
    device: DeviceName = "cuda",
    quick: Quick = False,
    out: Output = Path("links.json"),
    force: arguments.Force = False,
    ranks_per_node: RanksPerNode = None,
) -> None:
    """Under srun, mpirun or torchrun: time collectives inside and between nodes. Rank 0 writes the file."""
    require("torch")
    from simdist_calibration.device import open_device
    from simdist_calibration.links import calibrate_links
    from simdist_calibration.ranks import joined, on_first_rank

    opened = open_device(device)
    rivals = opened.rivals()
    with joined(opened) as rank, stopping_gently():
        on_first_rank(lambda: check_output(out, replace=force, inputs=()))
        sweep = partial(calibrate_links, opened, quick=quick, ranks_per_node=ranks_per_node)
        if rank == 0:
            with _drafts(out) as keep:
                calibration = sweep(progress=measuring, keep=keep)
            _deliver(calibration, out, force, [rivals] if rivals and not opened.is_cpu else [])
        elif not sweep().complete:
            raise typer.Exit  # without failing, or torchrun would end rank 0 before it has written


@app.command()
def model(
    name: ModelName,
    output: ProfileOutput = None,
    batches: Batches = None,
    precision: PrecisionName = "fp32",
    seq_len: SeqLen = None,
    image_size: ImageSize = None,
    shapes_only: ShapesOnly = False,
    device: DeviceName = "cuda",
    quick: Quick = False,
    force: arguments.Force = False,
) -> None:
    """Time a model layer by layer, for model.profile."""
    require("torch")
    from simdist_calibration.profiling.command import ProfileRequest, profile_model

    request = ProfileRequest(name, _read_batches(batches), _read_precision(precision), seq_len, image_size)
    path = output or Path(re.sub(r"[^\w.-]", "-", name) + ".csv")
    check_output(path, replace=force, inputs=request.files)
    with stopping_gently():
        table, complete = profile_model(request, None if shapes_only else device, quick=quick)
    if not table:
        _stop()
    path = place_for_measurement(path, force=force, complete=complete)
    write_whole(table, path)
    _announce(path, "model.profile", complete=complete)


@app.command()
def capture(
    job: CapturedJob,
    out: Output = Path("operators.json"),
    device: DeviceName = "cuda",
    quick: Quick = False,
    force: arguments.Force = False,
) -> None:
    """Time a captured job's operators here, one at a time. The job need not fit."""
    require("torch")
    from simdist_calibration.device import open_device
    from simdist_calibration.kernels.captured import time_capture

    path = job if job.suffix == ".capture" else load(job).model.capture
    if not path:
        raise refusal(job, "it has no model.capture; `simdist capture` writes a job that has")
    file = read_capture_file(Path(path))
    if not any(one.call for one in file.operators):
        raise refusal(path, "it does not hold its operators' arguments; capture the script again")
    opened = open_device(device)
    check_output(out, replace=force, inputs=[job, Path(path)])
    rivals = opened.rivals()
    with stopping_gently():
        calibration = time_capture(file, opened, quick=quick, progress=measuring)
    _deliver(calibration, out, force, [rivals] if rivals else [])


@app.command()
def check(
    files: Calibrations,
    models: Models = None,
    strategies: Strategies = None,
    precision: PrecisionName = "fp32",
    assignments: arguments.Assignments = None,
    device: DeviceName = "cuda",
    quick: Quick = False,
    json: arguments.Json = False,
) -> None:
    """Train real models, and compare them with their predictions. Under torchrun, across its ranks."""
    require("torch")
    from simdist_calibration.check.command import CheckRequest, run_checks

    overrides = arguments.read_overrides(assignments)
    request = CheckRequest(
        files, read_words(models), read_words(strategies), _read_precision(precision), overrides
    )
    with stopping_gently():
        run_checks(request, device, quick=quick, json=json)


def _read_precision(name: str) -> Precision:
    if name not in _PRECISIONS:
        raise refusal("--precision", f"cannot train in {name!r}; {suggest(name, _PRECISIONS)}")
    return _PRECISIONS[name]


def _read_batches(listed: str | None) -> list[int]:
    return sorted(set(arguments.read_counts(listed, "--batches", "8,16,32"))) if listed else []


def _refuse_early_options(context: typer.Context) -> None:
    """They would be the bare command's, and so be ignored."""
    for name in context.params:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise refusal(f"--{name}", f"write it after `{context.invoked_subcommand}`")


@contextmanager
def _drafts(path: Path) -> Iterator[Callable[[Calibration], None]]:
    """Saves work in progress beside `path`. It is left there only if the block does not end normally."""
    draft = unused(path.with_stem(f"{path.stem}-draft"))
    yield lambda calibration: write_calibration(calibration, draft)
    draft.unlink(missing_ok=True)


def _deliver(calibration: Calibration, path: Path, force: bool, warnings: Sequence[str]) -> None:
    if not (calibration.compute or calibration.curves or calibration.operators):
        _stop(*calibration.skipped[:1])
    path = place_for_measurement(path, force=force, complete=calibration.complete)
    write_calibration(calibration, path)
    misfits = curve_misfits(calibration, str(path))
    show(*calibration_view(calibration, misfits, [*warnings, *calibration_warnings(calibration)]))
    _announce(path, "cluster.calibration", complete=calibration.complete)


def _stop(*causes: str) -> NoReturn:
    remark("; ".join(["Nothing was measured, so nothing was written", *causes]))
    raise typer.Exit(_INCOMPLETE)


def _announce(path: Path, key: str, *, complete: bool) -> None:
    if not complete:
        remark(f"Interrupted. Wrote what was measured to {path}")
        raise typer.Exit(_INCOMPLETE)
    remark(f"Wrote {path}; name it in a scenario as {key}")
