import itertools
from types import SimpleNamespace

import pytest

from simdist.job.pipeline_schedules import ORDERS, Position

KINDS = {"F": "forward", "B": "backward", "I": "backward", "W": "weights"}
SHAPES = [(stages, batches) for stages in (2, 3, 4, 8) for batches in (1, 2, 3, 5, 8, 12, 17)]


def order(schedule, stage, stages, batches, virtual=1):
    return ORDERS[schedule](Position(stage, stages, virtual, batches))


def held_at_most(actions):
    """Micro-batches whose activations are alive at once."""
    last = "weights" if any(action.kind == "weights" for action in actions) else "backward"
    return max(itertools.accumulate((a.kind == "forward") - (a.kind == last) for a in actions))


@pytest.mark.parametrize("schedule", ORDERS)
def test_every_pass_runs_once_and_after_the_one_that_it_needs(schedule):
    virtual = 3 if schedule == "interleaved" else 1
    kinds = ["forward", "backward", "weights"][: 2 + schedule.startswith("zero-bubble")]
    for stages, batches in SHAPES:
        for stage in range(stages):
            seen = {}
            for kind, chunk, batch in order(schedule, stage, stages, batches, virtual):
                seen.setdefault((chunk, batch), []).append(kind)
            chunks = [stage + turn * stages for turn in range(virtual)]
            assert seen == dict.fromkeys(itertools.product(chunks, range(batches)), kinds)


@pytest.mark.parametrize(
    ("schedule", "held"),
    [("gpipe", [12] * 4), ("1f1b", [4, 3, 2, 1]), ("zero-bubble-1p", [4] * 4), ("zero-bubble-2p", [7] * 4)],
)
def test_each_stage_holds_the_activations_that_the_papers_give(schedule, held):
    assert [held_at_most(order(schedule, stage, 4, 12)) for stage in range(4)] == held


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
