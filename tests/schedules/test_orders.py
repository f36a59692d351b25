from dataclasses import replace
from types import SimpleNamespace

import pytest

from simdist import SimulationError, predict
from simdist.job.memory import MemoryTimeline
from simdist.job.pipeline_schedules import (
    SCHEDULES,
    Action,
    PipelineSchedule,
    StagePosition,
    most_in_flight,
    v_shaped,
)
from simdist.job.resolve import resolve
from simdist.scenario.loading import load
from tests.schedules.rig import near, on_the_rig, write_profile

KINDS = {"F": "forward", "B": "backward", "I": "backward", "W": "weights"}
SHAPES = [(stages, batches) for stages in (2, 3, 4, 8) for batches in (1, 2, 3, 5, 8, 12, 17)]


def order(schedule, stage, stages, batches, virtual=1):
    return SCHEDULES[schedule].order(StagePosition(stage, stages, virtual, batches))


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_every_schedule_is_valid_and_a_shortened_step_holds_as_much(schedule):
    for stages, batches in SHAPES:
        schedule.validate(stages, schedule.virtual_stages, batches)
        for at in (StagePosition(stage, stages, schedule.virtual_stages, batches) for stage in range(stages)):
            assert most_in_flight(schedule, schedule.shortened(at)) == most_in_flight(schedule, at)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("stages", "batches"), [(2, 13), (4, 20)])
def test_a_shortened_step_has_the_peak_of_the_whole_one(monkeypatch, schedule, stages, batches):
    scenario = {
        "model": {"layers": 8, "hidden": 1024, "vocab": 32000},
        "cluster": {"gpu": "a100-80gb-sxm", "gpus_per_node": 4},
        "software": "pytorch",
        "training": {"micro_batch": 1, "accumulation": batches, "seq_len": 1024},
        "parallel": {"pipeline": stages, "schedule": schedule},
    }
    job = resolve(load(scenario)).job

    def peaks():
        return [MemoryTimeline(job).step(stage).peak_bytes for stage in range(stages)]

    shortened = peaks()
    monkeypatch.setattr(PipelineSchedule, "shortened", lambda _, at: at)
    assert shortened == pytest.approx(peaks())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda actions: actions[:-1],
        lambda actions: actions + actions[-1:],
        lambda actions: [action._replace(chunk=0) for action in actions],
        lambda actions: actions[::-1],
    ],
    ids=["a pass is missing", "one runs twice", "on another stage", "before its input"],
)
def test_the_validator_refuses_a_faulty_order(spoil):
    sound = SCHEDULES["1f1b"]
    with pytest.raises(SimulationError):
        replace(sound, order=lambda at: spoil(sound.order(at))).validate(4, 1, 8)


def test_the_validator_refuses_stages_out_of_the_models_order():
    sound = SCHEDULES["1f1b"]
    mirrored = PipelineSchedule(
        "mirrored", lambda at: sound.order(at._replace(stage=at.stages_after)), lambda chunk, n: n - 1 - chunk
    )
    with pytest.raises(SimulationError):
        mirrored.validate(4, 1, 8)


def test_the_validator_refuses_a_call_that_holds_back_what_it_waits_for():
    sound = SCHEDULES["1f1b"]
    with pytest.raises(SimulationError):
        replace(sound, calls=lambda at: [sound.order(at)]).validate(4, 1, 8)


def test_an_order_is_checked_at_the_size_that_is_predicted(monkeypatch):
    def whole_rounds_only(at):
        return SCHEDULES["1f1b"].order(at._replace(micro_batches=at.micro_batches // at.stages * at.stages))

    monkeypatch.setitem(SCHEDULES, "gpipe", PipelineSchedule("gpipe", whole_rounds_only))
    job = {"model": "gpt2-xl", "cluster": {"gpu": "t4", "gpus_per_node": 4}}
    job |= {"parallel": {"pipeline": 4, "schedule": "gpipe"}}
    assert predict(job | {"training.accumulation": 12}).step_s > 0
    with pytest.raises(SimulationError):
        predict(job | {"training.accumulation": 11})


@pytest.mark.usefixtures("ideal_software")
def test_a_schedule_places_its_chunks_as_it_likes(monkeypatch, tmp_path):
    """Down the stages and up again, one micro-batch at a time, so that nothing overlaps."""

    def one_at_a_time(at):
        down, up = at.stage, 2 * at.stages - 1 - at.stage
        passes = ("forward", down), ("forward", up), ("backward", up), ("backward", down)
        return [Action(*one, batch) for batch in range(at.micro_batches) for one in passes]

    monkeypatch.setitem(
        SCHEDULES, "gpipe", PipelineSchedule("gpipe", one_at_a_time, v_shaped, virtual_stages=2)
    )
    changes = {"parallel": {"pipeline": 4, "schedule": "gpipe"}, "training.accumulation": 3}
    for output_bytes, send_s in ((10, 0.0), (1e9, 1.0)):
        profile = write_profile(
            tmp_path / f"{send_s}.csv", gigabytes=(0.0001,) * 8, output_bytes=output_bytes
        )
        # Six sends each way: the turn at the last stage needs none.
        assert on_the_rig({"profile": profile}, changes).step_s == near(3 * (3.0 + 12 * send_s), rel=0.01)


@pytest.mark.parametrize(
    ("schedule", "held"),
    [("gpipe", [12] * 4), ("1f1b", [4, 3, 2, 1]), ("zero-bubble-1p", [4] * 4), ("zero-bubble-2p", [7] * 4)],
)
def test_each_stage_holds_the_activations_that_the_papers_give(schedule, held):
    assert [most_in_flight(SCHEDULES[schedule], StagePosition(stage, 4, 1, 12)) for stage in range(4)] == held


@pytest.fixture(scope="module")
def pytorch():
    return pytest.importorskip("torch.distributed.pipelining.schedules")


def passes(actions):
    """PyTorch's actions as ours, without idle slots and other kinds."""
    named = ((action.computation_type.value, action) for action in actions if action)
    return [(KINDS[kind], one.stage_index, one.microbatch_index) for kind, one in named if kind in KINDS]


@pytest.mark.parametrize(("schedule", "name"), [("gpipe", "ScheduleGPipe"), ("1f1b", "Schedule1F1B")])
def test_plain_orders_are_pytorchs(pytorch, schedule, name):
    for stages, batches in (shape for shape in SHAPES if shape[1] >= shape[0]):
        sizes = SimpleNamespace(_num_stages=stages, _n_microbatches=batches)
        theirs = getattr(pytorch, name)._get_pipeline_order(sizes)
        # PyTorch 2.13's list numbers the last 1F1B stage's micro-batches wrongly.
        for stage in range(stages - (schedule == "1f1b")):
            assert order(schedule, stage, stages, batches) == passes(theirs[stage])


@pytest.mark.parametrize("virtual", [2, 3])
def test_the_interleaved_order_is_pytorchs(pytorch, virtual):
    for stages, batches in (shape for shape in SHAPES if shape[1] % max(shape[1] // shape[0], 1) == 0):
        sizes = {"num_stages": stages * virtual, "group_size": stages, "group_rank": 0, "submod": None}
        chunks = [SimpleNamespace(stage_index=turn * stages, **sizes) for turn in range(virtual)]
        theirs = pytorch.ScheduleInterleaved1F1B(chunks, batches).pipeline_order
        for stage in range(stages):
            assert order("interleaved", stage, stages, batches, virtual) == passes(theirs[stage])


def calls(actions):
    """PyTorch's actions as our calls. A whole backward pass is two of our passes, and a pair is one call."""
    kinds = {"F": ["forward"], "I": ["backward"], "W": ["weights"], "B": ["backward", "weights"]}
    return [
        [
            (kind, one.stage_index, one.microbatch_index)
            for one in action.sub_actions or [action]
            for kind in kinds[one.computation_type.value]
        ]
        for action in actions
        if action
    ]


@pytest.mark.parametrize("stages", [2, 3, 4, 5, 8, 16])
@pytest.mark.parametrize("name", ["zero-bubble-v", "dualpipe-v"])
def test_v_shaped_orders_placements_and_refusals_are_pytorchs(pytorch, name, stages):
    ours = SCHEDULES[name]
    sizes = {"num_stages": 2 * stages, "group_size": stages, "group_rank": 0, "submod": None}
    chunks = [SimpleNamespace(stage_index=chunk, **sizes) for chunk in (0, 2 * stages - 1)]
    for batches in {1, 2, 3, stages, *range(2 * stages - 2, 2 * stages + 3), 3 * stages + 1, 4 * stages}:
        if batches < ours.fewest_rounds * stages:
            with pytest.raises(ValueError, match="microbatches"):
                pytorch.get_schedule_class(ours.pytorch_name)(chunks, batches)
            continue
        theirs = pytorch.get_schedule_class(ours.pytorch_name)(chunks, batches)
        homes = {chunk: ours.stage_of(chunk, stages) for chunk in range(2 * stages)}
        assert homes == theirs.stage_index_to_group_rank
        for at in (StagePosition(stage, stages, 2, batches) for stage in range(stages)):
            expected = calls(theirs.pipeline_order[at.stage])
            assert ours.order(at) == [one for call in expected for one in call]
            assert ours.sent_after(at) == {one: call[-1] for call in expected for one in call[:-1]}


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "gpipe"])
@pytest.mark.parametrize("stages", [2, 3, 5])
def test_more_micro_batches_only_lengthen_the_middle_of_an_order(name, stages):
    schedule = SCHEDULES[name]
    more = stages if schedule.wants_whole_rounds else 1
    for stage in range(stages):
        at = StagePosition(stage, stages, schedule.virtual_stages, 0)
        long = schedule.order(at._replace(micro_batches=10 * stages))
        in_flight = most_in_flight(schedule, at._replace(stage=0, micro_batches=10 * stages))
        count = (
            max(schedule.regular_rounds * stages, in_flight // schedule.virtual_stages // more * more) + more
        )
        short = schedule.order(at._replace(micro_batches=count))
        moved = [one._replace(micro_batch=one.micro_batch + 10 * stages - count) for one in short]
        cuts = range(len(short))
        assert any(long[:cut] == short[:cut] and long[cut - len(short) :] == moved[cut:] for cut in cuts)
