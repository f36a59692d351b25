"""Other tools' files as one scenario."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from simdist.job.resolve import NAME_CHECKS, resolve
from simdist.readers.found import Found
from simdist.readers.merging import NODE_SIZE, NODES, Entry, Merged, merge, node_size
from simdist.readers.recognise import read_file
from simdist.readers.scenario_text import scenario_text
from simdist.scenario.calibration_file import KEY as CALIBRATION
from simdist.scenario.calibration_file import write_calibration, write_whole
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.keys import is_within
from simdist.scenario.loading import OVERRIDES, baseline_run, load
from simdist.scenario.settings import PATH_KEYS, Settings

PathLike = str | os.PathLike[str]
Writer = Callable[[Path], None]

_BATCHES = ("training.micro_batch", "training.global_batch")


@dataclass(frozen=True)
class Written:
    paths: tuple[Path, ...]  # the scenario, then the files that it names
    missing: tuple[str, ...]  # keys without which nothing can be predicted
    problems: tuple[str, ...] = ()  # whatever else stands in the way
    gpus: int | None = None  # of the scenario, if it is ready


@dataclass(frozen=True)
class Imported:
    files: dict[Path, Found]
    merged: Merged

    @property
    def is_empty(self) -> bool:
        """Whether the files had facts only, and nothing for a scenario."""
        return not any(
            one.settings or one.runs or one.calibration or one.profile for one in self.files.values()
        )

    def to_dicts(self) -> list[dict[str, Any]]:
        """For each file, its `kind` and its facts."""
        return [
            {"kind": found.kind, "file": str(path), **found.facts}
            | {"settings": found.settings, "warnings": list(found.warnings)}
            for path, found in self.files.items()
        ]

    def write(self, path: PathLike, force: bool = False) -> Written:
        """Writes the scenario, and beside it the files that it needs. Only `force` replaces a file."""
        path = Path(path)
        if path.suffix.lower() not in (".yaml", ".yml"):
            raise _refusal(path, "a scenario is written, so name a .yaml file")
        merged, writers = self._with_companions(path)
        writers[path] = partial(write_whole, scenario_text(merged, path.resolve().parent))
        try:
            for target in reversed(writers):
                self._check_target(target, force)
            for target, write in writers.items():
                write(target)
        except OSError as error:
            raise _refusal(target, f"cannot be written: {error.strerror}") from None
        return _readiness(tuple(reversed(writers)), merged.values)

    def _with_companions(self, path: Path) -> tuple[Merged, dict[Path, Writer]]:
        writers: dict[Path, Writer] = {}
        entries, measured = dict(self.merged.entries), {}
        for source, found in self.files.items():
            if found.calibration:
                measured[target := _companion(path, source, ".json", writers)] = source.name
                writers[target] = partial(write_calibration, found.calibration)
            if found.profile and entries.get("model.profile") == Entry(str(source), str(source)):
                writers[target := _companion(path, source, ".csv", writers)] = partial(
                    write_whole, found.profile
                )
                entries["model.profile"] = Entry(str(target), str(source))
        if measured:
            given = entries[CALIBRATION].value if CALIBRATION in entries else []
            entries[CALIBRATION] = Entry([*map(str, measured), *given], ", ".join(measured.values()))
        return replace(self.merged, entries=entries), writers

    def _check_target(self, target: Path, force: bool) -> None:
        if not target.exists():
            return
        values = self.merged.values
        inputs = [
            *self.files,
            *values.get(CALIBRATION, ()),
            *(values[key] for key in PATH_KEYS & set(values)),
        ]
        if any(Path(source).exists() and target.samefile(source) for source in inputs):
            raise _refusal(target, "it is one of the inputs; name another file with -o")
        if not target.is_file():
            raise _refusal(target, "not a file; name another with -o")
        if not force:
            raise _refusal(target, "it exists; name another file with -o, or pass --force to replace it")


def import_files(paths: PathLike | Iterable[PathLike], settings: Mapping[str, Any] | None = None) -> Imported:
    """Recognises and reads each file. `settings` are dotted keys that the files leave open, or get wrong."""
    given = _checked(settings or {})
    hints = {key: value for key, value in given.items() if value is not None}
    files = _read_all([paths] if isinstance(paths, str | os.PathLike) else paths, hints)
    if (size := node_size(files, hints)) and NODE_SIZE not in hints and len(files) > 1:
        files = {path: _reread(path, found, hints | {NODE_SIZE: size}) for path, found in files.items()}
    files = {
        path: replace(found, warnings=(*found.warnings, *_gaps(found, hints)))
        for path, found in files.items()
    }
    return Imported(files, merge(files, given))


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    values = Settings(settings, OVERRIDES).values
    try:
        load({}, settings, NAME_CHECKS)
    except ScenarioError as error:  # what they lack, the files may have
        if problems := [problem for problem in error.problems if not problem.cause.startswith("missing")]:
            raise ScenarioError(*problems) from None
    return values


def _read_all(paths: Iterable[PathLike], hints: Mapping[str, Any]) -> dict[Path, Found]:
    files = {}
    problems: list[Problem] = []
    for path in {os.path.realpath(path): Path(path) for path in paths}.values():
        try:
            files[path] = read_file(path, hints)
        except ScenarioError as error:
            problems += error.problems
    if problems:
        raise ScenarioError(*problems)
    return files


def _reread(path: Path, found: Found, hints: Mapping[str, Any]) -> Found:
    """A file that gave no measurement may have lacked only what another file knows."""
    if not (found.runs or found.calibration or found.profile):
        with suppress(ScenarioError):
            return read_file(path, hints)
    return found


def _gaps(found: Found, hints: Mapping[str, Any]) -> Iterator[str]:
    gaps = {}
    if NODES not in hints and any(not run.gpus for run in found.runs):
        gaps["how many GPUs ran"] = f"--set {NODES}=N --set {NODE_SIZE}=M"
    if any(not any(run.settings.get(key) or key in hints for key in _BATCHES) for run in found.runs):
        gaps["the batch"] = "--set training.micro_batch=B"
    if gaps:
        yield (
            f"It does not show {' or '.join(gaps)}, so its baseline will be read as a run of the scenario as "
            f"written. `{' '.join(gaps.values())}` settles that."
        )


def _companion(scenario: Path, source: Path, suffix: str, taken: Iterable[Path]) -> Path:
    stem = f"{scenario.stem}-{source.name.partition('.')[0][:60]}"
    path, number = scenario.with_name(stem + suffix), 1
    while path in taken:
        number += 1
        path = scenario.with_name(f"{stem}-{number}{suffix}")
    return path


def _readiness(paths: tuple[Path, ...], values: Mapping[str, Any]) -> Written:
    needed = {"model": ("model",), "cluster.gpu": ("cluster.gpu", "cluster.preset")}
    missing = tuple(
        need
        for need, ways in needed.items()
        if not any(is_within(key, way) for key in values for way in ways)
    )
    if missing:
        return Written(paths, missing)
    try:
        scenario = load(paths[0], checks=NAME_CHECKS)
        gpus = resolve(scenario).job.layout.gpus
        for index in range(len(scenario.baselines)):
            resolve(baseline_run(scenario, index))
    except ScenarioError as error:
        return Written(paths, (), tuple(map(str, error.problems)))
    return Written(paths, (), (), gpus)


def _refusal(path: Path, cause: str) -> ScenarioError:
    return ScenarioError(Problem("", cause, str(path)))
