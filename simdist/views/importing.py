"""What was found in each imported file, and what to do next."""

import shlex
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from simdist.importing.import_files import Imported
from simdist.importing.saving import SavedImport
from simdist.views.terminal import Paragraphs, labelled, notes_table, text

_MISSING = {
    "model": "the model: import its config.json too, or name one from `simdist list models`",
    "cluster.gpu": "the GPU: name one from `simdist list gpus`",
}


def findings_view(imported: Imported) -> Iterator[RenderableType]:
    """A paragraph for each file: its kind, what it gave and its warnings."""
    for path, file in imported.files.items():
        rows = [*(("found", line) for line in file.summary), *(("warning", line) for line in file.warnings)]
        yield Group(text(f"{path}: {file.kind}", "bold"), labelled(rows))


def imported_view(imported: Imported) -> Paragraphs:
    """Each file's findings, and the warnings of merging them, before anything is saved."""
    warnings = [("warning", warning) for warning in imported.merged.warnings]
    return [*findings_view(imported), notes_table(warnings)]


def outcome_view(imported: Imported, written: SavedImport) -> RenderableType:
    """What was written, what the scenario still lacks, and how to use it."""
    scenario = str(written.paths[0])
    return labelled(
        [
            *(("warning", warning) for warning in imported.merged.warnings),
            ("wrote", ", ".join(map(str, written.paths))),
            *(("missing", _MISSING[key]) for key in written.missing),
            *(("to fix", problem) for problem in written.problems),
            ("to reuse", f"put `include: {scenario}` in a scenario of yours"),
        ]
    )


def next_commands(written: SavedImport, import_arguments: Sequence[str]) -> list[str]:
    """Shell commands to run next.

    What is missing must go into the file, since baselines are read against it before any option applies.
    """
    if written.missing:
        completing = [word for key in written.missing for word in ("--set", f"{key}=NAME")]
        return [shlex.join(["simdist", "import", *import_arguments, *completing, "--force"])]
    curve = ["--gpus", ",".join(str(written.gpus * times) for times in (1, 2, 4))] if written.gpus else []
    scenario = str(written.paths[0])
    explaining = [shlex.join(["simdist", "explain", scenario])] if written.is_timed else []
    return [*explaining, shlex.join(["simdist", "predict", scenario, *curve])]
