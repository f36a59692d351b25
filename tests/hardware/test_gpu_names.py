import re

import pytest

from simdist import ScenarioError, predict
from simdist.hardware.gpus import gpu_names, identify_gpu


def gpu_name(written):
    return predict(
        {"model.mlp": [8, 8], "cluster": {"gpu": written, "gpus_per_node": 1}}
    ).scenario.cluster.gpu


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("H100 SXM", "h100-sxm"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb-sxm"),
        ("a100_pcie_40GB", "a100-40gb-pcie"),
        ("Tesla V100-SXM2-16GB", "v100-16gb-sxm"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("RTX 2080 Ti", "rtx2080ti"),
        ("GTX 1080", "gtx1080"),
        ("A6000 48 GB", "rtx-a6000"),
        ("H200", "h200-sxm"),
        ("NVIDIA A10G", "a10g"),
        ("A10 24GB", "a10"),
        ("NVIDIA GeForce RTX 5090", "rtx5090"),
        ("NVIDIA GeForce RTX 4080", "rtx4080"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000-ada"),
        ("NVIDIA A800-SXM4-80GB", "a800-80gb-sxm"),
        ("A800", "a800-80gb-sxm"),
        ("A800 80G", "a800-80gb-sxm"),
        ("NVIDIA A800 80GB PCIe", "a800-80gb-pcie"),
        ("NVIDIA H800", "h800-sxm"),
        ("NVIDIA H800 PCIe", "h800-pcie"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("H20", "h20"),
        ("NVIDIA H20-3e", "h20-3e"),
        ("NVIDIA L20", "l20"),
        ("NVIDIA L40", "l40"),
        ("NVIDIA GH200 120GB", "gh200"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA GB300", "gb300"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA GeForce RTX 4090 D", "rtx4090d"),
        ("3090 Ti", "rtx3090ti"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000-max-q"),
        ("PRO 6000", "rtx-pro-6000"),
        ("AMD Instinct MI300X", "mi300x"),
        ("AMD Instinct MI300X VF", "mi300x"),
        ("AMD Instinct MI300X OAM", "mi300x"),
        ("AMD Instinct MI300A", "mi300a"),
        ("AMD Instinct MI325X", "mi325x"),
        ("AMD Instinct MI355X", "mi355x"),
    ],
)
def test_a_gpu_is_found_as_people_and_drivers_spell_it(written, name):
    assert gpu_name(written) == name


def test_every_built_in_name_means_itself():
    assert [gpu_name(name.upper()) for name in gpu_names()] == gpu_names()


@pytest.mark.parametrize(
    ("written", "offered"),
    [
        ("V100", "v100-16gb-sxm v100-16gb-pcie v100-32gb-sxm v100-32gb-pcie"),
        ("A100 80GB", "a100-80gb-sxm a100-80gb-pcie"),
        ("A100 60GB", "a100-40gb-sxm a100-40gb-pcie a100-80gb-sxm a100-80gb-pcie"),
        ("NVIDIA H20 NVL16", "h20"),
        ("GH200 144G HBM3e", "gh200"),
        ("H30", ""),
        ("MI308X", ""),
        *((written, None) for written in ("H200 PCIe", "RTX 3080 Ti", "Quadro RTX 6000", "NVIDIA")),
    ],
)
def test_a_name_that_is_not_one_built_in_gpu_is_never_guessed(written, offered):
    with pytest.raises(ScenarioError) as caught:
        gpu_name(written)
    (problem,) = caught.value.problems
    assert problem.key == "cluster.gpu"
    if offered is not None:
        assert set(re.findall(r"[\w-]+", problem.cause)) & set(gpu_names()) == set(offered.split())


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (("NVIDIA A100-PG509-210", 85e9, 108), "a100-80gb-sxm"),
        (("AMD Instinct MI250X", 68.7e9, 110), "mi250x-gcd"),
        (("NVIDIA GeForce RTX 4090 Laptop GPU", 17e9, 76), None),
        (("NVIDIA A10G", 23.7e9, 80), "a10g"),
        (("NVIDIA RTX 6000 Ada Generation", 51e9, 142), "rtx6000-ada"),
        (("NVIDIA A800 80GB PCIe", 85e9, 108), "a800-80gb-pcie"),
        (("NVIDIA H800", 85e9, 132), "h800-sxm"),
        (("NVIDIA H800 PCIe", 85e9, 114), "h800-pcie"),
        (("NVIDIA L40", 47.7e9, 142), "l40"),
        (("NVIDIA L40S", 47.7e9, 142), "l40s"),
        (("NVIDIA GB200", 197.9e9, 152), "gb200"),
        (("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 102e9, 188), "rtx-pro-6000-max-q"),
        (("AMD Instinct MI250X/MI250", 68.7e9, 104), "mi250-gcd"),
        (("Tesla T4", None, None), "t4"),
    ],
)
def test_a_devices_figures_settle_what_its_name_leaves_open(device, name):
    assert identify_gpu(*device) == name
