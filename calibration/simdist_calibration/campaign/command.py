"""The body of `simdist calibrate all`: its parts, and how the time is shared among them."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from simdist.errors import ScenarioError, refusal
from simdist.files.writing import unused, write_whole, writing
from simdist.formatting import format_duration, printable
from simdist.scenario.calibration import Calibration, read_calibration, write_calibration
from simdist_calibration.campaign.parts import CALIBRATION, INTERRUPTED, PartResult, PartRunner
from simdist_calibration.campaign.results import Findings, present
from simdist_calibration.check.hugging_face import FINE_TUNES
from simdist_calibration.device import gpu_index
from simdist_calibration.launchers import meet, placement

_PAGE_SHARE, _MOST_PAGE_S = 0.1, 20.0  # of the time, for the page
_LATER_WEIGHT = 0.5  # the estimates are rough and parts mostly end early, so one may borrow from later ones
_ONLY_A_TRIAL = "With --quick the models are tiny: their runs show that it all works, not how close it is."

# What each model is trained with on all the ranks. A server over Gloo is slow, so it gets the smallest.
# A failure ends its model's list, so the lists differ in their order.
_STRATEGIES = {"transformer": "ddp,1f1b,fsdp", "cnn": "ps,ddp,fsdp", "mlp": "gpipe,fsdp,ddp"}


class Part(NamedTuple):
    """In its arguments, `{}` stands for a folder of its own."""

    name: str
    usual_s: float  # on a GPU, as estimated; a part's share of the time that is left goes by this
    arguments: tuple[str, ...]
    everywhere: bool = False

    @property
    def is_check(self) -> bool:
        return self.arguments[0] == "check"


def run_campaign(folder: Path, seconds: float, device: str, *, quick: bool) -> bool:
    """Every rank calls this, and rank 0 writes into `folder`, or beside it if that is in use.

    False after an interruption. A part that fails is listed; if all do, it raises `ScenarioError`.
    """
    gpu_index(device)
    place, ends_s = placement(), psutil.Process().create_time() + seconds
    with tempfile.TemporaryDirectory() as scratch:
        runner = PartRunner(place, meet() if place.ranks > 1 else None, Path(scratch))
        if place.rank:
            # If it failed, a launcher would end rank 0 before that has written the page.
            with suppress(KeyboardInterrupt):
                runner.follow(seconds)
            return True
        with runner.leading():
            findings, options = Findings(_made(folder), place), ("--device", device, *["--quick"] * quick)
            findings.warnings += [_ONLY_A_TRIAL] * quick
            ends_s -= min(_PAGE_SHARE * seconds, _MOST_PAGE_S)
            complete = _run_parts(list(parts_for(place.ranks)), options, ends_s, runner, findings)
            if not (findings.calibration.compute or findings.calibration.curves or not complete):
                raise refusal("", f"nothing was measured: {next(iter(findings.parts.values()))}")
            present(findings)
    return complete


def parts_for(ranks: int) -> Iterator[Part]:
    """In order. Each model is a part of its own, since ranks cannot go on once one has run out of memory."""
    measured, check = ("-o", "{}/measured.json"), ("check", f"{{}}/{CALIBRATION}", "--json", "--models")
    yield Part("kernels, host and copies", 240, measured)
    if ranks > 1:
        yield Part("links", 70, ("links", *measured), everywhere=True)
    yield Part("Hugging Face steps", 65, (*check, ",".join(FINE_TUNES)))
    yield from (Part(f"{model}, alone", 20, (*check, model)) for model in _STRATEGIES)
    for model, strategies in _STRATEGIES.items() if ranks > 1 else ():
        yield Part(
            f"{model}, on {ranks} ranks", 45, (*check, model, "--strategies", strategies), everywhere=True
        )


def _run_parts(
    parts: list[Part], options: tuple[str, ...], ends_s: float, runner: PartRunner, findings: Findings
) -> bool:
    findings.parts = {part.name: "not run" for part in parts}
    with suppress(KeyboardInterrupt):
        for index, part in enumerate(parts):
            started_s, calibration = time.time(), findings.calibration
            later_s = _LATER_WEIGHT * sum(one.usual_s for one in parts[index + 1 :])
            seconds = (ends_s - started_s) * part.usual_s / (part.usual_s + later_s)
            if seconds <= 0 or (part.is_check and not calibration.device):
                continue
            print(f"{part.name}: up to {format_duration(seconds)}", file=sys.stderr, flush=True)
            arguments = (*part.arguments, *options, *_precision(part, calibration))
            result = runner.run(arguments, seconds, calibration.model_dump_json(), everywhere=part.everywhere)
            _keep(part, result, findings)
            took = format_duration(time.time() - started_s)
            ending = f"failed after {took}: {result.failure}" if result.failure else f"done in {took}"
            findings.parts[part.name] = ending
            print(printable(f"  {ending}"), file=sys.stderr, flush=True)
            if result.failure == INTERRUPTED:
                return False
        return True
    return False


def _precision(part: Part, calibration: Calibration) -> tuple[str, ...]:
    """The fastest that was calibrated and that the check can train in."""
    fitted = calibration.compute.constants if calibration.compute and part.is_check else {}
    usable = [one for one in (("tf32",) if part.everywhere else ("bf16", "fp16")) if one in fitted]
    return ("--precision", usable[0]) if usable else ()


def _keep(part: Part, result: PartResult, findings: Findings) -> None:
    """Writes what a part found at once, since the job may be ended at any time."""
    findings.log += f"== {part.name}\n{result.log}"
    write_whole(findings.log, findings.folder / "log.txt")
    if part.is_check:
        with suppress(ValueError):  # it was ended before it could print; a library may have printed first
            report, _ = json.JSONDecoder().raw_decode(result.printed, result.printed.index('{\n  "device"'))
            findings.add_check(report)
        return
    with suppress(ScenarioError):
        for path in result.written[:1]:
            findings.calibration = _joined(findings.calibration, read_calibration(path))
            write_calibration(findings.calibration, findings.folder / CALIBRATION)


def _joined(first: Calibration, second: Calibration) -> Calibration:
    """The kernels' file, with the links of the second."""
    if not (first.device and second.device):
        return second.model_copy(update={"source": "simdist calibrate all"})
    device = first.device.model_copy(update={"versions": first.device.versions | second.device.versions})
    both = {"complete": first.complete and second.complete, "skipped": first.skipped + second.skipped}
    return first.model_copy(
        update=both | {"device": device, "curves": second.curves, "fan_in": second.fan_in}
    )


def _made(folder: Path) -> Path:
    """Nothing is ever replaced: a folder that holds anything gets a numbered one beside it."""
    with writing(folder):
        if not folder.is_dir() or any(folder.iterdir()):
            folder = unused(folder.resolve() if folder.name in ("", "..") else folder)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    return folder
