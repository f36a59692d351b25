"""Reads the matrix of `nvidia-smi topo -m`."""

import re
from dataclasses import dataclass
from itertools import combinations, takewhile

from simdist.files.text import SourceFile
from simdist.hardware.topology import Matrix, Reach
from simdist.scenario.schema import MOST_IN_A_NODE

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
_CPUS = re.compile(r"\d[\d,-]*")


@dataclass(frozen=True)
class _GpuRow:
    gpu: int
    cells: tuple[str, ...]
    rest: tuple[str, ...]  # the affinities


def read_matrix(file: SourceFile) -> Matrix:
    """The file's first matrix. Raises `ScenarioError` if it has none, or a faulty one."""
    return matrix_of_rows(gpu_tables(file)[0])


def matrix_of_rows(rows: list[_GpuRow]) -> Matrix:
    """The matrix in one table of `gpu_tables`."""
    gpus = len(rows)
    return Matrix(
        reach=tuple(tuple(map(_REACH.get, row.cells)) for row in rows),
        nvlinks=tuple(
            tuple(int(c[2:]) if c.startswith("NV") else 0 for c in row.cells[:gpus]) for row in rows
        ),
        cpus=tuple(row.rest[0] if row.rest and _CPUS.fullmatch(row.rest[0]) else None for row in rows),
    )


def gpu_tables(file: SourceFile) -> list[list[_GpuRow]]:
    """The rows of each matrix in the file; only the first is checked.

    Rows say more than headers, whose names often run together.
    """
    tables: list[tuple[str, list[_GpuRow]]] = []
    header = ""
    for line in file.lines:
        if match := _ROW.search(line):
            words = match[2].replace("|", " ").split()
            cells = tuple(takewhile(_CELL.fullmatch, words))
            if match[1] == "0" or not tables:
                tables.append((header, []))
            tables[-1][1].append(_GpuRow(int(match[1]), cells, tuple(words[len(cells) :])))
        elif "GPU0" in line:
            header = line
    wanted = [table for table in tables if not any(_PEER_STATUS.intersection(r.rest[:1]) for r in table[1])]
    if not wanted:
        content = "`nvidia-smi topo -p2p`, which shows no wiring" if tables else "no matrix of GPUs"
        raise file.refusal(f"this holds {content}; save the output of `nvidia-smi topo -m`")
    _check(file, *wanted[0])
    return [rows for _, rows in wanted]


def _check(file: SourceFile, header: str, rows: list[_GpuRow]) -> None:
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
            content = repr(row.rest[0][:20]) if row.rest else "nothing"
            raise file.refusal(f"GPU{row.gpu}'s row has {content} where a kind of link should be")
        if [column for column, cell in enumerate(row.cells) if cell == "X"] != [row.gpu]:
            raise file.refusal(f"GPU{row.gpu}'s row does not have its X in its own column")
        if any(cell.startswith("NV") for cell in row.cells[gpus:]):
            raise file.refusal(f"GPU{row.gpu}'s row has NVLink to a device that has no row")
    for one, other in combinations(range(gpus), 2):
        if rows[one].cells[other] != rows[other].cells[one]:
            raise file.refusal(f"the rows of GPU{one} and GPU{other} disagree on the link between them")
