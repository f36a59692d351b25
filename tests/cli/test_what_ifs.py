"""Options ask a what-if of a file, and write a scenario without one."""

import json

import pytest

RATE = "cluster.network.bandwidth"


@pytest.fixture
def printed(simdist, tmp_path):
    (tmp_path / "job.yaml").write_text("{model: gpt2, cluster: {gpu: h100-sxm, nodes: 2}}")
    return lambda arguments: json.loads(simdist(f"{arguments} --json").stdout)


@pytest.mark.parametrize(
    ("job", "expected"), [("job.yaml", ("infiniband", 8)), ("--model gpt2 --gpu h100-sxm", ("ethernet", 1))]
)
def test_a_rate_keeps_the_kind_and_the_nics_only_of_a_file(printed, job, expected):
    network = printed(f"predict {job} --set {RATE}=1Gb/s")["scenario"]["cluster"]["network"]
    assert (network["kind"], network["nics"]) == expected


def test_another_gpu_says_which_network_it_comes_with(printed):
    (warning,) = printed("predict job.yaml --gpu a100-80gb-sxm")["warnings"]
    assert all(words in warning for words in ("cluster.gpu", RATE, "400 Gb/s", "200 Gb/s"))


def test_faster_nics_do_not_slow_a_collective(printed):
    usual, faster = (printed(f"collective job.yaml {more}")[-1] for more in ("", f"--set {RATE}=800Gb/s"))
    assert faster["seconds"] <= usual["seconds"]
