"""`simdist collective`."""

from dataclasses import asdict
from typing import Annotated

import typer

from simdist.cli import arguments
from simdist.cli.arguments import naming_options, overriding, source_of
from simdist.errors import refusal, refusing
from simdist.formatting import count_gpus
from simdist.job.cluster import fill_cluster
from simdist.job.notes import Notes
from simdist.job.resolve import NAME_CHECKS
from simdist.job.what_if import cluster_what_if, resized
from simdist.prediction.collectives import collective_table
from simdist.scenario.loading import located
from simdist.scenario.values import MESSAGE_SIZE, settled
from simdist.units import check_list, parse_size
from simdist.views.calibration import collective_view
from simdist.views.terminal import as_json, show

_USUAL_SIZES = [2.0**power for power in range(10, 33, 2)]
_OPTIONS = {"op": "--op", "transport": "--transport"}
_OPS = "all_reduce, all_gather, reduce_scatter, all_to_all, broadcast or send_recv."

Gpus = Annotated[str | None, typer.Option("--gpus", metavar="N", help="How many GPUs take part.")]
Op = Annotated[str, typer.Option("--op", metavar="OP", help=_OPS)]
Sizes = Annotated[str | None, typer.Option("--sizes", metavar="1MB,1GB", help="As nccl-tests counts them.")]
Transport = Annotated[str, typer.Option("--transport", metavar="NAME", help="As sync.transport.")]


def collective(
    file: arguments.File = None,
    gpu: arguments.Gpu = None,
    preset: arguments.Preset = None,
    gpus: Gpus = None,
    assignments: arguments.Assignments = None,
    op: Op = "all_reduce",
    sizes: Sizes = None,
    transport: Transport = "nccl",
    json: arguments.Json = False,
) -> None:
    """Predict what nccl-tests should show on a cluster."""
    with overriding(assignments, gpu=gpu, preset=preset) as overrides, naming_options(_OPTIONS):
        if file is None and not overrides:
            raise refusal("", "give a scenario file, --gpu or --preset")
        sizes_bytes = _USUAL_SIZES if sizes is None else _read_sizes(sizes)
        source = source_of(file)
        cluster = cluster_what_if(source, overrides, NAME_CHECKS)
        with located(source, overrides):
            cluster = cluster if gpus is None else resized(cluster, _read_one_count(gpus))
            timings = collective_table(cluster, op, sizes_bytes, transport)
    if json:
        print(as_json([asdict(timing) for timing in timings]), end="")
        return
    notes = Notes()
    filled, _ = fill_cluster(cluster, notes)
    title = f"{op} by {transport} on {count_gpus(filled.gpus)}"
    show(*collective_view(title, timings, notes.assumed, notes.warnings))


def _read_sizes(sizes: str) -> list[float]:
    with refusing("--sizes"):
        check_list(listed := sizes.split(","))
        return [parse_size(settled(MESSAGE_SIZE, size)) for size in listed]


def _read_one_count(gpus: str) -> int:
    count, *others = arguments.read_gpu_counts(gpus)
    if others:
        raise refusal("--gpus", "a collective takes one number of GPUs")
    return count
