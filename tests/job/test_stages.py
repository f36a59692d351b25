"""Where a pipeline is cut."""

import itertools
import tracemalloc

import numpy as np
import pytest

from simdist.job.resolve import resolve
from simdist.job.stages import balance
from simdist.scenario.loading import load
from tests.schedules.rig import CLUSTER, write_profile


def chunk_costs(work_s, cut_s, cuts):
    edges = [0, *cut_s, 0]
    bounds = itertools.pairwise([0, *cuts, len(work_s)])
    return [sum(work_s[start:end]) + edges[start] + edges[end] for start, end in bounds]


def badness(costs):
    return max(costs), sum(cost**2 for cost in costs)


def test_balancing_finds_what_brute_force_finds():
    rng = np.random.default_rng(0)
    for _ in range(300):
        layers = int(rng.integers(2, 10))
        chunks = int(rng.integers(2, layers + 1))
        work_s = rng.choice([0.0, 1, 2, 3, 20], layers)
        cut_s = rng.choice([0.0, 0, 1, 9], layers - 1)
        everything = itertools.combinations(range(1, layers), chunks - 1)
        best = min(badness(chunk_costs(work_s, cut_s, cuts)) for cuts in everything)
        cuts = balance(work_s, cut_s, chunks)
        assert len(set(cuts) & set(range(1, layers))) == chunks - 1
        assert badness(chunk_costs(work_s, cut_s, cuts)) == best


def test_cutting_takes_little_memory_however_many_layers():
    tracemalloc.start()
    cuts = balance(np.ones(6000), np.zeros(5999), 3)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cuts == [2000, 4000]
    assert peak_bytes < 10e6  # a table of all the chunks would take 96 MB


def blocks_by_chunk(model, parallel):
    cluster = {"preset": "dgx-h100", "nodes": parallel["pipeline"]}
    job = resolve(load({"model": model, "cluster": cluster, "parallel": parallel | {"tensor": 8}})).job
    return [sum(layer.layer.name == "block" for layer in chunk) for chunk in job.chunks]


def test_blocks_that_divide_evenly_are_dealt_evenly():
    assert blocks_by_chunk("llama3-8b", {"pipeline": 4, "virtual_stages": 2}) == [4] * 8


def test_the_embedding_and_the_head_may_each_fill_a_virtual_stage():
    assert blocks_by_chunk("llama3-405b", {"pipeline": 16, "virtual_stages": 8}) == [0, *[1] * 126, 0]


def test_the_stage_with_the_head_gets_fewer_blocks():
    assert blocks_by_chunk({"name": "llama3-8b", "layers": 31}, {"pipeline": 4}) == [8, 8, 8, 7]


def test_measured_layers_are_cut_by_their_time(tmp_path):
    profile = write_profile(tmp_path / "layers.csv", [0.1] * 5, forward_s=[4, 1, 1, 1, 1])
    job = resolve(load({"model.profile": profile, "cluster": CLUSTER, "parallel.pipeline": 2})).job
    assert [len(chunk) for chunk in job.chunks] == [1, 4]


@pytest.mark.parametrize("stages", [2, 4, 8])
def test_no_layer_is_lost_or_moved(stages):
    def names(pipeline):
        job = resolve(load({"model": "resnet50", "cluster": "dgx-1-v100", "parallel.pipeline": pipeline})).job
        return [layer.layer.name for chunk in job.chunks for layer in chunk]

    assert names(stages) == names(1)
