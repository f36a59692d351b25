"""`simdist calibrate`. Each command imports what measures as it runs, so that no other one loads PyTorch."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from simdist.cli import outputs
from simdist.cli.calibrate_options import DeviceName, Quick, needing_torch
from simdist.cli.calibrate_training import check, model
from simdist.cli.calibration_output import deliver, drafts
from simdist.cli.failure import reporting_failure
from simdist.cli.progress import measuring, stopping_gently
from simdist.scenario.errors import refusal
from simdist.scenario.writing import check_output

Output = Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The calibration file to write.")]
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
    force: outputs.Force = False,
) -> None:
    """Measure this machine, for cluster.calibration. On its own, it times the device's kernels."""
    if context.invoked_subcommand:
        with reporting_failure():
            _refuse_early_options(context)
        return
    with needing_torch():
        from simdist_calibration.device import open_device
        from simdist_calibration.kernels.survey import calibrate_device
        from simdist_calibration.ranks import world_size

        if world_size() > 1:
            raise refusal("", "kernels are timed by one process; under torchrun, run `calibrate links`")
        opened = open_device(device)
        check_output(out, replace=force, inputs=())
        rivals = opened.rivals()
        with stopping_gently():
            calibration = calibrate_device(opened, quick=quick, progress=measuring)
        deliver(calibration, out, force, [rivals] if rivals else [])


@app.command()
def links(
    device: DeviceName = "cuda",
    quick: Quick = False,
    out: Output = Path("links.json"),
    force: outputs.Force = False,
    ranks_per_node: RanksPerNode = None,
) -> None:
    """Under torchrun: time collectives inside and between nodes. Rank 0 writes the file."""
    with needing_torch():
        from simdist_calibration.device import open_device
        from simdist_calibration.links import calibrate_links
        from simdist_calibration.ranks import joined, on_first_rank

        opened = open_device(device)
        rivals = opened.rivals()
        with joined(opened) as rank, stopping_gently():
            on_first_rank(lambda: check_output(out, replace=force, inputs=()))
            sweep = partial(calibrate_links, opened, quick=quick, ranks_per_node=ranks_per_node)
            if rank == 0:
                with drafts(out) as keep:
                    calibration = sweep(progress=measuring, keep=keep)
                deliver(calibration, out, force, [rivals] if rivals and not opened.is_cpu else [])
            elif not sweep().complete:
                raise typer.Exit  # without failing, or torchrun would end rank 0 before it has written


def _refuse_early_options(context: typer.Context) -> None:
    """They would be the bare command's, and so be ignored."""
    for name in context.params:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise refusal(f"--{name}", f"write it after `{context.invoked_subcommand}`")


app.command()(model)
app.command()(check)
