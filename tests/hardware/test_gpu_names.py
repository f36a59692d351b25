import pytest

from simdist.cost.constants import read_table
from simdist.errors import ScenarioError
from simdist.hardware.gpus import find_gpu, gpu_names, identify_gpu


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
        ("AMD Instinct MI300X", "mi300x"),
    ],
)
def test_a_gpu_is_found_as_people_and_drivers_spell_it(written, name):
    assert find_gpu(written).name == name


def test_every_built_in_name_means_itself():
    assert [find_gpu(name.upper()).name for name in gpu_names()] == gpu_names()


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("V100", "choose v100-16gb-sxm or v100-16gb-pcie or v100-32gb-sxm or v100-32gb-pcie$"),
        ("A100 80GB", "choose a100-80gb-sxm or a100-80gb-pcie$"),
        ("A100 60GB", "unknown GPU.*a100-40gb-sxm"),
        ("H100 NVL", "unknown GPU"),
        ("H200 PCIe", "unknown GPU"),
        ("RTX 3090 Ti", "unknown GPU"),
        ("A10G", "unknown GPU"),
        ("NVIDIA", "unknown GPU"),
    ],
)
def test_a_name_that_is_not_one_built_in_gpu_is_never_guessed(written, message):
    with pytest.raises(ScenarioError, match=message):
        find_gpu(written)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (("NVIDIA A100-PG509-210", 85e9, 108), "a100-80gb-sxm"),
        (("AMD Instinct MI250X", 68.7e9, 110), "mi250x-gcd"),
        (("NVIDIA GeForce RTX 4090 Laptop GPU", 17e9, 76), None),
        (("Tesla T4", None, None), "t4"),
    ],
)
def test_a_devices_figures_settle_what_its_name_leaves_open(device, name):
    assert identify_gpu(*device) == name


def test_every_gpus_generation_has_constants():
    assert {find_gpu(name).generation for name in gpu_names()} <= set(read_table("kernels")["values"])
