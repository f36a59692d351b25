import itertools
import json
import random
from contextlib import suppress
from dataclasses import astuple
from functools import cache
from types import SimpleNamespace

import pytest

import simdist
from simdist import override
from simdist.prediction.baselines.fit import BaselineFit
from simdist.studies.search.branch_and_bound import lead_among, simulated
from simdist.studies.search.space import Space


def gpu(memory_gib):
    return {"memory_gib": memory_gib, "mem_bw_gbs": 1500, "fp32_tflops": 19, "fp16_tflops": 300}


DECODER = {
    "model": {"layers": 4, "hidden": 2048, "heads": 2, "vocab": 4000},
    "cluster": {"gpu": gpu(3.2), "nodes": 2, "gpus_per_node": 2, "network": {"bandwidth": "25 Gb/s"}},
    "training": {"global_batch": 2, "seq_len": 1024},
}
EXPERTS = {
    "model": {"layers": 2, "hidden": 1024, "heads": 1, "experts": 2, "vocab": 4000},
    "cluster": {"gpu": gpu(2.2), "gpus_per_node": 4},
    "software": "megatron",
    "training": {"global_batch": 4, "seq_len": 1024},
}
SERVED = {
    "model": {"mlp": [1024, 2048, 1024]},
    "cluster": {"gpu": "t4", "nodes": 4, "gpus_per_node": 1, "network": {"bandwidth": "10 Gb/s"}},
    "software": "tensorflow1",
    "training": {"global_batch": 8},
}
# Its passes are so long that sharding gains next to nothing.
CNN = {"model": "resnet50", "cluster": {"preset": "dgx-h100"}}
LONG = {
    "model": {"layers": 1, "hidden": 1024, "heads": 1, "vocab": 4000},
    "cluster": {"gpu": "a100-80gb-sxm", "gpus_per_node": 2},
    "software": {"framework": "megatron", "year": 2023},
    "training": {"global_batch": 2, "seq_len": 8192},
}
SCENARIOS = {"decoder": DECODER, "experts": EXPERTS, "served": SERVED}


def choices(scenario, changes=None, keep=()):
    return list(Space(override(scenario, changes or {}), keep).choices())


@pytest.fixture(scope="module")
def found():
    return simdist.search(DECODER, top=4, workers=1)


def fitting(scenario):
    everything = {
        choice: simulated(override(scenario, {}), BaselineFit(), choice) for choice in choices(scenario)
    }
    return {choice: one for choice, one in everything.items() if one.prediction.fits}


@cache
def all_that_fit(name):
    return fitting(SCENARIOS[name])


def in_order(left):
    """The rule, with no pruning."""
    while left:
        fastest_s = min(one.step_s for one in left.values())
        *_, leader = min(
            (one.has_little_spare, c.complexity, float(f"{one.step_s:.8e}"), -one.spare_bytes, str(c), c)
            for c, one in left.items()
            if one.step_s <= 1.02 * fastest_s
        )
        yield left[leader].changes
        left = {choice: one for choice, one in left.items() if choice.family != leader.family}


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_results_are_those_of_simulating_everything(name, found):
    result = found if name == "decoder" else simdist.search(SCENARIOS[name], top=4, workers=1)
    assert [one.changes for one in result.layouts] == list(in_order(all_that_fit(name)))[:4]
    considered, *fates = astuple(result.counts)
    assert considered == sum(fates) == len(choices(SCENARIOS[name]))
    assert result.counts.outdone and not result.counts.untried and not result.warnings


@pytest.mark.parametrize("seed", range(60))
def test_no_layout_is_passed_over_that_would_change_the_lead(seed):
    """Made-up steps lie closer together than simulated ones, so that most of them tie."""
    rng, everything = random.Random(seed), {}
    for choice in rng.sample(list(all_that_fit("decoder")), 12):
        step_s, needed = rng.choice([1.0, rng.uniform(1, 1.05)]), rng.uniform(70, 100)
        everything[choice] = SimpleNamespace(
            changes=choice, step_s=step_s, spare_bytes=100 - needed, has_little_spare=needed > 90
        )
    seen, left = {}, dict(everything)
    while yields := [
        choice
        for choice, one in left.items()
        if lead_among(seen, 100).may_yield_to(choice, one.step_s * (1 - 1e-8), 100 - one.spare_bytes)
    ]:
        seen[yields[0]] = left.pop(yields[0])
    assert lead_among(seen, 100).choice == next(in_order(everything))


def test_the_simplest_wins_a_tie_and_you_are_told_to_keep_yours():
    job = CNN | {"software": "other"}
    result = simdist.search(job, top=2, workers=1)
    sharded = simdist.predict(job | {"sync.sharding": "zero2"})
    assert sharded.step_s < result.winner.step_s < 1.02 * sharded.step_s
    assert (result.winner.layout()["sharding"], result.winner.layout()["recompute"]) == ("none", "none")
    assert "Your own layout is the winner" in str(result)
    assert "Keep your own layout" in str(simdist.search(job | {"sync.sharding": "zero2"}, top=1, workers=1))


def test_a_search_that_runs_out_of_simulations_says_so():
    short, whole = (simdist.search(SERVED, top=1, simulations=most, workers=1) for most in (1, 40))
    assert short.counts.simulated <= 2 < whole.counts.simulated  # one each for the winner and its rival
    assert short.counts.untried and "not proved best" in str(short)
    assert sum(astuple(short.counts)[1:]) == short.counts.considered


def test_a_winner_with_context_parallelism_comes_with_the_best_without():
    scenario = override(LONG, {"training.global_batch": 1, "model.layers": 2, "software.year": 2025})
    result = simdist.search(scenario, top=1, workers=1)
    plain = {choice: one for choice, one in fitting(scenario).items() if choice.context == 1}
    assert result.winner.layout()["context"] == 2
    assert result.alternatives.without_context.changes == next(in_order(plain))
    assert "context parallelism" in str(result) and "no cp" in str(result)


def test_a_winner_in_another_framework_than_the_baselines_says_so():
    job = {key: value for key, value in LONG.items() if key != "software"}
    job["cluster"] = job["cluster"] | {"interconnect": {"kind": "pcie3"}}
    job |= {
        "model": {"layers": 2, "hidden": 4096, "vocab": 4000},
        "training": {"micro_batch": 1, "seq_len": 128},
    }
    timed = job | {"baselines": [{"step_s": 1.2 * simdist.predict(job).step_s}]}
    result = simdist.search(override(timed, {"software.framework": "megatron"}), top=1, workers=1)
    assert "pytorch" in result.warnings[0] and "megatron" in result.warnings[0]
    assert "framework: megatron" in result.winner.to_yaml()
    assert result.alternatives.unported.layout()["framework"] == "pytorch"


def test_a_search_with_a_run_gives_its_time_and_cost():
    result = simdist.search(SERVED | {"run.samples": "10B", "price.gpu_hour": 1}, top=1, workers=1)
    assert f"{result.winner.prediction.run.rented.expected:,.0f} (" in str(result)


def test_no_layout_written_by_hand_is_faster_by_more_than_a_tie():
    """Unlike the test above, this does not take the search's word for which layouts there are."""
    scenario, steps_s = DECODER | {"software": "megatron"}, []
    keys = (
        "parallel.tensor",
        "parallel.pipeline",
        "training.micro_batch",
        "parallel.sequence",
        "sync.sharding",
    )
    for values in itertools.product([1, 2], [1, 2, 4], [1, 2], [False, True], ["none", "zero1"]):
        with suppress(simdist.ScenarioError):
            prediction = simdist.predict(override(scenario, dict(zip(keys, values, strict=True))))
            steps_s += [prediction.step_s] * prediction.fits
    assert len(steps_s) > 5
    assert simdist.search(scenario, top=1, workers=1).winner.step_s <= 1.02 * min(steps_s)


def test_every_layout_trains_on_the_same_batch_and_fits(found):
    assert len(found.layouts) == 4
    assert {one.prediction.scenario.training.global_batch for one in found.layouts} == {2}
    assert all(one.prediction.fits for one in found.layouts)
    assert found.counts.too_big > 0


def test_the_written_layout_changes_nothing_but_the_comparison(found):
    other = simdist.search(override(DECODER, {"parallel.pipeline": 2, "training.recompute": "full"}), top=1)
    assert [one.layout() for one in other.layouts] == [found.winner.layout()]
    again = simdist.search(found.winner.scenario, top=1, keep=["parallel"])
    assert again.is_winner(again.written) and not again.is_too_close(again.written)
    assert other.written.layout()["pipeline"] == 2
    assert simdist.search(override(SERVED, {"parallel.pipeline": 3}), top=1).written is None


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
            for c in choices(DECODER, {"software": software, "training.global_batch": 4})
        }

    free = offered(None)
    assert {("megatron", "interleaved", "none", True), ("pytorch", "gpipe", "zero3", False)} <= free
    assert {one[1] for one in free if one[0] == "megatron"} <= {"1f1b", "interleaved"}
    assert {one[2] for one in offered("megatron")} == {"none", "zero1"}
    assert offered({"framework": "megatron", "year": 2021}) == {("megatron", "1f1b", "none", False)}
    assert {one[2] for one in offered("pytorch")} == {"none", "zero1", "zero2", "zero3"}
    kept = choices(DECODER, {"software": "megatron", "sync.sharding": "zero2"}, ["sharding"])
    assert {c.sharding for c in kept} == {"zero2"}
    assert {one[:3] for one in offered("mxnet")} == {("mxnet", "1f1b", "none")}


def test_what_changes_the_mathematics_is_left_as_written():
    cnn = {"model": "resnet50", "cluster": {"gpu": "t4", "nodes": 2}, "training": {"micro_batch": 16}}
    assert {c.micro_batch for c in choices(cnn)} == {16}
    free = simdist.search(CNN | {"training.global_batch": 16}, top=1, keep=["sync"], workers=1)
    assert "micro-batch" in free.warnings[0]
    assert {(c.kind, c.data) for c in choices(SERVED, {"sync": {"kind": "ps", "mode": "async"}})} == {
        ("ps", 4)
    }
    assert {c.sharding for c in choices(DECODER, {"sync.compression": "topk"})} == {"none"}


def test_a_small_model_is_tried_with_each_number_of_servers():
    assert {c.servers for c in choices(SERVED)} == {None, 1, 2, 4}
    result = simdist.search(SERVED | {"sync": {"kind": "ps", "transport": "zmq"}}, top=1, workers=1)
    syncs = {one.layout()["sync"]: one.prediction.scenario.sync for one in (result.winner, result.rival)}
    assert (syncs["ps"].transport, syncs["ps"].servers, syncs["allreduce"].transport) == ("zmq", 4, "nccl")


def test_the_winner_loads_again_with_its_baselines_unchanged(tmp_path):
    timed = LONG | {"baselines": [{"step_s": 0.02}], "training.recompute": "full"}
    result = simdist.search(timed, top=1, workers=1)
    (path := tmp_path / "winner.yaml").write_text(result.winner.to_yaml(), encoding="utf-8")
    assert simdist.predict(path).to_dict() == result.winner.prediction.to_dict()
    assert result.written.prediction.step_s == pytest.approx(0.02, rel=0.15)
    assert result.winner.prediction.factors.keys() == result.written.prediction.factors.keys() != set()


def test_a_winner_that_barely_fits_comes_with_the_fastest_that_has_room():
    job = {"model": "resnet50", "cluster": {"gpu": gpu(40)}, "training": {"micro_batch": 256}}
    needed = simdist.search(job, top=1, workers=1).winner.prediction.memory_needed_bytes
    scenario = override(job, {"cluster.gpu": gpu(needed / 2**30 / 0.95)})
    result = simdist.search(scenario, top=1, workers=1)
    roomy = {choice: one for choice, one in fitting(scenario).items() if not one.has_little_spare}
    assert result.winner.has_little_spare
    assert result.alternatives.roomy.changes == next(in_order(roomy))


def test_when_nothing_fits_the_nearest_miss_is_the_least_of_all():
    scenario = override(EXPERTS, {"cluster.gpu": gpu(1.3)})
    least = min(
        simulated(scenario, BaselineFit(), c).prediction.memory_needed_bytes for c in choices(scenario)
    )
    result = simdist.search(scenario, workers=1)
    assert result.layouts == ()
    with pytest.raises(simdist.ScenarioError, match=f"needs {least / 2**30:.3g} GiB of a GPU's 1.3 GiB"):
        _ = result.winner


def test_when_nothing_divides_that_is_the_reason():
    reason = simdist.search(override(SERVED, {"training.global_batch": 7}), workers=1).reason
    assert "tensorflow1" in reason and " 7 " in reason


def test_the_frame_and_json_agree(found):
    frame, data = found.to_frame(), json.loads(json.dumps(found.to_dict()))
    assert list(frame.index[:4]) == ["1", "2", "3", "4"]
    assert list(frame["step_s"][:4]) == [one["prediction"]["step_s"] for one in data["layouts"]]
    assert [one["too_close"] for one in data["layouts"]] == [False, *(frame["behind"][1:4] < 0.1)]


@cache
def served_here():
    return simdist.search(SERVED, workers=1).to_dict()


def test_workers_change_nothing():
    assert simdist.search(SERVED, workers=2).to_dict() == served_here()


def test_dask_changes_nothing(dask_address):
    assert simdist.search(SERVED, scheduler=dask_address).to_dict() == served_here()
