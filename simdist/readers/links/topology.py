"""The matrix of `nvidia-smi topo -m`."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, takewhile

from simdist.hardware.matrix import Matrix, Reach
from simdist.readers.found import Found
from simdist.readers.source import SourceFile
from simdist.scenario.schema import MOST_IN_A_NODE
from simdist.scenario.words import counted

MOST_NVLINKS = 18  # that any GPU has

_REACH = {
    "PIX": Reach.SWITCH,
    "PXB": Reach.SWITCHES,
    "PHB": Reach.SOCKET,
    "NODE": Reach.SOCKET,
    "SYS": Reach.SOCKETS,
    "SOC": Reach.SOCKETS,
}
_CELL = re.compile(rf"X|NV[1-9]\d?|{'|'.join(_REACH)}")
_PEER_STATUS = {"OK", "CNS", "GNS", "TNS", "NS", "U", "DR"}  # the cells of `topo -p2p`
_ROW = re.compile(rf"\bGPU(\d{{1,3}})[\s|]+((?:{_CELL.pattern}|{'|'.join(sorted(_PEER_STATUS))})\b.*)")
_FIRST_ROW = re.compile(r"\bGPU0[\s|]+X(?!\w)")
_CPUS = re.compile(r"\d[\d,-]*")
_WIRINGS = {
    "none": "no NVLink",
    "bridge": "NVLink between some of them",
    "mesh": "NVLink joining them all",
    "switch": "NVSwitch",
}


@dataclass(frozen=True)
class _Row:
    gpu: int
    cells: tuple[str, ...]
    rest: tuple[str, ...]  # the affinities


def recognises(file: SourceFile) -> bool:
    return "GPU0" in file.text and any(map(_FIRST_ROW.search, file.lines))


def read(file: SourceFile) -> Found:
    tables = _tables(file)
    rows = tables[0]
    matrix = _matrix(rows)
    near, wiring = matrix.near_nics(matrix.gpus), matrix.wiring(MOST_NVLINKS)
    sockets = len({branch[0] for branch in matrix.branches(1, matrix.gpus)[: matrix.gpus]})
    pairs = Counter(rows[one].cells[other] for one, other in combinations(range(matrix.gpus), 2))
    facts = {
        "gpus": matrix.gpus,
        "nics": matrix.nics,
        "nics_near_gpus": len(near),
        "numa_nodes": sockets,
        "pairs": dict(sorted(pairs.items())),
        "matrix": [list(row.cells) for row in rows],
    }
    node = f"{counted(matrix.gpus, 'GPU')} in {counted(sockets, 'NUMA domain')}"
    summary = [f"A node of {node}, with {_WIRINGS[wiring]}."]
    if matrix.nics:
        summary.append(f"RDMA takes the NIC ports nearest to the GPUs: {len(near)} of {matrix.nics}.")
    warnings = []
    if any([row.cells for row in other] != [row.cells for row in rows] for other in tables):
        warnings.append("The file has matrices that differ; the first is used for every node.")
    if matrix.gpus > 2 and sockets == matrix.gpus and len(set(matrix.cpus)) == 1:
        warnings.append(
            "Every GPU is shown on a socket of its own, as virtual machines do when they hide the real "
            "wiring. Measure the copies with p2pBandwidthLatencyTest, and import that too."
        )
    settings = {"cluster.interconnect.topology": str(file.path)}
    return Found("topology", tuple(summary), facts, settings, warnings=tuple(warnings))


def read_matrix(file: SourceFile) -> Matrix:
    return _matrix(_tables(file)[0])


def _matrix(rows: list[_Row]) -> Matrix:
    gpus = len(rows)
    return Matrix(
        reach=tuple(tuple(map(_REACH.get, row.cells)) for row in rows),
        nvlinks=tuple(
            tuple(int(c[2:]) if c.startswith("NV") else 0 for c in row.cells[:gpus]) for row in rows
        ),
        cpus=tuple(row.rest[0] if row.rest and _CPUS.fullmatch(row.rest[0]) else None for row in rows),
    )


def _tables(file: SourceFile) -> list[list[_Row]]:
    """The first is checked. Rows say more than headers, whose names often run together."""
    tables: list[tuple[str, list[_Row]]] = []
    header = ""
    for line in file.lines:
        if match := _ROW.search(line):
            words = match[2].replace("|", " ").split()
            cells = tuple(takewhile(_CELL.fullmatch, words))
            if match[1] == "0" or not tables:
                tables.append((header, []))
            tables[-1][1].append(_Row(int(match[1]), cells, tuple(words[len(cells) :])))
        elif "GPU0" in line:
            header = line
    wanted = [table for table in tables if not any(_PEER_STATUS.intersection(r.rest[:1]) for r in table[1])]
    if not wanted:
        found = "`nvidia-smi topo -p2p`, which shows no wiring" if tables else "no matrix of GPUs"
        raise file.refusal(f"this holds {found}; save the output of `nvidia-smi topo -m`")
    _check(file, *wanted[0])
    return [rows for _, rows in wanted]


def _check(file: SourceFile, header: str, rows: list[_Row]) -> None:
    gpus, width = len(rows), max(len(row.cells) for row in rows)
    named = max(map(int, re.findall(r"GPU(\d{1,3})", header)), default=-1) + 1
    if max(gpus, width - gpus) > MOST_IN_A_NODE:
        raise file.refusal(f"the matrix has more than {MOST_IN_A_NODE} GPUs or NICs")
    if [row.gpu for row in rows] != list(range(max(gpus, named))):
        raise file.refusal("the matrix is cut short or mixed with another: it needs one row for each GPU")
    if not named and width > gpus:
        raise file.refusal("the matrix lacks its header, so NICs cannot be told from GPUs that are cut off")
    for row in rows:
        if len(row.cells) < max(width, gpus):
            found = repr(row.rest[0][:20]) if row.rest else "nothing"
            raise file.refusal(f"GPU{row.gpu}'s row has {found} where a kind of link should be")
        if [column for column, cell in enumerate(row.cells) if cell == "X"] != [row.gpu]:
            raise file.refusal(f"GPU{row.gpu}'s row does not have its X in its own column")
        if any(cell.startswith("NV") for cell in row.cells[gpus:]):
            raise file.refusal(f"GPU{row.gpu}'s row has NVLink to a device that has no row")
    for one, other in combinations(range(gpus), 2):
        if rows[one].cells[other] != rows[other].cells[one]:
            raise file.refusal(f"the rows of GPU{one} and GPU{other} disagree on the link between them")
