"""The runs in an nccl-tests log: their rows, and which collective each timed on how many ranks and nodes.

Few logs say it all. What has to be assumed is added to `warnings`; what cannot be raises `ValueError`.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple, cast, get_args

from simdist.advice import Blank, importing_again
from simdist.formatting import counted
from simdist.scenario.schema import MOST_IN_A_NODE, Collective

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
_ANY_TIMING = re.compile(f"(?={_TIMING.pattern})")  # also those that overlap
_COLUMNS = "size bytes count N type op redop root time algbw busbw #wrong error res delta"
_RANK = re.compile(
    r"#\s+(?:Rank|Device)\s+(?P<rank>\d{1,7})\s+(?:Group\s+(?P<group>\d{1,7})\s+)?"
    r"(?:Pid\s+\d+\s+on\s+(?P<host>\S+)\s+device|->|uses device)\s+(?P<slot>\d+\s+\[[^\]]*\])(?P<gpu>.*)"
)
_HEADER = re.compile(r"\b(?:size\s+count|bytes\s+N)\s+type\b")
_BANNER = re.compile(r"Collective test starting|\bnThread\s+\d|#\s+Using devices")
_FOOTER = re.compile(r"Out of bounds values|Avg bus bandwidth|Collective test concluded")
_PROGRAM = re.compile(r"\b(\w+?)_(?:perf|test)(?:_mpi)?\b")

_OPS = (*get_args(Collective), "reduce", "scatter", "gather", "hypercube")
_SPELLINGS = {op.replace("_", ""): op for op in _OPS} | {"alltoallv": "alltoallv", "bcast": "broadcast"}


class NcclRow(NamedTuple):
    """Times and rates are out of place, unless they say otherwise."""

    size_bytes: int
    parts: int  # how many times its `count` goes into its size: the ranks, where each holds a part
    reduces: bool | None  # None: the row does not say
    has_root: bool
    seconds: float
    rounding: float  # of the time, as a share of it
    algorithm_bytes_per_s: float
    bus_bytes_per_s: float
    in_place_bus_bytes_per_s: float | None
    checked: tuple[bool, ...]  # whether the values were verified, out of place and in place


class NcclRank(NamedTuple):
    number: int
    group: int
    host: str
    slot: str  # the device's number and bus
    gpu: str

    @property
    def device(self) -> int:
        """Its number on the host."""
        return int(self.slot.split()[0][-7:])


@dataclass
class NcclRun:
    rows: list[NcclRow] = field(default_factory=list)
    ranks: dict[int, NcclRank] = field(default_factory=dict)
    programs: list[str] = field(default_factory=list)  # `all_reduce`, wherever `all_reduce_perf` is named
    header: str = ""
    notes: list[str] = field(default_factory=list)  # every other line
    damaged_rows: int = 0
    is_finished: bool = False

    @property
    def columns(self) -> list[str]:
        """The header's names, if there is one."""
        start = _HEADER.search(self.header)
        return self.header[start.start() :].split() if start else []

    @property
    def unknown_columns(self) -> list[str]:
        """Each once. None of them is read."""
        return [name for name in dict.fromkeys(self.columns) if name not in _COLUMNS.split()]

    def find(self, pattern: str) -> str | None:
        """The first group of the first note that matches."""
        compiled = re.compile(pattern)
        return next((match[1] for match in map(compiled.search, self.notes) if match), None)


def is_part_of_log(line: str) -> bool:
    """Whether a line is the banner, the header or a row of an nccl-tests table."""
    if "busbw" in line or "nThread" in line:
        return bool(_HEADER.search(line) or "nGpus" in line)
    start = _START.search(line)
    return bool(start and _TIMING.search(line, start.end()))


def read_runs(lines: Iterable[str]) -> list[NcclRun]:
    """Each run in the log, in order. There is at least one, which may have no rows."""
    runs, begun = [NcclRun()], None
    for line in lines:
        if runs[-1].rows and _starts_run(line, runs[-1]):
            runs.append(NcclRun())
        run = runs[-1]
        # A row's size is printed before its timing is known, so NCCL's own messages can split it.
        start = _START.search(line)
        begun = start or begun
        timing = _TIMING.search(line, _root_end(start) if start else 0) if begun else None
        if begun and timing:
            _add_row(run, begun, timing)
            begun = None
        else:
            _add_note(run, line)
    return runs


def find_op(run: NcclRun, file_name: str, warnings: list[str]) -> Collective:
    """The collective that the run timed, going by its columns, its program's name and then the file's."""
    choices = _ops_that_fit(run)
    named = [_SPELLINGS.get(program.replace("_", "").lower()) for program in reversed(run.programs)]
    letters = re.sub("[^a-z]", "", file_name.lower())
    in_name = [op for spelling, op in _SPELLINGS.items() if spelling in letters]
    op = next((op for op in named + in_name if op in choices), None)
    if op is None:
        op, *others = choices
        if rival := next((other for other in others if other in get_args(Collective)), None):
            warnings.append(
                f"The log does not name its collective, and {op} and {rival} print alike. It is read as "
                f"{op}; if it is not, put {rival} in the file's name."
            )
    if op not in get_args(Collective):
        raise ValueError(f"it times {op}, which simdist does not price; run all_reduce_perf")
    if "bytes" in run.header and op not in ("all_reduce", "broadcast"):
        raise ValueError(
            f"so old a layout counts the sizes of {op} in more than one way; run all_reduce_perf"
        )
    return cast(Collective, op)


def count_ranks(run: NcclRun, op: Collective, warnings: list[str]) -> int:
    """The ranks that took part. `# Rank` lines go missing, so the table's figures are asked first."""
    row, listed = _clearest(run), _first_group(run)
    is_split = len(listed) < len(run.ranks)
    seen = len(listed) if is_split else max(run.ranks, default=-1) + 1
    told = 0 if is_split else int(run.find(r"\bn[rR]anks (\d{1,7})\b") or 0)
    if row.parts > 1:
        fewest = most = row.parts
    elif op == "all_reduce":
        fewest, most = _all_reduce_ranks(row)
    elif max(seen, told):
        fewest = most = max(seen, told)
    else:
        raise ValueError(f"nothing in it says over how many ranks {op} ran; keep the log's `# Rank` lines")
    if max(fewest, seen) > most:
        raise ValueError("its bus bandwidths do not fit its number of ranks; is it several logs in one?")
    if most < 2:
        raise ValueError("it ran on one GPU, so it timed no link; run it with -g 8, or under mpirun")
    if known := next((count for count in (seen, told) if max(fewest, seen) <= count <= most), None):
        return known
    fewest = max(fewest, seen)
    if most > 2 * fewest:
        raise ValueError("its rates are too coarse to show the number of ranks; keep the `# Rank` lines")
    ranks = max(range(fewest, most + 1), key=lambda count: count & -count)
    if fewest < most:
        warnings.append(
            f"The rates fit {fewest} to {most} ranks; {ranks} is assumed. `# Rank` lines settle it."
        )
    return ranks


def ranks_per_node(
    run: NcclRun, ranks: int, given: int | None, usual: int, warnings: list[str]
) -> int | None:
    """The ranks on each node, or None if unequal. `given` or `usual` settles what the log leaves open."""
    listed = _first_group(run)
    if len(listed) == ranks:
        # Containers on different nodes may all have one name, but their devices then repeat.
        hosts, slots = Counter(r.host for r in listed), Counter((r.host, r.slot) for r in listed)
        if max(slots.values()) == 1:
            return hosts[listed[0].host] if len(set(hosts.values())) == 1 else None
        listed = []
    elif (nodes := int(run.find(r"\bnNodes (\d{1,7})\b") or 0)) and not ranks % nodes:
        return ranks // nodes
    per_process = math.prod(int(run.find(rf"\b{key} ([1-9]\d?)\b") or 1) for key in ("nThread", "nGpus"))
    sizes = range(per_process, min(ranks, MOST_IN_A_NODE) + 1, per_process)
    fitting = [size for size in sizes if not ranks % size and _fills_in_order(listed, size)]
    if any(rank.device for rank in listed):  # a rank takes the device of its place on the node, or sees one
        fitting = [size for size in fitting if all(r.number % size == r.device for r in listed)] or fitting
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    if given and min(given, ranks) not in fitting:
        raise ValueError(f"its {ranks} ranks cannot have run on nodes of {given} (cluster.gpus_per_node)")
    if given:
        return min(given, ranks)
    size = min(fitting, key=lambda size: (size > usual, abs(size - usual)))
    warnings.append(
        f"The log does not show how its {ranks} ranks fall on nodes, so it is taken as "
        f"{counted(ranks // size, 'node')} of {size}. If not, import it with "
        f"{importing_again({'cluster.gpus_per_node': Blank('N')})}."
    )
    return size


def _starts_run(line: str, last: NcclRun) -> bool:
    if _BANNER.search(line) or _HEADER.search(line):
        return True
    return (
        last.is_finished and not _FOOTER.search(line) and bool(_PROGRAM.search(line) or _START.search(line))
    )


def _add_note(run: NcclRun, line: str) -> None:
    if match := _RANK.search(line):
        number, group = int(match["rank"]), int(match["group"] or 0)
        run.ranks[number] = NcclRank(number, group, match["host"] or "", match["slot"], match["gpu"].strip())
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


def _add_row(run: NcclRun, start: re.Match[str], timing: re.Match[str]) -> None:
    size, part_bytes = int(start["size"]), int(start["count"]) * _TYPE_BYTES[start["type"]]
    parts, (time, algorithm, bus, verdict) = size // part_bytes if part_bytes else 0, timing.groups("")
    unit_s = _unit_s(run, size, float(time), float(algorithm) * 1e9, parts)
    if unit_s is None or parts * part_bytes != size or (not size and float(bus)):
        run.damaged_rows += 1
        return
    root, in_place = start.string[start.end() : _root_end(start)].strip(), _in_place(run, timing, size, parts)
    row = NcclRow(
        size_bytes=size,
        parts=parts,
        reduces=start["redop"] != "none" if start["redop"] else None,
        has_root=root not in ("", "-1"),
        seconds=float(time) * unit_s,
        rounding=10.0 ** int(Decimal(time).as_tuple().exponent) / float(time) if size else 0.0,
        algorithm_bytes_per_s=float(Decimal(algorithm) * 10**9),
        bus_bytes_per_s=float(Decimal(bus) * 10**9),
        in_place_bus_bytes_per_s=float(Decimal(in_place[2]) * 10**9) if in_place else None,
        checked=tuple(one not in ("", "N/A") for one in (verdict, *in_place[3:])),
    )
    run.rows.append(row)


def _in_place(run: NcclRun, first: re.Match[str], size: int, parts: int) -> tuple[str, ...]:
    """The second timing of a row, or nothing. Other columns may lie between, as after `-I 1`.

    Its rate must follow from its time. The header, if there is one, says how many columns to pass over.
    """
    rest, times = first.string[first.start() :], [i for i, name in enumerate(run.columns) if name == "time"]
    passed = times[1] - times[0] if len(times) > 1 and run.unknown_columns else len(first[0].split())
    for later in _ANY_TIMING.finditer(" ".join(rest.split()[passed:])):
        if _unit_s(run, size, float(later[1]), float(later[2]) * 1e9, parts):
            return later.groups("")
    return ()


def _unit_s(run: NcclRun, size: int, time: float, algorithm_bytes_per_s: float, parts: int) -> float | None:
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


def _ops_that_fit(run: NcclRun) -> list[str]:
    """The likeliest first."""
    row = _clearest(run)
    # Exchanges between pairs cannot run in place, so they verify only their first half.
    is_pairwise = not row.checked[1] if len(row.checked) == 2 and row.checked[0] else None
    if row.has_root:
        return ["gather", "scatter"] if row.parts > 1 else ["reduce" if row.reduces else "broadcast"]
    if row.parts > 1 and row.reduces:
        return ["reduce_scatter"]
    if row.parts > 1:
        has_blank_column = row.reduces is None and "redop" in run.header
        if is_pairwise or (has_blank_column and is_pairwise is None):
            return ["all_to_all", "alltoallv"]
        # Since it has printed a `none` column, an all-gather's bus rate has been one part short of its algbw.
        shows_a_part = row.bus_bytes_per_s / row.parts > 2 * BUS_STEP_BYTES_PER_S
        if row.reduces is False and shows_a_part and row.algorithm_bytes_per_s == row.bus_bytes_per_s:
            return ["hypercube"]
        return ["all_gather", "hypercube"] + ["all_to_all", "alltoallv"] * (is_pairwise is None)
    if not row.reduces:
        return ["all_gather"] if "bytes" in run.header else ["send_recv"]
    low, high = _bus_factor_bounds(row)
    if not low <= 1 <= high:
        return ["reduce_scatter"] if low > 2 else ["all_reduce"]
    if is_pairwise or (len(_first_group(run)) > 2 and high < 4 / 3):
        return ["send_recv"]
    return ["all_reduce"] + ["send_recv"] * (is_pairwise is None)


def _fills_in_order(listed: list[NcclRank], size: int) -> bool:
    homes = {(rank.host, rank.number // size) for rank in listed}
    return len(homes) == len({host for host, _ in homes}) == len({node for _, node in homes})


def _first_group(run: NcclRun) -> list[NcclRank]:
    """The table is of the communicator that holds rank 0."""
    group = run.ranks[min(run.ranks)].group if run.ranks else 0
    return [rank for rank in run.ranks.values() if rank.group == group]


def _clearest(run: NcclRun) -> NcclRow:
    return max(run.rows, key=lambda row: (row.bus_bytes_per_s, row.size_bytes))


def _bus_factor_bounds(row: NcclRow) -> tuple[float, float]:
    """What the printed digits allow."""
    per_rate = row.seconds / row.size_bytes
    slack = (BUS_STEP_BYTES_PER_S + row.bus_bytes_per_s * row.rounding) * per_rate * 0.51
    return row.bus_bytes_per_s * per_rate - slack, row.bus_bytes_per_s * per_rate + slack


def _all_reduce_ranks(row: NcclRow) -> tuple[int, int]:
    """The fewest and the most n for which the factor is 2(n-1)/n."""
    low, high = (2 / max(2 - factor, 1e-9) for factor in _bus_factor_bounds(row))
    return math.ceil(low), math.floor(high)
