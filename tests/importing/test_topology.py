import re

import pytest

from simdist import ScenarioError, collective_time, predict
from simdist.job.cluster import fill_cluster
from simdist.job.notes import Notes
from simdist.job.what_if import resized
from simdist.job.wiring import cluster_spec
from simdist.scenario.loading import load_cluster
from tests.importing.reading import read_file, read_text, refusal
from tests.support.link_files import SAMPLES, real_files, sample

DGX1 = sample("topology.txt")
V100, A100 = "v100-16gb-sxm", "a100-80gb-sxm"


def matrix(gpus, between, nics=0, to_nic=None, socket=lambda gpu: gpu // 4):
    lines = [[f"GPU{gpu}" for gpu in range(gpus)] + [f"NIC{nic}" for nic in range(nics)] + ["CPU Affinity"]]
    for gpu in range(gpus):
        cells = ["X" if other == gpu else between(gpu, other) for other in range(gpus)]
        cells += [to_nic(gpu, nic) for nic in range(nics)]
        lines.append([f"GPU{gpu}", *cells, f"{socket(gpu)}0-{socket(gpu)}9"])
    return "\n".join("\t".join(line) for line in lines)


def pcie(one, other):
    return "PIX" if one // 2 == other // 2 else "NODE" if one // 4 == other // 4 else "SYS"


# Two of its ten NICs serve storage.
DGX_A100 = matrix(8, lambda a, b: "NV12", 10, lambda gpu, nic: pcie(gpu, nic) if nic < 8 else "SYS")


@pytest.fixture
def on(tmp_path):
    def on(text, gpu=A100, **keys):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.txt"
        path.write_text(text)
        return {"gpu": gpu, "interconnect.topology": str(path)} | keys

    return on


def node_of(cluster):
    return cluster_spec(*fill_cluster(load_cluster(cluster), Notes())).node


def warnings_of(cluster):
    return " ".join(predict({"model": "alexnet", "cluster": cluster}).warnings)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.expandtabs(),
        lambda text: text.replace("\tGPU0", "\t\x1b[4mGPU0", 1),
        lambda text: text.replace("\tNIC1\tNIC2", "NIC1NIC2", 1),
        lambda text: text[: text.index("\nNIC0")],
        lambda text: re.sub(r"(?m)^", "node3: ", text),
        lambda text: text.replace("\t", " | "),
        lambda text: matrix(2, lambda a, b: "OK") + "\n" + text + text,
    ],
)
def test_ways_of_saving_a_matrix(change):
    result = read_text(change(DGX1))
    assert result == read_text(DGX1)
    assert (result.facts["nics"], result.facts["pairs"]) == (4, {"NV1": 8, "NV2": 8, "SYS": 12})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (DGX1[: DGX1.index("\nGPU6")], "cut short"),
        (DGX1[DGX1.index("\nGPU0") :], "header"),
        (DGX1.replace("NV1", "NV2", 1), "GPU0.*GPU1"),
        (DGX1.replace("PHB", "???", 1), r"GPU0.*\?\?\?"),
        (matrix(4, lambda a, b: "NS"), "topo -p2p"),
    ],
    ids=range(5),
)
def test_bad_matrices(text, cause):
    assert re.search(cause, refusal(text))


@pytest.mark.parametrize(
    ("text", "gpu", "kind"),
    [
        (DGX1, V100, "nvlink-mesh"),
        (DGX_A100, A100, "nvswitch"),
        (matrix(4, lambda a, b: "NV4"), A100, "nvlink-mesh"),
        (matrix(8, pcie), "a100-80gb-pcie", "pcie4"),
        (matrix(8, lambda a, b: pcie(a, b).replace("PIX", "NV12")), "a100-80gb-pcie", "nvlink-bridge"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("op", ["all_reduce", "all_gather", "all_to_all", "send_recv"])
def test_a_regular_machine_is_timed_as_its_kind(on, text, gpu, kind, op):
    gpus = read_text(text).facts["gpus"]
    for nodes, size in ((1, gpus), (1, gpus // 2), (4, gpus)):
        regular = {"gpu": gpu, "interconnect": kind, "nodes": nodes, "gpus_per_node": size}
        shown_s = collective_time(on(text, gpu, nodes=nodes, gpus_per_node=size), op, 1e9)
        assert shown_s == pytest.approx(collective_time(regular, op, 1e9), rel=1e-6)


def test_routes_spread_over_a_cube_whose_links_are_alike():
    """Of the 16 parts that cross it each way, each of its four links carries four."""
    cube = {"gpu": "p100-sxm", "interconnect": {"kind": "nvlink-mesh", "bandwidth": "10 GB/s"}}
    assert collective_time(cube, "all_to_all", 8e10) == pytest.approx(4, rel=0.02)


def test_pairs_across_sockets_are_slower(on):
    near, far = (on(matrix(2, lambda a, b, cell=cell: cell), "t4") for cell in ("PIX", "SYS"))
    assert collective_time(far, "all_reduce", 1e9) > 1.1 * collective_time(near, "all_reduce", 1e9)


def test_fewer_nvlinks_are_slower(on):
    full, cut = (node_of(on(matrix(8, lambda a, b, n=n: f"NV{n}"), "h100-sxm")) for n in (18, 8))
    assert cut.wiring == "switch"
    assert cut.nvlink_bytes_per_s == pytest.approx(full.nvlink_bytes_per_s * 8 / 18)


def test_an_island_of_nvlink_is_as_fast_as_a_machine_of_its_own(on):
    islands = matrix(8, lambda a, b: "NV4" if a // 4 == b // 4 else "SYS")
    alone_s = collective_time(on(matrix(4, lambda a, b: "NV4")), "all_reduce", 1e9)
    assert collective_time(on(islands, gpus_per_node=4), "all_reduce", 1e9) == pytest.approx(alone_s, rel=0.1)
    assert collective_time(on(islands), "all_reduce", 1e9) > 5 * alone_s


def test_each_gpu_gets_the_nic_beside_it(on):
    backwards = matrix(4, pcie, 3, lambda gpu, nic: "PIX" if nic == 2 - gpu // 2 else "NODE")
    wired = node_of(on(backwards)).topology
    assert wired.nics_of == ((1,), (1,), (0,), (0,))
    assert wired.nics == (wired.gpus[2], wired.gpus[0])
    assert node_of(on(DGX_A100)).nics == 8
    assert node_of(on(DGX_A100, network={"nics": 2})).topology.nics_of == ((0,),) * 4 + ((1,),) * 4
    assert node_of(on(DGX_A100, network="ethernet")).nics == 1


def test_nics_give_away_the_switches_that_nvlink_hides(on):
    own = matrix(8, lambda a, b: "NV12", 8, lambda gpu, nic: "PIX" if gpu == nic else "NODE")
    assert [len(set(node_of(on(text)).topology.gpus)) for text in (DGX_A100, own)] == [4, 8]


def test_switches_behind_a_switch_share_its_uplink(on):
    gpus = node_of(on(matrix(4, lambda a, b: pcie(a, b).replace("NODE", "PXB")))).topology.gpus
    assert gpus[0] == gpus[1] != gpus[2]
    assert gpus[0][:2] == gpus[2][:2]


def test_what_the_file_overrules_or_leaves_open_is_said(on):
    pair = matrix(2, lambda a, b: "NV4")
    assert "56.2 GB/s" in warnings_of(on(pair, "rtx3090"))
    assert "held to its 6" in warnings_of(on(DGX_A100, V100))
    assert "4 of the 8 NICs" in warnings_of(on(DGX1, V100, network={"nics": 8}))
    assert "gpus_per_switch" in warnings_of(on(DGX1, V100, **{"interconnect.gpus_per_switch": 4}))
    assert node_of(on(pair, preset="dgx-a100")).gpus == 2


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"gpus_per_node": 16}, "gpus_per_node: 16.* 8"),
        ({"interconnect.kind": "pcie3"}, "nvlink-mesh.*pcie3"),
        ({"gpu": "k80"}, "no NVLink rate"),
        ({"gpu": "cpu"}, "workers are CPUs"),
        ({"interconnect.topology": "absent.txt"}, "topology: .*absent.txt"),
        ({"interconnect.topology": str(SAMPLES / "p2p.txt")}, "topology: .*p2p.txt"),
    ],
)
def test_scenarios_that_contradict_the_file(on, keys, cause):
    with pytest.raises(ScenarioError, match=cause):
        predict({"model": "alexnet", "cluster": on(DGX1, V100) | keys})


def test_the_path_is_relative_to_the_scenario_and_survives_reloading_and_resizing(tmp_path):
    (tmp_path / "topo.txt").write_text(DGX1)
    cluster = f"{{gpu: {V100}, nodes: 2, interconnect: {{topology: topo.txt}}}}"
    (tmp_path / "s.yaml").write_text(f"model: vgg16\ncluster: {cluster}")
    first = predict(tmp_path / "s.yaml").to_dict()
    assert predict(first["scenario"]).to_dict() | {"assumed": None} == first | {"assumed": None}
    assert predict(first["scenario"], exact=True).step_s == pytest.approx(first["step_s"])
    assert node_of(resized(load_cluster(first["scenario"]["cluster"]), 2)).gpus == 2


@real_files("nvidia-smi-topo")
def test_real_matrices(path, expected):
    if expected.get("is_topo_m") == "no":
        with pytest.raises(ScenarioError, match="topo -p2p"):
            read_file(path)
        return
    facts = read_file(path).facts
    assert (facts["gpus"], facts["nics"]) == (int(expected["gpus"]), int(expected["nics"]))
    assert facts["pairs"] == {key[6:]: int(n) for key, n in expected.items() if key.startswith("pairs_")}
    assert (
        predict({"model": "alexnet", "cluster": {"gpu": A100, "interconnect.topology": path}}).gpus
        == facts["gpus"]
    )
