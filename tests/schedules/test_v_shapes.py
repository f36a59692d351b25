"""Schedules that run down the stages and up again, through whole predictions and searches."""

import pytest

import simdist
from simdist import ScenarioError, predict
from simdist.job.memory import MemoryTimeline
from simdist.job.resolve import resolve
from simdist.scenario.loading import load
from simdist.studies.search.space import Space

BOTH = pytest.mark.parametrize("schedule", ["zero-bubble-v", "dualpipe-v"])
HIDDEN, VOCAB = 1024, 32000
GPT = {
    "model": {"layers": 8, "hidden": HIDDEN, "heads": 16, "vocab": VOCAB, "tied": True},
    "cluster": {"gpu": "a100-80gb-sxm", "gpus_per_node": 4},
    "software": "pytorch",
    "training": {"micro_batch": 1, "accumulation": 8, "seq_len": 1024},
    "parallel": {"pipeline": 4},
}


def scenario(schedule, changes=None):
    return simdist.override(GPT, {"parallel.schedule": schedule} | (changes or {}))


def job_of(schedule, changes=None):
    return resolve(load(scenario(schedule, changes))).job


@BOTH
def test_a_tied_embedding_is_held_once_and_never_swapped(schedule):
    timelines = (MemoryTimeline(job_of(schedule, {"model.tied": one})) for one in (True, False))
    tied_bytes, untied_bytes = (one.stretches(0)[0].footprint.net["weights"] for one in timelines)
    assert untied_bytes - tied_bytes == pytest.approx(4 * VOCAB * HIDDEN)
    in_a_v, in_a_line = (predict(scenario(one)).breakdown_s["gradient_sync"] for one in (schedule, "1f1b"))
    assert in_a_v == 0 < in_a_line


@BOTH
@pytest.mark.parametrize("changes", [{}, {"software": "megatron"}, {"model.tied": False}])
def test_the_passes_leave_one_gradient_for_each_parameter_and_no_logits(schedule, changes):
    def left(job):
        timeline = MemoryTimeline(job)
        stretches = [one for stage in range(job.layout.pipeline) for one in timeline.stretches(stage)[:-1]]
        return [sum(one.footprint.net.get(part, 0) for one in stretches) for part in ("gradients", "logits")]

    unpiped = job_of(None, changes | {"parallel.pipeline": 1, "cluster.gpus_per_node": 1})
    assert left(job_of(schedule, changes)) == pytest.approx(left(unpiped), abs=1)


@BOTH
@pytest.mark.parametrize("virtual", [1, 3])
def test_a_v_has_two_chunks_on_each_stage(schedule, virtual):
    assert job_of(schedule).layout.chunks_of(1) == (1, 6)
    with pytest.raises(ScenarioError) as refusal:
        job_of(schedule, {"parallel.virtual_stages": virtual})
    assert refusal.value.problems[0].key == "parallel.virtual_stages"


@pytest.mark.parametrize("key", ["training.accumulation", "training.global_batch"])
def test_only_dualpipe_needs_a_micro_batch_for_each_chunk(key):
    too_few = {"training.accumulation": None} | {key: 7}
    assert predict(scenario("zero-bubble-v", too_few)).step_s > 0
    with pytest.raises(ScenarioError, match=r"\b8\b") as refusal:
        predict(scenario("dualpipe-v", too_few))
    assert refusal.value.problems[0].key == key


def test_the_search_offers_a_v_only_where_it_runs():
    def offered(software):
        choices = Space(load(scenario(None, {"software": software}))).choices()
        return [one for one in choices if one.schedule.endswith("-v")]

    choices = offered("pytorch")
    assert {(one.schedule, one.virtual_stages) for one in choices} == {
        ("zero-bubble-v", 2),
        ("dualpipe-v", 2),
    }
    short = {one.schedule for one in choices if one.micro_batches < 2 * one.pipeline}
    assert short == {"zero-bubble-v"}
    assert not offered("megatron")
    assert not offered({"framework": "pytorch", "year": 2024})
    assert not offered({"framework": "pytorch", "compiled": True})
