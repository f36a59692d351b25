"""Collectives against closed forms, on links with given rates and a transport without overheads."""

import pytest

import simdist
from simdist.cost.constants import constants, trying
from tests.support.ideal import GB, cluster, no_overheads, scenario

SIZE = 12 * GB


@pytest.fixture(autouse=True)
def _ideal():
    with no_overheads():
        yield


def seconds(on, op="all_reduce", size_bytes=SIZE):
    return simdist.collective_time(on, op, size_bytes, "rdma")


def all_reduce_s(folder, on, algorithm):
    """In a step that does nothing else."""
    job = scenario(folder, [(1e-12, 1e-12, SIZE, 1)], on, sync={"algorithm": algorithm})
    return simdist.predict(job).step_s


def nvswitch(rate):
    return {"kind": "nvswitch", "bandwidth": f"{rate} B/s", "gpus_per_switch": 1}


def pcie(gpus_per_switch, **keys):
    return {"kind": "pcie3", "bandwidth": "20 GB/s", "gpus_per_switch": gpus_per_switch, **keys}


@pytest.mark.parametrize("on", [cluster(6), cluster(1, 6, interconnect=nvswitch(GB))], ids=["NICs", "NVLink"])
@pytest.mark.parametrize(
    ("op", "sent"),
    [
        ("all_reduce", 2 * 5 / 6),
        ("all_gather", 5 / 6),
        ("reduce_scatter", 5 / 6),
        ("all_to_all", 5 / 6),
        ("broadcast", 1),
        ("send_recv", 1),
    ],
)
def test_each_op_takes_as_long_as_one_rank_needs_to_send_its_bytes(on, op, sent):
    assert seconds(on, op) == pytest.approx(sent * SIZE / GB)


def test_a_send_between_nodes_has_only_its_own_gpus_nic():
    assert seconds(cluster(2, 8, nics=8), "send_recv") == pytest.approx(SIZE / GB)


def test_one_gpu_has_nobody_to_wait_for():
    assert seconds(cluster(1)) == 0


def test_an_empty_all_gather_takes_a_hop_for_each_other_rank():
    with no_overheads(message_s=1e-3):
        assert seconds(cluster(8, latency="5 ms"), "all_gather", 0) == pytest.approx(1e-3 + 7 * 6e-3)


def test_a_small_all_reduce_goes_up_and_down_a_tree():
    assert seconds(cluster(64, latency="1 ms"), size_bytes=0) == pytest.approx(2 * 6 * 1e-3)


@pytest.mark.parametrize(("algorithm", "sent", "hops"), [("ring", 2 * 15 / 16, 2 * 15), ("tree", 2, 2 * 4)])
def test_algorithms_trade_bytes_for_hops(tmp_path, algorithm, sent, hops):
    expected_s = sent * SIZE / GB + hops * 0.01
    assert all_reduce_s(tmp_path, cluster(16, latency="10 ms"), algorithm) == pytest.approx(expected_s)


def test_two_levels_take_turns(tmp_path):
    inside_s, between_s = 2 * 3 / 4 * SIZE / (10 * GB), 2 * 2 / 3 * SIZE / GB
    on = cluster(3, 4, interconnect=nvswitch(10 * GB))
    assert all_reduce_s(tmp_path, on, "two-level") == pytest.approx(inside_s + between_s)


@pytest.mark.parametrize(("gpus", "nics"), [(8, 1), (8, 2), (8, 8), (6, 3), (4, 8)])
def test_a_ring_is_spread_over_all_nics(gpus, nics):
    ranks = 3 * gpus
    expected_s = (ranks - 1) / ranks * SIZE / (nics * GB)
    assert seconds(cluster(3, gpus, nics=nics), "all_gather") == pytest.approx(expected_s)


def test_an_all_to_all_puts_the_remote_part_of_every_gpu_on_the_nic():
    assert seconds(cluster(3, 4), "all_to_all") == pytest.approx(4 * 2 / 3 * SIZE / GB)


def test_gpus_under_one_pcie_switch_share_its_uplink():
    # Each of 4 GPUs sends half of its data to the other switch, but a ring crosses only once.
    on = cluster(1, 8, interconnect=pcie(4, gpus_per_socket=8))
    assert seconds(on, "all_to_all") == pytest.approx(4 / 2 * SIZE / (20 * GB))
    assert seconds(on, "send_recv") == pytest.approx(SIZE / (20 * GB))


@pytest.mark.parametrize("per_switch", [1, 2, 4])
def test_copies_through_host_memory_all_cross_the_uplink(per_switch):
    # The given rate is that of a lone staged copy.
    on = cluster(1, 4, interconnect=pcie(per_switch, p2p=False))
    with trying({("links", "pcie3", "memory_share"): 100.0}):
        assert seconds(on, "send_recv") == pytest.approx(per_switch * SIZE / (20 * GB))


def test_staged_copies_share_the_memory_of_their_socket():
    on = cluster(1, 8, interconnect=pcie(1, p2p=False, gpus_per_socket=8))
    memory_rate = constants("links", "pcie3")["memory_share"] * 20 * GB
    assert seconds(on, "send_recv") == pytest.approx(8 * SIZE / memory_rate)


def test_a_ring_across_nvlink_bridges_is_held_to_pcie():
    on, without_bridges = (cluster(1, 4, interconnect=kind) for kind in ("nvlink-bridge", "pcie4"))
    assert seconds(on) == pytest.approx(seconds(without_bridges))
    assert seconds(on | {"gpus_per_node": 2}) < 1e-6 * seconds(on)


def test_rings_on_a_cube_mesh_use_all_six_nvlinks():
    # The given rate is that of a doubled link, so all six carry three times as much.
    on = cluster(1, 8, interconnect={"kind": "nvlink-mesh", "bandwidth": "40 GB/s"}) | {
        "gpu": "v100-16gb-sxm"
    }
    assert seconds(on, "all_gather") == pytest.approx(7 / 8 * SIZE / (120 * GB))


@pytest.mark.parametrize(("ratio", "slowdown"), [(1, 1), (4, 1), (8, 2)])
def test_a_ring_leaves_each_leaf_once_so_only_a_very_thin_spine_slows_it(ratio, slowdown):
    on = cluster(8, oversubscription=ratio, nodes_per_leaf=4)
    assert seconds(on, "all_gather") == pytest.approx(slowdown * 7 / 8 * SIZE / GB)


def test_an_all_to_all_feels_the_whole_oversubscription():
    # Each of a leaf's 4 nodes sends two thirds of its data through uplinks of 4 GB/s ÷ 3.
    on = cluster(12, oversubscription=3, nodes_per_leaf=4)
    assert seconds(on, "all_to_all") == pytest.approx(4 * 2 / 3 * SIZE / (4 * GB / 3))
