"""Reads the tables of `rocm-smi --showtopo`, as rocm-smi 5.2 prints them (`rocm_smi.py`)."""

import re
from itertools import combinations

from simdist.files.text import SourceFile
from simdist.hardware.topology import Matrix
from simdist.scenario.schema import MOST_IN_A_NODE

# Each table's title, and what a cell off its diagonal holds.
_CELLS = {"Weight": r"\d{1,9}", "Hops": r"\d{1,9}", "Link Type": "XGMI|PCIE"}
_TITLE = re.compile(r"==\s+(\w[\w ]*?)(?: between two GPUs)?\s+==")
_ROW = re.compile(r"\bGPU(\d{1,3})\s+(?!\s|GPU)(.+)")
_NUMA = re.compile(r"GPU\[(\d{1,3})\].*Numa (Node|Affinity):\s*(\d+)")
_ADVICE = "save the whole output of `rocm-smi --showtopo`"


def is_rocm_topology(file: SourceFile) -> bool:
    """Whether the file has the title of one of those tables."""
    return any(f"{title} between two GPUs" in file.text for title in _CELLS)


def read_rocm_matrix(file: SourceFile) -> Matrix:
    """The file's first machine. Raises `ScenarioError` if a table is missing or faulty.

    It shows which GPUs are linked, but not by how many links, and no PCIe switch or NIC.
    """
    weights, hops, kinds = (_table(file, title) for title in _CELLS)
    if not len(weights) == len(hops) == len(kinds):
        raise file.refusal(f"its tables differ in their number of GPUs; {_ADVICE}")
    gpus = range(len(kinds))
    if any(kinds[one][other] != kinds[other][one] for one, other in combinations(gpus, 2)):
        raise file.refusal("the rows of two GPUs disagree on the link between them")
    # A path through other GPUs may be shown as one hop, but it weighs more than a direct link.
    lengths = {
        (one, other): (int(hops[one][other]), int(weights[one][other]))
        for one, other in combinations(gpus, 2)
        if kinds[one][other] == "XGMI"
    }
    shortest = min(lengths.values(), default=None)
    direct = {frozenset(pair) for pair, length in lengths.items() if length == shortest}
    # Reversed, so that the first machine's stay. An affinity that is not known is -1, and is not found.
    numa = {(int(found[1]), found[2]): found[3] for found in map(_NUMA.search, file.lines[::-1]) if found}
    return Matrix(
        reach=((None,) * len(gpus),) * len(gpus),
        nvlinks=tuple(tuple(int({one, other} in direct) for other in gpus) for one in gpus),
        cpus=tuple(numa.get((gpu, "Affinity")) or numa.get((gpu, "Node")) for gpu in gpus),
        is_amd=True,
    )


def _table(file: SourceFile, title: str) -> list[list[str]]:
    """The cells of the first table that has this title."""
    rows: list[tuple[int, list[str]]] = []
    current = None
    for line in file.lines:
        if heading := _TITLE.search(line):
            if rows:
                break
            current = heading[1]
        elif current == title and (row := _ROW.search(line)):
            rows.append((int(row[1]), row[2].split()))
    if not rows:
        raise file.refusal(f"it has no table of `{title} between two GPUs`; {_ADVICE}")
    if len(rows) > MOST_IN_A_NODE:
        raise file.refusal(f"it has more than {MOST_IN_A_NODE} GPUs")
    for number, (gpu, cells) in enumerate(rows):
        if gpu != number or len(cells) != len(rows):
            raise file.refusal(f"its `{title}` table needs one row and one column for each GPU; {_ADVICE}")
        for other, cell in enumerate(cells):
            if not re.fullmatch("0" if other == gpu else _CELLS[title], cell):
                raise file.refusal(f"its `{title}` table has {cell[:20]!r} from GPU{gpu} to GPU{other}")
    return [cells for _, cells in rows]
