"""Saves what was imported: a scenario that says where each value came from, and the files that it names."""

import io
import json
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from simdist.errors import ScenarioError, refusal
from simdist.files.versions import SCENARIO
from simdist.files.writing import SCENARIO_SUFFIXES, check_output, check_suffix, write_whole, writing
from simdist.formatting import printable
from simdist.importing.imported_file import HF_CONFIG, Files
from simdist.importing.merging import Entry, Merged
from simdist.job.resolve import NAME_CHECKS, resolve
from simdist.scenario.calibration import KEY as CALIBRATION
from simdist.scenario.calibration import write_calibration
from simdist.scenario.keys import KEYS, any_within
from simdist.scenario.loading import baseline_run, load, portable
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import LENGTHS, PATH_KEYS, nested
from simdist.scenario.values import unmistakable

Writer = Callable[[Path], None]

WIDTH = 100
COMMENT_COLUMN = 40

_PLAIN = re.compile(r"(?!null$)\w[\w./+-]*( [\w./+-]+)*", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class SavedImport:
    paths: tuple[Path, ...]  # the scenario, then the files that it names
    missing: tuple[str, ...]  # keys without which nothing can be predicted
    problems: tuple[str, ...] = ()  # whatever else stands in the way
    gpus: int | None = None  # of the scenario, if it is ready
    is_timed: bool = False  # it is ready, and has a baseline


def write_scenario(
    files: Files, merged: Merged, path: Path, force: bool, inputs: Collection[Path]
) -> SavedImport:
    """Writes the scenario and the files that it names, once sure that none of them is in the way.

    `force` replaces any file but one of the `inputs`.
    """
    check_suffix(path, *SCENARIO_SUFFIXES)
    for source, file in files.items():
        if PATH_KEYS & set(file.settings) and not source.is_file():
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


def scenario_text(merged: Merged, folder: Path) -> str:
    """The scenario as YAML to be saved in `folder`, with each value's origin as a comment."""
    entries = {
        key: Entry(unmistakable(key, portable(key, value, folder), is_stored=True), origin)
        for key, (value, origin) in sorted(merged.entries.items(), key=lambda item: _place_of(item[0]))
    }
    lines = ["# Written by `simdist import`. Edit it, or name it under `include` in a scenario of yours."]
    for comment in merged.comments:
        lines += textwrap.wrap(
            printable(comment), WIDTH, initial_indent="# Warning: ", subsequent_indent="#   "
        )
    lines.append(f"{SCENARIO.key}: {SCENARIO.version}")
    lines += _block(nested(entries), "")
    if merged.baselines:
        lines += ["baselines:", *(line for entry in merged.baselines for line in _baseline(entry, folder))]
    return "\n".join(lines) + "\n"


def _with_companions(files: Files, merged: Merged, path: Path) -> tuple[Merged, dict[Path, Writer]]:
    writers: dict[Path, Writer] = {}
    entries, baselines, measured = dict(merged.entries), merged.baselines, {}
    for source, file in files.items():
        if file.calibration:
            measured[target := _companion(path, source, ".json", writers)] = source.name
            writers[target] = partial(write_calibration, file.calibration)
        if file.config:  # its baselines name it, even where another file's model wins
            writers[target := _companion(path, source, ".config.json", writers)] = partial(
                write_whole, file.config
            )
            baselines = [_with_config(one, target) if one.origin == str(source) else one for one in baselines]
            if entries.get(HF_CONFIG) == Entry(str(source), str(source)):
                entries[HF_CONFIG] = Entry(str(target), str(source))
        for key, suffix, text in (
            ("model.profile", ".csv", file.profile),
            (LENGTHS, ".lengths.txt", _one_on_each_line(file.lengths)),
        ):
            if text and entries.get(key) == Entry(str(source), str(source)):
                writers[target := _companion(path, source, suffix, writers)] = partial(write_whole, text)
                entries[key] = Entry(str(target), str(source))
    if measured:
        given = entries[CALIBRATION].value if CALIBRATION in entries else []
        entries[CALIBRATION] = Entry([*map(str, measured), *given], ", ".join(measured.values()))
    return replace(merged, entries=entries, baselines=baselines), writers


def _with_config(baseline: Entry, path: Path) -> Entry:
    return Entry(baseline.value | {"set": baseline.value["set"] | {HF_CONFIG: str(path)}}, baseline.origin)


def _one_on_each_line(numbers: Iterable[int]) -> str:
    text = io.StringIO()  # joining would hold a string for each of millions
    text.writelines(f"{number}\n" for number in numbers)
    return text.getvalue()


def _companion(scenario: Path, source: Path, suffix: str, taken: Iterable[Path]) -> Path:
    stem = f"{scenario.stem}-{source.name.partition('.')[0][:60]}"
    path, number = scenario.with_name(stem + suffix), 1
    while path in taken:
        number += 1
        path = scenario.with_name(f"{stem}-{number}{suffix}")
    return path


def _readiness(paths: tuple[Path, ...], values: Mapping[str, Any]) -> SavedImport:
    needed = {"model": ("model",), "cluster.gpu": ("cluster.gpu", "cluster.preset")}
    missing = tuple(need for need, ways in needed.items() if not any_within(values, *ways))
    if missing:
        return SavedImport(paths, missing)
    try:
        scenario = load(paths[0], checks=NAME_CHECKS)
        gpus = resolve(scenario).job.layout.gpus
        for index in range(len(scenario.baselines)):
            resolve(baseline_run(scenario, index))
    except ScenarioError as error:
        return SavedImport(paths, (), tuple(map(str, error.problems)))
    return SavedImport(paths, (), (), gpus, bool(scenario.baselines))


def _place_of(key: str) -> tuple[int, int]:
    return list(Scenario.model_fields).index(key.partition(".")[0]), KEYS.index(key)


def _block(block: Mapping[str, Any], indent: str) -> Iterator[str]:
    for name, inner in block.items():
        if isinstance(inner, Entry):
            yield _commented(f"{indent}{name}: {_flow(inner.value)}", inner.origin)
        else:
            yield f"{indent}{name}:"
            yield from _block(inner, indent + "  ")


def _baseline(entry: Entry, folder: Path) -> Iterator[str]:
    (timing,) = (f"{key}: {value}" for key, value in entry.value.items() if key != "set")
    yield _commented(f"  - {timing}", entry.origin)
    if not entry.value["set"]:
        return
    line = "    set: {"
    for index, (key, value) in enumerate(entry.value["set"].items()):
        pair = f"{key}: {_flow(unmistakable(key, portable(key, value, folder), is_stored=True))},"
        if index and len(line) + len(pair) >= WIDTH:
            yield line
            line = " " * len("    set: ")
        line += f" {pair}" if index else pair
    yield line.removesuffix(",") + "}"


def _commented(line: str, origin: str) -> str:
    return f"{line:<{COMMENT_COLUMN - 2}}  # {printable(Path(origin).name)}"


def _flow(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    return value if isinstance(value, str) and _PLAIN.fullmatch(value) else json.dumps(value)
