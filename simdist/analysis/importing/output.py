"""Saves what was imported: a scenario, and beside it the files that it names."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from simdist.job.resolve import NAME_CHECKS, resolve
from simdist.readers.merging import Entry, Files, Merged
from simdist.readers.scenario_text import scenario_text
from simdist.scenario.calibration_file import KEY as CALIBRATION
from simdist.scenario.calibration_file import write_calibration
from simdist.scenario.errors import ScenarioError, refusal
from simdist.scenario.keys import any_within
from simdist.scenario.loading import baseline_run, load
from simdist.scenario.settings import PATH_KEYS
from simdist.scenario.writing import SCENARIO_SUFFIXES, check_output, check_suffix, write_whole, writing

Writer = Callable[[Path], None]


@dataclass(frozen=True)
class Written:
    paths: tuple[Path, ...]  # the scenario, then the files that it names
    missing: tuple[str, ...]  # keys without which nothing can be predicted
    problems: tuple[str, ...] = ()  # whatever else stands in the way
    gpus: int | None = None  # of the scenario, if it is ready
    is_timed: bool = False  # it is ready, and has a baseline


def write_scenario(
    files: Files, merged: Merged, path: Path, force: bool, inputs: Collection[Path]
) -> Written:
    check_suffix(path, *SCENARIO_SUFFIXES)
    for source, found in files.items():
        if PATH_KEYS & set(found.settings) and not source.is_file():
            cause = "the scenario must name this file, so save it first in place of piping it"
            raise refusal(source, cause)
    merged, writers = _with_companions(files, merged, path)
    writers[path] = partial(write_whole, scenario_text(merged, path.resolve().parent))
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    for target in reversed(writers):
        check_output(target, replace=force, inputs=inputs)
    for target, write in writers.items():
        write(target)
    return _readiness(tuple(reversed(writers)), merged.values)


def _with_companions(files: Files, merged: Merged, path: Path) -> tuple[Merged, dict[Path, Writer]]:
    writers: dict[Path, Writer] = {}
    entries, measured = dict(merged.entries), {}
    for source, found in files.items():
        if found.calibration:
            measured[target := _companion(path, source, ".json", writers)] = source.name
            writers[target] = partial(write_calibration, found.calibration)
        if found.profile and entries.get("model.profile") == Entry(str(source), str(source)):
            writers[target := _companion(path, source, ".csv", writers)] = partial(write_whole, found.profile)
            entries["model.profile"] = Entry(str(target), str(source))
    if measured:
        given = entries[CALIBRATION].value if CALIBRATION in entries else []
        entries[CALIBRATION] = Entry([*map(str, measured), *given], ", ".join(measured.values()))
    return replace(merged, entries=entries), writers


def _companion(scenario: Path, source: Path, suffix: str, taken: Iterable[Path]) -> Path:
    stem = f"{scenario.stem}-{source.name.partition('.')[0][:60]}"
    path, number = scenario.with_name(stem + suffix), 1
    while path in taken:
        number += 1
        path = scenario.with_name(f"{stem}-{number}{suffix}")
    return path


def _readiness(paths: tuple[Path, ...], values: Mapping[str, Any]) -> Written:
    needed = {"model": ("model",), "cluster.gpu": ("cluster.gpu", "cluster.preset")}
    missing = tuple(need for need, ways in needed.items() if not any_within(values, *ways))
    if missing:
        return Written(paths, missing)
    try:
        scenario = load(paths[0], checks=NAME_CHECKS)
        gpus = resolve(scenario).job.layout.gpus
        for index in range(len(scenario.baselines)):
            resolve(baseline_run(scenario, index))
    except ScenarioError as error:
        return Written(paths, (), tuple(map(str, error.problems)))
    return Written(paths, (), (), gpus, bool(scenario.baselines))
