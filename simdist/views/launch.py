"""A launch for the terminal, ready to paste."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType

from simdist.scenario.settings import nested
from simdist.studies.search.launch.record import Launch
from simdist.views.terminal import text, verbatim

_PLAIN = re.compile(r"[A-Za-z_][\w./,-]*")


def launch_view(whose: str, launch: Launch) -> Group:
    """The edits, files, environment and arguments of a launch that has a program."""
    return Group(*_parts(whose, _from_here(launch)))


def _from_here(launch: Launch) -> Launch:
    """With the user's file under the name that it has in the current folder, if it lies there."""
    if not (launch.file and Path(launch.file).is_relative_to(Path.cwd())):
        return launch
    near = str(Path(launch.file).relative_to(Path.cwd()))
    arguments = tuple(near if word == launch.file else word for word in launch.arguments)
    return replace(launch, file=near, arguments=arguments)


def _parts(whose: str, launch: Launch) -> Iterator[RenderableType]:
    exports = [f"export {name}={shlex.quote(value)}" for name, value in launch.environment.items()]
    files = [verbatim(f"Save as {name}:", content.splitlines()) for name, content in launch.files.items()]
    if launch.command:
        yield text(f"{whose}, for {launch.program}:", "bold")
        yield from _edits(launch)
        yield from files
        yield verbatim("Start it with:", [*exports, *_command_lines(launch)])
    else:
        heading = f"{whose} for {launch.program}, beside your arguments for model and data:"
        yield verbatim(heading, _command_lines(launch))
        yield from files
        yield from [verbatim("In this environment:", exports)] * bool(exports)
    if launch.notes:
        yield text(" ".join(launch.notes))
    if launch.omitted:
        yield text(f"Timed, but yours to set: {', '.join(launch.omitted)}.")


def _edits(launch: Launch) -> Iterator[RenderableType]:
    kept = {key: value for key, value in launch.changes.items() if value is not None}
    if kept:
        lines = _toml(kept) if (launch.file or "").endswith(".toml") else _yaml(nested(kept))
        heading = f"Set these lines in {launch.file}:" if launch.file else "In your script, set:"
        yield verbatim(heading, list(lines))
    if removed := [key for key in launch.changes if key not in kept]:
        yield verbatim(f"Remove from {launch.file}:", removed)
    if launch.file and not launch.changes:
        yield text(f"{launch.file} needs no change.")


def _command_lines(launch: Launch) -> list[str]:
    """Arguments go one to a line, unless they only name a file."""
    flags = (
        [shlex.join(launch.arguments)] if launch.file else re.split(r" (?=--)", shlex.join(launch.arguments))
    )
    command = shlex.join(launch.command)
    *first, last = [f"{command} {flags[0]}"] if launch.file else filter(None, [command, *flags])
    return [*(f"{line} \\" for line in first), last]


def _yaml(block: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in block.items():
        if isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from _yaml(value, indent + "  ")
        else:
            is_plain = isinstance(value, str) and _PLAIN.fullmatch(value)
            yield f"{indent}{name}: {value if is_plain else json.dumps(value)}"


def _toml(changes: Mapping[str, Any]) -> Iterator[str]:
    for section, keys in groupby(sorted(changes), lambda key: key.rpartition(".")[0]):
        yield f"[{section}]"
        yield from (f"{key.rpartition('.')[2]} = {json.dumps(changes[key])}" for key in keys)
