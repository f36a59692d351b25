"""What the readers of training logs share: finding figures in a log, and making baselines of its runs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from statistics import median
from typing import Any, NamedTuple

from simdist.files.text import SourceFile
from simdist.formatting import counted, format_duration, format_number
from simdist.hardware.gpus import identify_gpu
from simdist.importing.imported_file import NODE_SIZE, NODES, ImportedFile, ImportedRun, known, unlisted_gpu
from simdist.models.catalog import catalog_name
from simdist.models.hub_models import built_in
from simdist.scenario.keys import SECTIONS

KIND = "training-log"
SAME_RUN_SPREAD = 1.1  # runs further apart than this differed in something that the log does not show

_DATE = re.compile(r"\b(20[1-9]\d)-[01]\d-[0-3]\d[ T]\d\d:")
_DEVICE = re.compile(
    r"(?:device: \d+, name|CUDA capacity): ([\w -]{1,60}?)(?:, pci| with )"
)  # TensorFlow, torchtitan
_VARIANT = re.compile(r"[-_]?v1(\.5|b)?$")  # of a ResNet, all with about the same work

NUMBER = r"\d{1,15}(?:,\d{3}){0,4}(?:\.\d{1,20})?(?:[eE][-+]?\d{1,3})?"
WHOLE = r"\d{1,3}(?:,\d{3}){1,2}\b|\d{1,9}\b"
WARM_UP_SLOWDOWN = 1.1
UNSTEADY_SHARE = 0.2  # of the readings; fewer are checkpoints and hiccups
MOST_LAG = 2  # readings by which one rank's output may trail another's


class Reading(NamedTuple):
    step: int
    value: float


@dataclass(frozen=True)
class Log:
    """The text of a log, or of one run in it. The patterns that it is searched for have one group."""

    text: str
    given: Mapping[str, Any]  # the user's dotted keys

    @classmethod
    def of(cls, file: SourceFile) -> "Log":
        """The whole file, without colour codes."""
        return cls(file.plain, file.given)

    @property
    def given_gpus(self) -> int | None:
        nodes, size = self.given.get(NODES), self.given.get(NODE_SIZE)
        return nodes * size if nodes and size else None

    def last(self, pattern: str) -> str | None:
        """What the group matched last, if it ever did."""
        matches: list[str] = re.findall(pattern, self.text, re.MULTILINE)
        return matches[-1] if matches else None

    def number(self, pattern: str) -> float | None:
        """The last match, if it is a positive number."""
        return number(self.last(pattern))

    def whole(self, pattern: str) -> int | None:
        """The last match, if it is a positive whole number."""
        return whole(self.last(pattern))

    def readings(self, pattern: re.Pattern[str]) -> list[Reading]:
        """Every usable match of a pattern with the groups `step` and `value`, as printed."""
        matches = pattern.finditer(self.text)
        return [Reading(int(match["step"]), value) for match in matches if (value := number(match["value"]))]

    def runs(self, header: re.Pattern[str], timing: re.Pattern[str]) -> list["Log"]:
        """Each timed run. Every rank may print a header, so one begins another run only after timings."""
        text, start, parts = self.text, 0, list[str]()
        while seen := timing.search(text, start):
            end = next_run.start() if (next_run := header.search(text, seen.end())) else len(text)
            parts += _split_at_restarts(text[start:end], timing)
            start = end
        return [Log(part, self.given) for part in parts]


@dataclass(frozen=True)
class LoggedRun:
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


def imported_log(
    file: SourceFile, tool: str, runs: Sequence[LoggedRun], printed: Sequence[Reading] = (), unit: str = ""
) -> ImportedFile:
    """A baseline for each distinct run, with the facts and settings of the last of the largest.

    The figures as `printed`, in `unit`, are summed up among the facts, so that the user can tell that the
    right ones were read. Raises `ScenarioError` if no run has a timing.
    """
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
    readings = {"readings": _described(printed, unit)} if printed else {}
    each = {"runs": [_facts(run) for run in runs]} if len(runs) > 1 else {}
    return ImportedFile(
        KIND,
        summary=tuple(_sentence(tool, run) for run in distinct or [main]),
        facts={"tool": tool, **_facts(main), **readings, **each},
        settings={key: value for key, value in main.settings.items() if not _is_default(key, value)},
        runs=tuple(
            ImportedRun(run.step_s, run.samples_per_s, run.gpus, unset | run.settings, run.nodes)
            for run in distinct
        ),
        warnings=tuple(dict.fromkeys([*(one for run in runs for one in run.warnings), *warnings])),
    )


def built_in_model(name: str | None) -> str | None:
    """simdist's name for a model that a log calls `name`, or None if it has none."""
    if name and "/" in name and built_in(name):
        return name
    return catalog_name(_VARIANT.sub("", (name or "").lower()))


def one_pass(micro_batch: int | None) -> dict[str, Any]:
    """The batch settings of a tool that never accumulates gradients."""
    return {"training.micro_batch": micro_batch, "training.accumulation": micro_batch and 1}


def number(text: str | None) -> float | None:
    """The number in `text`, or None unless it could be a time, a rate or a count."""
    try:
        value = float((text or "").replace(",", ""))
    except ValueError:
        return None
    return value if 1e-9 < value < 1e15 else None


def whole(text: str | None) -> int | None:
    """As `number`, and None too if it has a fraction."""
    value = number(text)
    return int(value) if value and value.is_integer() else None


def by_step(readings: Iterable[Reading]) -> list[Reading]:
    """One reading for each step, in order: the median of the ranks that printed it."""
    values = defaultdict(list)
    for step, value in readings:
        values[step].append(value)
    return [Reading(step, median(values[step])) for step in sorted(values)]


def paces(rates: Iterable[Reading]) -> list[float]:
    """The reciprocal of each step's rate, which is in proportion to its time."""
    return [1 / reading.value for reading in by_step(rates)]


def steady_time(seconds: Sequence[float]) -> float:
    """The median past warm-up, of times that are in order."""
    return median(_past_warm_up(seconds))


def steady_rate(readings: Iterable[Reading]) -> float:
    """The rate of the median step past warm-up."""
    return 1 / steady_time(paces(readings))


def _completed(run: LoggedRun, file: SourceFile, stack: Mapping[str, Any]) -> LoggedRun:
    settings = {**stack, **known(run.settings)}
    step_s, rate, warnings = run.step_s, run.samples_per_s, (*run.warnings, *_unsteadiness(run.paces))
    if run.batch and (step_s or rate):
        step_s = step_s or run.batch / (rate or 1)
        rate = rate or run.batch / step_s
    if (name := run.facts.get("model")) and not built_in_model(name):
        warnings += (f"Its model, {name}, is not built in; the scenario's is taken to be that one.",)
    gpus = run.gpus or Log.of(file).given_gpus
    return replace(run, step_s=step_s, samples_per_s=rate, gpus=gpus, settings=settings, warnings=warnings)


def _stack(file: SourceFile, gpus: set[str | None]) -> dict[str, Any]:
    """The GPU, if the log names one that is built in, and a year that its software was no newer than."""
    date = _DATE.search(file.text)
    return known(
        {"cluster.gpu": gpus.pop() if len(gpus) == 1 else None, "software.year": date and int(date[1])}
    )


def _distinct(runs: Sequence[LoggedRun]) -> tuple[list[LoggedRun], list[str]]:
    """One run for each configuration: the median of its repeats, or the last if they disagree."""
    repeats: dict[str, list[LoggedRun]] = {}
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


def _slowness(run: LoggedRun) -> float:
    return run.step_s or 1 / (run.samples_per_s or 1)


def _facts(run: LoggedRun) -> dict[str, Any]:
    timing = {"step_s": run.step_s, "samples_per_s": run.samples_per_s, "gpus": run.gpus}
    batch = {"micro_batch": run.settings.get("training.micro_batch"), "global_batch": run.batch}
    return known(timing | batch | run.facts)


def _sentence(tool: str, run: LoggedRun) -> str:
    rates = [f"{format_duration(run.step_s)} a step"] if run.step_s else []
    rates += [f"{format_number(run.samples_per_s)} samples/s"] if run.samples_per_s else []
    parts = [
        " and ".join(rates) or "no step time",
        f" for {run.facts['model']}" if run.facts.get("model") else "",
        f" on {counted(run.gpus, 'GPU')}" if run.gpus else "",
        f", at a global batch of {run.batch:,}" if run.batch else "",
    ]
    return f"{tool}: {''.join(parts)}."


def _described(printed: Sequence[Reading], unit: str) -> dict[str, Any]:
    values = [reading.value for reading in printed]
    return {"unit": unit, "count": len(values), "first": values[0], "median": median(values)}


def _is_default(key: str, value: Any) -> bool:
    section, _, name = key.rpartition(".")
    return bool(SECTIONS[section].model_fields[name].default == value)


def _unsteadiness(seconds: Sequence[float]) -> list[str]:
    """A warning, if no one figure can stand for these readings."""
    if not seconds:
        return []
    usual = steady_time(seconds)
    ratios = [reading / usual for reading in _past_warm_up(seconds)]
    strays = sum(max(ratio, 1 / ratio) > WARM_UP_SLOWDOWN for ratio in ratios)
    if strays < max(2, UNSTEADY_SHARE * len(ratios)):
        return []
    return [
        f"Its speed was unsteady: {strays} of {len(ratios)} readings past warm-up are over 10% off, and "
        f"steps took {min(ratios):.2f} to {max(ratios):.2f} times the median. "
        "Cut the log to the part that you mean."
    ]


def _past_warm_up(seconds: Sequence[float]) -> list[float]:
    """Warm-up is the leading readings that are slower than the later half."""
    settled = WARM_UP_SLOWDOWN * median(seconds[len(seconds) // 2 :])
    return list(dropwhile(lambda reading: reading > settled, seconds))


def _split_at_restarts(text: str, reading: re.Pattern[str]) -> Iterator[str]:
    """Where the count in the groups `epoch` and `step` begins again, and not because one rank lags."""
    start = 0
    steps: dict[tuple[int, ...], bool] = {}
    for match in reading.finditer(text):
        if groups := [int(count) for name in ("epoch", "step") if (count := match.groupdict().get(name))]:
            if len(steps) > MOST_LAG and tuple(groups) == next(iter(steps)):
                cut = text.rfind("\n", start, match.start()) + 1 or match.start()
                yield text[start:cut]
                start, steps = cut, {}
            steps[tuple(groups)] = True
    yield text[start:]
