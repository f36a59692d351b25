import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from simdist import ScenarioError, collective_time
from simdist.scenario.calibration import read_calibration

torch = pytest.importorskip("torch")

from simdist_calibration import links
from simdist_calibration.device import CpuUnderTest
from simdist_calibration.ranks import Team, node_size

ROOT = Path(__file__).parents[2]


def launched(ranks, arguments, folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        launcher = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {server.getsockname()[1]}"
    words = f"-m torch.distributed.run {launcher} -m simdist calibrate links {arguments}".split()
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "calibration")))
    loopback = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return subprocess.Popen([sys.executable, *words], cwd=folder, env=os.environ | loopback)


def torchrun(ranks, arguments, folder):
    assert launched(ranks, arguments, folder).wait() == 0
    return read_calibration(folder / "links.json")


def test_it_sweeps_inside_and_between_nodes(tmp_path):
    file = torchrun(4, "--device cpu --quick --ranks-per-node 2", tmp_path)
    assert file.complete and len({(curve.op, curve.nodes) for curve in file.curves}) == 12
    assert {(c.transport, c.nodes, c.ranks_per_node) for c in file.curves} == {("gloo", 1, 2), ("gloo", 2, 2)}
    calibrated, usual = (
        collective_time({"nodes": 2} | cluster, "all_reduce", 1e6, "gloo")
        for cluster in ({"calibration": tmp_path / "links.json"}, {"gpu": "cpu", "gpus_per_node": 2})
    )
    assert calibrated != usual
    assert file.fan_in.senders == 1 and all(curve.points[-1].cores > 0 for curve in file.curves)


def test_each_ranks_part_is_a_multiple_of_16_bytes(monkeypatch):
    sizes = []
    monkeypatch.setattr(links, "_time", lambda team, op, values, effort: sizes.append(4 * values))
    list(links._sweep(Team(1, 3, None, CpuUnderTest()), "all_gather", links.QUICK, []))
    assert sizes == [352]


def test_an_interruption_keeps_the_finished_curves_and_the_earlier_file(tmp_path):
    (tmp_path / "links.json").write_text("earlier")
    with launched(2, "--device cpu --force", tmp_path) as launcher:
        while not (tmp_path / "links-draft.json").exists() and launcher.poll() is None:
            time.sleep(0.05)
        launcher.terminate()  # torchrun passes it on
    kept = read_calibration(tmp_path / "links-2.json")
    assert kept.curves and not kept.complete and (tmp_path / "links.json").read_text() == "earlier"


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_it_sweeps_nccl(tmp_path):
    assert [curve.transport for curve in torchrun(2, "--quick", tmp_path).curves] == ["nccl"] * 6


@pytest.mark.parametrize(("hosts", "given", "size"), [("aabb", None, 2), ("abc", None, 1), ("aaaa", 1, 1)])
def test_ranks_that_share_a_host_are_a_node(hosts, given, size):
    assert node_size(list(hosts), given) == size


@pytest.mark.parametrize(("hosts", "given"), [("aab", None), ("abab", None), ("aaaa", 3), ("aa", 0)])
def test_uneven_nodes_are_refused(hosts, given):
    with pytest.raises(ScenarioError, match="ranks"):
        node_size(list(hosts), given)
