"""`simdist capture`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from simdist.cli import arguments
from simdist.cli.running import stopping_gently
from simdist.errors import refusal, require
from simdist.formatting import printable
from simdist.job.cluster import fill_cluster
from simdist.job.notes import Notes
from simdist.job.resolve import NAME_CHECKS
from simdist.scenario.loading import cluster_in
from simdist.views.capture import capture_view
from simdist.views.terminal import show

Command = Annotated[
    list[str],
    typer.Argument(
        metavar="-- COMMAND...", help="A python, torchrun or accelerate line.", show_default=False
    ),
]
Gpus = Annotated[
    int | None,
    typer.Option("--gpus", min=1, max=2**20, metavar="N", help="In all. By default the launcher's, or 1."),
]
GpusPerNode = Annotated[
    int | None,
    typer.Option("--gpus-per-node", min=1, metavar="N", help="By default the launcher's, or up to 8."),
]
Output = Annotated[Path, typer.Option("-o", "--out", metavar="JOB.yaml", help="The scenario to write.")]


def capture(
    command: Command,
    gpus: Gpus = None,
    gpu: arguments.Gpu = None,
    preset: arguments.Preset = None,
    gpus_per_node: GpusPerNode = None,
    output: Output = Path("job.yaml"),
    force: arguments.Force = False,
) -> None:
    """Record a PyTorch training script as a job, without a GPU.

    The script does run, on fake tensors, until its steps repeat. What it would write, start or send is held
    back.
    """
    require("torch")
    from simdist_calibration.capture.child import Request
    from simdist_calibration.capture.command import capture_job, capture_path

    machine = {key: name for key, name in (("preset", preset), ("gpu", gpu)) if name is not None}
    if not machine:
        raise refusal("--gpu", "missing; name a card from `simdist list gpus`, or give --preset")
    with arguments.overriding(None, gpu=gpu, preset=preset) as overrides:
        cluster, card = fill_cluster(cluster_in({}, overrides, NAME_CHECKS), Notes())
    request = Request(
        tuple(command), card.name, gpus, gpus_per_node or (cluster.gpus_per_node if preset else None)
    )
    with stopping_gently():
        captured = capture_job(request, machine, output, force=force)
    show(*capture_view(captured.file, captured.held_back, [output, capture_path(output)]))
    print(printable(f"\nNext: simdist predict {shlex.quote(str(output))}"))
