"""From the runs in a log, whichever tool wrote it, to facts, settings and baselines."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from simdist.hardware.gpus import identify_gpu
from simdist.models.catalog import model_name
from simdist.readers.found import Found, Run
from simdist.readers.logs.readings import unsteadiness
from simdist.readers.source import SourceFile
from simdist.readers.unlisted_gpus import unlisted_gpu
from simdist.scenario.errors import ScenarioError
from simdist.scenario.keys import SECTIONS
from simdist.scenario.words import counted, format_duration, format_number

KIND = "training-log"
SAME_RUN_SPREAD = 1.1  # runs further apart than this differed in something that the log does not show

_DATE = re.compile(r"\b(20[1-9]\d)-[01]\d-[0-3]\d[ T]\d\d:")
_DEVICE = re.compile(
    r"(?:device: \d+, name|CUDA capacity): ([\w -]{1,60}?)(?:, pci| with )"
)  # TensorFlow, torchtitan
_VARIANT = re.compile(r"[-_]?v1(\.5|b)?$")  # of a ResNet, all with about the same work


@dataclass(frozen=True)
class Timed:
    """One run. None stands for whatever the log does not reveal, in `settings` and `facts` too."""

    step_s: float | None = None
    samples_per_s: float | None = None  # of the whole job, never of one rank
    gpus: int | None = None
    batch: int | None = None  # samples in one step of the whole job
    settings: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    nodes: int | None = None
    tokens_only: bool = False  # it has a rate worth showing, but none to fit to
    paces: Sequence[float] = ()  # in order, each in proportion to the time of a step


def given_gpus(file: SourceFile) -> int | None:
    nodes, size = file.given.get("cluster.nodes"), file.given.get("cluster.gpus_per_node")
    return nodes * size if nodes and size else None


def built_in_model(name: str | None) -> str | None:
    with suppress(ScenarioError):
        return model_name(_VARIANT.sub("", (name or "").lower()).replace("v3", "3"))
    return None


def one_pass(micro_batch: int | None) -> dict[str, Any]:
    """The batch of a tool that never accumulates gradients."""
    return {"training.micro_batch": micro_batch, "training.accumulation": micro_batch and 1}


def found_in(file: SourceFile, tool: str, runs: Sequence[Timed], **facts: Any) -> Found:
    """The facts and settings are those of the last of the largest runs; each run becomes a baseline."""
    if not any(run.step_s or run.samples_per_s or run.tokens_only for run in runs):
        causes = [warning for run in runs for warning in run.warnings] or ["It may be cut short."]
        raise file.refusal(f"a log of {tool} without a usable timing. {causes[-1]}")
    names = sorted({name.strip() for name in _DEVICE.findall(file.plain)})
    devices = {name: identify_gpu(name, None, None) for name in names}
    stack = _stack(file, set(devices.values()))
    runs = [_completed(run, file, stack) for run in runs]
    distinct, warnings = _distinct([run for run in runs if run.step_s or run.samples_per_s])
    if "cluster.gpu" not in file.given:
        warnings += [unlisted_gpu(name) for name, listed in devices.items() if not listed]
    main = max(reversed(distinct or runs), key=lambda run: run.gpus or 0)
    unset = dict.fromkeys(main.settings)  # lest another run inherit what only the main one had
    each = {"runs": [_facts(run) for run in runs]} if len(runs) > 1 else {}
    return Found(
        KIND,
        summary=tuple(_sentence(tool, run) for run in distinct or [main]),
        facts={"tool": tool, **_facts(main), **_known(facts), **each},
        settings={key: value for key, value in main.settings.items() if not _is_default(key, value)},
        runs=tuple(
            Run(run.step_s, run.samples_per_s, run.gpus, unset | run.settings, run.nodes) for run in distinct
        ),
        warnings=tuple(dict.fromkeys([*(one for run in runs for one in run.warnings), *warnings])),
    )


def _completed(run: Timed, file: SourceFile, stack: Mapping[str, Any]) -> Timed:
    settings = {**stack, **_known(run.settings)}
    step_s, rate, warnings = run.step_s, run.samples_per_s, (*run.warnings, *unsteadiness(run.paces))
    if run.batch and (step_s or rate):
        step_s = step_s or run.batch / (rate or 1)
        rate = rate or run.batch / step_s
    if (name := run.facts.get("model")) and not built_in_model(name):
        warnings += (f"Its model, {name}, is not built in; the scenario's is taken to be that one.",)
    gpus = run.gpus or given_gpus(file)
    return replace(run, step_s=step_s, samples_per_s=rate, gpus=gpus, settings=settings, warnings=warnings)


def _stack(file: SourceFile, gpus: set[str | None]) -> dict[str, Any]:
    """The GPU, if the log names one that is built in, and a year that its software was no newer than."""
    date = _DATE.search(file.text)
    return _known(
        {"cluster.gpu": gpus.pop() if len(gpus) == 1 else None, "software.year": date and int(date[1])}
    )


def _distinct(runs: Sequence[Timed]) -> tuple[list[Timed], list[str]]:
    """One run for each configuration: the median of its repeats, or the last if they disagree."""
    repeats: dict[str, list[Timed]] = {}
    for run in runs:
        repeats.setdefault(repr((run.gpus, run.batch, run.settings, not run.step_s)), []).append(run)
    distinct, warnings = [], []
    for group in repeats.values():
        ranked = sorted(group, key=_slowness)
        spread = _slowness(ranked[-1]) / _slowness(ranked[0])
        distinct.append(group[-1] if spread > SAME_RUN_SPREAD else ranked[len(ranked) // 2])
        if spread > SAME_RUN_SPREAD:
            warnings.append(
                f"{len(group)} runs that look alike differ {spread:.2f}× in speed; the last is used. "
                "Split the log to import another."
            )
    return distinct, warnings


def _slowness(run: Timed) -> float:
    return run.step_s or 1 / (run.samples_per_s or 1)


def _facts(run: Timed) -> dict[str, Any]:
    timing = {"step_s": run.step_s, "samples_per_s": run.samples_per_s, "gpus": run.gpus}
    batch = {"micro_batch": run.settings.get("training.micro_batch"), "global_batch": run.batch}
    return _known(timing | batch | run.facts)


def _sentence(tool: str, run: Timed) -> str:
    rates = [f"{format_duration(run.step_s)} a step"] if run.step_s else []
    rates += [f"{format_number(run.samples_per_s)} samples/s"] if run.samples_per_s else []
    parts = [
        " and ".join(rates) or "no step time",
        f" for {run.facts['model']}" if run.facts.get("model") else "",
        f" on {counted(run.gpus, 'GPU')}" if run.gpus else "",
        f", at a global batch of {run.batch:,}" if run.batch else "",
    ]
    return f"{tool}: {''.join(parts)}."


def _known(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _is_default(key: str, value: Any) -> bool:
    section, _, name = key.rpartition(".")
    return bool(SECTIONS[section].model_fields[name].default == value)
