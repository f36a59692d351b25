"""What was found in each imported file, and what to do next."""

import shlex
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from simdist.importing.import_files import Imported
from simdist.importing.saving import SavedImport
from simdist.views.terminal import labelled, text

_MISSING = {
    "model": "the model: import its config.json too, or name one from `simdist list models`",
    "cluster.gpu": "the GPU: name one from `simdist list gpus`",
}


def findings_view(imported: Imported) -> Iterator[RenderableType]:
    for path, found in imported.files.items():
        rows = [*(("found", line) for line in found.summary), *(("warning", line) for line in found.warnings)]
        yield Group(text(f"{path}: {found.kind}", "bold"), labelled(rows))


def imported_view(imported: Imported) -> list[RenderableType | None]:
    """Before anything is saved."""
    warnings = [("warning", warning) for warning in imported.merged.warnings]
    return [*findings_view(imported), labelled(warnings) if warnings else None]


def outcome_view(imported: Imported, written: SavedImport) -> RenderableType:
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
    """What is missing must go into the file: baselines are read against it before any option applies."""
    if written.missing:
        completing = [word for key in written.missing for word in ("--set", f"{key}=NAME")]
        return [shlex.join(["simdist", "import", *import_arguments, *completing, "--force"])]
    curve = ["--gpus", ",".join(str(written.gpus * times) for times in (1, 2, 4))] if written.gpus else []
    scenario = str(written.paths[0])
    explaining = [shlex.join(["simdist", "explain", scenario])] if written.is_timed else []
    return [*explaining, shlex.join(["simdist", "predict", scenario, *curve])]
