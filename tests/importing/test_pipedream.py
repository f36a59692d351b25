import csv
from pathlib import Path

import pytest

import simdist
from tests.importing.reading import read_file, read_text

GRAPH = (Path(__file__).parent / "samples" / "pipedream-residual.txt").read_text()
INPUTS = Path(__file__).parents[3] / "shared" / "inputs"
RECURRENT = """\
node1 -- Input0 -- forward_compute_time=0, backward_compute_time=0, activation_size=0, parameter_size=0.0
node2 -- LSTM(8, 16) -- forward_compute_time=1.0, backward_compute_time=2.0, \
activation_size=[3200.0; 320.0; 320.0], parameter_size=6656.0
\tnode1 -- node2
"""


def column(result, name):
    return [float(row[name]) for row in csv.DictReader(result.profile.splitlines())]


def test_layers_come_in_forward_order_without_the_loader():
    result = read_text(GRAPH)
    assert column(result, "forward_s") == [0.001, 0.002, 0.00025, 0, 0.0005]
    assert result.facts["input_s"] == 0.02
    assert not result.settings


def test_a_cut_inside_a_block_pays_for_the_skip_connection_but_memory_does_not():
    assert column(read_text(GRAPH), "output_bytes") == [8192, 16384, 16384, 8192, 160]
    assert column(read_text(GRAPH), "saved_bytes") == [8192, 8192, 0, 0, 160]


def test_the_profile_predicts_the_graphs_compute(tmp_path):
    (tmp_path / "profile.csv").write_text(read_text(GRAPH).profile)
    scenario = {"model.profile": tmp_path / "profile.csv", "cluster": {"gpu": "t4", "gpus_per_node": 1}}
    assert simdist.predict(scenario).to_dict()["breakdown_s"]["compute"] == pytest.approx(0.01025)


def test_a_batch_that_the_sizes_show_wins_over_the_one_to_predict():
    assert read_text(GRAPH, {"training.micro_batch": 64}).facts["batch"] == 4


def test_a_recurrent_layer_has_a_list_of_outputs_whose_state_shows_the_batch():
    assert (column(read_text(RECURRENT), "output_bytes"), read_text(RECURRENT).facts["batch"]) == ([3840], 5)


def test_a_batch_in_doubt_must_be_given():
    per_token = GRAPH.replace("activation_size=160.", "activation_size=320.")
    assert read_text(per_token).profile is None
    assert "training.micro_batch" in read_text(per_token).warnings[0]
    assert set(column(read_text(per_token, {"training.micro_batch": 2}), "batch")) == {2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GRAPH[:300], "line 3"),
        (GRAPH.partition("\t")[0], "cut short"),
        (GRAPH + "\tnode6 -- node2\n", "cycle"),
        (GRAPH + "\tnode6 -- node7\n", "node7"),
        (GRAPH + RECURRENT, "one graph"),
        (GRAPH.replace("=2.000", "=-2.000"), "line 3"),
    ],
    ids=range(6),
)
def test_a_broken_graph_is_refused(text, cause):
    with pytest.raises(simdist.ScenarioError, match=cause):
        read_text(text)


def indexed_graphs():
    index = INPUTS / "index.csv"
    rows = csv.DictReader(index.read_text().splitlines()) if index.exists() else ()
    return {row["file"]: row["expected"] for row in rows if row["kind"] == "pipedream-graph"}


@pytest.mark.parametrize("name", indexed_graphs())
def test_real_graphs_give_their_facts(name):
    expected = {
        key: float(value) for key, value in (one.split("=") for one in indexed_graphs()[name].split(";"))
    }
    result = read_file(INPUTS / name)
    for key in ("nodes", "edges", "param_bytes"):
        assert result.facts[key] == expected[key]
    forward_ms = expected["fwd_ms_sum"] - expected["input_node_fwd_ms"]
    assert sum(column(result, "forward_s")) * 1e3 == pytest.approx(forward_ms)
    assert sum(column(result, "backward_s")) * 1e3 == pytest.approx(expected["bwd_ms_sum"])
