"""Logs in which NCCL ran over TCP sockets."""

import re

import pytest

from simdist import import_files, predict
from tests.importing.test_nccl_tests import rank_lines, table
from tests.support.link_files import SAMPLES, sample

SOCKETS = "n0:7:7 [0] NCCL INFO NET/IB : No device result.\nn0:7:7 [0] NCCL INFO Using network Socket\n"
TOPOLOGY, KIND = SAMPLES / "topology.txt", "cluster.network.kind"


@pytest.fixture
def log(tmp_path):
    """Two nodes at a bus bandwidth of 2.6 GB/s."""
    path = tmp_path / "nccl.log"
    path.write_text(rank_lines(range(16)) + SOCKETS + table(1.875, rate=2.5999e9 / 1.875))
    return path


def gigabits(rate):
    number, unit = rate.split()
    return float(number) * {"Gb/s": 1, "GB/s": 8, "MB/s": 8e-3, "B/s": 8e-9}[unit]


def saved(imported, tmp_path):
    path = imported.save(tmp_path / "a.yaml")
    return path, predict(path).to_dict()["scenario"]["cluster"]["network"]


@pytest.mark.parametrize(
    ("others", "given", "expected"),
    [
        ([], {"cluster.preset": "dgx-h100"}, ("infiniband", 8, 400)),
        ([], {KIND: "roce"}, ("roce", 8, 400)),
        ([], {KIND: "infiniband", "cluster.network.bandwidth": "200 Gb/s"}, ("infiniband", 1, 200)),
        ([TOPOLOGY], {}, ("infiniband", 4, 400)),
    ],
)
def test_a_network_that_nccl_left_unused_keeps_its_rating(log, others, given, expected, tmp_path):
    imported = import_files([log, *others], given | {"model": "gpt2"})
    assert "NCCL_IB_DISABLE" in imported.files[log].warnings[0]
    assert not any("disagree" in warning for warning in imported.merged.warnings)
    path, network = saved(imported, tmp_path)
    assert re.search(r"(?m)^#.*nccl\.log.*sockets", path.read_text())
    assert (network["kind"], network["nics"], gigabits(network["bandwidth"])) == expected
    assert gigabits(network["achieved"]) == pytest.approx(8 * 2.6, rel=1e-3)
    assert predict({"include": str(path), "cluster.calibration": []}).step_s < predict(path).step_s


@pytest.mark.parametrize("given", [{}, {"cluster.preset": "dgx-h100", KIND: "ethernet"}])
def test_sockets_on_ethernet_are_remarked_on(log, given, tmp_path):
    imported = import_files(log, given | {"model": "gpt2"})
    assert f"{KIND!r}: KIND" in imported.files[log].warnings[0]
    network = saved(imported, tmp_path)[1]
    assert (network["kind"], network["bandwidth"]) == ("ethernet", "20.8 Gb/s")


def test_a_training_log_can_fall_back_where_the_link_test_did_not(tmp_path):
    (train := tmp_path / "train.log").write_text(SOCKETS + sample("log-horovod.txt"))
    imported = import_files([nccl := SAMPLES / "nccl_tests.txt", train])
    assert re.search(r"sockets.*nccl_tests\.txt.*roce", imported.files[train].warnings[0])
    assert not any("sockets" in warning for warning in imported.files[nccl].warnings)


def test_a_tcp_test_beside_a_fallback_does_not_describe_the_nics(tmp_path):
    (train := tmp_path / "train.log").write_text(SOCKETS + sample("log-horovod.txt"))
    imported = import_files([SAMPLES / "iperf3.txt", train], {"cluster.preset": "dgx-h100"})
    network = saved(imported, tmp_path)[1]
    assert (network["kind"], network["nics"], gigabits(network["achieved"])) == (
        "infiniband",
        8,
        pytest.approx(9.36),
    )


def test_one_node_loses_nothing_by_sockets(log):
    log.write_text(rank_lines(range(8)) + SOCKETS + table(1.75))
    assert "lost nothing" in import_files(log).files[log].warnings[0]
