"""Logs in which NCCL ran over TCP sockets."""

import pytest

from simdist import import_files, predict
from simdist.job.resolve import resolve
from simdist.scenario.loading import load, to_mapping
from tests.importing.test_nccl_tests import rank_lines, table
from tests.support.link_files import SAMPLES, sample

SOCKETS = "n0:7:7 [0] NCCL INFO NET/IB : No device found.\nn0:7:7 [0] NCCL INFO Using network Socket\n"
TOPOLOGY, KIND = SAMPLES / "topology.txt", "cluster.network.kind"


@pytest.fixture
def log(tmp_path):
    """Two nodes at a bus bandwidth of 2.6 GB/s."""
    path = tmp_path / "nccl.log"
    path.write_text(rank_lines(range(16)) + SOCKETS + table(1.875, rate=2.5999e9 / 1.875))
    return path


def saved(imported, tmp_path):
    path = imported.save(tmp_path / "a.yaml")
    return path, resolve(load(path)).scenario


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
    assert imported.files[log].warnings[0].startswith("NCCL fell back to TCP sockets")
    assert not any("disagree" in warning for warning in imported.merged.warnings)
    path, scenario = saved(imported, tmp_path)
    assert "# Warning: nccl.log: NCCL fell back to TCP sockets" in path.read_text()
    network = scenario.cluster.network
    assert (network.kind, network.nics, network.bandwidth * 8e-9) == pytest.approx(expected)
    assert network.achieved == pytest.approx(2.6e9, rel=1e-3)
    assert predict(load(path, {"cluster.calibration": []})).step_s < predict(path).step_s


@pytest.mark.parametrize("given", [{}, {"cluster.preset": "dgx-h100", KIND: "ethernet"}])
def test_sockets_on_ethernet_are_remarked_on(log, given, tmp_path):
    imported = import_files(log, given | {"model": "gpt2"})
    assert imported.files[log].warnings[0].startswith("NCCL ran over TCP sockets")
    network = to_mapping(saved(imported, tmp_path)[1])["cluster"]["network"]
    assert (network["kind"], network["bandwidth"]) == ("ethernet", "20.8 Gb/s")


def test_a_training_log_can_fall_back_where_the_link_test_did_not(tmp_path):
    (train := tmp_path / "train.log").write_text(SOCKETS + sample("log-horovod.txt"))
    imported = import_files([nccl := SAMPLES / "nccl_tests.txt", train])
    assert (
        "fell back to TCP sockets, although nccl_tests.txt ran on roce" in imported.files[train].warnings[0]
    )
    assert not any("sockets" in warning for warning in imported.files[nccl].warnings)


def test_a_tcp_test_beside_a_fallback_does_not_describe_the_nics(tmp_path):
    (train := tmp_path / "train.log").write_text(SOCKETS + sample("log-horovod.txt"))
    imported = import_files([SAMPLES / "iperf3.txt", train], {"cluster.preset": "dgx-h100"})
    network = saved(imported, tmp_path)[1].cluster.network
    assert (network.kind, network.nics, network.achieved) == ("infiniband", 8, 9.36e9 / 8)


def test_one_node_loses_nothing_by_sockets(log):
    log.write_text(rank_lines(range(8)) + SOCKETS + table(1.75))
    assert "lost nothing" in import_files(log).files[log].warnings[0]
