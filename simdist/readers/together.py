"""Reads several files, so that each has the benefit of what the others show."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from simdist.cost.collectives import bus_factor
from simdist.hardware.presets import find_preset
from simdist.readers.found import Found
from simdist.readers.links.common import ACHIEVED, NICS
from simdist.readers.merging import NODE_SIZE, NODES, Files, node_size
from simdist.readers.recognise import read_file
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.loading import load_cluster
from simdist.scenario.words import counted, format_rate

SAME_RATE = 0.1  # two tests of one link agree this well

_BATCHES = ("training.micro_batch", "training.global_batch")


def read_together(paths: Iterable[Path], hints: Mapping[str, Any]) -> dict[Path, Found]:
    """`hints` are the user's dotted keys. Raises `ScenarioError`, with a problem for each refused file."""
    alone = _read_all(paths, hints)
    files: dict[Path, Found] = {}
    for path, found in alone.items():
        if ACHIEVED in found.settings:
            found = _as_link_test(path, found, alone, hints)
        elif NODE_SIZE not in hints and (size := _size_for(found, alone, hints)):
            found = _reread(path, found, {**hints, NODE_SIZE: size})
        files[path] = _warned(found, *_gaps(found, hints), *_displaced(found, files))
    return files


def _read_all(paths: Iterable[Path], hints: Mapping[str, Any]) -> dict[Path, Found]:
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


def _size_for(found: Found, files: Files, hints: Mapping[str, Any]) -> int | None:
    """The GPUs in a node, if knowing them could change what was found."""
    if not (found.runs or found.calibration or found.profile):
        return node_size(files, hints)
    # It may have assumed a size. Only a file that lists every GPU can correct that: a run may use a few.
    size = node_size({path: one for path, one in files.items() if one.kind in ("topology", "p2p")}, hints)
    return size if found.settings.get(NODE_SIZE, size) != size else None


def _as_link_test(path: Path, found: Found, files: Files, hints: Mapping[str, Any]) -> Found:
    """The rate of one NIC gives way to a whole network's curve, and is otherwise multiplied by the NICs."""
    for other, its in files.items():
        if its.calibration and any(curve.nodes > 1 for curve in its.calibration.curves):
            warning = f"This sets nothing, because {other} timed the whole network as training uses it."
            return replace(found, settings={}, warnings=(warning,))
    if NICS in hints:
        return found
    shown = [one.facts["nics_near_gpus"] for one in files.values() if one.kind == "topology"]
    ports, kind = shown[-1] if shown else 0, found.settings.get("cluster.network.kind")
    if nics := (kind != "ethernet" and ports) or _preset_nics(hints.get("cluster.preset"), kind):
        return _reread(path, found, {**hints, NICS: nics})
    if ports > 1:
        return _warned(found, f"The topology's {ports} ports are for RDMA, so they are not counted for TCP.")
    return found


def _preset_nics(preset: str | None, kind: str | None) -> int | None:
    network = load_cluster(find_preset(preset).cluster).network if preset else None
    return network.nics if network and kind in (None, network.kind) else None


def _reread(path: Path, found: Found, hints: Mapping[str, Any]) -> Found:
    """A pipe cannot be read twice, and a file may contradict the hints; then the first reading stands."""
    with suppress(ScenarioError):
        return read_file(path, hints) if path.is_file() else found
    return found


def _warned(found: Found, *warnings: str) -> Found:
    return replace(found, warnings=(*found.warnings, *warnings))


def _displaced(found: Found, earlier: Files) -> Iterator[str]:
    """Of two measurements of one thing, a calibration keeps the later."""
    for what, rate in _best_rates(found).items():
        for path, other in earlier.items():
            before = _best_rates(other).get(what, rate)
            if not math.isclose(before, rate, rel_tol=SAME_RATE):
                yield (
                    f"{path} also timed {what}, and reached {format_rate(before)} against "
                    f"{format_rate(rate)} here; this later file wins."
                )


def _best_rates(found: Found) -> dict[str, float]:
    if not found.calibration:
        return {}
    rates = {}
    if copies := found.calibration.copies:
        rates["copies between GPUs"] = max(copy.bytes_per_s for copy in copies)
    for curve in found.calibration.curves:
        what = f"{curve.op} on {counted(curve.nodes, 'node')} of {curve.ranks_per_node}"
        rates[what] = bus_factor(curve.op, curve.ranks) * max(p.size_bytes / p.seconds for p in curve.points)
    return rates


def _gaps(found: Found, hints: Mapping[str, Any]) -> Iterator[str]:
    gaps = {}
    if NODES not in hints and any(not run.gpus for run in found.runs):
        gaps["how many GPUs ran"] = f"--set {NODES}=N --set {NODE_SIZE}=M"
    if any(not any(run.settings.get(key) or key in hints for key in _BATCHES) for run in found.runs):
        gaps["the batch"] = "--set training.micro_batch=B"
    if gaps:
        yield (
            f"It does not show {' or '.join(gaps)}, so its baseline will be read as a run of the scenario as "
            f"written. `{' '.join(gaps.values())} --force` settles that."
        )
