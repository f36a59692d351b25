"""p2pBandwidthLatencyTest, iperf3 and ib_write_bw."""

import json
import re

import pytest

from simdist import collective_time
from tests.importing.reading import read_file, read_text, refusal
from tests.support.link_files import cluster_of, real_files, sample

P2P, IPERF, IB = sample("p2p.txt"), sample("iperf3.txt"), sample("ib_write_bw.txt")
IPERF_JSON = json.loads(sample("iperf3.json"))
BEGINS = "Connecting to host 192.0.2.20, port 5201\n- - - - -\n"


def read(text, **given):
    return read_text(text, given)


def totals(*lines, stream="[  5]"):
    return BEGINS + "".join(f"{stream}   0.00-10.00  sec  1.00 GBytes  {line}\n" for line in lines)


def test_copies_between_bridged_pairs(tmp_path):
    result = read(P2P)
    assert [result.facts[key] for key in ("gpus", "min_bytes_per_s", "max_bytes_per_s")] == [
        4,
        11.1e9,
        52.5e9,
    ]
    assert result.facts["pairs_without_p2p"] == 8
    cluster = cluster_of(result, tmp_path)
    assert (cluster["gpu"], cluster["interconnect.kind"]) == ("rtx-a6000", "nvlink-bridge")
    assert collective_time(cluster | {"gpus_per_node": 2}, "send_recv", 52.5e9) == pytest.approx(1, rel=0.01)
    assert collective_time(cluster, "send_recv", 52.5e9) > 2
    assert read(re.sub(r"(?m)^", "0: ", P2P)).facts == result.facts


@pytest.mark.parametrize(
    ("text", "bits_per_s"),
    [
        (IPERF, 9.36e9),
        (json.dumps(IPERF_JSON), 23.5e9),
        (totals("112 MBytes/sec  0  sender", "111 MBytes/sec  receiver"), 111 * 2**23),
        (totals("940 Mbits/sec  0  sender", "0.00 bits/sec  receiver"), 940e6),
        (totals("0.00 bits/sec  sender", "941000 Kbits/sec  receiver"), 941e6),
        (
            totals("2.0 Gbits/sec 0.000 ms 0/900 (0%) sender", "1.0 Gbits/sec 0.1 ms 450/900 (50%) receiver"),
            1e9,
        ),
        (totals("2.00 Gbits/sec  0.1 ms  450/900 (50%)"), 1e9),
        (totals("900 Mbits/sec receiver", stream="[  5][TX-C]") + totals("800 Mbits/sec receiver"), 900e6),
        (IB, 11500 * 2**23),
        (IB.replace("MB/sec", "MiB/sec"), 11500 * 2**23),
        (IB.replace("0.011500", "0.010967").replace("0.179200", "0.170898"), 11500 * 8e6),
        (IB.replace("Write BW", "Write Bidirectional BW"), 11500 * 2**22),
        (IB.replace("RDMA_Write", "RDMA_Read"), 11500 * 2**23),
        ("#bytes #iterations BW peak[Gb/sec] BW average[Gb/sec]\n65536 1000 0.00 96.50\n", 96.5e9),
    ],
    ids=range(14),
)
def test_a_measured_rate_becomes_the_networks(text, bits_per_s, tmp_path):
    result = read(text)
    assert result.facts["bytes_per_s"] == pytest.approx(bits_per_s / 8)
    cluster = cluster_of(result, tmp_path) | {"nodes": 2, "gpus_per_node": 1, "network.kind": "infiniband"}
    assert collective_time(cluster, "broadcast", 10 * bits_per_s / 8) == pytest.approx(10, rel=0.01)


def test_one_nic_stands_for_the_node_unless_the_user_counts_them():
    assert "'cluster.network.nics': N" in read(IB).warnings[0]
    assert read(IB, **{"cluster.network.nics": 4}).settings == {
        "cluster.network.achieved": "385.9 Gb/s",
        "cluster.network.nics": 4,
        "cluster.network.kind": "infiniband",
    }


@pytest.mark.parametrize(
    ("text", "warning", "is_used"),
    [
        (totals("9.4 Gbits/sec receiver"), "iperf3 -P 8", True),
        (IPERF.replace("192.0.2.10", "192.0.2.20"), "one machine", False),
        (totals("500 Mbits/sec 0.1 ms 0/900 (0%) receiver"), "-u", False),
        (json.dumps(IPERF_JSON).replace('bitrate": 0', 'bitrate": 5.9e9'), "-b", False),
        (IB.replace("0x17", "0x11"), "loopback", True),
        (IB[: IB.index(" 65536")], "-s 1048576", True),
        (P2P.replace("11.20", "19.20"), "IOMMU", True),
    ],
    ids=range(7),
)
def test_doubtful_measurements(text, warning, is_used):
    result = read(text)
    assert warning in " ".join(result.warnings)
    assert bool(result.settings) == is_used


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (P2P[: P2P.rindex("671.90")], "cut short"),
        (IPERF[: IPERF.rindex("[ ID]")], "cut short"),
        (totals("1.05 Mbits/sec 0.1 ms 0/900 (0%) receiver"), "1 Mb/s"),
        ("iperf3: error - unable to connect to server: Connection refused", "Connection refused"),
        ('{"start": {}, "intervals": [], "end": {}, "error": "the server is busy"}', "server is busy"),
        ("Client connecting to a, TCP port 5001\n[ 3] 0.0-10.0 sec 1.10 GBytes 941 Mbits/sec", "iperf 2"),
        (
            "RDMA_Write Latency Test\n#bytes #iterations t_min[usec] t_max[usec]\n2 1000 1.0 1.9 1.1",
            "latency",
        ),
        (IB[: IB.index(" 1024")], "cut short"),
    ],
    ids=range(8),
)
def test_refusals(text, cause):
    assert cause in refusal(text)


@real_files("p2p-bandwidth")
def test_real_copies(path, expected):
    facts = read_file(path).facts
    assert facts["gpus"] == int(expected["gpus"])
    assert facts["pairs_without_p2p"] == int(expected.get("cannot_access_pairs", 0))
    for end in ("min", "max"):
        assert facts[f"{end}_bytes_per_s"] == pytest.approx(
            float(expected[f"uni_enabled_offdiag_{end}"]) * 1e9
        )


@real_files("iperf3")
def test_real_iperf3(path, expected):
    bits_per_s = float(expected.get("received_bps", 0)) or float(expected["receiver_Mbps"]) * 1e6
    assert read_file(path).facts["bytes_per_s"] == pytest.approx(bits_per_s / 8)


@real_files("ib_write_bw")
def test_real_ib_write_bw(path, expected):
    facts = read_file(path).facts
    assert facts["bytes_per_s"] == pytest.approx(float(expected["Gbps_from_msgrate"]) * 1e9 / 8, rel=0.001)
    assert (facts["size_bytes"], facts["rows"]) == (int(expected["at_bytes"]), int(expected["result_rows"]))
