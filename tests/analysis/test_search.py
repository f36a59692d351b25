import itertools
import json
from contextlib import suppress
from dataclasses import astuple

import pytest

import simdist
from simdist.analysis.baselines import BaselineFit
from simdist.analysis.search.ranking import Ranking, leaders, simulated
from simdist.analysis.search.space import Space
from simdist.scenario.loading import load


def gpu(memory_gib):
    return {"memory_gib": memory_gib, "mem_bw_gbs": 1500, "fp32_tflops": 19, "fp16_tflops": 300}


DECODER = {
    "model": {"layers": 4, "hidden": 2048, "heads": 2, "vocab": 4000},
    "cluster": {"gpu": gpu(3.2), "nodes": 2, "gpus_per_node": 2, "network": {"bandwidth": "25 Gb/s"}},
    "training": {"global_batch": 4, "seq_len": 1024},
}
EXPERTS = {
    "model": {"layers": 2, "hidden": 1024, "heads": 1, "experts": 4, "vocab": 4000},
    "cluster": {"gpu": gpu(2.2), "gpus_per_node": 4},
    "software": "megatron",
    "training": {"global_batch": 8, "seq_len": 1024},
}
SERVED = {
    "model": {"mlp": [1024, 2048, 1024]},
    "cluster": {"gpu": "t4", "nodes": 4, "gpus_per_node": 1, "network": {"bandwidth": "10 Gb/s"}},
    "software": "tensorflow1",
    "training": {"global_batch": 32},
}


def choices(scenario, changes=None, keep=()):
    return list(Space(load(scenario, changes or {}), keep).choices())


@pytest.fixture(scope="module")
def found():
    return simdist.search(DECODER, top=4, workers=1)


@pytest.mark.parametrize("scenario", [DECODER, EXPERTS, SERVED])
def test_the_results_are_those_of_simulating_everything(scenario):
    loaded = load(scenario)
    everything = {choice: simulated(loaded, BaselineFit(), choice) for choice in choices(scenario)}
    expected = list(leaders({c: one for c, one in everything.items() if one.prediction.fits}).values())
    for top in (1, 4):
        result = simdist.search(scenario, top=top, workers=1)
        assert [one.keys for one in result.layouts] == [one.keys for one in expected[:top]]
        considered, *fates = astuple(result.counts)
        assert considered == sum(fates) == len(everything)
        assert result.counts.simulated < considered


def test_no_layout_written_by_hand_is_faster():
    """Unlike the test above, this does not take the search's word for which layouts there are."""
    scenario, steps_s = DECODER | {"software": "megatron"}, []
    keys = (
        "parallel.tensor",
        "parallel.pipeline",
        "training.micro_batch",
        "parallel.sequence",
        "sync.sharding",
    )
    for values in itertools.product([1, 2], [1, 2, 4], [1, 2, 4], [False, True], ["none", "zero1"]):
        with suppress(simdist.ScenarioError):
            prediction = simdist.predict(load(scenario, dict(zip(keys, values, strict=True))))
            steps_s += [prediction.step_s] * prediction.fits
    assert len(steps_s) > 10
    assert simdist.search(scenario, top=1, workers=1).winner.prediction.step_s <= min(steps_s)


def test_every_layout_trains_on_the_same_batch_and_fits(found):
    assert len(found.layouts) == 4
    assert {one.prediction.scenario.training.global_batch for one in found.layouts} == {4}
    assert all(one.prediction.fits for one in found.layouts)
    assert found.counts.too_big > 0


def test_the_written_layout_changes_nothing_but_the_comparison(found):
    other = simdist.search(load(DECODER, {"parallel.pipeline": 2, "training.recompute": "full"}), top=4)
    assert [one.layout() for one in other.layouts] == [one.layout() for one in found.layouts]
    again = simdist.search(found.winner.scenario, top=1, keep=["parallel"])
    assert again.is_winner(again.written) and not again.is_too_close(again.written)
    assert other.written.layout()["pipeline"] == 2
    assert simdist.search(load(EXPERTS, {"parallel.pipeline": 3}), top=1).written is None


def test_a_batch_that_is_not_given_is_taken_as_it_resolves():
    result = simdist.search(SERVED | {"training": {"micro_batch": 3, "accumulation": 2}}, workers=1)
    assert (result.global_batch, result.global_batch_given) == (24, False)


def test_kept_keys_hold_even_where_the_framework_lacks_them():
    changes = {"software": "megatron", "parallel": {"pipeline": 2, "schedule": "zero-bubble-2p"}}
    assert {
        (c.pipeline, c.schedule) for c in choices(DECODER, changes, ["pipeline", "parallel.schedule"])
    } == {(2, "zero-bubble-2p")}
    with pytest.raises(simdist.ScenarioError, match=r"did you mean parallel\.tensor"):
        simdist.search(DECODER, keep=["parallel.tensr"])


def test_layouts_are_those_that_their_framework_can_run():
    def offered(software):
        return {
            (c.framework, c.schedule, c.sharding, c.sequence)
            for c in choices(DECODER, {"software": software})
        }

    free = offered(None)
    assert {("megatron", "interleaved", "zero1", True), ("pytorch", "gpipe", "zero3", False)} & free
    assert {one[1] for one in free if one[0] == "megatron"} <= {"1f1b", "interleaved"}
    assert {one[2] for one in offered("megatron")} == {"none", "zero1"}
    assert offered({"framework": "megatron", "year": 2021}) == {("megatron", "1f1b", "none", False)}
    assert {one[:3] for one in offered("mxnet")} == {("mxnet", "1f1b", "none")}


def test_what_changes_the_mathematics_is_left_as_written():
    cnn = {"model": "resnet50", "cluster": {"gpu": "t4", "nodes": 2}, "training": {"micro_batch": 16}}
    assert {c.micro_batch for c in choices(cnn)} == {16}
    assert {(c.kind, c.data) for c in choices(SERVED, {"sync": {"kind": "ps", "mode": "async"}})} == {
        ("ps", 4)
    }
    assert {c.sharding for c in choices(DECODER, {"sync.compression": "topk"})} == {"none"}


def test_a_small_model_is_tried_with_each_number_of_servers():
    assert {c.servers for c in choices(SERVED)} == {None, 1, 2, 4}
    result = simdist.search(SERVED | {"sync": {"kind": "ps", "transport": "zmq"}}, top=1, workers=1)
    syncs = {one.layout()["kind"]: one.prediction.scenario.sync for one in (result.winner, result.rival)}
    assert (syncs["ps"].transport, syncs["ps"].servers, syncs["allreduce"].transport) == ("zmq", 4, "nccl")


def test_the_winner_loads_again_with_its_baselines_unchanged(tmp_path):
    timed = DECODER | {"software": "megatron", "baselines": [{"step_s": 2.0}], "parallel": {"pipeline": 2}}
    result = simdist.search(timed, top=1, workers=1)
    (path := tmp_path / "winner.yaml").write_text(result.winner.to_yaml(), encoding="utf-8")
    assert simdist.predict(path).to_dict() == result.winner.prediction.to_dict()
    assert result.written.prediction.step_s == pytest.approx(2.0, rel=0.15)
    assert result.winner.prediction.factors.keys() == result.written.prediction.factors.keys() != set()


def test_a_step_to_beat_prunes_and_the_floor_holds(found):
    best_s, ranking = found.winner.prediction.step_s, Ranking(Space(load(DECODER)), BaselineFit())
    assert 0 < ranking.least_s <= best_s
    assert ranking.best(beat_s=0.99 * best_s) == []
    assert [one.keys for one in ranking.best(3, beat_s=best_s)] == [found.winner.keys]


def test_a_winner_that_barely_fits_comes_with_the_fastest_that_has_room():
    job = load(EXPERTS, {"model.hidden": 2048, "cluster.gpu": gpu(40)})
    needed = simdist.search(job, top=1, workers=1).winner.prediction.memory_needed_bytes
    scenario = load(job, {"cluster.gpu": gpu(needed / 2**30 + 0.01)})
    everything = (simulated(scenario, BaselineFit(), choice) for choice in choices(scenario))
    result = simdist.search(scenario, top=1, workers=1)
    assert result.winner.has_little_spare
    assert result.roomy.prediction.step_s == min(
        one.prediction.step_s for one in everything if not one.has_little_spare
    )


def test_when_nothing_fits_the_nearest_miss_is_the_least_of_all():
    scenario = load(EXPERTS, {"cluster.gpu": gpu(1.3)})
    least = min(
        simulated(scenario, BaselineFit(), c).prediction.memory_needed_bytes for c in choices(scenario)
    )
    result = simdist.search(scenario, workers=1)
    assert result.layouts == ()
    with pytest.raises(simdist.ScenarioError, match=f"needs {least / 2**30:.3g} GiB of a GPU's 1.3 GiB"):
        _ = result.winner


def test_when_nothing_divides_that_is_the_reason():
    reason = simdist.search(load(SERVED, {"training.global_batch": 7}), workers=1).reason
    assert "tensorflow1 can run divides this model and a global batch of 7 among 4 GPUs" in reason


def test_the_frame_and_json_agree(found):
    frame, data = found.to_frame(), json.loads(json.dumps(found.to_dict()))
    assert list(frame.index) == ["1", "2", "3", "4", "written"]
    assert list(frame["step_s"][:4]) == [one["prediction"]["step_s"] for one in data["layouts"]]
    assert [one["too_close_to_call"] for one in data["layouts"]] == [False, *(frame["behind"][1:4] < 0.1)]


def test_workers_change_nothing(found):
    assert simdist.search(DECODER, top=4, workers=2).to_dict() == found.to_dict()


def test_dask_changes_nothing(found, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        assert (
            simdist.search(DECODER, top=4, scheduler=cluster.scheduler_address).to_dict() == found.to_dict()
        )
