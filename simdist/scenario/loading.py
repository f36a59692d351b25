"""From a file, an example's name or a mapping to a checked `Scenario`, and back."""

import io
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ruamel.yaml import YAML

from simdist.errors import Problem, ScenarioError, refusal, suggest
from simdist.files.versions import SCENARIO
from simdist.formatting import shown
from simdist.scenario.baselines import rebased, run_values
from simdist.scenario.includes import own_settings, settings_in, with_includes
from simdist.scenario.keys import is_named, is_within, parent
from simdist.scenario.schema import Baseline, Cluster, Scenario
from simdist.scenario.settings import INCLUDE, PATH_KEYS, Settings, changed, examples
from simdist.scenario.validation import Checks, S, comparison_problems, validate
from simdist.scenario.values import unmistakable

Source = str | os.PathLike[str] | Mapping[str, Any] | Scenario

OVERRIDES = "--set"  # where a problem with an override is said to be
ARGUMENTS = "arguments"  # likewise, with one that a library call was given
_NOTHING: Mapping[str, Any] = MappingProxyType({})
_MOST_LEVELS_UP = 2  # a file that is further off is no part of the same project


def load(
    source: Source,
    overrides: Mapping[str, Any] = _NOTHING,
    checks: Checks = _NOTHING,
    *,
    where: str = OVERRIDES,
) -> Scenario:
    """The scenario in `source` with the dotted `overrides` laid over it; None unsets a key.

    `checks` look up names, by dotted key, so that an unknown name is reported beside every other fault.
    A fault in the overrides is said to be at `where`.
    """
    if isinstance(source, Scenario) and not overrides and not checks:
        return source
    changes = Settings(overrides, where)
    loaded = _build(Scenario, [*_layers(source), changes], checks)
    earlier = source.side_effects if isinstance(source, Scenario) else ()
    return loaded.with_side_effects(tuple(one for one in earlier if not is_named(one.key, changes.values)))


def load_before_and_after(
    source: Source, overrides: Mapping[str, Any], checks: Checks, where: str
) -> tuple[Scenario | None, Scenario]:
    """As `load`, without and with the overrides. The first is None if only they make `source` a scenario."""
    if isinstance(source, Scenario):
        return source, load(source, overrides, checks, where=where)
    layers = _layers(source)  # once, since a pipe cannot be read again
    after = _build(Scenario, [*layers, Settings(overrides, where)], checks)
    try:
        return _build(Scenario, layers, _NOTHING) if overrides else after, after
    except ScenarioError:
        return None, after


def override(scenario: Scenario, changes: Mapping[str, Any]) -> Scenario:
    """`scenario` as if it had been written with these dotted keys, so that every default follows them.

    A block or a shorthand changes only the keys that it names. `simdist.job.what_if` keeps the defaults.
    """
    return load(scenario, changes, where="")


def keeping_baselines(before: Scenario, after: Scenario) -> Scenario:
    """`after`, a changed copy of `before`, with baselines that describe the same runs."""
    if not before.baselines:
        return after
    baselines = rebased(_settings(before).values, Settings(to_mapping(after)).values)
    return after.model_copy(update={"baselines": tuple(Baseline(**baseline) for baseline in baselines)})


def baseline_run(scenario: Scenario, index: int) -> Scenario:
    """The scenario that one of its baselines timed."""
    return load(run_values(_settings(scenario).values, scenario.baselines[index].model_dump()))


def load_cluster(cluster: Mapping[str, Any] | str | Cluster, checks: Checks = _NOTHING) -> Cluster:
    """A scenario's `cluster` block on its own."""
    if isinstance(cluster, Cluster):
        return cluster
    return _build(Cluster, [Settings({"cluster": cluster})], checks, "cluster")


def cluster_in(source: Source, overrides: Mapping[str, Any] = _NOTHING, checks: Checks = _NOTHING) -> Cluster:
    """The cluster of a scenario, which need not have a model."""
    return _build(Cluster, [*_layers(source), Settings(overrides, OVERRIDES)], checks, "cluster")


def input_files(*scenarios: Scenario) -> frozenset[Path]:
    """Every file that the scenarios were read from or name, even in a baseline, a variant or a replaced key.

    A changed or resolved copy of a scenario has the files of the original too.
    """
    return frozenset(path for scenario in scenarios for path in _settings(scenario).files)


def to_mapping(scenario: Scenario) -> dict[str, Any]:
    """Every key as JSON values. It loads again to an equal scenario."""
    return scenario.model_dump(mode="json")


@contextmanager
def located(
    source: Source, overrides: Mapping[str, Any] = _NOTHING, where: str = OVERRIDES
) -> Iterator[None]:
    """Says where each problem raised in the block was written, going by its key."""
    try:
        yield
    except ScenarioError as error:
        layers = [Settings({}), Settings(overrides, where)]
        with suppress(ScenarioError):  # the source itself may be the fault
            layers[:1] = _layers(source)
        raise type(error)(*(_locate(problem, layers) for problem in error.problems)) from None


def find_file(source: str | os.PathLike[str]) -> Path:
    """The file at this path, or else the shipped example of this name."""
    path, is_folder = Path(source), False
    with suppress(OSError, RuntimeError, ValueError):  # what cannot be a path is no file either
        path = path.expanduser()
        if not (is_folder := stat.S_ISDIR(path.stat().st_mode)):
            return path
    name, shipped = str(source).removesuffix(".yaml"), examples()
    if name in shipped:
        return shipped[name]
    if is_folder:
        cause = "a folder, not a scenario file"
    elif len(path.parts) > 1 or not shipped:
        cause = "no such file"
    else:
        cause = f"no such file or example; {suggest(name, shipped)}"
    raise refusal(source, cause)


def job_as_yaml(scenario: Scenario, folder: Path | None) -> str:
    """A scenario's file, without `compare` and `plan`. Paths are absolute unless it is for a `folder`."""
    written = scenario.model_dump(mode="json", exclude_unset=True, exclude={"compare", "plan"})
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output, yaml.width = False, sys.maxsize  # type: ignore[assignment]
    yaml.dump(SCENARIO.stamp | _as_typed("", written, folder), text)
    return text.getvalue()


def portable(key: str, value: Any, folder: Path) -> Any:
    """Paths in or near the folder become relative, so that they survive a move together."""
    if value and key == "cluster.calibration":
        return [_relative(path, folder) for path in value]
    return _relative(value, folder) if isinstance(value, str) and key in PATH_KEYS else value


def _layers(source: Source) -> list[Settings]:
    """In `job | {"cluster.nodes": 4}`, a dotted key overrides a block before it, as `--set` does."""
    if not isinstance(source, Mapping) or len({"." in str(key) for key in source}) < 2:
        return [_settings(source)]
    in_blocks: set[str] = set()
    later = {}
    for written, value in source.items():
        keys = Settings({written: value}).values
        if "." not in str(written):
            in_blocks.update(keys)
        elif any(is_within(earlier, key) for key in keys for earlier in in_blocks):
            later[written] = value
    return [_settings({key: value for key, value in source.items() if key not in later}), Settings(later)]


def _settings(source: Source) -> Settings:
    if isinstance(source, Scenario):
        settings = Settings(source.model_dump(mode="json", exclude_unset=True))
        settings.files.update(source.input_files)
        return settings
    if isinstance(source, Mapping):
        return with_includes(own_settings(source))
    if not isinstance(source, str | os.PathLike):
        raise ScenarioError(Problem("", f"a scenario is a path or a mapping, not {shown(source)}"))
    path = find_file(source)
    return with_includes(settings_in(path), path)


def _build(schema: type[S], layers: list[Settings], checks: Checks, prefix: str = "") -> S:
    values: dict[str, Any] = {}
    for layer in layers:
        before, values = values, changed(values, layer.values)
        if before.get("baselines") and "baselines" not in layer.values:
            values["baselines"] = rebased(before, values)
    problems = [problem for layer in layers for problem in layer.problems]
    problems += [Problem(INCLUDE, "only a scenario can include files") for layer in layers if layer.includes]
    problems += comparison_problems(values, checks)
    try:
        section = validate(schema, values, checks, prefix)
    except ScenarioError as error:
        problems += [problem for problem in error.problems if not _follows_from(problem, problems)]
    if problems:
        raise ScenarioError(*sorted((_locate(problem, layers) for problem in problems), key=_reading_order))
    if isinstance(section, Scenario):
        return section.read_from(path for layer in layers for path in layer.files)
    return section


def _follows_from(problem: Problem, earlier: list[Problem]) -> bool:
    """Whether a key is only missing because what was written there could not be read."""
    return problem.cause.startswith("missing") and any(is_within(p.key, problem.key) for p in earlier)


def _locate(problem: Problem, layers: list[Settings]) -> Problem:
    """Places a problem at its key, or at the nearest section around it, in the last layer that has one."""
    key = problem.key
    while key and not problem.where:
        for layer in reversed(layers):
            if key in layer.places:
                return replace(problem, where=layer.places[key])
        key = parent(key)
    return replace(problem, where=problem.where or layers[0].origin)


def _reading_order(problem: Problem) -> tuple[bool, int]:
    line = problem.where.rpartition(":")[2]
    return (False, int(line)) if line.isdecimal() else (True, 0)


def _as_typed(key: str, value: Any, folder: Path | None) -> Any:
    """As a person would write it."""
    if key == "baselines":
        return [_as_typed("", entry, folder) for entry in value]
    if isinstance(value, dict):
        prefix = "" if key in ("", "set") else f"{key}."  # a baseline's keys start from the top again
        return {name: _as_typed(prefix + name, inner, folder) for name, inner in value.items()}
    if isinstance(value, float) and value.is_integer():
        return int(value)
    value = unmistakable(key, value, is_stored=True)
    return portable(key, value, folder) if folder else value


def _relative(path: str, folder: Path) -> str:
    whole, folder = Path(path).resolve(), folder.resolve()
    near = [folder, *folder.parents[:-1][:_MOST_LEVELS_UP]]
    if not any(map(whole.is_relative_to, near)):
        return whole.as_posix()
    relative = Path(os.path.relpath(whole, folder)).as_posix()
    return f"./{relative}" if relative.startswith("~") else relative
