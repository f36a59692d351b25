"""The runs in an nccl-tests log, as they were printed."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

BUS_STEP_BYTES_PER_S = 1e7  # rates are printed in GB/s, to two decimals

_TYPE_BYTES = {
    **dict.fromkeys(("char", "int8", "uint8", "f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2"), 1),
    **dict.fromkeys(("half", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int", "int32", "uint32", "float", "float32"), 4),
    **dict.fromkeys(("int64", "uint64", "double", "float64"), 8),
}
_START = re.compile(
    rf"(?<![\w.])(?P<size>\d{{1,15}})\s+(?P<count>\d{{1,15}})\s+(?P<type>{'|'.join(_TYPE_BYTES)})(?=\s)"
    r"(?:\s+(?P<redop>sum|prod|max|min|avg|mulsum|none))?"
)
_NUMBER, _RATE = r"\d{1,12}(?:\.\d{1,6})?(?:e\+\d\d)?", r"\d{1,6}\.\d\d(?!\d)"
_ROOT = re.compile(rf"\s+(-1|\d{{1,6}})(?![\d.])(?!\s+{_RATE}\s+{_RATE}(?!\s+{_RATE}))")
_TIMING = re.compile(rf"(?<![\w.])({_NUMBER})\s+({_RATE})\s+({_RATE})(?:\s+(N/A|\d+(?:e[-+]\d+)?)(?!\S))?")
_RANK = re.compile(
    r"#\s+(?:Rank|Device)\s+(?P<rank>\d{1,7})\s+(?:Group\s+(?P<group>\d{1,7})\s+)?"
    r"(?:Pid\s+\d+\s+on\s+(?P<host>\S+)\s+device|->|uses device)\s+(?P<slot>\d+\s+\[[^\]]*\])(?P<gpu>.*)"
)
_HEADER = re.compile(r"\b(?:size\s+count|bytes\s+N)\s+type\b")
_BANNER = re.compile(r"Collective test starting|\bnThread\s+\d|#\s+Using devices")
_FOOTER = re.compile(r"Out of bounds values|Avg bus bandwidth|Collective test concluded")
_PROGRAM = re.compile(r"\b(\w+?)_(?:perf|test)(?:_mpi)?\b")


class Row(NamedTuple):
    """Times and rates are out of place, unless they say otherwise."""

    size_bytes: int
    parts: int  # how many times its `count` goes into its size: the ranks, where each holds a part
    reduces: bool | None  # None: the row does not say
    has_root: bool
    seconds: float
    rounding: float  # of the time, as a share of it
    algorithm_bytes_per_s: float
    bus_bytes_per_s: float
    in_place_s: float | None
    in_place_bus_bytes_per_s: float | None
    checked: tuple[bool, ...]  # whether the values were verified, out of place and in place


class Rank(NamedTuple):
    number: int
    group: int
    host: str
    slot: str  # the device's number and bus
    gpu: str


@dataclass
class Run:
    rows: list[Row] = field(default_factory=list)
    ranks: dict[int, Rank] = field(default_factory=dict)
    programs: list[str] = field(default_factory=list)  # `all_reduce`, wherever `all_reduce_perf` is named
    header: str = ""
    notes: list[str] = field(default_factory=list)  # every other line
    damaged_rows: int = 0
    is_finished: bool = False

    def find(self, pattern: str) -> str | None:
        """The first group of the first note that matches."""
        compiled = re.compile(pattern)
        return next((match[1] for match in map(compiled.search, self.notes) if match), None)


def is_part_of_log(line: str) -> bool:
    if "busbw" in line or "nThread" in line:
        return bool(_HEADER.search(line) or "nGpus" in line)
    start = _START.search(line)
    return bool(start and _TIMING.search(line, start.end()))


def read_runs(lines: Iterable[str]) -> list[Run]:
    runs, begun = [Run()], None
    for line in lines:
        if runs[-1].rows and _starts_run(line, runs[-1]):
            runs.append(Run())
        run = runs[-1]
        # A row's size is printed before its timing is known, so NCCL's own messages can split it.
        start = _START.search(line)
        begun = start or begun
        timings = _TIMING.findall(line, _root_end(start) if start else 0) if begun else []
        if begun and timings:
            _add_row(run, begun, timings)
            begun = None
        else:
            _add_note(run, line)
    return runs


def _starts_run(line: str, last: Run) -> bool:
    if _BANNER.search(line) or _HEADER.search(line):
        return True
    return (
        last.is_finished and not _FOOTER.search(line) and bool(_PROGRAM.search(line) or _START.search(line))
    )


def _add_note(run: Run, line: str) -> None:
    if match := _RANK.search(line):
        number, group = int(match["rank"]), int(match["group"] or 0)
        run.ranks[number] = Rank(number, group, match["host"] or "", match["slot"], match["gpu"].strip())
    elif _HEADER.search(line):
        run.header = line
    else:
        run.notes.append(line)
        run.is_finished |= bool(run.rows and _FOOTER.search(line))
        if not run.rows or "concluded" in line:
            run.programs += _PROGRAM.findall(line)


def _root_end(start: re.Match[str]) -> int:
    root = _ROOT.match(start.string, start.end())
    return root.end() if root else start.end()


def _add_row(run: Run, start: re.Match[str], timings: list[tuple[str, str, str, str]]) -> None:
    size, part_bytes = int(start["size"]), int(start["count"]) * _TYPE_BYTES[start["type"]]
    parts, (time, algorithm, bus, _) = size // part_bytes if part_bytes else 0, timings[0]
    unit_s = _unit_s(run, size, float(time), float(algorithm) * 1e9, parts)
    if unit_s is None or parts * part_bytes != size:
        run.damaged_rows += 1
        return
    root, in_place = start.string[start.end() : _root_end(start)].strip(), timings[1:2]
    row = Row(
        size_bytes=size,
        parts=parts,
        reduces=start["redop"] != "none" if start["redop"] else None,
        has_root=root not in ("", "-1"),
        seconds=float(time) * unit_s,
        rounding=10.0 ** int(Decimal(time).as_tuple().exponent) / float(time) if size else 0.0,
        algorithm_bytes_per_s=float(Decimal(algorithm) * 10**9),
        bus_bytes_per_s=float(Decimal(bus) * 10**9),
        in_place_s=float(in_place[0][0]) * unit_s if in_place else None,
        in_place_bus_bytes_per_s=float(Decimal(in_place[0][2]) * 10**9) if in_place else None,
        checked=tuple(verdict not in ("", "N/A") for *_, verdict in timings[:2]),
    )
    run.rows.append(row)


def _unit_s(run: Run, size: int, time: float, algorithm_bytes_per_s: float, parts: int) -> float | None:
    """That in which the time gives the printed rate. Old layouts use milliseconds without saying so."""
    units_s = (1e-3, 1e-6) if "bytes" in run.header else (1e-6, 1e-3)
    if not size:
        return units_s[0]
    shares = (1.0, 1 - 1 / parts) if parts > 1 else (1.0,)  # early versions left out a rank's own part
    for unit_s in units_s:
        if 1e-9 < time * unit_s < 1e5:
            rates = (share * size / (time * unit_s) for share in shares)
            if any(
                math.isclose(r, algorithm_bytes_per_s, rel_tol=0.03, abs_tol=BUS_STEP_BYTES_PER_S)
                for r in rates
            ):
                return unit_s
    return None
