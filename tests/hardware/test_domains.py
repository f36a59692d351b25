"""NVLink domains: racks whose switches join the GPUs of many hosts."""

import pytest

from simdist import collective_time, predict, search
from simdist.job.resolve import resolve
from simdist.scenario.loading import load

GB = 10**9
EXPERTS = {
    "model": "Qwen/Qwen3-235B-A22B",
    "software": "megatron",
    "training": {"micro_batch": 1, "global_batch": 256, "seq_len": 4096},
    "sync.sharding": "zero1",
}


def racks(nodes, **interconnect):
    return {"preset": "gb200-nvl72", "nodes": nodes, "interconnect": interconnect}


def bus_gb_per_s(cluster, kind="all_reduce", size=16 * GB):
    gpus = 4 * cluster["nodes"]
    return (1 + (kind == "all_reduce")) * (gpus - 1) / gpus * size / collective_time(cluster, kind, size) / GB


@pytest.mark.parametrize(("nodes", "published"), [(18, 835), (36, 811)])
def test_an_all_reduce_over_racks_is_near_coreweaves(nodes, published):
    assert bus_gb_per_s(racks(nodes)) == pytest.approx(published, rel=0.2)


def test_inside_a_domain_the_network_is_idle():
    slow = racks(16) | {"network": {"bandwidth": "1 Gb/s"}}
    assert bus_gb_per_s(slow) == bus_gb_per_s(racks(16))
    assert bus_gb_per_s(racks(16, domain=4)) < bus_gb_per_s(racks(16)) / 2


def test_between_two_domains_half_of_an_all_to_all_crosses_each_gpus_nic():
    in_racks, in_hosts = (collective_time(racks(32, domain=size), "all_to_all", 8 * GB) for size in (72, 4))
    assert in_racks / in_hosts == pytest.approx((64 / 128) / (124 / 128), rel=0.05)


@pytest.mark.parametrize(("nodes", "expert", "used"), [(64, 64, 64), (18, 8, 72), (36, 8, 72), (144, 64, 64)])
def test_a_job_fills_its_racks_only_if_that_cuts_no_group(nodes, expert, used):
    job = EXPERTS | {"cluster": racks(nodes), "parallel.expert": expert, "training.global_batch": 4 * nodes}
    assert resolve(load(job)).job.cluster.domain_gpus == used


def test_a_search_keeps_the_experts_inside_a_rack():
    job = EXPERTS | {"cluster": racks(32), "training.recompute": "full", "parallel.tensor": 1}
    winner = search(job, top=1, keep=["recompute", "tensor", "micro_batch", "context"], workers=1).winner
    assert 1 < winner.layout()["expert"] <= 64
    across = job | {"parallel.expert": 128}
    assert predict(across).step_s > 1.2 * winner.step_s


@pytest.mark.parametrize(("nodes", "expert", "used"), [(33, 1, 44), (37, 1, 52), (30, 24, 72), (24, 24, 48)])
def test_no_rack_is_left_with_a_few_gpus_or_part_of_a_group(nodes, expert, used):
    job = {"model": {"layers": 2, "hidden": 1024, "heads": 8, "experts": 72}, "software": "megatron"}
    job |= {"cluster": racks(nodes), "parallel.expert": expert, "training.seq_len": 512}
    assert resolve(load(job)).job.cluster.domain_gpus == used


def test_nccl_uses_a_domain_beside_any_network():
    over_tcp = racks(16) | {"network": {"kind": "ethernet", "bandwidth": "25 Gb/s"}}
    assert bus_gb_per_s(over_tcp, "all_gather") == pytest.approx(bus_gb_per_s(racks(16), "all_gather"), 0.05)
