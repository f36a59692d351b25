import json
import re
import tomllib
from pathlib import Path

import pytest

from simdist import collective_time


def test_the_version_is_the_package_s(simdist):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert simdist("--version").stdout == f"simdist {project['version']}\n"


def test_lists_everything_or_one_kind(simdist):
    everything, models = simdist("list").stdout, simdist("list models").stdout
    examples = [path.stem for path in (Path(__file__).parents[2] / "scenarios").glob("*.yaml")]
    assert examples and all(name in everything for name in ["vgg16", "h100-sxm", "dgx-h100", *examples])
    assert re.search(r"vgg16 +224 × 224 images +138M", models)
    assert "h100" not in models
    assert "gpus?" in simdist("list gpu", status=2).stderr


def test_a_collective_counts_bandwidth_as_nccl_tests_does(simdist):
    [row] = json.loads(simdist("collective --preset dgx-h100 --gpus 16 --sizes 1GB --json").stdout)
    assert row["seconds"] == collective_time({"preset": "dgx-h100", "nodes": 2}, "all_reduce", 1e9)
    assert row["bus_bytes_per_s"] == pytest.approx(1e9 / row["seconds"] * 2 * 15 / 16)


def test_a_collective_reads_a_file_with_only_a_cluster(simdist):
    Path("cluster.yaml").write_text("cluster: {gpu: t4, gpus_per_node: 4}")
    output = simdist("collective cluster.yaml --op all_gather").stdout
    assert "all_gather" in output and "4 GPUs" in output
    assert "4 GiB" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--preset"),
        ("--gpu t4 --sizes 1000", "--sizes: 1000 has no unit"),
        ("--gpu t4 --gpus 2,4", "one number"),
        ("--gpu t4 --op all_reduse", "--op: 'all_reduse'"),
        ("--gpu t4 --transport ncl", "nccl"),
        ("--preset dgx-h10", "--preset: unknown preset"),
    ],
)
def test_a_bad_collective_exits_with_2(simdist, arguments, message):
    assert message in simdist(f"collective {arguments}", status=2).stderr
