import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from simdist import ScenarioError, collective_time
from simdist.scenario.calibration_file import read_calibration

torch = pytest.importorskip("torch")

from simdist_calibration.links import node_size

ROOT = Path(__file__).parents[2]


def torchrun(ranks, arguments, folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = f"torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    command = [
        sys.executable,
        "-m",
        *launcher.split(),
        "-m",
        "simdist",
        "calibrate",
        "links",
        *arguments.split(),
    ]
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "calibration")))
    loopback = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, cwd=folder, env=os.environ | loopback, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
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
