"""What a card holds, which precisions it runs, how it is joined to its peers, and its host's RAM."""

import pytest

from simdist import ScenarioError, collective_time, predict
from simdist.job.resolve import resolve
from simdist.job.what_if import with_gpus
from simdist.scenario.loading import load

WIDE = {"model.mlp": [8192] * 5, "training.micro_batch": 16384, "cluster.gpus_per_node": 1}
SMALL = {"model": "gpt2", "training.micro_batch": 1}


def step_s(gpu, precision):
    return predict(WIDE | {"cluster.gpu": gpu, "training.precision": precision}).step_s


def bus_gbs(gpu, gpus, **cluster):
    size_bytes = 8e9
    seconds = collective_time({"gpu": gpu, "gpus_per_node": gpus} | cluster, "all_reduce", size_bytes)
    return 2 * (gpus - 1) / gpus * size_bytes / seconds / 1e9


def host_memory_bytes(scenario):
    return resolve(scenario).job.cluster.node.host_memory_bytes


@pytest.mark.parametrize(
    ("gpu", "mib"),
    [
        ("t4", 15360),
        ("a10", 23028),
        ("a10g", 23028),
        ("l4", 23034),
        ("L40S 48GB", 46068),
        ("H100 80GB SXM", 81559),
        ("a100 80gb sxm", 81920),
    ],
)
def test_capacity_is_what_nvidia_smi_shows(gpu, mib):
    assert predict(SMALL | {"cluster.gpu": gpu}).memory_capacity_bytes == mib * 2**20


@pytest.mark.parametrize("gpu", ["t4", "v100-16gb-sxm", "p100-sxm"])
def test_bf16_without_its_units_is_about_as_slow_as_fp32(gpu):
    assert step_s(gpu, "bf16") == pytest.approx(step_s(gpu, "fp32"), rel=0.05)
    assert step_s(gpu, "bf16") > 1.5 * step_s(gpu, "fp16")


@pytest.mark.parametrize(("gpu", "ratio"), [("mi100", 2), ("mi210", 1), ("a100-80gb-sxm", 1)])
def test_only_an_mi100_runs_bf16_at_half_its_fp16_rate(gpu, ratio):
    assert step_s(gpu, "bf16") / step_s(gpu, "fp16") == pytest.approx(ratio, rel=0.1)


@pytest.mark.parametrize("gpu", ["t4", "a100-80gb-sxm", "rtx3090", "mi250x-gcd"])
def test_fp8_is_refused_without_its_units(gpu):
    with pytest.raises(ScenarioError) as caught:
        step_s(gpu, "fp8")
    assert [problem.key for problem in caught.value.problems] == ["training.precision"]


@pytest.mark.parametrize(
    ("gpu", "p2p", "attention"),
    [("rtx4080", False, "flash2"), ("rtx5090", False, "flash2"), ("rtx6000-ada", True, "flash2")],
)
def test_a_desktop_card_is_not_its_data_centre_sibling(gpu, p2p, attention):
    scenario = predict(SMALL | {"cluster.gpu": gpu}).scenario
    assert (scenario.cluster.interconnect.p2p, scenario.software.attention) == (p2p, attention)


def test_eight_mi300x_reach_their_measured_rate():
    assert bus_gbs("mi300x", 8) == pytest.approx(317, rel=0.1)  # several nodes reach more, with one constant


@pytest.mark.parametrize("kind", [None, "xgmi", "nvlink-mesh"])
@pytest.mark.parametrize("gpus", [2, 3, 4])
def test_a_group_of_mi300x_has_one_link_to_each_peer(gpus, kind):
    rate = bus_gbs("mi300x", gpus, interconnect={"kind": kind})
    assert rate == pytest.approx(bus_gbs("mi300x", 8) * (gpus - 1) / 7, rel=0.03)


@pytest.mark.parametrize(("gpu", "pair_gbs"), [("gh200", 150), ("mi300a", 128)])
def test_a_mesh_of_four_gives_each_pair_a_third_of_the_links(gpu, pair_gbs):
    assert predict(SMALL | {"cluster.gpu": gpu}).gpus == 4
    assert 0.65 * pair_gbs < bus_gbs(gpu, 2) < pair_gbs
    assert bus_gbs(gpu, 4) == pytest.approx(3 * bus_gbs(gpu, 2), rel=0.02)


@pytest.mark.parametrize(
    ("cluster", "gpus", "measured_gbs"),
    [
        ({"preset": "alps"}, 4, 340),
        ({"preset": "alps", "nodes": 8}, 32, 93),
        ({"gpu": "gh200", "nodes": 8}, 32, 93),
        ({"preset": "azure-nd-mi300x-v5", "nodes": 2}, 16, 350),
        ({"preset": "amd-mi355x", "nodes": 2}, 16, 369),
    ],
)
def test_meshes_reach_their_published_all_reduce_rates(cluster, gpus, measured_gbs):
    seconds = collective_time(cluster, "all_reduce", 8e9)
    assert 2 * (gpus - 1) / gpus * 8 / seconds == pytest.approx(measured_gbs, rel=0.15)


@pytest.mark.parametrize(("gpu", "preset"), [("gb200", "gb200-nvl72"), ("gb300", "gb300-nvl72")])
def test_a_grace_blackwell_comes_in_its_rack(gpu, preset):
    for machine in {"gpu": gpu}, {"preset": preset}:
        cluster = predict(SMALL | {"cluster": machine | {"nodes": 2}}).scenario.cluster
        assert (cluster.gpus_per_node, cluster.interconnect.domain, cluster.network.nics) == (4, 72, 4)
        on_pcie = predict(SMALL | {"cluster": machine | {"interconnect": "pcie5"}}).scenario.cluster
        assert on_pcie.interconnect.domain is None


def test_an_amd_datasheet_has_a_mesh_and_no_switch():
    sheet = {"memory_gib": 192, "mem_bw_gbs": 5300, "fp32_tflops": 163, "nvlink_gbs_per_direction": 448}
    assert bus_gbs(sheet | {"generation": "cdna"}, 2) == pytest.approx(bus_gbs("mi300x", 2))


def test_mi250x_dies_have_four_links_in_a_module_and_rings_one_each_way_between_two():
    link = bus_gbs("mi300x", 2) * 50 / 64
    assert bus_gbs("mi250x-gcd", 2) == pytest.approx(4 * link, rel=0.2)
    assert bus_gbs("mi250x-gcd", 4) == pytest.approx(2 * link, rel=0.05)


@pytest.mark.parametrize("cluster", [{"gpu": "mi300x", "gpus_per_node": 16}, {"gpu": "mi210"}])
def test_xgmi_needs_a_rate_and_at_most_eight_gpus(cluster):
    with pytest.raises(ScenarioError) as caught:
        predict(SMALL | {"cluster": cluster | {"interconnect": "xgmi"}})
    assert [problem.key for problem in caught.value.problems] == ["cluster.interconnect.kind"]


@pytest.mark.parametrize(
    ("cluster", "size_bytes"),
    [
        ({"gpu": "t4"}, None),
        ({"gpu": "t4", "host_memory": "64 GB"}, 64e9),
        ({"preset": "aws-p4d.24xlarge"}, 1152 * 2**30),
        ({"preset": "aws-p4d.24xlarge", "host_memory": "256 GiB"}, 256 * 2**30),
    ],
)
def test_a_host_has_the_memory_that_is_given_or_else_its_presets(cluster, size_bytes):
    scenario = load(SMALL | {"cluster": cluster})
    assert host_memory_bytes(scenario) == host_memory_bytes(with_gpus(scenario, 1)) == size_bytes


@pytest.mark.parametrize("written", [512, "0 GB", "-1 GB", "plenty"])
def test_host_memory_is_a_size_with_a_unit(written):
    with pytest.raises(ScenarioError) as caught:
        load(SMALL | {"cluster": {"gpu": "t4", "host_memory": written}})
    assert [problem.key for problem in caught.value.problems] == ["cluster.host_memory"]
