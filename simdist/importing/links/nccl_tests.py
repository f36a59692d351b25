"""Logs of nccl-tests and rccl-tests, and of the tests that came with NCCL 1."""

from collections import defaultdict
from dataclasses import replace
from statistics import median
from typing import Any

from simdist.files.text import SourceFile
from simdist.formatting import counted, format_rate, format_size, shown
from simdist.importing.imported_file import (
    NETWORK_KIND,
    NODE_SIZE,
    NODES,
    ImportedFile,
    measured_on,
    usual_node_size,
)
from simdist.importing.links import nccl_runs
from simdist.importing.links.nccl_runs import NcclRun, is_part_of_log, read_runs
from simdist.scenario.calibration import MOST_NODES, Calibration, MeasuredCurve, MeasuredPoint
from simdist.scenario.schema import MOST_IN_A_NODE, Collective

SPIKE = 2.5  # a size that takes this many times as long as the next larger ones was disturbed
LEAST_TOP_BYTES = 2**20  # below this, times are all latency
FULL_RATE_BYTES, STILL_RISING = 2**27, 1.1

_NETWORK = r"Using network (\w[\w ]*\w)"


def recognises(file: SourceFile) -> bool:
    """Whether it is text with a line of an nccl-tests table."""
    return file.json is None and any(map(is_part_of_log, file.lines))


def read(file: SourceFile) -> ImportedFile:
    """A calibration curve for each usable run. The others are skipped with a warning; one must be usable."""
    runs = read_runs(file.lines)
    usable, causes = [], []
    for number, run in enumerate(runs, 1):
        try:
            usable.append(_read_run(run, file))
        except ValueError as error:
            causes.append((number, error))
    if not usable:
        raise file.refusal(f"an nccl-tests log, but {causes[0][1]}")
    skipped = [f"Run {number} of the log is left out: {cause}." for number, cause in causes]
    return _merged(usable, skipped)


def _merged(runs: list[ImportedFile], warnings: list[str]) -> ImportedFile:
    """The facts and settings are of the run on most ranks, and the curves are of all."""
    main = max(reversed(runs), key=lambda run: (run.facts["ranks"], run.facts["op"] == "all_reduce"))
    calibrations = [run.calibration for run in runs if run.calibration]
    curves = {(c.op, c.nodes, c.ranks_per_node): c for one in calibrations for c in one.curves}
    if len(curves) < len(calibrations):
        warnings.append(
            "The log times one collective on the same ranks more than once; the last run is used."
        )
    if len({one.device.listed_as for one in calibrations if one.device}) > 1:
        warnings.append("The log's runs are on different GPUs, but are all taken to be of one cluster.")
    whole = main.calibration or next(iter(calibrations), None)
    return replace(
        main,
        summary=tuple(dict.fromkeys(line for run in runs for line in run.summary)),
        facts=main.facts | {"runs": len(runs)},
        calibration=whole and whole.model_copy(update={"curves": tuple(curves.values())}),
        warnings=tuple(dict.fromkeys([*(line for run in runs for line in run.warnings), *warnings])),
    )


def _read_run(run: NcclRun, file: SourceFile) -> ImportedFile:
    _check_rows(run)
    warnings = _faults(run)
    op = nccl_runs.find_op(run, file.path.name, warnings)
    ranks = nccl_runs.count_ranks(run, op, warnings)
    device = measured_on({rank.gpu for rank in run.ranks.values()}, warnings)
    usual = usual_node_size(file.given, device.listed_as if device else None)
    size = nccl_runs.ranks_per_node(run, ranks, file.given.get(NODE_SIZE), usual, warnings)
    nodes = size and ranks // size
    facts: dict[str, Any] = _facts(run, op) | {"ranks": ranks, "nodes": nodes, "gpus_per_node": size}
    settings: dict[str, Any] = {"cluster.gpu": device.listed_as} if device else {}
    top, peak = format_size(facts["largest_bytes"], binary=True), format_rate(facts["peak_bus_bytes_per_s"])
    where = f" on {counted(nodes, 'node')}" if nodes else ""
    summary = (f"{op} over {ranks} ranks{where}, at sizes up to {top}: a bus bandwidth of {peak} at best.",)
    if obstacle := _why_no_curve(run, size, nodes):
        return ImportedFile("nccl-tests", summary, facts, settings, warnings=(*warnings, obstacle))
    assert nodes and size
    settings |= {NODES: nodes, NODE_SIZE: size}
    if nodes > 1 and (kind := _network_kind(run)):
        settings[NETWORK_KIND] = kind
    curve = MeasuredCurve(
        transport="nccl", op=op, nodes=nodes, ranks_per_node=size, points=_points(run, warnings)
    )
    calibration = Calibration(source=file.path.name, device=device, curves=(curve,))
    return ImportedFile(
        "nccl-tests", summary, facts, settings, calibration=calibration, warnings=tuple(warnings)
    )


def _check_rows(run: NcclRun) -> None:
    if run.unknown_columns and "time algbw busbw" not in " ".join(run.columns):
        raise ValueError(f"it has columns that are not known: {_unknown_columns(run)}")
    if run.damaged_rows > len(run.rows):
        raise ValueError("its times do not agree with its sizes and rates, as after -C 1 or an edit")
    if not any(row.size_bytes for row in run.rows):
        failure = run.find(r"(Test (?:NCCL|CUDA|HIP) failure.{0,80}|NCCL WARN .{0,80})")
        raise ValueError(
            f"it failed before any timing: {failure!r}" if failure else "it ends before any timing"
        )


def _faults(run: NcclRun) -> list[str]:
    faults = []
    if run.unknown_columns:
        faults.append(f"These columns are not read: {_unknown_columns(run)}.")
    if run.damaged_rows:
        faults.append(f"Left out, as time and rate disagree: {counted(run.damaged_rows, 'row')}.")
    if run.find(r"Out of bounds values\s*:\s*([1-9]\d*)"):
        faults.append("nccl-tests found wrong values in the results, so this cluster may be faulty.")
    largest = max(row.size_bytes for row in run.rows)
    if not run.is_finished and 2 * largest <= int(run.find(r"maxBytes (\d{1,15})\b") or 0):
        faults.append(
            f"The run failed or the log is cut short: it stops at {format_size(largest, binary=True)}."
        )
    return faults


def _unknown_columns(run: NcclRun) -> str:
    return shown(" ".join(run.unknown_columns))


def _facts(run: NcclRun, op: Collective) -> dict[str, Any]:
    largest = max(run.rows, key=lambda row: row.size_bytes)
    average = run.find(r"Avg bus bandwidth\s*:\s*(\d{1,6}\.?\d*)")
    return {
        "op": op,
        "peak_bus_bytes_per_s": max(row.bus_bytes_per_s for row in run.rows),
        "peak_in_place_bus_bytes_per_s": max(row.in_place_bus_bytes_per_s or 0 for row in run.rows) or None,
        "average_bus_bytes_per_s": average and float(average) * 1e9,
        "rows": len(run.rows),
        "largest_bytes": largest.size_bytes,
        "largest_s": largest.seconds,
        "gpu": next((rank.gpu for rank in run.ranks.values() if rank.gpu), None),
        "nccl": run.find(r"[NR]CCL version\s*:? (\d+(?:\.\d+)+)"),
        "network": run.find(_NETWORK),
    }


def _why_no_curve(run: NcclRun, size: int | None, nodes: int | None) -> str | None:
    if (groups := len({rank.group for rank in run.ranks.values()})) > 1:
        cause = f"{groups} groups shared the links; run it without NCCL_TESTS_SPLIT"
    elif not (size and nodes):
        cause = "its nodes hold unequal numbers of ranks"
    elif size > MOST_IN_A_NODE or nodes > MOST_NODES:
        cause = "it ran on more ranks than a calibration can describe"
    elif max(row.size_bytes for row in run.rows) < LEAST_TOP_BYTES:
        cause = "its messages are too small to show a rate; run it with -b 8 -e 4G -f 2"
    else:
        return None
    return f"This run calibrates nothing, because {cause}."


def _network_kind(run: NcclRun) -> str | None:
    network = (run.find(_NETWORK) or "").lower()
    if network == "socket":
        return "ethernet"
    if network.startswith("ib"):
        link = run.find(r"NET/IB : Using \[0\]\S+/(IB|RoCE)")
        return {"IB": "infiniband", "RoCE": "roce"}.get(link or "")
    provider = run.find(r"NET/OFI Selected [Pp]rovider is (\w+)")
    return {"efa": "efa", "cxi": "slingshot"}.get(provider or "")


def _points(run: NcclRun, warnings: list[str]) -> tuple[MeasuredPoint, ...]:
    """One for each size, whatever types and reductions were swept."""
    times = defaultdict(list)
    for row in run.rows:
        if row.size_bytes:
            times[row.size_bytes].append(row.seconds)
    points = [MeasuredPoint(size_bytes=float(size), seconds=median(times[size])) for size in sorted(times)]
    later = ([point.seconds for point in points[i + 1 : i + 4]] for i in range(len(points)))
    kept = [
        p for p, next_s in zip(points, later, strict=True) if not next_s or p.seconds < SPIKE * median(next_s)
    ]
    if spikes := sorted(times.keys() - {point.size_bytes for point in kept}):
        sizes = ", ".join(format_size(size, binary=True) for size in spikes[:8])
        warnings.append(f"The times at {sizes} are far above larger sizes' and are left out.")
    if _is_rising(kept):
        warnings.append(
            f"At {format_size(kept[-1].size_bytes, binary=True)} the rate may not have peaked, so larger "
            "messages may be predicted too slow; run it with -e 4G."
        )
    return tuple(kept)


def _is_rising(points: list[MeasuredPoint]) -> bool:
    top = points[-1]
    below = [point for point in points if point.size_bytes <= top.size_bytes / 2]
    if not below:
        return top.size_bytes < FULL_RATE_BYTES
    return top.size_bytes / top.seconds > STILL_RISING * below[-1].size_bytes / below[-1].seconds
