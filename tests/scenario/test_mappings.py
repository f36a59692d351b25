import pytest

from simdist import ScenarioError
from simdist.scenario.loading import baseline_run, load

JOB = {"model": "resnet50", "cluster": {"gpu": "t4", "nodes": 2, "network": {"kind": "roce"}}}


@pytest.mark.parametrize(
    "changes",
    [
        {"cluster.nodes": 4},
        {"Cluster.Nodes": None},
        {"model.name": "vgg16"},
        {"cluster.network": "efa"},
        {"cluster.network": None, "training.micro_batch": 8},
    ],
)
def test_a_later_dotted_key_overrides_a_block_as_set_does(changes):
    assert load(JOB | changes) == load(JOB, changes) != load(JOB)


def test_a_baseline_keeps_the_value_that_was_overridden():
    varied = load(JOB | {"baselines": [{"step_s": 1}]} | {"cluster.nodes": 4})
    assert (varied.cluster.nodes, baseline_run(varied, 0).cluster.nodes) == (4, 2)


def test_a_file_may_still_not_give_a_key_twice(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        "model: vgg16\ncluster: {gpu: t4, nodes: 2}\ncluster.nodes: 4\n"
    )
    with pytest.raises(ScenarioError, match="given twice"):
        load(path)
