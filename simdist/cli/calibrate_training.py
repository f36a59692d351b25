"""`simdist calibrate model` and `simdist calibrate check`: the commands that run real training."""

import re
from pathlib import Path
from typing import Annotated

import typer

from simdist.cli import arguments, outputs
from simdist.cli.arguments import read_words
from simdist.cli.calibrate_options import DeviceName, Quick, needing_torch
from simdist.cli.calibration_output import deliver_profile
from simdist.cli.progress import stopping_gently
from simdist.scenario.errors import refusal, suggest
from simdist.scenario.schema import Precision
from simdist.scenario.writing import check_output

_PRECISIONS: dict[str, Precision] = {"fp32": "fp32", "tf32": "tf32", "fp16": "fp16", "bf16": "bf16"}
_MODEL = "A name from `simdist list models`, or package.module:factory."

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL, show_default=False)]
Output = Annotated[Path | None, typer.Option("--out", "-o", metavar="CSV", help="[default: MODEL.csv]")]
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
Models = Annotated[str | None, typer.Option("--models", metavar="A,B", help="Of cnn, transformer and mlp.")]
Strategies = Annotated[
    str | None,
    typer.Option("--strategies", metavar="A,B", help="Under torchrun: of ddp, fsdp, gpipe, 1f1b and ps."),
]


def model(
    name: ModelName,
    output: Output = None,
    batches: Batches = None,
    precision: PrecisionName = "fp32",
    seq_len: SeqLen = None,
    image_size: ImageSize = None,
    shapes_only: ShapesOnly = False,
    device: DeviceName = "cuda",
    quick: Quick = False,
    force: outputs.Force = False,
) -> None:
    """Time a model layer by layer, for model.profile."""
    with needing_torch():
        from simdist_calibration.profiling.command import Request, profile_model

        request = Request(name, _read_batches(batches), _read_precision(precision), seq_len, image_size)
        path = output or Path(re.sub(r"[^\w.-]", "-", name) + ".csv")
        check_output(path, replace=force, inputs=request.files)
        with stopping_gently():
            table, complete = profile_model(request, None if shapes_only else device, quick=quick)
        deliver_profile(table, path, force, complete=complete)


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
    with needing_torch():
        from simdist_calibration.check.command import Request, run_checks

        overrides = arguments.read_overrides({}, assignments)
        request = Request(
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
