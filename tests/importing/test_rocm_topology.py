"""`rocm-smi --showtopo`, imported and as `cluster.interconnect.topology`."""

import pytest

from simdist import collective_time, predict
from tests.importing.reading import read_file, read_text, refusal
from tests.support.link_files import REAL

# The dies of four MI250X modules that have a link between them.
DIES = [{0, 1}, {2, 3}, {4, 5}, {6, 7}, {0, 6}, {2, 4}, {0, 2}, {1, 3}, {1, 5}, {3, 7}, {4, 6}, {5, 7}]


def tables(gpus, link):
    """`link` gives a pair's weight, hops and type."""
    lines = ["=" * 20 + " ROCm System Management Interface " + "=" * 20]
    for index, title in enumerate(("Weight", "Hops", "Link Type")):
        lines += [
            f"===== {title} between two GPUs =====",
            "       " + "   ".join(f"GPU{n}" for n in range(gpus)),
        ]
        for one in range(gpus):
            cells = (0 if one == other else link(one, other)[index] for other in range(gpus))
            lines.append(f"GPU{one}   " + "".join(f"{cell:<13}" for cell in cells))
    lines.append("===== Numa Nodes =====")
    for gpu in range(gpus):
        lines += [f"GPU[{gpu}]\t\t: (Topology) Numa {name}: {gpu // 4}" for name in ("Node", "Affinity")]
    return "\n".join(lines)


def mesh(gpus):
    return tables(gpus, lambda *pair: (15, 1, "XGMI"))


def all_reduce_s(gpu, gpus, folder=None, text=None):
    cluster = {"gpu": gpu, "gpus_per_node": gpus}
    if text:
        (path := folder / f"{len(list(folder.iterdir()))}.txt").write_text(text)
        cluster["interconnect.topology"] = str(path)
    return collective_time(cluster, "all_reduce", 4e9)


@pytest.mark.parametrize(
    ("gpu", "shown", "used"),
    [("mi300x", 8, 8), ("mi300x", 8, 2), ("mi300x", 4, 4), ("mi355x", 2, 2), ("mi300a", 4, 4)],
)
def test_a_full_mesh_is_the_gpus_usual_one(tmp_path, gpu, shown, used):
    assert all_reduce_s(gpu, used, tmp_path, mesh(shown)) == pytest.approx(all_reduce_s(gpu, used))


@pytest.mark.parametrize("used", [2, 4, 8])
def test_only_the_lightest_paths_between_dies_are_links(tmp_path, used):
    text = tables(8, lambda *pair: (15 if set(pair) in DIES else 30, 1, "XGMI"))
    assert read_text(text).facts["pairs"] == {"XGMI": 12, "indirect": 16}
    assert all_reduce_s("mi250x-gcd", used, tmp_path, text) == pytest.approx(all_reduce_s("mi250x-gcd", used))


def test_a_ring_through_two_hives_is_held_to_pcie(tmp_path):
    text = tables(8, lambda one, other: (15, 1, "XGMI") if one // 4 == other // 4 else (72, 3, "PCIE"))
    assert all_reduce_s("mi300x", 4, tmp_path, text) == pytest.approx(all_reduce_s("mi300x", 4))
    assert all_reduce_s("mi300x", 8, tmp_path, text) > 4 * all_reduce_s("mi300x", 8)


def test_cards_without_links_are_on_pcie(tmp_path):
    (path := tmp_path / "topo.txt").write_text(tables(6, lambda *pair: (40, 2, "PCIE")))
    result = predict({"model": "alexnet", "cluster": {"gpu": "mi210", "interconnect.topology": path}})
    assert (result.gpus, result.scenario.cluster.interconnect.kind) == (6, "pcie4")
    assert read_file(path).facts["numa_nodes"] == 2


def test_a_launchers_prefixes_and_later_machines_are_passed_over():
    text = "\n".join(f"{node}: {line}" for node in (0, 1) for line in mesh(8 - 4 * node).splitlines())
    assert read_text(text).facts == read_text(mesh(8)).facts


@pytest.mark.parametrize("ending", ["\r", "\r\n"])
def test_any_line_ending_is_read(ending):
    assert read_text(mesh(8).replace("\n", ending)).facts == read_text(mesh(8)).facts


@pytest.mark.parametrize(
    "text",
    [
        mesh(4).split("===== Link Type")[0],
        "\n".join(line for line in mesh(4).splitlines() if not line.startswith("GPU3 ")),
        mesh(4).replace("XGMI", "PCIE", 1),
        mesh(4).replace("XGMI", "XXXX"),
    ],
    ids=["a table short", "a row short", "rows that disagree", "an unknown link"],
)
def test_damaged_tables_are_refused(text):
    assert refusal(text)


@pytest.mark.skipif(not REAL.is_dir(), reason="the real files are not here")
def test_a_real_mi300a_node():
    facts = read_file(REAL / "rocm-smi-topo" / "4xmi300a.txt").facts
    assert (facts["gpus"], facts["numa_nodes"], facts["pairs"]) == (4, 4, {"XGMI": 6})
