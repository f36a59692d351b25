import json
import random
import subprocess
from pathlib import Path

import pytest

from simdist.engine.ops import MAIN, NO_GROUP, Message, Transfer
from simdist.engine.simulation import simulate
from tests.support.workloads import channel, ends, send, work, workload

SYSTEM_PYTHON = "/usr/bin/python3"  # Debian's python3-simgrid installs for no other


def flow_ends(capacity, flows):
    """Each flow is a mapping of `links`, `size_bytes` and `start_s`."""
    shared = channel(range(len(flows)), *(dict.fromkeys(flow["links"], 1.0) for flow in flows))
    programs = [[send(shared, flow["size_bytes"])] for flow in flows]
    return ends(simulate(workload(programs, capacity, start_s=[flow["start_s"] for flow in flows])))


def random_network(seed):
    rng = random.Random(seed)
    capacity = [rng.choice([1e6, 2e6, rng.uniform(1e5, 1e7)]) for _ in range(rng.randint(3, 6))]
    flows = [
        {
            "links": rng.sample(range(len(capacity)), rng.randint(1, 3)),
            "size_bytes": rng.choice([10**6, rng.randint(1, 10**7)]),
            "start_s": rng.choice([0.0, 1.0, rng.uniform(0, 10)]),
        }
        for _ in range(rng.randint(2, 12))
    ]
    return {"capacity": capacity, "flows": flows}


def has_simgrid():
    command = [SYSTEM_PYTHON, "-c", "import simgrid"]
    return Path(SYSTEM_PYTHON).exists() and subprocess.run(command, capture_output=True).returncode == 0


def test_flows_end_when_simgrid_says():
    if not has_simgrid():
        pytest.skip("needs Debian's python3-simgrid")
    networks = [random_network(seed) for seed in range(40)]
    command = [SYSTEM_PYTHON, Path(__file__).with_name("simgrid_flows.py")]
    oracle = subprocess.run(command, input=json.dumps(networks), capture_output=True, text=True, check=True)
    for network, expected in zip(networks, json.loads(oracle.stdout), strict=True):
        assert flow_ends(**network) == pytest.approx(expected, rel=1e-6)


def test_a_late_flow_halves_the_rate_until_one_ends():
    # The first has 60 bytes left at 4 s. Both move 5 a second until the second's 10 are done, at 6 s.
    flows = [{"links": [0], "size_bytes": 100, "start_s": 0}, {"links": [0], "size_bytes": 10, "start_s": 4}]
    assert flow_ends([10], flows) == pytest.approx([11, 6])


def test_a_message_leaves_the_link_to_others_during_its_latency():
    shared = channel([0, 1], {0: 1}, {0: 1})
    timeline = simulate(workload([[send(shared, 10, latency_s=5)], [send(shared, 40)]], [10]))
    assert ends(timeline) == pytest.approx([6, 4])


def test_latency_trips_and_bytes_add_up():
    far = channel([0], {0: 2, 1: 1}, delay_s=0.25)
    op = Transfer("send", "gradient_sync", Message(far, size_bytes=30, latency_s=1, trips=2))
    assert simulate(workload([[op]], [10, 6])).end == pytest.approx(1 + 2 * 0.25 + 30 * 2 / 10)


def test_two_streams_on_one_route_share_it():
    own = channel([0], {0: 1})
    program = {MAIN: [send(own, 10), work(0, after=["long"])], "other": [send(own, 30, signal="long")]}
    (log,) = simulate(workload([program], [10])).actors
    assert [span.end for span in log.streams[MAIN]] == pytest.approx([2, 4])


def test_a_group_waits_for_its_last_member_and_a_listener_for_the_message():
    pair = channel([0, 0, NO_GROUP], {0: 1}, listener_of=[NO_GROUP, NO_GROUP, 0])
    op = send(pair, 10, signal="sent")
    timeline = simulate(workload([[work(1), op], [work(3), op], [work(2, after=["sent"])]], [10]))
    assert ends(timeline) == pytest.approx([4, 4, 6])


def test_a_tiny_flow_ends_even_when_its_time_is_lost_in_rounding():
    flows = [{"links": [0], "size_bytes": size, "start_s": 1e6} for size in (1e-9, 0, 1e12)]
    assert flow_ends([1e12], flows) == pytest.approx([1e6, 1e6, 1e6 + 1], abs=1e-6)
