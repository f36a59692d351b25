"""Recognises files by their content, and reads them so that each gains from what the others show."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from simdist.advice import Blank, importing_again, spelled
from simdist.cost.collectives import bus_factor
from simdist.errors import Problem, ScenarioError
from simdist.files.text import SourceFile, open_source
from simdist.formatting import counted, format_rate
from simdist.garbage import collector_paused
from simdist.importing import deepspeed, hf_config, pipedream
from simdist.importing.dataset.formats import FIELDS
from simdist.importing.imported_file import (
    ACHIEVED,
    NETWORK_KIND,
    NICS,
    NODE_SIZE,
    NODES,
    Files,
    ImportedFile,
    known,
)
from simdist.importing.links import ib_write_bw, iperf3, nccl_tests, p2p, topology
from simdist.importing.logs import hf_trainer, horovod, megatron, mxnet, nemo, tf_cnn, torchtitan
from simdist.importing.merging import node_size, preset_cluster
from simdist.importing.trace import torch_profiler
from simdist.importing.trainers import config as trainer_config
from simdist.job.cluster import fill_cluster
from simdist.job.measured_links import crosses_network
from simdist.job.notes import Notes
from simdist.scenario.calibration import KIND as CALIBRATION
from simdist.scenario.loading import cluster_in, load
from simdist.scenario.schema import LONGEST_STEP_S, SHORTEST_STEP_S, Cluster

SAME_RATE = 0.1  # two tests of one link agree this well

_CONFIGURATIONS = (trainer_config.KIND, deepspeed.KIND)
_BATCHES = ("training.micro_batch", "training.global_batch")

_SCENARIO = re.compile(r"^(model|cluster|baselines|include)(\.[\w.]+)?:(\s|$)", re.MULTILINE)
_RECORD = re.compile(r'^[ \[]*\{\s*"', re.MULTILINE)
_WEB_PAGE = re.compile(r"\s*<(!doctype html|html)", re.IGNORECASE)
# With NCCL_DEBUG=INFO, any log may have these.
_ON_SOCKETS = ("Using network Socket", "Using internal Network Socket", "via NET/Socket")
_SMALLEST_SCENARIO = {"model": "gpt2", "cluster.gpu": "cpu"}


class Reader(Protocol):
    """A module that knows one tool's files. It may recognise a lookalike, so as to refuse it by name."""

    def recognises(self, file: SourceFile) -> bool:
        """Whether the file is this tool's, by its content alone."""

    def read(self, file: SourceFile) -> ImportedFile:
        """What a recognised file says. Raises `ScenarioError` if it is damaged or of no use."""


# The first that recognises a file reads it.
READERS: list[Reader] = [
    # JSON
    deepspeed,
    trainer_config,  # or YAML, or TOML
    torch_profiler,
    hf_config,
    iperf3,  # or text
    # text
    nccl_tests,
    topology,
    p2p,
    ib_write_bw,
    pipedream,
    megatron,
    nemo,
    torchtitan,
    tf_cnn,
    horovod,
    mxnet,
    hf_trainer,
]


def read_files(paths: Iterable[Path], hints: Mapping[str, Any]) -> dict[Path, ImportedFile]:
    """Reads each file, with the user's dotted keys and what the other files show as hints.

    Raises `ScenarioError`, with a problem for each file that is refused.
    """
    alone = _read_all(paths, hints)
    files: dict[Path, ImportedFile] = {}
    for path, result in alone.items():
        if ACHIEVED in result.settings:
            result = _as_link_test(path, result, alone, hints)
        elif result.kind in _CONFIGURATIONS:
            result = _with_other_configurations(path, result, alone, hints)
        elif NODE_SIZE not in hints and (size := _size_for(result, alone, hints)):
            result = _reread(path, result, {**hints, NODE_SIZE: size})
        files[path] = _warned(result, *_gaps(result, hints), *_displaced(result, files))
    return files


@collector_paused()
def read_file(path: Path, given: Mapping[str, Any] | None = None) -> ImportedFile:
    """Reads one file alone. `given` holds dotted keys for what it leaves open. Raises `ScenarioError`."""
    file = open_source(path, given)
    reader = next((reader for reader in READERS if reader.recognises(file)), None)
    if reader is None:
        trainer_config.check_syntax(file)
        raise file.refusal(_why_unknown(file))
    result = reader.read(file)
    _check(result, file)
    return replace(result, on_sockets=any(mark in file.text for mark in _ON_SOCKETS))


def _why_unknown(file: SourceFile) -> str:
    document = file.json if isinstance(file.json, dict) else {}
    header = file.text[:10_000].partition("\n")[0].lower()
    if header.startswith("version https://git-lfs"):
        return "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
    if _WEB_PAGE.match(file.text):
        return "a web page, not the file that it shows; download the raw file"
    if document.get("kind") == CALIBRATION:
        return "a calibration file needs no importing; name it in a scenario as cluster.calibration"
    if "breakdown_s" in document:
        return "a prediction of simdist's, not a measurement"
    if "cluster" in document or _SCENARIO.search(file.text):
        return "this looks like a scenario, which needs no importing; predict it, or name it under `include`"
    if "forward_s" in header and "backward_s" in header:
        return "a profile needs no importing; name it in a scenario as model.profile"
    if "measured." in header:
        return "a table of runs needs no importing; `simdist validate` scores it"
    if _RECORD.search(file.text[:10_000]) and not (file.json_fault or document):
        return f"if this is training data, it must be a saved file of only JSON, whose samples have {FIELDS}"
    kinds = spelled("`simdist import --help`", "the manual's page on importing")
    return file.json_fault or f"not a file that simdist can import; {kinds} lists the kinds"


def _check(result: ImportedFile, file: SourceFile) -> None:
    """Holds what was read to the limits of what a user may write, so that a damaged file stops here."""
    try:
        for settings in (result.settings, *(run.settings for run in result.runs)):
            load(_SMALLEST_SCENARIO, settings)
    except ScenarioError as error:
        key, cause = error.problems[0].key, error.problems[0].cause
        raise file.refusal(f"it gives a {key} that cannot be right: {cause}") from None
    for run in result.runs:
        if run.step_s and not SHORTEST_STEP_S <= run.step_s <= LONGEST_STEP_S:
            raise file.refusal(f"a step of {run.step_s:.3g} s cannot be right")


def _read_all(paths: Iterable[Path], hints: Mapping[str, Any]) -> dict[Path, ImportedFile]:
    files = {}
    problems: list[Problem] = []
    for path in {os.path.realpath(path): path for path in paths}.values():
        try:
            files[path] = read_file(path, hints)
        except ScenarioError as error:
            problems += error.problems
    if problems:
        raise ScenarioError(*problems)
    return files


def _size_for(result: ImportedFile, files: Files, hints: Mapping[str, Any]) -> int | None:
    """The GPUs in a node, if knowing them could change what was found."""
    if not (result.runs or result.calibration or result.profile):
        return node_size(files, hints)
    # It may have assumed a size. Only a file that lists every GPU can correct that: a run may use a few.
    size = node_size({path: one for path, one in files.items() if one.kind in ("topology", "p2p")}, hints)
    return size if result.settings.get(NODE_SIZE, size) != size else None


def _as_link_test(path: Path, result: ImportedFile, files: Files, hints: Mapping[str, Any]) -> ImportedFile:
    """The rate of one NIC gives way to a whole network's curve, and is otherwise multiplied by the NICs."""
    for other, its in files.items():
        if _times_the_network(its, hints):
            warning = f"This sets nothing, because {other} timed the whole network as training uses it."
            return replace(result, settings={}, warnings=(warning,))
    if NICS in hints:
        return result
    shown = [one.facts["nics_near_gpus"] for one in files.values() if one.kind == "topology"]
    ports, kind = shown[-1] if shown else 0, result.settings.get(NETWORK_KIND)
    preset = preset_cluster(hints)
    usual = preset.network.nics if preset and kind in (None, preset.network.kind) else None
    if nics := (kind != "ethernet" and ports) or usual:
        return _reread(path, result, {**hints, NICS: nics})
    if ports > 1:
        return _warned(result, f"The topology's {ports} ports are for RDMA, so they are not counted for TCP.")
    return result


def _times_the_network(file: ImportedFile, hints: Mapping[str, Any]) -> bool:
    """Whether it has a curve that leaves its node, and its rack if the file or the user shows one."""
    if not (file.calibration and file.calibration.curves):
        return False
    try:
        cluster, _ = fill_cluster(cluster_in(file.settings, hints), Notes())
    except ScenarioError:  # nothing names the GPU yet
        cluster = Cluster()
    return any(crosses_network(curve, cluster) for curve in file.calibration.curves)


def _with_other_configurations(
    path: Path, result: ImportedFile, files: Files, hints: Mapping[str, Any]
) -> ImportedFile:
    """A trainer's file takes in accelerate's and DeepSpeed's."""
    others = [other for other, its in files.items() if its.kind in _CONFIGURATIONS and other != path]
    if not all(map(Path.is_file, [path, *others])):  # a pipe cannot be read twice
        return result
    if result.kind == deepspeed.KIND:
        is_taken_in = any(files[one].settings.get("software.model_code") == "transformers" for one in others)
        return replace(result, settings={}, warnings=()) if is_taken_in else result
    file = open_source(path, known({NODE_SIZE: node_size(files, hints)}) | dict(hints))
    _check(result := trainer_config.read(file, list(map(open_source, others))), file)
    return result


def _reread(path: Path, result: ImportedFile, hints: Mapping[str, Any]) -> ImportedFile:
    """A pipe cannot be read twice, and a file may contradict the hints; then the first reading stands."""
    with suppress(ScenarioError):
        return read_file(path, hints) if path.is_file() else result
    return result


def _warned(result: ImportedFile, *warnings: str) -> ImportedFile:
    return replace(result, warnings=(*result.warnings, *warnings))


def _displaced(result: ImportedFile, earlier: Files) -> Iterator[str]:
    """Of two measurements of one thing, a calibration keeps the later."""
    for what, rate in _best_rates(result).items():
        for path, other in earlier.items():
            before = _best_rates(other).get(what, rate)
            if not math.isclose(before, rate, rel_tol=SAME_RATE):
                yield (
                    f"{path} also timed {what}, and reached {format_rate(before)} against "
                    f"{format_rate(rate)} here; this later file wins."
                )


def _best_rates(result: ImportedFile) -> dict[str, float]:
    if not result.calibration:
        return {}
    rates = {}
    if copies := result.calibration.copies:
        rates["copies between GPUs"] = max(copy.bytes_per_s for copy in copies)
    for curve in result.calibration.curves:
        what = f"{curve.op} on {counted(curve.nodes, 'node')} of {curve.ranks_per_node}"
        rates[what] = bus_factor(curve.op, curve.ranks) * max(p.size_bytes / p.seconds for p in curve.points)
    return rates


def _gaps(result: ImportedFile, hints: Mapping[str, Any]) -> Iterator[str]:
    gaps = {}
    if NODES not in hints and any(not run.gpus for run in result.runs):
        gaps["how many GPUs ran"] = {NODES: Blank("N"), NODE_SIZE: Blank("M")}
    if any(not any(run.settings.get(key) or key in hints for key in _BATCHES) for run in result.runs):
        gaps["the batch"] = {"training.micro_batch": Blank("B")}
    if settings := {key: blank for gap in gaps.values() for key, blank in gap.items()}:
        yield (
            f"It does not show {' or '.join(gaps)}, so its baseline will be read as a run of the scenario as "
            f"written. To settle that, add {importing_again(settings)}."
        )
