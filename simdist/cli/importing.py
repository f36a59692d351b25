"""`simdist import`."""

from pathlib import Path
from typing import Annotated

import typer

from simdist.cli import arguments
from simdist.cli.running import progress_bar, remark
from simdist.formatting import printable
from simdist.importing.import_files import import_files
from simdist.views.importing import findings_view, next_commands, outcome_view
from simdist.views.terminal import as_json, show, text

_USUAL_OUTPUT = Path("imported.yaml")
_NOTHING_WRITTEN = "None of this can go into a scenario yet, so nothing was written."

Files = Annotated[list[str], typer.Argument(metavar="FILE...", help="Later files win.", show_default=False)]
Output = Annotated[
    Path | None,
    typer.Option(
        "-o", "--out", metavar="OUT.yaml", help=f"The scenario to write; {_USUAL_OUTPUT} by default."
    ),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A dotted key that the files leave open. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the facts as JSON, and write only if -o is given.")]
Force = Annotated[bool, typer.Option("--force", help="Replace what an earlier import wrote.")]


def import_(
    files: Files,
    output: Output = None,
    gpu: arguments.Gpu = None,
    assignments: Assignments = None,
    json: Json = False,
    force: Force = False,
) -> None:
    """Turn logs, traces and configs into a scenario.

    Links: nccl-tests, nvidia-smi topo -m, rocm-smi --showtopo, p2pBandwidthLatencyTest, iperf3, ib_write_bw.

    Training logs: Megatron, NeMo, torchtitan, the Hugging Face Trainer, Horovod's benchmark,
    tf_cnn_benchmarks, MXNet's Speedometer.

    Training data, whose tokens are counted: JSON lines or a JSON array, of text or chat messages.

    Measured compute: PyTorch profiler traces, PipeDream's graphs.

    Models and settings: a Hugging Face config.json, DeepSpeed's configuration.

    Trainers' files: accelerate, TRL, LLaMA-Factory, axolotl, torchtune, torchtitan.
    """
    assignments = [*[f"cluster.gpu={gpu}"] * bool(gpu), *(assignments or ())]
    with progress_bar("Importing, in MB") as progress:
        imported = import_files(files, arguments.read_overrides(assignments), progress=progress)
    is_wanted = not imported.is_empty and (output is not None or not json)
    written = imported.write(output or _USUAL_OUTPUT, force=force) if is_wanted else None
    if json:
        facts = imported.to_dicts()
        print(as_json(facts[0] if len(files) == 1 else facts), end="")
        for warning in imported.merged.warnings if written else ():
            remark(warning)
        if output:
            remark(f"Wrote {', '.join(map(str, written.paths))}" if written else _NOTHING_WRITTEN)
    elif written:
        show(*findings_view(imported), outcome_view(imported, written))
        typed = [*files, *(word for one in assignments for word in ("--set", one))]
        commands = next_commands(written, [*typed, *(["-o", str(output)] if output else [])])
        # Printed plainly, so that they can be copied however narrow the terminal is.
        print("\nNext: " + "\n      ".join(map(printable, commands)))
    else:
        show(*findings_view(imported), text(_NOTHING_WRITTEN))
