"""What `simdist capture` found, so that its user can see whether it is the job that they meant."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Group

from simdist.formatting import count_gpus, counted, format_count
from simdist.models.capture import Capture
from simdist.models.capture_file import CaptureFile
from simdist.views.terminal import Paragraphs, labelled, notes_table, text

_MOST_HELD_BACK = 6


def capture_view(file: CaptureFile, held_back: Sequence[str], written: Sequence[Path]) -> Paragraphs:
    """The step, what the script was kept from doing, and the files."""
    whole, trained = map(format_count, (file.parameters, file.trained_parameters))
    parameters = f"{whole} parameters" + f", of which {trained} are trained" * (trained != whole)
    operators = sum(kind == "run" for kind, _ in file.events)
    tokens = f" of {file.seq_len:,} tokens" if file.seq_len else ""
    collectives = sum(not one.is_copy for one in file.transfers)
    sizes = (
        f"it can also be predicted on any number from {file.resizable_from:,} up"
        if file.resizable_from
        else "another number of GPUs needs another capture"
    )
    rows = [
        ("model", f"{parameters}, in {Capture(file).precision}"),
        ("batch", f"{file.accumulation:,} × {counted(file.micro_batch, 'sample')}{tokens} on each replica"),
        (
            "work",
            f"{counted(operators, 'operator')} and {counted(collectives, 'collective')}",
        ),
        ("GPUs", f"{file.gpus:,}; {sizes}"),
    ]
    more = len(held_back) - _MOST_HELD_BACK
    held = ", ".join(held_back[:_MOST_HELD_BACK]) + f" and {more:,} more" * (more > 0)
    return [
        Group(text(f"Captured a step on {count_gpus(file.gpus)}", "bold"), labelled(rows)),
        notes_table([*[("held back", held)] * bool(held), *(("warning", one) for one in file.warnings)]),
        text(f"Wrote {' and '.join(map(str, written))}"),
    ]
