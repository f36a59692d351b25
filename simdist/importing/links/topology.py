"""The matrix of `nvidia-smi topo -m`."""

import re
from collections import Counter
from itertools import combinations

from simdist.files.text import SourceFile
from simdist.formatting import counted
from simdist.hardware.nvidia_smi_topo import gpu_tables, matrix_of_rows
from simdist.importing.imported_file import ImportedFile

MOST_NVLINKS = 18  # that any GPU has
_FIRST_ROW = re.compile(r"\bGPU0[\s|]+X(?!\w)")
_WIRINGS = {
    "none": "no NVLink",
    "bridge": "NVLink between some of them",
    "mesh": "NVLink joining them all",
    "switch": "NVSwitch",
}


def recognises(file: SourceFile) -> bool:
    """Whether some line begins as the matrix's first row does."""
    return "GPU0" in file.text and any(map(_FIRST_ROW.search, file.lines))


def read(file: SourceFile) -> ImportedFile:
    """The node's wiring as facts, and `cluster.interconnect.topology` pointing to the file."""
    tables = gpu_tables(file)
    rows = tables[0]
    matrix = matrix_of_rows(rows)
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
    return ImportedFile("topology", tuple(summary), facts, settings, warnings=tuple(warnings))
