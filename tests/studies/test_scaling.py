import numpy as np
import pytest

import simdist

PROFILE = "forward_s,backward_s,param_bytes,output_bytes,batch\n" + "0.1,0.2,4,4,32\n" * 4
COMPARE = {
    "strategy": {"ring": {}, "pipeline": {"parallel.pipeline": 2}},
    "nodes": {"thin": {"cluster.gpus_per_node": 1}, "fat": {"cluster.gpus_per_node": 8}},
}


@pytest.fixture
def scenario(tmp_path):
    """1.2 s of compute for 32 samples, and next to nothing to send."""
    (tmp_path / "layers.csv").write_text(PROFILE)
    return {
        "model.profile": tmp_path / "layers.csv",
        "cluster.gpu": "v100-16gb-sxm",
        "training.micro_batch": 32,
    }


def test_a_job_with_nothing_to_send_scales_ideally(scenario):
    curve = simdist.scaling_curve(scenario | {"cluster.jitter": 0}, np.array([16, 1, 4, 4]))
    assert list(curve.gpus) == [1, 4, 16]
    assert list(curve.samples_per_s) == pytest.approx([32 / 1.2 * n for n in (1, 4, 16)], rel=0.06)
    assert list(curve.efficiency) == pytest.approx([1, 1, 1], rel=0.06)
    assert "at 16 GPUs" in curve.attrs["verdict"]


def test_one_shared_loader_caps_the_curve(scenario):
    curve = simdist.scaling_curve(scenario | {"input": {"samples_per_s": 120, "shared": True}}, [1, 4, 8, 16])
    assert list(curve.samples_per_s[2:]) == pytest.approx([120, 120], rel=0.02)
    assert "after 4 GPUs" in curve.attrs["verdict"]
    assert "the input pipeline" in curve.attrs["verdict"]


def test_speedup_is_against_the_smallest_size_that_works(scenario):
    curve = simdist.scaling_curve(scenario | {"parallel.pipeline": 2}, [1, 2, 3, 4]).set_index("gpus")
    assert list(curve.skipped.dropna().index) == [1, 3]
    assert (curve.speedup[2], curve.efficiency[2]) == (1, 1)
    assert curve.speedup[4] == pytest.approx(2, rel=0.06)
    assert curve.efficiency[4] == curve.speedup[4] / 2


def test_a_comparison_is_every_combination_predicted_as_if_written_out(scenario):
    table = simdist.scaling_curve(scenario | {"compare": COMPARE}, [2], compare=True)
    assert list(zip(table["compare.strategy"], table["compare.nodes"], strict=True)) == [
        ("ring", "thin"),
        ("ring", "fat"),
        ("pipeline", "thin"),
        ("pipeline", "fat"),
    ]
    written_out = scenario | {"parallel.pipeline": 2, "cluster.gpus_per_node": 1, "cluster.nodes": 2}
    assert table.step_s[2] == simdist.predict(written_out).step_s


@pytest.mark.parametrize("gpus", [[], [0], [1.5], [True], "1,2", 2.5])
def test_sizes_must_be_whole_numbers(scenario, gpus):
    with pytest.raises(simdist.ScenarioError, match="whole numbers"):
        simdist.scaling_curve(scenario, gpus)


def test_comparing_needs_a_compare_block(scenario):
    with pytest.raises(simdist.ScenarioError, match="compare: missing"):
        simdist.scaling_curve(scenario, [1], compare=True)


def test_a_curve_that_never_leaves_one_node_says_so():
    two_machines = {"model": "alexnet", "cluster": {"gpu": "k80", "nodes": 2}}
    assert "cluster.gpus_per_node" in simdist.scaling_curve(two_machines, [1, 2])["warnings"].iloc[1]
    assert "network" not in simdist.scaling_curve(two_machines, [1, 16])["warnings"].iloc[0]
