"""Other tools' files as one scenario."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simdist.advice import spelled
from simdist.errors import ScenarioError
from simdist.hardware.gpus import find_gpu
from simdist.importing.dataset.lengths import is_dataset, read_dataset
from simdist.importing.imported_file import HF_CONFIG, ImportedFile, known
from simdist.importing.merging import Merged, merge, model_warnings, trainers_epochs
from simdist.importing.read_files import read_files
from simdist.importing.saving import SavedImport, write_scenario
from simdist.importing.socket_fallback import merge_minding_sockets
from simdist.job.resolve import NAME_CHECKS
from simdist.prediction.display import Displayed
from simdist.scenario.loading import OVERRIDES, load
from simdist.scenario.settings import Settings
from simdist.workers import Progress

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Imported(Displayed):
    """What `import_files` read: each file, and the scenario that they make together."""

    files: dict[Path, ImportedFile]
    merged: Merged
    inputs: frozenset[Path]  # absolute: the files, and those that the settings name

    @property
    def is_empty(self) -> bool:
        """Whether the files had facts only, and nothing for a scenario."""
        return not any(
            one.settings or one.runs or one.calibration or one.profile or one.lengths
            for one in self.files.values()
        )

    def to_dicts(self) -> list[dict[str, Any]]:
        """For each file, what `simdist import --json` prints: its `kind`, facts, settings and warnings."""
        return [
            {"kind": file.kind, "file": str(path), **file.facts}
            | {"settings": file.settings, "warnings": list(file.warnings)}
            for path, file in self.files.items()
        ]

    def save(self, out: PathLike, *, force: bool = False) -> Path:
        """Writes the scenario, and beside it the files that it needs. `force` replaces any but an input."""
        return self.write(Path(out), force=force).paths[0]

    def write(self, out: Path, *, force: bool = False) -> SavedImport:
        """As `save`, but returns all the paths written and what the scenario still lacks."""
        return write_scenario(self.files, self.merged, out, force, self.inputs)


def import_files(
    paths: PathLike | Iterable[PathLike],
    settings: Mapping[str, Any] | None = None,
    *,
    progress: Progress | None = None,
) -> Imported:
    """Recognises and reads each file. `settings` are dotted keys that the files leave open, or get wrong.

    `progress` is told how many megabytes of a file of training data have been counted, and of how many.
    """
    given = _checked(settings or {})
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    files, merged = merge_minding_sockets(_read(list(map(Path, listed)), given, progress), given)
    merged.warnings += model_warnings(files, merged)
    followed = [Path(path) for file in files.values() for path in file.facts.get("follows", ())]
    return Imported(
        files, merged, frozenset(map(Path.resolve, [*files, *followed])).union(Settings(given).files)
    )


def _read(paths: list[Path], given: Mapping[str, Any], progress: Progress | None) -> dict[Path, ImportedFile]:
    """Training data comes last, since any other file may name the model whose tokenizer counts it."""
    datasets = list(filter(is_dataset, dict.fromkeys(paths)))
    files = read_files([path for path in paths if path not in datasets], known(given))
    if not datasets:
        return files
    merged = merge(files, given)
    keys = merged.values
    if epochs := trainers_epochs(files, keys):
        keys["run.epochs"] = epochs.value
    # As typed: in the Hub's cache, it is a link out of its folder.
    if config := merged.entries.get(HF_CONFIG):
        typed = files.get(Path(config.origin))
        keys[HF_CONFIG] = typed.settings.get(HF_CONFIG, config.value) if typed else config.value
        if typed and typed.config:  # one that is made from a log has no tokenizer beside it
            del keys[HF_CONFIG]
    return files | {path: read_dataset(path, keys, progress) for path in datasets}


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    values = Settings(settings, spelled(OVERRIDES, "settings")).values
    try:
        load({}, settings, NAME_CHECKS)
    except ScenarioError as error:  # what they lack, the files may have
        if problems := [problem for problem in error.problems if not problem.cause.startswith("missing")]:
            raise ScenarioError(*problems) from None
    if isinstance(gpu := values.get("cluster.gpu"), str):  # as listed, or it would disagree with a file's
        values["cluster.gpu"] = find_gpu(gpu).name
    return values
