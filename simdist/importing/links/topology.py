"""The matrix of `nvidia-smi topo -m`, or the tables of `rocm-smi --showtopo`."""

import re
from collections import Counter
from itertools import combinations

from simdist.files.text import SourceFile
from simdist.formatting import counted
from simdist.hardware.nvidia_smi_topo import gpu_tables, matrix_of_rows
from simdist.hardware.rocm_smi_topo import is_rocm_topology, read_rocm_matrix
from simdist.hardware.topology import Matrix
from simdist.importing.imported_file import ImportedFile

MOST_NVLINKS = 18  # that any GPU has
_FIRST_ROW = re.compile(r"\bGPU0[\s|]+X(?!\w)")
_WIRINGS = {
    "none": "no {}",
    "bridge": "{} between some of them",
    "mesh": "{} joining them all",
    "switch": "NVSwitch",
}


def recognises(file: SourceFile) -> bool:
    """Whether some line begins as the matrix's first row does, or is the title of one of AMD's tables."""
    return is_rocm_topology(file) or ("GPU0" in file.text and any(map(_FIRST_ROW.search, file.lines)))


def read(file: SourceFile) -> ImportedFile:
    """The node's wiring as facts, and `cluster.interconnect.topology` pointing to the file."""
    if is_rocm_topology(file):
        matrix = read_rocm_matrix(file)
        tables = [_amd_cells(matrix)]
    else:
        rows = gpu_tables(file)
        matrix, tables = matrix_of_rows(rows[0]), [[list(row.cells) for row in table] for table in rows]
    cells = tables[0]
    near, wiring = matrix.near_nics(matrix.gpus), matrix.wiring(MOST_NVLINKS)
    sockets = len({branch[0] for branch in matrix.branches(1, matrix.gpus)[: matrix.gpus]})
    pairs = Counter(cells[one][other] for one, other in combinations(range(matrix.gpus), 2))
    facts = {
        "gpus": matrix.gpus,
        "nics": matrix.nics,
        "nics_near_gpus": len(near),
        "numa_nodes": sockets,
        "pairs": dict(sorted(pairs.items())),
        "matrix": cells,
    }
    node = f"{counted(matrix.gpus, 'GPU')} in {counted(sockets, 'NUMA domain')}"
    summary = [f"A node of {node}, with {_WIRINGS[wiring].format('xGMI' if matrix.is_amd else 'NVLink')}."]
    if matrix.nics:
        summary.append(f"RDMA takes the NIC ports nearest to the GPUs: {len(near)} of {matrix.nics}.")
    warnings = []
    if any(other != cells for other in tables):
        warnings.append("The file has matrices that differ; the first is used for every node.")
    if matrix.gpus > 2 and sockets == matrix.gpus and len(set(matrix.cpus)) == 1:
        warnings.append(
            "Every GPU is shown on a socket of its own, as virtual machines do when they hide the real "
            "wiring. Measure the copies with p2pBandwidthLatencyTest, and import that too."
        )
    settings = {"cluster.interconnect.topology": str(file.path)}
    return ImportedFile("topology", tuple(summary), facts, settings, warnings=tuple(warnings))


def _amd_cells(matrix: Matrix) -> list[list[str]]:
    return [
        ["X" if one == other else "XGMI" if links else "indirect" for other, links in enumerate(row)]
        for one, row in enumerate(matrix.nvlinks)
    ]
