"""What one imported file settles for another."""

import re

import pytest

from simdist import collective_time, import_files, predict
from tests.support.link_files import SAMPLES, sample

IB, IPERF, NCCL, TOPOLOGY = (
    SAMPLES / f"{name}.txt" for name in ("ib_write_bw", "iperf3", "nccl_tests", "topology")
)


def network(imported):
    return tuple(imported.merged.values.get(f"cluster.network.{key}") for key in ("nics", "achieved"))


@pytest.mark.parametrize(
    ("paths", "given", "expected"),
    [
        ([IB], {}, (1, "96.47 Gb/s")),
        ([IB, TOPOLOGY], {}, (4, "385.9 Gb/s")),
        ([TOPOLOGY, IB], {"cluster.network.nics": 2}, (2, "192.9 Gb/s")),
        ([IB], {"cluster.preset": "dgx-a100"}, (8, "771.8 Gb/s")),
        ([IPERF], {"cluster.preset": "dgx-a100"}, (1, "9.36 Gb/s")),
    ],
)
def test_one_nics_rate_is_multiplied_by_the_nics_of_its_kind(paths, given, expected):
    assert network(import_files(paths, given)) == expected


@pytest.mark.parametrize(
    ("card", "given", "is_used"),
    [
        ("GB200", {}, True),
        ("GB200", {"cluster.interconnect.domain": 4}, False),
        ("A100-SXM4-80GB", {"cluster.interconnect.domain": 8}, True),
        ("Unheard Of", {"cluster.preset": "gb200-nvl72"}, True),
        ("Unheard Of", {}, False),
    ],
)
def test_a_curve_inside_a_rack_leaves_the_network_to_a_link_test(tmp_path, card, given, is_used):
    (log := tmp_path / "nccl.log").write_text(sample(NCCL.name).replace("A100-SXM4-80GB", card))
    assert (network(import_files([log, IB], given))[1] is not None) == is_used


def test_a_topologys_ports_are_not_counted_for_tcp():
    imported = import_files([IPERF, TOPOLOGY])
    assert network(imported) == (1, "9.36 Gb/s")
    assert "4 ports" in imported.files[IPERF].warnings[-1]


@pytest.mark.parametrize("link_test", [IB, IPERF], ids=["ib_write_bw", "iperf3"])
def test_one_links_rate_does_not_displace_a_curve(link_test, tmp_path):
    imported = import_files([NCCL, link_test], {"model": "gpt2"})
    cluster = predict(imported.save(tmp_path / "a.yaml")).to_dict()["scenario"]["cluster"]
    point = imported.files[NCCL].calibration.curves[0].points[-1]
    assert collective_time(cluster, "all_reduce", point.size_bytes) == pytest.approx(point.seconds)
    assert not imported.files[link_test].settings and NCCL.name in imported.files[link_test].warnings[0]


def test_a_topology_settles_the_nodes_that_a_log_hides(tmp_path):
    (log := tmp_path / "nccl.log").write_text(
        re.sub(r"(?m)^.*(Rank|nNodes).*\n", "", sample("nccl_tests.txt"))
    )
    (pair := tmp_path / "topo.txt").write_text("\tGPU0\tGPU1\nGPU0\tX\tPIX\nGPU1\tPIX\tX\n")
    assert import_files(log).files[log].facts["gpus_per_node"] == 8
    assert import_files([log, NCCL]).files[log].facts["gpus_per_node"] == 8  # that run may have used a part
    facts = import_files([pair, log]).files[log].facts
    assert (facts["nodes"], facts["gpus_per_node"]) == (4, 2)


def test_a_gpu_that_is_spelled_otherwise_is_no_disagreement():
    listed = import_files(NCCL).merged.values["cluster.gpu"]
    assert import_files(NCCL, {"cluster.gpu": listed.upper().replace("-", " ")}).merged.warnings == []
